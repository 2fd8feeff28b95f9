"""Factorisations that autograd differentiates wrongly or not at all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.pytorch.corrections.scope import is_left_to_autograd

# Autograd's second derivative of a determinant, through the inverse, loses about as many digits as this ratio of the
# smallest singular value to the largest has.
NEARLY_SINGULAR = 1e-4


def determinant(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """With derivatives that hold at singular matrices too."""
    result = func(*args, **kwargs)
    matrix = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    if not is_left_to_autograd(result) or not matrix.numel() or not matrix.isfinite().all():
        return result
    # With rows and columns of like size, the singular values do not depend on their units.
    rows = _sizes(matrix, -1)
    columns = _sizes(matrix / rows, -2)
    scaled = matrix / rows / columns
    values = torch.linalg.svdvals(scaled.detach())
    if (values[..., -1] > NEARLY_SINGULAR * values[..., 0]).all():
        return result
    expansion = _expansion(scaled) * (rows.squeeze(-1) * columns.squeeze(-2)).prod(-1)
    return result.detach() + (expansion - expansion.detach())


def _sizes(matrix: Tensor, dim: int) -> Tensor:
    largest = matrix.detach().abs().amax(dim, keepdim=True)
    return largest.masked_fill(largest == 0, 1.0)


def _expansion(matrix: Tensor) -> Tensor:
    """The change in the determinant, to second order, with no division.

    With A = U (S + E) Vᴴ and E zero here, det(S + E) changes by Σᵢ cᵢ Eᵢᵢ + Σᵢ<ⱼ cᵢⱼ (Eᵢᵢ Eⱼⱼ - Eᵢⱼ Eⱼᵢ), where each c
    is the product of the other singular values.
    """
    left, values, right = torch.linalg.svd(matrix.detach())
    change = left.mH @ (matrix - matrix.detach()) @ right.mH
    diagonal, ones = change.diagonal(dim1=-2, dim2=-1), torch.ones_like(values)
    is_own = torch.eye(values.shape[-1], dtype=torch.bool, device=matrix.device)
    without_one = torch.where(is_own, 1.0, values[..., None, :])
    before = torch.cat([ones[..., None], without_one[..., :-1].cumprod(-1)], -1)
    after = torch.cat([without_one[..., 1:].flip(-1).cumprod(-1).flip(-1), ones[..., None]], -1)
    minors = diagonal[..., None] * diagonal[..., None, :] - change * change.mT
    total = (without_one.prod(-1) * diagonal).sum(-1) + (before * after * minors).sum((-2, -1)) / 2
    return torch.linalg.det(left @ right) * total


def qr(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The derivative of R needs Q, which the mode "r" leaves out."""
    if (args[1] if len(args) > 1 else kwargs.get("mode")) != "r":
        return func(*args, **kwargs)
    found = func(*args[:1], **kwargs | {"mode": "reduced"})
    return type(found)((torch.empty(0, dtype=found.R.dtype, device=found.R.device), found.R))
