"""The derivatives of each row by the states that it reads directly: the factors of the chain rule.

A row is numbered by its slot, and the outputs follow the last state.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from nlpbridge.compiler.autodiff.symbolic import Calculus
from nlpbridge.compiler.autodiff.triplets import Triplets, entries, joined
from nlpbridge.compiler.ir.expr import Expr
from nlpbridge.compiler.lowering.groups import Column, Group
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.nlp import Indices, Mask

ONE = 0  # the place of the number 1 among the values of first derivatives


class Stored:
    """The different expressions that kernels must compute, and where each one's column begins."""

    def __init__(self) -> None:
        self.size = ONE + 1
        self.columns: dict[Group, dict[Expr, int]] = {}

    def place(self, group: Group, expr: Expr) -> int:
        columns = self.columns.setdefault(group, {})
        if expr not in columns:
            columns[expr] = self.size
            self.size += group.stride
        return columns[expr]


class Local(NamedTuple):
    entries: Triplets
    stored: Stored

    def varying(self, program: Program) -> Mask:
        """Per entry, whether it may change with the variables."""
        varies = np.zeros(self.stored.size, bool)
        for group, columns in self.stored.columns.items():
            for expr, start in columns.items():
                varies[start : start + group.count] = not group.is_fixed([expr], program.params)
        return varies[self.entries.sources]


def first_derivatives(program: Program) -> Local:
    by_slot, stored = program.rows.tocsc(), Stored()

    def readers(first: int, count: int) -> tuple[Indices, Indices, np.ndarray]:
        """The rows that read these slots, which slot each reads, and with what factor."""
        starts = by_slot.indptr[first : first + count + 1]
        span = slice(starts[0], starts[-1])
        which = np.repeat(np.arange(count, dtype=np.int32), np.diff(starts))
        return by_slot.indices[span] + program.first_row, which, by_slot.data[span]

    rows, slots, factors = readers(0, program.states)
    parts = [entries(rows, slots, factors, ONE).take(program.active[slots])]
    for group in program.groups:
        for term, gradient in enumerate(Calculus(group.active).gradients(group.terms)):
            rows, elements, factors = readers(group.term_slot(term), group.count)
            for symbol, derivative in gradient.items():
                factor, body = derivative.factored()
                sources = ONE if body is body.pool.one else stored.place(group, body) + elements
                parts.append(entries(rows, group.states[group.active[symbol]][elements], factor * factors, sources))
    return Local(joined(parts), stored)


def second_derivatives(program: Program) -> Local:
    """One triangle of the Hessians of the terms by their states, each term having a weight."""
    stored, parts, masked = Stored(), [], program.has_strong_zeros()
    for group in program.groups:
        weights: dict[Expr, Expr] = {}
        for number, term in enumerate(group.terms):
            weight = term.pool.symbol(Column("weights", number))
            if masked:
                weight = term.pool.exact("mask", term.pool.exact("ne", weight, term.pool.zero), weight)
            weights[term] = weights[term] + weight if term in weights else weight
        for (a, b), derivative in Calculus(group.active).hessian(weights).items():
            factor, body = derivative.factored()
            sources = stored.place(group, body) + np.arange(group.count)
            parts.append(entries(group.states[group.active[a]], group.states[group.active[b]], factor, sources))
    return Local(joined(parts), stored)


class Dependencies:
    """Which rows need which computed states, taking a stage's results to need all its inputs."""

    def __init__(self, program: Program, first: Triplets) -> None:
        self._size = program.states + 1 + program.m
        computed = first.cols >= program.first_row
        links = [(first.rows[computed], first.cols[computed])]
        for hub, stage in enumerate(program.stages, self._size):
            results = np.arange(stage.results.start, stage.results.stop)
            links.append((results, np.full(len(results), hub)))
            for slots in stage.inputs:
                slots = slots[(slots >= program.first_row) & program.active[slots]]
                links.append((np.full(len(slots), hub), slots))
        self._users, self._used = map(np.concatenate, zip(*links, strict=True))
        self._origin = self._size + len(program.stages)

    def needed_by(self, rows: Iterable[int] | Indices) -> Mask:
        """The rows themselves, and all that they are computed from."""
        return self._reach(self._users, self._used, np.asarray(rows, np.int64))

    def needing(self, rows: Indices) -> Mask:
        return self._reach(self._used, self._users, rows)

    def _reach(self, tails: Indices, heads: Indices, starts: Indices) -> Mask:
        reached = np.zeros(self._origin + 1, bool)
        reached[starts] = True
        if len(tails):
            starts = np.flatnonzero(reached)
            links = np.append(tails, np.full(len(starts), self._origin)), np.append(heads, starts)
            graph = sp.csr_array((np.ones(len(links[0])), links), (len(reached), len(reached)))
            reached[breadth_first_order(graph, self._origin, return_predecessors=False)] = True
        return reached[: self._size]
