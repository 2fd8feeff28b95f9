"""Giving a fixed point its first and second derivatives.

Let G be (I - J)⁻¹ at the fixed point, held constant. The update z ← z + G (step(z) - z) leaves the value of z as it
is and makes one more order of its derivatives exact. So two updates, recorded by autograd like any other code, are
twice differentiable in everything that `step` uses, closures included, and `step` is never called again afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlpbridge.autograd_products import Linearization
from nlpbridge.errors import ModelError
from nlpbridge.loops.inverse import Inverse

Step = Callable[[Tensor], Tensor]


class Solution:
    """What the graph nodes of one fixed point share."""

    def __init__(self, inverse: Inverse, checks_uniqueness: bool) -> None:
        self.inverse = inverse
        self.checks_uniqueness = checks_uniqueness
        self.is_second_order = False


def attach(step: Step, point: Tensor, solution: Solution) -> Tensor:
    """The flat fixed point `point`, with a graph that holds three steps."""
    stepped = step(point)
    if not stepped.requires_grad:
        return point
    graph = StepGraph(step)
    first = Update.apply(point, stepped, graph, solution, False)
    return Update.apply(first, step(first), graph, solution, True) + Remainder.apply(first, 3)


class StepGraph:
    """One step from a leaf, for products with J. Nodes save it as tensors, so that it is freed when theirs are."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self._ends: tuple[Tensor, Tensor] | None = None

    def ends(self, point: Tensor) -> tuple[Tensor, Tensor]:
        if self._ends is None:
            with torch.enable_grad():
                leaf = point.detach().requires_grad_()
                self._ends = self._step(leaf), leaf
        return self._ends


class Update(torch.autograd.Function):
    """point + G (stepped - point), where the two are equal to within the tolerance."""

    @staticmethod
    def forward(
        ctx: Any, point: Tensor, stepped: Tensor, graph: StepGraph, solution: Solution, is_last: bool
    ) -> Tensor:
        ctx.save_for_backward(*graph.ends(point))
        ctx.solution, ctx.is_last = solution, is_last
        return point.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        solution: Solution = ctx.solution
        output, leaf = ctx.saved_tensors
        step = Linearization(output, [leaf])
        # In a second-order pass the weight may rightly have a part that G drops.
        must_be_consistent = ctx.is_last and solution.checks_uniqueness and not solution.is_second_order
        if torch.is_grad_enabled() and not solution.is_second_order:
            step.require_second_derivative("fixed_point's step")
            solution.is_second_order = True
        if not ctx.is_last and not solution.is_second_order:
            # The last update alone has the exact first derivative.
            return None, None, None, None, None
        solved = InverseProduct.apply(weight, step, solution.inverse, True, must_be_consistent)
        return weight - solved, solved, None, None, None


class InverseProduct(torch.autograd.Function):
    """G or its transpose times a vector."""

    @staticmethod
    def forward(
        ctx: Any, vector: Tensor, step: Linearization, inverse: Inverse, transposed: bool, must_be_consistent: bool
    ) -> Tensor:
        ctx.save_for_backward(step.output, *step.inputs)
        ctx.inverse, ctx.transposed = inverse, transposed
        return inverse.solve(step, vector, transposed, must_be_consistent)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        output, leaf = ctx.saved_tensors
        step = Linearization(output, [leaf])
        return InverseProduct.apply(weight, step, ctx.inverse, not ctx.transposed, False), None, None, None, None


class Remainder(torch.autograd.Function):
    """What the updates leave out: zero, as are its derivatives below `order`. Asking for that one is an error."""

    @staticmethod
    def forward(ctx: Any, point: Tensor, order: int) -> Tensor:
        ctx.save_for_backward(point)
        ctx.order = order
        return torch.zeros_like(point)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, None]:
        if ctx.order == 1:
            raise ModelError("fixed_point has first and second derivatives, but a third was asked for")
        if not torch.is_grad_enabled():
            return None, None
        return weight * Remainder.apply(*ctx.saved_tensors, ctx.order - 1), None
