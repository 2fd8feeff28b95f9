"""The entries of a matrix that can be other than zero, however it was assembled.

`zeros(n, n).index_put(places, values, True) + diag(d)` is three tensors of n² entries. This finds their zeros from
structure, and makes nodes that compute the other entries alone, so that the large tensors are never evaluated.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.nlp import Indices, Mask

MOST_SUMMANDS = 20_000_000  # a product with more is not listed, and counts as full

# Where an operator's result can be other than zero, from where its operands can.
_SUPPORT: dict[str, Callable[..., Any]] = {
    "add": np.logical_or,
    "sub": np.logical_or,
    "mul": np.logical_and,
    "div": lambda a, b: a | ~b,
    "where": lambda c, a, b: (c & a) | b,
}


@dataclass(frozen=True, eq=False)
class Entries:
    """A tensor as addresses into `sources`, as in views.py. Address 0 is the number 0."""

    sources: list[Node]
    addresses: Indices

    def __getitem__(self, index: Any) -> Node:
        return views.gather(self.sources, self.addresses[index])

    def __setitem__(self, index: Any, node: Node) -> None:
        self.addresses[index] = _added(self.sources, node)

    def rearranged(self, move: Callable[[Indices], Indices]) -> Entries:
        return Entries(list(self.sources), np.array(move(self.addresses)))

    @property
    def pattern(self) -> Mask:
        """The places where any matrix of the batch can be other than zero."""
        return self.addresses.any(0)

    def lower_source(self) -> Node | None:
        """A source, or its transpose, that has the same lower triangles as this batch of matrices; or None."""
        read = np.tri(self.addresses.shape[-1], dtype=bool)
        used = self.addresses[:, read]
        number, shape = int(used[0, 0]) >> views.SOURCE_SHIFT, self.addresses.shape
        if self.sources[number].size == self.addresses.size:
            for axes in ((0, 1, 2), (0, 2, 1)):
                if np.array_equal(views.addresses(number, shape).transpose(axes)[:, read], used):
                    return views.permute(views.reshape(self.sources[number], shape), axes)
        return None

    def are_active(self, index: Any) -> Mask:
        return np.array([source.active for source in self.sources])[self.addresses[index] >> views.SOURCE_SHIFT]


def entries_of(matrices: Node) -> Entries:
    """The entries of a (batch, m, n) node, traced back through each tensor that is about as large as one matrix."""
    _, height, width = matrices.shape

    def is_opened(node: Node) -> bool:
        if node.kind in (Kind.VIEW, Kind.GATHER):  # a matrix may be joined from rows or blocks
            return node.size >= min(height, width)
        is_known = node.data in _SUPPORT if node.kind is Kind.ELEMENTWISE else node.kind in (Kind.SPARSE, Kind.SUM)
        return is_known and 2 * node.size >= height * width

    sources, nodes = [matrices.graph.number(0.0)], toposort([matrices], is_opened)
    uses = Counter(arg for node in nodes if is_opened(node) for arg in node.args)
    found: dict[Node, Indices] = {}

    def used(node: Node) -> Indices:
        """A node's addresses. They are dropped at their last use, as a loop may pass through very many nodes."""
        if node not in found:
            found[node] = _added(sources, node)
            if node.is_constant:
                found[node][node.tensor().cpu().numpy() == 0] = 0
        uses[node] -= 1
        return found[node] if uses[node] > 0 else found.pop(node)

    for node in filter(is_opened, nodes):
        found[node] = _through(node, [used(arg) for arg in node.args], sources)
    return Entries(sources, used(matrices))


def _added(sources: list[Node], node: Node) -> Indices:
    sources.append(node)
    return views.addresses(len(sources) - 1, node.shape)


def _through(node: Node, args: list[Indices], sources: list[Node]) -> Indices:
    """The addresses of a node's entries, from those of its arguments."""
    if node.kind in (Kind.VIEW, Kind.GATHER):
        return views.rearranged(node, args)
    if node.kind is not Kind.ELEMENTWISE:
        return _through_sums(node, args[0], sources)
    args = list(np.broadcast_arrays(*args))
    if node.data == "where" and node.args[0].is_constant:
        return np.where(args[0] != 0, args[1], args[2])
    if node.data == "add" and not np.logical_and(*args).any():  # such as a triangle and its mirror image
        return args[0] + args[1]
    support = _SUPPORT[node.data](*(arg != 0 for arg in args))
    if support.all():
        return _added(sources, node)
    result = np.zeros(node.shape, np.int64)
    if node.data in ("add", "sub"):  # what is not touched stays where it is, so a loop of `+=` takes linear time
        result[...], support = args[0], args[1] != 0
    if support.any():
        result[support] = _added(sources, call(node.data, *(views.gather(sources, arg[support]) for arg in args)))
    return result


def _through_sums(node: Node, arg: Indices, sources: list[Node]) -> Indices:
    places = np.nonzero(arg)
    if len(places[0]) == arg.size and node.kind is Kind.SUM:
        return _added(sources, node)
    if node.kind is Kind.SUM:
        targets = np.broadcast_to(np.arange(node.size).reshape(node.shape), arg.shape)[places]
        summands, factors = np.arange(len(targets)), np.ones(len(targets))
    else:
        matrix = node.data.tocsc()
        if np.diff(matrix.indptr)[places[0]].sum() > MOST_SUMMANDS:
            return _added(sources, node)
        terms = matrix[:, places[0]].tocoo()
        targets = terms.row.astype(np.int64) * node.shape[1] + places[1][terms.col]
        summands, factors = terms.col, terms.data
    result = np.zeros(node.size, np.int64)
    if len(targets):
        filled, rows = np.unique(targets, return_inverse=True)
        sums = sp.coo_array((factors, (rows, summands)), (len(filled), len(places[0])))
        result[filled] = _added(
            sources, algebra.sparse_product(sums, views.gather(sources, arg[places].astype(np.int64)[:, None]))
        )[:, 0]
    return result.reshape(node.shape)
