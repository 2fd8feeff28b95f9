"""Gives each stored value and each term a slot in the program's array, and makes the element sets that fill them.

For the objective `(x[0] * x[1]).sin() + (x[1] * x[2]).sin()`, slots 0 to 2 are x, slot 3 is the number 1, and slots 4
and 5 are the two terms. Their element set reads the slots [0, 1] as its first input and [1, 2] as its second.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.lowering.cuts import STORED, Cuts
from nlpbridge.compiler.lowering.element_sets import PADDING, ElementSet, make_element_set
from nlpbridge.compiler.lowering.elements import Elements
from nlpbridge.compiler.lowering.scalar_graph import OUTPUT, STAGE, STAGE_INPUT, ScalarGraph
from nlpbridge.errors import counted
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Indices


class Slots(NamedTuple):
    """Per scalar node, its slot as a stored value and as a term; and the slot of the number 1."""

    of_stored: Ints
    of_term: Ints
    one: int


class Allocation(NamedTuple):
    slots: Slots
    n_slots: int
    first_defined: int
    stored: Indices  # the scalar node in each slot before the number 1
    element_sets: list[ElementSet]

    def summary(self) -> str:
        return f"{counted(self.n_slots, 'slot')}, {counted(len(self.element_sets), 'element set')}"


def allocate_slots(graph: ScalarGraph, cuts: Cuts, elements: Elements, first_defined: int) -> Allocation:
    """Defined variables and elements are sorted by level, so that a level is one run of each."""
    codes = graph.codes
    defined = np.flatnonzero((cuts.roles & STORED > 0) & (codes > STAGE) & (codes != OUTPUT))
    defined = defined[np.argsort(2 * cuts.levels[defined] + (codes[defined] >= STAGE_INPUT), kind="stable")]
    stored = np.concatenate([np.arange(first_defined), defined])
    slots = Slots(np.zeros(graph.size, np.int32), np.zeros(graph.size, np.int32), len(stored))
    slots.of_stored[stored] = np.arange(len(stored))

    element_sets, free = [], len(stored) + 1
    for element_type, members in enumerate(_members_by_type(elements)):
        members = members[np.argsort(cuts.levels[elements.terms[elements.term_starts[members]]], kind="stable")]
        terms = _table(elements.terms, elements.term_starts, members)
        element_set = make_element_set(
            elements.tokens_of(element_type),
            slots.of_stored[_table(elements.inputs, elements.input_starts, members)],
            graph.constants[_table(elements.constants, elements.constant_starts, members)],
            cuts.levels[terms[0]],
            free,
            graph.lookup_tables,
        )
        slots.of_term[terms] = free + element_set.stride * np.arange(len(terms))[:, None] + np.arange(element_set.count)
        free = element_set.term_slot(len(terms))
        element_sets.append(element_set)
    return Allocation(slots, free + PADDING, first_defined, stored, element_sets)


def _members_by_type(elements: Elements) -> Sequence[Indices]:
    ends = np.cumsum(np.bincount(elements.types))
    return np.split(np.argsort(elements.types, kind="stable"), ends)[:-1]


def _table(items: Ints, starts: Indices, members: Indices) -> Ints:
    """One column per member, all of which have equally many items."""
    return items[starts[members] + np.arange(starts[members[0] + 1] - starts[members[0]])[:, None]]
