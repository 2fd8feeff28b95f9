"""What a solver knows of a least-squares problem besides its objective: the residuals, and their loss."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from nlpbridge.nlp import Evaluator, Structure, Vector


def _linear(z: Vector) -> tuple[Vector, Vector, Vector]:
    return z, np.ones_like(z), np.zeros_like(z)


def _huber(z: Vector) -> tuple[Vector, Vector, Vector]:
    root = np.sqrt(np.maximum(z, 1.0))
    return np.where(z <= 1, z, 2 * root - 1), 1 / root, np.where(z <= 1, 0.0, -0.5 / root**3)


def _soft_l1(z: Vector) -> tuple[Vector, Vector, Vector]:
    root = np.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, -0.5 / root**3  # SciPy's own 2 (root - 1) rounds a small z away


def _cauchy(z: Vector) -> tuple[Vector, Vector, Vector]:
    return np.log1p(z), 1 / (1 + z), -1 / (1 + z) ** 2


def _arctan(z: Vector) -> tuple[Vector, Vector, Vector]:
    return np.arctan(z), 1 / (1 + z**2), -2 * z / (1 + z**2) ** 2


# Each gives ρ(z) and its first two derivatives.
LOSSES = {"linear": _linear, "huber": _huber, "soft_l1": _soft_l1, "cauchy": _cauchy, "arctan": _arctan}


@dataclass(frozen=True, slots=True)
class Loss:
    """The cost of a residual r is `scale² ρ(z) / 2`, where `z = (r / scale)²`."""

    name: str
    scale: float

    def curvature(self, residuals: Vector) -> Vector:
        """Each residual's weight in the Gauss-Newton matrix: its cost's second derivative, or zero if that is less."""
        weights = self.derivatives(residuals)[1]
        return np.where(weights > 0, weights, 0.0)

    def derivatives(self, residuals: Vector) -> tuple[Vector, Vector]:
        """The first and second derivatives of each residual's cost."""
        if self.name == "linear":
            return residuals, np.ones_like(residuals)
        with np.errstate(over="ignore", invalid="ignore"):
            z = (residuals / self.scale) ** 2
            _, first, second = LOSSES[self.name](z)
            weights = first + 2 * z * second
        # Beyond Huber's threshold the two terms cancel, but for rounding.
        return first * residuals, np.where(np.abs(weights) > 4 * np.finfo(np.float64).eps * first, weights, 0.0)


@dataclass(frozen=True, slots=True, eq=False)
class Residuals:
    """The residuals are the rows of `rows`, taken at `x * variable_sizes` and divided by `size`.

    `constraints_alone` gives the problem's evaluator without its objective. It is compiled when it is first called for.
    """

    rows: Evaluator
    loss: Loss
    constraints_alone: Callable[[], Evaluator]
    variable_sizes: Vector | None = None
    size: float = 1.0

    @property
    def count(self) -> int:
        return self.rows.m

    def values(self, x: Vector) -> Vector:
        return self.rows.constraints(self._unscaled(x)) / self.size

    def structure(self) -> Structure:
        return self.rows.jacobianstructure()

    def jacobian(self, x: Vector) -> Vector:
        """The entries, in the order of `structure()`."""
        entries = self.rows.jacobian(self._unscaled(x)) / self.size
        return entries if self.variable_sizes is None else entries * self.variable_sizes[self.structure()[1]]

    def weighted_jacobian(self, x: Vector) -> sparse.csr_array:
        """The matrix B for which BᵀB is the Gauss-Newton matrix."""
        roots = np.sqrt(self.loss.curvature(self.values(x)))
        return self.matrix(self.jacobian(x) * roots[self.structure()[0]])

    def matrix(self, entries: Vector) -> sparse.csr_array:
        """The sparse array with these entries at the Jacobian's places."""
        rows, columns = self.structure()
        starts = np.searchsorted(rows, np.arange(self.count + 1, dtype=rows.dtype))
        return sparse.csr_array((entries, columns.copy(), starts.astype(columns.dtype)), (self.count, self.rows.n))

    def scaled(self, variables: Vector | None, objective: float) -> Residuals:
        """The residuals of the problem whose variables and objective are divided by these sizes."""
        root, sizes = float(np.sqrt(objective)), self.variable_sizes
        sizes = variables if sizes is None else sizes if variables is None else sizes * variables
        loss = replace(self.loss, scale=self.loss.scale / root)
        return replace(self, loss=loss, variable_sizes=sizes, size=self.size * root)

    def _unscaled(self, x: Vector) -> Vector:
        return x if self.variable_sizes is None else x * self.variable_sizes
