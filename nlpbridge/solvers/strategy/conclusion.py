"""Which attempt a solve reports, and at which point."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nlpbridge.nlp import Bounds, Indices
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.strategy.driver import judge
from nlpbridge.solvers.task.types import CUT_SHORT, SUCCESSES, Claim, Outcome, Status, Tolerances, Units
from nlpbridge.solvers.verdict.findings import Verdict
from nlpbridge.solvers.verdict.verdict import Trial

NEARLY_FEASIBLE = 1e-3


@dataclass(slots=True)
class Tried:
    """What came of an attempt."""

    solver: str
    units: Units | None
    dropped: Indices | None
    claim: Claim
    verdict: Verdict

    def is_nearly_feasible(self, bounds: Bounds) -> bool:
        verdict = self.verdict
        violations = np.maximum(bounds.cl - verdict.constraints, verdict.constraints - bounds.cu)
        return verdict.is_feasible or bool(np.all(violations <= NEARLY_FEASIBLE * verdict.magnitudes[verdict.x.size :]))


def conclude(monitor: Monitor, tried: Sequence[Tried], is_cut_short: bool) -> Outcome:
    """The last attempt if it succeeded, or else the failure that says most."""
    chosen = tried[-1] if tried[-1].verdict.status in SUCCESSES else _most_telling_failure(tried, is_cut_short)
    verdict = chosen.verdict
    if verdict.status not in (*SUCCESSES, *CUT_SHORT, Status.DIVERGED):
        verdict = _at_the_best_feasible_point(monitor, tried, verdict)
    return monitor.outcome(
        x=verdict.x,
        fun=verdict.fun,
        constraints=verdict.constraints,
        multipliers=verdict.multipliers,
        bound_multipliers=verdict.bound_multipliers,
        status=verdict.status,
        message=verdict.message,
        solver=chosen.solver,
        violation=verdict.violation,
        optimality=verdict.optimality,
        raw=next((each.claim.raw for each in (chosen, *tried) if each.claim.raw is not None), None),
        doubt=verdict.doubt,
        magnitudes=verdict.magnitudes,
        units=chosen.units,
        dropped=chosen.dropped,
        ended_at=None if verdict.status in SUCCESSES else chosen.verdict.x,
    )


def _most_telling_failure(tried: Sequence[Tried], is_cut_short: bool) -> Tried:
    """Evidence of an unbounded or infeasible problem outlasts a limit, but not the user's wish to stop."""
    if tried[-1].verdict.status is Status.STOPPED:
        return tried[-1]
    has_been_feasible = any(each.verdict.is_feasible for each in tried)
    for each in reversed(tried):
        if each.verdict.status is Status.DIVERGED or (
            each.verdict.status is Status.INFEASIBLE and not has_been_feasible
        ):
            return each
    if is_cut_short and tried[0].verdict.status is not Status.EVALUATION_ERROR:
        return tried[-1]
    return next((each for each in tried if each.claim.raw is not None), tried[0])


def _at_the_best_feasible_point(monitor: Monitor, tried: Sequence[Tried], verdict: Verdict) -> Verdict:
    """The failure, moved to the lowest feasible point that any attempt has seen."""
    refutations = filter(None, (each.verdict.refutation for each in tried))
    seen = monitor.lowest_iterates() + [(refutation.fun, refutation.x) for refutation in refutations]
    bar = verdict.fun if verdict.is_feasible else math.inf
    status = Status.FAILED if verdict.status is Status.INFEASIBLE else verdict.status
    message = f"{verdict.message} The point returned is the best feasible one that was seen."
    for _, x in sorted((pair for pair in seen if pair[0] < bar), key=lambda pair: pair[0]):
        claim = Claim(monitor.task.bounds.clip(x), Status.STOPPED, message, None, Tolerances())
        if Trial(monitor.task, claim, lambda: None, monitor.check_clock).as_claimed(status, message).is_feasible:
            return judge(claim, monitor)._replace(status=status, message=message)
    return verdict
