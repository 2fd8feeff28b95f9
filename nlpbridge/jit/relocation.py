"""Makes the same native calls on copies of their buffers, so that threads can share the machine code.

Every writable float64 array in an argument table counts as a buffer, as does a `scratch` array, and so on through any
procedure. Other integer tables and read-only arrays are shared.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from nlpbridge.jit.plans import ArgumentTable, Calls, ScratchInts
from nlpbridge.jit.procedures import Procedure
from nlpbridge.nlp import Vector


class Relocation:
    """One set of copies. Arrays that shared memory still do."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Vector, Vector]] = {}  # by `id`: an array that owns memory, and its copy
        self._procedures: dict[Procedure, Procedure] = {}

    def buffer(self, array: Vector) -> Vector:
        """The copy of a contiguous array, as a vector."""
        if not array.size:
            return array
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if id(whole) not in self._copies:
            self._copies[id(whole)] = whole, whole.flatten("K")
        offset = array.ctypes.data - whole.ctypes.data
        return np.frombuffer(self._copies[id(whole)][1], array.dtype, array.size, offset)

    def calls(self, calls: Calls) -> Calls:
        moved = {table.words.ctypes.data: self._table(table) for table in _argument_tables(calls.owners)}
        addresses, positions = np.unique(calls.table[:, 1], return_inverse=True)
        rows = calls.table.copy()
        rows[:, 1] = np.array([moved[address].words.ctypes.data for address in addresses.tolist()], np.int64)[positions]
        return Calls(rows, (calls.owners, moved))

    def _table(self, table: ArgumentTable) -> ArgumentTable:
        words, values = table.words.copy(), list(table.values)
        for at, value in enumerate(values):
            if isinstance(value, Procedure):
                if value not in self._procedures:
                    self._procedures[value] = Procedure(self.calls(value.calls), self.buffer(value.out))
                values[at] = self._procedures[value]
                words[at] = int(values[at])
            elif _is_a_buffer(value):
                values[at] = self.buffer(value)
                words[at] = values[at].ctypes.data
        return ArgumentTable(words, values)


def _is_a_buffer(value: Any) -> bool:
    is_floats = isinstance(value, np.ndarray) and value.dtype == np.float64
    return isinstance(value, ScratchInts) or (is_floats and value.flags.writeable)


def _argument_tables(owners: Any) -> Iterator[ArgumentTable]:
    if isinstance(owners, ArgumentTable):
        yield owners
    elif isinstance(owners, list | tuple):
        for owner in owners:
            yield from _argument_tables(owner)
