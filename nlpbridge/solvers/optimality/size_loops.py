"""The arithmetic of `sizes.py`, as native routines.

The objective is function 0, and the rows follow. Derivatives are listed as the gradient, and then the Jacobian.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import Flags, Floats, Ints
from nlpbridge.nlp import NO_LIMIT

ROUNDING = 1e-13  # a relative difference that may be all rounding error
NEARBY = 0.03  # of each variable's size: how far beside the start the derivatives are taken again
NEARLY_ZERO = 1e-4  # a start this far below the move that would matter says nothing of the variable's size
FASTEST_SHRINKING = 1e-3  # per round: an exponential makes a size that is a little too large look vastly so
LITTLE_CHANGE, FEW = 4.0, 50  # sizes have settled once only one in FEW changes by more than that factor
SETTLED, UNSETTLED, MORE_ARE_OPEN = range(3)


class PerVariable(NamedTuple):
    lb: Floats
    ub: Floats
    known: Floats  # the given size, or else the start's magnitude
    sizes: Floats  # the latest estimates
    reach: Floats  # the largest magnitude that the bounds allow
    direction: Floats  # of the move beside the start, per unit of size: downhill, by irregular amounts
    moves: Floats  # the least that change some function by its own size
    scratch: Floats
    is_certain: Flags  # whether its size is given, or it is fixed
    is_open: Flags  # whether its size is being inferred


class PerFunction(NamedTuple):
    own_sizes: Floats  # what a Newton step would gain, and each row's distance from its nearer limit
    of_known: Floats  # the largest change by a variable that is not open
    scratch: Floats


class Inference(NamedTuple):
    n: int
    m: int
    entries: int
    rows: Ints
    columns: Ints
    derivatives: Floats  # at the start
    steepness: Floats  # each derivative's magnitude, over moves of the sizes
    variables: PerVariable
    functions: PerFunction


def finite_or_zero(value: float) -> float:
    return value if abs(value) < math.inf else 0.0


def begin(s: Inference, given: Floats, irregular: Floats, values: Floats, cl: Floats, cu: Floats) -> int:
    """Guess the sizes. Returns how many are open."""
    v, count = s.variables, 0
    for k in range(s.n):
        v.known[k] = known = given[k] if given[k] > 0.0 else v.known[k]
        reach = max(-v.lb[k], v.ub[k])
        v.reach[k] = reach if reach < NO_LIMIT else math.inf
        v.sizes[k] = known if known > 0.0 else reach if 0.0 < reach < NO_LIMIT else 1.0
        v.is_certain[k] = given[k] > 0.0 or v.lb[k] == v.ub[k]
        v.is_open[k] = known == 0.0 and not v.is_certain[k]
        count += v.is_open[k]
        slope, amount = s.derivatives[k], NEARBY * irregular[k]
        v.direction[k] = amount if slope == 0.0 else abs(amount) if slope < 0.0 else -abs(amount)
    for row in range(s.m):
        value = finite_or_zero(values[row])
        distance = min(abs(value - cl[row]), abs(value - cu[row]))
        s.functions.own_sizes[1 + row] = distance if distance < NO_LIMIT / 2.0 else 0.0
    return count


def compare(s: Inference, start: Floats, x: Floats, beside: Floats) -> int:
    """Take in the derivatives at `x`, beside the start. Returns 0 if only those at the start are all finite."""
    is_finite_here, is_finite_beside = 1, 1
    for at in range(s.n + s.entries):
        here, there, change = abs(s.derivatives[at]), abs(beside[at]), abs(beside[at] - s.derivatives[at])
        is_finite_here, is_finite_beside = is_finite_here and here < math.inf, is_finite_beside and there < math.inf
        lesser = here if here < there or there != there else there
        s.steepness[at] = finite_or_zero(here + change / NEARBY if change < math.inf else lesser)
    slope, curvature = 0.0, 0.0  # the objective's along the move, in the variables in which it is curved
    for k in range(s.n):
        derivative, move, change = s.derivatives[k], x[k] - start[k], beside[k] - s.derivatives[k]
        if abs(change) > ROUNDING * abs(derivative):
            slope, curvature = slope + derivative * move, curvature + change * move
    s.functions.own_sizes[0] = slope * slope / abs(curvature) if 0.0 < abs(curvature) < math.inf else 0.0
    return is_finite_beside or not is_finite_here


def _change(s: Inference, derivative: int, k: int, sizes: Floats) -> float:
    return s.steepness[derivative] * sizes[k] if s.variables.lb[k] < s.variables.ub[k] else 0.0


def largest_changes(s: Inference, sizes: Floats, out: Floats) -> None:
    """Per function, the most that one variable changes it."""
    for function in range(1 + s.m):
        out[function] = 0.0
    for k in range(s.n):
        out[0] = max(out[0], _change(s, k, k, sizes))
    for at in range(s.entries):
        function = 1 + s.rows[at]
        out[function] = max(out[function], _change(s, s.n + at, s.columns[at], sizes))


def _moves_to_change(s: Inference, function_sizes: Floats, out: Floats) -> None:
    """Per variable; infinite where it affects no function that has a size."""
    for k in range(s.n):
        out[k] = s.steepness[k] / function_sizes[0] if function_sizes[0] > 0.0 else 0.0
    for at in range(s.entries):
        k, size = s.columns[at], function_sizes[1 + s.rows[at]]
        if size > 0.0:
            out[k] = max(out[k], s.steepness[s.n + at] / size)
    for k in range(s.n):
        out[k] = max(1.0 / out[k], 1e-150)


def _find_least_moves(s: Inference) -> None:
    v, f, unreached = s.variables, s.functions, 0
    for function in range(1 + s.m):
        f.scratch[function] = max(f.own_sizes[function], f.of_known[function])
    _moves_to_change(s, f.scratch, v.moves)
    for k in range(s.n):
        is_unreached = v.is_open[k] and v.moves[k] == math.inf
        v.scratch[k], unreached = 0.0 if is_unreached else v.sizes[k], unreached + is_unreached
    if unreached:  # the variables just reached give sizes to more functions, and those to more variables
        largest_changes(s, v.scratch, f.scratch)
        _moves_to_change(s, f.scratch, v.scratch)
        for k in range(s.n):
            if v.is_open[k] and v.moves[k] == math.inf:
                v.moves[k] = v.scratch[k]


def refine(s: Inference) -> int:
    """One round: move the open sizes towards the least moves that matter. Returns how far they have settled."""
    _find_least_moves(s)
    v, opened, changed = s.variables, 0, 0
    for k in range(s.n):
        size, move = v.sizes[k], min(v.moves[k], v.reach[k]) if v.reach[k] > 0.0 else v.moves[k]
        if not move < math.inf:
            continue
        if NEARLY_ZERO * move > size and not (v.is_certain[k] or v.is_open[k]):
            v.is_open[k], opened = 1, opened + 1
        if v.is_open[k]:
            # Second-order changes grow as the square of a size, so the truth lies between the two.
            v.sizes[k] = max(max(math.sqrt(size * move), FASTEST_SHRINKING * size), v.known[k])
            changed += v.sizes[k] > LITTLE_CHANGE * size or LITTLE_CHANGE * v.sizes[k] < size
    return MORE_ARE_OPEN if opened else SETTLED if changed <= s.n // FEW else UNSETTLED


def finish(s: Inference, values: Floats, rows: Floats, objective: Floats) -> None:
    """Fill the rows' sizes. `objective` gets its size, and then its change if every variable moves."""
    v, f = s.variables, s.functions
    largest_changes(s, v.sizes, f.scratch)
    objective[0], objective[1] = f.scratch[0], 0.0
    for row in range(s.m):
        size = f.scratch[1 + row]
        # A row that is flat and far from its limit, as a distant obstacle's is, must not be magnified.
        is_changed = size > ROUNDING * abs(finite_or_zero(values[row]))
        rows[row] = max(size, 1e-3 * f.own_sizes[1 + row]) if is_changed else 0.0
    for k in range(s.n):
        objective[1] += _change(s, k, k, v.sizes)
