"""Params, per-solve changes and warm starts."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import nlpbridge as nb
from tests.api.problems import IPOPT, f64, hs071, squares


def projection(**params):
    """The point nearest to a target, with its sum capped."""
    return nb.Problem(
        lambda x, p: p["weight"] * squares(x - p["target"]),
        [0, 0],
        constraints={"cap": nb.Constraint(lambda x, p: x.sum(), upper=10)},
        params={"target": [1, 2], "weight": 1} | params,
    )


@pytest.fixture
def captures(monkeypatch):
    """Every capture that is made."""
    from nlpbridge.model.model import Model

    seen, recapture = [], Model.recapture
    monkeypatch.setattr(Model, "recapture", lambda model, params: seen.append(recapture(model, params)) or seen[-1])
    return seen


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_per_solve_arguments_hold_for_that_solve_only_and_compile_nothing(solver, captures):
    problem = projection()
    assert captures.pop()
    assert_allclose(problem.solve(solver).x, [1, 2], atol=1e-5)
    setup = problem._model.setup_seconds
    assert_allclose(problem.solve(solver, params={"target": [3.5, 4]}).x, [3.5, 4], atol=1e-5)
    assert_allclose(problem.solve(solver, limits={"cap": (None, 1)}).x, [0, 1], atol=1e-5)
    assert_allclose(problem.solve(solver, limits={"cap": (5, 5)}).x, [2, 3], atol=1e-5)
    assert_allclose(problem.solve(solver, lower=[2, None], upper=[None, 1]).x, [2, 1], atol=1e-5)
    assert_allclose(problem.solve(solver).x, [1, 2], atol=1e-5)
    assert not any(captures) and problem._model.setup_seconds == setup


def test_a_dict_may_name_just_some_entries():
    problem = nb.Problem(lambda v: v["a"] + v["b"] + v["c"] ** 2, {"a": 5, "b": 6, "c": 7}, lower=1)
    states = []
    result = problem.solve("L-BFGS-B", x0={"b": 9}, lower={"a": 2, "c": None}, callback=states.append)
    assert_array_equal(problem.pack(states[0].x), [5, 9, 7])
    assert_allclose(problem.pack(result.x), [2, 1, 0], atol=1e-5)


def test_with_params_leaves_the_first_problem_as_it_was():
    problem = projection()
    other = problem.with_params({"weight": 2.5})
    assert (problem.objective(problem.x0), other.objective(problem.x0)) == (5, 12.5)
    assert other.with_params({"target": [0, 2]}).objective(problem.x0) == 10
    assert other._model is problem._model


def test_a_param_changed_in_place_is_read_by_the_next_solve():
    target = f64([1, 2])
    problem = projection(target=target)
    first = problem.solve("SLSQP")
    target += 1
    assert_allclose(problem.solve("SLSQP").x, first.x + 1, atol=1e-6)
    assert problem.objective(np.array([2.0, 3.0])) == 0


def test_a_param_that_is_zero_at_first_keeps_its_place_in_the_patterns():
    rows = nb.Constraint(lambda x, p: p["a"] * x[0] * x[1], upper=1)
    problem = nb.Problem(lambda x, p: x.sum(), [2, 3], constraints=rows, params={"a": 0})
    other = problem.with_params({"a": 5})
    assert_array_equal(problem.jacobianstructure(), other.jacobianstructure())
    assert_array_equal(problem.hessianstructure(), other.hessianstructure())
    assert_allclose(other.jacobian_matrix(other.x0).toarray(), [[15, 10]])
    assert_allclose(other.hessian_matrix(other.x0, np.ones(1)).toarray(), [[0, 5], [5, 0]])


def test_integer_and_boolean_params_stay_so():
    problem = nb.Problem(
        lambda x, p: squares(x - torch.where(p["use"], p["table"][p["pick"]], 0.0)),
        [0, 0],
        params={"table": [5, 6, 7], "pick": np.array([0, 1]), "use": [True, True]},
    )
    assert_allclose(problem.solve("BFGS", params={"pick": [2, 0], "use": [True, False]}).x, [7, 0], atol=1e-6)
    with pytest.raises(nb.ModelError, match=r"params\['pick'\] was torch.int64"):
        problem.solve("BFGS", params={"pick": [0.5, 1]})


def test_a_module_in_params_can_be_trained_replaced_or_given_weights(captures):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 2), nn.BatchNorm1d(2)).eval()
    net[0].bias.requires_grad_(False)
    problem = nb.Problem(lambda x, p: squares(x - p["net"](torch.ones(1, 1))[0]), [0, 0], params={"net": net})
    captures.clear()

    def assert_solution_is_the_output_of(module, **keywords):
        assert_allclose(problem.solve("BFGS", **keywords).x, module(torch.ones(1, 1))[0].detach(), atol=1e-5)

    net[0].bias += 1
    net[1].running_mean += 3
    assert_solution_is_the_output_of(net)
    other = copy.deepcopy(net)
    other[0].bias += 2
    assert_solution_is_the_output_of(other, params={"net": other})
    assert_solution_is_the_output_of(other, params={"net": {"0.bias": other[0].bias}})
    assert_solution_is_the_output_of(net)
    assert not any(captures)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"target": [1, 2, 3]}, r"params\['target'\] has shape \(3,\), but the problem was made with \(2,\)"),
        ({"taget": [1, 2]}, "Did you mean 'target'"),
        ({"net": nn.Sequential(nn.Linear(1, 1), nn.Tanh())}, "differs .* in the type of 1"),
        ({"net": nn.Sequential(nn.Linear(1, 1), nn.ELU(2.0))}, "differs .* in 1.alpha"),
        ({"net": 3}, "must be a module"),
    ],
)
def test_params_that_do_not_fit_are_refused(params, message):
    problem = projection(net=nn.Sequential(nn.Linear(1, 1), nn.ELU()))
    with pytest.raises(nb.ModelError, match=message):
        problem.solve("SLSQP", params=params)
    with pytest.raises(nb.ModelError, match=message):
        problem.with_params(params)


@pytest.mark.ipopt
def test_a_warm_start_passes_the_multipliers_too():
    problem = hs071()
    cold = problem.solve()
    point_only, warm = problem.solve(x0=cold.x), problem.solve(warm_start=cold)
    assert warm.success and warm.nit <= 2 < point_only.nit
    moved = {"sphere": (40.4, 40.4)}
    assert problem.solve(warm_start=cold, limits=moved).nit < problem.solve(limits=moved).nit


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_warm_start_may_come_from_a_problem_with_other_constraints(solver):
    relaxed = nb.Problem(lambda x: squares(x - 3), [2, 2, 2, 2], constraints={"sphere": nb.Constraint(squares, 40)})
    assert hs071().solve(solver, warm_start=relaxed.solve("SLSQP")).success


def test_a_warm_start_with_other_variables_is_refused():
    with pytest.raises(nb.ModelError, match=r"warm_start has the variables x \(2,\)"):
        hs071().solve("SLSQP", warm_start=projection().solve("SLSQP"))
