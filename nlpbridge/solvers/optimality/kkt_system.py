"""The matrix `[[H, Jᵀ], [J, 0]]` on our sparse LDLᵀ: for the verdict, for `Layer` and for covariances.

Its unknowns are the free variables and the multipliers of the held rows. Any other row and column is switched off on
the diagonal, so one analysis serves every choice of limits.

A small shift of the diagonal lets a singular matrix be factorised, and refinement undoes it for any other. "Small"
must mean the same in any units. So the matrix is first scaled by the terms of its own equations: a shift of δ then
changes an equation by δ times its terms, when its unknown moves by its own magnitude.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.jit.interpreted import has_source
from nlpbridge.jit.routines import Table, c_functions
from nlpbridge.jit.subset import Routine, parameters
from nlpbridge.linalg import multifrontal, sequence
from nlpbridge.linalg.front import NEGATIVE
from nlpbridge.linalg.ldl import Ldl, native_routines, sequence_routines
from nlpbridge.linalg.substitution import substitute
from nlpbridge.nlp import Evaluator, Mask, Vector, lifted_count
from nlpbridge.solvers.optimality import kkt_loops, newton_loops
from nlpbridge.solvers.optimality.conditions import Conditions, empty_equations
from nlpbridge.solvers.optimality.equations import SparseEntries
from nlpbridge.solvers.optimality.kkt_loops import PIVOT_THRESHOLD, Kkt
from nlpbridge.solvers.optimality.typical_matrix import TypicalMatrix

SHIFT = 1e-13
# Multiplications for a step. Up to here, scheduling the typical pivots takes no time that a first solve would show.
SMALL = 3e6
DEPENDENT = 1e-11  # an eigenvalue below this belongs to a dependent row
PROJECTING = 1e6  # a stiffening that dwarfs H, so that a solve gives the least move, or least-squares multipliers


@cache
def native(routine: Routine) -> Callable[..., int]:
    """One of the routines that work on the system. It takes addresses for records and arrays, and frees the GIL."""
    of_system = kkt_loops.factorise, kkt_loops.factorise_shifted, kkt_loops.solve, kkt_loops.curves_downward
    address = c_functions(*of_system, kkt_loops.solve_to, kkt_loops.find_trust, newton_loops.advance)[routine]
    kinds = (ctypes.c_double if kind is float else ctypes.c_int64 for kind in parameters(routine).values())
    return ctypes.CFUNCTYPE(ctypes.c_int64, *kinds)(address)


def unknowns_of(sides: Vector, n: int) -> Mask:
    """The free variables, and the held rows. `sides` is as in `newton_loops.py`."""
    unknowns = sides != 0
    unknowns[:n] ^= True
    return unknowns


class KktSystem:
    """One pattern, and the factors of its latest values. One thread may use it at a time."""

    def __init__(self, evaluator: Evaluator, with_hessian: bool, is_equality: Mask | None = None) -> None:
        """`is_equality` marks the rows that will always be held, if that is known. Only speed depends on it."""
        e = empty_equations(evaluator, with_hessian)
        self.n, self.size, diagonal = e.n, e.size, np.arange(e.size)
        rows = np.concatenate([e.hessian.rows, e.jacobian.rows + e.n, diagonal], dtype=np.int32)
        columns = np.concatenate([e.hessian.columns, e.jacobian.columns, diagonal], dtype=np.int32)
        matrix, scaled = (SparseEntries(rows.size, rows, columns, np.empty(rows.size)) for _ in range(2))
        vectors, words = np.zeros((5, e.size)), np.zeros(kkt_loops.WORDS, np.int64)
        self._is_row = diagonal >= e.n
        waits = self._is_row if is_equality is None else np.concatenate([np.zeros(e.n, bool), is_equality])
        self._ldl, routines, replays = Ldl(e.size, rows, columns, waits), native_routines(), sequence_routines()
        typical = TypicalMatrix(e.n, waits[e.n :].copy(), np.zeros(e.n, np.uint8), replays[sequence.set_standard])
        self.record = Kkt(e, matrix, scaled, np.empty(rows.size), np.zeros(e.size, bool), *vectors, words, typical)  # type: ignore[call-arg]
        self.unknowns, self.scale, self._table = self.record.unknowns, self.record.scale, Table(self.record)
        self.tree = self._ldl.tree
        self.is_small = is_equality is not None and self.work <= SMALL and has_source()
        words[[kkt_loops.FACTORISE, kkt_loops.SUBSTITUTE]] = routines[multifrontal.factorise], routines[substitute]
        words[[kkt_loops.REPLAY, kkt_loops.SUBSTITUTE_REPLAYED]] = (
            replays[sequence.replay_standard],
            replays[sequence.substitute],
        )
        words[kkt_loops.FIRST_LIFTED] = e.n - lifted_count(evaluator)
        # Whether a flat direction is searched for a way down. A quadratic has none.
        self.minds_flatness = with_hessian and not evaluator.is_quadratic()
        words[kkt_loops.MINDS_FLATNESS] = self.minds_flatness
        self._find_the_factors()

    def _find_the_factors(self) -> None:
        self.record.words[kkt_loops.LDL] = self._ldl.table.address
        self.record.words[kkt_loops.SEQUENCE] = self._ldl.sequence_table.address if self.is_small else 0

    @cached_property
    def work(self) -> float:
        """About how many multiplications one Newton step takes."""
        return self._ldl.multiplications + 50.0 * self.record.matrix.entries

    def grow(self, status: int) -> None:
        """Make room for the factors, after a factorisation that ended with this status."""
        self._ldl.grow(status)
        self._find_the_factors()

    def factorise(self, conditions: Conditions, unknowns: Mask, stiffening: float = 0.0) -> None:
        """`stiffening` is added to the scaled H's diagonal. Raises FloatingPointError if an entry is not finite."""
        ours, theirs = self.record.e, conditions.equations
        ours.hessian.values[:], ours.jacobian.values[:] = theirs.hessian.values, theirs.jacobian.values
        ours.terms[:], self.unknowns[:], self.record.diagonal[:] = theirs.terms, unknowns, 0.0
        self._factorise(kkt_loops.factorise, stiffening, SHIFT)

    def _factorise(self, routine: Routine, *numbers: Any) -> None:
        while (status := native(routine)(self._table.address, *numbers)) != multifrontal.DONE:
            if status == multifrontal.NOT_FINITE:
                raise FloatingPointError("The KKT matrix is not finite.")
            self.grow(status)

    def drop_the_shift(self) -> None:
        """For a matrix that is not flat. Refinement gets only the large entries of a solution right; this gets all."""
        self._factorise(kkt_loops.factorise_shifted, 0.0, -SHIFT * self.has_dependent_rows(), PIVOT_THRESHOLD)

    def solve(self, right: Vector) -> Vector:
        """The solution for a vector, or for each column of a matrix. It is zero outside the unknowns."""
        if right.ndim > 1:
            return np.transpose([self.solve(column) for column in right.T]).reshape(right.shape)
        self.record.right[:] = right
        native(kkt_loops.solve)(self._table.address)
        return self.record.solution.copy()

    def trust_in(self, conditions: Conditions) -> float:
        """How much of these multipliers may count among the terms."""
        out = np.empty(1)
        native(kkt_loops.find_trust)(self._table.address, conditions.forces.ctypes.data, out.ctypes.data, 0)
        return out.item()

    def curves_downward(self) -> bool:
        """Whether H has a negative eigenvalue along the directions that the held rows allow."""
        return bool(native(kkt_loops.curves_downward)(self._table.address))

    def is_flat(self) -> bool:
        """Whether H is singular along those directions."""
        return not self._can_solve_for(~self._is_row)

    def has_dependent_rows(self) -> bool:
        """Whether the held rows are linearly dependent."""
        return not self._can_solve_for(self._is_row)

    def _can_solve_for(self, part: Mask) -> bool:
        """An irregular right-hand side has a solution only if no null vector reaches into its part."""
        self.record.right[:] = part * irregular(self.size) / np.where(self.unknowns, self.scale, np.inf)
        return bool(native(kkt_loops.solve)(self._table.address))

    def dependent_rows(self) -> Mask:
        """Held rows that follow from the others. Each has a pivot of about the shift, as weak pivots are taken last."""
        self._factorise(kkt_loops.factorise_shifted, SHIFT, -SHIFT, 0.1)
        return (np.abs(self._ldl.inverse_pivots()) > 1e-2 / DEPENDENT)[self.n :]

    def free_directions(self) -> int:
        """The number of free variables, less the rank of the held rows. H must curve upward along them."""
        count = int(np.count_nonzero(self.unknowns[: self.n]) - np.count_nonzero(self.unknowns[self.n :]))
        if self.has_dependent_rows():  # this shift turns each dependent row's eigenvalue positive
            self._factorise(kkt_loops.factorise_shifted, SHIFT, DEPENDENT, PIVOT_THRESHOLD)
            count += self.size - self.n - self._ldl.system.factors.tallies.item(NEGATIVE)
            self._factorise(kkt_loops.factorise_shifted, SHIFT, -SHIFT, PIVOT_THRESHOLD)
        return count
