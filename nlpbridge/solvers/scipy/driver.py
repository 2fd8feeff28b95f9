"""One solve by a SciPy method, with the corrections that three of them need."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult

from nlpbridge.nlp import Vector, pushed_inside
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.scipy.methods import Method
from nlpbridge.solvers.scipy.options import options_for, tolerances_for
from nlpbridge.solvers.scipy.run import Run
from nlpbridge.solvers.scipy.timed_evaluator import Escape, past_scipy, run_users_code
from nlpbridge.solvers.scipy.units import restore_report
from nlpbridge.solvers.transforms import Scaling
from nlpbridge.solvers.types import Claim, Status, Units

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
        if self._keep_feasible and "bounds" in keywords:
            # Its barrier then needs a start strictly inside.
            lb, ub = keywords["bounds"].lb, keywords["bounds"].ub
            keywords |= {"bounds": Bounds(lb, ub, keep_feasible=lb < ub), "x0": pushed_inside(keywords["x0"], lb, ub)}
        found = self._minimize(keywords | {"callback": self._on_iteration, "options": self._options | {"gtol": 0.0}})
        if self._has_converged:
            found.update(success=True, status=1, message="`gtol` and `barrier_tol` are satisfied")
        return found

    def _on_iteration(self, intermediate_result: OptimizeResult) -> None:
        state = intermediate_result
        if state.nit > 1:  # it counts the start as an iteration
            self._record(state.x, state.fun)
        self._extras = {name: state[name] for name in state.keys() - {"x", "fun", "status", "nit", "nfev"}}
        self._extras["v"] = [np.array(part) for part in state.v]
        if state.nit > 1 or not self._monitor.attempts:
            self._show(state)
        if max(state.optimality, state.constr_violation) < self._options["gtol"]:
            self._has_converged = state.get("barrier_parameter", 0.0) < self._options["barrier_tol"]
        if self._has_converged:
            raise StopIteration

    def _show(self, state: OptimizeResult) -> None:
        """Give `minimize`'s hook a copy of the state, with the multipliers of all rows and of the bounds."""
        hook, count = (self._task.settings.options or {}).get("on_state"), self._monitor.iterations + 1
        if hook is None:
            return
        rows, bounds = self._arguments.multipliers(state)
        shown = OptimizeResult(state, x=state.x.copy(), nit=count, niter=count)
        try:
            run_users_code(
                self._monitor, "callback", hook, shown, rows, np.zeros(state.x.size) if bounds is None else bounds
            )
        except Escape as escape:
            if isinstance(escape.error, StopIteration):
                raise Halt(Status.STOPPED, "The callback stopped the solve.") from None
            raise


class SlsqpRun(Run):
    """Its callback gets the first trial point of each line search, whereas gradients are taken at iterates."""

    _stalled = 0

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        return self._minimize(keywords | {"jac": self._gradient})

    def _gradient(self, x: Vector) -> Vector:
        is_still = np.all(np.abs(x - self._monitor.x) <= NO_MOVE * np.abs(x).max())
        self._stalled = self._stalled + 1 if is_still else 0
        self._record_if_moved(x)
        if self._stalled > MOST_STALLED_ITERATIONS:
            raise Halt(Status.FAILED, "The steps became too small to make progress.")
        return self._functions.gradient(x)


RUNS: dict[str, type[Run]] = {"TNC": TncRun, "trust-constr": TrustConstrRun, "SLSQP": SlsqpRun}


def solve_with_scipy(method: Method, monitor: Monitor) -> Claim:
    """Run a SciPy method on the monitor's task."""
    return _with_a_gentle_objective(method, monitor) if method.name == "SLSQP" else _run(method, monitor)


def _run(method: Method, monitor: Monitor) -> Claim:
    run = RUNS.get(method.name, Run)(method, monitor)
    return past_scipy(run.solve, run.let_go)


def _with_a_gentle_objective(method: Method, monitor: Monitor) -> Claim:
    """SLSQP fails on a steep objective, or claims success at its start, so it is given one scaled down."""
    task, settings = monitor.task, monitor.task.settings
    options = options_for(method, task)
    has_own_tolerance = settings.tol is not None or "ftol" in (settings.options or {})
    start = task.bounds.clip(task.x0)
    size = _objective_size(monitor, start)
    for _ in range(MOST_SLSQP_STARTS):
        units = Units(np.ones(start.size), np.ones(task.bounds.cl.size), size)
        if has_own_tolerance:
            settings = replace(settings, options={**(settings.options or {}), "ftol": options["ftol"] / size})
        scaling = Scaling(replace(task, x0=start, settings=settings), units, restore_report)
        claim = monitor.through(scaling, partial(_run, method))
        # Scaled for a far steeper start, the objective seems flat before it is.
        earlier, start = size, claim.x
        if claim.status is not Status.SOLVED or (size := _objective_size(monitor, start)) * WORTH_RESCALING >= earlier:
            break
    return replace(claim, tolerances=tolerances_for(method, options))


def _objective_size(monitor: Monitor, x: Vector) -> float:
    gradient = monitor.call("gradient", monitor.task.evaluator.gradient, x)
    steepest = float(np.abs(gradient[np.isfinite(gradient)]).max(initial=STEEPEST_FOR_SLSQP))
    return 2.0 ** math.ceil(math.log2(steepest / STEEPEST_FOR_SLSQP))
