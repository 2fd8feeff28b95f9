"""The driver of `fixed_point`: the loop of loops/settling.py and the group inverse of loops/inverse.py, natively.

Those two serve tensors on any device, and say why each step is as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from nlpbridge.compiler.held.blocks import independent_blocks
from nlpbridge.compiler.held.driver import Inner
from nlpbridge.compiler.held.implicit import ImplicitDriver, LinearSolves, longs, starts_of
from nlpbridge.compiler.ir.held import Body
from nlpbridge.jit.plans import Calls, bind, chained
from nlpbridge.jit.procedures import Procedure, call, run_once
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.loops import band
from nlpbridge.loops.band import Band, add_multiple
from nlpbridge.loops.inverse import MOST_SQUARINGS, unit_eigenvalue_tolerance
from nlpbridge.loops.settling import PATIENCE, ROUNDING

LARGEST_BLOCK = 128  # inverting a larger one at every point would cost far more than the loop does
TIGHT = 1e-10  # a looser `tol` may leave values that are too rough for their derivatives
NOISE = ROUNDING * float(np.finfo(np.float64).eps)
NEAR_ONE = unit_eigenvalue_tolerance(torch.float64)
INFINITY, NAN = math.inf, math.nan


class _Repetition(NamedTuple):
    size: int
    tol: float
    max_iter: int
    x: Floats
    out: Floats
    step: int
    point: Floats
    previous: Floats
    peaks: Floats
    noise: Floats


class _Inverses(NamedTuple):
    block_count: int
    members: Longs  # the unknowns, block by block
    starts: Longs
    squares: Longs  # where each block's matrix starts, among `jacobians` and `projectors`
    size: int
    place_of: Longs  # of each unknown, among the members
    entry_count: int
    places: Longs  # of each entry of the step's Jacobian, among `jacobians`
    picks: Longs
    entries: Floats
    jacobians: Floats
    projectors: Floats
    band: Band  # I - J + P
    is_regular: Floats
    power: Floats  # from here on, scratch
    square: Floats
    product: Floats
    side: Floats
    vector: Floats


class FixedPointDriver(ImplicitDriver):
    is_a_step = True
    few_entries = 100_000  # its blocks are full, so each costs more than a root's

    @classmethod
    def objection(cls, operation: Any, body: Body, compiled: Callable[[], Inner]) -> str:
        if operation.size > LARGEST_BLOCK:  # told from the graph, as a large block's Jacobian may not fit in memory
            largest = np.bincount(independent_blocks(body.result)).max()
            if largest > LARGEST_BLOCK:
                return f"has a block of {largest:,} entries, which is too large to invert"
        return super().objection(operation, body, compiled)

    def values(self) -> Calls:
        inner, size = self.inner, self.operation.size
        limits = size, max(self.operation.tol, NOISE), self.operation.max_iter
        loop = _Repetition._make((*limits, inner.x, inner.out, inner.values, self.results, *np.zeros((3, size))))
        return chained([self.closing(), bind(_settle, 0, 1, loop, self.inputs)])

    def is_doubtful(self) -> bool:
        """A fixed point that is not unique has right derivatives only in what does not depend on the choice."""
        run_once(self.at_the_solution(self.solver.factorise))
        is_unique = self._blocks.is_regular[0] and np.abs(self._blocks.projectors).max() < 0.5 / LARGEST_BLOCK
        return not is_unique or self.operation.tol > TIGHT

    def make_solver(self) -> LinearSolves:
        blocks = self._blocks
        solves = [Procedure(bind(_solve, 0, 1, blocks, transposed)) for transposed in (0, 1)]
        return LinearSolves(Procedure(bind(_invert, 0, 1, blocks)), solves[0], solves[1], blocks.vector)

    @cached_property
    def _blocks(self) -> _Inverses:
        pattern, size = self.pattern, self.pattern.size
        members, sizes = longs(np.argsort(pattern.block_of, kind="stable")), np.bincount(pattern.block_of)
        starts, squares, place_of = starts_of(sizes), starts_of(sizes**2), longs(np.argsort(members))
        own, local = pattern.block_of[pattern.cols], place_of - starts[pattern.block_of]
        places = longs(squares[own] + local[pattern.rows] * sizes[own] + local[pattern.cols])
        return _Inverses._make(
            (
                *(len(sizes), members, starts, squares, size, place_of),
                *(len(places), places, pattern.picks, self.inner.jacobian.entries, *np.zeros((2, squares[-1]))),
                *(band.new_band(size, int(sizes.max()) - 1), np.zeros(1)),
                *(*np.zeros((3, sizes.max() ** 2)), *np.zeros((2, size))),
            )
        )


def _settle(begin: int, end: int, loop: _Repetition, start: Floats) -> None:
    for k in range(loop.size):
        loop.point[k], loop.peaks[k], loop.noise[k] = start[k], abs(start[k]), 0.0
    if not _has_settled(loop):
        for k in range(loop.size):
            loop.point[k] = NAN


def _has_settled(loop: _Repetition) -> int:
    least, most, steps_without_trend, highest = INFINITY, 0.0, 0, 0.0
    for count in range(1, loop.max_iter + 1):
        for k in range(loop.size):
            loop.x[k] = loop.previous[k] = loop.point[k]
        call(loop.step)
        largest = 0.0
        for k in range(loop.size):
            if not abs(loop.out[k]) < INFINITY:
                return 0
            loop.point[k], loop.peaks[k] = loop.out[k], max(loop.peaks[k], abs(loop.out[k]))
            largest, highest = max(largest, abs(loop.out[k])), max(highest, loop.peaks[k])
        is_close = 1
        for k in range(loop.size):
            allowed = max(loop.tol * (1.0 + abs(loop.point[k])), NOISE * (1.0 + largest))
            is_close = is_close and abs(loop.point[k] - loop.previous[k]) <= allowed
        if not is_close:
            continue
        move = _largest_move(loop, 0.0, 0.0, 0)
        if 0.0 < move <= NOISE * (1.0 + largest):
            _probe(loop, count)
            move = _largest_move(loop, 0.0, 0.0, 1)
            is_probed = 1
        else:
            is_probed = 0
        if move == 0.0:
            return 1
        has_trend = move < least or move > most
        steps_without_trend = 0 if has_trend else steps_without_trend + 1
        if move < least:
            least = most = move
        most, is_last = max(move, most), count == loop.max_iter
        unit = min(1.0, highest) if is_last and has_trend else 1.0
        if (is_last or steps_without_trend >= PATIENCE) and _largest_move(loop, loop.tol, unit, is_probed) == 0.0:
            return 1
    return 0


def _largest_move(loop: _Repetition, tol: float, unit: float, is_probed: int) -> float:
    """Among the entries that are still moving, and by more than `tol * (unit + abs(entry))`."""
    found = 0.0
    for k in range(loop.size):
        size, move = abs(loop.point[k]), abs(loop.point[k] - loop.previous[k])
        allowed = max(loop.tol * max(size, min(loop.tol * loop.peaks[k], 1.0)), tol * (unit + size))
        if move > allowed and not (is_probed and move <= loop.noise[k]):
            found = max(found, move)
    return found


def _probe(loop: _Repetition, count: int) -> None:
    for k in range(loop.size):
        share = float((k + 1) * count % 1021 * 631 % 1021) / 1021.0 if loop.point[k] != loop.previous[k] else 0.0
        loop.x[k] = loop.previous[k] * (1.0 - 0.5 * NOISE * share)
    call(loop.step)
    for k in range(loop.size):
        if abs(loop.out[k]) < INFINITY:
            loop.noise[k] = max(loop.noise[k], 2.0 * abs(loop.out[k] - loop.point[k]))


def _invert(begin: int, end: int, b: _Inverses) -> None:
    for at in range(b.squares[b.block_count]):
        b.jacobians[at] = 0.0
    for at in range(b.entry_count):
        b.jacobians[b.places[at]] = b.entries[b.picks[at]]
    band.clear(b.band)
    b.is_regular[0] = 0.0
    for block in range(b.block_count):
        first, size, start = b.starts[block], b.starts[block + 1] - b.starts[block], b.squares[block]
        if not _find_limit(b, start, size):
            return
        for row in range(size):
            for col in range(size):
                at = start + row * size + col
                b.projectors[at] = b.power[row * size + col]
                entry = (1.0 if row == col else 0.0) - b.jacobians[at] + b.projectors[at]
                band.add(b.band, first + row, first + col, entry, 1.0)
    b.is_regular[0] = float(band.factorise(b.band))


def _find_limit(b: _Inverses, start: int, size: int) -> int:
    """Put the limit of a block's powers in `power`. Returns whether there is one."""
    count = size * size
    for at in range(count):
        b.power[at] = b.jacobians[start + at]
    for _ in range(MOST_SQUARINGS):
        if _shrinks(b.power, size):
            for at in range(count):
                b.power[at] = 0.0
            return 1
        _multiply(b.product, b.power, b.jacobians, start, size)
        if _is_same(b.product, b.power, count, 1) and _is_same(b.product, b.power, count, size + 1):
            for _ in range(6):
                _multiply(b.square, b.power, b.power, 0, size)
                _multiply(b.product, b.square, b.power, 0, size)
                for at in range(count):
                    b.power[at] = 3.0 * b.square[at] - 2.0 * b.product[at]
            return 1
        _multiply(b.square, b.power, b.power, 0, size)
        for at in range(count):
            b.power[at] = b.square[at]
    return 0


