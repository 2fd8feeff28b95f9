"""Bounds at which a function has no finite derivative, as `x * log(x)` and `sqrt(x)` have none at 0.

Such a bound is moved inward by a hair, and Newton's method works in the logarithm of the distance to it, which reaches
a solution at 1e-40 in a few steps.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nlpbridge.nlp import Bounds, Mask, Vector
from nlpbridge.solvers.optimality.conditions import EPSILON

HAIR = 1e-60  # of the first distance: as good as on the bound, and its fifth power is still a normal number
FIRST_GAP = 1e-12  # of the largest variable: the first distance of one that the solver left on its bound
FIRST_RADIUS = 4.0  # the longest step in the logarithm. It doubles while a variable keeps asking for more


class SingularBounds:
    """Those found so far, on steps from `start`. `bounds` are the problem's, with these moved."""

    def __init__(self, bounds: Bounds, start: Vector) -> None:
        self.bounds, self._given, self._start = bounds, bounds, start
        self.at = np.zeros(0, np.intp)

    def add(self, is_singular: Mask, x: Vector) -> bool:
        """Take in the variables that are marked and lie on a bound. Returns whether any is new."""
        lb, ub = self._given.lb, self._given.ub
        is_new = is_singular & ((x == lb) | (x == ub)) & (lb < ub)
        if not is_new.any():
            return False
        is_new[self.at] = True
        self.at = at = np.flatnonzero(is_new)
        is_lower = x[at] - lb[at] < ub[at] - x[at]
        self._inward, self._bound = np.where(is_lower, 1.0, -1.0), np.where(is_lower, lb[at], ub[at])
        rounding, gaps = 4 * EPSILON * np.abs(self._bound), np.abs(self._start[at] - self._bound)
        gaps = np.maximum(np.where(gaps > 0, gaps, FIRST_GAP * (np.abs(self._start).max() or 1.0)), 2 * rounding)
        self._first, self._radius = self._bound + self._inward * gaps, np.full(at.size, FIRST_RADIUS)
        lb, ub, moved = lb.copy(), ub.copy(), self._bound + self._inward * np.maximum(HAIR * gaps, rounding)
        lb[at[is_lower]], ub[at[~is_lower]] = moved[is_lower], moved[~is_lower]
        self.bounds = replace(self._given, lb=lb, ub=ub)
        return True

    def release(self, x: Vector, is_released: Mask) -> bool:
        """Put the marked variables back where they began, in `x`. Returns whether there were any."""
        if not is_released[self.at].any():
            return False
        x[self.at] = np.where(is_released[self.at], self._first, x[self.at])
        return True

    def advance(self, x: Vector, step: Vector) -> Vector:
        """`x + step`, with the step taken in the logarithm for these variables."""
        ahead = x + step
        if self.at.size:
            gaps = np.abs(x[self.at] - self._bound)
            wanted = self._inward * step[self.at] / gaps
            taken = np.clip(wanted, -self._radius, FIRST_RADIUS)
            self._radius = np.where(wanted < taken, 2 * self._radius, FIRST_RADIUS)
            ahead[self.at] = np.where(wanted == 0, x[self.at], self._bound + self._inward * gaps * np.exp(taken))
        return ahead
