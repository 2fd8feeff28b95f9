"""Newton's method on the KKT equations of the limits that hold a point, down to rounding.

It needs no sizes: its steps are the same in any units and from any origin. `sides` says which limits are held, with -1
for a lower one and 1 for an upper one, for the variables and then the rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.solvers.optimality.conditions import GRADIENT_ROUNDING, ROW_ROUNDING, Conditions, conditions_at
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, KktSystem
from nlpbridge.solvers.optimality.point import probe
from nlpbridge.solvers.optimality.singular_bounds import SingularBounds

MOST_STEPS = 50
SHIFT = 1e-11  # rounding moves a point along a flat direction by ε / SHIFT of its magnitude
KEPT_TERMS = 1e-3  # of those before a step: an equation whose terms all end at zero has no other measure
EXACT, NEARLY_EXACT = 0.03, 1e4  # errors, as multiples of what counts as rounding
MOST_FITS = 8


def unknowns_of(sides: Vector, n: int) -> Mask:
    """The free variables, and the held rows."""
    unknowns = sides != 0
    unknowns[:n] ^= True
    return unknowns


class NewtonSteps:
    """The steps from `start`. Afterwards `system` has the last one's factors.

    Attributes:
        best: The point with the least error among those that are no worse than the start; None if there is none.
        sides: The limits that hold it.
        is_flat: Whether convergence was only linear, as it is at a flat minimum or a degenerate constraint.
        upward_on: The unknowns in which the inertia of the step to `best` was that of a minimum; None if it was not.
    """

    def __init__(self, start: Conditions, system: KktSystem) -> None:
        self.start, self._system, self._n = start, system, start.n
        self._is_equality = start.bounds.lower == start.bounds.upper
        self._singular = SingularBounds(start.bounds, start.point.x)
        self.best: Conditions | None = None
        self.sides = self.first_sides = self._is_equality * 1.0
        self.upward_on: Mask | None = None
        self.is_flat = False

    def run(self, most: int = MOST_STEPS, check_clock: Callable[[], None] = lambda: None) -> None:
        """Take at most so many steps, until the error is rounding or stops falling."""
        with suppress(FloatingPointError), np.errstate(all="ignore"):
            self._run(most, check_clock)
        if self.best is not None:
            self.best = self.best.with_trust(self._system.trust_in(self.best))

    def _run(self, most: int, check_clock: Callable[[], None]) -> None:
        sides = self.sides = self.first_sides = self._active_limits()
        here, errors = self._move_to(self.start.point.x, self.start.multipliers, sides, self.start), [math.inf]
        if here is None:
            return
        for count in range(most):
            check_clock()
            here, corrected = self._with_right_sides(here, sides)
            step, sides = self._step(here, corrected)
            if not count:
                self.start = self.start.with_trust(min(self.start.trust, self._system.trust_in(self.start)))
            x = self._singular.advance(here.point.x, step[: self._n])
            sides[: self._n] = np.where(x < here.bounds.lb, -1, np.where(x > here.bounds.ub, 1, sides[: self._n]))
            there = self._move_to(x, here.multipliers + step[self._n :], sides, here)
            if there is None:
                return
            here, best = there, self.best
            if (best is None or best.error > NEARLY_EXACT or here.error <= max(best.error, 1)) and self._is_no_worse(
                here
            ):
                self.best, self.sides = here, sides
                self.upward_on = None if self._system.curves_downward() else self._system.unknowns
            if here.strict_error <= EXACT:
                return
            if self._system.unknowns.tobytes() != unknowns_of(self._corrected(here, sides), self._n).tobytes():
                errors = [math.inf]
                continue
            errors.append(float(np.max(here.residuals / self._units(here), where=here.residuals > 0, initial=0)))
            if self._has_settled(here, errors):
                return

    def _units(self, here: Conditions) -> Vector:
        return np.where(self.start.terms > 0, self.start.terms, here.terms)

    def _has_settled(self, here: Conditions, errors: list[float]) -> bool:
        """`errors` are those since the limits last changed, in fixed units."""
        if len(errors) > 3:
            earlier, latest = errors[-2] / errors[-3], errors[-1] / errors[-2]
            self.is_flat = 0.1 < latest < 0.9 and abs(latest - earlier) < 0.01 * latest
        if self.is_flat:
            return errors[-1] < NEARLY_EXACT * ROW_ROUNDING
        patience = 1 if here.error <= 1 else 3
        return min(errors[-patience:]) > 0.9 * min(errors[:-patience], default=math.inf)

    def _active_limits(self) -> Vector:
        """Tapia's indicator: a limit is active if it keeps over half its force in a step towards zero complementarity.

        An interior-point solver stops a little short of the active limits, with small forces on all the others.
        """
        start, n = self.start, self._n
        strengths, sides = np.abs(start.forces), np.sign(start.forces) * np.isfinite(start.gaps)
        is_open = (start.gaps > ROW_ROUNDING * start.magnitudes) & (sides != 0) & ~self._is_equality
        sides[self._is_equality] = 1.0
        if is_open.any():
            diagonal = np.concatenate([strengths[:n] / start.gaps[:n], -start.gaps[n:] / strengths[n:]])
            unknowns = unknowns_of(sides, n)
            unknowns[:n] |= is_open[:n]
            self._system.factorise(start, unknowns, np.where(is_open, diagonal, 0.0), shift=SHIFT)
            step = self._system.solve(self._right_side(start, sides))
            kept = np.concatenate([step[:n] / (sides * start.gaps)[:n], 1 + step[n:] / start.forces[n:]])
            sides[is_open & ~(kept > 0.5)] = 0.0
        return sides

    def _right_side(self, here: Conditions, sides: Vector) -> Vector:
        limits, n = np.where(sides > 0, here.bounds.upper, here.bounds.lower), self._n
        return np.concatenate([here.forces[:n], (limits - here.point.values)[n:]])

    def _corrected(self, here: Conditions, sides: Vector) -> Vector:
        """Release the limits that pull, and hold the rows that are crossed."""
        n, sides = self._n, sides.copy()
        pulls = sides * here.forces < 0
        pulls[:n] &= np.abs(here.forces[:n]) > EXACT * GRADIENT_ROUNDING * here.terms[:n]
        sides[pulls & ~self._is_equality] = 0.0
        is_crossed = (here.violations > EXACT * ROW_ROUNDING * here.terms) & (sides == 0)
        sides[is_crossed] = np.where(here.point.values > here.bounds.upper, 1.0, -1.0)[is_crossed]
        return sides

    def _with_right_sides(self, here: Conditions, sides: Vector) -> tuple[Conditions, Vector]:
        corrected, x = self._corrected(here, sides), here.point.x.copy()
        if self._singular.release(x, (sides != 0)[: self._n] & (corrected == 0)[: self._n]):
            here = self._move_to(x, here.multipliers, corrected, here) or here
        return here, corrected

    def _step(self, here: Conditions, sides: Vector) -> tuple[Vector, Vector]:
        """The step, and the sides after it."""
        n, system = self._n, self._system
        system.factorise(here, unknowns_of(sides, n), shift=SHIFT)
        dropped = np.concatenate([np.zeros(n), -here.multipliers * (sides[n:] == 0)])
        right = self._right_side(here, sides)
        step, is_solution = system.solve_if_possible(right - system.changes(dropped) if dropped.any() else right)
        return (step + dropped, sides.copy()) if is_solution else self._to_the_first_limit(here, sides, step + dropped)

    def _to_the_first_limit(self, here: Conditions, sides: Vector, ray: Vector) -> tuple[Vector, Vector]:
        """With too few limits held, or too many, the step is a ray. It ends where a limit is met or loses its force."""
        n, changes, values = self._n, self._system.changes(ray), here.point.values
        moves, force_changes = np.concatenate([ray[:n], changes[n:]]), np.concatenate([-changes[:n], ray[n:]])
        room = np.where(moves > 0, here.bounds.upper - values, values - here.bounds.lower)
        margins = np.maximum(np.where(sides == 0, room, sides * here.forces), 0.0)
        rates = np.where(sides == 0, np.abs(moves), -sides * force_changes)
        lengths = np.where((rates > 0) & ~self._is_equality, margins / rates, np.inf)
        length = min(float(lengths.min()), 1.0)
        return length * ray, np.where(lengths <= length * (1 + 1e-9), np.sign(moves) * (sides == 0), sides)

    def _move_to(self, x: Vector, multipliers: Vector, sides: Vector, before: Conditions) -> Conditions | None:
        """The conditions with the held variables on their bounds; None if something is not finite there."""
        bounds, n = self._singular.bounds, self._n
        x = np.where(sides[:n] == 0, x, np.where(sides[:n] > 0, bounds.ub, bounds.lb))
        multipliers = np.where(sides[n:] != 0, multipliers, 0.0)
        point = probe(before.point.evaluator, x) if all_finite(x) and all_finite(multipliers) else None
        if point is None:
            return None
        here = conditions_at(point, bounds, multipliers, True, KEPT_TERMS * before.own_terms)
        if here.error == here.error and all_finite(here.forces) and all_finite(here.second.values):
            return here
        if self._singular.add(~np.isfinite(here.forces[:n] + here.stiffness), x):
            return self._move_to(self._singular.bounds.clip(x), multipliers, sides, before)
        return here if here.error == here.error else None

    def _is_no_worse(self, here: Conditions) -> bool:
        """The steps may raise the objective only by what it costs to mend the start's violations."""
        start, n = self.start, self._n
        prices = np.maximum(np.abs(here.forces), np.abs(start.forces))
        slack = start.violations + ROW_ROUNDING * start.magnitudes
        cost = 2 * prices @ np.where(slack > 0, slack, 0.0) if all_finite(prices) else 2 * prices[n:] @ slack[n:]
        noise = ROW_ROUNDING * (abs(start.point.fun) + start.largest_effect)
        return here.point.fun <= start.point.fun + cost + noise


def fit_multipliers(start: Conditions, system: KktSystem, reach: float) -> Vector:
    """The least multipliers that best cancel the gradient, for the rows within `reach` of a limit, with right signs."""
    bounds, values, n = start.bounds, start.point.values, start.n
    margin, is_equality = reach * start.magnitudes, bounds.lower == bounds.upper
    above, below = values - bounds.lower, bounds.upper - values
    sides = np.where(np.minimum(above, below) <= margin, np.where(above < below, -1.0, 1.0), is_equality * 1.0)
    multipliers = np.zeros(values.size - n)
    here = unforced = Conditions(start.point, bounds, multipliers, start.hessian, start.least_terms)
    with suppress(FloatingPointError):
        for count in range(MOST_FITS if sides[n:].any() else 0):
            system.factorise(here, unknowns_of(sides, n), stiffening=PROJECTING)
            multipliers = system.solve(np.concatenate([unforced.forces[:n], unforced.multipliers]))[n:]
            here = Conditions(start.point, bounds, multipliers, start.hessian, start.least_terms)
            pulls = (sides * here.forces < 0) & ~is_equality
            if count and not pulls.any():  # the second fit weighs each equation by better terms
                break
            sides[pulls] = 0.0
    return multipliers * (sides[n:] != 0)
