"""Turns a network that a Python loop calls on independent inputs into one call on a batch (automatic batching).

    [tanh(x @ W) for x in xs]    becomes    tanh(stack(xs) @ W), and a view of each row

A *family* is a tuple of nodes that do the same to different inputs, and becomes one node. Families start at matrix
products that share a matrix and have equally many products before them, so that none can depend on another. They grow
through each operation that is applied to all members alike.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Graph, Kind, Node, toposort

FEWEST_CALLS = 3  # batching two calls saves one, and adds a stack and two selections
# In multiplications. A graph with no larger product is left alone, as native code does those as fast one by one.
SMALLEST_PRODUCT = 1024
# In entries. Stacking larger constants, such as the three weights of attention, costs more than the calls it saves.
LARGEST_STACKED = 4096
# With this many vectors and multiplications, as in a convolution of an image, BLAS is at full speed already. Batching
# would only lose the shortcuts to PyTorch's kernels.
MANY_VECTORS, LARGE_PRODUCT = 64, 200_000

Family = tuple[Node, ...]


def batched(results: Sequence[Node]) -> list[Node]:
    """Nodes with the same values as `results`."""
    nodes = toposort(results)
    products = [node for node in nodes if node.kind is Kind.MATMUL]
    if all(_multiplications(node) < SMALLEST_PRODUCT for node in products):
        return list(results)
    depth: dict[Node, int] = {}
    for node in nodes:
        depth[node] = max((depth[arg] for arg in node.args), default=0) + (node.kind is Kind.MATMUL)
    rewriter = _Rewriter(nodes[0].graph, _families(nodes, _product_families(products, depth)))
    for node in sorted(nodes, key=depth.__getitem__):
        rewriter.rewrite(node)
    return [rewriter.of(node) for node in results]


def _multiplications(product: Node) -> int:
    return product.size * product.args[0].shape[-1]


def _product_families(products: Sequence[Node], depth: dict[Node, int]) -> list[Family]:
    """Products with the same shared matrix, shape and depth. The shared operand is the more widely used one."""
    uses = Counter(arg for node in products for arg in node.args)
    alike = defaultdict(list)
    for node in products:
        side = int(uses[node.args[1]] >= uses[node.args[0]])
        own = node.args[1 - side]
        is_large = own.shape[2 - side] >= MANY_VECTORS and _multiplications(node) >= LARGE_PRODUCT
        if not is_large and (not own.is_constant or own.size <= LARGEST_STACKED):
            alike[side, node.args[side], node.shape, node.active, depth[node]].append(node)
    return [tuple(members) for members in alike.values() if len(members) >= FEWEST_CALLS]


def _families(nodes: Sequence[Node], seeds: Sequence[Family]) -> list[Family]:
    """The seeds, and each family that has one user of every member of an earlier family."""
    users = defaultdict(list)
    for node in nodes:
        for arg in dict.fromkeys(node.args) if node.kind in (Kind.ELEMENTWISE, Kind.VIEW, Kind.SUM) else ():
            users[arg].append(node)
    families: list[Family] = []
    places: dict[Node, tuple[int, int]] = {}  # the family's number, and the place in it

    def add(family: Family) -> None:
        places.update({node: (len(families), position) for position, node in enumerate(family)})
        families.append(family)

    def signature(node: Node, position: int) -> Any:
        """What all members must have in common: for each argument its family, or else the argument itself."""
        args = [places[arg][0] if arg in places and places[arg][1] == position else arg for arg in node.args]
        return node.kind, node.data, node.shape, tuple(args)

    for seed in seeds:
        add(seed)
    for family in families:  # the list grows during this loop
        found: dict[Any, list[Node]] = defaultdict(list)
        for position, member in enumerate(family):
            for user in users[member]:
                if user not in places:
                    found[signature(user, position)].append(user)
        for (*_, args), members in found.items():
            sizes = {len(families[arg]) for arg in args if isinstance(arg, int)}
            if sizes == {len(set(members))} == {len(family)} and places.keys().isdisjoint(members):
                add(tuple(members))
    return families


class _Rewriter:
    def __init__(self, graph: Graph, families: Sequence[Family]) -> None:
        self._graph = graph
        self._places = {node: (family, position) for family in families for position, node in enumerate(family)}
        self._batches: dict[Node, Node] = {}  # by the family's first member, with the members along a first axis
        self._new: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        if node in self._places:
            family, position = self._places[node]
            return views.select(self._batches[family[0]], 0, position)
        return self._new.get(node, node)

    def rewrite(self, node: Node) -> None:
        """Make the node that stands for this one. A shortcut moves to it, with its operands rewritten too."""
        self._graph.line, shortcuts = node.line, self._graph.shortcuts
        if node not in shortcuts or node in self._places:
            self._rewrite(node)
            return
        for operand in shortcuts[node].operands:  # the results may need only the base of a view
            if operand.kind is Kind.VIEW and operand not in self._new:
                self._rewrite(operand)
        operands = tuple(map(self.of, shortcuts[node].operands))
        self._rewrite(node)
        if all(operand.order < self.of(node).order for operand in operands):
            shortcuts[self.of(node)] = shortcuts[node]._replace(operands=operands)

    def _rewrite(self, node: Node) -> None:
        if node in self._places:
            family = self._places[node][0]
            if family[0] not in self._batches:
                self._batches[family[0]] = self._batch(family)
        elif any(arg in self._places or arg in self._new for arg in node.args):
            args = tuple(map(self.of, node.args))
            if node.kind is Kind.VIEW:
                self._new[node] = views.view(args[0], node.shape, *node.data)
            else:
                self._new[node] = self._graph.node(node.kind, args, node.shape, node.data, key=node)

    def _stacked(self, nodes: Family) -> Node:
        if nodes[0] in self._places and self._places[nodes[0]][0] == nodes:
            return self._batches[nodes[0]]
        return views.stack([self.of(node) for node in nodes], 0)

    def _batch(self, family: Family) -> Node:
        first, count = family[0], len(family)
        columns = list(zip(*(node.args for node in family), strict=True))
        is_shared = [len(set(column)) == 1 for column in columns]
        args = [self.of(c[0]) if shared else self._stacked(c) for c, shared in zip(columns, is_shared, strict=True)]
        if first.kind is Kind.VIEW:
            steps, offset = first.data
            return views.view(args[0], (count, *first.shape), (first.args[0].size, *steps), offset)
        if first.kind is Kind.SUM:
            return algebra.sum_over(args[0], [axis + 1 for axis in first.data])
        if first.kind is Kind.MATMUL:
            if is_shared[1]:
                return _stack_times(*args)
            transposed = _stack_times(views.permute(args[1], (0, 1, 3, 2)), views.permute(args[0], (0, 2, 1)))
            return views.permute(transposed, (0, 1, 3, 2))
        for k, own in enumerate(first.args):
            if not is_shared[k]:
                args[k] = views.reshape(args[k], (count, *[1] * (first.ndim - own.ndim), *own.shape))
        return self._graph.elementwise(first.data, args)


def _stack_times(stacked: Node, matrix: Node) -> Node:
    """Each of a stack of (batch, m, k) operands times the one (batch, k, n) operand."""
    count, batch, m, k = stacked.shape
    rows = views.reshape(views.permute(stacked, (1, 0, 2, 3)), (batch, count * m, k))
    product = views.reshape(algebra.matrix_product(rows, matrix), (batch, count, m, matrix.shape[-1]))
    return views.permute(product, (1, 0, 2, 3))
