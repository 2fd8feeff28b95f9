"""Products with a Jacobian J, from an autograd graph that is built once and kept.

    y = Linearization(x.sin(), [x])
    y.vjp(w)                   # [Jᵀw] = [w * cos x], by one backward pass
    y.jvp([v])                 # Jv = cos x * v
    y.of_gradient(w).vjp(v)    # [-w * sin x * v], the Hessian of w · y times v

Everything is reverse mode, which any operation with a differentiable backward pass supports. A jvp uses the
double-backward trick: Jᵀw is linear in w, so its own vjp with respect to w applies J.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from nlpbridge.errors import ModelError

logger = logging.getLogger(__name__)

# A batched backward pass multiplies the size of every tensor by the batch. This keeps each one to 32 MB in float64.
BATCH_ENTRIES = 4_000_000
# Batching shares out the fixed cost of a backward pass, of which little is left to save beyond this.
MAX_BATCH = 512


def flat(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors' entries as one vector. For a single tensor, it may be a view."""
    return tensors[0].reshape(-1) if len(tensors) == 1 else torch.cat([tensor.reshape(-1) for tensor in tensors])


def irregular_like(tensor: Tensor) -> Tensor:
    """sin 1, sin 2, ...: weights that cancel nothing by accident. Unlike `irregular`, they are made on the device."""
    dtype = torch.float64 if tensor.dtype is torch.float64 else torch.float32
    counter = torch.arange(1, tensor.numel() + 1, dtype=dtype, device=tensor.device)
    return counter.sin().view(tensor.shape).to(tensor.dtype)


def vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], create_graph: bool = False
) -> list[Tensor]:
    """The vjp of several outputs: the gradient of Σ weight · output, zero for unused inputs.

    The graph is kept and `.grad` is untouched.
    """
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
    """The Jacobian J of `output` with respect to `inputs`. No product runs the forward pass again.

    `largest_tensor` is the number of entries of the largest tensor between them, if known. It limits a batch.
    """

    def __init__(self, output: Tensor, inputs: Sequence[Tensor], largest_tensor: int = 0) -> None:
        self.output, self.inputs = output, inputs
        self._largest_tensor = max(largest_tensor, output.numel(), sum(x.numel() for x in inputs), 1)
        self._can_batch = True

    @property
    def batch_size(self) -> int:
        """How many products share one backward pass."""
        return max(1, min(MAX_BATCH, BATCH_ENTRIES // self._largest_tensor))

    def vjp(self, weight: Tensor, create_graph: bool = False) -> list[Tensor]:
        """Jᵀ weight, as one tensor per input."""
        return vjp([self.output], self.inputs, [weight], create_graph)

    def jvp(self, directions: Sequence[Tensor]) -> Tensor:
        """J direction, for a direction given as one tensor per input."""
        weight, gradients = self._backward_graph
        return vjp(gradients, [weight], directions)[0]

    def batched_vjp(self, weights: Tensor) -> Tensor:
        """The flat vjp of each of `weights`, as the rows of a matrix."""
        return torch.cat([self._vjp_of_batch(batch) for batch in weights.split(self.batch_size)])

    def batched_jvp(self, directions: Tensor) -> Tensor:
        """The flat jvp of each row of `directions`, as the rows of a matrix."""
        return self._transposed.batched_vjp(directions)

    def of_gradient(self, weight: Tensor) -> Linearization:
        """The linearization of the flat `vjp(weight)`, whose Jacobian is the Hessian of weight · output."""
        with torch.enable_grad():
            return Linearization(flat(self.vjp(weight, create_graph=True)), self.inputs, self._largest_tensor)

    def require_second_derivative(self, name: str) -> None:
        """Refuse a backward pass that autograd cannot follow, which it would take to be constant."""
        weight, gradients = self._backward_graph
        directions = [part.detach() for part in gradients]
        # Both are |Jᵀw|² if the recorded backward pass is the one that ran.
        expected = sum(float(part.square().sum()) for part in directions)
        found = float((self.jvp(directions) * weight.detach()).sum())
        # Loose enough for a GPU's reduced-precision products, and for a J that is zero but for rounding.
        slack = torch.finfo(weight.dtype).eps ** 0.3
        if abs(found - expected) > slack * expected + slack**2 * (expected * weight.numel()) ** 0.5:
            raise ModelError(
                f"{name} has no second derivative: the backward pass of one of its operations leaves the graph. "
                "Write each custom autograd.Function's backward in torch operations, without once_differentiable."
            )

    @cached_property
    def _backward_graph(self) -> tuple[Tensor, list[Tensor]]:
        """A weight w, and Jᵀw with its graph."""
        # In theory any w serves. Zero does not, since the backward pass of logcumsumexp takes log |w|, and
        # `require_second_derivative` needs an irregular one.
        weight = irregular_like(self.output).requires_grad_()
        with torch.enable_grad():
            return weight, self.vjp(weight, create_graph=True)

    @cached_property
    def _transposed(self) -> Linearization:
        weight, gradients = self._backward_graph
        with torch.enable_grad():
            return Linearization(flat(gradients), [weight], self._largest_tensor)

    def _vjp_of_batch(self, weights: Tensor) -> Tensor:
        count = len(weights)
        if self._can_batch and count > 1 and self.output.requires_grad:
            try:
                gradients = torch.autograd.grad(
                    self.output, self.inputs, weights, retain_graph=True, allow_unused=True, is_grads_batched=True
                )
            except Exception as error:  # not every backward pass can be batched; a real fault is raised again below
                logger.debug("backward passes run one at a time, because they cannot be batched: %s", str(error))
                self._can_batch = False
            else:
                parts = [
                    weights.new_zeros(count, x.numel()) if part is None else part.reshape(count, -1)
                    for part, x in zip(gradients, self.inputs, strict=True)
                ]
                return torch.cat(parts, 1)
        return torch.stack([flat(self.vjp(weight)) for weight in weights])
