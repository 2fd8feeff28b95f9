"""The state that IPOPT's native callbacks share with Python, and their way into Python.

IPOPT's hook for MA27's four functions is process-wide, and overrides a real MA27. So it is set only while our native
code or IPOPT's runs with the GIL held, and cleared before each entry into Python, where another thread or a nested
solve may begin.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Longs, call_address, record_at, static_words

# What Python is asked for. The first five are the positions in `nlp.FUNCTIONS`.
OBJECTIVE, GRADIENT, CONSTRAINTS, JACOBIAN, HESSIAN, ITERATE, ANALYSE, GROW = range(8)

# Positions in `Session.words`.
ADDRESS = 0  # the session's own
OWNER = 1  # the address of the Python object that answers
HOOK = 2  # the address of a Hook; zero for IPOPT's own linear solver
RUN, WEIGHTS = 3, 4  # from `NativeFunctions`; zero for functions in Python
KEEP_INSIDE = 5  # whether x is clipped to its bounds
HAS_MOVED = 6  # whether x has changed since Python last read it
KNOWN = 7  # a bit for each function that has been evaluated at x
NOT_FINITE = 8  # one more than the last function whose values were not finite
MAY_LOG, LOGGED = 9, 10  # whether iterates may wait in the log, and how many do
ASKED_AT = 11  # when Python last got an iterate, in nanoseconds
MATRIX_SIZE, MATRIX_ENTRIES = 12, 13  # of the matrix that is to be analysed
JOBS = 14  # five, from `NativeFunctions`
CALLS = JOBS + 5  # how often each function has run
PATTERNS = CALLS + 5  # the addresses of the Jacobian's rows and columns, and of the Hessian's
FACTORS = PATTERNS + 4  # the addresses of the seven `NativeFunctions.factors`, or zeros
WORDS = FACTORS + 7

# Positions in `Session.numbers`. The seconds of each function come first.
FUN, VIOLATION, DUAL_INFEASIBILITY, BARRIER, OBJ_FACTOR, NUMBERS = range(5, 11)
# A row of the log has the iteration, the time and the numbers from FUN to BARRIER; then x and the constraints.
FIGURES = 6


class Hook(NamedTuple):
    """Addresses: IPOPT's function that sets the hook, and what it is set to."""

    set_functions: int
    analyse: int
    factorise: int
    substitute: int
    set_defaults: int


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
    # After so many logged iterates, Python is asked at once, so that it sees a stall at a fixed iteration.
    log_rows: int


def set_hook(s: Session, is_on: int) -> None:
    if s.words[HOOK]:
        hook = record_at(Hook, s.words[HOOK])
        static_words()[0] = s.words[ADDRESS]
        if is_on:
            call_address(hook.set_functions, hook.analyse, hook.factorise, hook.substitute, hook.set_defaults)
        else:
            call_address(hook.set_functions, 0, 0, 0, 0)


def ask_python(s: Session, code: int, a: int, b: int, c: int) -> int:
    set_hook(s, 0)
    answer = call_address(s.python, s.words[OWNER], code, a, b, c)
    set_hook(s, 1)
    return answer
