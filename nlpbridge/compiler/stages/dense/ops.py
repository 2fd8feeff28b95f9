"""The operations of a dense stage: for each kind of node, its value and its vjp.

For `y = a @ b`, `forward` gives `y`, and `backward` turns the *adjoint* of `y` (the gradient of a weighted sum of the
stage's outputs with respect to it) into those of `a` and `b`. This is reverse mode without autograd's graph.
tangents.py adds forward mode to the same operations, and blocks.py their second derivatives.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.stages.dense.formula import Formula
from nlpbridge.compiler.stages.dense.matrix_rules import (
    CholeskyRule,
    DeterminantRule,
    InverseRule,
    LogDeterminantRule,
    MatrixRule,
    SolveRule,
)
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.compiler.stages.factors import LU, Cholesky, Triangle, identities_like
from nlpbridge.pytorch.autograd_products import Linearization, flat
from nlpbridge.pytorch.faults import is_failed_evaluation

Adjoints = Iterator[tuple[Node, Tensor]]


class DenseOp(ABC):
    """One node's operation. `forward` is differentiable, so that autograd can also record it."""

    def __init__(self, node: Node, device: torch.device) -> None:
        self.node, self.device, self.operands = node, device, list(node.args)

    @cached_property
    def active(self) -> list[Node]:
        """The operands that the result has a derivative by."""
        return [operand for operand in self.operands if operand.active] if self.node.active else []

    @property
    def is_curved(self) -> bool:
        """Whether it has a second derivative that is not zero."""
        return False

    @property
    def has_constant_jacobian(self) -> bool:
        """Whether its derivative is the same at every point and for all params."""
        return True

    @abstractmethod
    def forward(self, point: PointCache) -> Tensor: ...

    @abstractmethod
    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints: ...

    def indices(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(array, np.int64)).to(self.device)


class Elementwise(DenseOp):
    def __init__(self, node: Node, device: torch.device, fused: set[Node]) -> None:
        super().__init__(node, device)
        self.formula = Formula(node, fused, device)
        self.operands = self.formula.operands

    @cached_property
    def active(self) -> list[Node]:
        return list(self.formula.partials) if self.node.active else []

    @property
    def is_curved(self) -> bool:
        return bool(self.formula.second_partials)

    @property
    def has_constant_jacobian(self) -> bool:
        return self.formula.is_linear()

    def forward(self, point: PointCache) -> Tensor:
        return self.formula.evaluate(self.formula.value, point)

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        for operand in self.active:
            yield operand, self.formula.adjoint(adjoint, operand, point)


class View(DenseOp):
    def __init__(self, node: Node, device: torch.device) -> None:
        super().__init__(node, device)
        self._base = self.operands[0]
        self._is_reshape = node.size == self._base.size and node.data.steps == views.row_major(node.shape)
        self._shape_read = views.without_repeats(node)

    def read(self, tensor: Tensor, directions: int = 0) -> Tensor:
        """The view of a value or, if `directions` is given, of a tangent with that many."""
        shape, (strides, offset), axes = self.node.shape, self.node.data, self._permutation
        if axes is not None:
            return tensor.permute([0, *(axis + 1 for axis in axes)] if directions else axes)
        if directions:
            shape, strides = (directions, *shape), (self._base.size, *strides)
        if self._is_reshape:
            return tensor.reshape(shape)
        if shape == self._shape_read and (order := self._memory_order) is not None:
            # Unlike `as_strided`, autograd undoes these without a copy.
            return tensor.reshape([shape[axis] for axis in order]).permute([order.index(k) for k in range(len(order))])
        tensor = tensor.contiguous()
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    @cached_property
    def _permutation(self) -> list[int] | None:
        """The base's axes in the view's order, if that is all that the view changes."""
        axes = list(zip(self._base.shape, views.row_major(self._base.shape), strict=True))
        own = list(zip(self.node.shape, self.node.data.steps, strict=True))
        is_permuted = sorted(own) == sorted(axes) and len(set(axes)) == len(axes)
        return [axes.index(axis) for axis in own] if is_permuted else None

    @cached_property
    def _memory_order(self) -> list[int] | None:
        """The order of its axes in the base, if it reads each entry exactly once, but for broadcasting."""
        shape, steps = self._shape_read, self.node.data.steps
        order = sorted(range(len(shape)), key=lambda axis: -steps[axis])
        is_tiling = tuple(steps[axis] for axis in order) == views.row_major(tuple(shape[axis] for axis in order))
        return order if is_tiling and math.prod(shape) == self._base.size else None

    @cached_property
    def _overlapping_positions(self) -> Tensor | None:
        """The position in the base of each entry, if some may be the same, as those of sliding windows are."""
        if not views.may_overlap(self._shape_read, self.node.data.steps):
            return None
        return self.indices(views.strided(np.arange(self._base.size), self._shape_read, self.node.data).reshape(-1))

    def forward(self, point: PointCache) -> Tensor:
        return self.read(point.values[self._base])

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        base = self._base
        if self._is_reshape:
            yield base, adjoint.reshape(base.shape)
            return
        adjoint = adjoint.sum_to_size(self._shape_read)
        if self._memory_order is not None:
            yield base, adjoint.permute(self._memory_order).reshape(base.shape)
            return
        whole = adjoint.new_zeros(base.size)
        if self._overlapping_positions is None:
            whole.as_strided(self._shape_read, *self.node.data).copy_(adjoint)
        else:
            whole.scatter_add_(0, self._overlapping_positions, adjoint.reshape(-1))
        yield base, whole.view(base.shape)


