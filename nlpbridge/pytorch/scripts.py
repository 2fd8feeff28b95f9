"""Double precision inside TorchScript, whose operations bypass the function mode.

They are widened where they are dispatched. That is beneath autograd, which has by then saved the narrow operands for
its backward pass, so those are widened too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.precision import WIDER, Precision


def is_from_a_script(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "TorchScript interpreter" in str(error)


class Widening(torch_internals.DispatchMode):
    def __init__(self, precision: Precision) -> None:
        super().__init__()
        self._precision, self._outer_function_modes = precision, torch_internals.function_modes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        is_hidden = torch_internals.bypasses_function_mode(self._outer_function_modes)
        with torch_internals.no_function_modes():
            if not is_hidden or func.is_view:
                return func(*args, **(kwargs or {}))
            return func(
                *self._precision.widen(args), **{k: self._precision.widen(v) for k, v in (kwargs or {}).items()}
            )


def saving_wide(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, with whatever autograd saves in double precision."""
    with torch.autograd.graph.saved_tensors_hooks(_pack, _unpack):
        return function(*arguments)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    with torch_internals.no_function_modes():
        kept = tensor.detach().to(WIDER.get(tensor.dtype, tensor.dtype))
        return kept, torch_internals.version(kept)


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    if torch_internals.version(packed[0]) != packed[1]:  # hooks switch off autograd's own test of this
        raise RuntimeError("A tensor that is needed for a derivative has been modified by an in-place operation.")
    return packed[0]
