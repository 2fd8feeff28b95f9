"""A dense stage: a region of the graph, run as PyTorch operations on whole tensors.

For `tanh(x @ w1) @ w2` on a batch `x`, it has three operations, and gives:

    values, vjp    by one forward and one reverse sweep over them (ops.py)
    patterns       from the inputs that each entry depends on (sparsity.py): one block per sample
    Jacobian       by vector forward mode, in as many directions as one sample has inputs (tangents.py)
    Hessian        from those tangents and the adjoints, at the tanh alone (hessian.py)

Where tangents would be too large or too slow, a matrix comes from backward passes instead (colouring.py), and a
Jacobian's pattern from the inputs that its rows reach (reach.py). A large network that needs no tangents runs under
autograd, on PyTorch's own kernels (tape.py).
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
from nlpbridge.compiler import cliffs
from nlpbridge.compiler.autodiff import triplets
from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.capture.faults import quote_line
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.partition import Region, pass_cost
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.dense import hessian, reach, sparsity
from nlpbridge.compiler.stages.dense.formula import fused_nodes, magnitudes
from nlpbridge.compiler.stages.dense.ops import DenseOp, Elementwise, OpaqueCall, make_op
from nlpbridge.compiler.stages.dense.point import Factors, PointCache
from nlpbridge.compiler.stages.dense.tangents import TangentPlan, tangent_of
from nlpbridge.compiler.stages.dense.tape import Tape, gradient, usable_shortcuts
from nlpbridge.compiler.stages.stage import Params, SparseBlock, Stage, full_triangle
from nlpbridge.errors import warn
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Indices, Mask, Structure, Vector

logger = logging.getLogger(__name__)

# These two bound memory, as does the memory at hand. Past them, backward passes take over, in bounded batches.
# The entries of the tangents that are alive together: 1.2 GB.
MAX_TANGENTS = 150_000_000
# The entries of the Hessian blocks whose places are listed, and the bytes for each while that is done.
MAX_BLOCK_ENTRIES, BYTES_PER_BLOCK_ENTRY = 50_000_000, 50
# Finding the pattern of blocks with more entries than this would take over ten seconds, so it is taken to be dense.
MAX_VISITED_ENTRIES = 2_000_000_000
# Below this many entries of tangents, the fixed cost of autograd's backward passes is more than they could save.
FEW_TANGENTS = 2_000_000
# With this many entries in all its tensors, a stage gains more from autograd's kernels than their overhead costs.
LARGE = 200_000
# A pass for a row of the Hessian goes through the forward pass and the backward pass.
PASSES_PER_HESSIAN_ROW = 2
# In scalar operations: a Hessian that takes about ten seconds.
SLOW_HESSIAN = 20_000_000_000


class DenseStage(Stage):
    def __init__(self, region: Region, device: torch.device, strong_zeros: bool) -> None:
        """`strong_zeros` says that a `where` outside may discard an output, whose NaN must then spoil nothing."""
        began = time.perf_counter()
        super().__init__(region, device)
        fused = fused_nodes(region)
        inlined = fused | magnitudes(region)
        self._ops = {node: make_op(node, device, inlined) for node in region.nodes if node not in fused}
        self._on_device: dict[Node, Tensor] = {}
        self._is_network = bool(usable_shortcuts(region)) or sum(node.size for node in region.nodes) > LARGE
        self._is_taped = self._is_network  # until a matrix needs tangents, and so the values of all nodes
        formulas = [op.formula for op in self._ops.values() if isinstance(op, Elementwise)]
        may_cancel = any(each.is_steep for each in formulas) and any(each.has_fixed_factor for each in formulas)
        self._strong_zeros = strong_zeros or may_cancel or any(each.strong_zeros for each in formulas)
        self._first_columns = dict(
            zip(self.active, np.cumsum([0] + [n.size for n in self.active]).tolist(), strict=False)
        )
        self._point: PointCache | None = None
        self._factors: Factors = {}  # at this point, for the sweeps and the tape alike
        self._columns: dict[Node, Ints] = {}
        self._tangent_plans: dict[Node, TangentPlan] = {}
        self._constant_tangents: dict[Node, Tensor] = {}
        self._shared_tangents: set[Node] = set()  # the Jacobian's, which the Hessian leaves in the point
        self._log_plan(began, "%d nodes as %d operations on %s", len(region.nodes), len(self._ops), device)

    @cached_property
    def is_affine(self) -> bool:  # type: ignore[override]
        return all(op.has_constant_jacobian for op in self._needed(self.region.outputs))

    def set_params(self, params: Params) -> None:
        super().set_params(params)
        self._params = {node: tensor.to(self.device, torch.float64) for node, tensor in self._params.items()}

    def forget(self) -> None:
        super().forget()
        self._point, self._factors = None, {}

    def values(self) -> Vector:
        return super().fetch(lambda: [flat(self.outputs())], [self.height])[0]

    def outputs(self) -> list[Tensor]:
        if not self._uses_tape:
            return [self._evaluated().values[node] for node in self.region.outputs]
        if self._linearization is None:
            self._linearization = self.linearize()
        return [self._linearization.output]

    def linearize(self) -> Linearization:
        leaves = {node: self.inputs[node].detach().requires_grad_() for node in self.active}
        with torch.enable_grad():
            if not self._has_strong_zeros:
                return self._tape.linearize(self.inputs, leaves, self._factors)
            values = self._forward(self.inputs | leaves, strong_zeros=True).values
            output = flat([values[node] for node in self.region.outputs])
        return Linearization(output, list(leaves.values()), max(node.size for node in self._ops))

    def gradcheck(self, order: int) -> None:
        for op in self._untrusted:
            op.node.data.gradcheck(order)

    def backward(self, seed: Tensor) -> list[Tensor]:
        if self._uses_tape:
            return gradient(self.linearization(1), seed)
        adjoints = self._backward(seed, keep=False)
        return [adjoints[node] if node in adjoints else seed.new_zeros(node.shape) for node in self.active]

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """If the results hold a NaN that strong zeros might remove, computes them again with those."""
        found = super().fetch(compute, sizes)
        if self._strong_zeros and any(np.isnan(part.sum()) for part in found) and not self._has_strong_zeros:
            logger.debug("a dense stage met a NaN, so it computes this point again with strong zeros")
            self._evaluated().use_strong_zeros()
            self._linearization = self._gradient_linearization = None
            return super().fetch(compute, sizes)
        return found

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        self.gradcheck(1)
        began, rows = time.perf_counter(), np.flatnonzero(wanted)
        starts = np.cumsum([0] + [node.size for node in self.region.outputs]).tolist()
        outputs = {n: at for n, at in zip(self.region.outputs, starts, strict=False) if wanted[at : at + n.size].any()}
        needed = self._needed(outputs)
        if self._is_network and len(rows) and (structure := self._pattern_of_long_rows(rows)) is not None:
            self._log_plan(began, "Jacobian by backward passes, as its rows are few and long")
            return self.jacobian_by_colouring(structure)
        try:
            storage = self._plan_tangents(outputs)
        except sparsity.TooManyColumns:
            self._log_plan(began, "Jacobian by backward passes, as its entries depend on too many inputs to list")
            if len(rows) > reach.BITS**2:  # too many to follow, unless they could as well be dense
                check_size(len(rows) * len(self._input_columns(outputs)), order=1)
            return self.jacobian_by_colouring(self._pattern_of_rows(rows))
        outputs = {node: start for node, start in outputs.items() if node in self._columns}
        structure, picks = self._output_entries(outputs)
        if storage > FEW_TANGENTS:
            colouring = Colouring(*structure, self.height, False, self.device)
            # A backward pass reads and writes each tensor about once.
            limit = min(_room_for_tangents(), 2 * colouring.passes * sum(op.node.size for op in needed))
            if storage > limit:
                self._log_plan(
                    began, "Jacobian by backward passes, as tangents take %d numbers, over %d", storage, limit
                )
                return self.jacobian_by_colouring(structure, colouring)
        self._log_plan(began, "Jacobian of %d entries from tangents of %d numbers", len(structure[0]), storage)
        self._is_taped = False
        self._shared_tangents.update(op.node for op in needed)

        def compute() -> list[Tensor]:
            point = self._evaluated()
            point.tangents.update(self._constant_tangents)
            for op in needed:
                self._add_tangent(op, point)
            return [flat([point.tangents[node].reshape(-1)[pick] for node, pick in zip(outputs, picks, strict=True)])]

        return SparseBlock(*structure, lambda: self.fetch(compute, [len(structure[0])])[0] if outputs else np.zeros(0))

    def hessian_block(self) -> SparseBlock:
        began = time.perf_counter()
        curved = [op for op in self._differentiated if hessian.curved_operands(op)]
        operands = [operand for op in curved for operand in hessian.curved_operands(op)]
        if curved and cliffs.may_have_large_blocks(self.region.nodes):
            own = {node.line for node in self.region.nodes}
            for cliff in cliffs.large_blocks(self.region.outputs, order=2):
                if cliff.line in own:
                    warn(f"The problem {cliff}")
        if self._is_network and curved:
            self._check_first_block(curved[-1])
        try:
            storage = self._plan_tangents(operands)
            terms = {op: list(hessian.blocks_of(op, self._columns)) for op in curved}
            layouts = list({blocks.layout: blocks for own in terms.values() for blocks in own}.values())
            if (listed := sum(blocks.size for blocks in layouts)) > MAX_VISITED_ENTRIES:
                raise sparsity.TooManyColumns
        except sparsity.TooManyColumns:
            structure = full_triangle(self._input_columns(operands))
            self.gradcheck(2)
            self._log_plan(began, "Hessian by backward passes, as its entries depend on too many inputs to list")
            self._warn_of_fallback(curved, "taken to be dense, and computed row by row")
            return self.hessian_by_colouring(structure)
        self.gradcheck(2)
        sweep = hessian.Sweep(self._differentiated, self._needed(operands), terms)
        if max(storage, listed) > FEW_TANGENTS:
            structure = hessian.triangle_of(layouts, self.width)
            colouring = Colouring(*structure, self.width, True, self.device)
            by_passes = PASSES_PER_HESSIAN_ROW * colouring.passes * pass_cost(n for n in self.region.nodes if n.active)
            storage, limit = sweep.peak(self._tangent_plans), _room_for_tangents()
            reason = ""
            if storage > limit:
                reason = f"tangents take {storage} numbers, over {limit}"
            elif listed > min(MAX_BLOCK_ENTRIES, triplets.memory_at_hand() // (2 * BYTES_PER_BLOCK_ENTRY)):
                reason = f"its blocks have {listed} entries"
            elif by_passes < sweep.cost(self._tangent_plans):
                reason = "those cost less than tangents"
            if reason:
                self._log_plan(began, "Hessian by backward passes, as %s", reason)
                if by_passes > SLOW_HESSIAN:
                    self._warn_of_fallback(curved, "computed row by row")
                return self.hessian_by_colouring(structure, colouring)
        structure, slots = hessian.slots_of(layouts)
        size = len(structure[0])
        by_layout = {b.layout: torch.from_numpy(own).to(self.device) for b, own in zip(layouts, slots, strict=True)}
        places = {op: [by_layout[blocks.layout] for blocks in own] for op, own in terms.items()}
        # An entry of a block and its transpose fall on one place of the lower triangle only if that is on the diagonal.
        doubling = torch.from_numpy(1.0 + (structure[0] == structure[1])).to(self.device)
        self._log_plan(began, "Hessian of %d entries from tangents of %d numbers", size, storage)
        self._is_taped = self._is_taped and not size

        def compute(seed: Tensor) -> list[Tensor]:
            point, adjoints, sums = self._evaluated(), self._backward(seed, keep=True), seed.new_zeros(size + 1)
            point.tangents.update(self._constant_tangents)
            for op, dropped in zip(sweep.ops, sweep.dropped, strict=True):
                if op in sweep.carried:
                    self._add_tangent(op, point)
                for blocks, own in zip(terms.get(op, ()), places.get(op, ()), strict=True):
                    sums.scatter_add_(0, own, blocks.compute(point, adjoints[op.node]).reshape(-1))
                for node in dropped:
                    if node not in self._shared_tangents:
                        point.tangents.pop(node, None)
            return [sums[:size] * doubling]

        return SparseBlock(*structure, lambda seed: self.fetch(lambda: compute(self.seed(seed, 2)), [size])[0])

    def tangent_bytes(self) -> dict[Node, int]:
        return {node: 8 * node.size * tangent.columns.shape[-1] for node, tangent in self._tangent_plans.items()}

    @property
    def _has_strong_zeros(self) -> bool:
        return self._point is not None and self._point.strong_zeros

    @property
    def _uses_tape(self) -> bool:
        return self._is_taped and not self._has_strong_zeros

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self.region, self.device, self._constant)

    @cached_property
    def _constants(self) -> dict[Node, Tensor]:
        return {node: self._constant(node) for op in self._ops.values() for node in op.operands if node.is_constant}

    def _constant(self, node: Node) -> Tensor:
        if node not in self._on_device:
            self._on_device[node] = node.tensor().to(self.device)
        return self._on_device[node]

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
        point = PointCache(self._constants | inputs, strong_zeros, self._factors)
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

    def _add_tangent(self, op: DenseOp, point: PointCache) -> None:
        """Those that never change are computed once."""
        if op.node not in point.tangents and op.node in self._tangent_plans:
            point.tangents[op.node] = self._tangent_plans[op.node].compute(point)
            if op in self._constant_ops:
                self._constant_tangents[op.node] = point.tangents[op.node]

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

    def _pattern_of_rows(self, rows: Indices) -> Structure:
        found: list[Indices] = []
        for first in range(0, len(rows), reach.BITS):
            found += reach.reached(
                self._differentiated, self.region.outputs, rows[first : first + reach.BITS], self.active
            )
            check_size(sum(map(len, found)), order=1, at_least=len(found) < len(rows))
        return np.repeat(rows, [len(columns) for columns in found]), np.concatenate(found)

    def _pattern_of_long_rows(self, rows: Indices) -> Structure | None:
        """The Jacobian's pattern, if a sample shows it to need under half as many backward passes as tangents."""
        sample = self._pattern_of_rows(rows[:: -(-len(rows) // reach.BITS)])
        directions = np.bincount(sample[0]).max(initial=0)
        if len(rows) > reach.BITS:
            return self._pattern_of_rows(rows) if 2 * len(rows) < directions else None
        return sample if 2 * Colouring(*sample, self.height, False, self.device).passes < directions else None

    def _check_first_block(self, op: DenseOp) -> None:
        """Refuse a Hessian that this operation's first entry alone makes too large, before tangents are planned."""
        pair = (hessian.curved_operands(op) * 2)[:2]
        rows, cols = reach.reached(self._needed(pair), pair, np.array([0, pair[0].size]), self.active)
        check_size(len(rows) * len(cols) // 2, order=2, at_least=True)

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

    def _warn_of_fallback(self, ops: Sequence[DenseOp], route: str) -> None:
        line = max((op.node for op in ops), key=lambda node: node.size).line
        warn(
            f"The tensors at {quote_line(line)} depend on too many variables to carry all their derivatives at once, "
            f"so their Hessian is {route}, which is slow. "
            'A smaller batch or hessian="limited-memory" may be faster.'
        )


def _room_for_tangents() -> int:
    """In entries. Half of the memory is left for the temporaries, and for everything else."""
    return min(MAX_TANGENTS, triplets.memory_at_hand() // 16)
