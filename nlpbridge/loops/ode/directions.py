"""The directions in which a compiled `odeint` is differentiated, and the patterns of its derivatives.

States that never act on each other form separate *blocks*, and each block numbers only the operands that it reads. So a
batch of 1,000 systems with 3 parameters each needs 3 directions.

Inputs and times add directions in every interval. Where those would outnumber the states, the intervals are *chained*:
each time's state is differentiated by the one before, and the compiler's chain rule does the rest.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components, maximum_bipartite_matching

from nlpbridge.loops.ode.integrator.sweeps import Outputs, RateHessian
from nlpbridge.loops.ode.integrator.workspace import NONE, OdeWorkspace, StepTangents, new_tangents
from nlpbridge.nlp import Indices, Mask, Structure


class ListedDerivative(NamedTuple):
    """An index beyond the operands stands for a result."""

    rows: Indices
    cols: Indices
    outputs: Outputs


class Directions:
    """`active` tells which operands have a derivative. A *pair* is a block with one of its directions."""

    def __init__(self, w: OdeWorkspace, active: Mask) -> None:
        self._w, self._operands, n = w, len(active), w.n
        rows, cols = w.pattern.rows, w.pattern.cols
        self._blocks = connected_components(_matrix(rows[cols < n], cols[cols < n], (n, n)), directed=False)[1]
        is_active = active[w.sources]
        is_active[w.strides > 0] = active[self._operands_at(np.flatnonzero(w.strides), w.intervals)].any(0)
        self._is_active = np.r_[np.zeros(n + 1, bool), is_active]  # for each entry of the point
        forced = np.flatnonzero(self._is_active[cols])
        blocks, held = self._blocks[rows[forced]], cols[forced] - n - 1
        self._readers = _matrix(blocks, held, (self._blocks.max() + 1, w.held))
        most_moving = self._readers[:, np.flatnonzero(w.strides)].sum(1).max()
        self.is_chained = w.intervals > 1 and most_moving * w.intervals > np.bincount(self._blocks).max()
        # Only unchained inputs and times have other directions in each interval.
        self._turns = w.intervals if most_moving and not self.is_chained else 1

        seeded = np.flatnonzero(~w.algebraic & (active[:n] | self.is_chained))
        by_start = self._key(self._blocks[seeded], seeded)
        by_held = self._key(blocks, self._operands_at(held, self._turns))
        self._keys, where = np.unique(np.append(by_start, by_held), return_index=True)
        self._strides = np.append(np.zeros_like(seeded), np.broadcast_to(w.strides[held], by_held.shape))[where]
        self._births = np.append(np.zeros_like(seeded), np.indices(by_held.shape)[0])[where]  # in which interval
        self._widths = np.bincount(self._keys // self._operands, minlength=self._blocks.max() + 1)
        self._firsts = np.cumsum(self._widths) - self._widths
        self._seeded = _matrix(seeded, self._pair(by_start), (n, len(self._keys)))
        self._reach = self._closure(rows[forced], self._pair(by_held))

        seeds, forcing = np.full(n, NONE), np.full((self._turns, len(rows)), NONE)
        seeds[seeded], forcing[:, forced] = self._direction(self._pair(by_start)), self._direction(self._pair(by_held))
        self.tangents: StepTangents = new_tangents(w.tableau.stages, int(self._widths.max(initial=1)), seeds, forcing)

    def _operands_at(self, held: Indices, intervals: int) -> Indices:
        return self._w.sources[held] + np.arange(intervals)[:, None] * self._w.strides[held]

    def _key(self, blocks: Indices, operands: Indices) -> Indices:
        return blocks.astype(np.int64) * self._operands + operands

    def _pair(self, keys: Indices) -> Indices:
        return np.searchsorted(self._keys, keys)

    def _direction(self, pairs: Indices) -> Indices:
        return pairs - self._firsts[self._keys[pairs] // self._operands]

    def _closure(self, forced_rows: Indices, pairs: Indices) -> sp.csr_array:
        """For each state, the pairs that can reach it."""
        w, n = self._w, self._w.n
        by_state = w.pattern.cols < n
        rows, cols = w.pattern.rows[by_state], w.pattern.cols[by_state]
        # An algebraic equation need not determine the entry in whose place it is written.
        determined, algebraic = np.arange(n), np.flatnonzero(w.algebraic)
        if len(algebraic):
            matched = maximum_bipartite_matching(_matrix(rows, cols, (n, n))[algebraic][:, algebraic], "column")
            determined[algebraic] = algebraic[matched] if matched.min() >= 0 else algebraic
        acts = _matrix(determined[rows], cols, (n, n))
        reached = front = self._seeded + _matrix(determined[forced_rows], pairs, self._seeded.shape)
        while front.nnz:
            front = (acts @ front) > reached
            reached = reached + front
        return reached

    def _columns(self, pairs: Indices, intervals: Indices) -> Indices:
        """The operand or result that each pair stands for in these intervals."""
        operands, n = self._keys[pairs] % self._operands, self._w.n
        if not self.is_chained:
            return operands
        is_result = (operands < n) & (intervals > 0)
        return np.where(
            is_result, self._operands + intervals * n + operands, operands + intervals * self._strides[pairs]
        )

    def jacobian_size(self) -> int:
        return self._reach.nnz * self._w.intervals

    def most_hessian_size(self) -> int:
        return int((self._widths**2).sum()) // 2 * (self._w.intervals if self.is_chained else 1)

    def jacobian(self) -> ListedDerivative:
        w = self._w
        states, pairs = self._reach.nonzero()
        # At the first time, only algebraic entries depend on anything but their own start.
        is_listed = self._births[pairs] < np.maximum(np.arange(w.intervals + 1), 1)[:, None]
        is_listed[0] &= w.algebraic[states] | (self._keys[pairs] % self._operands == states)
        times, listed = is_listed.nonzero()
        states, pairs = states[listed], pairs[listed]
        places = states.astype(np.int64) * self.tangents.width + self._direction(pairs)
        outputs = _outputs(times, w.intervals, places, places, self.is_chained)
        return ListedDerivative(times * w.n + states, self._columns(pairs, np.maximum(times - 1, 0)), outputs)

    def hessian(self, structure: Structure) -> tuple[ListedDerivative, RateHessian]:
        """For one triangle of the rate's Hessian."""
        w, n = self._w, self._w.n
        first, second = np.maximum(*structure).astype(np.int64), np.minimum(*structure).astype(np.int64)
        is_varied = np.r_[np.diff(self._reach.indptr) > 0, self._is_active[n:]]
        entries = np.flatnonzero(is_varied[first] & is_varied[second])
        first, second = first[entries], second[entries]
        blocks, by_held = self._blocks[np.minimum(second, n - 1)], second > n
        if by_held.any():  # the rate's Hessian has added up all blocks that read both, so any of them can take it
            both = self._readers[:, first[by_held] - n - 1].multiply(self._readers[:, second[by_held] - n - 1])
            blocks[by_held] = np.ravel(both.argmax(0))
        (first_codes, left), (second_codes, right) = self._side(first, blocks), self._side(second, blocks)
        joined = left.T @ right
        below, above = sp.tril(joined + joined.T).nonzero()

        corners = np.cumsum(self._widths**2) - self._widths**2
        block, a, b = self._keys[below] // self._operands, self._direction(below), self._direction(above)
        places, mirrors = corners[block] + a * self._widths[block] + b, corners[block] + b * self._widths[block] + a
        ends = np.arange(w.intervals) + 1 if self.is_chained else np.array([w.intervals])
        times, listed = np.repeat(ends, len(below)), np.tile(np.arange(len(below)), len(ends))
        outputs = _outputs(times, w.intervals, places[listed], mirrors[listed], self.is_chained)
        curvature = RateHessian(
            len(entries),
            entries.astype(np.int64),
            first_codes.astype(np.int64),
            second_codes.astype(np.int64),
            np.where(first == second, 0.5, 1.0),
            np.unique(self._blocks, return_index=True)[1][blocks].astype(np.int64),
            np.isin(np.arange(n), first),
            corners[self._blocks].astype(np.int64),
            self._widths[self._blocks].astype(np.int64),
            np.zeros(n * self.tangents.width),
            int((self._widths**2).sum()),
            np.zeros((self._widths**2).sum()),
        )
        columns = (self._columns(pairs[listed], times - 1) for pairs in (below, above))
        return ListedDerivative(next(columns), next(columns), outputs), curvature

    def _side(self, cols: Indices, blocks: Indices) -> tuple[Indices, sp.csr_array]:
        """For one side of the Hessian's entries, its codes for `RateHessian`, and the pairs that can reach it."""
        n = self._w.n
        states, held = np.flatnonzero(cols < n), np.flatnonzero(cols > n)
        pairs = self._pair(self._key(blocks[held], self._operands_at(cols[held] - n - 1, self._turns)))
        codes = np.tile(~cols, (self._turns, 1))
        codes[:, held] = self._direction(pairs)
        by_states = _matrix(states, cols[states], (len(cols), n)) @ self._reach
        return codes.ravel(), by_states + _matrix(held, pairs, (len(cols), len(self._keys)))


def _matrix(rows: Indices, cols: Indices, shape: tuple[int, int]) -> sp.csr_array:
    rows, cols = (part.ravel().astype(np.int32) for part in np.broadcast_arrays(rows, cols))
    return sp.csr_array((np.ones(len(rows), bool), (rows, cols)), shape)


def _outputs(times: Indices, intervals: int, places: Indices, mirrors: Indices, is_chained: bool) -> Outputs:
    starts = np.searchsorted(times, np.arange(intervals + 2)).astype(np.int64)
    return Outputs(int(is_chained), starts, places.astype(np.int64), mirrors.astype(np.int64), np.zeros(len(times)))
