"""Derivatives against finite differences, along random directions so that the cost does not grow with n."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nlpbridge.diagnostics.findings import Finding
from nlpbridge.diagnostics.nonfinite import nonfinite_curvature
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import Mask, Vector, hessian_matrix

_STEPS = (1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
_TOLERANCE = 1e-5
_NOISE = 1e-12
_ROUNDING = 16 * np.finfo(np.float64).eps
_ADVICE = (
    "Look for a custom autograd.Function, or a gradient hook, whose backward does not match its forward, "
    "and test it with torch.autograd.{}. If there is none, compare with engine='eager' and report the difference."
)


@dataclass(frozen=True)
class DerivativeClaim:
    """The claim that `product(d)` is the derivative of `function` at `x` along `d`."""

    function: Callable[[Vector], Vector]
    product: Callable[[Vector], Vector]
    x: Vector

    def differences(self, direction: Vector, step: float) -> tuple[Vector, Vector]:
        """Central differences, and how far rounding alone could throw them."""
        ahead, behind = self.function(self.x + step * direction), self.function(self.x - step * direction)
        return (ahead - behind) / (2 * step), _ROUNDING * (np.abs(ahead) + np.abs(behind)) / step

    def refuted(self, direction: Vector) -> Mask:
        """The entries on which step sizes agree with each other, while none agrees with the claim."""
        claimed = self.product(direction)
        doubted, agreements = np.isfinite(claimed), np.zeros(claimed.size, dtype=int)
        noise = _NOISE * max(np.abs(claimed[doubted]).max(initial=0.0), 1.0)
        previous, is_slight = np.full(claimed.size, np.nan), np.zeros(claimed.size, dtype=bool)
        for step in _STEPS:
            estimate, rounding = self.differences(direction, step)
            error = np.abs(estimate - claimed)
            doubted &= ~(error <= _TOLERANCE * np.abs(claimed) + rounding)
            is_slight |= error <= noise + rounding
            agreements += (np.abs(estimate - previous) < error / 100) & ((estimate != 0) | ~is_slight)
            previous = estimate
            if not doubted.any():
                break
        # Terms that cancel leave a slight error where the derivative is zero. Unlike a wrong derivative in small
        # units, that noise differs from one step size to the next.
        return doubted & (agreements >= np.where(is_slight, 3, 1))

    def has_slope(self, direction: Vector) -> Mask:
        """The entries whose values change in proportion to the step, as noise does not."""
        long, short = (self.differences(direction, step)[0] for step in (_STEPS[0], _STEPS[2]))
        return np.abs(long - short) < np.abs(long) / 100

    def culprit(self, direction: Vector, entry: int) -> tuple[int, float, float]:
        """By halving, a variable for which `entry` is wrong, with the claimed and the estimated derivative."""

        def along(columns: slice) -> tuple[float, float]:
            part = np.zeros_like(direction)
            part[columns] = direction[columns]
            return self.product(part)[entry], self.differences(part, _STEPS[1])[0][entry]

        low, high = 0, direction.size
        while high - low > 1:
            middle = (low + high) // 2
            left, right = (abs(np.subtract(*along(half))) for half in (slice(low, middle), slice(middle, high)))
            low, high = (low, middle) if left >= right else (middle, high)
        claimed, estimated = np.divide(along(slice(low, high)), direction[low])
        return low, claimed, estimated


def direction_inside(problem: ProblemAtPoint, x: Vector, rng: np.random.Generator) -> Vector:
    """A random direction, along which no step from `x` leaves the bounds."""
    room = np.minimum(x - problem.bounds.lb, problem.bounds.ub - x).clip(min=0)
    return problem.random_move(rng) * np.minimum(1.0, room / (2 * _STEPS[0] * problem.lengths))


def first_order_claim(problem: ProblemAtPoint, x: Vector) -> DerivativeClaim:
    return DerivativeClaim(problem.values, problem.derivatives(x).dot, x)


def derivative_findings(
    problem: ProblemAtPoint, x: Vector, is_constant: Mask, rng: np.random.Generator
) -> list[Finding]:
    """Findings for the first derivatives at `x` or, where those are right, the second."""
    direction = direction_inside(problem, x, rng)
    findings = _first_order(problem, x, direction)
    if findings:
        return findings
    try:
        return _second_order(problem, x, direction, _random_weights(problem, is_constant, rng))
    except HessianUnavailableError as error:
        advice = "Solve with hessian='limited-memory', or with a method that needs no Hessian."
        return [Finding("derivative", "warning", f"Second derivatives could not be checked: {error}", advice)]


def _random_weights(problem: ProblemAtPoint, is_constant: Mask, rng: np.random.Generator) -> Vector:
    """Weights for the objective and rows, so that none hides another in a sum. A constant row's size is ignored."""
    sizes = np.append(problem.sizes.objective, problem.sizes.rows * ~is_constant)
    return rng.uniform(0.5, 1.0, sizes.size) / np.where(sizes > 0, sizes, 1.0)


def _first_order(problem: ProblemAtPoint, x: Vector, direction: Vector) -> list[Finding]:
    claim = first_order_claim(problem, x)
    findings = []
    for _, wrong in problem.by_function(np.flatnonzero(claim.refuted(direction))):
        position = int(wrong[0])
        column, claimed, estimated = claim.culprit(direction, position)
        message = (
            f"The derivative of {problem.value_name(position)} with respect to {problem.variables.entry(column)} "
            f"is {claimed:.6g}, but finite differences give {estimated:.6g}."
        )
        findings.append(Finding("derivative", "error", message, _ADVICE.format("gradcheck")))
    return findings


def _second_order(problem: ProblemAtPoint, x: Vector, direction: Vector, weights: Vector) -> list[Finding]:
    findings = nonfinite_curvature(problem)
    if findings or not _curvature(problem, x, weights).refuted(direction).any():
        return findings
    spans = {"the objective": slice(0, 1)}
    spans |= {f"constraint {block.name}": slice(block.start + 1, block.stop + 1) for block in problem.rows}
    for function, span in spans.items():
        own_weights = np.zeros_like(weights)
        own_weights[span] = weights[span]
        claim = _curvature(problem, x, own_weights)
        wrong = np.flatnonzero(claim.refuted(direction))
        if wrong.size:
            pair = (problem.variables.entry(k) for k in (int(wrong[0]), claim.culprit(direction, int(wrong[0]))[0]))
            message = (
                f"The second derivative of {function} with respect to {' and '.join(pair)} "
                "does not match finite differences of the first."
            )
            advice = f"{_ADVICE.format('gradgradcheck')} Meanwhile, solve with hessian='limited-memory'."
            findings.append(Finding("derivative", "error", message, advice))
    return findings


def _curvature(problem: ProblemAtPoint, x: Vector, weights: Vector) -> DerivativeClaim:
    """The claim about the Hessian of the weighted functions: the matrix where there is one, or else products."""
    evaluator = problem.evaluator

    def gradient(point: Vector) -> Vector:
        return weights[0] * evaluator.gradient(point) + weights[1:] @ problem.jacobian(point)

    try:
        return DerivativeClaim(gradient, hessian_matrix(evaluator, x, weights[1:], weights[0]).dot, x)
    except HessianUnavailableError:
        return DerivativeClaim(gradient, lambda d: evaluator.hessian_vector(x, d, weights[1:], weights[0]), x)
