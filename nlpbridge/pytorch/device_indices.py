"""Checks of indices on a device, before a kernel gets them.

A solver visits points that the user never would, where `table[x.long()]` may be out of range or made from a NaN. The
CPU raises for that. A CUDA kernel asserts, and the process can then use the GPU no more. And where an index repeats,
the CPU keeps the last value written, but a GPU keeps any.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.corrections.indices import corrected_operation
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.torch_internals import names

_INDEX_DTYPES = (torch.int64, torch.int32)
_FOR_EACH_AXIS = names("index _unsafe_index index_put _unsafe_index_put _index_put_impl")
_ALONG_AN_AXIS = names(
    "gather index_select scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce"
)


def _indices(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    """Each index of the ATen operation, with the start and end of its range."""
    if name in _FOR_EACH_AXIS:
        axis = 0
        for index in args[1]:
            if index is not None and index.dtype in _INDEX_DTYPES:
                yield from ((index, -length, length) for length in args[0].shape[axis : axis + 1])
            axis += 1 if index is None or index.dtype in _INDEX_DTYPES else index.ndim
    elif name in _ALONG_AN_AXIS:
        length = args[0].size(args[1]) if args[0].ndim else 1
        yield args[2], -length if name == "index_fill" else 0, length
    elif name in ("take", "put"):
        yield args[1], -args[0].numel(), args[0].numel()
    elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
        yield args[1], 0, len(args[0])
    elif name in ("nll_loss_forward", "nll_loss2d_forward"):
        yield args[1].masked_fill(args[1] == args[4], 0), 0, args[0].size(min(1, args[0].ndim - 1))


def require_in_range(name: str, args: Sequence[Any]) -> None:
    """Raise IndexError if this operation would assert on a device. Each index costs a wait for that device."""
    if not args or not isinstance(args[0], Tensor) or args[0].is_cpu:
        return
    for index, start, end in _indices(name.removesuffix("_"), args):
        if (outside := (index < start) | (index >= end)).any():
            raise IndexError(f"index {index[outside][0].item()} of `{name}` is out of bounds for a size of {end}")


class IndexCheck(torch_internals.DispatchMode):
    """Checks the indices of one run, once that has made integers from floats or booleans: until then, none can vary.

    It also makes each write on a device keep the value that the CPU would.
    """

    def __init__(self) -> None:
        super().__init__()
        self._may_vary = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        with torch_internals.no_function_modes():
            name = func.overloadpacket.__name__.removesuffix("_") if func.namespace == "aten" else ""
            if self._may_vary:
                require_in_range(name, args)
            if args and isinstance(args[0], Tensor) and not args[0].is_cpu:
                args = corrected_operation(name, args, kwargs or {})
            result = func(*args, **kwargs or {})
            if not self._may_vary and any(map(_holds_integers, tensors_in([result]))):
                self._may_vary = not all(map(_holds_integers, tensors_in(args)))
        return result

    def run(self, work: Callable[[], Any]) -> Any:
        with self:
            return work()


def _holds_integers(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
