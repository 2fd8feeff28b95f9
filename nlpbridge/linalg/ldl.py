"""`Ldl`: the analysis of one pattern, and the factors of its latest values."""

from __future__ import annotations

import copy
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.jit.routines import Table, c_functions, for_python
from nlpbridge.linalg import front, multifrontal, sequence
from nlpbridge.linalg.analysis import Tree, analyse
from nlpbridge.linalg.front import Factors
from nlpbridge.linalg.multifrontal import System, factorise
from nlpbridge.linalg.substitution import substitute
from nlpbridge.nlp import Indices, Mask, Vector

LARGEST_INDEX = 2**31 - 3
SPARE = 1.5  # room for delayed pivots; memory that is never touched costs nothing
INTERPRETED_UP_TO = 60  # rows and entries; Python factorises so few sooner than the native code is loaded
LARGEST_REPLAYED_FRONT = 60  # beyond this `typical_front`, dense kernels beat a schedule of scalar operations
_FULL = {multifrontal.PANELS_FULL: "panels", multifrontal.INDICES_FULL: "indices", multifrontal.STACK_FULL: "stack"}


class Inertia(NamedTuple):
    """How many eigenvalues have each sign. One that is zero but for rounding may be counted with either sign."""

    positive: int
    negative: int
    zero: int


class Ldl:
    """A symmetric matrix with triplets at these places: in either triangle, counted from zero, and summed if repeated.

    `zero_diagonal` marks the rows whose diagonal is usually zero; only speed depends on it. One thread may use an
    object at a time. Wherever memory runs out, MemoryError is raised.
    """

    def __init__(self, size: int, rows: Indices, columns: Indices, zero_diagonal: Mask | None = None) -> None:
        rows, columns = np.asarray(rows), np.asarray(columns)
        if rows.ndim != 1 or rows.shape != columns.shape:
            raise ValueError(f"rows and columns must be vectors of one length, not {rows.shape} and {columns.shape}.")
        if size < 0 or max(size, rows.size) > LARGEST_INDEX:
            raise ValueError(f"A matrix of size {size:,} with {rows.size:,} entries cannot have 32-bit indices.")
        for indices in (rows, columns) if rows.size else ():
            if indices.dtype.kind not in "iu" or not 0 <= indices.min() <= indices.max() < size:
                raise ValueError(f"rows and columns must be integers from 0 to {size - 1}.")
        waits = np.zeros(size, np.uint8) if zero_diagonal is None else np.array(zero_diagonal, np.uint8)
        if waits.shape != (size,):
            raise ValueError(f"zero_diagonal must have {size} entries, not the shape {waits.shape}.")
        self.size, self.rows, self.columns = size, rows.astype(np.int32), columns.astype(np.int32)
        self.tree = analyse(size, self.rows, self.columns, waits)
        self._is_factorised = False

    @functools.cached_property
    def multiplications(self) -> float:
        """In one factorisation without delayed pivots."""
        pivots, rows = self.tree.pivot_count.astype(float), np.diff(self.tree.index_start).astype(float)
        return float((rows**3 - (rows - pivots) ** 3).sum() / 6)

    @functools.cached_property
    def typical_front(self) -> float:
        """The size of a dense matrix that takes as many multiplications per entry of L."""
        pivots, rows = self.tree.pivot_count.astype(float), np.diff(self.tree.index_start)
        return 3 * self.multiplications / max(float(pivots @ (rows - pivots / 2)), 1.0)

    @functools.cached_property
    def system(self) -> System:
        return System(self.rows.size, self.rows, self.columns, self.tree, _allocate(self.tree))

    @functools.cached_property
    def table(self) -> Table:
        """`system`, for native callers. `grow` replaces it."""
        return Table(self.system)

    @functools.cached_property
    def sequence(self) -> sequence.Sequence:
        """For the routines of `sequence.py`, which reuse pivots. They share `system`, and so its tallies."""
        return sequence.allocate(self.system, self.typical_front <= LARGEST_REPLAYED_FRONT, *native_routines().values())

    @functools.cached_property
    def sequence_table(self) -> Table:
        """`grow` replaces it."""
        return Table(self.sequence)

    def clone(self) -> Ldl:
        """The same analysis with factors of its own, for another thread."""
        other = copy.copy(self)
        other._is_factorised = False
        for name in ("system", "table", "sequence", "sequence_table"):
            vars(other).pop(name, None)
        return other

    def grow(self, status: int) -> None:
        """Double the array that `multifrontal.factorise` found too small."""
        factors, name = self.system.factors, _FULL[status]
        array, capacity = getattr(factors, name), getattr(factors, f"{name}_capacity")
        larger: dict[str, Any] = {name: np.zeros(2 * array.size, array.dtype), f"{name}_capacity": 2 * capacity}
        self.system = self.system._replace(factors=factors._replace(**larger))
        self.table = Table(self.system)
        if "sequence" in vars(self):
            self.sequence = self.sequence._replace(system=self.system)
            self.sequence_table = Table(self.sequence)

    def forget_scales(self) -> None:
        """Make the next factorisation independent of the earlier ones."""
        self.system.factors.tallies[front.SCALED] = 0

    def begin_sequence(self) -> None:
        """Likewise for the routines of `sequence.py`."""
        sequence.forget(self.sequence.counts, self.system.factors.tallies)

    def factorise(self, values: Vector, threshold: float = 0.01) -> Inertia:
        """No entry of the scaled L exceeds 1 / threshold. Raises FloatingPointError for a NaN or an infinity."""
        values = np.ascontiguousarray(values, np.float64)
        if values.shape != self.rows.shape or not threshold > 0:
            raise ValueError(f"{self.rows.size} values and a positive threshold are needed.")
        self._is_factorised = False
        self.forget_scales()
        while (status := self._call(factorise, values, float(threshold))) in _FULL:
            self.grow(status)
        factors = self.system.factors
        if status == multifrontal.NOT_FINITE or not np.isfinite(factors.inverse).all():
            raise FloatingPointError("The matrix, or a number computed from it, is not finite.")
        self._is_factorised = True
        negative, zero = factors.tallies[[front.NEGATIVE, front.ZERO]].tolist()
        return Inertia(self.size - negative - zero, negative, zero)

    def solve(self, right: Vector) -> Vector:
        """The solution for a vector, or for each column of a matrix. A zero pivot's unknown is zero."""
        if not self._is_factorised:
            raise ValueError("The matrix has not been factorised.")
        if np.ndim(right) not in (1, 2) or len(right) != self.size:
            raise ValueError(f"The right-hand side must have {self.size} rows, not the shape {np.shape(right)}.")
        solutions = np.array(np.transpose(right), np.float64, order="C")
        for solution in np.atleast_2d(solutions):
            self._call(substitute, solution)
        return solutions.T

    def inverse_pivots(self) -> Vector:
        """The diagonal of D⁻¹, by the matrix's rows."""
        factors, found = self.system.factors, np.empty(self.size)
        firsts = np.cumsum(factors.eliminated) - factors.eliminated
        places = np.repeat(factors.indices_at - firsts, factors.eliminated) + np.arange(self.size)
        found[factors.indices[places]] = factors.inverse[1:]
        return found

    def _call(self, routine: Callable[..., Any], vector: Vector, *numbers: float) -> int:
        if self.size + self.rows.size <= INTERPRETED_UP_TO:
            with np.errstate(all="ignore"):
                return routine(for_python(self.system), memoryview(vector), *numbers)
        signature = ctypes.CFUNCTYPE(
            ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_double] * len(numbers)
        )
        return signature(native_routines()[routine])(self.table.address, vector.ctypes.data, *numbers)


