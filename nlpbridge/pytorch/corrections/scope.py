"""When a correction that looks at values may be applied."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.pytorch import torch_internals


def is_left_to_autograd(result: Any) -> bool:
    """Whether autograd will differentiate this result at these very values.

    Not so in a capture, whose record must hold at every point, and whose rules make the same corrections.
    """
    if not (isinstance(result, Tensor) and result.requires_grad and torch.is_grad_enabled()):
        return False
    if result.layout is not torch.strided or torch_internals.under_func_transform():
        return False
    return not hasattr(result.untyped_storage(), "nlpbridge_content")  # the mark of aliasing.Memory