def _shrinks(power: Floats, size: int) -> int:
    """Whether its norm proves that the limit is zero."""
    for row in range(size):
        total = 0.0
        for col in range(size):
            total += abs(power[row * size + col])
        if not total < 0.9:
            return 0
    return 1


def _multiply(product: Floats, left: Floats, right: Floats, start: int, size: int) -> None:
    for at in range(size * size):
        product[at] = 0.0
    for row in range(size):
        for k in range(size):
            add_multiple(product, row * size, left[row * size + k], right, start + k * size, size)


def _is_same(later: Floats, power: Floats, count: int, stride: int) -> int:
    largest = 1.0
    for k in range((count + stride - 1) // stride):
        largest = max(largest, abs(power[k * stride]))
    for k in range((count + stride - 1) // stride):
        if not abs(later[k * stride] - power[k * stride]) <= NEAR_ONE * largest < INFINITY:
            return 0
    return 1


def _solve(begin: int, end: int, b: _Inverses, transposed: int) -> None:
    """With J - I, whose group inverse is P - (I - J + P)⁻¹."""
    for at in range(b.size):
        b.side[at] = -b.vector[b.members[at]] if b.is_regular[0] else NAN
    if b.is_regular[0] and transposed:
        band.solve_transposed(b.band, b.side)
    elif b.is_regular[0]:
        band.solve(b.band, b.side, 1)
    for block in range(b.block_count):
        first, size = b.starts[block], b.starts[block + 1] - b.starts[block]
        trace = 0.0
        for row in range(size):
            trace += b.projectors[b.squares[block] + row * (size + 1)]
        for row in range(size if trace > 0.5 else 0):  # a projector's trace is its rank
            for col in range(size):
                at = b.squares[block] + (col * size + row if transposed else row * size + col)
                b.side[first + row] += b.projectors[at] * b.vector[b.members[first + col]]
    for k in range(b.size):
        b.vector[k] = b.side[b.place_of[k]]
