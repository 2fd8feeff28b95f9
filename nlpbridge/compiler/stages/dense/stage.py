"""A dense stage: values and adjoints step by step, and patterns and matrices from lanes of tangents."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.autodiff.triplets import check_size, pattern_of
from nlpbridge.compiler.capture.faults import describe
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.dense import hessian, sparsity
from nlpbridge.compiler.stages.dense.formula import fused_nodes
from nlpbridge.compiler.stages.dense.ops import Elementwise, OpaqueCall, Step, make_step
from nlpbridge.compiler.stages.dense.point import Point
from nlpbridge.compiler.stages.dense.tangents import Tangent, tangent_of
from nlpbridge.compiler.stages.stage import Block, Params, Stage, full_rectangle, full_triangle
from nlpbridge.compiler.stages.tape import Colouring, Tape, flat
from nlpbridge.errors import warn
from nlpbridge.jit.translate import Ints
from nlpbridge.nlp import Indices, Mask, Structure, Vector

# Beyond this many tangents (1.2 GB), or entries of blocks, batches of backward passes take over.
MAX_TANGENTS = 150_000_000
MAX_BLOCK_ENTRIES = 50_000_000
# Below this many tangents, the overhead of a backward pass is more than it could save.
FEW_TANGENTS = 2_000_000


class DenseStage(Stage):
    def __init__(self, region: Region, device: torch.device, strong_zeros: bool) -> None:
        """`strong_zeros` says that something outside may ignore a result, so that a NaN behind it must stay out."""
        super().__init__(region, device)
        fused = fused_nodes(region)
        self._steps = {node: make_step(node, device, fused) for node in region.nodes if node not in fused}
        used = (operand for step in self._steps.values() for operand in step.operands)
        self._constants = {node: node.tensor().to(device) for node in used if node.is_constant}
        self._strong_zeros = strong_zeros or any(
            isinstance(s, Elementwise) and s.formula.strong_zeros for s in self._steps.values()
        )
        self._first_columns = dict(
            zip(self.active, np.cumsum([0] + [n.size for n in self.active]).tolist(), strict=False)
        )
        self._point: Point | None = None
        self._columns: dict[Node, Ints] = {}
        self._tangents: dict[Node, Tangent] = {}
        self._constant_tangents: dict[Node, Tensor] = {}

    @cached_property
    def is_affine(self) -> bool:  # type: ignore[override]
        return all(step.has_constant_slopes for step in self._needed(self.region.outputs))

    def set_params(self, params: Params) -> None:
        super().set_params(params)
        self._params = {node: tensor.to(self.device, torch.float64) for node, tensor in self._params.items()}

    def forget(self) -> None:
        super().forget()
        self._point = None

    def outputs(self) -> list[Tensor]:
        return [self._evaluated().values[node] for node in self.region.outputs]

    def record(self) -> Tape:
        leaves = {node: self.inputs[node].detach().requires_grad_() for node in self.active}
        with torch.enable_grad():
            values = self._forward(self.inputs | leaves, self._point is not None and self._point.strong_zeros).values
            output = flat([values[node] for node in self.region.outputs])
        return Tape(list(leaves.values()), output, max(node.size for node in self._steps))

    def audit(self, order: int) -> None:
        for step in self._audited:
            step.node.data.audit(order)

    def backward(self, seed: Tensor) -> list[Tensor]:
        adjoints = self._backward(seed, keep=False)
        return [adjoints[node] if node in adjoints else seed.new_zeros(node.shape) for node in self.active]

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        found = super().fetch(compute, sizes)
        if self._strong_zeros and any(np.isnan(part.sum()) for part in found) and not self._evaluated().strong_zeros:
            self._evaluated().use_strong_zeros()
            self._tape = self._gradient_tape = None
            return super().fetch(compute, sizes)
        return found

    def jacobian_block(self, wanted: Mask) -> Block:
        self.audit(1)
        starts = np.cumsum([0] + [node.size for node in self.region.outputs]).tolist()
        outputs = {n: at for n, at in zip(self.region.outputs, starts, strict=False) if wanted[at : at + n.size].any()}
        needed = self._needed(outputs)
        try:
            work = self._plan_tangents(outputs)
        except sparsity.TooManyColumns:
            self._announce("Jacobian", needed, "taken to be dense")
            return self.swept_jacobian(full_rectangle(np.flatnonzero(wanted), self._columns_behind(outputs)))
        outputs = {node: start for node, start in outputs.items() if node in self._columns}
        structure, picks = self._output_entries(outputs)
        if work > FEW_TANGENTS:
            colouring = Colouring(*structure, self.height, False, self.device)
            if work > min(MAX_TANGENTS, 2 * colouring.passes * sum(step.node.size for step in needed)):
                return self.swept_jacobian(structure, colouring)

        def compute() -> list[Tensor]:
            tangents = self._carry(needed).tangents
            return [flat([tangents[node].reshape(-1)[pick] for node, pick in zip(outputs, picks, strict=True)])]

        return Block(*structure, lambda: self.fetch(compute, [len(structure[0])])[0] if outputs else np.zeros(0))

    def hessian_block(self) -> Block:
        curved = [step for step in self._needed(self.region.outputs) if hessian.curved_operands(step)]
        operands = [operand for step in curved for operand in hessian.curved_operands(step)]
        try:
            work = self._plan_tangents(operands)
            terms = [(step, blocks) for step in curved for blocks in hessian.blocks_of(step, self._columns)]
            if sum(blocks.size for _, blocks in terms) > MAX_BLOCK_ENTRIES:
                raise sparsity.TooManyColumns
        except sparsity.TooManyColumns:
            structure = full_triangle(self._columns_behind(operands))
            self.audit(2)
            self._announce("Hessian", curved, "taken to be dense, and computed row by row")
            return self.swept_hessian(structure)
        self.audit(2)
        structure, slots = _block_slots([blocks for _, blocks in terms])
        if work + max((blocks.scratch for _, blocks in terms), default=0) > MAX_TANGENTS:
            self._announce("Hessian", curved, "computed row by row")
            return self.swept_hessian(structure)
        needed, size = self._needed(operands), len(structure[0])
        places = [torch.from_numpy(own).to(self.device) for own in slots]
        doubling = torch.from_numpy(1.0 + (structure[0] == structure[1])).to(self.device)

        def compute(seed: Tensor) -> list[Tensor]:
            point, adjoints, sums = self._carry(needed), self._backward(seed, keep=True), seed.new_zeros(size + 1)
            for (step, blocks), own in zip(terms, places, strict=True):
                sums.scatter_add_(0, own, blocks.compute(point, adjoints[step.node]).reshape(-1))
            return [sums[:size] * doubling]

        return Block(*structure, lambda seed: self.fetch(lambda: compute(self.seed(seed, 2)), [size])[0])

    def tangent_bytes(self) -> dict[Node, int]:
        return {node: 8 * node.size * tangent.columns.shape[-1] for node, tangent in self._tangents.items()}

    @cached_property
    def _audited(self) -> list[Step]:
        return [s for s in self._steps.values() if isinstance(s, OpaqueCall) and s.node.active and s.node.data.audit]

    @cached_property
    def _differentiated(self) -> list[Step]:
        return self._needed(self.region.outputs)

    def _needed(self, nodes: Iterable[Node]) -> list[Step]:
        """The steps that the derivatives of these nodes pass through, in order."""
        needed, found = set(nodes), []
        for step in reversed(self._steps.values()):
            if step.node in needed and step.node.active:
                needed.update(step.active)
                found.append(step)
        return found[::-1]

    def _forward(self, inputs: dict[Node, Tensor], careful: bool = False) -> Point:
        point = Point(self._constants | inputs, careful)
        for node, step in self._steps.items():
            point.values[node] = step.forward(point)
        return point

    def _evaluated(self) -> Point:
        if self._point is None:
            self._point = self._forward(self.inputs)
        return self._point

    def _backward(self, seed: Tensor, keep: bool) -> dict[Node, Tensor]:
        """The adjoints of the inputs; with `keep`, of every step."""
        self.audit(1)
        point, outputs = self._evaluated(), self.region.outputs
        parts = seed.split([node.size for node in outputs])
        adjoints = {node: part.view(node.shape) for node, part in zip(outputs, parts, strict=True)}
        for step in reversed(self._differentiated):
            for operand, part in step.backward(point, adjoints[step.node] if keep else adjoints.pop(step.node)):
                adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
        return adjoints

    def _plan_tangents(self, nodes: Iterable[Node]) -> int:
        """Find the columns of these nodes. Returns how many numbers their tangents take."""
        nodes = list(nodes)
        needed = self._needed(nodes)
        for node in {*nodes, *(operand for step in needed for operand in step.active)}:
            if node in self._first_columns and node not in self._columns:
                self._columns[node] = sparsity.of_input(self._first_columns[node], node.shape)
                self._constant_tangents[node] = torch.ones(1, *node.shape, dtype=torch.float64, device=self.device)
        for step in needed:
            if step.node not in self._columns and any(operand in self._columns for operand in step.active):
                self._tangents[step.node] = tangent_of(step, self._columns)
                self._columns[step.node] = self._tangents[step.node].columns
        planned = [(step.node, self._tangents[step.node]) for step in needed if step.node in self._tangents]
        kept = sum(node.size * tangent.columns.shape[-1] for node, tangent in planned)
        return kept + max((tangent.scratch for _, tangent in planned), default=0)

    def _carry(self, steps: Sequence[Step]) -> Point:
        """The point, with the tangents of these steps. Those that never change are computed once."""
        point, constant = self._evaluated(), self._constant_tangents
        point.tangents.update(constant)
        for step in steps:
            if step.node not in point.tangents and step.node in self._tangents:
                point.tangents[step.node] = self._tangents[step.node].compute(point)
                if step in self._constant_steps:
                    constant[step.node] = point.tangents[step.node]
        return point

    @cached_property
    def _constant_steps(self) -> set[Step]:
        fixed = set(self.active)
        for step in self._differentiated:
            if step.has_constant_slopes and fixed.issuperset(step.active):
                fixed.add(step.node)
        return {self._steps[node] for node in fixed.difference(self.active)}

    def _output_entries(self, outputs: dict[Node, int]) -> tuple[Structure, list[Tensor]]:
        """The Jacobian's pattern, and where its entries are in each output's flat tangent."""
        rows, cols, picks = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], []
        for node, start in outputs.items():
            own = self._columns[node]
            check_size(int((own != sparsity.UNUSED).sum()) * (node.size * own.shape[-1] // own.size), order=1)
            columns = np.broadcast_to(own, (*node.shape, own.shape[-1])).reshape(node.size, -1)
            entry, lane = np.nonzero(columns != sparsity.UNUSED)
            rows.append(start + entry)
            cols.append(columns[entry, lane])
            picks.append(torch.from_numpy(lane * node.size + entry).to(self.device))
        return (np.concatenate(rows), np.concatenate(cols)), picks

    def _columns_behind(self, nodes: Iterable[Node]) -> Indices:
        """All columns of the inputs that these nodes have derivatives by."""
        nodes = list(nodes)
        reached = {*nodes, *(operand for step in self._needed(nodes) for operand in step.active)}
        return np.flatnonzero(np.repeat([node in reached for node in self.active], [node.size for node in self.active]))

    def _announce(self, matrix: str, steps: Sequence[Step], route: str) -> None:
        line = max((step.node for step in steps), key=lambda node: node.size).line
        warn(
            f"The tensors at {describe(line)} depend on too many variables to carry all their derivatives at once, so "
            f'their {matrix} is {route}, which is slower. A smaller batch or hessian="limited-memory" may be faster.'
        )


def _block_slots(terms: Sequence[hessian.Blocks]) -> tuple[Structure, Sequence[Indices]]:
    """The lower triangle that the blocks fill, and each entry's place in it; past its end for unused lanes."""
    larger = [np.maximum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    smaller = [np.minimum(blocks.rows[:, :, None], blocks.cols[:, None, :]).reshape(-1) for blocks in terms]
    rows, cols = (np.concatenate([np.zeros(0, np.int32), *side]) for side in (larger, smaller))
    used = rows != sparsity.UNUSED
    structure, places = pattern_of(rows[used], cols[used])
    check_size(len(structure[0]), order=2)
    slots = np.full(len(rows), len(structure[0]), np.int64)
    slots[used] = places
    return structure, np.split(slots, np.cumsum([blocks.size for blocks in terms], dtype=int))[:-1]
