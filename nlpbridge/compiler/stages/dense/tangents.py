"""Vector forward mode for a dense stage: how each operation carries the tangents of all its inputs at once.

A *tangent* has a first axis of directions, and then the axes of its tensor. sparsity.py says which input each
direction stands for, entry by entry. For `h = x @ w`, with `x` of shape (100, 3) and `w` of shape (3, 50):

    tangent of x    (1, 100, 3)     all ones: each entry depends on itself alone
    tangent of h    (3, 100, 50)    [d, i, j] is the derivative of h[i, j] by x[i, d]

So the Jacobian by 300 inputs takes 3 directions. `tangent_of` plans an operation once: it finds the columns of the
result, and returns a function that computes the tangent at any point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, singledispatch
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node, Shape
from nlpbridge.compiler.stages.dense import ops, sparsity
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.jit.subset import Ints
from nlpbridge.pytorch.autograd_products import Linearization

Columns = Mapping[Node, Ints]


class TangentPlan(NamedTuple):
    columns: Ints
    compute: Callable[[PointCache], Tensor]  # from the operands' tangents in the point
    scratch: int = 0  # the size of its largest temporary


class Scatter:
    """Adds each direction of a tangent to its place among `width` merged ones. Unused ones go to a spare, last one."""

    def __init__(self, places: Ints, width: int, device: torch.device) -> None:
        self._places, self._device, self.width = sparsity.compressed(places), device, width
        first = self._places.reshape(-1)
        self._is_uniform = len(first) == places.shape[-1]
        is_run = self._is_uniform and bool((np.diff(first) == 1).all())
        self._run = slice(int(first[0]), int(first[-1]) + 1) if is_run else None
        self.is_identity = self._run == slice(0, width)

    @cached_property
    def _index(self) -> Tensor:
        return torch.from_numpy(np.moveaxis(self._places, -1, 0).astype(np.int64)).to(self._device)

    def add(self, out: Tensor, tangent: Tensor) -> None:
        tangent = tangent.expand(-1, *out.shape[1:])
        if self._run is not None:
            out[self._run] += tangent
        elif self._is_uniform:
            out.index_add_(0, self._index.reshape(-1), tangent)
        else:
            out.scatter_add_(0, self._index.expand(tangent.shape), tangent)


def collect(parts: Sequence[tuple[Scatter, Tensor]], shape: Sequence[int]) -> Tensor:
    """The sum of several tangents, in their merged directions."""
    width = parts[0][0].width
    if all(scatter.is_identity for scatter, _ in parts):
        return sum((tangent for _, tangent in parts[1:]), parts[0][1]).expand(width, *shape)
    out = parts[0][1].new_zeros(width + 1, *shape)
    for scatter, tangent in parts:
        scatter.add(out, tangent)
    return out[:width]


def aligned_tangent(tangent: Tensor, ndim: int) -> Tensor:
    """The tangent with axes added after the first, to broadcast against a tensor of `ndim` axes."""
    return tangent[(slice(None), *[None] * (ndim + 1 - tangent.ndim))] if tangent.ndim <= ndim else tangent


def _union(operands: Sequence[Ints], device: torch.device) -> tuple[Ints, list[Scatter]]:
    columns, places = sparsity.union(operands)
    return columns, [Scatter(own, columns.shape[-1], device) for own in places]


def _summing(columns: Ints, axes: Sequence[int], device: torch.device) -> tuple[Ints, Callable[[Tensor], Tensor]]:
    """The columns of a sum over `axes`, and the function that sums a tangent so."""
    varying = [axis for axis in axes if columns.shape[axis] > 1]
    alike = [axis + 1 for axis in axes if axis not in varying]
    if not varying:
        return columns, lambda tangent: tangent.sum(alike, keepdim=True)
    merged = sparsity.contract(columns, varying)
    scatter = Scatter(merged.places, merged.columns.shape[-1], device)

    def add_up(tangent: Tensor) -> Tensor:
        tangent = tangent.sum(alike, keepdim=True) if alike else tangent
        shape = [1 if axis in axes else length for axis, length in enumerate(tangent.shape[1:])]
        as_directions = tangent.movedim([axis + 1 for axis in varying], list(range(1, len(varying) + 1)))
        return collect([(scatter, as_directions.reshape(-1, *shape))], shape)

    return merged.columns, add_up


def _spreading(
    columns: Ints, merged: sparsity.Merged, axes: Sequence[int], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """The function that gives a tangent the merged directions all along `axes`."""
    scatter = Scatter(sparsity.spread_places(merged, columns, axes), merged.columns.shape[-1], device)
    return lambda tangent: collect([(scatter, tangent)], tangent.shape[1:])


def spread_over(columns: Ints, axes: Sequence[int], device: torch.device) -> tuple[Ints, Callable[[Tensor], Tensor]]:
    """One list of columns for all entries along `axes`, and the function that gives a tangent those directions."""
    merged = sparsity.contract(columns, axes)
    return merged.columns, _spreading(columns, merged, axes, device)


class TangentProduct:
    """The tangent of a (batch, m, k) operand, times a (batch, k, n) value."""

    def __init__(self, columns: Ints, shape: Shape, n: int, device: torch.device) -> None:
        self.columns, self.scratch, self._sum_after = columns, 0, None
        self._spread: Callable[[Tensor], Tensor] = lambda tangent: tangent
        if columns.shape[2] == 1:
            return
        merged = sparsity.contract(columns, [2])
        self.columns, before, after = merged.columns, columns.shape[-1], merged.columns.shape[-1]
        # The columns differ along k, so the directions must be merged: before a BLAS product, which then works on
        # many zeros, or after an elementwise one. The test estimates both costs per entry of the operand, taking a
        # multiply-add in BLAS to be 32 times cheaper than an elementwise one with its scatter.
        if before * n * 4 < after * (2 + n / 8):
            self._sum_after = Scatter(merged.places, after, device)
            self.scratch = math.prod(shape) * before * n
        else:
            self._spread = _spreading(columns, merged, [2], device)
            self.scratch = math.prod(shape) * after

    def __call__(self, tangent: Tensor, value: Tensor) -> Tensor:
        if self._sum_after is None:
            return ops.batched_matmul(self._spread(tangent), value)
        count, batch, m, k = tangent.shape
        terms = tangent.new_empty(count, k, batch, m, value.shape[-1])
        torch.mul(tangent.permute(0, 3, 1, 2)[..., None], value.transpose(0, 1)[:, :, None], out=terms)
        return collect([(self._sum_after, terms.flatten(0, 1))], terms.shape[2:])


@singledispatch
def tangent_of(op: ops.DenseOp, columns: Columns) -> TangentPlan:
    raise NotImplementedError(type(op))


@tangent_of.register
def _elementwise_tangent(op: ops.Elementwise, columns: Columns) -> TangentPlan:
    shape, operands = op.node.shape, [operand for operand in op.active if operand in columns]
    merged, scatters = _union(
        [sparsity.aligned_columns(columns[operand], len(shape)) for operand in operands], op.device
    )

    def compute(point: PointCache) -> Tensor:
        parts = [
            op.formula.scale(aligned_tangent(point.tangents[operand], len(shape)), operand, point)
            for operand in operands
        ]
        return collect(list(zip(scatters, parts, strict=True)), shape)

    return TangentPlan(merged, compute)


def _moved_columns(op: ops.View | ops.Gather, columns: Columns) -> Ints:
    own, shapes = [columns.get(operand) for operand in op.operands], [operand.shape for operand in op.operands]
    return sparsity.rearranged(own, shapes, lambda *labels: views.rearranged(op.node, labels))


@tangent_of.register
def _view_tangent(op: ops.View, columns: Columns) -> TangentPlan:
    (base,), moved = op.operands, _moved_columns(op, columns)
    return TangentPlan(moved, lambda point: op.read(point.tangents[base], moved.shape[-1]))


@tangent_of.register
def _gather_tangent(op: ops.Gather, columns: Columns) -> TangentPlan:
    operands, node, moved = op.operands, op.node, _moved_columns(op, columns)
    width, sizes = moved.shape[-1], [operand.size for operand in operands]

    def compute(point: PointCache) -> Tensor:
        joined = torch.zeros(width, sum(sizes), dtype=torch.float64, device=op.device)
        for operand, part in zip(operands, joined.split(sizes, 1), strict=True):
            if operand in columns:
                tangent = point.tangents[operand]
                part[: len(tangent)] = tangent.reshape(len(tangent), -1)
        return joined.gather(1, op.positions.expand(width, -1)).view(width, *node.shape)

    return TangentPlan(moved, compute, width * sum(sizes))


@tangent_of.register
def _sum_tangent(op: ops.Sum, columns: Columns) -> TangentPlan:
    merged, add_up = _summing(columns[op.operands[0]], op.node.data, op.device)
    return TangentPlan(merged, lambda point: add_up(point.tangents[op.operands[0]]))


@tangent_of.register
def _cumulative_sum_tangent(op: ops.CumulativeSum, columns: Columns) -> TangentPlan:
    (operand,), axis = op.operands, op.node.ndim - 1
    merged, spread = spread_over(columns[operand], [axis], op.device)
    return TangentPlan(merged, lambda point: spread(point.tangents[operand]).cumsum(-1))


@tangent_of.register
def _sparse_product_tangent(op: ops.SparseProduct, columns: Columns) -> TangentPlan:
    """In ELLPACK form: gather the operand's rows that each matrix row reads, padded with zeros, then scale and sum."""
    (operand,), matrix = op.operands, op.node.data
    counts = np.diff(matrix.indptr)
    longest = max(int(counts.max()), 1)
    sparsity.check_count(len(counts) * longest * operand.shape[1])
    is_entry = np.arange(longest) < counts[:, None]
    picked, factors = np.full(is_entry.shape, operand.shape[0]), np.zeros(is_entry.shape)
    picked[is_entry], factors[is_entry] = matrix.indices, matrix.data
    shapes = [operand.shape, (1, operand.shape[1])]
    side_by_side = sparsity.rearranged([columns[operand], None], shapes, lambda *labels: np.concatenate(labels)[picked])
    merged, add_up = _summing(side_by_side, [1], op.device)
    rows, weights = op.indices(picked), torch.from_numpy(factors).to(op.device)[..., None]

    def compute(point: PointCache) -> Tensor:
        return add_up(torch.nn.functional.pad(point.tangents[operand], (0, 0, 0, 1))[:, rows] * weights)[:, :, 0]

    return TangentPlan(merged[:, 0], compute, picked.size * operand.shape[1] * side_by_side.shape[-1])


