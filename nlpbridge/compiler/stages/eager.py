"""The eager engine: a stage that runs the user's functions themselves, under autograd."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.faults import label
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.ir.graph import Kind
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.stage import Block, Stage, full_rectangle, full_triangle
from nlpbridge.compiler.stages.tape import Tape, flat
from nlpbridge.errors import ModelError
from nlpbridge.nlp import Mask

# Values are computed with a graph while derivatives are being asked for, so that a point takes one
# forward pass, and without one after this many points in a row that needed none.
VALUE_ONLY_POINTS = 4


class EagerStage(Stage):
    """The region's inputs are all variables and params, and its outputs the functions' results."""

    def __init__(self, region: Region, device: torch.device, functions: Sequence[UserFunction]) -> None:
        super().__init__(region, device)
        self._functions = functions
        self._points_without_derivatives = VALUE_ONLY_POINTS

    def forget(self) -> None:
        super().forget()
        self._points_without_derivatives += 1

    def _arguments(self) -> tuple[list[Tensor], list[Tensor]]:
        variables, params = (
            [self.inputs[n] for n in self.region.inputs if n.kind is k] for k in (Kind.VARIABLE, Kind.PARAM)
        )
        return variables, params

    def _checked(self, results: list[Tensor]) -> list[Tensor]:
        for function, node, result in zip(self._functions, self.region.outputs, results, strict=True):
            if result.numel() != node.size:
                raise ModelError(
                    f"The result of {label(function.name)} changed its shape from {node.shape} to "
                    f"{tuple(result.shape)}. It must be the same at every point; use torch.where in place of a mask."
                )
        return [result.to(self.device) for result in results]

    def outputs(self) -> list[Tensor]:
        if self._tape is None and self._points_without_derivatives <= VALUE_ONLY_POINTS:
            self._tape = self.record()
        if self._tape is not None:
            return [self._tape.output]
        return self._checked([function.plainly(*self._arguments(), watched=True) for function in self._functions])

    def record(self) -> Tape:
        variables, params = self._arguments()
        leaves = [leaf.detach().requires_grad_() for leaf in variables]
        with torch.enable_grad():
            output = flat(self._checked([function.with_autograd(leaves, params) for function in self._functions]))
        return Tape(leaves, output, max(function.widest for function in self._functions))

    def audit(self, order: int) -> None:
        self._points_without_derivatives = 0
        for function in self._functions:
            function.audit(order)

    def jacobian_block(self, wanted: Mask) -> Block:
        self.audit(1)
        return self.swept_jacobian(full_rectangle(np.flatnonzero(wanted), np.arange(self.width)))

    def hessian_block(self) -> Block:
        structure = full_triangle(np.arange(self.width))
        self.audit(2)
        return self.swept_hessian(structure)
