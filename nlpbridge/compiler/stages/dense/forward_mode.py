"""The tangents of a whole stage, which its Jacobian and its Hessian share; and the choice that each of them makes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.autodiff import triplets
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.dense import sparsity
from nlpbridge.compiler.stages.dense.operations import Operations
from nlpbridge.compiler.stages.dense.ops import DenseOp
from nlpbridge.compiler.stages.dense.point import PointCache
from nlpbridge.compiler.stages.dense.tangents import TangentPlan, tangent_of
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Structure

# The most entries of the tangents that are alive together: 1.2 GB. Past it, backward passes take over, in batches.
MAX_TANGENTS = 150_000_000
# Below this many entries of tangents, the fixed cost of autograd's backward passes is more than they could save.
FEW_TANGENTS = 2_000_000


class Route(NamedTuple):
    """How a matrix is computed: from tangents by `compute`, or if that is None by backward passes."""

    structure: Structure
    description: str  # for the log
    compute: Callable[..., Tensor] | None = None  # given the point and, for a Hessian, the seed
    colouring: Colouring | None = None  # if the choice has found it already
    warning: str = ""


def are_few(entries: int) -> bool:
    return entries <= FEW_TANGENTS


def room_for_tangents() -> int:
    """In entries. Half of the memory is left for the temporaries, and for everything else."""
    return min(MAX_TANGENTS, triplets.memory_at_hand() // 16)


class ForwardMode:
    def __init__(self, operations: Operations) -> None:
        self.operations, inputs = operations, operations.active_inputs
        self.columns: dict[Node, Ints] = {}
        self.plans: dict[Node, TangentPlan] = {}
        self.kept: set[Node] = set()  # the Jacobian's tangents, which the Hessian must leave in the point
        self._first_columns = dict(zip(inputs, accumulate((node.size for node in inputs), initial=0), strict=False))
        self._constant_tangents: dict[Node, Tensor] = {}

    def plan(self, nodes: Iterable[Node]) -> int:
        """Find the columns of these nodes. Returns how many numbers their tangents take."""
        nodes, device = list(nodes), self.operations.device
        needed = self.operations.needed_by(nodes)
        for node in {*nodes, *(operand for op in needed for operand in op.active)}:
            if node in self._first_columns and node not in self.columns:
                self.columns[node] = sparsity.of_input(self._first_columns[node], node.shape)
                self._constant_tangents[node] = torch.ones(1, *node.shape, dtype=torch.float64, device=device)
        for op in needed:
            if op.node not in self.columns and any(operand in self.columns for operand in op.active):
                self.plans[op.node] = tangent_of(op, self.columns)
                self.columns[op.node] = self.plans[op.node].columns
        planned = [op.node for op in needed if op.node in self.plans]
        return sum(map(self.size_of, planned)) + max((self.plans[node].scratch for node in planned), default=0)

    def size_of(self, node: Node) -> int:
        """The entries of its tangent."""
        return node.size * self.columns[node].shape[-1]

    def begin(self, point: PointCache) -> None:
        point.tangents.update(self._constant_tangents)

    def add_tangent(self, op: DenseOp, point: PointCache) -> None:
        if op.node not in point.tangents and op.node in self.plans:
            point.tangents[op.node] = self.plans[op.node].compute(point)
            if op.node in self._with_constant_tangents:
                self._constant_tangents[op.node] = point.tangents[op.node]

    @cached_property
    def _with_constant_tangents(self) -> set[Node]:
        """The nodes whose tangents are the same at every point, as a network's first layer's are."""
        fixed = set(self.operations.active_inputs)
        for op in self.operations.differentiated:
            if op.has_constant_jacobian and fixed.issuperset(op.active):
                fixed.add(op.node)
        return fixed
