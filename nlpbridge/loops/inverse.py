"""Solving with I - J, where J is the Jacobian of one step at its fixed point.

There are two routes: the Neumann series v + Jv + J²v + ..., at one backward pass per term, and for a small J the
inverse as a matrix.

Where the fixed point is not unique, as with Sinkhorn's potentials, J has the eigenvalue 1. Every route here
then applies the group inverse, which drops the part of a vector that lies along those directions. It is the
derivative of one smooth choice of fixed point, so it is exact for whatever does not depend on the choice.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from nlpbridge.errors import ModelError, warn
from nlpbridge.pytorch.autograd_products import Linearization

logger = logging.getLogger(__name__)

# Up to this size, I - J is inverted as a matrix once iterating has cost as many passes as building it would.
# The limit keeps the matrix products in `limit_of_powers`, whose cost is cubic, cheap.
DENSE_LIMIT = 512
# That reaches the 16-millionth power of J, far more steps than any loop is run for.
MOST_SQUARINGS = 24


class ConvergenceError(ModelError, torch.linalg.LinAlgError):  # type: ignore[name-defined]
    """An iteration did not settle. As a LinAlgError it makes a solver back off from a trial point."""


class Inverse:
    """Products with (I - J)⁻¹ or its transpose, for one fixed point."""

    def __init__(self, tol: float, max_iter: int, expected_passes: int) -> None:
        self._tol = tol
        # A small `max_iter` may rely on a good start, which the series for the derivative does not have.
        self._max_iter = max(1000, 4 * max_iter)
        self._passes = expected_passes
        self._matrix: Tensor | None = None
        self._projector: Tensor | None = None

    def solve(self, step: Linearization, vector: Tensor, transposed: bool, must_be_consistent: bool) -> Tensor:
        """The product with a flat `vector`; with `must_be_consistent`, warns if a part of it had to be dropped."""
        if self._matrix is None and len(step.output) <= min(self._passes, DENSE_LIMIT):
            self._invert(step)
        if self._matrix is None:
            logger.debug("fixed_point sums a series for a product with (I - J)⁻¹, of size %d", len(step.output))
            product = (lambda u: step.vjp(u)[0]) if transposed else (lambda u: step.jvp([u]))
            solution, dropped = self._sum_series(product, vector)
        else:
            solution = vector @ (self._matrix if transposed else self._matrix.T)
            dropped = None
            if self._projector is not None:
                dropped = vector @ (self._projector if transposed else self._projector.T)
        if must_be_consistent and dropped is not None:
            warn_if_significant(dropped, vector)
        return solution

    def _sum_series(self, product: Callable[[Tensor], Tensor], vector: Tensor) -> tuple[Tensor, Tensor | None]:
        """The Neumann series Σ (Jᵏv - limit), and the limit of Jᵏv unless it is zero."""
        unit = max_abs(vector)
        if unit == 0 or not math.isfinite(unit):
            return vector.clone(), None
        eps = torch.finfo(vector.dtype).eps
        goal = max(self._tol, eps)
        # Scaled to size one, so that the terms cannot underflow.
        term = vector / unit
        # Each entry is summed to its own precision, down to a size of `eps` beside the largest.
        series, peaks, last_change = term.clone(), term.abs().clamp(min=eps), math.inf
        for count in range(2, self._max_iter + 2):
            term, previous = product(term), term
            self._passes += 1
            series += term
            peaks = peaks.maximum(term.abs())
            size, change = max_abs(term), max_abs(term - previous)
            if size <= goal and (term.abs() <= goal * peaks).all():
                return unit * series, None
            if not math.isfinite(size):
                break
            # The terms have stopped shrinking: what is left is the limit, once it is as exact as it will get.
            if change <= unit_eigenvalue_tolerance(vector.dtype) * size and (
                change >= last_change or (count * (term - previous).abs() <= goal * peaks).all()
            ):
                return unit * (series - count * term), unit * term
            last_change = change
        if size <= goal:
            return unit * series, None
        raise not_differentiable()

    def _invert(self, step: Linearization) -> None:
        logger.debug(
            "fixed_point inverts I - J as a matrix of size %d, which is cheaper than iterating", len(step.output)
        )
        identity = torch.eye(len(step.output), dtype=step.output.dtype, device=step.output.device)
        jacobian = torch.stack([step.vjp(row)[0] for row in identity])
        self._matrix, projector = group_inverse(jacobian)
        # A projector's trace is its rank.
        self._projector = projector if projector.trace() > 0.5 else None


def group_inverse(jacobian: Tensor) -> tuple[Tensor, Tensor]:
    """The group inverse of I - J, and the projector onto the directions that it drops, for one J or a batch."""
    projector = limit_of_powers(jacobian)
    identity = torch.eye(jacobian.shape[-1], dtype=jacobian.dtype, device=jacobian.device)
    return torch.linalg.inv(identity - jacobian + projector) - projector, projector


def limit_of_powers(jacobian: Tensor) -> Tensor:
    """The projector onto the directions that the Jacobian leaves unchanged; it must shrink all others."""
    power, tolerance = jacobian, unit_eigenvalue_tolerance(jacobian.dtype)

    def is_small(change: Tensor, beside: Tensor) -> bool:
        return bool((change.abs() <= tolerance * beside.abs().amax(-1, keepdim=True).clamp(min=1)).all())

    if not jacobian.numel():
        return jacobian
    for _ in range(MOST_SQUARINGS):
        if not math.isfinite(max_abs(power)):
            break
        change = power @ jacobian - power
        # The diagonal does not depend on the entries' units, so a large entry elsewhere cannot hide its change.
        if is_small(change.flatten(-2), power.flatten(-2)) and (
            is_small(change.diagonal(0, -2, -1), power.diagonal(0, -2, -1))
        ):
            # Each round moves the eigenvalues quadratically closer to 0 or 1.
            for _ in range(6):
                square = power @ power
                power = 3 * square - 2 * square @ power
            return power
        power = power @ power
    raise not_differentiable()


def max_abs(tensor: Tensor) -> float:
    return float(tensor.abs().max()) if tensor.numel() else 0.0


def unit_eigenvalue_tolerance(dtype: torch.dtype) -> float:
    """How close to 1 an eigenvalue must be to count as 1."""
    return max(1e-8, 100 * torch.finfo(dtype).eps)


def not_differentiable() -> ConvergenceError:
    return ConvergenceError(
        "fixed_point's derivative did not converge: near the fixed point, step must shrink errors and have a "
        "finite derivative. Raise max_iter if it shrinks them slowly, or damp the step."
    )


def warn_if_significant(dropped: Tensor, vector: Tensor) -> None:
    # The absolute part lets through a gradient that is only rounding noise, as a dual objective's is at its optimum.
    if max_abs(dropped) > torch.finfo(vector.dtype).eps ** 0.5 * (1 + 100 * max_abs(vector)):
        warn(
            "fixed_point's solution is not unique, and what is being differentiated depends on which one was found, "
            "so this gradient is incomplete. Pin the solution down inside step, for example by subtracting its mean.",
            RuntimeWarning,
        )
