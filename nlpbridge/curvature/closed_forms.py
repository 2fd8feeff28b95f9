"""torch's common losses, whose curvature is known in closed form."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nlpbridge.curvature.losses import BatchLoss, CustomLoss, LossFunction, OutputProduct
from nlpbridge.errors import ModelError

logger = logging.getLogger(__name__)


class KnownLoss(BatchLoss):
    """One of torch's loss functions with its keyword options."""

    def __init__(self, function: Callable[..., Tensor], reduction: str, options: dict[str, Any]) -> None:
        if reduction not in ("mean", "sum"):
            raise ModelError(f"loss must return one number; use reduction='mean' or 'sum', not {reduction!r}")
        self.is_mean = reduction == "mean"
        self.function = function
        self.options = options
        self.weight: Tensor | None = options.get("weight")

    def batch_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets, reduction="sum", **self.options)

    def diagonal(self, entries: Tensor) -> OutputProduct:
        """Products with a diagonal matrix, where `weight` holds one weight per element."""
        return partial(torch.mul, entries if self.weight is None else entries * self.weight)


class SquaredError(KnownLoss):
    """A Gaussian of variance one half."""

    def batch_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.shape != targets.shape:
            raise ModelError(
                f"the outputs have shape {tuple(outputs.shape)} but the targets {tuple(targets.shape)}; "
                "reshape the targets, since broadcasting would compare the wrong pairs"
            )
        return super().batch_sum(outputs, targets.to(outputs.dtype))

    def count(self, outputs: Tensor, targets: Tensor) -> float:
        return outputs.numel() if self.weight is None else float(self.weight.sum())

    def hessian(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        return self.diagonal(outputs.new_tensor(2.0))

    fisher = hessian


class BinaryLogits(KnownLoss):
    """A Bernoulli distribution, given by its logits."""

    def hessian(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        positive = self.options.get("pos_weight")
        mass = 1 if positive is None else 1 + (positive - 1) * targets
        return self.diagonal(mass * outputs.sigmoid() * (-outputs).sigmoid())

    def fisher(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        return self.diagonal(outputs.sigmoid() * (-outputs).sigmoid())


class BinaryProbabilities(KnownLoss):
    """A Bernoulli distribution, given by its probabilities."""

    def hessian(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        yes, no = self._probabilities(outputs)
        return self.diagonal(targets / yes**2 + (1 - targets) / no**2)

    def fisher(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        yes, no = self._probabilities(outputs)
        return self.diagonal(1 / (yes * no))

    @staticmethod
    def _probabilities(outputs: Tensor) -> tuple[Tensor, Tensor]:
        # A saturated sigmoid has a zero Jacobian, and 0 * inf is NaN. With this floor, even 1 / p² is finite.
        floor = torch.finfo(outputs.dtype).tiny ** 0.4
        return outputs.clamp(min=floor), (1 - outputs).clamp(min=floor)


class CrossEntropy(KnownLoss):
    """A categorical distribution, given by its logits along dimension 1."""

    def batch_sum(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if outputs.ndim < 2:
            raise ModelError(f"the outputs must have shape (batch, classes, ...), not {tuple(outputs.shape)}")
        return super().batch_sum(outputs, targets)

    def count(self, outputs: Tensor, targets: Tensor) -> float:
        if self.weight is None or targets.is_floating_point():
            return self.observations(outputs, targets)
        return float(self.weight[targets[self._observed(outputs, targets)].long()].sum())

    def observations(self, outputs: Tensor, targets: Tensor) -> float:
        return float(self._observed(outputs, targets).sum())

    def hessian(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        # Whatever the options, each loss is -Σ aᵢ log pᵢ, with Hessian (Σ aᵢ)(diag p - p pᵀ).
        # Where every log p is -log(classes), the loss itself gives Σ aᵢ.
        uniform = functional.cross_entropy(torch.zeros_like(outputs), targets, reduction="none", **self.options)
        return self._covariance(outputs, uniform / math.log(max(2, outputs.shape[1])))

    def fisher(self, outputs: Tensor, targets: Tensor) -> OutputProduct:
        return self._covariance(outputs, self._observed(outputs, targets))

    def _observed(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if targets.is_floating_point():
            return torch.ones_like(outputs[:, 0], dtype=torch.bool)
        return targets != self.options.get("ignore_index", -100)

    def _covariance(self, outputs: Tensor, mass: Tensor) -> OutputProduct:
        probabilities = outputs.softmax(1)
        scaled = mass.unsqueeze(1) * probabilities
        return lambda direction: scaled * (direction - (probabilities * direction).sum(1, keepdim=True))


class LogProbabilities(CrossEntropy):
    """NLL is linear in its input, so the model's last log-softmax is counted as part of the loss.

    Log-probabilities are their own logits, which makes this the cross-entropy.
    """

    def _covariance(self, outputs: Tensor, mass: Tensor) -> OutputProduct:
        if outputs.logsumexp(1).abs().max() > torch.finfo(outputs.dtype).eps ** 0.5:
            raise ModelError(
                "with NLLLoss the model must end in a log-softmax over dimension 1; for logits use CrossEntropyLoss"
            )
        return super()._covariance(outputs, mass)


# The module, the function that it calls, the closed form, and the options that the closed form understands.
KNOWN: list[tuple[type[nn.Module], Callable[..., Tensor], type[KnownLoss], tuple[str, ...]]] = [
    (nn.MSELoss, functional.mse_loss, SquaredError, ("weight",)),
    (nn.BCEWithLogitsLoss, functional.binary_cross_entropy_with_logits, BinaryLogits, ("weight", "pos_weight")),
    (nn.BCELoss, functional.binary_cross_entropy, BinaryProbabilities, ("weight",)),
    (nn.CrossEntropyLoss, functional.cross_entropy, CrossEntropy, ("weight", "ignore_index", "label_smoothing")),
    (nn.NLLLoss, functional.nll_loss, LogProbabilities, ("weight", "ignore_index")),
]


def as_loss(loss: LossFunction, adopt: Callable[[Any], Any]) -> BatchLoss:
    """The closed form of `loss` if there is one. `adopt` brings its weights to the model's device and dtype."""
    callee, keywords = (loss.func, loss.keywords) if isinstance(loss, partial) and not loss.args else (loss, {})
    for module, function, closed_form, understood in KNOWN:
        names = (*understood, "reduction")
        # A subclass may compute anything, so the type must be the very same.
        if type(loss) is module:
            given = {name: getattr(loss, name) for name in names if hasattr(loss, name)}
        elif callee is function and set(keywords) <= set(names):
            given = dict(keywords)
        else:
            continue
        reduction = given.pop("reduction", "mean")
        return closed_form(function, reduction, adopt(given))
    logger.debug("autograd will differentiate the loss %r, as it has no closed form here", loss)
    return CustomLoss(loss)