class Gather(DenseOp):
    @cached_property
    def positions(self) -> Tensor:
        return self.indices(views.joined_positions(self.operands, self.node.data))

    def forward(self, point: PointCache) -> Tensor:
        joined = flat([point.values[operand] for operand in self.operands])
        return joined.index_select(0, self.positions).view(self.node.shape)

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        sizes = [operand.size for operand in self.operands]
        whole = adjoint.new_zeros(sum(sizes)).scatter_add_(0, self.positions, adjoint.reshape(-1))
        for operand, part in zip(self.operands, whole.split(sizes), strict=True):
            if operand.active:
                yield operand, part.view(operand.shape)


class Sum(DenseOp):
    def forward(self, point: PointCache) -> Tensor:
        return point.values[self.operands[0]].sum(self.node.data, keepdim=True)

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        yield self.operands[0], adjoint.expand(self.operands[0].shape)


class CumulativeSum(DenseOp):
    def forward(self, point: PointCache) -> Tensor:
        return point.values[self.operands[0]].cumsum(-1)

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        yield self.operands[0], adjoint.flip(-1).cumsum(-1).flip(-1)


class SparseProduct(DenseOp):
    @cached_property
    def _entries(self) -> tuple[Tensor, Tensor, Tensor]:
        matrix = self.node.data.tocoo()
        return (
            self.indices(matrix.row),
            self.indices(matrix.col),
            torch.from_numpy(matrix.data).to(self.device)[:, None],
        )

    def forward(self, point: PointCache) -> Tensor:
        (rows, cols, factors), operand = self._entries, point.values[self.operands[0]]
        return operand.new_zeros(self.node.shape).index_add(0, rows, factors * operand[cols])

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        rows, cols, factors = self._entries
        yield self.operands[0], adjoint.new_zeros(self.operands[0].shape).index_add_(0, cols, factors * adjoint[rows])


class MatrixProduct(DenseOp):
    @property
    def is_curved(self) -> bool:
        return len(self.active) == 2

    @property
    def has_constant_jacobian(self) -> bool:
        return any(operand.is_constant for operand in self.operands)

    def forward(self, point: PointCache) -> Tensor:
        return batched_matmul(*(point.values[operand] for operand in self.operands))

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        """Each adjoint gets its operand's layout, so that undoing a weight's transpose copies nothing."""
        left, right = self.operands
        a, b = point.values[left], point.values[right]
        if left.active:
            yield left, batched_matmul(adjoint, b.mT) if a.stride(-1) == 1 else batched_matmul(b, adjoint.mT).mT
        if right.active:
            yield right, batched_matmul(a.mT, adjoint) if b.stride(-1) == 1 else batched_matmul(adjoint.mT, a).mT


