"""Estimates from shapes alone: what a node costs, and how large or curved its derivatives can be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nlpbridge.compiler.ir.graph import FACTORED, Kind, Node

BLAS_GAIN = 16  # how many of a large product's operations take the time of one other
_BY_BLAS = FACTORED | {Kind.MATMUL}
_PIECEWISE_LINEAR = frozenset({"add", "sub", "relu", "maximum", "minimum", "where", "mask", "abs"})


def scalar_cost(node: Node) -> int:
    """About how many scalar operations the node is."""
    if node.kind is Kind.MATMUL:
        return 2 * node.size * node.args[0].shape[-1]
    if node.kind is Kind.SOLVE:
        return 2 * node.size * node.shape[1]
    if node.kind in (Kind.CHOLESKY, Kind.DET, Kind.LOGDET):
        return 2 * node.args[0].size * node.args[0].shape[-1]
    if node.kind is Kind.SPARSE:
        return 2 * node.data.nnz * node.shape[1]
    if node.kind is Kind.SUM:
        return node.args[0].size
    return node.size if node.kind in (Kind.ELEMENTWISE, Kind.CUMSUM) else 0


def pass_cost(nodes: Iterable[Node]) -> int:
    """The cost of one forward or backward pass over these nodes of a stage, in scalar operations."""
    return sum(scalar_cost(node) // (BLAS_GAIN if node.kind in _BY_BLAS else 1) for node in nodes)


def rank_bounds(nodes: Sequence[Node]) -> dict[Node, int]:
    """For each active node, a bound on the rank of its Jacobian."""
    variables: dict[Node, frozenset[Node]] = {}
    found: dict[Node, int] = {}
    for node in nodes:
        args = [arg for arg in node.args if arg in variables]
        if node.active:
            variables[node] = frozenset().union(*map(variables.__getitem__, args)) if args else frozenset([node])
            through_args = sum(found[arg] for arg in args) if args else node.size
            found[node] = min(node.size, through_args, sum(leaf.size for leaf in variables[node]))
    return found


def is_curved(node: Node) -> bool:
    """Whether it may have a second derivative."""
    if node.active and node.kind in FACTORED:
        return node.args[1].active
    if not node.active or node.kind not in (Kind.ELEMENTWISE, Kind.MATMUL, Kind.OPAQUE):
        return False
    if node.kind is Kind.OPAQUE:
        return node.data.curved
    if node.kind is Kind.MATMUL or node.data == "mul":
        return all(arg.active for arg in node.args)
    return node.args[1].active if node.data == "div" else node.data not in _PIECEWISE_LINEAR
