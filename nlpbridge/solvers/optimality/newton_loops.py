"""Newton's method on the KKT equations of the limits that hold a point, down to rounding. These are native routines.

It needs no sizes: its steps are the same in any units and from any origin. `sides` has -1 for each lower limit that is
held, and 1 for an upper one. The caller evaluates the problem into `kkt.e`, calls `advance`, and repeats while that
returns EVALUATE.

Some bounds are *singular*: a function has no finite derivative there, as `x * log(x)` has none at 0. Such a bound is
moved inward by a hair, and its variable steps in the logarithm of its distance, which soon reaches even 1e-40.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.linalg.multifrontal import DONE, NOT_FINITE
from nlpbridge.solvers.optimality.equations import (
    EFFECT,
    EPSILON,
    ERROR,
    FUN,
    GRADIENT_ROUNDING,
    ROW_ROUNDING,
    STRICT_ERROR,
    TRUST,
    magnitude,
    measure,
)
from nlpbridge.solvers.optimality.kkt_loops import (
    FIRST_LIFTED,
    Kkt,
    curves_downward,
    factorise_for_a_step,
    find_flat_direction,
    find_trust,
    multiply,
    solve,
)

SHIFT = 1e-11  # rounding moves a point along a flat direction by ε / SHIFT of its magnitude
KEPT_TERMS = 1e-3  # of those before a step: an equation whose terms all end at zero has no other measure
EXACT, NEARLY_EXACT = 0.03, 1e4  # errors, as multiples of what counts as rounding
SHORT = 1e-4  # of the largest variable: after so short a step, the factors serve again
CLEAR = 1e-3  # the most that a relative gap may be of a relative force, or the other way round, for a guess
FAINT = 1e-12  # an effect, relative to the largest
MOST_STEPS, FEW_STEPS = 50, 10
HAIR = 1e-60  # of a singular bound's first distance: as good as none, and its fifth power is still a normal number
FIRST_RADIUS = 4.0  # the longest step in the logarithm. It doubles while a variable keeps asking for more

EVALUATE, FINISHED = -1, -2  # any other answer is the status of a factorisation that needs more room
CLAIMED, HELD, STEPPED = range(3)  # how the point came about: from the solver, by a change of sides, or by a step

# Positions in `Steps.words`. The caller sets the first three, and zeros the others.
FACTORISATIONS, IS_THOROUGH, PHASE = range(3)  # how many are left; whether the strict error must be rounding too
COUNT, SINCE_CHANGE, MAY_REUSE = range(3, 6)
HAS_BEST, IS_FLAT, START_IS_UPWARD, BEST_IS_UPWARD, IS_CLEAN = range(6, 11)
MAY_NOT_GUESS, HAS_GUESSED, TRUST_IS_DUE, HAS_FLAT_DIRECTION, WORDS = range(11, 16)  # the caller may set the first
# Positions in `Steps.numbers`. The caller sets the first two, which only ever deny a point the quick way to success.
FARTHEST, MOST_VIOLATION, START_FUN, START_EFFECT, START_TRUST, BEST_ERROR, BEST_TRUST = range(7)
VIOLATION, OPTIMALITY, ERRORS = range(7, 10)  # the first two are those of a clean point, in the user's units
NUMBERS = ERRORS + MOST_STEPS + 1


class Snapshot(NamedTuple):
    values: Floats
    forces: Floats
    terms: Floats  # for the best point, its least terms
    sides: Floats


class Steps(NamedTuple):
    kkt: Kkt
    sides: Floats
    start: Snapshot
    best: Snapshot  # the point with the least error among those that are no worse than the start
    singular: Floats  # per variable: the bound, if it is singular, and otherwise NaN
    radius: Floats
    flat_direction: Floats  # at the best point, if it has one
    words: Longs
    numbers: Floats


def advance(s: Steps) -> int:
    e = s.kkt.e
    if s.words[PHASE] == CLAIMED:
        status = _begin(s)
        if status != DONE:
            return status
    else:
        measure(e)
    if _move_singular_bounds(s):
        return EVALUATE
    if e.figures[ERROR] != e.figures[ERROR]:
        return _finish(s, 0)
    changes = _count_wrong_sides(s)
    if s.words[PHASE] == STEPPED:
        is_best = _keep_if_best(s)
        is_exact = e.figures[STRICT_ERROR] <= EXACT / 100.0 if s.words[IS_THOROUGH] else e.figures[ERROR] <= EXACT
        if (not changes and (is_exact or _has_settled(s))) or s.words[COUNT] == MOST_STEPS:
            return _finish(s, is_best and not changes)
    if changes:
        s.words[SINCE_CHANGE] = s.words[MAY_REUSE] = 0
        if _correct_sides(s):
            s.words[PHASE] = HELD
            return EVALUATE
    if not s.words[MAY_REUSE]:
        _find_start_trust(s)
        status = _factorise_held(s) if s.words[FACTORISATIONS] else NOT_FINITE
        if status != DONE:
            return _finish(s, 0) if status == NOT_FINITE else status
    if not (s.words[COUNT] or s.words[START_IS_UPWARD]):
        s.words[TRUST_IS_DUE] = 1
    if not (s.words[COUNT] or changes or s.words[IS_THOROUGH]) and e.figures[ERROR] <= EXACT:
        return _finish(s, _keep_if_best(s))  # only the inertia was missing
    return EVALUATE if _step(s) else _finish(s, 0)


def _begin(s: Steps) -> int:
    """Tapia's indicator: a limit is active if it keeps over half its force in a step towards zero complementarity.

    An interior-point solver stops a little short of the active limits, with small forces on all the others.
    """
    kkt, e, sides, count, largest = s.kkt, s.kkt.e, s.sides, 0, 0.0
    for k in range(e.size):
        e.least_terms[k] = 0.0
    e.figures[TRUST] = s.numbers[START_TRUST] = 1.0
    measure(e)
    s.numbers[START_FUN], s.numbers[START_EFFECT] = e.figures[FUN], e.figures[EFFECT]
    for k in range(e.size):
        force, gap, is_equality = e.forces[k], e.gaps[k], e.lower[k] == e.upper[k]
        s.start.values[k], s.start.forces[k], s.start.terms[k] = e.values[k], force, e.terms[k]
        sides[k] = 1.0 if is_equality else 0.0 if force == 0.0 or not gap < math.inf else 1.0 if force > 0.0 else -1.0
        is_open = (
            sides[k] != 0.0 and not is_equality and gap > ROW_ROUNDING * (abs(e.values[k]) if k < e.n else e.terms[k])
        )
        kkt.diagonal[k] = 0.0 if not is_open else abs(force) / gap if k < e.n else -gap / abs(force)
        kkt.unknowns[k], kkt.right[k] = (sides[k] == 0.0 or is_open) if k < e.n else sides[k] != 0.0, _shortfall(s, k)
        s.start.sides[k], s.singular[k], count = sides[k], math.nan, count + is_open
        largest = max(largest, abs(e.values[k]) if k < e.n else 0.0)
    if e.figures[ERROR] != e.figures[ERROR]:
        return FINISHED
    if count and not _guess_sides(s, largest):
        status = factorise_for_a_step(kkt, SHIFT)
        if status != DONE:
            return FINISHED if status == NOT_FINITE else status
        solve(kkt)
        find_trust(kkt, e.forces, s.numbers, START_TRUST)
        s.words[START_IS_UPWARD] = not curves_downward(kkt)
    farthest, has_moved = 0.0, 0
    for k in range(e.size):
        if kkt.diagonal[k] != 0.0:
            kept = kkt.solution[k] * sides[k] / e.gaps[k] if k < e.n else 1.0 + kkt.solution[k] / e.forces[k]
            s.start.sides[k] = sides[k] = sides[k] if kept > 0.5 else 0.0
        if k < e.n and sides[k] != 0.0:
            farthest = max(farthest, abs(e.values[k] - _limit(s, k)))
        has_moved |= _hold(s, k)
        kkt.diagonal[k] = 0.0
    if s.words[FACTORISATIONS] < FEW_STEPS and farthest > 10.0 * SHORT * largest:
        return FINISHED  # the solver has not told the limits apart, and a few costly steps would not either
    s.words[PHASE] = HELD
    return EVALUATE if has_moved else DONE


def _guess_sides(s: Steps, largest: float) -> int:
    """Where every gap is far weaker or far stronger than its force, the indicator's factorisation can be spared."""
    e, diagonal = s.kkt.e, s.kkt.diagonal
    for k in range(e.size):
        size = largest if k < e.n else e.terms[k]
        s.kkt.scratch[k] = ratio = (
            abs(e.forces[k]) * size * size / (e.gaps[k] * e.figures[EFFECT])
            if diagonal[k] != 0.0 and e.figures[EFFECT] > 0.0
            else 1.0
        )
        if diagonal[k] != 0.0 and (s.words[MAY_NOT_GUESS] or not (ratio < CLEAR or ratio * CLEAR > 1.0)):
            return 0
    for k in range(e.size):
        if diagonal[k] != 0.0 and s.kkt.scratch[k] < 1.0:
            s.start.sides[k] = s.sides[k] = 0.0
        diagonal[k] = 0.0
    s.words[HAS_GUESSED] = 1
    return 1


