"""The value and the adjoints of each kind of node in a dense stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.faults import is_failed_evaluation
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.stages.dense.formula import Formula
from nlpbridge.compiler.stages.dense.point import Point
from nlpbridge.compiler.stages.tape import Tape, flat

Adjoints = Iterator[tuple[Node, Tensor]]


class Step(ABC):
    """`forward` uses only differentiable operations, so that autograd can also record it."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node, self.device, self.operands = node, device, list(node.args)

    @property
    def active(self) -> list[Node]:
        """The operands that the result has a derivative by."""
        return [operand for operand in self.operands if operand.active] if self.node.active else []

    @property
    def is_curved(self) -> bool:
        return False

    @property
    def has_constant_slopes(self) -> bool:
        return True

    @abstractmethod
    def forward(self, point: Point) -> Tensor: ...

    @abstractmethod
    def backward(self, point: Point, adjoint: Tensor) -> Adjoints: ...

    def indices(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array, np.int64)).to(self.device)


class Elementwise(Step):
    def __init__(self, node: Node, device: torch.device, fused: set[Node]) -> None:
        super().__init__(node, device)
        self.formula = Formula(node, fused, device)
        self.operands = self.formula.operands

    @property
    def active(self) -> list[Node]:
        return list(self.formula.slopes) if self.node.active else []

    @property
    def is_curved(self) -> bool:
        return bool(self.formula.curvatures)

    @property
    def has_constant_slopes(self) -> bool:
        return self.formula.is_linear()

    def forward(self, point: Point) -> Tensor:
        return self.formula.evaluate(self.formula.value, point)

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        for operand in self.active:
            yield operand, point.masked(adjoint, self.formula.scale(adjoint, operand, point)).sum_to_size(operand.shape)


class View(Step):
    def read(self, tensor: Tensor, lanes: int = 0) -> Tensor:
        """The view of a value or, with that many lanes in front, of its tangents."""
        shape, (steps, offset) = self.node.shape, self.node.data
        if self._permutation is not None:
            return (
                tensor.permute(0, *(axis + 1 for axis in self._permutation))
                if lanes
                else tensor.permute(self._permutation)
            )
        if lanes:
            shape, steps = (lanes, *shape), (self.operands[0].size, *steps)
        if self._is_reshape:
            return tensor.reshape(shape)
        tensor = tensor.contiguous()
        return tensor.as_strided(shape, steps, tensor.storage_offset() + offset)

    @cached_property
    def _is_reshape(self) -> bool:
        return self.node.size == self.operands[0].size and self.node.data.steps == views.row_major(self.node.shape)

    @cached_property
    def _permutation(self) -> list[int] | None:
        base = self.operands[0]
        axes = list(zip(base.shape, views.row_major(base.shape), strict=True))
        own = list(zip(self.node.shape, self.node.data.steps, strict=True))
        return (
            [axes.index(axis) for axis in own] if sorted(own) == sorted(axes) and len(set(axes)) == len(axes) else None
        )

    @cached_property
    def _distinct(self) -> tuple[list[int], list[int] | None, Tensor | None]:
        """The shape without broadcast axes; their order in memory if they cover the base; positions if they overlap."""
        base, steps = self.operands[0], self.node.data.steps
        shape = [length if step else 1 for length, step in zip(self.node.shape, steps, strict=True)]
        order, reach = sorted(range(len(shape)), key=lambda axis: -steps[axis]), 0
        for axis in reversed(order):
            if 0 < steps[axis] <= reach:
                return (
                    shape,
                    None,
                    self.indices(views.strided(np.arange(base.size), tuple(shape), self.node.data).reshape(-1)),
                )
            reach += steps[axis] * (shape[axis] - 1)
        return shape, order if np.prod(shape) == base.size else None, None

    def forward(self, point: Point) -> Tensor:
        return self.read(point.values[self.operands[0]])

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        base, (shape, order, positions) = self.operands[0], self._distinct
        adjoint = adjoint.sum_to_size(shape)
        if order is not None:
            yield base, adjoint.permute(order).reshape(base.shape)
            return
        whole = adjoint.new_zeros(base.size)
        if positions is None:
            whole.as_strided(shape, *self.node.data).copy_(adjoint)
        else:
            whole.scatter_add_(0, positions, adjoint.reshape(-1))
        yield base, whole.view(base.shape)


