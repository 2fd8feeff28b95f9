"""The first-order conditions at a point, each measured against its own terms.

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

import numpy as np

from nlpbridge.jit.direct import direct
from nlpbridge.jit.subset import Floats, Ints
from nlpbridge.nlp import NO_ENTRIES, Bounds, Mask, Vector, require_lengths
from nlpbridge.solvers.optimality.point import Point

EPSILON = 2.0**-52
ROW_ROUNDING, GRADIENT_ROUNDING = 1e3 * EPSILON, 1e4 * EPSILON  # the backward errors that count as rounding


class Triplets(NamedTuple):
    entries: int
    rows: Ints
    columns: Ints
    values: Floats


class Conditions:
    """The conditions at `point`, with these multipliers for the rows.

    `hessian` holds the entries of the Lagrangian's, if there is one. No equation's terms count as less than
    `least_terms`. Only the part `trust` of the multipliers counts among the terms.

    Attributes:
        stiffness: The magnitude of each variable's own second derivative, or an estimate from `least_terms`.
        gaps: The distance to the limit that each force presses on: infinite if there is none, and zero without a force.
        violations: How far each value is outside its limits.
        residuals: Each equation's error: a force that no bound takes up, or a row's violation or gap.
        error: The largest backward error, as a multiple of what counts as rounding. NaN if anything is not finite.
        strict_error: The same, without an allowance for terms that cancel inside the objective.
    """

    def __init__(
        self,
        point: Point,
        bounds: Bounds,
        multipliers: Vector,
        hessian: Vector | None = None,
        least_terms: Vector | None = None,
        trust: float = 1.0,
    ) -> None:
        self.point, self.bounds, self.multipliers = point, bounds, multipliers
        self.hessian, self.least_terms, self.trust = hessian, least_terms, trust
        self.n, size = point.x.size, point.values.size
        rows, columns = NO_ENTRIES if hessian is None else point.evaluator.hessianstructure()
        self.second = Triplets(rows.size, rows, columns, np.zeros(0) if hessian is None else hessian)
        self.first = Triplets(point.rows.size, point.rows, point.columns, point.jacobian)
        require_lengths(size, bounds.lower, bounds.upper)
        require_lengths(size - self.n, multipliers)
        require_lengths(rows.size, columns, self.second.values)
        self.forces, self.own_terms, self.gaps, self.violations, self.residuals, own = np.empty((6, size))
        self.forces[: self.n], self.forces[self.n :] = -point.gradient, multipliers
        state = self.n, size, point.values, self.forces
        direct(_add_up)(*state, self.own_terms, own, self.residuals, self.first, self.second, trust)
        self.stiffness = own[: self.n]
        self.terms = self.own_terms if least_terms is None else np.maximum(self.own_terms, least_terms)
        figures = np.empty(2)
        errors = self.gaps, self.violations, self.residuals, figures
        direct(_compare)(*state, self.terms, own, point.fun, bounds.lower, bounds.upper, *errors)
        if hessian is None and least_terms is not None:
            self.stiffness = least_terms[: self.n] / np.where(point.x != 0, np.abs(point.x), np.inf)
        self.strict_error: float = figures.item(1)
        self.error: float = figures.item(0) if math.isfinite(point.fun) else math.nan

    def with_trust(self, trust: float) -> Conditions:
        if trust == self.trust:
            return self
        least = self.least_terms
        if least is not None and self.hessian is not None:  # those of an earlier step, with much the same multipliers
            least = np.concatenate([trust * least[: self.n], least[self.n :]])
        return Conditions(self.point, self.bounds, self.multipliers, self.hessian, least, trust)

    @property
    def magnitudes(self) -> Vector:
        """What each value is measured against: a variable against itself, and a row against its terms."""
        return np.concatenate([np.abs(self.point.x), self.terms[self.n :]])

    @property
    def largest_effect(self) -> float:
        """The most that one variable contributes to the Lagrangian. Unlike the objective, it has no constant in it."""
        return float((self.terms[: self.n] * np.abs(self.point.x)).max())

    def is_near_its_limit(self, reach: float) -> Mask:
        """Whether each force presses on a limit that is within this part of the value's magnitude."""
        return (self.forces != 0) & (self.gaps <= reach * self.magnitudes)


def conditions_at(
    point: Point, bounds: Bounds, multipliers: Vector, with_hessian: bool, least_terms: Vector | None = None
) -> Conditions:
    """Evaluates the Hessian, if it is wanted."""
    evaluator, hessian = point.evaluator, None
    if with_hessian:
        hessian = evaluator.hessian(point.x, multipliers, 1.0) if evaluator.hessianstructure()[0].size else np.zeros(0)
    return Conditions(point, bounds, multipliers, hessian, least_terms)


def _add_up(
    n: int,
    size: int,
    values: Floats,
    forces: Floats,
    terms: Floats,
    stiffness: Floats,
    noise: Floats,
    first: Triplets,
    second: Triplets,
    trust: float,
) -> None:
    """`forces` comes in as -∇f and λ. `noise` gets the rounding of the terms that are not trusted."""
    for k in range(size):
        terms[k], stiffness[k], noise[k] = _magnitude(forces[k] if k < n else values[k]), 0.0, 0.0
    for at in range(first.entries):
        row, column, entry = n + first.rows[at], first.columns[at], first.values[at]
        if forces[row] != 0.0:
            forces[column] -= entry * forces[row]
            terms[column] += _magnitude(entry * forces[row]) * trust
            noise[column] += _magnitude(entry * forces[row]) * (1.0 - trust) * EPSILON
        terms[row] += _magnitude(entry * values[column])
    for at in range(second.entries):
        row, column, entry = second.rows[at], second.columns[at], second.values[at]
        terms[row] += _magnitude(entry * values[column])
        if row != column:
            terms[column] += _magnitude(entry * values[row])
        else:
            stiffness[row] = abs(entry)


def _magnitude(term: float) -> float:
    """An infinite term excuses nothing."""
    return abs(term) if abs(term) < math.inf else 0.0


def _compare(
    n: int,
    size: int,
    values: Floats,
    forces: Floats,
    terms: Floats,
    stiffness: Floats,
    fun: float,
    lower: Floats,
    upper: Floats,
    gaps: Floats,
    violations: Floats,
    residuals: Floats,
    figures: Floats,
) -> None:
    """`residuals` comes in as that noise."""
    worst = strict = 0.0
    for k in range(size):
        value, force = values[k], forces[k]
        gaps[k] = upper[k] - value if force > 0.0 else value - lower[k] if force < 0.0 else 0.0
        violations[k] = max(max(lower[k] - value, value - upper[k]), 0.0)
        if force != force or not abs(value) < math.inf:
            residuals[k] = worst = math.nan
        elif k < n:  # a bound can take up even an infinite force, as that of sqrt(x) at zero
            residuals[k] = 0.0 if gaps[k] <= 0.0 and abs(force) > residuals[k] else abs(force) + residuals[k]
        else:
            residuals[k] = max(violations[k], abs(gaps[k]))
        if residuals[k] > 0.0:
            # Terms may cancel unseen inside the objective. Those of a sum of squares are at most about this root.
            unseen = math.sqrt(_magnitude(stiffness[k] * fun))
            error = residuals[k] / (GRADIENT_ROUNDING if k < n else ROW_ROUNDING)
            worst = error / (terms[k] + unseen) if error > worst * (terms[k] + unseen) else worst  # which keeps a NaN
            strict = max(strict, error / terms[k])
    figures[0], figures[1] = worst, strict
