"""From a pattern to the tree of fronts, with every index that factorising needs.

In the elimination tree, a column's parent is the first later column that it changes. A *front* is a column, or several
that were merged, as a small dense matrix: its *pivots* first, and then its *border*, the later rows that they change.
What remains of the border after the pivots are eliminated is added to the parent front, at the `relative` positions.

    pattern  x . x     front 0: pivot 0, border [2]
             . x x     front 1: pivot 1, border [2]
             x x x     front 2: pivot 2; its children are fronts 0 and 1, each with relative = [0]
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Bytes, Ints, Longs
from nlpbridge.linalg.ordering import NONE, make_graph, minimum_degree

# Rough costs in processor cycles, by which a child is merged into its parent. They were tuned on the KKT matrices
# of power grids and of optimal control, where the time is flat within a factor of two of each.
PER_FRONT = 200.0
PER_STORED_ENTRY = 8.0
PER_MULTIPLICATION = 0.25
PER_PASSED_ENTRY = 3.0


class Tree(NamedTuple):
    """Fronts are numbered children first. Each `_start` array has one more entry than there are fronts."""

    size: int
    front_count: int
    pivot_count: Ints
    side: Bytes  # its depth's parity: the stack that its remainder goes on, while its children's lie on the other
    child_start: Longs
    children: Ints
    index_start: Longs
    indices: Ints  # the matrix's rows that are its pivots and its border
    relative: Ints  # beside `indices`: a border row's position in the parent
    among_pivots: Ints  # how many of its border rows are pivots of the parent
    entry_start: Longs
    entry_source: Ints  # the matrix's triplets that are added to it, with their row and column there
    entry_row: Ints
    entry_column: Ints


class _Adjacency(NamedTuple):
    start: Longs
    items: Ints


def analyse(size: int, rows: Ints, columns: Ints, zero_diagonal: Bytes) -> Tree:
    """The triplets may lie in either triangle, and may repeat."""
    work = size + 10 * len(rows)
    neighbours = _Adjacency(np.zeros(size + 2, np.int64), np.empty(2 * len(rows), np.int32))
    scratch = np.full(size, NONE, np.int32)
    count = run(_find_neighbours, size, len(rows), rows, columns, neighbours, scratch, work=work)
    graph = make_graph(size, neighbours.start[: size + 1], neighbours.items[:count].copy())
    run(minimum_degree, graph, zero_diagonal, work=work)

    order, (parent, border, pivots, leader) = graph.order, np.zeros((4, size), np.int32)
    run(_elimination_tree, size, neighbours, order, _inverse(order), parent, border, scratch, work=work)
    rank = np.empty(size, np.int32)
    run(_merge_columns, size, parent, border, pivots, leader, rank, scratch, work=work)

    leaders = np.flatnonzero(leader == np.arange(size))
    leaders = leaders[np.argsort(rank[leaders])]
    scratch[leaders] = np.arange(len(leaders))
    front_of = scratch[leader]
    parents = np.where(parent[leaders] == NONE, NONE, front_of[parent[leaders]]).astype(np.int32)
    grouped = _grouped(front_of, len(leaders)).items
    return _tree(order[grouped], front_of[grouped], parents, pivots[leaders], border[leaders], rows, columns)


def _tree(order: Ints, front_of: Ints, parents: Ints, pivots: Ints, border: Ints, rows: Ints, columns: Ints) -> Tree:
    """`order` lists the matrix's rows front by front, and `front_of` is by position in it."""
    size, count, position = len(order), len(parents), _inverse(order)
    earlier, later = np.minimum(position[rows], position[columns]), np.maximum(position[rows], position[columns])
    entries, children = _grouped(front_of[earlier], count), _grouped(parents + 1, count + 1)
    index_start = np.concatenate([[0], np.cumsum(pivots + border, dtype=np.int64)])
    first_pivot = np.cumsum(pivots, dtype=np.int32) - pivots
    earlier = earlier[entries.items]
    tree = Tree(
        size=size,
        front_count=count,
        pivot_count=pivots,
        side=np.zeros(count, np.uint8),
        child_start=children.start[1:],
        children=children.items,
        index_start=index_start,
        indices=np.empty(index_start[-1], np.int32),
        relative=np.zeros(index_start[-1], np.int32),
        among_pivots=np.zeros(count, np.int32),
        entry_start=entries.start,
        entry_source=entries.items,
        entry_row=np.empty(len(rows), np.int32),
        entry_column=earlier - first_pivot[front_of[earlier]],
    )
    by_row, filled, latest = _grouped(later[entries.items], size), pivots.copy(), np.full(count, NONE, np.int32)
    arguments = order, front_of, first_pivot, parents, by_row, front_of[earlier], filled, latest
    run(_list_borders, tree, *arguments, work=size + 10 * len(rows))
    return tree


def _inverse(order: Ints) -> Ints:
    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    return position


