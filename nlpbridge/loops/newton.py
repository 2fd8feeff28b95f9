"""Newton's method with damping, the same in any units. It is a native routine, which plain PyTorch runs too.

A step is accepted if the next correction, by the same factors, is shorter (Deuflhard's natural monotonicity test). That
needs no scale for the residuals, and each entry is measured by its own size. Blocks that do not act on each other are
damped apart. A residual that is within its own rounding counts as zero, so an entry need not have a size to converge.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.plans import Calls, bind, scratch
from nlpbridge.jit.procedures import call
from nlpbridge.jit.subset import Floats, Longs

CONVERGED, NOT_FINITE, SINGULAR, NO_DESCENT, TOO_MANY = range(5)
INFINITY, NAN = math.inf, math.nan
ROUNDING = 4.0  # units in the last place of an equation's terms
MOST_HALVINGS = 100  # a guess on the flat side of an exponential needs dozens
NEAR = 2.0**-10  # of a step: where any smooth function is linear
# A correction has shrunk too little for quadratic convergence, if its square is over this share of the step's.
SLOW = 1.0 / 64
# A step that makes an entry this many times larger may have gone where rounding hides any residual, as from the top of
# a sine. The entry is then *adrift*, and has no tolerance, until a step has made the correction as many times smaller.
LEAP = 1e3
UNCANCELLED = 0.02
SEARCHING, SETTLED = 1, 0


class RootEquations(NamedTuple):
    """The procedures (jit/procedures.py) that Newton's method calls, and the arrays that they use."""

    size: int
    point: Floats
    evaluate: int  # fills `residuals` at `point`
    residuals: Floats
    linearise: int  # at the point last evaluated: factorises J, and fills `terms` with |J| |point|, and `blocks`
    terms: Floats
    blocks: Longs  # for each entry of the point, the number of its block, which is below `size`
    solve: int  # replaces `vector` by J⁻¹ times it
    vector: Floats


class _Work(NamedTuple):
    tol: float
    max_iter: int
    eps: float
    far: float  # a multiple of a step that is far beyond rounding, if the step itself is within it
    z: Floats
    residuals: Floats  # at z
    floors: Floats  # the rounding of each
    step: Floats
    sizes: Floats  # beside which each entry's step is measured
    peaks: Floats
    response: Floats  # of each residual to a short step; NaN unless it may be rounding
    distant: Floats  # the residuals after a long one
    is_adrift: Longs
    damping: Floats  # from here on, by block
    before: Floats
    after: Floats
    phase: Longs


def newton(
    equations: RootEquations, guess: Floats, root: Floats, status: Longs, tol: float, max_iter: int, eps: float
) -> Calls:
    """Calls that fill `root`, with NaN unless `status` gets CONVERGED. `eps` is the precision of the residuals."""
    n = equations.size
    vectors = [np.zeros(n) for _ in range(10)]
    settings = max(tol, eps), max_iter, eps, eps**-0.3
    work = _Work._make((*settings, root, *vectors[:7], scratch(n), *vectors[7:], scratch(n)))
    return bind(_find_root, 0, 1, equations, work, guess, status)


def _find_root(begin: int, end: int, e: RootEquations, w: _Work, guess: Floats, status: Longs) -> None:
    for k in range(e.size):
        w.z[k], w.peaks[k], w.is_adrift[k] = guess[k], 0.0, 0
    status[0] = _iterate(e, w)
    if status[0] != CONVERGED:
        for k in range(e.size):
            w.z[k] = NAN


def _iterate(e: RootEquations, w: _Work) -> int:
    for k in range(e.size):
        e.point[k] = w.z[k]
    call(e.evaluate)
    for iteration in range(w.max_iter + 1):
        is_exact = 1
        for k in range(e.size):
            w.residuals[k], w.peaks[k] = e.residuals[k], max(w.peaks[k], abs(w.z[k]))
            if not (abs(w.residuals[k]) < INFINITY and abs(w.z[k]) < INFINITY):
                return NOT_FINITE
            is_exact = is_exact and w.residuals[k] == 0.0
        if is_exact:
            return CONVERGED
        call(e.linearise)
        for k in range(e.size):
            w.floors[k] = ROUNDING * w.eps * e.terms[k]
            if not w.floors[k] < INFINITY:
                return SINGULAR
        status = _take_step(e, w, iteration < w.max_iter)
        if status != TOO_MANY:
            return status
    return TOO_MANY


def _take_step(e: RootEquations, w: _Work, may_move: int) -> int:
    """Returns TOO_MANY if there is more to do. The last evaluation is then at the new point."""
    for attempt in range(2):
        _correct(e, w, w.residuals)
        for k in range(e.size):
            w.step[k] = e.vector[k]
            if not abs(w.step[k]) < INFINITY:
                return SINGULAR
        if not _open_blocks(e, w):
            return _finish(e, w, attempt)
        if not may_move:
            return TOO_MANY
        _measure(e, w)
        is_slow = _try_step(e, w)
        if attempt or not is_slow:
            break
        if not _raise_floors(e, w):
            _move(e, w)
            break
    for _ in range(MOST_HALVINGS):
        if not _halve(e, w, 0.5):
            return _accept(e, w)
        _try_step(e, w)
    _halve(e, w, 0.0)
    _move(e, w)
    return _accept(e, w)


def _correct(e: RootEquations, w: _Work, residuals: Floats) -> None:
    for k in range(e.size):
        e.vector[k] = 0.0 if abs(residuals[k]) <= w.floors[k] else -residuals[k]
    call(e.solve)


