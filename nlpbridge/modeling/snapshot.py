"""Notices that a tensor or an array has been changed in place."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


class ArraySnapshot:
    """The present contents of the tensors and arrays in `value`, which may be nested in dicts, lists and modules."""

    def __init__(self, value: Any) -> None:
        self._arrays = list(arrays_in(value))
        self._contents = list(map(contents, self._arrays))

    def has_changed(self) -> bool:
        # A tensor's version would miss a write through `.data` or NumPy.
        return bool(self._arrays) and self._contents != list(map(contents, self._arrays))


def arrays_in(value: Any) -> Iterator[Tensor | np.ndarray]:
    if isinstance(value, Tensor | np.ndarray):
        yield value
    elif isinstance(value, nn.Module):
        yield from value.parameters()
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) is not float:
                yield from arrays_in(item)


def contents(array: Tensor | np.ndarray) -> bytes:
    if isinstance(array, np.ndarray):
        return array.tobytes()
    if array.dtype is torch.bfloat16 or array.layout is not torch.strided:  # NumPy has neither
        array = array.to_dense().double()
    return array.numpy(force=True).tobytes()
