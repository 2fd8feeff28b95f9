"""Which inputs of a dense stage each entry of a tensor depends on: sparsity by propagating index sets.

The sets are held in an integer array of *columns*. It has the tensor's axes, and a last axis that lists the inputs in
ascending order, padded with UNUSED. An axis along which nothing changes has length 1. For a (2, 3) input `x`:

    x               [[[0], [1], [2]], [[3], [4], [5]]]    shape (2, 3, 1)
    tanh(x @ w)     [[[0, 1, 2]], [[3, 4, 5]]]            shape (2, 1, 3), however wide `w` is

Each position in a list is one tangent *direction*. Above, direction 0 holds the derivative by input 0 in the first row
and by input 3 in the second, so a network on a batch needs as many directions as one sample has inputs. The columns
are thus both the pattern and the layout of the derivatives.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.compiler.ir.graph import Shape
from nlpbridge.jit.subset import Ints

UNUSED = np.iinfo(np.int32).max  # sorts after every input
# The most indices in one array of columns: 80 MB, and sorting it takes several times that.
MAX_COLUMNS = 20_000_000


class TooManyColumns(Exception):
    """The dependencies of some tensor are too many to list."""


class Merged(NamedTuple):
    columns: Ints
    places: Ints  # the new direction of each old one; an unused direction goes to one past the last


def check_count(count: int) -> None:
    if count > MAX_COLUMNS:
        raise TooManyColumns


def of_input(first: int, shape: Shape) -> Ints:
    return np.arange(first, first + math.prod(shape), dtype=np.int32).reshape(*shape, 1)


def compressed(array: Ints) -> Ints:
    """The array with length 1 along each axis, other than the last, along which it does not change."""
    for axis in range(array.ndim - 1):
        if array.shape[axis] > 1:
            first, second = array.take([0], axis), array.take([1], axis)
            if np.array_equal(first, second) and (array == first).all():
                array = first
    return array


def aligned_columns(columns: Ints, ndim: int) -> Ints:
    """The columns with leading axes added, to broadcast against a tensor of `ndim` axes."""
    return columns.reshape((1,) * (ndim + 1 - columns.ndim) + columns.shape)


def _merge(stacked: Ints) -> Merged:
    """Sort each list and drop its repeats: [3, 0, 3] gives the columns [0, 3] and the places [1, 0, 1]."""
    order = np.argsort(stacked, axis=-1, kind="stable")
    ascending = np.take_along_axis(stacked, order, -1)
    is_new = ascending != UNUSED
    is_new[..., 1:] &= ascending[..., 1:] != ascending[..., :-1]
    directions = np.cumsum(is_new, axis=-1, dtype=np.int32) - 1
    width = max(int(directions.max()) + 1, 1)
    directions[ascending == UNUSED] = width
    columns = np.full((*stacked.shape[:-1], width + 1), UNUSED, np.int32)
    np.put_along_axis(columns, directions, ascending, -1)
    places = np.empty_like(directions)
    np.put_along_axis(places, order, directions, -1)
    return Merged(compressed(columns[..., :width]), places)


def union(operands: Sequence[Ints]) -> tuple[Ints, list[Ints]]:
    """The columns of a combination of aligned operands, and the places of each operand's directions."""
    first = operands[0]
    if all(other is first or np.array_equal(other, first) for other in operands):
        return first, [aligned_columns(np.arange(first.shape[-1], dtype=np.int32), first.ndim - 1)] * len(operands)
    shape = np.broadcast_shapes(*(columns.shape[:-1] for columns in operands))
    widths = [columns.shape[-1] for columns in operands]
    check_count(math.prod(shape) * sum(widths))
    merged = _merge(np.concatenate([np.broadcast_to(c, (*shape, c.shape[-1])) for c in operands], -1))
    return merged.columns, np.split(merged.places, np.cumsum(widths)[:-1], -1)


def varying_axes(*operands: Ints) -> list[int]:
    return [axis for axis in range(operands[0].ndim - 1) if any(columns.shape[axis] > 1 for columns in operands)]


def contract(columns: Ints, axes: Sequence[int]) -> Merged:
    """The columns of a sum over `axes`. Its places are ordered by old direction, then along those axes."""
    kept = [1 if axis in axes else length for axis, length in enumerate(columns.shape[:-1])]
    return _merge(columns.transpose(_contraction_order(columns, axes)).reshape(*kept, -1))


def spread_places(merged: Merged, columns: Ints, axes: Sequence[int]) -> Ints:
    """For `merged = contract(columns, axes)`, where each direction of each entry goes."""
    order = _contraction_order(columns, axes)
    return merged.places.reshape([columns.shape[axis] for axis in order]).transpose(np.argsort(order))


def _contraction_order(columns: Ints, axes: Sequence[int]) -> list[int]:
    return [*(axis for axis in range(columns.ndim) if axis not in axes), *axes]


def rearranged(operands: Sequence[Ints | None], shapes: Sequence[Shape], move: Callable[..., Any]) -> Ints:
    """The columns after `move`, which takes one array per operand. An operand without derivative is None."""
    width = max(columns.shape[-1] for columns in operands if columns is not None)
    lists, labels, count = [np.full((1, width), UNUSED, np.int32)], [], 1
    for columns, shape in zip(operands, shapes, strict=True):
        if columns is None:
            labels.append(np.zeros(shape, np.int32))
            continue
        own = columns.reshape(-1, columns.shape[-1])
        check_count((count + len(own)) * width)
        lists.append(np.pad(own, ((0, 0), (0, width - own.shape[1])), constant_values=UNUSED))
        labels.append(
            np.broadcast_to(np.arange(count, count + len(own), dtype=np.int32).reshape(columns.shape[:-1]), shape)
        )
        count += len(own)
    moved = compressed(np.asarray(move(*labels))[..., None])[..., 0]
    check_count(moved.size * width)
    return compressed(np.concatenate(lists)[moved])


def per_block(columns: Ints, shape: Shape, axes: Sequence[int]) -> Ints:
    """One list for each combination of indices along `axes`, which include all that the columns vary along."""
    kept = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return np.broadcast_to(columns, (*kept, columns.shape[-1])).reshape(-1, columns.shape[-1])
