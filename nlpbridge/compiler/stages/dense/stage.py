"""A dense stage: a region of the graph, run as PyTorch operations on whole tensors.

For `tanh(x @ w1) @ w2` on a batch `x`, it has three operations (ops.py), and gives:

    values, vjp    by one forward and one reverse sweep over them (operations.py)
    patterns       from the inputs that each entry depends on (sparsity.py): one block per sample
    Jacobian       by vector forward mode, in as many directions as one sample has inputs (jacobian.py)
    Hessian        from those tangents and the adjoints, at the tanh alone (hessian.py)

Where tangents would be too large or too slow, a matrix comes from backward passes instead (colouring.py), and a
Jacobian's pattern from the inputs that its rows reach (reach.py). A large network that needs no tangents runs under
autograd, on PyTorch's own kernels (tape.py).
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler import cliffs
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.dense.blocks import curved_operands
from nlpbridge.compiler.stages.dense.forward_mode import ForwardMode
from nlpbridge.compiler.stages.dense.hessian import hessian_route
from nlpbridge.compiler.stages.dense.jacobian import jacobian_route
from nlpbridge.compiler.stages.dense.operations import Operations
from nlpbridge.compiler.stages.dense.ops import Elementwise, Factored, OpaqueCall
from nlpbridge.compiler.stages.dense.point import FactorCache, PointCache
from nlpbridge.compiler.stages.dense.tape import Tape, gradient, usable_shortcuts
from nlpbridge.compiler.stages.stage import ParamLeaves, SparseBlock
from nlpbridge.compiler.stages.tensor_stage import TensorStage
from nlpbridge.errors import warn
from nlpbridge.nlp import Mask, Structure, Vector
from nlpbridge.pytorch.autograd_products import Linearization, flat
from nlpbridge.pytorch.unused_entries import Gating

logger = logging.getLogger(__name__)

# With this many entries in all its tensors, a stage gains more from autograd's kernels than their overhead costs.
LARGE = 200_000


class DenseStage(TensorStage):
    def __init__(self, region: Region, device: torch.device, strong_zeros: bool) -> None:
        """`strong_zeros` says that a `where` outside may discard an output, whose NaN must then spoil nothing."""
        began = time.perf_counter()
        super().__init__(region, device)
        self._operations = Operations(region, device)
        self._forward_mode, ops = ForwardMode(self._operations), self._operations.ops
        has_shortcuts = bool(usable_shortcuts(region))
        self._is_network = has_shortcuts or sum(node.size for node in region.nodes) > LARGE
        # A network runs under autograd (tape.py), unless it factorises a matrix, where our own sweeps are faster.
        # `_from_tangents` turns this off, since tangents need the value of every node and the tape drops those.
        self._is_taped = has_shortcuts or (self._is_network and not any(isinstance(op, Factored) for op in ops))
        formulas = [op.formula for op in ops if isinstance(op, Elementwise)]
        may_cancel = any(each.is_steep for each in formulas) and any(each.has_fixed_factor for each in formulas)
        self._may_need_strong_zeros = strong_zeros or may_cancel or any(each.strong_zeros for each in formulas)
        opaque = [op.node.data for op in ops if isinstance(op, OpaqueCall) and op.node.active]
        self._gradchecks = [each.gradcheck for each in opaque if each.gradcheck]
        self._point: PointCache | None = None
        self._factors: FactorCache = {}  # at this point, for the sweeps and the tape alike
        self._log_plan(began, f"{len(region.nodes)} nodes as {len(ops)} operations on {device}")

    @cached_property
    def is_affine(self) -> bool:  # type: ignore[override]
        return all(op.has_constant_jacobian for op in self._operations.differentiated)

    def set_params(self, params: ParamLeaves) -> None:
        super().set_params(params)
        self._params = {node: tensor.to(self.device, torch.float64) for node, tensor in self._params.items()}

    def forget(self) -> None:
        super().forget()
        self._point, self._factors = None, {}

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
            with (gating := Gating()):
                values = self._operations.forward(self.inputs | leaves, self._factors, strong_zeros=True).values
            output = flat([values[node] for node in self.region.outputs])
            gating.settle(output, list(leaves.values()))
        return Linearization(output, list(leaves.values()), max(node.size for node in self.region.nodes))

    def gradcheck(self, order: int) -> None:
        for check in self._gradchecks:
            check(order)

    def backward(self, seed: Tensor) -> list[Tensor]:
        if self._uses_tape:
            return gradient(self.linearization(1), seed)
        self.gradcheck(1)
        adjoints = self._operations.backward(self._evaluated(), seed, keep=False)
        return [adjoints[node] if node in adjoints else seed.new_zeros(node.shape) for node in self.active]

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """If the results hold a NaN that strong zeros might remove, computes them again with those."""
        found = super().fetch(compute, sizes)
        if self._may_need_strong_zeros and not self._has_strong_zeros and any(np.isnan(part.sum()) for part in found):
            logger.debug("a dense stage met a NaN, so it computes this point again with strong zeros")
            self._evaluated().use_strong_zeros()
            self._linearization = self._gradient_linearization = None
            return super().fetch(compute, sizes)
        return found

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        self.gradcheck(1)
        began = time.perf_counter()
        structure, description, compute, colouring, _ = jacobian_route(self._forward_mode, wanted, self._is_network)
        self._log_plan(began, description)
        if compute is None:
            return self.jacobian_by_colouring(structure, colouring)
        return self._from_tangents(structure, lambda: compute(self._evaluated()))

    def hessian_block(self) -> SparseBlock:
        began, curved = time.perf_counter(), [op for op in self._operations.differentiated if curved_operands(op)]
        if curved:
            self._warn_of_cliffs()
        structure, description, compute, colouring, warning = hessian_route(
            self._forward_mode, curved, self._is_network
        )
        self.gradcheck(1)
        self.gradcheck(2)
        self._log_plan(began, description)
        if warning:
            warn(warning)
        if compute is None:
            return self.hessian_by_colouring(structure, colouring)
        return self._from_tangents(structure, lambda seed: compute(self._evaluated(), self.seed(seed, 2)))

    def tangent_bytes(self) -> dict[Node, int]:
        return {node: 8 * self._forward_mode.size_of(node) for node in self._forward_mode.plans}

    @property
    def _has_strong_zeros(self) -> bool:
        return self._point is not None and self._point.strong_zeros

    @property
    def _uses_tape(self) -> bool:
        return self._is_taped and not self._has_strong_zeros

    @cached_property
    def _tape(self) -> Tape:
        return Tape(self.region, self.device, self._operations.constant)

    def _evaluated(self) -> PointCache:
        if self._point is None:
            self._point = self._operations.forward(self.inputs, self._factors)
        return self._point

    def _from_tangents(self, structure: Structure, compute: Callable[..., Tensor]) -> SparseBlock:
        if not (size := len(structure[0])):
            return SparseBlock(*structure, lambda *_: np.zeros(0))
        self._is_taped = False
        return SparseBlock(*structure, lambda *seed: self.fetch(lambda: [compute(*seed)], [size])[0])

    def _warn_of_cliffs(self) -> None:
        if cliffs.may_have_large_blocks(self.region.nodes):
            own = {node.line for node in self.region.nodes}
            for cliff in cliffs.large_blocks(self.region.outputs, order=2):
                if cliff.line in own:
                    warn(f"The problem {cliff}")

    def _log_plan(self, began: float, description: str) -> None:
        milliseconds = 1e3 * (time.perf_counter() - began)
        message = "dense stage of %d outputs by %d inputs, planned in %.1f ms: %s"
        logger.debug(message, self.height, self.width, milliseconds, description)
