"""A region's operations in order, and the sweeps over them that give values and adjoints."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.lowering.partition import LEAVES, Region
from nlpbridge.compiler.stages.dense.formula import fused_nodes, magnitudes
from nlpbridge.compiler.stages.dense.ops import DenseOp, make_op
from nlpbridge.compiler.stages.dense.point import FactorCache, PointCache
from nlpbridge.compiler.stages.stage import ParamLeaves
from nlpbridge.nlp import Indices


class Operations:
    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.device = region, device
        self.active_inputs = [node for node in region.inputs if node.active]
        fused = fused_nodes(region)
        inlined = fused | magnitudes(region)
        self.ops = [make_op(node, device, inlined) for node in region.nodes if node not in fused]
        self._on_device: dict[Node, Tensor] = {}

    def constant(self, node: Node) -> Tensor:
        if node not in self._on_device:
            self._on_device[node] = node.tensor().to(self.device)
        return self._on_device[node]

    @cached_property
    def _constants(self) -> dict[Node, Tensor]:
        return {node: self.constant(node) for op in self.ops for node in op.operands if node.is_constant}

    @cached_property
    def differentiated(self) -> list[DenseOp]:
        return self.needed_by(self.region.outputs)

    def needed_by(self, nodes: Iterable[Node]) -> list[DenseOp]:
        """The operations that the derivatives of these nodes pass through, in order."""
        needed, found = set(nodes), []
        for op in reversed(self.ops):
            if op.node in needed and op.node.active:
                needed.update(op.active)
                found.append(op)
        return found[::-1]

    def input_columns(self, nodes: Iterable[Node]) -> Indices:
        """All columns of the inputs that these nodes have derivatives by."""
        nodes, inputs = list(nodes), self.active_inputs
        reached = {*nodes, *(operand for op in self.needed_by(nodes) for operand in op.active)}
        return np.flatnonzero(np.repeat([node in reached for node in inputs], [node.size for node in inputs]))

    def forward(self, inputs: dict[Node, Tensor], factors: FactorCache, strong_zeros: bool = False) -> PointCache:
        return _forward(self.ops, PointCache(self._constants | inputs, strong_zeros, factors))

    def backward(self, point: PointCache, seed: Tensor, keep: bool) -> dict[Node, Tensor]:
        """The adjoints of the inputs; with `keep`, of every operation."""
        outputs = self.region.outputs
        parts = seed.split([node.size for node in outputs])
        adjoints = {node: part.view(node.shape) for node, part in zip(outputs, parts, strict=True)}
        for op in reversed(self.differentiated):
            for operand, part in op.backward(point, adjoints[op.node] if keep else adjoints.pop(op.node)):
                adjoints[operand] = adjoints[operand] + part if operand in adjoints else part
        return adjoints


def replay(
    nodes: Sequence[Node], leaves: Mapping[Kind, ParamLeaves], device: torch.device
) -> tuple[list[DenseOp], PointCache]:
    """Evaluate nodes, given in order, outside any stage. None is fused, so each has an operation and a value."""
    ops = [make_op(node, device, set()) for node in nodes if node.kind not in LEAVES]
    values = {
        node: (node.tensor() if node.is_constant else leaves[node.kind][node.data, node.shape]).to(
            device, torch.float64
        )
        for node in nodes
        if node.kind in LEAVES
    }
    return ops, _forward(ops, PointCache(values))


def _forward(ops: Sequence[DenseOp], point: PointCache) -> PointCache:
    for op in ops:
        point.values[op.node] = op.forward(point)
    return point