def _limit(s: Steps, k: int) -> float:
    return s.kkt.e.upper[k] if s.sides[k] > 0.0 else s.kkt.e.lower[k]


def _shortfall(s: Steps, k: int) -> float:
    """The right-hand side of a step."""
    return s.kkt.e.forces[k] if k < s.kkt.e.n else _limit(s, k) - s.kkt.e.values[k]


def _hold(s: Steps, k: int) -> int:
    """Put a held variable on its bound, or take a free row's multiplier away. Returns whether that is a change."""
    e = s.kkt.e
    if k < e.n and s.sides[k] != 0.0 and e.values[k] != _limit(s, k):
        e.values[k] = _limit(s, k)
        return 1
    if k >= e.n and s.sides[k] == 0.0 and e.forces[k] != 0.0:
        e.forces[k] = 0.0
        return 1
    return 0


def _right_side_of(s: Steps, k: int) -> float:
    """A limit that pulls is released, and one that is crossed is held."""
    e, side = s.kkt.e, s.sides[k]
    if side == 0.0 and e.violations[k] > EXACT * ROW_ROUNDING * (e.terms[k] + e.unseen_terms[k]) * float(k >= e.n):
        return 1.0 if e.values[k] > e.upper[k] else -1.0
    pulls = -side * e.forces[k] > (
        EXACT * GRADIENT_ROUNDING * e.terms[k] if k < e.n and not _is_singular(s, k) else 0.0
    )
    return 0.0 if pulls and e.lower[k] < e.upper[k] else side


