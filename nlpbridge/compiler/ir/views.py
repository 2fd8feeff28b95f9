"""Nodes that only move entries: strided views and gathers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nlpbridge.compiler.ir.graph import Kind, Node, Picks, Shape, Strides, on_one_device

# An address is a source's number, shifted by this many bits, plus a flat position in that source.
# Indexing an array of addresses as the user indexed the tensor thus shows where each entry comes from.
SOURCE_SHIFT = 40
POSITION_MASK = (1 << SOURCE_SHIFT) - 1
LARGE_CONSTANT = 4096  # entries; a larger one, such as a network's weights, is reshaped without a copy


@lru_cache(maxsize=256)
def row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(0 if length == 1 else math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape))


def strided(array: NDArray[Any], shape: Shape, strides: Strides) -> NDArray[Any]:
    """What a view reads from `array`, as a NumPy view of it where it is contiguous."""
    flat = np.ascontiguousarray(array).reshape(-1)
    if 0 in shape:
        return np.empty(shape, flat.dtype)
    steps = tuple(step * flat.itemsize for step in strides.steps)
    return np.ndarray(shape, flat.dtype, flat, strides.offset * flat.itemsize, steps)  # checks the bounds


def may_overlap(shape: Sequence[int], steps: Sequence[int]) -> bool:
    """Whether a view may read an entry of its base more than once."""
    reach = 0
    for step, length in sorted(zip(steps, shape, strict=True)):
        if length > 1 and step <= reach:
            return True
        reach += step * (length - 1)
    return False


def without_repeats(node: Node) -> Shape:
    """A view's shape, with length 1 along each axis that it broadcasts."""
    return tuple(length if step else 1 for length, step in zip(node.shape, node.data.steps, strict=True))


def view(base: Node, shape: Shape, steps: Sequence[int], offset: int) -> Node:
    """Entries of `base`, taken in row-major order, at the given strides."""
    steps = tuple([0 if length == 1 else step for length, step in zip(shape, steps, strict=True)])
    if 0 in shape:
        return base.graph.constant(torch.empty(shape, device="cpu"))
    if base.kind is Kind.VIEW and base.data.steps == row_major(base.shape):
        base, offset = base.args[0], offset + base.data.offset
    if shape == base.shape and offset == 0 and steps == row_major(shape):
        return base
    if base.is_constant and base.size > LARGE_CONSTANT and math.prod(shape) == base.size and steps == row_major(shape):
        return base.graph.node(Kind.CONSTANT, (), shape, base.data.view(shape), key=base)
    if base.is_constant:
        return base.graph.constant(base.tensor().as_strided(shape, steps, offset))
    return base.graph.node(Kind.VIEW, (base,), shape, Strides(steps, offset))


def _base_and_strides(node: Node) -> tuple[Node, list[int], int]:
    if node.kind is Kind.VIEW:
        return node.args[0], list(node.data.steps), node.data.offset
    return node, list(row_major(node.shape)), 0


def reshape(node: Node, shape: Sequence[int]) -> Node:
    shape = tuple(shape)
    return node if shape == node.shape else view(node, shape, row_major(shape), 0)


def flatten(node: Node) -> Node:
    return reshape(node, (node.size,))


def permute(node: Node, axes: Sequence[int]) -> Node:
    base, steps, offset = _base_and_strides(node)
    return view(base, tuple(node.shape[axis] for axis in axes), [steps[axis] for axis in axes], offset)


def transpose(node: Node) -> Node:
    """Of its last two axes."""
    return move_last(node, [-1, -2])


def move_last(node: Node, axes: Sequence[int]) -> Node:
    return permute(node, _order_with_last(node.ndim, axes))


def move_back(node: Node, axes: Sequence[int]) -> Node:
    """The inverse of `move_last`."""
    return permute(node, np.argsort(_order_with_last(node.ndim, axes)).tolist())


