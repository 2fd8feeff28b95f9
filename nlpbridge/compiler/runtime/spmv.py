"""Sums contributions into an output: the product of a fixed sparse matrix with a vector of values (SpMV).

A Hessian entry `2 * values[7] - values[9]` is a row with two contributions. The product is bound by memory traffic and
by branches, so the matrix is repacked once: rows of equal length run together, as in sliced ELLPACK; a factor that many
rows share is stored once; and periodic rows are stored as one period.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from nlpbridge.compiler.runtime.periodic_rows import periodic_product
from nlpbridge.jit.plans import Calls, bind, chained, check_indices, read_only
from nlpbridge.jit.subset import Floats, Ints, Longs
from nlpbridge.nlp import Indices, Vector

# Outputs are sorted by their number of contributions, so that loops have predictable lengths, but
# only within blocks of this many, which stay in cache.
BLOCK = 4096
# From this many contributions on, the tables (12 bytes each) outgrow the nearest caches, and it repays the set-up
# time to look for periodic rows and shared factors.
LARGE = 20_000
# A factor is shared if one row in this many has no other. That allows at most 16, so runs of rows stay long.
COMMON = 16


class Sources:
    """Arrays of values, addressed as if they followed one another."""

    def __init__(self, *arrays: Vector) -> None:
        self.arrays: list[Vector] = []
        self.starts = [0]
        for array in arrays:
            self.add(array)

    def add(self, array: Vector) -> int:
        """Returns the address of the array's first value."""
        self.arrays.append(array)
        self.starts.append(self.starts[-1] + len(array))
        return self.starts[-2]


def assemble(
    out: Vector | None, size: int, targets: Indices, factors: Floats, places: Indices, sources: Sources
) -> Calls:
    """Calls that set `out[target]` to the sum of its `factor * values[place]`; None is the plan's output."""
    check_indices(targets, size)
    check_indices(places, sources.starts[-1])
    matrix = sp.csr_array((factors, (targets, places)), (size, sources.starts[-1]))
    if len(sources.arrays) == 1:
        return csr_product(out, matrix, sources.arrays[0])
    by_place = matrix.tocsc()
    spans = zip(sources.starts, sources.starts[1:], sources.arrays, strict=False)
    parts = [
        (by_place[:, start:stop].tocsr(), values)
        for start, stop, values in spans
        if by_place.indptr[stop] > by_place.indptr[start]
    ]
    parts.sort(key=lambda part: -part[0].nnz)
    parts = parts or [(matrix, sources.arrays[0])]
    return chained(csr_product(out, part, values, adds=k > 0) for k, (part, values) in enumerate(parts))


def csr_product(out: Vector | None, matrix: Any, values: Vector, adds: bool = False) -> Calls:
    """Calls that set `out` to a CSR matrix times `values`, or add that to it."""
    check_indices(matrix.indices, len(values))
    size, counts = matrix.shape[0], np.diff(matrix.indptr)
    if out is not None:
        check_indices(np.array([size]), len(out) + 1)
    periodic, is_done = chained([]), np.zeros(size, bool)
    if matrix.nnz >= LARGE:
        periodic, is_done = periodic_product(out, matrix, values, adds)
    clearing = bind(clear, 0, 0 if adds or (is_done | (counts > 0)).all() else size, out)
    return chained([clearing, periodic, _multiply_rows(out, matrix, np.flatnonzero(counts * ~is_done), values, adds)])


def _multiply_rows(out: Vector | None, matrix: Any, targets: Indices, values: Vector, adds: bool) -> Calls:
    """Rows go in runs of equal length. Where all of a run's factors are one number, it is stored once."""
    counts = np.diff(matrix.indptr)[targets]
    shared_factors, factor_ids = (
        _shared_factors(matrix, targets) if matrix.nnz >= LARGE else ([], np.zeros(len(targets), np.int64))
    )
    keys = (targets // BLOCK << 40) + (counts.astype(np.int64) << 8) + factor_ids
    order = np.argsort(keys, kind="stable")
    targets, counts, factor_ids, matrix = targets[order], counts[order], factor_ids[order], matrix[targets[order]]
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
    runs = np.stack([starts, np.append(counts, 0)[starts], np.append(factor_ids, 0)[starts]], 1).astype(np.int64)
    factors = read_only(matrix.data[np.repeat(factor_ids == 0, counts)])
    tables = targets.astype(np.int32), matrix.indices.astype(np.int32), factors, np.array([0.0, *shared_factors])
    return bind(_sum_runs, 0, len(starts) - 1, runs.reshape(-1), *tables, values, int(adds), out)


def _shared_factors(matrix: Any, targets: Indices) -> tuple[Any, Longs]:
    """The shared factors; and per row, the number from 1 of the one that all its entries have, or else 0."""
    rows = matrix[targets]
    starts = rows.indptr[:-1]
    least, most = np.minimum.reduceat(rows.data, starts), np.maximum.reduceat(rows.data, starts)
    factors, uses = np.unique(least[least == most], return_counts=True)
    shared_factors, factor_ids = factors[uses * COMMON >= len(targets)], np.zeros(len(targets), np.int64)
    for factor_id, factor in enumerate(shared_factors, 1):
        factor_ids[(least == factor) & (most == factor)] = factor_id
    return shared_factors, factor_ids


def clear(begin: int, end: int, out: Floats) -> None:
    for k in range(begin, end):
        out[k] = 0.0


def gather(values: Vector, places: Indices, out: Vector) -> Calls:
    """Calls that set `out` to `values[places]`."""
    check_indices(places, len(values))
    assert len(places) == len(out)
    return bind(_gather, 0, len(places), values, places.astype(np.int32), out)


def _gather(begin: int, end: int, values: Floats, places: Ints, out: Floats) -> None:
    for k in range(begin, end):
        out[k] = values[places[k]]


def _sum_runs(
    begin: int,
    end: int,
    runs: Longs,
    targets: Ints,
    places: Ints,
    factors: Floats,
    shared_factors: Floats,
    values: Floats,
    adds: int,
    out: Floats,
) -> None:
    """A native routine. A run has its start, its rows' length, and its shared factor's number or else 0."""
    at, own = 0, 0
    for run in range(begin, end):
        first, stop, count, factor_id = runs[3 * run], runs[3 * run + 3], runs[3 * run + 1], runs[3 * run + 2]
        factor = shared_factors[factor_id]
        if count == 1 and factor_id and not adds:
            for k in range(first, stop):
                out[targets[k]] = factor * values[places[at]]
                at += 1
            continue
        if count == 1 and not adds:
            for k in range(first, stop):
                out[targets[k]] = factors[own] * values[places[at]]
                at, own = at + 1, own + 1
            continue
        for k in range(first, stop):
            # Two partial sums, so that an addition need not wait for the one before.
            even, odd, last = 0.0, 0.0, at + count - 1
            if factor_id:
                while at < last:
                    even, odd, at = even + values[places[at]], odd + values[places[at + 1]], at + 2
                if at == last:
                    even, at = even + values[places[at]], at + 1
                even = factor * (even + odd)
            else:
                while at < last:
                    even += factors[own] * values[places[at]]
                    odd += factors[own + 1] * values[places[at + 1]]
                    at, own = at + 2, own + 2
                if at == last:
                    even += factors[own] * values[places[at]]
                    at, own = at + 1, own + 1
                even += odd
            out[targets[k]] = even + out[targets[k]] if adds else even
