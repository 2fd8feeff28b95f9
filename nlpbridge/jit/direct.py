"""Calls a routine from Python in about the time of one NumPy operation, for code that runs in every solve.

    total = direct(add_up)
    total(values, values.size)

Asking Python for an array's address takes longer than that, so native code reads the arguments itself
(python_objects.py). Each thread has its own table of arguments, since Python may run without a GIL.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from nlpbridge.jit.interpreted import has_source
from nlpbridge.jit.python_objects import CONTIGUOUS_AND_ALIGNED, data_of, dtype_of, is_vector, type_of
from nlpbridge.jit.routines import Table, c_address, c_functions, entry_address
from nlpbridge.jit.subset import ARRAY_TYPES, Longs, Routine, call_address, is_record, parameters

Arguments = ParamSpec("Arguments")

TUPLE, ARRAY, INT, FLOAT = range(4)
MISFIT = -(2**63)  # returned in place of the routine's result
_PYTHON_FUNCTIONS = "PyType_IsSubtype", "PyTuple_Size", "PyTuple_GetItem", "PyLong_AsLongLong"


def direct(routine: Callable[Arguments, int | None]) -> Callable[Arguments, int]:
    """The routine as a Python function, which is compiled when it is first called. Floats divide as NumPy's do.

    An array of another type or stride is passed as a copy, so one that the routine writes to must be as annotated.
    """

    def call(*arguments: Any) -> int:
        return _caller(routine)(arguments)

    return call  # type: ignore[return-value]


@functools.cache
def _caller(routine: Routine) -> Callable[[tuple[Any, ...]], int]:
    def in_python(arguments: tuple[Any, ...]) -> int:
        with np.errstate(all="ignore"):
            return int(routine(*arguments) or 0)

    if not has_source():
        return in_python
    kinds = list(parameters(routine).values())
    expected = np.array([(TUPLE, id(tuple), len(kinds)), *(row for kind in kinds for row in _expected(kind))], np.int64)
    functions = [c_address(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS]
    forms, types, details = expected.T.copy()
    own = _ThreadSignature(entry_address(routine, "scalar"), forms, types, details, functions)
    enter = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object)(c_functions(_enter)[_enter])

    def natively(arguments: tuple[Any, ...]) -> int:
        result = enter(own.address, arguments)
        if result == MISFIT:
            result = enter(own.address, tuple(_converted(*pair) for pair in zip(kinds, arguments, strict=True)))
        if result == MISFIT:
            raise TypeError(f"{routine.__name__} takes only vectors as its arrays")
        return result

    return natively


class _ThreadSignature(threading.local):
    """Python calls `__init__` again in each thread that uses it."""

    def __init__(self, entry: int, forms: Longs, types: Longs, details: Longs, functions: list[int]) -> None:
        table, counts = np.zeros(len(forms), np.int64), np.zeros(2, np.int64)
        self._signature = Table(_Signature(entry, forms, types, details, table, counts, *functions))
        self.address = self._signature.address


def _expected(kind: Any) -> Iterator[tuple[int, int, int]]:
    if kind in ARRAY_TYPES:
        yield ARRAY, id(np.ndarray), id(np.dtype(ARRAY_TYPES[kind]))
    elif is_record(kind):
        yield TUPLE, id(kind), len(parameters(kind))
        for field in parameters(kind).values():
            yield from _expected(field)
    else:
        yield INT if kind is int else FLOAT, id(kind), 0


def _converted(kind: Any, value: Any) -> Any:
    if kind in ARRAY_TYPES:  # the view has NumPy's own dtype object, which an unpickled array lacks
        return np.require(value, ARRAY_TYPES[kind], ["C", "A"]).view(ARRAY_TYPES[kind])
    return kind(*map(_converted, parameters(kind).values(), value)) if is_record(kind) else kind(value)


# The native side.


class _Signature(NamedTuple):
    """`forms`, `types` and `details` describe the tuple of arguments, and then all that is in it, depth first."""

    entry: int
    forms: Longs
    types: Longs  # the addresses of Python's type objects
    details: Longs  # a tuple's length, or the address of an array's dtype
    table: Longs
    counts: Longs  # of the values that have been read, and of the words in the table
    is_subtype: int  # from here on, the addresses of _PYTHON_FUNCTIONS
    tuple_size: int
    tuple_item: int
    as_int: int


def _enter(s: _Signature, arguments: int) -> int:
    s.counts[0] = s.counts[1] = 0
    return call_address(s.entry, s.table, 0, 0, 0) if _read(s, arguments) else MISFIT


def _read(s: _Signature, value: int) -> int:
    """Put the Python object at this address into the table. Returns whether it is what the routine takes."""
    at, own_type = s.counts[0], type_of(value)
    s.counts[0] += 1
    if own_type != s.types[at] and not call_address(s.is_subtype, own_type, s.types[at]) & 1:
        return 0
    if s.forms[at] == TUPLE:
        fits = call_address(s.tuple_size, value) == s.details[at]
        for k in range(s.details[at]):
            fits = fits and _read(s, call_address(s.tuple_item, value, k))
        return fits
    if s.forms[at] == ARRAY and not (is_vector(value, CONTIGUOUS_AND_ALIGNED) and dtype_of(value) == s.details[at]):
        return 0
    s.table[s.counts[1]] = call_address(s.as_int, value) if s.forms[at] == INT else data_of(value)
    s.counts[1] += 1
    return 1
