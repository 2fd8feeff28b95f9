"""Compiled code serves while the recorded conditions hold; where one fails, the function itself decides."""

import warnings

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from nlpbridge.compiler.capture import function
from tests.api.problems import IPOPT, f64, squares
from tests.compiler.capture.checks import ELSEWHERE, START, assert_true_derivatives, constrained

quiet = pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")


def retried(x):
    try:
        return torch.linalg.cholesky(torch.diag(x[[0, 2]])).sum()
    except torch.linalg.LinAlgError:
        return 1e3 + (x * x.roll(1)).sum()


def validated(x):
    try:
        return torch.distributions.Normal(0.0, x[0], validate_args=True).log_prob(x[1])
    except ValueError:
        return x[3] * x[4]


def only_the_first_pass_raises(x):
    total = x[0] ** 2
    for k in range(3):
        if x[k] > 1.5:
            assert k > 0
            total = total + x[k] * x[5]
    return total


def in_range(x):
    index = (5 * x[:1] - 0.2).long()
    return x.gather(0, index) ** 2 if index >= 1 else x[:1] ** 3


@quiet
@pytest.mark.parametrize("rows", [retried, validated, only_the_first_pass_raises, in_range])
def test_a_branch_that_looks_like_a_check(rows):
    assert_true_derivatives(constrained(rows), rows)


def test_a_branch_that_no_trial_showed_is_put_to_the_function(monkeypatch):
    monkeypatch.setattr(function, "TRIAL_OPERATIONS", 0)
    problem = constrained(only_the_first_pass_raises)
    assert problem.engines["rows"] == "compiled"
    assert_allclose(problem.constraints(ELSEWHERE), only_the_first_pass_raises(f64(ELSEWHERE)))
    with pytest.raises(nb.ModelError, match="do not fit the sparsity pattern"):
        problem.jacobian(ELSEWHERE)
    with pytest.warns(nb.PerformanceWarning, match="eager engine"):
        problem.refresh()
    assert_true_derivatives(problem, only_the_first_pass_raises)


def test_a_check_that_raises_keeps_the_pattern_and_the_exception():
    def rows(x):
        if (x[0] < 0).any():
            raise ValueError("negative")
        return x**2

    problem = constrained(rows, "compiled")
    assert len(problem.jacobianstructure()[0]) == 6
    with pytest.raises(ValueError, match="negative"):
        problem.constraints(ELSEWHERE)


@quiet
def test_a_branch_runs_no_python_while_its_guards_hold():
    calls, special = [], f64(ELSEWHERE)

    def cost(x):
        calls.append(1)
        if torch.equal(x, special) or torch.allclose(x, -special):
            return x[0] * x[1]
        if x.isnan().any():
            warnings.warn("NaN", stacklevel=1)
        return (x**3).sum()

    problem, x = nb.Problem(cost, START, constraints=nb.Constraint(torch.sin, upper=1)), np.arange(6.0)
    assert len(problem.hessianstructure()[0]) == 21
    calls.clear()
    assert_allclose(problem.gradient(x), 3 * x**2)
    assert_allclose(problem.hessian_matrix(x, np.ones(6)).toarray(), np.diag(6 * x - np.sin(x)))
    assert problem.objective(x) == 225 and not calls
    assert_allclose(problem.gradient(special.numpy()), [1.7, -0.6, 0, 0, 0, 0])
    assert calls and problem.engines["objective"] == "eager"
    assert_allclose(problem.hessian_vector(-special.numpy(), np.eye(6)[0]), np.eye(6)[1])


@quiet
@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_row_that_is_linear_only_on_the_recorded_path(solver):
    row = nb.Constraint(lambda x: x[0] if x[0] < 1 else (x[0] ** 2 + 1) / 2, upper=5)
    result = nb.Problem(lambda x: squares(x - 9), [0.0, 0.0], constraints=row).solve(solver)
    assert result.success
    assert_allclose(result.x, [3, 9], atol=1e-5)


