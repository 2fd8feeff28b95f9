"""Our own judgement of the point that a solver returns: it must pass the first-order tests, and resist refutation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nlpbridge.nlp import all_finite
from nlpbridge.solvers.kinks import at_a_kink
from nlpbridge.solvers.kkt_check import Conditions, Measures
from nlpbridge.solvers.kkt_loops import ACTIVE
from nlpbridge.solvers.point import Point, probe_values
from nlpbridge.solvers.refutation import FLAT, Refutation, by_a_newton_step, off_a_plateau
from nlpbridge.solvers.sizes import Sizes
from nlpbridge.solvers.types import SUCCESSES, Claim, Status, Task, Tolerances
from nlpbridge.solvers.valleys import along_a_valley

DIVERGED_BEYOND = 1e12  # times a variable's or the objective's size at the start
LEFT_TO_GAIN = 0.01  # times the optimality tolerance: the part of the solve's gain that a Newton step may still find
_JUDGED = (*SUCCESSES, Status.FAILED, Status.INFEASIBLE, Status.EVALUATION_ERROR)  # a limit stays a limit


@dataclass(frozen=True, slots=True)
class Verdict:
    status: Status
    message: str
    conditions: Conditions
    violation: float
    is_feasible: bool
    refutation: Refutation | None = None

    @property
    def point(self) -> Point:
        return self.conditions.point


def judge(task: Task, sizes: Sizes, claim: Claim, fun_at_start: float | None = None) -> Verdict:
    """A success only if the point passes our own tests, whatever the solver says of it."""
    point = Point(task, claim.x)
    fun = point.fun
    with np.errstate(all="ignore"):
        measures = Measures(point, sizes)
        violation = measures.violation
        multipliers = measures.fit_multipliers() if claim.multipliers is None else claim.multipliers
        conditions = Conditions(measures, multipliers, claim.bound_multipliers, claim.hessian == "matrix")
        has_values = math.isfinite(fun) and math.isfinite(violation)
        is_strictly_feasible = has_values and measures.is_feasible(claim.tolerances.feasibility)
        is_feasible = is_strictly_feasible or (
            has_values and measures.is_feasible(claim.tolerances.looser().feasibility)
        )
        if claim.status not in _JUDGED:
            return Verdict(claim.status, claim.message, conditions, violation, is_feasible)
        trial = _Trial(conditions, claim, fun_at_start)
        status = trial.grade(is_strictly_feasible) if is_feasible else None
    report = f"The solver reported: {claim.message}"
    if status is not None:
        quality = "locally optimal" if status is Status.SOLVED else "nearly optimal"
        message = claim.message if status is claim.status else f"The point is {quality}. {report}"
        return Verdict(status, message, trial.conditions, violation, True)

    if claim.status is Status.EVALUATION_ERROR:
        return Verdict(claim.status, claim.message, conditions, violation, is_feasible)
    if np.any(np.abs(point.x) > DIVERGED_BEYOND * sizes.variables) or fun == -math.inf:
        status, reason = Status.DIVERGED, "The iterates grew without limit; the problem may be unbounded."
    elif not has_values:
        status, reason = Status.EVALUATION_ERROR, "The objective or a constraint is not finite at the final point."
    elif not (all_finite(point.gradient) and all_finite(point.jacobian)):
        status, reason = Status.EVALUATION_ERROR, "A derivative is not finite at the final point."
    elif trial.refutation is not None:
        status, reason = Status.FAILED, f"The final point is {trial.refutation.reason}."
    elif is_feasible:
        status = Status.FAILED
        reason = f"The final point is not optimal: its first-order error is {conditions.optimality:.2g}."
    else:
        status = Status.FAILED if claim.status is Status.FAILED else Status.INFEASIBLE
        reason = f"The final point violates the constraints by {violation:.2g}."
    return Verdict(status, f"{reason} {report}", conditions, violation, is_feasible, trial.refutation)


class _Trial:
    """The tests of a feasible point. `conditions` ends with the multipliers that passed, if any did."""

    def __init__(self, conditions: Conditions, claim: Claim, fun_at_start: float | None) -> None:
        self.conditions, self._claim, self._fun_at_start = conditions, claim, fun_at_start
        self.refutation: Refutation | None = None

    def grade(self, is_strictly_feasible: bool) -> Status | None:
        """The best success that the point earns. A solver that gave up is overruled only by the stricter tests."""
        claim, measures = self._claim, self.conditions.measures
        strict, candidates = claim.tolerances, [self.conditions]
        if not (is_strictly_feasible or claim.status in SUCCESSES):
            return None
        best = Status.SOLVED if is_strictly_feasible and claim.status is not Status.ACCEPTABLE else Status.ACCEPTABLE
        if self.conditions.hold(strict):
            return self._unless_refuted(best, self.conditions, strict)
        # The point may be right, and only the multipliers poor.
        for reach in (strict.optimality,) if claim.multipliers is None else (ACTIVE, strict.optimality):
            candidates.append(Conditions(measures, measures.fit_multipliers(reach), None, self.conditions.has_hessian))
            if candidates[-1].hold(strict):
                return self._unless_refuted(best, candidates[-1], strict)
        for candidate in candidates if claim.status in SUCCESSES else ():
            if candidate.hold(strict.looser()):
                return self._unless_refuted(Status.ACCEPTABLE, candidate, strict)
        is_stationary, self.refutation = at_a_kink(candidates[-1], strict)
        if is_stationary:  # gradients also cancel across a smooth valley, if it is narrow enough
            by_a_short_step = strict.step * float(np.abs(candidates[-1].residual) @ measures.fine)
            self.refutation = self._along_a_valley(candidates[-1], strict, allowed=by_a_short_step)
        return best if is_stationary and self.refutation is None else None

    def _unless_refuted(self, status: Status, conditions: Conditions, tolerances: Tolerances) -> Status | None:
        self.refutation = self._refute(conditions, tolerances)
        if self.refutation is not None:
            return None
        self.conditions = conditions
        return status

    def _refute(self, conditions: Conditions, tolerances: Tolerances) -> Refutation | None:
        claim = self._claim
        if claim.hessian is not None and not claim.curves_upward:
            from nlpbridge.solvers import saddles  # most solves never need it

            search = saddles.off_a_saddle if conditions.has_hessian else saddles.off_a_saddle_by_products
            if found := search(conditions):
                return found
        is_uncoupled = conditions.is_uncoupled
        if not np.count_nonzero(is_uncoupled):
            return None

        point, n, fine = conditions.point, is_uncoupled.size, conditions.measures.fine
        start, effect = point.task.bounds.clip(point.task.x0), conditions.effect_with(conditions.curvature)
        gain = self._gain
        is_weak = conditions.unexplained(tolerances, conditions.curvature)[:n]
        is_free = is_uncoupled & ~conditions.is_held[:n]
        # After a warm start, the little that was gained says nothing of the problem's size.
        reference = effect if point.task.multipliers is not None else min(gain, effect or gain)
        part = max(LEFT_TO_GAIN * tolerances.optimality, 10 * tolerances.optimality**2)
        has_converged = claim.curves_upward and claim.status in SUCCESSES and not is_weak.any()  # by Newton steps
        if not has_converged and (found := by_a_newton_step(conditions, is_free, part * reference)):
            return found
        if found := self._along_a_valley(conditions, tolerances):
            return found
        # Variables that passed only because far stiffer ones dwarf them are held to their own effects.
        own = conditions.terms + conditions.curvature
        is_dwarfed = is_free & ~is_weak & (np.abs(conditions.residual) > tolerances.looser().optimality * own)
        if is_dwarfed.any() and (
            found := by_a_newton_step(conditions, is_dwarfed, part * (own * fine)[is_dwarfed].max())
        ):
            return found
        is_flat = own * fine <= FLAT * max(effect, gain)
        is_unmoved = (point.x == start) & (conditions.gradient == 0) & (claim.hessian is None)
        is_suspect = is_uncoupled & (is_flat | is_weak | is_unmoved)
        return off_a_plateau(conditions, is_suspect, start, max(effect, gain)) if is_suspect.any() else None

    def _along_a_valley(
        self, conditions: Conditions, tolerances: Tolerances, allowed: float = 0.0
    ) -> Refutation | None:
        if tolerances.optimality > Tolerances().optimality:  # the user has asked for a rough answer
            return None
        is_free = conditions.is_uncoupled & ~conditions.is_held[: conditions.residual.size]
        return along_a_valley(conditions, is_free, self._gain, allowed)

    @cached_property
    def _gain(self) -> float:
        """How far the solve has changed the objective."""
        point, before = self.conditions.point, self._fun_at_start
        if before is None:
            before = probe_values(point.task, point.task.bounds.clip(point.task.x0))[0]
        return abs(before - point.fun) if math.isfinite(before) else 0.0