@tangent_of.register
def _matrix_product_tangent(op: ops.MatrixProduct, columns: Columns) -> TangentPlan:
    (a, b), (batch, m, n) = op.operands, op.node.shape
    sides: list[TangentPlan] = []
    if a in columns:
        left = TangentProduct(columns[a], a.shape, n, op.device)
        sides.append(TangentPlan(left.columns, lambda point: left(point.tangents[a], point.values[b]), left.scratch))
    if b in columns:
        right = TangentProduct(columns[b].swapaxes(1, 2), (batch, n, b.shape[1]), m, op.device)

        def transposed(point: PointCache) -> Tensor:
            return right(point.tangents[b].mT, point.values[a].mT).mT

        sides.append(TangentPlan(right.columns.swapaxes(1, 2), transposed, right.scratch))
    return _added(sides, op.node.shape, op.device)


def _added(sides: Sequence[TangentPlan], shape: Shape, device: torch.device) -> TangentPlan:
    merged, scatters = _union([side.columns for side in sides], device)

    def compute(point: PointCache) -> Tensor:
        return collect([(own, side.compute(point)) for own, side in zip(scatters, sides, strict=True)], shape)

    return TangentPlan(merged, compute, max(side.scratch for side in sides))


@tangent_of.register
def _solve_tangent(op: ops.MatrixSolve, columns: Columns) -> TangentPlan:
    """The product dA x comes first, so dA is never spread over all directions."""
    (_, matrix, right), shape = op.operands, op.node.shape
    sides = [TangentPlan(columns[right], lambda point: point.tangents[right])] if right in columns else []
    if matrix in columns:
        times = TangentProduct(columns[matrix], matrix.shape, shape[-1], op.device)

        def change_times(point: PointCache) -> Tensor:
            return times(point.tangents[matrix], -point.values[op.node])

        sides.append(TangentPlan(times.columns, change_times, times.scratch))
    residual = _added(sides, shape, op.device)
    merged, spread = spread_over(residual.columns, [1], op.device)
    return TangentPlan(
        merged,
        lambda point: op.rule(point).of_each_direction(spread(residual.compute(point))),
        max(residual.scratch, 2 * op.node.size * merged.shape[-1]),
    )


