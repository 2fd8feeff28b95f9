"""Our own judgement of the point that a solver returns. No tolerance here reads a start or a guessed size.

1. With the Hessian, Newton steps take the point down to rounding (`optimality/newton_loops.py`). If the equations then
   hold and the inertia is that of a minimum, the point is *certified*.
2. Otherwise it, or a point beside it (`nearby.py`), must pass the weaker test of `two_sided.py` or of `kinks.py`.
3. Either way, no search of `refutation.py` may find a lower point, and it must not have run away (`runaways.py`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nlpbridge.nlp import Vector, all_finite
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, KktSystem, unknowns_of
from nlpbridge.solvers.optimality.newton import Newton, fit_multipliers
from nlpbridge.solvers.optimality.point import Point
from nlpbridge.solvers.task.types import CUT_SHORT, SUCCESSES, Claim, Status, Task
from nlpbridge.solvers.verdict import runaways
from nlpbridge.solvers.verdict.findings import Refutation, Verdict, clean_verdict, success_message, verdict_at
from nlpbridge.solvers.verdict.kinks import is_lowest_on_a_kink
from nlpbridge.solvers.verdict.nearby import NEAR, Nearby, near_sides
from nlpbridge.solvers.verdict.refutation import Searches
from nlpbridge.solvers.verdict.two_sided import TwoSided, tightest_violation
from nlpbridge.solvers.verdict.workspace import Borrowed

ON_A_KINK, NOT_CONVERGED = "it lies on a kink", "Newton's method did not reach rounding"


class _Candidate(NamedTuple):
    conditions: Conditions
    sides: Vector
    is_upward: bool = False  # whether a factorisation there has had the inertia of a minimum
    flat_direction: Vector | None = None  # that it has shown all the same


class Trial:
    """The judgement of one claim. `why_no_hessian` says why there is no Hessian to use; None if there is one."""

    def __init__(
        self, task: Task, claim: Claim, why_no_hessian: Callable[[], str | None], check_clock: Callable[[], None]
    ) -> None:
        self._task, self._claim, self._check_clock = task, claim, check_clock
        self._multipliers = np.zeros(task.evaluator.m) if claim.multipliers is None else claim.multipliers
        self._workspace = Borrowed(task, why_no_hessian)

    def judge(self) -> Verdict:
        """A success only if the point passes our own tests, whatever the solver says of it. A limit stays a limit."""
        claim, found = self._claim, None
        with np.errstate(all="ignore"):
            if claim.status in CUT_SHORT:
                if claim.multipliers is None and self._multipliers.size and claim.status is not Status.TIME_LIMIT:
                    unforced = Conditions(self._point, self._task.bounds, self._multipliers)
                    self._multipliers = fit_multipliers(
                        unforced, KktSystem(self._task.evaluator, False), NEAR, self._check_clock
                    )
                return self.as_claimed(claim.status, claim.message)
            if claim.status in SUCCESSES or (claim.status is not Status.DIVERGED and self._has_values):
                found = self._examine()
            self._workspace.give_back()
            return found if isinstance(found, Verdict) else self._failure(found)

    def _examine(self) -> Verdict | Refutation | None:
        candidates: list[_Candidate] = []
        no_hessian = self._workspace.no_hessian
        doubt = no_hessian or NOT_CONVERGED
        for multipliers in self._choices_of_multipliers():
            if no_hessian is None:
                newton = self._take_newton_steps(multipliers)
                if newton.record.words[loops.IS_CLEAN]:
                    return clean_verdict(newton, self._claim)
                best = self._best_of(newton)
                doubt = "the minimum is flat or degenerate" if newton.record.words[loops.IS_FLAT] else NOT_CONVERGED
                if best is not None and doubt == NOT_CONVERGED and self._is_exact(best.conditions):
                    return self._unless_refuted(best, Status.SOLVED, None)
                found = [each for each in (best, self._start_of(newton, multipliers)) if each is not None]
            else:
                found = [self._without_newton_steps(multipliers)]
            candidates += found
            if passed := self._first_to_pass(found, self._test):
                return self._unless_refuted(passed, Status.SOLVED, doubt)
            if not (self._has_values and self._test.unexplained(found[-1].conditions).any()):
                break  # other multipliers would not help
        looser = TwoSided(self._task, self._claim.tolerances.looser())
        if self._claim.status in SUCCESSES and (passed := self._first_to_pass(candidates, looser)):
            return self._unless_refuted(passed, Status.ACCEPTABLE, doubt)
        for here in self._nearby.with_zeros(candidates[-1].conditions, self._test) if self._has_values else ():
            if self._test.is_feasible(here) and is_lowest_on_a_kink(here, self._test, self._check_clock):
                return self._unless_refuted(_Candidate(here, candidates[-1].sides), Status.SOLVED, ON_A_KINK)
        return None

    def _choices_of_multipliers(self) -> Iterator[Vector]:
        """The solver's, and then fitted ones: the point may be right, and only the multipliers poor."""
        claim, latest = self._claim, self._multipliers
        if claim.multipliers is not None or not latest.size:
            yield latest if all_finite(latest) else np.zeros(latest.size)
        for reach in (NEAR, 10 * claim.tolerances.feasibility) if latest.size else ():
            unforced = self._nearby.conditions(self._point, np.zeros(latest.size))
            earlier, latest = latest, fit_multipliers(unforced, self._workspace.system, reach, self._check_clock)
            if claim.multipliers is None and reach == NEAR:
                self._multipliers = latest
            elif np.allclose(latest, earlier, rtol=1e-9, atol=0):
                continue
            yield latest

    def _take_newton_steps(self, multipliers: Vector) -> Newton:
        task, newton = self._task, self._workspace.newton
        newton.record.numbers[:2] = runaways.farthest(task), tightest_violation(task, self._claim.tolerances)
        newton.run(task.evaluator, task.bounds, self._claim.x, multipliers, check_clock=self._check_clock)
        return newton

    def _best_of(self, newton: Newton) -> _Candidate | None:
        """The best point that the steps reached."""
        s, best = newton.record, newton.best(self._task.evaluator)
        if best is None:
            return None
        flat_direction = s.flat_direction[: best.n].copy() if s.words[loops.HAS_FLAT_DIRECTION] else None
        return _Candidate(best, s.best.sides.copy(), bool(s.words[loops.BEST_IS_UPWARD]), flat_direction)

    def _start_of(self, newton: Newton, multipliers: Vector) -> _Candidate:
        """The solver's own point."""
        s = newton.record
        start = self._nearby.conditions(self._point, multipliers, s.numbers.item(loops.START_TRUST))
        return _Candidate(start, s.start.sides.copy(), bool(s.words[loops.START_IS_UPWARD]))

    def _is_exact(self, here: Conditions) -> bool:
        return here.error <= 1 and self._test.is_feasible(here) and not self._test.unexplained(here).any()

    def _without_newton_steps(self, multipliers: Vector) -> _Candidate:
        start = self._nearby.conditions(self._point, multipliers)
        sides = near_sides(start)
        if multipliers.any():
            with suppress(FloatingPointError):
                self._workspace.system.factorise(start, unknowns_of(sides, start.n), PROJECTING)
                start = start.with_trust(self._workspace.system.trust_in(start))
        return _Candidate(start, sides)

    def _first_to_pass(self, candidates: list[_Candidate], test: TwoSided) -> _Candidate | None:
        for candidate in candidates:
            for here in self._nearby.with_zeros(candidate.conditions, test):
                if math.isnan(here.error) or test.unexplained(here).any():
                    continue
                if test.is_feasible(here):
                    return candidate._replace(conditions=here)
                mended = self._nearby.mended(here, candidate.sides, test)
                is_beside = mended and abs(mended.point.fun - here.point.fun) <= 100 * test.negligible_gain(here)
                if mended and (is_beside or not test.unexplained(mended).any()):
                    return candidate._replace(conditions=mended)
        return None

    def _unless_refuted(self, candidate: _Candidate, status: Status, doubt: str | None) -> Verdict | Refutation:
        here, claim = candidate.conditions, self._claim
        gain = self._test.negligible_gain(here)
        if doubt == ON_A_KINK:
            gain += claim.tolerances.step * float(np.abs(here.point.gradient) @ np.abs(here.point.x))
        elif doubt == NOT_CONVERGED:  # so the end of a narrow valley may be far off, where the objective is near zero
            gain = min(gain, max(NEAR * abs(here.point.fun), 1e-14 * self._test.units.objective))
        search = Searches(*candidate, self._workspace, self._test, self._check_clock, gain)
        if refutation := search.run(is_certified=doubt is None):
            return refutation
        if runaways.has_slid_away(self._task, here, search.unknowns, self._workspace):
            return self.as_claimed(Status.FAILED, runaways.SLID_AWAY)
        if search.curves_downward and doubt is None:
            doubt = "the Hessian curves downward, though no lower point was found that way"
        return verdict_at(
            here, self._bound_multipliers(here, candidate.sides), status, success_message(status, claim), True, doubt
        )

    def _failure(self, refutation: Refutation | None) -> Verdict:
        claim, point = self._claim, self._point
        verdict, status = self.as_claimed(claim.status, claim.message), Status.FAILED
        if claim.status is Status.EVALUATION_ERROR:
            return verdict
        here = Conditions(point, self._task.bounds, self._multipliers)
        if self._test.meets_the_rows(here) and runaways.falls_without_limit(self._task, point):
            status, reason = Status.DIVERGED, "The objective falls without limit; the problem may be unbounded."
        elif not self._has_values:
            status, reason = Status.EVALUATION_ERROR, "The objective or a constraint is not finite at the final point."
        elif not (all_finite(point.gradient) and all_finite(point.jacobian)):
            status, reason = Status.EVALUATION_ERROR, "A derivative is not finite at the final point."
        elif refutation is not None:
            reason = f"The final point is {refutation.reason}."
        elif verdict.is_feasible:
            reason = f"The final point is not optimal: its first-order error is {verdict.optimality:.2g}."
        else:
            reason = f"The final point violates the constraints by {verdict.violation:.2g}."
        return verdict._replace(
            status=status, message=f"{reason} The solver reported: {claim.message}", refutation=refutation
        )

    def as_claimed(self, status: Status, message: str) -> Verdict:
        """A verdict on the solver's own point, which tests only whether it is feasible."""
        with np.errstate(all="ignore"):
            here = Conditions(self._point, self._task.bounds, self._multipliers)
            test = TwoSided(self._task, self._claim.tolerances.looser())
            is_feasible = all_finite(here.point.values) and test.is_feasible(here)
            return verdict_at(here, self._bound_multipliers(here, near_sides(here)), status, message, is_feasible)

    def _bound_multipliers(self, here: Conditions, sides: Vector) -> Vector:
        n, forces, given = here.n, here.forces[: here.n], self._claim.bound_multipliers
        if given is not None and here.point is self._point and here.multipliers is self._claim.multipliers:
            return np.where(here.bounds.lb == here.bounds.ub, forces, given)  # not every IPOPT reports these
        return np.where((sides[:n] * forces > 0) | ((here.gaps[:n] <= 0) & (forces != 0)), forces, 0.0)

    # Most points are clean, and need none of these.

    @cached_property
    def _nearby(self) -> Nearby:
        return Nearby(self._task.bounds, self._workspace, self._check_clock)

    @cached_property
    def _point(self) -> Point:
        return Point(self._task.evaluator, self._claim.x)

    @cached_property
    def _test(self) -> TwoSided:
        return TwoSided(self._task, self._claim.tolerances)

    @property
    def _has_values(self) -> bool:
        return math.isfinite(self._point.fun) and all_finite(self._point.values)
