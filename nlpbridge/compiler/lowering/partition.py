"""Decides which parts of a graph run as dense stages on whole tensors; the rest becomes native kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nlpbridge.compiler.ir.graph import Kind, Node, toposort

LEAVES = (Kind.VARIABLE, Kind.PARAM, Kind.CONSTANT)

# Above this many multiplications, BLAS repays the overhead of calling PyTorch.
LARGEST_INLINED_PRODUCT = 16_384
# The scalar operations that native kernels may take on in all; each needs about 50 bytes to set up.
SCALAR_BUDGET = 20_000_000
# A tensor this wide stays in the stage that made it, since handing it over means handing over its Jacobian.
WIDE = 48
# But a moderate one leaves after this many operations, so that a long loop after a stage is native.
MODERATE, REACH = 4096, 32


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes of one stage. Its `inputs` are computed outside, and its `outputs` are used outside."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]


def region_of(nodes: list[Node], outputs: Sequence[Node]) -> Region:
    inside = set(nodes)
    inputs = {arg: None for node in nodes for arg in node.args if arg not in inside and not arg.is_constant}
    return Region(nodes, list(inputs), list(dict.fromkeys(outputs)))


def scalar_cost(node: Node) -> int:
    """About how many scalar operations the node is."""
    if node.kind is Kind.MATMUL:
        return 2 * node.size * node.args[0].shape[-1]
    if node.kind is Kind.SPARSE:
        return 2 * node.data.nnz * node.shape[1]
    if node.kind is Kind.SUM:
        return node.args[0].size
    return node.size if node.kind in (Kind.ELEMENTWISE, Kind.CUMSUM) else 0


def partition(results: Sequence[Node], given: Sequence[Region]) -> list[Node | Region]:
    """The native nodes and the regions that compute `results`, in an order that they can run in.

    The `given` regions read only leaves, and only results read them.
    """
    provided = {node for region in given for node in region.outputs}
    nodes = [node for node in toposort(results, lambda node: node not in provided) if node not in provided]
    heavy = _heavy(nodes)
    if not heavy:
        return [*given, *nodes]
    users: dict[Node, list[Node | None]] = defaultdict(list, {node: [None] for node in results})
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    dense = _with_wide_results(nodes, heavy, users)
    _add_wide_arguments(nodes, dense, users)
    return [*given, *_in_stages(nodes, dense, users)]


def _heavy(nodes: list[Node]) -> set[Node]:
    heavy = {node for node in nodes if node.kind is Kind.OPAQUE}
    heavy |= _fanning_out(nodes, heavy)
    heavy |= {node for node in nodes if node.kind is Kind.MATMUL and scalar_cost(node) > 2 * LARGEST_INLINED_PRODUCT}
    costs = np.sort([scalar_cost(node) for node in nodes if node.shape and node not in heavy])
    too_many = np.cumsum(costs) > SCALAR_BUDGET
    if too_many.any():
        least = max(costs[too_many.argmax()], MODERATE)
        heavy |= {node for node in nodes if scalar_cost(node) >= least}
    return heavy


def _fanning_out(nodes: list[Node], opaque: set[Node]) -> set[Node]:
    """What makes a wide block for an opaque node out of fewer numbers, as a kernel matrix is made of a few.

    A stage's derivatives are dense in such a block, so it has to start from those numbers.
    """
    blocks = [node.args[0] for node in opaque if node.active and node.args[0].shape[1] >= WIDE]
    if not blocks:
        return set()
    variables: dict[Node, frozenset[Node]] = {}
    freedom: dict[Node, int] = {}  # at most this many numbers determine the node's derivatives
    for node in nodes:
        args = [arg for arg in node.args if arg in variables]
        if node.active:
            variables[node] = frozenset().union(*map(variables.__getitem__, args)) if args else frozenset([node])
            through_args = sum(freedom[arg] for arg in args) if args else node.size
            freedom[node] = min(node.size, through_args, sum(leaf.size for leaf in variables[node]))

    def is_redundant(node: Node) -> bool:
        return node.active and node.size >= WIDE and freedom[node] < node.size

    roots = [block for block in blocks if freedom[block] < block.shape[1]]
    return {node for node in toposort(roots, is_redundant) if is_redundant(node)}


def _with_wide_results(nodes: list[Node], heavy: set[Node], users: dict[Node, list[Node | None]]) -> set[Node]:
    distance = dict.fromkeys(heavy, 0)
    for node in nodes:
        wide = [arg for arg in node.args if arg in distance and arg.size >= WIDE]
        if node in heavy or not wide:
            continue
        steps = 1 + min(distance[arg] for arg in wide)
        if node.kind is Kind.GATHER:
            # Joining unlike tensors would pad every entry's derivatives to the longest.
            stays = sum(arg.size for arg in node.args if arg.active and arg not in distance) <= sum(
                a.size for a in wide
            )
        elif node.kind is Kind.VIEW:
            stays = node.size >= WIDE or len(users[wide[0]]) <= 8
        else:
            stays = node.kind is not Kind.SPARSE
        if stays and (steps <= REACH or max(arg.size for arg in wide) > MODERATE):
            distance[node] = steps
    return set(distance)


def _add_wide_arguments(nodes: list[Node], dense: set[Node], users: dict[Node, list[Node | None]]) -> None:
    """Take in the layers before a large product, so that the stage starts where the network is narrow."""
    distance = {node: 0 for node in dense if node.kind is not Kind.OPAQUE}
    for node in reversed(nodes):
        if node in dense or node.kind in LEAVES or node.kind is Kind.SPARSE or node.size < WIDE:
            continue
        narrows = node.kind in (Kind.VIEW, Kind.GATHER) and sum(arg.size for arg in node.args) > 2 * node.size
        if not narrows and len(node.args) <= 8 and all(user in distance for user in users[node]):
            steps = 1 + max(distance[user] for user in users[node] if user is not None)
            if steps <= REACH:
                distance[node] = steps
                dense.add(node)


def _in_stages(nodes: list[Node], dense: set[Node], users: dict[Node, list[Node | None]]) -> list[Node | Region]:
    """Connected dense nodes form a region, unless native work lies between them."""
    level: dict[Node, int] = {}
    leader = {node: node for node in dense}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in nodes:
        level[node] = max((level.get(arg, 0) + (node in dense and arg not in dense) for arg in node.args), default=0)
        if node in dense:
            for arg in node.args:
                if arg in dense and level[arg] == level[node]:
                    leader[find(arg)] = find(node)

    members = defaultdict(list)
    for node in nodes:
        if node in dense:
            members[find(node)].append(node)
    steps: list[tuple[int, Node | Region]] = [(2 * level[node] + 1, node) for node in nodes if node not in dense]
    for first, group in members.items():
        inside = set(group)
        outputs = [node for node in group if any(user not in inside for user in users[node])]
        steps.append((2 * level[first], region_of(group, outputs)))
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]
