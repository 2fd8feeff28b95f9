"""Expands the sums under each defined variable and output into the coefficients of one linear form.

    2 * (x + sin(y)) - x + 3    becomes    1 x + 2 sin(y) + 3

A depth-first walk carries the product of the factors down to each stored value and term. The loops are native routines.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nlpbridge.compiler.lowering.cuts import STORED, Cuts
from nlpbridge.compiler.lowering.scalar_graph import DIV, LINEAR, MUL, STAGE_INPUT, SUB, ZERO, ScalarGraph
from nlpbridge.compiler.lowering.slots import Slots
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Floats, Ints, Longs


class _Coefficients(NamedTuple):
    starts: Longs
    slots: Ints
    factors: Floats
    room: int
    stack: Ints
    stack_factors: Floats


def expand_forms(graph: ScalarGraph, cuts: Cuts, slots: Slots, roots: Ints, n_slots: int) -> Any:
    """A CSR matrix whose product with the program's array gives the roots. A stage's result has an empty row."""
    room = graph.size
    while True:
        lists = np.zeros(len(roots) + 1, np.int64), np.empty(room, np.int32), np.empty(room)
        found = _Coefficients(*lists, room, np.empty(graph.size + 1, np.int32), np.empty(graph.size + 1))
        count = run(_expand, graph, cuts, slots, roots, len(roots), found, work=graph.size)
        if count <= room:
            break
        room = count  # the walk went on counting, so the second try fits
    matrix = sp.csr_array((found.factors[:count], found.slots[:count], found.starts), (len(roots), n_slots), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _append(found: _Coefficients, count: int, slot: int, factor: float) -> int:
    if count < found.room:
        found.slots[count], found.factors[count] = slot, factor
    return count + 1


def _expand(graph: ScalarGraph, cuts: Cuts, slots: Slots, roots: Ints, form_count: int, found: _Coefficients) -> int:
    stack, factors, count = found.stack, found.stack_factors, 0
    for form in range(form_count):
        root = roots[form]
        stack[0], factors[0] = root, 1.0
        depth, offset = graph.codes[root] >= STAGE_INPUT, 0.0
        while depth:
            depth -= 1
            node, factor = stack[depth], factors[depth]
            if node < 0:
                if node != ZERO:
                    offset += factor * graph.constants[~node]
            elif node != root and cuts.roles[node] & STORED:
                count = _append(found, count, slots.of_stored[node], factor)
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
        found.starts[form + 1] = count
    return count
