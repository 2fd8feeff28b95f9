"""Solves, inverses, determinants and Cholesky factors on each of their routes, against autograd."""

import math

import numpy as np
import pytest
import torch
from torch import linalg

import nlpbridge as nb
from nlpbridge.compiler.stages.linear import factors
from tests.compiler.capture.test_lookups import as_constraint
from tests.compiler.checks import assert_close, check, random


def spread(x, *shape, seed=0):
    return (x[torch.arange(np.prod(shape)).view(shape) % len(x)] * random(*shape, seed=seed) + 0.3).sin()


def general(x, n, *batch):
    """Not symmetric, with zeros on the diagonal, so that it needs pivots."""
    return (spread(x, *batch, n, n) / n + 2 * torch.eye(n).roll(1, 0)) * (1 - torch.eye(n))


def banded(x, n):
    return (3 + spread(x, n)).diag() + spread(x, n - 1, seed=1).diag(-1) + 0.5 * spread(x, n - 2, seed=2).diag(2)


def lopsided(x, n, *batch):
    """Positive definite by either triangle."""
    return spread(x, *batch, n, n) / n + 2 * torch.eye(n)


def mirrored(a, upper=False):
    """Autograd takes Cholesky's argument to be symmetric, and its factor to be triangular."""
    return a.triu() + a.triu(1).mT if upper else a.tril() + a.tril(-1).mT


def few(*parts):
    """Each part, in two combinations of all its entries."""
    return torch.cat([(part.reshape(-1) * random(2, part.numel(), seed=7)).sum(1) for part in parts])


CASES = {
    "solve": lambda x, n: few(linalg.solve(general(x, n, 2), spread(x, 2, n)), linalg.solve(general(x, n), random(n))),
    "broadcast": lambda x, n: few(
        linalg.solve(general(x, n), spread(x, 2, n, 2)),
        linalg.solve(general(x, n, 2, 1), spread(x, 2, 2, n), left=False),
    ),
    "constant matrix": lambda x, n: few(linalg.solve(general(random(4), n), spread(x, n, 2))),
    "lu": lambda x, n: few(
        linalg.lu_solve(*linalg.lu_factor(general(x, n, 2)), spread(x, 2, n, 2), adjoint=True),
        linalg.lu_solve(*linalg.lu_factor(general(x, n)), spread(x, 1, n), left=False),
        linalg.lu_solve(*linalg.lu_factor(general(random(4), n)), spread(x, n, 1)),
    ),
    "inverse": lambda x, n: few(linalg.inv(general(x, n, 2))),
    "determinants": lambda x, n: few(*linalg.slogdet(general(x, n, 2)), linalg.det(general(x, n) / 2)),
    "cholesky": lambda x, n: few(
        linalg.cholesky(mirrored(lopsided(x, n, 2))),
        torch.cholesky_solve(spread(x, n, 2), linalg.cholesky(mirrored(lopsided(x, n)), upper=True), upper=True),
    ),
    "triangles": lambda x, n: few(
        linalg.solve_triangular(lopsided(x, n), spread(x, 2, n, 1), upper=True),
        linalg.solve_triangular(lopsided(x, n, 2), spread(x, 1, n), upper=False, left=False, unitriangular=True),
        torch.cholesky_inverse(lopsided(x, n).tril()),
    ),
}
BANDED = {
    "solve": lambda x, n: few(linalg.solve(banded(x, n).flip(0), spread(x, n))),
    "nested": lambda x, n: few(linalg.solve(banded(linalg.solve(banded(x, n), random(n))[:5], n), spread(x, n))),
    "inverse times": lambda x, n: few(linalg.inv(banded(x, n)) @ spread(x, n), random(n) @ linalg.inv(banded(x, n))),
    "logdet": lambda x, n: few(*linalg.slogdet(banded(x, n).roll(1, 0))),
    "cholesky solve": lambda x, n: few(torch.cholesky_solve(spread(x, n, 1), linalg.cholesky(mirrored(banded(x, n))))),
    "density": lambda x, n: torch.distributions.MultivariateNormal(spread(x, n), mirrored(banded(x, n))).log_prob(
        random(n)
    ),
    "between networks": lambda x, n: few(
        linalg.solve(banded((spread(x, 130) @ random(130, 130)).tanh(), n), spread(x, 130)[:n]) @ random(n, 500)
    ),
}


