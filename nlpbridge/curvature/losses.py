"""Losses, and their curvature with respect to the model's outputs.

A loss over many batches is Σ batch_sum, divided by Σ count if it is a mean. So batches of 3 and 5 rows give the same
matrix as one of 8. Curvature here is always that of one batch's sum.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from nlpbridge.curvature.corrections import check_derivatives, run_corrected
from nlpbridge.errors import ModelError
from nlpbridge.pytorch.autograd_products import Linearization, vjp

LossFunction = Callable[[Tensor, Tensor], Tensor]
OutputProduct = Callable[[Tensor], Tensor]


class BatchLoss:
    """A loss on one batch, with its curvature by autograd. Subclasses replace that by closed forms."""

    is_mean: bool
    strong_zeros = False  # see `run_corrected`

    def batch_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of a batch, not yet divided by anything."""
        raise NotImplementedError

    def count(self, outputs: Tensor, targets: Tensor) -> float:
        """The batch's share of what a mean divides by."""
        return outputs.numel()

    def observations(self, outputs: Tensor, targets: Tensor) -> float:
        """`count` for the Fisher information, which ignores class weights."""
        return self.count(outputs, targets)

    def hessian(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        """Products with the second derivative of `batch_sum`."""
        point, gradient = self._gradient(outputs, targets, create_graph=True)
        return lambda direction: vjp([gradient], [point], [direction])[0]

    def fisher(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        """Products with the covariance of the score, over targets drawn from the model's own prediction."""
        raise ModelError(
            "the true Fisher information needs the distribution behind the loss, which is known only for torch's "
            "MSELoss, CrossEntropyLoss, NLLLoss, BCELoss and BCEWithLogitsLoss and their functional forms. "
            "Use gauss_newton, which is the same for an exponential family's natural parameters, or empirical=True."
        )

    def empirical_fisher(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        """Products with Σ g gᵀ, where g is the gradient of one row's loss."""
        rows = self._gradient(outputs, targets, create_graph=False)[1].reshape(len(outputs), -1)
        return lambda direction: (rows * (rows * direction.reshape(rows.shape)).sum(1, keepdim=True)).view_as(outputs)

    def _gradient(self, outputs: Tensor, targets: Tensor, create_graph: bool) -> tuple[Tensor, Tensor]:
        point = outputs.detach().requires_grad_()
        batch_sum = self.batch_sum(point, targets)
        return point, vjp([batch_sum], [point], [torch.ones_like(batch_sum)], create_graph)[0]


class CustomLoss(BatchLoss):
    """Any function of outputs and targets. Whether it is a mean or a sum is inferred from its values."""

    def __init__(self, function: LossFunction) -> None:
        if not callable(function) or isinstance(function, type):
            raise TypeError(f"loss must be a loss module or a function of (outputs, targets), not {function!r}")
        self._function = function
        # torch's own losses average over elements. Any other mean is weighted by its number of rows.
        self._counts_elements = type(function).__module__ == torch.nn.MSELoss.__module__ and (
            getattr(function, "reduction", None) == "mean"
        )
        self._may_be_mean = self._may_be_sum = True
        self._previous: tuple[Tensor, Tensor] | None = None
        self.is_mean = False

    def batch_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = self._value(outputs, targets)
        return value * self.count(outputs, targets) if self.is_mean else value

    def count(self, outputs: Tensor, targets: Tensor) -> float:
        return outputs.numel() if self._counts_elements else len(outputs)

    def check(self, outputs: Tensor, targets: Tensor, order: int) -> None:
        """Refuse a loss whose derivatives up to this order autograd would get wrong."""
        point = outputs.detach().requires_grad_()
        value = self._value(point, targets)
        if order == 2:
            Linearization(value, [point]).require_second_derivative("loss")
        check_derivatives("loss", value, lambda at: self._function(at[0], targets), [point], order)

    def infer_reduction(self, outputs: Tensor, targets: Tensor) -> None:
        """Rule out a mean or a sum, by comparing the loss of two batches joined with their separate losses.

        The other batch is the previous one or, failing that, this one's first row.
        """
        # Shrinking keeps probabilities and rates in their domains, and moves a perfect fit away from zero loss.
        batch = (0.9 * outputs.detach(), targets)
        other = self._previous
        if other is None or [part.shape[1:] for part in other] != [part.shape[1:] for part in batch]:
            other = (batch[0][:1], batch[1][:1])
        self._previous = batch
        with torch.no_grad():
            joined = float(self._value(torch.cat([other[0], batch[0]]), torch.cat([other[1], batch[1]])))
            first, second = float(self._value(*other)), float(self._value(*batch))
        share = len(other[0]) / (len(other[0]) + len(outputs))
        tolerance = torch.finfo(outputs.dtype).eps ** 0.7 * (abs(first) + abs(second))
        self._may_be_mean &= abs(joined - (share * first + (1 - share) * second)) <= tolerance
        self._may_be_sum &= abs(joined - (first + second)) <= tolerance
        if not (self._may_be_mean or self._may_be_sum):
            raise ModelError(
                "loss is neither a plain mean nor a sum over the rows of a batch, so it cannot be split into "
                "batches or samples. Make it a sum, and scale the operator afterwards."
            )
        self.is_mean = self._may_be_mean

    def _value(self, outputs: Tensor, targets: Tensor) -> Tensor:
        value = run_corrected(lambda: self._function(outputs, targets), [outputs], self.strong_zeros)
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise ModelError(f"loss must return one number as a tensor, not {found}; reduce it by 'mean' or 'sum'")
        if outputs.requires_grad and torch.is_grad_enabled() and not value.requires_grad:
            raise ModelError("loss does not depend differentiably on the outputs; look for detach, item or argmax")
        return value.reshape(())
