"""The evaluator's functions in the forms that SciPy needs.

SciPy passes arrays that it later changes, or that are read-only or of int8, and it keeps the arrays
that it gets. So every input is copied as float64, and every result is fresh.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from nlpbridge.errors import ModelError
from nlpbridge.nlp import Evaluator, Indices, Vector, all_finite, both_triangles

FAR_OUTSIDE = 1e10


class NotFiniteError(ModelError):
    """A derivative is NaN or infinite at a point where the values are not."""

    def __init__(self, name: str, x: Vector) -> None:
        super().__init__(f"There is a NaN or an infinity in the {name}; problem.check(x) traces it to its line.")
        self.name = name
        self.x = x


class Functions:
    """Values and derivatives, with a failed evaluation turned into one that the method backs away from."""

    def __init__(self, evaluator: Evaluator, cl: Vector, cu: Vector, needs_finite_values: bool) -> None:
        self._evaluator = evaluator
        self._needs_finite_values = needs_finite_values
        self._failed_rows = np.where(np.isfinite(cl), cl - FAR_OUTSIDE, np.where(np.isfinite(cu), cu, 0) + FAR_OUTSIDE)
        self._failed_value = math.inf
        self._latest: dict[str, tuple[Vector, Any]] = {}
        self._no_multipliers = np.zeros(evaluator.m)

    def exact(self, name: str, x: Vector) -> Any:
        """The evaluator's own result, not to be changed. SciPy asks for one point's several times."""
        latest = self._latest.get(name)
        if latest is None or not np.array_equal(latest[0], x):
            x = np.array(x, dtype=np.float64)
            latest = self._latest[name] = x, getattr(self._evaluator, name)(x)
        return latest[1]

    def _has_failed(self, x: Vector) -> bool:
        if not math.isfinite(self.exact("objective", x)):
            return True
        if self._needs_finite_values:
            return not all_finite(self.exact("gradient", x))
        return self._evaluator.m > 0 and not all_finite(self.exact("constraints", x))

    def _finite(self, name: str, x: Vector, values: Vector) -> Vector:
        if all_finite(values):
            return values
        if self._has_failed(x):
            return np.zeros_like(values)  # some methods differentiate at a trial point before they reject it
        raise NotFiniteError(name, np.array(x, dtype=np.float64))

    def objective(self, x: Vector) -> float:
        """The objective; where it fails, a value worse than that of any iterate."""
        if self._has_failed(x):
            return self._failed_value if self._failed_value < math.inf or not self._needs_finite_values else math.nan
        value = float(self.exact("objective", x))
        if self._needs_finite_values and self._failed_value == math.inf:
            self._failed_value = value + max(abs(value), 1.0)
        return value

    def gradient(self, x: Vector) -> Vector:
        """The objective's gradient."""
        if self._needs_finite_values and self._has_failed(x):
            return np.zeros(self._evaluator.n)
        return self._finite("gradient", x, self.exact("gradient", x).copy())

    def constraints(self, x: Vector) -> Vector:
        """Every row; one that fails is put far outside its limits."""
        values = self.exact("constraints", x)
        return np.where(np.isfinite(values), values, self._failed_rows)

    def jacobian(self, x: Vector) -> sparse.csr_array:
        """Every row's gradient."""
        values = self._finite("jacobian", x, self.exact("jacobian", x))
        return self._jacobian_layout(values)

    def hessian(self, x: Vector, lagrange: Vector | None = None) -> sparse.csr_array:
        """The full Hessian of the objective or, given `lagrange`, of the weighted constraints alone."""
        x = np.array(x, dtype=np.float64)
        values = self._evaluator.hessian(x, *self._weights(lagrange))
        return self._hessian_layout(self._finite("hessian", x, values))

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector | None = None) -> Vector:
        """That Hessian times `v`."""
        x, v = np.array(x, dtype=np.float64), np.array(v, dtype=np.float64).ravel()
        product = self._evaluator.hessian_vector(x, v, *self._weights(lagrange))
        return self._finite("hessian", x, product) if all_finite(v) else product

    def _weights(self, lagrange: Vector | None) -> tuple[Vector, float]:
        return (self._no_multipliers, 1.0) if lagrange is None else (lagrange, 0.0)

    @cached_property
    def _jacobian_layout(self) -> Callable[[Vector], sparse.csr_array]:
        rows, columns = self._evaluator.jacobianstructure()
        return _layout(rows, columns, np.arange(rows.size), (self._evaluator.m, self._evaluator.n))

    @cached_property
    def _hessian_layout(self) -> Callable[[Vector], sparse.csr_array]:
        (rows, columns), sources = both_triangles(self._evaluator.hessianstructure())
        return _layout(rows, columns, sources, (self._evaluator.n, self._evaluator.n))


def _layout(
    rows: Indices, columns: Indices, sources: Indices, shape: tuple[int, int]
) -> Callable[[Vector], sparse.csr_array]:
    """A function that puts `values[sources]` at these places of a fresh matrix, having sorted them once."""
    pattern = sparse.csr_array((sources, (rows, columns)), shape)
    return lambda values: sparse.csr_array((values[pattern.data], pattern.indices.copy(), pattern.indptr.copy()), shape)
