"""How each step of a dense stage carries tangents forward.

A tangent has the lanes of its columns as a first axis, and then the axes of its tensor.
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
from nlpbridge.compiler.stages.dense.point import Point
from nlpbridge.compiler.stages.tape import Tape
from nlpbridge.jit.translate import Ints

Columns = Mapping[Node, Ints]


class Tangent(NamedTuple):
    columns: Ints
    compute: Callable[[Point], Tensor]  # from the operands' tangents in the point
    scratch: int = 0  # the size of its largest temporary


class Placement:
    """Adds lanes into the lanes of merged columns, which have one spare for the unused ones."""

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


def collect(parts: Sequence[tuple[Placement, Tensor]], shape: Sequence[int]) -> Tensor:
    width = parts[0][0].width
    if all(placement.is_identity for placement, _ in parts):
        return sum((tangent for _, tangent in parts[1:]), parts[0][1]).expand(width, *shape)
    out = parts[0][1].new_zeros(width + 1, *shape)
    for placement, tangent in parts:
        placement.add(out, tangent)
    return out[:width]


def aligned(tangent: Tensor, ndim: int) -> Tensor:
    return tangent[(slice(None), *[None] * (ndim + 1 - tangent.ndim))] if tangent.ndim <= ndim else tangent


def _union(operands: Sequence[Ints], device: torch.device) -> tuple[Ints, list[Placement]]:
    columns, places = sparsity.union(operands)
    return columns, [Placement(own, columns.shape[-1], device) for own in places]


def _summing(columns: Ints, axes: Sequence[int], device: torch.device) -> tuple[Ints, Callable[[Tensor], Tensor]]:
    """The columns of a sum over `axes`, and the function that sums a tangent so."""
    varying = [axis for axis in axes if columns.shape[axis] > 1]
    alike = [axis + 1 for axis in axes if axis not in varying]
    if not varying:
        return columns, lambda tangent: tangent.sum(alike, keepdim=True)
    merged = sparsity.contract(columns, varying)
    placement = Placement(merged.places, merged.columns.shape[-1], device)

    def total(tangent: Tensor) -> Tensor:
        tangent = tangent.sum(alike, keepdim=True) if alike else tangent
        shape = [1 if axis in axes else length for axis, length in enumerate(tangent.shape[1:])]
        as_lanes = tangent.movedim([axis + 1 for axis in varying], list(range(1, len(varying) + 1)))
        return collect([(placement, as_lanes.reshape(-1, *shape))], shape)

    return merged.columns, total


def _spreading(columns: Ints, merged: sparsity.Merged, axis: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The function that gives a tangent the merged lanes all along `axis`."""
    placement = Placement(sparsity.spread_places(merged, columns, axis), merged.columns.shape[-1], device)
    return lambda tangent: collect([(placement, tangent)], tangent.shape[1:])


class Product:
    """The tangent of a (batch, m, k) operand, times a (batch, k, n) value."""

    def __init__(self, columns: Ints, shape: Shape, n: int, device: torch.device) -> None:
        self.columns, self.scratch, self._sum_after = columns, 0, None
        self._spread: Callable[[Tensor], Tensor] = lambda tangent: tangent
        if columns.shape[2] == 1:
            return
        merged = sparsity.contract(columns, [2])
        self.columns, before, after = merged.columns, columns.shape[-1], merged.columns.shape[-1]
        # Lanes that differ along k can be merged before a BLAS product, or after an elementwise one.
        if before * n * 4 < after * (2 + n / 8):
            self._sum_after = Placement(merged.places, after, device)
            self.scratch = math.prod(shape) * before * n
        else:
            self._spread = _spreading(columns, merged, 2, device)
            self.scratch = math.prod(shape) * after

    def __call__(self, tangent: Tensor, value: Tensor) -> Tensor:
        if self._sum_after is None:
            return ops.product(self._spread(tangent), value)
        count, batch, m, k = tangent.shape
        terms = tangent.new_empty(count, k, batch, m, value.shape[-1])
        torch.mul(tangent.permute(0, 3, 1, 2)[..., None], value.transpose(0, 1)[:, :, None], out=terms)
        return collect([(self._sum_after, terms.flatten(0, 1))], terms.shape[2:])


@singledispatch
def tangent_of(step: ops.Step, columns: Columns) -> Tangent:
    raise NotImplementedError(type(step))


@tangent_of.register
def _elementwise(step: ops.Elementwise, columns: Columns) -> Tangent:
    shape, operands = step.node.shape, [operand for operand in step.active if operand in columns]
    merged, placements = _union([sparsity.aligned(columns[operand], len(shape)) for operand in operands], step.device)

    def compute(point: Point) -> Tensor:
        parts = [
            step.formula.scale(aligned(point.tangents[operand], len(shape)), operand, point) for operand in operands
        ]
        return collect(list(zip(placements, parts, strict=True)), shape)

    return Tangent(merged, compute)


@tangent_of.register
def _view(step: ops.View, columns: Columns) -> Tangent:
    (base,), node = step.operands, step.node
    moved = sparsity.rearranged(
        [columns[base]], [base.shape], lambda labels: views.strided(labels, node.shape, node.data)
    )
    return Tangent(moved, lambda point: step.read(point.tangents[base], moved.shape[-1]))


