"""The problem's functions as IPOPT calls them, in native routines.

A compiled problem's run without Python; any other's are asked of Python, as they are where a guard fails. IPOPT's
Bool is an int before 3.14 and a bool since, so only its lowest byte is read.
"""

from __future__ import annotations

import math

from nlpbridge.jit.clock import read_clock
from nlpbridge.jit.subset import CInt, Floats, Ints, call_address, floats_at, ints_at
from nlpbridge.solvers.backends.ipopt.session import (
    ASKED_AT,
    BARRIER,
    CALLS,
    CONSTRAINTS,
    DUAL_INFEASIBILITY,
    FACTORS,
    FIGURES,
    FUN,
    GRADIENT,
    HAS_MOVED,
    HESSIAN,
    ITERATE,
    JACOBIAN,
    JOBS,
    KEEP_INSIDE,
    KNOWN,
    LOGGED,
    MAY_LOG,
    NOT_FINITE,
    OBJ_FACTOR,
    OBJECTIVE,
    PATTERNS,
    RUN,
    VIOLATION,
    WEIGHTS,
    Session,
    ask_python,
    set_hook,
)

# Entering Python with cold caches costs a tenth of a small problem's iteration, so iterates wait in a log. Python reads
# it after this many nanoseconds, which keeps Ctrl-C prompt.
LONGEST_WAIT = 5_000_000


def run_ipopt(s: Session, ipopt_solve: int, problem: int, x: int, rows: int, lower: int, upper: int) -> int:
    set_hook(s, 1)
    s.words[ASKED_AT] = read_clock(s.clock, s.time)
    status = call_address(ipopt_solve, problem, x, 0, 0, rows, lower, upper, s)
    set_hook(s, 0)
    return status


def objective(n: CInt, x: Floats, new_x: CInt, out: int, s: Session) -> int:
    _move(s, x, new_x)
    return _evaluate(s, OBJECTIVE, out, 1, 0)


def gradient(n: CInt, x: Floats, new_x: CInt, out: int, s: Session) -> int:
    _move(s, x, new_x)
    return _evaluate(s, GRADIENT, out, n, 0)


def constraints(n: CInt, x: Floats, new_x: CInt, m: CInt, out: int, s: Session) -> int:
    _move(s, x, new_x)
    return _evaluate(s, CONSTRAINTS, out, m, 0)


def jacobian(
    n: CInt, x: Floats, new_x: CInt, m: CInt, count: CInt, rows: Ints, columns: Ints, out: int, s: Session
) -> int:
    if not out:
        return _copy_pattern(s, PATTERNS, count, rows, columns)
    _move(s, x, new_x)
    return _evaluate(s, JACOBIAN, out, count, 0)


def hessian(
    n: CInt,
    x: Floats,
    new_x: CInt,
    obj_factor: float,
    m: CInt,
    lagrange: int,
    new_lagrange: CInt,
    count: CInt,
    rows: Ints,
    columns: Ints,
    out: int,
    s: Session,
) -> int:
    if not out:
        return _copy_pattern(s, PATTERNS + 2, count, rows, columns)
    _move(s, x, new_x)
    s.numbers[OBJ_FACTOR] = obj_factor
    if s.words[RUN] and count:
        weights = floats_at(s.words[WEIGHTS])
        weights[0] = obj_factor
        for row in range(m):
            weights[row + 1] = floats_at(lagrange)[row]
        _scale(weights, s.words[FACTORS + 1], m + 1)
    return _evaluate(s, HESSIAN, out, count, lagrange)


def intermediate(
    mode: CInt,
    iteration: CInt,
    fun: float,
    primal_infeasibility: float,
    dual_infeasibility: float,
    barrier: float,
    step: float,
    regularisation: float,
    dual_step: float,
    primal_step: float,
    trials: CInt,
    s: Session,
) -> int:
    """IPOPT's own figures are scaled, and during restoration they belong to another problem."""
    s.numbers[DUAL_INFEASIBILITY], s.numbers[BARRIER] = dual_infeasibility, barrier
    has_values = _complete_values(s) if s.words[RUN] else 0
    if has_values:
        worst = 0.0
        for row in range(s.m):
            worst = max(worst, max(s.cl[row] - s.constraints[row], s.constraints[row] - s.cu[row]))
        s.numbers[VIOLATION] = worst if _all_finite(s.constraints, s.m) else math.nan
        now = read_clock(s.clock, s.time)
        has_room = s.words[LOGGED] < s.log_rows and (iteration + 1) % (s.log_rows + 1) != 0
        if s.words[MAY_LOG] and has_room and 0 <= now - s.words[ASKED_AT] < LONGEST_WAIT:
            _log(s, iteration, now)
            return 1
        s.words[ASKED_AT] = now
    return ask_python(s, ITERATE, iteration, has_values, 0)


