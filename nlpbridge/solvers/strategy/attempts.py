"""A solve as a sequence of attempts, which ends at the first success. docs/defaults-and-limits.md has their order."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nlpbridge.errors import HessianUnavailableError, warn
from nlpbridge.nlp import Indices, Vector
from nlpbridge.solvers.backends.least_squares.gauss_newton import with_gauss_newton
from nlpbridge.solvers.backends.table import SOLVERS, Solver
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.optimality.sizes import Sizes, infer_sizes
from nlpbridge.solvers.strategy import feasibility
from nlpbridge.solvers.strategy.conclusion import Tried, conclude
from nlpbridge.solvers.strategy.driver import drive, judge
from nlpbridge.solvers.strategy.rescaling import differ, given_units, inferred_units
from nlpbridge.solvers.task.settings import Settings
from nlpbridge.solvers.task.transforms import Scaling, Transform, WithoutRows
from nlpbridge.solvers.task.types import SUCCESSES, Attempt, Claim, Outcome, Status, Units
from nlpbridge.solvers.verdict.refutation import SADDLE

logger = logging.getLogger(__name__)

MOST_CONTINUATIONS = 4
LARGEST_FOR_SLSQP = 500  # variables and rows: it is dense
COSTLY_ENTRIES = 2_000_000  # in the triangle of a dense Hessian: about 2,000 variables
COSTLY_HESSIAN = (
    "The exact Hessian is dense and large, so each iteration would take seconds. A limited-memory approximation is "
    "tried first; hessian='limited-memory' or hessian='exact' chooses one without a warning."
)
ITERATION_OPTIONS = ("max_iter", "maxiter", "max_iterations")  # of IPOPT, SciPy and Uno


@dataclass(slots=True)
class Plan:
    """What one attempt is to do."""

    solver: Solver
    note: str
    units: Units | None
    start: Vector | None = None  # in place of the task's own start and multipliers
    is_warm: bool = False  # whether the solver is to stay near that start, which a large barrier would not
    options: Mapping[str, Any] = field(default_factory=dict)  # besides the user's
    dropped: Indices | None = None  # the rows that the solver does not see
    hessian: str | None = None  # in place of the user's setting
    only_feasibility: bool = False  # whether the violation is minimised in place of the objective


class Attempts:
    """`lead` gets one attempt before the usual solver, which is only chosen if needed. `may_switch` allows others."""

    def __init__(self, monitor: Monitor, lead: Solver | None, usual: Callable[[], Solver], may_switch: bool) -> None:
        self._monitor = monitor
        self._task = monitor.task
        self._lead = lead
        self._usual = usual
        self._may_switch = may_switch
        self._options = dict(self._task.settings.options or {})
        self._tried: list[Tried] = []

    def run(self) -> Outcome:
        for plan in self._plans():
            status = self._try(plan)
            if status in (*SUCCESSES, Status.STOPPED, Status.TIME_LIMIT) or not self._iterations_left():
                return conclude(self._monitor, self._tried, is_cut_short=status not in SUCCESSES)
        return conclude(self._monitor, self._tried, is_cut_short=False)

    # What to try.

    def _plans(self) -> Iterator[Plan]:
        task, units = self._task, given_units(self._task)
        note = "as given" if units is None else "in the given scales"
        start = None
        if self._is_hessian_costly():
            warn(COSTLY_HESSIAN)
            yield Plan(self._solver, f"{note}, with a limited-memory Hessian", units, hessian="limited-memory")
            last = self._tried.pop()
            start = last.claim.x if last.verdict.status is Status.ITERATION_LIMIT else None
            note += ", with the exact Hessian" + " from the last point" * (start is not None)
        elif self._lead is not None:
            yield (lead := Plan(self._lead, note, units))
            if self._tried[-1].verdict.refutation is not None:
                yield from self._onward(lead, self._tried[-1])
            self._tried.clear()  # the usual solver's failure would say more
            note += ", since our own iteration gave up"
        first = Plan(self._solver, note, units, start)
        if first.solver.constraints and feasibility.is_overdetermined(task):
            reason = "there are more equalities than variables"
            yield from self._by_way_of_feasibility(first, reason)
            if not self._has_been_feasible() and (rescaled := self._rescaled(first)):
                yield from self._by_way_of_feasibility(rescaled, reason)
            return
        yield first
        if not self._monitor.iterates or np.array_equal(task.bounds.lb, task.bounds.ub):  # no solver could move
            return
        as_given, rescaled = self._tried[0], self._rescaled(first)
        remedy = first.solver.remedy(task, as_given.claim)
        if remedy and not any(str(name).lower() in remedy[1] for name in self._options):
            yield replace(first, note=remedy[0], options=remedy[1])
        if as_given.verdict.refutation is not None or rescaled is None:
            yield from self._onward(first, as_given)
        if rescaled is not None:
            yield rescaled
            yield from self._onward(rescaled, self._tried[-1])
            if as_given.verdict.refutation is None:
                yield from self._onward(first, as_given)
        if any(each.verdict.status is Status.DIVERGED for each in self._tried):
            return
        best = rescaled or first
        if not self._has_been_feasible():
            yield from self._by_way_of_feasibility(best, "no feasible point had been found")
        elif feasibility.dependent_equalities(task, task.bounds.clip(task.x0), self._sizes.variables).size:
            yield from self._by_way_of_feasibility(best, "the equalities are linearly dependent")
        if other := self._another_method(best):
            yield other
            yield from self._onward(other, self._tried[-1])

    def _is_hessian_costly(self) -> bool:
        """Whether one exact iteration takes as long as a thousand approximate ones, which are then worth a try.

        Not under a limit on iterations, which the user may have meant for exact ones.
        """
        settings, evaluator = self._task.settings, self._task.evaluator
        if evaluator.n**2 < 2 * COSTLY_ENTRIES or settings.hessian != "auto" or settings.max_iter is not None:
            return False
        if self._options or self._solver.name not in ("ipopt", "uno"):
            return False
        try:
            entries = evaluator.hessianstructure()[0].size
        except HessianUnavailableError:
            return False
        is_dense = entries >= max(COSTLY_ENTRIES, evaluator.n**2 / 8, 10 * evaluator.jacobianstructure()[0].size)
        return is_dense and not evaluator.is_quadratic()

    def _onward(self, plan: Plan, last: Tried) -> Iterator[Plan]:
        """Continuations from a point that was refuted, or where the solver stopped short."""
        for _ in range(MOST_CONTINUATIONS):
            refutation = last.verdict.refutation
            x = last.claim.x
            note = "from the last point, which was not accurate enough"
            if refutation is not None:
                x, note = refutation.x, f"from a lower point, since the last one was {refutation.reason}"
            elif not (
                last.verdict.status is Status.FAILED
                and self._may_rescale
                and (last.claim.status in SUCCESSES or last.verdict.is_feasible)
            ):
                return
            elif plan.start is not None and np.all(np.abs(x - plan.start) <= 0.5 * np.abs(plan.start)):
                return  # it would only repeat the last one
            units = plan.units
            if self._may_rescale and not (refutation is not None and refutation.reason == SADDLE):
                # A variable that has ended at zero keeps a part of its earlier size.
                earlier = self._sizes.variables if units is None else np.minimum(self._sizes.variables, units.variables)
                sizes = infer_sizes(self._task, x, np.maximum(np.abs(x), 1e-3 * earlier))
                units = inferred_units(self._task, sizes, plan.solver.name)
                note = f"{note}, rescaled to the sizes there"
            plan = replace(plan, start=x, is_warm=refutation is not None, units=units, note=note)
            yield plan
            last = self._tried[-1]

    def _rescaled(self, first: Plan) -> Plan | None:
        units = inferred_units(self._task, self._sizes, first.solver.name)
        if not (self._may_rescale and differ(units, first.units or Units.given(self._task))):
            return None
        return replace(first, units=units, note="with the variables and functions rescaled to their sizes")

    def _by_way_of_feasibility(self, plan: Plan, reason: str) -> Iterator[Plan]:
        known = [each.verdict for each in self._tried if math.isfinite(each.verdict.violation)]
        nearest = min(known, key=lambda verdict: verdict.violation).x if known else None
        yield replace(plan, start=nearest, only_feasibility=True, note=f"minimised the violation alone, since {reason}")
        if self._tried[-1].is_nearly_feasible(self._task.bounds):
            x = self._tried[-1].claim.x
            dropped = feasibility.dependent_equalities(self._task, x, self._sizes.variables)
            note = "from that point" + ", without the equalities that follow from the others" * bool(dropped.size)
            yield (plan := replace(plan, start=x, dropped=dropped, note=note))
            yield from self._onward(plan, self._tried[-1])

    def _another_method(self, plan: Plan) -> Plan | None:
        task = self._task
        names = ["SLSQP"] * (task.evaluator.n + task.evaluator.m <= LARGEST_FOR_SLSQP) + ["ipopt", "uno", "L-BFGS-B"]
        for other in (SOLVERS[name] for name in names if self._may_switch and not self._options):
            if not (other is plan.solver or other.why_unfit(task) or other.why_missing()):
                units = plan.units and inferred_units(task, self._sizes, other.name)
                return replace(plan, solver=other, units=units, note="with another method")
        return None

    @cached_property
    def _solver(self) -> Solver:
        return self._usual()

    @cached_property
    def _sizes(self) -> Sizes:
        return infer_sizes(self._task, self._task.x0, np.abs(self._task.bounds.clip(self._task.x0)))

    @property
    def _may_rescale(self) -> bool:
        """Not with an option that is in the user's units, and would mean something else in ours."""
        return not any(str(name).lower() in self._solver.options_with_units for name in self._options)

    def _has_been_feasible(self) -> bool:
        return any(each.verdict.is_feasible for each in self._tried)

    # Trying it.

    def _limits(self) -> dict[str, Any]:
        """The user's options that end a long run."""
        known = self._solver.limit_options if self._options else frozenset()
        return {name: value for name, value in self._options.items() if name.lower() in known and value is not None}

    def _iterations_left(self) -> float:
        """Of those that the user allows. A limit in the solver's own options wins over `max_iter`."""
        limits = self._limits()
        if limits and self._tried[-1].claim.status is Status.ITERATION_LIMIT:
            return 0
        counts = (value for name, value in limits.items() if name.lower() in ITERATION_OPTIONS)
        most = min(counts, default=self._task.settings.max_iter)
        return math.inf if most is None else max(most - self._monitor.iterations, 0)

    def _settings_for(self, plan: Plan) -> Settings:
        left, settings, options = self._iterations_left(), self._task.settings, {**self._options, **plan.options}
        if left < math.inf:
            options |= {name: int(left) for name in self._limits() if name.lower() in ITERATION_OPTIONS}
        return replace(settings, max_iter=int(left) if left < math.inf else None, options=options or None)

    def _try(self, plan: Plan) -> Status:
        monitor, task, before = self._monitor, self._task, self._monitor.iterations
        if monitor.attempts:
            logger.debug("attempt %d by %s: %s", len(monitor.attempts) + 1, plan.solver.name, plan.note)
            task = replace(task, settings=self._settings_for(plan))
        if plan.start is not None:
            rows, bounds = (np.zeros(task.evaluator.m), np.zeros(task.x0.size)) if plan.is_warm else (None, None)
            task = replace(task, x0=plan.start, multipliers=rows, bound_multipliers=bounds)
        if plan.hessian is not None:
            task = replace(task, settings=replace(task.settings, hessian=plan.hessian))
        if task.settings.hessian == "gauss-newton":
            task = with_gauss_newton(task)
        run: Callable[[Monitor], Claim] = partial(
            feasibility.least_violation if plan.only_feasibility else drive, plan.solver
        )
        outer = Transform(task) if plan.dropped is None else WithoutRows(task, plan.dropped)
        if plan.units is not None:
            run = partial(
                Monitor.through, transform=Scaling(outer.task, plan.units, plan.solver.restore_report), run=run
            )
        monitor.begin_attempt(plan.solver.name, plan.note)
        claim = monitor.through(outer, run)
        verdict = judge(claim, monitor)
        is_least = (plan.only_feasibility and claim.status is Status.INFEASIBLE) or np.array_equal(
            task.bounds.lb, task.bounds.ub
        )
        if is_least and verdict.status is Status.FAILED and not verdict.is_feasible:
            verdict = verdict._replace(status=Status.INFEASIBLE, message=feasibility.LEAST_VIOLATION)
        elif is_least and (verdict.status in SUCCESSES or verdict.is_feasible):
            optimal = "and locally optimal" if verdict.status in SUCCESSES else "but not optimal"
            verdict = verdict._replace(message=f"The point is feasible {optimal}.")
        self._tried.append(Tried(plan.solver.name, plan.units, plan.dropped, claim, verdict))
        monitor.attempts.append(Attempt(plan.solver.name, plan.note, verdict.status, monitor.iterations - before))
        return verdict.status