class Gather(Step):
    @cached_property
    def positions(self) -> Tensor:
        return self.indices(views.joined_positions(self.operands, self.node.data))

    def forward(self, point: Point) -> Tensor:
        return flat([point.values[operand] for operand in self.operands])[self.positions].view(self.node.shape)

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        sizes = [operand.size for operand in self.operands]
        whole = adjoint.new_zeros(sum(sizes)).scatter_add_(0, self.positions, adjoint.reshape(-1))
        for operand, part in zip(self.operands, whole.split(sizes), strict=True):
            if operand.active:
                yield operand, part.view(operand.shape)


class Sum(Step):
    def forward(self, point: Point) -> Tensor:
        return point.values[self.operands[0]].sum(self.node.data, keepdim=True)

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        yield self.operands[0], adjoint.expand(self.operands[0].shape)


class CumulativeSum(Step):
    def forward(self, point: Point) -> Tensor:
        return point.values[self.operands[0]].cumsum(-1)

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        yield self.operands[0], adjoint.flip(-1).cumsum(-1).flip(-1)


class SparseProduct(Step):
    @cached_property
    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        matrix = self.node.data.tocoo()
        return (
            self.indices(matrix.row),
            self.indices(matrix.col),
            torch.from_numpy(matrix.data).to(self.device)[:, None],
        )

    def forward(self, point: Point) -> Tensor:
        (rows, cols, factors), operand = self._entries, point.values[self.operands[0]]
        return operand.new_zeros(self.node.shape).index_add(0, rows, factors * operand[cols])

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        rows, cols, factors = self._entries
        yield self.operands[0], adjoint.new_zeros(self.operands[0].shape).index_add_(0, cols, factors * adjoint[rows])


class MatrixProduct(Step):
    @property
    def is_curved(self) -> bool:
        return len(self.active) == 2

    @property
    def has_constant_slopes(self) -> bool:
        return any(operand.is_constant for operand in self.operands)

    def forward(self, point: Point) -> Tensor:
        return product(*(point.values[operand] for operand in self.operands))

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        """Each adjoint gets its operand's layout, so that undoing a weight's transpose copies nothing."""
        a, b = (point.values[operand] for operand in self.operands)
        if self.operands[0].active:
            yield self.operands[0], product(adjoint, b.mT) if a.stride(-1) == 1 else product(b, adjoint.mT).mT
        if self.operands[1].active:
            yield self.operands[1], product(a.mT, adjoint) if b.stride(-1) == 1 else product(adjoint.mT, a).mT


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a batch `b`; a batch of one becomes a single, faster, matrix product."""
    return a @ (b[0] if len(b) == 1 else b)


class OpaqueCall(Step):
    @property
    def is_curved(self) -> bool:
        return self.node.data.curved

    @property
    def has_constant_slopes(self) -> bool:
        return False

    def _call(self, operands: list[Tensor]) -> Tensor:
        try:
            return self.node.data.function(*operands).reshape(self.node.shape)
        except Exception as error:
            if not is_failed_evaluation(error) and all(operand.isfinite().all() for operand in operands):
                raise
            return operands[0].sum() * operands[0].new_full(self.node.shape, torch.nan)

    def forward(self, point: Point) -> Tensor:
        operands = [point.values[operand] for operand in self.operands]
        with torch.set_grad_enabled(self.node.active and operands[0].requires_grad):
            return self._call(operands)

    def tape(self, point: Point) -> Tape:
        if self not in point.scratch:
            rows, *others = (point.values[operand] for operand in self.operands)
            with torch.enable_grad():
                leaf = rows.detach().requires_grad_()
                point.scratch[self] = Tape([leaf], self._call([leaf, *others]))
        return point.scratch[self]

    def backward(self, point: Point, adjoint: Tensor) -> Adjoints:
        yield self.operands[0], point.masked(adjoint.abs().sum(1, keepdim=True), self.tape(point).vjp(adjoint)[0])


_STEPS: dict[Kind, type[Step]] = {
    Kind.VIEW: View,
    Kind.GATHER: Gather,
    Kind.SUM: Sum,
    Kind.CUMSUM: CumulativeSum,
    Kind.SPARSE: SparseProduct,
    Kind.MATMUL: MatrixProduct,
    Kind.OPAQUE: OpaqueCall,
}


def make_step(node: Node, device: torch.device, fused: set[Node]) -> Step:
    return Elementwise(node, device, fused) if node.kind is Kind.ELEMENTWISE else _STEPS[node.kind](node, device)