def _count_wrong_sides(s: Steps) -> int:
    """Also counts the limits that the last step met or left."""
    count, is_stepped = 0, s.words[PHASE] == STEPPED
    for k in range(s.kkt.e.size):
        count += _right_side_of(s, k) != s.sides[k] or (is_stepped and s.kkt.unknowns[k] != _is_unknown(s, k))
    return count


def _is_unknown(s: Steps, k: int) -> int:
    return s.sides[k] == 0.0 if k < s.kkt.e.n else s.sides[k] != 0.0


def _correct_sides(s: Steps) -> int:
    """Returns whether the point or a multiplier has changed."""
    has_moved = 0
    for k in range(s.kkt.e.size):
        side = _right_side_of(s, k)
        if side != s.sides[k] and _is_singular(s, k):
            s.kkt.e.values[k], has_moved = s.singular[k] - s.sides[k] * _first_distance(s, k), 1
        s.sides[k] = side
        has_moved |= _hold(s, k)
    if has_moved:
        s.words[COUNT] += s.words[COUNT] < MOST_STEPS - 1
    return has_moved and s.words[COUNT] < MOST_STEPS - 1


def _factorise_held(s: Steps) -> int:
    for k in range(s.kkt.e.size):
        s.kkt.unknowns[k] = _is_unknown(s, k)
    s.words[FACTORISATIONS] -= 1
    return factorise_for_a_step(s.kkt, SHIFT)


def _step(s: Steps) -> int:
    """Returns whether the new point is finite."""
    kkt, e, step, length = s.kkt, s.kkt.e, s.kkt.solution, 1.0
    for k in range(e.size):
        kkt.right[k] = _shortfall(s, k)
    is_regular = solve(kkt)
    if not is_regular:
        length = _meet_the_first_limit(s)
    longest, largest = 0.0, 0.0
    for k in range(e.size):
        if not abs(step[k]) < math.inf:
            return 0
        e.least_terms[k] = KEPT_TERMS * e.own_terms[k]
        if k >= e.n:
            e.forces[k] += length * step[k]
        else:
            longest, largest = max(longest, abs(step[k])), max(largest, abs(e.values[k]))
            e.values[k] = e.values[k] + length * step[k] if not _is_singular(s, k) else _in_logarithm(s, k, length)
            if not e.lower[k] <= e.values[k] <= e.upper[k]:
                s.sides[k] = 1.0 if e.values[k] > e.upper[k] else -1.0
        _hold(s, k)
    s.words[MAY_REUSE] = not s.words[MAY_REUSE] and not s.words[IS_THOROUGH] and longest <= SHORT * largest
    s.words[PHASE], s.words[COUNT] = STEPPED, s.words[COUNT] + 1
    return 1


