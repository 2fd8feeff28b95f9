"""The filter line search (section 2.3), with second-order corrections (section 2.4).

The *merit* is the objective with the barrier. A trial point must lower it or the infeasibility, and must not be worse
in both than any pair in the filter.
"""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import DERIVATIVES, VALUES, are_finite, move_to, want
from nlpbridge.solvers.backends.interior.measures import find_residuals
from nlpbridge.solvers.backends.interior.newton_step import DAMPING, solve
from nlpbridge.solvers.backends.interior.state import EPSILON, Direction, SolveState

LEAST_FRACTION = 0.99  # of a gap or a multiplier, that one step may use up
INFEASIBILITY_MARGIN, MERIT_MARGIN, ARMIJO = 1e-5, 1e-8, 1e-8
INFEASIBILITY_POWER, DESCENT_POWER = 1.1, 2.3  # in the test of which of the two a step has to lower
LENGTH_MARGIN, LEAST_LENGTH = 0.05, 1e-16
MOST_CORRECTIONS, CORRECTION_GAIN = 4, 0.99
MULTIPLIER_SPREAD = 1e10  # how far a side's multiplier may be from what the barrier gives it
SIDE_MOVE = EPSILON**0.75
SHORT_LENGTH = 1e-3
BLOCKS_BEFORE_RESET, MOST_RESETS = 5, 5


def begin_search(s: SolveState) -> int:
    numbers, step = s.numbers, s.step.entries
    descent, is_tiny = 0.0, numbers[at.PRIMAL_ERROR] <= 1e-4
    for k in range(s.n):
        descent += (numbers[at.OBJECTIVE_SCALE] * s.at.gradient[k] + s.newton.repulsion[k]) * step[k]
    for k in range(s.n, s.n + s.m):
        descent += s.newton.repulsion[k] * step[k]
    for k in range(s.n + s.m):
        is_tiny = is_tiny and abs(step[k]) <= 10.0 * EPSILON * (1.0 + abs(s.entries[k]))
        if not is_tiny:
            break
    numbers[at.DESCENT], numbers[at.MERIT] = descent, numbers[at.FUN] + numbers[at.BARRIER] * numbers[at.PENALTY]
    numbers[at.LENGTH], s.words[at.IS_TINY] = _longest(s, s.step), is_tiny
    s.words[at.TRIALS] = s.words[at.CORRECTIONS] = s.words[at.FILTER_BLOCKED] = 0
    return _try(s, s.step, numbers[at.LENGTH])


def judge_trial(s: SolveState) -> int:
    """Accept the trial point, correct it, or step back."""
    words, numbers = s.words, s.numbers
    if are_finite(s, VALUES):
        infeasibility = find_residuals(s, s.trial, s.trial_residual)
        numbers[at.TRIAL_PENALTY] = penalty(s, s.trial)
        merit = numbers[at.OBJECTIVE_SCALE] * s.at.objective[0] + numbers[at.BARRIER] * numbers[at.TRIAL_PENALTY]
        # Rounding decides the tests of a tiny step, so it is taken as it is (section 3.9).
        if words[at.IS_TINY] or _is_acceptable(s, infeasibility, merit):
            _update_filter(s, merit)
            if words[at.CORRECTIONS]:
                return _accept(s, s.corrected, numbers[at.CORRECTED_LENGTH])
            return _accept(s, s.step, numbers[at.LENGTH])
        if not words[at.TRIALS] and _correct(s, infeasibility):
            return _try(s, s.corrected, numbers[at.CORRECTED_LENGTH])
    words[at.TRIALS], words[at.CORRECTIONS] = words[at.TRIALS] + 1, 0
    numbers[at.LENGTH] *= 0.5
    return _try(s, s.step, numbers[at.LENGTH]) if numbers[at.LENGTH] >= _shortest(s) else at.NO_ACCEPTABLE_STEP


def _try(s: SolveState, step: Direction, length: float) -> int:
    for k in range(s.n + s.m):
        s.trial[k] = s.entries[k] + length * step.entries[k]
    move_to(s, s.trial)
    return want(s, VALUES, at.SEARCHING)


