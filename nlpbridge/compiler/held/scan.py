"""The driver of `scan`. Each state is a result, and its local derivatives are those of one step.

They refer to the state before, so the chain rule finds the patterns of the unrolled loop, at the same cost.
"""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.held.driver import Driver, InnerMatrix, LocalBlock
from nlpbridge.jit.plans import Calls, bind, chained, check_indices
from nlpbridge.jit.procedures import call
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.nlp import Indices, Vector


class _Recurrence(NamedTuple):
    width: int  # of a state
    n_arguments: int
    firsts: Longs  # for each entry of the step's arguments, the input that it is at the first step
    strides: Longs  # and how far on it is at each later one, unless it is of the state
    inputs: Floats
    results: Floats
    x: Floats
    out: Floats
    values: int


class _Keeping(NamedTuple):
    """How the entries of one of the step's derivatives are kept: some for each step, and others summed over all."""

    compute: int
    entries: Floats
    own: Longs
    own_count: int
    summed: Longs
    summed_count: int
    kept: Floats  # the sums come first


class ScanDriver(Driver):
    @cached_property
    def _loop(self) -> _Recurrence:
        inner, length = self.inner, self.operation.length
        width, *widths = inner.body.sizes[: inner.body.argument_count]
        starts = np.cumsum([width, *(length * each for each in widths)])
        firsts = np.concatenate([np.arange(width), *map(np.add, starts, map(np.arange, widths))])
        strides = np.repeat([0, *widths], [width, *widths])
        check_indices(firsts + (length - 1) * strides, self.first_closed)
        tables = firsts.astype(np.int64), strides.astype(np.int64)
        return _Recurrence._make(
            (width, inner.n_arguments, *tables, self.inputs, self.results, inner.x, inner.out, inner.values)
        )

    def values(self) -> Calls:
        return chained([self.closing(), bind(_advance, 0, self.operation.length, self._loop)])

    def jacobian(self) -> LocalBlock:
        step, length = self.inner.jacobian, self.operation.length
        kept = self._keeping(step, np.zeros(len(step.rows), bool), order=1)
        rows = step.rows + self._loop.width * np.arange(length)[:, None]
        calls = chained([self.closing(), bind(_differentiate, 0, length, self._loop, kept)])
        is_constant = np.tile(self.inner.linear_rows()[step.rows], length)
        return LocalBlock(rows.reshape(-1), self._at_each_step(step.cols), kept.kept, calls, is_constant)

    def hessian(self, seed: Vector) -> LocalBlock:
        inner, length, loop = self.inner, self.operation.length, self._loop
        step = inner.hessian
        is_summed = np.minimum(step.rows, step.cols) >= inner.n_arguments
        kept, shift = self._keeping(step, is_summed, order=2), self.first_closed - inner.n_arguments
        rows, cols = (np.append(each[is_summed] + shift, self._at_each_step(each[~is_summed])) for each in step[:2])
        steps = bind(_curve, 0, length if len(rows) else 0, loop, kept, inner.jacobian.compute, seed, inner.weights)
        return LocalBlock(rows, cols, kept.kept, chained([self.closing(), steps]))

    def _keeping(self, step: InnerMatrix, is_summed: np.ndarray, order: int) -> _Keeping:
        own, summed = (np.flatnonzero(which).astype(np.int64) for which in (~is_summed, is_summed))
        check_size(size := len(summed) + self.operation.length * len(own), order)
        return _Keeping._make((step.compute, step.entries, own, len(own), summed, len(summed), np.zeros(size)))

    def _at_each_step(self, places: Indices) -> Indices:
        """The inputs or results that these entries of the step's `x` are."""
        loop = self._loop
        firsts = np.append(loop.firsts, self.first_closed + np.arange(self.closed))
        strides = np.append(loop.strides, np.zeros(self.closed, np.int64))
        steps = np.arange(self.operation.length)[:, None]
        earlier = len(self.inputs) + (steps - 1) * loop.width + places
        found = np.where((places < loop.width) & (steps > 0), earlier, firsts[places] + steps * strides[places])
        return found.reshape(-1)


def _step(loop: _Recurrence, k: int) -> None:
    for j in range(loop.width if k else 0):
        loop.x[j] = loop.results[(k - 1) * loop.width + j]
    for j in range(loop.width if k else 0, loop.n_arguments):
        loop.x[j] = loop.inputs[loop.firsts[j] + k * loop.strides[j]]
    call(loop.values)


def _advance(begin: int, end: int, loop: _Recurrence) -> None:
    for k in range(begin, end):
        _step(loop, k)
        for j in range(loop.width):
            loop.results[k * loop.width + j] = loop.out[j]


def _keep(kept: _Keeping, k: int) -> None:
    call(kept.compute)
    for j in range(kept.summed_count):
        kept.kept[j] = kept.entries[kept.summed[j]] + (kept.kept[j] if k else 0.0)
    for j in range(kept.own_count):
        kept.kept[kept.summed_count + k * kept.own_count + j] = kept.entries[kept.own[j]]


def _differentiate(begin: int, end: int, loop: _Recurrence, kept: _Keeping) -> None:
    for k in range(begin, end):
        _step(loop, k)
        _keep(kept, k)


def _curve(
    begin: int, end: int, loop: _Recurrence, kept: _Keeping, jacobian: int, seed: Floats, weights: Floats
) -> None:
    for k in range(begin, end):
        _step(loop, k)
        call(jacobian)
        for j in range(loop.width):
            weights[j] = seed[k * loop.width + j]
        _keep(kept, k)
