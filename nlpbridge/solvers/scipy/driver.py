"""One solve by a SciPy method, with the corrections that three of them need."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from nlpbridge.nlp import Vector
from nlpbridge.solvers.kkt_check import Ending
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.scipy.methods import Method
from nlpbridge.solvers.scipy.run import Run
from nlpbridge.solvers.scipy.timed_evaluator import Escape
from nlpbridge.solvers.types import Status

STEEPEST_FOR_SLSQP = 10.0
WORTH_RESCALING = 1000.0
MOST_SLSQP_STARTS = 4
NO_MOVE = 1e-9
MOST_STALLED_ITERATIONS = 10


class TncRun(Run):
    """TNC's callback takes only a point."""

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        return self._minimize(keywords | {"callback": self._record})


class TrustConstrRun(Run):
    """Its own `gtol` test ignores the barrier, and so ends about 1e-3 short of an active limit. We make the test."""

    _has_converged = False

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        found = self._minimize(keywords | {"callback": self._on_iteration, "options": self._options | {"gtol": 0.0}})
        if self._has_converged:
            found.update(success=True, status=1, message="`gtol` and `barrier_tol` are satisfied")
        return found

    def _on_iteration(self, intermediate_result: OptimizeResult) -> None:
        state = intermediate_result
        if state.nit > 1:  # it counts the start as an iteration
            self._record(state.x, state.fun)
        self._extras = {"v": [np.array(part) for part in state.v]}
        if max(state.optimality, state.constr_violation) < self._options["gtol"]:
            self._has_converged = state.get("barrier_parameter", 0.0) < self._options["barrier_tol"]
        if self._has_converged:
            raise StopIteration


class SlsqpRun(Run):
    """SLSQP fails on a steep objective, or claims success at its start, so it is given one scaled down."""

    _scale = 1.0
    _stalled = 0

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        # Its callback gets the first trial point of each line search, whereas gradients are taken at iterates.
        keywords |= {"fun": self._scaled_objective, "jac": self._scaled_gradient}
        has_own_tolerance = self._task.tol is not None or "ftol" in (self._task.options or {})
        for _ in range(MOST_SLSQP_STARTS):
            self._scale = self._scale_at(keywords["x0"])
            ftol = self._options["ftol"] * (self._scale if has_own_tolerance else 1.0)
            found = self._minimize(keywords | {"options": self._options | {"ftol": ftol}})
            for name in ("fun", "jac", "multipliers"):
                found[name] = found[name] / self._scale
            # Scaled for a far steeper start, the objective seems flat before it is.
            if not (found.success and self._scale_at(found.x) > WORTH_RESCALING * self._scale):
                break
            keywords["x0"] = found.x
        return found

    def _scale_at(self, x: Vector) -> float:
        return STEEPEST_FOR_SLSQP / max(float(np.abs(self._functions.gradient(x)).max()), STEEPEST_FOR_SLSQP)

    def _scaled_objective(self, x: Vector) -> float:
        return self._scale * self._objective(x)

    def _scaled_gradient(self, x: Vector) -> Vector:
        is_still = np.all(np.abs(x - self._monitor.x) <= NO_MOVE * np.abs(x).max())
        self._stalled = self._stalled + 1 if is_still else 0
        self._record_if_moved(x)
        if self._stalled > MOST_STALLED_ITERATIONS:
            raise Halt(Status.FAILED, "The steps became too small to make progress.")
        return self._scale * self._functions.gradient(x)


RUNS: dict[str, type[Run]] = {"TNC": TncRun, "trust-constr": TrustConstrRun, "SLSQP": SlsqpRun}


def solve_with_scipy(method: Method, monitor: Monitor) -> Ending:
    """Run a SciPy method on the monitor's task."""
    run = RUNS.get(method.name, Run)(method, monitor)
    try:
        return run.solve()
    except Escape as escape:
        error = escape.error
    finally:
        run.let_go()
    raise error  # outside the handler, so that Escape does not become its context
