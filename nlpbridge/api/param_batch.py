"""The params of one call of a Layer, some of which have a value for each item of a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array
from nlpbridge.modeling.params import Params
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers.strategy.batch.items import PerItem, joined


class ParamBatch:
    """`leaves` are the user's own, with their graphs. `shape` is the batch's, and is empty for a single solve."""

    def __init__(self, params: Params, sources: Sequence[Any]) -> None:
        self._params, self.leaves = params, [_with_dimensions(source) for source in sources]
        self.is_batched = [leaf.ndim == len(shape) + 1 for leaf, shape in zip(self.leaves, params.shapes, strict=True)]
        sizes = {params.names[k]: len(leaf) for k, leaf in enumerate(self.leaves) if self.is_batched[k]}
        if len(set(sizes.values())) > 1:
            raise ModelError(f"The params disagree about the size of the batch: {sizes}.")
        self.shape = tuple(set(sizes.values()))
        self.total = self.shape[0] if self.shape else 1

    def given(self, item: int) -> dict[str, Any]:
        """One item's, as `solve` takes them."""
        own = (leaf[item] if self.is_batched[k] else leaf for k, leaf in enumerate(self.leaves))
        return dict(zip(self._params.names, own, strict=True))

    def read(self) -> ParamValues:
        """A checked copy of the present values. The batch must not be empty."""
        with outside_inference():
            values = list(self._params.read(self.given(0)))
            for k in np.flatnonzero(self.is_batched).tolist():
                leaf, first = self.leaves[k], values[k]
                if not first.is_floating_point():  # each value must be shown to fit the type
                    values[k] = torch.stack([self._params.read(self.given(item))[k] for item in range(self.total)])
                elif isinstance(leaf, Tensor):
                    values[k] = leaf.detach().to(first, copy=True, memory_format=torch.contiguous_format)
                else:
                    values[k] = torch.from_numpy(as_array(leaf, "params").copy()).to(first)
        return ParamValues(values, self.is_batched)


class ParamValues:
    """They never change, and hold no graph."""

    def __init__(self, values: Sequence[Tensor], is_batched: Sequence[bool]) -> None:
        self._pairs = list(zip(values, is_batched, strict=True))

    def of(self, item: int) -> list[Tensor]:
        """As `Params.read` gives them."""
        with outside_inference():
            return [value[item].clone() if is_batched else value for value, is_batched in self._pairs]

    def flat(self) -> PerItem:
        arrays = ((value.numpy(force=True), is_batched) for value, is_batched in self._pairs)
        return joined([array.reshape(len(array), -1) if is_batched else array.ravel() for array, is_batched in arrays])


def _with_dimensions(source: Any) -> Any:
    """A param as a tensor or an array, so that it can be seen to be a batch."""
    if isinstance(source, Tensor | np.ndarray):
        return source
    if any(tensor.requires_grad for tensor in tensors_in(source)):
        return torch.stack([torch.as_tensor(_with_dimensions(item), dtype=torch.float64) for item in source])
    return as_array(source, "params")


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
