"""Sums contributions into an output: the product of a fixed sparse matrix with a vector of values."""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp

from nlpbridge.engines.plans import Calls, bind, chained, check_indices
from nlpbridge.native.translate import Floats, Ints, Longs
from nlpbridge.nlp import Indices, Vector

# Outputs are sorted by their number of contributions, so that loops have predictable lengths, but
# only within blocks of this many, which stay in cache.
BLOCK = 4096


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
        return multiply(out, matrix, sources.arrays[0])
    by_place = matrix.tocsc()
    spans = zip(sources.starts, sources.starts[1:], sources.arrays, strict=False)
    parts = [
        (by_place[:, start:stop].tocsr(), values)
        for start, stop, values in spans
        if by_place.indptr[stop] > by_place.indptr[start]
    ]
    parts.sort(key=lambda part: -part[0].nnz)
    parts = parts or [(matrix, sources.arrays[0])]
    return chained(multiply(out, part, values, adds=k > 0) for k, (part, values) in enumerate(parts))


def multiply(out: Vector | None, matrix: Any, values: Vector, adds: bool = False) -> Calls:
    """Calls that set `out` to a CSR matrix times `values`, or add that to it."""
    check_indices(matrix.indices, len(values))
    size, counts = matrix.shape[0], np.diff(matrix.indptr)
    if out is not None:
        check_indices(np.array([size]), len(out) + 1)
    targets = np.flatnonzero(counts)
    clearing = bind(clear, 0, 0 if adds or len(targets) == size else size, out)
    targets = targets[np.argsort((targets // BLOCK << 32) + counts[targets], kind="stable")]
    matrix, counts = matrix[targets], counts[targets]
    starts = np.flatnonzero(np.diff(counts, prepend=0, append=0))
    runs = np.stack([starts, np.append(counts, 0)[starts], matrix.indptr[starts]], 1).astype(np.int64).reshape(-1)
    tables = targets.astype(np.int32), matrix.indices.astype(np.int32), matrix.data
    return chained([clearing, bind(_sum_runs, 0, len(starts) - 1, runs, *tables, values, int(adds), out)])


def clear(begin: int, end: int, out: Floats) -> None:
    for k in range(begin, end):
        out[k] = 0.0


def _sum_runs(
    begin: int,
    end: int,
    runs: Longs,
    targets: Ints,
    places: Ints,
    factors: Floats,
    values: Floats,
    adds: int,
    out: Floats,
) -> None:
    """A native routine. A run is outputs with equally many contributions: its start, that number, and theirs."""
    for run in range(begin, end):
        first, stop, count, at = runs[3 * run], runs[3 * run + 3], runs[3 * run + 1], runs[3 * run + 2]
        if count == 1 and not adds:
            for k in range(first, stop):
                out[targets[k]] = factors[at] * values[places[at]]
                at += 1
            continue
        for k in range(first, stop):
            even, odd, last = 0.0, 0.0, at + count - 1
            if adds:
                even = out[targets[k]]
            while at < last:
                even += factors[at] * values[places[at]]
                odd += factors[at + 1] * values[places[at + 1]]
                at += 2
            if at == last:
                even += factors[at] * values[places[at]]
                at += 1
            out[targets[k]] = even + odd
