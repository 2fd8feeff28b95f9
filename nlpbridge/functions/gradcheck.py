"""Checks derivatives that nlpbridge did not derive against finite differences, before trusting them.

With random weights w and a random direction d, let s(t) = w · f(x + t d). The check compares autograd's s'(0) with
the central difference (s(h) - s(-h)) / 2h. For the second order it does the same to s'. That takes three evaluations
whatever the size of x, and catches, say, a custom backward pass of x² that returns x and not 2 x.

A heavy term would hide an error in a light one from that sum. So the rows and the entries of x are then sorted into
blocks by their weight in it, and the lighter blocks are checked alone.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nlpbridge import process
from nlpbridge.errors import HessianUnavailableError, ModelError
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.torch_internals import outside_inference

# One step that agrees is enough. The first is near eps^(1/3), the best for a central difference; the second suits a
# noisy function, and the third a sharply curved one.
STEPS = (1e-5, 1e-3, 1e-7)
# Relative. Far above the error of a difference, and far below that of a missing term.
TOLERANCE = 1e-3
# The relative move away from a given point, which may sit on a kink. It is longer than every step.
NUDGE = 1e-2
# The weights at which one block ends and the next begins, relative to the heaviest. Below the last, rounding hides
# any error.
BLOCKS = (1e-2, 1e-5, 1e-9)
# A light block gets a wider tolerance, since the error of an inexact solve in a heavy one spills into it.
BLOCK_TOLERANCE = 2e-2
# A block is wrong only if the differences with both these steps agree with each other, and not with autograd.
BLOCK_STEPS = (1e-4, 1e-5)
_NO_WARNINGS = process.ignoring_warnings()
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
            with outside_inference():
                self._passed[order] = process.holding([_NO_WARNINGS], self._passes, order)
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

    def forget(self) -> None:
        """Check again when next called, since trials that could not be evaluated now can."""
        self._passed.clear()

    def holds(self, order: int) -> bool:
        try:
            self(order)
        except ModelError:
            return False
        return True

    def confirms(self, order: int, without: Callable[[Sequence[Tensor]], Tensor] | None = None) -> bool:
        """Whether a trial proves the derivative right. That is stricter than `holds`, which only finds no error.

        `without` is the same function with a part cut out of its graph. The error must then be small beside that part.
        """
        with outside_inference():
            return process.holding([_NO_WARNINGS], self._confirms, order, without)

    def _confirms(self, order: int, without: Callable[[Sequence[Tensor]], Tensor] | None) -> bool:
        for seed, step in enumerate(STEPS):
            trial, orders = _RandomLine(self._function, self._point, self._room, seed), range(1, order + 1)
            try:
                shares = [trial.claimed(each) for each in orders]
                error = abs(shares[-1] - (trial.probed(order, step) - trial.probed(order, -step)) / (2 * step))
                if without is not None:
                    rest = _RandomLine(without, self._point, self._room, seed)
                    shares = [share - rest.claimed(each) for share, each in zip(shares, orders, strict=True)]
            except Exception:
                continue
            if error < TOLERANCE * sum(map(abs, shares)):
                return True
        return False

    def _passes(self, order: int) -> bool:
        return any(self._holds(order, seed, step) for seed, step in enumerate(STEPS)) and self._holds_in_blocks(order)

    def _holds(self, order: int, seed: int, step: float) -> bool:
        trial = _RandomLine(self._function, self._point, self._room, seed)
        try:
            claimed, ahead, behind = trial.claimed(order), trial.probed(order, step), trial.probed(order, -step)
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

    def _holds_in_blocks(self, order: int) -> bool:
        """False only if two trials find the same entry wrong: a kink or a cancellation can mislead one."""
        suspects: Tensor | bool = True
        for seed in (0, 1):
            trial = _RandomLine(self._function, self._point, self._room, seed)
            try:
                suspects = suspects & (trial.wrong_in_gradient() if order == 1 else trial.wrong_in_hessian())
            except Exception:  # `_holds` has reported all that an exception can prove
                return True
            if not suspects.any():
                return True
        return False


class _RandomLine:
    """A point near the given one, a direction there, and weights for the function's values, all random."""

    def __init__(
        self,
        function: Callable[[Sequence[Tensor]], Tensor],
        point: Sequence[Tensor],
        room: Sequence[Tensor] | None,
        seed: int,
    ) -> None:
        self._function, self._generator = function, torch.Generator().manual_seed(seed)
        self._weights: Tensor | None = None
        # Moves are in proportion to each entry. That keeps its sign, and so stays inside the domain of log or sqrt.
        if room is None:
            self._centre = [leaf + NUDGE * self._noise(leaf) * _size(leaf) for leaf in point]
            reach = [_size(leaf) for leaf in self._centre]
        else:
            self._centre = list(point)
            reach = [_size(leaf).minimum(own / (2 * max(STEPS))) for leaf, own in zip(point, room, strict=True)]
        self._direction = [self._noise(own) * own for own in reach]

    def terms(self, distance: float, moving: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
        """The flat weighted values at this distance, and their leaves. `moving` picks the entries that move."""
        direction = self._direction
        if moving is not None:
            parts = moving.split([along.numel() for along in direction])
            direction = [along * part.view(along.shape).to(along) for along, part in zip(direction, parts, strict=True)]
        pairs = zip(self._centre, direction, strict=True)
        leaves = [(leaf + distance * along).requires_grad_() for leaf, along in pairs]
        values = self._function(leaves)
        if self._weights is None:
            self._weights = self._noise(values)
        return (values * self._weights).reshape(-1), leaves

    def slopes(self, total: Tensor, leaves: list[Tensor], differentiable: bool = False) -> Tensor:
        """Each entry's part of the derivative of `total` along the direction, as one vector."""
        if not total.requires_grad:
            return total.new_zeros(sum(leaf.numel() for leaf in leaves))
        gradients = torch.autograd.grad(total, leaves, create_graph=differentiable, materialize_grads=True)
        pairs = zip(gradients, self._direction, strict=True)
        return torch.cat([(gradient * along).reshape(-1).to(total.device) for gradient, along in pairs])

    def _probe(self, order: int, distance: float) -> tuple[Tensor, list[Tensor]]:
        terms, leaves = self.terms(distance)
        return (terms.sum() if order == 1 else self.slopes(terms.sum(), leaves, True).sum()), leaves

    def probed(self, order: int, distance: float) -> float:
        """s at this distance: the weighted sum of the values. For the second order, its slope s'."""
        return self._probe(order, distance)[0].item()

    def claimed(self, order: int) -> float:
        """Autograd's derivative of `probed` at the centre."""
        return self.slopes(*self._probe(order, 0.0)).sum().item()

    def wrong_in_gradient(self) -> Tensor:
        """The entries of each light block whose sum of first derivatives is wrong."""
        row_blocks, heaviest = self._row_blocks()
        wrong = torch.zeros(sum(leaf.numel() for leaf in self._centre), dtype=torch.bool, device=row_blocks[0].device)
        for number, rows in enumerate(row_blocks):
            terms, leaves = self.terms(0.0)
            claimed, centre = self.slopes(terms[rows].sum(), leaves), terms.detach()[rows].sum()
            # The whole sum's check has covered the heaviest block, unless it is lost in that check's absolute slack.
            is_covered = number == 0 and heaviest > BLOCKS[0]
            for block in _blocks(claimed.abs())[is_covered:]:
                ends = [[self.terms(h, block)[0].detach()[rows].sum() for h in (step, -step)] for step in BLOCK_STEPS]
                wrong |= block & _differs(claimed[block].sum(), centre, ends, heaviest)
        return wrong

    def wrong_in_hessian(self) -> Tensor:
        """The entries in which the Hessian times the direction is wrong, for some block of rows."""

        def gradient(distance: float, rows: Tensor, differentiable: bool = False) -> tuple[Tensor, list[Tensor]]:
            terms, leaves = self.terms(distance)
            return self.slopes(terms[rows].sum(), leaves, differentiable), leaves

        (row_blocks, heaviest), wrong = self._row_blocks(), []
        for rows in row_blocks:
            centre, leaves = gradient(0.0, rows, differentiable=True)
            claimed = self.slopes(centre.sum(), leaves)
            ends = [[gradient(h, rows)[0] for h in (step, -step)] for step in BLOCK_STEPS]
            wrong.append(_differs(claimed, centre.detach(), ends, max(heaviest, float(claimed.abs().max()))))
        return torch.stack(wrong).any(0)

    def _row_blocks(self) -> tuple[list[Tensor], float]:
        """Masks that group the values by how fast they change along the line, and the fastest rate."""
        step = BLOCK_STEPS[0]
        rates = (self.terms(step)[0] - self.terms(-step)[0]).detach().abs() / (2 * step)
        return _blocks(rates), float(rates.max())

    def _noise(self, like: Tensor) -> Tensor:
        """Between a half and one in size, so that no entry is left out."""
        uniform = torch.rand(like.shape, dtype=torch.float64, generator=self._generator, device="cpu") - 0.5
        return (uniform + torch.where(uniform < 0, -0.5, 0.5)).to(like.device)


def _size(leaf: Tensor) -> Tensor:
    return torch.where(leaf == 0, 1.0, leaf.abs())


def _blocks(weights: Tensor) -> list[Tensor]:
    """Masks of the entries of like weight, the heaviest first."""
    number = sum(weights < share * weights.max() for share in BLOCKS[:-1])
    return [number == own for own in torch.as_tensor(number).unique()]


def _differs(claimed: Tensor, centre: Tensor, ends: Sequence[Sequence[Tensor]], heaviest: float) -> Tensor:
    """Where `claimed` is surely not the derivative. `ends` holds the values ahead and behind, for both steps."""
    coarse, fine = ((ahead - behind) / (2 * step) for (ahead, behind), step in zip(ends, BLOCK_STEPS, strict=True))
    # Noise shows in the gap between the two differences, and a kink in the second difference.
    bend = (ends[1][0] - 2 * centre + ends[1][1]).abs() / BLOCK_STEPS[1]
    doubt = 10 * (coarse - fine).abs() + bend + 1e-14 * centre.abs() / BLOCK_STEPS[0] + BLOCKS[-1] * heaviest
    allowed = BLOCK_TOLERANCE * claimed.abs().maximum(coarse.abs()) + doubt
    # A difference of exactly zero may only mean that the function rounds its values.
    return ((claimed - coarse).abs() > allowed) & (coarse != 0)


def _is_missing_derivative(error: Exception) -> bool:
    """Whether PyTorch itself says that it has no formula."""
    return isinstance(error, RuntimeError) and _NO_FORMULA.search(str(error)) is not None


def describe_call(name: str, operation: str) -> str:
    """The call that the user's function is making now, as the subject of a sentence."""
    return f"In {faults.function_label(name)}, at {faults.quote_line(faults.user_line())}: {operation}"