def _meet_the_first_limit(s: Steps) -> float:
    """With too few limits held, or too many, the step is a ray. It ends where a limit is met or loses its force."""
    e, ray, changes, lengths, length = s.kkt.e, s.kkt.solution, s.kkt.scratch, s.kkt.right, 1.0
    multiply(s.kkt.matrix, e.size, ray, changes)
    for k in range(e.size):
        move, force_change = ray[k] if k < e.n else changes[k], -changes[k] if k < e.n else ray[k]
        margin, rate = s.sides[k] * e.forces[k], -s.sides[k] * force_change
        if s.sides[k] == 0.0:
            margin, rate = e.upper[k] - e.values[k] if move > 0.0 else e.values[k] - e.lower[k], abs(move)
        lengths[k] = max(margin, 0.0) / rate if rate > 0.0 and e.lower[k] < e.upper[k] else math.inf
        length, changes[k] = min(length, lengths[k]), move
    for k in range(e.size):
        if lengths[k] <= length * (1.0 + 1e-9):
            s.sides[k] = 0.0 if s.sides[k] != 0.0 else 1.0 if changes[k] > 0.0 else -1.0
    return length


def _has_settled(s: Steps) -> int:
    """Whether the error, in the start's terms, has stopped falling. At a flat minimum it falls by a steady factor."""
    e, errors, last, error = s.kkt.e, s.numbers, ERRORS + s.words[SINCE_CHANGE], 0.0
    for k in range(e.size):
        if e.residuals[k] > 0.0:
            error = max(
                error,
                e.residuals[k]
                / max((s.start.terms[k] or e.terms[k]) + e.unseen_terms[k] * float(not s.words[IS_THOROUGH]), 1e-300),
            )
    errors[last], s.words[SINCE_CHANGE] = error, s.words[SINCE_CHANGE] + 1
    if last >= ERRORS + 2 and errors[last - 1] > 0.0 and errors[last - 2] > 0.0:
        earlier, latest = errors[last - 1] / errors[last - 2], error / errors[last - 1]
        is_steady = 0.1 < latest < 0.9 and abs(latest - earlier) < 0.01 * latest
        s.words[IS_FLAT] = is_steady and errors[last - 2] > ROW_ROUNDING  # rounding may fall steadily by chance
        if latest > 0.1:
            s.words[MAY_REUSE] = 0
    if s.words[IS_FLAT]:
        return error < NEARLY_EXACT * ROW_ROUNDING
    patience, before, since = 1 if e.figures[ERROR] <= 1.0 else 3, math.inf, math.inf
    for at in range(ERRORS, last + 1):
        if at <= last - patience:
            before = min(before, errors[at])
        else:
            since = min(since, errors[at])
    return since > 0.9 * before


def _keep_if_best(s: Steps) -> int:
    """The steps may raise the objective only by what it costs to mend the start's violations."""
    e, start, best_error = s.kkt.e, s.start, s.numbers[BEST_ERROR]
    if s.words[HAS_BEST] and best_error <= NEARLY_EXACT and e.figures[ERROR] > max(best_error, 1.0):
        return 0
    allowed = ROW_ROUNDING * (abs(s.numbers[START_FUN]) + s.numbers[START_EFFECT])
    for k in range(e.size):
        value = start.values[k]
        slack = max(max(e.lower[k] - value, value - e.upper[k]), 0.0) + ROW_ROUNDING * (
            abs(value) if k < e.n else start.terms[k]
        )
        allowed += 2.0 * magnitude(max(abs(e.forces[k]), abs(start.forces[k])) * slack)
    if not e.figures[FUN] <= s.numbers[START_FUN] + allowed:
        return 0
    for k in range(e.size):
        s.best.values[k], s.best.forces[k] = e.values[k], e.forces[k]
        s.best.terms[k], s.best.sides[k] = e.least_terms[k], s.sides[k]
    s.words[HAS_BEST], s.words[BEST_IS_UPWARD], s.numbers[BEST_ERROR] = 1, not curves_downward(s.kkt), e.figures[ERROR]
    return 1


def _find_start_trust(s: Steps) -> None:
    """By the first factors. Only a point that is not clean needs it, so it waits for as long as they last."""
    if s.words[TRUST_IS_DUE]:
        find_trust(s.kkt, s.start.forces, s.numbers, START_TRUST)
        s.words[TRUST_IS_DUE] = 0


def _finish(s: Steps, is_at_best: int) -> int:
    if s.words[HAS_BEST]:
        _judge_best(s, is_at_best)
    if not s.words[IS_CLEAN]:
        _find_start_trust(s)
    return FINISHED


