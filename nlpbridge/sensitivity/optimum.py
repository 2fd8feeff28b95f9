"""A solution refined to full precision, with the limits that hold it and its KKT system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nlpbridge.errors import ModelError, SolverError, warn
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Mask, Vector
from nlpbridge.sensitivity.jumps import jumps_at
from nlpbridge.solvers.optimality.conditions import Conditions, lagrangian_hessian
from nlpbridge.solvers.optimality.equations import DUST, ROW_ROUNDING
from nlpbridge.solvers.optimality.kkt_system import KktSystem, unknowns_of
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.optimality.newton_loops import IS_FLAT, NEARLY_EXACT
from nlpbridge.solvers.optimality.point import Point
from nlpbridge.solvers.task.lifted import LiftedLayout, Lifting

BORDERLINE = 1e-11  # a gap or a force, relative to its terms


class Optimum:
    """A successful solve, after the Newton steps of a certificate. A solve that has one needs next to none.

    They tell the active limits from the others, and make `x` a smooth function of the params, whatever the solver.
    It takes what `Solution.lifted` gives, so `x` and `multipliers` may go on beyond the user's own.
    """

    def __init__(self, solution: Solution, evaluator: Evaluator | None = None) -> None:
        outcome, self._solution = solution.outcome, solution
        evaluator, x, multipliers = evaluator or solution.evaluator(), outcome.x, outcome.multipliers
        newton = Newton(evaluator, solution.bounds)
        newton.run(evaluator, solution.bounds, x, multipliers, is_thorough=True)
        best, steps, self._system = newton.best(evaluator), newton.record, newton.system
        self._has_converged = best is not None and best.error <= NEARLY_EXACT and not steps.words[IS_FLAT]
        if best is not None and self._has_converged:
            self._here, self._sides = best, steps.best.sides
        else:  # the point is still of use to a caller who wants no derivative
            hessian = lagrangian_hessian(evaluator, x, multipliers)
            self._here = Conditions(Point(evaluator, x), solution.bounds, multipliers, hessian)
            self._sides = steps.start.sides
        self.x, self.multipliers = self._here.point.x, self._here.multipliers
        self._is_ignored = np.zeros(self._sides.size, bool)
        if solution.lifting is not None:
            self._hold_hinges_that_are_dust(solution.lifting.layout)
            self._release_idle_kinks(solution.lifting)

    def _hold_hinges_that_are_dust(self, layout: LiftedLayout) -> None:
        """A variable that no equation can tell from zero lies on its kink, even if only one piece presses on it."""
        point, terms, n, hinges = self._here.point, self._here.terms, self.x.size, layout.hinges
        owners = np.append(np.full(layout.m, -1), layout.owners)[point.rows]
        is_own_piece = (owners >= 0) & (np.append(hinges, -1)[owners] == point.columns)
        in_rows = np.abs(point.jacobian) * ((self._sides[n + point.rows] != 0) & ~is_own_piece)
        with np.errstate(all="ignore"):  # how much a unit move changes the equations, relative to their terms
            effects = np.where(terms[:n] > 0, self._here.equations.stiffness[:n] / terms[:n], 0.0)
            np.fmax.at(effects, point.columns, in_rows / terms[n + point.rows])
            is_dust = (hinges >= 0) & ((effects > 0) & (effects * np.abs(self.x) <= ROW_ROUNDING))[hinges]
        self._sides[n + layout.m :][is_dust[layout.owners]] = 1.0
        self._sides[layout.n : n][is_dust & (layout.floors == 0)] = -1.0

    def _release_idle_kinks(self, lifting: Lifting) -> None:
        """A kink that nothing presses on, as in a row far from its limit, may lie anywhere. It holds nothing."""
        point, n, m, owners = self._here.point, lifting.layout.n, lifting.layout.m, lifting.layout.owners
        is_held, is_idle = self._sides[self.x.size :] != 0, np.ones(self.x.size - n, bool)
        for _ in range(lifting.depth):
            presses = (is_held & np.append(np.ones(m, bool), ~is_idle[owners]))[point.rows] & (point.jacobian != 0)
            is_idle = ((np.bincount(point.columns, presses, self.x.size) == 0) & (point.gradient == 0))[n:]
        self._is_ignored[n : self.x.size], self._is_ignored[self.x.size + m :] = is_idle, is_idle[owners]
        self._sides = np.where(self._is_ignored, np.arange(self._sides.size) < self.x.size, self._sides)

    @property
    def own_x(self) -> Vector:
        """The user's own variables."""
        lifting = self._solution.lifting
        if lifting is None or not self._has_converged:
            return self.x if lifting is None else self.x[: lifting.layout.n].copy()
        return lifting.layout.own_variables(self.x, self.multipliers)

    @property
    def is_held(self) -> Mask:
        """For each variable and then each row, whether a limit holds it."""
        return self._sides != 0

    @property
    def values(self) -> Vector:
        """The variables and then the rows. An idle kink has its true value."""
        values, lifting = self._here.point.values.copy(), self._solution.lifting
        if lifting is not None and self._is_ignored.any():
            values[: self.x.size] = lifting.point(self.x[: lifting.layout.n])
        return values

    @property
    def forces(self) -> Vector:
        """The bounds' multipliers and then the rows'."""
        return self._here.forces

    @cached_property
    def _factorised(self) -> KktSystem:
        try:
            self._system.factorise(self._here, unknowns_of(self._sides, self.x.size))
        except FloatingPointError:
            raise ModelError(
                "The solution has no derivative: a derivative of the problem is not finite there."
            ) from None
        return self._system

    @cached_property
    def _kkt(self) -> KktSystem:
        """The same, once it is known to determine a derivative."""
        if not self._has_converged:
            raise ModelError(
                "The solution has no reliable derivative: Newton's method does not converge from it. Either the "
                "minimum is flat or at a kink, which a small quadratic term or a smooth function cures, or `tol` was "
                "too loose."
            )
        if self._factorised.is_flat():
            raise ModelError(
                "The solution has no derivative, because it is not unique: the objective is flat along a direction "
                "that the constraints allow. Remove the redundant variables, or add a small quadratic term."
            )
        if self._factorised.curves_downward():
            raise ModelError(
                "The solver stopped at a saddle point or a maximum, not at a minimum. Solve again from another x0."
            )
        self._factorised.drop_the_shift()
        if self._solution.may_have_kinks() and self._is_on_a_kink():
            raise ModelError(
                "The solution has no reliable derivative: it lies exactly on a kink that was not lifted. "
                "`problem.check()` says why not."
            )
        return self._factorised

    def _is_on_a_kink(self) -> bool:
        """A jump matters if it is in a held row, or if it pushes the variables in a way that no limit takes up."""
        point, terms, n, kkt = self._here.point, self._here.terms, self.x.size, self._factorised
        jumps = jumps_at(point.evaluator, self._solution.bounds, self.x)
        slopes = np.zeros(self.multipliers.size)
        np.maximum.at(slopes, point.rows, np.abs(point.jacobian) * kkt.scale[point.columns])
        is_felt = np.abs(jumps[n:]) * kkt.scale[point.columns] > BORDERLINE * slopes[point.rows]
        if np.any(is_felt & kkt.unknowns[n + point.rows]):
            return True
        pushes = np.where(kkt.unknowns[:n] & (np.abs(jumps[:n]) > BORDERLINE * terms[:n]), jumps[:n], 0.0)
        moves = kkt.solve(np.append(pushes, slopes * 0))[:n] / np.where(kkt.unknowns[:n], kkt.scale[:n], np.inf)
        return bool(np.abs(moves).max() > BORDERLINE * np.abs(pushes * kkt.scale[:n]).max())

    def require_derivative(self) -> None:
        """Refuse a solution that has no derivative at all. This comes before any warning."""
        self._kkt  # noqa: B018

    def solve(self, right: Vector) -> tuple[Vector, Vector]:
        """The variables' and the rows' parts of `K⁻¹ [right, 0]`, for a vector or for each column of a matrix."""
        n = self.x.size
        solved = self._kkt.solve(np.concatenate([right, np.zeros((self._sides.size - len(right), *right.shape[1:]))]))
        return solved[:n], solved[n:]

    def adjoint(self, right: Vector) -> Vector:
        """Both parts of `solve`. An idle kink follows its piece, which counts in a factor that is zero just now."""
        (v, w), lifting = self.solve(right), self._solution.lifting
        if lifting is not None and self._is_ignored.any():
            v = lifting.following(self.values[: v.size], v, self._is_ignored[lifting.layout.n : v.size])
        return np.concatenate([v, w])

    def warn_of_borderline_limits(self) -> None:
        """Warn if a limit is touched without being pressed, since the solution has a kink there."""
        here, bounds, n = self._here, self._here.bounds, self.x.size
        gaps = np.minimum(here.point.values - bounds.lower, bounds.upper - here.point.values)
        # A multiplier is weak if it is so in the equation of each of its variables.
        point, terms = here.point, here.terms
        is_felt = np.abs(point.jacobian * here.multipliers[point.rows]) > BORDERLINE * terms[point.columns]
        is_weak = np.append(
            np.abs(here.forces[:n]) <= BORDERLINE * terms[:n], np.bincount(point.rows, is_felt, terms.size - n) == 0
        )
        is_touched = (self._sides != 0) | (
            gaps <= BORDERLINE * np.append(np.abs(self.x) + DUST * np.abs(self.x).max(), terms[n:])
        )
        given = self._solution.bounds
        is_touched[:n] &= (bounds.lb == given.lb) & (bounds.ub == given.ub)  # at a singular bound there is no kink
        borderline = np.flatnonzero(is_weak & is_touched & (bounds.lower < bounds.upper) & ~self._is_ignored)
        if borderline.size:
            first = int(borderline[0])
            variables, rows = self._solution.variables, self._solution.rows
            name = f"the bound on {variables.entry(first)}" if first < n else f"the constraint {rows.entry(first - n)}"
            if (lifting := self._solution.lifting) and (lifting.layout.n <= first < n or first >= n + lifting.layout.m):
                name = "a piece of a kink"
            more = f" (and {borderline.size - 1} more)" if borderline.size > 1 else ""
            warn(
                f"The solution is degenerate: {name}{more} is reached but has a zero multiplier, "
                "so the derivative holds on one side only.",
                RuntimeWarning,
            )

    def warn_of_dependent_rows(self) -> None:
        """Warn if the multipliers are not unique, since then neither is the effect of moving a limit."""
        if self._kkt.has_dependent_rows():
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
