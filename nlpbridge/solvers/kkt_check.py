"""The first-order conditions at a point, by tests that hold in any units. docs/solvers.md states them.

Every comparison is between quantities in the same unit. A variable is measured against its own size, a row against
the terms that make it up, and an entry of the Lagrangian's gradient against the terms that cancel in it, or against
how much it changes when the variables move by their sizes. A gradient times a size is called an *effect*: it is in the
objective's unit, so effects can be compared across variables.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np
from scipy import sparse

from nlpbridge.nlp import Mask, Vector
from nlpbridge.solvers.monitor import all_finite
from nlpbridge.solvers.point import Point, irregular, probe
from nlpbridge.solvers.sizes import ROUNDING, Sizes
from nlpbridge.solvers.types import Tolerances

ACTIVE = 1e-3  # a limit this near, relatively, may be given a multiplier
# Of the optimality tolerance: the effect below which a gradient is negligible beside the largest effect, and likewise
# a multiplier times the distance to its limit. An interior-point method leaves both everywhere, at the barrier's size.
NEGLIGIBLE_GRADIENT, NEGLIGIBLE_SLACKNESS = 0.01, 0.1
NEAR, FAR = 1e-3, 0.1  # of each size: how far the gradient is probed. A kink looks curved only from near.
LARGEST_DENSE_FIT = 250_000


class Measures:
    """What the quantities at a point are measured against. Vectors over limits have the variables, then the rows."""

    def __init__(self, point: Point, sizes: Sizes) -> None:
        self.point, self.sizes = point, sizes
        bounds, magnitudes = point.task.bounds, np.abs(point.x)
        own = np.maximum(magnitudes, sizes.least)
        self.entries = np.abs(point.jacobian)
        if not all_finite(self.entries):
            self.entries[~np.isfinite(self.entries)] = 0.0
        rows = np.bincount(point.rows, self.entries * own[point.columns], bounds.cl.size) + np.abs(point.constraints)
        if (given := point.task.scales.rows) is not None:
            rows = np.fmax(rows, given)
        self.of_values = np.concatenate([own, rows])
        values, lower, upper = np.concatenate([point.x, point.constraints]), bounds.lower, bounds.upper
        self.above_lower, self.below_upper, widths = values - lower, upper - values, upper - lower
        self.is_equality = widths == 0
        # Between narrow limits far from zero, it is the width that says what a small move is.
        self.of_moves = np.where(self.is_equality, self.of_values, np.minimum(self.of_values, widths))
        self.fine = self.of_moves[: own.size]
        self.coarse = np.minimum(np.maximum(magnitudes, sizes.variables), widths[: own.size])
        self.margins = np.minimum(self.above_lower, self.below_upper)
        is_finite = all_finite(values)
        self.violation = max(0.0, -self.margins.item(self.margins.argmin())) if is_finite else math.nan

    def allowed_violation(self, tolerance: float) -> Vector:
        allowed = tolerance * self.of_values
        allowed[self.fine.size :] += ROUNDING * self.sizes.rows  # for a row that ends flat, at zero
        return allowed

    def is_feasible(self, tolerance: float) -> bool:
        return bool((self.margins >= -self.allowed_violation(tolerance)).all())

    def active_sides(self, reach: float = ACTIVE) -> tuple[Mask, Mask]:
        """Which limits are passed or within `reach`: the lower ones, and the upper ones."""
        margin = reach * self.of_moves
        return self.is_equality | (self.above_lower <= margin), self.is_equality | (self.below_upper <= margin)

    def fit_multipliers(self, reach: float = ACTIVE) -> Vector:
        """Least-squares multipliers of the right signs, for the rows within `reach` of a limit."""
        point, n, (at_lower, at_upper) = self.point, self.fine.size, self.active_sides(reach)
        fitted, active = np.zeros(at_lower.size), np.flatnonzero(at_lower | at_upper)
        effects = point.gradient * self.fine
        largest = np.abs(effects).max()
        if not (np.any(active >= n) and 0 < largest < math.inf and all_finite(point.jacobian)):
            return fitted[n:]
        from scipy import optimize  # slow to load

        normals = self.normals()[active]
        lengths = np.sqrt(normals.multiply(normals).sum(axis=1))
        lengths[lengths == 0] = 1.0
        matrix = (sparse.diags_array(1 / lengths) @ normals).T
        signs = np.where(at_lower[active], -np.inf, 0.0), np.where(at_upper[active], np.inf, 0.0)
        if matrix.shape[0] * matrix.shape[1] <= LARGEST_DENSE_FIT:
            fit = optimize.lsq_linear(matrix.toarray(), -effects / largest, signs, method="bvls")
        else:
            fit = optimize.lsq_linear(matrix, -effects / largest, signs, lsmr_tol=1e-10, max_iter=20)
        fitted[active] = fit.x * largest / lengths
        return fitted[n:]

    def normals(self) -> sparse.csr_array:
        """The gradients of the variables and of the rows, for variables that are measured in their sizes."""
        point, shape = self.point, (self.point.constraints.size, self.fine.size)
        jacobian = sparse.csr_array((point.jacobian * self.fine[point.columns], (point.rows, point.columns)), shape)
        return sparse.vstack([sparse.diags_array(self.fine), jacobian], format="csr")


class Conditions:
    """The first-order conditions under one choice of multipliers. Those of the bounds are fitted if they are None."""

    def __init__(
        self, measures: Measures, multipliers: Vector, bound_multipliers: Vector | None, has_hessian: bool
    ) -> None:
        self.measures, self.point, self.multipliers = measures, measures.point, multipliers
        self.has_hessian, n = has_hessian, measures.fine.size
        self.gradient = gradient = self.point.lagrangian_gradient(multipliers)
        if bound_multipliers is None:
            at_lower, at_upper = measures.active_sides()
            is_pressing = (at_lower[:n] & (gradient > 0)) | (at_upper[:n] & (gradient < 0))
            self.bound_multipliers = np.where(is_pressing, -gradient, 0.0)
        else:  # not every IPOPT reports the multipliers of fixed variables
            self.bound_multipliers = np.where(measures.is_equality[:n], -gradient, bound_multipliers)
        # A bound can take up even an infinite gradient, as that of sqrt(x) at zero.
        self.residual = np.where(gradient == -self.bound_multipliers, 0.0, gradient + self.bound_multipliers)
        signed = np.concatenate([self.bound_multipliers, multipliers])
        self.strengths = np.abs(signed)
        self.gaps = np.where(signed > 0, measures.below_upper, measures.above_lower)
        slackness = np.where(self.gaps > 0, self.strengths * np.minimum(self.gaps, 1.0), 0.0)
        self.optimality = float(np.maximum(np.abs(self.residual).max(), slackness.max()))  # in the user's units

    @cached_property
    def is_held(self) -> Mask:
        """Per variable and row, whether it is fixed or pressed against a limit."""
        measures = self.measures
        return measures.is_equality | ((self.gaps <= ACTIVE * measures.of_moves) & (self.strengths > 0))

    @cached_property
    def is_uncoupled(self) -> Mask:
        """Per variable, whether it is in no row that is held, and not fixed, so that it may move by itself."""
        point, n = self.point, self.residual.size
        is_uncoupled = ~self.measures.is_equality[:n]
        is_uncoupled[point.columns[self.is_held[n:][point.rows]]] = False
        return is_uncoupled

    @cached_property
    def _objective_effect(self) -> float:
        effects = np.abs(self.point.gradient) * self.measures.fine
        return float(effects.max(where=np.isfinite(effects), initial=0.0))

    @cached_property
    def terms(self) -> Vector:
        """Per variable, the size of the terms that cancel in the Lagrangian's gradient."""
        point, measures = self.point, self.measures
        by_rows = np.bincount(point.columns, measures.entries * np.abs(self.multipliers)[point.rows], point.x.size)
        # Dependent rows allow huge multipliers that only cancel each other, and must not excuse an error.
        return np.abs(point.gradient) + np.minimum(by_rows, self._objective_effect / measures.fine)

    @cached_property
    def first_order_effect(self) -> float:
        """The largest effect on a variable that no bound holds: the force against a bound excuses no other error."""
        effects, is_held = self.terms * self.measures.fine, self.is_held[: self.residual.size]
        if is_held.all():  # a vertex, where the weakest force is the one to be sure of
            largest = effects.min(where=effects > 0, initial=effects.max())
        else:
            largest = effects.max(where=~is_held, initial=0.0)
        return max(float(largest), self.point.task.scales.objective or 0.0)

    @cached_property
    def curvature(self) -> Vector:
        """Per variable, how much its entry of the gradient changes, at the present rate, over moves of the sizes."""
        if not self.has_hessian:
            return np.maximum(*(np.minimum(self._secant(NEAR, k), self._secant(FAR, k)) for k in self._variants))
        fine, (rows, columns) = self.measures.fine, self.point.task.evaluator.hessianstructure()
        entries = np.abs(self.hessian)
        entries[~np.isfinite(entries)] = 0.0
        # A held variable does not move, and at a singular bound its curvature is huge. It counts only for itself.
        moves, is_diagonal = fine * ~self.is_held[: fine.size], rows == columns
        beside = np.bincount(columns, entries * moves[rows] * ~is_diagonal, fine.size)
        return np.bincount(rows, entries * np.where(is_diagonal, fine[columns], moves[columns]), fine.size) + beside

    @cached_property
    def hessian(self) -> Vector:
        evaluator = self.point.task.evaluator
        return (
            evaluator.hessian(self.point.x, self.multipliers, 1.0)
            if evaluator.hessianstructure()[0].size
            else np.zeros(0)
        )

    @cached_property
    def far_curvature(self) -> Vector:
        """The same as seen from further off, where a flat minimum such as that of x⁴ has risen."""
        return np.maximum(self.curvature, np.maximum(*(self._secant(FAR, k) for k in self._variants)))

    _variants = (0, 1)  # along a single direction, an entry's change may cancel by chance

    def _secant(self, distance: float, variant: int) -> Vector:
        """The lesser of the changes on either side, since an exponential is far steeper on one."""
        if (distance, variant) not in self._secants:
            point, changes = self.point, []
            move = distance * self.measures.fine * irregular(point.x.size, variant)
            for side in (move, -move):
                beside = probe(point.task, point.task.bounds.reflect(point.x, side))
                gradient = np.nan if beside is None else beside.lagrangian_gradient(self.multipliers)
                changes.append(np.abs(gradient - self.gradient) / distance)
            self._secants[distance, variant] = np.fmin(*changes)
        other = self._secants.get((NEAR, variant), 0.0)  # a far probe may leave the functions' domain
        found = np.where(np.isnan(self._secants[distance, variant]), other, self._secants[distance, variant])
        return np.where(np.isfinite(found), found, 0.0)

    @cached_property
    def _secants(self) -> dict[tuple[float, int], Vector]:
        return {}

    def effect_with(self, curvature: Vector) -> float:
        """The largest effect, of first or of second order."""
        effects = curvature * self.measures.fine
        return float(effects.max(where=~self.is_held[: effects.size], initial=self.first_order_effect))

    def unexplained(self, tolerances: Tolerances, curvature: Vector | None = None) -> Mask:
        """The variables whose gradient is too large, and the variables and rows with a multiplier but no limit near."""
        measures, n, tolerance = self.measures, self.residual.size, tolerances.optimality
        own, effect = self.terms, self.first_order_effect
        if curvature is not None:
            own, effect = own + curvature, self.effect_with(curvature)
        residual = np.abs(self.residual)
        slackness = self.strengths * np.minimum(self.gaps, measures.of_moves) / (NEGLIGIBLE_SLACKNESS * tolerance)
        is_wrong = (self.gaps > tolerance * measures.of_moves) & (slackness > effect)
        if curvature is not None:  # a bound that is hardly pressed is approached only as the root of the barrier
            is_wrong[:n] &= slackness[:n] > curvature * measures.fine
        is_wrong[:n] |= ~(
            (residual <= tolerance * own) | (residual * measures.coarse <= NEGLIGIBLE_GRADIENT * tolerance * effect)
        )
        return is_wrong

    def hold(self, tolerances: Tolerances) -> bool:
        """Whether the point is stationary, with multipliers only on limits that it touches. Cheapest test first."""
        if not math.isfinite(self.optimality):
            return False
        return (
            not self.unexplained(tolerances).any()
            or not self.unexplained(tolerances, self.curvature).any()
            or not self.unexplained(tolerances, self.far_curvature).any()
        )
