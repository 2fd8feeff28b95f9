"""The Newton step on the primal-dual equations (section 2.2), with the correction of the inertia (section 3.1).

    [ H + curvature + shift    Jᵀ                                  ] [ variables'  step ]
    [ J                        -1 / (curvature + shift) - row shift ] [ multipliers' step ]

An equality has no slack to move, and so only the row shift. A fixed variable, or a row that is off, keeps its place
with nothing but a diagonal entry. So the pattern is the same whatever the limits are.
"""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats, call_address
from nlpbridge.linalg import front, multifrontal, sequence
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.state import Direction, NewtonSystem, SolveState

DAMPING = 1e-5  # a linear term that keeps an entry with one side from running away (section 3.7)
FIRST_SHIFT, LEAST_SHIFT, MOST_SHIFT = 1e-4, 1e-20, 1e40
FIRST_GROWTH, GROWTH, DECAY = 100.0, 8.0, 1.0 / 3.0
FIRST_ROW_SHIFT, LEAST_BARRIER_FOR_SHIFT = 1e-8, 1e-9
ALWAYS_SINGULAR = 3  # after so many iterations that needed the row shift, it is not tried without
FIRST_THRESHOLD, LAST_THRESHOLD = 1e-8, 0.1
ACCURATE, USABLE, MOST_REFINEMENTS = 1e-10, 1e-5, 10  # for the remainder of a solution, relative to its terms
LARGEST_ESTIMATE = 1e3  # of a first multiplier; beyond it the rows are nearly dependent, and zero is the better start
REGULAR, SINGULAR, NOT_CONVEX, NO_ROOM = range(4)


def assemble(s: SolveState) -> None:
    """All but the diagonal. The Hessian's values are in place already."""
    newton, role = s.newton, s.role
    for k in range(newton.hessian_count if s.words[at.HAS_FIXED] else 0):
        if role[newton.rows[k]] | role[newton.columns[k]]:
            newton.values[k] = 0.0
    for row in range(s.n, s.n + s.m):
        scale = 0.0 if role[row] == at.OFF else s.row_scale[row - s.n]
        for k in range(newton.row_start[row], newton.row_start[row + 1]):
            value = scale * s.at.jacobian[k - newton.hessian_count]
            newton.values[k] = 0.0 if role[newton.columns[k]] else value


def differentiate_barrier(s: SolveState) -> None:
    newton, sides, barrier = s.newton, s.sides, s.numbers[at.BARRIER]
    for k in range(s.n + s.m):
        newton.curvature[k] = newton.repulsion[k] = 0.0
    for side in range(s.words[at.SIDES]):
        entry, inverse = sides.entry[side], 1.0 / sides.gap[side]
        newton.curvature[entry] += sides.multiplier[side] * inverse
        newton.repulsion[entry] += barrier * (DAMPING * sides.damping[side] - sides.sign[side] * inverse)


def reset_shifts(s: SolveState) -> None:
    s.numbers[at.SHIFT] = 0.0
    s.numbers[at.ROW_SHIFT] = _row_shift(s) if s.words[at.SINGULAR_RUN] >= ALWAYS_SINGULAR else 0.0


def _row_shift(s: SolveState) -> float:
    return FIRST_ROW_SHIFT * math.sqrt(math.sqrt(max(s.numbers[at.BARRIER], LEAST_BARRIER_FOR_SHIFT)))


def find_step(s: SolveState) -> int:
    """Shift the diagonal until the step is one of descent. After NEEDS_MEMORY it goes on where it was."""
    numbers = s.numbers
    while True:
        kind = _factorise(s)
        if kind == NO_ROOM:
            return at.NEEDS_MEMORY
        if kind == REGULAR and solve(s, s.residual, s.step):
            break
        if kind == REGULAR and s.newton.counts[sequence.IN_USE] != sequence.NO_SCHEDULE:
            s.newton.counts[sequence.IN_USE] = sequence.NO_SCHEDULE
        elif kind == REGULAR and numbers[at.THRESHOLD] < LAST_THRESHOLD:
            numbers[at.THRESHOLD] = min(100.0 * numbers[at.THRESHOLD], LAST_THRESHOLD)
            s.newton.tallies[front.SCALED] = 0
        elif kind != NOT_CONVEX and s.m and not numbers[at.ROW_SHIFT]:
            numbers[at.ROW_SHIFT] = _row_shift(s)
        elif s.words[at.IS_ACTIVE_SET] or not _raise_shift(s):
            return at.NO_DIRECTION
    numbers[at.LAST_SHIFT] = numbers[at.SHIFT] or numbers[at.LAST_SHIFT]
    s.words[at.SINGULAR_RUN] = s.words[at.SINGULAR_RUN] + 1 if numbers[at.ROW_SHIFT] else 0
    return at.RUNNING


def _raise_shift(s: SolveState) -> int:
    shift, last = s.numbers[at.SHIFT], s.numbers[at.LAST_SHIFT]
    if shift:
        s.numbers[at.SHIFT] = shift * (GROWTH if last and shift < 1e5 * last else FIRST_GROWTH)
    else:
        s.numbers[at.SHIFT] = max(LEAST_SHIFT, DECAY * last) if last else FIRST_SHIFT
    return s.numbers[at.SHIFT] <= MOST_SHIFT


