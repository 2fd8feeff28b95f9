"""The first and second derivatives of determinants, in a form that holds at singular matrices too.

Autograd computes them from the inverse. With A = U S Vᴴ and F = Uᴴ dA V, the determinant changes in proportion to
Σᵢ cᵢ Fᵢᵢ + Σᵢ<ⱼ cᵢⱼ (Fᵢᵢ Fⱼⱼ - Fᵢⱼ Fⱼᵢ). Each c is the product of the other singular values, so nothing is divided by a
singular value.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Expansion(NamedTuple):
    """A function of A to second order, in F = P dA Q, where P A Q is diagonal.

    The second derivative is Σ cᵢⱼ (Fᵢᵢ F'ⱼⱼ - Fᵢⱼ F'ⱼᵢ) for a determinant, and -Σ Fᵢⱼ F'ⱼᵢ for its logarithm.
    """

    left: Tensor  # P
    right: Tensor | None = None  # Q, unless it is the identity
    pairs: Tensor | None = None  # a determinant's c

    def turned(self, change: Tensor) -> Tensor:
        return self.left @ change if self.right is None else self.left @ change @ self.right

    def turned_back(self, adjoint: Tensor) -> Tensor:
        return self.left.mT @ adjoint if self.right is None else self.left.mT @ adjoint @ self.right.mT

    def hessian_times(self, turned: Tensor) -> Tensor:
        if self.pairs is None:
            return -turned.mT
        return (self.pairs * turned.diagonal(0, -2, -1)[..., None, :]).sum(-1).diag_embed() - self.pairs * turned.mT


def equilibrated(matrices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices with rows and columns of like size, so that units do not matter; and what each was divided by."""
    divisors = []
    for axis in (-1, -2):
        largest = matrices.abs().amax(axis, keepdim=True)
        divisors.append(largest.masked_fill(largest == 0, 1.0))
        matrices = matrices / divisors[-1]
    return matrices, divisors[0], divisors[1]


def by_singular_values(matrices: Tensor) -> tuple[Tensor, Expansion]:
    """The determinants' gradients and expansion. Products are taken as sums of logarithms, to keep them in range."""
    scaled, rows, columns = equilibrated(torch.where(matrices.isfinite(), matrices, 0))
    left, values, right = torch.linalg.svd(scaled)
    sign = torch.linalg.det(left @ right).sgn()[..., None, None] + 0 * matrices.sum((-2, -1), True)  # NaN stays NaN
    divided_out = (rows.log() + columns.mT.log()).sum(-2, keepdim=True)
    is_own = torch.eye(values.shape[-1], dtype=torch.bool, device=values.device)
    others = torch.where(is_own, 0.0, values.log()[..., None, :])
    before, after = (torch.nn.functional.pad(each, (1, -1)).cumsum(-1) for each in (others, others.flip(-1)))
    singles = sign * (divided_out + others.sum(-1, keepdim=True)).exp()
    pairs = torch.where(is_own, 0.0, sign * (divided_out + before + after.flip(-1)).exp())
    expansion = Expansion((left / rows).mH, (right / columns).mH, pairs)
    return expansion.turned_back(torch.where(is_own, singles, 0.0)), expansion
