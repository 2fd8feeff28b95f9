"""Gathers terms into elements, and finds the elements of one type. The loops are native routines.

    sin(x[0] * x[1]), cos(x[0] * x[1]), sin(x[1] * x[2]), cos(x[1] * x[2])

are two elements of the type `(sin(u0 * u1), cos(u0 * u1))`. An *element* is a few terms that share work, such as those
of one integration step. Elements have the same *type* if they differ only in the inputs and constants that they read,
whether a tensor operation or a Python loop made them, and one kernel serves them all, as in ExaModels. Types are found
by writing each element out in postfix order, and hashing that.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.lowering.cuts import MAX_INPUTS, MAX_NODES, STORED, TERM, Cuts
from nlpbridge.compiler.lowering.scalar_graph import ACTIVE, ARITY, HUB, LINEAR, OUTPUT, ScalarGraph
from nlpbridge.compiler.lowering.simplify import mix, table_size
from nlpbridge.errors import counted
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Bytes, Ints, Longs

# A type is written as tokens of four integers. An operator's token has its code and the positions of its operands'
# tokens, or -1 for the element's next constant. The other tokens read the next input, or mark the next term.
ACTIVE_INPUT, PASSIVE_INPUT, TERM_TOKEN = 0, 1, OUTPUT
MAX_ELEMENT_NODES = 3 * MAX_NODES // 2  # the largest term still has room for others that share most of its work
# A term of at most TINY nodes gains nothing from the work of a LARGE element. It stays apart, since a cost such as
# x[k]**2 that some time steps have and others lack would otherwise give those steps different types.
TINY, LARGE = 2, 100
_MAX_TOKENS = 5 * MAX_ELEMENT_NODES


class Elements(NamedTuple):
    """Per element, its type, and where its terms, inputs and constants begin in those lists."""

    types: Ints
    term_starts: Ints
    input_starts: Longs
    constant_starts: Longs
    terms: Ints
    inputs: Ints
    constants: Ints
    token_starts: Longs  # per type
    tokens: Ints

    def tokens_of(self, element_type: int) -> Ints:
        return self.tokens[self.token_starts[element_type] : self.token_starts[element_type + 1]]

    def summary(self) -> str:
        return f"{counted(len(self.types), 'element')} of {counted(int(self.types.max(initial=-1)) + 1, 'type')}"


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
    input_count: Ints
    inputs: Ints  # MAX_INPUTS places per element


def find_elements(graph: ScalarGraph, cuts: Cuts) -> Elements:
    terms = np.flatnonzero(cuts.roles & TERM).astype(np.int32)

    def ints(length: int) -> Ints:
        return np.zeros(length, np.int32)

    walk = _Walk(ARITY, ints(graph.size), ints(graph.size), ints(3 * _MAX_TOKENS), ints(_MAX_TOKENS))
    most = len(terms)
    merging = _Merging(ints(graph.size), ints(most), ints(most), ints(most), ints(most), ints(MAX_INPUTS * most))
    count = run(_merge_terms, graph, cuts, walk, merging, terms, len(terms), work=graph.size)
    links = merging.first_term, merging.next_term
    del merging
    room = graph.size + 8 * _MAX_TOKENS
    while True:
        found = Elements(
            types=ints(count),
            term_starts=ints(count + 1),
            input_starts=np.zeros(count + 1, np.int64),
            constant_starts=np.zeros(count + 1, np.int64),
            terms=ints(len(terms)),
            inputs=ints(room),
            constants=ints(room),
            token_starts=np.zeros(count + 1, np.int64),
            tokens=ints(room),
        )
        walk.visited[:] = 0
        table = ints(table_size(count))
        if run(_describe, graph, cuts, walk, *links, terms, count, found, room, table, len(table) - 1, work=graph.size):
            return found
        room *= 4


def _walk(graph: ScalarGraph, cuts: Cuts, walk: _Walk, root: int, visit: int, length: int) -> int:
    """Append to `order` what is not yet visited under `root`, operands first; an input as its complement."""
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
            if node != root and cuts.roles[node] & STORED:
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


def _merge_terms(graph: ScalarGraph, cuts: Cuts, walk: _Walk, merging: _Merging, terms: Ints, term_count: int) -> int:
    """Put each term into an element, and return the number of elements.

    A term joins an element with which it shares a nonlinear node, if the inputs of one include those of the other.
    The terms of one time step thus stay together, while two steps, whose inputs merely overlap, stay apart.
    """
    order, count = walk.order, 0
    for term in range(term_count - 1, -1, -1):
        root = terms[term]
        length = _walk(graph, cuts, walk, root, term + 1, 0)
        inputs, element = 0, -1
        for k in range(length):
            node = order[k]
            if node < 0:
                inputs += 1
            elif merging.owner[node] and not graph.flags[node] & (LINEAR | HUB):
                element = merging.owner[node] - 1
        added = length - inputs
        if element >= 0:
            common = 0
            for at in range(MAX_INPUTS * element, MAX_INPUTS * element + merging.input_count[element]):
                common += walk.visited[merging.inputs[at]] == term + 1
            for k in range(length):
                added -= order[k] >= 0 and merging.owner[order[k]] == element + 1
            nested = common > 0 and common == min(inputs, merging.input_count[element]) and inputs <= MAX_INPUTS
            same_level = cuts.levels[root] == cuts.levels[terms[merging.first_term[element]]]
            size = merging.size[element]
            unlike = min(size, length - inputs) <= TINY and max(size, length - inputs) >= LARGE
            if unlike or not (nested and same_level and size + added <= MAX_ELEMENT_NODES):
                element, added = -1, length - inputs
        if element < 0:
            element, count = count, count + 1
            merging.first_term[element] = -1
        merging.next_term[term], merging.first_term[element] = merging.first_term[element], term
        merging.size[element] += added
        keeps_inputs = inputs > merging.input_count[element] and inputs <= MAX_INPUTS
        if keeps_inputs:
            merging.input_count[element] = 0
        for k in range(length):
            if order[k] >= 0:
                merging.owner[order[k]] = element + 1
            elif keeps_inputs:
                merging.inputs[MAX_INPUTS * element + merging.input_count[element]] = ~order[k]
                merging.input_count[element] += 1
    return count


def _describe(
    graph: ScalarGraph,
    cuts: Cuts,
    walk: _Walk,
    first_term: Ints,
    next_term: Ints,
    terms: Ints,
    count: int,
    found: Elements,
    room: int,
    table: Ints,
    last_bucket: int,
) -> int:
    """Write out each element, in the graph's order. Returns 0 if the lists need more room."""
    tokens, token_of = found.tokens, walk.token_of
    type_count, term_at, input_at, constant_at = 0, 0, 0, 0
    for element in range(count):
        start = found.token_starts[type_count]
        if max(start, max(input_at, constant_at)) + 4 * _MAX_TOKENS > room:
            return 0
        at, term = start, first_term[count - 1 - element]
        while term >= 0:
            root = terms[term]
            for k in range(_walk(graph, cuts, walk, root, element + 1, 0)):
                node = walk.order[k]
                tokens[at + 1], tokens[at + 2], tokens[at + 3] = 0, 0, 0
                if node < 0:
                    node = ~node
                    tokens[at] = PASSIVE_INPUT - (graph.flags[node] & ACTIVE > 0)
                    found.inputs[input_at] = node
                    input_at += 1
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
        found.token_starts[type_count + 1] = at
        found.types[element] = _intern(found, type_count, table, last_bucket)
        type_count += found.types[element] == type_count
        found.term_starts[element + 1] = term_at
        found.input_starts[element + 1], found.constant_starts[element + 1] = input_at, constant_at
    return 1


def _intern(found: Elements, element_type: int, table: Ints, last_bucket: int) -> int:
    """The first type with the same tokens as this one."""
    tokens, start, bucket = found.tokens, found.token_starts[element_type], 0
    length = found.token_starts[element_type + 1] - start
    for at in range(start, start + length):
        bucket = mix(bucket + 1, tokens[at])
    while table[bucket & last_bucket]:
        other = table[bucket & last_bucket] - 1
        other_start, same = found.token_starts[other], 0
        if found.token_starts[other + 1] - other_start == length:
            while same < length and tokens[start + same] == tokens[other_start + same]:
                same += 1
        if same == length:
            return other
        bucket += 1
    table[bucket & last_bucket] = element_type + 1
    return element_type
