"""Factorisations that autograd differentiates wrongly or not at all."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.pytorch.corrections.scope import is_left_to_autograd
from nlpbridge.pytorch.determinants import by_singular_values, equilibrated

# Autograd's second derivative of a determinant, through the inverse, loses about as many digits as this ratio of the
# smallest singular value to the largest has.
NEARLY_SINGULAR = 1e-4


def determinant(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`det`, with derivatives that hold at singular matrices too."""
    result = func(*args, **kwargs)
    matrix = next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    if not is_left_to_autograd(result) or not matrix.numel() or not matrix.isfinite().all():
        return result
    values = torch.linalg.svdvals(equilibrated(matrix.detach())[0])
    if (values[..., -1] > NEARLY_SINGULAR * values[..., 0]).all():
        return result
    gradient, expansion = by_singular_values(matrix.detach())
    change = matrix - matrix.detach()  # zero, but with the matrix's derivatives
    turned = expansion.turned(change)
    return result.detach() + (gradient * change + turned * expansion.hessian_times(turned) / 2).sum((-2, -1))


def qr(func: Any, *args: Any, **kwargs: Any) -> Any:
    """The derivative of R needs Q, which the mode "r" leaves out."""
    if (args[1] if len(args) > 1 else kwargs.get("mode")) != "r":
        return func(*args, **kwargs)
    found = func(*args[:1], **kwargs | {"mode": "reduced"})
    return type(found)((torch.empty(0, dtype=found.R.dtype, device=found.R.device), found.R))