@quiet
def test_a_change_to_the_recorded_path_is_seen_though_points_nearby_take_another():
    state = {"level": 1.0}
    problem = nb.Problem(lambda x: state["level"] + x if x == 0 else x * x, 0.0)
    state["level"] = 2.0
    problem.refresh()
    assert problem.objective(problem.x0) == 2


@quiet
def test_guards_that_keep_failing_are_tried_less_often_and_then_again():
    calls = []

    def cost(x):
        calls.append(1)
        return x.sort().values[0] * x[1] if x[0] > 0 else x.prod()

    problem, points = nb.Problem(cost, [1.0, 2.0]), [np.array([k, 2.0 * k]) for k in range(1, 41)]
    for x in points[:20]:
        assert problem.objective(-x) == x.prod()
        assert_allclose(problem.gradient(-x), -x[::-1])
    calls.clear()
    for x in points:
        assert_allclose(problem.gradient(x), x[::-1])
    assert 0 < len(calls) < 20


def test_code_that_asks_whether_a_tensor_needs_a_gradient():
    def rows(x):
        y = x * x
        if y.requires_grad:
            y.retain_grad()
            return y.sin()
        return torch.from_numpy(np.sin(y.numpy()))

    assert_true_derivatives(constrained(rows, "compiled"), lambda x: (x * x).sin())


def switched(calls):
    def cost(x, p):
        calls.append(1)
        target = x.new_tensor([1.0, 2.0, 3.0])[int(p["k"])]
        return squares(x - (target if p["mode"] else -target) - p["shift"]) * (2 if p["shift"] > 100 else 1)

    return nb.Problem(cost, [0.0], params={"k": 0, "mode": True, "shift": 0.0}, engine="compiled")


def test_python_values_of_params_are_compiled_in_and_followed():
    problem = switched([])
    for params, expected in [({}, 1), ({"k": 2}, 3), ({"k": 2, "mode": False}, -3), ({"shift": 4}, 5), ({}, 1)]:
        assert_allclose(problem.solve("BFGS", params=params).x, expected, atol=1e-6)
        assert_allclose(
            problem.solve("BFGS", recheck=False, params=params | {"k": 1, "mode": True}).x % 4, 2, atol=1e-6
        )
    others = [problem.with_params({"k": k}) for k in range(3)]
    assert [other.objective(np.zeros(1)) for other in 2 * others] == 2 * [1, 4, 9]


def test_a_capture_is_kept_for_each_value_and_while_a_condition_gives_the_same_answer():
    calls = []
    problem = switched(calls)
    model, read = problem._model, lambda **params: problem._instance.with_params(params).read_params()
    first, second = model.for_params(read()), model.for_params(read(k=1))
    calls.clear()
    assert model.for_params(read(shift=50)) is first is not second is model.for_params(read(k=1))
    assert not calls and model.for_params(read(shift=500)) is not first


def test_a_python_value_that_keeps_changing_is_announced():
    problem = nb.Problem(lambda x, p: squares(x - float(p["to"])), [0.0], params={"to": 0})
    with pytest.warns(nb.PerformanceWarning, match=r"Python values from params.*test_guards.py"):
        assert_allclose([problem.solve("BFGS", params={"to": k}).x.item() for k in range(10)], range(10), atol=1e-6)


def test_a_param_may_set_the_number_of_rows():
    rows = nb.Constraint(lambda x, p: x[: int(p["k"])], upper=1)
    one = nb.Problem(lambda x, p: squares(x - 2), [0, 0, 0], constraints=rows, params={"k": 1})
    two = one.with_params({"k": 2})
    assert [(problem.m, len(problem.constraints(one.x0))) for problem in (one, two, one)] == [(1, 1), (2, 2), (1, 1)]
    assert_allclose(one.solve("SLSQP").x, [1, 2, 2], atol=1e-6)
    assert_allclose(two.solve("SLSQP", recheck=False).x, [1, 1, 2], atol=1e-6)
