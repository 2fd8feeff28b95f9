"""Native routines that find where the path meets a jump of the rate that moves with what is differentiated.

The derivatives of the steps would miss that it moves, so they are refused. Each accepted step goes through up to three
tests, and on a smooth rate most end at the first, which is free.

1. Has the rate's mark changed over it? Or, for jumps that no mark follows, is its error estimate out of line with
   those before it, or large enough to hide one?
2. Is there a place in it where the rate's fourth difference lasts, however often the step is halved?
3. Does the rate there differ on the two sides of a tiny nudge to what is differentiated, and follow a line on each?

A kink fails the second test. A jump at a fixed time fails the third, and so does noise.
"""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.procedures import call
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.explicit import NUDGE
from nlpbridge.loops.ode.integrator.implicit import lagrange
from nlpbridge.loops.ode.integrator.tolerances import unit
from nlpbridge.loops.ode.integrator.workspace import DEEPEST, MOVING, OdeWorkspace, fill, is_finite, span

EXPLICIT_SURPRISE, IMPLICIT_SURPRISE = 4.0, 16.0  # an error estimate beside the one expected
FORGETTING = 0.7  # of the expectation, in a step
EXPLICIT_COVER, IMPLICIT_COVER = 800.0, 30.0  # a jump times the step's length is at most so many error estimates
LARGEST_HIDDEN = 1e-4  # for that product, beside the entry
# A jump that counts, beside the rate. Two sides that should meet differ by less if their constants are float32's.
SMALLEST = 3e-7
SMALLEST_BY_RTOL, SMALLEST_AT_MOST = 30.0, 1e-2  # where no mark changes
FADED = 1 / 64  # of a whole step's fourth difference
SMOOTH_DEPTH, MOST_HALVINGS = 3, 400
NUDGES, STRAIGHT = 12, 1 / 16  # on each side; and how far the rate may stray from a line there, beside the jump
# A number may have little say in a jump's place, as in `t > 1 + delay`. So the nudges grow from round to round, and in
# the last, those of numbers near zero are absolute.
ROUNDS = 4
# These sizes are powers of the rounding, so that they suit float32 too. The remarks give them for float64.
FIRST_NUDGE, LAST_NUDGE = 0.88, 0.33  # relative: 2e-13 and 2e-5
NEAR_ZERO, ABSOLUTE_NUDGE = 0.5, 0.7  # 6e-8 and 8e-11
NUDGE_RATIO = -0.014  # 1.6, from one nudge on a side to the next


def begin(w: OdeWorkspace) -> None:
    w.words[at.HAS_JUMP] = 0
    w.numbers[at.WATCHED_STEP] = 0.0
    fill(w.watch.expected, w.n * w.watch.is_on, 0.0)


def watch_step(w: OdeWorkspace, s: float, h: float) -> None:
    """For a step that is about to be accepted. It changes nothing that the next steps depend on."""
    n, watch, length = w.n, w.watch, abs(h * span(w))
    if not watch.is_on or w.words[at.HAS_JUMP] or length == 0.0:
        return
    last_length, w.numbers[at.WATCHED_STEP] = w.numbers[at.WATCHED_STEP], length
    growth = math.pow(min(length / last_length, 1e9), w.tableau.error_order) if last_length > 0.0 else 0.0
    is_suspect = _is_suspect(w, h, growth)
    is_resting = s == 0.0 and _has_a_resting_entry(w)
    is_marked = _has_changed_its_mark(w, s, h)
    if is_suspect or is_resting or is_marked:
        _set_smallest(w, s)
    # A rough step's error says nothing of the next one's, and would hide a jump there.
    if not (is_suspect or is_marked) or _search(w, s, h, is_marked) <= SMOOTH_DEPTH:
        for i in range(n):
            watch.expected[i] = max(FORGETTING * watch.expected[i], abs(w.accuracy.errors[i]))
    if is_resting:  # it may lie on a jump, as a mass does that friction holds
        _test(w, s, h, 0.5, 1, w.marks.has_moving)


def _has_changed_its_mark(w: OdeWorkspace, s: float, h: float) -> int:
    if not w.marks.has_moving:
        return 0
    first = _mark_at(w, s, h, 0.0) if s == 0.0 else w.numbers[at.LAST_MARK]
    w.numbers[at.LAST_MARK] = _mark_at(w, s, h, 1.0)
    return w.numbers[at.LAST_MARK] != first


