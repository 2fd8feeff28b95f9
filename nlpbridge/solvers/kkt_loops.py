"""The arithmetic of `kkt_check.py`, as native routines. In NumPy it would take a sixth of a small problem's solve.

A NaN fails every test, so it is carried through each maximum and minimum that a test reads.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Flags, Floats, Ints
from nlpbridge.solvers.scalars import ROUNDING, finite_or_zero, maximum, minimum

ACTIVE = 1e-3  # a limit this near, relatively, may be given a multiplier
# Of the optimality tolerance: the effect below which a gradient is negligible beside the largest effect, and likewise
# a multiplier times the distance to its limit. An interior-point method leaves both everywhere, at the barrier's size.
NEGLIGIBLE_GRADIENT, NEGLIGIBLE_SLACKNESS = 0.01, 0.1


class PointArrays(NamedTuple):
    n: int
    m: int
    entries: int
    x: Floats
    constraints: Floats
    gradient: Floats
    jacobian: Floats
    rows: Ints
    columns: Ints


class Measured(NamedTuple):
    """Each vector has the variables, and then the rows."""

    of_values: Floats  # the size that a violation is measured against
    of_moves: Floats  # and a move: between narrow limits far from zero, that is their width
    coarse: Floats  # for a variable, the same from its typical size and not from the least that it surely has
    above_lower: Floats
    below_upper: Floats
    is_equality: Flags
    figures: Floats  # the worst violation, and the least tolerance at which the point is feasible


class Balance(NamedTuple):
    """The first three vectors have the variables, and then the rows. The others have the variables alone."""

    strengths: Floats  # the multipliers' magnitudes
    gaps: Floats  # the distances to the limits that they belong to
    is_held: Flags
    bound_multipliers: Floats
    residual: Floats
    terms: Floats
    is_uncoupled: Flags
    figures: Floats  # the first-order error in the user's units, and the largest effect


def measure(
    p: PointArrays,
    lb: Floats,
    ub: Floats,
    cl: Floats,
    cu: Floats,
    least_sizes: Floats,
    sizes: Floats,
    row_sizes: Floats,
    given_row_sizes: Floats,
    out: Measured,
) -> None:
    out.figures[0] = out.figures[1] = 0.0
    for k in range(p.n):
        out.of_values[k] = maximum(abs(p.x[k]), least_sizes[k])
        out.coarse[k] = minimum(maximum(abs(p.x[k]), sizes[k]), ub[k] - lb[k])
        _place_between(out, k, p.x[k], lb[k], ub[k], 0.0)
    for row in range(p.m):
        out.of_values[p.n + row] = abs(p.constraints[row])
    for at in range(p.entries):
        out.of_values[p.n + p.rows[at]] += finite_or_zero(abs(p.jacobian[at])) * out.of_values[p.columns[at]]
    for row in range(p.m):
        out.of_values[p.n + row] = maximum(out.of_values[p.n + row], given_row_sizes[row])
        _place_between(out, p.n + row, p.constraints[row], cl[row], cu[row], ROUNDING * row_sizes[row])


def _place_between(out: Measured, k: int, value: float, lower: float, upper: float, rounding: float) -> None:
    """`rounding` is a violation that is always allowed: a row that ends flat, at zero, has no other size."""
    size = out.of_values[k]
    out.above_lower[k], out.below_upper[k], out.is_equality[k] = value - lower, upper - value, lower == upper
    out.of_moves[k] = size if lower == upper else minimum(size, upper - lower)
    violation = max(lower - value, value - upper) if abs(value) < math.inf else math.nan
    out.figures[0] = maximum(violation, out.figures[0])
    if not violation <= rounding:
        out.figures[1] = maximum((violation - rounding) / size, out.figures[1])


def balance(
    p: PointArrays, measured: Measured, gradient: Floats, multipliers: Floats, bound_multipliers: Floats, out: Balance
) -> None:
    """`gradient` is the Lagrangian's, without the bounds."""
    error = 0.0
    for k in range(p.n):
        # Not every IPOPT reports the multipliers of fixed variables.
        out.bound_multipliers[k] = own = -gradient[k] if measured.is_equality[k] else bound_multipliers[k]
        # A bound can take up even an infinite gradient, as that of sqrt(x) at zero.
        out.residual[k] = 0.0 if gradient[k] == -own else gradient[k] + own
        error = maximum(maximum(error, abs(out.residual[k])), _press(measured, out, k, own))
        out.is_uncoupled[k], out.terms[k] = not measured.is_equality[k], 0.0
    for row in range(p.m):
        error = maximum(error, _press(measured, out, p.n + row, multipliers[row]))
    for at in range(p.entries):
        row, column = p.rows[at], p.columns[at]
        out.terms[column] += finite_or_zero(abs(p.jacobian[at])) * abs(multipliers[row])
        if out.is_held[p.n + row]:
            out.is_uncoupled[column] = 0
    of_objective = 0.0
    for k in range(p.n):
        of_objective = max(of_objective, finite_or_zero(abs(p.gradient[k]) * measured.of_moves[k]))
    for k in range(p.n):
        # Dependent rows allow huge multipliers that only cancel each other, and must not excuse an error.
        out.terms[k] = abs(p.gradient[k]) + minimum(out.terms[k], of_objective / measured.of_moves[k])
    out.figures[0], out.figures[1] = error, _largest_effect(p.n, measured, out)


def _press(measured: Measured, out: Balance, k: int, multiplier: float) -> float:
    """Note a limit's multiplier. Returns its error in complementarity."""
    strength, gap = abs(multiplier), measured.below_upper[k] if multiplier > 0.0 else measured.above_lower[k]
    out.strengths[k], out.gaps[k] = strength, gap
    out.is_held[k] = measured.is_equality[k] or (gap <= ACTIVE * measured.of_moves[k] and strength > 0.0)
    return strength * min(gap, 1.0) if gap > 0.0 else 0.0


def _largest_effect(n: int, measured: Measured, found: Balance) -> float:
    """Among the variables that no bound holds: the force against a bound excuses no other error."""
    of_free, of_all, weakest, is_vertex = 0.0, 0.0, math.inf, 1
    for k in range(n):
        effect = found.terms[k] * measured.of_moves[k]
        of_all = maximum(of_all, effect)
        if effect > 0.0:
            weakest = min(weakest, effect)
        if not found.is_held[k]:
            of_free, is_vertex = maximum(of_free, effect), 0
    return minimum(of_all, weakest) if is_vertex else of_free  # at a vertex, the weakest force is the one to be sure of


def mark_unexplained(
    n: int,
    m: int,
    measured: Measured,
    found: Balance,
    curvature: Floats,
    has_curvature: int,
    effect: float,
    tolerance: float,
    is_wrong: Flags,
) -> int:
    """Returns how many variables and rows it has marked."""
    count = 0
    for k in range(n + m):
        gap, size = found.gaps[k], measured.of_moves[k]
        slackness = found.strengths[k] * minimum(gap, size) / (NEGLIGIBLE_SLACKNESS * tolerance)
        is_slack, is_stationary = gap > tolerance * size and slackness > effect, 1
        if k < n:
            own, residual = found.terms[k], abs(found.residual[k])
            if has_curvature:  # a bound that is hardly pressed is approached only as the root of the barrier
                own, is_slack = own + curvature[k], is_slack and slackness > curvature[k] * size
            is_negligible = residual * measured.coarse[k] <= NEGLIGIBLE_GRADIENT * tolerance * effect
            is_stationary = residual <= tolerance * own or is_negligible
        is_wrong[k] = is_slack or not is_stationary
        count += is_wrong[k]
    return count
