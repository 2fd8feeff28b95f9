"""An evaluator whose Hessian needs no second derivative of the residuals."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import Evaluator, Indices, Mask, Structure, Vector, lifted_count
from nlpbridge.solvers.task.residuals import Residuals
from nlpbridge.solvers.task.types import Task

MOST_ENTRIES = 2 * 10**8
DENSE_FROM = 0.25  # BLAS multiplies a Jacobian that is this full much sooner than a sparse product does


def with_gauss_newton(task: Task) -> Task:
    """The task with that matrix, which solvers then take for its exact Hessian."""
    assert task.residuals is not None
    constraints = None if task.evaluator.linear_rows().all() else task.residuals.constraints_alone()
    evaluator = GaussNewton(task.evaluator, task.residuals, constraints)
    return replace(task, evaluator=evaluator, settings=replace(task.settings, hessian="exact"))


class _Pattern(NamedTuple):
    structure: Structure
    keys: Indices  # row * n + column, ascending
    of_constraints: Indices  # where the entries of the constraints' Hessian go


class GaussNewton:
    """`evaluator`, with JᵀWJ for its objective's Hessian. Implements `nlp.Evaluator`.

    The constraints' curvature comes from `constraints`, and is left out if that is None.
    """

    def __init__(self, evaluator: Evaluator, residuals: Residuals, constraints: Evaluator | None) -> None:
        self._evaluator, self._residuals, self._constraints = evaluator, residuals, constraints
        self.n, self.m, self.lifted = evaluator.n, evaluator.m, lifted_count(evaluator)
        self._latest: tuple[Vector, sparse.csr_array] | None = None

    def objective(self, x: Vector) -> float:
        return self._evaluator.objective(x)

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluator.gradient(x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluator.constraints(x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._evaluator.jacobian(x, out)

    def jacobianstructure(self) -> Structure:
        return self._evaluator.jacobianstructure()

    def linear_rows(self) -> Mask:
        return self._evaluator.linear_rows()

    def is_quadratic(self) -> bool:
        residuals = self._residuals
        return residuals.loss.name == "linear" and bool(residuals.rows.linear_rows().all() and self.linear_rows().all())

    def native(self, with_hessian: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def hessianstructure(self) -> Structure:
        return self._pattern.structure

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        pattern = self._pattern
        out = np.empty(pattern.keys.size) if out is None else out
        out.fill(0.0)
        if obj_factor:
            factor = self._factor(x)
            if _is_dense(factor):
                dense = factor.toarray()
                out += obj_factor * (dense.T @ dense)[pattern.structure]
            else:
                keys, values = _lower_triangle(factor)  # SciPy leaves out the entries that are zero
                out[np.searchsorted(pattern.keys, keys)] = obj_factor * values
        if self._constraints is not None:
            out[pattern.of_constraints] += self._constraints.hessian(x, lagrange, 0.0)
        return out

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        factor = self._factor(x)
        product = obj_factor * (factor.T @ (factor @ v))
        if self._constraints is not None:
            product += self._constraints.hessian_vector(x, v, lagrange, 0.0)
        return product

    def _factor(self, x: Vector) -> sparse.csr_array:
        """Kept, since a Krylov method asks for many products at one point."""
        if self._latest is None or not np.array_equal(self._latest[0], x):
            self._latest = np.array(x), self._residuals.weighted_jacobian(x)
        return self._latest[1]

    @cached_property
    def _pattern(self) -> _Pattern:
        ones = self._residuals.matrix(np.ones(self._residuals.structure()[0].size))
        widest = int(np.diff(ones.indptr).max())
        if widest**2 > 2 * MOST_ENTRIES:
            raise HessianUnavailableError(
                f"One residual depends on {widest:,} variables, so the Gauss-Newton matrix would have "
                f"{widest**2 // 2:,} entries. Make that residual a variable, and tie it to the rest by a constraint."
            )
        keys: Indices
        if _is_dense(ones):
            dense = ones.astype(np.float32).toarray()
            keys = np.flatnonzero(np.tril(dense.T @ dense))
        else:
            keys, _ = _lower_triangle(ones)
        theirs = keys[:0]
        if self._constraints is not None:
            rows, columns = self._constraints.hessianstructure()
            theirs = rows.astype(np.int64) * self.n + columns
            keys = np.union1d(keys, theirs)
        rows, columns = (indices.astype(np.int32) for indices in np.divmod(keys, self.n))
        rows.flags.writeable = columns.flags.writeable = False
        return _Pattern((rows, columns), keys, np.searchsorted(keys, theirs))


def _is_dense(matrix: sparse.csr_array) -> bool:
    rows, columns = matrix.shape
    return matrix.nnz >= DENSE_FROM * rows * columns


def _lower_triangle(factor: sparse.csr_array) -> tuple[Indices, Vector]:
    """The ascending keys, and the values, of the lower triangle of `factorᵀ factor`."""
    product = sparse.tril(factor.T @ factor, format="csr")
    product.sort_indices()
    entries = product.tocoo()
    return entries.row.astype(np.int64) * factor.shape[1] + entries.col, entries.data
