"""Checks derivatives that nlpbridge did not derive against finite differences, before trusting them.

With random weights w and a random direction d, let s(t) = w · f(x + t d). The check compares autograd's s'(0) with
the central difference (s(h) - s(-h)) / 2h. For the second order it does the same to s'. That takes three evaluations
whatever the size of x, and catches, say, a custom backward pass of x² that returns x and not 2 x.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.errors import HessianUnavailableError, ModelError

# One step that agrees is enough. The first is near eps^(1/3), the best for a central difference; the second suits a
# noisy function, and the third a sharply curved one.
STEPS = (1e-5, 1e-3, 1e-7)
# Relative. Far above the error of a difference, and far below that of a missing term.
TOLERANCE = 1e-3
# The relative move away from a given point, which may sit on a kink. It is longer than every step.
NUDGE = 1e-2
_NO_FORMULA = re.compile("derivative for .* not implemented|no autograd formula|it is ill-defined")


class Gradcheck:
    """Call it with an order, 1 or 2: it raises if that derivative of `function` is wrong near `point`.

    It looks for a term that is missing, not for rounding. A trial that cannot be evaluated proves
    nothing, and the real evaluation will meet the same exception.
    """

    def __init__(
        self,
        subject: str,
        function: Callable[[Sequence[Tensor]], Tensor],
        point: Sequence[Tensor],
        room: Sequence[Tensor] | None = None,
    ) -> None:
        """`room` is how far each entry may move. With it, `point` is taken to be clear of kinks, and is not nudged."""
        self._subject, self._function, self._room = subject, function, room
        self._point = [leaf.detach().clone() for leaf in point]
        self._passed: dict[int, bool] = {}

    def __call__(self, order: int) -> None:
        if order not in self._passed:
            with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._passed[order] = any(self._holds(order, seed, step) for seed, step in enumerate(STEPS))
        if self._passed[order]:
            return
        if order == 1:
            raise ModelError(
                f"{self._subject} has a gradient in PyTorch that is missing, or differs from finite differences of "
                "its values. Correct any custom backward in it, tighten the tol of any fixed_point, keep values that "
                "depend on the variables in tensors, and give an operation that PyTorch cannot differentiate a "
                "torch.autograd.Function."
            )
        raise HessianUnavailableError(
            f"{self._subject} has a second derivative that differs from finite differences of its gradient. Write any "
            'custom backward in differentiable operations on its saved inputs, or pass hessian="limited-memory".'
        )

    def _holds(self, order: int, seed: int, step: float) -> bool:
        generator = torch.Generator().manual_seed(seed)

        def noise(like: Tensor) -> Tensor:
            uniform = torch.rand(like.shape, dtype=torch.float64, generator=generator, device="cpu")
            return (2 * uniform - 1).to(like.device)

        # Moves are in proportion to each entry. That keeps its sign, and so stays inside the domain of log or sqrt.
        if self._room is None:
            centre = [leaf + NUDGE * noise(leaf) * _scale(leaf) for leaf in self._point]
            direction = [noise(leaf) * _scale(leaf) for leaf in centre]
        else:
            centre, pairs = self._point, zip(self._point, self._room, strict=True)
            direction = [noise(leaf) * _scale(leaf).minimum(room / (2 * max(STEPS))) for leaf, room in pairs]
        weights: list[Tensor] = []

        def probe(distance: float) -> tuple[Tensor, list[Tensor]]:
            """A weighted sum of the values, or for the second order its derivative along `direction`."""
            leaves = [(leaf + distance * along).requires_grad_() for leaf, along in zip(centre, direction, strict=True)]
            values = self._function(leaves)
            if not weights:
                weights.append(noise(values))
            weighted_sum = (values * weights[0]).sum()
            return (
                weighted_sum if order == 1 else _directional_derivative(weighted_sum, leaves, direction, True)
            ), leaves

        try:
            claimed = _directional_derivative(*probe(0.0), direction, False).item()
            ahead, behind = probe(step)[0].item(), probe(-step)[0].item()
        except Exception as error:
            if isinstance(error, ModelError) and not faults.is_failed_evaluation(error):
                raise
            if not _is_missing_derivative(error):
                return True
            if order == 1:
                raise ModelError(
                    f"{self._subject} has no derivative in PyTorch ({error}). Write it with other operations, or "
                    "give it a torch.autograd.Function."
                ) from error
            raise HessianUnavailableError(
                f'{self._subject} has no second derivative in PyTorch ({error}). Pass hessian="limited-memory".'
            ) from error
        measured = (ahead - behind) / (2 * step)
        rounding = 1e-14 * (1 + abs(ahead) + abs(behind)) / step
        allowed = TOLERANCE * max(abs(claimed), abs(measured)) + min(rounding, 1e-6 * (1 + abs(ahead)))
        return not abs(claimed - measured) > allowed  # a NaN proves nothing, so it passes


def _scale(leaf: Tensor) -> Tensor:
    return torch.where(leaf == 0, 1.0, leaf.abs())


def _directional_derivative(
    weighted_sum: Tensor, leaves: list[Tensor], direction: list[Tensor], differentiable: bool
) -> Tensor:
    if not weighted_sum.requires_grad:
        return torch.zeros_like(weighted_sum)
    gradients = torch.autograd.grad(weighted_sum, leaves, create_graph=differentiable, materialize_grads=True)
    return torch.stack(
        [(gradient * along).sum().to(weighted_sum.device) for gradient, along in zip(gradients, direction, strict=True)]
    ).sum()


def _is_missing_derivative(error: Exception) -> bool:
    """Whether PyTorch itself says that it has no formula."""
    return isinstance(error, RuntimeError) and _NO_FORMULA.search(str(error)) is not None


def describe_call(name: str, operation: str) -> str:
    """The call that the user's function is making now, as the subject of a sentence."""
    return f"In {faults.function_label(name)}, at {faults.quote_line(faults.user_line())}: {operation}"