@tangent_of.register
def _cholesky_tangent(op: ops.CholeskyFactor, columns: Columns) -> TangentPlan:
    matrix, own = op.operands[1], columns[op.operands[1]]
    if own.shape[1:3] == matrix.shape[1:]:
        own = np.where(np.tri(matrix.shape[1], dtype=bool)[..., None], own, sparsity.UNUSED)  # the rest is not read
    merged, spread = spread_over(own, [1, 2], op.device)
    scratch = 2 * op.node.size * merged.shape[-1]
    return TangentPlan(merged, lambda point: op.rule(point).tangent(spread(point.tangents[matrix])), scratch)


@tangent_of.register
def _determinant_tangent(op: ops.Determinant, columns: Columns) -> TangentPlan:
    matrix = op.operands[1]
    merged, add_up = _summing(columns[matrix], [1, 2], op.device)
    scratch = matrix.size * columns[matrix].shape[-1]
    return TangentPlan(merged, lambda point: add_up(point.tangents[matrix] * op.rule(point).gradient), scratch)


def row_jacobians(linearization: Linearization, batch: int) -> Tensor:
    """For a function that acts row by row, each row's Jacobian, as (batch, inputs, outputs)."""
    output = linearization.output
    count = output.numel() // batch
    seeds = torch.eye(count, dtype=output.dtype, device=output.device)[:, None].expand(count, batch, count)
    return linearization.batched_vjp(seeds.reshape(count, *output.shape)).view(count, batch, -1).permute(1, 2, 0)


