"""Our own judgement of the point that a solver returns."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from nlpbridge.nlp import Vector
from nlpbridge.solvers.monitor import Monitor, all_finite, excess, violation_of
from nlpbridge.solvers.point import Point, active_sides
from nlpbridge.solvers.types import Claim, Outcome, Status, Tolerances

CLEARLY_OPTIMAL = 1e-6
ACCEPTABLE_OPTIMALITY = 1e-3
ACCEPTABLE_STEP = 1e-6
RELATIVE_FEASIBILITY = 2e-8  # just above the 1e-8 by which IPOPT relaxes an inequality
DIVERGED_BEYOND = 1e15
SUCCESSES = (Status.SOLVED, Status.ACCEPTABLE)


class Conditions:
    """The first-order conditions at a point, under one choice of multipliers."""

    def __init__(self, point: Point, claim: Claim) -> None:
        task, reach = point.task, max(claim.tolerances.relative, claim.tolerances.step)
        self.point = point
        self.multipliers = point.fit_multipliers(reach) if claim.multipliers is None else claim.multipliers
        gradient = point.lagrangian_gradient(self.multipliers)
        if claim.bound_multipliers is None:
            self.bound_multipliers = point.fit_bound_multipliers(self.multipliers, reach)
        else:
            # Not every IPOPT reports the multipliers of fixed variables.
            self.bound_multipliers = np.where(task.bounds.lb == task.bounds.ub, -gradient, claim.bound_multipliers)
        # A bound can take up even an infinite gradient, as that of sqrt(x) at zero.
        self.residual = np.where(gradient == -self.bound_multipliers, 0.0, gradient + self.bound_multipliers)
        self._values = np.concatenate([point.x, point.constraints])
        self._limits = task.bounds.lower, task.bounds.upper
        self._all_multipliers = np.concatenate([self.bound_multipliers, self.multipliers])
        gaps = np.where(self._all_multipliers > 0, self._limits[1] - self._values, self._values - self._limits[0])
        self._slackness = np.where(gaps > 0, np.abs(self._all_multipliers) * np.minimum(gaps, 1.0), 0.0)
        self.optimality = float(np.maximum(np.abs(self.residual).max(), self._slackness.max()))

    def hold(self, tolerances: Tolerances) -> bool:
        """Whether the point is stationary, with multipliers only on limits that it touches."""
        if self.optimality <= tolerances.optimality:
            return True
        if not math.isfinite(self.optimality):
            return False
        at_lower, at_upper = active_sides(self._values, *self._limits, max(tolerances.relative, tolerances.step))
        touching = np.where(self._all_multipliers > 0, at_upper, at_lower)
        if np.any((self._slackness > tolerances.optimality) & ~touching):
            return False
        allowed = tolerances.optimality + tolerances.relative * self.point.term_sizes(self.multipliers)
        steep = np.abs(self.residual) > allowed
        return not steep.any() or self._levels_out(np.where(steep, self.residual, 0.0), allowed, tolerances.step)

    def _levels_out(self, residual: Vector, allowed: Vector, step: float) -> bool:
        """Whether a tiny step downhill changes the gradient by as much as is left of it.

        Under strong curvature, even the float nearest to a minimum has a large gradient.
        """
        point, task = self.point, self.point.task
        downhill = -np.sign(residual) * step * np.maximum(np.abs(point.x), 1.0)
        nearby = Point(task, np.clip(point.x + downhill, task.bounds.lb, task.bounds.ub))
        change = np.abs(nearby.lagrangian_gradient(self.multipliers) - point.lagrangian_gradient(self.multipliers))
        return bool(np.all(np.abs(residual) <= allowed + np.where(np.isfinite(change), change, 0.0)))


def judge(monitor: Monitor, claim: Claim) -> Outcome:
    """The outcome at the solver's final point, a success only if that point passes our own tests."""
    monitor.begin("verdict")
    task = monitor.task
    point = Point(task, claim.x)
    violation = violation_of(point.x, point.constraints, task.bounds)
    with np.errstate(all="ignore"):
        conditions = Conditions(point, claim)
        status, message = claim.status, claim.message
        if status in (*SUCCESSES, Status.FAILED, Status.INFEASIBLE):
            status, message, conditions = _decide(conditions, claim, violation)
        elif status is Status.EVALUATION_ERROR:
            # A solver can trip over an infinite derivative at the very minimum, as that of sqrt(x) at zero.
            decision = _decide(conditions, claim, violation)
            if decision[0] in SUCCESSES:
                status, message, conditions = decision
    return monitor.outcome(
        x=point.x,
        fun=point.fun,
        constraints=point.constraints,
        multipliers=conditions.multipliers,
        bound_multipliers=conditions.bound_multipliers,
        status=status,
        message=message,
        violation=violation,
        optimality=conditions.optimality,
        raw=claim.raw,
    )