def _order_with_last(ndim: int, axes: Sequence[int]) -> list[int]:
    last = [axis % ndim for axis in axes] if ndim else []
    return [axis for axis in range(ndim) if axis not in last] + last


def expand(node: Node, shape: Sequence[int]) -> Node:
    if tuple(shape) == node.shape:
        return node
    base, steps, offset = _base_and_strides(node)
    return view(base, tuple(shape), [0] * (len(shape) - node.ndim) + steps, offset)


def narrow(node: Node, axis: int, start: int, length: int) -> Node:
    base, steps, offset = _base_and_strides(node)
    shape = list(node.shape)
    shape[axis] = length
    return view(base, tuple(shape), steps, offset + start * steps[axis])


def select(node: Node, axis: int, index: int) -> Node:
    base, steps, offset = _base_and_strides(node)
    shape = list(node.shape)
    del shape[axis]
    offset += index * steps.pop(axis)
    return view(base, tuple(shape), steps, offset)


def addresses(source: int, shape: Shape) -> NDArray[np.int64]:
    start = source << SOURCE_SHIFT
    return np.arange(start, start + math.prod(shape), dtype=np.int64).reshape(shape)


def gather(sources: Sequence[Node], picked: NDArray[np.int64]) -> Node:
    """The entries at the given addresses."""
    graph, shape = sources[0].graph, picked.shape
    if not picked.size:
        return graph.constant(torch.empty(shape, device="cpu"))
    numbers, positions = (picked >> SOURCE_SHIFT).reshape(-1), (picked & POSITION_MASK).reshape(-1)
    first = int(numbers[0])
    if (numbers == first).all():
        source = sources[first]
        if (np.diff(positions) == 1).all():
            return view(source, shape, row_major(shape), int(positions[0]))
        args, numbers = (source,), np.zeros(len(numbers), np.int32)
    else:
        if len(sources) <= len(numbers):  # counting is faster than sorting
            is_used = np.bincount(numbers) > 0
            used, numbers = np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[numbers]
        else:
            used, numbers = np.unique(numbers, return_inverse=True)
        args = tuple(sources[number] for number in used.tolist())  # type: ignore[assignment]
    picks = Picks(numbers.astype(np.int32), positions.copy())
    if all(arg.is_constant for arg in args):
        values = torch.cat([tensor.reshape(-1) for tensor in on_one_device(args)])
        return graph.constant(values[joined_positions(args, picks)].reshape(shape))
    node = graph.node(Kind.GATHER, args, shape, picks, zlib.crc32(picks.positions, zlib.crc32(picks.sources)))
    if np.array_equal(node.data.positions, picks.positions) and np.array_equal(node.data.sources, picks.sources):
        return node
    return graph.node(Kind.GATHER, args, shape, picks)  # the checksums collided


def joined_positions(args: Sequence[Node], picks: Picks) -> NDArray[np.int64]:
    """Positions in the concatenation of the flattened arguments."""
    starts = np.cumsum([0] + [arg.size for arg in args[:-1]])
    return starts[picks.sources] + picks.positions


def rearranged(node: Node, args: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """What a view or a gather makes of arrays with the shapes of its arguments."""
    if node.kind is Kind.VIEW:
        return strided(args[0], node.shape, node.data)
    joined = np.concatenate([arg.reshape(-1) for arg in args]) if len(args) > 1 else args[0].reshape(-1)
    return joined[joined_positions(node.args, node.data)].reshape(node.shape)


def concatenate(nodes: Sequence[Node], axis: int) -> Node:
    return gather(nodes, np.concatenate([addresses(k, node.shape) for k, node in enumerate(nodes)], axis))


def stack(nodes: Sequence[Node], axis: int) -> Node:
    if not nodes[0].shape:
        return gather(nodes, np.arange(len(nodes), dtype=np.int64) << SOURCE_SHIFT)
    return gather(nodes, np.stack([addresses(k, node.shape) for k, node in enumerate(nodes)], axis))
