"""Routines as C functions that Python runs, for an installation that has no source to translate.

Arrays become ctypes pointers, which are indexed as arrays are. The results are those of native code, far more slowly.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
from typing import Any

from nlpbridge.errors import warn
from nlpbridge.jit.subset import CInt, Routine, from_word, parameters, read_word, words_in

_C_TYPES: dict[Any, Any] = {CInt: ctypes.c_int, float: ctypes.c_double}
_functions: list[Any] = []  # C may keep their addresses


@functools.cache
def has_source() -> bool:
    """Whether nlpbridge's own `.py` files are installed. Going without is announced, once."""
    try:
        inspect.getsource(words_in)
    except OSError:
        warn(
            "nlpbridge is installed without its .py files, so its inner loops run as Python, which is slow on large "
            "problems. Include them in the application; PyInstaller does so by itself."
        )
        return False
    return True


def c_function(routine: Routine) -> int:
    """The address of a C function with the routine's own parameters."""
    kinds = list(parameters(routine).values())

    def call(*words: Any) -> int:
        return routine(*map(from_word, kinds, words)) or 0

    return _address_of(call, [_C_TYPES.get(kind, ctypes.c_int64) for kind in kinds])


def entry(routine: Routine) -> int:
    """The address of a C function `(table, begin, end, out)`, as `routines.py` describes it."""

    def call(table: int, begin: int, end: int, out: int) -> int:
        arguments = {"begin": begin, "end": end}
        for name, kind in parameters(routine).items():
            if name not in ("begin", "end"):
                value = read_word(kind, table)
                arguments[name] = from_word(kind, out) if name == "out" and not value else value
                table += 8 * words_in(kind)
        return routine(*(arguments[name] for name in parameters(routine))) or 0

    return _address_of(call, [ctypes.c_int64] * 4)


def _address_of(call: Routine, types: list[Any]) -> int:
    _functions.append(ctypes.CFUNCTYPE(ctypes.c_int64, *types)(call))
    return ctypes.cast(_functions[-1], ctypes.c_void_p).value or 0