@tangent_of.register
def _gather(step: ops.Gather, columns: Columns) -> Tangent:
    operands, node = step.operands, step.node
    positions = views.joined_positions(operands, node.data).reshape(node.shape)
    moved = sparsity.rearranged(
        [columns.get(operand) for operand in operands],
        [operand.shape for operand in operands],
        lambda *labels: np.concatenate([part.reshape(-1) for part in labels])[positions],
    )
    width, sizes = moved.shape[-1], [operand.size for operand in operands]

    def compute(point: Point) -> Tensor:
        joined = torch.zeros(width, sum(sizes), dtype=torch.float64, device=step.device)
        for operand, part in zip(operands, joined.split(sizes, 1), strict=True):
            if operand in columns:
                tangent = point.tangents[operand]
                part[: len(tangent)] = tangent.reshape(len(tangent), -1)
        return joined.gather(1, step.positions.expand(width, -1)).view(width, *node.shape)

    return Tangent(moved, compute, width * sum(sizes))


@tangent_of.register
def _sum(step: ops.Sum, columns: Columns) -> Tangent:
    merged, total = _summing(columns[step.operands[0]], step.node.data, step.device)
    return Tangent(merged, lambda point: total(point.tangents[step.operands[0]]))


@tangent_of.register
def _cumulative_sum(step: ops.CumulativeSum, columns: Columns) -> Tangent:
    (operand,), axis = step.operands, step.node.ndim - 1
    merged = sparsity.contract(columns[operand], [axis])
    spread = _spreading(columns[operand], merged, axis, step.device)
    return Tangent(merged.columns, lambda point: spread(point.tangents[operand]).cumsum(-1))


@tangent_of.register
def _sparse_product(step: ops.SparseProduct, columns: Columns) -> Tangent:
    """Each row's entries side by side, padded with a row of zeros, and then summed."""
    (operand,), matrix = step.operands, step.node.data
    counts = np.diff(matrix.indptr)
    longest = max(int(counts.max()), 1)
    sparsity.check_count(len(counts) * longest * operand.shape[1])
    is_entry = np.arange(longest) < counts[:, None]
    picked, factors = np.full(is_entry.shape, operand.shape[0]), np.zeros(is_entry.shape)
    picked[is_entry], factors[is_entry] = matrix.indices, matrix.data
    shapes = [operand.shape, (1, operand.shape[1])]
    side_by_side = sparsity.rearranged([columns[operand], None], shapes, lambda *labels: np.concatenate(labels)[picked])
    merged, total = _summing(side_by_side, [1], step.device)
    rows, weights = step.indices(picked), torch.from_numpy(factors).to(step.device)[..., None]

    def compute(point: Point) -> Tensor:
        return total(torch.nn.functional.pad(point.tangents[operand], (0, 0, 0, 1))[:, rows] * weights)[:, :, 0]

    return Tangent(merged[:, 0], compute, picked.size * operand.shape[1] * side_by_side.shape[-1])


@tangent_of.register
def _matrix_product(step: ops.MatrixProduct, columns: Columns) -> Tangent:
    (a, b), (batch, m, n) = step.operands, step.node.shape
    sides: list[Tangent] = []
    if a in columns:
        left = Product(columns[a], a.shape, n, step.device)
        sides.append(Tangent(left.columns, lambda point: left(point.tangents[a], point.values[b]), left.scratch))
    if b in columns:
        right = Product(columns[b].swapaxes(1, 2), (batch, n, b.shape[1]), m, step.device)

        def transposed(point: Point) -> Tensor:
            return right(point.tangents[b].mT, point.values[a].mT).mT

        sides.append(Tangent(right.columns.swapaxes(1, 2), transposed, right.scratch))
    merged, placements = _union([side.columns for side in sides], step.device)

    def compute(point: Point) -> Tensor:
        return collect([(own, side.compute(point)) for own, side in zip(placements, sides, strict=True)], (batch, m, n))

    return Tangent(merged, compute, max(side.scratch for side in sides))


def row_jacobians(tape: Tape, batch: int) -> Tensor:
    """For a tape that acts row by row, each row's derivatives as (batch, inputs, outputs)."""
    output = tape.output
    count = output.numel() // batch
    seeds = torch.eye(count, dtype=output.dtype, device=output.device)[:, None].expand(count, batch, count)
    return tape.pull(seeds.reshape(count, *output.shape)).view(count, batch, -1).permute(1, 2, 0)


def few_lanes(step: ops.OpaqueCall, columns: Columns, passes: int) -> Tangent | None:
    """The tangent of the step's rows with one list of lanes per row, if a pass for each is fewer than `passes`."""
    rows = step.operands[0]
    merged = sparsity.contract(columns[rows], [1])
    if 2 * merged.columns.shape[-1] >= passes:
        return None
    spread = _spreading(columns[rows], merged, 1, step.device)
    return Tangent(merged.columns, lambda point: spread(point.tangents[rows]), rows.size * merged.columns.shape[-1])


@tangent_of.register
def _opaque(step: ops.OpaqueCall, columns: Columns) -> Tangent:
    rows, (batch, outputs) = step.operands[0], step.node.shape
    # Pushing a tangent differentiates the backward pass, which only PyTorch's trusted operations are sure to allow.
    if step.node.data.audit is None and step.is_curved and (few := few_lanes(step, columns, outputs)):

        def push(point: Point) -> Tensor:
            return step.tape(point).transposed.pull(few.compute(point).flatten(1)).view(-1, batch, outputs)

        return few._replace(compute=push)
    times = Product(columns[rows][:, None], (batch, 1, rows.shape[1]), outputs, step.device)

    def compute(point: Point) -> Tensor:
        return times(point.tangents[rows][:, :, None], row_jacobians(step.tape(point), batch))[:, :, 0]

    return Tangent(times.columns[:, 0], compute, max(times.scratch, (rows.size + step.node.size) * outputs))
