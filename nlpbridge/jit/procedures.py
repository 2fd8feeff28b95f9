"""Native calls that another native routine makes, as often as it likes, and calls from there back into Python.

    twice = bind(repeat, 0, 2, Procedure(calls))     # where `repeat` does `call(procedure)` in a loop

A procedure has no arguments. It reads and writes arrays that its caller holds too.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.plans import ArgumentTable, CallPlan, Calls, calls_of
from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import record_at
from nlpbridge.jit.trampoline import run_calls
from nlpbridge.nlp import Vector

_NOTHING = np.zeros(0)


class Procedure:
    """Pass it to `bind` for an int. `out` is the array that the calls are run with."""

    def __init__(self, calls: Calls, out: Vector = _NOTHING) -> None:
        self.calls, self.out = calls, out
        self._words = np.array([calls.table.ctypes.data, len(calls.table), out.ctypes.data], np.int64)

    def __int__(self) -> int:
        return self._words.ctypes.data


class _Words(NamedTuple):
    calls: int
    call_count: int
    out: int


def call(procedure: int) -> None:
    """A native routine."""
    words = record_at(_Words, procedure)
    run_calls(words.calls, 0, words.call_count, words.out)


class _Pending(threading.local):
    error: BaseException | None = None


_pending = _Pending()


def in_python(work: Callable[[], object], result: Vector) -> Calls:
    """A call of `work`, which fills `result`. Whoever runs it must then call `raise_pending`.

    An exception cannot pass through native code. It is kept, and until it is raised every such result is NaN.
    """

    # A generator resumes inside its `try`. A function could meet Ctrl-C before it got there, and lose it.
    def turns() -> Iterator[None]:
        while True:
            try:
                while True:
                    yield
                    if _pending.error is None:
                        work()
                    else:
                        result.fill(np.nan)
            except GeneratorExit:
                return
            except BaseException as error:
                _pending.error = error
                result.fill(np.nan)

    waiting = turns()
    next(waiting)
    callback = ctypes.CFUNCTYPE(None)(waiting.__next__)
    return calls_of(c_address(callback), ArgumentTable(np.zeros(0, np.int64), []), 0, 1, callback)


def raise_pending(before: Callable[[], None] = lambda: None) -> None:
    """Raise what a call into Python has raised, if any has. `before` may drop the results that it spoilt."""
    error, _pending.error = _pending.error, None
    if error is not None:
        before()
        raise error


def run_once(calls: Calls) -> None:
    """Make these calls from Python."""
    try:
        CallPlan([calls]).run(_NOTHING)
    finally:
        raise_pending()
