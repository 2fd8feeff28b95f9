"""Cuts a held function out of the graph that it was recorded in (closure conversion).

    scan(lambda x, u: x + exp(p) * u, ...)      the body is x + c * u, and it closes over c = exp(p)

The function is called on *placeholders*. What depends on them is its body. All else is computed once, outside the
loop, and the body has a leaf for it. So arguments, closures, params and modules need no handling of their own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nlpbridge.compiler.ir.graph import Graph, Kind, Node, toposort
from nlpbridge.compiler.ir.held import Body, Held
from nlpbridge.compiler.ir.operators import WithTable
from nlpbridge.compiler.ir.symbolic import call

# A tensor that is spread out from fewer numbers is built inside the body, if that takes at most so many operations.
# The body then knows its zeros, and has fewer inputs to be differentiated by.
REACH = 8
_SPREADING = (Kind.VIEW, Kind.GATHER, Kind.ELEMENTWISE)
LARGEST_LIFTED = 4096  # entries; a larger constant would cost more to pass at each call than to compile in


class Placeholder(NamedTuple):
    """The data of a variable that stands for an argument. `depth` counts the held functions that it is inside."""

    depth: int
    number: int
    is_active: bool


def placeholder(graph: Graph, shape: Sequence[int], data: Placeholder) -> Node:
    leaf = graph.node(Kind.VARIABLE, (), tuple(shape), data)
    return leaf if data.is_active else call("stop_gradient", leaf)


def depth_of(root: Node) -> int:
    """The greatest depth of a placeholder that the node depends on, or 0."""
    known = root.graph.facts
    for node in toposort([root], lambda node: ("depth", node) not in known):
        if ("depth", node) not in known:
            own = node.data.depth if isinstance(node.data, Placeholder) else 0
            known["depth", node] = max((known["depth", arg] for arg in node.args), default=own)
    return known["depth", root]


def extract(result: Node, arguments: Sequence[Node], depth: int, lifts_all: bool) -> tuple[Body, list[Node]]:
    """The body, and the nodes that it closes over.

    Calls that differ only in their constants, as in a Python loop, share a body, which closes over those constants.
    With `lifts_all`, it closes over all that it can.
    """
    given, graph = set(arguments), result.graph
    inside = {node for node in toposort([result], lambda node: depth_of(node) >= depth) if depth_of(node) >= depth}
    sources: dict[tuple[Node, int], frozenset[Node]] = {}
    for node in sorted({arg for node in inside for arg in node.args} | {result}, key=lambda node: node.order):
        if node not in inside:
            _take_in(node, REACH, inside, sources)
    nodes = _in_order_of_use(result, inside - given, arguments)
    outside = [node for node in nodes if node not in inside and node not in given]
    constants = [node for node in outside if _is_liftable(node)]
    numbers = {node: number for number, node in enumerate(nodes)}
    form = tuple(
        (node.kind, node.shape, _data_key(node), *(numbers[arg] for arg in node.args))
        if (node in inside and node not in given) or (node.is_constant and not _is_liftable(node))
        else (node.shape, node.active, node in given, node.is_constant)
        for node in nodes
    ) + (numbers[result],)
    known: dict[Any, Any] = graph.facts
    if ("body", form, *constants) not in known:
        # The form's constants, with None for those that have differed; and its latest body.
        fixed, body = known.get(("form", form), (constants, None))
        agreed = [None if lifts_all or own is not first else own for own, first in zip(constants, fixed, strict=True)]
        if body is None or agreed != fixed:
            key = form, tuple(kept and _data_key(kept) for kept in agreed)
            body = _copied(nodes, result, [*arguments, *_closed(outside, agreed)], len(arguments), key)
        known["form", form] = known["body", form, *constants] = agreed, body
    agreed, body = known["body", form, *constants]
    return body, _closed(outside, agreed)


def _closed(outside: Sequence[Node], agreed: Sequence[Node | None]) -> list[Node]:
    kept = set(agreed)
    return [node for node in outside if not node.is_constant or (_is_liftable(node) and node not in kept)]


def _take_in(node: Node, reach: int, inside: set[Node], known: dict[tuple[Node, int], frozenset[Node]]) -> None:
    if not node.is_constant and node not in _sources(node, reach, known):
        inside.add(node)
        for arg in node.args:
            if arg not in inside:
                _take_in(arg, reach - 1, inside, known)


def _sources(node: Node, reach: int, known: dict[tuple[Node, int], frozenset[Node]]) -> frozenset[Node]:
    """The nodes with the fewest entries from which this one is made: itself, unless it is spread out."""
    if node.is_constant:
        return frozenset()
    if not reach or node.size == 1 or node.kind not in _SPREADING:
        return frozenset([node])
    if (node, reach) not in known:
        below = frozenset().union(*(_sources(arg, reach - 1, known) for arg in node.args))
        known[node, reach] = below if sum(each.size for each in below) < node.size else frozenset([node])
    return known[node, reach]


def _in_order_of_use(result: Node, computed: set[Node], arguments: Sequence[Node]) -> list[Node]:
    """Arguments first. Unlike a node's own `order`, this does not depend on what else the graph has."""
    found, stack = dict.fromkeys(arguments), [(result, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready or node not in computed:
            found.setdefault(node)
        elif node not in found:
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(found)


def _is_liftable(node: Node) -> bool:
    """Zeros are left in the body, for the sake of its patterns."""
    return node.is_constant and node.size <= LARGEST_LIFTED and bool(node.data.all() if node.shape else node.data)


def _fingerprint(*arrays: Any) -> bytes:
    found = hashlib.sha256()
    for array in arrays:
        found.update(np.ascontiguousarray(array.numpy(force=True) if isinstance(array, Tensor) else array).data)
    return found.digest()


def _data_key(node: Node) -> Hashable:
    data = node.data
    if node.is_constant:
        return _fingerprint(data)
    if node.kind is Kind.GATHER:
        return _fingerprint(data.sources, data.positions)
    if node.kind is Kind.SPARSE:
        return _fingerprint(data.indptr, data.indices, data.data)
    if isinstance(data, WithTable):
        return str(data), data.is_seamless, _fingerprint(data.table)
    return (data.operation, data.body.key, data.is_steady) if isinstance(data, Held) else data


def _copied(nodes: Sequence[Node], result: Node, inputs: Sequence[Node], argument_count: int, key: Hashable) -> Body:
    graph, copies, offsets = Graph(), {}, {Kind.VARIABLE: 0, Kind.PARAM: 0}
    for node in inputs:
        kind = Kind.VARIABLE if node.active else Kind.PARAM
        copies[node] = graph.node(kind, (), node.shape, offsets[kind], key=node)
        offsets[kind] += node.size
    # In their first order, which shortcuts rely on.
    for node in sorted((node for node in nodes if node not in copies), key=lambda node: node.order):
        graph.line = node.line
        copies[node] = graph.node(node.kind, tuple(copies[arg] for arg in node.args), node.shape, node.data, key=node)
        shortcut = node.graph.shortcuts.get(node)
        if shortcut is not None and all(operand in copies for operand in shortcut.operands):
            graph.shortcuts[copies[node]] = shortcut._replace(
                operands=tuple(map(copies.__getitem__, shortcut.operands))
            )
    graph.forget()
    return Body([copies[node] for node in inputs], argument_count, copies[result], key)
