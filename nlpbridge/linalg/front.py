"""Dense work on one front: threshold pivoting with 1 × 1 and 2 × 2 pivots, and the update of the rest.

A front's *panel* holds the columns that may be pivots, one after another, each padded with zeros to `height`, a
multiple of four. Only the lower triangle counts. Above it lies finite rubbish, so that loops can work on whole quads.
An eliminated column holds L·D, with zeros from the start of its quad down to its pivot block.

A pivot must not be small beside the rest of its column, as measured in the scaled matrix. A column that fails is tried
with a partner, then again after other pivots, and in the end is *delayed*: left to the parent front.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Ints, Longs, larger, load_quad, quad_max, splat, store_quad

BLOCK = 16  # columns that are pivoted among before the later ones are updated; a multiple of four
DEPTH = 48  # pivots per pass over what they update, so that their columns stay in the cache
PREFERRED = 0.01  # pivots this good give solutions that need no refinement, which costs more than finding them
MOST_DELAYED, MOST_CARRIED = 24, 32  # columns that may wait for such a pivot: for the parent, and for the next block
MOST_WAITING = 256  # and from all fronts together
NEGLIGIBLE = 1e-20  # a scaled column below this is zero; tiny pivots are often right, if nothing cancelled
# Positions in `Factors.tallies`: the counts of negative and of zero pivots, and whether `scale` has been set.
NEGATIVE, ZERO, SCALED, TALLIES = range(4)


class Factors(NamedTuple):
    """L·D and the inverse of D, front after front, with the space to compute them in."""

    panels: Floats
    panels_capacity: int
    indices: Ints  # each front's rows, in the order that pivoting left them in
    indices_capacity: int
    stack: Floats  # two stacks, each of this capacity
    stack_capacity: int
    eliminated: Ints  # per front
    rows: Ints  # per front, with those that were delayed
    stacked_at: Longs  # per front: where its remainder lies
    indices_at: Longs
    inverse: Floats  # per pivot, from 1 on: the diagonal of D⁻¹
    coupling: Floats  # and its entry with the next pivot, which is zero outside a 2 × 2 block
    scale: Floats  # per row of the matrix
    work: Floats  # per row of a front: its scale, or its entry of the right-hand side
    packed: Floats
    masks: Floats  # four zeros, then four ones
    tallies: Longs


def eliminate(
    f: Factors, panel: int, height: int, candidates: int, indices: int, first: int, threshold: float, waiting: int
) -> int:
    """Pivot on as many candidates as are safe, and return their number. `first` is the number of the first pivot.

    Insisting on PREFERRED pivots could delay more and more columns. So while too many are left, the bar is lowered
    step by step to `threshold`. Those that are `waiting` from other fronts count too: all may have the same parent.
    """
    done, end, most_delayed = 0, 0, min(MOST_DELAYED, max(MOST_WAITING - waiting, 0))
    while end < candidates:
        begin, end, wanted = done, min(end + BLOCK, candidates), max(threshold, PREFERRED)
        while done < end:
            before, column = done, done
            while column < end:
                done += _try_pivot(f, panel, height, done, end, column, indices, first, wanted)
                column = max(column + 1, done)
            if end < candidates and end - done <= MOST_CARRIED:
                break
            if done == before:
                if end - done <= most_delayed or wanted == threshold:
                    break
                wanted = max(threshold, wanted * PREFERRED)
        if end < candidates:
            target = panel + end * height + end
            update(f, panel, height, begin, done, first, end, candidates, height, f.panels, target, height, 1)
    return done


def _try_pivot(
    f: Factors, panel: int, height: int, done: int, end: int, column: int, indices: int, first: int, threshold: float
) -> int:
    """Eliminate the column, alone or with a partner, from those before `end`. Returns the number of pivots."""
    a, scale = f.panels, f.work
    diagonal = a[panel + column * height + column]
    size, rest = abs(diagonal) * scale[column], _largest_off_diagonal(f, panel, height, done, column)
    is_zero = max(size, rest) * scale[column] <= NEGLIGIBLE
    if is_zero or size >= threshold * rest:
        if column != done:
            _swap(f, panel, height, done, column, indices)
        f.tallies[ZERO if is_zero else NEGATIVE] += is_zero or diagonal < 0.0
        _eliminate_one(f, panel, height, done, end, first + done, 0.0 if is_zero else 1.0 / diagonal)
        return 1
    partner, best = column, 0.0
    for other in range(done, end):
        entry = abs(a[panel + min(other, column) * height + max(other, column)]) * scale[other]
        if entry > best and other != column:
            partner, best = other, entry
    low, high = min(column, partner), max(column, partner)
    if low == high or not _is_safe_pair(f, panel, height, done, column, partner, rest, threshold):
        return 0
    if low != done:
        _swap(f, panel, height, done, low, indices)
    if high != done + 1:
        _swap(f, panel, height, done + 1, high, indices)
    _eliminate_two(f, panel, height, done, end, first + done)
    return 2


def _largest_off_diagonal(f: Factors, panel: int, height: int, done: int, column: int) -> float:
    """Each entry counts times its row's scale."""
    a, scale, start, top = f.panels, f.work, panel + column * height, column & ~3
    largest = abs(load_quad(a, start + top)) * load_quad(f.masks, 3 - (column & 3)) * load_quad(scale, top)
    for row in range(top + 4, height, 4):
        largest = larger(largest, abs(load_quad(a, start + row)) * load_quad(scale, row))
    found = quad_max(largest)
    for earlier in range(done, column):
        found = max(found, abs(a[panel + earlier * height + column]) * scale[earlier])
    return found


