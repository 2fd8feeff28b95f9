"""Expands each row into its states and terms. These are native routines."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nlpbridge.compiler.lowering.cuts import STATE, Cuts
from nlpbridge.compiler.lowering.scalar_graph import DIV, MUL, ROW, SUB, ZERO, Scalars
from nlpbridge.compiler.lowering.simplify import LINEAR
from nlpbridge.jit.routines import run
from nlpbridge.jit.translate import Floats, Ints, Longs


class Slots(NamedTuple):
    """Where each node's value is stored, as a state and as a term, and where the number 1 is."""

    of_state: Ints
    of_term: Ints
    one: int


class _Expansion(NamedTuple):
    starts: Longs
    slots: Ints
    factors: Floats
    room: int
    stack: Ints
    stack_factors: Floats


def expand_rows(graph: Scalars, cuts: Cuts, slots: Slots, rows: Ints, width: int) -> Any:
    """A CSR matrix whose product with the stored values gives the rows. A stage's result has an empty row."""
    room = graph.size
    while True:
        lists = np.zeros(len(rows) + 1, np.int64), np.empty(room, np.int32), np.empty(room)
        found = _Expansion(*lists, room, np.empty(graph.size + 1, np.int32), np.empty(graph.size + 1))
        count = run(_expand, graph, cuts, slots, rows, len(rows), found, work=graph.size)
        if count <= room:
            break
        room = count
    matrix = sp.csr_array((found.factors[:count], found.slots[:count], found.starts), (len(rows), width), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _append(found: _Expansion, count: int, slot: int, factor: float) -> int:
    if count < found.room:
        found.slots[count], found.factors[count] = slot, factor
    return count + 1


def _expand(graph: Scalars, cuts: Cuts, slots: Slots, rows: Ints, row_count: int, found: _Expansion) -> int:
    stack, factors, count = found.stack, found.stack_factors, 0
    for row in range(row_count):
        root = rows[row]
        stack[0], factors[0] = root, 1.0
        depth, offset = graph.codes[root] >= ROW, 0.0
        while depth:
            depth -= 1
            node, factor = stack[depth], factors[depth]
            if node < 0:
                if node != ZERO:
                    offset += factor * graph.constants[~node]
            elif node != root and cuts.roles[node] & STATE:
                count = _append(found, count, slots.of_state[node], factor)
            elif not graph.flags[node] & LINEAR:
                count = _append(found, count, slots.of_term[node], factor)
            else:
                code, a, b = graph.codes[node], graph.operands[3 * node], graph.operands[3 * node + 1]
                if code == MUL:
                    stack[depth], factors[depth] = max(a, b), factor * graph.constants[~min(a, b)]
                elif code == DIV:
                    stack[depth], factors[depth] = a, factor / graph.constants[~b]
                else:
                    stack[depth], factors[depth] = b, factor
                    if code == SUB:
                        factors[depth] = -factor
                    depth += 1
                    stack[depth], factors[depth] = a, factor
                depth += 1
        if offset != 0.0:
            count = _append(found, count, slots.one, offset)
        found.starts[row + 1] = count
    return count
