"""The weaker test, for a point that has no certificate. It must pass twice.

The relative side measures each error against terms at the point itself, so small units excuse nothing. The absolute
side measures it in the user's own units, down to rounding, so large values and far origins excuse nothing either.
"""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import Mask, Vector
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.equations import GRADIENT_ROUNDING, ROW_ROUNDING
from nlpbridge.solvers.optimality.point import probe
from nlpbridge.solvers.task.types import Task, Tolerances, Units
from nlpbridge.solvers.verdict.runaways import farthest

ABSOLUTE = 10.0  # times each relative tolerance
NEGLIGIBLE = 0.01  # times the optimality tolerance: the part of the largest effect that may be left to gain
LARGEST_ROUNDED_ZERO = 1e-12
LARGE_VIOLATION = 1e-2  # the most that IPOPT ever accepts


def tightest_violation(task: Task, tolerances: Tolerances) -> float:
    """One that passes the absolute side in every row."""
    rows = task.scales.rows
    return ABSOLUTE * tolerances.feasibility * (1.0 if rows is None else float(rows.min(where=rows > 0, initial=1.0)))


class TwoSided:
    """The test at these tolerances. A scale that the user gave is their unit."""

    def __init__(self, task: Task, tolerances: Tolerances) -> None:
        self.task, self.tolerances = task, tolerances
        self.units = Units.given(task)

    def _unseen_terms(self, here: Conditions) -> Vector:
        """The dust of a variable that has run away excuses nothing."""
        return here.equations.unseen_terms / max(np.abs(here.point.x).max() / farthest(self.task), 1.0)

    def allowed_violations(self, here: Conditions) -> Vector:
        """For each row."""
        point, terms, tolerance = here.point, here.terms[here.n :], self.tolerances.feasibility
        relative = tolerance * terms + ROW_ROUNDING * self._unseen_terms(here)[here.n :]
        allowed = np.minimum(relative, ABSOLUTE * tolerance * self.units.rows + ROW_ROUNDING * here.own_terms[here.n :])
        # Data may hold 1e-16 where zero is meant. That shows only in a row whose variables are all zero.
        is_empty = here.own_terms[here.n :] == np.abs(point.constraints)
        if np.any(is_empty & (here.violations[here.n :] > allowed)):
            rounding = (
                ROW_ROUNDING
                * np.abs(point.x).max()
                * np.maximum(np.bincount(point.rows, np.abs(point.jacobian), terms.size), 1.0)
            )
            allowed += is_empty * np.fmin(rounding, LARGEST_ROUNDED_ZERO * self.units.rows)
        return allowed

    def meets_the_rows(self, here: Conditions) -> bool:
        return bool(np.all(here.violations[here.n :] <= self.allowed_violations(here)))

    def is_feasible(self, here: Conditions) -> bool:
        """Also that no large violation passes for rounding only because its row's terms have grown vastly.

        With variables near 1e17, any equation holds to rounding. The start is read here to deny, and never to excuse.
        """
        task, violations = self.task, here.violations[here.n :]
        is_large = violations > LARGE_VIOLATION * self.units.rows
        if not self.meets_the_rows(here):
            return False
        start = probe(task.evaluator, task.bounds.clip(task.x0)) if is_large.any() else None
        if start is None:
            return True
        terms = Conditions(start, task.bounds, here.multipliers).terms[here.n :] + np.abs(
            np.clip(here.point.constraints, task.bounds.cl, task.bounds.cu)
        )
        return not np.any(is_large & (violations > ABSOLUTE * self.tolerances.feasibility * terms))

    def negligible_gain(self, here: Conditions) -> float:
        """A fall of the objective that refutes nothing."""
        least = min(here.largest_effect, max(self.units.objective, 1e-3 * abs(here.point.fun)))
        return NEGLIGIBLE * self.tolerances.optimality * least + ROW_ROUNDING * abs(here.point.fun)

    def unexplained(self, here: Conditions) -> Mask:
        """The variables and rows whose force is neither small nor taken up by a limit that is near."""
        n, tolerance, units = here.n, self.tolerances.optimality, self.units
        strengths, gaps, gain = np.abs(here.forces), np.maximum(here.gaps, 0.0), self.negligible_gain(here)
        is_reached = (here.residuals == 0) | ((strengths > 0) & (gaps <= ROW_ROUNDING * here.magnitudes))
        is_reached[n:] |= strengths[n:] == 0
        gaps[strengths == 0] = np.inf
        # Both sides take a force times the room that it has to act in for what is left to gain.
        relative = strengths * gaps <= NEGLIGIBLE * tolerance * here.largest_effect
        absolute = strengths * gaps <= tolerance * units.objective + ROW_ROUNDING * abs(here.point.fun)
        relative |= gaps <= tolerance * here.magnitudes
        relative[n:] |= (gaps <= ROW_ROUNDING * self._unseen_terms(here))[n:]

        forces = np.maximum(strengths, here.residuals)[:n]
        terms = here.terms[:n]
        stiffness = np.nan_to_num(here.stiffness, posinf=0.0)
        is_rounding = forces <= GRADIENT_ROUNDING * here.own_terms[:n]
        is_unseen = forces <= GRADIENT_ROUNDING * self._unseen_terms(here)[:n]
        is_dwarfed = forces * np.abs(here.point.x).max() < NEGLIGIBLE * tolerance * here.largest_effect
        relative[:n] |= is_unseen | is_dwarfed | (forces <= tolerance * terms)
        is_small = forces * units.variables <= ABSOLUTE * tolerance * units.objective
        absolute[:n] |= is_rounding | is_small | (forces**2 <= 0.1 * gain * stiffness)
        return ~(is_reached | (relative & absolute))
