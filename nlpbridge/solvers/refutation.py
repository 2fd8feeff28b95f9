"""Looks for a feasible point with a clearly lower objective, where first derivatives alone prove little.

Such a point refutes a solution in any units, and is where the next attempt goes on from. Nothing is ever refuted on a
prediction: the objective is evaluated there.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from nlpbridge.nlp import Mask, Vector, both_triangles
from nlpbridge.solvers.kkt_check import LARGEST_DENSE_FIT, Conditions
from nlpbridge.solvers.point import probe, probe_values
from nlpbridge.solvers.scalars import ROUNDING
from nlpbridge.solvers.types import Tolerances

FLAT = 1e-6  # a variable whose effect is this small, beside the largest or what the solve gained, may be on a plateau
FAIR_PART = 1e-3  # of those: what leaving a plateau must gain
MOST_NEWTON_PRODUCTS = 12
MOST_SINGLE_MOVES = 8
DIFFERENCE_STEP, CENTRAL_STEP = 1e-7, 1e-5
MOST_FOR_A_DENSE_HESSIAN, MOST_CORRECTIONS = 20, 30
LONG_STEP = 0.01  # of a variable's size
MOST_SAMPLED_GRADIENTS = 120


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
    """Conjugate gradients on differences of gradients. It finds the slope along the floor of a narrow valley."""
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
        x = point.task.bounds.clip(point.x + direction * (DIFFERENCE_STEP / longest))
        beside = probe(point.task, x)
        if beside is None:
            break
        change = np.where(is_free, beside.lagrangian_gradient(conditions.multipliers) - conditions.gradient, 0.0)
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


def along_a_valley(conditions: Conditions, is_free: Mask, gain: float) -> Refutation | None:
    """For a few variables: a long Newton step, and then back down to the floor, which bends away from it.

    On the floor of a very narrow valley the gradient is tiny and little is left to gain, though the minimum is far off.
    """
    point, free = conditions.point, np.flatnonzero(is_free)
    if not 1 < free.size <= MOST_FOR_A_DENSE_HESSIAN or free.size * is_free.size > LARGEST_DENSE_FIT:
        return None
    units = np.zeros((free.size, is_free.size))
    units[np.arange(free.size), free] = conditions.measures.fine[free]

    def effects(x: Vector) -> Vector:
        beside = probe(point.task, point.task.bounds.clip(x))
        gradient = np.full(x.size, np.nan) if beside is None else beside.lagrangian_gradient(conditions.multipliers)
        return gradient[free] * units.sum(axis=1)

    if conditions.has_hessian:
        (rows, columns), sources = both_triangles(point.task.evaluator.hessianstructure())
        kept, place = is_free[rows] & is_free[columns], np.cumsum(is_free) - 1
        hessian, fine = np.zeros((free.size, free.size)), conditions.measures.fine
        hessian[place[rows[kept]], place[columns[kept]]] = (conditions.hessian[sources] * fine[rows] * fine[columns])[
            kept
        ]
    else:
        differences = np.array([effects(point.x + move) - effects(point.x - move) for move in CENTRAL_STEP * units])
        hessian = (differences + differences.T) / (4 * CENTRAL_STEP)
    if not (np.isfinite(hessian).all() and hessian.any()):
        return None
    signed, directions = np.linalg.eigh(hessian)
    curvatures = np.maximum(np.abs(signed), 1e-15 * np.abs(signed).max())
    newton = -((conditions.residual[free] * units.sum(axis=1)) @ directions) / curvatures
    steps = [newton] if np.abs(directions @ newton).max() >= LONG_STEP else []
    if signed[0] < -1e-11 * signed[-1]:  # it curves down, so either way may do
        steps += [sign * np.eye(free.size)[0] for sign in (1.0, -1.0)]
    points = []
    for step in steps:
        # The floor is regained across the valley only: along the directions that are stiffer than the step's own.
        is_across = curvatures > 3 * (curvatures @ step**2) / (step @ step)
        across, longest = (directions / np.sqrt(curvatures)).T[is_across] @ units, np.abs(directions @ step).max()
        for length in (length for length in (0.2, LONG_STEP) if length <= longest):
            points.append(_descend(conditions, point.x + (directions @ step * (length / longest)) @ units, across))
    return lowest(conditions, points, gain, "on the floor of a narrow valley, which still falls")


def _descend(conditions: Conditions, start: Vector, moves: Vector) -> Vector:
    """Minimises the Lagrangian from `start`, over combinations of the rows of `moves`."""
    from scipy.optimize import minimize  # most solves never need it

    task, multipliers = conditions.point.task, conditions.multipliers

    def lagrangian(weights: Vector) -> tuple[float, Vector]:
        there = probe(task, task.bounds.clip(start + weights @ moves))
        if there is None:
            return np.inf, np.zeros(weights.size)
        return float(there.fun + multipliers @ there.constraints), moves @ there.lagrangian_gradient(multipliers)

    if not moves.size:
        return start
    options = {"maxiter": MOST_CORRECTIONS, "gtol": 0.0}
    with np.errstate(all="ignore"):
        return start + minimize(lagrangian, np.zeros(len(moves)), jac=True, method="BFGS", options=options).x @ moves


def at_a_kink(conditions: Conditions, tolerances: Tolerances) -> tuple[bool, Refutation | None]:
    """Gradient sampling: whether gradients from within the step tolerance cancel each other, and if not a way down.

    At the minimum of |x| they do. On the sloping floor of a creased valley, what is left of them points along it.
    """
    from scipy.optimize import nnls

    point, measures = conditions.point, conditions.measures
    n, fine, (at_lower, at_upper) = point.x.size, measures.fine, measures.active_sides(tolerances.optimality)
    most = min(2 * n + 10, MOST_SAMPLED_GRADIENTS)
    if n * (np.count_nonzero(at_lower) + np.count_nonzero(at_upper) + most) > LARGEST_DENSE_FIT:
        return False, None
    normals = measures.normals()
    outward = np.vstack([-normals[at_lower].toarray(), normals[at_upper].toarray()])
    outward /= np.maximum(np.abs(outward).max(axis=1, keepdims=True), np.finfo(float).tiny)
    by_rows, samples = conditions.gradient - point.gradient, [point.gradient * fine]
    direction = np.zeros(n)
    for _ in range(most):
        effects = np.array(samples) / np.abs(samples).max()
        if not (np.isfinite(effects).all() and np.isfinite(outward).all()):
            return False, None
        # The least convex combination of the effects, helped by the active limits; the last row fixes the weights' sum.
        columns = np.block([[effects.T, outward.T], [np.ones(len(effects)), np.zeros(len(outward))]])
        try:
            weights = nnls(columns, np.eye(n + 1)[n])[0]
        except RuntimeError:  # it did not converge
            return False, None
        left = columns[:n] @ weights / weights[: len(effects)].sum()
        own = np.abs(effects).max(axis=0) + np.abs(outward.T) @ weights[len(effects) :]
        own += conditions.curvature * fine / np.abs(samples).max()
        if np.all(np.abs(left) <= tolerances.optimality * own):
            return len(samples) > 1, None
        direction = -fine * left / np.abs(left).max()
        beside = probe(point.task, point.task.bounds.clip(point.x + tolerances.step * direction))
        if beside is None:
            break
        samples.append((beside.lagrangian_gradient(conditions.multipliers) - by_rows) * fine)
        if samples[-1] @ left > 0.9 * np.abs(samples[:-1]).max() * (left @ left):  # the slope holds: no kink this way
            break
    jumps = np.abs(np.subtract(samples, samples[0])).max() > 100 * tolerances.step * conditions.effect_with(
        conditions.curvature
    )
    lengths = 10.0 ** np.arange(1, -6, -1)
    return False, lowest(
        conditions, along(point.x, direction, lengths), 0.0, "on a kink, but not at its lowest"
    ) if jumps else None