def _is_safe_pair(
    f: Factors, panel: int, height: int, done: int, column: int, partner: int, rest: float, threshold: float
) -> int:
    """Duff and Reid's test: the block's inverse must not magnify its columns by more than 1 / threshold."""
    a, s, t = f.panels, f.work[column], f.work[partner]
    p, r = a[panel + column * height + column] * s * s, a[panel + partner * height + partner] * t * t
    q = abs(a[panel + min(column, partner) * height + max(column, partner)]) * s * t
    determinant = abs(p * r - q * q)
    if not (q > NEGLIGIBLE and 2.0 * determinant >= max(abs(p * r), q * q)):  # it cancels, and so is inexact
        return 0
    u, v = rest * s, _largest_off_diagonal(f, panel, height, done, partner) * t
    return threshold * max(abs(r) * u + q * v, q * u + abs(p) * v) <= determinant


def _swap(f: Factors, panel: int, height: int, low: int, high: int, indices: int) -> None:
    """Exchange two rows, and the same two columns."""
    a, left, right = f.panels, panel + low * height, panel + high * height
    for column in range(low):
        at = panel + column * height
        a[at + low], a[at + high] = a[at + high], a[at + low]
    a[left + low], a[right + high] = a[right + high], a[left + low]
    for between in range(low + 1, high):
        at = panel + between * height + high
        a[left + between], a[at] = a[at], a[left + between]
    for row in range(high + 1, height):
        a[left + row], a[right + row] = a[right + row], a[left + row]
    f.work[low], f.work[high] = f.work[high], f.work[low]
    f.indices[indices + low], f.indices[indices + high] = f.indices[indices + high], f.indices[indices + low]


def _clear_to_diagonal(f: Factors, start: int, column: int) -> None:
    top = start + (column & ~3)
    store_quad(f.panels, top, load_quad(f.panels, top) * load_quad(f.masks, 3 - (column & 3)))


def _eliminate_one(f: Factors, panel: int, height: int, column: int, end: int, pivot: int, inverse: float) -> None:
    a, source = f.panels, panel + column * height
    f.inverse[pivot], f.coupling[pivot] = inverse, 0.0
    _clear_to_diagonal(f, source, column)
    for later in range(column + 1, end):
        factor, target = splat(a[source + later] * inverse), panel + later * height
        for row in range(later & ~3, height, 4):
            store_quad(a, target + row, load_quad(a, target + row) - factor * load_quad(a, source + row))


def _eliminate_two(f: Factors, panel: int, height: int, column: int, end: int, pivot: int) -> None:
    a, left = f.panels, panel + column * height
    right = left + height
    q = a[left + column + 1]
    p, r = a[left + column] / q, a[right + column + 1] / q  # relative to q, so that no product overflows
    coupling = 1.0 / (q * (1.0 - p * r))
    first, second = -r * coupling, -p * coupling
    f.inverse[pivot], f.inverse[pivot + 1], f.coupling[pivot], f.coupling[pivot + 1] = first, second, coupling, 0.0
    f.tallies[NEGATIVE] += 1 if p * r < 1.0 else 2 * (a[left + column] < 0.0)
    _clear_to_diagonal(f, left, column)
    _clear_to_diagonal(f, left, column + 1)
    _clear_to_diagonal(f, right, column + 1)
    for later in range(column + 2, end):
        u, v, target = a[left + later], a[right + later], panel + later * height
        by_left, by_right = splat(first * u + coupling * v), splat(coupling * u + second * v)
        for row in range(later & ~3, height, 4):
            rest = load_quad(a, target + row) - by_left * load_quad(a, left + row)
            store_quad(a, target + row, rest - by_right * load_quad(a, right + row))


