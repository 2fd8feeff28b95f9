"""The flat protocol between the engines, which evaluate, and the solvers."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Structure = tuple[Indices, Indices]


class Evaluator(Protocol):
    """Values and derivatives of `min f(x)` with constraint rows `g(x)`, at flat points.

    Inputs of any real dtype or stride are accepted, and a wrong length raises ValueError. Results
    are fresh, unless `out`, a contiguous float64 vector, is given to be filled and returned. A
    failed evaluation gives NaN; other exceptions from the user's code pass through.
    """

    @property
    def n(self) -> int: ...

    @property
    def m(self) -> int: ...

    def objective(self, x: Vector) -> float: ...

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector: ...

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        """The Lagrangian Hessian times `v`, without forming the matrix."""

    def jacobianstructure(self) -> Structure:
        """Read-only rows and columns, sorted by row and then column, without duplicates."""

    def hessianstructure(self) -> Structure:
        """Likewise for the lower triangle. Raises HessianUnavailableError where there is none."""

    def linear_rows(self) -> Mask:
        """Per constraint row, whether its derivative is proven to be the same at every point."""

    def is_quadratic(self) -> bool:
        """Whether every row is linear and the objective's Hessian is proven constant."""


def jacobian_matrix(evaluator: Evaluator, x: Vector) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((evaluator.jacobian(x), evaluator.jacobianstructure()), (evaluator.m, evaluator.n))
