"""The matrix `[[H, Jᵀ], [J, 0]]` on our sparse LDLᵀ: for the verdict, for `Layer` and for covariances.

Its unknowns are the free variables and the multipliers of the held rows. Any other row and column is switched off on
the diagonal, so one analysis serves every choice of limits.

A small shift of the diagonal lets a singular matrix be factorised, and refinement undoes it for any other. "Small"
must mean the same in any units. So the matrix is first scaled by the terms of its own equations: a shift of δ then
changes an equation by δ times its terms, when its unknown moves by its own magnitude.
"""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.jit.direct import direct
from nlpbridge.jit.subset import Flags, Floats
from nlpbridge.linalg.ldl import Ldl
from nlpbridge.nlp import Mask, Structure, Vector
from nlpbridge.solvers.optimality.conditions import Conditions, Triplets

SHIFT = 1e-13
DEPENDENT = 1e-11  # an eigenvalue below this belongs to a dependent row
PROJECTING = 1e6  # a stiffening that dwarfs H, so that a solve gives the least move, or least-squares multipliers
MOST_REFINEMENTS, CONVERGED, SOLVABLE = 8, 1e-13, 1e-5  # the last two are relative residuals
SCALING_SWEEPS = 3
MOST_CANCELLATION = 1e3


class KktSystem:
    """One pattern, and the factors of its latest values. One thread may use it at a time."""

    def __init__(self, conditions: Conditions) -> None:
        first, second, self.n = conditions.first, conditions.second, conditions.n
        self._patterns: tuple[Structure, Structure] = (first.rows, first.columns), (second.rows, second.columns)
        self.size = conditions.terms.size
        diagonal = np.arange(self.size)
        rows = np.concatenate([second.rows, first.rows + self.n, diagonal], dtype=np.int32)
        columns = np.concatenate([second.columns, first.columns, diagonal], dtype=np.int32)
        self._scaled = Triplets(rows.size, rows, columns, np.empty(rows.size))
        self._is_row, self._signs = diagonal >= self.n, np.where(diagonal < self.n, 1.0, -1.0)
        self.scale, self.unknowns = np.ones(self.size), np.zeros(self.size, bool)

    def fits(self, conditions: Conditions) -> bool:
        """Whether these conditions have the same patterns."""
        (rows, columns), (below, beside) = self._patterns
        first, second = conditions.first, conditions.second
        pairs = (rows, first.rows), (columns, first.columns), (below, second.rows), (beside, second.columns)
        has_shape = (conditions.n, conditions.terms.size) == (self.n, self.size)
        return has_shape and all(ours is theirs or np.array_equal(ours, theirs) for ours, theirs in pairs)

    @cached_property
    def _ldl(self) -> Ldl:
        return Ldl(self.size, self._scaled.rows, self._scaled.columns, self._is_row)

    @property
    def work(self) -> float:
        """About how many multiplications one step takes."""
        return self._ldl.multiplications + 50.0 * self._scaled.entries

    def factorise(
        self,
        conditions: Conditions,
        unknowns: Mask,
        diagonal: Vector | None = None,
        stiffening: float = 0.0,
        shift: float = SHIFT,
    ) -> None:
        """Raises FloatingPointError if an entry is not finite.

        `diagonal` is added to the matrix, and `stiffening` to the diagonal of the scaled H. Refinement undoes neither.
        """
        added, scaled = np.zeros(self.size) if diagonal is None else diagonal, self._scaled.values
        entries = np.concatenate([conditions.second.values, conditions.first.values, added])
        self._whole, self.scale, self.unknowns = self._scaled._replace(values=entries), np.empty(self.size), unknowns
        direct(_equilibrate)(
            self.size, self._whole, unknowns, conditions.terms, np.empty(self.size), self.scale, scaled
        )
        scaled[-self.size :] += np.where(unknowns, stiffening * ~self._is_row, self._signs)
        self._factorise(shift / max(stiffening, 1.0) * self._signs)

    def _factorise(self, shifts: Vector, threshold: float = 0.01) -> None:
        values = self._scaled.values.copy()
        values[-self.size :] += shifts
        self._inertia = self._ldl.factorise(values, threshold)

    def drop_the_shift(self) -> None:
        """For a matrix that is not flat. Refinement gets only the large entries of a solution right; this gets all."""
        self._factorise(SHIFT * self._signs * (self._is_row if self.has_dependent_rows() else 0.0))

    def solve(self, right: Vector) -> Vector:
        """The solution for a vector, or for each column of a matrix. It is zero outside the unknowns."""
        if right.ndim > 1:
            return np.transpose([self.solve(column) for column in right.T]).reshape(right.shape)
        return self.solve_if_possible(right)[0]

    def solve_if_possible(self, right: Vector) -> tuple[Vector, bool]:
        """Also says whether there is a solution. If not, what comes back lies far along a null vector."""
        solution, error = self._refined(np.where(self.unknowns, self.scale * right, 0.0))
        return self.scale * solution, error < SOLVABLE

    def _refined(self, right: Vector) -> tuple[Vector, float]:
        """The scaled system's solution, and its residual relative to `right`."""
        solution, length = self._ldl.solve(right), float(np.abs(right).max())
        error = math.inf
        for _ in range(MOST_REFINEMENTS if length else 0):
            residual = right - _product(self._scaled, solution)
            previous, error = error, float(np.abs(residual).max()) / length
            if error < CONVERGED or not error < previous / 2:
                break
            solution += self._ldl.solve(residual)
        return solution, error if length else 0.0

    def changes(self, step: Vector) -> Vector:
        """How a step changes the Lagrangian's gradient and the rows, to first order."""
        return _product(self._whole, step)

    def reaches(self, conditions: Conditions) -> Vector:
        """For each variable and multiplier, the least move that changes some equation by its terms; zero if none does."""
        largest, everything = np.empty(self.size), np.ones(self.size, bool)
        weights = np.divide(1.0, conditions.terms, out=np.zeros(self.size), where=conditions.terms > 0)
        direct(_find_largest)(self.size, self._whole, everything, weights, largest)
        return np.divide(1.0, largest, out=np.zeros(self.size), where=largest > 0)

    def trust_in(self, conditions: Conditions) -> float:
        """How much of the multipliers may count among the terms.

        Dependent rows allow huge multipliers that only cancel each other, and those must not excuse an error. So they
        are compared with the least multipliers that have the same effect.
        """
        n, held = self.n, conditions.multipliers * self.unknowns[self.n :]
        if not held.any():
            return 1.0
        effect = self.changes(np.concatenate([np.zeros(n), held]))
        least = self._ldl.solve(np.where(self.unknowns & ~self._is_row, self.scale * effect, 0.0))[n:]
        with np.errstate(all="ignore"):
            ratio = float(np.abs(least).max() / np.nanmax(np.abs(held / self.scale[n:])))
        return min(1.0, MOST_CANCELLATION * ratio) if ratio < math.inf else 0.0

    def curves_downward(self) -> bool:
        """Whether H has a negative eigenvalue along the directions that the held rows allow."""
        return self._inertia.positive < self.n

    def is_flat(self) -> bool:
        """Whether H is singular along those directions."""
        return not self._can_solve_for(~self._is_row)

    def has_dependent_rows(self) -> bool:
        """Whether the held rows are linearly dependent."""
        return not self._can_solve_for(self._is_row)

    def dependent_rows(self) -> Mask:
        """Held rows that follow from the others. Each has a pivot of about the shift, as weak pivots are taken last."""
        self._factorise(SHIFT * self._signs, threshold=0.1)
        return (np.abs(self._ldl.inverse_pivots()) > 1e-2 / DEPENDENT)[self.n :]

    def free_directions(self) -> int:
        """The number of free variables, less the rank of the held rows. H must curve upward along them."""
        rank = int(np.count_nonzero(self.unknowns[self.n :]))
        if rank and self.has_dependent_rows():
            self._factorise(np.full(self.size, DEPENDENT))  # this turns each dependent row's eigenvalue positive
            rank -= self._inertia.positive - self.n
            self._factorise(SHIFT * self._signs)
        return int(np.count_nonzero(self.unknowns[: self.n])) - rank

    def _can_solve_for(self, part: Mask) -> bool:
        """An irregular right-hand side has a solution only if no null vector reaches into its part."""
        return self._refined(irregular(self.size) * (part & self.unknowns))[1] < SOLVABLE


