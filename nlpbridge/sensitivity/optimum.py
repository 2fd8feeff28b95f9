"""A solution refined to full precision, with the limits that hold it and its KKT system."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from nlpbridge.errors import ModelError, SolverError, warn
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Mask, Vector
from nlpbridge.sensitivity.kkt import Kkt
from nlpbridge.sensitivity.linearised import Linearised, Measured
from nlpbridge.sensitivity.singular_bounds import SingularBounds

MOST_STEPS = 12
MOST_STEPS_NEAR_A_SINGULAR_BOUND = 60
# Distances, relative to the magnitudes of the variables concerned.
SETTLED = 1e-8
BORDERLINE = 1e-8
# A variable's magnitude is its value, but at least a share of its typical size. The first share serves a solution
# that is far smaller than its start. The second is tried if rounding keeps the steps from settling that finely.
LEAST_MAGNITUDES = (1e-6, 1.0)
# Each step must be shorter than the one before. After a long one, relative to the typical sizes, it must be much
# shorter, or the method may be on its way to another solution than the solver's.
LONG_STEP = 0.1
CONTRACTION, CONTRACTION_AFTER_A_LONG_STEP = 0.9, 0.25


class Optimum:
    """A successful solve, after Newton steps on the limits that hold it.

    A solver stops a little short of its active limits, with small multipliers on the others. The
    steps tell the two kinds apart, and make `x` a smooth function of the params, whichever solver found it.
    """

    def __init__(self, solution: Solution, evaluator: Evaluator | None = None) -> None:
        outcome = solution.outcome
        self._solution, self._evaluator = solution, evaluator or solution.evaluator()
        self._lower, self._upper = solution.bounds.lower, solution.bounds.upper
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
        definition, first = self._solution.definition, Linearised(self._evaluator, self.x, self.multipliers)
        self._sizes = first.typical_sizes(self.x if definition is None else definition.variables.start)
        self._singular = singular = SingularBounds(self._evaluator, first, self._solution.bounds, self._sizes)
        for side, limits in ((-1, self._lower), (1, self._upper)):
            limits[singular.at[singular.sides == side]] = singular.rest[singular.sides == side]
        if not self._settle(*self._first_guess(first)):
            raise ModelError(
                "The solution has no reliable derivative: Newton's method does not converge from it. Either the "
                "minimum is flat or at a kink, which a small quadratic term or a smooth function cures, or `tol` was "
                "too loose."
            )

    def _settle(self, start: Vector, sides: Vector) -> bool:
        """Move to where Newton's method converges from this guess, if it does."""
        for share in LEAST_MAGNITUDES:
            self._sides, self._magnitudes = sides, np.maximum(np.abs(self.x), share * self._sizes)
            if self._converges_from(start):
                self.x, self.multipliers = self._final.point.x, self._final.point.multipliers
                return True
        return False

    def _first_guess(self, first: Linearised) -> tuple[Vector, Vector]:
        """The point to start from, and the sides: a limit is active if it pushes further than the room to it."""
        here, singular = Measured(first, self._sizes), self._singular
        signed = np.concatenate([self._solution.outcome.bound_multipliers, self.multipliers])
        gaps = np.where(signed > 0, self._upper - first.values, first.values - self._lower)
        is_active = np.abs(signed) / here.per_multiplier > gaps / here.per_value
        sides, x = np.where(self._is_fixed, 1.0, np.sign(signed) * is_active), self.x.copy()
        if singular.at.size:
            sides[singular.at] = np.where(singular.is_touched(self.x), singular.sides, sides[singular.at])
            # The slope changes without end on the way to such a bound, so it is read at the bound itself.
            x[singular.at] = np.where(sides[singular.at] == singular.sides, singular.rest, x[singular.at])
            slopes = Linearised(self._evaluator, self._clip(x), self.multipliers).lagrangian_gradient[singular.at]
            sides[singular.at] *= (sides[singular.at] != singular.sides) | (singular.sides * slopes < 0)
            x[singular.at] = singular.first_positions(self.x)
        return x, sides

    def _converges_from(self, x: Vector) -> bool:
        n, singular, multipliers, longest = x.size, self._singular, self.multipliers, np.inf
        for _ in range(MOST_STEPS_NEAR_A_SINGULAR_BOUND if singular.at.size else MOST_STEPS):
            limits, unknowns = np.where(self._sides > 0, self._upper, self._lower), self._unknowns
            x = np.where(self._sides[:n] != 0, limits[:n], self._clip(x))
            start = self._measure(x, multipliers * (self._sides[n:] != 0))
            right = -np.concatenate([start.point.lagrangian_gradient, (start.point.values - limits)[n:]])
            step = start.solve(start.kkt(unknowns), unknowns, right)
            x, multipliers = x + step[:n], start.point.multipliers + step[n:]
            x[singular.at] = np.where(unknowns[singular.at], singular.advance(start.point.x, step), x[singular.at])
            moves = np.abs(x - start.point.x)
            if not np.isfinite(step).all():
                return False
            self._magnitudes = np.maximum(self._magnitudes, np.abs(self._clip(x)))
            self._magnitudes[singular.at] = np.maximum(singular.gaps(x), singular.rounding / SETTLED)
            self._final = self._measure(self._clip(x), multipliers)
            if self._correct_sides(x) or (moves[singular.at] > LONG_STEP * singular.gaps(x)).any():
                longest = np.inf
                continue
            if (moves <= SETTLED * self._magnitudes).all():
                return True
            length = float((moves / self._sizes).max())
            if length > longest and not singular.at.size:
                return False
            longest = length * (CONTRACTION_AFTER_A_LONG_STEP if length > LONG_STEP else CONTRACTION)
        return False

    def _clip(self, x: Vector) -> Vector:
        return np.clip(x, self._lower[: x.size], self._upper[: x.size])

    def _measure(self, x: Vector, multipliers: Vector) -> Measured:
        sizes = self._sizes.copy()
        sizes[self._singular.at] = self._singular.gaps(x)
        return Measured(Linearised(self._evaluator, x, multipliers), sizes)

    def _margins(self, x: Vector) -> tuple[Vector, Vector, Vector]:
        """As moves of the variables: how hard each active limit pushes, and the room to each lower and upper one."""
        here, point, singular = self._final, self._final.point, self._singular
        values, unit = np.concatenate([x, point.values[x.size :]]), here.row_sizes(self._magnitudes)
        push = self._sides * np.concatenate([-point.lagrangian_gradient, point.multipliers]) / here.per_multiplier
        push, below, above = push * here.per_value / unit, (values - self._lower) / unit, (self._upper - values) / unit
        # At a singular bound nothing is borderline: a variable either pushes against its resting place or is free.
        push[singular.at] = np.where(push[singular.at] >= 0, np.inf, -np.inf)
        for side, room in ((-1, below), (1, above)):
            at = singular.at[singular.sides == side]
            room[at] = np.where(room[at] > 0, np.inf, -np.inf)
        return push, below, above

    def _correct_sides(self, x: Vector) -> bool:
        """Release the limits that pull, and hold those that `x` has crossed. Returns whether there were any."""
        push, below, above = self._margins(x)
        crossed = (above < -BORDERLINE) * 1.0 - (below < -BORDERLINE)
        sides = np.where(self._sides == 0, crossed, self._sides * (self._is_fixed | (push >= -BORDERLINE)))
        has_changed = not np.array_equal(sides, self._sides)
        self._sides = sides
        return has_changed

    @cached_property
    def _kkt(self) -> Kkt | None:
        """The checked system at the refined point; None if bounds hold every variable."""
        if self._failure is not None:
            raise self._failure
        kkt = self._final.kkt(self._unknowns)
        if kkt is None:
            return None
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

    def require_derivative(self) -> None:
        """Refuse a solution that has no derivative at all. This comes before any warning."""
        self._kkt  # noqa: B018

    def solve(self, right: Vector) -> tuple[Vector, Vector]:
        """The variables' and the rows' parts of `K⁻¹ [right, 0]`, for a vector or for each column of a matrix."""
        kkt, n = self._kkt, self.x.size
        padded = np.concatenate([right, np.zeros((self.multipliers.size, *right.shape[1:]))])
        solved = self._final.solve(kkt, self._unknowns, padded)
        return solved[:n], solved[n:]

    def warn_of_borderline_limits(self) -> None:
        """Warn if a limit is touched without being pressed, since the solution has a kink there."""
        with np.errstate(invalid="ignore", over="ignore"):
            push, below, above = self._margins(self.x)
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
