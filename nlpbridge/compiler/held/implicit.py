"""The derivatives of a z that solves r(z, a) = 0, by the implicit function theorem, from one factorisation.

With J the Jacobian of r in z, they are Z = -J⁻¹ ∂r/∂a. The Hessian of seed · z is that of λ · r along (Z, I), where
λ = -J⁻ᵀ seed. Each independent block of J is full in the inputs that its equations read, and one solve serves an input
of every block.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.held.driver import Driver, Inner, LocalBlock, calling, copying
from nlpbridge.compiler.ir.held import Body
from nlpbridge.errors import ModelError
from nlpbridge.jit.plans import Calls, bind, chained
from nlpbridge.jit.procedures import Procedure, call
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.nlp import Indices, Mask, Vector

# Z is listed in full, whereas a gradient by autograd takes one solve. So unless it is small, Z must have few entries
# for each input, or be far sparser than autograd's one dense block.
ENTRIES_EACH, SPARSE_SHARE, MOST_ENTRIES = 16, 0.25, 20_000_000


class LinearSolves(NamedTuple):
    """`factorise` takes J from the inner Jacobian's entries. The solves, with J and with Jᵀ, overwrite `vector`."""

    factorise: Procedure
    solve: Procedure
    solve_transposed: Procedure
    vector: Vector


class BlockPattern:
    """J, as the inner Jacobian's entries at `picks`, and its blocks. `is_a_step` joins each unknown to its own row."""

    def __init__(self, inner: Inner, is_a_step: bool) -> None:
        self.size = size = inner.n_arguments
        self.picks = longs(np.flatnonzero(inner.jacobian.cols < size))
        self.rows, self.cols = longs(inner.jacobian.rows[self.picks]), longs(inner.jacobian.cols[self.picks])
        own = np.arange(size * is_a_step)
        ends = size + np.append(self.rows, own), np.append(self.cols, own)
        links = sp.coo_array((np.ones(len(ends[0])), ends), (2 * size, 2 * size))
        self.count, blocks = connected_components(links, directed=False)  # the unknowns' blocks are numbered first
        self.block_of, self.block_of_row = longs(blocks[:size]), blocks[size:]


def longs(array: Any) -> Longs:
    return np.ascontiguousarray(array, np.int64)


def starts_of(counts: Indices) -> Longs:
    return longs(np.append(0, np.cumsum(counts)))


