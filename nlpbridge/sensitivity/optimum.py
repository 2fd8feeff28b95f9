"""A solution refined to full precision, with the limits that hold it and its KKT system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nlpbridge.errors import ModelError, SolverError, warn
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Mask, Vector
from nlpbridge.solvers.optimality.conditions import Conditions, lagrangian_hessian
from nlpbridge.solvers.optimality.equations import DUST
from nlpbridge.solvers.optimality.kkt_system import KktSystem, unknowns_of
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.optimality.newton_loops import IS_FLAT, NEARLY_EXACT
from nlpbridge.solvers.optimality.point import Point

BORDERLINE = 1e-11  # a gap or a force, relative to its terms


class Optimum:
    """A successful solve, after the Newton steps of a certificate. A solve that has one needs next to none.

    They tell the active limits from the others, and make `x` a smooth function of the params, whatever the solver.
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
            self._here, self._sides = (
                Conditions(Point(evaluator, x), solution.bounds, multipliers, hessian),
                steps.start.sides,
            )
        self.x, self.multipliers = self._here.point.x, self._here.multipliers

    @property
    def is_held(self) -> Mask:
        """For each variable and then each row, whether a limit holds it."""
        return self._sides != 0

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
        return self._factorised

    def require_derivative(self) -> None:
        """Refuse a solution that has no derivative at all. This comes before any warning."""
        self._kkt  # noqa: B018

    def solve(self, right: Vector) -> tuple[Vector, Vector]:
        """The variables' and the rows' parts of `K⁻¹ [right, 0]`, for a vector or for each column of a matrix."""
        n = self.x.size
        solved = self._kkt.solve(np.concatenate([right, np.zeros((self.multipliers.size, *right.shape[1:]))]))
        return solved[:n], solved[n:]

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
        borderline = np.flatnonzero(is_weak & is_touched & (bounds.lower < bounds.upper))
        if borderline.size:
            first = int(borderline[0])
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
