"""A solve as a sequence of attempts, which ends at the first success. docs/solvers.md gives their order."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nlpbridge.nlp import Vector
from nlpbridge.solvers import redundancy
from nlpbridge.solvers.budget import Budget
from nlpbridge.solvers.conclusion import conclude
from nlpbridge.solvers.monitor import Monitor
from nlpbridge.solvers.plans import Plan, Tried
from nlpbridge.solvers.rescaling import GRADIENT, first_units, own_units
from nlpbridge.solvers.sizes import Sizes, infer_sizes
from nlpbridge.solvers.table import SOLVERS, Solver
from nlpbridge.solvers.transforms import Scaling, Transform, WithoutRows
from nlpbridge.solvers.types import SUCCESSES, Attempt, Outcome, Status, Task, Units
from nlpbridge.solvers.verdict import Verdict, judge

logger = logging.getLogger(__name__)

MOST_CONTINUATIONS = 4
WORTH_RESCALING = 100.0  # sizes that lie closer together than this are not worth another attempt, rescaled
STEEPEST_FOR_IPOPT = 1e8  # it scales such a gradient down itself, and still holds it to an absolute tolerance
WORTH_SHARPENING = 1e8  # how far the objective's unit must fall for a solution to be solved again
LARGEST_FOR_SLSQP = 500  # variables and rows: it is dense


class Attempts:
    """`may_switch` allows solvers other than the first."""

    def __init__(self, monitor: Monitor, solver: Solver, may_switch: bool) -> None:
        self._monitor, self._task, self._solver, self._may_switch = monitor, monitor.task, solver, may_switch
        self._options = dict(self._task.settings.options or {})
        # Such options are in the user's units, and would mean something else in ours.
        self._may_rescale = solver.options_with_units.isdisjoint(str(name).lower() for name in self._options)
        self._steepest = STEEPEST_FOR_IPOPT if solver.name == "ipopt" else GRADIENT
        self._tried: list[Tried] = []

    def run(self) -> Outcome:
        self._sizes, units = self._sizes_and_units()
        task = replace(self._task, row_sizes=self._sizes.rows)
        note = "as given" if units is None else "with the variables and functions rescaled to their sizes"
        for plan in self._plans(Plan(self._solver, note, task, units)):
            status = self._try(plan).status
            if status in SUCCESSES or not self._budget.may_go_on():
                break
        self._sharpen()
        return conclude(self._monitor, self._tried)

    @property
    def _budget(self) -> Budget:
        return Budget(self._monitor, self._tried)

    def _sharpen(self) -> None:
        """An objective that was scaled down for a steep start seems flat too soon. So go on in smaller units."""
        for _ in range(MOST_CONTINUATIONS):
            plan, verdict = self._tried[-1].plan, self._tried[-1].verdict
            if plan.units is None or plan.units.objective <= 1 or self._task.scales.objective:
                return
            if not (verdict.status in SUCCESSES and self._may_rescale and self._budget.may_go_on()):
                return
            units = self._units_at(verdict.point.x, plan)
            if units.objective * WORTH_SHARPENING > plan.units.objective or plan.only_feasibility:
                return
            note = "from that solution, rescaled to the far smaller sizes there"
            self._try(replace(plan, task=self._from(plan.task, verdict.point.x), units=units, note=note))

    def _units_at(self, x: Vector, plan: Plan) -> Units:
        """The point's own, though a variable at zero keeps a part of its earlier size."""
        earlier = self._sizes.least if plan.units is None else np.minimum(self._sizes.least, plan.units.variables)
        return own_units(self._task, infer_sizes(self._task, x, np.maximum(np.abs(x), 1e-3 * earlier)), self._steepest)

    def _sizes_and_units(self) -> tuple[Sizes, Units | None]:
        """A warm start says little of sizes, as entries at their bounds are tiny, so it keeps the earlier ones."""
        task, kept = self._task, self._task.kept.get(Sizes)
        key = task.bounds.cl.size, self._steepest, self._may_rescale
        if task.multipliers is not None and kept is not None and kept[0] == key:
            return kept[1]
        magnitudes = np.abs(task.bounds.clip(task.x0))
        if task.scales.declared_start is not None and task.scales.declared_start is not task.x0:
            magnitudes = np.maximum(magnitudes, np.abs(task.bounds.clip(task.scales.declared_start)))
        sizes = infer_sizes(task, task.x0, magnitudes)
        found = sizes, first_units(task, sizes, self._steepest, self._may_rescale)
        task.kept[Sizes] = key, found
        return found

    # What to try.

    def _plans(self, first: Plan) -> Iterator[Plan]:
        if first.solver.constraints and redundancy.is_overdetermined(first.task):
            yield from self._with_independent_rows(first, "there are more equalities than variables")
            return
        yield from self._and_onward(first)
        if not self._monitor.iterates:  # the start itself is at fault
            return
        for plan in self._remedies(first, self._tried[0]):
            if self._budget.has_given_up():
                return
            if plan.only_feasibility:
                yield from self._with_independent_rows(first, plan.note)
            else:
                yield from self._and_onward(plan)

    def _and_onward(self, plan: Plan) -> Iterator[Plan]:
        """The plan, and then continuations from wherever it stopped short."""
        yield plan
        for _ in range(MOST_CONTINUATIONS):
            last = self._tried[-1]
            verdict, refutation = last.verdict, last.verdict.refutation
            stopped_short = last.claim.status in SUCCESSES and verdict.status in (Status.FAILED, Status.INFEASIBLE)
            if verdict.status is Status.DIVERGED:
                return
            if refutation is None and not (stopped_short and self._may_rescale and self._has_moved_on(last)):
                return
            x = verdict.point.x if refutation is None else refutation.x
            units, note = plan.units, "from the last point, which was not accurate enough"
            if refutation is not None:
                note = f"from a lower point, since the last one was {refutation.reason}"
            if self._may_rescale and not (refutation is not None and refutation.is_saddle):
                units = self._units_at(x, plan)
                note += ", rescaled to the sizes there"
            plan = replace(plan, task=self._from(plan.task, x), units=units, note=note)
            yield plan

    def _has_moved_on(self, last: Tried) -> bool:
        """Whether a continuation would differ from the attempt before it."""
        if last.plan.task.x0 is self._task.x0:
            return True
        return bool(np.any(np.abs(last.claim.x - last.plan.task.x0) > 0.5 * np.abs(last.plan.task.x0)))

    def _remedies(self, first: Plan, tried: Tried) -> Iterator[Plan]:
        """Other ways from the same start, the most promising first."""
        status, sizes = tried.verdict.status, self._sizes
        if self._may_rescale and first.units is not None and not self._task.scales.are_given:
            yield replace(first, units=None, note="without rescaling")
        elif self._may_rescale and first.units is None and status is not Status.DIVERGED:
            everything = np.concatenate([sizes.variables, sizes.rows[sizes.rows > 0], [1.0]])
            if everything.max() > WORTH_RESCALING * everything.min():
                note = "with the variables and functions rescaled to their sizes"
                yield replace(first, units=own_units(self._task, sizes, self._steepest), note=note)
        if any(each.verdict.status is Status.DIVERGED and each.verdict.is_feasible for each in self._tried):
            return
        if redundancy.dependent_equalities(self._task, sizes, self._task.bounds.clip(self._task.x0)).size:
            yield replace(first, only_feasibility=True, note="the equalities are linearly dependent")
        elif status is Status.FAILED and self._budget.seems_infeasible():
            yield replace(first, only_feasibility=True, note="no feasible point had been found")
        settings = [
            replace(first, options=options, note=note)
            for note, options in first.solver.remedies(tried.claim)
            if not any(str(name).lower() in options for name in self._options)
        ]
        others = []
        if self._may_switch and not self._options:
            evaluator = self._task.evaluator
            names = ["SLSQP"] * (evaluator.n + evaluator.m <= LARGEST_FOR_SLSQP) + ["ipopt", "uno", "L-BFGS-B"]
            fit = (SOLVERS[name] for name in names if name != first.solver.name)
            usable = (solver for solver in fit if solver.why_unfit(self._task) is None and not solver.why_missing())
            others = [replace(first, solver=solver, note="with another method") for solver in usable][:1]
        yield from (plan for plan in settings if "linear_solver" in plan.options)
        yield from others
        yield from (plan for plan in settings if "linear_solver" not in plan.options)

    def _with_independent_rows(self, plan: Plan, reason: str) -> Iterator[Plan]:
        yield replace(plan, only_feasibility=True, note=f"minimised the violation alone, since {reason}")
        verdict = self._tried[-1].verdict
        if verdict.status is Status.EVALUATION_ERROR or not self._tried[-1].is_nearly_feasible:
            return
        dropped = redundancy.dependent_equalities(self._task, self._sizes, verdict.point.x)
        note = "from that point" + ", without the equalities that follow from the others" * bool(dropped.size)
        yield from self._and_onward(
            replace(plan, task=self._from(plan.task, verdict.point.x), dropped=dropped, note=note)
        )

    @staticmethod
    def _from(task: Task, x: Vector) -> Task:
        return replace(task, x0=x, multipliers=None, bound_multipliers=None)

    # Trying it.

    def _try(self, plan: Plan) -> Verdict:
        monitor, task, before = self._monitor, plan.task, self._monitor.iterations
        if self._tried:
            logger.debug("attempt %d by %s: %s", len(self._tried) + 1, plan.solver.name, plan.note)
            task = replace(task, settings=self._budget.settings_for(plan))
        run = redundancy.least_violation if plan.only_feasibility else plan.solver.run
        outer = Transform(task) if plan.dropped is None else WithoutRows(task, plan.dropped)
        if plan.units is not None:
            restore_report = (lambda raw, *_: raw) if plan.only_feasibility else plan.solver.restore_report
            run = partial(Monitor.through, transform=Scaling(outer.task, plan.units, restore_report), run=run)
        monitor.begin_attempt(plan.solver.name, plan.note)
        claim = monitor.through(outer, run)
        monitor.begin("verdict")
        verdict = judge(self._task, self._sizes, claim, monitor.fun_at_start)
        if plan.only_feasibility and verdict.status in SUCCESSES:
            verdict = replace(verdict, message="The point is feasible and locally optimal.")
        elif plan.only_feasibility and verdict.is_feasible and claim.status is Status.INFEASIBLE:
            verdict = replace(verdict, status=Status.FAILED, message="The point is feasible, but not optimal.")
        elif plan.only_feasibility and verdict.status is Status.INFEASIBLE:
            verdict = replace(verdict, message=claim.message)
        self._tried.append(Tried(plan, claim, verdict, monitor.iterations - before))
        monitor.attempts.append(Attempt(plan.solver.name, plan.note, verdict.status, self._tried[-1].nit))
        return verdict
