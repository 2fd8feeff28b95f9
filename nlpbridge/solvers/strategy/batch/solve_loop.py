"""For one item after another: its params, our iteration, and the certificate. These are native routines.

They do what a solve with our own solver does, up to its first doubt. Such an item is passed over.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import call_address, record_at
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.equations import Equations
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.certificate import certify, refine
from nlpbridge.solvers.strategy.batch.dense_qp import DenseQp, find_start
from nlpbridge.solvers.strategy.batch.found import FIGURES, ITERATION_SECONDS, VERDICT_SECONDS, Found, store_answer
from nlpbridge.solvers.strategy.batch.items import Items, fetch
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.verdict.runaways import GROWN


class Solving(NamedTuple):
    items: Items
    found: Found
    most_seconds: float  # for one item
    most_violation: float
    begin_iteration: int  # the addresses of `iteration.begin` and `advance`
    advance_iteration: int


def solve_items(lane: LaneRecord, work: Solving) -> int:
    words = lane.words
    while words[ln.NEXT] < words[ln.END] and words[ln.LOG_USED] + at.LOG_ROWS * at.LOG_COLUMNS <= ln.LOG_SIZE:
        answer = _solve(lane, work, words[ln.NEXT])
        if answer != ln.GOING_ON or words[ln.IS_UNDER_WAY]:
            return answer
        words[ln.NEXT] += 1
        if ln.now(lane) >= words[ln.DEADLINE]:
            break
    return ln.GOING_ON


def _solve(lane: LaneRecord, work: Solving, item: int) -> int:
    s, steps, found = record_at(SolveState, lane.state), record_at(Steps, lane.steps), work.found
    status = _iterate(lane, work, item, s)
    if status != at.CONVERGED or s.words[at.LOGGED] > at.LOG_ROWS:
        return ln.ITERATION_NEEDS_MEMORY if status == at.NEEDS_MEMORY else ln.GOING_ON
    iterating, status = _seconds(lane), certify(lane, work.most_violation, s, steps)
    seconds, first = _seconds(lane), item * FIGURES
    if status == loops.FINISHED and steps.words[loops.IS_CLEAN] and seconds < work.most_seconds:
        store_answer(lane, found, item, s, steps)
        found.figures[first + ITERATION_SECONDS] = iterating
        found.figures[first + VERDICT_SECONDS] = max(seconds - iterating, 0.0)
        status = refine(lane, found.refined, item, steps) if found.refined.is_wanted else status
    if status != loops.FINISHED and status != loops.EVALUATE:
        lane.words[ln.SHORTAGE] = status
        return ln.SYSTEM_NEEDS_MEMORY
    return ln.GOING_ON


def _iterate(lane: LaneRecord, work: Solving, item: int, s: SolveState) -> int:
    """Returns the iteration's status, or RUNNING if it has not begun or is to go on in the next round."""
    is_resumed, lane.words[ln.IS_UNDER_WAY] = lane.words[ln.IS_UNDER_WAY], 0
    if not is_resumed:
        lane.words[ln.BEGAN_AT] = ln.now(lane)
    if not (ln.take_params(lane, work.items, item) and (is_resumed or _load(lane, s, work.items, item))):
        return at.RUNNING
    status = call_address(work.advance_iteration, s) if is_resumed else _begin(lane, work, item, s)
    while status == at.PAUSED and _seconds(lane) < work.most_seconds:
        s.words[at.WAITING] = 0
        if ln.now(lane) >= lane.words[ln.DEADLINE]:
            lane.words[ln.IS_UNDER_WAY] = 1
            return at.RUNNING
        status = call_address(work.advance_iteration, s)
    return status


def _seconds(lane: LaneRecord) -> float:
    return 1e-9 * float(max(ln.now(lane) - lane.words[ln.BEGAN_AT], 0))


def _load(lane: LaneRecord, s: SolveState, items: Items, item: int) -> int:
    """Returns whether there are enough free variables. If not, a solve begins in another way."""
    fetch(items.x0, item, s.start.x)
    fetch(items.lower, item, s.lower)
    fetch(items.upper, item, s.upper)
    if items.is_warm:
        fetch(items.multipliers, item, s.start.multipliers)
        fetch(items.bound_multipliers, item, s.start.bound_multipliers)
    steps, free, equalities, largest = record_at(Steps, lane.steps), 0, 0, 1.0
    for k in range(s.n):
        free, largest = free + (s.lower[k] < s.upper[k]), max(largest, abs(s.start.x[k]))
    for k in range(s.n, s.n + s.m):
        equalities += s.lower[k] == s.upper[k]
    steps.numbers[loops.FARTHEST] = GROWN * largest
    s.words[at.IS_WARM] = items.is_warm
    return free >= max(equalities, 1)


def _begin(lane: LaneRecord, work: Solving, item: int, s: SolveState) -> int:
    """A dense start counts only if it needs no iteration. A constant Hessian allows kinks, as in x² - |x|."""
    if lane.words[ln.DENSE_QP] and _start_densely(lane, s, record_at(Steps, lane.steps).kkt.e):
        most, s.words[at.MAX_ITER], s.words[at.IS_WARM] = s.words[at.MAX_ITER], 0, 1
        status = call_address(work.begin_iteration, s)
        s.words[at.MAX_ITER] = most
        if status == at.CONVERGED:
            return status
        fetch(work.items.x0, item, s.start.x)
        s.words[at.IS_WARM] = 0
    return call_address(work.begin_iteration, s)


def _start_densely(lane: LaneRecord, s: SolveState, e: Equations) -> int:
    for k in range(e.size):
        e.values[k], e.forces[k] = min(max(s.start.x[k], s.lower[k]), s.upper[k]) if k < e.n else 0.0, 0.0
    return ln.evaluate(lane, e) and find_start(record_at(DenseQp, lane.words[ln.DENSE_QP]), s, e)