def native_routines() -> dict[Callable[..., Any], int]:
    """The addresses of `factorise` and `substitute`, as C functions."""
    return c_functions(factorise, substitute)


def sequence_routines() -> dict[Callable[..., Any], int]:
    """Likewise for `sequence.py`. They take `Ldl.sequence_table`."""
    return c_functions(sequence.factorise, sequence.substitute, sequence.set_standard, sequence.replay_standard)


def _allocate(tree: Tree) -> Factors:
    rows = np.diff(tree.index_start)
    heights, borders = (rows + 3) & ~3, (rows - tree.pivot_count + 3) & ~3
    panels = int(SPARE * (heights @ tree.pivot_count + 4 * heights.max(initial=0))) + 64
    indices = int(SPARE * rows.sum()) + 16
    # What all fronts put on the stacks, less what their parents have taken off by then.
    taken = np.concatenate([[0], np.cumsum(borders[tree.children] ** 2)])[tree.child_start]
    stack = int(SPARE * (np.cumsum(borders**2) - (taken[:-1] - taken[:1])).max(initial=0)) + 64
    return Factors(
        panels=np.zeros(panels),
        panels_capacity=panels,
        indices=np.zeros(indices, np.int32),
        indices_capacity=indices,
        stack=np.zeros(2 * stack),
        stack_capacity=stack,
        eliminated=np.zeros(tree.front_count, np.int32),
        rows=np.zeros(tree.front_count, np.int32),
        stacked_at=np.zeros(tree.front_count, np.int64),
        indices_at=np.zeros(tree.front_count, np.int64),
        inverse=np.zeros(tree.size + 1),
        coupling=np.zeros(tree.size + 1),
        scale=np.ones(tree.size),
        work=np.zeros(tree.size + 4),
        packed=np.zeros(4 * front.DEPTH),
        masks=np.repeat([0.0, 1.0], 4),
        tallies=np.zeros(front.TALLIES, np.int64),
    )
