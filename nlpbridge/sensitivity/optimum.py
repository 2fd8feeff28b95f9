"""A solution refined to full precision, with the limits that hold it and its KKT system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nlpbridge.errors import ModelError, SolverError, warn
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Mask, Vector, both_triangles, lagrangian_gradient
from nlpbridge.sensitivity.kkt import Kkt

MOST_STEPS = 12
# Distances, relative to the size of the variables concerned.
SETTLED = 1e-8
BORDERLINE = 1e-8
FARTHEST_MOVE = 0.1


class Linearised:
    """The derivatives at a point. Bounds count as further rows, ahead of the constraints."""

    def __init__(self, evaluator: Evaluator, x: Vector, multipliers: Vector) -> None:
        m = evaluator.m
        self.x, self.multipliers = x, multipliers
        self.values = np.concatenate([x, evaluator.constraints(x)])
        self.gradient = evaluator.gradient(x)
        self.jacobian = evaluator.jacobian(x)
        self.hessian = evaluator.hessian(x, multipliers, 1.0)
        self._jacobian_at, self._hessian_at = evaluator.jacobianstructure(), evaluator.hessianstructure()
        rows, columns = self._jacobian_at
        self.lagrangian_gradient = lagrangian_gradient(self.gradient, self.jacobian, self._jacobian_at, multipliers)

        # A row's value and multiplier, divided by `per_value` and `per_multiplier`, are each a move of its variables.
        sizes = np.maximum(np.abs(x), 1.0)
        curvature = self._curvature(sizes)
        entries = np.nan_to_num(self.jacobian, posinf=0.0, neginf=0.0) * sizes[columns]
        squared = np.bincount(rows, entries**2, m)
        squared = np.where(squared > 0, squared, 1.0)
        along_rows = np.maximum(np.bincount(rows, entries**2 * curvature[columns], m) / squared, curvature.min())
        self.per_value = np.concatenate([sizes, np.sqrt(squared)])
        self.per_multiplier = np.concatenate([curvature, along_rows]) / self.per_value

    def _curvature(self, sizes: Vector) -> Vector:
        """Per variable, how steeply the Lagrangian curves over a move of its own size."""
        rows, columns = self._hessian_at
        entries = np.abs(np.nan_to_num(self.hessian, posinf=0.0, neginf=0.0)) * sizes[rows] * sizes[columns]
        curvature = np.zeros(sizes.size)
        np.maximum.at(curvature, rows, entries)
        np.maximum.at(curvature, columns, entries)
        # Where the problem is linear, or nearly so, only the objective's slope gives a scale.
        slope = float(np.abs(np.nan_to_num(self.gradient, posinf=0.0, neginf=0.0) * sizes).max())
        return np.maximum(curvature, 1e-3 * slope or 1e-9 * curvature.max() or 1.0)

    def kkt(self, unknowns: Mask) -> Kkt:
        """The system in the variables and multipliers that `unknowns` picks."""
        n, places = self.x.size, np.cumsum(unknowns) - 1
        rows = np.concatenate([self._hessian_at[0], self._jacobian_at[0] + n])
        columns = np.concatenate([self._hessian_at[1], self._jacobian_at[1]])
        values = np.concatenate([self.hessian, self.jacobian])
        kept = unknowns[rows] & unknowns[columns] & (values != 0)
        rows, columns, values = places[rows[kept]], places[columns[kept]], values[kept]
        if not np.isfinite(values).all():
            raise ModelError("The solution has no derivative: a derivative of the problem is not finite there.")
        full, sources = both_triangles((rows, columns))
        return Kkt(*full, values[sources], int(np.count_nonzero(unknowns[:n])), int(np.count_nonzero(unknowns)))


class Optimum:
    """A successful solve, after Newton steps on the limits that hold it.

    A solver stops a little short of its active limits, with small multipliers on the others. The
    steps tell the two kinds apart, and make `x` a smooth function of the params, whichever solver found it.
    """

    def __init__(self, solution: Solution) -> None:
        outcome = solution.outcome
        self._solution, self._evaluator = solution, solution.evaluator()
        self._lower = solution.bounds.lower
        self._upper = solution.bounds.upper
        self._is_fixed = self._lower == self._upper
        self.x, self.multipliers = outcome.x, outcome.multipliers
        self._sides = np.zeros(self._lower.size)  # -1 or 1 where a lower or an upper limit is active
        self._failure: ModelError | None = None
        try:
            with np.errstate(invalid="ignore", over="ignore"):
                self._refine()
        except ModelError as error:  # the point is still of use to a caller who wants no derivative
            self._failure = error.with_traceback(None)

    @property
    def _unknowns(self) -> Mask:
        """The free variables, then the multipliers of the active rows."""
        is_held, n = self._sides != 0, self.x.size
        return np.concatenate([~is_held[:n], is_held[n:]])

    def _refine(self) -> None:
        solution, n = self._solution, self.x.size
        here = Linearised(self._evaluator, self.x, self.multipliers)
        signed = np.concatenate([solution.outcome.bound_multipliers, self.multipliers])
        gaps = np.where(signed > 0, self._upper - here.values, here.values - self._lower)
        is_active = np.abs(signed) / here.per_multiplier > gaps / here.per_value
        self._sides = np.where(self._is_fixed, 1.0, np.sign(signed) * is_active)
        for _ in range(MOST_STEPS):
            limits = np.where(self._sides > 0, self._upper, self._lower)
            x = np.where(self._sides[:n] != 0, limits[:n], solution.bounds.clip(here.x))
            start = Linearised(self._evaluator, x, here.multipliers * (self._sides[n:] != 0))
            right = -np.concatenate([start.lagrangian_gradient, (start.values - limits)[n:]])
            step = self._solve(start.kkt(self._unknowns) if self._unknowns.any() else None, right)
            x, multipliers = x + step[:n], start.multipliers + step[n:]
            if not np.all(np.abs(x - self.x) <= FARTHEST_MOVE * start.per_value[:n]):
                break
            here = Linearised(self._evaluator, solution.bounds.clip(x), multipliers)
            if not self._correct_sides(here, x) and np.all(np.abs(step[:n]) <= SETTLED * here.per_value[:n]):
                self.x, self.multipliers = here.x, here.multipliers
                return
        raise ModelError(
            "The solution has no reliable derivative: Newton's method does not converge from it. Either the minimum "
            "is flat or at a kink, which a small quadratic term or a smooth function cures, or `tol` was too loose."
        )

    def _margins(self, here: Linearised, x: Vector) -> tuple[Vector, Vector, Vector]:
        """As moves of the variables: how hard each active limit pushes, and the room to each lower and upper one."""
        values = np.concatenate([x, here.values[x.size :]])
        push = self._sides * np.concatenate([-here.lagrangian_gradient, here.multipliers]) / here.per_multiplier
        return push, (values - self._lower) / here.per_value, (self._upper - values) / here.per_value

    def _correct_sides(self, here: Linearised, x: Vector) -> bool:
        """Release the limits that pull, and hold those that `x` has crossed. Returns whether there were any."""
        push, below, above = self._margins(here, x)
        crossed = (above < -BORDERLINE) * 1.0 - (below < -BORDERLINE)
        sides = np.where(self._sides == 0, crossed, self._sides * (self._is_fixed | (push >= -BORDERLINE)))
        has_changed = not np.array_equal(sides, self._sides)
        self._sides = sides
        return has_changed

    def _solve(self, kkt: Kkt | None, right: Vector) -> Vector:
        unknowns, solved = self._unknowns, np.zeros_like(right)
        if kkt is not None:
            solved[unknowns] = kkt.solve(right[unknowns])
        return solved

    @cached_property
    def _final(self) -> Linearised:
        return Linearised(self._evaluator, self.x, self.multipliers)

    @cached_property
    def _kkt(self) -> Kkt | None:
        """The checked system at the refined point; None if bounds hold every variable."""
        if self._failure is not None:
            raise self._failure
        if not self._unknowns.any():
            return None
        kkt = self._final.kkt(self._unknowns)
        if kkt.is_flat():
            raise ModelError(
                "The solution has no derivative, because it is not unique: the objective is flat along a direction "
                "that the constraints allow. Remove the redundant variables, or add a small quadratic term."
            )
        if kkt.curves_downward():
            raise ModelError(
                "The solver stopped at a saddle point or a maximum, not at a minimum. Solve again from another x0."
            )
        return kkt

    def solve(self, right: Vector) -> tuple[Vector, Vector]:
        """The variables' and the rows' parts of `K⁻¹ [right, 0]`, for a vector or for each column of a matrix."""
        n = self.x.size
        solved = self._solve(self._kkt, np.concatenate([right, np.zeros((self.multipliers.size, *right.shape[1:]))]))
        return solved[:n], solved[n:]

    def warn_of_borderline_limits(self) -> None:
        """Warn if a limit is touched without being pressed, since the solution has a kink there."""
        self._kkt  # noqa: B018 - whatever has no derivative at all is refused first
        with np.errstate(invalid="ignore"):
            push, below, above = self._margins(self._final, self.x)
        margins = np.where(self._sides == 0, np.minimum(below, above), push)
        borderline = np.flatnonzero((margins < BORDERLINE) & ~self._is_fixed)
        if borderline.size:
            first, n = int(borderline[0]), self.x.size
            variables, rows = self._solution.variables, self._solution.rows
            name = f"the bound on {variables.entry(first)}" if first < n else f"the constraint {rows.entry(first - n)}"
            more = f" (and {borderline.size - 1} more)" if borderline.size > 1 else ""
            warn(
                f"The solution is degenerate: {name}{more} is reached but has a zero multiplier, "
                "so the derivative holds on one side only.",
                RuntimeWarning,
            )

    def warn_of_dependent_rows(self) -> None:
        """Warn if the multipliers are not unique, since then neither is the effect of moving a limit."""
        if self._kkt is not None and self._kkt.has_dependent_rows():
            warn(
                "The solution is degenerate: its active constraints and bounds are linearly dependent, so the "
                "gradient is wrong for any param that moves them apart. Remove the redundant ones.",
                RuntimeWarning,
            )


def require_success(solution: Solution, subject: str) -> None:
    """Refuse to differentiate a point that is not a solution."""
    outcome = solution.outcome
    if not outcome.success:
        raise SolverError(f"{subject} ended as {outcome.status.name}, so it has no derivative. {outcome.message}")
