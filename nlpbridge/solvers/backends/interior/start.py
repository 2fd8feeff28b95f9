"""The first iterate of the barrier method (section 3.6), and the scales of the functions (section 3.8)."""

from __future__ import annotations

import math

from nlpbridge.nlp import NO_LIMIT, PUSH
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import DERIVATIVES, VALUES, move_to, want
from nlpbridge.solvers.backends.interior.state import PrimalDual, SolveState

LARGEST_SLOPE = 100.0  # a function that is steeper at the start is scaled down to this
LEAST_SCALE = 1e-8
COLD_BARRIER, LEAST_WARM_BARRIER, BARRIER_PER_ERROR = 0.1, 1e-6, 0.01
RELAXATION, MOST_RELAXATION = 1e-10, 1e-4  # of a row's limits, so that rows with no interior get one


def lower_limit(s: SolveState, entry: int) -> float:
    """In the task's units, and infinite beyond NO_LIMIT."""
    return s.lower[entry] if s.lower[entry] > -NO_LIMIT or s.lower[entry] == s.upper[entry] else -math.inf


def upper_limit(s: SolveState, entry: int) -> float:
    return s.upper[entry] if s.upper[entry] < NO_LIMIT or s.lower[entry] == s.upper[entry] else math.inf


def place_inside(s: SolveState, point: PrimalDual, error: float) -> int:
    """Choose the barrier for a start with this error, and move the variables off their bounds."""
    barrier = min(max(BARRIER_PER_ERROR * error, LEAST_WARM_BARRIER), COLD_BARRIER)
    s.numbers[at.BARRIER] = s.numbers[at.FIRST_BARRIER] or barrier
    s.words[at.IS_ACTIVE_SET] = s.words[at.SIDES] = s.words[at.HAS_FIXED] = s.words[at.KEEPS_FACTORS] = 0
    for k in range(s.n):
        _place(s, k, point.x[k], lower_limit(s, k), upper_limit(s, k))
        s.words[at.HAS_FIXED] |= s.role[k] == at.FIXED
    move_to(s, s.entries)
    return want(s, VALUES | DERIVATIVES, at.STARTING)


def place_slacks(s: SolveState) -> None:
    for row in range(s.m):
        entry, scale = s.n + row, s.row_scale[row]
        lower, upper = lower_limit(s, entry), upper_limit(s, entry)
        if lower < upper:
            lower, upper = lower - _relaxation(lower), upper + _relaxation(upper)
        _place(s, entry, scale * s.at.constraints[row], scale * lower, scale * upper)
        if lower == -math.inf and upper == math.inf:
            s.role[entry] = at.OFF


def _relaxation(limit: float) -> float:
    return min(RELAXATION * max(abs(limit), 1.0), MOST_RELAXATION)


def _place(s: SolveState, entry: int, value: float, lower: float, upper: float) -> None:
    push = min(PUSH, s.numbers[at.BARRIER]) if s.words[at.IS_WARM] else PUSH
    least, most = lower, upper
    if lower > -math.inf:
        least += push * min(max(abs(lower), 1.0), upper - lower)
    if upper < math.inf:
        most -= push * min(max(abs(upper), 1.0), upper - lower)
    s.entries[entry] = min(max(value, least), most)
    # Limits that are a few roundings apart leave no room between them either.
    s.role[entry] = at.MOVING if lower < s.entries[entry] < upper else at.FIXED
    if s.role[entry] == at.MOVING and lower > -math.inf:
        _add_side(s, entry, 1.0, lower, upper == math.inf)
    if s.role[entry] == at.MOVING and upper < math.inf:
        _add_side(s, entry, -1.0, upper, lower == -math.inf)


def _add_side(s: SolveState, entry: int, sign: float, limit: float, is_alone: int) -> None:
    sides, side = s.sides, s.words[at.SIDES]
    s.words[at.SIDES] += 1
    sides.entry[side], sides.sign[side], sides.limit[side] = entry, sign, limit
    sides.damping[side], sides.gap[side] = sign if is_alone else 0.0, sign * (s.entries[entry] - limit)
    sides.multiplier[side] = 1.0


def choose_scales(s: SolveState) -> None:
    newton, steepest = s.newton, 0.0
    for k in range(s.n):
        steepest = max(steepest, abs(s.at.gradient[k]) if s.lower[k] < s.upper[k] else 0.0)
    s.numbers[at.OBJECTIVE_SCALE] = _scale_for(steepest)
    for row in range(s.m):
        s.row_scale[row] = 0.0
    for k in range(newton.jacobian_count):
        row, column = newton.rows[newton.hessian_count + k] - s.n, newton.columns[newton.hessian_count + k]
        if abs(s.at.jacobian[k]) > LARGEST_SLOPE and s.lower[column] < s.upper[column]:
            s.row_scale[row] = max(s.row_scale[row], abs(s.at.jacobian[k]))
    for row in range(s.m):
        s.row_scale[row] = _scale_for(s.row_scale[row])


def _scale_for(steepest: float) -> float:
    return max(LARGEST_SLOPE / steepest, LEAST_SCALE) if steepest > LARGEST_SLOPE else 1.0


def take_multipliers(s: SolveState, point: PrimalDual) -> None:
    """A side's multiplier is at least what the barrier gives it, so that no step is blocked at once."""
    sides, scale = s.sides, s.numbers[at.OBJECTIVE_SCALE]
    for row in range(s.m):
        s.multipliers[row] = 0.0 if s.role[s.n + row] == at.OFF else point.multipliers[row] * scale / s.row_scale[row]
    for side in range(s.words[at.SIDES]):
        entry = sides.entry[side]
        given = scale * point.bound_multipliers[entry] if entry < s.n else s.multipliers[entry - s.n]
        sides.multiplier[side] = max(-sides.sign[side] * given, s.numbers[at.BARRIER] / sides.gap[side])
