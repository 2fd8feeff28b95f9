"""Call plans: lists of native calls, with Python steps between them where a stage needs PyTorch.

    CallPlan([bind(clear, 0, 3, None), python_step]).run(out)    # clear(0, 3, out) natively, then python_step(out)

Neighbouring native calls are joined into one table, which native code runs without returning to Python.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.jit.routines import Table, argument_table, entry_address
from nlpbridge.jit.subset import Longs, Routine
from nlpbridge.jit.trampoline import JobTable, runtime
from nlpbridge.nlp import Vector

_NO_CONDITIONS = np.zeros(0)


class Calls(NamedTuple):
    table: Longs  # per call: the entry's address, its argument table's, `begin` and `end`
    owners: Any  # whatever those addresses point into


class ArgumentTable:
    """The words that a call reads, and the value that each stands for."""

    def __init__(self, words: Longs, values: Sequence[Any]) -> None:
        assert len(words) == len(values)
        self.words, self.values = words, values


PythonStep = Callable[[Vector], None]  # gets the array that the plan is run with
PlanStep = Calls | PythonStep


def calls_of(address: int, table: ArgumentTable, begin: Any, end: Any, owners: Any = ()) -> Calls:
    """One call for each `begin` and `end`."""
    rows = np.stack(np.broadcast_arrays(address, table.words.ctypes.data, begin, end), -1)
    return Calls(rows.reshape(-1, 4).astype(np.int64), (table, owners))


def bind(routine: Routine, begin: Any, end: Any, *arguments: Any) -> Calls:
    """Calls of a routine. None for its `out` stands for the array that the plan is run with."""
    if not np.any(np.less(begin, end)):
        return chained([])
    table = ArgumentTable(argument_table(routine, arguments), list(_fields(arguments)))
    return calls_of(entry_address(routine), table, begin, end)


def _fields(record: tuple[Any, ...]) -> Iterator[Any]:
    for value in record:
        yield from _fields(value) if isinstance(value, tuple) else [value]


def read_only(array: Vector) -> Vector:
    """Marks an argument that no call writes, so that workspaces share it."""
    view = array.view()
    view.flags.writeable = False
    return view


class ScratchInts(np.ndarray):
    """Marks an array of integers that calls write, so that each workspace has its own."""


def scratch(size: int) -> Longs:
    return np.zeros(size, np.int64).view(ScratchInts)


def chained(parts: Iterable[Calls]) -> Calls:
    parts = list(parts)
    return Calls(
        np.concatenate([np.empty((0, 4), np.int64), *(part.table for part in parts)]), [p.owners for p in parts]
    )


class CallPlan:
    def __init__(self, steps: Iterable[PlanStep]) -> None:
        self._steps: list[PlanStep] = []
        for is_native, run in groupby(steps, lambda step: isinstance(step, Calls)):
            alike: list[Any] = list(run)
            self._steps += [chained(alike)] if is_native else alike
        self._runners = [_runner(step) if isinstance(step, Calls) else step for step in self._steps]

    def run(self, out: Vector) -> None:
        for runner in self._runners:
            runner(out)

    def native(self) -> Calls:
        """The calls of a plan that has no Python step."""
        return chained(self._steps)  # type: ignore[arg-type]


def _runner(calls: Calls) -> PythonStep:
    run, address, count = runtime().run, calls.table.ctypes.data, len(calls.table)
    return lambda out: run(address, count, out)


class Job:
    """Copies a vector into `point` and then makes native calls that fill `size` numbers, in one call from Python.

    The `shared` calls are a prefix common to an engine's jobs: the values, then perhaps the local derivatives.
    `progress` counts how many of them have run at this point, and those are skipped. The job reports a failure if
    its calls leave a NaN in `conditions`.
    """

    def __init__(
        self,
        point: Vector,
        progress: Longs,
        size: int = 0,
        shared: Sequence[Calls] = (),
        own: Sequence[Calls] = (),
        conditions: Vector = _NO_CONDITIONS,
    ) -> None:
        calls = chained([*shared, *own])
        self._owners = calls, point, progress, conditions
        counts = len(calls.table), sum(len(part.table) for part in shared)
        table = JobTable(
            point.ctypes.data, len(point), size, progress, calls.table.ctypes.data, *counts, conditions, len(conditions)
        )
        self.words = Table(table).words


def check_indices(indices: np.ndarray, length: int) -> None:
    """Native code trusts its tables, so each is checked once, when it is built."""
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        raise IndexError(f"a kernel's table reaches outside its array of {length}")
