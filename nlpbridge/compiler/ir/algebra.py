"""Nodes that combine entries: sums, folds, matrix products and operations without a rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node, Opaque, Shape, on_one_device
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.nlp import Indices

# A constant matrix is treated as sparse below this share of non-zeros; above it, a dense BLAS product is the faster.
SPARSE_DENSITY = 0.1
# In a product with a single vector BLAS gains little, so almost any zeros are worth keeping out of the patterns.
SPARSE_DENSITY_FOR_A_VECTOR = 0.95
# But a sparse product is expanded at two scalars per non-zero. This keeps one to a twentieth of SCALAR_BUDGET.
MODERATE_NONZEROS = 500_000


def kept_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def sum_over(node: Node, axes: Sequence[int]) -> Node:
    """The sum over `axes`, which stay with length 1."""
    axes = tuple(sorted(axis for axis in axes if node.shape[axis] != 1))
    if not axes:
        return node
    if node.is_constant:
        return node.graph.constant(node.tensor().sum(axes, keepdim=True))
    return node.graph.node(Kind.SUM, (node,), kept_shape(node.shape, axes), axes)


def fold(operator: str, node: Node, axes: Sequence[int]) -> Node:
    """An associative, commutative operator applied over `axes`, which stay with length 1.

    It combines halves, so the graph grows with the logarithm of the length.
    """
    shape = kept_shape(node.shape, axes)
    length = math.prod(node.shape[axis] for axis in axes)
    rest = views.reshape(views.move_last(node, axes), (math.prod(shape), length))
    odd_ones = []
    while length > 1:
        if length % 2:
            odd_ones.append(views.narrow(rest, 1, length - 1, 1))
        length //= 2
        rest = call(operator, views.narrow(rest, 1, 0, length), views.narrow(rest, 1, length, length))
    for odd in odd_ones:
        rest = call(operator, rest, odd)
    return views.reshape(rest, shape)


def fold_groups(operator: str, values: Node, groups: Indices) -> Node:
    """Like `fold`, for each group of a vector's entries, in ascending order. Each round combines them in pairs."""
    order = np.argsort(groups, kind="stable")
    sources, picked, groups = [values], order.astype(np.int64), groups[order]
    while (has_next := groups[:-1] == groups[1:]).any():
        is_even = (np.arange(len(groups)) - np.searchsorted(groups, groups)) % 2 == 0
        firsts = np.flatnonzero(is_even[:-1] & has_next)
        sources.append(call(operator, *(views.gather(sources, picked[at]) for at in (firsts, firsts + 1))))
        picked[firsts] = views.addresses(len(sources) - 1, firsts.shape)
        picked, groups = picked[is_even], groups[is_even]
    return views.gather(sources, picked)


def cumulative_sum(node: Node) -> Node:
    """Along the last axis."""
    if node.is_constant:
        return node.graph.constant(node.tensor().cumsum(-1))
    return node.graph.node(Kind.CUMSUM, (node,), node.shape) if node.shape else node


def sparse_product(matrix: Any, node: Node) -> Node:
    """A SciPy sparse matrix times a two-dimensional node."""
    matrix = sp.csr_array(matrix, dtype=np.float64, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if node.is_constant:
        return node.graph.constant(torch.from_numpy(matrix @ node.tensor().cpu().numpy()).to(node.data.device))
    key = (matrix.indptr.tobytes(), matrix.indices.tobytes(), matrix.data.tobytes())
    return node.graph.node(Kind.SPARSE, (node,), (matrix.shape[0], node.shape[1]), matrix, key)


def matrix_product(a: Node, b: Node) -> Node:
    """The product of two matrices, or of two equally long batches of them."""
    shape = (*a.shape[:-1], b.shape[-1])
    if a.is_constant and b.is_constant:
        return a.graph.constant(torch.matmul(*on_one_device([a, b])))
    if not a.size or not b.size:
        return a.graph.constant(torch.zeros(shape, device="cpu"))
    if (solved := _product_by_solving(a, b)) is not None:
        return views.reshape(solved, shape)
    if a.shape[:-2] == (1,) and (_has_few_nonzeros(a, 0) or _has_few_nonzeros(b, 0)):  # as einsum makes them
        a, b = views.select(a, 0, 0), views.select(b, 0, 0)
        return views.reshape(matrix_product(a, b), shape)
    if a.ndim == 2:
        if _has_few_nonzeros(a, b.shape[1]):
            return sparse_product(a.data.cpu().numpy(), b)
        if _has_few_nonzeros(b, a.shape[0]):
            return views.permute(sparse_product(b.data.cpu().numpy().T, views.permute(a, (1, 0))), (1, 0))
        a, b = views.reshape(a, (1, *a.shape)), views.reshape(b, (1, *b.shape))
    return views.reshape(a.graph.node(Kind.MATMUL, (a, b), (*a.shape[:-1], b.shape[-1])), shape)


def _product_by_solving(a: Node, b: Node) -> Node | None:
    """The product as a solve, if either operand is the inverse of a large matrix."""
    for inverse, other, is_last in ((a, b, False), (b, a, True)):
        if solve := a.graph.facts.get(("inverse", inverse)):
            other, axes = views.reshape(other, (1, *other.shape)[-3:]), (0, 2, 1) if is_last else (0, 1, 2)
            return views.permute(solve(views.permute(other, axes), transposed=is_last), axes)
    return None


def _has_few_nonzeros(matrix: Node, vectors: int) -> bool:
    if not matrix.is_constant:
        return False
    nonzeros = int(matrix.data.count_nonzero())
    lenient = vectors == 1 and nonzeros <= MODERATE_NONZEROS
    return nonzeros < matrix.size * (SPARSE_DENSITY_FOR_A_VECTOR if lenient else SPARSE_DENSITY)


def opaque(
    name: str,
    function: Callable[..., Tensor],
    args: Sequence[Node],
    shape: Shape,
    batch_ndim: int,
    differentiable: bool = True,
    **traits: Any,
) -> Node:
    """`function(*args)`, whose result has `shape`.

    The first `batch_ndim` axes of the result and of each active argument are the same, and the
    function must treat their entries independently: that is what keeps its patterns in blocks.
    """
    graph = args[0].graph
    if not math.prod(shape):
        return graph.constant(torch.empty(shape, device="cpu"))
    active = [k for k, arg in enumerate(args) if arg.active]
    if not active or not differentiable:
        return graph.node(Kind.OPAQUE, tuple(args), shape, Opaque(name, function, False, **traits))
    batch = math.prod(shape[:batch_ndim])
    shapes = {k: args[k].shape for k in active}
    widths = [args[k].size // batch for k in active]
    rows = [views.reshape(args[k], (batch, width)) for k, width in zip(active, widths, strict=True)]

    def on_rows(packed: Tensor, *passive: Tensor) -> Tensor:
        operands = list(passive)
        for (k, own_shape), part in zip(
            shapes.items(), packed.split(widths, 1) if len(widths) > 1 else [packed], strict=True
        ):
            operands.insert(k, part.reshape(own_shape))
        return function(*operands).reshape(batch, -1)

    operands = (views.concatenate(rows, 1), *(arg for arg in args if not arg.active))
    node = graph.node(Kind.OPAQUE, operands, (batch, math.prod(shape) // batch), Opaque(name, on_rows, True, **traits))
    return views.reshape(node, shape)