def _fraction(s: SolveState) -> float:
    return max(LEAST_FRACTION, 1.0 - s.numbers[at.BARRIER])


def _longest(s: SolveState, step: Direction) -> float:
    sides, fraction, length = s.sides, _fraction(s), 1.0
    for side in range(s.words[at.SIDES]):
        approach = -sides.sign[side] * step.entries[sides.entry[side]]
        if length * approach > fraction * sides.gap[side]:
            length = fraction * sides.gap[side] / approach
    return length


def _shortest(s: SolveState) -> float:
    """Below this length no step is expected to pass, and the paper turns to its restoration phase."""
    infeasibility, gain, length = s.numbers[at.INFEASIBILITY], -s.numbers[at.DESCENT], INFEASIBILITY_MARGIN
    if gain > 0.0:
        length = min(length, MERIT_MARGIN * infeasibility / gain)
        if infeasibility <= s.numbers[at.SMALL_INFEASIBILITY]:
            length = min(length, math.pow(infeasibility, INFEASIBILITY_POWER) / math.pow(gain, DESCENT_POWER))
    return max(LEAST_LENGTH, LENGTH_MARGIN * length)


def _limit_for(s: SolveState, side: int, value: float) -> float:
    """The side's limit, moved outward if rounding has closed its gap (section 3.5)."""
    limit, sign = s.sides.limit[side], s.sides.sign[side]
    if sign * (value - limit) >= EPSILON * s.numbers[at.BARRIER]:
        return limit
    return value - sign * (SIDE_MOVE + 16.0 * EPSILON * abs(limit))


def penalty(s: SolveState, entries: Floats) -> float:
    """What the barrier multiplies in the merit. One logarithm serves a product of many gaps."""
    sides, logarithms, product, damped = s.sides, 0.0, 1.0, 0.0
    for side in range(s.words[at.SIDES]):
        value = entries[sides.entry[side]]
        gap = sides.sign[side] * (value - _limit_for(s, side, value))
        product, damped = product * gap, damped + abs(sides.damping[side]) * gap
        if not 1e-150 < product < 1e150:
            logarithms, product = logarithms + math.log(product), 1.0
    return DAMPING * damped - logarithms - math.log(product)


def _aims_at_merit(s: SolveState) -> int:
    gain, infeasibility = -s.numbers[at.DESCENT], s.numbers[at.INFEASIBILITY]
    return gain > 0.0 and (
        s.numbers[at.LENGTH] * math.pow(gain, DESCENT_POWER) > math.pow(infeasibility, INFEASIBILITY_POWER)
    )


def _lowers_merit(s: SolveState, merit: float, by: float) -> int:
    return merit - s.numbers[at.MERIT] + by <= 10.0 * EPSILON * abs(s.numbers[at.MERIT])


def _passes_armijo(s: SolveState, merit: float) -> int:
    return _lowers_merit(s, merit, -ARMIJO * s.numbers[at.LENGTH] * s.numbers[at.DESCENT])


def _is_acceptable(s: SolveState, infeasibility: float, merit: float) -> int:
    now = s.numbers[at.INFEASIBILITY]
    if now <= s.numbers[at.SMALL_INFEASIBILITY] and _aims_at_merit(s):
        is_better = _passes_armijo(s, merit)
    else:
        is_better = infeasibility <= (1.0 - INFEASIBILITY_MARGIN) * now or _lowers_merit(s, merit, MERIT_MARGIN * now)
    if not (is_better and infeasibility <= s.numbers[at.MOST_INFEASIBILITY]):
        s.words[at.FILTER_BLOCKED] = 0
        return 0
    for pair in range(0, 2 * s.words[at.FILTER_COUNT], 2):
        if infeasibility > s.filter[pair] and merit > s.filter[pair + 1]:
            s.words[at.FILTER_BLOCKED] = 1
            return 0
    return 1


