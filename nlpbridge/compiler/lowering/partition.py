"""Decides which parts of a graph run as dense stages on whole tensors; the rest becomes native kernels.

In `(net(x) - target).square().sum() + x.sin().sum()`, the network's large matrix products must go to BLAS. The method
is region growing: each such *heavy* node takes in its wide neighbours, so that the stage begins and ends where tensors
are narrow, since the chain rule needs a Jacobian block at that border. `x.sin().sum()` stays native.

A narrow node is faster in native code, but it joins a stage where the cut that it would make costs more than its calls:

    a wide tensor would cross too    h - h.mean(-1), as in a normalisation layer or around a residual block
    it saves backward passes         logits[3] - logits[5], as a constraint on a large network
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nlpbridge.compiler.ir.graph import FACTORED, Kind, Node, toposort
from nlpbridge.compiler.ir.held import Held
from nlpbridge.compiler.ir.reporting import shortened
from nlpbridge.compiler.lowering.costs import is_curved, pass_cost, rank_bounds, scalar_cost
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
# and normalisations between two products, yet keeps a long loop after a stage native, which is far faster.
MODERATE, REACH = 4096, 32
# More slices or joined pieces than this suggest a Python loop over entries, which costs a stage one call for each.
FEW_PIECES = 8
# Costs, in scalar operations of native code: a stage's calls for one node, and the fixed cost of one more stage.
NODE_COST, STAGE_COST = 2000, 20_000
# A dense Hessian in more variables than this is never built.
MOST_FOR_A_DENSE_HESSIAN = 9000

Users = dict[Node, list[Node | None]]  # None stands for whoever takes the results


@dataclass(frozen=True, eq=False)
class Region:
    """The nodes of one stage. Its `inputs` are computed outside, and its `outputs` are used outside."""

    nodes: list[Node]
    inputs: list[Node]
    outputs: list[Node]

    @property
    def is_held(self) -> bool:
        """Whether it is one operation that holds a function, which a native driver runs."""
        return len(self.nodes) == 1 and isinstance(self.nodes[0].data, Held)

    def __repr__(self) -> str:
        operations = dict.fromkeys(node.operation for node in self.nodes or self.outputs)
        return shortened(f"{counted(len(self.nodes or self.outputs), 'node')} ({', '.join(operations)})")


def region_of(nodes: list[Node], outputs: Sequence[Node]) -> Region:
    inside = set(nodes)
    inputs = {arg: None for node in nodes for arg in node.args if arg not in inside and not arg.is_constant}
    return Region(nodes, list(inputs), list(dict.fromkeys(outputs)))


def partition(results: Sequence[Node], given: Sequence[Region]) -> list[Node | Region]:
    """The native nodes and the regions that compute `results`, in an order that they can run in.

    The `given` regions read only leaves, and only results read them.
    """
    provided = {node for region in given for node in region.outputs}
    nodes = [node for node in toposort(results, lambda node: node not in provided) if node not in provided]
    heavy = _heavy(nodes)
    if not heavy:
        return [*given, *nodes]
    users: Users = defaultdict(list, {node: [None] for node in results})
    for node in nodes:
        for arg in node.args:
            users[arg].append(node)
    dense = _with_wide_results(nodes, heavy, users)
    _add_detours(nodes, dense)
    _add_wide_arguments(nodes, dense, users)
    _add_narrowing_tail(nodes, dense, users, results[1:])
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
    factored = {node for node in nodes if node.kind in FACTORED}
    add(factored | {node.args[0] for node in factored if node.args[0].args}, "a whole matrix is factorised")
    add(_fanning_out(nodes), "a few numbers are spread into the wide input of such an operation")
    large = {node for node in nodes if node.kind is Kind.MATMUL and scalar_cost(node) > 2 * LARGEST_INLINED_PRODUCT}
    add(large, "the matrix product is too large to expand into scalars")
    costs = np.sort([scalar_cost(node) for node in nodes if node.shape and node not in heavy])
    too_many = np.cumsum(costs) > SCALAR_BUDGET
    if too_many.any():
        least = max(costs[too_many.argmax()], MODERATE)
        add({node for node in nodes if scalar_cost(node) >= least}, "the problem is over the budget of scalars")
    return heavy


def _fanning_out(nodes: list[Node]) -> set[Node]:
    """The nodes that spread a few numbers into the wide input of an opaque node or a factorisation.

    An example is the covariance matrix that three hyperparameters determine, on its way to a Cholesky factorisation.
    A stage's Hessian is dense in its inputs, so the stage must start from the three numbers and not from the matrix.
    """
    blocks = [node.args[0] for node in nodes if node.active and node.kind is Kind.OPAQUE]
    blocks += [node.args[1] for node in nodes if node.active and node.kind in FACTORED]
    blocks = [block for block in blocks if block.active and block.size >= WIDE * block.shape[0]]
    if not blocks:
        return set()
    rank_bound = rank_bounds(nodes)

    def is_redundant(node: Node) -> bool:
        return node.active and node.size >= WIDE and rank_bound[node] < node.size

    roots = [block for block in blocks if rank_bound[block] * block.shape[0] < block.size]
    return {node for node in toposort(roots, is_redundant) if is_redundant(node)}


def _with_wide_results(nodes: list[Node], heavy: set[Node], users: Users) -> set[Node]:
    """The heavy nodes, and the operations after them for as long as their operands are wide."""
    distance = dict.fromkeys(heavy, 0)
    for node in nodes:
        wide = [arg for arg in node.args if arg in distance and arg.size >= WIDE]
        if node in heavy or not wide:
            continue
        steps = 1 + min(distance[arg] for arg in wide)
        if node.kind is Kind.GATHER:
            # A stage pads every entry's derivatives to the longest, so it takes in few entries from outside.
            from_outside = sum(arg.size for arg in node.args if arg.active and arg not in distance)
            stays = from_outside <= sum(arg.size for arg in wide)
        elif node.kind is Kind.VIEW:
            stays = node.size >= WIDE or len(users[wide[0]]) <= FEW_PIECES
        else:
            stays = node.kind is not Kind.SPARSE
        if stays and (steps <= REACH or max(arg.size for arg in wide) > MODERATE):
            distance[node] = steps
    return set(distance)


def _cheaper_than_a_cut(wide: Node, found: Iterable[Node], dense: set[Node]) -> list[Node] | None:
    """The native nodes among `found`; None if running them in a stage costs more than splitting it at `wide`.

    After a split, the second stage needs a tangent direction for each entry along an axis of `wide`. Each direction
    goes through at least one product, and the chain rule reads and writes it a few times.
    """
    budget, native = STAGE_COST + max(wide.shape) * (NODE_COST + 4 * wide.size), []
    for node in found:
        if node not in dense:
            native.append(node)
            budget -= NODE_COST if node.size < WIDE and node.kind is not Kind.VIEW else NODE_COST // 10
            if budget < 0:
                return None
    return native


def _walk(first: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterable[Node]:
    seen = dict.fromkeys(first)
    waiting = list(seen)
    while waiting:
        yield (node := waiting.pop())
        waiting += (new := [other for other in dict.fromkeys(neighbours(node)) if other not in seen])
        seen.update(dict.fromkeys(new))


def _level(node: Node, level: dict[Node, int], dense: set[Node]) -> int:
    """A node's level rises wherever a native result enters a dense node, as a stage cannot pause for native work."""
    return max((level.get(arg, 0) + (node in dense and arg not in dense) for arg in node.args), default=0)


