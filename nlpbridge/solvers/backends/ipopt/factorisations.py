"""Our LDLᵀ for each matrix that IPOPT analyses. A problem keeps its analyses for its next solve."""

from __future__ import annotations

import ctypes
import functools

import numpy as np

from nlpbridge.jit.routines import Table
from nlpbridge.linalg import front, sequence
from nlpbridge.linalg.ldl import Ldl, sequence_routines
from nlpbridge.solvers.backends.ipopt.native_ma27 import Handle

MOST_KEPT = 2
# Ours has no threads and only a minimum-degree ordering. On one thread, MUMPS caught up with it at a front of about
# 1,000 rows on a dense matrix, and of 3,000 on a three-dimensional grid.
LARGEST_TYPICAL_FRONT = 1500


class LargeFronts(Exception):
    """The matrix suits MUMPS better."""


class Matrix:
    """IPOPT's pattern, one-based, with its factorisation. The last `constraints` rows are the constraints'."""

    def __init__(self, size: int, pattern: tuple[bytes, bytes], constraints: int) -> None:
        self.size, self.pattern = size, pattern
        rows, columns = (np.frombuffer(indices, np.intc) - 1 for indices in pattern)
        self.ldl = Ldl(size, rows, columns, np.arange(size) >= size - constraints)

    @functools.cached_property
    def handle(self) -> Table:
        tallies, routines = self.ldl.system.factors.tallies, sequence_routines()
        addresses = routines[sequence.factorise], routines[sequence.substitute]
        return Table(
            Handle(self.ldl.sequence_table.address, tallies[front.NEGATIVE :], tallies[front.ZERO :], *addresses)
        )


class Factorisations:
    """IPOPT never says that it has finished with a matrix, so each is held until its solve ends.

    One solve may have several. `owner` is an address inside the IPOPT object that a matrix belongs to.
    """

    def __init__(self) -> None:
        self._in_use: dict[int, Matrix] = {}
        self._spare: list[Matrix] = []

    def analyse(self, owner: int, size: int, count: int, rows: int, columns: int, m: int, is_forced: bool) -> int:
        """Returns the address of the matrix's Handle."""
        self._spare[:0] = [self._in_use.pop(owner)] if owner in self._in_use else []
        pattern = ctypes.string_at(rows, 4 * count), ctypes.string_at(columns, 4 * count)
        matrix = next((spare for spare in self._spare if (spare.size, spare.pattern) == (size, pattern)), None)
        if matrix is None:
            matrix = Matrix(size, pattern, m)
        else:
            self._spare.remove(matrix)
        self._in_use[owner] = matrix
        if not is_forced and matrix.ldl.typical_front > LARGEST_TYPICAL_FRONT:
            raise LargeFronts
        matrix.ldl.begin_sequence()
        return matrix.handle.address

    def grow(self, owner: int, status: int) -> int:
        matrix = self._in_use[owner]
        matrix.ldl.grow(status)
        del matrix.handle
        return matrix.handle.address

    def release(self) -> None:
        self._spare = [*self._in_use.values(), *self._spare][:MOST_KEPT]
        self._in_use = {}
