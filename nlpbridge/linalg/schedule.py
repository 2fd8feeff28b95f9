"""From the pivots that a search chose to a *schedule*: every index that the same elimination needs, worked out once.

L is kept column by column, without most of the zeros that merged fronts have. A column begins with its diagonal, and
its rows follow in the order of elimination. A *block* is up to four neighbouring columns with the same rows below them,
its *border*. `targets` says where each product of two border rows is subtracted.

    L   x          block 0: column 0, border [2]; its targets are [the place of (2, 2)]
        . x        block 1: columns 1 and 2, no border
        x x x
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.subset import Bytes, Ints, Longs
from nlpbridge.linalg.multifrontal import System
from nlpbridge.linalg.ordering import NONE

WIDEST_BLOCK = 4
# Rough costs in processor cycles, by which columns are joined. A place costs in each substitution too.
PER_TARGET, PER_MULTIPLICATION, PER_PLACE = 1.2, 0.4, 5.0


class Schedule(NamedTuple):
    """Columns are numbered in the order of elimination."""

    block_count: Longs  # one number, which is zero while there is no schedule
    block_start: Ints
    order: Ints  # each column's row in the matrix
    is_paired: Bytes  # whether a column is the first of a 2 × 2 pivot
    column_start: Ints
    rows: Ints  # for each place in L
    places: Ints  # in L, for each of the matrix's triplets
    targets: Ints
    most_places: int
    most_targets: int


class Scratch(NamedTuple):
    """Columns are grouped, first into pivots and then into blocks. A group is known by its last column."""

    last: Ints  # per column: its group
    parent: Ints
    latest: Ints
    border: Ints  # per group: how many rows lie below it
    first_triplet: Ints  # per row: a list of its triplets
    next_triplet: Ints
    column: Ints  # per triplet


def empty_schedule(size: int, entries: int, most_places: int, most_targets: int) -> Schedule:
    return Schedule(
        block_count=np.zeros(1, np.int64),
        block_start=np.empty(size + 1, np.int32),
        order=np.empty(size, np.int32),
        is_paired=np.empty(size, np.uint8),
        column_start=np.empty(size + 1, np.int32),
        rows=np.empty(most_places, np.int32),
        places=np.empty(entries, np.int32),
        targets=np.empty(most_targets, np.int32),
        most_places=most_places,
        most_targets=most_targets,
    )


def empty_scratch(size: int, entries: int) -> Scratch:
    return Scratch(*(np.empty(length, np.int32) for length in [size] * 5 + [entries] * 2))


def make_schedule(system: System, plan: Schedule, scratch: Scratch) -> int:
    """From the latest factors. Returns whether it fits its arrays."""
    size = system.tree.size
    plan.block_count[0] = 0
    _read_order(system, plan, scratch)
    _count_borders(size, scratch)
    count = _form_blocks(size, plan, scratch)
    if not _lay_out_columns(plan, scratch, count):
        return 0
    _list_borders(size, plan, scratch)
    _copy_rows(plan, count)
    if not _find_targets(plan, count):
        return 0
    plan.block_count[0] = count
    return 1


def _read_order(system: System, plan: Schedule, scratch: Scratch) -> None:
    f, column, position = system.factors, 0, scratch.latest
    for front in range(system.tree.front_count):
        for at in range(f.indices_at[front], f.indices_at[front] + f.eliminated[front]):
            plan.order[column], plan.is_paired[column] = f.indices[at], f.coupling[column + 1] != 0.0
            position[f.indices[at]], scratch.first_triplet[column] = column, NONE
            scratch.last[column] = column + plan.is_paired[column]
            column += 1
    for triplet in range(system.entries):
        one, other = position[system.rows[triplet]], position[system.columns[triplet]]
        row, scratch.column[triplet] = max(one, other), min(one, other)
        scratch.next_triplet[triplet], scratch.first_triplet[row] = scratch.first_triplet[row], triplet


def _count_borders(size: int, scratch: Scratch) -> None:
    """Of each pivot. Row by row, climb the elimination tree from each triplet: all on the way have that row."""
    for column in range(size):
        scratch.parent[column], scratch.latest[column], scratch.border[column] = NONE, NONE, 0
    for row in range(size):
        triplet = scratch.first_triplet[row]
        while triplet != NONE:
            group = scratch.last[scratch.column[triplet]]
            while group < row and scratch.latest[group] != row:
                scratch.latest[group] = row
                scratch.border[group] += 1
                if scratch.parent[group] == NONE:
                    scratch.parent[group] = scratch.last[row]
                group = scratch.parent[group]
            triplet = scratch.next_triplet[triplet]


def _form_blocks(size: int, plan: Schedule, scratch: Scratch) -> int:
    """A block joins its parent, if that comes next and the zeros that this adds cost less than two passes would."""
    count, first = 0, 0
    while first < size:
        last, is_joined = scratch.last[first], 0
        if count and scratch.parent[first - 1] == last and last - plan.block_start[count - 1] < WIDEST_BLOCK:
            width, own = first - plan.block_start[count - 1], last + 1 - first
            apart = _cost(width, scratch.border[first - 1]) + _cost(own, scratch.border[last])
            is_joined = _cost(width + own, scratch.border[last]) <= apart
        if not is_joined:
            plan.block_start[count] = first
            count += 1
        first = last + 1
    plan.block_start[count] = size
    return count


def _cost(width: int, border: int) -> float:
    w, b = float(width), float(border)
    per_target = PER_TARGET + PER_MULTIPLICATION * (4.0 if width == 3 else w)
    return b * (b + 1.0) / 2.0 * per_target + w * (b + w / 2.0) * (PER_PLACE + PER_MULTIPLICATION * (w - 1.0))


def _lay_out_columns(plan: Schedule, scratch: Scratch, block_count: int) -> int:
    places = 0
    for block in range(block_count):
        last = plan.block_start[block + 1] - 1
        for column in range(plan.block_start[block], last + 1):
            plan.column_start[column], scratch.last[column], scratch.latest[column] = places, last, NONE
            places += 1 + last - column + scratch.border[last]
        if places > plan.most_places:
            return 0
        plan.column_start[last + 1], scratch.border[last] = places, 0
    return 1


def _list_borders(size: int, plan: Schedule, scratch: Scratch) -> None:
    """The same climb, over blocks. Rows come in order, so a row is the last so far of each border that it is in."""
    start, border = plan.column_start, scratch.border
    for row in range(size):
        triplet = scratch.first_triplet[row]
        while triplet != NONE:
            column = scratch.column[triplet]
            own = group = scratch.last[column]
            while group < row and scratch.latest[group] != row:
                scratch.latest[group] = row
                border[group] += 1
                plan.rows[start[group] + border[group]] = row
                group = scratch.last[scratch.parent[group]]
            plan.places[triplet] = start[column] - column + (own + border[own] if own < row else row)
            triplet = scratch.next_triplet[triplet]


def _copy_rows(plan: Schedule, block_count: int) -> None:
    """Each column has its own row, and then those of the next column in its block."""
    start = plan.column_start
    for block in range(block_count):
        last = plan.block_start[block + 1] - 1
        plan.rows[start[last]] = last
        for column in range(last - 1, plan.block_start[block] - 1, -1):
            plan.rows[start[column]], apart = column, start[column + 1] - start[column] - 1
            for at in range(start[column] + 1, start[column + 1]):
                plan.rows[at] = plan.rows[at + apart]


def _find_targets(plan: Schedule, block_count: int) -> int:
    rows, count = plan.rows, 0
    for block in range(block_count):
        last = plan.block_start[block + 1] - 1
        begin, end = plan.column_start[last] + 1, plan.column_start[last + 1]
        if count + ((end - begin) * (end - begin + 1) >> 1) > plan.most_targets:
            return 0
        for left in range(begin, end):
            place = plan.column_start[rows[left]]
            for below in range(left, end):
                while rows[place] != rows[below]:
                    place += 1
                plan.targets[count] = place
                count, place = count + 1, place + 1
    return 1