def _complete_values(s: Session) -> int:
    """Put the objective and the constraints at x into the session. Returns whether native code could."""
    if not s.words[KNOWN] & 1 << OBJECTIVE:
        s.words[KNOWN] = 0  # the constraints are overwritten
        if _run_job(s, OBJECTIVE, s.constraints, 1):
            return 0
        s.numbers[FUN], s.words[KNOWN] = s.constraints[0], 1 << OBJECTIVE
    if not s.words[KNOWN] & 1 << CONSTRAINTS and _run_job(s, CONSTRAINTS, s.constraints, s.m):
        return 0
    return 1


def _copy_pattern(s: Session, word: int, count: int, rows: Ints, columns: Ints) -> int:
    own_rows, own_columns = ints_at(s.words[word]), ints_at(s.words[word + 1])
    for at in range(count):
        rows[at], columns[at] = own_rows[at], own_columns[at]
    return 1


def _log(s: Session, iteration: int, now: int) -> None:
    first = s.words[LOGGED] * (FIGURES + s.n + s.m)
    s.words[LOGGED] += 1
    s.log[first], s.log[first + 1] = float(iteration), 1e-9 * float(now)
    for k in range(FIGURES - 2):
        s.log[first + 2 + k] = s.numbers[FUN + k]
    for k in range(s.n):
        s.log[first + FIGURES + k] = s.x[k]
    for row in range(s.m):
        s.log[first + FIGURES + s.n + row] = s.constraints[row]


def _move(s: Session, x: Floats, new_x: int) -> None:
    if not new_x & 255:
        return
    s.words[HAS_MOVED], s.words[KNOWN] = 1, 0
    keep_inside = s.words[KEEP_INSIDE]  # IPOPT shifts a bound by about 1e-12 when an iterate gets too close to it
    for k in range(s.n):
        s.x[k] = min(max(x[k], s.lb[k]), s.ub[k]) if keep_inside else x[k]
        s.unscaled_x[k] = s.x[k]
    _scale(s.unscaled_x, s.words[FACTORS], s.n)


def _scale(values: Floats, factors: int, count: int) -> None:
    for k in range(count if factors else 0):
        values[k] *= floats_at(factors)[k]


def _run_job(s: Session, function: int, out: Floats, count: int) -> int:
    """Returns whether Python must be asked instead."""
    needs_python = call_address(s.words[RUN], s.words[JOBS + function], s.unscaled_x, out)
    _scale(out, s.words[FACTORS + 2 + function], count)
    return needs_python


def _evaluate(s: Session, function: int, address: int, count: int, lagrange: int) -> int:
    if not count:
        return 1
    if not s.words[RUN]:
        return ask_python(s, function, address, count, lagrange)
    started, out = read_clock(s.clock, s.time), floats_at(address)
    if _run_job(s, function, out, count):
        s.words[NOT_FINITE] = 0  # Python keeps its own record, which is now the later one
        return ask_python(s, function, address, count, lagrange)
    s.words[KNOWN] |= 1 << function
    if function == OBJECTIVE:
        s.numbers[FUN] = out[0]
    if function == CONSTRAINTS:
        for row in range(count):
            s.constraints[row] = out[row]
    is_finite = _all_finite(out, count)
    if not is_finite:
        s.words[NOT_FINITE] = function + 1
    s.words[CALLS + function] += 1
    s.numbers[function] += 1e-9 * float(max(read_clock(s.clock, s.time) - started, 0))
    return is_finite


def _all_finite(values: Floats, count: int) -> int:
    for k in range(count):
        if not abs(values[k]) < math.inf:
            return 0
    return 1
