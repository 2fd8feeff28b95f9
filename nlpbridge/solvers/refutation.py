"""Looks for a feasible point with a clearly lower objective, where first derivatives alone prove little.

Such a point refutes a solution in any units, and is where the next attempt goes on from. Nothing is ever refuted on a
prediction: the objective is evaluated there. `saddles.py`, `valleys.py` and `kinks.py` have the longer searches.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.solvers.kkt_check import Conditions
from nlpbridge.solvers.point import probe_values
from nlpbridge.solvers.scalars import ROUNDING
from nlpbridge.solvers.types import Tolerances

FLAT = 1e-6  # a variable whose effect is this small, beside the largest or what the solve gained, may be on a plateau
FAIR_PART = 1e-3  # of those: what leaving a plateau must gain
MOST_NEWTON_PRODUCTS = 12
MOST_SINGLE_MOVES = 8
DIFFERENCE_STEP = 1e-7  # of each size


@dataclass(frozen=True, slots=True)
class Refutation:
    x: Vector
    fun: float
    reason: str  # completes "The point is ..."
    is_saddle: bool = False


def lowest(conditions: Conditions, points: Iterable[Vector], gain: float, reason: str) -> Refutation | None:
    """The best of these points, if it is as feasible as the one judged, and lower by more than `gain`."""
    point, bounds, best = conditions.point, conditions.point.task.bounds, None
    allowed = conditions.measures.allowed_of_rows(Tolerances().feasibility)
    bar = point.fun - gain - ROUNDING * abs(point.fun)
    for x in map(bounds.clip, points):
        fun, rows = probe_values(point.task, x)
        # Whatever is gained only by using up the tolerance on a held row does not count.
        charged = fun + max(float(conditions.multipliers @ (rows - point.constraints)), 0.0)
        if charged < bar and np.all(np.maximum(bounds.cl - rows, rows - bounds.cu) <= allowed):
            best, bar = Refutation(x, fun, reason), charged
    return best


def along(x: Vector, step: Vector, lengths: Iterable[float]) -> Iterator[Vector]:
    return (x + length * step for length in lengths)


def off_a_plateau(conditions: Conditions, is_suspect: Mask, start: Vector, reference: float) -> Refutation | None:
    """Moves the suspect variables far: back towards the start, towards zero and away from it, and either way."""
    x, coarse = conditions.point.x, conditions.measures.coarse
    downhill = np.where(conditions.residual > 0, -coarse, coarse) * is_suspect
    points = [
        *along(x, (start - x) * is_suspect, (0.5, 0.9) if np.any((start != x) & is_suspect) else ()),
        *along(x, x * is_suspect, (-1.0, -0.99, -0.9, -0.5, 1.0) if np.any(x * is_suspect) else ()),
        *along(x, downhill, (0.1, -0.1, 1.0, -1.0, 10.0, -10.0, 100.0, -100.0)),
    ]
    # A size may be far too small. The gradient says how long a move must be to gain a fair part, whatever the size.
    fair = np.where(is_suspect & (conditions.residual != 0), -3 * FAIR_PART * reference / conditions.residual, 0.0)
    is_beyond = np.abs(fair) > 100 * coarse
    points += [x + fair * (np.arange(x.size) == k) for k in np.flatnonzero(is_beyond)[:MOST_SINGLE_MOVES]]
    points += [x + fair * is_beyond] if is_beyond.sum() > MOST_SINGLE_MOVES else []
    return lowest(conditions, points, FAIR_PART * reference, "on a plateau")


def by_a_newton_step(conditions: Conditions, is_free: Mask, gain: float) -> Refutation | None:
    """A step of at most each size, by conjugate gradients on differences of gradients. Any number may be free."""
    point, fine = conditions.point, conditions.measures.fine
    residual = np.where(is_free, -conditions.residual, 0.0)
    stiffness = np.maximum(conditions.curvature, np.abs(residual))
    weights = np.where(is_free & (stiffness > 0), fine / stiffness, 0.0)
    step, direction, predicted = np.zeros(fine.size), weights * residual, 0.0
    size = float(residual @ direction)
    for _ in range(min(int(is_free.sum()) + 1, MOST_NEWTON_PRODUCTS)):
        longest = float(np.abs(direction / fine).max())
        if not (0 < longest < np.inf and size > 0):
            break
        beside = conditions.gradient_at(point.x + direction * (DIFFERENCE_STEP / longest))
        change = np.where(is_free, beside - conditions.gradient, 0.0)
        if not all_finite(change):
            break
        product = change * (longest / DIFFERENCE_STEP)
        curvature = float(direction @ product)
        length = min(size / curvature if curvature > 0 else np.inf, 1 / longest)
        step, predicted = step + length * direction, predicted + length * size / 2
        if length == 1 / longest:
            break
        residual = residual - length * product
        earlier, size = size, float(residual @ (weights * residual))
        direction = weights * residual + size / earlier * direction
    if not predicted > gain + ROUNDING * abs(point.fun):
        return None
    return lowest(conditions, along(point.x, step, (1.0, 0.25, 0.03)), gain, "not optimal, as a step downhill shows")
