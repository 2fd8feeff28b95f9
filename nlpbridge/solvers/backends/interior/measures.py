"""How far an iterate is from a solution (section 2.1), and the iterate in the task's own units."""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import nanoseconds
from nlpbridge.solvers.backends.interior.state import EPSILON, PrimalDual, SolveState

LARGE_MULTIPLIER = 100.0  # errors are relative to the multipliers' mean, where that is beyond this
MOST_UNSCALED_ERROR = 1e-4  # in the rows and in complementarity, whatever the scales hide
MOST_UNSCALED_SLOPE = 1.0


def find_residuals(s: SolveState, entries: Floats, out: Floats) -> float:
    """From the latest constraints. Returns the infeasibility, which is the sum of their magnitudes."""
    total = 0.0
    for row in range(s.m):
        is_off = s.role[s.n + row] == at.OFF
        out[row] = 0.0 if is_off else s.row_scale[row] * s.at.constraints[row] - entries[s.n + row]
        total += abs(out[row])
    return total


def find_slopes(s: SolveState) -> None:
    """From the latest derivatives. It also sets the weights for the Hessian."""
    newton, weights, n = s.newton, s.at.weights, s.n
    weights[0] = s.numbers[at.OBJECTIVE_SCALE]
    for k in range(n):
        s.slope[k] = weights[0] * s.at.gradient[k]
    for row in range(s.m):
        weights[row + 1], s.slope[n + row] = s.row_scale[row] * s.multipliers[row], -s.multipliers[row]
    for k in range(newton.jacobian_count):
        triplet = newton.hessian_count + k
        s.slope[newton.columns[triplet]] += s.at.jacobian[k] * weights[newton.rows[triplet] - n + 1]


def measure(s: SolveState) -> None:
    """Set the errors of the iterate, whose slopes are known."""
    numbers, sides, left = s.numbers, s.sides, s.newton.remainder
    numbers[at.FUN] = numbers[at.OBJECTIVE_SCALE] * s.at.objective[0]
    numbers[at.INFEASIBILITY] = find_residuals(s, s.entries, s.residual)
    for k in range(s.n + s.m):
        left[k] = s.slope[k]
    total, primal, dual, violation, most, least = 0.0, 0.0, 0.0, 0.0, 0.0, math.inf
    for side in range(s.words[at.SIDES]):
        multiplier, rounding = sides.multiplier[side], 2.0 * EPSILON * abs(sides.limit[side])  # of the gap
        left[sides.entry[side]] -= sides.sign[side] * multiplier
        total, most = total + multiplier, max(most, (sides.gap[side] - rounding) * multiplier)
        least = min(least, (sides.gap[side] + rounding) * multiplier)
    numbers[at.MOST_PRODUCT], numbers[at.LEAST_PRODUCT] = most, least
    numbers[at.PRODUCT_UNIT] = _excess_of_mean(total, s.words[at.SIDES])
    for k in range(s.n + s.m):
        dual = max(dual, abs(left[k]) if s.role[k] == at.MOVING else 0.0)
    for row in range(s.m):
        value = s.at.constraints[row]
        violation = max(violation, max(s.lower[s.n + row] - value, value - s.upper[s.n + row]))
        primal, total = max(primal, abs(s.residual[row])), total + abs(s.multipliers[row])
    numbers[at.PRIMAL_ERROR], numbers[at.DUAL_ERROR], numbers[at.VIOLATION] = primal, dual, violation
    numbers[at.RESIDUAL_ERROR] = max(primal, dual / _excess_of_mean(total, s.m + s.words[at.SIDES]))
    numbers[at.ERROR] = error_at(s, 0.0)


def _excess_of_mean(total: float, count: int) -> float:
    return max(total / (LARGE_MULTIPLIER * float(max(count, 1))), 1.0)


def error_at(s: SolveState, barrier: float) -> float:
    """The error in the optimality conditions of the problem with this barrier."""
    complementarity = max(s.numbers[at.MOST_PRODUCT] - barrier, barrier - s.numbers[at.LEAST_PRODUCT])
    return max(s.numbers[at.RESIDUAL_ERROR], complementarity / s.numbers[at.PRODUCT_UNIT])


def is_within(s: SolveState, looseness: float) -> int:
    """Whether the iterate is optimal, to this multiple of the tolerances."""
    numbers, scale = s.numbers, s.numbers[at.OBJECTIVE_SCALE]
    return (
        numbers[at.ERROR] <= looseness * numbers[at.TOLERANCE]
        and numbers[at.VIOLATION] <= looseness * MOST_UNSCALED_ERROR
        and numbers[at.DUAL_ERROR] <= looseness * MOST_UNSCALED_SLOPE * scale
        and numbers[at.MOST_PRODUCT] <= looseness * MOST_UNSCALED_ERROR * scale
    )


def export(s: SolveState, point: PrimalDual) -> None:
    """Write the iterate, unscaled."""
    sides, per_objective = s.sides, 1.0 / s.numbers[at.OBJECTIVE_SCALE]
    for k in range(s.n):
        point.x[k] = min(max(s.entries[k], s.lower[k]), s.upper[k])
        point.bound_multipliers[k] = -s.slope[k] * per_objective if s.role[k] == at.FIXED else 0.0
    for row in range(s.m):
        point.multipliers[row] = s.multipliers[row] * s.row_scale[row] * per_objective
    for side in range(s.words[at.SIDES]):
        if sides.entry[side] < s.n:
            point.bound_multipliers[sides.entry[side]] -= sides.sign[side] * sides.multiplier[side] * per_objective


def log_iterate(s: SolveState) -> None:
    words, numbers = s.words, s.numbers
    first = words[at.LOGGED] % at.LOG_ROWS * at.LOG_COLUMNS
    s.log[first + at.LOG_FUN], s.log[first + at.LOG_VIOLATION] = s.at.objective[0], numbers[at.VIOLATION]
    s.log[first + at.LOG_DUAL_INFEASIBILITY] = numbers[at.DUAL_ERROR]
    s.log[first + at.LOG_BARRIER] = numbers[at.BARRIER]
    s.log[first + at.LOG_SECONDS] = 1e-9 * float(nanoseconds(s) - words[at.BEGAN_AT])
    words[at.ITERATIONS] = words[at.LOGGED]
    words[at.LOGGED] += 1
    first = words[at.WAITING] * (s.n + s.m)
    words[at.WAITING] += 1
    for k in range(s.n):
        s.iterates[first + k] = s.at.x[k]
    for row in range(s.m):
        s.iterates[first + s.n + row] = s.at.constraints[row]
