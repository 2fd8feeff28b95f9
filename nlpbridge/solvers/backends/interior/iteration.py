"""The iteration itself (section 2.5), as phases between evaluations, so that it can stop for Python and go on.

begin(s)
while (status := advance(s)) < CONVERGED:
    ...  # do what it asks
"""

from __future__ import annotations

import math

from nlpbridge.linalg import multifrontal, sequence
from nlpbridge.solvers.backends.interior import active_set, line_search, measures, newton_step, start
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import (
    DERIVATIVES,
    VALUES,
    are_finite,
    evaluate_wanted,
    nanoseconds,
    want,
)
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.optimality.typical_matrix import take_typical_pivots

SOLVED_WITHIN, BARRIER_DECAY = 10.0, 0.2  # a barrier is lowered once the error is within this multiple of it
NEARLY, MOST_NEAR_ITERATIONS = 100.0, 15  # a point within this multiple of the tolerance will do, if none gets better
MOST_SHORT_STEPS = 40
FAST_CHANGE = 0.2  # of a fit's objective in one step, as in Fletcher and Xu's hybrid method
LARGEST_VARIABLE = 1e20


def begin(s: SolveState) -> int:
    """Forget any earlier solve, and `advance` from the inputs."""
    for k in range(at.STATUS, at.WORDS):
        s.words[k] = 0
    for row in range(s.m):
        if s.newton.is_equality[row] != (s.lower[s.n + row] == s.upper[s.n + row]):
            s.words[at.STATUS] = at.NEEDS_ANALYSIS
            return at.NEEDS_ANALYSIS
    for k in range(at.SECONDS, at.NUMBERS):
        s.numbers[k] = 0.0
    for k in range(s.n):
        s.slope[k] = 0.0
    for row in range(s.m):
        s.multipliers[row], s.row_scale[row] = 0.0, 1.0
    s.numbers[at.OBJECTIVE_SCALE], s.numbers[at.THRESHOLD] = 1.0, newton_step.FIRST_THRESHOLD
    sequence.forget(s.newton.counts, s.newton.tallies)
    s.words[at.BEGAN_AT] = nanoseconds(s)
    return advance(s)


def advance(s: SolveState) -> int:
    """Go on until Python is needed, or the solve ends. At a pause and at the end, `found` is the latest iterate."""
    s.words[at.RESUMED_AT], status = nanoseconds(s), at.RUNNING
    while status == at.RUNNING:
        status = evaluate_wanted(s)
        if status == at.RUNNING:
            status = _run_phase(s)
    if status >= at.NO_ACCEPTABLE_STEP and measures.is_within(s, NEARLY):
        status = at.NEARLY_CONVERGED
    if status == at.PAUSED or status >= at.CONVERGED:
        measures.export(s, s.found)
    s.words[at.STATUS] = status
    return status


def _run_phase(s: SolveState) -> int:
    phase = s.words[at.PHASE]
    if phase == at.PLACING:
        status = take_typical_pivots(s.newton.typical, s.words[at.SYSTEM], s.lower, s.upper, s.newton.values)
        if status != multifrontal.DONE:
            s.words[at.CULPRIT] = status
            return at.NEEDS_MEMORY
        s.newton.counts[sequence.IN_USE] = sequence.STANDARD
        if s.words[at.IS_WARM] and not s.numbers[at.FIRST_BARRIER]:
            return active_set.place_on_bounds(s)
        return start.place_inside(s, s.start, math.inf)
    if phase == at.STARTING:
        return _start(s)
    if phase == at.ESTIMATING:
        status = newton_step.estimate_multipliers(s)
        return want(s, 0, at.EXAMINING) if status == at.RUNNING else status
    if phase == at.EXAMINING:
        return _examine_active_set(s) if s.words[at.IS_ACTIVE_SET] else _examine(s)
    if phase == at.RETREATING:
        return active_set.turn_to_barrier(s)
    return _step(s) if phase == at.STEPPING else line_search.judge_trial(s)


def _start(s: SolveState) -> int:
    words = s.words
    if not are_finite(s, VALUES | DERIVATIVES):
        return active_set.turn_to_barrier(s) if words[at.IS_ACTIVE_SET] else at.NOT_FINITE
    start.choose_scales(s)
    if not words[at.IS_ACTIVE_SET]:
        start.place_slacks(s)
        s.numbers[at.PENALTY] = line_search.penalty(s, s.entries)
        infeasibility = max(measures.find_residuals(s, s.entries, s.residual), 1.0)
        s.numbers[at.SMALL_INFEASIBILITY], s.numbers[at.MOST_INFEASIBILITY] = 1e-4 * infeasibility, 1e4 * infeasibility
    if words[at.IS_WARM]:
        start.take_multipliers(s, s.start if s.numbers[at.FIRST_BARRIER] else s.best)
        return want(s, 0, at.EXAMINING)
    measures.find_slopes(s)
    return want(s, 0, at.ESTIMATING if s.m else at.EXAMINING)


