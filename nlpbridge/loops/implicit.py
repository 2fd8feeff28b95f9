"""Giving a root or a fixed point its first and second derivatives, by implicit differentiation.

If r(z, a) = 0, then dz/da = -G ∂r/∂a, where G is the inverse of the Jacobian of r in z. For a fixed point, r is
z - step(z, a). With step(z, a) = z / 2 + a the derivative is 2, however many iterations found z.

Let G be held constant. The Newton update z ← z - G r(z) leaves the value of z as it is and makes one more order of its
derivatives exact. So two updates, recorded by autograd like any other code, are twice differentiable in everything that
the function uses, closures included, and it is never called again afterwards.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.pytorch.autograd_products import Linearization

StepFunction = Callable[[Tensor], Tensor]


class InverseProducts(Protocol):
    def solve(self, step: Linearization, vector: Tensor, transposed: bool, must_be_consistent: bool, /) -> Tensor:
        """G or its transpose times a flat vector, where `step` linearises the function."""


@dataclass(eq=False)
class SharedContext:
    """What the autograd nodes of one root or fixed point share. The first two are names, for messages."""

    operation: str
    function: str
    inverse: InverseProducts
    is_a_step: bool = False  # the function gives z - r, and not r
    checks_uniqueness: bool = False
    is_second_order: bool = False


def attach(step: StepFunction, point: Tensor, shared: SharedContext) -> Tensor:
    """The flat solution `point`, with its derivatives. Its graph has a step for each update, and one for J."""
    stepped = step(point)
    if not stepped.requires_grad:
        return point
    graph = StepGraph(step)
    first = Update.apply(point, stepped, graph, shared, False)
    return Update.apply(first, step(first), graph, shared, True) + Remainder.apply(first, 3, shared.operation)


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
    """point - G r, where r is zero to within the tolerance. `stepped` is the function's result."""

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
            step.require_second_derivative(f"{shared.operation}'s {shared.function}")
            shared.is_second_order = True
        if not ctx.is_last and not shared.is_second_order:
            # The last update alone has the exact first derivative.
            return None, None, None, None, None
        solved = InverseProduct.apply(weight, step, shared.inverse, True, must_be_consistent)
        return *((weight - solved, solved) if shared.is_a_step else (weight, -solved)), None, None, None


class InverseProduct(torch.autograd.Function):
    """G or its transpose times a vector."""

    @staticmethod
    def forward(
        ctx: Any,
        vector: Tensor,
        step: Linearization,
        inverse: InverseProducts,
        transposed: bool,
        must_be_consistent: bool,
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
    def forward(ctx: Any, point: Tensor, order: int, operation: str) -> Tensor:
        ctx.save_for_backward(point)
        ctx.order, ctx.operation = order, operation
        return torch.zeros_like(point)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.order == 1:
            raise ModelError(f"{ctx.operation} has first and second derivatives, but a third was asked for")
        if not torch.is_grad_enabled():
            return None, None, None
        return weight * Remainder.apply(*ctx.saved_tensors, ctx.order - 1, ctx.operation), None, None
