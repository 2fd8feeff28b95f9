"""The inverse reduced Hessian at a solution."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from nlpbridge.errors import ModelError
from nlpbridge.modeling.solution import Solution
from nlpbridge.sensitivity.optimum import Optimum, require_success

MOST_VARIABLES = 15_000
COLUMNS_AT_ONCE = 256


def covariance(solution: Solution) -> NDArray[np.float64]:
    """The variables' block of the KKT matrix's inverse."""
    require_success(solution, "The solve")
    n = solution.variables.size
    if n > MOST_VARIABLES:
        raise ModelError(
            f"The covariance of {n:,} variables would take {8e-9 * n * n:.1f} GB; the limit is {MOST_VARIABLES:,} "
            "variables. For a few of its columns, solve with problem.hessian_matrix and scipy.sparse.linalg."
        )
    if not solution.require_capture().is_intact():
        raise ModelError(
            "A function that is not compiled, or a tensor that it reads, has changed since this solve, so its "
            "covariance is lost. Ask for it before the change, or pass what changes through params."
        )
    optimum = Optimum(solution)
    optimum.warn_of_borderline_limits()
    matrix = np.empty((n, n))
    for start in range(0, n, COLUMNS_AT_ONCE):
        stop = min(start + COLUMNS_AT_ONCE, n)
        columns, _ = optimum.solve(np.eye(n, stop - start, -start))
        matrix[:, start:stop] = columns
    matrix += matrix.T
    matrix /= 2
    # Rounding can leave a variable that the constraints determine with a variance just below zero.
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0.0))
    return matrix
