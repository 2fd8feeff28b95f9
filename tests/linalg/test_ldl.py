"""The factorisation against dense eigenvalues and residuals. Run as Python, every index is checked too."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from nlpbridge.linalg import ldl
from nlpbridge.linalg.ldl import Ldl


@pytest.fixture(params=["native", "python"])
def route(request, monkeypatch):
    monkeypatch.setattr(ldl, "INTERPRETED_UP_TO", -1 if request.param == "native" else 10**9)
    return request.param


def symmetric(rng, size, density):
    lower = np.tril(rng.normal(size=(size, size)) * (rng.random((size, size)) < density))
    return lower + np.tril(lower, -1).T


def indefinite(rng, size):
    return symmetric(rng, size, rng.choice([0.05, 0.2, 1.0])) + np.diag(rng.normal(size=size))


def zero_diagonal(rng, size):
    matrix = symmetric(rng, size, rng.choice([0.1, 0.5]))
    return matrix - np.diag(matrix.diagonal())


def saddle_point(rng, size):
    matrix, n = symmetric(rng, size, 0.15), (2 * size + 2) // 3
    matrix[n:, n:] = 0
    return matrix + np.diag((np.arange(size) < n) * 10.0 ** rng.integers(-3, 4, size))


def with_empty_rows(rng, size):
    kept = rng.random(size) < 0.7
    return indefinite(rng, size) * kept * kept[:, None]


def star(rng, size):
    """No leaf can be a pivot, so all are delayed into one front that outgrows its estimate."""
    matrix = np.diag(1e-9 * rng.choice([-1, 1], size))
    matrix[:, -2:] = rng.normal(size=(size, 2))[:, :size]
    return np.triu(matrix) + np.triu(matrix, 1).T


def triplets(matrix, rng):
    """Shuffled, from either triangle, each split in two, and with some explicit zeros."""
    rows, columns = np.nonzero(np.tril((matrix != 0) | (rng.random(matrix.shape) < 0.02)))
    rows, columns, values = np.tile(rows, 2), np.tile(columns, 2), np.outer([0.75, 0.25], matrix[rows, columns]).ravel()
    flipped, order = rng.random(rows.size) < 0.5, rng.permutation(rows.size)
    return np.where(flipped, columns, rows)[order], np.where(flipped, rows, columns)[order], values[order]


@pytest.mark.parametrize("kind", [indefinite, zero_diagonal, saddle_point, with_empty_rows, star])
@pytest.mark.parametrize("decades", [0, 8])
def test_inertia_and_residuals(kind, decades, route):
    for seed in range(150 if route == "native" else 6):
        rng = np.random.default_rng(seed)
        size = int(rng.integers(1, 130 if route == "native" else 40))
        matrix, units = kind(rng, size), 10.0 ** rng.uniform(-decades, decades, size)
        rows, columns, values = triplets(matrix * units * units[:, None], rng)
        factors = Ldl(size, rows, columns, matrix.diagonal() == 0 if seed % 2 else None)
        inertia = factors.factorise(values, rng.choice([0.01, 0.5, 0.9]))

        eigenvalues = np.linalg.eigvalsh(matrix)
        rounding = 1e-12 * np.abs(eigenvalues).max()
        assert inertia.positive >= np.sum(eigenvalues > rounding), seed
        assert inertia.negative >= np.sum(eigenvalues < -rounding), seed
        assert inertia.zero >= np.sum(~matrix.any(axis=0)) and sum(inertia) == size
        right = matrix @ rng.normal(size=(size, 2))
        solution = factors.solve(right * units[:, None]) * units[:, None]
        # The backward error is small in the units in which the pivots were chosen.
        scale = (factors.system.factors.scale * units)[:, None]
        allowed = 1e-11 * np.abs(scale * matrix * scale.T).max() * np.abs(solution / scale).max()
        assert np.abs(scale * (matrix @ solution - right)).max() <= allowed, seed
        if not decades:
            assert np.abs(matrix @ solution - right).max() <= 1e-9 * np.abs(solution).max(), seed


def test_an_exactly_singular_matrix(route):
    factors = Ldl(3, [0, 1, 1, 2], [0, 0, 1, 2])
    assert factors.factorise([1.0, 2.0, 4.0, -3.0]) == (1, 1, 1)
    assert factors.factorise([0.0] * 4) == (0, 0, 3)


def test_no_entries_and_no_rows(route):
    assert Ldl(3, [], []).factorise([]) == (0, 0, 3)
    empty = Ldl(0, [], [])
    assert empty.factorise([]) == (0, 0, 0) and empty.solve(np.zeros(0)).shape == (0,)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_an_error_and_leaves_no_trace(value, route):
    rng = np.random.default_rng(0)
    matrix = indefinite(rng, 12)
    rows, columns, values = triplets(matrix, rng)
    factors = Ldl(12, rows, columns)
    factors.factorise(values)
    factors.solve(np.full(12, value))
    for at in range(0, values.size, 5):
        with pytest.raises(FloatingPointError):
            factors.factorise(np.where(np.arange(values.size) == at, value, values))
    with pytest.raises(ValueError, match="not been factorised"):
        factors.solve(np.ones(12))
    factors.factorise(values)
    assert_allclose(matrix @ factors.solve(np.ones(12)), 1)


def test_fronts_grow_as_pivots_are_delayed():
    rng = np.random.default_rng(0)
    matrix = star(rng, 400)
    rows, columns = np.nonzero(np.tril(matrix))
    factors = Ldl(400, rows, columns)
    planned = factors.system.factors.panels_capacity
    assert factors.factorise(matrix[rows, columns], 0.5).negative == np.sum(np.linalg.eigvalsh(matrix) < 0)
    assert factors.system.factors.rows.max() > 200
    assert factors.system.factors.panels_capacity > 4 * planned


def test_a_grid_is_ordered_with_little_fill():
    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(150, 150))
    matrix = sparse.kronsum(line, line) - 0.01 * sparse.eye_array(150**2)
    lower = sparse.tril(matrix, format="coo")
    factors = Ldl(150**2, lower.row, lower.col)
    assert factors.multiplications < 150**4 / 2 / 6  # a band would take 150⁴ / 2
    modes = 2 - 2 * np.cos(np.arange(1, 151) * np.pi / 151)
    assert factors.factorise(lower.data).negative == np.sum(modes + modes[:, None] < 0.01)
    assert_allclose(matrix @ factors.solve(np.ones(150**2)), 1)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: Ldl(2, [0, 2], [0, 0]),
        lambda: Ldl(2, [0, -1], [0, 0]),
        lambda: Ldl(2, [0, 1], [0]),
        lambda: Ldl(2, [0.5], [0]),
        lambda: Ldl(2**31, [0], [0]),
        lambda: Ldl(2, [0], [0], [True]),
        lambda: Ldl(2, [0], [0]).factorise([1.0, 2.0]),
        lambda: Ldl(2, [0], [0]).factorise([1.0], np.nan),
        lambda: (factors := Ldl(2, [0], [0])).factorise([1.0]) and factors.solve(np.ones(3)),
    ],
)
def test_sizes_are_checked(misuse):
    with pytest.raises(ValueError):
        misuse()


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_running_out_of_memory_is_an_error():
    script = """
import resource, numpy as np
from nlpbridge.linalg.ldl import Ldl
n = 60_000
leaves = np.arange(n)
factors = Ldl(n + 1, np.r_[leaves, np.full(n, n)], np.r_[leaves, leaves])
factors.factorise(np.ones(2 * n))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
try:
    factors.factorise(np.r_[np.zeros(n), np.ones(n)])
except MemoryError:
    print(*factors.factorise(np.ones(2 * n)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["60000", "1", "0"]


def test_growing_leaves_no_trace_in_the_factors():
    rng = np.random.default_rng(0)
    matrix = np.zeros((120, 120))
    matrix[-3:] = rng.normal(size=(3, 120)) * 10.0 ** rng.uniform(-6, 6, 120)
    matrix += np.diag(10.0 ** rng.uniform(-9, -3, 120))
    rows, columns = np.nonzero(np.tril(matrix))
    factors, right, found = Ldl(120, rows, columns), rng.normal(size=120), []
    capacity = factors.system.factors.panels_capacity
    for _ in range(2):
        factors.factorise(matrix[rows, columns], 0.5)
        found.append((factors.solve(right).tolist(), factors.system.factors.scale.tolist()))
    assert factors.system.factors.panels_capacity > capacity and found[0] == found[1]
