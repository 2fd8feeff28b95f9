"""The numerical factorisation: each front is assembled from the matrix and its children, and then eliminated.

A front's rows are the pivots that its children delayed, its own pivots, and its border. Delays only shift the
positions that the analysis worked out. The panel is assembled where L will stay. The *remainder*, which is the delayed
pivots and the border, is computed on a stack, and the children's share of it is added afterwards.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Ints, splat, store_quad
from nlpbridge.linalg.analysis import Tree
from nlpbridge.linalg.front import NEGATIVE, SCALED, ZERO, Factors, eliminate, update

DONE, NOT_FINITE, PANELS_FULL, INDICES_FULL, STACK_FULL = range(5)
FIRST_SWEEPS, LATER_SWEEPS = 3, 1
FOR_A_RETRY = 2  # in `tallies[SCALED]`: the scales are those of the very matrix that comes next


class System(NamedTuple):
    entries: int
    rows: Ints
    columns: Ints
    tree: Tree
    factors: Factors


def factorise(system: System, values: Floats, threshold: float) -> int:
    """Returns DONE, or why not. `values` is only read. Room is kept between solves, so a lack of it leaves no trace."""
    tallies = system.factors.tallies
    if tallies[SCALED] != FOR_A_RETRY and not _equilibrate(system, values):
        return NOT_FINITE
    status = _eliminate_fronts(system, values, threshold)
    tallies[SCALED] = FOR_A_RETRY if status != DONE and status != NOT_FINITE else 1
    return status


def _eliminate_fronts(system: System, values: Floats, threshold: float) -> int:
    tree, f = system.tree, system.factors
    threshold = min(threshold, 0.5)  # above that, a matrix may have no safe pivot
    f.tallies[NEGATIVE] = f.tallies[ZERO] = 0
    panel, indices, pivot, even_top, odd_top, waiting = 0, 0, 1, 0, 0, 0
    for front in range(tree.front_count):
        first_child, last_child, delayed = tree.child_start[front], tree.child_start[front + 1], 0
        for at in range(first_child, last_child):
            delayed += _delayed_by(tree, f, tree.children[at])
        candidates = delayed + tree.pivot_count[front]
        rows = delayed + tree.index_start[front + 1] - tree.index_start[front]
        height = (rows + 3) & ~3
        if panel + (candidates + 4) * height > f.panels_capacity:
            return PANELS_FULL
        if indices + rows > f.indices_capacity:
            return INDICES_FULL
        f.rows[front], f.indices_at[front] = rows, indices
        _assemble_panel(tree, f, values, front, panel, height, delayed)
        done = eliminate(f, panel, height, candidates, indices, pivot, threshold, waiting - delayed)
        f.eliminated[front], waiting = done, waiting - delayed + candidates - done
        if rows == candidates:
            if done < rows:  # at a root, only a NaN fails every test
                return NOT_FINITE
        else:
            side, stride = tree.side[front], candidates - done + ((rows - candidates + 3) & ~3)
            top = odd_top if side else even_top
            if top + stride * stride > f.stack_capacity:
                return STACK_FULL
            f.stacked_at[front] = side * f.stack_capacity + top
            _form_remainder(tree, f, front, panel, height, candidates, pivot, stride)
            even_top, odd_top = even_top + (1 - side) * stride * stride, odd_top + side * stride * stride
        if first_child < last_child:
            freed = f.stacked_at[tree.children[first_child]]
            if tree.side[front]:
                even_top = freed
            else:
                odd_top = freed - f.stack_capacity
        panel, indices, pivot = panel + done * height, indices + rows, pivot + done
    return DONE


def _equilibrate(system: System, values: Floats) -> int:
    """Ruiz's scaling, which brings each row's largest entry towards 1. It only guides the choice of pivots.

    An optimiser's matrices change gradually, so each starts from the scales of the one before. Returns whether all
    values are finite.
    """
    f, rows, columns = system.factors, system.rows, system.columns
    scale, largest, size, is_scaled = f.scale, f.work, system.tree.size, f.tallies[SCALED]
    if not is_scaled:
        for row in range(size):
            scale[row] = 1.0
    f.tallies[SCALED] = 0
    for _ in range(LATER_SWEEPS if is_scaled else FIRST_SWEEPS):
        for row in range(size):
            largest[row] = 0.0
        for at in range(system.entries):
            row, column, entry = rows[at], columns[at], abs(values[at])
            if not entry < math.inf:
                return 0
            largest[row] = max(largest[row], entry * scale[column])
            largest[column] = max(largest[column], entry * scale[row])
        for row in range(size):
            if largest[row] > 0.0:
                scale[row] = min(math.sqrt(scale[row] / largest[row]), 1e150)
    f.tallies[SCALED] = 1
    return 1


def _border_of(tree: Tree, front: int) -> int:
    return tree.index_start[front + 1] - tree.index_start[front] - tree.pivot_count[front]


def _delayed_by(tree: Tree, f: Factors, front: int) -> int:
    return f.rows[front] - f.eliminated[front] - _border_of(tree, front)


def _assemble_panel(tree: Tree, f: Factors, values: Floats, front: int, panel: int, height: int, delayed: int) -> None:
    a, indices, own = f.panels, f.indices_at[front], tree.index_start[front]
    for at in range(panel, panel + (delayed + tree.pivot_count[front]) * height, 4):
        store_quad(a, at, splat(0.0))
    for row in range(delayed, f.rows[front]):
        index = tree.indices[own + row - delayed]
        f.indices[indices + row], f.work[row] = index, f.scale[index]
    corner = panel + delayed * height + delayed
    for entry in range(tree.entry_start[front], tree.entry_start[front + 1]):
        a[corner + tree.entry_column[entry] * height + tree.entry_row[entry]] += values[tree.entry_source[entry]]
    placed = 0
    for at in range(tree.child_start[front], tree.child_start[front + 1]):
        child = tree.children[at]
        _add_border(tree, f, child, 0, tree.among_pivots[child], a, corner, height)
        if delayed:
            placed = _add_delayed(tree, f, child, indices, panel, height, placed, delayed)


def _add_border(
    tree: Tree, f: Factors, child: int, begin: int, end: int, out: Floats, corner: int, stride: int
) -> None:
    """Add these columns of the child's border to its parent, whose first own pivot would be at `out[corner]`."""
    stack, relative, border, delayed = f.stack, tree.relative, _border_of(tree, child), _delayed_by(tree, f, child)
    positions, own_stride = tree.index_start[child] + tree.pivot_count[child], delayed + ((border + 3) & ~3)
    for column in range(begin, end, 2):  # two at once share their positions
        source = f.stacked_at[child] + (delayed + column) * own_stride + delayed
        target = corner + relative[positions + column] * stride
        if column + 1 == end:
            for row in range(column, border):
                out[target + relative[positions + row]] += stack[source + row]
        else:
            out[target + relative[positions + column]] += stack[source + column]
            next_source, next_target = source + own_stride, corner + relative[positions + column + 1] * stride
            for row in range(column + 1, border):
                place = relative[positions + row]
                out[target + place] += stack[source + row]
                out[next_target + place] += stack[next_source + row]


