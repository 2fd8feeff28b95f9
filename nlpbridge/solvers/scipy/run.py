"""Driving a SciPy method, so that every one starts, reports and stops in the same way."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from nlpbridge.errors import SolverError
from nlpbridge.nlp import Vector, all_finite, pushed_inside
from nlpbridge.process import holding, ignoring_warnings
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.scipy.arguments import Arguments
from nlpbridge.solvers.scipy.functions import NotFiniteError
from nlpbridge.solvers.scipy.methods import Method
from nlpbridge.solvers.scipy.options import options_for, tolerances_for
from nlpbridge.solvers.scipy.timed_evaluator import Escape, TimedEvaluator
from nlpbridge.solvers.types import Claim, Status

HALTED = 99  # SciPy's own status for a run that its callback stopped
# SciPy warns about its own arithmetic; the verdict says how the solve went.
QUIET = ignoring_warnings(module=re.compile(r"scipy\.|nlpbridge\.solvers\.scipy\."))


class Run:
    """One run of one method."""

    def __init__(self, method: Method, monitor: Monitor) -> None:
        self._method = method
        self._monitor = monitor
        self._task = monitor.task
        self._options = options_for(method, self._task)
        self._keep_feasible = bool((self._task.settings.options or {}).get("keep_feasible"))
        self._arguments = Arguments(method, self._task, TimedEvaluator(monitor, self._keep_feasible))
        self._functions = self._arguments.functions
        self._extras: dict[str, Any] = {}  # for the report of a run that is halted

    def solve(self) -> Claim:
        """Run the method to its end, or until it is halted."""
        monitor = self._monitor
        monitor.begin("solver")
        try:
            found = self._from_a_finite_start()
            status = Status.SOLVED if found.success else self._method.endings.get(found.status, Status.FAILED)
            x, message = monitor.x, str(found.message).rstrip(".") + "."
        except Halt as halt:
            x, status, message = monitor.x, halt.status, halt.message
            found = self._report(x, message, HALTED)
        except NotFiniteError as error:
            x, status, message = error.x, Status.EVALUATION_ERROR, monitor.not_finite(error.name)
            found = self._report(x, message, HALTED)
        tolerances = tolerances_for(self._method, self._options)
        x = self._task.bounds.clip(x)
        return Claim(
            x, status, message, found, tolerances, *self._arguments.multipliers(found), self._arguments.exact_hessian
        )

    def let_go(self) -> None:
        for part in (self._functions, self._arguments, self):
            vars(part).clear()

    def _from_a_finite_start(self) -> optimize.OptimizeResult:
        task = self._task
        keywords: dict[str, Any] = self._arguments.keywords | {"options": self._options}
        if self._not_finite_at(keywords["x0"]):
            keywords["x0"] = pushed_inside(keywords["x0"], task.bounds.lb, task.bounds.ub)
        if name := self._not_finite_at(keywords["x0"]):
            raise NotFiniteError(name, keywords["x0"])
        self._record_if_moved(keywords["x0"])
        if np.array_equal(self._task.bounds.lb, self._task.bounds.ub):
            # Several methods raise when there is nothing to vary.
            return self._report(keywords["x0"], "Every variable is fixed by its bounds", status=0)
        found = self._start(keywords | {"fun": self._objective})
        self._record_if_moved(found.x)
        return found

    def _start(self, keywords: dict[str, Any]) -> optimize.OptimizeResult:
        return self._minimize(keywords | {"callback": self._on_iteration})

    def _minimize(self, keywords: dict[str, Any]) -> optimize.OptimizeResult:
        try:
            with np.errstate(all="ignore"):
                minimize = partial(holding, [QUIET], partial(optimize.minimize, **keywords))
                return self._monitor.threads.limiting("scipy", self._task.x0.size**2 * self._method.dense, minimize)
        except (NotFiniteError, MemoryError):
            raise
        except Exception as error:
            name, options = self._method.name, self._task.settings.options
            if options and self._monitor.iterates == 1:
                raise SolverError(f"{name} cannot run with the options {dict(options)}: {error}") from error
            raise Halt(Status.FAILED, f"{name} broke down: {error}") from error

    def _not_finite_at(self, x: Vector) -> str:
        """The first function that the method needs and that has no finite value at `x`."""
        needed = ["objective", "gradient"] if self._method.gradient else ["objective"]
        if self._task.evaluator.m:
            needed += ["constraints", "jacobian"] if self._method.gradient else ["constraints"]
        return next((name for name in needed if not all_finite(np.asarray(self._functions.exact(name, x)))), "")

    def _objective(self, x: Vector) -> float:
        self._monitor.check_clock()
        return self._functions.objective(x)

    def _on_iteration(self, intermediate_result: optimize.OptimizeResult) -> None:
        self._record(intermediate_result.x, intermediate_result.fun)

    def _record_if_moved(self, x: Vector) -> None:
        if not (self._monitor.recorded and np.array_equal(x, self._monitor.x)):
            self._record(x)

    def _record(self, x: Vector, fun: float | None = None) -> None:
        task, x = self._task, self._arguments.whole(x)
        self._monitor.check_iterations()
        if not all_finite(x):
            raise Halt(Status.FAILED, f"{self._method.name} broke down: its next iterate is not finite.")
        if fun is None or not math.isfinite(fun):
            fun = self._functions.exact("objective", x)
        constraints = self._functions.exact("constraints", x).copy() if task.evaluator.m else np.zeros(0)
        violation = task.bounds.violation(x, constraints)
        try:
            self._monitor.record(x, float(fun), constraints, violation)
        except Exception as error:
            raise Escape(error) from None

    def _report(self, x: Vector, message: str, status: int) -> optimize.OptimizeResult:
        """A report like SciPy's, for a run that SciPy did not finish."""
        monitor = self._monitor
        counts = {"nit": max(monitor.recorded - 1, 0), "nfev": monitor.timings["objective"].calls}
        return optimize.OptimizeResult(
            x=x.copy(), fun=monitor.fun, success=not status, status=status, message=message, **counts, **self._extras
        )
