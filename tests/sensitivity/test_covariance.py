"""Result.covariance against closed forms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import null_space

import nlpbridge as nb
from nlpbridge.sensitivity import covariance
from tests.solvers.conftest import IPOPT


@pytest.mark.parametrize("solver", [IPOPT, "L-BFGS-B"])
def test_a_normal_samples_mean_and_deviation(solver):
    data = torch.tensor(np.random.default_rng(0).normal(3, 2, 50))
    problem = nb.Problem(
        lambda v: torch.distributions.Normal(v["mean"], v["sigma"]).log_prob(data).sum(),
        {"mean": 0.0, "sigma": 1.0},
        lower={"sigma": 0},
        maximize=True,
    )
    variance = float(data.var(correction=0))
    assert_allclose(problem.solve(solver).covariance(), np.diag([variance / 50, variance / 100]), atol=1e-12)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_multinomial_proportions(solver):
    counts = torch.tensor([20.0, 30, 50])
    problem = nb.Problem(
        lambda p: -(counts * p.log()).sum(), [0.3] * 3, lower=0, constraints=nb.Constraint(torch.sum, equals=1)
    )
    p = np.array([0.2, 0.3, 0.5])
    assert_allclose(problem.solve(solver).covariance(), (np.diag(p) - np.outer(p, p)) / 100)


def test_only_active_limits_reduce_it_and_their_curvature_counts(monkeypatch):
    monkeypatch.setattr(covariance, "COLUMNS_AT_ONCE", 3)
    problem = nb.Problem(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [1, 5, 5, 1],
        lower=1,
        upper=5,
        constraints={
            "product": nb.Constraint(torch.prod, lower=25),
            "sphere": nb.Constraint(lambda x: x.square().sum(), equals=40),
            "slack": nb.Constraint(torch.sum, upper=50),
        },
    )
    result = problem.solve("SLSQP")
    x, multipliers = result.x.numpy(), np.array([float(value) for value in result.multipliers.values()])
    basis = null_space(np.vstack([problem.jacobian_matrix(x).toarray()[:2], [1, 0, 0, 0]]))
    reduced = basis.T @ problem.hessian_matrix(x, multipliers).toarray() @ basis
    found = result.covariance()
    assert_allclose(found, basis @ np.linalg.inv(reduced) @ basis.T, atol=1e-6)
    assert_array_equal(found, found.T)
    assert not found[0].any()


def test_units_and_conditioning_do_not_look_like_degeneracy():
    units = torch.tensor([1e-6, 1.0, 1e6], dtype=torch.float64)
    result = nb.Problem(lambda x: 0.5 * (x / units - 1).square().sum(), units.clone()).solve("trust-exact")
    assert_allclose(result.covariance(), np.diag(units**2))

    walk = nb.Problem(lambda x: 0.5 * (x[0] ** 2 + (x[1:] - x[:-1]).square().sum()), torch.zeros(500))
    steps = np.arange(1, 501)
    assert_allclose(walk.solve("CG").covariance(), np.minimum.outer(steps, steps))


def test_what_has_no_covariance_raises(monkeypatch):
    with pytest.raises(nb.ModelError, match="not unique"):
        nb.Problem(lambda x: (x.sum() - 1) ** 2, [0.0, 0.0]).solve("BFGS").covariance()
    problem = nb.Problem(lambda x: x.cosh().sum(), [3.0, 1.0])
    with pytest.raises(nb.SolverError, match="ITERATION_LIMIT"):
        problem.solve("BFGS", max_iter=1).covariance()
    monkeypatch.setattr(covariance, "MOST_VARIABLES", 1)
    with pytest.raises(nb.ModelError, match="limit is 1 variables"):
        problem.solve("BFGS").covariance()


def test_names_pick_variables_in_their_order():
    spreads = {"a": 1.0, "net": {"weight": torch.tensor([[2.0, 3.0]]), "bias": torch.tensor([4.0])}, "network": 5.0}

    def objective(v):
        pairs = [(v["a"], 1), (v["net"].weight, spreads["net"]["weight"]), (v["net"].bias, 4), (v["network"], 5)]
        return sum(0.5 * (value / spread).square().sum() for value, spread in pairs)

    result = nb.Problem(objective, {"a": 1.0, "net": torch.nn.Linear(2, 1), "network": 1.0}).solve("trust-exact")
    assert_allclose(result.covariance("network", "net"), np.diag([25.0, 4, 9, 16]))
    torch.testing.assert_close(result.standard_errors()["net"], spreads["net"], check_dtype=False)
    picked = result.standard_errors("net.bias", "a")
    assert picked == {"a": pytest.approx(1), "net": {"bias": pytest.approx(4)}}
    for names, message in [
        (["nett"], "Did you mean"),
        ([["a"]], "each as an argument"),
        (["net", "net.bias"], "twice"),
    ]:
        with pytest.raises(nb.ModelError, match=message):
            result.covariance(*names)


@pytest.mark.ipopt
def test_a_few_variables_among_tens_of_thousands_with_constraints():
    # The states are tied to the gain, whose own curvature is negative: only the reduced Hessian gives its variance.
    problem = nb.Problem(
        lambda v: 0.5 * (v["states"] - 1).square().sum() - 0.5 * v["gain"] ** 2,
        {"states": torch.zeros(20_000), "gain": 0.0},
        constraints=nb.Constraint(lambda v: v["states"] - v["gain"], equals=0),
    )
    result = problem.solve()
    assert_allclose(result.covariance("gain"), [[1 / 19_999]])
    assert result.standard_errors("gain") == {"gain": pytest.approx(19_999**-0.5)}
    with pytest.raises(nb.ModelError, match="Name those that you need"):
        result.covariance()
