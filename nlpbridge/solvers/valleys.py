"""The way down a narrow, curved valley, among a few free variables.

On its floor the gradient is tiny and a straight step gains next to nothing, though the minimum may be far off. So the
Hessian's eigenvectors tell the floor from the walls: a step goes along the floor, and then back down the walls.
"""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import Indices, Mask, Vector, both_triangles
from nlpbridge.solvers.kkt_check import LARGEST_DENSE_FIT, Conditions
from nlpbridge.solvers.point import probe
from nlpbridge.solvers.refutation import Refutation, lowest

MOST_FREE = 20
MOST_CORRECTIONS = 30
CENTRAL_STEP = 1e-5  # of each size, as are all lengths here
LENGTHS = (0.2, 0.01, 0.001)  # each is tried if the step is longer; a shorter one finds the point that is being judged
ANY_GAIN = 1e-16  # of the solve's gain or the largest effect: what counts, as the variables move far for it
DWARFING = 1e10  # a curvature this many times the others' leaves the eigenvalues no digits for those


def along_a_valley(conditions: Conditions, is_free: Mask, gained: float, allowed: float) -> Refutation | None:
    """`gained` is how far the solve has lowered the objective, and `allowed` a further gain that refutes nothing."""
    point, free = conditions.point, np.flatnonzero(is_free)
    if not 1 < free.size <= MOST_FREE or free.size * is_free.size > LARGEST_DENSE_FIT:
        return None
    sizes = conditions.measures.fine[free]
    hessian = _hessian(conditions, free, sizes)
    if not (np.isfinite(hessian).all() and hessian.any()):
        return None
    shrinking = _shrinking(np.abs(hessian.diagonal()), np.abs(point.x[free]) / sizes)
    sizes, hessian = sizes * shrinking, hessian * np.outer(shrinking, shrinking)
    signed, directions = np.linalg.eigh(hessian)
    curvatures = np.maximum(np.abs(signed), 1e-15 * np.abs(signed).max())
    newton = -((conditions.residual[free] * sizes) @ directions) / curvatures
    steps = [newton] if np.abs(directions @ newton).max() >= LENGTHS[-1] else []
    if signed[0] < -1e-11 * signed[-1]:  # it curves down, so either way may do
        steps += [sign * np.eye(free.size)[0] for sign in (1.0, -1.0)]
    points = []
    for step in steps:
        moves = directions.T @ _unit_moves(free, sizes, is_free.size)
        # The floor is regained across the valley only: along the directions that are stiffer than the step's own.
        is_across = curvatures > 3 * (curvatures @ step**2) / (step @ step)
        across, longest = (moves / np.sqrt(curvatures)[:, None])[is_across], np.abs(directions @ step).max()
        for length in (length for length in LENGTHS if length <= longest):
            points.append(_descend(conditions, point.x + step @ moves * (length / longest), across))
    effects = conditions.terms[free] * sizes + np.abs(hessian).sum(axis=1)
    gain = allowed + ANY_GAIN * max(gained, effects.max())
    return lowest(conditions, points, gain, "on the floor of a narrow valley, which still falls")


def _unit_moves(free: Indices, sizes: Vector, n: int) -> Vector:
    """A row for each free variable, which moves it by its size."""
    moves = np.zeros((free.size, n))
    moves[np.arange(free.size), free] = sizes
    return moves


def _hessian(conditions: Conditions, free: Indices, sizes: Vector) -> Vector:
    """The Lagrangian's, dense, for the free variables in their sizes. It is exact if the solver had it so."""
    point = conditions.point
    if conditions.has_hessian:
        (rows, columns), sources = both_triangles(point.task.evaluator.hessianstructure())
        place, hessian = np.full(point.x.size, -1), np.zeros((free.size + 1, free.size + 1))
        place[free] = np.arange(free.size)  # every other variable lands in the spare last row or column
        hessian[place[rows], place[columns]] = conditions.hessian[sources]
        return hessian[:-1, :-1] * np.outer(sizes, sizes)
    moves = CENTRAL_STEP * _unit_moves(free, sizes, point.x.size)
    changes = [conditions.gradient_at(point.x + move) - conditions.gradient_at(point.x - move) for move in moves]
    effects = np.array(changes)[:, free] * sizes
    return (effects + effects.T) / (4 * CENTRAL_STEP)


def _shrinking(curvatures: Vector, magnitudes: Vector) -> Vector:
    """Factors for the sizes. A variable that ends far below its size, as near a pole, may look vastly stiff in it."""
    usual = np.sort(curvatures)[(curvatures.size - 1) // 2]
    is_dwarfing = (curvatures > DWARFING * usual) & (usual > 0)
    return np.where(is_dwarfing, np.maximum(np.sqrt(usual / curvatures), magnitudes), 1.0).clip(max=1.0)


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
    return start + minimize(lagrangian, np.zeros(len(moves)), jac=True, method="BFGS", options=options).x @ moves
