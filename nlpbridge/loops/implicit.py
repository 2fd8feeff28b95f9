"""Giving a fixed point its first and second derivatives, by implicit differentiation.

If z = step(z, a) and J is the Jacobian of `step` in z, then dz/da = (I - J)⁻¹ ∂step/∂a. For step(z, a) = z / 2 + a
that is 2, however many iterations found z.

Let G be (I - J)⁻¹ at the fixed point, held constant. The Newton update z ← z + G (step(z) - z) leaves the value of z as
it is and makes one more order of its derivatives exact. So two updates, recorded by autograd like any other code, are
twice differentiable in everything that `step` uses, closures included, and `step` is never called again afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.loops.inverse import Inverse
from nlpbridge.pytorch.autograd_products import Linearization

StepFunction = Callable[[Tensor], Tensor]


class SharedContext:
    """What the autograd nodes of one fixed point share."""

    def __init__(self, inverse: Inverse, checks_uniqueness: bool) -> None:
        self.inverse = inverse
        self.checks_uniqueness = checks_uniqueness
        self.is_second_order = False


def attach(step: StepFunction, point: Tensor, shared: SharedContext) -> Tensor:
    """The flat fixed point `point`, with its derivatives. Its graph has a step for each update, and one for J."""
    stepped = step(point)
    if not stepped.requires_grad:
        return point
    graph = StepGraph(step)
    first = Update.apply(point, stepped, graph, shared, False)
    return Update.apply(first, step(first), graph, shared, True) + Remainder.apply(first, 3)


class StepGraph:
    """The autograd graph of one step, for products with J.

    Autograd nodes keep its two ends by `save_for_backward`, so that it is freed together with the rest of the graph.
    """

    def __init__(self, step: StepFunction) -> None:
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
        ctx: Any, point: Tensor, stepped: Tensor, graph: StepGraph, shared: SharedContext, is_last: bool
    ) -> Tensor:
        ctx.save_for_backward(*graph.ends(point))
        ctx.shared, ctx.is_last = shared, is_last
        return point.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        shared: SharedContext = ctx.shared
        output, leaf = ctx.saved_tensors
        step = Linearization(output, [leaf])
        # Where the fixed point is not unique, G drops a part of the weight. That is a fault only in a first-order pass.
        must_be_consistent = ctx.is_last and shared.checks_uniqueness and not shared.is_second_order
        if torch.is_grad_enabled() and not shared.is_second_order:
            step.require_second_derivative("fixed_point's step")
            shared.is_second_order = True
        if not ctx.is_last and not shared.is_second_order:
            # The last update alone has the exact first derivative.
            return None, None, None, None, None
        solved = InverseProduct.apply(weight, step, shared.inverse, True, must_be_consistent)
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
