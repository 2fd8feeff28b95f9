"""Gathers terms into elements, and elements of one shape into groups. These are native routines.

An *element* is a few terms that share work, such as those of one integration step. Whether they came
from a tensor operation or from a Python loop, elements that differ only in the states and constants
that they read have the same *shape*, and one kernel serves them all.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.lowering.cuts import MAX_NODES, MAX_STATES, STATE, TERM, Cuts
from nlpbridge.compiler.lowering.scalar_graph import ARITY, OUTPUT, Scalars
from nlpbridge.compiler.lowering.simplify import ACTIVE, HUB, LINEAR, mix, table_size
from nlpbridge.jit.routines import run
from nlpbridge.jit.translate import Bytes, Ints, Longs

# A shape is a list of four-word tokens. An operator's token has its code and the tokens of its
# operands, or -1 for the next constant. The others read the next state, or name the next term.
ACTIVE_STATE, PASSIVE_STATE, TERM_TOKEN = 0, 1, OUTPUT
MAX_ELEMENT_NODES = 3 * MAX_NODES // 2
_MAX_TOKENS = 5 * MAX_ELEMENT_NODES


class Elements(NamedTuple):
    """Per element, its shape, and where its terms, states and constants begin in those lists."""

    shapes: Ints
    term_starts: Ints
    state_starts: Longs
    constant_starts: Longs
    terms: Ints
    states: Ints
    constants: Ints
    token_starts: Longs  # per shape
    tokens: Ints


class _Walk(NamedTuple):
    arity: Bytes
    visited: Ints
    token_of: Ints
    stack: Ints
    order: Ints


class _Merging(NamedTuple):
    owner: Ints  # per node, the latest element that computes it, plus one
    first_term: Ints  # per element
    next_term: Ints  # per term
    size: Ints
    state_count: Ints
    states: Ints  # MAX_STATES places per element


def find_elements(graph: Scalars, cuts: Cuts) -> Elements:
    terms = np.flatnonzero(cuts.roles & TERM).astype(np.int32)

    def ints(length: int) -> Ints:
        return np.zeros(length, np.int32)

    walk = _Walk(ARITY, ints(graph.size), ints(graph.size), ints(3 * _MAX_TOKENS), ints(_MAX_TOKENS))
    most = len(terms)
    merging = _Merging(ints(graph.size), ints(most), ints(most), ints(most), ints(most), ints(MAX_STATES * most))
    count = run(_merge_terms, graph, cuts, walk, merging, terms, len(terms), work=graph.size)
    links = merging.first_term, merging.next_term
    del merging
    room = graph.size + 8 * _MAX_TOKENS
    while True:
        found = Elements(
            shapes=ints(count),
            term_starts=ints(count + 1),
            state_starts=np.zeros(count + 1, np.int64),
            constant_starts=np.zeros(count + 1, np.int64),
            terms=ints(len(terms)),
            states=ints(room),
            constants=ints(room),
            token_starts=np.zeros(count + 1, np.int64),
            tokens=ints(room),
        )
        walk.visited[:] = 0
        table = ints(table_size(count))
        if run(_describe, graph, cuts, walk, *links, terms, count, found, room, table, len(table) - 1, work=graph.size):
            return found
        room *= 4


def _walk(graph: Scalars, cuts: Cuts, walk: _Walk, root: int, visit: int, length: int) -> int:
    """Append to `order` what is not yet visited under `root`, operands first; a state as its complement."""
    stack, visited = walk.stack, walk.visited
    stack[0] = root
    depth = 1
    while depth:
        depth -= 1
        node = stack[depth]
        if node < 0:
            walk.order[length] = ~node
            length += 1
        elif visited[node] != visit:
            visited[node] = visit
            if node != root and cuts.roles[node] & STATE:
                walk.order[length] = ~node
                length += 1
                continue
            stack[depth] = ~node
            depth += 1
            for at in range(3 * node + 2, 3 * node - 1, -1):
                if graph.operands[at] >= 0:
                    stack[depth] = graph.operands[at]
                    depth += 1
    return length


def _merge_terms(graph: Scalars, cuts: Cuts, walk: _Walk, merging: _Merging, terms: Ints, term_count: int) -> int:
    """A term joins an element that it shares work with, if the states of either include the other's.

    That rule keeps a step's terms together, and never chains one step to the next.
    """
    order, count = walk.order, 0
    for term in range(term_count - 1, -1, -1):
        root = terms[term]
        length = _walk(graph, cuts, walk, root, term + 1, 0)
        states, element = 0, -1
        for k in range(length):
            node = order[k]
            if node < 0:
                states += 1
            elif merging.owner[node] and not graph.flags[node] & (LINEAR | HUB):
                element = merging.owner[node] - 1
        added = length - states
        if element >= 0:
            common = 0
            for at in range(MAX_STATES * element, MAX_STATES * element + merging.state_count[element]):
                common += walk.visited[merging.states[at]] == term + 1
            for k in range(length):
                added -= order[k] >= 0 and merging.owner[order[k]] == element + 1
            nested = common > 0 and common == min(states, merging.state_count[element]) and states <= MAX_STATES
            same_level = cuts.levels[root] == cuts.levels[terms[merging.first_term[element]]]
            if not (nested and same_level and merging.size[element] + added <= MAX_ELEMENT_NODES):
                element, added = -1, length - states
        if element < 0:
            element, count = count, count + 1
            merging.first_term[element] = -1
        merging.next_term[term], merging.first_term[element] = merging.first_term[element], term
        merging.size[element] += added
        keeps_states = states > merging.state_count[element] and states <= MAX_STATES
        if keeps_states:
            merging.state_count[element] = 0
        for k in range(length):
            if order[k] >= 0:
                merging.owner[order[k]] = element + 1
            elif keeps_states:
                merging.states[MAX_STATES * element + merging.state_count[element]] = ~order[k]
                merging.state_count[element] += 1
    return count


def _describe(
    graph: Scalars,
    cuts: Cuts,
    walk: _Walk,
    first_term: Ints,
    next_term: Ints,
    terms: Ints,
    count: int,
    found: Elements,
    room: int,
    table: Ints,
    mask: int,
) -> int:
    """Write out each element, in the graph's order. Returns 0 if the lists need more room."""
    tokens, token_of = found.tokens, walk.token_of
    shape_count, term_at, state_at, constant_at = 0, 0, 0, 0
    for element in range(count):
        start = found.token_starts[shape_count]
        if max(start, max(state_at, constant_at)) + 4 * _MAX_TOKENS > room:
            return 0
        at, term = start, first_term[count - 1 - element]
        while term >= 0:
            root = terms[term]
            for k in range(_walk(graph, cuts, walk, root, element + 1, 0)):
                node = walk.order[k]
                tokens[at + 1], tokens[at + 2], tokens[at + 3] = 0, 0, 0
                if node < 0:
                    node = ~node
                    tokens[at] = PASSIVE_STATE - (graph.flags[node] & ACTIVE > 0)
                    found.states[state_at] = node
                    state_at += 1
                else:
                    tokens[at] = graph.codes[node]
                    for place in range(walk.arity[graph.codes[node]]):
                        operand = graph.operands[3 * node + place]
                        if operand >= 0:
                            tokens[at + 1 + place] = token_of[operand]
                        else:
                            tokens[at + 1 + place] = -1
                            found.constants[constant_at] = ~operand
                            constant_at += 1
                token_of[node] = (at - start) >> 2
                at += 4
            tokens[at], tokens[at + 1], tokens[at + 2], tokens[at + 3] = TERM_TOKEN, token_of[root], 0, 0
            found.terms[term_at] = root
            at, term_at, term = at + 4, term_at + 1, next_term[term]
        found.token_starts[shape_count + 1] = at
        found.shapes[element] = _intern(found, shape_count, table, mask)
        shape_count += found.shapes[element] == shape_count
        found.term_starts[element + 1] = term_at
        found.state_starts[element + 1], found.constant_starts[element + 1] = state_at, constant_at
    return 1


def _intern(found: Elements, shape: int, table: Ints, mask: int) -> int:
    """The first shape with the same tokens as this one."""
    tokens, start, slot = found.tokens, found.token_starts[shape], 0
    length = found.token_starts[shape + 1] - start
    for at in range(start, start + length):
        slot = mix(slot + 1, tokens[at])
    while table[slot & mask]:
        other = table[slot & mask] - 1
        other_start, same = found.token_starts[other], 0
        if found.token_starts[other + 1] - other_start == length:
            while same < length and tokens[start + same] == tokens[other_start + same]:
                same += 1
        if same == length:
            return other
        slot += 1
    table[slot & mask] = shape + 1
    return shape
