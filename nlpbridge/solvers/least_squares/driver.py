"""One solve by a method of `scipy.optimize.least_squares`, on the exact Jacobian."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from scipy import optimize

from nlpbridge.errors import HessianUnavailableError, SolverError
from nlpbridge.nlp import Vector, all_finite, pushed_inside
from nlpbridge.solvers.least_squares.methods import options_for, tolerances_for
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.redundancy import has_full_rank
from nlpbridge.solvers.residuals import LOSSES
from nlpbridge.solvers.scipy.timed_evaluator import Escape, past_scipy, run_users_code
from nlpbridge.solvers.types import Claim, Status

HALTED = -2  # SciPy's own status for a run that its callback stopped
# So many iterations in a row that each gain less than this part of the cost end a run; the verdict judges its point.
MOST_SLOW_ITERATIONS, SLOW = 100, 1e-8
FADING = 0.8  # what each iteration leaves of the floor under a robust loss's curvature
NEARLY_SINGULAR = 1e-6


def solve_least_squares(method: str, monitor: Monitor) -> Claim:
    """Run "trf", "dogbox" or "lm" on the monitor's task, which has residuals and no constraints."""
    run = _Run(method, monitor)
    return past_scipy(run.solve, vars(run).clear)


class _Run:
    """SciPy sees only the variables that their bounds leave free, since it refuses equal bounds."""

    def __init__(self, method: str, monitor: Monitor) -> None:
        task = monitor.task
        assert task.residuals is not None
        self._method, self._monitor, self._task, self._residuals = method, monitor, task, task.residuals
        bounds = task.bounds.with_infinities()
        self._lb, self._ub = bounds.lb, bounds.ub
        self._free = np.flatnonzero(self._lb < self._ub)
        self._options = options_for(method, task)
        self._start = task.bounds.clip(task.x0)
        self._slow_iterations = 0

    def solve(self) -> Claim:
        monitor = self._monitor
        monitor.begin("solver")
        try:
            found = self._from_a_finite_start()
            status, message = Status.SOLVED if found.success else Status.ITERATION_LIMIT, str(found.message)
        except Halt as halt:
            status, message = halt.status, halt.message
            is_solved = status is Status.SOLVED
            found = optimize.OptimizeResult(success=is_solved, status=1 if is_solved else HALTED, message=message)
        x = monitor.x if monitor.recorded else self._start
        x, tolerances = self._task.bounds.clip(x), tolerances_for(self._options)
        hessian: Literal["matrix"] | None = "matrix" if status is Status.SOLVED and self._may_be_a_saddle(x) else None
        return Claim(x, status, message, found, tolerances, hessian=hessian)

    def _may_be_a_saddle(self, x: Vector) -> bool:
        """Whether the verdict should, and can, look at the Hessian.

        These methods end at a saddle if the start has a symmetry, such as two equal terms, which leaves J singular.
        """
        task = self._task
        if task.settings.hessian != "exact":
            if task.settings.hessian != "auto" or self._options["tr_solver"] != "exact" or not self._free.size:
                return False
            jacobian = self._free_jacobian(x).toarray()
            if not all_finite(np.linalg.norm(jacobian, axis=0)) or has_full_rank(jacobian, NEARLY_SINGULAR):
                return False
        try:
            task.evaluator.hessianstructure()
        except HessianUnavailableError:
            if task.settings.hessian == "exact":
                raise
            return False
        return True

    def _from_a_finite_start(self) -> optimize.OptimizeResult:
        if self._not_finite_at(self._start):
            self._start = pushed_inside(self._start, self._lb, self._ub)
        if name := self._not_finite_at(self._start):
            raise Halt(Status.EVALUATION_ERROR, self._monitor.not_finite(name))
        self._record(self._start)
        if not self._free.size:
            raise Halt(Status.SOLVED, "Every variable is fixed by its bounds.")
        found = self._least_squares()
        self._record(self._whole(found.x))
        return found

    def _not_finite_at(self, x: Vector) -> str:
        if not all_finite(self._call("objective", self._residuals.values, x)):
            return "residuals"
        return "" if all_finite(self._free_jacobian(x).data) else "residuals' Jacobian"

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
        return self._call("objective", self._residuals.values, self._whole(free))

    def _jacobian(self, free: Vector) -> Any:
        """Each method asks for it at its iterates and nowhere else, and "lm" takes no callback."""
        x = self._whole(free)
        self._record(x)
        matrix = self._free_jacobian(x)
        if not all_finite(matrix.data):
            raise Halt(Status.EVALUATION_ERROR, self._monitor.not_finite("residuals' Jacobian"))
        # SciPy's test of the gradient is absolute, and so is off. Without it, a gradient of zero would be divided by.
        values, loss = self._call("objective", self._residuals.values, x), self._residuals.loss
        gradient = matrix.T @ (values * LOSSES[loss.name]((values / loss.scale) ** 2)[1])
        room = np.where(gradient > 0, free - self._lb[self._free], self._ub[self._free] - free)
        if not gradient[room > 0].any():
            raise Halt(Status.SOLVED, "The gradient is zero.")
        return matrix.toarray() if self._options["tr_solver"] == "exact" else matrix

    def _free_jacobian(self, x: Vector) -> Any:
        matrix = self._residuals.matrix(self._call("jacobian", self._residuals.jacobian, x))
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
        fun = self._call("objective", task.evaluator.objective, x)
        constraints = self._call("constraints", task.evaluator.constraints, x) if task.evaluator.m else np.zeros(0)
        is_slow = monitor.recorded and monitor.fun - fun < SLOW * fun
        self._slow_iterations = self._slow_iterations + 1 if is_slow else 0
        try:
            monitor.record(x, fun, constraints, task.bounds.violation(x, constraints))
        except Exception as error:
            raise Escape(error) from None
        if self._slow_iterations >= MOST_SLOW_ITERATIONS:
            raise Halt(Status.SOLVED, "The cost has all but stopped falling.")

    def _call(self, part: str, function: Callable[[Vector], Any], x: Vector) -> Any:
        return run_users_code(self._monitor, part, function, x)
