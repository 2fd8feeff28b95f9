"""One solve by a method of `scipy.optimize.least_squares`, on the exact Jacobian."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from scipy import optimize

from nlpbridge.errors import SolverError
from nlpbridge.nlp import Vector, all_finite
from nlpbridge.solvers.backends.least_squares.methods import options_for, tolerances_for
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.residuals import LOSSES
from nlpbridge.solvers.task.types import Claim, Status

HALTED = -2  # SciPy's own status for a run that its callback stopped
FADING = 0.8  # what each iteration leaves of the floor under a robust loss's curvature


def solve_least_squares(method: str, monitor: Monitor) -> Claim:
    """Run "trf", "dogbox" or "lm" on the monitor's task, which has residuals and no constraints."""
    run = _FitRun(method, monitor)
    try:
        return run.solve()
    finally:
        vars(run).clear()  # SciPy's objects form cycles, which would keep the evaluator alive


class _FitRun:
    """SciPy sees only the variables that their bounds leave free, since it refuses equal bounds."""

    def __init__(self, method: str, monitor: Monitor) -> None:
        task = monitor.task
        assert task.residuals is not None
        self._method, self._monitor, self._task, self._residuals = method, monitor, task, task.residuals
        bounds = task.bounds.with_infinities()
        self._lb, self._ub = bounds.lb, bounds.ub
        self._free = np.flatnonzero(self._lb < self._ub)
        self._options = options_for(method, task)
        self._start = task.x0

    def solve(self) -> Claim:
        monitor = self._monitor
        monitor.begin("solver")
        try:
            self._record(self._start)
            found = self._least_squares()
            self._record(self._whole(found.x))
            status, message = Status.SOLVED if found.success else Status.ITERATION_LIMIT, str(found.message)
        except Halt as halt:
            status, message = halt.status, halt.message
            is_solved = status is Status.SOLVED
            found = optimize.OptimizeResult(success=is_solved, status=1 if is_solved else HALTED, message=message)
        return Claim(self._task.bounds.clip(monitor.x), status, message, found, tolerances_for(self._options))

    def _least_squares(self) -> optimize.OptimizeResult:
        free, loss, given = self._free, self._residuals.loss, self._task.settings.options
        dense_entries = self._residuals.count * free.size * (self._options["tr_solver"] == "exact")
        run = partial(
            optimize.least_squares,
            self._values,
            self._start[free],
            self._jacobian,
            (self._lb[free], self._ub[free]),
            self._method,
            loss="linear" if loss.name == "linear" else self._loss,
            f_scale=loss.scale,
            **self._options,
        )
        try:
            with np.errstate(all="ignore"):
                return self._monitor.threads.limiting("scipy", dense_entries, run)
        except MemoryError:
            raise
        except Exception as error:
            if given and isinstance(error, TypeError | ValueError) and np.allclose(self._monitor.x, self._start):
                raise SolverError(f"{self._method} cannot run with the options {dict(given)}: {error}") from error
            raise Halt(Status.FAILED, f"{self._method} broke down: {error}") from error

    def _loss(self, z: Vector) -> Vector:
        """ρ and its derivatives, with a floor under the curvature that fades as the iterations go by.

        At a poor start every residual is an outlier, and has next to no curvature, so SciPy's own model crawls. The
        first floor is that of iteratively reweighted least squares, whose model lies above the loss.
        """
        value, first, second = LOSSES[self._residuals.loss.name](z)
        floor = FADING ** (self._monitor.recorded - 1)
        return np.array([value, first, np.fmax(second, (floor - 1) * first / (2 * z))])

    def _values(self, free: Vector) -> Vector:
        self._monitor.check_clock()
        if not all_finite(free):
            raise Halt(Status.FAILED, f"{self._method} broke down: its next iterate is not finite.")
        return self._monitor.call("objective", self._residuals.values, self._whole(free))

    def _jacobian(self, free: Vector) -> Any:
        """Each method asks for it at its iterates and nowhere else, and "lm" takes no callback."""
        x = self._whole(free)
        self._record(x)
        matrix = self._free_jacobian(x)
        if not all_finite(matrix.data):
            raise Halt(Status.EVALUATION_ERROR, self._monitor.not_finite("residuals' Jacobian"))
        # SciPy's test of the gradient is absolute, and so is off. Without it, a gradient of zero would be divided by.
        values, loss = self._monitor.call("objective", self._residuals.values, x), self._residuals.loss
        gradient = matrix.T @ (values * LOSSES[loss.name]((values / loss.scale) ** 2)[1])
        room = np.where(gradient > 0, free - self._lb[self._free], self._ub[self._free] - free)
        if not gradient[room > 0].any():
            raise Halt(Status.SOLVED, "The gradient is zero.")
        return matrix.toarray() if self._options["tr_solver"] == "exact" else matrix

    def _free_jacobian(self, x: Vector) -> Any:
        matrix = self._residuals.matrix(self._monitor.call("jacobian", self._residuals.jacobian, x))
        return matrix if self._free.size == x.size else matrix[:, self._free]

    def _whole(self, free: Vector) -> Vector:
        x = self._start.copy()
        x[self._free] = free
        return x

    def _record(self, x: Vector) -> None:
        monitor, task = self._monitor, self._task
        if monitor.recorded and np.array_equal(x, monitor.x):
            return
        monitor.check_iterations()
        fun = self._monitor.call("objective", task.evaluator.objective, x)
        constraints = (
            self._monitor.call("constraints", task.evaluator.constraints, x) if task.evaluator.m else np.zeros(0)
        )
        monitor.record(x, fun, constraints, task.bounds.violation(x, constraints))