class _Reads:
    """The inputs that each block reads, among the places of `x` that `is_wanted` marks, sorted by block and place."""

    def __init__(self, inner: Inner, pattern: BlockPattern, is_wanted: Mask) -> None:
        self._span, self.picks = len(inner.x), np.flatnonzero(is_wanted[inner.jacobian.cols])
        self.rows, places = inner.jacobian.rows[self.picks], inner.jacobian.cols[self.picks]
        self._keys = np.unique(longs(pattern.block_of_row[self.rows]) * self._span + places)
        self.places = self._keys % self._span
        self.counts = np.bincount(self._keys // self._span, minlength=pattern.count)
        self.starts = starts_of(self.counts)
        self.numbers = self.number_in(pattern.block_of_row[self.rows], places)

    def number_in(self, blocks: Indices, places: Indices) -> Indices:
        """Which of its block's inputs each place is, or -1."""
        keys = longs(blocks) * self._span + places
        at = np.searchsorted(self._keys, keys)
        return np.where(np.append(self._keys, -1)[at] == keys, at - self.starts[blocks], -1)


class _Slopes(NamedTuple):
    """Z, with a row for each unknown."""

    size: int
    starts: Longs
    values: Floats


class _RightSides(NamedTuple):
    """The entries of ∂r/∂a, by the number of the solve that takes them."""

    starts: Longs
    rows: Longs
    picks: Longs
    entries: Floats


class _Bending(NamedTuple):
    """The inner Hessian's entries, by where they go. With U = H_zz Z / 2 + H_za, the Hessian is ZᵀU + UᵀZ + H_aa."""

    entries: Floats
    pairs: Longs  # for each entry of H_zz: its pick, row and column
    pair_count: int
    mixed: Longs  # for each of H_za: its pick, and its place in U
    mixed_count: int
    direct: Longs  # the picks of H_aa
    direct_count: int
    u: Floats
    firsts: Longs  # for each unknown, where its block's triangle starts in `out`, or -1 if that has none
    out: Floats
    out_count: int


class ImplicitDriver(Driver):
    """The inner function has one argument, z. It gives r, or with `is_a_step` z + r."""

    is_a_step = False
    few_entries = 1_000_000  # a Z that is small

    @classmethod
    def objection(cls, operation: Any, body: Body, compiled: Callable[[], Inner]) -> str:
        size, inputs = operation.size, sum(leaf.size for leaf in body.leaves[1:] if leaf.active)
        most = max(cls.few_entries, ENTRIES_EACH * (size + inputs))
        if size * inputs <= most:
            return ""
        try:
            pattern = BlockPattern(inner := compiled(), cls.is_a_step)
        except ModelError:  # even the inner Jacobian is too large
            return "has too many derivatives to list"
        entries = _Reads(inner, pattern, np.arange(len(inner.x)) >= size).counts[pattern.block_of].sum()
        is_cheap = entries <= max(most, min(SPARSE_SHARE * size * inputs, MOST_ENTRIES))
        return "" if is_cheap else f"has {entries:,} derivatives, which are too many to list"

    @abstractmethod
    def make_solver(self) -> LinearSolves: ...

    @cached_property
    def solver(self) -> LinearSolves:
        return self.make_solver()

    @cached_property
    def pattern(self) -> BlockPattern:
        return BlockPattern(self.inner, self.is_a_step)

    @cached_property
    def _is_wanted(self) -> Mask:
        """By the place in `x`, which is also the input's number: the one operand is as long as z."""
        return self.active & (np.arange(len(self.inputs)) >= self.first_closed)

    @cached_property
    def _reads(self) -> _Reads:
        return _Reads(self.inner, self.pattern, self._is_wanted)

    @cached_property
    def _slopes(self) -> _Slopes:
        starts = starts_of(self._reads.counts[self.pattern.block_of])
        check_size(int(starts[-1]), order=1)
        return _Slopes(len(self.results), starts, np.zeros(starts[-1]))

    def at_the_solution(self, *procedures: Procedure) -> Calls:
        inner = self.inner
        arrive = [self.closing(), copying(self.results, inner.x[: len(self.results)])]
        return chained([*arrive, *map(calling, (inner.values, inner.jacobian.compute, *procedures))])

    def jacobian(self) -> LocalBlock:
        reads, slopes, solver = self._reads, self._slopes, self.solver
        counts, order = np.diff(slopes.starts), np.argsort(reads.numbers, kind="stable")
        rows = np.repeat(np.arange(slopes.size), counts)
        cols = reads.places[reads.starts[self.pattern.block_of[rows]] + np.arange(len(rows)) - slopes.starts[rows]]
        starts = starts_of(np.bincount(reads.numbers))
        sides = _RightSides(starts, longs(reads.rows[order]), longs(reads.picks[order]), self.inner.jacobian.entries)
        solves = bind(_find_slopes, 0, len(starts) - 1, slopes, sides, solver.solve, solver.vector, self.results)
        calls = chained([self.at_the_solution(solver.factorise), solves] if len(rows) else [])
        return LocalBlock(rows, cols, slopes.values, calls, bool(self.inner.linear_rows().all()))

    def hessian(self, seed: Vector) -> LocalBlock:
        inner, reads, slopes, block_of = self.inner, self._reads, self._slopes, self.pattern.block_of
        step, size = inner.hessian, slopes.size
        high, low = np.maximum(step.rows, step.cols), np.minimum(step.rows, step.cols)
        # A stage's pattern may have entries between two blocks, but they are zero.
        own, other = (block_of[np.minimum(each, size - 1)] for each in (low, high))
        pairs, numbers = np.flatnonzero((high < size) & (own == other)), reads.number_in(own, high)
        mixed = np.flatnonzero((low < size) & (high >= size) & (numbers >= 0))
        direct = np.flatnonzero(self._is_wanted[low] & self._is_wanted[high])
        is_curved = np.isin(np.arange(len(reads.counts)), own[np.append(pairs, mixed)])
        starts = len(direct) + starts_of(is_curved * reads.counts * (reads.counts + 1) // 2)
        check_size(int(starts[-1]), order=2)
        rows, cols = np.zeros((2, starts[-1]), np.int64)
        rows[: len(direct)], cols[: len(direct)] = high[direct], low[direct]
        for count in np.unique(reads.counts[is_curved]):
            blocks = np.flatnonzero(is_curved & (reads.counts == count))[:, None]
            for found, local in zip((rows, cols), np.tril_indices(count), strict=True):
                found[starts[blocks] + np.arange(len(local))] = reads.places[reads.starts[blocks] + local]
        curvature = _Bending(
            step.entries,
            longs(np.stack([pairs, high[pairs], low[pairs]], 1).reshape(-1)),
            len(pairs),
            longs(np.stack([mixed, slopes.starts[low[mixed]] + numbers[mixed]], 1).reshape(-1)),
            len(mixed),
            longs(direct),
            len(direct),
            np.zeros(len(slopes.values)),
            longs(np.where(is_curved, starts[:-1], -1)[block_of]),
            np.zeros(len(rows)),
            len(rows),
        )
        solver = self.solver
        calls = [
            copying(seed, solver.vector),
            calling(solver.solve_transposed),
            copying(solver.vector, inner.weights),
            self.at_the_solution(step.compute),
            bind(_bend, 0, 1, slopes, curvature, seed),
        ]
        return LocalBlock(rows, cols, curvature.out, chained(calls if len(rows) else []))


def _find_slopes(
    begin: int, end: int, z: _Slopes, sides: _RightSides, solve: int, vector: Floats, point: Floats
) -> None:
    for number in range(begin, end):
        for k in range(z.size):
            vector[k] = 0.0 * point[k]  # NaN after a failure
        for at in range(sides.starts[number], sides.starts[number + 1]):
            vector[sides.rows[at]] -= sides.entries[sides.picks[at]]
        call(solve)
        for k in range(z.size):
            if z.starts[k] + number < z.starts[k + 1]:
                z.values[z.starts[k] + number] = vector[k]


def _bend(begin: int, end: int, z: _Slopes, c: _Bending, seed: Floats) -> None:
    """The inner weights were -λ, so each sum is subtracted."""
    is_used = 0
    for k in range(z.size):
        is_used = is_used or seed[k] != 0.0
    for at in range(c.out_count):
        c.out[at] = 0.0
    if not is_used:  # a `where` may be ignoring a failure
        return
    for at in range(c.direct_count):
        c.out[at] = -c.entries[c.direct[at]]
    for at in range(z.starts[z.size]):
        c.u[at] = 0.0
    for at in range(c.mixed_count):
        c.u[c.mixed[2 * at + 1]] += c.entries[c.mixed[2 * at]]
    for at in range(c.pair_count):
        row, col = c.pairs[3 * at + 1], c.pairs[3 * at + 2]
        entry = c.entries[c.pairs[3 * at]] * (0.5 if row == col else 1.0)
        for j in range(z.starts[row + 1] - z.starts[row]):
            c.u[z.starts[row] + j] += entry * z.values[z.starts[col] + j]
    for k in range(z.size):
        first, at = z.starts[k], c.firsts[k]
        for i in range(z.starts[k + 1] - first if at >= 0 else 0):
            slope, bent = z.values[first + i], c.u[first + i]
            for j in range(i + 1):
                c.out[at + j] -= slope * c.u[first + j] + bent * z.values[first + j]
            at += i + 1
