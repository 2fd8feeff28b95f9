"""A *shelf* keeps the factors of many matrices of one pattern, each in a slot, to solve with later.

Only what substitution reads is kept. Apart from `empty_shelf`, these are native routines.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.subset import Floats, Ints, Longs
from nlpbridge.linalg.analysis import Tree
from nlpbridge.linalg.multifrontal import DONE, INDICES_FULL, PANELS_FULL, System
from nlpbridge.linalg.sequence import IN_USE, SPARE, STANDARD, Sequence

KIND, NUMBER_COUNT, INDEX_COUNT, LABELS = range(4)  # positions in a slot's labels
EMPTY, SEARCHED, REPLAYED = range(3)


class Shelf(NamedTuple):
    labels: Longs
    numbers: Floats  # L; for searched factors, D⁻¹ comes before it
    indices: Ints  # of searched factors: three for each front, and then the fronts' rows
    number_width: int
    index_width: int


def empty_shelf(tree: Tree | None, slots: int) -> Shelf:
    """A slot's room depends on the pattern alone. Many delayed pivots may not fit; with no tree, nothing does."""
    numbers = indices = 0
    if tree is not None:
        heights = (np.diff(tree.index_start).astype(np.int64) + 3) & ~3
        numbers = int(SPARE * (tree.pivot_count @ heights)) + 2 * tree.size
        indices = int(SPARE * tree.index_start[-1]) + 3 * tree.front_count
    arrays = np.zeros((slots, LABELS), np.int64), np.empty((slots, numbers)), np.empty((slots, indices), np.int32)
    return Shelf(*arrays, numbers, indices)


def kind_in(shelf: Shelf, slot: int) -> int:
    return shelf.labels[slot * LABELS + KIND]


def put_replayed(shelf: Shelf, slot: int, sequence: Sequence) -> None:
    """For factors by the standard pivots."""
    count = sequence.standard.column_start[sequence.system.tree.size]
    if count <= shelf.number_width:
        copy(sequence.factors.lower, 0, shelf.numbers, slot * shelf.number_width, count)
        shelf.labels[slot * LABELS + KIND], shelf.labels[slot * LABELS + NUMBER_COUNT] = REPLAYED, count


def take_replayed(shelf: Shelf, slot: int, sequence: Sequence) -> int:
    """The sequence must have the standard pivots that made them. Returns whether they fit those."""
    plan, count = sequence.standard, shelf.labels[slot * LABELS + NUMBER_COUNT]
    if not plan.block_count[0] or plan.column_start[sequence.system.tree.size] != count:
        return 0
    copy(shelf.numbers, slot * shelf.number_width, sequence.factors.lower, 0, count)
    sequence.counts[IN_USE] = STANDARD
    return 1


def put_searched(shelf: Shelf, slot: int, system: System) -> None:
    f, size, fronts, count, rows = system.factors, system.tree.size, system.tree.front_count, 0, 0
    for front in range(fronts):
        count, rows = count + f.eliminated[front] * ((f.rows[front] + 3) & ~3), rows + f.rows[front]
    if 2 * size + count > shelf.number_width or 3 * fronts + rows > shelf.index_width:
        return
    first, at = slot * shelf.number_width, slot * shelf.index_width
    copy(f.inverse, 1, shelf.numbers, first, size)
    copy(f.coupling, 1, shelf.numbers, first + size, size)
    copy(f.panels, 0, shelf.numbers, first + 2 * size, count)
    for front in range(fronts):
        shelf.indices[at], shelf.indices[at + 1] = f.eliminated[front], f.rows[front]
        shelf.indices[at + 2], at = f.indices_at[front], at + 3
    for row in range(rows):
        shelf.indices[at + row] = f.indices[row]
    shelf.labels[slot * LABELS + KIND] = SEARCHED
    shelf.labels[slot * LABELS + NUMBER_COUNT], shelf.labels[slot * LABELS + INDEX_COUNT] = count, rows


def take_searched(shelf: Shelf, slot: int, system: System) -> int:
    """Returns DONE, or the status of a lack of room."""
    f, size, first, at = system.factors, system.tree.size, slot * shelf.number_width, slot * shelf.index_width
    count, rows = shelf.labels[slot * LABELS + NUMBER_COUNT], shelf.labels[slot * LABELS + INDEX_COUNT]
    if count > f.panels_capacity or rows > f.indices_capacity:
        return PANELS_FULL if count > f.panels_capacity else INDICES_FULL
    copy(shelf.numbers, first, f.inverse, 1, size)
    copy(shelf.numbers, first + size, f.coupling, 1, size)
    copy(shelf.numbers, first + 2 * size, f.panels, 0, count)
    for front in range(system.tree.front_count):
        f.eliminated[front], f.rows[front] = shelf.indices[at], shelf.indices[at + 1]
        f.indices_at[front], at = shelf.indices[at + 2], at + 3
    for row in range(rows):
        f.indices[row] = shelf.indices[at + row]
    return DONE
