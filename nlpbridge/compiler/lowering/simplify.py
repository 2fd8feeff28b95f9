"""Common subexpression elimination on the scalar graph, by value numbering, and the flags that later passes read.

    s2 = mul(s0, s1);  s3 = mul(s0, s1);  s4 = add(s3, 0);  s5 = sin(s4)    becomes    s5 = sin(s2)

No node is removed: s3 and s4 are left with no uses, and later passes skip them. The loops are native routines.
"""

from __future__ import annotations

import numpy as np

from nlpbridge.compiler.lowering.scalar_graph import (
    ACTIVE,
    ACTIVE_RESULT,
    ADD,
    DIFFERENTIABLE,
    DIV,
    FEEDS_NONLINEAR,
    FIRST_OPERATOR,
    HUB,
    LINEAR,
    MUL,
    OUTPUT,
    STAGE_INPUT,
    SUB,
    VARIABLE,
    ZERO,
    ScalarGraph,
)
from nlpbridge.jit.routines import run
from nlpbridge.jit.subset import Bytes, Ints

# A value with more users than this, such as a step size, is common to many elements and is not one element's own work.
HUB_USES = 16
HASH_MASK = (1 << 31) - 1


def table_size(keys: int) -> int:
    """A power of two that leaves a hash table at most two-thirds full."""
    return 1 << (3 * keys // 2 + 1).bit_length()


def simplify(graph: ScalarGraph) -> None:
    table = np.zeros(table_size(int((graph.codes >= FIRST_OPERATOR).sum())), np.int32)
    run(_simplify, graph, DIFFERENTIABLE, np.arange(graph.size, dtype=np.int32), table, len(table) - 1, work=graph.size)


def mix(hashed: int, value: int) -> int:
    """One step of a hash, in arithmetic that cannot overflow 64 bits."""
    hashed = ((hashed ^ value) & HASH_MASK) * 2654435761
    return (hashed ^ (hashed >> 29)) & HASH_MASK


def _simplify(graph: ScalarGraph, differentiable: Bytes, alias: Ints, table: Ints, last_bucket: int) -> None:
    _merge_equal(graph, alias, table, last_bucket)
    _classify(graph, differentiable)
    _count_uses(graph)


def _merge_equal(graph: ScalarGraph, alias: Ints, table: Ints, last_bucket: int) -> None:
    """Redirect each operand to the first node of equal value, folding a + 0, a - 0, a * 0, 0 / a and a - a.

    `alias` holds that node. `table` is an open-addressing hash table of nodes plus one, with 0 for an empty bucket.
    """
    codes, operands = graph.codes, graph.operands
    for node in range(graph.size):
        code = codes[node]
        if code < STAGE_INPUT:
            continue
        for at in range(3 * node, 3 * node + 3):
            if operands[at] >= 0:
                operands[at] = alias[operands[at]]
        if code < FIRST_OPERATOR:
            continue
        a, b, c = operands[3 * node], operands[3 * node + 1], operands[3 * node + 2]
        commutes = code in (ADD, MUL)
        is_zero_product = (code == MUL and (a == ZERO or b == ZERO)) or (code == DIV and a == ZERO and b != ZERO)
        if code == ADD and a == ZERO:
            alias[node] = b
        elif (code in (ADD, SUB)) and b == ZERO:
            alias[node] = a
        elif is_zero_product or (code == SUB and a == b and a >= 0):
            alias[node] = ZERO
        else:
            # A tensor operation makes a run of nodes whose operands count up by one. Only the operands' high bits
            # are hashed, and the low four are added, so 16 nodes of a run share a cache line or two of the table.
            newest, oldest = max(a, b), min(a, b)
            bucket = (
                mix(mix(mix(code, newest >> 4), oldest >> 4), c) + (newest & 15) + 17 * ((newest - oldest) & 15)
            ) & last_bucket
            if not commutes and a < b:
                bucket = (bucket + 16) & last_bucket
            while table[bucket] and alias[node] == node:
                other = table[bucket] - 1
                first, second = operands[3 * other], operands[3 * other + 1]
                same = (first == a and second == b) or (commutes and first == b and second == a)
                if same and codes[other] == code and operands[3 * other + 2] == c:
                    alias[node] = other
                bucket = (bucket + 4099) & last_bucket  # odd, to visit every bucket; long, to leave a full run
            if alias[node] == node:
                table[bucket] = node + 1


def _classify(graph: ScalarGraph, differentiable: Bytes) -> None:
    """Set LINEAR and ACTIVE."""
    codes, operands, flags = graph.codes, graph.operands, graph.flags
    for node in range(graph.size):
        code, a, b = codes[node], operands[3 * node], operands[3 * node + 1]
        if code in (VARIABLE, ACTIVE_RESULT):
            flags[node] = ACTIVE
        if code < STAGE_INPUT:
            continue
        if code <= OUTPUT or code in (ADD, SUB) or code == MUL and min(a, b) < 0 or code == DIV and b < ZERO:
            flags[node] = LINEAR
        if differentiable[code]:
            for at in range(3 * node, 3 * node + 3):
                if operands[at] >= 0:
                    flags[node] |= flags[operands[at]] & ACTIVE


def _count_uses(graph: ScalarGraph) -> None:
    """Count uses backwards from the outputs and the stages' inputs, and set HUB and FEEDS_NONLINEAR."""
    codes, operands, flags, uses = graph.codes, graph.operands, graph.flags, graph.uses
    for node in range(graph.size - 1, -1, -1):
        if codes[node] == STAGE_INPUT or codes[node] == OUTPUT:
            uses[node] = 1
        if not uses[node]:
            continue
        if uses[node] > HUB_USES:
            flags[node] |= HUB
        for at in range(3 * node, 3 * node + 3):
            operand = operands[at]
            if operand >= 0:
                uses[operand] += 1
                flags[operand] |= flags[node] & HUB
                if not flags[node] & LINEAR:
                    flags[operand] |= FEEDS_NONLINEAR