def _mark_at(w: OdeWorkspace, s: float, h: float, fraction: float) -> float:
    _go_to(w, s, h, fraction)
    call(w.marks.compute)
    return w.marks.values[MOVING]


def _is_suspect(w: OdeWorkspace, h: float, growth: float) -> int:
    a, expected, is_suspect = w.accuracy, w.watch.expected, 0
    cover = IMPLICIT_COVER if w.tableau.is_implicit else EXPLICIT_COVER
    surprise = IMPLICIT_SURPRISE if w.tableau.is_implicit else EXPLICIT_SURPRISE
    for i in range(w.n):
        size = max(min(unit(w, i), a.allowed[i] / a.rtol), abs(w.y[i]))
        error, forecast = abs(a.errors[i]), growth * expected[i]
        noise = a.noise[i] if w.tableau.is_implicit else a.rounding * h * a.hidden_terms[i]
        is_suspect |= error > surprise * forecast + noise + h * a.allowed[i] / (cover * float(w.intervals))
        # A jump's part may also cancel the error that was to be expected.
        is_suspect |= max(error, min(forecast, a.allowed[i])) > LARGEST_HIDDEN / cover * size + noise
        expected[i] *= min(growth, 1.0)  # only a measured error may be scaled up, and only once
    return is_suspect


def _has_a_resting_entry(w: OdeWorkspace) -> int:
    for i in range(w.n):
        if w.slope[i] == 0.0 and not w.algebraic[i] and w.stages[(w.tableau.stages - 1) * w.n + i] == w.y[i]:
            return 1
    return 0


def _set_smallest(w: OdeWorkspace, s: float) -> None:
    """A jump does not count if it is lost beside the rate and its terms, or could never add up to an error."""
    n, a, is_implicit = w.n, w.accuracy, w.tableau.is_implicit
    share, last = max(SMALLEST, min(SMALLEST_BY_RTOL * a.rtol, SMALLEST_AT_MOST)), (w.tableau.stages - 1) * n
    if not is_implicit:  # its terms come from a nudge, which may have crossed the jump. The opposite one then does not
        for i in range(n):
            w.rate.point[i] = w.y[i] * (1.0 + NUDGE * (1.0 + a.irregular[i] * a.irregular[n + i]))
        w.rate.point[n] = s
        call(w.watch.values)
    for i in range(n):
        other = math.inf if is_implicit else abs(w.rate.out[i] - w.slope[i]) / NUDGE
        terms = other if other < a.terms[i] else a.terms[i]
        size = max(abs(w.slope[i]), abs(w.rates[last + i]))
        harmless = 0.0 if w.algebraic[i] else a.allowed[i] / float(w.intervals)
        least = max(SMALLEST, w.watch.rounding) * terms + a.rounding * a.hidden_terms[i] + harmless
        w.watch.smallest[i], w.watch.smallest_marked[i] = share * size + least, SMALLEST * size + least


