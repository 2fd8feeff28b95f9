"""The derivatives of solves, Cholesky factors and determinants on whole tensors, given the factors at a point.

With a bar for an adjoint, and two directions d and d':

    x = A⁻¹ b      dx = A⁻¹ (db - dA x)     w = A⁻ᵀ x̄, Ā = -w xᵀ      x̄ · d'dx = -wᵀ (dA d'x + d'A dx)
    L Lᵀ = A       dL Lᵀ + L dLᵀ = dA       Ā, symmetric, likewise    L̄ · d'dL = -2 (Ā dL) · d'L
    log |det A|    tr(F), F = A⁻¹ dA        Ā = A⁻ᵀ                   -tr(F F')

Matrices are (batch, n, n), and a tangent has its directions before that.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from nlpbridge.compiler.stages.factors import LU, Cholesky, KnownInverse, Triangle, identities_like
from nlpbridge.pytorch.determinants import Expansion, by_singular_values

# A larger Cholesky factor is differentiated by halves, which takes a fifth of the multiplications but more calls.
LARGEST_UNSPLIT = 96
# A determinant's second derivative through the inverse loses as many digits as the condition number has.
ILL_CONDITIONED = 1e6


class MatrixRule(ABC):
    """A function of a matrix, and perhaps of right sides. Autograd can record it.

    Its backward pass is then `vjp`, which is differentiable too, for the sake of second derivatives.
    """

    def __call__(self, *operands: Tensor) -> Tensor:
        return _Recorded.apply(self, *operands) if _is_recording(*operands) else self.value(*operands)

    @abstractmethod
    def value(self, *operands: Tensor) -> Tensor: ...

    @abstractmethod
    def vjp(self, adjoint: Tensor, result: Tensor, matrix: Tensor, of_matrix: bool) -> Sequence[Tensor | None]:
        """The adjoints of the operands. The matrix's is needed only if `of_matrix`."""


def _is_recording(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rule: MatrixRule, *operands: Tensor) -> Tensor:
        ctx.rule, result = rule, rule.value(*operands).detach()  # a tensor that the rule keeps must not hold the graph
        ctx.save_for_backward(result, operands[0])
        return result

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> Any:
        result, matrix = ctx.saved_tensors
        return None, *ctx.rule.vjp(adjoints[0], result, matrix, ctx.needs_input_grad[1])


class SolveRule(MatrixRule):
    def __init__(self, factors: LU | Cholesky | Triangle | KnownInverse, transposed: bool) -> None:
        self._factors, self._transposed = factors, transposed

    def value(self, *operands: Tensor) -> Tensor:
        return self._factors.solve(operands[-1], self._transposed)

    def of_each_direction(self, right: Tensor) -> Tensor:
        count, batch, size, width = right.shape
        found = self.value(right.permute(1, 2, 0, 3).reshape(batch, size, count * width))
        return found.unflatten(2, (count, width)).permute(2, 0, 1, 3)

    def transposed(self) -> SolveRule:
        return SolveRule(self._factors, not self._transposed)

    def vjp(self, adjoint: Tensor, result: Tensor, matrix: Tensor, of_matrix: bool) -> Sequence[Tensor | None]:
        weights = self.transposed()(matrix.mT, adjoint)
        if not of_matrix:
            return None, weights
        return -weights * result.mT if result.shape[-1] == 1 else -weights @ result.mT, weights


class InverseRule(SolveRule):
    """A solve whose right side is the identity. Then each further solve is a product, which is faster."""

    def __init__(self, factors: LU, transposed: bool) -> None:
        super().__init__(KnownInverse(factors.inverse), transposed)
        self._inverse = factors.inverse.mT if transposed else factors.inverse

    def value(self, *operands: Tensor) -> Tensor:
        return self._inverse

    def of_each_direction(self, right: Tensor) -> Tensor:
        return self._inverse @ right


class CholeskyRule(MatrixRule):
    def __init__(self, factors: Cholesky) -> None:
        self._lower = factors.lower

    def value(self, *operands: Tensor) -> Tensor:
        return self._lower

    def tangent(self, change: Tensor) -> Tensor:
        found = change.new_zeros(change.shape)
        _fill_cholesky_tangent(self._lower, change, found)
        return found

    def vjp(self, adjoint: Tensor, result: Tensor, matrix: Tensor, of_matrix: bool) -> Sequence[Tensor | None]:
        return [_cholesky_adjoint(result, adjoint)]


