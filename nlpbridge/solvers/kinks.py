"""Whether a point on a kink is stationary, by gradient sampling: gradients from near it must cancel each other.

At the minimum of |x| they do. On the sloping floor of a creased valley, what is left of them points along it.
"""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import all_finite
from nlpbridge.solvers.kkt_check import LARGEST_DENSE_FIT, Conditions
from nlpbridge.solvers.refutation import Refutation, along, lowest
from nlpbridge.solvers.types import Tolerances

MOST_SAMPLED_GRADIENTS = 120
LENGTHS = 10.0 ** np.arange(1, -6, -1)  # of each size


def at_a_kink(conditions: Conditions, tolerances: Tolerances) -> tuple[bool, Refutation | None]:
    """Whether gradients from within the step tolerance cancel, and if not any way down."""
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
        if not (all_finite(effects) and all_finite(outward)):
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
        sample = (conditions.gradient_at(point.x + tolerances.step * direction) - by_rows) * fine
        if not all_finite(sample):
            break
        samples.append(sample)
        if sample @ left > 0.9 * np.abs(samples[:-1]).max() * (left @ left):  # the slope holds: no kink this way
            break
    smooth_change = tolerances.step * conditions.effect_with(conditions.curvature)
    if not np.abs(np.subtract(samples, samples[0])).max() > 100 * smooth_change:
        return False, None
    return False, lowest(conditions, along(point.x, direction, LENGTHS), 0.0, "on a kink, but not at its lowest")
