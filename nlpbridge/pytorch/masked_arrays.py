"""NumPy's masked arrays. PyTorch and `np.asarray` drop the mask, and would use the values that it hides."""

from __future__ import annotations

from typing import Any

import numpy as np

from nlpbridge.errors import ModelError
from nlpbridge.pytorch import faults

_FIX = "Keep only the valid entries, as with x[~y.mask] and y.compressed(), or give each a value with .filled(...)."


def has_masked_entries(value: Any) -> bool:
    """Whether it is an array with masked entries, or a list or tuple that holds one."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(has_masked_entries, value))
    return isinstance(value, np.ma.MaskedArray) and bool(np.ma.is_masked(value))


def require_unmasked(value: Any, what: str) -> None:
    """For an argument, which `what` names."""
    if has_masked_entries(value):
        raise ModelError(f"{what} has masked entries. {_FIX}")


def require_unmasked_operand(value: Any, function: str) -> None:
    """For an array that the user's function of this name is using now."""
    if has_masked_entries(value):
        raise faults.model_error(function, "an array has masked entries, whose hidden values would be used", _FIX)
