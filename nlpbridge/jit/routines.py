"""Calls routines written in the subset of Python that `subset.py` describes.

All compiled code is entered as `entry(table, begin, end, out)`. The table holds the arguments, as
64-bit words, except those named `begin` and `end`; a null `out` in it stands for the entry's own.
"""

from __future__ import annotations

import ctypes
import functools
import os
from typing import Any

import numpy as np

from nlpbridge.jit import interpreted
from nlpbridge.jit.builder import machine_type
from nlpbridge.jit.llvm import Code
from nlpbridge.jit.subset import ARRAY_TYPES, Longs, Routine, is_record, parameters, words_in
from nlpbridge.jit.translate import symbol, translate

C_LIBRARY = ctypes.CDLL("msvcrt" if os.name == "nt" else None)
ENTRY_PARAMETERS = "ptr %table, i64 %begin, i64 %end, ptr %out"
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

# Up to this many items, running a routine in Python is faster than compiling it.
INTERPRETED_UP_TO = 1500

_compiled: dict[Routine, Code] = {}
_exported: dict[tuple[Routine, ...], tuple[Code, dict[Routine, int]]] = {}  # C may keep their addresses


def entry_address(routine: Routine, passes: str = "all") -> int:
    """The address of the routine's `entry`, which is compiled once per process."""
    if not interpreted.has_source():
        return _interpreted_entry(routine)
    if routine not in _compiled:
        _compiled.setdefault(routine, Code(translate(routine) + _entry(routine), passes, cached=_is_ours(routine)))
    return _compiled[routine].address("entry")


def c_functions(*routines: Routine) -> dict[Routine, int]:
    """The addresses of the routines as C functions, compiled together, once per process."""
    if not interpreted.has_source():
        return _interpreted_functions(*routines)
    if routines not in _exported:
        code = Code(_exported_assembly(*routines), "scalar", cached=all(map(_is_ours, routines)))
        _exported.setdefault(routines, (code, {routine: code.address(symbol(routine)) for routine in routines}))
    return _exported[routines][1]


_interpreted_entry = functools.cache(interpreted.entry)


@functools.cache
def _interpreted_functions(*routines: Routine) -> dict[Routine, int]:
    return {routine: interpreted.c_function(routine) for routine in routines}


def c_address(function: Any) -> int:
    """The address of a ctypes function, for `call_address`."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _exported_assembly(*routines: Routine) -> str:
    return translate(*routines, exported=True)


def _is_ours(routine: Routine) -> bool:
    return routine.__module__.startswith("nlpbridge.")


def _entry(routine: Routine) -> str:
    lines, arguments, word = [f"\ndefine i64 @entry({ENTRY_PARAMETERS}) nounwind {{"], [], 0
    for name, kind in parameters(routine).items():
        if name in ("begin", "end"):
            arguments.append(f"i64 %{name}")
            continue
        value = f"%at.{name}"
        lines.append(f"{value} = getelementptr i64, ptr %table, i64 {word}")
        word += words_in(kind)
        if not is_record(kind):
            lines.append(f"%is.{name} = load {machine_type(kind)}, ptr {value}")
            value = f"%is.{name}"
        if name == "out":
            lines += [f"%null = icmp eq ptr {value}, null", f"%chosen = select i1 %null, ptr %out, ptr {value}"]
            value = "%chosen"
        arguments.append(f"{machine_type(kind)} {value}")
    return "\n".join([*lines, f"%result = call i64 @{symbol(routine)}({', '.join(arguments)})", "ret i64 %result", "}"])


def argument_table(routine: Routine, arguments: tuple[Any, ...]) -> Longs:
    """The arguments as words. The caller must keep the arrays alive for as long as the table is used."""
    kinds = [kind for name, kind in parameters(routine).items() if name not in ("begin", "end")]
    return np.array([word for pair in zip(kinds, arguments, strict=True) for word in _encode(*pair)], np.int64)


class Table:
    """A named tuple as native code reads it. The arrays stay alive as long as this does."""

    def __init__(self, record: tuple[Any, ...]) -> None:
        self._record, self.words = record, np.array(_encode(type(record), record), np.int64)
        self.address: int = self.words.ctypes.data


def _encode(kind: Any, value: Any) -> list[int]:
    if kind is float:
        return [np.float64(value).view(np.int64).item()]
    if kind is int or value is None:
        return [int(value or 0)] * words_in(kind)
    if is_record(kind):
        return [word for pair in zip(parameters(kind).values(), value, strict=True) for word in _encode(*pair)]
    if value.dtype != ARRAY_TYPES[kind] or not value.flags.c_contiguous:
        raise TypeError(f"a native routine needs a contiguous {ARRAY_TYPES[kind].__name__} array, not {value.dtype}")
    return [value.ctypes.data]


def for_python(value: Any) -> Any:
    """An argument as a routine gets it when Python runs it."""
    if isinstance(value, np.ndarray):
        return memoryview(value)  # its entries are Python numbers, which do not overflow
    if isinstance(value, tuple):
        return type(value)(*map(for_python, value))
    return value if isinstance(value, float) else int(value)


def run(routine: Routine, *arguments: Any, work: int) -> int:
    """Run a routine once, over about `work` items."""
    if (work <= INTERPRETED_UP_TO and routine not in _compiled) or not interpreted.has_source():
        return routine(*map(for_python, arguments)) or 0
    table = argument_table(routine, arguments)
    return _ENTRY(entry_address(routine, "registers"))(table.ctypes.data, 0, 0, None)
