"""Passes over the scalar graph that merge equal nodes and note what each node is. These are native routines."""

from __future__ import annotations

import numpy as np

from nlpbridge.compiler.lowering.scalar_graph import (
    ACTIVE_RESULT,
    ADD,
    DIFFERENTIABLE,
    DIV,
    FIRST_OPERATOR,
    MUL,
    OUTPUT,
    ROW,
    SUB,
    VARIABLE,
    ZERO,
    Scalars,
)
from nlpbridge.jit.routines import run
from nlpbridge.jit.translate import Bytes, Ints

LINEAR = 1  # a sum, or a multiple of one node
ACTIVE = 2  # may have a derivative
FEEDS_NONLINEAR = 4
HUB = 8  # shared so widely that sharing it says nothing about which terms belong together

HUB_USES = 16
HASH_MASK = (1 << 31) - 1


def table_size(entries: int) -> int:
    """A power of two that leaves a hash table at most two-thirds full."""
    return 1 << (3 * entries // 2 + 1).bit_length()


def simplify(graph: Scalars) -> None:
    table = np.zeros(table_size(int((graph.codes >= FIRST_OPERATOR).sum())), np.int32)
    run(_simplify, graph, DIFFERENTIABLE, np.arange(graph.size, dtype=np.int32), table, len(table) - 1, work=graph.size)


def mix(state: int, value: int) -> int:
    """One step of a hash, in arithmetic that cannot overflow 64 bits."""
    state = ((state ^ value) & HASH_MASK) * 2654435761
    return (state ^ (state >> 29)) & HASH_MASK


def _simplify(graph: Scalars, differentiable: Bytes, alias: Ints, table: Ints, mask: int) -> None:
    _merge_equal(graph, alias, table, mask)
    _classify(graph, differentiable)
    _count_uses(graph)


def _merge_equal(graph: Scalars, alias: Ints, table: Ints, mask: int) -> None:
    """Point operands at the first of all equal nodes, and past sums with zero and products with it."""
    codes, operands = graph.codes, graph.operands
    for node in range(graph.size):
        code = codes[node]
        if code < ROW:
            continue
        for at in range(3 * node, 3 * node + 3):
            if operands[at] >= 0:
                operands[at] = alias[operands[at]]
        if code < FIRST_OPERATOR:
            continue
        a, b, c = operands[3 * node], operands[3 * node + 1], operands[3 * node + 2]
        commutes = code in (ADD, MUL)
        if code == ADD and a == ZERO:
            alias[node] = b
        elif (code in (ADD, SUB)) and b == ZERO:
            alias[node] = a
        elif (code == MUL and (a == ZERO or b == ZERO)) or (code == SUB and a == b and a >= 0):
            alias[node] = ZERO
        else:
            # Neighbouring nodes land in neighbouring slots, which keeps a large table in cache.
            newest = max(a, b)
            slot = (mix(mix(mix(code, newest >> 4), min(a, b) >> 4), c) + (newest & 15) + 17 * ((a - b) & 15)) & mask
            if not commutes and a < b:
                slot = (slot + 16) & mask
            while table[slot] and alias[node] == node:
                other = table[slot] - 1
                first, second = operands[3 * other], operands[3 * other + 1]
                same = (first == a and second == b) or (commutes and first == b and second == a)
                if same and codes[other] == code and operands[3 * other + 2] == c:
                    alias[node] = other
                slot = (slot + 4099) & mask
            if alias[node] == node:
                table[slot] = node + 1


def _classify(graph: Scalars, differentiable: Bytes) -> None:
    codes, operands, flags = graph.codes, graph.operands, graph.flags
    for node in range(graph.size):
        code, a, b = codes[node], operands[3 * node], operands[3 * node + 1]
        if code in (VARIABLE, ACTIVE_RESULT):
            flags[node] = ACTIVE
        if code < ROW:
            continue
        if code <= OUTPUT or code in (ADD, SUB) or code == MUL and min(a, b) < 0 or code == DIV and b < ZERO:
            flags[node] = LINEAR
        if differentiable[code]:
            for at in range(3 * node, 3 * node + 3):
                if operands[at] >= 0:
                    flags[node] |= flags[operands[at]] & ACTIVE


def _count_uses(graph: Scalars) -> None:
    codes, operands, flags, uses = graph.codes, graph.operands, graph.flags, graph.uses
    for node in range(graph.size - 1, -1, -1):
        if codes[node] == ROW or codes[node] == OUTPUT:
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
