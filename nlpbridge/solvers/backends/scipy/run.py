"""Driving a SciPy method, so that every one starts, reports and stops in the same way."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any, cast

import numpy as np
from scipy import optimize

from nlpbridge.errors import SolverError
from nlpbridge.nlp import FUNCTIONS, Evaluator, Vector, all_finite
from nlpbridge.process import holding, ignoring_warnings
from nlpbridge.solvers.backends.scipy.arguments import Arguments
from nlpbridge.solvers.backends.scipy.functions import NotFiniteError
from nlpbridge.solvers.backends.scipy.methods import Method
from nlpbridge.solvers.backends.scipy.options import options_for, tolerances_for
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.types import Claim, Status

HALTED = 99  # SciPy's own status for a run that its callback stopped
# SciPy warns about its own arithmetic; the verdict says how the solve went.
QUIET = ignoring_warnings(module=re.compile(r"scipy\.|nlpbridge\.solvers\.backends\.scipy\."))


class _TimedEvaluator:
    """The task's evaluator, with each evaluation run by the monitor."""

    def __init__(self, monitor: Monitor) -> None:
        self._task = monitor.task
        for name in (*FUNCTIONS, "hessian_vector"):
            setattr(
                self,
                name,
                partial(_timed, monitor, name.removesuffix("_vector"), getattr(monitor.task.evaluator, name)),
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task.evaluator, name)


def _timed(monitor: Monitor, part: str, function: Any, x: Vector, *arguments: Any) -> Any:
    return monitor.call(part, function, monitor.task.bounds.clip(x) if monitor.task.keep_inside else x, *arguments)


class Run:
    """One run of one method."""

    def __init__(self, method: Method, monitor: Monitor) -> None:
        self._method = method
        self._monitor = monitor
        self._task = monitor.task
        self._options = options_for(method, self._task)
        self._arguments = Arguments(method, self._task, cast(Evaluator, _TimedEvaluator(monitor)))
        self._functions = self._arguments.functions
        self._extras: dict[str, Any] = {}  # for the report of a run that is halted

    def solve(self) -> Claim:
        """Run the method to its end, or until it is halted."""
        monitor = self._monitor
        monitor.begin("solver")
        try:
            found = self._from_the_start()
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
            x, status, message, found, tolerances, *self._arguments.multipliers(found), self._arguments.used_hessian
        )

    def let_go(self) -> None:
        """Drop the evaluator: SciPy's objects form cycles, which would keep it alive until a garbage collection."""
        for part in (self._functions, self._arguments, self):
            vars(part).clear()

    def _from_the_start(self) -> optimize.OptimizeResult:
        keywords: dict[str, Any] = self._arguments.keywords | {"options": self._options}
        self._record(keywords["x0"])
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
        self._monitor.record(x, float(fun), constraints, violation)

    def _report(self, x: Vector, message: str, status: int) -> optimize.OptimizeResult:
        """A report like SciPy's, for a run that SciPy did not finish."""
        monitor = self._monitor
        counts = {"nit": max(monitor.recorded - 1, 0), "nfev": monitor.timings["objective"].calls}
        return optimize.OptimizeResult(
            x=x.copy(), fun=monitor.fun, success=not status, status=status, message=message, **counts, **self._extras
        )
