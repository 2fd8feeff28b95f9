"""What IPOPT calls, as native routines: the problem's functions, and our factorisation in the place of MA27.

A compiled problem's functions and the factorisation run without Python. For everything else, a routine asks Python
with one of the codes below.

IPOPT's hook for MA27's four functions is process-wide, and overrides a real MA27. So it is set only while this code or
IPOPT's runs with the GIL held, and cleared before each entry into Python, where another thread or a nested solve may
begin. IPOPT's `IpMa27TSolverInterface.cpp` gives the meaning of each argument.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nlpbridge.jit.subset import CInt, Floats, Ints, Longs, call_address, floats_at, record_at, static_words

# What Python is asked for. The first five are the positions in `nlp.FUNCTIONS`.
OBJECTIVE, GRADIENT, CONSTRAINTS, JACOBIAN, HESSIAN, JACOBIAN_STRUCTURE, HESSIAN_STRUCTURE = range(7)
ITERATE, ANALYSE, GROW = range(7, 10)
# Positions in `Session.words`. ADDRESS is the session's own, and HOOK a Hook's, or zero for IPOPT's own linear
# solver. RUN is zero for functions in Python. From JOBS on lie the five jobs, and from CALLS on how often each has run.
ADDRESS, OWNER, RUN, WEIGHTS, KEEP_INSIDE, HOOK, HAS_MOVED, KNOWN, NOT_FINITE, MATRIX_SIZE, MATRIX_ENTRIES, JOBS = (
    range(12)
)
CALLS = JOBS + 5
FACTORS = CALLS + 5  # the addresses of `NativeFunctions.factors`, or zeros
LOGGED = FACTORS + 7  # the rows of `Session.log` that Python has not yet read
MAY_LOG, ASKED_AT, WORDS = range(LOGGED + 1, LOGGED + 4)
# Entering Python with cold caches costs a tenth of a small problem's iteration, so iterates wait in a log. Python reads
# it after this many nanoseconds, which keeps Ctrl-C prompt. A row has these figures, then x and the constraints.
LONGEST_WAIT, FIGURES = 5_000_000, 7
# Positions in `Session.numbers`. The seconds of each function come first.
FUN, VIOLATION, DUAL_INFEASIBILITY, BARRIER, SHIFT, OBJ_FACTOR, NUMBERS = range(5, 12)
# Of `multifrontal.factorise`'s results, and of MA27's.
FACTORISED, NOT_FACTORISED, SINGULAR, FATAL = 0, 1, 3, -1
TIME_UTC = 1


class Hook(NamedTuple):
    """Addresses: IPOPT's function that sets the hook, what it is set to, and the factorisation itself."""

    set_functions: int
    analyse: int
    factorise: int
    substitute: int
    set_defaults: int
    ldl_factorise: int
    ldl_substitute: int


class Session(NamedTuple):
    """One problem's state, which IPOPT passes back to each callback."""

    python: int  # the address of a C function (owner, code, three more ints) that returns an int
    clock: int  # the address of C's timespec_get
    n: int
    m: int
    lb: Floats
    ub: Floats
    cl: Floats
    cu: Floats
    x: Floats
    unscaled_x: Floats
    constraints: Floats  # at x, like numbers[FUN], if words[KNOWN] has that function's bit
    words: Longs
    numbers: Floats
    time: Longs
    log: Floats
    log_rows: int  # the iterate after each so many goes to Python itself


def run_ipopt(s: Session, ipopt_solve: int, problem: int, x: int, rows: int, lower: int, upper: int) -> int:
    _set_hook(s, 1)
    s.words[ASKED_AT] = _nanoseconds(s)
    status = call_address(ipopt_solve, problem, x, 0, 0, rows, lower, upper, s)
    _set_hook(s, 0)
    return status


def _set_hook(s: Session, is_on: int) -> None:
    if s.words[HOOK]:
        hook = record_at(Hook, s.words[HOOK])
        static_words()[0] = s.words[ADDRESS]
        if is_on:
            call_address(hook.set_functions, hook.analyse, hook.factorise, hook.substitute, hook.set_defaults)
        else:
            call_address(hook.set_functions, 0, 0, 0, 0)


def _ask_python(s: Session, code: int, a: int, b: int, c: int) -> int:
    _set_hook(s, 0)
    answer = call_address(s.python, s.words[OWNER], code, a, b, c)
    _set_hook(s, 1)
    return answer


