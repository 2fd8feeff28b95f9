"""LAPACK's factorisations of a batch of matrices. None raises, or makes a device wait, when a matrix has no factors."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor


class LU:
    def __init__(self, matrices: Tensor) -> None:
        self.packed, self.pivots, self.info = torch.linalg.lu_factor_ex(matrices)

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        return torch.linalg.lu_solve(self.packed, self.pivots, right, adjoint=transposed)

    @cached_property
    def inverse(self) -> Tensor:
        return self.solve(identities_like(self.packed), transposed=True).mT  # row-major, as other tensors are

    @cached_property
    def sign(self) -> Tensor:
        """The sign of each determinant."""
        unmoved = torch.arange(1, self.pivots.shape[1] + 1, device=self.pivots.device)
        signs = self._diagonal.sign()
        return torch.where(self.pivots == unmoved, signs, -signs).prod(1)

    def determinant(self) -> Tensor:
        return self.sign * self._diagonal.prod(1).abs()

    def log_determinant(self) -> Tensor:
        return self._diagonal.abs().log().sum(1)

    @property
    def _diagonal(self) -> Tensor:
        return self.packed.diagonal(0, 1, 2)


class Cholesky:
    """Reads the lower triangles. The factor of a matrix that is not positive definite is NaN throughout."""

    def __init__(self, matrices: Tensor) -> None:
        upper, self.info = torch.linalg.cholesky_ex(matrices.mT, upper=True)  # LAPACK's layout, so nothing is turned
        self.lower = upper.mT.masked_fill_(self.info[:, None, None] != 0, torch.nan)

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        halfway = torch.linalg.solve_triangular(self.lower, right, upper=False)  # cholesky_solve would copy the factor
        return torch.linalg.solve_triangular(self.lower.mT, halfway, upper=True)


class Triangle:
    def __init__(self, matrices: Tensor, upper: bool) -> None:
        self._matrices, self._upper = matrices, upper

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        matrices = self._matrices.mT if transposed else self._matrices
        return torch.linalg.solve_triangular(matrices, right, upper=self._upper != transposed)


class KnownInverse:
    def __init__(self, inverse: Tensor) -> None:
        self._inverse = inverse

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        return (self._inverse.mT if transposed else self._inverse) @ right


def identities_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device).expand_as(matrices)
