"""The eager engine: a stage that runs the user's functions themselves, under autograd."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Kind
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.stage import SparseBlock, full_rectangle, full_triangle
from nlpbridge.compiler.stages.tensor_stage import TensorStage
from nlpbridge.errors import ModelError
from nlpbridge.functions.user import UserFunction
from nlpbridge.nlp import Mask, Vector
from nlpbridge.pytorch.autograd_products import Linearization, flat
from nlpbridge.pytorch.faults import function_label, is_failed_evaluation
from nlpbridge.pytorch.overwrites import is_overwritten
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.pytorch.unused_entries import Gating

logger = logging.getLogger(__name__)

# The functions run before it is known which derivatives a point will need. Too low a guess wastes a forward pass, and
# too high a one a graph. So the guess is the highest order at this many recent points, which outlast a line search.
RECENT_POINTS = 4


class EagerStage(TensorStage):
    """The region's inputs are all variables and params, and its outputs the functions' results."""

    def __init__(self, region: Region, device: torch.device, functions: Sequence[UserFunction]) -> None:
        super().__init__(region, device)
        self._functions = functions
        self._variables, self._param_nodes = (
            [node for node in region.inputs if node.kind is kind] for kind in (Kind.VARIABLE, Kind.PARAM)
        )
        self._points_since = {1: RECENT_POINTS, 2: RECENT_POINTS}  # by order, the points since it was last needed
        self._is_first_order = self._has_met_a_nan = False  # at this point

    def forget(self) -> None:
        super().forget()
        self._points_since[1] += 1
        self._points_since[2] += 1
        self._is_first_order = self._has_met_a_nan = False

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """If derivatives hold a NaN that corrections or strong zeros might remove, computes them again with those."""
        found = self._fetch_despite_overwrites(compute, sizes)
        if self._has_met_a_nan or self._linearization is None or not any(math.isnan(part.sum()) for part in found):
            return found
        self._has_met_a_nan, gating = True, Gating()
        try:
            gated = self._linearize(UserFunction.to_second_order, gating)
        except Exception as error:
            if not is_failed_evaluation(error):
                raise
            return found
        if not (gating.ignores_entries or self._is_first_order):
            return found
        logger.debug("the eager engine met a NaN, so it computes this point again with strong zeros")
        self._linearization, self._gradient_linearization, self._is_first_order = gated, None, False
        return super().fetch(compute, sizes)

    def _fetch_despite_overwrites(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """Compiled code allows any write in place, so a function must not fail on one when it leaves that path."""
        try:
            return super().fetch(compute, sizes)
        except RuntimeError as error:
            if not is_overwritten(error) or not sum(function.save_copies() for function in self._functions):
                raise
        self._linearization, self._gradient_linearization, self._is_first_order = None, None, False
        return super().fetch(compute, sizes)

    def _arguments(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.inputs[node] for node in self._variables], [self.inputs[node] for node in self._param_nodes]

    def _checked(self, results: list[Tensor]) -> list[Tensor]:
        for function, node, result in zip(self._functions, self.region.outputs, results, strict=True):
            if result.numel() != node.size:
                raise ModelError(
                    f"The result of {function_label(function.name)} changed its shape from {node.shape} to "
                    f"{tuple(result.shape)}. It must be the same at every point; use torch.where in place of a mask."
                )
        return [result.to(self.device) for result in results]

    def outputs(self) -> list[Tensor]:
        if self._linearization is None and self._points_since[1] <= RECENT_POINTS:
            self._linearization = self.linearize()
        if self._linearization is not None:
            return [self._linearization.output]
        return self._checked([function.to_zeroth_order(*self._arguments()) for function in self._functions])

    def linearization(self, order: int) -> Linearization:
        self._points_since[order] = 0
        if order == 2 and self._is_first_order:
            self._linearization, self._is_first_order = None, False
        return super().linearization(order)

    def linearize(self) -> Linearization:
        if self._points_since[2] <= RECENT_POINTS:
            return self._linearize(UserFunction.to_second_order)
        self._is_first_order = not all(function.is_watched for function in self._functions)
        return self._linearize(UserFunction.to_first_order)

    def _linearize(self, run: Callable[..., Tensor], gating: Gating | None = None) -> Linearization:
        variables, params = self._arguments()
        leaves = [leaf.detach().requires_grad_() for leaf in variables]
        with outside_inference():  # which turns gradients on
            with gating or nullcontext():
                results = [run(function, leaves, params) for function in self._functions]
            output = flat(self._checked(results))
        if gating is not None:
            gating.settle(output, leaves)
        return Linearization(output, leaves, max(function.largest_tensor for function in self._functions))

    def gradcheck(self, order: int) -> None:
        self._points_since[1] = self._points_since[order] = 0
        for function in self._functions:
            function.gradcheck(order)

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        self.gradcheck(1)
        return self.jacobian_by_colouring(full_rectangle(np.flatnonzero(wanted), np.arange(self.width)))

    def hessian_block(self) -> SparseBlock:
        structure = full_triangle(np.arange(self.width))
        self.gradcheck(2)
        return self.hessian_by_colouring(structure)
