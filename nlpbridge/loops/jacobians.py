"""A square Jacobian from autograd, in few backward passes if it is sparse, and solves with it.

The rows are split into groups, and one pass shows the columns that a group has. Groups with no column in common share
their passes when they are split again, so a batch or a band of any length takes a few dozen. The pattern holds at that
point only. It serves for solves there, and never becomes a problem's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse as sp
import torch

from nlpbridge.irregular import irregular
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Ints, Longs
from nlpbridge.nlp import Indices, Vector
from nlpbridge.pytorch.autograd_products import Linearization

FIRST_GROUPS, SPLIT = 64, 8
DENSE_SHARE = 0.1  # above this share of non-zeros, neither colouring nor a sparse factorisation pays


class Jacobian:
    """Finds the Jacobians of one function at a series of points. The last pattern is tried first."""

    def __init__(self) -> None:
        self._last: tuple[Any, Indices] | None = None  # the pattern, and its rows' colours

    def at(self, function: Linearization) -> Any:
        """A CSR matrix."""
        size = len(function.output)
        if self._last is not None:
            matrix = _split(function, *self._last, 1, 1)
            if _explains(matrix, function):
                return matrix
        span = 1
        while span * FIRST_GROUPS < size:
            span *= SPLIT
        everything = sp.csr_array(np.ones((1, size)))
        matrix = _split(function, everything, np.zeros(1, np.int64), span, -(-size // span))
        while span > 1:
            span //= SPLIT
            matrix = _split(function, matrix, _colours(matrix), span, SPLIT)
        if size > FIRST_GROUPS:
            self._last = matrix, _colours(matrix)
        return matrix


def _products(function: Linearization, seeds: Vector) -> Vector:
    output = function.output
    found = function.batched_vjp(torch.from_numpy(seeds).to(output.device, output.dtype))
    return found.double().numpy(force=True)


def _split(function: Linearization, pattern: Any, colours: Indices, span: int, parts: int) -> Any:
    """The columns of each `span` rows, given those of each `parts` such groups. For single rows, the entries."""
    size, known = len(function.output), pattern.tocoo()
    groups = np.arange(size) // span
    pass_of_row = colours[groups // parts] * parts + groups % parts
    weights = np.ones(size) if span == 1 else 2 + irregular(size)  # which cancel nothing
    rows, cols = (known.row[:, None] * parts + np.arange(parts)).reshape(-1), known.col.repeat(parts)
    passes, values = colours[rows // parts] * parts + rows % parts, np.zeros(len(rows))
    order, count = np.argsort(passes, kind="stable"), int(pass_of_row.max()) + 1
    ends = np.searchsorted(passes[order], np.arange(count + 1))
    for first in range(0, count, function.batch_size):
        stop = min(first + function.batch_size, count)
        products = _products(function, weights * (pass_of_row == np.arange(first, stop)[:, None]))
        own = order[ends[first] : ends[stop]]
        values[own] = products[passes[own] - first, cols[own]]
    kept = (rows <= groups[-1]) & ((values != 0) | (parts == 1))
    return sp.csr_array((values[kept], (rows[kept], cols[kept])), (groups[-1] + 1, size))


def _explains(matrix: Any, function: Linearization) -> bool:
    """Whether one more backward pass gives what the matrix says."""
    largest = abs(matrix).max(1).toarray().reshape(-1)
    if not (largest > 0).all():
        return False
    weights = (2 + irregular(len(largest))) / largest
    error = np.abs(_products(function, weights[None])[0] - weights @ matrix)
    return bool((error <= 1e3 * torch.finfo(function.output.dtype).eps * (weights @ abs(matrix))).all())


def _colours(pattern: Any) -> Indices:
    """A colour for each row, so that rows of one colour have no column in common."""
    count, by_column = pattern.shape[0], pattern.tocsc()
    work = int((np.diff(by_column.indptr).astype(np.int64) ** 2).sum())
    if work > DENSE_SHARE * count * pattern.nnz:
        return np.arange(count)
    colours = np.full(count, -1, np.int64)
    tables = [each.astype(np.int32) for matrix in (pattern, by_column) for each in (matrix.indptr, matrix.indices)]
    run(_colour_greedily, count, *tables, np.full(count + 1, -1, np.int64), colours, work=work)
    return colours


def _colour_greedily(
    count: int, starts: Ints, cols: Ints, col_starts: Ints, rows: Ints, taken_for: Longs, colours: Longs
) -> None:
    """A native routine."""
    for row in range(count):
        for at in range(starts[row], starts[row + 1]):
            for other in range(col_starts[cols[at]], col_starts[cols[at] + 1]):
                if colours[rows[other]] >= 0:
                    taken_for[colours[rows[other]]] = row
        colours[row] = 0
        while taken_for[colours[row]] == row:
            colours[row] += 1


class ScaledFactors:
    """The LU factors of a CSR matrix, by SuperLU or LAPACK. If it is singular, every solution is NaN."""

    def __init__(self, matrix: Any) -> None:
        from scipy.linalg.lapack import dgetrf, dgetrs  # slow to load
        from scipy.sparse.linalg import splu

        # Equilibrated, so that the choice of pivots hardly depends on units.
        size, entries = matrix.shape[0], matrix.tocoo()
        places = entries.row.astype(np.int32), entries.col.astype(np.int32)  # as SuperLU takes them
        self._cols = _largest(entries.col, entries.data, size)
        with np.errstate(all="ignore"):
            values = entries.data / self._cols[entries.col]
            self._rows = _largest(entries.row, values, size)
            self._matrix = sp.csc_array((values / self._rows[entries.row], places), matrix.shape)
        self._solve: Any = None
        if not (np.isfinite(self._matrix.data).all() and self._rows.all() and self._cols.all()):
            return
        if matrix.nnz > DENSE_SHARE * size * size:
            self._matrix = self._matrix.toarray()
            packed, pivots, is_singular = dgetrf(self._matrix)
            if not is_singular:
                self._solve = lambda right, transposed: dgetrs(packed, pivots, right, int(transposed))[0]
            return
        try:
            factors = splu(self._matrix)
        except RuntimeError:  # singular
            return
        self._solve = lambda right, transposed: factors.solve(right, "T" if transposed else "N")

    def solve(self, right: Vector, transposed: bool = False) -> Vector:
        """For a vector, or each column of a matrix, with one step of refinement."""
        if self._solve is None:
            return np.full(right.shape, np.nan)
        first, last = (self._cols, self._rows) if transposed else (self._rows, self._cols)
        with np.errstate(all="ignore"):
            right = (right.T / first).T
            found = self._solve(right, transposed)
            found += self._solve(right - (self._matrix.T if transposed else self._matrix) @ found, transposed)
            return (found.T / last).T


def _largest(groups: Indices, values: Vector, size: int) -> Vector:
    found = np.zeros(size)
    np.fmax.at(found, groups, np.abs(values))
    return found
