"""The first-order conditions at a point, each measured against its own terms. These are native routines.

A *limit* is a variable's bound or a row's. Vectors here have the variables, and then the rows. The *force* on a row is
its multiplier λ, and that on a variable is the multiplier that its bound would need, -(∇f + Jᵀλ). At a solution no
limit is violated, and each force is zero or presses on a limit that is reached.

The *terms* of an equation are the magnitudes that are added up in it: |g| + |J||x| for a row, and
|∇f| + |J|ᵀ|λ| + |H||x| for an entry of the gradient. An error divided by them is a componentwise backward error, which
is the same in any units.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Ints

EPSILON = 2.0**-52
ROW_ROUNDING, GRADIENT_ROUNDING = 1e3 * EPSILON, 1e4 * EPSILON  # the backward errors that count as rounding
DUST = 1e-13  # of the largest variable or multiplier: what a linear solve leaves of one that should be zero

# Positions in `Equations.figures`. The first two are given; only the part TRUST of the multipliers counts in the terms.
FUN, TRUST = 0, 1
ERROR = 2  # the largest backward error, as a multiple of what counts as rounding; NaN if anything is not finite
STRICT_ERROR = 3  # the same, without the unseen terms
EFFECT = 4  # the most that one variable contributes to the Lagrangian: unlike the objective, it has no constant in it
FIGURES = 5


class SparseEntries(NamedTuple):
    entries: int
    rows: Ints
    columns: Ints
    values: Floats


class Equations(NamedTuple):
    """`measure` fills the variables' forces, and all that comes after `forces`."""

    n: int
    size: int
    values: Floats
    gradient: Floats
    jacobian: SparseEntries
    hessian: SparseEntries  # the Lagrangian's lower triangle
    lower: Floats
    upper: Floats
    least_terms: Floats
    forces: Floats
    own_terms: Floats
    terms: Floats  # at least `least_terms`
    unseen_terms: Floats  # of the dust, and of what cancels inside the objective
    stiffness: Floats  # the magnitudes of the Hessian's diagonal
    gaps: Floats  # to the limit that each force presses on: infinite if there is none, and zero without a force
    violations: Floats
    residuals: Floats  # each equation's error: a force that no bound takes up, or a row's violation or gap
    figures: Floats


def measure(e: Equations) -> None:
    _add_up(e)
    worst = strict = effect = 0.0
    for k in range(e.size):
        value, force = e.values[k], e.forces[k]
        e.terms[k] = max(e.own_terms[k], e.least_terms[k])
        e.gaps[k] = e.upper[k] - value if force > 0.0 else value - e.lower[k] if force < 0.0 else 0.0
        e.violations[k] = max(max(e.lower[k] - value, value - e.upper[k]), 0.0)
        if force != force or not abs(value) < math.inf:
            e.residuals[k] = worst = math.nan
        elif k < e.n:  # a bound can take up even an infinite force, as that of sqrt(x) at zero
            noise, effect = e.residuals[k], max(effect, e.terms[k] * abs(value))
            e.residuals[k] = 0.0 if e.gaps[k] <= 0.0 and abs(force) > noise else abs(force) + noise
        else:
            e.residuals[k] = max(e.violations[k], abs(e.gaps[k]))
        if e.residuals[k] > 0.0:
            error = e.residuals[k] / (GRADIENT_ROUNDING if k < e.n else ROW_ROUNDING)
            terms = e.terms[k] + e.unseen_terms[k]
            if error > worst * terms or terms == 0.0 and worst == worst:  # so a NaN stays
                worst = error / terms if terms > 0.0 else math.inf
            strict = max(strict, error / e.terms[k] if e.terms[k] > 0.0 else math.inf)
    e.figures[ERROR] = worst if abs(e.figures[FUN]) < math.inf else math.nan
    e.figures[STRICT_ERROR], e.figures[EFFECT] = strict, effect


def _add_up(e: Equations) -> None:
    """The forces and the terms. `residuals` gets the rounding of the multipliers' terms that are not trusted."""
    n, trust, first, second, terms, unseen = e.n, e.figures[TRUST], e.jacobian, e.hessian, e.own_terms, e.unseen_terms
    dust, multipliers_dust = 0.0, 0.0
    for k in range(e.size):
        unseen[k] = e.stiffness[k] = e.residuals[k] = 0.0
        if k < n:
            e.forces[k], terms[k], dust = -e.gradient[k], magnitude(e.gradient[k]), max(dust, DUST * abs(e.values[k]))
        else:
            terms[k], multipliers_dust = magnitude(e.values[k]), max(multipliers_dust, DUST * trust * abs(e.forces[k]))
    at = 0
    while at < first.entries:  # a row's sums stay in registers
        row, own, lengths = first.rows[at], 0.0, 0.0
        force = e.forces[n + row]
        while at < first.entries and first.rows[at] == row:
            column, entry, at = first.columns[at], first.values[at], at + 1
            length = magnitude(entry)
            if force != 0.0:
                term = magnitude(entry * force)
                e.forces[column] -= entry * force
                terms[column] += term * trust
                unseen[column] += length * multipliers_dust
                if trust != 1.0:
                    e.residuals[column] += term * (1.0 - trust) * EPSILON
            own, lengths = own + magnitude(entry * e.values[column]), lengths + length
        terms[n + row] += own
        unseen[n + row] += lengths * dust
    at = 0
    while at < second.entries:
        row, own, lengths = second.rows[at], 0.0, 0.0
        size = abs(e.values[row])
        while at < second.entries and second.rows[at] == row:
            column, entry = second.columns[at], magnitude(second.values[at])
            own, lengths = own + entry * abs(e.values[column]), lengths + entry
            if row != column:
                terms[column] += entry * size
                unseen[column] += entry * dust
            else:  # the terms that cancel in the gradient of a sum of squares come to about this root at most
                e.stiffness[row] = abs(second.values[at])
                unseen[row] += math.sqrt(magnitude(entry * e.figures[FUN]))
            at += 1
        terms[row] += own
        unseen[row] += lengths * dust


def magnitude(term: float) -> float:
    """An infinite term excuses nothing."""
    return abs(term) if abs(term) < math.inf else 0.0
