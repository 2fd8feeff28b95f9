"""Lists of native calls, with Python steps between them where a stage needs PyTorch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.native.llvm import Code
from nlpbridge.native.routines import argument_table, entry_address
from nlpbridge.native.translate import Longs, Routine
from nlpbridge.nlp import Vector

# `evaluate` takes the arrays as Python objects and reads their data pointers, which NumPy's ABI puts
# right after the object header: asking for them in Python would cost more than a small problem's kernels.
_RUNTIME = f"""
declare i32 @memcmp(ptr, ptr, i64)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)

define internal ptr @data(ptr %array) {{
  %field = getelementptr i8, ptr %array, i64 {object.__basicsize__}
  %data = load ptr, ptr %field
  ret ptr %data
}}

define void @run(ptr %calls, i64 %count, ptr %out_array) {{
entry:
  %out = call ptr @data(ptr %out_array)
  br label %top
top:
  %k = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %done
body:
  %at = getelementptr {{ptr, ptr, i64, i64}}, ptr %calls, i64 %k
  %call = load {{ptr, ptr, i64, i64}}, ptr %at
  %function = extractvalue {{ptr, ptr, i64, i64}} %call, 0
  %table = extractvalue {{ptr, ptr, i64, i64}} %call, 1
  %begin = extractvalue {{ptr, ptr, i64, i64}} %call, 2
  %end = extractvalue {{ptr, ptr, i64, i64}} %call, 3
  call i64 %function(ptr %table, i64 %begin, i64 %end, ptr %out)
  %next = add i64 %k, 1
  br label %top
done:
  ret void
}}

define void @evaluate(ptr %job_array, ptr %x_array, ptr %out_array) {{
entry:
  %at = call ptr @data(ptr %job_array)
  %job = load {{ptr, i64, ptr, ptr, i64}}, ptr %at
  %point = extractvalue {{ptr, i64, ptr, ptr, i64}} %job, 0
  %bytes = extractvalue {{ptr, i64, ptr, ptr, i64}} %job, 1
  %progress = extractvalue {{ptr, i64, ptr, ptr, i64}} %job, 2
  %calls = extractvalue {{ptr, i64, ptr, ptr, i64}} %job, 3
  %count = extractvalue {{ptr, i64, ptr, ptr, i64}} %job, 4
  %shared_at = getelementptr i64, ptr %at, i64 5
  %shared = load i64, ptr %shared_at
  %x = call ptr @data(ptr %x_array)
  %order = call i32 @memcmp(ptr %point, ptr %x, i64 %bytes)
  %same = icmp eq i32 %order, 0
  br i1 %same, label %resume, label %move
move:
  call void @llvm.memmove.p0.p0.i64(ptr %point, ptr %x, i64 %bytes, i1 false)
  store i64 0, ptr %progress
  br label %resume
resume:
  %done = load i64, ptr %progress
  %ahead = icmp sgt i64 %done, %shared
  %first = select i1 %ahead, i64 %shared, i64 %done
  %rest = getelementptr {{ptr, ptr, i64, i64}}, ptr %calls, i64 %first
  %left = sub i64 %count, %first
  call void @run(ptr %rest, i64 %left, ptr %out_array)
  %reached = select i1 %ahead, i64 %done, i64 %shared
  store i64 %reached, ptr %progress
  ret void
}}
"""


class _Runtime(NamedTuple):
    code: Code
    run: Any
    evaluate: Any


@cache
def runtime() -> _Runtime:
    code, array = Code(_RUNTIME), ctypes.py_object
    run = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, array)(code.address("run"))
    return _Runtime(code, run, ctypes.PYFUNCTYPE(None, array, array, array)(code.address("evaluate")))


class Calls(NamedTuple):
    table: Longs  # per call: the entry's address, its argument table's, `begin` and `end`
    owners: Any  # whatever those addresses point into


Step = Calls | Callable[[Vector], None]


def calls_of(address: int, owners: Any, begin: Any, end: Any, table: int = 0) -> Calls:
    """One call for each `begin` and `end`."""
    return Calls(np.stack(np.broadcast_arrays(address, table, begin, end), -1).reshape(-1, 4).astype(np.int64), owners)


def bind(routine: Routine, begin: Any, end: Any, *arguments: Any) -> Calls:
    """Calls of a routine. None for its `out` stands for the array that the plan is run with."""
    if not np.any(np.less(begin, end)):
        return chained([])
    table = argument_table(routine, arguments)
    return calls_of(entry_address(routine), (table, arguments), begin, end, table.ctypes.data)


def chained(parts: Iterable[Calls]) -> Calls:
    parts = list(parts)
    return Calls(
        np.concatenate([np.empty((0, 4), np.int64), *(part.table for part in parts)]), [p.owners for p in parts]
    )


class Plan:
    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps: list[Step] = []
        for is_native, group in groupby(steps, lambda step: isinstance(step, Calls)):
            alike: list[Any] = list(group)
            self._steps += [chained(alike)] if is_native else alike
        self._runners = [_runner(step) if isinstance(step, Calls) else step for step in self._steps]

    def run(self, out: Vector) -> None:
        for runner in self._runners:
            runner(out)

    def native(self) -> Calls:
        """The calls of a plan that has no Python step."""
        return chained(self._steps)  # type: ignore[arg-type]


def _runner(calls: Calls) -> Callable[[Vector], None]:
    run, address, count = runtime().run, calls.table.ctypes.data, len(calls.table)
    return lambda out: run(address, count, out)


class Job:
    """Moves `point` to a given x and then makes native calls, all in one call from Python.

    The `shared` calls begin every job of an engine alike. `progress` counts how many of them have run
    at this point; they are not run again.
    """

    def __init__(self, point: Vector, progress: Longs, shared: Sequence[Calls] = (), own: Sequence[Calls] = ()) -> None:
        calls = chained([*shared, *own])
        self._owners = calls, point, progress
        words = [point.ctypes.data, point.nbytes, progress.ctypes.data, calls.table.ctypes.data, len(calls.table)]
        self.words = np.array([*words, sum(len(part.table) for part in shared)], np.int64)


def check_indices(indices: np.ndarray, length: int) -> None:
    """Native code trusts its tables, so each is checked once, when it is built."""
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        raise IndexError(f"a kernel's table reaches outside its array of {length}")