@pytest.mark.parametrize("n", [5, 9])
@pytest.mark.parametrize("name", CASES)
def test_full_matrices(name, n):
    problem = check(lambda x: CASES[name](x, n), *random(2, 4), tolerance=1e-8)
    assert n > 8 or not problem._model.engine.program.stages


@pytest.mark.filterwarnings("ignore:torch.triangular_solve is deprecated")
def test_the_older_triangular_solve_keeps_its_columns_apart():
    problem = check(lambda x: torch.triangular_solve(x, lopsided(random(4), 9), transpose=True)[0], random(9, 2))
    assert len(problem.jacobianstructure()[0]) == 2 * 45


@pytest.mark.parametrize("name", ["broadcast", "determinants"])
def test_inside_a_dense_stage(name):
    check(lambda x: CASES[name](x, 9), random(4), route="device", tolerance=1e-8)


@pytest.mark.parametrize("upper", [False, True])
def test_a_factor_or_an_inverse_that_only_serves_a_solve_is_not_computed(upper):
    def rows(x):
        matrix, right = mirrored(banded(x, 12)), spread(x, 12, 1)
        factor = linalg.cholesky(matrix, upper=upper)
        return torch.cholesky_solve(right, factor, upper) * (torch.cholesky_inverse(factor, upper) @ right.cos())

    program = check(rows, random(4))._model.engine.program
    assert "sqrt" not in str([each.terms for each in program.element_sets])
    assert {getattr(stage.region.outputs[0].data, "width", 1) for stage in program.stages} == {1}


@pytest.mark.parametrize("name", BANDED)
def test_banded_matrices_by_sparse_factors(name, monkeypatch):
    monkeypatch.setattr(factors, "FEWEST_SPARSE_ROWS", 0)
    monkeypatch.setattr(factors, "SPARSE_SHARE", 1.0)
    check(lambda x: BANDED[name](x, 36), *random(2, 4), tolerance=1e-8)


N, BAR = 40, torch.tensor([[1.0, -1], [-1, 1]], dtype=torch.float64)
ENDS = torch.stack([torch.arange(N), torch.arange(N) + 1], 1)
INCIDENCE = torch.eye(N + 1, dtype=torch.float64).diff(dim=0)
PADDED = INCIDENCE[:, :, None] * INCIDENCE[:, None]


def by_blocks(k):
    matrix = k.new_zeros(N + 1, N + 1)
    for e in range(N):
        matrix[e : e + 2, e : e + 2] += k[e] * BAR
    return matrix


def by_indices(k):
    matrix = k.new_zeros(N + 1, N + 1)
    for e, ends in enumerate(ENDS):
        matrix[ends[:, None], ends] += k[e] * BAR
    return matrix


ASSEMBLIES = {
    "blocks": by_blocks,
    "indices": by_indices,
    "scatter": lambda k: k.new_zeros(N + 1, N + 1).index_put(
        (ENDS[:, :, None], ENDS[:, None]), k[:, None, None] * BAR, True
    ),
    "whole matrices": lambda k: sum(k[e] * PADDED[e] for e in range(N)),
    "sum": lambda k: (k[:, None, None] * PADDED).sum(0),
    "einsum": lambda k: torch.einsum("e,eij->ij", k, PADDED),
    "incidence": lambda k: (INCIDENCE.T @ k.diag() @ INCIDENCE * k[0] / k[0]).masked_fill(
        torch.eye(N + 1).flip(0).triu(9) > 0, 0
    ),
}


@pytest.mark.parametrize("name", ASSEMBLIES)
def test_only_the_assembled_entries_reach_one_factorisation(name, monkeypatch):
    """Springs in series: the end moves by the sum of 1 / k."""

    def objective(x):
        return linalg.solve(ASSEMBLIES[name](x**2)[1:, 1:], torch.eye(N, dtype=x.dtype)[-1])[-1]

    problem, x, calls = nb.Problem(objective, torch.ones(N)), np.linspace(1, 2, N), []
    assert {len(stage.region.outputs[0].data.system.rows) for stage in problem._model.engine.program.stages} == {
        3 * N - 2
    }
    monkeypatch.setattr(linalg, "lu_factor_ex", lambda a, own=linalg.lu_factor_ex: calls.append(1) or own(a))
    assert_close(problem.objective(x), (x**-2).sum())
    assert_close(problem.gradient(x), -2 * x**-3)
    assert_close(problem.hessian_matrix(x, np.zeros(0)).toarray(), np.diag(6 * x**-4))
    assert len(calls) == 1


