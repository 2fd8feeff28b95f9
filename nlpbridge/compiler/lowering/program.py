"""The program that the engine runs: groups of elements, linear rows and stages, over one array of values.

That array holds the variables, the params, the other states in an order that they can be computed
in, the number 1, and the terms of each group.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering import cuts as cutting
from nlpbridge.compiler.lowering import scalar_graph
from nlpbridge.compiler.lowering.elements import ACTIVE_STATE, Elements, find_elements
from nlpbridge.compiler.lowering.groups import PADDING, Group, make_group
from nlpbridge.compiler.lowering.linear_part import Slots, expand_rows
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.lowering.scalarize import lower
from nlpbridge.compiler.lowering.simplify import ACTIVE, simplify
from nlpbridge.jit.translate import Ints
from nlpbridge.nlp import Indices, Mask

# Compile time, in about the instructions of a Hessian kernel. Shapes that would not repay theirs
# are cut finer, down to single operators, of which there are few kinds.
COST_PER_KERNEL = 150
COST_OF_A_RARE_SHAPE, RARE = 3000, 8
COST_IN_ALL = 25_000


@dataclass(frozen=True, eq=False)
class PlacedStage:
    region: Region
    inputs: list[Ints]  # the slots of each of the region's inputs
    results: slice
    level: int


@dataclass(frozen=True, eq=False)
class Program:
    n: int
    first_row: int  # the slot of the first state that is computed
    states: int  # their number, and the slot of the number 1
    width: int
    active: Mask  # per state
    rows: Any  # CSR: the computed states, then the objective, then the constraints
    levels: Ints  # per computed state
    groups: list[Group]
    stages: list[PlacedStage]

    @property
    def m(self) -> int:
        return self.rows.shape[0] - (self.states - self.first_row) - 1

    @property
    def params(self) -> range:
        return range(self.n, self.first_row)

    def has_strong_zeros(self) -> bool:
        """Whether something may ignore a computed state, so that a NaN there must stay out of the chain rule."""
        return any(group.has_strong_zeros() and (group.states >= self.first_row).any() for group in self.groups)


def build_program(steps: Sequence[Node | Region], results: Sequence[Node], n: int, params: int) -> Program:
    graph, stage_nodes = lower(steps, results, n, params)
    simplify(graph)
    cuts, elements = _affordable_elements(graph)

    codes, first_row = graph.codes, n + params
    computed = np.flatnonzero(
        (cuts.roles & cutting.STATE > 0) & (codes > scalar_graph.STAGE) & (codes != scalar_graph.OUTPUT)
    )
    computed = computed[np.argsort(2 * cuts.levels[computed] + (codes[computed] >= scalar_graph.ROW), kind="stable")]
    states = np.concatenate([np.arange(first_row), computed])
    slots = Slots(np.zeros(graph.size, np.int32), np.zeros(graph.size, np.int32), len(states))
    slots.of_state[states] = np.arange(len(states))

    groups, width = [], len(states) + 1
    for shape, members in enumerate(_members_by_shape(elements)):
        members = members[np.argsort(cuts.levels[elements.terms[elements.term_starts[members]]], kind="stable")]
        terms = _table(elements.terms, elements.term_starts, members)
        group = make_group(
            _tokens(elements, shape),
            slots.of_state[_table(elements.states, elements.state_starts, members)],
            graph.constants[_table(elements.constants, elements.constant_starts, members)],
            cuts.levels[terms[0]],
            width,
        )
        slots.of_term[terms] = width + group.stride * np.arange(len(terms))[:, None] + np.arange(group.count)
        width = group.term_slot(len(terms))
        groups.append(group)
    del elements

    stages = []
    for region, inputs, marker in stage_nodes:
        first = int(slots.of_state[marker + 1])
        results_at = slice(first, first + sum(node.size for node in region.outputs))
        stages.append(
            PlacedStage(region, [slots.of_state[ids] for ids in inputs], results_at, int(cuts.levels[marker]))
        )
    stages.sort(key=lambda stage: stage.results.start)
    row_nodes = np.concatenate([computed, np.flatnonzero(codes == scalar_graph.OUTPUT)]).astype(np.int32)
    rows = expand_rows(graph, cuts, slots, row_nodes, width + PADDING)
    active = graph.flags[states] & ACTIVE > 0
    return Program(n, first_row, len(states), width + PADDING, active, rows, cuts.levels[computed], groups, stages)


def _affordable_elements(graph: scalar_graph.Scalars) -> tuple[cutting.Cuts, Elements]:
    cuts = cutting.choose_cuts(graph, np.zeros(graph.size, np.uint8))
    elements = find_elements(graph, cuts)
    for fineness in (cutting.WHEN_SHARED, cutting.ALWAYS):
        costly = _costly_shapes(elements)
        if not costly.any():
            break
        in_costly = np.repeat(costly[elements.shapes], np.diff(elements.term_starts))
        cutting.refine(graph, cuts, elements.terms[in_costly], fineness)
        cuts = cutting.choose_cuts(graph, cuts.fineness)
        elements = find_elements(graph, cuts)
    return cuts, elements


def _costly_shapes(elements: Elements) -> Mask:
    counts = np.bincount(elements.shapes)
    codes = [_tokens(elements, shape)[::4] for shape in range(len(counts))]
    sizes, reads = np.array([(len(c), (c == ACTIVE_STATE).sum()) for c in codes], np.int64).reshape(-1, 2).T
    costs = sizes * (reads + 2)
    costly = (counts < RARE) & (costs > COST_OF_A_RARE_SHAPE)
    by_merit = np.argsort(-counts, kind="stable")
    spent = np.cumsum(np.where(costly, 0, costs + COST_PER_KERNEL)[by_merit])
    costly[by_merit[spent > COST_IN_ALL]] = True
    return costly


def _tokens(elements: Elements, shape: int) -> Ints:
    return elements.tokens[elements.token_starts[shape] : elements.token_starts[shape + 1]]


def _members_by_shape(elements: Elements) -> Sequence[Indices]:
    ends = np.cumsum(np.bincount(elements.shapes))
    return np.split(np.argsort(elements.shapes, kind="stable"), ends)[:-1]


def _table(entries: Ints, starts: Indices, members: Indices) -> Ints:
    """One column per member, all of which have equally many entries."""
    return entries[starts[members] + np.arange(starts[members[0] + 1] - starts[members[0]])[:, None]]
