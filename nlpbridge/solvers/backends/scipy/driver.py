"""One solve by a SciPy method, with the corrections that three of them need."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import Bounds, OptimizeResult

from nlpbridge.nlp import Vector, pushed_inside
from nlpbridge.solvers.backends.scipy.methods import Method
from nlpbridge.solvers.backends.scipy.options import options_for, tolerances_for
from nlpbridge.solvers.backends.scipy.run import Run
from nlpbridge.solvers.backends.scipy.units import restore_report
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.task.transforms import Scaling
from nlpbridge.solvers.task.types import Claim, Units

STEEPEST_FOR_SLSQP = 10.0


class TncRun(Run):
    """TNC's callback takes only a point."""

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        return self._minimize(keywords | {"callback": self._record})


class TrustConstrRun(Run):
    """Its own `gtol` test ignores the barrier, and so ends about 1e-3 short of an active limit. We make the test."""

    _has_converged = False

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        if self._task.keep_inside and "bounds" in keywords:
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
        hook, count = self._task.on_state, self._monitor.iterations + 1
        if hook is None:
            return
        rows, bounds = self._arguments.multipliers(state)
        shown = OptimizeResult(state, x=state.x.copy(), nit=count, niter=count)
        self._monitor.call("callback", hook, shown, rows, np.zeros(state.x.size) if bounds is None else bounds)


class SlsqpRun(Run):
    """Its callback gets the first trial point of each line search, whereas gradients are taken at iterates."""

    def _start(self, keywords: dict[str, Any]) -> OptimizeResult:
        return self._minimize(keywords | {"jac": self._gradient})

    def _gradient(self, x: Vector) -> Vector:
        self._record_if_moved(x)
        return self._functions.gradient(x)


RUNS: dict[str, type[Run]] = {"TNC": TncRun, "trust-constr": TrustConstrRun, "SLSQP": SlsqpRun}


def solve_with_scipy(method: Method, monitor: Monitor) -> Claim:
    """Run a SciPy method on the monitor's task."""
    return _with_a_gentle_objective(method, monitor) if method.name == "SLSQP" else _run(method, monitor)


def _run(method: Method, monitor: Monitor) -> Claim:
    run = RUNS.get(method.name, Run)(method, monitor)
    try:
        return run.solve()
    finally:
        run.let_go()


def _with_a_gentle_objective(method: Method, monitor: Monitor) -> Claim:
    """SLSQP fails on a steep objective, or claims success at its start, so it is given one scaled down."""
    task, settings = monitor.task, monitor.task.settings
    options, gradient = options_for(method, task), task.evaluator.gradient(task.x0)
    unit = 2.0 ** math.ceil(math.log2(max(np.abs(gradient).max() / STEEPEST_FOR_SLSQP, 1.0)))
    if settings.tol is not None or "ftol" in (settings.options or {}):
        settings = replace(settings, options={**(settings.options or {}), "ftol": options["ftol"] / unit})
    units = Units(np.ones(task.x0.size), np.ones(task.bounds.cl.size), unit)
    claim = monitor.through(Scaling(replace(task, settings=settings), units, restore_report), partial(_run, method))
    return replace(claim, tolerances=tolerances_for(method, options))
