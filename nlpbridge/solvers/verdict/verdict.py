"""Our own judgement of the point that a solver returns. No tolerance here reads a start or a guessed size.

1. With the Hessian, Newton steps take the point down to rounding (`optimality/newton.py`). If the equations then hold
   and the inertia is that of a minimum, the point is *certified*.
2. Otherwise it must pass the weaker test of `two_sided.py`, or that of `kinks.py`.
3. Either way, no search of `refutation.py` may find a lower point.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.solvers.optimality.conditions import Conditions, conditions_at
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, KktSystem
from nlpbridge.solvers.optimality.newton import MOST_STEPS, NewtonSteps, fit_multipliers, unknowns_of
from nlpbridge.solvers.optimality.point import Point, probe, probe_values, reflected
from nlpbridge.solvers.task.types import CUT_SHORT, SUCCESSES, Claim, Status, Task
from nlpbridge.solvers.verdict.kinks import is_lowest_on_a_kink
from nlpbridge.solvers.verdict.refutation import GROWN, Refutation, Search, has_run
from nlpbridge.solvers.verdict.two_sided import TwoSided

STEP_BUDGET, LEAST_STEPS = 3e7, 2  # multiplications for all the Newton steps of one verdict
NEAR = 1e-3  # of a value's magnitude: a limit within this may be given a multiplier
FAR = 0.1  # of each variable: how far the gradient is probed for its curvature, without a Hessian
MOST_CORRECTIONS = 12
ON_A_KINK, NOT_CONVERGED = "it lies on a kink", "Newton's method did not reach rounding"
RUNAWAY = 1e12  # times the start


@dataclass(frozen=True, slots=True)
class Verdict:
    """`doubt` says why a success has no certificate."""

    status: Status
    message: str
    conditions: Conditions
    bound_multipliers: Vector
    is_feasible: bool
    doubt: str | None = None
    refutation: Refutation | None = None

    @property
    def point(self) -> Point:
        return self.conditions.point

    @property
    def violation(self) -> float:
        return float(self.conditions.violations.max()) if all_finite(self.point.values) else math.nan

    @property
    def optimality(self) -> float:
        """The largest error in stationarity or complementarity, in the user's units."""
        here, own = self.conditions, self.bound_multipliers
        with np.errstate(invalid="ignore"):
            errors = np.where(here.forces[: here.n] == own, 0.0, np.abs(here.forces[: here.n] - own))
            signed, values = np.concatenate([own, here.multipliers]), here.point.values
            gaps = np.where(signed > 0, here.bounds.upper - values, values - here.bounds.lower)
            return float(
                np.maximum(errors.max(), np.max(np.abs(signed) * np.minimum(gaps, 1), where=gaps > 0, initial=0))
            )


class _Candidate(NamedTuple):
    conditions: Conditions
    sides: Vector
    upward_on: Mask | None = None