def _decide(conditions: Conditions, claim: Claim, violation: float) -> tuple[Status, str, Conditions]:
    """The status of a solve that ended by itself, whether the solver claims success or gave up."""
    point = conditions.point
    report = f"The solver reported: {claim.message}"
    has_values = math.isfinite(point.fun) and math.isfinite(violation)
    is_feasible = has_values and _is_feasible(point, violation, claim.tolerances)
    if is_feasible and (passed := _grade(conditions, claim)):
        status, conditions = passed
        quality = "locally optimal" if status is Status.SOLVED else "nearly optimal"
        return status, claim.message if status is claim.status else f"The point is {quality}. {report}", conditions

    if point.fun < -DIVERGED_BEYOND or np.abs(point.x).max() > DIVERGED_BEYOND:
        status, reason = Status.DIVERGED, "The iterates grew without limit; the problem may be unbounded."
    elif not has_values:
        status, reason = Status.EVALUATION_ERROR, "The objective or a constraint is not finite at the final point."
    elif not (all_finite(point.gradient) and all_finite(point.jacobian)):
        status, reason = Status.EVALUATION_ERROR, "A derivative is not finite at the final point."
    elif is_feasible:
        status = Status.FAILED
        reason = f"The final point is not optimal: its first-order error is {conditions.optimality:.2g}."
    else:
        status = Status.FAILED if claim.status is Status.FAILED else Status.INFEASIBLE
        reason = f"The final point violates the constraints by {violation:.2g}."
    return status, f"{reason} {report}", conditions


def _grade(conditions: Conditions, claim: Claim) -> tuple[Status, Conditions] | None:
    """The best success that a feasible point earns, with the multipliers that earn it."""
    strict = claim.tolerances
    if conditions.hold(strict):
        return _full_marks(conditions, claim), conditions
    # The point may be right, and only the solver's multipliers poor.
    refitted = Conditions(conditions.point, replace(claim, multipliers=None, bound_multipliers=None))
    if refitted.hold(strict):
        return _full_marks(refitted, claim), refitted
    loose = strict.at_least(optimality=ACCEPTABLE_OPTIMALITY, step=ACCEPTABLE_STEP)
    for candidate in (conditions, refitted):
        if claim.status in SUCCESSES and candidate.hold(loose):
            return Status.ACCEPTABLE, candidate
    return None


def _full_marks(conditions: Conditions, claim: Claim) -> Status:
    """The solver's own claim. One that gave up, as line searches do when rounding is all that is left, has none."""
    if claim.status in SUCCESSES:
        return claim.status
    return Status.SOLVED if conditions.optimality <= CLEARLY_OPTIMAL else Status.ACCEPTABLE


def _is_feasible(point: Point, violation: float, tolerances: Tolerances) -> bool:
    if violation <= tolerances.feasibility:
        return True
    task = point.task
    for values, lower, upper in (
        (point.x, task.bounds.lb, task.bounds.ub),
        (point.constraints, task.bounds.cl, task.bounds.cu),
    ):
        margin = tolerances.feasibility + RELATIVE_FEASIBILITY * np.abs(values)
        if excess(values, lower - margin, upper + margin) > 0:
            return False
    return True
