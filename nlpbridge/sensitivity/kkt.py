"""A sparse factorisation of `[[H, Aᵀ], [A, 0]]`, and the tests of whether it determines its unknowns."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from nlpbridge.linalg.ldl import Inertia, Ldl
from nlpbridge.nlp import Indices, Vector

# All of these apply to the scaled matrix, whose largest entry in each row is about 1.
SHIFT = 1e-13  # lets a singular matrix be factorised; refinement undoes it for any other
DEPENDENT = 1e-11  # an eigenvalue below this belongs to a dependent row
CONVERGED = 1e-13
SOLVABLE = 1e-5
MOST_REFINEMENTS = 8
SCALING_SWEEPS = 6


class Kkt:
    """The symmetric matrix with these entries, both triangles given, whose first `variables` rows are those of H."""

    def __init__(self, rows: Indices, columns: Indices, values: Vector, variables: int, size: int) -> None:
        self._variables = variables
        self._scale = _equilibrate(rows, columns, values, size)
        entries = values * self._scale[rows] * self._scale[columns]
        self._matrix = sparse.csr_array((entries, (rows, columns)), (size, size))
        lower = rows >= columns
        rows, columns, entries = rows[lower], columns[lower], entries[lower]
        diagonal, is_row = np.arange(size), np.arange(size) >= variables
        self._factors = Ldl(size, np.concatenate([rows, diagonal]), np.concatenate([columns, diagonal]), is_row)
        self._entries, self._is_row = entries, is_row
        self._inertia = self._factorise(-SHIFT)

    def _factorise(self, shift_of_rows: float) -> Inertia:
        return self._factors.factorise(np.concatenate([self._entries, np.where(self._is_row, shift_of_rows, SHIFT)]))

    def solve(self, right: Vector) -> Vector:
        """The solution for a vector, or for each column of a matrix."""
        scale = self._scale if right.ndim == 1 else self._scale[:, None]
        return scale * self._refined(scale * right)[0]

    def is_flat(self) -> bool:
        """Whether H is singular along the directions that A leaves free."""
        return not self._can_solve_for(slice(None, self._variables))

    def has_dependent_rows(self) -> bool:
        """Whether the rows of A are linearly dependent."""
        return not self._can_solve_for(slice(self._variables, None))

    def free_directions(self) -> int:
        """The number of variables, less the rank of A. H must be positive definite along the free directions."""
        rank = int(np.count_nonzero(self._is_row))
        if rank and self.has_dependent_rows():
            rank = self._factorise(DEPENDENT).negative  # this shift turns each dependent row's eigenvalue positive
            self._factorise(-SHIFT)
        return self._variables - rank

    def curves_downward(self) -> bool:
        """Whether H has a negative eigenvalue along the directions that A leaves free."""
        return self._inertia.positive < self._variables

    def _refined(self, right: Vector) -> tuple[Vector, float]:
        """The scaled system's solution, and its residual relative to `right`."""
        solution, residual = np.zeros_like(right), right
        sizes = np.maximum(np.abs(right).max(axis=0), np.finfo(np.float64).tiny)
        error = np.inf
        for _ in range(MOST_REFINEMENTS):
            solution += self._factors.solve(residual)
            residual = right - self._matrix @ solution
            previous, error = error, float((np.abs(residual).max(axis=0) / sizes).max())
            if error < CONVERGED or not error < previous / 2:
                break
        return solution, error

    def _can_solve_for(self, part: slice) -> bool:
        """A random right-hand side has a solution only if no null vector reaches into its part."""
        right = np.zeros(self._scale.size)
        right[part] = np.random.default_rng(0).normal(size=right[part].size)
        return self._refined(right)[1] < SOLVABLE


def _equilibrate(rows: Indices, columns: Indices, values: Vector, size: int) -> Vector:
    """Ruiz's symmetric scaling, which makes the tests independent of the problem's units."""
    scale, magnitudes = np.ones(size), np.abs(values)
    for _ in range(SCALING_SWEEPS):
        largest = np.zeros(size)
        np.maximum.at(largest, rows, magnitudes * scale[rows] * scale[columns])
        scale /= np.sqrt(np.where(largest > 0, largest, 1.0))
    return scale
