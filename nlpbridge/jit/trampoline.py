"""The way from Python into a table of native calls, for callbacks that may take less than a microsecond.

A call through ctypes would take longer than that. So `run_job` is made a built-in function, which checks its arrays
itself. It returns False, having done nothing, unless both are contiguous float64 vectors of the right lengths.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.jit.interpreted import has_source
from nlpbridge.jit.python_objects import CONTIGUOUS_AND_ALIGNED, WRITABLE, data_of, holds_doubles, is_vector, type_of
from nlpbridge.jit.routines import C_LIBRARY, c_address, c_functions
from nlpbridge.jit.subset import Floats, Longs, call_address, record_at
from nlpbridge.nlp import Vector

_METH_FASTCALL = 0x80


class JobTable(NamedTuple):
    """What native code reads of a `plans.Job`."""

    point: int  # the address of the vector that x is copied to
    length: int
    out_length: int
    progress: Longs
    calls: int  # the address of their table
    call_count: int
    shared: int  # how many of the calls are shared with other jobs
    conditions: Floats
    condition_count: int
    # These addresses differ between processes. As constants in the code, they would defeat its cache.
    array_type: int = id(np.ndarray)
    new_bool: int = c_address(ctypes.pythonapi.PyBool_FromLong)
    memcmp: int = c_address(C_LIBRARY.memcmp)
    memmove: int = c_address(C_LIBRARY.memmove)


class _Call(NamedTuple):
    entry: int
    table: int
    begin: int
    end: int


def run_calls(calls: int, first: int, stop: int, out: int) -> None:
    for k in range(first, stop):
        call = record_at(_Call, calls + 32 * k)
        call_address(call.entry, call.table, call.begin, call.end, out)


def _run_into_array(calls: int, count: int, out: int) -> None:
    run_calls(calls, 0, count, data_of(out))


def _run_unchecked_job(job: JobTable, x: int, out: int) -> int:
    """Returns whether one of the job's conditions has failed."""
    if call_address(job.memcmp, job.point, x, 8 * job.length) & 0xFFFFFFFF:
        call_address(job.memmove, job.point, x, 8 * job.length)
        job.progress[0] = 0
    done = job.progress[0]
    run_calls(job.calls, min(done, job.shared), job.call_count, out)
    job.progress[0] = max(done, job.shared)
    for k in range(job.condition_count):
        if job.conditions[k] != job.conditions[k]:
            return 1
    return 0


def _fits(job: JobTable, value: int, length: int, flags: int) -> int:
    is_array = type_of(value) == job.array_type
    return is_array and is_vector(value, CONTIGUOUS_AND_ALIGNED | flags) and holds_doubles(value, length)


def _run_job(module: int, arguments: Longs, count: int) -> int:
    """Has the signature of a built-in function. Its arguments are a job's words, x and the output."""
    job, x, out = record_at(JobTable, data_of(arguments[0])), arguments[1], arguments[2]
    fits = _fits(job, x, job.length, 0) and _fits(job, out, job.out_length, WRITABLE)
    if fits:
        _run_unchecked_job(job, data_of(x), data_of(out))
    return call_address(job.new_bool, fits)


def _run_job_in_python(*arguments: Any) -> bool:
    """For an installation without source. As a ctypes callback, `_run_job` would return a wild pointer on Ctrl-C."""
    return _run_job(0, [id(argument) for argument in arguments], 3) == id(True)  # type: ignore[arg-type]


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("entry", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class Runtime(NamedTuple):
    run: Callable[[int, int, Vector], None]  # the address of a table of calls, their number, and the output
    run_job: Callable[[np.ndarray, Any, Any], bool]  # a Job's words, the point, and the output
    run_unchecked_job: int  # the address of a C function that takes pointers to the same three


@cache
def runtime() -> Runtime:
    addresses = c_functions(_run_into_array, _run_job, _run_unchecked_job)
    run = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.py_object)(addresses[_run_into_array])
    return Runtime(
        run, _built_in(addresses[_run_job]) if has_source() else _run_job_in_python, addresses[_run_unchecked_job]
    )


def _built_in(address: int) -> Callable[..., Any]:
    pointer, python_object = ctypes.c_void_p, ctypes.py_object
    definition = _MethodDefinition(b"run_job", address, _METH_FASTCALL, None)
    # Python reads the definition when it frees the function, even at exit, so it must never be freed itself.
    ctypes.PYFUNCTYPE(None, python_object)(("Py_IncRef", ctypes.pythonapi))(definition)
    new_function = ctypes.PYFUNCTYPE(python_object, pointer, pointer, pointer)(("PyCFunction_NewEx", ctypes.pythonapi))
    return new_function(ctypes.addressof(definition), None, None)


def as_vector(value: Any, length: int, name: str) -> Vector:
    """A copy that native code accepts."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    is_real = array.dtype.kind in "biuf" or (
        array.dtype.kind == "O" and all(hasattr(v, "__float__") for v in array.flat)
    )
    if not is_real or array.shape != (length,):
        raise ValueError(f"{name} must be a real vector of length {length}, not {array.dtype} of shape {array.shape}.")
    return np.array(array, np.float64, order="C")
