"""Whether a solution lies exactly on a kink that was not lifted. Its derivatives there are only one of many.

The first derivatives are compared on either side of the point, at two distances. A smooth change shrinks with the
distance, and a jump does not.
"""

from __future__ import annotations

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.nlp import Bounds, Evaluator, Vector
from nlpbridge.solvers.optimality.equations import DUST, GRADIENT_ROUNDING

NEAR, NEARER = 1e-10, 1 / 64  # of each variable; and of that distance


def jumps_at(evaluator: Evaluator, bounds: Bounds, x: Vector) -> Vector:
    """Those of the gradient's entries, and then of the Jacobian's. Zero where there is none."""
    step = np.where(x == 0, DUST * (np.abs(x).max() or 1.0), NEAR * np.abs(x))
    step = irregular(x.size) * np.minimum(step, NEAR * np.minimum(x - bounds.lb, bounds.ub - x))

    def derivatives(point: Vector) -> Vector:
        return np.append(evaluator.gradient(point), evaluator.jacobian(point) if evaluator.m else [])

    with np.errstate(all="ignore"):
        above, below = derivatives(x + NEARER * step), derivatives(x - NEARER * step)
        jumps, change = above - below, derivatives(x + step) - derivatives(x - step)
        is_jump = np.abs(jumps) > np.maximum(0.5 * np.abs(change), GRADIENT_ROUNDING * np.abs(above))
    return np.where(is_jump, jumps, 0.0)