def few_directions(op: ops.OpaqueCall, columns: Columns, passes: int) -> TangentPlan | None:
    """The operand's tangent, with one list of columns per row, if a pass for each of its directions is cheaper.

    The other way is each row's whole Jacobian or Hessian, in `passes` backward passes. A direction counts as two.
    """
    rows = op.operands[0]
    merged = sparsity.contract(columns[rows], [1])
    if 2 * merged.columns.shape[-1] >= passes:
        return None
    spread = _spreading(columns[rows], merged, [1], op.device)
    return TangentPlan(merged.columns, lambda point: spread(point.tangents[rows]), rows.size * merged.columns.shape[-1])


@tangent_of.register
def _opaque_tangent(op: ops.OpaqueCall, columns: Columns) -> TangentPlan:
    rows, (batch, outputs) = op.operands[0], op.node.shape
    # A jvp differentiates the backward pass. Only the trusted operations, which have no gradcheck, surely allow that.
    if op.node.data.gradcheck is None and op.is_curved and (few := few_directions(op, columns, outputs)):

        def by_jvp(point: PointCache) -> Tensor:
            return op.linearization(point).batched_jvp(few.compute(point).flatten(1)).view(-1, batch, outputs)

        return few._replace(compute=by_jvp)
    times = TangentProduct(columns[rows][:, None], (batch, 1, rows.shape[1]), outputs, op.device)

    def compute(point: PointCache) -> Tensor:
        return times(point.tangents[rows][:, :, None], row_jacobians(op.linearization(point), batch))[:, :, 0]

    return TangentPlan(times.columns[:, 0], compute, max(times.scratch, (rows.size + op.node.size) * outputs))