def _product(matrix: Triplets, vector: Vector) -> Vector:
    out = np.zeros(vector.size)
    direct(_add_product)(matrix, vector, out)
    return out


def _add_product(matrix: Triplets, vector: Floats, out: Floats) -> None:
    """`matrix` is one triangle of a symmetric one. An infinite entry times zero is zero."""
    for at in range(matrix.entries):
        row, column, entry = matrix.rows[at], matrix.columns[at], matrix.values[at]
        if vector[column] != 0.0:
            out[row] += entry * vector[column]
        if row != column and vector[row] != 0.0:
            out[column] += entry * vector[row]


def _equilibrate(
    size: int, matrix: Triplets, unknowns: Flags, terms: Floats, largest: Floats, scale: Floats, out: Floats
) -> None:
    """Fill `scale`, which is zero outside the unknowns, and `out` with the scaled entries.

    An unknown's *reach* is the least move that changes some equation by that equation's terms, and its first scale is
    the root of its reach over its own terms. Ruiz's sweeps then bring each row's largest entry towards one.
    """
    for k in range(size):
        scale[k] = 1.0 / terms[k] if unknowns[k] and terms[k] > 1e-280 else 0.0
    _find_largest(size, matrix, unknowns, scale, largest)
    for k in range(size):
        scale[k] = math.sqrt(scale[k]) / math.sqrt(largest[k]) if largest[k] > 1e-280 else 0.0
    _find_largest(size, matrix, unknowns, scale, largest)
    for k in range(size):
        if unknowns[k] and not scale[k] > 0.0:  # all its terms are zero, so its neighbours decide
            scale[k] = 1.0 / largest[k] if largest[k] > 1e-140 else 1.0
    for _ in range(SCALING_SWEEPS):
        _find_largest(size, matrix, unknowns, scale, largest)
        for k in range(size):
            if largest[k] * scale[k] > 0.0:
                scale[k] = min(math.sqrt(scale[k]) / math.sqrt(largest[k]), 1e140)
    for at in range(matrix.entries):
        row, column = matrix.rows[at], matrix.columns[at]
        out[at] = matrix.values[at] * scale[row] * scale[column] if unknowns[row] and unknowns[column] else 0.0


def _find_largest(size: int, matrix: Triplets, unknowns: Flags, weights: Floats, largest: Floats) -> None:
    """Each row's largest entry among the unknowns, with the columns weighted."""
    for k in range(size):
        largest[k] = 0.0
    for at in range(matrix.entries):
        row, column, entry = matrix.rows[at], matrix.columns[at], abs(matrix.values[at])
        if unknowns[row] and unknowns[column]:
            largest[row] = max(largest[row], entry * weights[column])
            largest[column] = max(largest[column], entry * weights[row])
