"""Derivatives of code that overwrites a tensor which autograd has saved, as `y[1] = y[1] * y[0]` does."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from nlpbridge.pytorch import torch_internals


def is_overwritten(error: BaseException) -> bool:
    """Whether a backward pass raised this because of such a write."""
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


def saving_copies() -> AbstractContextManager[None]:
    """While this is active, autograd saves copies, which no later write can reach."""
    return torch.autograd.graph.saved_tensors_hooks(_copy, lambda copy: copy)


def _copy(tensor: Tensor) -> Tensor:
    with torch_internals.no_function_modes():
        return tensor.detach().clone()
