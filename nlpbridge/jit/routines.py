"""Calls routines written in the subset of Python that `translate` accepts.

All compiled code is entered as `entry(table, begin, end, out)`. The table holds the arguments, as
64-bit words, except those named `begin` and `end`; a null `out` in it stands for the entry's own.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from nlpbridge.jit.llvm import Code
from nlpbridge.jit.translate import ARRAY_TYPES, Longs, Routine, machine_type, parameters, translate

ENTRY_PARAMETERS = "ptr %table, i64 %begin, i64 %end, ptr %out"
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

# Up to this many items, Python runs a routine sooner than LLVM compiles it.
INTERPRETED_UP_TO = 1500

_compiled: dict[Routine, Code] = {}


def entry_address(routine: Routine, passes: str = "all") -> int:
    """Compiled once per process."""
    if routine not in _compiled:
        _compiled.setdefault(routine, Code(translate(routine) + _entry(routine), passes))
    return _compiled[routine].address("entry")


def _words(kind: Any) -> int:
    return 1 if kind in ARRAY_TYPES or kind in (int, float) else len(parameters(kind))


def _entry(routine: Routine) -> str:
    lines, arguments, word = [f"\ndefine i64 @entry({ENTRY_PARAMETERS}) nounwind {{"], [], 0
    for name, kind in parameters(routine).items():
        if name in ("begin", "end"):
            arguments.append(f"i64 %{name}")
            continue
        value = f"%at.{name}"
        lines.append(f"{value} = getelementptr i64, ptr %table, i64 {word}")
        word += _words(kind)
        if kind in ARRAY_TYPES or kind in (int, float):
            lines.append(f"%is.{name} = load {machine_type(kind)}, ptr {value}")
            value = f"%is.{name}"
        if name == "out":
            lines += [f"%null = icmp eq ptr {value}, null", f"%chosen = select i1 %null, ptr %out, ptr {value}"]
            value = "%chosen"
        arguments.append(f"{machine_type(kind)} {value}")
    return "\n".join(
        [*lines, f"%result = call i64 @{routine.__name__}({', '.join(arguments)})", "ret i64 %result", "}"]
    )


def argument_table(routine: Routine, arguments: tuple[Any, ...]) -> Longs:
    """The caller keeps the arrays alive for as long as the table is used."""
    kinds = [kind for name, kind in parameters(routine).items() if name not in ("begin", "end")]
    return np.array([word for pair in zip(kinds, arguments, strict=True) for word in _encode(*pair)], np.int64)


def _encode(kind: Any, value: Any) -> list[int]:
    if kind is int or value is None:
        return [int(value or 0)]
    if kind not in ARRAY_TYPES:
        return [word for pair in zip(parameters(kind).values(), value, strict=True) for word in _encode(*pair)]
    if value.dtype != ARRAY_TYPES[kind] or not value.flags.c_contiguous:
        raise TypeError(f"a native routine needs a contiguous {ARRAY_TYPES[kind].__name__} array, not {value.dtype}")
    return [value.ctypes.data]


def _for_python(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return memoryview(value)  # its entries are Python numbers, which do not overflow
    return type(value)(*map(_for_python, value)) if isinstance(value, tuple) else int(value)


def run(routine: Routine, *arguments: Any, work: int) -> int:
    """Run a routine once, over about `work` items."""
    if work <= INTERPRETED_UP_TO and routine not in _compiled:
        return routine(*map(_for_python, arguments)) or 0
    table = argument_table(routine, arguments)
    return _ENTRY(entry_address(routine, "registers"))(table.ctypes.data, 0, 0, None)
