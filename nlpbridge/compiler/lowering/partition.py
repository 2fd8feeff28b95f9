"""Decides which parts of a graph run as dense stages on whole tensors; the rest becomes native kernels.

In `(net(x) - target).square().sum() + x.sin().sum()`, the network's large matrix products must go to BLAS. The method
is region growing: each such *heavy* node takes in its wide neighbours, so that the stage begins and ends where tensors
are narrow, since the chain rule needs a Jacobian block at that border. `x.sin().sum()` stays native.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.reporting import shortened
from nlpbridge.errors import counted

logger = logging.getLogger(__name__)

LEAVES = (Kind.VARIABLE, Kind.PARAM, Kind.CONSTANT)

# Above this many multiplications, BLAS repays the overhead of calling PyTorch.
LARGEST_INLINED_PRODUCT = 16_384
# The scalar operations that native kernels may take on in all; each needs about 50 bytes to set up, so 1 GB.
SCALAR_BUDGET = 20_000_000
# With this many entries a tensor is wide, like a hidden layer and unlike a network's input. It stays in the stage that
# made it, since handing it over means handing over its Jacobian.
WIDE = 48
# A wide tensor of up to MODERATE entries leaves its stage after REACH operations. That is enough for the activations
# and normalisations between two products, yet keeps a long loop after a stage native, where an operation costs far
# less.
MODERATE, REACH = 4096, 32
# More slices or joined pieces than this suggest a Python loop over entries, which costs a stage one call for each.
FEW_PIECES = 8


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes of one stage. Its `inputs` are computed outside, and its `outputs` are used outside."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]

    def __repr__(self) -> str:
        operations = dict.fromkeys(node.operation for node in self.nodes or self.outputs)
        return shortened(f"{counted(len(self.nodes or self.outputs), 'node')} ({', '.join(operations)})")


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
    """The nodes that cannot or should not be expanded into scalars. Each stage grows from one of them."""
    heavy: set[Node] = set()

    def add(found: set[Node], reason: str) -> None:
        if logger.isEnabledFor(logging.DEBUG) and (new := found - heavy):
            first = min(new, key=lambda node: node.order)
            which = f"{counted(len(new), 'node')}, from {first.operation} at {first.line}"
            logger.debug("slower route: a dense stage for %s: %s", which, reason)
        heavy.update(found)

    add({node for node in nodes if node.kind is Kind.OPAQUE}, "the operation has no rule")
    add(_fanning_out(nodes, heavy), "a few numbers are spread into the wide input of an operation without a rule")
    large = {node for node in nodes if node.kind is Kind.MATMUL and scalar_cost(node) > 2 * LARGEST_INLINED_PRODUCT}
    add(large, "the matrix product is too large to expand into scalars")
    costs = np.sort([scalar_cost(node) for node in nodes if node.shape and node not in heavy])
    too_many = np.cumsum(costs) > SCALAR_BUDGET
    if too_many.any():
        least = max(costs[too_many.argmax()], MODERATE)
        add({node for node in nodes if scalar_cost(node) >= least}, "the problem is over the budget of scalars")
    return heavy


def _fanning_out(nodes: list[Node], opaque: set[Node]) -> set[Node]:
    """The nodes that spread a few numbers into the wide input of an opaque node.

    An example is the covariance matrix that three hyperparameters determine, on its way to a Cholesky factorisation.
    A stage's Hessian is dense in its inputs, so the stage must start from the three numbers and not from the matrix.
    """
    blocks = [node.args[0] for node in opaque if node.active and node.args[0].shape[1] >= WIDE]
    if not blocks:
        return set()
    variables: dict[Node, frozenset[Node]] = {}
    rank_bound: dict[Node, int] = {}  # on the rank of the node's Jacobian
    for node in nodes:
        args = [arg for arg in node.args if arg in variables]
        if node.active:
            variables[node] = frozenset().union(*map(variables.__getitem__, args)) if args else frozenset([node])
            through_args = sum(rank_bound[arg] for arg in args) if args else node.size
            rank_bound[node] = min(node.size, through_args, sum(leaf.size for leaf in variables[node]))

    def is_redundant(node: Node) -> bool:
        return node.active and node.size >= WIDE and rank_bound[node] < node.size

    roots = [block for block in blocks if rank_bound[block] < block.shape[1]]
    return {node for node in toposort(roots, is_redundant) if is_redundant(node)}


def _with_wide_results(nodes: list[Node], heavy: set[Node], users: dict[Node, list[Node | None]]) -> set[Node]:
    """The heavy nodes, and the operations after them for as long as their operands are wide."""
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
            stays = node.size >= WIDE or len(users[wide[0]]) <= FEW_PIECES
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
        if not narrows and len(node.args) <= FEW_PIECES and all(user in distance for user in users[node]):
            steps = 1 + max(distance[user] for user in users[node] if user is not None)
            if steps <= REACH:
                distance[node] = steps
                dense.add(node)


def _in_stages(nodes: list[Node], dense: set[Node], users: dict[Node, list[Node | None]]) -> list[Node | Region]:
    """Make a region of each set of connected dense nodes (union-find), and order regions and native nodes.

    A node's level rises wherever a native result enters a dense node. Only nodes of one level are joined, since a
    stage runs in one piece and cannot wait for native work that needs its own results.
    """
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
    for first, connected in members.items():
        inside = set(connected)
        outputs = [node for node in connected if any(user not in inside for user in users[node])]
        steps.append((2 * level[first], region_of(connected, outputs)))
    return [step for _, step in sorted(steps, key=lambda pair: pair[0])]