def _add_detours(nodes: list[Node], dense: set[Node]) -> None:
    """Take in the native nodes that would split a stage while one of its wide tensors is still needed."""
    level: dict[Node, int] = {}
    for node in nodes:
        level[node] = _level(node, level, dense)
        crossing = [arg for arg in node.args if arg in dense and arg.size >= WIDE and level[arg] < level[node]]
        if node not in dense or not crossing:
            continue
        wide = max(crossing, key=lambda arg: arg.size)

        def since(node: Node, first: int = level[wide]) -> list[Node]:
            """The arguments that come no sooner than the wide tensor's stage ends."""
            return [arg for arg in node.args if level.get(arg, 0) >= first + (arg in dense)]

        if (native := _cheaper_than_a_cut(wide, _walk([node], since), dense)) is not None:
            between = sorted(_walk([node], since), key=lambda node: node.order)
            dense.update(native)
            for other in between:
                level[other] = _level(other, level, dense)


def _add_wide_arguments(nodes: list[Node], dense: set[Node], users: Users) -> None:
    """Take in the layers before a large product, so that the stage starts where the network is narrow."""
    distance = {node: 0 for node in dense if node.kind is not Kind.OPAQUE}

    def onward(node: Node) -> list[Node]:
        return [] if node in dense else [user for user in users[node] if user is not None]

    for node in reversed(nodes):
        if node in dense or node.kind in LEAVES or node.kind is Kind.SPARSE or node.size < WIDE:
            continue
        narrows = node.kind in (Kind.VIEW, Kind.GATHER) and sum(arg.size for arg in node.args) > 2 * node.size
        steps = 1 + max((distance[user] for user in users[node] if user in distance), default=REACH)
        if narrows or len(node.args) > FEW_PIECES or steps > REACH:
            continue
        # Its other users come too, if all that they compute goes into a stage anyway.
        native = _cheaper_than_a_cut(node, _walk([node], onward), dense)
        if native is None or any(None in users[other] for other in native):
            continue
        if all(user in distance or user not in dense for other in native for user in onward(other)):
            distance.update(dict.fromkeys(native, steps))
            dense.update(native)


