"""Where a graph's kinks are. This much holds for any params and limits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.compiler.cliffs import fan_in
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.kinks.pieces import Kink, as_kink
from nlpbridge.compiler.kinks.tables import is_search, table_kinks
from nlpbridge.compiler.lowering.costs import rank_bounds
from nlpbridge.nlp import Indices

_KINKED = frozenset({"abs", "relu", "maximum", "minimum", "where", "sqrt", "safe_sqrt"})


class KinkSurvey:
    """The variables are those before the offset `n`. Any later ones are taken as given, like the params."""

    def __init__(self, results: Mapping[str, Node], nodes: list[Node], n: int) -> None:
        self.results, self.nodes, self.n = results, nodes, n
        self.varying: set[Node] = set()  # they depend on the variables
        self.active: set[Node] = set()  # they have a derivative in them too
        for node in nodes:
            is_variable = node.kind is Kind.VARIABLE and node.data < n
            if is_variable or not self.varying.isdisjoint(node.args):
                self.varying.add(node)
                if is_variable or (node.active and not self.active.isdisjoint(node.args)):
                    self.active.add(node)
        found = {node: as_kink(node, self.varying) for node in nodes if node in self.active}
        found |= table_kinks(nodes) if any(map(is_search, nodes)) else {}
        self.kinks: dict[Node, Kink] = {node: kink for node, kink in found.items() if kink and node in self.active}

    @staticmethod
    def of(results: Mapping[str, Node], n: int) -> KinkSurvey | None:
        """None if there is no kink."""
        nodes = toposort(results.values())
        if not any(node.kind is Kind.ELEMENTWISE and (node.data in _KINKED or is_search(node)) for node in nodes):
            return None
        survey = KinkSurvey(results, nodes, n)
        return survey if survey.kinks else None

    @cached_property
    def carriers(self) -> dict[Node, None]:
        """In order: the kinks, and all that has a derivative in one."""
        found: dict[Node, None] = {}
        for node in self.nodes:
            if node in self.kinks or (node in self.active and not found.keys().isdisjoint(node.args)):
                found[node] = None
        return found

    @cached_property
    def shared(self) -> set[Node]:
        """The carriers whose entries are read more than once, on average."""
        reads = Counter({node: node.size for node in self.results.values()})
        for node in self.carriers:
            if node.kind is Kind.GATHER:
                reads.update(dict(zip(node.args, np.bincount(node.data.sources).tolist(), strict=True)))
            else:
                is_entrywise = node.kind in (Kind.VIEW, Kind.ELEMENTWISE)
                reads.update({arg: node.size if is_entrywise else arg.size for arg in node.args})
        return {node for node in self.carriers if reads[node] > node.size}

    @cached_property
    def fan_in(self) -> dict[Node, int]:
        return fan_in(self.nodes, rank_bounds(self.nodes))


def only_moves(node: Node) -> bool:
    """Whether each of its entries is a fixed entry of an argument."""
    return node.kind in (Kind.VIEW, Kind.GATHER) or (node.is_operator("where") and node.args[0].is_constant)


def origins(node: Node, entries: Indices) -> Iterator[tuple[Node, Any, Indices]]:
    """For a node that only moves entries: each argument, which of these flat `entries` it gives, and from where."""
    if node.kind is Kind.VIEW:
        yield node.args[0], slice(None), _positions(node.shape, node.data.steps, node.data.offset, entries)
    elif node.kind is Kind.GATHER:
        sources = node.data.sources[entries]
        order = np.argsort(sources, kind="stable")
        for which in np.split(order, np.flatnonzero(np.diff(sources[order])) + 1):
            yield node.args[sources[which[0]]], which, node.data.positions[entries[which]]
    else:
        condition, *branches = node.args
        holds = condition.tensor().numpy(force=True).reshape(-1)[broadcast_from(condition, node, entries)] != 0
        for branch, is_taken in zip(branches, (holds, ~holds), strict=True):
            if is_taken.any():
                yield branch, is_taken, broadcast_from(branch, node, entries[is_taken])


def broadcast_from(operand: Node, node: Node, entries: Indices) -> Indices:
    """The operand's flat entries that these of an elementwise node read."""
    if operand.size == node.size:
        return entries
    return _positions(node.shape, (0,) * (node.ndim - operand.ndim) + views.row_major(operand.shape), 0, entries)


def _positions(shape: tuple[int, ...], steps: tuple[int, ...], offset: int, entries: Indices) -> Indices:
    found = np.full(entries.size, offset)
    for index, step in zip(np.unravel_index(entries, shape) if shape else (), steps, strict=True):
        found += index * step
    return found
