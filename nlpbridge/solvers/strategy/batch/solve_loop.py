"""For one item after another: its params, our iteration, and the certificate. These are native routines.

They do what a solve with our own solver does, up to its first doubt. Such an item is passed over.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Flags, Floats, call_address, record_at
from nlpbridge.linalg import sequence
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.optimality import equations
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.equations import Equations
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.dense_qp import DenseQp, find_start
from nlpbridge.solvers.strategy.batch.items import Items, fetch
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.verdict.runaways import GROWN

# Positions in an item's figures.
VIOLATION, OPTIMALITY, ERROR, FACTORISATIONS, SEARCHES, LOG_START, LOGGED, HAD_DENSE_START = range(8)
ITERATION_SECONDS, VERDICT_SECONDS = 8, 9
CALLS, SECONDS, FIGURES = 10, 15, 20  # five of each, for `nlp.FUNCTIONS`


class Points(NamedTuple):
    """Each array has a row for each item. `Equations` and `Steps` say what they are."""

    fun: Floats
    values: Floats
    forces: Floats
    terms: Floats
    sides: Floats


class Found(NamedTuple):
    """An item's rows mean nothing unless it is solved."""

    is_solved: Flags
    figures: Floats
    claimed_x: Floats  # the iteration's own point and multipliers
    claimed_forces: Floats
    certified: Points
    # For a Layer: each point after the further steps that `sensitivity.optimum.Optimum` takes, if it is still clean
    # and has no singular bound.
    refines: int
    is_refined: Flags
    refined: Points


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
    iterating, status = _seconds(lane), _certify(lane, work.most_violation, s, steps)
    seconds, first = _seconds(lane), item * FIGURES
    if status == loops.FINISHED and steps.words[loops.IS_CLEAN] and seconds < work.most_seconds:
        _store_point(found.certified, item, steps)
        _store_report(lane, found, item, s, steps)
        found.figures[first + ITERATION_SECONDS] = iterating
        found.figures[first + VERDICT_SECONDS] = max(seconds - iterating, 0.0)
        found.is_solved[item] = 1
        status = _refine(lane, found, item, steps) if found.refines else status
    if status != loops.FINISHED and status != loops.EVALUATE:
        lane.words[ln.SHORTAGE] = status
        return ln.SYSTEM_NEEDS_MEMORY
    return ln.GOING_ON


def _iterate(lane: LaneRecord, work: Solving, item: int, s: SolveState) -> int:
    """Returns the iteration's status, or RUNNING if it has not begun or is to go on in the next round."""
    is_resumed, lane.words[ln.IS_UNDER_WAY] = lane.words[ln.IS_UNDER_WAY], 0
    if not (ln.take_params(lane, work.items, item) and (is_resumed or _load(lane, s, work.items, item))):
        return at.RUNNING
    status = call_address(work.advance_iteration if is_resumed else work.begin_iteration, s)
    while status == at.PAUSED and _seconds(lane) < work.most_seconds:
        s.words[at.WAITING] = 0
        if ln.now(lane) >= lane.words[ln.DEADLINE]:
            lane.words[ln.IS_UNDER_WAY] = 1
            return at.RUNNING
        status = call_address(work.advance_iteration, s)
    return status


def _seconds(lane: LaneRecord) -> float:
    return 1e-9 * float(max(ln.now(lane) - record_at(SolveState, lane.state).words[at.BEGAN_AT], 0))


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
    s.words[at.IS_WARM] = items.is_warm or (lane.words[ln.DENSE_QP] and _start_densely(lane, s, steps.kkt.e))
    return free >= max(equalities, 1)


def _start_densely(lane: LaneRecord, s: SolveState, e: Equations) -> int:
    for k in range(e.size):
        e.values[k], e.forces[k] = min(max(s.start.x[k], s.lower[k]), s.upper[k]) if k < e.n else 0.0, 0.0
    return ln.evaluate(lane, e) and find_start(record_at(DenseQp, lane.words[ln.DENSE_QP]), s, e)


