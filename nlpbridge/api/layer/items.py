"""The items of one call of a Layer: for each, its params and the other arguments of its solve."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.layer.inputs import LIMITS, PARAMS, X0, Slot
from nlpbridge.api.layer.limits import LearntLimits
from nlpbridge.model.model import Capture
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.params import Params
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers.strategy.batch.items import PerItem, joined


class ParamValues:
    """A checked copy of each item's params. They never change, and hold no graph. The batch must not be empty."""

    def __init__(self, params: Params, tensors: Sequence[Tensor]) -> None:
        self.is_batched = [tensor.ndim > len(shape) for tensor, shape in zip(tensors, params.shapes, strict=True)]

        def read(item: int) -> Sequence[Tensor]:
            own = (tensor[item] if self.is_batched[k] else tensor for k, tensor in enumerate(tensors))
            return params.read(dict(zip(params.names, own, strict=True)))

        with outside_inference():
            self._values = list(read(0))
            for k in np.flatnonzero(self.is_batched).tolist():
                tensor, first = tensors[k], self._values[k]
                if first.is_floating_point():
                    self._values[k] = tensor.detach().to(first, copy=True, memory_format=torch.contiguous_format)
                else:  # each value must be shown to fit the type
                    self._values[k] = torch.stack([read(item)[k] for item in range(len(tensor))])

    def of(self, item: int) -> list[Tensor]:
        """As `Params.read` gives them."""
        with outside_inference():
            return [value[item].clone() if self.is_batched[k] else value for k, value in enumerate(self._values)]

    def flat(self) -> PerItem:
        arrays = zip((value.numpy(force=True) for value in self._values), self.is_batched, strict=True)
        return joined([array.reshape(len(array), -1) if is_batched else array.ravel() for array, is_batched in arrays])


class Starts:
    """The inputs that are not params: starts, warm starts, and the limits that `learnt` lists."""

    def __init__(
        self,
        definition: Definition,
        shared: SolveArguments,
        inputs: Sequence[tuple[Slot, Tensor]],
        learnt: Sequence[Tensor],
    ) -> None:
        self._definition, self._shared, self._learnt = definition, shared, learnt
        self._inputs = [
            (slot, slot.is_batched(tensor), tensor.detach().double().numpy(force=True).copy())
            for slot, tensor in inputs
            if slot.role != PARAMS
        ]
        self.are_batched = any(is_batched for _, is_batched, _ in self._inputs)
        self._limits: dict[Any, LearntLimits] = {}

    def limits(self, capture: Capture) -> LearntLimits:
        rows = self._definition.rows(capture).layout
        if rows not in self._limits:
            self._limits[rows] = LearntLimits(self._learnt, self._definition, rows, self._shared)
        return self._limits[rows]

    def arguments(self, item: int, capture: Capture) -> SolveArguments:
        shared, own, state = self._shared, dict[str, Any](), dict[str, Any]()
        for slot, is_batched, values in self._inputs:
            value = values[item] if is_batched else values
            if slot.role == LIMITS:
                others = self._definition.bounds(capture, shared.lower, shared.upper, shared.limits)
                own |= self.limits(capture).arguments(others, value)
            else:
                (own if slot.role == X0 else state).setdefault(slot.role, {})[slot.name] = value
        return replace(shared, **own, warm_start=state or shared.warm_start)
