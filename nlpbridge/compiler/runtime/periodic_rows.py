"""Stretches of a sparse matrix whose rows repeat with a period, as those of a discretised equation do.

The rows `v[k + 1] - v[k]` have period 1: the factors (-1, 1) repeat, and each column moves on by 1. A stretch is stored
as one period and those moves. Its product then reads no table but that, which halves the traffic to memory.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nlpbridge.jit import routines
from nlpbridge.jit.plans import Calls, bind
from nlpbridge.jit.subset import Floats, Ints, Longs
from nlpbridge.nlp import Mask, Vector

LONGEST_PERIOD = 256  # room for the entries of one time step of a small system; the search tries every shorter period
FEWEST_REPEATS = 32  # the innermost loop runs over repeats, and must be long enough to repay its start
ROWS_BETWEEN_TRIES = 32  # makes the search cheap where nothing repeats, and misses at most this many rows of a stretch
ROWS_AT_ONCE = 512  # they stay in the first-level cache while each entry of the period is added


class Csr(NamedTuple):
    starts: Longs
    places: Ints
    factors: Floats


def periodic_product(out: Vector | None, matrix: Any, values: Vector, adds: bool) -> tuple[Calls, Mask]:
    """Calls for those rows of a CSR matrix times `values` that are periodic, and which rows they are."""
    size = matrix.shape[0]
    whole = Csr(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32, copy=False), matrix.data)
    found = np.zeros(3 * (size // FEWEST_REPEATS + 1), np.int64)
    firsts, periods, repeats = found[: 3 * routines.run(_find, whole, size, found, work=size)].reshape(-1, 3).T
    offsets = np.cumsum(periods) - periods
    rows = np.repeat(firsts - offsets, periods) + np.arange(periods.sum())
    period, following = matrix[rows], matrix[rows + np.repeat(periods, periods)]
    one_period = Csr(period.indptr.astype(np.int64), period.indices.astype(np.int32), period.data)
    moves = (following.indices - period.indices).astype(np.int32)
    stretches = np.stack([firsts, periods, repeats, offsets], 1).reshape(-1)
    edges = np.bincount(firsts, minlength=size + 1) - np.bincount(firsts + periods * repeats, minlength=size + 1)
    calls = bind(_sum_periodic, 0, len(firsts), stretches, one_period, moves, values, int(adds), out)
    return calls, np.cumsum(edges[:-1]) > 0


def _find(matrix: Csr, size: int, found: Longs) -> int:
    """A native routine. Writes each stretch's first row, period and repeats, and returns their number."""
    count, row = 0, 0
    while row < size:
        following = row + ROWS_BETWEEN_TRIES
        for period in range(1, min(LONGEST_PERIOD, (size - row) // FEWEST_REPEATS) + 1):
            stop = row + period
            if not _follows(matrix, row + period * (FEWEST_REPEATS - 1), period, 1):
                continue
            while stop < size and _follows(matrix, stop, period, stop >= row + 2 * period):
                stop += 1
            repeats = (stop - row) // period
            if repeats >= FEWEST_REPEATS:
                found[3 * count], found[3 * count + 1], found[3 * count + 2] = row, period, repeats
                count, following = count + 1, row + period * repeats
                break
        row = following
    return count


def _follows(matrix: Csr, row: int, period: int, moves_alike: int) -> int:
    """Whether the row has the factors of the one a period before, and perhaps has moved as far as that one did."""
    at, before = matrix.starts[row], matrix.starts[row - period]
    earlier = matrix.starts[max(row - 2 * period, 0)]
    length = matrix.starts[row + 1] - at
    if length != matrix.starts[row - period + 1] - before:
        return 0
    for k in range(length):
        if matrix.factors[at + k] != matrix.factors[before + k]:
            return 0
        if moves_alike and matrix.places[at + k] + matrix.places[earlier + k] != 2 * matrix.places[before + k]:
            return 0
    return 1


def _sum_periodic(
    begin: int, end: int, stretches: Longs, periods: Csr, moves: Ints, values: Floats, adds: int, out: Floats
) -> None:
    """A native routine."""
    for stretch in range(begin, end):
        first, period, repeats = stretches[4 * stretch], stretches[4 * stretch + 1], stretches[4 * stretch + 2]
        at_once = max(ROWS_AT_ONCE // period, FEWEST_REPEATS)
        for batch in range((repeats + at_once - 1) // at_once):
            done = batch * at_once
            stop = min(done + at_once, repeats)
            for k in range(period):
                row = stretches[4 * stretch + 3] + k
                start, last = periods.starts[row], periods.starts[row + 1]
                if start == last and not adds:
                    for repeat in range(done, stop):
                        out[first + k + period * repeat] = 0.0
                for at in range(start, last):
                    factor, place, move = periods.factors[at], periods.places[at], moves[at]
                    if at == start and not adds:
                        for repeat in range(done, stop):
                            out[first + k + period * repeat] = factor * values[place + move * repeat]
                    else:
                        for repeat in range(done, stop):
                            out[first + k + period * repeat] += factor * values[place + move * repeat]
