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
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.items import Items, fetch
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.verdict.runaways import GROWN

# Positions in an item's figures.
FUN, VIOLATION, OPTIMALITY, ERROR, FACTORISATIONS, SEARCHES, LOG_START, LOGGED = range(8)
ITERATION_SECONDS, VERDICT_SECONDS = 8, 9
CALLS, SECONDS, FIGURES = 10, 15, 20  # five of each, for `nlp.FUNCTIONS`


class Found(NamedTuple):
    """Each array has a row for each item, which means nothing unless that is solved. See `Equations` and `Steps`."""

    is_solved: Flags
    is_exact: Flags  # whether `Optimum` has nothing to add: even the strict error is rounding, and no bound is singular
    figures: Floats
    values: Floats
    forces: Floats
    terms: Floats
    sides: Floats
    claimed_x: Floats  # the iteration's own point and multipliers
    claimed_forces: Floats


class Solving(NamedTuple):
    items: Items
    found: Found
    most_seconds: float  # for one item
    most_violation: float
    begin_iteration: int  # from here on, the addresses of routines
    advance_iteration: int
    advance_steps: int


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
    s, is_resumed = record_at(SolveState, lane.state), lane.words[ln.IS_UNDER_WAY]
    if not (ln.take_params(lane, work.items, item) and (is_resumed or _load(s, work.items, item))):
        return ln.GOING_ON
    lane.words[ln.IS_UNDER_WAY] = 0
    status = call_address(work.advance_iteration if is_resumed else work.begin_iteration, s)
    while status == at.PAUSED and _seconds(lane) < work.most_seconds:
        s.words[at.WAITING] = 0
        if ln.now(lane) >= lane.words[ln.DEADLINE]:
            lane.words[ln.IS_UNDER_WAY] = 1
            return ln.GOING_ON
        status = call_address(work.advance_iteration, s)
    if status != at.CONVERGED or s.words[at.LOGGED] > at.LOG_ROWS:
        return ln.ITERATION_NEEDS_MEMORY if status == at.NEEDS_MEMORY else ln.GOING_ON
    iterating, steps = _seconds(lane), record_at(Steps, lane.steps)
    status = _certify(lane, work, s, steps, 0)
    is_certified = steps.words[loops.HAS_BEST] and steps.numbers[loops.BEST_ERROR] <= 1.0
    if status == loops.FINISHED and steps.words[loops.HAS_GUESSED] and not is_certified:
        status = _certify(lane, work, s, steps, 1)
    if status != loops.FINISHED and status != loops.EVALUATE:
        lane.words[ln.SHORTAGE] = status
        return ln.SYSTEM_NEEDS_MEMORY
    seconds = _seconds(lane)
    if status == loops.FINISHED and steps.words[loops.IS_CLEAN] and seconds < work.most_seconds:
        _store_point(work.found, item, s, steps)
        _store_report(lane, work.found.figures, item * FIGURES, s, steps)
        work.found.figures[item * FIGURES + ITERATION_SECONDS] = iterating
        work.found.figures[item * FIGURES + VERDICT_SECONDS] = max(seconds - iterating, 0.0)
        work.found.is_solved[item] = 1
    return ln.GOING_ON


def _seconds(lane: LaneRecord) -> float:
    return 1e-9 * float(max(ln.now(lane) - record_at(SolveState, lane.state).words[at.BEGAN_AT], 0))


def _load(s: SolveState, items: Items, item: int) -> int:
    """Returns whether there are enough free variables. If not, a solve begins in another way."""
    fetch(items.x0, item, s.start.x)
    fetch(items.lower, item, s.lower)
    fetch(items.upper, item, s.upper)
    s.words[at.IS_WARM] = items.is_warm
    if items.is_warm:
        fetch(items.multipliers, item, s.start.multipliers)
        fetch(items.bound_multipliers, item, s.start.bound_multipliers)
    free, equalities = 0, 0
    for k in range(s.n + s.m):
        free += k < s.n and s.lower[k] < s.upper[k]
        equalities += k >= s.n and s.lower[k] == s.upper[k]
    return free >= max(equalities, 1)


def _certify(lane: LaneRecord, work: Solving, s: SolveState, steps: Steps, may_not_guess: int) -> int:
    """One pass of `Newton.run`. Returns EVALUATE if a guard has failed."""
    e, largest = steps.kkt.e, 1.0
    for k in range(e.size):
        e.lower[k], e.upper[k] = s.lower[k], s.upper[k]
        if k < s.n:
            e.values[k], largest = s.found.x[k], max(largest, abs(s.start.x[k]))
        else:
            e.forces[k] = s.found.multipliers[k - s.n]
    for k in range(loops.WORDS):
        steps.words[k] = 0
    steps.words[loops.FACTORISATIONS], steps.words[loops.MAY_NOT_GUESS] = lane.factorisations, may_not_guess
    steps.numbers[loops.FARTHEST], steps.numbers[loops.MOST_VIOLATION] = GROWN * largest, work.most_violation
    status = loops.EVALUATE
    while status == loops.EVALUATE and ln.evaluate(lane, e):
        status = call_address(work.advance_steps, steps)
    return status


def _store_point(found: Found, item: int, s: SolveState, steps: Steps) -> None:
    e, first = steps.kkt.e, item * steps.kkt.e.size
    is_exact = e.figures[equations.STRICT_ERROR] <= 1.0
    for k in range(e.size):
        found.values[first + k], found.forces[first + k] = e.values[k], steps.best.forces[k]
        found.terms[first + k], found.sides[first + k] = e.terms[k], steps.sides[k]
        found.claimed_forces[first + k] = s.found.bound_multipliers[k] if k < s.n else s.found.multipliers[k - s.n]
    for k in range(s.n):
        found.claimed_x[item * s.n + k] = s.found.x[k]
        is_exact &= steps.singular[k] != steps.singular[k]
    found.is_exact[item] = is_exact


def _store_report(lane: LaneRecord, figures: Floats, first: int, s: SolveState, steps: Steps) -> None:
    figures[first + FUN], figures[first + ERROR] = steps.kkt.e.figures[equations.FUN], s.numbers[at.ERROR]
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
