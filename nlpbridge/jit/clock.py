"""The time of day for native routines, which cannot ask Python. It is the clock of `time.time_ns`."""

from __future__ import annotations

import ctypes
import functools
import os

from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import Longs, call_address

TIME_UTC = 1


@functools.cache
def clock_address() -> int:
    """Of C's timespec_get. On Windows that name is only in a header, and the library has one for each width."""
    return c_address(ctypes.CDLL("ucrtbase")._timespec64_get if os.name == "nt" else ctypes.CDLL(None).timespec_get)


def read_clock(clock: int, timespec: Longs) -> int:
    """Nanoseconds. `timespec` is two words to work in, of which Windows writes only one and a half."""
    call_address(clock, timespec, TIME_UTC)
    return 1_000_000_000 * timespec[0] + (timespec[1] & 0xFFFFFFFF)
