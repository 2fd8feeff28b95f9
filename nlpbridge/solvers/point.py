"""A point's values and first derivatives, and the multipliers that fit them."""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import Mask, Vector, lagrangian_gradient
from nlpbridge.solvers.monitor import all_finite
from nlpbridge.solvers.types import Task

LARGEST_DENSE_FIT = 250_000


class Point:
    """Everything of first order at `x`, freshly evaluated."""

    def __init__(self, task: Task, x: Vector) -> None:
        evaluator = task.evaluator
        self.task = task
        self.x = x
        self.fun = float(evaluator.objective(x))
        self.gradient = evaluator.gradient(x)
        if evaluator.m:
            self.constraints = evaluator.constraints(x)
            self.jacobian = evaluator.jacobian(x)
            self.rows, self.columns = evaluator.jacobianstructure()
        else:
            self.constraints = self.jacobian = np.zeros(0)
            self.rows = self.columns = np.zeros(0, dtype=np.intp)

    def lagrangian_gradient(self, multipliers: Vector) -> Vector:
        """`∇f + Jᵀ multipliers`."""
        return lagrangian_gradient(self.gradient, self.jacobian, (self.rows, self.columns), multipliers)

    def term_sizes(self, multipliers: Vector) -> Vector:
        """Per variable, the size of the terms that cancel in the Lagrangian's gradient."""
        terms = np.abs(self.jacobian * multipliers[self.rows])
        gradient = np.abs(self.gradient)
        # Dependent rows allow huge multipliers that only cancel each other, and must not excuse an error.
        return gradient + np.minimum(np.bincount(self.columns, terms, self.x.size), gradient.max())

    def fit_bound_multipliers(self, multipliers: Vector, reach: float) -> Vector:
        """Let each bound within `reach` take up the gradient that presses against it."""
        gradient = self.lagrangian_gradient(multipliers)
        at_lower, at_upper = active_sides(self.x, self.task.bounds.lb, self.task.bounds.ub, reach)
        return np.where((at_lower & (gradient > 0)) | (at_upper & (gradient < 0)), -gradient, 0.0)

    def fit_multipliers(self, reach: float) -> Vector:
        """Least-squares multipliers of the right signs, for the constraints within `reach` of a limit."""
        task, multipliers = self.task, np.zeros(self.constraints.size)
        row_lower, row_upper = active_sides(self.constraints, task.bounds.cl, task.bounds.cu, reach)
        active = np.flatnonzero(row_lower | row_upper)
        if not (active.size and all_finite(self.gradient) and all_finite(self.jacobian)):
            return multipliers

        from scipy import optimize, sparse

        bound_lower, bound_upper = active_sides(self.x, task.bounds.lb, task.bounds.ub, reach)
        bounded = np.flatnonzero(bound_lower | bound_upper)
        jacobian = sparse.csr_array((self.jacobian, (self.rows, self.columns)), (multipliers.size, self.x.size))
        normals = sparse.vstack([jacobian[active], sparse.eye_array(self.x.size, format="csr")[bounded]])
        lengths = np.sqrt(normals.multiply(normals).sum(axis=1))
        lengths[lengths == 0] = 1.0
        matrix = (sparse.diags_array(1 / lengths) @ normals).T
        least = np.where(np.concatenate([row_lower[active], bound_lower[bounded]]), -np.inf, 0.0)
        most = np.where(np.concatenate([row_upper[active], bound_upper[bounded]]), np.inf, 0.0)
        if matrix.shape[0] * matrix.shape[1] <= LARGEST_DENSE_FIT:
            fit = optimize.lsq_linear(matrix.toarray(), -self.gradient, (least, most), method="bvls")
        else:
            fit = optimize.lsq_linear(matrix, -self.gradient, (least, most), lsmr_tol=1e-10, max_iter=20)
        multipliers[active] = (fit.x / lengths)[: active.size]
        return multipliers


def active_sides(values: Vector, lower: Vector, upper: Vector, reach: float) -> tuple[Mask, Mask]:
    """Which values are at, past or within a relative `reach` of their lower limit, and of their upper one."""
    margin = reach * np.maximum(np.abs(values), 1.0)
    equal = lower == upper
    return equal | (values - lower <= margin), equal | (upper - values <= margin)
