"""The first steps from a warm start: Newton's method on the limits that seem active, with no barrier.

Near a solution a barrier is in the way. A small one blocks the step wherever a limit becomes active or ceases to be,
and a large one has to be brought down again. So each step here is a full one. A limit that it crosses is held in the
next, and one whose multiplier gets the wrong sign is let go: the primal-dual active-set method. That converges only
from nearby, so when the error stops falling, the barrier method takes over from the best point.
"""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import DERIVATIVES, VALUES, move_to, want
from nlpbridge.solvers.backends.interior.measures import export, find_slopes
from nlpbridge.solvers.backends.interior.start import lower_limit, place_inside, upper_limit
from nlpbridge.solvers.backends.interior.state import SolveState

NEAR = 1e-4  # a start this close to a bound, relatively, is put on it if its multiplier is the larger
PROGRESS, MOST_IDLE_STEPS, MOST_GROWTH = 0.5, 2, 1e3  # each as compared with the least error so far


def place_on_bounds(s: SolveState) -> int:
    s.words[at.IS_ACTIVE_SET], s.numbers[at.BEST_ERROR] = 1, math.inf
    for k in range(s.n):
        value, force = min(max(s.start.x[k], s.lower[k]), s.upper[k]), s.start.bound_multipliers[k]
        limit = upper_limit(s, k) if force > 0.0 else lower_limit(s, k)
        is_held = abs(limit - value) < min(abs(force), NEAR * max(abs(value), 1.0))
        s.entries[k], s.role[k] = limit if is_held else value, at.MOVING
        s.trial[k] = limit + force if is_held else value  # as if a step had crossed the bound
        s.best.x[k], s.best.bound_multipliers[k] = value, force
    for row in range(s.m):
        s.best.multipliers[row], s.role[s.n + row] = s.start.multipliers[row], at.MOVING
    move_to(s, s.entries)
    return want(s, VALUES | DERIVATIVES, at.STARTING)


def choose_active_limits(s: SolveState) -> None:
    """Set each entry's role, and the slopes."""
    switches, has_fixed = 0, 0
    for row in range(s.m):
        entry, scale = s.n + row, s.row_scale[row]
        lower, upper = scale * lower_limit(s, entry), scale * upper_limit(s, entry)
        pushed = scale * s.at.constraints[row] + s.multipliers[row]
        role = at.OFF if lower <= pushed <= upper and lower < upper else at.FIXED
        switches |= role != s.role[entry]
        s.entries[entry], s.role[entry] = min(max(pushed, lower), upper), role
        if role == at.OFF or (lower < upper and s.multipliers[row] * (pushed - s.entries[entry]) < 0.0):
            s.multipliers[row] = 0.0
    find_slopes(s)
    is_used, has_looked = s.newton.remainder, 0
    for k in range(s.n):
        value, slope = s.entries[k], s.slope[k]
        is_pressed = (value == s.lower[k] and slope >= 0.0) or (value == s.upper[k] and slope <= 0.0)
        # A lifted kink far from its row's limit is in no equation.
        if slope == 0.0 and s.at.gradient[k] == 0.0 and s.newton.may_be_idle[k]:
            has_looked = has_looked or _mark_used_variables(s, is_used)
            is_pressed |= is_used[k] == 0.0
        role = at.FIXED if is_pressed else at.MOVING
        switches, has_fixed = switches | (role != s.role[k]), has_fixed | is_pressed
        s.role[k] = role
    s.words[at.HAS_SWITCHED], s.words[at.HAS_FIXED] = switches, has_fixed


def _mark_used_variables(s: SolveState, is_used: Floats) -> int:
    """Those in the Hessian or in a held row."""
    newton = s.newton
    for k in range(s.n):
        is_used[k] = 0.0
    for triplet in range(newton.hessian_count + newton.jacobian_count):
        row = newton.rows[triplet]
        if row < s.n or s.role[row] != at.OFF:
            is_used[row] = is_used[newton.columns[triplet]] = 1.0
    return 1


def hold_crossed_bounds(s: SolveState) -> None:
    """Whatever their slopes say. This comes after the error is measured, so that a wrong sign counts in that."""
    for k in range(s.n):
        if s.trial[k] != s.entries[k] and s.role[k] == at.MOVING:
            s.role[k], s.words[at.HAS_FIXED], s.words[at.HAS_SWITCHED] = at.FIXED, 1, 1


def is_promising(s: SolveState) -> int:
    """Keeps the iterate if it is the best so far."""
    # Not the scaled error: limits that conflict give huge multipliers, which would excuse it.
    error, best = max(s.numbers[at.PRIMAL_ERROR], s.numbers[at.DUAL_ERROR]), s.numbers[at.BEST_ERROR]
    s.words[at.IDLE_RUN] = 0 if error <= PROGRESS * best else s.words[at.IDLE_RUN] + 1
    if error < best:
        s.numbers[at.BEST_ERROR] = error
        export(s, s.best)
    return s.words[at.IDLE_RUN] <= MOST_IDLE_STEPS and error <= MOST_GROWTH * best


def take_full_step(s: SolveState) -> int:
    for k in range(s.n + s.m):
        if not abs(s.newton.solution[k]) < math.inf:
            return turn_to_barrier(s)
    for k in range(s.n):
        s.trial[k] = s.entries[k] + s.step.entries[k]
        s.entries[k] = min(max(s.trial[k], s.lower[k]), s.upper[k])
    for row in range(s.m):
        s.multipliers[row] += s.step.multipliers[row]
    move_to(s, s.entries)
    return want(s, VALUES | DERIVATIVES, at.EXAMINING)


def turn_to_barrier(s: SolveState) -> int:
    s.words[at.IS_RESTART], s.words[at.SINGULAR_RUN] = s.words[at.LOGGED] > 0, 0
    return place_inside(s, s.best, s.numbers[at.BEST_ERROR])
