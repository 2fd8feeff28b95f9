"""The native integrator: it chooses the steps of either method, for plain PyTorch and for compiled problems alike.

Lengths come from a fixed ladder, so a small change in the operands nearly always leaves every step as it was. The
derivative for the steps taken is then the derivative of the function that a solver sees, and it converges to rounding.
"""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.subset import Floats
from nlpbridge.loops.ode.integrator import explicit, implicit, jumps, landmarks, probe, tolerances
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.workspace import OdeWorkspace, fill, hold, is_finite, record, span

RUNG = 2**-0.25  # the ratio of neighbouring lengths
# None of these lies on a rung, where rounding would decide between two lengths.
FIRST_STEP, MOST_GROWTH, GROWTH_AFTER_REJECTION, MOST_SHRINKING, AFTER_NO_RESULT = 0.13, 7.7, 1.05, 0.1, 0.3
SAFETY = 0.9
EASY_CONTRACTION = 0.1  # Newton's method contracts more slowly on a longer step, so growth stops about here
SHORTEST, SHORTEST_OF_ALL = 1e-15, 1e-60  # beside the step's s, and beside the interval
# An interval may take MOST_STEPS. It is given up sooner if it would take more at the pace of the last WINDOW of
# attempts, unless that is rising. A fast transient ends, so the nearer that forecast is to the limit, the longer it
# must have lasted: the attempts so far times the steps to come must exceed PATIENCE.
MOST_STEPS, WINDOW, PATIENCE = 1_000_000, 1_500, 1e11
MOST_PASSES = 6  # an entry that is a million times smaller in each of these is zero


def integrate(w: OdeWorkspace, operands: Floats, states: Floats, kept: int, may_grow: int) -> None:
    """Fill the states at all times, or with NaN, and the tape, with `kept` numbers for each step.

    A call with `may_grow` that follows one without does nothing if the store has had room for the tape.
    """
    words = w.words
    if may_grow and (words[at.STATUS] != at.DONE or 0 < words[at.STEPS] * (at.HEADER + kept) <= w.store_size):
        return
    words[at.KEPT], words[at.MAY_GROW] = kept, may_grow
    words[at.STATUS] = _make_passes(w, operands, states)
    if words[at.STATUS] != at.DONE:
        fill(states, (w.intervals + 1) * w.n, math.nan)


def _make_passes(w: OdeWorkspace, operands: Floats, states: Floats) -> int:
    tolerances.guess_sizes(w, operands)
    failure = at.DONE
    for _ in range(MOST_PASSES):
        status, failed_before = _run_through(w, operands, states), failure
        if status == at.DONE:
            if w.accuracy.has_atol or not tolerances.correct_guesses(w):
                return at.DONE
            failure = at.DONE
            continue
        if not failed_before or w.numbers[at.POSITION] > w.numbers[at.FAILED_AT]:
            failure, w.numbers[at.FAILED_AT] = status, w.numbers[at.POSITION]
        is_final = failed_before or w.accuracy.has_atol or status in (at.TOO_MANY_STEPS, at.OUT_OF_MEMORY)
        if is_final or not tolerances.lower_guesses(w, operands):
            break
    return failure


def _run_through(w: OdeWorkspace, operands: Floats, states: Floats) -> int:
    n, a = w.n, w.accuracy
    w.words[at.STEPS] = 0
    jumps.begin(w)
    landmarks.begin(w)
    fill(a.hidden_terms, n, 0.0)
    w.numbers[at.PACE] = w.numbers[at.LAST_STEP] = 0.0
    for i in range(n):
        w.y[i] = states[i] = operands[i]
        a.peaks[i], a.needed[i] = 0.0 if w.algebraic[i] else abs(w.y[i]), 0.0
    for interval in range(w.intervals):
        w.numbers[at.POSITION] = float(interval)
        hold(w, operands, interval)
        if not is_finite(w.rate.point, n + 1, 2):
            return at.NOT_FINITE
        if w.has_inputs or not interval:
            w.words[at.PROBE] = probe.NEW
        # Algebraic entries jump with the inputs. No later stage depends on them, so only the first need be recorded.
        if w.has_algebraic and (w.has_inputs or not interval):
            if not implicit.make_consistent(w):
                return at.INCONSISTENT
            tolerances.note_state(w, 0)
            if not interval:
                copy(w.y, 0, states, 0, n)
                if not record(w, 0, 0.0, 0.0):
                    return at.OUT_OF_MEMORY
        status = _cross(w, interval)
        if status != at.DONE:
            return status
        copy(w.y, 0, states, (interval + 1) * n, n)
    return at.DONE


