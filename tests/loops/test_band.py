"""The band factorisation, against LAPACK."""

import numpy as np
import pytest

from nlpbridge.loops import band


def factorised(matrix, reach, units):
    found = band.new_band(len(matrix), reach)
    band.clear(found)
    for row, column in zip(*matrix.nonzero(), strict=True):
        band.add(found, row, column, matrix[row, column], units[column])
    return found if band.factorise(found) else None


@pytest.mark.parametrize("seed", range(12))
def test_solves_in_any_units(seed):
    rng = np.random.default_rng(seed)
    size, reach = 12, [0, 1, 3, 11][seed % 4]
    gaps = np.abs(np.arange(size)[:, None] - np.arange(size))
    matrix = rng.normal(size=(size, size)) * (gaps <= reach) * ((gaps < 2) | (rng.random((size, size)) < 0.6))
    matrix[np.diag_indices(size)] *= 1e-14 if reach else 1  # which makes it pivot
    rows, units = 10.0 ** rng.integers(-20, 20, (2, size))
    found, sides = factorised(rows[:, None] * matrix / units, reach, units), rng.normal(size=(size, 2))
    solution, transposed = (rows[:, None] * sides).ravel(), sides[:, 0] / units
    band.solve(found, solution, 2)
    band.solve_transposed(found, transposed)
    np.testing.assert_allclose(solution.reshape(size, 2) / units[:, None], np.linalg.solve(matrix, sides), rtol=1e-8)
    np.testing.assert_allclose(transposed * rows, np.linalg.solve(matrix.T, sides[:, 0]), rtol=1e-8)


@pytest.mark.parametrize("corner", [4.0, np.nan])
def test_a_singular_or_undefined_matrix_is_reported(corner):
    assert factorised(np.array([[1, 2], [2, corner]]), 1, np.ones(2)) is None
