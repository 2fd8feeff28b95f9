"""Local derivatives: those of each linear form by the stored values that it reads, directly or through its terms.

For `g = 3 sin(d) + 2 x` they are dg/dd = 3 cos(d) and dg/dx = 2, whatever the defined variable d depends on; the chain
rule joins them later. Each element type is differentiated once, and each result is a triplet: a constant factor (3)
times a value that a kernel computes (cos(d)). A triplet's row is its form's slot, and the outputs follow the last
stored value.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import breadth_first_order

from nlpbridge.compiler.autodiff.symbolic import Calculus
from nlpbridge.compiler.autodiff.triplets import Triplets, as_triplets, joined
from nlpbridge.compiler.ir.expr import Expr
from nlpbridge.compiler.lowering.element_sets import Column, ElementSet
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.errors import counted
from nlpbridge.nlp import Indices, Mask

ONE = 0  # the place of the number 1 among the values of first derivatives


class ColumnLayout:
    """The different expressions that kernels must compute, and where in one array the column of each begins."""

    def __init__(self) -> None:
        self.size = ONE + 1
        self.columns: dict[ElementSet, dict[Expr, int]] = {}

    def place(self, element_set: ElementSet, expr: Expr) -> int:
        columns = self.columns.setdefault(element_set, {})
        if expr not in columns:
            columns[expr] = self.size
            self.size += element_set.stride
        return columns[expr]


class LocalDerivatives(NamedTuple):
    triplets: Triplets
    layout: ColumnLayout

    def summary(self) -> str:
        expressions = sum(map(len, self.layout.columns.values()))
        return f"{counted(len(self.triplets.rows), 'triplet')} from {counted(expressions, 'expression')}"

    def varying(self, program: Program) -> Mask:
        """Per triplet, whether it may change with the variables."""
        varies = np.zeros(self.layout.size, bool)
        for element_set, columns in self.layout.columns.items():
            for expr, start in columns.items():
                varies[start : start + element_set.count] = not element_set.is_fixed([expr], program.params)
        return varies[self.triplets.sources]


def _calculus(program: Program, element_set: ElementSet) -> Calculus:
    return Calculus(element_set.active, element_set in program.with_zero_factors)


def first_derivatives(program: Program) -> LocalDerivatives:
    by_slot, layout = program.forms.tocsc(), ColumnLayout()

    def readers(first: int, count: int) -> tuple[Indices, Indices, np.ndarray]:
        """The linear forms that read these slots, which slot each reads, and with what factor."""
        starts = by_slot.indptr[first : first + count + 1]
        span = slice(starts[0], starts[-1])
        which = np.repeat(np.arange(count, dtype=np.int32), np.diff(starts))
        return by_slot.indices[span] + program.first_defined, which, by_slot.data[span]

    rows, slots, factors = readers(0, program.n_stored)
    parts = [as_triplets(rows, slots, factors, ONE).take(program.active[slots])]
    for element_set in program.element_sets:
        for term, gradient in enumerate(_calculus(program, element_set).gradients(element_set.terms)):
            rows, elements, factors = readers(element_set.term_slot(term), element_set.count)
            for symbol, derivative in gradient.items():
                factor, body = derivative.factored()
                sources = ONE if body is body.pool.one else layout.place(element_set, body) + elements
                parts.append(
                    as_triplets(
                        rows, element_set.inputs[element_set.active[symbol]][elements], factor * factors, sources
                    )
                )
    return LocalDerivatives(joined(parts), layout)


def second_derivatives(program: Program) -> LocalDerivatives:
    """One triangle of the Hessians of the terms by their inputs, each term times its weight in the Lagrangian."""
    layout, parts, strong_zeros = ColumnLayout(), [], program.has_strong_zeros()
    for element_set in program.element_sets:
        weights: dict[Expr, Expr] = {}
        for number, term in enumerate(element_set.terms):
            weight = term.pool.symbol(Column("weights", number))
            if strong_zeros:
                weight = term.pool.exact("mask", term.pool.exact("ne", weight, term.pool.zero), weight)
            weights[term] = weights[term] + weight if term in weights else weight
        for (a, b), derivative in _calculus(program, element_set).hessian(weights).items():
            factor, body = derivative.factored()
            sources = layout.place(element_set, body) + np.arange(element_set.count)
            parts.append(
                as_triplets(
                    element_set.inputs[element_set.active[a]],
                    element_set.inputs[element_set.active[b]],
                    factor,
                    sources,
                )
            )
    return LocalDerivatives(joined(parts), layout)


class Dependencies:
    """Which defined variables and outputs need which others, taking a stage's results to need all its inputs."""

    def __init__(self, program: Program, first: Triplets) -> None:
        self._size = program.n_stored + 1 + program.m
        computed = first.cols >= program.first_defined
        links = [(first.rows[computed], first.cols[computed])]
        for stage_vertex, stage in enumerate(program.stages, self._size):
            if stage.region.is_held:  # its derivatives are among the triplets
                continue
            results = np.arange(stage.results.start, stage.results.stop)
            links.append((results, np.full(len(results), stage_vertex)))
            is_stationary = all(getattr(node.data, "is_stationary", False) for node in stage.region.outputs)
            for slots in () if is_stationary else stage.inputs:
                slots = slots[(slots >= program.first_defined) & program.active[slots]]
                links.append((np.full(len(slots), stage_vertex), slots))
        self._users, self._used = map(np.concatenate, zip(*links, strict=True))
        self._origin = self._size + len(program.stages)

    def needed_by(self, rows: Iterable[int] | Indices) -> Mask:
        """The given ones, and all that they are computed from."""
        return self._reach(self._users, self._used, np.asarray(rows, np.int64))

    def needing(self, rows: Indices) -> Mask:
        """The given ones, and all that are computed from them."""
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