def _cross(w: OdeWorkspace, interval: int) -> int:
    """Take `y` from s = 0 to s = 1."""
    length, pace = abs(span(w)), w.numbers[at.PACE]
    wanted = 1.0 if length == 0.0 else pace / length if pace > 0.0 else FIRST_STEP
    s, window_start, last_gain, was_rejected = 0.0, 0.0, 0.0, 0
    landmarks.begin_interval(w)
    for attempts in range(1, MOST_STEPS + 1):
        w.numbers[at.POSITION] = float(interval) + s
        if not was_rejected and not (implicit.prepare(w, s) if w.tableau.is_implicit else explicit.prepare(w, s)):
            return at.NOT_FINITE
        if wanted < max(SHORTEST * s, SHORTEST_OF_ALL):
            return at.STEP_VANISHED
        h = _length_to_try(w, wanted, s)
        error = _attempt(w, s, h)
        probed = probe.error_of(w, s, h) if error <= 1.0 else math.nan
        error = probed if probed > error else error
        growth = _growth(w, error)
        if error <= 1.0:
            probe.advance(w, probed)
            jumps.watch_step(w, s, h)
            if not _accept(w, interval, s, h):
                return at.OUT_OF_MEMORY
            growth = min(growth, GROWTH_AFTER_REJECTION) if was_rejected else growth
            # A step that was cut short to meet the interval's end says little against a longer one.
            wanted = max(h * growth, wanted if growth >= 1.0 else 0.0)
            if h == 1.0 - s:
                w.numbers[at.PACE] = wanted * length if length > 0.0 else pace
                return at.DONE
            s, was_rejected = s + h, 0
        else:
            if was_rejected:
                tolerances.measure_noise(w, s, attempts)
            wanted, was_rejected = h * growth, 1
        if attempts % WINDOW == 0:
            gain = s - window_start
            limit = max(float(MOST_STEPS), PATIENCE / float(attempts))
            if gain * limit < (1.0 - s) * float(WINDOW) and gain <= 2.0 * last_gain:
                break
            window_start, last_gain = s, gain
    return at.TOO_MANY_STEPS


def _length_to_try(w: OdeWorkspace, wanted: float, s: float) -> float:
    while True:
        h = _length(wanted, s)
        wanted = landmarks.longest_step(w, s, h)
        if wanted == h:
            return h


def _length(wanted: float, s: float) -> float:
    """The next rung below, or the rest of the interval in one or two steps."""
    rest = 1.0 - s
    if wanted >= rest:
        return rest
    if 2.0 * wanted >= rest:
        return 0.5 * rest
    h = 1.0
    while 0.5 * h > wanted:
        h *= 0.5
    while h > wanted:
        h *= RUNG
    return (s + h) - s


def _attempt(w: OdeWorkspace, s: float, h: float) -> float:
    """The step's error as a share of what is allowed; infinite if it has no result."""
    if not (implicit.attempt(w, s, h) if w.tableau.is_implicit else explicit.attempt(w, s, h)):
        return math.inf
    tolerances.set_allowed(w, h < tolerances.SHORT * s)
    return tolerances.scaled_error(w)


def _growth(w: OdeWorkspace, error: float) -> float:
    if error == math.inf:
        return AFTER_NO_RESULT
    growth = SAFETY * math.pow(error + tolerances.TINY, -1.0 / w.tableau.error_order)
    if w.numbers[at.CONTRACTION] > 0.0:
        growth = min(growth, max(EASY_CONTRACTION / w.numbers[at.CONTRACTION], 1.0 / RUNG / SAFETY))
    return min(max(growth, MOST_SHRINKING), MOST_GROWTH)


def _accept(w: OdeWorkspace, interval: int, s: float, h: float) -> int:
    size = w.tableau.stages * w.n
    copy(w.stages, size - w.n, w.y, 0, w.n)
    if w.tableau.is_implicit:
        copy(w.increments, 0, w.last_increments, 0, size)
        w.numbers[at.LAST_STEP] = h * span(w)
    tolerances.note_state(w, h < tolerances.SHORT * s)
    return record(w, interval, s, h)
