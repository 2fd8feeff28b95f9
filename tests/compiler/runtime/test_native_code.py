"""Native sparse products are right, and native code is given no index or length unchecked."""

import numpy as np
import pytest
import scipy.sparse as sp

import nlpbridge as nb
from nlpbridge.compiler.runtime import spmv
from nlpbridge.compiler.runtime.periodic_rows import periodic_product
from nlpbridge.compiler.runtime.spmv import Sources, assemble, csr_product
from nlpbridge.jit.plans import CallPlan
from tests.compiler.checks import assert_close


def mixed_matrix(rng, width):
    """Irregular rows, rows with one factor, and repeating ones with a blemish here and there."""
    parts = [sp.random_array((3000, width), density=3 / width, rng=rng)]
    parts.append(-2.0 * sp.random_array((3000, width), density=2 / width, rng=rng).astype(bool))
    for period in rng.integers(1, 40, 6):
        block = sp.random_array((period, 3), density=0.6, rng=rng)
        repeated = sp.kron(sp.eye_array(rng.integers(20, 200), width // 3), block).tocsr()
        repeated.data[rng.integers(repeated.nnz, size=2)] += 1
        parts += [repeated, sp.csr_array((rng.integers(1, 80), width))]
    return sp.vstack(parts, format="csr")


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_assembly_is_a_sparse_product(seed, adds, monkeypatch):
    monkeypatch.setattr(spmv, "LARGE", 10**9 if seed == 0 else 0)
    rng = np.random.default_rng(seed)
    matrix, values = mixed_matrix(rng, 600), rng.random(600)
    out = np.ones(matrix.shape[0])
    CallPlan([csr_product(None, matrix, values, adds)]).run(out)
    assert_close(out, matrix @ values + adds)
    assert periodic_product(None, matrix, values, adds)[1].any()


@pytest.mark.parametrize(("target", "place"), [(3, 0), (-1, 0), (0, 4), (0, -1)])
def test_an_index_outside_its_array_is_refused_when_a_plan_is_built(target, place):
    with pytest.raises(IndexError):
        assemble(None, 3, np.array([target]), np.ones(1), np.array([place]), Sources(np.zeros(4)))


@pytest.mark.parametrize("wrong", [np.ones(2), np.ones(4), np.ones((3, 1)), np.ones(3, complex), 1.0, None])
def test_a_vector_of_another_length_or_kind_is_refused(wrong):
    problem, right = nb.Problem(lambda x: x.prod(), [1, 2, 3], constraints=nb.Constraint(lambda x: x**3, 0)), np.ones(3)
    for call in (problem.objective, problem.gradient, problem.constraints, problem.jacobian):
        with pytest.raises(ValueError, match="length 3"):
            call(wrong)
    for call in (lambda: problem.hessian(right, wrong, 1.0), lambda: problem.hessian_vector(right, wrong)):
        with pytest.raises(ValueError, match="length 3"):
            call()


@pytest.mark.parametrize(
    "x", [np.arange(1, 4), np.arange(1.0, 4.0).astype(">f8"), np.array([1.0, 9, 2, 9, 3])[::2], np.float32([1, 2, 3])]
)
def test_any_real_vector_is_read_rightly(x):
    assert nb.Problem(lambda x: x.prod(), [1, 1, 1]).gradient(x).tolist() == [6, 3, 2]
