"""What a verdict says."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.nlp import Vector, all_finite
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.equations import EFFECT, FUN
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.optimality.newton_loops import OPTIMALITY, VIOLATION
from nlpbridge.solvers.task.types import Claim, Status


class Refutation(NamedTuple):
    """A feasible point that is clearly lower than the one judged."""

    x: Vector
    fun: float
    reason: str  # completes "The point is ..."


class Verdict(NamedTuple):
    """The fields that `Outcome` shares mean the same there."""

    status: Status
    message: str
    x: Vector
    fun: float
    constraints: Vector
    multipliers: Vector
    bound_multipliers: Vector
    violation: float
    optimality: float
    magnitudes: Vector
    largest_effect: float
    is_feasible: bool
    doubt: str | None = None
    refutation: Refutation | None = None


def success_message(status: Status, claim: Claim) -> str:
    if status is claim.status:
        return claim.message
    quality = "locally" if status is Status.SOLVED else "nearly"
    return f"The point is {quality} optimal. The solver reported: {claim.message}"


def clean_verdict(newton: Newton, claim: Claim) -> Verdict:
    """For Newton steps that have ended at a clean point. They leave its bounds' multipliers in `best.forces`."""
    s, e, n = newton.record, newton.record.kkt.e, newton.system.n
    values, forces, magnitudes = e.values.copy(), s.best.forces.copy(), e.terms.copy()
    np.abs(values[:n], out=magnitudes[:n])
    point = values[:n], e.figures.item(FUN), values[n:], forces[n:], forces[:n]
    errors = s.numbers.item(VIOLATION), s.numbers.item(OPTIMALITY)
    return Verdict(
        Status.SOLVED, success_message(Status.SOLVED, claim), *point, *errors, magnitudes, e.figures.item(EFFECT), True
    )


def verdict_at(
    here: Conditions,
    bound_multipliers: Vector,
    status: Status,
    message: str,
    is_feasible: bool,
    doubt: str | None = None,
) -> Verdict:
    point, forces, signed = here.point, here.forces[: here.n], np.concatenate([bound_multipliers, here.multipliers])
    violation = float(here.violations.max()) if all_finite(point.values) else math.nan
    stationarity = np.where(forces == bound_multipliers, 0.0, np.abs(forces - bound_multipliers)).max()
    gaps = np.where(signed > 0, here.bounds.upper - point.values, point.values - here.bounds.lower)
    optimality = float(np.max(np.abs(signed) * np.minimum(gaps, 1), where=gaps > 0, initial=stationarity))
    values = point.x, point.fun, point.constraints, here.multipliers, bound_multipliers
    return Verdict(
        status, message, *values, violation, optimality, here.magnitudes, here.largest_effect, is_feasible, doubt
    )
