"""Products with a Jacobian, from an autograd graph that is built once and kept."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from nlpbridge.errors import ModelError


def pull_back(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """The gradient of Σ weight · output, zero for unused inputs. The graph is kept and `.grad` is untouched."""
    used = [index for index, output in enumerate(outputs) if output.requires_grad]
    if not used:
        return [torch.zeros_like(tensor) for tensor in inputs]
    gradients = torch.autograd.grad(
        [outputs[index] for index in used],
        inputs,
        [weights[index] for index in used],
        retain_graph=True,
        create_graph=create_graph,
        allow_unused=True,
    )
    return [torch.zeros_like(x) if part is None else part for x, part in zip(inputs, gradients, strict=True)]


class Linearization:
    """The Jacobian J of `output` with respect to `inputs`. No product runs the forward pass again."""

    def __init__(self, output: Tensor, inputs: Sequence[Tensor]) -> None:
        self.output = output
        self.inputs = inputs

    def pull(self, weight: Tensor) -> list[Tensor]:
        """Jᵀ weight."""
        return pull_back([self.output], self.inputs, [weight])

    def push(self, directions: Sequence[Tensor]) -> Tensor:
        """J direction. The backward pass is linear in its weight, so its own backward pass applies J."""
        weight, pulled = self._backward_graph
        return pull_back(pulled, [weight], directions)[0]

    def require_second_derivative(self, name: str) -> None:
        """Refuse a backward pass that autograd cannot follow, which it would take to be constant."""
        weight, pulled = self._backward_graph
        directions = [part.detach() for part in pulled]
        # Both are |Jᵀw|² if the recorded backward pass is the one that ran.
        expected = sum(float(part.square().sum()) for part in directions)
        found = float((self.push(directions) * weight.detach()).sum())
        # Loose enough for a GPU's reduced-precision products, and for a J that is zero but for rounding.
        slack = torch.finfo(weight.dtype).eps ** 0.3
        if abs(found - expected) > slack * expected + slack**2 * (expected * weight.numel()) ** 0.5:
            raise ModelError(
                f"{name} has no second derivative: the backward pass of one of its operations leaves the graph. "
                "Write each custom autograd.Function's backward in torch operations, without once_differentiable."
            )

    @cached_property
    def _backward_graph(self) -> tuple[Tensor, list[Tensor]]:
        # Any weight serves for products. An irregular one serves for the check too, and draws no random numbers.
        counter = torch.arange(1, self.output.numel() + 1, dtype=torch.float32, device=self.output.device)
        weight = counter.sin().to(self.output.dtype).reshape(self.output.shape).requires_grad_()
        with torch.enable_grad():
            return weight, pull_back([self.output], self.inputs, [weight], create_graph=True)
