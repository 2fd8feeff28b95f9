"""Our own judgement of the point that a solver returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nlpbridge.nlp import Vector
from nlpbridge.solvers.monitor import Monitor, all_finite, excess
from nlpbridge.solvers.point import Point, active_sides
from nlpbridge.solvers.types import Outcome, Status

CLEARLY_OPTIMAL = 1e-6
ACCEPTABLE_OPTIMALITY = 1e-3
ACCEPTABLE_STEP = 1e-6
LOOSEST_RELATIVE = 1e-2  # a relative tolerance near one would pass any point
RELATIVE_FEASIBILITY = 2e-8  # just above the 1e-8 by which IPOPT relaxes an inequality
DIVERGED_BEYOND = 1e15
CLAIMS = (Status.SOLVED, Status.ACCEPTABLE)


@dataclass(frozen=True, slots=True)
class Tolerances:
    """What a solution has to meet; docs/solvers.md gives the tests in full."""

    feasibility: float = 1e-6
    optimality: float = 1e-4
    step: float = 1e-8

    def at_least(self, feasibility: float = 0.0, optimality: float = 0.0, step: float = 0.0) -> Tolerances:
        """These tolerances, widened to a solver's own."""
        return Tolerances(max(self.feasibility, feasibility), max(self.optimality, optimality), max(self.step, step))

    @property
    def relative(self) -> float:
        """The tolerance for whatever is measured against its own size."""
        return min(self.optimality, LOOSEST_RELATIVE)


@dataclass(frozen=True, slots=True)
class Ending:
    """Where a solver stopped and what it claims, with the multipliers that it has."""

    x: Vector
    status: Status
    message: str
    raw: Any
    tolerances: Tolerances
    multipliers: Vector | None = None
    bound_multipliers: Vector | None = None


class Conditions:
    """The first-order conditions at a point, under one choice of multipliers."""

    def __init__(self, point: Point, ending: Ending) -> None:
        task, reach = point.task, max(ending.tolerances.relative, ending.tolerances.step)
        self.point = point
        self.multipliers = point.fit_multipliers(reach) if ending.multipliers is None else ending.multipliers
        slope = point.slope(self.multipliers)
        if ending.bound_multipliers is None:
            self.bound_multipliers = point.fit_bound_multipliers(self.multipliers, reach)
        else:
            # Not every IPOPT reports the multipliers of fixed variables.
            self.bound_multipliers = np.where(task.lb == task.ub, -slope, ending.bound_multipliers)
        # A bound can take up even an infinite slope, as that of sqrt(x) at zero.
        self.residual = np.where(slope == -self.bound_multipliers, 0.0, slope + self.bound_multipliers)
        self._values = np.concatenate([point.x, point.constraints])
        self._limits = np.concatenate([task.lb, task.cl]), np.concatenate([task.ub, task.cu])
        self._forces = np.concatenate([self.bound_multipliers, self.multipliers])
        gaps = np.where(self._forces > 0, self._limits[1] - self._values, self._values - self._limits[0])
        self._slackness = np.where(gaps > 0, np.abs(self._forces) * np.minimum(gaps, 1.0), 0.0)
        self.optimality = float(np.maximum(np.abs(self.residual).max(), self._slackness.max()))

    def hold(self, tolerances: Tolerances) -> bool:
        """Whether the point is stationary, with multipliers only on limits that it touches."""
        if self.optimality <= tolerances.optimality:
            return True
        if not math.isfinite(self.optimality):
            return False
        at_lower, at_upper = active_sides(self._values, *self._limits, max(tolerances.relative, tolerances.step))
        touching = np.where(self._forces > 0, at_upper, at_lower)
        if np.any((self._slackness > tolerances.optimality) & ~touching):
            return False
        allowed = tolerances.optimality + tolerances.relative * self.point.slope_size(self.multipliers)
        steep = np.abs(self.residual) > allowed
        return not steep.any() or self._levels_out(np.where(steep, self.residual, 0.0), allowed, tolerances.step)

    def _levels_out(self, residual: Vector, allowed: Vector, step: float) -> bool:
        """Whether a tiny step downhill changes the slope by as much as is left of it.

        Under strong curvature, even the float nearest to a minimum has a large gradient.
        """
        point, task = self.point, self.point.task
        downhill = -np.sign(residual) * step * np.maximum(np.abs(point.x), 1.0)
        nearby = Point(task, np.clip(point.x + downhill, task.lb, task.ub))
        change = np.abs(nearby.slope(self.multipliers) - point.slope(self.multipliers))
        return bool(np.all(np.abs(residual) <= allowed + np.where(np.isfinite(change), change, 0.0)))