def _certify(lane: LaneRecord, most_violation: float, s: SolveState, steps: Steps) -> int:
    """As `Newton.run`."""
    e, status = steps.kkt.e, loops.FINISHED
    steps.numbers[loops.MOST_VIOLATION] = most_violation
    for may_not_guess in range(2):
        for k in range(e.size):
            e.lower[k], e.upper[k] = s.lower[k], s.upper[k]
            if k < s.n:
                e.values[k] = s.found.x[k]
            else:
                e.forces[k] = s.found.multipliers[k - s.n]
        status = _take_steps(lane, steps, 0, may_not_guess)
        is_certified = steps.words[loops.HAS_BEST] and steps.numbers[loops.BEST_ERROR] <= 1.0
        if status != loops.FINISHED or is_certified or not steps.words[loops.HAS_GUESSED]:
            break
    return status


def _take_steps(lane: LaneRecord, steps: Steps, is_thorough: int, may_not_guess: int) -> int:
    """From the equations' point. Returns as `newton_loops.advance` does, with EVALUATE if a guard has failed."""
    for k in range(loops.WORDS):
        steps.words[k] = 0
    steps.words[loops.FACTORISATIONS] = loops.MOST_STEPS if is_thorough else lane.factorisations
    steps.words[loops.IS_THOROUGH], steps.words[loops.MAY_NOT_GUESS] = is_thorough, may_not_guess
    status = loops.EVALUATE
    while status == loops.EVALUATE and ln.evaluate(lane, steps.kkt.e):
        status = call_address(lane.advance_steps, steps)
    return status


def _refine(lane: LaneRecord, found: Found, item: int, steps: Steps) -> int:
    """Near a pole, the last digits of a point decide its derivative. A quadratic problem has none."""
    error, status = steps.kkt.e.figures[equations.STRICT_ERROR], loops.FINISHED
    if _has_singular_bound(steps):
        return status
    if not error <= (1.0 if lane.is_quadratic else loops.EXACT / 100.0):
        status = _take_steps(lane, steps, 1, 1)
    if status == loops.FINISHED and steps.words[loops.IS_CLEAN] and not _has_singular_bound(steps):
        _store_point(found.refined, item, steps)
        found.is_refined[item] = 1
    return status


def _has_singular_bound(steps: Steps) -> int:
    count = 0
    for k in range(steps.kkt.e.n):
        count += steps.singular[k] == steps.singular[k]
    return count


def _store_point(points: Points, item: int, steps: Steps) -> None:
    e, first = steps.kkt.e, item * steps.kkt.e.size
    points.fun[item] = e.figures[equations.FUN]
    for k in range(e.size):
        points.values[first + k], points.forces[first + k] = e.values[k], steps.best.forces[k]
        points.terms[first + k], points.sides[first + k] = e.terms[k], steps.sides[k]


def _store_report(lane: LaneRecord, found: Found, item: int, s: SolveState, steps: Steps) -> None:
    figures, first, size = found.figures, item * FIGURES, s.n + s.m
    for k in range(s.n):
        found.claimed_x[item * s.n + k], found.claimed_forces[item * size + k] = (
            s.found.x[k],
            s.found.bound_multipliers[k],
        )
    for row in range(s.m):
        found.claimed_forces[item * size + s.n + row] = s.found.multipliers[row]
    figures[first + ERROR] = s.numbers[at.ERROR]
    figures[first + HAD_DENSE_START] = float(lane.words[ln.DENSE_QP] and s.words[at.IS_WARM])
    figures[first + VIOLATION] = steps.numbers[loops.VIOLATION]
    figures[first + OPTIMALITY] = steps.numbers[loops.OPTIMALITY]
    figures[first + FACTORISATIONS] = float(s.words[at.FACTORISATIONS])
    figures[first + SEARCHES] = float(s.newton.counts[sequence.SEARCHES])
    for k in range(SECONDS - CALLS):
        figures[first + CALLS + k] = float(s.words[at.CALLS + k])
        figures[first + SECONDS + k] = s.numbers[at.SECONDS + k]
    used, logged = lane.words[ln.LOG_USED], s.words[at.LOGGED]
    figures[first + LOG_START], figures[first + LOGGED] = float(used), float(logged)
    for k in range(logged * at.LOG_COLUMNS):
        lane.log[used + k] = s.log[k]
    lane.words[ln.LOG_USED] += logged * at.LOG_COLUMNS