# The problem's functions. IPOPT's Bool is an int before 3.14 and a bool since, so only its lowest byte is read.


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
    n: CInt, x: Floats, new_x: CInt, m: CInt, count: CInt, rows: int, columns: int, out: int, s: Session
) -> int:
    if not out:
        return not count or _ask_python(s, JACOBIAN_STRUCTURE, rows, columns, 0)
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
    rows: int,
    columns: int,
    out: int,
    s: Session,
) -> int:
    if not out:
        return not count or _ask_python(s, HESSIAN_STRUCTURE, rows, columns, 0)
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
    s.numbers[DUAL_INFEASIBILITY], s.numbers[BARRIER], s.numbers[SHIFT] = dual_infeasibility, barrier, regularisation
    if s.words[RUN]:
        if not s.words[KNOWN] & 1 << OBJECTIVE:
            _run_job(s, OBJECTIVE, s.constraints, 1)
            s.numbers[FUN], s.words[KNOWN] = s.constraints[0], 1 << OBJECTIVE
        if not s.words[KNOWN] & 1 << CONSTRAINTS:
            _run_job(s, CONSTRAINTS, s.constraints, s.m)
        worst = 0.0
        for row in range(s.m):
            worst = max(worst, max(s.cl[row] - s.constraints[row], s.constraints[row] - s.cu[row]))
        s.numbers[VIOLATION] = worst if _all_finite(s.constraints, s.m) else math.nan
        now = _nanoseconds(s)
        has_room = s.words[LOGGED] < s.log_rows and (iteration + 1) % (s.log_rows + 1) != 0
        if s.words[MAY_LOG] and has_room and 0 <= now - s.words[ASKED_AT] < LONGEST_WAIT:
            _log(s, iteration, now)
            return 1
        s.words[ASKED_AT] = now
    return _ask_python(s, ITERATE, iteration, 0, 0)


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


def _run_job(s: Session, function: int, out: Floats, count: int) -> None:
    call_address(s.words[RUN], s.words[JOBS + function], s.unscaled_x, out)
    _scale(out, s.words[FACTORS + 2 + function], count)


def _evaluate(s: Session, function: int, address: int, count: int, lagrange: int) -> int:
    if not count:
        return 1
    if not s.words[RUN]:
        return _ask_python(s, function, address, count, lagrange)
    started, out = _nanoseconds(s), floats_at(address)
    _run_job(s, function, out, count)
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
    s.numbers[function] += 1e-9 * float(max(_nanoseconds(s) - started, 0))
    return is_finite


def _all_finite(values: Floats, count: int) -> int:
    for k in range(count):
        if not abs(values[k]) < math.inf:
            return 0
    return 1


def _nanoseconds(s: Session) -> int:
    call_address(s.clock, s.time, TIME_UTC)
    return 1_000_000_000 * s.time[0] + s.time[1]


# MA27's functions. Python owns all memory, and IPOPT's work arrays `keep` and `work` only carry its address.


class Handle(NamedTuple):
    system: int  # the address of a `multifrontal.System`
    negative: Longs  # its counts of negative and of zero pivots
    zero: Longs


def set_defaults(controls: int, thresholds: int) -> None:
    pass


def analyse(
    size: Ints,
    count: Ints,
    rows: int,
    columns: int,
    work: int,
    work_size: int,
    keep: Longs,
    scratch: int,
    steps: Ints,
    has_order: int,
    controls: int,
    thresholds: int,
    info: Ints,
    flops: int,
) -> None:
    s = record_at(Session, static_words()[0])
    s.words[MATRIX_SIZE], s.words[MATRIX_ENTRIES] = size[0], count[0]
    keep[0] = _ask_python(s, ANALYSE, controls, rows, columns)
    steps[0], info[0], info[1], info[4], info[5] = 1, 0 if keep[0] else FATAL, 0, 1, 4


def factorise(
    size: Ints,
    count: int,
    rows: int,
    columns: int,
    values: Floats,
    values_size: int,
    work: Longs,
    work_size: int,
    keep: Longs,
    steps: int,
    largest_front: Ints,
    scratch: int,
    controls: int,
    thresholds: Floats,
    info: Ints,
) -> None:
    s = record_at(Session, static_words()[0])
    hook, largest_front[0] = record_at(Hook, s.words[HOOK]), 1
    for k in range(20):
        info[k] = 0
    while keep[0]:
        handle = record_at(Handle, keep[0])
        status = call_address(hook.ldl_factorise, handle.system, values, thresholds[0])
        if status in (FACTORISED, NOT_FACTORISED):
            info[0] = SINGULAR if status == NOT_FACTORISED or handle.zero[0] else 0
            info[1], info[14] = size[0] - handle.zero[0], handle.negative[0]
            work[0], work[1] = hook.ldl_substitute if status == FACTORISED else 0, handle.system
            return
        keep[0] = _ask_python(s, GROW, controls, status, 0)
    info[0] = FATAL


def substitute(
    size: int,
    values: int,
    values_size: int,
    work: Longs,
    work_size: int,
    scratch: int,
    largest_front: int,
    right: Floats,
    more_scratch: int,
    steps: int,
    controls: int,
    thresholds: int,
) -> None:
    if work[0]:
        call_address(work[0], work[1], right)