class Trial:
    """The judgement of one claim."""

    def __init__(self, task: Task, claim: Claim, check_clock: Callable[[], None]) -> None:
        self._task, self._claim, self._check_clock = task, claim, check_clock
        self._point, self._test = Point(task.evaluator, claim.x), TwoSided(task, claim.tolerances)
        self._kkt: KktSystem | None = None
        given = np.zeros(task.evaluator.m) if claim.multipliers is None else claim.multipliers
        self._claimed = Conditions(self._point, task.bounds, given)

    def as_claimed(self, status: Status, message: str, refutation: Refutation | None = None) -> Verdict:
        """A verdict on the solver's own point, which makes no further test."""
        here = self._claimed
        with np.errstate(all="ignore"):
            is_feasible = all_finite(here.point.values) and TwoSided(
                self._task, self._claim.tolerances.looser()
            ).is_feasible(here)
            return Verdict(status, message, here, self._bound_multipliers(here), is_feasible, None, refutation)

    def judge(self, why_no_hessian: Callable[[], str | None]) -> Verdict:
        """A success only if the point passes our own tests, whatever the solver says of it. A limit stays a limit."""
        claim, point, found = self._claim, self._point, None
        with np.errstate(all="ignore"):
            if claim.status in CUT_SHORT:
                if claim.multipliers is None and point.constraints.size and claim.status is not Status.TIME_LIMIT:
                    self._check_clock()
                    fitted = fit_multipliers(self._claimed, KktSystem(self._claimed), NEAR)
                    self._claimed = Conditions(point, self._task.bounds, fitted)
                return self.as_claimed(claim.status, claim.message)
            if math.isfinite(point.fun) and all_finite(point.values) and claim.status is not Status.DIVERGED:
                self._no_hessian = why_no_hessian()
                found = self._examine()
            if self._kkt is not None:
                self._task.workspaces[KktSystem] = self._kkt
            return found if isinstance(found, Verdict) else self._failure(found)

    def _examine(self) -> Verdict | Refutation | None:
        candidates: list[_Candidate] = []
        doubt = self._no_hessian or ""
        for start in self._starts():
            found = [_Candidate(start, self._near_sides(start))]
            if self._no_hessian is None:
                steps = NewtonSteps(start, self._system())
                steps.run(int(np.clip(STEP_BUDGET / self._system().work, LEAST_STEPS, MOST_STEPS)), self._check_clock)
                found = [_Candidate(steps.start, steps.first_sides)]
                doubt = "the minimum is flat or degenerate" if steps.is_flat else NOT_CONVERGED
                if steps.best is not None:
                    found.insert(0, _Candidate(steps.best, steps.sides, steps.upward_on))
                    if steps.best.error <= 1 and not steps.is_flat and self._test.is_feasible(steps.best):
                        return self._unless_refuted(found[0], Status.SOLVED, None)
            candidates += found
            if passed := self._first_to_pass(found, self._test):
                return self._unless_refuted(passed, Status.SOLVED, doubt)
            if not self._test.unexplained(found[-1].conditions).any():  # so other multipliers would not help
                break
        looser = TwoSided(self._task, self._claim.tolerances.looser())
        if self._claim.status in SUCCESSES and (passed := self._first_to_pass(candidates, looser)):
            return self._unless_refuted(passed, Status.ACCEPTABLE, doubt)
        for here in self._with_zeros(candidates[-1].conditions):
            self._check_clock()
            if self._test.is_feasible(here) and is_lowest_on_a_kink(here, self._test):
                return self._unless_refuted(_Candidate(here, candidates[-1].sides), Status.SOLVED, ON_A_KINK)
        return None

    def _first_to_pass(self, candidates: list[_Candidate], test: TwoSided) -> _Candidate | None:
        for candidate in candidates:
            for here in self._with_zeros(candidate.conditions):
                if here.error != here.error or test.unexplained(here).any():
                    continue
                if test.is_feasible(here):
                    return candidate._replace(conditions=here)
                mended = self._mended(here, candidate.sides)
                if mended and (
                    abs(mended.point.fun - here.point.fun) <= 100 * test.negligible_gain(here) or test.passes(mended)
                ):
                    return candidate._replace(conditions=mended)
        return None

    def _starts(self) -> Iterator[Conditions]:
        """The point with the solver's multipliers, and then with fitted ones: only the multipliers may be poor."""
        point, bounds, has_hessian = self._point, self._task.bounds, self._no_hessian is None
        given = self._claimed.multipliers
        given = np.where(np.isfinite(given) & np.isfinite(self._claimed.gaps[point.x.size :]), given, 0.0)
        self._start = start = self._conditions(point, given)
        if self._claim.multipliers is not None or not given.size:
            if given.any() and not has_hessian:
                with suppress(FloatingPointError):
                    self._system().factorise(start, unknowns_of(self._near_sides(start), start.n), None, PROJECTING)
                    start = start.with_trust(self._system().trust_in(start))
            yield start
        for reach in (NEAR, self._claim.tolerances.feasibility * 10) if given.size else ():
            self._check_clock()
            earlier, given = given, fit_multipliers(self._start, self._system(), reach)
            if self._claim.multipliers is None and reach == NEAR:
                self._claimed = Conditions(point, bounds, given)
            elif np.allclose(given, earlier, rtol=1e-9, atol=0):
                continue
            yield self._conditions(point, given)

    def _conditions(self, point: Point, multipliers: Vector, least_terms: Vector | None = None) -> Conditions:
        """Without a Hessian, the change of the gradient over a part of each variable stands in for |H||x|."""
        bounds, x = self._task.bounds, point.x
        if self._no_hessian is not None:
            gradient, curvature = point.lagrangian_gradient(multipliers), np.zeros(point.values.size)
            for variant in (0, 1):  # along a single direction, an entry's change may cancel by chance
                move, changes = FAR * x * irregular(x.size, variant), []
                for side in (move, -move):  # the lesser change counts, since an exponential is far steeper on one side
                    beside = probe(point.evaluator, reflected(bounds, x, side))
                    changes.append(
                        np.nan if beside is None else np.abs(beside.lagrangian_gradient(multipliers) - gradient)
                    )
                curvature[: x.size] = np.fmax(curvature[: x.size], np.fmin(*changes) / FAR)
            curvature[~np.isfinite(curvature)] = 0.0
            least_terms = curvature if least_terms is None else np.maximum(curvature, least_terms)
        return conditions_at(point, bounds, multipliers, self._no_hessian is None, least_terms)

    def _system(self) -> KktSystem:
        if self._kkt is None:
            kept = self._task.workspaces.pop(KktSystem, None)
            self._kkt = kept if kept is not None and kept.fits(self._start) else KktSystem(self._start)
        return self._kkt

    def _near_sides(self, here: Conditions) -> Vector:
        """Without Newton's method: a limit is held if it is nearer, relatively, than its force is weak."""
        n, effects = here.n, np.abs(here.forces) * here.magnitudes
        is_held = here.is_near_its_limit(NEAR) & (effects * here.magnitudes >= here.gaps * here.largest_effect)
        is_held[:n] |= (
            np.isfinite(here.gaps[:n])
            & (np.abs(here.forces[:n]) > NEAR * here.terms[:n])
            & (here.gaps[:n] <= np.abs(here.point.x))
        )
        return np.where(here.bounds.lower == here.bounds.upper, 1.0, np.sign(here.forces) * is_held)

    def _with_zeros(self, here: Conditions) -> Iterator[Conditions]:
        """The point, and then with zeros for variables that only tend to zero: no relative test could pass them."""
        yield here
        n = here.n
        x, is_wrong = here.point.x, self._test.unexplained(here)[:n]
        limits = np.where(here.forces[:n] > 0, here.bounds.ub, here.bounds.lb)
        target = here.bounds.clip(np.where(here.gaps[:n] <= 2 * np.abs(x), limits, 0.0))
        is_tiny = np.abs(x) <= NEAR * np.abs(x).max()
        for is_moved in (is_wrong, is_tiny):
            point = (
                probe(here.point.evaluator, np.where(is_moved, target, x)) if np.any(is_moved & (x != target)) else None
            )
            if point is not None and point.fun <= here.point.fun:
                yield self._conditions(point, here.multipliers).with_trust(here.trust)

    def _mended(self, here: Conditions, sides: Vector) -> Conditions | None:
        """A feasible point beside this one. Solvers meet the rows only to an absolute tolerance.

        It takes the least move that mends the violated rows. If that leaves one violated whose terms are all tiny, they
        were meant to be zero.
        """
        n, bounds, there, sides = here.n, here.bounds, here, sides.copy()
        if np.any(here.violations[n:] > NEAR * np.maximum(here.terms[n:], self._test.units.rows)):
            return None
        with suppress(FloatingPointError):
            for _ in range(MOST_CORRECTIONS):
                self._check_clock()
                point, x = there.point, there.point.x.copy()
                is_violated = there.violations[n:] > self._test.allowed_violations(there)
                zeros = point.columns[
                    (is_violated & (there.own_terms[n:] <= NEAR * self._test.units.rows) & (there is not here))[
                        point.rows
                    ]
                ]
                zeros = zeros[np.abs(x[zeros]) <= NEAR * self._test.units.variables[zeros]]
                x[zeros], sides[zeros] = 0.0, 1.0
                if np.array_equal(bounds.clip(x), point.x):
                    sides[n:][is_violated] = 1.0
                    self._system().factorise(here, unknowns_of(sides, n), stiffening=PROJECTING)
                    x = (
                        point.x
                        + self._system().solve(np.clip(point.values, bounds.lower, bounds.upper) - point.values)[:n]
                    )
                    sides[:n][x != bounds.clip(x)] = 1.0
                if (moved := probe(point.evaluator, bounds.clip(x))) is None:
                    return None
                there = Conditions(moved, bounds, here.multipliers)
                if self._test.is_feasible(there):
                    return self._conditions(moved, here.multipliers).with_trust(here.trust)
        return None

    def _unless_refuted(self, candidate: _Candidate, status: Status, doubt: str | None) -> Verdict | Refutation:
        here, claim = candidate.conditions, self._claim
        gain = self._test.negligible_gain(here)
        if doubt == ON_A_KINK:
            gain += claim.tolerances.step * float(np.abs(here.point.gradient) @ np.abs(here.point.x))
        elif doubt == NOT_CONVERGED:  # so the end of a narrow valley may be far off, where the objective is near zero
            gain = min(gain, max(NEAR * abs(here.point.fun), 1e-14 * self._test.units.objective))
        search = Search(*candidate, self._system, self._test, self._check_clock, gain)
        searches = (
            Search.in_from_afar,
            Search.off_a_saddle,
            Search.off_a_plateau,
            *([Search.downhill] if doubt else []),
        )
        if refutation := search.first_of(*searches):
            return refutation
        if self._has_slid_away(here):
            return self.as_claimed(
                Status.FAILED, "The variables ran off along a valley that has no lowest point. Try another start."
            )
        if search.curves_downward and doubt is None:
            doubt = "the Hessian curves downward, though no lower point was found that way"
        quality = "locally optimal" if status is Status.SOLVED else "nearly optimal"
        message = (
            claim.message if status is claim.status else f"The point is {quality}. The solver reported: {claim.message}"
        )
        return Verdict(status, message, here, self._bound_multipliers(here, candidate.sides), True, doubt)

    def _has_slid_away(self, here: Conditions) -> bool:
        """Whether unlimited variables have grown vastly, along a direction in which their large terms cancel to rounding.

        A fit does so when it approaches a simpler model: an exponential with a vast time constant is a straight line.
        """
        x, (_, rows, columns, entries) = here.point.x, here.second
        is_far = has_run(self._task, x, GROWN)
        if not is_far.any() or here.hessian is None or self._task.evaluator.is_quadratic():
            return False
        is_far[here.point.columns] = False
        terms = entries * (x * is_far)[rows] * (x * is_far)[columns] * np.where(rows == columns, 1, 2)
        is_unlimited = np.isinf(here.bounds.lb) & np.isinf(here.bounds.ub)
        is_cancelled = abs(terms.sum()) < 1e-6 * np.abs(terms).sum()
        return bool(np.any(is_far & is_unlimited) and is_cancelled and self._system().is_flat())

    def _bound_multipliers(self, here: Conditions, sides: Vector | None = None) -> Vector:
        n, forces, given = here.n, here.forces[: here.n], self._claim.bound_multipliers
        is_as_claimed = here.point is self._point and np.array_equal(here.multipliers, self._claim.multipliers)  # type: ignore[arg-type]
        if given is not None and is_as_claimed:  # not every IPOPT reports those of fixed variables
            return np.where(here.bounds.lb == here.bounds.ub, forces, given)
        sides = self._near_sides(here) if sides is None else sides
        return np.where((sides[:n] * forces > 0) | ((here.gaps[:n] <= 0) & (forces != 0)), forces, 0.0)

    def _falls_without_limit(self) -> bool:
        """Whether some variables have run away, the objective has fallen, and it is no higher yet further out."""
        task, point = self._task, self._point
        start = task.bounds.clip(task.x0)
        is_far = has_run(task, point.x, RUNAWAY)
        if not is_far.any():
            return point.fun == -math.inf
        further = [task.bounds.clip(point.x * np.where(is_far, factor, 1.0)) for factor in (1e3, 1e10, 1e30)]
        return not any(probe_values(task.evaluator, x)[0] <= point.fun for x in [start]) and not any(
            probe_values(task.evaluator, x)[0] > point.fun or np.array_equal(x, point.x) for x in further
        )

    def _failure(self, refutation: Refutation | None) -> Verdict:
        claim, point = self._claim, self._point
        verdict = self.as_claimed(Status.FAILED, "")
        if claim.status is Status.EVALUATION_ERROR:
            return self.as_claimed(claim.status, claim.message)
        if verdict.is_feasible and self._falls_without_limit():
            status, reason = Status.DIVERGED, "The objective falls without limit; the problem may be unbounded."
        elif not (math.isfinite(point.fun) and all_finite(point.values)):
            status, reason = Status.EVALUATION_ERROR, "The objective or a constraint is not finite at the final point."
        elif not (all_finite(point.gradient) and all_finite(point.jacobian)):
            status, reason = Status.EVALUATION_ERROR, "A derivative is not finite at the final point."
        elif refutation is not None:
            status, reason = Status.FAILED, f"The final point is {refutation.reason}."
        elif verdict.is_feasible:
            status = Status.FAILED
            reason = f"The final point is not optimal: its first-order error is {verdict.optimality:.2g}."
        else:
            status, reason = Status.FAILED, f"The final point violates the constraints by {verdict.violation:.2g}."
        return self.as_claimed(status, f"{reason} The solver reported: {claim.message}", refutation)