def test_a_long_batch_of_small_matrices_goes_to_lapack():
    def rows(x):
        return few(linalg.solve(general(x, 7, 90), spread(x, 90, 7)), linalg.det(general(x, 7, 90) / 2))

    stages = check(rows, random(4))._model.engine.program.stages
    assert {"opaque solve", "det"} <= {node.operation for stage in stages for node in stage.region.nodes}


def test_independent_systems_keep_their_pattern_in_blocks():
    def batched(x):
        return linalg.solve(torch.stack([general(row, 9) for row in x]), random(3, 9))

    def joined(x):
        return linalg.solve(torch.block_diag(*(general(row, 9) for row in x)), random(27))

    for rows in (batched, joined):
        problem = check(rows, random(3, 2))
        assert (len(problem.jacobianstructure()[0]), len(problem.hessianstructure()[0])) == (54, 9)


def test_a_constant_matrix_gives_linear_rows_and_a_param_is_factorised_anew():
    matrix = general(random(4), 12)
    assert as_constraint(lambda x: linalg.solve_ex(matrix, x).result, random(12))._model.engine.linear_rows().all()
    problem = nb.Problem(lambda x, p: (linalg.solve(p["a"], x) - 1).square().sum(), random(12), params={"a": matrix})
    for given in (matrix, matrix.T):
        assert_close(problem.solve(params={"a": given}).x, given.sum(1), 1e-6)


@pytest.mark.parametrize("n", [6, 12, 160])
def test_a_failed_factorisation_gives_nan_and_pytorchs_info(n):
    def matrix(x):
        return torch.cat([x, torch.ones(n - 3)]).diag()

    def infos(x):
        return x[0] * torch.stack([linalg.cholesky_ex(matrix(x)).info, linalg.solve_ex(matrix(x), random(n)).info])

    assert_close(as_constraint(infos, [1.0, 1.0, 1.0]).constraints([1.0, -1.0, 0.0]), [2, 3])
    for rows in (lambda x: linalg.solve(matrix(x), random(n)), lambda x: linalg.cholesky(matrix(x)).diagonal()):
        assert np.isnan(as_constraint(rows, [1.0, 1.0, 1.0]).constraints([1.0, 1.0, 0.0])).all()


@pytest.mark.parametrize("n", [5, 9, 90])
@pytest.mark.parametrize("missing", [0, 1, 2, 3])
def test_a_determinant_at_a_singular_matrix(n, missing):
    """That of M (diag(d) + t₀ T₀ + t₁ T₁) is det M times a polynomial, here with T₁ off the diagonal."""
    mixing = random(n, n) * torch.logspace(-6, 6, n, dtype=torch.float64)[:, None]
    mixing /= linalg.det(mixing).abs() ** (1 / n)
    diagonal, across = (torch.arange(n) >= missing).double(), torch.zeros(n, n, dtype=torch.float64)
    across[0, 1] = across[1, 0] = 1

    def polynomial(t):
        d = diagonal + t[0]
        return linalg.det(mixing) * (d[0] * d[1] - t[1] ** 2) * math.prod(d[2:])

    problem, at = (
        nb.Problem(lambda t: linalg.det(mixing @ ((diagonal + t[0]).diag() + t[1] * across)), [1.0, 0.5]),
        torch.zeros(2).double(),
    )
    noise = 1e-10  # of a singular value decomposition with up to 90 rows
    assert_close(problem.gradient(at.numpy()), torch.autograd.functional.jacobian(polynomial, at), noise=noise)
    hessian = torch.autograd.functional.hessian(polynomial, at)
    assert_close(problem.hessian_matrix(at.numpy(), np.zeros(0)).toarray(), hessian, noise=noise)
    assert_close(problem.hessian_vector(at.numpy(), np.ones(2), np.zeros(0)), hessian.sum(1), noise=noise)


def test_the_stiffest_bar_for_its_volume():
    """Under an even load each spring's best stiffness is in proportion to the force in it."""
    volume, forces = nb.Constraint(lambda k: k.sum(), upper=N), np.arange(N, 0, -1)
    problem = nb.Problem(
        lambda k: linalg.solve(by_blocks(k)[1:, 1:], torch.ones(N)).sum(), torch.ones(N), lower=0.01, constraints=volume
    )
    result = problem.solve()
    assert result.success and "non-smooth" not in [finding.kind for finding in problem.check().findings]
    assert_close(result.x, N * forces / forces.sum(), 1e-4)