def _add_narrowing_tail(nodes: list[Node], dense: set[Node], users: Users, constraints: Sequence[Node]) -> None:
    """Take in the first narrow nodes after the stages, if that leaves fewer outputs: each costs the Jacobian a pass.

    Curved nodes stay out of a piecewise linear stage, whose Hessian would then take a pass for each input.
    """
    one_pass = pass_cost(dense)
    if one_pass < STAGE_COST:
        return
    variables = sum(node.size for node in nodes if node.kind is Kind.VARIABLE)
    may_curve = variables > MOST_FOR_A_DENSE_HESSIAN or any(map(is_curved, dense))
    wanted = set(toposort(constraints, lambda node: node not in dense))
    readers = {node: sum(user is None or user in wanted for user in users[node]) for node in wanted}
    inside = set(dense)
    later: set[Node] = set()  # the native nodes that wait for a stage
    tail: list[Node] = []  # the candidates, in order
    cost, best = 0, (0, 0)  # what taking them all would add; and the least such cost so far, with that tail's length
    for node in nodes:
        if node in dense or not any(arg in inside or arg in later for arg in node.args):
            continue
        is_narrow = node.size < WIDE and all(arg in inside or arg.size < WIDE for arg in node.args)
        if (
            node not in wanted
            or not is_narrow
            or not later.isdisjoint(node.args)
            or (is_curved(node) and not may_curve)
        ):
            later.add(node)
            continue
        cost += NODE_COST + one_pass * node.size * node.active
        for arg in node.args:  # one that nothing outside reads any more stops being an output
            readers[arg] -= 1
            cost -= one_pass * arg.size * (arg in inside and arg.active and not readers[arg])
        inside.add(node)
        tail.append(node)
        best = min(best, (cost, len(tail)))
    dense.update(tail[: best[1]])


def _in_stages(nodes: list[Node], dense: set[Node], users: Users) -> list[Node | Region]:
    """Make a region of each set of connected dense nodes (union-find), and order regions and native nodes.

    Only nodes of one level are joined, since a stage runs in one piece.
    """
    level: dict[Node, int] = {}
    leader = {node: node for node in dense}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            leader[node] = leader[leader[node]]
            node = leader[node]
        return node

    for node in nodes:
        level[node] = _level(node, level, dense)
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
