"""Where each named tensor lies in a flat vector."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import Array, indexed, unknown_name
from nlpbridge.modeling.pytree import Tree, unflatten
from nlpbridge.nlp import Indices, Vector

_MOST_LISTED = 8


@dataclass(frozen=True, slots=True)
class Block:
    """One tensor's stretch of the flat vector."""

    name: str
    shape: tuple[int, ...]
    start: int
    stop: int

    def view(self, flat: Vector) -> Array:
        """This block of `flat`, in its own shape and sharing memory."""
        return flat[self.start : self.stop].reshape(self.shape)


class Layout:
    """The variables, or the constraint rows, laid end to end. Plain data: it holds nothing of the user's."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], tree: Tree, device: torch.device) -> None:
        self.blocks: list[Block] = []
        self.size = 0
        for name, shape in shapes.items():
            start, self.size = self.size, self.size + math.prod(shape)
            self.blocks.append(Block(name, tuple(shape), start, self.size))
        self.by_name = {block.name: block for block in self.blocks}
        self.edges = (*(block.start for block in self.blocks), self.size)
        self.items: dict[str, list[tuple[int, ...]]] = {}  # for a block that was a list of tensors, their shapes
        self._shifts: dict[tuple[tuple[str, ...], int], Indices] = {}
        self.tree = tree
        self.device, self._is_on_the_cpu = device, device.type == "cpu"
        self._forms = [(block.shape, torch.float64) for block in self.blocks]
        is_flat = isinstance(tree, int) or list(tree.values()) == list(range(len(self.blocks)))
        self._keys = ([] if isinstance(tree, int) else list(tree)) if is_flat and self.blocks else None

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks)

    def extended(self, size: int) -> Layout:
        """With one more block, for what lifting the kinks adds. It cannot be unpacked."""
        name = "lifted kinks" + "'" * sum(name.startswith("lifted kinks") for name in self.by_name)
        other = Layout({block.name: block.shape for block in self} | {name: (size,)}, self.tree, self.device)
        other.items = self.items
        return other

    def tensors(self, flat: Vector) -> list[Tensor]:
        """A fresh tensor for each block, on the user's device."""
        tensors = [
            torch.from_numpy(flat[block.start : block.stop].reshape(block.shape).copy()) for block in self.blocks
        ]
        return tensors if self._is_on_the_cpu else [tensor.to(self.device) for tensor in tensors]

    def packed(self, value: Any) -> Vector | None:
        """The inverse of `unpack`, for a value that is just as that gives it on the CPU; None for any other.

        A controller passes such values at every step, and reading all the forms that users may write takes longer.
        """
        if self._keys is None or (self._keys and (type(value) is not dict or list(value) != self._keys)):
            return None
        tensors = value.values() if self._keys else [value]
        if [(each.shape, each.dtype) if type(each) is Tensor else None for each in tensors] != self._forms:
            return None
        try:
            return np.concatenate(list(map(Tensor.numpy, tensors)), axis=None)
        except (TypeError, RuntimeError):  # it is sparse, on a device, or requires a gradient
            return None

    def unpack(self, flat: Vector) -> Any:
        """`flat` in the user's structure, a module being the dict of its trainable parameters."""
        return unflatten(self.tree, self.tensors(flat))

    def shifted(self, names: tuple[str, ...], steps: int) -> Indices:
        """Where each entry comes from when these blocks move along their first dimension, the last step repeating."""
        sources = self._shifts.get((names, steps))
        if sources is None:
            sources = np.arange(self.size)
            for block in (self.by_name[name] for name in dict.fromkeys(names) if name in self.by_name):
                if not block.shape:
                    raise ModelError(f"{block.name!r} is a single number, and has no dimension to be shifted along.")
                items = self.items.get(block.name, ())
                length = len(items) if len(items) > 1 and len(set(items)) == 1 else block.shape[0]
                if block.stop > block.start:
                    own = sources[block.start : block.stop].reshape(length, -1)
                    own[:] = own[np.minimum(np.arange(length) + min(steps, length), length - 1)]
            self._shifts = {(names, steps): sources}
        return sources

    def block(self, name: str, argument: str) -> Block:
        """That of the constraint which this argument names."""
        if name not in self.by_name:
            raise unknown_name(argument, name, self.by_name, "constraint")
        return self.by_name[name]

    def block_at(self, position: int) -> Block:
        """The block that holds this position of the flat vector."""
        return self.blocks[bisect.bisect_right(self.blocks, position, key=lambda block: block.stop)]

    def entry(self, position: int) -> str:
        """The user's name for this position of the flat vector, such as `speed[3]`."""
        block = self.block_at(position)
        name = repr(block.name) if block.name.isdigit() else block.name  # a bare 0 would read as a number
        entry, offset = indexed(name, np.unravel_index(position - block.start, block.shape)), position - block.start
        for item, shape in enumerate(self.items.get(block.name, ())):
            if offset < math.prod(shape):
                return f"{entry} (item {item}{indexed(', entry ', np.unravel_index(offset, shape)) if shape else ''})"
            offset -= math.prod(shape)
        return entry

    def summary(self) -> str:
        """The first few names, with their shapes."""
        named = [f"{block.name} {block.shape}" if block.shape else block.name for block in self.blocks[:_MOST_LISTED]]
        more = len(self.blocks) - len(named)
        return ", ".join(named) + (f" and {more} more" if more else "")

    def require_ordered(self, lower: Vector, upper: Vector, kind: str) -> None:
        """Refuse limits that are NaN, or that no number satisfies."""
        valid = (lower <= upper) & (lower < np.inf) & (upper > -np.inf)
        if valid.all():
            return
        position = int(valid.argmin())
        low, high, entry = lower[position], upper[position], f"{kind} {self.entry(position)}"
        for side, value, unbounded in (("lower", low, -np.inf), ("upper", high, np.inf)):
            if np.isnan(value) or value == -unbounded:
                text = "NaN" if np.isnan(value) else f"{value:+}"
                raise ModelError(f"{side} is {text} for {entry}. Use None or {unbounded:+} for no limit.")
        raise ModelError(f"lower is above upper for {entry}: {float(low)!r} > {float(high)!r}.")
