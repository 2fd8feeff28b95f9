"""Factorising and solving by a schedule: no search for pivots, no scaling, and no fronts to assemble.

A pivot that is too small adds huge terms to later ones, in which they cancel. So each diagonal entry is compared with
the sum of the magnitudes of its terms. That test is the same in any units, and fails for a zero or a NaN too.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Floats, splat, store_quad
from nlpbridge.linalg.schedule import Schedule

POOR = -1


class ReplayedFactors(NamedTuple):
    lower: Floats  # L, at the schedule's places; where D would be lies its inverse
    terms: Floats  # per column: the sum of the magnitudes of what has been subtracted from its diagonal
    unscaled: Floats  # the present block's columns of L·D
    work: Floats


def replay(plan: Schedule, f: ReplayedFactors, size: int, entries: int, values: Floats, least: float) -> int:
    """Returns the number of negative pivots, or POOR if one is not above `least` times its terms."""
    a, start, negative, target = f.lower, plan.column_start, 0, 0
    for at in range(0, start[size], 4):
        store_quad(a, at, splat(0.0))
    for column in range(size):
        f.terms[column] = 0.0
    for triplet in range(entries):
        a[plan.places[triplet]] += values[triplet]
    for block in range(plan.block_count[0]):
        first, end = plan.block_start[block], plan.block_start[block + 1]
        border = start[end] - start[end - 1] - 1
        if end - first == 1:
            pivot = a[start[first]]
            if not abs(pivot) > least * (f.terms[first] + abs(pivot)):
                return POOR
            negative += pivot < 0.0
            _eliminate_alone(plan, f, start[first], border, target)
        else:
            found = _eliminate_block(plan, f, first, end, least)
            if found == POOR:
                return POOR
            negative += found
            if end - first == 2:
                _subtract_two(plan, f, first, border, target)
            else:
                _subtract_four(plan, f, first, end, border, target)
        target += border * (border + 1) >> 1
    return negative


def _eliminate_alone(plan: Schedule, f: ReplayedFactors, diagonal: int, border: int, target: int) -> None:
    a, end = f.lower, diagonal + 1 + border
    a[diagonal] = inverse = 1.0 / a[diagonal]
    for left in range(diagonal + 1, end):
        factor = a[left] * inverse
        f.terms[plan.rows[left]] += abs(factor * a[left])
        for below in range(left, end):
            a[plan.targets[target + below - left]] -= factor * a[below]
        a[left], target = factor, target + end - left


def _eliminate_block(plan: Schedule, f: ReplayedFactors, first: int, end: int, least: float) -> int:
    """Turn its columns into L, and keep them as they were in `unscaled`. Returns as `replay` does."""
    a, start, negative, column = f.lower, plan.column_start, 0, first
    while column < end:
        here = start[column]
        p = a[here]
        if plan.is_paired[column]:
            q, r = a[here + 1], a[start[column + 1]]
            determinant = p * r - q * q
            terms = (f.terms[column] + abs(p)) * (f.terms[column + 1] + abs(r)) + q * q
            if not abs(determinant) > least * terms:
                return POOR
            negative += 1 if determinant < 0.0 else 2 * (p < 0.0)
            inverse = 1.0 / determinant
            a[here], a[here + 1], a[start[column + 1]] = r * inverse, -q * inverse, p * inverse
            _divide_pair(plan, f, column, start[first])
            _update_block(plan, f, column, column + 2, end, start[first])
            _update_block(plan, f, column + 1, column + 2, end, start[first])
            column += 2
        else:
            if not abs(p) > least * (f.terms[column] + abs(p)):
                return POOR
            negative += p < 0.0
            a[here] = inverse = 1.0 / p
            for at in range(here + 1, start[column + 1]):
                entry = a[at]
                f.unscaled[at - start[first]], a[at] = entry, entry * inverse
                f.terms[plan.rows[at]] += abs(entry * entry * inverse)
            _update_block(plan, f, column, column + 1, end, start[first])
            column += 1
    return negative


def _divide_pair(plan: Schedule, f: ReplayedFactors, column: int, origin: int) -> None:
    a, left, right = f.lower, plan.column_start[column], plan.column_start[column + 1]
    first, coupling, second, apart = a[left], a[left + 1], a[right], right - left - 1
    for at in range(left + 2, right):
        u, v = a[at], a[at + apart]
        f.unscaled[at - origin], f.unscaled[at + apart - origin] = u, v
        a[at], a[at + apart] = first * u + coupling * v, coupling * u + second * v
        f.terms[plan.rows[at]] += abs(first * u * u) + abs(2.0 * coupling * u * v) + abs(second * v * v)


def _update_block(plan: Schedule, f: ReplayedFactors, column: int, begin: int, end: int, origin: int) -> None:
    """Subtract one column's share from the block's own later columns."""
    a, start = f.lower, plan.column_start
    for later in range(begin, end):
        source, at, stop = start[column] + later - column, start[later], start[later + 1]
        factor, offset = a[source], source - origin - at
        for place in range(at, stop):
            a[place] -= factor * f.unscaled[place + offset]


def _subtract_two(plan: Schedule, f: ReplayedFactors, first: int, border: int, target: int) -> None:
    a, unscaled, origin = f.lower, f.unscaled, plan.column_start[first]
    one, two = 2, border + 3  # where the border begins in each column
    for left in range(border):
        u, v = a[origin + one + left], a[origin + two + left]
        for below in range(left, border):
            a[plan.targets[target + below - left]] -= u * unscaled[one + below] + v * unscaled[two + below]
        target += border - left


def _subtract_four(plan: Schedule, f: ReplayedFactors, first: int, end: int, border: int, target: int) -> None:
    """A block of three has its last column twice, the second time with no weight."""
    a, unscaled, start, origin = f.lower, f.unscaled, plan.column_start, plan.column_start[first]
    one, two = start[first + 1] - border - origin, start[first + 2] - border - origin
    three, four, weight = start[first + 3] - border - origin, start[end] - border - origin, float(end - first - 3)
    for left in range(border):
        t, u = a[origin + one + left], a[origin + two + left]
        v, w = a[origin + three + left], weight * a[origin + four + left]
        for below in range(left, border):
            total = t * unscaled[one + below] + u * unscaled[two + below]
            a[plan.targets[target + below - left]] -= total + v * unscaled[three + below] + w * unscaled[four + below]
        target += border - left


def substitute_replayed(plan: Schedule, f: ReplayedFactors, size: int, x: Floats) -> None:
    a, work, start, rows = f.lower, f.work, plan.column_start, plan.rows
    for column in range(size):
        work[column] = x[plan.order[column]]
    column = 0
    while column < size:
        here, stop, u = start[column], start[column + 1], work[column]
        if plan.is_paired[column]:
            v, apart = work[column + 1], stop - here - 1
            for at in range(here + 2, stop):
                work[rows[at]] -= a[at] * u + a[at + apart] * v
            work[column], work[column + 1] = a[here] * u + a[here + 1] * v, a[here + 1] * u + a[stop] * v
            column += 2
        else:
            for at in range(here + 1, stop):
                work[rows[at]] -= a[at] * u
            work[column] = a[here] * u
            column += 1
    column = size - 1
    while column >= 0:
        here, stop, v = start[column], start[column + 1], work[column]
        # The nearest row was found last, so it comes last here too.
        if column and plan.is_paired[column - 1]:
            u, apart = work[column - 1], stop - here
            for at in range(stop - 1, here, -1):
                known = work[rows[at]]
                u, v = u - a[at - apart] * known, v - a[at] * known
            work[column - 1] = x[plan.order[column - 1]] = u
            work[column] = x[plan.order[column]] = v
            column -= 2
        else:
            for at in range(stop - 1, here, -1):
                v -= a[at] * work[rows[at]]
            work[column] = x[plan.order[column]] = v
            column -= 1
