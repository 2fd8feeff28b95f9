"""All that one call of a Layer is given, as a list of tensors that autograd and torch.func can follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.params import as_leaf
from nlpbridge.modeling.pytree import label
from nlpbridge.modeling.snapshot import arrays_in
from nlpbridge.modeling.variables import Variables
from nlpbridge.modeling.warm_start import require_state

PARAMS, LIMITS, X0 = "params", "limits", "x0"  # the other roles are the keys of a warm start


class Slot(NamedTuple):
    """What an input is. It has a value for each item if it has one more dimension than `shape`."""

    role: str
    name: str
    shape: tuple[int, ...]

    def is_batched(self, tensor: Tensor) -> bool:
        return tensor.ndim > len(self.shape)


class CallInputs:
    """The params come first, in their order."""

    def __init__(self) -> None:
        self.slots: list[Slot] = []
        self._tensors: list[Tensor] = []
        self._batches: dict[str, torch.Size] = {}

    def add(self, slot: Slot, tensor: Tensor) -> None:
        rank, what = tensor.ndim - len(slot.shape), _label(slot)
        if rank < 0 or tensor.shape[rank:] != slot.shape:
            raise ModelError(
                f"{what} has shape {tuple(tensor.shape)}, but the problem was made with {tuple(slot.shape)}. "
                "Only the dimensions of a batch may be added, in front."
            )
        self.slots.append(slot)
        self._tensors.append(tensor)
        if rank:
            self._batches[what] = tensor.shape[:rank]

    def add_point(self, role: str, point: Any, variables: Variables) -> None:
        for name, value in variables.named(point) if point is not None else ():
            block = variables.layout.blocks[variables.position(name, _argument(role))]
            self._add_constant(Slot(role, name, block.shape), value)

    def add_warm_start(self, state: Any, variables: Variables, rows: Layout) -> None:
        require_state(state)
        for key in ("x", "bound_multipliers"):
            self.add_point(key, state.get(key), variables)
        for name, value in (state.get("multipliers") or {}).items():
            self._add_constant(Slot("multipliers", name, rows.block(name, "warm_start['multipliers']").shape), value)

    def add_results(self, results: Sequence[Result], variables: Variables, rows: Layout) -> None:
        """One for each item, in the order of `Layer.results`."""
        shape = self.shape() if self._batches else (len(results),)
        if not all(isinstance(result, Result) for result in results) or len(results) != torch.Size(shape).numel():
            raise ModelError(f"A list as warm_start must have one Result for each item of the batch {tuple(shape)}.")
        if results:
            self.add_warm_start(_stacked([result.state_dict() for result in results], shape), variables, rows)

    def _add_constant(self, slot: Slot, value: Any) -> None:
        self.add(slot, as_tensor(value, _label(slot)).detach())

    def shape(self) -> torch.Size:
        """That of the batch."""
        shapes = set(self._batches.values())
        try:
            return torch.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), torch.Size())
        except RuntimeError:
            sizes = ", ".join(f"{what} has {tuple(shape)}" for what, shape in self._batches.items())
            raise ModelError(f"The inputs disagree about the size of the batch: {sizes}.") from None

    def flattened(self, shape: torch.Size) -> list[Tensor]:
        """The tensors, each with one batch dimension or none."""
        return [
            tensor.expand(*shape, *slot.shape).reshape(shape.numel(), *slot.shape)
            if slot.is_batched(tensor) and (len(shape) > 1 or tensor.shape[0] != shape[0])
            else tensor
            for slot, tensor in zip(self.slots, self._tensors, strict=True)
        ]


def _argument(role: str) -> str:
    return role if role in (PARAMS, LIMITS, X0) else label("warm_start", role)


def _label(slot: Slot) -> str:
    return label(_argument(slot.role), slot.name)


def _stacked(values: Sequence[Any], shape: Sequence[int]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _stacked([value[key] for value in values], shape) for key in values[0]}
    return torch.stack(list(values)).reshape((*shape, *values[0].shape))


def as_tensor(value: Any, what: str) -> Tensor:
    """A tensor keeps its graph, and so do the tensors in a list."""
    if isinstance(value, Tensor) and not value.is_complex() and value.layout == torch.strided:
        return value
    if isinstance(value, list | tuple) and any(tensor.is_floating_point() for tensor in tensors_in(value)):
        items = [as_tensor(item, what).double() for item in value]
        if len({item.shape for item in items}) > 1:
            raise ModelError(f"{what} is ragged: its rows differ in length.")
        return torch.stack([item.to(items[0].device) for item in items])
    return as_leaf(value, what, torch.device("cpu"))


def floating_dtype(*arguments: Any) -> torch.dtype:
    """That of the tensors in the first of these arguments that has any, and otherwise float64."""
    for argument in arguments:
        if dtypes := {tensor.dtype for tensor in tensors_in(argument) if tensor.is_floating_point()}:
            return reduce(torch.promote_types, dtypes)
    return torch.float64


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (array for array in arrays_in(value) if isinstance(array, Tensor))


First = Callable[[], Sequence[Tensor]]  # gives the params of a call's first item, as `Params.read` does