def batched_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for a batch `b`; a batch of one becomes a single, faster, matrix product."""
    return a @ b.squeeze(0)  # unlike that of b[0], its backward pass copies nothing


class Factored(DenseOp):
    """An operation on a factorised matrix. The first that needs the factors at a point computes them."""

    @property
    def has_constant_jacobian(self) -> bool:
        return False

    @property
    def is_curved(self) -> bool:
        return self.operands[1].active

    def factors(self, point: PointCache) -> Any:
        key = matrices, method = self.operands[0], self.node.data.method
        if key not in point.factors:
            point.factors[key] = _FACTORS_OF_METHOD[method](point.values[matrices])
        return point.factors[key]

    def rule(self, point: PointCache) -> Any:
        if self not in point.scratch:
            point.scratch[self] = self._make_rule(point)
        return point.scratch[self]

    def _make_rule(self, point: PointCache) -> MatrixRule:
        raise NotImplementedError

    def forward(self, point: PointCache) -> Tensor:
        return self.rule(point)(*(point.values[operand] for operand in self.operands[1:]))

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        for operand, part in zip(self.operands[1:], self.adjoints(point, adjoint), strict=True):
            if operand.active:
                yield operand, point.where_used(adjoint, part)

    def adjoints(self, point: PointCache, adjoint: Tensor) -> Sequence[Tensor]:
        """The adjoints of the matrix and any right sides. The latest are kept, since the Hessian needs them again."""
        matrix, latest = self.operands[1], point.scratch.get((self, "adjoints"))
        if latest is None or latest[0] is not adjoint:
            found = self.rule(point).vjp(adjoint, point.values[self.node], point.values[matrix], matrix.active)
            latest = point.scratch[self, "adjoints"] = adjoint, found
        return latest[1]


class MatrixSolve(Factored):
    @property
    def has_constant_jacobian(self) -> bool:
        return self.operands[1].is_constant

    def _make_rule(self, point: PointCache) -> MatrixRule:
        return (InverseRule if self._inverts else SolveRule)(self.factors(point), self.node.data.transposed)

    @cached_property
    def _inverts(self) -> bool:
        _, matrix, right = self.operands
        if self.node.data.method != "lu" or not right.is_constant or right.shape != matrix.shape:
            return False
        return torch.equal(right.data, identities_like(right.data))


class CholeskyFactor(Factored):
    def _make_rule(self, point: PointCache) -> MatrixRule:
        return CholeskyRule(self.factors(point))


class Determinant(Factored):
    """A determinant, or the logarithm of its absolute value."""

    def _make_rule(self, point: PointCache) -> MatrixRule:
        if self.node.kind is Kind.LOGDET:
            return LogDeterminantRule(self.factors(point))
        return DeterminantRule(self.factors(point), point.values[self.operands[0]])


class SignOrInfo(Factored):
    def forward(self, point: PointCache) -> Tensor:
        factors = self.factors(point)
        return (factors.sign if self.node.kind is Kind.SIGN else factors.info.double()).view(self.node.shape)


class OpaqueCall(DenseOp):
    """An operation without a rule, which autograd differentiates. It acts on each row of its first operand alone."""

    @property
    def is_curved(self) -> bool:
        return self.node.data.curved

    @property
    def has_constant_jacobian(self) -> bool:
        return False

    def _call(self, operands: list[Tensor]) -> Tensor:
        try:
            return self.node.data.function(*operands).reshape(self.node.shape)
        except Exception as error:
            if not is_failed_evaluation(error) and all(operand.isfinite().all() for operand in operands):
                raise
            # Outside its domain: NaN, joined to the operand so that the derivatives are NaN too.
            return operands[0].sum() * operands[0].new_full(self.node.shape, torch.nan)

    def forward(self, point: PointCache) -> Tensor:
        operands = [point.values[operand] for operand in self.operands]
        if self.node.active and not operands[0].requires_grad:
            return self.linearization(point).output.detach()  # so that one call serves the derivatives too
        with torch.set_grad_enabled(self.node.active):
            return self._call(operands)

    def linearization(self, point: PointCache) -> Linearization:
        if self not in point.scratch:
            rows, *others = (point.values[operand] for operand in self.operands)
            with torch.enable_grad():
                leaf = rows.detach().requires_grad_()
                point.scratch[self] = Linearization(self._call([leaf, *others]), [leaf])
        return point.scratch[self]

    def backward(self, point: PointCache, adjoint: Tensor) -> Adjoints:
        whole = adjoint.clone() if adjoint.storage_offset() % 2 else adjoint  # pairs may be viewed as complex numbers
        yield self.operands[0], point.where_used(adjoint, self.linearization(point).vjp(whole)[0])


_OP_OF_KIND: dict[Kind, type[DenseOp]] = {
    Kind.VIEW: View,
    Kind.GATHER: Gather,
    Kind.SUM: Sum,
    Kind.CUMSUM: CumulativeSum,
    Kind.SPARSE: SparseProduct,
    Kind.MATMUL: MatrixProduct,
    Kind.OPAQUE: OpaqueCall,
    Kind.SOLVE: MatrixSolve,
    Kind.CHOLESKY: CholeskyFactor,
    Kind.DET: Determinant,
    Kind.LOGDET: Determinant,
    Kind.SIGN: SignOrInfo,
    Kind.INFO: SignOrInfo,
}
_FACTORS_OF_METHOD: dict[str, Callable[[Tensor], Any]] = {
    "lu": LU,
    "cholesky": Cholesky,
    "lower": partial(Triangle, upper=False),
    "upper": partial(Triangle, upper=True),
}


def make_op(node: Node, device: torch.device, fused: set[Node]) -> DenseOp:
    return Elementwise(node, device, fused) if node.kind is Kind.ELEMENTWISE else _OP_OF_KIND[node.kind](node, device)
