"""A fit's standard errors against the textbook's formulas, by both routes."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import null_space

import nlpbridge as nb
from nlpbridge.sensitivity import fit_covariance

RNG = np.random.default_rng(0)
A, B = torch.tensor(RNG.normal(size=(15, 4))), torch.tensor(RNG.normal(size=15))


@pytest.fixture(params=["svd", "sparse"])
def route(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(fit_covariance, "MOST_DENSE_ENTRIES", 0)
    return request.param


def textbook(result, normals, jacobian=A):
    basis = null_space(np.array(normals, float)) if len(normals) else np.eye(4)
    reduced = jacobian.numpy() @ basis
    return basis @ np.linalg.inv(reduced.T @ reduced) @ basis.T * 2 * result.fun / (15 - basis.shape[1])


def test_bounds_count_only_where_they_are_active(route):
    problem = nb.LeastSquares(lambda x: A @ x - B, torch.zeros(4), lower=-10)
    result = problem.solve()
    assert_allclose(result.covariance(), textbook(result, []))
    for upper in (None, [None, 2, None, None]):
        result = problem.solve(lower=[None, 2, None, None], upper=upper)
        assert_allclose(result.covariance(), textbook(result, [[0, 1, 0, 0]]), atol=1e-15)
    assert not problem.solve(lower=1, upper=1).standard_errors().any()


@pytest.mark.parametrize("copies", [1, 3])
def test_constraints_add_degrees_of_freedom_once_and_no_curvature(route, copies):
    constraints = {
        "sphere": nb.Constraint(
            lambda x: x.square().sum() * torch.arange(1, copies + 1) - torch.arange(1, copies + 1), equals=0
        ),
        "slack": nb.Constraint(torch.sum, upper=50),
        "pressed": nb.Constraint(lambda x: x[0] - x[1], lower=1),
    }
    result = nb.LeastSquares(lambda x: A @ x - B, [0.6, -0.6, 0.3, 0.3], constraints=constraints).solve("SLSQP")
    assert result.multipliers["pressed"] < -0.1
    assert_allclose(result.covariance(), textbook(result, [result.x.tolist(), [1, -1, 0, 0]]), atol=1e-6)


def test_a_variable_that_only_a_constraint_determines(route):
    tied = nb.Constraint(lambda v: 1e-9 * v["total"] - v["x"].sum(), equals=0)
    start = {"x": torch.ones(4), "total": 4e9}
    result = nb.LeastSquares(lambda v: A @ v["x"] - B, start, constraints=tied).solve("SLSQP")
    assert result.standard_errors()["total"].item() == pytest.approx(1e9 * textbook(result, []).sum() ** 0.5, rel=1e-5)


def test_large_residuals_on_which_gauss_newton_steps_diverge(route):
    result = nb.LeastSquares(lambda x: [x + 1, -3 * x**2 + x - 1], 0.5, lower=-5).solve()
    assert result.standard_errors().item() == pytest.approx(1, rel=1e-6)


def test_a_jacobian_too_ill_conditioned_to_be_squared():
    times = torch.linspace(1, 2, 30, dtype=torch.float64)
    powers, data = times[:, None] ** torch.arange(9), times.sin() + 0.01 * (50 * times).cos()
    result = nb.LeastSquares(lambda x: powers @ x - data, torch.ones(9)).solve()
    inverse = np.linalg.inv(np.linalg.qr(powers.numpy(), mode="r"))
    assert np.linalg.cond(powers) > 1e9
    assert_allclose(result.standard_errors(), np.linalg.norm(inverse, axis=1) * (2 * result.fun / 21) ** 0.5, rtol=1e-5)


def test_what_has_no_standard_errors(route):
    result = nb.LeastSquares(lambda v: v["a"] * v["b"] * A[:, 0] + v["c"] - B, {"a": 1.0, "b": 1.0, "c": 0.0}).solve()
    with pytest.raises(nb.ModelError, match="do not determine " + ("a, b\\." if route == "svd" else "some")):
        result.standard_errors()
    with pytest.raises(nb.ModelError, match="2 residuals and 2 free variables"):
        nb.LeastSquares(lambda x: x.exp() - 2, [0.0, 1.0]).solve().standard_errors()