def _search(w: OdeWorkspace, s: float, h: float, is_marked: int) -> int:
    """Halve the step wherever it stays rough, the rougher half first. Returns the greatest depth reached.

    A *window* has the rates at five even points of a part of the step. Those still to be halved lie on a stack. If the
    step `is_marked`, it has their marks too. One in which those differ is rough at a far smaller difference, and may
    be smooth once, since a smooth part can cancel a jump's.
    """
    n, watch = w.n, w.watch
    copy(w.slope, 0, watch.windows, 0, n)
    watch.window_marks[0] = _mark_at(w, s, h, 0.0) if is_marked else 0.0
    for k in range(1, 5):
        _sample(w, s, h, 0.25 * float(k), k, is_marked)
    for i in range(n):
        watch.limits[i] = max(watch.smallest[i], FADED * _fourth_difference(w, 0, i))
    count, deepest, halves = 0, 0, 5 * (DEEPEST + 2)  # the nine points of a window's halves lie beyond the stack
    if _roughness(w, 0) > 1.0 or _has_two_marks(w, 0):
        count, watch.starts[0], watch.depths[0], watch.was_rough[0] = 1, 0.0, 0, _roughness(w, 0) > 1.0
    for _ in range(MOST_HALVINGS):
        if not count or w.words[at.HAS_JUMP]:
            break
        count -= 1
        start, depth, was_rough = watch.starts[count], watch.depths[count], watch.was_rough[count]
        width, deepest = math.pow(0.5, float(depth)), max(deepest, depth + 1)
        if depth == DEEPEST or width * h < w.accuracy.rounding / at.ROUNDING * (s + start * h):
            _test(w, s, h, start + 0.5 * width, ROUNDS, _has_two_marks(w, 5 * count))
            deepest = DEEPEST
            continue
        for k in range(9):
            if k % 2:
                _sample(w, s, h, start + 0.125 * float(k) * width, halves + k, is_marked)
            else:
                _copy_points(w, 5 * count + k // 2, halves + k, 1)
        rougher = 1 if _roughness(w, halves + 4) > _roughness(w, halves) else 0
        for turn in range(2):
            half = rougher if turn else 1 - rougher
            is_rough = _roughness(w, halves + 4 * half) > 1.0
            if is_rough or (was_rough and _has_two_marks(w, halves + 4 * half)):
                _copy_points(w, halves + 4 * half, 5 * count, 5)
                watch.starts[count], watch.depths[count] = start + 0.5 * float(half) * width, depth + 1
                watch.was_rough[count], count = is_rough, count + 1
    return deepest


def _copy_points(w: OdeWorkspace, first: int, to: int, count: int) -> None:
    copy(w.watch.windows, first * w.n, w.watch.windows, to * w.n, count * w.n)
    copy(w.watch.window_marks, first, w.watch.window_marks, to, count)


def _has_two_marks(w: OdeWorkspace, first: int) -> int:
    count = 0
    for k in range(first + 1, first + 5):
        count += w.watch.window_marks[k] != w.watch.window_marks[first]
    return count > 0


def _fourth_difference(w: OdeWorkspace, first: int, i: int) -> float:
    """A jump anywhere in the window gives its own size, or three times that. Outside the rate's domain it is zero."""
    f, k, n = w.watch.windows, first * w.n + i, w.n
    found = abs(f[k] + f[k + 4 * n] - 4.0 * (f[k + n] + f[k + 3 * n]) + 6.0 * f[k + 2 * n])
    return found if found < math.inf else 0.0


def _roughness(w: OdeWorkspace, first: int) -> float:
    largest, is_marked = 0.0, _has_two_marks(w, first)
    for i in range(w.n):
        limit = w.watch.smallest_marked[i] if is_marked else w.watch.limits[i]
        largest = max(largest, _fourth_difference(w, first, i) / (limit + 1e-300))
    return largest


def _sample(w: OdeWorkspace, s: float, h: float, fraction: float, to: int, is_marked: int) -> None:
    w.watch.window_marks[to] = _mark_at(w, s, h, fraction) if is_marked else 0.0
    _go_to(w, s, h, fraction)
    call(w.watch.values)
    copy(w.rate.out, 0, w.watch.windows, to * w.n, w.n)
    if not is_finite(w.rate.out, 0, w.n):  # as v / abs(v) is, right on its jump
        _test(w, s, h, fraction, 1, is_marked)


def _go_to(w: OdeWorkspace, s: float, h: float, x: float) -> None:
    """Put the point at this fraction of the step: on Radau's polynomial, or on the cubic with both ends' slopes."""
    n, point, stages = w.n, w.rate.point, w.tableau.stages
    point[n], last = s + x * h, (stages - 1) * n
    if not w.tableau.is_implicit:
        for i in range(n):
            bend = h * (1.0 - x) * ((1.0 - x) * w.slope[i] - x * w.rates[last + i])
            point[i] = w.y[i] + x * (x * (3.0 - 2.0 * x) * (w.stages[last + i] - w.y[i]) + bend)
        return
    fill(point, n, 0.0)
    for k in range(stages):
        factor = lagrange(w, k, x)
        for i in range(n):
            point[i] += factor * w.increments[k * n + i]
    for i in range(n):
        point[i] += w.y[i]


def _test(w: OdeWorkspace, s: float, h: float, fraction: float, rounds: int, is_marked: int) -> None:
    """Record a jump at this fraction of the step, if there is one that moves."""
    n, watch, interval = w.n, w.watch, w.words[at.INTERVAL]
    _go_to(w, s, h, fraction)
    copy(w.rate.point, 0, watch.centre, 0, n + 1 + w.held)
    for turn in range(rounds):
        if w.words[at.HAS_JUMP]:
            break
        _set_moves(w, turn)
        if _has_two_sides(w, not turn and rounds > 1, is_marked):
            w.words[at.HAS_JUMP], w.numbers[at.JUMP_AT] = 1, float(interval) + watch.centre[n]
    copy(watch.centre, 0, w.rate.point, 0, n + 1 + w.held)
    fill(watch.nudge, 3, 0.0)


def _set_moves(w: OdeWorkspace, turn: int) -> None:
    """The smallest nudge of this round, for each entry of the point and for what the point does not hold."""
    n, watch, centre, rounding, interval = w.n, w.watch, w.watch.centre, w.watch.rounding, w.words[at.INTERVAL]
    time, is_last = max(abs(centre[n + 1]), abs(centre[n + 2])), turn == ROUNDS - 1
    share = 0.0 if is_last else math.pow(rounding, FIRST_NUDGE + (LAST_NUDGE - FIRST_NUDGE) * 0.5 * float(turn))
    scale = max(time, 1.0) if is_last else 0.0
    watch.nudge[0], watch.nudge[1] = share, scale
    # A path that starts on a jump and leaves it has crossed nothing, unless its start varies.
    is_start = not interval and centre[n] < math.pow(rounding, FIRST_NUDGE)
    for i in range(n):  # a larger nudge of the state could reach a jump that the path does not
        size = max(abs(centre[i]), 0.0 if turn else unit(w, i))
        watch.moves[i] = share * size if turn < 2 and (watch.varies[i] or not is_start) else 0.0
    for k in range(w.held):
        size = time if k < 2 else abs(centre[n + 1 + k])
        is_near_zero = k >= 2 and size < math.pow(rounding, NEAR_ZERO)
        move = share * size + (scale * math.pow(rounding, ABSOLUTE_NUDGE) if is_near_zero else 0.0)
        watch.moves[n + 1 + k] = move if watch.varies[w.sources[k] + interval * w.strides[k]] else 0.0


def _has_two_sides(w: OdeWorkspace, measures_noise: int, is_marked: int) -> int:
    """Whether an entry of the rate follows a line on each side of the centre, and the two do not meet there.

    What strays from the lines is noise, which the search need not follow further.
    """
    n, watch, ratio = w.n, w.watch, math.pow(w.watch.rounding, NUDGE_RATIO)
    nearest, slopes, strays, farthest = watch.nearest, watch.slopes, watch.strays, math.pow(ratio, float(NUDGES - 1))
    fill(slopes, 2 * n, 0.0)
    fill(strays, n, 0.0)
    for count in range(NUDGES):
        factor = math.pow(ratio, float(NUDGES - count)) if count else 1.0
        for side in range(2):
            _nudge(w, factor if side else -factor)
            for i in range(n):
                k, rate = side * n + i, w.rate.out[i]
                if not count:
                    nearest[k] = rate
                elif count == 1:
                    slopes[k] = (rate - nearest[k]) / (farthest - 1.0)
                else:
                    strays[i] = max(strays[i], abs(rate - nearest[k] - (factor - 1.0) * slopes[k]))
        is_possible = 0
        for i in range(n):
            gap = abs((nearest[n + i] - slopes[n + i]) - (nearest[i] - slopes[i]))
            smallest = watch.smallest_marked[i] if is_marked else watch.smallest[i]
            is_possible |= smallest < gap < math.inf and strays[i] <= STRAIGHT * gap
            if measures_noise and strays[i] < math.inf:
                watch.limits[i] = max(watch.limits[i], 16.0 * strays[i])
        if not is_possible and (count > 3 or not measures_noise):
            return 0
    return 1


def _nudge(w: OdeWorkspace, factor: float) -> None:
    watch = w.watch
    for k in range(w.n + 1 + w.held):
        w.rate.point[k] = watch.centre[k] + factor * watch.moves[k] * watch.irregular[k]
    watch.nudge[2] = factor
    call(watch.values)
