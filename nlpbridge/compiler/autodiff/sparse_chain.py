"""The chain rule through defined variables, by sparse forward mode, and for a Hessian forward over reverse.

With d = x0 + x1 and g = d * x2, the tangent of d is t(d) = t(x0) + t(x1), and t(g) = x2 t(d) + d t(x2) is g's row of
the Jacobian. This module finds which entries of each vector can be other than zero, which gives the exact pattern;
runtime/sweeps.py computes their values.

All vectors are over the variables, and the first n are the unit vectors. Each later one is a combination of earlier
ones, with one *link* for each. A stored value's *tangent* combines the tangents of what it reads. Its *second-order
adjoint* combines tangents, weighted by local second derivatives, with the second-order adjoints of what reads it. That
of a variable is its row of the Hessian.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from nlpbridge.compiler.autodiff.triplets import MAX_ENTRIES, Triplets, as_triplets, check_size, joined, pattern_of
from nlpbridge.errors import counted
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Ints, Longs

MAX_CHAIN_ENTRIES = 3 * MAX_ENTRIES  # an entry here takes 12 bytes, far less than one of the matrix
BYTES_TO_GROW = 24  # for each entry found so far: room for four times the columns, and its value
# Listing this many entries takes a moment. Before going on, the matrix's size is forecast from a sample of its rows.
FORECAST_AFTER, SAMPLED_ROWS, OUTLIERS = 2_000_000, 32, 4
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

    def summary(self) -> str:
        links, values = len(self.vectors.link_sources), int(self.vectors.starts[-1])
        return f"{counted(links, 'link')}, {counted(values, 'intermediate value')}"


def jacobian_chain(n: int, n_stored: int, m: int, first: Triplets) -> Chain:
    """`first` holds the derivatives of the constraints, and of the defined variables that they need."""
    vectors, links = _link(n, n_stored + 1 + m, first)
    vectors = _find_columns(vectors, np.full(vectors.total, UNLIMITED, np.int32), n, vectors.total, m, order=1)
    return Chain(vectors, links, _read_out(vectors, n_stored + 1, np.arange(m), order=1))


def hessian_chain(n: int, n_stored: int, first: Triplets, second: Triplets) -> Chain:
    """`second` is symmetric, and `first` holds the derivatives of the defined variables that it needs."""
    last = 2 * n_stored - 1  # the adjoint of slot k is vector `last - k`, so that it follows those it needs
    backward = first._replace(rows=last - first.cols, cols=last - first.rows)
    vectors, links = _link(n, last + 1, joined([first, second._replace(rows=last - second.rows), backward]))
    # Only the lower triangle is wanted. A slot's adjoint flows into the Hessian's rows for the variables in its
    # tangent, so it needs no column after the last of those. `limits` names that slot for each adjoint.
    limits = np.concatenate([np.full(n_stored, UNLIMITED), np.arange(n_stored)[::-1]]).astype(np.int32)
    vectors = _find_columns(vectors, limits, n, n_stored, n, order=2)
    # Two tangents that a second derivative couples give a dense block, so a huge Hessian can be refused already.
    lengths = np.diff(vectors.starts[: n_stored + 1])
    lengths[:n] = 1
    check_size(int((lengths[second.rows] * lengths[second.cols]).max(initial=0)) // 2, order=2, at_least=True)
    vectors = _find_columns(vectors, limits, n_stored, last + 1, n, order=2)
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


def _find_columns(vectors: Vectors, limits: Ints, first: int, stop: int, rows: int, order: int) -> Vectors:
    """The columns of the vectors from `first` to `stop`. The last `rows` of all vectors are the matrix."""
    has_forecast = False
    while True:
        room, marks = len(vectors.columns), np.zeros(vectors.n, np.int32)
        first = run(_merge_columns, vectors, limits, marks, first, stop, room, work=room // 2)
        if first == stop:
            return vectors
        filled = int(vectors.starts[first])
        check_size(filled, order, at_least=True, limit=MAX_CHAIN_ENTRIES, bytes_each=BYTES_TO_GROW)
        if filled > FORECAST_AFTER and not has_forecast:
            has_forecast = True
            check_size(_forecast(vectors, rows) // order, order)  # of a Hessian, one triangle
        columns = np.empty(min(4 * room, MAX_CHAIN_ENTRIES + 2 * vectors.n), np.int32)
        columns[:filled] = vectors.columns[:filled]
        vectors = vectors._replace(columns=columns)


def _forecast(vectors: Vectors, rows: int) -> int:
    """About how many entries the matrix has. It errs low, so that a few dense rows do not count for many."""
    links = np.ones(len(vectors.link_sources)), vectors.link_sources, vectors.link_starts
    graph = sp.csr_array(links, (vectors.total, vectors.total))
    sample = vectors.total - 1 - np.random.default_rng(0).integers(rows, size=SAMPLED_ROWS)
    lengths = np.sort(
        [np.sum(breadth_first_order(graph, row, return_predecessors=False) < vectors.n) for row in sample]
    )
    return int(rows * lengths[:-OUTLIERS].sum()) // SAMPLED_ROWS


def _read_out(vectors: Vectors, first: int, rows: np.ndarray, order: int) -> Triplets:
    starts = vectors.starts[first:]
    check_size(int(starts[-1] - starts[0]), order)
    places = np.arange(starts[0], starts[-1], dtype=np.int32)
    return as_triplets(
        np.repeat(rows.astype(np.int32), np.diff(starts)), vectors.columns[starts[0] : starts[-1]], 1.0, places
    )


def _merge_columns(vectors: Vectors, limits: Ints, marks: Ints, first: int, stop: int, room: int) -> int:
    """Make each vector's columns the union of its sources'. Returns the vector that found no room, or `stop`.

    A native routine. `marks` holds, per column, the last vector that included it.
    """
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
    if most - least < 16 * (stop - start):  # scanning 16 marks per column is about the work of sorting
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