def update(
    f: Factors,
    panel: int,
    height: int,
    begin: int,
    end: int,
    first: int,
    corner: int,
    columns: int,
    rows: int,
    out: Floats,
    target: int,
    stride: int,
    keep: int,
) -> None:
    """Subtract L·D·Lᵀ of the pivots from `begin` to `end`, for the front's rows and columns from `corner` on.

    The entry at (corner, corner) is `out[target]`. Unless `keep` is set, `out` counts as zero. Up to three more rows
    and columns than were asked for are overwritten.
    """
    while begin < end or not keep:
        depth = min(end - begin, DEPTH)
        source = panel + begin * height
        for column in range(corner, columns, 4):
            _pack(f, source + column, height, depth, first + begin)
            at, row = target + (column - corner) * stride - corner, column
            while row + 4 < rows:
                _update_eight_rows(f, source + row, height, depth, out, at + row, stride, keep)
                row += 8
            if row < rows:
                _update_four_rows(f, source + row, height, depth, out, at + row, stride, keep)
        begin, keep = begin + depth, 1


def _pack(f: Factors, source: int, height: int, depth: int, pivot: int) -> None:
    """Four rows of L, from those of L·D."""
    a = f.panels
    for k in range(depth):
        at = source + k * height
        row = splat(f.inverse[pivot + k]) * load_quad(a, at)
        ahead, behind = f.coupling[pivot + k], f.coupling[pivot + k - 1]
        if ahead + behind != 0.0:
            row = row + splat(ahead + behind) * load_quad(a, at + height if ahead != 0.0 else at - height)
        store_quad(f.packed, 4 * k, row)


def _update_eight_rows(
    f: Factors, source: int, height: int, depth: int, out: Floats, at: int, stride: int, keep: int
) -> None:
    """Eight independent sums keep the processor's multipliers busy."""
    a, packed, second, third, fourth = f.panels, f.packed, at + stride, at + 2 * stride, at + 3 * stride
    p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = splat(0.0)
    if keep:
        p0, p1, p2, p3 = load_quad(out, at), load_quad(out, second), load_quad(out, third), load_quad(out, fourth)
        q0, q1 = load_quad(out, at + 4), load_quad(out, second + 4)
        q2, q3 = load_quad(out, third + 4), load_quad(out, fourth + 4)
    for k in range(0, 4 * depth, 4):
        p, q = load_quad(a, source), load_quad(a, source + 4)
        w0, w1, w2, w3 = splat(packed[k]), splat(packed[k + 1]), splat(packed[k + 2]), splat(packed[k + 3])
        p0, p1, p2, p3 = p0 - p * w0, p1 - p * w1, p2 - p * w2, p3 - p * w3
        q0, q1, q2, q3 = q0 - q * w0, q1 - q * w1, q2 - q * w2, q3 - q * w3
        source += height
    store_quad(out, at, p0)
    store_quad(out, at + 4, q0)
    store_quad(out, second, p1)
    store_quad(out, second + 4, q1)
    store_quad(out, third, p2)
    store_quad(out, third + 4, q2)
    store_quad(out, fourth, p3)
    store_quad(out, fourth + 4, q3)


def _update_four_rows(
    f: Factors, source: int, height: int, depth: int, out: Floats, at: int, stride: int, keep: int
) -> None:
    a, packed, second, third, fourth = f.panels, f.packed, at + stride, at + 2 * stride, at + 3 * stride
    p0 = p1 = p2 = p3 = splat(0.0)
    if keep:
        p0, p1, p2, p3 = load_quad(out, at), load_quad(out, second), load_quad(out, third), load_quad(out, fourth)
    for k in range(0, 4 * depth, 4):
        p = load_quad(a, source)
        p0, p1 = p0 - p * splat(packed[k]), p1 - p * splat(packed[k + 1])
        p2, p3 = p2 - p * splat(packed[k + 2]), p3 - p * splat(packed[k + 3])
        source += height
    store_quad(out, at, p0)
    store_quad(out, second, p1)
    store_quad(out, third, p2)
    store_quad(out, fourth, p3)
