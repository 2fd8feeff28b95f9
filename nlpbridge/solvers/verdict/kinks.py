"""Whether a point on a kink is stationary, by gradient sampling: gradients from near it must cancel each other.

At the minimum of |x| they do. On the sloping floor of a creased valley, what is left of them points along it.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nlpbridge.nlp import all_finite
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.equations import EPSILON, GRADIENT_ROUNDING
from nlpbridge.solvers.optimality.point import probe
from nlpbridge.solvers.verdict.two_sided import ABSOLUTE, TwoSided

MOST_SAMPLED_GRADIENTS, MOST_ENTRIES = 120, 250_000


def is_lowest_on_a_kink(here: Conditions, test: TwoSided, check_clock: Callable[[], None]) -> bool:
    """The gradients come from within the step tolerance, which is both relative and absolute."""
    point, n, tolerances, units = here.point, here.n, test.tolerances, test.units
    x, most = np.abs(point.x), min(2 * n + 10, MOST_SAMPLED_GRADIENTS)
    margin = tolerances.step * np.minimum(here.magnitudes, np.concatenate([units.variables, units.rows]))
    margin += 4 * EPSILON * here.magnitudes
    at_lower, at_upper = point.values - here.bounds.lower <= margin, here.bounds.upper - point.values <= margin
    if n * (here.multipliers.size + np.count_nonzero(at_lower | at_upper) + most) > MOST_ENTRIES or n > 500:
        return False
    from scipy.optimize import nnls

    radii = np.where(x > 0, margin[:n], 1e-6 * margin[:n].max() or 1e-100)
    normals = np.eye(point.values.size, n)
    normals[n + point.rows, point.columns] = point.jacobian
    outward = np.vstack([-normals[at_lower], normals[at_upper]]) * radii
    outward /= np.maximum(np.abs(outward).max(axis=1, keepdims=True), np.finfo(float).tiny)
    by_rows, samples = -here.forces[:n] - point.gradient, [point.gradient * radii]
    for _ in range(most):
        check_clock()
        largest = np.abs(samples).max()
        effects = np.array(samples) / largest
        if not (all_finite(effects) and all_finite(outward)):
            return False
        # The least convex combination of the effects, helped by the active limits; the last row fixes the weights' sum.
        columns = np.block([[effects.T, outward.T], [np.ones(len(effects)), np.zeros(len(outward))]])
        try:
            weights = nnls(columns, np.eye(n + 1)[n])[0]
        except RuntimeError:  # it did not converge
            return False
        left = columns[:n] @ weights / weights[: len(effects)].sum()
        terms = np.abs(samples).max(axis=0) / radii + here.terms[:n]
        absolute = ABSOLUTE * tolerances.optimality * units.objective / units.variables + GRADIENT_ROUNDING * terms
        if np.all(np.abs(left) * largest / radii <= np.minimum(tolerances.optimality * terms, absolute)):
            # Gradients also cancel across a smooth valley, but there they change only as the curvature says.
            return bool(np.any(np.ptp(samples, axis=0) / radii > 100 * tolerances.step * here.terms[:n]))
        beside = probe(point.evaluator, here.bounds.clip(point.x - radii * left / np.abs(left).max()))
        if beside is None:
            return False
        samples.append((beside.lagrangian_gradient(here.multipliers) - by_rows) * radii)
        if samples[-1] @ left > 0.9 * largest * (left @ left):  # the slope holds: no kink this way
            return False
    return False
