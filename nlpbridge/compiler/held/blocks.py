"""The blocks into which a map from a vector to itself falls, proven from its recording.

Each entry of each tensor gets a label: one entry of the input that it has a derivative by, or NONE. Where two labels
meet in an operation, their blocks are joined.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import FACTORED, Kind, Node, toposort
from nlpbridge.nlp import Indices

NONE = -1


def independent_blocks(result: Node) -> Indices:
    """The block of each entry of the first variable. No entry of `result` has a derivative by another block's."""
    blocks = _Blocks(result.size)
    labels: dict[Node, Indices] = {}
    for node in toposort([result], lambda node: node.active):
        if node.kind is Kind.VARIABLE and not node.data:
            labels[node] = np.arange(node.size)
        elif node.active and node.args:
            labels[node] = _labels(node, [labels[arg] for arg in node.args], blocks)
        else:
            labels[node] = np.broadcast_to(NONE, node.shape)
        if blocks.count == 1:
            return blocks.of_entry
    blocks.joined(labels[result], np.arange(result.size))
    return blocks.of_entry


class _Blocks:
    def __init__(self, size: int) -> None:
        self.count, self.of_entry = size, np.arange(size)

    def joined(self, a: Indices, b: Indices) -> Indices:
        """The labels of entries that depend on both of these."""
        a, b = np.broadcast_arrays(a, b)
        meet = (a != b) & (a != NONE) & (b != NONE)
        first, second = self.of_entry[a[meet]], self.of_entry[b[meet]]
        if (first != second).any():
            edges = sp.coo_array((np.ones(len(first), bool), (first, second)), (self.count, self.count))
            self.count, merged = connected_components(edges, directed=False)
            self.of_entry = merged[self.of_entry]
        return np.maximum(a, b)

    def along(self, labels: Indices, axes: int | tuple[int, ...] | None) -> Indices:
        """The labels of entries that depend on all along these axes, which stay with length 1."""
        found = labels.max(axes, keepdims=True, initial=NONE)
        self.joined(labels, found)
        return found


def _labels(node: Node, args: list[Indices], blocks: _Blocks) -> Indices:
    if node.kind in (Kind.VIEW, Kind.GATHER):
        return views.rearranged(node, args)
    if node.kind is Kind.SPARSE:
        entries, found = node.data.tocoo(), np.full(node.shape, NONE)
        np.maximum.at(found, entries.row, args[0][entries.col])
        blocks.joined(found[entries.row], args[0][entries.col])
        return found
    if node.kind is Kind.ELEMENTWISE:
        parts = args
    elif node.kind is Kind.SUM:
        parts = [blocks.along(args[0], node.data)]
    elif node.kind in (Kind.CUMSUM, Kind.OPAQUE) and not any(arg.active for arg in node.args[1:]):
        parts = [blocks.along(args[0], -1)]
    elif node.kind is Kind.MATMUL:
        parts = [blocks.along(args[0], 2), blocks.along(args[1], 1)]
    elif node.kind in FACTORED:
        parts = [blocks.along(arg, (1, 2)) for arg in args]
    else:
        parts = [blocks.along(arg, None).reshape(()) for arg in args]
    found = parts[0]
    for part in parts[1:]:
        found = blocks.joined(found, part)
    return np.broadcast_to(found, node.shape)