def _judge_best(s: Steps, is_at_best: int) -> None:
    """A point is *clean* if it is certified, and no search of the verdict has any reason to begin."""
    kkt, e = s.kkt, s.kkt.e
    find_trust(kkt, s.best.forces, s.numbers, BEST_TRUST)
    for k in range(e.n):
        s.best.terms[k] *= s.numbers[BEST_TRUST]
    s.words[BEST_IS_UPWARD] &= is_at_best
    s.words[HAS_FLAT_DIRECTION] = s.words[BEST_IS_UPWARD] and find_flat_direction(kkt, s.flat_direction)
    # A limit that is held but not pressed could be left for free, so the inertia proves too little.
    for k in range(e.size):
        is_pressed = abs(e.forces[k]) > (GRADIENT_ROUNDING * e.terms[k] if k < e.n else 0.0)
        s.words[BEST_IS_UPWARD] &= s.sides[k] == 0.0 or is_pressed or e.lower[k] == e.upper[k]
    largest, least = 0.0, FAINT * max(e.figures[EFFECT], abs(e.figures[FUN]))
    for k in range(e.n):
        largest = max(largest, abs(e.values[k]))
    is_strict = s.words[BEST_IS_UPWARD] and not (s.words[IS_FLAT] or s.words[HAS_FLAT_DIRECTION])
    is_clean = is_strict and e.figures[ERROR] <= 1.0 and s.numbers[BEST_TRUST] == 1.0
    for k in range(e.size):
        kkt.scratch[k] = float(e.stiffness[k] * largest * largest > least)  # zero where a variable may be on a plateau
        is_clean &= abs(e.values[k]) <= s.numbers[FARTHEST] if k < e.n else e.violations[k] <= s.numbers[MOST_VIOLATION]
    for at in range(e.jacobian.entries):
        row, column = e.n + e.jacobian.rows[at], e.jacobian.columns[at]
        if kkt.scratch[column] == 0.0 and s.sides[row] != 0.0:
            kkt.scratch[column] = float(abs(e.jacobian.values[at]) * largest > FAINT * e.terms[row])
    for k in range(kkt.words[FIRST_LIFTED]):
        is_clean &= s.sides[k] != 0.0 or kkt.scratch[k] > 0.0
    s.words[IS_CLEAN], s.numbers[VIOLATION], s.numbers[OPTIMALITY] = is_clean, 0.0, 0.0
    for k in range(e.size if is_clean else 0):
        error = e.residuals[k] if k < e.n else abs(e.forces[k]) * min(e.gaps[k], 1.0)
        s.numbers[VIOLATION], s.numbers[OPTIMALITY] = (
            max(s.numbers[VIOLATION], e.violations[k]),
            max(s.numbers[OPTIMALITY], error),
        )
        if k < e.n and e.gaps[k] > 0.0:
            s.best.forces[k] = 0.0


# Singular bounds.


def _is_singular(s: Steps, k: int) -> int:
    return s.singular[k] == s.singular[k]


def _move_singular_bounds(s: Steps) -> int:
    """Returns whether any more have been found."""
    e, count = s.kkt.e, 0
    for k in range(e.n):
        is_new = not _is_singular(s, k) and not abs(e.forces[k]) + e.stiffness[k] < math.inf
        if is_new and e.lower[k] < e.upper[k] and (e.values[k] == e.lower[k] or e.values[k] == e.upper[k]):
            s.singular[k], s.radius[k], count = e.values[k], FIRST_RADIUS, count + 1
            hair = max(HAIR * _first_distance(s, k), 4.0 * EPSILON * abs(e.values[k]))
            if e.values[k] == e.lower[k]:
                e.values[k] = e.lower[k] = e.lower[k] + hair
            else:
                e.values[k] = e.upper[k] = e.upper[k] - hair
    return count


def _first_distance(s: Steps, k: int) -> float:
    """Where the solver left the variable. If that was on the bound, any small distance will do to begin with."""
    return max(abs(s.start.values[k] - s.singular[k]), 8.0 * EPSILON * abs(s.singular[k])) or 1e-20


def _in_logarithm(s: Steps, k: int, length: float) -> float:
    value, distance = s.kkt.e.values[k], s.kkt.e.values[k] - s.singular[k]
    wanted = length * s.kkt.solution[k] / distance
    taken = min(max(wanted, -s.radius[k]), FIRST_RADIUS)
    s.radius[k] = min(2.0 * s.radius[k], 256.0) if wanted < taken else FIRST_RADIUS
    if abs(taken) < 1e-4:
        return value + taken * distance
    factor = 1.0 + taken / 1024.0
    for _ in range(10):  # near enough to the exponential
        factor *= factor
    return s.singular[k] + distance * factor