def _open_blocks(e: RootEquations, w: _Work) -> int:
    """Give a full step to each block that has not converged. Returns whether there is one."""
    for block in range(e.size):
        w.damping[block], w.phase[block] = 0.0, SETTLED
    found = 0
    for k in range(e.size):
        # An entry on its way to an exact zero has no size of its own.
        if abs(w.step[k]) > (0.0 if w.is_adrift[k] else w.tol) * abs(w.z[k]) + w.eps * w.eps * w.eps * w.peaks[k]:
            w.damping[e.blocks[k]], w.phase[e.blocks[k]], found = 1.0, SEARCHING, 1
    return found


def _finish(e: RootEquations, w: _Work, is_probed: int) -> int:
    """The last step is too short to need a test."""
    for k in range(e.size):
        e.vector[k] = -w.residuals[k]
    call(e.solve)
    for k in range(e.size):
        if w.is_adrift[k] and not is_probed:
            return NO_DESCENT
        w.z[k] += e.vector[k]
    return CONVERGED


def _measure(e: RootEquations, w: _Work) -> None:
    """An entry that stays at zero only because terms cancel takes a share of the step that other terms would give."""
    for k in range(e.size):
        e.vector[k] = w.residuals[k] * float(k * 5 % 7 - 3) * UNCANCELLED
    call(e.solve)
    for k in range(e.size):
        w.sizes[k] = abs(w.z[k]) + abs(w.step[k]) + abs(e.vector[k])


def _move(e: RootEquations, w: _Work) -> None:
    for k in range(e.size):
        e.point[k] = w.z[k] + w.damping[e.blocks[k]] * w.step[k]
    call(e.evaluate)


def _try_step(e: RootEquations, w: _Work) -> int:
    """Settle the blocks whose damped step passes. Returns whether any converges slowly, or not at all."""
    _move(e, w)
    _correct(e, w, e.residuals)
    for block in range(e.size):
        w.before[block], w.after[block] = 0.0, 0.0
    for k in range(e.size):
        size = w.sizes[k]
        # An entry that starts far too small, or at zero, may grow with the others: its size is not known yet.
        is_growing = abs(e.vector[k]) > LEAP * size and (e.vector[k] > 0.0) == (e.point[k] > 0.0)
        if size > 0.0 and not is_growing:
            w.before[e.blocks[k]] += (w.step[k] / size) * (w.step[k] / size)
            w.after[e.blocks[k]] += (e.vector[k] / size) * (e.vector[k] / size)
        else:
            w.after[e.blocks[k]] += 0.0 * e.vector[k]  # only a NaN counts
    is_slow = 0
    for block in range(e.size):
        if w.phase[block] == SEARCHING:
            is_slow = is_slow or not w.after[block] < SLOW * w.before[block]
            if w.after[block] < (1.0 - 0.25 * w.damping[block]) * w.before[block]:
                w.phase[block] = SETTLED
    return is_slow


def _halve(e: RootEquations, w: _Work, factor: float) -> int:
    found = 0
    for block in range(e.size):
        if w.phase[block] == SEARCHING:
            w.damping[block], found = factor * w.damping[block], 1
    return found


def _accept(e: RootEquations, w: _Work) -> int:
    has_moved = 0
    for k in range(e.size):
        has_moved = has_moved or e.point[k] != w.z[k]
        if LEAP * LEAP * w.after[e.blocks[k]] <= w.before[e.blocks[k]] and w.damping[e.blocks[k]] > 0.0:
            w.is_adrift[k] = 0
        elif abs(e.point[k]) > LEAP * abs(w.z[k]):
            w.is_adrift[k] = 1
        w.z[k] = e.point[k]
    return TOO_MANY if has_moved else NO_DESCENT


def _raise_floors(e: RootEquations, w: _Work) -> int:
    """Find the residuals that are rounding errors of terms which J does not show, as in `exp(z) - 1` near zero.

    Such a residual is a staircase. It has the slope J over a long step, and the same other slope over any short one.
    """
    found = 0
    _probe(e, w, NEAR)
    for k in range(e.size):
        size, response = abs(w.residuals[k]), e.residuals[k] - w.residuals[k]
        is_suspect = size > w.floors[k] and 0.1 * NEAR * size < abs(response - NEAR * w.residuals[k]) <= 0.1 * size
        w.response[k], found = response if is_suspect else NAN, found + is_suspect
    if not found:
        return 0
    found = 0
    _probe(e, w, -NEAR)
    for k in range(e.size):  # a kink has another slope on its other side
        if not abs(e.residuals[k] - w.residuals[k] + w.response[k]) <= 0.01 * NEAR * abs(w.residuals[k]) + w.floors[k]:
            w.response[k] = NAN
    _probe(e, w, w.far)
    for k in range(e.size):
        w.distant[k] = e.residuals[k]
    _probe(e, w, w.far + NEAR)
    for k in range(e.size):
        size = abs(w.residuals[k])
        is_linear = abs(w.distant[k] - (1.0 + w.far) * w.residuals[k]) <= 0.02 * w.far * size
        allowed = (1e-3 * NEAR + ROUNDING * w.eps * w.far) * size + w.floors[k]
        if is_linear and abs(e.residuals[k] - w.distant[k] - w.response[k]) <= allowed:
            w.floors[k], found = ROUNDING * size, 1
    return found


def _probe(e: RootEquations, w: _Work, multiple: float) -> None:
    """This many steps backwards, which leads away from a jump that the steps have come up against."""
    for k in range(e.size):
        e.point[k] = w.z[k] - multiple * w.step[k]
    call(e.evaluate)
