"""Reused pivots, against dense eigenvalues and residuals."""

import ctypes

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nlpbridge.jit.routines import for_python
from nlpbridge.linalg import front, multifrontal, sequence
from nlpbridge.linalg.ldl import Ldl, sequence_routines
from nlpbridge.linalg.replay import POOR, replay, substitute_replayed
from nlpbridge.linalg.schedule import make_schedule
from tests.linalg.test_ldl import indefinite, saddle_point, star, triplets, zero_diagonal

KINDS = [indefinite, zero_diagonal, saddle_point, star]


def call(routine, ldl, vector, *numbers):
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2, *[ctypes.c_double] * len(numbers))
    return signature(sequence_routines()[routine])(ldl.sequence_table.address, vector.ctypes.data, *numbers)


def factorise(ldl, values, threshold=0.01):
    while (status := call(sequence.factorise, ldl, values, threshold)) > multifrontal.NOT_FINITE:
        ldl.grow(status)
    return status


def solve(ldl, right):
    solution = right.copy()
    call(sequence.substitute, ldl, solution)
    return solution


def dense(ldl, values):
    matrix = np.zeros((ldl.size, ldl.size))
    np.add.at(matrix, (ldl.rows, ldl.columns), values)
    return matrix + matrix.T - np.diag(matrix.diagonal())


def drifting(kind, seed, largest):
    """A pattern, and values that change a little each time."""
    rng = np.random.default_rng(seed)
    size = int(rng.integers(2, largest))
    rows, columns, values = triplets(kind(rng, size), rng)
    return Ldl(size, rows, columns), values * np.exp(0.2 * rng.normal(size=(8, values.size)).cumsum(0))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("decades", [0, 8])
def test_inertia_and_residuals_along_a_sequence(kind, decades):
    replays = 0
    for seed in range(60):
        (ldl, steps), rng = drifting(kind, seed, 60), np.random.default_rng(seed)
        units = 10.0 ** rng.uniform(-decades, decades, ldl.size)
        ldl.begin_sequence()
        for values in steps:
            assert factorise(ldl, values * units[ldl.rows] * units[ldl.columns]) == multifrontal.DONE
            matrix = dense(ldl, values)
            eigenvalues = np.linalg.eigvalsh(matrix)
            if np.abs(eigenvalues).min() > 1e-11 * np.abs(eigenvalues).max():
                negative, zero = ldl.system.factors.tallies[[front.NEGATIVE, front.ZERO]]
                assert (negative, zero) == (np.sum(eigenvalues < 0), 0), seed
            if np.abs(eigenvalues).min() > 1e-6 * np.abs(eigenvalues).max():
                right = rng.normal(size=ldl.size)
                solution = units * solve(ldl, units * right)
                solution += units * solve(ldl, units * (right - matrix @ solution))  # as both callers do
                assert np.abs(matrix @ solution - right).max() <= 1e-9 * np.abs(solution).max(), seed
        replays += ldl.sequence.counts[sequence.REPLAYS]
    assert replays > 20


@pytest.mark.parametrize("kind", KINDS[:3])
def test_run_as_python_every_index_is_in_range(kind):
    solved = 0
    for seed in range(25):
        ldl, (values, *_) = drifting(kind, seed, 30)
        ldl.factorise(values)
        system, _, plan, _, scratch, factors = map(for_python, ldl.sequence[:6])
        matrix, x = dense(ldl, values), np.ones(ldl.size)
        if make_schedule(system, plan, scratch) and np.linalg.cond(matrix) < 1e5:
            negative = replay(plan, factors, ldl.size, values.size, memoryview(values), 1e-11)
            assert negative == np.sum(np.linalg.eigvalsh(matrix) < 0) != POOR
            substitute_replayed(plan, factors, ldl.size, memoryview(x))
            assert_allclose(matrix @ x, 1, rtol=1e-8)
            solved += 1
    assert solved


def replaying():
    """A dense 3 × 3 matrix whose pivots are its diagonal, in some order."""
    ldl = Ldl(3, *np.tril_indices(3))
    ldl.begin_sequence()
    for _ in range(3):
        factorise(ldl, np.array([4.0, 1, 5, 1, 1, 6]))
    assert ldl.sequence.counts[sequence.REPLAYS] == 1
    return ldl


@pytest.mark.parametrize("diagonal", [0.0, 1e-18])
def test_a_poor_pivot_leads_to_a_fresh_search(diagonal):
    ldl, values = replaying(), np.array([diagonal, 1, diagonal, 2, 3, diagonal])
    assert factorise(ldl, values) == multifrontal.DONE
    assert ldl.sequence.counts[sequence.REPLAYS] == 1 and ldl.system.factors.tallies[front.NEGATIVE] == 2
    assert_allclose(dense(ldl, values) @ solve(ldl, np.ones(3)), 1)


def test_a_higher_threshold_leads_to_a_fresh_search():
    ldl = replaying()
    factorise(ldl, np.array([4.0, 1, 5, 1, 1, 6]), threshold=0.1)
    assert ldl.sequence.counts[[sequence.SEARCHES, sequence.REPLAYS]].tolist() == [3, 1]


def test_a_matrix_that_becomes_singular_is_reported():
    ldl = replaying()
    assert factorise(ldl, np.ones(6)) == multifrontal.DONE
    assert ldl.system.factors.tallies[front.ZERO] == 2


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("at", range(6))
def test_a_value_that_is_not_finite_is_reported(value, at):
    values = np.where(np.arange(6) == at, value, [4.0, 1, 5, 1, 1, 6])
    assert factorise(replaying(), values) == multifrontal.NOT_FINITE


def test_a_sequence_does_not_depend_on_earlier_ones():
    def solutions(ldl, steps):
        ldl.begin_sequence()
        return [(factorise(ldl, values), solve(ldl, np.ones(ldl.size)))[1] for values in steps]

    for seed in range(20):
        ldl, steps = drifting(saddle_point, seed, 60)
        solutions(ldl, np.random.default_rng(seed).permuted(steps, axis=1))
        assert_array_equal(solutions(ldl, steps), solutions(ldl.clone(), steps))