def judge(monitor: Monitor, ending: Ending) -> Outcome:
    """The outcome at the solver's final point, a success only if that point passes our own tests."""
    monitor.begin("verdict")
    task = monitor.task
    point = Point(task, ending.x)
    violation = float(np.maximum(excess(point.constraints, task.cl, task.cu), excess(point.x, task.lb, task.ub)))
    with np.errstate(all="ignore"):
        conditions = Conditions(point, ending)
        status, message = ending.status, ending.message
        if status in (*CLAIMS, Status.FAILED, Status.INFEASIBLE):
            status, message, conditions = _decide(conditions, ending, violation)
        elif status is Status.EVALUATION_ERROR:
            # A solver can trip over an infinite derivative at the very minimum, as that of sqrt(x) at zero.
            decision = _decide(conditions, ending, violation)
            if decision[0] in CLAIMS:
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
        raw=ending.raw,
    )


def _decide(conditions: Conditions, ending: Ending, violation: float) -> tuple[Status, str, Conditions]:
    """The status of a solve that ended by itself, whether the solver claims success or gave up."""
    point = conditions.point
    report = f"The solver reported: {ending.message}"
    has_values = math.isfinite(point.fun) and math.isfinite(violation)
    is_feasible = has_values and _is_feasible(point, violation, ending.tolerances)
    if is_feasible and (passed := _grade(conditions, ending)):
        status, conditions = passed
        quality = "locally optimal" if status is Status.SOLVED else "nearly optimal"
        return status, ending.message if status is ending.status else f"The point is {quality}. {report}", conditions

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
        status = Status.FAILED if ending.status is Status.FAILED else Status.INFEASIBLE
        reason = f"The final point violates the constraints by {violation:.2g}."
    return status, f"{reason} {report}", conditions


def _grade(conditions: Conditions, ending: Ending) -> tuple[Status, Conditions] | None:
    """The best success that a feasible point earns, with the multipliers that earn it."""
    strict = ending.tolerances
    if conditions.hold(strict):
        return _full_marks(conditions, ending), conditions
    # The point may be right, and only the solver's multipliers poor.
    refitted = Conditions(conditions.point, replace(ending, multipliers=None, bound_multipliers=None))
    if refitted.hold(strict):
        return _full_marks(refitted, ending), refitted
    loose = strict.at_least(optimality=ACCEPTABLE_OPTIMALITY, step=ACCEPTABLE_STEP)
    for candidate in (conditions, refitted):
        if ending.status in CLAIMS and candidate.hold(loose):
            return Status.ACCEPTABLE, candidate
    return None


def _full_marks(conditions: Conditions, ending: Ending) -> Status:
    """The solver's own claim. One that gave up, as line searches do when rounding is all that is left, has none."""
    if ending.status in CLAIMS:
        return ending.status
    return Status.SOLVED if conditions.optimality <= CLEARLY_OPTIMAL else Status.ACCEPTABLE


def _is_feasible(point: Point, violation: float, tolerances: Tolerances) -> bool:
    if violation <= tolerances.feasibility:
        return True
    task = point.task
    for values, lower, upper in ((point.x, task.lb, task.ub), (point.constraints, task.cl, task.cu)):
        margin = tolerances.feasibility + RELATIVE_FEASIBILITY * np.abs(values)
        if excess(values, lower - margin, upper + margin) > 0:
            return False
    return True