def _examine(s: SolveState) -> int:
    words = s.words
    if not are_finite(s, DERIVATIVES):
        return at.NOT_FINITE
    before = s.numbers[at.FUN]
    measures.find_slopes(s)
    measures.measure(s)
    if words[at.IS_FIT] and not words[at.IS_WARM]:
        _prefer_gauss_newton(s, before)
    if words[at.IS_RESTART] and not measures.is_within(s, 1.0):
        words[at.IS_RESTART] = 0  # no step led here, so it is not an iteration
        return want(s, 1 << at.HESSIAN, at.STEPPING)
    measures.log_iterate(s)
    words[at.NEAR_RUN] = words[at.NEAR_RUN] + 1 if measures.is_within(s, NEARLY) else 0
    status = _ending(s)
    if status != at.RUNNING:
        return status
    if not _lower_barrier(s) and words[at.TINY_RUN] >= 2:
        return at.TINY_STEPS
    want(s, 1 << at.HESSIAN, at.STEPPING)
    return _pause_if_due(s)


def _prefer_gauss_newton(s: SolveState, before: float) -> None:
    """Leave the constraints' curvature out of a fit's Hessian while the objective still changes fast.

    The multipliers are as large as the residuals. So far from the solution, that curvature misleads as theirs would.
    """
    fun = s.numbers[at.FUN]
    if abs(fun - before) > FAST_CHANGE * min(fun, before):
        for row in range(s.m):
            s.at.weights[row + 1] = 0.0


def _examine_active_set(s: SolveState) -> int:
    if not are_finite(s, VALUES | DERIVATIVES):
        return active_set.turn_to_barrier(s)
    before = s.numbers[at.ERROR]
    active_set.choose_active_limits(s)
    measures.measure(s)
    measures.log_iterate(s)
    status = _ending(s)
    if status != at.RUNNING and status != at.DIVERGING:
        return status
    if status == at.DIVERGING or not active_set.is_promising(s):
        want(s, 0, at.RETREATING)
        return _pause_if_due(s)
    active_set.hold_crossed_bounds(s)
    # A step with the same factors cuts the error by about twice the ratio that the last one did. That may be enough.
    error, is_same = s.numbers[at.ERROR], not (s.words[at.HAS_SWITCHED] or s.words[at.KEEPS_FACTORS])
    s.words[at.KEEPS_FACTORS] = is_same and 4.0 * error * error < before * s.numbers[at.TOLERANCE]
    want(s, 0 if s.words[at.KEEPS_FACTORS] else 1 << at.HESSIAN, at.STEPPING)
    return _pause_if_due(s)


def _ending(s: SolveState) -> int:
    if measures.is_within(s, 1.0):
        return at.CONVERGED
    if s.words[at.NEAR_RUN] >= MOST_NEAR_ITERATIONS:
        return at.NEARLY_CONVERGED
    if s.words[at.ITERATIONS] >= s.words[at.MAX_ITER]:
        return at.OUT_OF_ITERATIONS
    for k in range(s.n):
        if abs(s.entries[k]) > LARGEST_VARIABLE and s.role[k] == at.MOVING:
            return at.DIVERGING
    return at.CREEPING if s.words[at.SHORT_RUN] >= MOST_SHORT_STEPS else at.RUNNING


def _pause_if_due(s: SolveState) -> int:
    words = s.words
    is_late = 1e-9 * float(nanoseconds(s) - words[at.RESUMED_AT]) >= s.numbers[at.PATIENCE]
    return at.PAUSED if is_late or words[at.WAITING] >= words[at.PAUSE_EVERY] else at.RUNNING


def _lower_barrier(s: SolveState) -> int:
    """For as long as its problem is solved. Returns whether it was lowered."""
    numbers, before = s.numbers, s.numbers[at.BARRIER]
    least = min(numbers[at.TOLERANCE], measures.MOST_UNSCALED_ERROR * numbers[at.OBJECTIVE_SCALE])
    least, barrier = least / (SOLVED_WITHIN + 1.0), before
    while barrier > least and (s.words[at.TINY_RUN] >= 2 or measures.error_at(s, barrier) <= SOLVED_WITHIN * barrier):
        barrier = max(least, barrier * min(BARRIER_DECAY, math.sqrt(barrier)))
        s.words[at.FILTER_COUNT] = s.words[at.TINY_RUN] = 0
    numbers[at.BARRIER] = barrier
    return barrier < before


def _step(s: SolveState) -> int:
    """After NEEDS_MEMORY this runs again, and finds the matrix and the shifts as they were."""
    words = s.words
    if words[at.KEEPS_FACTORS]:
        status = at.RUNNING if newton_step.solve(s, s.residual, s.step) else at.NO_DIRECTION
    elif not are_finite(s, 1 << at.HESSIAN):
        status = at.NOT_FINITE
    else:
        if not words[at.IS_ASSEMBLED]:
            newton_step.assemble(s)
            newton_step.differentiate_barrier(s)
            newton_step.reset_shifts(s)
        status = newton_step.find_step(s)
        words[at.IS_ASSEMBLED] = status == at.NEEDS_MEMORY
    if status == at.RUNNING:
        return active_set.take_full_step(s) if words[at.IS_ACTIVE_SET] else line_search.begin_search(s)
    return active_set.turn_to_barrier(s) if words[at.IS_ACTIVE_SET] and status != at.NEEDS_MEMORY else status
