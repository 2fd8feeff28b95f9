"""Linear algebra on large, full matrices in a dense stage: its derivatives, patterns, failures and factorisations."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import linalg
from torch.distributions import MultivariateNormal

import nlpbridge as nb
from nlpbridge.compiler.ir.graph import Kind, toposort
from nlpbridge.compiler.ir.matrices import systems
from nlpbridge.compiler.stages.dense import sparsity
from nlpbridge.diagnostics.inspection import first_nonfinite
from tests.compiler.capture.checks import assert_true_derivatives, constrained
from tests.compiler.capture.test_linear_algebra import CASES, few, general, lopsided, mirrored, spread
from tests.compiler.checks import assert_close, assert_matches_autograd, check, problem_of, random, taking

N = 33


def kinds_of(problem):
    return {node.kind for node in toposort(problem._instance.model.capture.recording.results.values())}


@pytest.mark.parametrize("route", ["staged", "swept"])
@pytest.mark.parametrize("name", CASES)
def test_each_operation(name, route, monkeypatch):
    monkeypatch.setattr(systems, "MOST_FOR_MANY_SIDES", 0)
    problem = check(lambda x: CASES[name](x, 9), *random(2, 4), route=route, tolerance=1e-8)
    assert name == "lu" or Kind.OPAQUE not in kinds_of(problem)


OF_A_MATRIX = {
    "solve": lambda a: linalg.solve(a.mT, a[..., :2].sin()),
    "inverse": lambda a: linalg.inv(a.mT)[..., 1],
    "determinants": lambda a: linalg.det(a / 2) * torch.logdet(a.mT),
    "factor": lambda a: linalg.cholesky(mirrored(a))[..., -2, :],
    "cholesky solve": lambda a: torch.cholesky_solve(a[..., :1], linalg.cholesky(mirrored(a, True), upper=True), True),
}


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_each_entry_a_variable_and_a_batch_in_blocks(name):
    problem = check(OF_A_MATRIX[name], lopsided(random(4), 9, 2), route="staged", tolerance=1e-8)
    (rows, cols), (left, right) = problem.jacobianstructure(), problem.hessianstructure()
    assert (rows // (problem.m // 2) == cols // 81).all() and (left // 81 == right // 81).all()


@pytest.mark.parametrize("name", OF_A_MATRIX)
def test_a_pattern_found_backwards(name, monkeypatch):
    rows, x = OF_A_MATRIX[name], lopsided(random(4), 9, 2)
    with taking("swept"):
        forwards = problem_of(rows, x).jacobianstructure()
        monkeypatch.setattr(sparsity, "MAX_COLUMNS", 0)
        problem = problem_of(rows, x)
        assert set(zip(*problem.jacobianstructure(), strict=True)) == set(zip(*forwards, strict=True))


@pytest.mark.parametrize("route", ["staged", "swept"])
@pytest.mark.parametrize("upper", [False, True])
def test_a_triangle_that_is_not_read_has_no_derivative(upper, route):
    def rows(x):
        matrix, right = lopsided(x, 9), spread(x, 9, 1)
        factor = linalg.cholesky(matrix, upper=upper)
        by_triangles = linalg.solve_triangular(matrix, right, upper=upper), torch.cholesky_solve(right, matrix, upper)
        of_factor = linalg.solve_triangular(factor, right, upper=not upper), torch.cholesky_inverse(factor, not upper)
        return few(factor, torch.cholesky_solve(right, factor, upper), *by_triangles, *of_factor)

    with taking(route):
        assert_true_derivatives(constrained(rows), rows)


def test_the_pattern_of_a_factor_has_one_triangle():
    problem = problem_of(lambda a: linalg.cholesky(a)[-1, -1], lopsided(random(4), N))
    assert set(problem.jacobianstructure()[1]) == set(np.flatnonzero(np.tri(N)))


def test_right_sides_of_a_fixed_matrix_stay_independent(monkeypatch):
    monkeypatch.setattr(systems, "MOST_FOR_MANY_SIDES", 0)
    matrix = general(random(4), N)
    problem = check(lambda x: linalg.solve(matrix, (random(N, 2) @ x).sin()).square().sum(0), random(2, 7))
    assert (len(problem.jacobianstructure()[0]), len(problem.hessianstructure()[0])) == (7 * 2, 7 * 3)


def test_the_factor_of_a_wide_band():
    def rows(x):
        return linalg.cholesky(mirrored(lopsided(x, 200).triu(-24))).diagonal().log().sum()

    assert Kind.CHOLESKY in kinds_of(check(rows, random(3)))


def covariance(t, n, *batch):
    places = random(*batch, n, 1).to(t.device)
    return t[0].exp() * (-(places - places.mT).square() * t[1].exp()).exp() + t[2].cosh() * torch.eye(n).to(t)


def by_cholesky(k, y):
    factor = linalg.cholesky(k)
    halfway = linalg.solve_triangular(factor, y[..., None], upper=False)
    return few(halfway.cpu(), torch.cholesky_solve(y[..., None], factor).cpu(), factor.diagonal(0, -2, -1).log().cpu())


def by_lu(k, y):
    solved = linalg.solve(k, y), linalg.solve(k.mT, y.cos()), linalg.lu_solve(*linalg.lu_factor(k), y[..., None])
    return few(*(part.cpu() for part in (*solved, linalg.inv(k), k.logdet(), linalg.slogdet(k.mT)[1], k.det().log())))


LIKELIHOODS = {
    "cholesky": by_cholesky,
    "density": lambda k, y: MultivariateNormal(torch.zeros_like(y), k).log_prob(y) / 100,
    "lu": by_lu,
}


@pytest.mark.parametrize("shape", [(40,), (2, 40), (200,)])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_one_factorisation_serves_a_point(name, shape, monkeypatch):
    def rows(t):
        return LIKELIHOODS[name](covariance(t, *shape[::-1]), random(*shape)) / 10

    problem, calls = check(rows, random(3) / 3), Counter()
    for call in ("cholesky_ex", "lu_factor_ex", "svd"):
        own = getattr(linalg, call)
        monkeypatch.setattr(linalg, call, lambda *a, call=call, own=own, **k: calls.update([call]) or own(*a, **k))
    x, weights = problem.x0 + 0.1, np.ones(problem.m)
    problem.objective(x), problem.gradient(x), problem.constraints(x), problem.jacobian(x)
    problem.hessian(x, weights, 1.0), problem.hessian_vector(x, x, weights, 1.0)
    assert calls == {"lu_factor_ex" if name == "lu" else "cholesky_ex": 1}
    assert Kind.OPAQUE not in kinds_of(problem)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_matrix_without_factors_gives_nan(name):
    problem = problem_of(lambda t: LIKELIHOODS[name](t[0] * covariance(t, 40), random(40)), [1.0, 0.0, 0.0])
    for x in ([0.0, 0.0, 0.0], [1.0, np.nan, 0.0]):
        assert np.isnan(problem.constraints(x)).all()
        assert len(problem.jacobian(x)) and len(problem.hessian(x, np.ones(problem.m), 1.0))
    assert np.isfinite(problem.jacobian(problem.x0)).all()


def test_a_failure_in_an_ignored_matrix_is_kept_out():
    def rows(x):
        matrices = x[:, None, None] * covariance(x.new_zeros(3), 40)
        factor, info = linalg.cholesky_ex(matrices)
        solved = torch.cholesky_solve(random(40, 1), factor)[:, 0, 0] + factor[:, 3, 1]
        return torch.where(info == 0, solved + linalg.slogdet(matrices)[1], 0.0)

    problem, x = nb.Problem(lambda x: rows(x).sum(), [1.0, 2.0]), torch.tensor([1.5]).double()
    assert_close(problem.gradient([0.0, 1.5]), [0, torch.autograd.functional.jacobian(rows, x).item()])
    expected = torch.autograd.functional.hessian(lambda x: rows(x).sum(), x).item()
    assert_close(problem.hessian_matrix([0.0, 1.5], np.zeros(0)).toarray(), np.diag([0, expected]))


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_after_a_layer_that_runs_on_pytorchs_kernel(name):
    def rows(t):
        return LIKELIHOODS[name](torch.nn.functional.gelu(covariance(t, 40) / 9) + torch.eye(40), random(40)) / 10

    check(rows, *random(2, 3) / 3)


def test_a_nan_is_traced_to_the_factorisation():
    problem = nb.Problem(lambda t: linalg.cholesky(t * covariance(t.new_zeros(3), N)).log1p().sum(), 1.0)
    (found,) = first_nonfinite(problem._instance.model.capture, np.array([-1.0]), [])
    assert found.operation == "cholesky"


def test_the_most_likely_scale_of_a_covariance():
    """It is yᵀ K⁻¹ y / n."""
    shape, y = covariance(torch.zeros(3).double(), 60), random(60, seed=1)
    result = nb.Problem(lambda s: -MultivariateNormal(0 * y, s * shape).log_prob(y), 5.0, lower=0.01).solve()
    assert result.success
    assert_close(result.x, y @ linalg.solve(shape, y) / 60, 1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(3,), (2, 6), (110,)])
@pytest.mark.parametrize("name", LIKELIHOODS)
def test_on_a_gpu(device, name, shape):
    def rows(t, device="cpu"):
        return LIKELIHOODS[name](covariance(t.to(device), *shape[::-1]), random(*shape).to(device)).cpu() / 10

    problem = problem_of(lambda t: rows(t, device), random(3) / 3, engine="compiled")
    assert_matches_autograd(problem, rows, random(3, seed=1) / 3)
    assert shape == (3,) or Kind.OPAQUE not in kinds_of(problem)


def test_a_fixed_point_keeps_a_batch_of_matrices_apart():
    mixing = random(10, 10) / 9

    def step(z, x):
        return x + 0.1 * linalg.det(torch.eye(10) + mixing * z.sin()[:, None, None])

    rows = nb.Constraint(lambda x: nb.fixed_point(step, torch.zeros_like(x), x), lower=0)
    assert len(nb.Problem(None, random(6), constraints=rows).jacobianstructure()[0]) == 6
