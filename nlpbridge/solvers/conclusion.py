"""Which attempt a solve reports, and at which point."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from nlpbridge.solvers.budget import Budget
from nlpbridge.solvers.kkt_check import Measures
from nlpbridge.solvers.monitor import Monitor
from nlpbridge.solvers.plans import Tried
from nlpbridge.solvers.point import probe
from nlpbridge.solvers.types import SUCCESSES, Claim, Outcome, Status, Tolerances
from nlpbridge.solvers.verdict import Verdict, judge


def conclude(monitor: Monitor, tried: Sequence[Tried]) -> Outcome:
    """The last success, unless the solve was stopped after it; or else the failure that says most."""
    successes = [each for each in tried if each.verdict.status in SUCCESSES]
    if successes and tried[-1].verdict.status is not Status.STOPPED:
        chosen = successes[-1]
        verdict, ended_at = chosen.verdict, None
    else:
        chosen = _most_telling_failure(monitor, tried)
        verdict, ended_at = chosen.verdict, chosen.verdict.point.x
        if verdict.status not in (Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.STOPPED, Status.DIVERGED):
            verdict = _at_the_best_feasible_point(monitor, tried, verdict)
    point, conditions = verdict.point, verdict.conditions
    return monitor.outcome(
        x=point.x,
        fun=point.fun,
        constraints=point.constraints,
        multipliers=conditions.multipliers,
        bound_multipliers=conditions.bound_multipliers,
        status=verdict.status,
        message=verdict.message,
        solver=chosen.plan.solver.name,
        violation=verdict.violation,
        optimality=conditions.optimality,
        raw=chosen.claim.raw,
        sizes=conditions.measures.of_values,
        units=chosen.plan.units,
        dropped=chosen.plan.dropped,
        ended_at=ended_at,
    )


def _most_telling_failure(monitor: Monitor, tried: Sequence[Tried]) -> Tried:
    first, last = tried[0], tried[-1]
    is_cut_short = last.verdict.status is Status.TIME_LIMIT or not Budget(monitor, tried).iterations_left()
    has_concluded = first.verdict.status in (Status.INFEASIBLE, Status.DIVERGED, Status.EVALUATION_ERROR)
    if last.verdict.status is Status.STOPPED or (is_cut_short and not has_concluded):
        return last
    for each in tried:
        if each.plan.only_feasibility and each.verdict.status is Status.INFEASIBLE:
            return each
        if each.verdict.status is Status.DIVERGED and each.verdict.is_feasible:
            return each
    return tried[1] if first.plan.only_feasibility and len(tried) > 1 else first


def _at_the_best_feasible_point(monitor: Monitor, tried: Sequence[Tried], verdict: Verdict) -> Verdict:
    """The failure, moved to the lowest feasible point that any attempt has seen."""
    task, sizes = monitor.task, verdict.conditions.measures.sizes
    refutations = filter(None, (each.verdict.refutation for each in tried))
    seen = monitor.lowest_iterates() + [(refutation.fun, refutation.x) for refutation in refutations]
    bar = verdict.point.fun if verdict.is_feasible else math.inf
    for _, x in sorted((pair for pair in seen if pair[0] < bar), key=lambda pair: pair[0]):
        point = probe(task, task.bounds.clip(x), with_constraints=True)
        if point is not None and Measures(point, sizes).is_feasible(Tolerances().feasibility):
            message = f"{verdict.message} The point returned is the best feasible one that was seen."
            at_best = judge(task, sizes, Claim(point.x, Status.STOPPED, message, None, Tolerances()))
            return replace(at_best, status=Status.FAILED if verdict.status is Status.INFEASIBLE else verdict.status)
    return verdict
