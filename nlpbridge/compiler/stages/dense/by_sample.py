"""The Jacobian of a batch's results by the weights that its samples share, from one backward pass.

In `y = tanh(x @ w) @ v`, row i of each intermediate tensor reaches only `y[i]`: that result *owns* those entries. So
the adjoints of all results fit in one tensor, without mixing. Only the tensors that several results share, which are
the weights and what is made of them alone, get a separate adjoint for each result. This is what `vmap(grad(f))` costs.
If a sample has several results, each takes a pass.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node, Shape
from nlpbridge.compiler.stages.dense.operations import Operations
from nlpbridge.compiler.stages.dense.ops import DenseOp, Elementwise, Gather, MatrixProduct, SparseProduct, Sum, View
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Indices

NOBODY, SEVERAL = -1, -2  # in an array of owners, in place of a sample's number
MOST_PASSES = 32
MOST_PADDING = 8  # the factor by which a matrix may grow when all samples get equally many lines

Adjoints = Iterator[tuple[Node, Tensor]]
Step = Callable[[PointCache, Tensor], Adjoints]


class _DoesNotSeparate(Exception):
    """The samples are mixed in a way that one pass cannot keep apart."""


def plan_passes(operations: Operations, outputs: Mapping[Node, int], most_work: int) -> list[Pass] | None:
    """The passes for the outputs that start at these rows. None unless they touch at most `most_work` numbers."""
    passes: list[Pass] = []
    for output, start in outputs.items():
        if not output.active or not output.shape:
            return None
        # The longest axis is taken for the batch.
        places = np.moveaxis(np.arange(output.size).reshape(output.shape), int(np.argmax(output.shape)), -1)
        for entries in places.reshape(-1, places.shape[-1]):
            try:
                passes.append(Pass(operations, output, entries, start + entries))
            except _DoesNotSeparate:
                return None
            if len(passes) > MOST_PASSES or sum(each.work for each in passes) > most_work:
                return None
    return passes


class Pass:
    """For one result of each sample: these flat `entries` of `output`, which are these `rows` of the Jacobian."""

    def __init__(self, operations: Operations, output: Node, entries: Indices, rows: Indices) -> None:
        self.rows, self._count, self._device = rows, len(entries), operations.device
        self._output, self._inputs = output, operations.active_inputs
        ops = operations.needed_by([output])[::-1]
        own = np.full(output.size, NOBODY, np.int32)
        own[entries] = np.arange(self._count)
        self._owners = _owners(ops, output, own.reshape(output.shape))
        self._shared = {node for node, owners in self._owners.items() if (owners == SEVERAL).any()} | {*self._inputs}
        if output in self._shared:
            raise _DoesNotSeparate
        self._seed = torch.from_numpy(self._owners[output] != NOBODY).to(self._device, torch.float64)
        self._steps = [(op.node, self._step(op)) for op in ops if op.node in self._owners]
        self.work = sum(node.size for node in self._owners) + self._count * sum(node.size for node in self._shared)

    def jacobian(self, point: PointCache) -> Tensor:
        """Its rows, over all the stage's active inputs."""
        adjoints = {self._output: self._seed}
        for node, step in self._steps:
            for operand, part in step(point, adjoints.pop(node)):
                adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
        parts = [adjoints[x] if x in adjoints else self._seed.new_zeros(self._count, x.size) for x in self._inputs]
        return torch.cat([part.reshape(self._count, -1) for part in parts], 1)

    def _step(self, op: DenseOp) -> Step:
        """From the adjoint of the operation's result, those of its operands. A shared one leads with the samples."""
        if self._shared.isdisjoint(op.active):
            return op.backward
        if isinstance(op, MatrixProduct):
            return self._through_product(op)
        spreads = {operand: self._spreading(op, operand) for operand in op.active}

        def step(point: PointCache, adjoint: Tensor) -> Adjoints:
            for operand, spread in spreads.items():
                scaled = op.formula.scale(adjoint, operand, point) if isinstance(op, Elementwise) else adjoint
                yield operand, spread(scaled)

        return step

    def _spreading(self, op: DenseOp, operand: Node) -> Callable[[Tensor], Tensor]:
        """Adds each entry of the result's adjoint to the entry of the operand's that it was read from."""
        count, size, shape, is_shared = self._count, operand.size, operand.shape, op.node in self._shared
        sources, targets = _reads(op, operand)
        if is_shared and isinstance(op, Elementwise | View) and np.array_equal(targets, np.arange(size)):  # a reshape
            return lambda adjoint: adjoint.reshape(count, *shape)
        kept = np.ones(len(sources), bool)
        if not is_shared:
            owners = self._owners[op.node].reshape(-1)[sources].astype(np.int64)
            kept, targets = owners != NOBODY, targets + owners * size * (operand in self._shared)
        whole = (count, *shape) if operand in self._shared else shape
        lead, length = ((count,), size) if is_shared else ((), int(np.prod(whole)))
        picked, places = op.indices(sources[kept]), op.indices(targets[kept])
        factors = None
        if isinstance(op, SparseProduct):
            factors = torch.from_numpy(np.repeat(op.node.data.data, shape[1])[kept]).to(self._device)

        def spread(adjoint: Tensor) -> Tensor:
            parts = adjoint.reshape(*lead, -1).index_select(-1, picked)
            parts = parts if factors is None else parts * factors
            return parts.new_zeros(*lead, length).index_add_(-1, places, parts).view(whole)

        return spread

    def _through_product(self, op: MatrixProduct) -> Step:
        left, right = op.operands
        if op.node in self._shared:
            return partial(_through_shared_product, op)
        if op.node.shape[0] != 1 or len(self._shared.intersection(op.active)) != 1 or left is right:
            raise _DoesNotSeparate
        # With the weights on the left, this works on the transposed product.
        is_turned = left in self._shared and left.active
        weights, data = (left, right) if is_turned else (right, left)
        owners = _merged_along(self._owners[op.node], (1 if is_turned else 2,)).reshape(-1)
        table = _lines_of_each(owners, self._count)
        lines, is_padding = op.indices(table), torch.from_numpy(table == NOBODY).to(self._device)[..., None]
        has_padding = bool((table == NOBODY).any())

        def by_owner(matrix: Tensor) -> Tensor:
            return matrix[lines].masked_fill_(is_padding, 0.0) if has_padding else matrix[lines]

        def turned(tensor: Tensor) -> Tensor:
            return tensor.mT if is_turned else tensor

        def step(point: PointCache, adjoint: Tensor) -> Adjoints:
            adjoint = turned(adjoint)[0]
            if data.active:
                yield data, turned(adjoint @ turned(point.values[weights]).mT)
            yield weights, turned(by_owner(turned(point.values[data])[0]).mT @ by_owner(adjoint))[:, None]

        return step