def _halves(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The upper left, lower left and lower right blocks."""
    sizes = [matrix.shape[-1] // 2, (matrix.shape[-1] + 1) // 2]
    top, bottom = matrix.split(sizes, -2)
    return top.split(sizes, -1)[0], *bottom.split(sizes, -1)


def _lower_half(matrix: Tensor) -> Tensor:
    """The lower triangle with its diagonal halved. Adding its transpose gives a symmetric matrix back."""
    half = matrix.tril()
    half.diagonal(0, -2, -1).mul_(0.5)
    return half


def _fill_cholesky_tangent(lower: Tensor, change: Tensor, out: Tensor) -> None:
    """Differentiates L₁₁ = chol(A₁₁), L₂₁ = A₂₁ L₁₁⁻ᵀ and L₂₂ = chol(A₂₂ - L₂₁ L₂₁ᵀ)."""
    if lower.shape[-1] <= LARGEST_UNSPLIT:
        inverse = solve_triangular(lower, identities_like(lower), upper=False)  # once, for all directions
        half = inverse @ _lower_half(change) @ inverse.mT
        out.copy_(lower @ _lower_half(half + half.mT))
        return
    (first, below, last), changes, outs = _halves(lower), _halves(change), _halves(out)
    _fill_cholesky_tangent(first, changes[0], outs[0])
    outs[1].copy_(solve_triangular(first.mT, changes[1] - below @ outs[0].mT, upper=True, left=False))
    product = outs[1] @ below.mT
    _fill_cholesky_tangent(last, changes[2] - product - product.mT, outs[2])


def _cholesky_adjoint(lower: Tensor, adjoint: Tensor) -> Tensor:
    """The same steps backwards. The result is a lower triangle, and its symmetric part is the Ā above."""
    if lower.shape[-1] <= LARGEST_UNSPLIT:
        half = _lower_half(lower.mT @ adjoint.tril())
        halfway = solve_triangular(lower.mT, half + half.mT, upper=True)
        return _lower_half(solve_triangular(lower, halfway, upper=False, left=False))
    (first, below, last), adjoints = _halves(lower), _halves(adjoint)
    of_last = _cholesky_adjoint(last, adjoints[2])
    of_below = solve_triangular(first, adjoints[1] - (of_last + of_last.mT) @ below, upper=False, left=False)
    of_first = _cholesky_adjoint(first, adjoints[0] - of_below.mT @ below)
    top = torch.nn.functional.pad(of_first, (0, last.shape[-1]))
    return torch.cat([top, torch.cat([of_below, of_last], -1)], -2)


class LogDeterminantRule(MatrixRule):
    def __init__(self, factors: LU) -> None:
        self._factors = factors

    def value(self, *operands: Tensor) -> Tensor:
        return self._factors.log_determinant()[:, None, None]

    @cached_property
    def gradient(self) -> Tensor:
        return self._factors.inverse.mT

    @cached_property
    def expansion(self) -> Expansion:
        return Expansion(self._factors.inverse)

    def vjp(self, adjoint: Tensor, result: Tensor, matrix: Tensor, of_matrix: bool) -> Sequence[Tensor | None]:
        if not _is_recording(matrix):
            return [adjoint * self.gradient]
        change, own = matrix - matrix.detach(), self.expansion  # zero, but with the matrix's derivatives
        return [adjoint * (self.gradient + own.turned_back(own.hessian_times(own.turned(change))))]


class DeterminantRule(LogDeterminantRule):
    """By the inverse where that is accurate, and else by singular values, so that it holds at singular matrices."""

    def __init__(self, factors: LU, matrices: Tensor) -> None:
        super().__init__(factors)
        self._matrices = matrices

    def value(self, *operands: Tensor) -> Tensor:
        return self._factors.determinant()[:, None, None]

    @cached_property
    def gradient(self) -> Tensor:
        cofactors = self.value() * self._factors.inverse.mT
        return cofactors if cofactors.sum().isfinite() else self._by_singular_values[0]

    @cached_property
    def expansion(self) -> Expansion:
        inverse = self._factors.inverse
        conditions = self._matrices.abs().amax((1, 2)) * inverse.abs().amax((1, 2))
        if not (conditions < ILL_CONDITIONED).all():
            return self._by_singular_values[1]
        is_own = torch.eye(inverse.shape[-1], dtype=torch.bool, device=inverse.device)
        return Expansion(inverse, None, torch.where(is_own, 0.0, self.value()))

    @cached_property
    def _by_singular_values(self) -> tuple[Tensor, Expansion]:
        return by_singular_values(self._matrices)
