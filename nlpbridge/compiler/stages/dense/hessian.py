"""Each nonlinear step's share of a dense stage's Hessian: blocks of `Jaᵀ (adjoint · second derivative) Jb`.

Axes along which neither side's columns change are summed by BLAS, which leaves one block per sample.
The Hessian is the sum of all blocks and their transposes.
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
from nlpbridge.compiler.stages.dense.point import Point
from nlpbridge.compiler.stages.dense.tangents import Columns, Product, aligned, few_lanes, row_jacobians
from nlpbridge.jit.translate import Ints


class Blocks(NamedTuple):
    rows: Ints  # (blocks, lanes)
    cols: Ints
    compute: Callable[[Point, Tensor], Tensor]  # given the step's adjoint: (blocks, row lanes, column lanes)
    scratch: int

    @property
    def size(self) -> int:
        return self.rows.size * self.cols.shape[1]


def curved_operands(step: ops.Step) -> list[Node]:
    """The operands whose tangents the step's blocks need."""
    if not step.active or not step.is_curved:
        return []
    if isinstance(step, ops.Elementwise):
        return [operand for pair in step.formula.curvatures for operand in pair]
    return step.active


def _paired(a: Ints, b: Ints, shape: Shape, sides: Callable[[Point, Tensor], tuple[Tensor, Tensor]]) -> Blocks:
    """Blocks of the products of two tangents, entry by entry."""
    a, b = sparsity.aligned(a, len(shape)), sparsity.aligned(b, len(shape))
    axes = sparsity.varying_axes(a, b)
    order = [*(axis + 1 for axis in axes), 0, *(axis + 1 for axis in range(len(shape)) if axis not in axes)]
    count = math.prod(shape[axis] for axis in axes)

    def compute(point: Point, adjoint: Tensor) -> Tensor:
        left, right = (
            side.expand(-1, *shape).permute(order).reshape(count, len(side), -1) for side in sides(point, adjoint)
        )
        return left * right.mT if left.shape[-1] == 1 else left @ right.mT

    scratch = math.prod(shape) * max(a.shape[-1], b.shape[-1])
    return Blocks(sparsity.per_group(a, shape, axes), sparsity.per_group(b, shape, axes), compute, scratch)


@singledispatch
def blocks_of(step: ops.Step, columns: Columns) -> Iterator[Blocks]:
    raise NotImplementedError(type(step))


@blocks_of.register
def _elementwise(step: ops.Elementwise, columns: Columns) -> Iterator[Blocks]:
    shape = step.node.shape
    for (a, b), curvature in step.formula.curvatures.items():
        if a not in columns or b not in columns:
            continue
        factor, body = curvature.factored()
        factor *= 0.5 if a is b else 1.0

        def sides(
            point: Point, adjoint: Tensor, a: Node = a, b: Node = b, factor: float = factor, body: Expr = body
        ) -> tuple[Tensor, Tensor]:
            weight = point.masked(adjoint, factor * adjoint * step.formula.evaluate(body, point))
            left, right = (point.masked(weight, aligned(point.tangents[side], len(shape))) for side in (a, b))
            return (left * weight, right) if len(left) < len(right) else (left, right * weight)

        yield _paired(columns[a], columns[b], shape, sides)


@blocks_of.register
def _matrix_product(step: ops.MatrixProduct, columns: Columns) -> Iterator[Blocks]:
    a, b = step.operands
    if a not in columns or b not in columns:
        return
    shape, left, right = (*a.shape, b.shape[-1]), columns[a][:, :, :, None], columns[b][:, None]
    axes = sparsity.varying_axes(left, right)
    kept = "".join("bmkn"[axis] for axis in axes)
    # First take the adjoint into the side whose own free axis can be summed over at once.
    starts_left = "m" not in kept
    between = "".join(axis for axis in "bmkn" if axis in kept or axis in ("bkn" if starts_left else "bmk"))

    def compute(point: Point, adjoint: Tensor) -> Tensor:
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
    yield Blocks(sparsity.per_group(left, shape, axes), sparsity.per_group(right, shape, axes), compute, scratch)


@blocks_of.register
def _opaque(step: ops.OpaqueCall, columns: Columns) -> Iterator[Blocks]:
    rows = step.operands[0]
    if rows not in columns:
        return
    batch, width = rows.shape
    if few := few_lanes(step, columns, width):

        def along_lanes(point: Point, adjoint: Tensor) -> tuple[Tensor, Tensor]:
            weight = adjoint.abs().sum(1, keepdim=True)
            tangent = point.masked(weight, few.compute(point))
            curved = step.tape(point).of_gradient(adjoint).pull(tangent.flatten(1)).view(tangent.shape)
            return tangent, 0.5 * point.masked(weight, curved)

        yield _paired(few.columns, few.columns, rows.shape, along_lanes)
        return
    times = Product(columns[rows][:, None], (batch, 1, width), width, step.device)

    def sides(point: Point, adjoint: Tensor) -> tuple[Tensor, Tensor]:
        weight = adjoint.abs().sum(1, keepdim=True)
        local = point.masked(weight[..., None], row_jacobians(step.tape(point).of_gradient(adjoint), batch))
        tangent = point.masked(weight, point.tangents[rows])
        return tangent, times(tangent[:, :, None], 0.5 * local)[:, :, 0]

    blocks = _paired(columns[rows], times.columns[:, 0], rows.shape, sides)
    yield blocks._replace(scratch=max(blocks.scratch, times.scratch, 2 * rows.size * width))
