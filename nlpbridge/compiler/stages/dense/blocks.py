"""What each nonlinear operation of a dense stage adds to the Hessian (the second-order chain rule).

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
    spread_over,
)
from nlpbridge.jit.subset import Ints

Sides = Callable[[PointCache, Tensor], tuple[Tensor, Tensor]]  # given an operation's adjoint: two tangents to pair


class HessianBlocks(NamedTuple):
    rows: Ints  # (blocks, directions): the input that each row of each block stands for
    cols: Ints  # likewise
    compute: Callable[[PointCache, Tensor], Tensor]  # given the operation's adjoint: (blocks, rows, cols)
    scratch: int  # the size of its largest temporary
    products: int  # about how many multiplications it takes

    @property
    def layout(self) -> tuple[int, bytes, bytes]:
        """Equal for blocks whose entries go to the same places."""
        return len(self.rows), self.rows.tobytes(), self.cols.tobytes()

    @property
    def size(self) -> int:
        return self.rows.size * self.cols.shape[1]


def curved_operands(op: ops.DenseOp) -> list[Node]:
    """The nodes whose tangents the operation's blocks need: operands, and perhaps its result."""
    if not op.active or not op.is_curved:
        return []
    if isinstance(op, ops.Elementwise):
        return [operand for pair in op.formula.second_partials for operand in pair]
    if isinstance(op, ops.MatrixSolve):
        return [op.operands[1], op.node]
    return [op.node] if isinstance(op, ops.CholeskyFactor) else op.active


def _paired(a: Ints, b: Ints, shape: Shape, sides: Sides) -> HessianBlocks:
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
    rows, cols = sparsity.per_block(a, shape, axes), sparsity.per_block(b, shape, axes)
    return HessianBlocks(rows, cols, compute, scratch, math.prod(shape) * a.shape[-1] * b.shape[-1])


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
    rows, cols = sparsity.per_block(left, shape, axes), sparsity.per_block(right, shape, axes)
    yield HessianBlocks(rows, cols, compute, scratch, scratch * (right if starts_left else left).shape[-1])


@blocks_of.register
def _solve_blocks(op: ops.MatrixSolve, columns: Columns) -> Iterator[HessianBlocks]:
    """matrix_rules.py has the formulas for this and the next two."""
    matrix = op.operands[1]
    if matrix not in columns:
        return
    times = TangentProduct(columns[matrix].swapaxes(1, 2), matrix.shape, op.node.shape[-1], op.device)

    def sides(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        return times(point.tangents[matrix].mT, -op.adjoints(point, adjoint)[1]), point.tangents[op.node]

    blocks = _paired(times.columns, columns[op.node], op.node.shape, _where_used(sides))
    products = matrix.size * op.node.shape[-1] * times.columns.shape[-1]
    yield blocks._replace(scratch=max(blocks.scratch, times.scratch), products=blocks.products + products)


@blocks_of.register
def _cholesky_blocks(op: ops.CholeskyFactor, columns: Columns) -> Iterator[HessianBlocks]:
    def sides(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        (triangle,), tangent = op.adjoints(point, adjoint), point.tangents[op.node]
        return (triangle + triangle.mT).mul_(-0.5) @ tangent, tangent

    if op.node in columns:
        yield _of_whole_matrices(columns[op.node], op.node.shape, sides)


@blocks_of.register
def _determinant_blocks(op: ops.Determinant, columns: Columns) -> Iterator[HessianBlocks]:
    matrix = op.operands[1]
    if matrix not in columns:
        return
    merged, spread = spread_over(columns[matrix], [1, 2], op.device)

    def sides(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        expansion = op.rule(point).expansion
        turned = expansion.turned(spread(point.tangents[matrix]))
        return turned, expansion.hessian_times(turned).mul_(0.5 * adjoint)

    yield _of_whole_matrices(merged, matrix.shape, sides)


def _of_whole_matrices(columns: Ints, shape: Shape, sides: Sides) -> HessianBlocks:
    """One block for each matrix, whose sides take a matrix product for each direction."""
    blocks = _paired(columns, columns, shape, _where_used(sides))
    return blocks._replace(scratch=4 * blocks.scratch, products=blocks.products + blocks.scratch * shape[-1])


def _where_used(sides: Sides) -> Sides:
    def masked(point: PointCache, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        left, right = sides(point, adjoint)
        return point.where_used(adjoint, left), point.where_used(adjoint, right)

    return masked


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
