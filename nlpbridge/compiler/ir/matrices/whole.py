"""Linear algebra on whole tensors, for matrices that are large and full, or on a device. It runs in a dense stage.

Every node on a matrix A reads the one node `stop_gradient(A)`, which stands for its factorisation. That joins them into
one stage, and there they share the factors (stages/dense/matrix_rules.py).
"""

from __future__ import annotations

import torch

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Factoring, Kind, Node, Shape
from nlpbridge.compiler.ir.symbolic import call


def solution(matrices: Node, right: Node) -> Node:
    """For (batch, n, n) matrices and (batch, n, k) right sides."""
    if not matrices.is_constant:
        return _by_lu(Kind.SOLVE, matrices, right.shape, matrices, right)
    exchanges, *triangles = torch.linalg.lu(matrices.data)  # now, and not at each point
    lower, upper = map(matrices.graph.constant, triangles)
    order = exchanges.argmax(1, keepdim=True).mT.expand(right.shape).cpu()
    right = views.gather([right], torch.from_numpy(views.addresses(0, right.shape)).gather(1, order).numpy())
    return substitution(upper, substitution(lower, right, upper=False), upper=True)


def substitution(triangles: Node, right: Node, upper: bool) -> Node:
    """Like `solution`. The other triangle must hold zeros."""
    data = Factoring("upper" if upper else "lower")
    return right.graph.node(Kind.SOLVE, (_factors(triangles), triangles, right), right.shape, data)


def info(matrices: Node) -> Node:
    if matrices.is_constant:
        return matrices.graph.constant(torch.linalg.lu_factor_ex(matrices.data).info)
    return _by_lu(Kind.INFO, matrices, _one_each(matrices))


def determinant(matrices: Node) -> Node:
    return _by_lu(Kind.DET, _upright(matrices), _one_each(matrices), _upright(matrices))


def slogdet(matrices: Node) -> tuple[Node, Node]:
    matrices, shape = _upright(matrices), _one_each(matrices)
    return _by_lu(Kind.SIGN, matrices, shape), _by_lu(Kind.LOGDET, matrices, shape, matrices)


def cholesky(matrices: Node) -> tuple[Node, Node]:
    """The lower factor, from the lower triangle; and the order of the first minor that is not definite, or 0."""
    graph, fixed, data = matrices.graph, _factors(matrices), Factoring("cholesky")
    factor = graph.node(Kind.CHOLESKY, (fixed, matrices), matrices.shape, data)
    return factor, graph.node(Kind.INFO, (fixed,), _one_each(matrices), data)


def definite_solution(lower: Node, symmetric: Node, right: Node) -> Node:
    """Like `solution`, by the factors of `cholesky(lower)`. `symmetric` mirrors the lower triangle of `lower`."""
    return right.graph.node(Kind.SOLVE, (_factors(lower), symmetric, right), right.shape, Factoring("cholesky"))


def _factors(matrices: Node) -> Node:
    return matrices if matrices.is_constant else call("stop_gradient", matrices)


def _one_each(matrices: Node) -> Shape:
    return matrices.shape[0], 1, 1


def _upright(matrices: Node) -> Node:
    """The matrices with any transpose undone, so that A and Aᵀ share their factors."""
    is_turned = matrices.kind is Kind.VIEW and matrices.data.steps[1] < matrices.data.steps[2]
    return views.transpose(matrices) if is_turned else matrices


def _by_lu(kind: Kind, matrices: Node, shape: Shape, *args: Node) -> Node:
    factorised = _upright(matrices)
    data = Factoring("lu", transposed=factorised is not matrices)
    return matrices.graph.node(kind, (_factors(factorised), *args), shape, data)
