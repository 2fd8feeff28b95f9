"""A solution refined to full precision, with the limits that hold it and its KKT system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nlpbridge.errors import ModelError, SolverError, warn
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Vector
from nlpbridge.solvers.optimality.conditions import conditions_at
from nlpbridge.solvers.optimality.kkt_system import KktSystem
from nlpbridge.solvers.optimality.newton import NEARLY_EXACT, NewtonSteps, unknowns_of
from nlpbridge.solvers.optimality.point import Point

BORDERLINE = 1e-11  # a gap or a force, relative to the least move that matters to some equation


class Optimum:
    """A successful solve, after the Newton steps of a certificate. A solve that has one needs next to none.

    They tell the active limits from the others, and make `x` a smooth function of the params, whichever solver found it.
    """

    def __init__(self, solution: Solution, evaluator: Evaluator | None = None) -> None:
        outcome, self._solution = solution.outcome, solution
        with np.errstate(all="ignore"):
            start = conditions_at(
                Point(evaluator or solution.evaluator(), outcome.x), solution.bounds, outcome.multipliers, True
            )
        self._system = KktSystem(start)
        steps = NewtonSteps(start, self._system)
        steps.run()
        # Without convergence, the point is still of use to a caller who wants no derivative.
        self._here, self._sides, self._has_converged = start, steps.first_sides, False
        if steps.best is not None and steps.best.error <= NEARLY_EXACT and not steps.is_flat:
            self._here, self._sides, self._has_converged = steps.best, steps.sides, True
        self.x, self.multipliers = self._here.point.x, self._here.multipliers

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
        reaches = self._system.reaches(here)
        of_values, of_forces = np.append(reaches[:n], here.terms[n:]), np.append(here.terms[:n], reaches[n:])
        is_weak = np.abs(here.forces) <= BORDERLINE * of_forces
        is_touched = (self._sides != 0) | (gaps <= BORDERLINE * of_values)
        is_touched[:n] &= (bounds.lb == self._solution.bounds.lb) & (
            bounds.ub == self._solution.bounds.ub
        )  # not singular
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
