"""A fit's standard errors against the textbook's formulas and the scatter of repeated fits, by both routes."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import curve_fit, least_squares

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


TIMES = torch.linspace(0, 4, 300, dtype=torch.float64)


@pytest.mark.parametrize("absolute_sigma", [False, True])
def test_weights_are_those_of_curve_fit_and_a_zero_weight_is_no_datum(route, absolute_sigma):
    weights = torch.tensor([0.0, 0.5, 2.0] * 5)
    result = nb.LeastSquares(lambda x: (A @ x - B) * weights, torch.zeros(4)).solve()
    seen = weights > 0
    inputs, data, sigma = A[seen].numpy(), B[seen].numpy(), 1 / weights[seen].numpy()
    _, expected = curve_fit(lambda a, *x: a @ x, inputs, data, np.ones(4), sigma, absolute_sigma)
    assert_allclose(result.covariance(absolute_sigma=absolute_sigma), expected, rtol=1e-4)
    assert_allclose(result.standard_errors(absolute_sigma=absolute_sigma), expected.diagonal() ** 0.5, rtol=1e-4)


def test_known_deviations_need_no_spare_data(route):
    result = nb.LeastSquares(lambda x: (x - 2) / 3, [0.0, 1.0]).solve()
    assert_allclose(result.standard_errors(absolute_sigma=True), [3, 3])
    with pytest.raises(nb.ModelError, match="True or False"):
        result.covariance(absolute_sigma="no")


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_errors_match_the_scatter_of_repeated_fits(route, loss):
    rng, times = np.random.default_rng(1), TIMES.numpy()
    data = 1 + 2 * times + rng.normal(size=(200, 300)) * np.where(rng.random((200, 300)) < 0.1, 50, 1)
    fits = [least_squares(lambda x, y=y: x[0] * times + x[1] - y, [2, 1], loss=loss, f_scale=2).x for y in data]
    problem = nb.LeastSquares(
        lambda x, p: x[0] * TIMES + x[1] - p["y"], [2.0, 1.0], params={"y": data[0]}, loss=loss, loss_scale=2
    )
    results = [problem.solve(params={"y": y}) for y in data[:9]]
    for absolute_sigma in (False, True):
        claimed = np.median([each.standard_errors(absolute_sigma=absolute_sigma).numpy() for each in results], 0)
        assert_allclose(claimed, np.std(fits, 0), rtol=0.2)


def test_the_sandwich_counts_where_the_loss_curves_downward(route):
    def costs(x):
        return (A @ x - B).square().log1p() / 2

    result = nb.LeastSquares(lambda x: A @ x - B, torch.zeros(4), loss="cauchy").solve()
    assert (result.residuals.abs() > 1).any()
    hessian = torch.autograd.functional.hessian(lambda x: costs(x).sum(), result.x)
    influences = torch.linalg.solve(hessian, torch.autograd.functional.jacobian(costs, result.x).T)
    assert_allclose(result.covariance(), influences @ influences.T * 15 / 11, rtol=1e-5)


def test_a_fit_of_mostly_outliers_is_refused():
    kept = torch.arange(15) < 7
    result = nb.LeastSquares(lambda x: (x - B) * kept, 0.0, loss="soft_l1", loss_scale=0.01).solve()
    with pytest.raises(nb.ModelError, match="of its 7 residuals lie beyond loss_scale"):
        result.standard_errors()


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_complex_residuals_count_as_their_parts(engine):
    noise = np.random.default_rng(2).normal(size=(2, 300)) / 10
    data = 3 / (1 + 2j * TIMES) + torch.tensor(noise[0] + 1j * noise[1])

    def response(times, gain, lag):
        return gain / (1 + 1j * times * lag)

    def parts(values):
        return np.concatenate([values.real, values.imag])

    result = nb.LeastSquares(lambda x: (response(TIMES, *x) - data).conj(), [1.0, 1.0], engine=engine).solve()
    x, expected = curve_fit(lambda *given: parts(response(*given)), TIMES.numpy(), parts(data.numpy()), [3, 2])
    assert_allclose(result.x, x, rtol=1e-5)
    assert_allclose(result.covariance(), expected, rtol=1e-3)
    for each in (result, pickle.loads(pickle.dumps(result))):
        assert_allclose(each.residuals, (response(TIMES, *result.x) - data).conj().resolve_conj(), atol=1e-12)
