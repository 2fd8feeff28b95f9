"""A dense stage: a region of the graph, run as PyTorch operations on whole tensors.

For `tanh(x @ w1) @ w2` on a batch `x`, it has three operations, and gives:

    values, vjp    by one forward and one reverse sweep over them (ops.py)
    patterns       from the inputs that each entry depends on (sparsity.py): one block per sample
    Jacobian       by vector forward mode, in as many directions as one sample has inputs (tangents.py)
    Hessian        from those tangents and the adjoints, at the tanh alone (hessian.py)

Where tangents would be too large or too slow, a matrix comes from autograd's backward passes instead (colouring.py).
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.autograd_products import Linearization, flat
from nlpbridge.compiler.autodiff.triplets import check_size, pattern_of
from nlpbridge.compiler.capture.faults import quote_line
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.dense import hessian, sparsity
from nlpbridge.compiler.stages.dense.formula import fused_nodes, magnitudes
from nlpbridge.compiler.stages.dense.ops import DenseOp, Elementwise, OpaqueCall, make_op
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.compiler.stages.dense.tangents import TangentPlan, tangent_of
from nlpbridge.compiler.stages.stage import Params, SparseBlock, Stage, full_rectangle, full_triangle
from nlpbridge.errors import warn
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Indices, Mask, Structure, Vector

logger = logging.getLogger(__name__)

# These two bound memory. Past either, backward passes take over, whose batches are of a bounded size.
# The entries of all tangents, which are alive together: 1.2 GB.
MAX_TANGENTS = 150_000_000
# The entries of all Hessian blocks. Each has an index as well as a value, so this is 0.8 GB.
MAX_BLOCK_ENTRIES = 50_000_000
# Below this many entries of tangents, the fixed cost of autograd's backward passes is more than they could save.
FEW_TANGENTS = 2_000_000


class DenseStage(Stage):
    def __init__(self, region: Region, device: torch.device, strong_zeros: bool) -> None:
        """`strong_zeros` says that a `where` outside may discard an output, whose NaN must then spoil nothing."""
        began = time.perf_counter()
        super().__init__(region, device)
        fused = fused_nodes(region)
        inlined = fused | magnitudes(region)
        self._ops = {node: make_op(node, device, inlined) for node in region.nodes if node not in fused}
        used = (operand for op in self._ops.values() for operand in op.operands)
        self._constants = {node: node.tensor().to(device) for node in used if node.is_constant}
        formulas = [op.formula for op in self._ops.values() if isinstance(op, Elementwise)]
        may_cancel = any(each.is_steep for each in formulas) and any(each.has_fixed_factor for each in formulas)
        self._strong_zeros = strong_zeros or may_cancel or any(each.strong_zeros for each in formulas)
        self._first_columns = dict(
            zip(self.active, np.cumsum([0] + [n.size for n in self.active]).tolist(), strict=False)
        )
        self._point: PointCache | None = None
        self._columns: dict[Node, Ints] = {}
        self._tangent_plans: dict[Node, TangentPlan] = {}
        self._constant_tangents: dict[Node, Tensor] = {}
        self._log_plan(began, "%d nodes as %d operations on %s", len(region.nodes), len(self._ops), device)

    @cached_property
    def is_affine(self) -> bool:  # type: ignore[override]
        return all(op.has_constant_jacobian for op in self._needed(self.region.outputs))

    def set_params(self, params: Params) -> None:
        super().set_params(params)
        self._params = {node: tensor.to(self.device, torch.float64) for node, tensor in self._params.items()}

    def forget(self) -> None:
        super().forget()
        self._point = None

    def outputs(self) -> list[Tensor]:
        return [self._evaluated().values[node] for node in self.region.outputs]

    def linearize(self) -> Linearization:
        leaves = {node: self.inputs[node].detach().requires_grad_() for node in self.active}
        with torch.enable_grad():
            values = self._forward(self.inputs | leaves, self._point is not None and self._point.strong_zeros).values
            output = flat([values[node] for node in self.region.outputs])
        return Linearization(output, list(leaves.values()), max(node.size for node in self._ops))

    def gradcheck(self, order: int) -> None:
        for op in self._untrusted:
            op.node.data.gradcheck(order)

    def backward(self, seed: Tensor) -> list[Tensor]:
        adjoints = self._backward(seed, keep=False)
        return [adjoints[node] if node in adjoints else seed.new_zeros(node.shape) for node in self.active]

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """If the results hold a NaN that strong zeros might remove, computes them again with those."""
        found = super().fetch(compute, sizes)
        if self._strong_zeros and any(np.isnan(part.sum()) for part in found) and not self._evaluated().strong_zeros:
            logger.debug("a dense stage met a NaN, so it computes this point again with strong zeros")
            self._evaluated().use_strong_zeros()
            self._linearization = self._gradient_linearization = None
            return super().fetch(compute, sizes)
        return found

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        self.gradcheck(1)
        began = time.perf_counter()
        starts = np.cumsum([0] + [node.size for node in self.region.outputs]).tolist()
        outputs = {n: at for n, at in zip(self.region.outputs, starts, strict=False) if wanted[at : at + n.size].any()}
        needed = self._needed(outputs)
        try:
            storage = self._plan_tangents(outputs)
        except sparsity.TooManyColumns:
            self._log_plan(began, "Jacobian by backward passes, as its entries depend on too many inputs to list")
            self._warn_of_fallback("Jacobian", needed, "taken to be dense")
            return self.jacobian_by_colouring(full_rectangle(np.flatnonzero(wanted), self._input_columns(outputs)))
        outputs = {node: start for node, start in outputs.items() if node in self._columns}
        structure, picks = self._output_entries(outputs)
        if storage > FEW_TANGENTS:
            colouring = Colouring(*structure, self.height, False, self.device)
            # A backward pass reads and writes each tensor about once.
            limit = min(MAX_TANGENTS, 2 * colouring.passes * sum(op.node.size for op in needed))
            if storage > limit:
                self._log_plan(
                    began, "Jacobian by backward passes, as tangents take %d numbers, over %d", storage, limit
                )
                return self.jacobian_by_colouring(structure, colouring)
        self._log_plan(began, "Jacobian of %d entries from tangents of %d numbers", len(structure[0]), storage)

        def compute() -> list[Tensor]:
            tangents = self._with_tangents(needed).tangents
            return [flat([tangents[node].reshape(-1)[pick] for node, pick in zip(outputs, picks, strict=True)])]

        return SparseBlock(*structure, lambda: self.fetch(compute, [len(structure[0])])[0] if outputs else np.zeros(0))

    def hessian_block(self) -> SparseBlock:
        began = time.perf_counter()
        curved = [op for op in self._needed(self.region.outputs) if hessian.curved_operands(op)]
        operands = [operand for op in curved for operand in hessian.curved_operands(op)]
        try:
            storage = self._plan_tangents(operands)
            terms = [(op, blocks) for op in curved for blocks in hessian.blocks_of(op, self._columns)]
            if sum(blocks.size for _, blocks in terms) > MAX_BLOCK_ENTRIES:
                raise sparsity.TooManyColumns
        except sparsity.TooManyColumns:
            structure = full_triangle(self._input_columns(operands))
            self.gradcheck(2)
            self._log_plan(began, "Hessian by backward passes, as its entries depend on too many inputs to list")
            self._warn_of_fallback("Hessian", curved, "taken to be dense, and computed row by row")
            return self.hessian_by_colouring(structure)
        self.gradcheck(2)
        structure, slots = _block_slots([blocks for _, blocks in terms])
        storage += max((blocks.scratch for _, blocks in terms), default=0)
        if storage > MAX_TANGENTS:
            self._log_plan(
                began, "Hessian by backward passes, as tangents take %d numbers, over %d", storage, MAX_TANGENTS
            )
            self._warn_of_fallback("Hessian", curved, "computed row by row")
            return self.hessian_by_colouring(structure)
        needed, size = self._needed(operands), len(structure[0])
        places = [torch.from_numpy(own).to(self.device) for own in slots]
        # An entry of a block and its transpose fall on one place of the lower triangle only if that is on the diagonal.
        doubling = torch.from_numpy(1.0 + (structure[0] == structure[1])).to(self.device)
        self._log_plan(began, "Hessian of %d entries from tangents of %d numbers", size, storage)

        def compute(seed: Tensor) -> list[Tensor]:
            point, adjoints, sums = (
                self._with_tangents(needed),
                self._backward(seed, keep=True),
                seed.new_zeros(size + 1),
            )
            for (op, blocks), own in zip(terms, places, strict=True):
                sums.scatter_add_(0, own, blocks.compute(point, adjoints[op.node]).reshape(-1))
            return [sums[:size] * doubling]

        return SparseBlock(*structure, lambda seed: self.fetch(lambda: compute(self.seed(seed, 2)), [size])[0])

    def tangent_bytes(self) -> dict[Node, int]:
        return {node: 8 * node.size * tangent.columns.shape[-1] for node, tangent in self._tangent_plans.items()}

    @cached_property
    def _untrusted(self) -> list[DenseOp]:
        return [
            op for op in self._ops.values() if isinstance(op, OpaqueCall) and op.node.active and op.node.data.gradcheck
        ]

    @cached_property
    def _differentiated(self) -> list[DenseOp]:
        return self._needed(self.region.outputs)

    def _needed(self, nodes: Iterable[Node]) -> list[DenseOp]:
        """The operations that the derivatives of these nodes pass through, in order."""
        needed, found = set(nodes), []
        for op in reversed(self._ops.values()):
            if op.node in needed and op.node.active:
                needed.update(op.active)
                found.append(op)
        return found[::-1]

    def _forward(self, inputs: dict[Node, Tensor], strong_zeros: bool = False) -> PointCache:
        point = PointCache(self._constants | inputs, strong_zeros)
        for node, op in self._ops.items():
            point.values[node] = op.forward(point)
        return point

    def _evaluated(self) -> PointCache:
        if self._point is None:
            self._point = self._forward(self.inputs)
        return self._point

    def _backward(self, seed: Tensor, keep: bool) -> dict[Node, Tensor]:
        """The adjoints of the inputs; with `keep`, of every operation."""
        self.gradcheck(1)
        point, outputs = self._evaluated(), self.region.outputs
        parts = seed.split([node.size for node in outputs])
        adjoints = {node: part.view(node.shape) for node, part in zip(outputs, parts, strict=True)}
        for op in reversed(self._differentiated):
            for operand, part in op.backward(point, adjoints[op.node] if keep else adjoints.pop(op.node)):
                adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
        return adjoints

    def _plan_tangents(self, nodes: Iterable[Node]) -> int:
        """Find the columns of these nodes. Returns how many numbers their tangents take."""
        nodes = list(nodes)
        needed = self._needed(nodes)
        for node in {*nodes, *(operand for op in needed for operand in op.active)}:
            if node in self._first_columns and node not in self._columns:
                self._columns[node] = sparsity.of_input(self._first_columns[node], node.shape)
                self._constant_tangents[node] = torch.ones(1, *node.shape, dtype=torch.float64, device=self.device)
        for op in needed:
            if op.node not in self._columns and any(operand in self._columns for operand in op.active):
                self._tangent_plans[op.node] = tangent_of(op, self._columns)
                self._columns[op.node] = self._tangent_plans[op.node].columns
        planned = [(op.node, self._tangent_plans[op.node]) for op in needed if op.node in self._tangent_plans]
        kept = sum(node.size * tangent.columns.shape[-1] for node, tangent in planned)
        return kept + max((tangent.scratch for _, tangent in planned), default=0)

    def _with_tangents(self, ops: Sequence[DenseOp]) -> PointCache:
        """The point, with the tangents of these operations. Those that never change are computed once."""
        point, constant = self._evaluated(), self._constant_tangents
        point.tangents.update(constant)
        for op in ops:
            if op.node not in point.tangents and op.node in self._tangent_plans:
                point.tangents[op.node] = self._tangent_plans[op.node].compute(point)
                if op in self._constant_ops:
                    constant[op.node] = point.tangents[op.node]
        return point

    @cached_property
    def _constant_ops(self) -> set[DenseOp]:
        """Those whose tangents are the same at every point, as a network's first layer's are."""
        fixed = set(self.active)
        for op in self._differentiated:
            if op.has_constant_jacobian and fixed.issuperset(op.active):
                fixed.add(op.node)
        return {self._ops[node] for node in fixed.difference(self.active)}

    def _output_entries(self, outputs: dict[Node, int]) -> tuple[Structure, list[Tensor]]:
        """The Jacobian's pattern, and where its entries are in each output's flat tangent."""
        rows, cols, picks = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], []
        for node, start in outputs.items():
            own = self._columns[node]
            check_size(int((own != sparsity.UNUSED).sum()) * (node.size * own.shape[-1] // own.size), order=1)
            columns = np.broadcast_to(own, (*node.shape, own.shape[-1])).reshape(node.size, -1)
            entry, direction = np.nonzero(columns != sparsity.UNUSED)
            rows.append(start + entry)
            cols.append(columns[entry, direction])
            picks.append(torch.from_numpy(direction * node.size + entry).to(self.device))
        return (np.concatenate(rows), np.concatenate(cols)), picks

    def _input_columns(self, nodes: Iterable[Node]) -> Indices:
        """All columns of the inputs that these nodes have derivatives by."""
        nodes = list(nodes)
        reached = {*nodes, *(operand for op in self._needed(nodes) for operand in op.active)}
        return np.flatnonzero(np.repeat([node in reached for node in self.active], [node.size for node in self.active]))

    def _log_plan(self, began: float, message: str, *details: object) -> None:
        if logger.isEnabledFor(logging.DEBUG):
            milliseconds = 1e3 * (time.perf_counter() - began)
            prefix = "dense stage of %d outputs by %d inputs, planned in %.1f ms: "
            logger.debug(prefix + message, self.height, self.width, milliseconds, *details)

    def _warn_of_fallback(self, matrix: str, ops: Sequence[DenseOp], route: str) -> None:
        line = max((op.node for op in ops), key=lambda node: node.size).line
        warn(
            f"The tensors at {quote_line(line)} depend on too many variables to carry all their derivatives at once, "
            f"so their {matrix} is {route}, which is slower. "
            'A smaller batch or hessian="limited-memory" may be faster.'
        )


def _block_slots(terms: Sequence[hessian.HessianBlocks]) -> tuple[Structure, Sequence[Indices]]:
    """The lower triangle that the blocks fill, and each entry's place in it. Padding goes just past its end."""
    larger = [np.maximum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    smaller = [np.minimum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    rows, cols = (np.concatenate([np.zeros(0, np.int32), *side]) for side in (larger, smaller))
    used = rows != sparsity.UNUSED
    structure, places = pattern_of(rows[used], cols[used])
    check_size(len(structure[0]), order=2)
    slots = np.full(len(rows), len(structure[0]), np.int64)
    slots[used] = places
    return structure, np.split(slots, np.cumsum([blocks.size for blocks in terms], dtype=int))[:-1]
