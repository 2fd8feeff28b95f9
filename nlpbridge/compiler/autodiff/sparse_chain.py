"""The chain rule through computed states, as a list of sparse vectors over the variables.

Each vector is a combination of earlier ones, and the first n are the unit vectors. A state's
*tangent* combines the tangents of the states that it reads. For a Hessian, a state's *second-order
adjoint* then combines tangents, weighted by local second derivatives, with the adjoints of the
states that read it; the adjoint of a variable is its row of the Hessian.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.autodiff.triplets import MAX_ENTRIES, Triplets, check_size, entries, joined, pattern_of
from nlpbridge.jit.routines import run
from nlpbridge.jit.translate import Ints, Longs

MAX_CHAIN_ENTRIES = 3 * MAX_ENTRIES
UNLIMITED = -1


class Vectors(NamedTuple):
    """Which vectors each one combines, and the sorted columns in which it can be other than zero."""

    n: int
    total: int
    link_starts: Longs
    link_sources: Ints
    link_lengths: Ints  # how many of the source's entries are taken
    starts: Longs
    columns: Ints


class Chain(NamedTuple):
    vectors: Vectors
    links: Triplets  # the contributions to each link's coefficient; `rows` are the links
    result: Triplets  # the matrix, whose sources are places among the vectors' entries


def jacobian_chain(n: int, states: int, m: int, first: Triplets) -> Chain:
    """`first` holds the derivatives of the constraint rows, and of the states they need."""
    vectors, links = _link(n, states + 1 + m, first)
    vectors = _find_columns(vectors, np.full(vectors.total, UNLIMITED, np.int32), n, vectors.total, order=1)
    return Chain(vectors, links, _read_out(vectors, states + 1, np.arange(m), order=1))


def hessian_chain(n: int, states: int, first: Triplets, second: Triplets) -> Chain:
    """`second` is symmetric, and `first` holds the derivatives of the states that it needs."""
    last = 2 * states - 1  # a state's adjoint is vector `last - state`
    backward = first._replace(rows=last - first.cols, cols=last - first.rows)
    vectors, links = _link(n, last + 1, joined([first, second._replace(rows=last - second.rows), backward]))
    # An adjoint reaches only the variables in its state's tangent, so later columns are above the diagonal.
    limits = np.concatenate([np.full(states, UNLIMITED), np.arange(states)[::-1]]).astype(np.int32)
    vectors = _find_columns(vectors, limits, n, states, order=2)
    lengths = np.diff(vectors.starts[: states + 1])
    lengths[:n] = 1
    check_size(int((lengths[second.rows] * lengths[second.cols]).max(initial=0)) // 2, order=2, at_least=True)
    vectors = _find_columns(vectors, limits, states, last + 1, order=2)
    return Chain(vectors, links, _read_out(vectors, last + 1 - n, np.arange(n)[::-1], order=2))


def _link(n: int, count: int, links: Triplets) -> tuple[Vectors, Triplets]:
    (targets, sources), places = pattern_of(links.rows, links.cols)
    if (sources >= targets).any() or (targets < n).any() or (targets >= count).any() or (sources < 0).any():
        raise IndexError("a link of the chain rule does not point at an earlier vector")
    link_starts = np.searchsorted(targets, np.arange(count + 1)).astype(np.int64)
    columns = np.empty(4 * len(sources) + n, np.int32)
    vectors = Vectors(
        n,
        count,
        link_starts,
        sources.astype(np.int32),
        np.zeros(len(sources), np.int32),
        np.zeros(count + 1, np.int64),
        columns,
    )
    return vectors, links._replace(rows=places)


def _find_columns(vectors: Vectors, limits: Ints, first: int, stop: int, order: int) -> Vectors:
    while True:
        room, marks = len(vectors.columns), np.zeros(vectors.n, np.int32)
        first = run(_merge_columns, vectors, limits, marks, first, stop, room, work=room // 2)
        if first == stop:
            return vectors
        filled = int(vectors.starts[first])
        check_size(filled, order, at_least=True, limit=MAX_CHAIN_ENTRIES)
        columns = np.empty(min(4 * room, MAX_CHAIN_ENTRIES + 2 * vectors.n), np.int32)
        columns[:filled] = vectors.columns[:filled]
        vectors = vectors._replace(columns=columns)


def _read_out(vectors: Vectors, first: int, rows: np.ndarray, order: int) -> Triplets:
    starts = vectors.starts[first:]
    check_size(int(starts[-1] - starts[0]), order)
    places = np.arange(starts[0], starts[-1], dtype=np.int32)
    return entries(
        np.repeat(rows.astype(np.int32), np.diff(starts)), vectors.columns[starts[0] : starts[-1]], 1.0, places
    )


def _merge_columns(vectors: Vectors, limits: Ints, marks: Ints, first: int, stop: int, room: int) -> int:
    """A native routine. Returns the vector at which it ran out of room, or `stop`."""
    n, starts, columns = vectors.n, vectors.starts, vectors.columns
    for vector in range(first, stop):
        start = starts[vector]
        if start + n > room:
            return vector
        limit, at = limits[vector], start
        if limit == UNLIMITED:
            limit = n
        elif limit >= n:
            limit = columns[starts[limit + 1] - 1] if starts[limit + 1] > starts[limit] else -1
        for link in range(vectors.link_starts[vector], vectors.link_starts[vector + 1]):
            source, taken = vectors.link_sources[link], 0
            if source < n and source <= limit:
                taken, at = 1, _include(columns, marks, at, source, vector)
            while starts[source] + taken < starts[source + 1] and columns[starts[source] + taken] <= limit:
                taken, at = taken + 1, _include(columns, marks, at, columns[starts[source] + taken], vector)
            vectors.link_lengths[link] = taken
        _sort(columns, marks, start, at, vector)
        starts[vector + 1] = at
    return stop


def _include(columns: Ints, marks: Ints, at: int, column: int, mark: int) -> int:
    if marks[column] == mark:
        return at
    marks[column], columns[at] = mark, column
    return at + 1


def _sort(columns: Ints, marks: Ints, start: int, stop: int, mark: int) -> None:
    """By reading off the marks where the columns lie close together, and otherwise by Shell's method."""
    if stop - start < 2:
        return
    least, most = columns[start], columns[start]
    for at in range(start, stop):
        least, most = min(least, columns[at]), max(most, columns[at])
    if most - least < 16 * (stop - start):
        for column in range(least, most + 1):
            if marks[column] == mark:
                columns[start] = column
                start += 1
        return
    gap = stop - start
    while gap > 1:
        gap = max(1, (5 * gap - 1) // 11)
        for at in range(start + gap, stop):
            column, place = columns[at], at
            while place - gap >= start and columns[place - gap] > column:
                columns[place] = columns[place - gap]
                place -= gap
            columns[place] = column
