"""The eager engine: a stage that runs the user's functions themselves, under autograd."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from nlpbridge.autograd_products import Linearization, flat
from nlpbridge.compiler.capture.faults import function_label, is_failed_evaluation
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.ir.graph import Kind
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.stage import SparseBlock, Stage, full_rectangle, full_triangle
from nlpbridge.compiler.stages.unused_entries import Gating
from nlpbridge.errors import ModelError
from nlpbridge.nlp import Mask, Vector

logger = logging.getLogger(__name__)

# Recording an autograd graph with the values saves a second forward pass if derivatives follow, and is wasted if they
# do not. So recording stops after this many points in a row without derivatives: enough to outlast a short line search.
VALUE_ONLY_POINTS = 4


class EagerStage(Stage):
    """The region's inputs are all variables and params, and its outputs the functions' results."""

    def __init__(self, region: Region, device: torch.device, functions: Sequence[UserFunction]) -> None:
        super().__init__(region, device)
        self._functions = functions
        self._points_without_derivatives = VALUE_ONLY_POINTS
        self._has_met_a_nan = False  # at this point

    def forget(self) -> None:
        super().forget()
        self._points_without_derivatives += 1
        self._has_met_a_nan = False

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """If derivatives hold a NaN that strong zeros might remove, computes them again with those."""
        found = super().fetch(compute, sizes)
        if self._has_met_a_nan or self._linearization is None or not any(np.isnan(part.sum()) for part in found):
            return found
        self._has_met_a_nan, gating = True, Gating()
        try:
            gated = self.linearize(gating)
        except Exception as error:
            if not is_failed_evaluation(error):
                raise
            return found
        if not gating.ignores_entries:
            return found
        logger.debug("the eager engine met a NaN, so it computes this point again with strong zeros")
        self._linearization, self._gradient_linearization = gated, None
        return super().fetch(compute, sizes)

    def values(self) -> Vector:
        return super().fetch(lambda: [flat(self.outputs())], [self.height])[0]

    def _arguments(self) -> tuple[list[Tensor], list[Tensor]]:
        variables, params = (
            [self.inputs[n] for n in self.region.inputs if n.kind is k] for k in (Kind.VARIABLE, Kind.PARAM)
        )
        return variables, params

    def _checked(self, results: list[Tensor]) -> list[Tensor]:
        for function, node, result in zip(self._functions, self.region.outputs, results, strict=True):
            if result.numel() != node.size:
                raise ModelError(
                    f"The result of {function_label(function.name)} changed its shape from {node.shape} to "
                    f"{tuple(result.shape)}. It must be the same at every point; use torch.where in place of a mask."
                )
        return [result.to(self.device) for result in results]

    def outputs(self) -> list[Tensor]:
        if self._linearization is None and self._points_without_derivatives <= VALUE_ONLY_POINTS:
            self._linearization = self.linearize()
        if self._linearization is not None:
            return [self._linearization.output]
        return self._checked([function.plainly(*self._arguments(), under_mode=True) for function in self._functions])

    def linearize(self, gating: Gating | None = None) -> Linearization:
        variables, params = self._arguments()
        leaves = [leaf.detach().requires_grad_() for leaf in variables]
        with torch.enable_grad():
            with gating or nullcontext():
                results = [function.with_autograd(leaves, params, is_repeated=True) for function in self._functions]
            output = flat(self._checked(results))
        if gating is not None:
            gating.settle(output, leaves)
        return Linearization(output, leaves, max(function.largest_tensor for function in self._functions))

    def gradcheck(self, order: int) -> None:
        self._points_without_derivatives = 0
        for function in self._functions:
            function.gradcheck(order)

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        self.gradcheck(1)
        return self.jacobian_by_colouring(full_rectangle(np.flatnonzero(wanted), np.arange(self.width)))

    def hessian_block(self) -> SparseBlock:
        structure = full_triangle(np.arange(self.width))
        self.gradcheck(2)
        return self.hessian_by_colouring(structure)
