"""Our factorisation in the place of MA27, as the four native routines that IPOPT calls.

IPOPT's `IpMa27TSolverInterface.cpp` gives the meaning of each argument. Python owns all memory, and IPOPT's work arrays
`keep` and `work` only carry its address.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Floats, Ints, Longs, call_address, record_at, static_words
from nlpbridge.linalg.multifrontal import DONE, NOT_FINITE
from nlpbridge.solvers.backends.ipopt.session import (
    ANALYSE,
    GROW,
    MATRIX_ENTRIES,
    MATRIX_SIZE,
    Session,
    ask_python,
)

SINGULAR, FATAL = 3, -1  # MA27's own codes


class Handle(NamedTuple):
    system: int  # the address of a `sequence.Sequence`
    negative: Longs  # its counts of negative and of zero pivots
    zero: Longs
    factorise: int  # the addresses of its two routines
    substitute: int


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
    keep[0] = ask_python(s, ANALYSE, controls, rows, columns)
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
    largest_front[0] = 1
    for k in range(20):
        info[k] = 0
    while keep[0]:
        handle = record_at(Handle, keep[0])
        status = call_address(handle.factorise, handle.system, values, thresholds[0])
        if status in (DONE, NOT_FINITE):
            info[0] = SINGULAR if status == NOT_FINITE or handle.zero[0] else 0
            info[1], info[14] = size[0] - handle.zero[0], handle.negative[0]
            work[0], work[1] = handle.substitute if status == DONE else 0, handle.system
            return
        keep[0] = ask_python(s, GROW, controls, status, 0)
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
