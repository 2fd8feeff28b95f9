"""The driver of `root`: Newton's method (loops/newton.py) on the compiled residual.

The unknowns are ordered so that the Jacobian is a band, which a batch, a small full system and a discretised field all
are. A wider matrix goes to SuperLU, through Python.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import maximum_bipartite_matching, reverse_cuthill_mckee

from nlpbridge.compiler.held.driver import calling
from nlpbridge.compiler.held.implicit import BlockPattern, ImplicitDriver, LinearSolves, longs
from nlpbridge.jit.plans import Calls, bind, chained, scratch
from nlpbridge.jit.procedures import Procedure, in_python
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.loops import band
from nlpbridge.loops.band import Band
from nlpbridge.loops.jacobians import ScaledFactors
from nlpbridge.loops.newton import RootEquations, newton
from nlpbridge.nlp import Indices

logger = logging.getLogger(__name__)

# Beyond this reach from the diagonal, or this many numbers, SuperLU or LAPACK repays the calls through Python.
WIDEST_BAND, LARGEST_BAND = 128, 20_000_000
NAN = float("nan")


class _Listed(NamedTuple):
    """J, among the inner Jacobian's entries."""

    size: int
    entry_count: int
    rows: Longs
    cols: Longs
    picks: Longs
    entries: Floats


class _Banded(NamedTuple):
    matrix: _Listed
    band: Band
    row_places: Longs  # in the band
    col_places: Longs
    values: Floats  # J, as it was factorised
    largest: Floats  # in each column
    is_regular: Longs
    vector: Floats
    side: Floats
    found: Floats


class RootDriver(ImplicitDriver):
    def values(self) -> Calls:
        inner, solver, operation = self.inner, self.solver, self.operation
        size, terms, self._status = operation.size, np.zeros(operation.size), scratch(1)
        measuring = bind(_measure_terms, 0, 1, self._matrix(), inner.x, terms)
        linearise = Procedure(chained([calling(inner.jacobian.compute), calling(solver.factorise), measuring]))
        parts = inner.values, inner.out, linearise, terms, self.pattern.block_of, solver.solve, solver.vector
        limits = operation.tol, operation.max_iter, float(np.finfo(np.float64).eps)
        equations = RootEquations._make((size, inner.x, *parts))
        return chained([self.closing(), newton(equations, self.inputs, self.results, self._status, *limits)])

    def failure(self) -> Exception | None:
        return self.operation.failure(self._status[0])

    def _matrix(self) -> _Listed:
        pattern = self.pattern
        return _Listed(
            pattern.size, len(pattern.picks), pattern.rows, pattern.cols, pattern.picks, self.inner.jacobian.entries
        )

    def make_solver(self) -> LinearSolves:
        pattern, size = self.pattern, self.pattern.size
        row_places, col_places = _narrow_order(pattern)
        reach = int(np.abs(row_places[pattern.rows] - col_places[pattern.cols]).max(initial=0))
        if reach > WIDEST_BAND or size * reach > LARGEST_BAND:
            logger.debug("slower route: root's %d unknowns form no narrow band, so Python factorises them", size)
            self.is_native = False
            return _solver_in_python(self._matrix())
        arrays = np.zeros(len(pattern.picks)), np.zeros(size), scratch(1), *(np.zeros(size) for _ in range(3))
        banded = _Banded._make((self._matrix(), band.new_band(size, reach), row_places, col_places, *arrays))
        solves = [Procedure(bind(_solve, 0, 1, banded, transposed)) for transposed in (0, 1)]
        return LinearSolves(Procedure(bind(_factorise, 0, 1, banded)), solves[0], solves[1], banded.vector)


def _narrow_order(pattern: BlockPattern) -> tuple[Indices, Indices]:
    """The place of each row and of each column. Rows are first paired with unknowns, as the user's order may be any."""
    size, ones = pattern.size, np.ones(len(pattern.rows), np.int32)
    rows, cols = pattern.rows.astype(np.int32), pattern.cols.astype(np.int32)
    paired = np.arange(size, dtype=np.int32)
    if np.count_nonzero(rows == cols) < size:
        matching = maximum_bipartite_matching(sp.csr_matrix((ones, (rows, cols)), (size, size)), "column")
        matching[matching < 0] = np.setdiff1d(paired, matching)  # if there are any, J is singular
        paired = matching
    links = sp.csr_matrix((ones, (paired[rows], cols)), (size, size))
    places = longs(np.argsort(reverse_cuthill_mckee(links + links.T, symmetric_mode=True)))
    return places[paired], places


def _solver_in_python(matrix: _Listed) -> LinearSolves:
    vector = np.zeros(matrix.size)
    latest: list[ScaledFactors] = []

    def factorise() -> None:
        entries = matrix.entries[matrix.picks], (matrix.rows, matrix.cols)
        latest[:] = [ScaledFactors(sp.csr_array(entries, (matrix.size, matrix.size)))]

    def solving(transposed: bool) -> Procedure:
        return Procedure(in_python(lambda: np.copyto(vector, latest[0].solve(vector, transposed)), vector))

    return LinearSolves(Procedure(in_python(factorise, vector)), solving(False), solving(True), vector)


def _measure_terms(begin: int, end: int, m: _Listed, point: Floats, terms: Floats) -> None:
    for k in range(m.size):
        terms[k] = 0.0
    for at in range(m.entry_count):
        terms[m.rows[at]] += abs(m.entries[m.picks[at]] * point[m.cols[at]])


def _factorise(begin: int, end: int, b: _Banded) -> None:
    m = b.matrix
    for k in range(m.size):
        b.largest[k] = 0.0
    for at in range(m.entry_count):
        b.values[at] = m.entries[m.picks[at]]
        b.largest[m.cols[at]] = max(b.largest[m.cols[at]], abs(b.values[at]))
    band.clear(b.band)
    for at in range(m.entry_count):
        col = m.cols[at]
        unit = 1.0 / b.largest[col] if b.largest[col] > 0.0 else 1.0
        band.add(b.band, b.row_places[m.rows[at]], b.col_places[col], b.values[at], unit)
    b.is_regular[0] = band.factorise(b.band)


def _solve(begin: int, end: int, b: _Banded, transposed: int) -> None:
    """With one step of refinement, which makes up for pivots that the units have made poor."""
    m = b.matrix
    for k in range(m.size):
        b.found[k] = 0.0 if b.is_regular[0] else NAN
    if b.is_regular[0]:
        _add_solution(b, transposed)
        for at in range(m.entry_count):
            if transposed:
                b.vector[m.cols[at]] -= b.values[at] * b.found[m.rows[at]]
            else:
                b.vector[m.rows[at]] -= b.values[at] * b.found[m.cols[at]]
        _add_solution(b, transposed)
    for k in range(m.size):
        b.vector[k] = b.found[k]


def _add_solution(b: _Banded, transposed: int) -> None:
    for k in range(b.matrix.size):
        b.side[b.col_places[k] if transposed else b.row_places[k]] = b.vector[k]
    if transposed:
        band.solve_transposed(b.band, b.side)
    else:
        band.solve(b.band, b.side, 1)
    for k in range(b.matrix.size):
        b.found[k] += b.side[b.row_places[k] if transposed else b.col_places[k]]
