"""Native routines that keep a step from passing over a brief pulse in time, which none of its stages would meet.

A pulse is written with comparisons of the time, roundings of it, or differences such as `t - centre`. A *landmark* is a
time at which one of those flips, or changes sign. The rate's marks tell whether a step has one, and halving finds it.

- A comparison counts as a jump, even if what it switches is zero for now, since that may be differentiated. So only a
  very short step crosses it.
- Any other landmark is crossed if the rate there, for a fixed state, is what even points of the step predict.
"""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.loops.ode.integrator.tolerances import FLOOR, unit
from nlpbridge.loops.ode.integrator.workspace import (
    COMPARED,
    CROSSED,
    LANDMARK,
    MARKS,
    SAMPLES,
    OdeWorkspace,
    call_at,
    fill,
)

# In an interval's own time. A step this short is left to its error estimate; and a landmark is placed this closely.
SHORTEST_CHECKED, PRECISION = 1e-8, 1e-9
MOST_SURPRISE = 10.0  # times the error allowed
LARGEST_BINOMIAL = float(math.comb(SAMPLES - 1, SAMPLES // 2))  # the weight of a sample in the last difference
# Finding a landmark costs as much as four steps, and a table may have thousands. So each mark has a *credit* of
# landmarks that may prove harmless. Steps restore it slowly, and a landmark that matters does so at once.
MOST_CREDIT, CREDIT_PER_STEP = 16.0, 1 / 16
# Positions in `RateMarks.search`. All landmarks up to CLEAR have been dealt with. The next lies between BEFORE and
# AFTER, if it has been found.
CLEAR, BEFORE, AFTER = range(3)


def begin(w: OdeWorkspace) -> None:
    fill(w.marks.credit, MARKS, MOST_CREDIT)


def begin_interval(w: OdeWorkspace) -> None:
    if w.marks.has_landmarks:
        _mark(w, PRECISION)  # steps end on the interval's ends anyway
        _clear_up_to(w, PRECISION)


def longest_step(w: OdeWorkspace, s: float, h: float) -> float:
    """`h` if a step of that length may be tried, and otherwise a shorter length to ask about."""
    search, credit, end = w.marks.search, w.marks.credit, min(s + h, 1.0 - PRECISION)
    while w.marks.has_landmarks and h > SHORTEST_CHECKED:
        if not (w.words[LANDMARK] or _find_next(w, end)) or search[BEFORE] >= end:
            for kind in range(CROSSED, MARKS):
                credit[kind] = min(credit[kind] + CREDIT_PER_STEP, MOST_CREDIT)
            break
        if search[AFTER] > s and (w.words[LANDMARK] == COMPARED or _stands_out(w, s, h)):
            fill(credit, MARKS, MOST_CREDIT)
            return max(min(search[BEFORE] - s, 0.9 * h), 0.1 * h)
        credit[w.words[LANDMARK]] -= float(w.words[LANDMARK] != COMPARED)
        _mark(w, search[AFTER])
        _clear_up_to(w, search[AFTER])
    return h


def _mark(w: OdeWorkspace, s: float) -> None:
    call_at(w, w.marks.compute, s, w.y, 0)


def _clear_up_to(w: OdeWorkspace, s: float) -> None:
    """The latest marks must be those at `s`."""
    w.marks.search[CLEAR], w.words[LANDMARK] = s, 0
    copy(w.marks.values, 0, w.marks.cleared, 0, MARKS)


def _flipped_at(w: OdeWorkspace, s: float) -> int:
    """The last of the marks with credit that have changed by then, or zero. One that is NaN tells nothing."""
    _mark(w, s)
    for kind in range(COMPARED, CROSSED - 1, -1):
        if w.marks.credit[kind] >= 1.0 and abs(w.marks.values[kind] - w.marks.cleared[kind]) > 0.0:
            return kind
    return 0


def _find_next(w: OdeWorkspace, end: float) -> int:
    before, after = w.marks.search[CLEAR], end
    if after <= before:
        return 0
    kind = _flipped_at(w, after)
    if not kind:
        _clear_up_to(w, end)
        return 0
    while after - before > PRECISION:
        middle = 0.5 * (before + after)
        found = _flipped_at(w, middle)
        if found:
            after, kind = middle, found
        else:
            before = middle
    w.marks.search[BEFORE], w.marks.search[AFTER], w.words[LANDMARK] = before, after, kind
    return 1


def _stands_out(w: OdeWorkspace, s: float, h: float) -> int:
    """Whether, on either side of the landmark, the rate is far from the polynomial through even points of the step."""
    n, a, differences = w.n, w.accuracy, w.marks.samples
    for k in range(SAMPLES):
        _call_rate(w, min(max(s + h * float(k) / float(SAMPLES - 1), PRECISION), 1.0 - PRECISION))
        copy(w.rate.out, 0, differences, k * n, n)
    for order in range(1, SAMPLES):  # Newton's forward differences
        for k in range(SAMPLES * n - 1, order * n - 1, -1):
            differences[k] -= differences[k - n]
    for side in range(2):
        place = w.marks.search[AFTER if side else BEFORE]
        _call_rate(w, place)
        x = float(SAMPLES - 1) * (place - s) / h
        for i in range(n):
            predicted = 0.0
            for order in range(SAMPLES - 1, -1, -1):
                predicted = differences[order * n + i] + (x - float(order)) / float(order + 1) * predicted
            size = a.terms[i] if w.algebraic[i] else max(abs(w.y[i]), FLOOR * unit(w, i))
            allowed = a.atol[i] + a.rtol * (size + h * abs(differences[i])) + h * a.rounding * a.terms[i]
            roughness = abs(differences[(SAMPLES - 1) * n + i]) / LARGEST_BINOMIAL  # a sample may lie on the peak
            if h * max(abs(w.rate.out[i] - predicted), roughness) > MOST_SURPRISE * allowed:
                return 1
    return 0


def _call_rate(w: OdeWorkspace, s: float) -> None:
    call_at(w, w.rate.values, s, w.y, 0)
