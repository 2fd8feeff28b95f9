"""A dense stage's forward pass as plain autograd would run it, for values and vjps.

Each node with a shortcut is one call of PyTorch's own kernel, and the nodes that it was expanded into are skipped. A
value is dropped after its last use, so that only what autograd saves for the backward pass stays in memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Kind, Node, Shortcut
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.dense.ops import DenseOp, make_op
from nlpbridge.compiler.stages.dense.point import FactorCache, PointCache
from nlpbridge.pytorch.autograd_products import Linearization, flat

# The backward passes in one batch. Fewer do not repay vmap's overhead, and more only take memory.
SMALLEST_BATCH, LARGEST_BATCH = 4, 128


def usable_shortcuts(region: Region) -> dict[Node, Shortcut]:
    """The shortcuts of the region's nodes whose operands the region has, or can take as views of what it has."""
    known, at_hand = region.nodes[0].graph.shortcuts, {*region.nodes, *region.inputs}

    def is_at_hand(node: Node) -> bool:
        return node.is_constant or node in at_hand or (node.kind is Kind.VIEW and is_at_hand(node.args[0]))

    return {node: known[node] for node in region.nodes if node in known and all(map(is_at_hand, known[node].operands))}


def last_reads(reads: Sequence[Iterable[Node]]) -> list[list[Node]]:
    """For each step, the nodes that no later step reads."""
    found: list[list[Node]] = [[] for _ in reads]
    for node, step in {node: step for step, nodes in enumerate(reads) for node in nodes}.items():
        found[step].append(node)
    return found


class Tape:
    """`constant` gives a constant node's tensor on the device."""

    def __init__(self, region: Region, device: torch.device, constant: Callable[[Node], Tensor]) -> None:
        shortcuts, self._outputs = usable_shortcuts(region), region.outputs
        calls: dict[Node, Shortcut | DenseOp] = {}
        self._constants: dict[Node, Tensor] = {}
        waiting, inputs = list(region.outputs), set(region.inputs)
        while waiting:
            node = waiting.pop()
            if node.is_constant:
                self._constants[node] = constant(node)
            elif node not in calls and node not in inputs:
                calls[node] = shortcuts.get(node) or _plain_call(node, device)
                waiting += calls[node].operands
        self._calls = sorted(calls.items(), key=lambda pair: pair[0].order)
        self._dropped = last_reads([*(call.operands for _, call in self._calls), self._outputs])[:-1]
        self._largest_tensor = max(node.size for node in calls)
        self._linearization = Linearization if any(node.kind is Kind.OPAQUE for node in calls) else _Vectorised

    def linearize(self, inputs: dict[Node, Tensor], leaves: dict[Node, Tensor], factors: FactorCache) -> Linearization:
        """`leaves` stand for the active inputs. Gradients must be on."""
        point = PointCache(values := self._constants | inputs | leaves, factors=factors)
        for (node, call), dropped in zip(self._calls, self._dropped, strict=True):
            if isinstance(call, Shortcut):
                value = call.function(*[values[operand] for operand in call.operands])
            else:
                value = call.forward(point)
            values[node] = value if node.active else value.detach()
            for operand in dropped:
                del values[operand]
        output = flat([values[node] for node in self._outputs])
        return self._linearization(output, list(leaves.values()), self._largest_tensor)


class _Vectorised(Linearization):
    """For a graph of PyTorch's common operations alone. `torch.vmap` batches them all, where autograd would loop."""

    @property
    def batch_size(self) -> int:
        return min(super().batch_size, LARGEST_BATCH)

    def batched_vjp(self, weights: Tensor) -> Tensor:
        if len(weights) < SMALLEST_BATCH or not self.output.requires_grad:
            return super().batched_vjp(weights)
        return torch.vmap(lambda weight: flat(self.vjp(weight)), chunk_size=self.batch_size)(weights)

    def of_gradient(self, weight: Tensor) -> Linearization:
        return _Vectorised(super().of_gradient(weight).output, self.inputs, self._largest_tensor)


def gradient(linearization: Linearization, seed: Tensor) -> list[Tensor]:
    """`linearization.vjp(seed)`, as the gradient of a sum. Given weights, autograd takes a second to import SymPy."""
    if not linearization.output.requires_grad:
        return linearization.vjp(seed)
    with torch.enable_grad():
        total = linearization.output @ seed
    return list(torch.autograd.grad(total, linearization.inputs, retain_graph=True, materialize_grads=True))


def _plain_call(node: Node, device: torch.device) -> Shortcut | DenseOp:
    if node.kind is Kind.ELEMENTWISE:  # a formula would keep its value in the point
        return Shortcut(OPERATORS[node.data].evaluate, node.args)
    return make_op(node, device, set())
