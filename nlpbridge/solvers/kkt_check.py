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

from nlpbridge.jit.direct import direct
from nlpbridge.nlp import Mask, Vector, all_finite, require_lengths
from nlpbridge.solvers import kkt_loops
from nlpbridge.solvers.kkt_loops import ACTIVE, Balance, Measured, PointArrays
from nlpbridge.solvers.point import Point, irregular, probe, reflected
from nlpbridge.solvers.scalars import ROUNDING
from nlpbridge.solvers.sizes import Sizes
from nlpbridge.solvers.types import Tolerances

NEAR, FAR = 1e-3, 0.1  # of each size: how far the gradient is probed. A kink looks curved only from near.
LARGEST_DENSE_FIT = 250_000
DIRECTIONS = (0, 1)  # variants of `irregular`: along a single direction, an entry's change may cancel by chance

_measure, _balance = direct(kkt_loops.measure), direct(kkt_loops.balance)
_mark_unexplained = direct(kkt_loops.mark_unexplained)


class Measures:
    """What the quantities at a point are measured against; `kkt_loops.Measured` says what each vector is.

    `fine` and `coarse` have the variables alone: the least size of a move, and the typical one.
    """

    def __init__(self, point: Point, sizes: Sizes) -> None:
        self.point, self.sizes = point, sizes
        bounds, given, n, m = point.task.bounds, point.task.scales.rows, point.x.size, point.task.evaluator.m
        given = np.zeros(m) if given is None else given
        require_lengths(n, bounds.lb, bounds.ub, sizes.least, sizes.variables)
        require_lengths(m, point.constraints, bounds.cl, bounds.cu, sizes.rows, given)
        derivatives = point.gradient, point.jacobian, point.rows, point.columns
        self.arrays = PointArrays(n, m, point.jacobian.size, point.x, point.constraints, *derivatives)
        self.of_values, self.of_moves, self.coarse = np.empty(n + m), np.empty(n + m), np.empty(n)
        self.above_lower, self.below_upper, self.is_equality = np.empty(n + m), np.empty(n + m), np.empty(n + m, bool)
        self.measured = Measured(
            self.of_values,
            self.of_moves,
            self.coarse,
            self.above_lower,
            self.below_upper,
            self.is_equality,
            np.empty(2),
        )
        limits = bounds.lb, bounds.ub, bounds.cl, bounds.cu
        _measure(self.arrays, *limits, sizes.least, sizes.variables, sizes.rows, given, self.measured)
        self.fine = self.of_moves[:n]
        self.violation, self._relative_violation = self.measured.figures.tolist()

    def is_feasible(self, tolerance: float) -> bool:
        return self._relative_violation <= tolerance

    def allowed_of_rows(self, tolerance: float) -> Vector:
        """The violation that leaves each row feasible, or no worse than it is."""
        n = self.fine.size
        present = -np.minimum(self.above_lower[n:], self.below_upper[n:])
        return np.maximum(tolerance * self.of_values[n:] + ROUNDING * self.sizes.rows, present)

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
    """The first-order conditions under one choice of multipliers. Those of the bounds are fitted if they are None.

    Attributes:
        is_held: Per variable and row, whether it is fixed or pressed against a limit.
        is_uncoupled: Per variable, whether it is in no row that is held, and not fixed, so that it may move by itself.
        terms: Per variable, the size of the terms that cancel in the Lagrangian's gradient.
        optimality: The largest error, in the user's units.
    """

    def __init__(
        self, measures: Measures, multipliers: Vector, bound_multipliers: Vector | None, has_hessian: bool
    ) -> None:
        self.measures, self.point, self.multipliers = measures, measures.point, multipliers
        self.has_hessian, n, m = has_hessian, measures.arrays.n, measures.arrays.m
        self._secants: dict[tuple[float, int], Vector] = {}
        self.gradient = gradient = self.point.lagrangian_gradient(multipliers)
        if bound_multipliers is None:
            at_lower, at_upper = measures.active_sides()
            is_pressing = (at_lower[:n] & (gradient > 0)) | (at_upper[:n] & (gradient < 0))
            bound_multipliers = np.where(is_pressing, -gradient, 0.0)
        require_lengths(n, bound_multipliers)
        require_lengths(m, multipliers)
        self.strengths, gaps, self.is_held = np.empty(n + m), np.empty(n + m), np.empty(n + m, bool)
        self.bound_multipliers, self.residual, self.terms = np.empty(n), np.empty(n), np.empty(n)
        self.is_uncoupled = np.empty(n, bool)
        of_variables = self.bound_multipliers, self.residual, self.terms, self.is_uncoupled
        self._balance = Balance(self.strengths, gaps, self.is_held, *of_variables, np.empty(2))
        _balance(measures.arrays, measures.measured, gradient, multipliers, bound_multipliers, self._balance)
        self.optimality, effect = self._balance.figures.tolist()
        self.first_order_effect: float = max(effect, self.point.task.scales.objective or 0.0)

    @cached_property
    def curvature(self) -> Vector:
        """Per variable, how much its entry of the gradient changes, at the present rate, over moves of the sizes."""
        if not self.has_hessian:
            return np.maximum(*(np.minimum(self._secant(NEAR, k), self._secant(FAR, k)) for k in DIRECTIONS))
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
        return np.maximum(self.curvature, np.maximum(*(self._secant(FAR, k) for k in DIRECTIONS)))

    def gradient_at(self, x: Vector) -> Vector:
        """The Lagrangian's, at the nearest point inside the bounds; NaN where a function refuses that point."""
        task = self.point.task
        there = probe(task, task.bounds.clip(x))
        return np.full(x.size, np.nan) if there is None else there.lagrangian_gradient(self.multipliers)

    def _secant(self, distance: float, variant: int) -> Vector:
        """The lesser of the changes on either side, since an exponential is far steeper on one."""
        if (distance, variant) not in self._secants:
            point, changes = self.point, []
            move = distance * self.measures.fine * irregular(point.x.size, variant)
            for side in (move, -move):
                gradient = self.gradient_at(reflected(point.task.bounds, point.x, side))
                changes.append(np.abs(gradient - self.gradient) / distance)
            self._secants[distance, variant] = np.fmin(*changes)
        other = self._secants.get((NEAR, variant), 0.0)  # a far probe may leave the functions' domain
        found = np.where(np.isnan(self._secants[distance, variant]), other, self._secants[distance, variant])
        return np.where(np.isfinite(found), found, 0.0)

    def effect_with(self, curvature: Vector) -> float:
        """The largest effect, of first or of second order."""
        effects = curvature * self.measures.fine
        return float(effects.max(where=~self.is_held[: effects.size], initial=self.first_order_effect))

    def unexplained(self, tolerances: Tolerances, curvature: Vector) -> Mask:
        """The variables whose gradient is too large, and the variables and rows with a multiplier but no limit near."""
        return self._unexplained(tolerances, curvature)[1]

    def _unexplained(self, tolerances: Tolerances, curvature: Vector | None) -> tuple[int, Mask]:
        (n, m, *_), is_wrong = self.measures.arrays, np.empty(self.strengths.size, bool)
        effect = self.first_order_effect if curvature is None else self.effect_with(curvature)
        second_order = (self.terms, 0) if curvature is None else (curvature, 1)  # the first is then never read
        count = _mark_unexplained(
            n, m, self.measures.measured, self._balance, *second_order, effect, tolerances.optimality, is_wrong
        )
        return count, is_wrong

    def hold(self, tolerances: Tolerances) -> bool:
        """Whether the point is stationary, with multipliers only on limits that it touches. Cheapest test first."""
        if not math.isfinite(self.optimality):
            return False
        return (
            not self._unexplained(tolerances, None)[0]
            or not self._unexplained(tolerances, self.curvature)[0]
            or not self._unexplained(tolerances, self.far_curvature)[0]
        )