def _compliance(s: SolveState, entry: int) -> float:
    """How far a slack moves for each unit of force on it."""
    if s.role[entry] != at.MOVING:
        return 0.0
    return 1.0 / max(s.newton.curvature[entry] + s.numbers[at.SHIFT], 1e-100)


def _factorise(s: SolveState) -> int:
    newton, numbers = s.newton, s.numbers
    diagonal = newton.hessian_count + newton.jacobian_count
    for k in range(s.n):
        newton.values[diagonal + k] = 1.0 if s.role[k] else newton.curvature[k] + numbers[at.SHIFT]
    for k in range(s.n, s.n + s.m):
        newton.values[diagonal + k] = -1.0 if s.role[k] == at.OFF else -_compliance(s, k) - numbers[at.ROW_SHIFT]
    status = call_address(newton.factorise, s.words[at.SYSTEM], newton.values, numbers[at.THRESHOLD])
    if status != multifrontal.DONE and status != multifrontal.NOT_FINITE:
        s.words[at.CULPRIT] = status
        return NO_ROOM
    s.words[at.FACTORISATIONS] += 1
    if status == multifrontal.NOT_FINITE or newton.tallies[front.ZERO] or newton.tallies[front.NEGATIVE] < s.m:
        return SINGULAR
    return REGULAR if newton.tallies[front.NEGATIVE] == s.m else NOT_CONVEX


def solve(s: SolveState, residual: Floats, step: Direction) -> int:
    """The step that removes this residual, with the latest factors. Returns whether it is accurate enough to use."""
    newton, n = s.newton, s.n
    for k in range(n):
        newton.right[k] = 0.0 if s.role[k] else -s.slope[k] - newton.repulsion[k]
    for k in range(n, n + s.m):
        newton.right[k] = -residual[k - n] - (s.slope[k] + newton.repulsion[k]) * _compliance(s, k)
    if s.words[at.IS_ACTIVE_SET]:  # each of its steps is judged by the error that it leaves
        for k in range(n + s.m):
            newton.solution[k] = newton.right[k]
        call_address(newton.substitute, s.words[at.SYSTEM], newton.solution)
    is_usable = s.words[at.IS_ACTIVE_SET] or _refine(newton, s.words[at.SYSTEM], n + s.m)
    for k in range(n):
        step.entries[k] = newton.solution[k]
    for k in range(n, n + s.m):
        step.multipliers[k - n] = newton.solution[k]
        step.entries[k] = (newton.solution[k] - s.slope[k] - newton.repulsion[k]) * _compliance(s, k)
    return is_usable


def _refine(newton: NewtonSystem, system: int, size: int) -> int:
    """Iterative refinement (section 3.10), for as long as it helps."""
    largest_right, ratio = 0.0, math.inf
    for k in range(size):
        newton.solution[k], newton.remainder[k] = 0.0, newton.right[k]
        largest_right = max(largest_right, abs(newton.right[k]))
    for _ in range(MOST_REFINEMENTS if largest_right else 0):
        call_address(newton.substitute, system, newton.remainder)
        for k in range(size):
            newton.solution[k] += newton.remainder[k]
        _find_remainder(newton, size)
        largest, left = 0.0, 0.0
        for k in range(size):
            if not abs(newton.remainder[k]) < math.inf:
                return 0
            largest, left = max(largest, abs(newton.solution[k])), max(left, abs(newton.remainder[k]))
        before, ratio = ratio, left / (min(largest, 1e6 * largest_right) + largest_right)
        if ratio <= ACCURATE or ratio > 0.9 * before:
            break
    return ratio <= USABLE or not largest_right


def _find_remainder(newton: NewtonSystem, size: int) -> None:
    solution, remainder, diagonal = newton.solution, newton.remainder, newton.hessian_count + newton.jacobian_count
    for row in range(size):
        own = solution[row]
        left = newton.right[row] - newton.values[diagonal + row] * own
        for k in range(newton.row_start[row], newton.row_start[row + 1]):
            column, value = newton.columns[k], newton.values[k]
            left -= value * solution[column]
            remainder[column] -= value * own
        remainder[row] = left  # only later rows add to it, so the diagonal counts once


def estimate_multipliers(s: SolveState) -> int:
    """Those that leave the least of the slopes: the same system, with the identity for the Hessian (section 3.6)."""
    newton, sides = s.newton, s.sides
    for k in range(newton.hessian_count):
        newton.values[k] = 0.0
    for k in range(s.n + s.m):
        newton.curvature[k], newton.repulsion[k] = 1.0, 0.0
    for side in range(s.words[at.SIDES]):
        newton.repulsion[sides.entry[side]] -= sides.sign[side] * sides.multiplier[side]
    for row in range(s.m):
        s.residual[row] = 0.0
    assemble(s)
    kind = _factorise(s)
    if kind == NO_ROOM:
        return at.NEEDS_MEMORY
    newton.tallies[front.SCALED] = 0  # the later matrices are not like this one
    is_usable = kind == REGULAR and solve(s, s.residual, s.step)
    for row in range(s.m):
        is_usable = is_usable and abs(s.step.multipliers[row]) <= LARGEST_ESTIMATE
    for row in range(s.m if is_usable else 0):
        s.multipliers[row] = s.step.multipliers[row]
    return at.RUNNING
