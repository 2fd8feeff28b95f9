"""A result and a Layer keep to the functions that they began with, whatever changes later."""

import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize

import nlpbridge as nb
from tests.api.problems import f64


def weighted(engine="auto"):
    """Its minimum and least value do not depend on the weight, so only derivatives show a change."""
    state = {"weight": 2.0}
    problem = nb.Problem(
        lambda x, p: state["weight"] * (x - p["target"]).square().sum(), [0.0], params={"target": [1.0]}, engine=engine
    )
    return problem, state


def test_an_earlier_results_covariance_stays_as_it_was():
    problem, state = weighted()
    first = problem.solve("BFGS")
    state["weight"] = 0.02
    second = problem.solve("BFGS")
    assert_allclose([first.covariance().item(), second.covariance().item()], [0.25, 25])
    del problem
    state["weight"] = 7.0
    assert_allclose([first.covariance().item(), second.covariance().item()], [0.25, 25])


def test_a_closure_tensor_changed_in_place_does_not_reach_an_earlier_result():
    matrix = torch.eye(80, dtype=torch.float64)
    result = nb.Problem(lambda x: (matrix @ x - 1).square().sum(), torch.zeros(80)).solve("BFGS")
    matrix *= 10
    assert_allclose(result.covariance().diagonal(), 0.5)


def test_the_eager_engine_cannot_keep_to_its_functions_and_says_so():
    problem, state = weighted("eager")
    first = problem.solve("BFGS")
    state["weight"] = 0.02
    assert_allclose(problem.solve("BFGS").covariance(), 25)
    with pytest.raises(nb.ModelError, match="has changed since this solve"):
        first.covariance()


def test_to_scipy_follows_a_change():
    problem, state = weighted()
    arguments = problem.to_scipy("BFGS")
    assert arguments["fun"]([3.0]) == 8
    state["weight"] = 5.0
    assert (arguments["fun"]([3.0]), problem.objective([3.0])) == (20, 20)
    assert_allclose(optimize.minimize(**arguments).x, 1, atol=1e-6)


def test_a_layer_never_mixes_two_captures():
    problem, state = weighted()
    layer, target = nb.Layer(problem, solver="BFGS"), f64([3.0]).requires_grad_()
    x = layer({"target": target})
    state["weight"] = 0.02
    layer({"target": target}).sum().backward()
    assert_allclose(target.grad, 1)
    with pytest.raises(nb.ModelError, match="changed between"):
        x.sum().backward()