def _add_delayed(tree: Tree, f: Factors, child: int, indices: int, panel: int, height: int, at: int, shift: int) -> int:
    """Make the child's delayed pivots the parent's columns from `at` on. Returns where they end."""
    border, delayed = _border_of(tree, child), _delayed_by(tree, f, child)
    positions, stride = tree.index_start[child] + tree.pivot_count[child], delayed + ((border + 3) & ~3)
    for column in range(delayed):
        index = f.indices[f.indices_at[child] + f.eliminated[child] + column]
        f.indices[indices + at + column], f.work[at + column] = index, f.scale[index]
        source, target = f.stacked_at[child] + column * stride, panel + (at + column) * height
        for row in range(column, delayed):
            f.panels[target + at + row] = f.stack[source + row]
        for row in range(border):
            f.panels[target + shift + tree.relative[positions + row]] = f.stack[source + delayed + row]
    return at + delayed


def _form_remainder(
    tree: Tree, f: Factors, front: int, panel: int, height: int, candidates: int, pivot: int, stride: int
) -> None:
    done, rows, start = f.eliminated[front], f.rows[front], f.stacked_at[front]
    for column in range(done, candidates):
        for row in range(column, rows):
            f.stack[start + (column - done) * stride + row - done] = f.panels[panel + column * height + row]
    border = start + (candidates - done) * (stride + 1)
    update(f, panel, height, 0, done, pivot, candidates, rows, rows, f.stack, border, stride, 0)
    corner = border - tree.pivot_count[front] * (stride + 1)
    for at in range(tree.child_start[front], tree.child_start[front + 1]):
        child = tree.children[at]
        _add_border(tree, f, child, tree.among_pivots[child], _border_of(tree, child), f.stack, corner, stride)
