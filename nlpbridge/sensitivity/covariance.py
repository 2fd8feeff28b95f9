"""The covariance of a solution's variables, and their standard errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from nlpbridge.errors import ModelError
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Indices, Vector
from nlpbridge.sensitivity.fit_covariance import FitOptimum
from nlpbridge.sensitivity.optimum import Optimum, require_success

MOST_VARIABLES = 15_000
COLUMNS_AT_ONCE = 256
ENTRIES_AT_ONCE = 2_000_000


def covariance(solution: Solution, positions: Indices, absolute_sigma: bool = False) -> NDArray[np.float64]:
    """The covariance of the variables at these flat positions."""
    size = positions.size
    if size > MOST_VARIABLES:
        raise ModelError(
            f"The covariance of {size:,} variables would take {8e-9 * size * size:.1f} GB; the limit is "
            f"{MOST_VARIABLES:,} variables. Name those that you need, as in covariance('gain'), or use "
            "standard_errors(), which has no limit."
        )
    matrix = np.empty((size, size))
    for part, columns in _columns(solution, positions, absolute_sigma):
        matrix[:, part] = columns[positions]
    matrix += matrix.T
    matrix /= 2
    # Rounding can leave a variable that the constraints determine with a variance just below zero.
    np.fill_diagonal(matrix, np.maximum(matrix.diagonal(), 0.0))
    return matrix


def standard_errors(solution: Solution, positions: Indices, absolute_sigma: bool = False) -> Vector:
    """The root of that covariance's diagonal, in memory that grows only as the problem does."""
    variances = np.empty(positions.size)
    for part, columns in _columns(solution, positions, absolute_sigma):
        variances[part] = columns[positions[part], np.arange(columns.shape[1])]
    return np.sqrt(np.maximum(variances, 0.0))


def _columns(
    solution: Solution, positions: Indices, absolute_sigma: bool
) -> Iterator[tuple[slice, NDArray[np.float64]]]:
    """The whole covariance's columns for these positions, a few at a time."""
    multiply, n = _product(solution, absolute_sigma), solution.variables.size
    at_once = int(np.clip(ENTRIES_AT_ONCE // (n + solution.rows.size), 1, COLUMNS_AT_ONCE))
    for start in range(0, positions.size, at_once):
        part = slice(start, start + at_once)
        units = np.zeros((n, positions[part].size))
        units[positions[part], np.arange(units.shape[1])] = 1.0
        yield part, multiply(units)


def _product(solution: Solution, absolute_sigma: bool) -> Callable[[Vector], Vector]:
    """The covariance, as its product with a matrix. It is the variables' block of a KKT matrix's inverse."""
    if not isinstance(absolute_sigma, bool | np.bool_):
        raise ModelError(f"absolute_sigma must be True or False; got {absolute_sigma!r}.")
    require_success(solution, "The solve")
    if not solution.require_capture().is_intact():
        raise ModelError(
            "A function that is not compiled, or a tensor that it reads, has changed since this solve, so its "
            "covariance is lost. Ask for it before the change, or pass what changes through params."
        )
    solution = solution.lifted()
    if solution.definition is not None and solution.definition.fit is not None:
        residuals, _ = solution.definition.fit.residuals(solution.require_capture(), solution.params)
        fitted = FitOptimum(solution, residuals if solution.lifting is None else solution.lifting.residuals(residuals))
        product = fitted.covariance(absolute_sigma)
        fitted.warn_of_borderline_limits()
        return lambda right: product(np.pad(right, [(0, fitted.x.size - len(right)), (0, 0)]))
    optimum = Optimum(solution)
    optimum.require_derivative()
    optimum.warn_of_borderline_limits()
    return lambda right: optimum.solve(right)[0]