def _grouped(keys: Ints, count: int) -> _Adjacency:
    """For each key, the positions that hold it, in order."""
    groups = _Adjacency(np.zeros(count + 2, np.int64), np.empty(len(keys), np.int32))
    groups.start[2:] = np.cumsum(np.bincount(keys, minlength=count))
    run(_distribute, len(keys), keys, groups, work=len(keys))
    return _Adjacency(groups.start[: count + 1], groups.items)


def _distribute(count: int, keys: Ints, groups: _Adjacency) -> None:
    for at in range(count):
        groups.items[groups.start[keys[at] + 1]] = at
        groups.start[keys[at] + 1] += 1


def _find_neighbours(size: int, count: int, rows: Ints, columns: Ints, found: _Adjacency, latest: Ints) -> int:
    """Both triangles, without the diagonal or duplicates. Returns how many entries that makes."""
    start, items = found.start, found.items
    for at in range(count):
        start[rows[at] + 2] += 1
        start[columns[at] + 2] += 1
    for node in range(size):
        start[node + 2] += start[node + 1]
    for at in range(count):
        row, column = rows[at], columns[at]
        items[start[row + 1]] = column
        start[row + 1] += 1
        items[start[column + 1]] = row
        start[column + 1] += 1
    kept, first = 0, 0
    for node in range(size):
        latest[node] = node
        for at in range(first, start[node + 1]):
            if latest[items[at]] != node:
                latest[items[at]], items[kept] = node, items[at]
                kept += 1
        first, start[node + 1] = start[node + 1], kept
    return kept


def _elimination_tree(
    size: int, neighbours: _Adjacency, order: Ints, position: Ints, parent: Ints, border: Ints, latest: Ints
) -> None:
    """Row by row, climb from each entry's column: every column on the way has an entry of L in that row."""
    for row in range(size):
        parent[row], latest[row] = NONE, row
        for at in range(neighbours.start[order[row]], neighbours.start[order[row] + 1]):
            column = position[neighbours.items[at]]
            while column < row and latest[column] != row:
                latest[column] = row
                border[column] += 1
                if parent[column] == NONE:
                    parent[column] = row
                column = parent[column]


def _cost(pivots: int, border: int) -> float:
    p, b = float(pivots), float(border)
    multiplications = p * (p * p / 3.0 + p * b + b * b) / 2.0
    stored, passed = p * (p / 2.0 + b), b * (b + 1.0) / 2.0
    return PER_FRONT + PER_STORED_ENTRY * stored + PER_MULTIPLICATION * multiplications + PER_PASSED_ENTRY * passed


def _merge_columns(size: int, parent: Ints, border: Ints, pivots: Ints, leader: Ints, rank: Ints, below: Ints) -> None:
    """`leader` becomes the last column of each column's front, and `rank` an order that keeps subtrees together."""
    for column in range(size):
        pivots[column], below[column] = 1, 1
    for column in range(size):
        leader[column], above = column, parent[column]
        if above != NONE:
            below[above] += below[column]
            apart = _cost(pivots[column], border[column]) + _cost(pivots[above], border[above])
            if _cost(pivots[column] + pivots[above], border[above]) <= apart:
                pivots[above] += pivots[column]
                leader[column] = above
    end = size
    for column in range(size - 1, -1, -1):
        leader[column], above = leader[leader[column]], parent[column]
        # From here on, `below` is where the ranks that are left for a column's children end.
        if above == NONE:
            rank[column], end = end - 1, end - below[column]
        else:
            rank[column], below[above] = below[above] - 1, below[above] - below[column]
        below[column] = rank[column]


def _list_borders(
    tree: Tree,
    order: Ints,
    front_of: Ints,
    first_pivot: Ints,
    parents: Ints,
    by_row: _Adjacency,
    front_of_entry: Ints,
    filled: Ints,
    latest: Ints,
) -> None:
    """The same climb, over fronts. Rows come in order, so a row is the last so far of each border that it is in."""
    for row in range(tree.size):
        home = front_of[row]
        at_home = row - first_pivot[home]
        tree.indices[tree.index_start[home] + at_home] = order[row]
        for at in range(by_row.start[row], by_row.start[row + 1]):
            entry = by_row.items[at]
            front = front_of_entry[entry]
            while front != home and latest[front] != row:
                place, above = tree.index_start[front] + filled[front], parents[front]
                tree.indices[place], latest[front] = order[row], row
                filled[front] += 1
                tree.relative[place] = at_home if above == home else filled[above] - (latest[above] == row)
                tree.among_pivots[front] += above == home
                front = above
            front = front_of_entry[entry]
            tree.entry_row[entry] = at_home if front == home else filled[front] - 1
    for front in range(tree.front_count - 1, -1, -1):
        if parents[front] != NONE:
            tree.side[front] = 1 - tree.side[parents[front]]
