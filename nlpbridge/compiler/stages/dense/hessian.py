"""The Hessian of a dense stage, as a sum over its nonlinear operations (the second-order chain rule).

An operation `y = f(a, b)` adds `Jaᵀ (adjoint of y · ∂²f/∂a∂b) Jb`, where Ja and Jb are its operands' tangents. For
`y = tanh(h)` on 100 samples, with `h` 50 wide and a function of 3 inputs per sample, that is 100 blocks of 3 x 3:

    block[i, p, q] = Σ_j  adjoint[i, j] * tanh''(h[i, j]) * tangent[p, i, j] * tangent[q, i, j]

Axes along which neither side's columns change, here j, are summed by BLAS. The Hessian is the sum of all blocks and
their transposes, so a block that is symmetric already is halved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import singledispatch
from typing import NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.ir.expr import Expr
from nlpbridge.compiler.ir.graph import Node, Shape
from nlpbridge.compiler.stages.dense import ops, sparsity
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.compiler.stages.dense.tangents import (
    Columns,
    TangentProduct,
    aligned_tangent,
    few_directions,
    row_jacobians,
)
from nlpbridge.jit.subset import Ints


class HessianBlocks(NamedTuple):
    rows: Ints  # (blocks, directions): the input that each row of each block stands for
    cols: Ints  # likewise
    compute: Callable[[PointCache, Tensor], Tensor]  # given the operation's adjoint: (blocks, rows, cols)
    scratch: int  # the size of its largest temporary

    @property
    def size(self) -> int:
        return self.rows.size * self.cols.shape[1]


def curved_operands(op: ops.DenseOp) -> list[Node]:
    """The operands whose tangents the operation's blocks need."""
    if not op.active or not op.is_curved:
        return []
    if isinstance(op, ops.Elementwise):
        return [operand for pair in op.formula.second_partials for operand in pair]
    return op.active


def _paired(
    a: Ints, b: Ints, shape: Shape, sides: Callable[[PointCache, Tensor], tuple[Tensor, Tensor]]
) -> HessianBlocks:
    """Blocks that sum the products of two tangents, whose columns are `a` and `b`, over a tensor's entries."""
    a, b = sparsity.aligned_columns(a, len(shape)), sparsity.aligned_columns(b, len(shape))
    axes = sparsity.varying_axes(a, b)
    order = [*(axis + 1 for axis in axes), 0, *(axis + 1 for axis in range(len(shape)) if axis not in axes)]
    count = math.prod(shape[axis] for axis in axes)

    def compute(point: PointCache, adjoint: Tensor) -> Tensor:
        left, right = (
            side.expand(-1, *shape).permute(order).reshape(count, len(side), -1) for side in sides(point, adjoint)
        )
        return left * right.mT if left.shape[-1] == 1 else left @ right.mT

    scratch = math.prod(shape) * max(a.shape[-1], b.shape[-1])
    return HessianBlocks(sparsity.per_block(a, shape, axes), sparsity.per_block(b, shape, axes), compute, scratch)


@singledispatch
def blocks_of(op: ops.DenseOp, columns: Columns) -> Iterator[HessianBlocks]:
    raise NotImplementedError(type(op))


@blocks_of.register
def _elementwise_blocks(op: ops.Elementwise, columns: Columns) -> Iterator[HessianBlocks]:
    shape = op.node.shape
    for (a, b), second_partial in op.formula.second_partials.items():
        if a not in columns or b not in columns:
            continue
        factor, body = second_partial.factored()
        factor *= 0.5 if a is b else 1.0

        def sides(
            point: PointCache, adjoint: Tensor, a: Node = a, b: Node = b, factor: float = factor, body: Expr = body
        ) -> tuple[Tensor, Tensor]:
            weight = point.masked(adjoint, factor * adjoint * op.formula.evaluate(body, point))
            left, right = (point.masked(weight, aligned_tangent(point.tangents[side], len(shape))) for side in (a, b))
            if len(left) < len(right):
                return point.masked(left, left * weight), right
            return left, point.masked(right, right * weight)

        yield _paired(columns[a], columns[b], shape, sides)


@blocks_of.register
def _matrix_product_blocks(op: ops.MatrixProduct, columns: Columns) -> Iterator[HessianBlocks]:
    a, b = op.operands
    if a not in columns or b not in columns:
        return
    shape, left, right = (*a.shape, b.shape[-1]), columns[a][:, :, :, None], columns[b][:, None]
    axes = sparsity.varying_axes(left, right)
    kept = "".join("bmkn"[axis] for axis in axes)
    # Of (b, m, k) @ (b, k, n), with directions p and q. The adjoint is (b, m, n). Contract it first with the
    # left tangent if m can be summed away, and otherwise with the right one, to keep the temporary small.
    starts_left = "m" not in kept
    between = "".join(axis for axis in "bmkn" if axis in kept or axis in ("bkn" if starts_left else "bmk"))

    def compute(point: PointCache, adjoint: Tensor) -> Tensor:
        first, second = point.tangents[a], point.tangents[b]
        if starts_left:
            blocks = torch.einsum(
                f"p{between},qbkn->{kept}pq", torch.einsum(f"pbmk,bmn->p{between}", first, adjoint), second
            )
        else:
            blocks = torch.einsum(
                f"pbmk,q{between}->{kept}pq", first, torch.einsum(f"qbkn,bmn->q{between}", second, adjoint)
            )
        return blocks.reshape(-1, len(first), len(second))

    scratch = math.prod(shape["bmkn".index(axis)] for axis in between) * (left if starts_left else right).shape[-1]
    yield HessianBlocks(sparsity.per_block(left, shape, axes), sparsity.per_block(right, shape, axes), compute, scratch)


@blocks_of.register
def _opaque_blocks(op: ops.OpaqueCall, columns: Columns) -> Iterator[HessianBlocks]:
    rows = op.operands[0]
    if rows not in columns:
        return
    batch, width = rows.shape
    if few := few_directions(op, columns, width):

        def along_directions(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
            weight = adjoint.abs().sum(1, keepdim=True)
            tangent = point.masked(weight, few.compute(point))
            curved = op.linearization(point).of_gradient(adjoint).batched_vjp(tangent.flatten(1)).view(tangent.shape)
            return tangent, 0.5 * point.masked(weight, curved)

        yield _paired(few.columns, few.columns, rows.shape, along_directions)
        return
    times = TangentProduct(columns[rows][:, None], (batch, 1, width), width, op.device)

    def sides(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        weight = adjoint.abs().sum(1, keepdim=True)
        local = point.masked(weight[..., None], row_jacobians(op.linearization(point).of_gradient(adjoint), batch))
        tangent = point.masked(weight, point.tangents[rows])
        return tangent, times(tangent[:, :, None], 0.5 * local)[:, :, 0]

    blocks = _paired(columns[rows], times.columns[:, 0], rows.shape, sides)
    yield blocks._replace(scratch=max(blocks.scratch, times.scratch, 2 * rows.size * width))