def _lines_of_each(owners: Ints, count: int) -> Indices:
    """For each sample, the lines of a matrix that it owns, padded with NOBODY."""
    if (owners == SEVERAL).any():
        raise _DoesNotSeparate
    used = np.flatnonzero(owners != NOBODY)
    used = used[np.argsort(owners[used], kind="stable")]
    turns = np.arange(len(used)) - np.searchsorted(owners[used], owners[used])
    most = int(turns.max(initial=0)) + 1
    if count * most > MOST_PADDING * max(count, len(owners)):
        raise _DoesNotSeparate
    table = np.full((count, most), NOBODY)
    table[owners[used], turns] = used
    return table


def _through_shared_product(op: MatrixProduct, point: PointCache, adjoint: Tensor) -> Adjoints:
    left, right = op.operands
    if left.active:
        yield left, adjoint @ point.values[right].mT
    if right.active:
        yield right, point.values[left].mT @ adjoint


def _owners(ops: Sequence[DenseOp], output: Node, of_output: Ints) -> dict[Node, Ints]:
    """For each entry of each node, the sample that it reaches. `ops` are in reverse order."""
    found = {output: of_output}
    for op in ops:
        owners = found[op.node]
        is_shared = (owners == SEVERAL).any()
        for operand in op.active:
            if not isinstance(op, Elementwise | View | Gather | Sum | SparseProduct | MatrixProduct):
                raise _DoesNotSeparate
            passed = np.full(operand.shape, SEVERAL, np.int32) if is_shared else _passed_back(op, operand, owners)
            found[operand] = _merged_along(np.stack([found[operand], passed]), (0,))[0] if operand in found else passed
    return found


def _passed_back(op: DenseOp, operand: Node, owners: Ints) -> Ints:
    if isinstance(op, MatrixProduct):
        if op.operands[0] is op.operands[1]:
            raise _DoesNotSeparate
        return np.broadcast_to(_merged_along(owners, (2 if operand is op.operands[0] else 1,)), operand.shape)
    if isinstance(op, Sum) or (isinstance(op, Elementwise) and operand.shape == op.node.shape):
        return np.broadcast_to(owners, operand.shape)
    sources, targets = _reads(op, operand)
    readers = owners.reshape(-1)[sources]
    readers, targets = readers[readers != NOBODY], targets[readers != NOBODY]
    found = np.full(operand.size, NOBODY, np.int32)
    found[targets] = readers
    found[targets[found[targets] != readers]] = SEVERAL
    return found.reshape(operand.shape)


def _merged_along(owners: Ints, axes: Shape) -> Ints:
    """The one owner of all entries along these axes, which stay with length 1."""
    last = owners.max(axes, keepdims=True)
    disagrees = (owners == SEVERAL) | ((owners != last) & (owners != NOBODY))
    return np.where(disagrees.any(axes, keepdims=True), SEVERAL, last)


def _reads(op: DenseOp, operand: Node) -> tuple[Indices, Indices]:
    """Pairs of flat positions: an entry of the result, and an entry of the operand that it is computed from."""
    node, own = op.node, np.arange(operand.size).reshape(operand.shape)
    every = np.arange(node.size)
    if isinstance(op, Sum):
        return np.broadcast_to(every.reshape(node.shape), operand.shape).reshape(-1), own.reshape(-1)
    if isinstance(op, Elementwise):
        return every, np.broadcast_to(own, node.shape).reshape(-1)
    if isinstance(op, View):
        return every, views.strided(own, node.shape, node.data).reshape(-1)
    if isinstance(op, SparseProduct):
        entries = node.data.tocoo()
        return every.reshape(node.shape)[entries.row].reshape(-1), own[entries.col].reshape(-1)
    numbers = [k for k, each in enumerate(op.operands) if each is operand]
    sources = np.flatnonzero(np.isin(node.data.sources, numbers))
    return sources, node.data.positions.reshape(-1)[sources].astype(np.int64)