def _update_filter(s: SolveState, merit: float) -> None:
    words, now = s.words, s.numbers[at.INFEASIBILITY]
    words[at.BLOCKED_RUN] = words[at.BLOCKED_RUN] + 1 if words[at.FILTER_BLOCKED] else 0
    if words[at.BLOCKED_RUN] >= BLOCKS_BEFORE_RESET and words[at.FILTER_RESETS] < MOST_RESETS:
        # Old pairs keep cutting the steps short (section 3.2).
        words[at.FILTER_RESETS], words[at.FILTER_COUNT], words[at.BLOCKED_RUN] = words[at.FILTER_RESETS] + 1, 0, 0
    if words[at.IS_TINY] or (_aims_at_merit(s) and _passes_armijo(s, merit)):
        return
    most_infeasibility, most_merit = (1.0 - INFEASIBILITY_MARGIN) * now, s.numbers[at.MERIT] - MERIT_MARGIN * now
    kept = 0
    for pair in range(0, 2 * words[at.FILTER_COUNT], 2):
        if (s.filter[pair] < most_infeasibility or s.filter[pair + 1] < most_merit) and kept < at.FILTER_SIZE - 1:
            s.filter[2 * kept], s.filter[2 * kept + 1] = s.filter[pair], s.filter[pair + 1]
            kept += 1
    s.filter[2 * kept], s.filter[2 * kept + 1], words[at.FILTER_COUNT] = most_infeasibility, most_merit, kept + 1


def _correct(s: SolveState, infeasibility: float) -> int:
    """Find a step that also removes what the rows' curvature added. Returns whether there is one to try."""
    numbers, count = s.numbers, s.words[at.CORRECTIONS]
    if count:
        if count == MOST_CORRECTIONS or infeasibility > CORRECTION_GAIN * numbers[at.LAST_INFEASIBILITY]:
            return 0
        length, before = numbers[at.CORRECTED_LENGTH], s.corrected_residual
    elif infeasibility < numbers[at.INFEASIBILITY] or not infeasibility:
        return 0
    else:
        length, before = numbers[at.LENGTH], s.residual
    for row in range(s.m):
        s.corrected_residual[row] = length * before[row] + s.trial_residual[row]
    if not solve(s, s.corrected_residual, s.corrected):
        return 0
    numbers[at.CORRECTED_LENGTH], numbers[at.LAST_INFEASIBILITY] = _longest(s, s.corrected), infeasibility
    s.words[at.CORRECTIONS] += 1
    return 1


def _accept(s: SolveState, step: Direction, length: float) -> int:
    words, sides, barrier, fraction, dual_length = s.words, s.sides, s.numbers[at.BARRIER], _fraction(s), 1.0
    for side in range(words[at.SIDES]):
        multiplier, widening = sides.multiplier[side], sides.sign[side] * step.entries[sides.entry[side]]
        sides.change[side] = (barrier - multiplier * widening) / sides.gap[side] - multiplier
        if -dual_length * sides.change[side] > fraction * multiplier:
            dual_length = -fraction * multiplier / sides.change[side]
    for side in range(words[at.SIDES]):
        value = s.trial[sides.entry[side]]
        sides.limit[side] = _limit_for(s, side, value)
        sides.gap[side] = sides.sign[side] * (value - sides.limit[side])
        central, multiplier = barrier / sides.gap[side], sides.multiplier[side] + dual_length * sides.change[side]
        sides.multiplier[side] = min(max(multiplier, central * (1.0 / MULTIPLIER_SPREAD)), central * MULTIPLIER_SPREAD)
    for k in range(s.n + s.m):
        s.entries[k] = s.trial[k]
    for row in range(s.m):
        s.multipliers[row] += length * step.multipliers[row]
    s.numbers[at.PENALTY] = s.numbers[at.TRIAL_PENALTY]
    words[at.TINY_RUN] = words[at.TINY_RUN] + 1 if words[at.IS_TINY] else 0
    words[at.SHORT_RUN] = words[at.SHORT_RUN] + 1 if length < SHORT_LENGTH else 0
    return want(s, DERIVATIVES, at.EXAMINING)
