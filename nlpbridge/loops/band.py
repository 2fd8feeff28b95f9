"""Native routines for the LU factorisation of a band matrix, with scaled partial pivoting.

Zeros inside the band are skipped. So once the states are ordered to make it narrow, the same code serves a small full
system, a batch of them, and a discretised partial differential equation.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.plans import scratch
from nlpbridge.jit.subset import Floats, Longs


class Band(NamedTuple):
    """The entry (i, j) lies at `entries[i * stride + j]`. Each row has room for what pivoting fills in."""

    size: int
    reach: int  # how far from the diagonal an entry may be, before pivoting
    stride: int
    entries: Floats
    weights: Floats  # for each row, the size of its largest term, beside which a pivot is judged
    ends: Longs  # for each row, a column beyond its last entry
    pivots: Longs


def new_band(size: int, reach: int) -> Band:
    stride = min(3 * reach, size)
    return Band(size, reach, stride, np.zeros(size * (stride + 1)), np.zeros(size), scratch(size), scratch(size))


def clear(band: Band) -> None:
    entries = band.entries
    for at in range(band.size * (band.stride + 1)):
        entries[at] = 0.0
    for row in range(band.size):
        band.weights[row], band.ends[row] = 0.0, row + 1


def add(band: Band, row: int, column: int, value: float, unit: float) -> None:
    """`unit` is the typical size of the unknown that the entry multiplies."""
    if value != 0.0:
        band.entries[row * band.stride + column] += value
        band.weights[row] = max(band.weights[row], abs(value) * unit)
        band.ends[row] = max(band.ends[row], column + 1)


def factorise(band: Band) -> int:
    """Returns whether the matrix is regular and finite."""
    entries, stride = band.entries, band.stride
    for k in range(band.size):
        stop = min(k + band.reach + 1, band.size)
        best, largest = k, 0.0
        for row in range(k, stop):
            if abs(entries[row * stride + k]) > largest * band.weights[row]:
                best, largest = row, abs(entries[row * stride + k]) / band.weights[row]
        band.pivots[k] = best
        if best != k:
            for column in range(k, max(band.ends[k], band.ends[best])):
                here, there = k * stride + column, best * stride + column
                entries[here], entries[there] = entries[there], entries[here]
            band.ends[k], band.ends[best] = band.ends[best], band.ends[k]
            band.weights[k], band.weights[best] = band.weights[best], band.weights[k]
        pivot, end = entries[k * stride + k], band.ends[k]
        if not 0.0 < abs(pivot) < math.inf:
            return 0
        for row in range(k + 1, stop):
            if entries[row * stride + k] != 0.0:
                factor = entries[row * stride + k] / pivot
                entries[row * stride + k], band.ends[row] = factor, max(band.ends[row], end)
                add_multiple(entries, row * stride + k + 1, -factor, entries, k * stride + k + 1, end - k - 1)
    return 1


def solve(band: Band, sides: Floats, width: int) -> None:
    """Overwrite the right sides, a matrix of `width` columns, with the solutions."""
    entries, stride = band.entries, band.stride
    for k in range(band.size):
        for column in range(width):
            here, there = k * width + column, band.pivots[k] * width + column
            sides[here], sides[there] = sides[there], sides[here]
        for row in range(k + 1, min(k + band.reach + 1, band.size)):
            add_multiple(sides, row * width, -entries[row * stride + k], sides, k * width, width)
    for k in range(band.size - 1, -1, -1):
        for later in range(k + 1, band.ends[k]):
            add_multiple(sides, k * width, -entries[k * stride + later], sides, later * width, width)
        for column in range(width):
            sides[k * width + column] /= entries[k * stride + k]


def solve_transposed(band: Band, side: Floats) -> None:
    entries, stride = band.entries, band.stride
    for k in range(band.size):
        side[k] /= entries[k * stride + k]
        add_multiple(side, k + 1, -side[k], entries, k * stride + k + 1, band.ends[k] - k - 1)
    for k in range(band.size - 1, -1, -1):
        for row in range(k + 1, min(k + band.reach + 1, band.size)):
            if entries[row * stride + k] != 0.0:
                side[k] -= entries[row * stride + k] * side[row]
        side[k], side[band.pivots[k]] = side[band.pivots[k]], side[k]


def add_multiple(target: Floats, to: int, factor: float, source: Floats, at: int, count: int) -> None:
    if factor != 0.0:
        for k in range(count):
            target[to + k] += factor * source[at + k]
