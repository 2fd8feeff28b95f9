"""What a compiled rate's graph tells of its jumps: whether it may have any, and its `RateMarks`."""

from __future__ import annotations

import math
from functools import reduce
from operator import or_

import torch

from nlpbridge.compiler.ir.algebra import sum_over
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.held import Body, Held
from nlpbridge.compiler.ir.operators import OPERATORS, WithTable
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.ir.views import concatenate, flatten
from nlpbridge.irregular import irregular
from nlpbridge.loops.ode.integrator.workspace import (
    COMPARED,
    CROSSED,
    MARKS,
    MOVING,
    ON_STATE,
    ON_TABLE,
    ON_TIME,
    ROUNDED,
    VARIES,
    is_moving,
)

_COMPARISONS = ("lt", "le", "eq", "ne")


def decisions_in(body: Body, is_differentiated: bool) -> list[list[Node]]:
    """For each mark, the nodes that it follows."""
    state, position, *_ = body.leaves
    flags = {leaf: VARIES * leaf.active for leaf in body.leaves} | {state: ON_STATE, position: ON_TIME}
    found: list[list[Node]] = [[] for _ in range(MARKS)]
    stepped = set(body.leaves[2:])  # constant between the decisions that have been found, such as an index
    for node in _without_guards(body.result):
        table = node.data if isinstance(node.data, WithTable) else None
        args = _operands(node)
        read = reduce(or_, (flags[arg] for arg in args), flags.get(node, 0))
        flags[node], is_of_time = read | ON_TABLE * (table is not None), read & (ON_TIME | ON_STATE) == ON_TIME
        if _makes_jumps(node) and not stepped.issuperset(args):
            if is_differentiated and is_moving(read) and not (table and table.is_seamless):
                found[MOVING].append(node)
            if is_of_time:
                found[COMPARED if node.data in _COMPARISONS else ROUNDED].append(node)
        elif is_of_time and not read & ON_TABLE and _is_a_sum(node):
            found[CROSSED].append(node)
        if node not in (state, position) and (stepped.issuperset(args) or _is_a_step(node)):
            stepped.add(node)
    del found[CROSSED][:2]  # they make the time out of the position
    return found


def marks_of(body: Body, decisions: list[list[Node]]) -> Body:
    """A body with the same leaves. Each mark is a sum of decisions, with weights that keep them from cancelling."""
    graph, marks = body.result.graph, []
    for nodes in decisions:
        values = concatenate([flatten(node) for node in [graph.number(0.0), *map(_decision, nodes)]], 0)
        marks.append(sum_over(values * graph.constant(torch.tensor(irregular(values.size), device="cpu")), [0]))
    result = concatenate(marks, 0)
    graph.forget()
    return Body(body.leaves, body.argument_count, result, (body.key, "marks"))


def _is_a_step(node: Node) -> bool:
    return node.kind is Kind.ELEMENTWISE and OPERATORS[node.data].partials is None and _makes_jumps(node)


def _is_a_sum(node: Node) -> bool:
    return node.is_operator("add") or node.is_operator("sub")


def _decision(node: Node) -> Node:
    """What is constant between the node's jumps, and always finite."""
    if _is_a_sum(node) or node.is_operator("div") or node.is_operator("atan2"):
        return node > 0.0
    if node.data in _COMPARISONS:
        return node
    steps = call("trunc", node.args[0] / node.args[1]) if node.is_operator("fmod") else node
    return call("where", call("abs", steps) < math.inf, steps, 0.0)


def _operands(node: Node) -> tuple[Node, ...]:
    """A guard's condition is left out, since the path keeps to one side of it."""
    return node.args[1:] if _is_a_guard(node) else node.args


def _without_guards(result: Node) -> list[Node]:
    """Arguments first."""
    seen, stack = set(), [result]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += _operands(node)
    return sorted(seen, key=lambda node: node.order)


def may_jump(body: Body) -> bool:
    """Whether the state, or something else that is differentiated, reaches an operation that is known to make jumps."""
    moved = {leaf for leaf in body.leaves if leaf.active}
    for node in toposort([body.result], lambda node: not _is_a_guard(node)):
        if not moved.isdisjoint(node.args) and not _is_a_guard(node):
            moved.add(node)
            if _makes_jumps(node) or (isinstance(node.data, Held) and may_jump(node.data.body)):
                return True
    return False


def _makes_jumps(node: Node) -> bool:
    if node.kind is not Kind.ELEMENTWISE:
        return node.kind is Kind.SIGN
    operator = OPERATORS[node.data]
    if operator.name == "div":  # as in v / abs(v)
        divisor = node.args[1]
        while divisor.kind is Kind.VIEW:
            divisor = divisor.args[0]
        return divisor.kind is Kind.ELEMENTWISE and OPERATORS[divisor.data].squared is not None
    return operator.name in ("fmod", "atan2") or (operator.partials is None and not operator.smooth)


def _is_a_guard(node: Node) -> bool:
    otherwise = node.args[2] if node.is_operator("where") else node
    return otherwise.is_constant and not otherwise.shape and math.isnan(otherwise.data)
