"""What a success certifies, and what a failure claims."""

import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import HS071_X, IPOPT, f64, hs071, squares

NOW = 1.7e9  # a Unix time


@pytest.mark.parametrize("solver", [IPOPT, "nlpbridge", "SLSQP", "COBYQA"])
def test_a_certified_point_is_exact_to_rounding(solver):
    problem = hs071()
    result = problem.solve(solver)
    x, multipliers = result.x.numpy(), np.array([float(value) for value in result.multipliers.values()])
    residual = problem.gradient(x) + problem.jacobian_matrix(x).T @ multipliers + result.bound_multipliers.numpy()
    assert "It is certified" in result.explain() and x[0] == 1 and not result.bound_multipliers[1:].any()
    assert_allclose(x, HS071_X, rtol=1e-7)
    assert_allclose([*residual, x.prod() - 25, x @ x - 40], 0, atol=1e-11)


@pytest.mark.parametrize(
    ("objective", "arguments", "reason"),
    [
        (lambda x: ((x - 1) ** 4).sum(), {}, "flat or degenerate"),
        (lambda x: (x - 1).cosh().sum(), {"hessian": "limited-memory"}, "without the exact Hessian"),
        (lambda x: ((x - 1).abs() + x / 2).sum(), {"solver": "Nelder-Mead"}, "kink"),
    ],
)
def test_explain_says_why_there_is_no_certificate(objective, arguments, reason):
    result = nb.Problem(objective, [0.3, 0.4]).solve(**{"solver": "trust-constr"} | arguments)
    assert result.success and reason in " ".join(result.explain().split())
    assert_allclose(result.x, 1, atol=1e-4)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_large_variable_excuses_no_small_one(solver):
    goal, whole = f64([5e6, 0.2, 0.9, 0.1]), nb.Constraint(lambda x: x[1:].sum(), equals=1)
    result = nb.Problem(lambda x: squares(x - goal), [4e6, 0.3, 0.3, 0.3], lower=0, constraints=whole).solve(solver)
    assert_allclose(result.x, [5e6, 2 / 15, 5 / 6, 1 / 30], rtol=1e-12)


@pytest.mark.ipopt
def test_a_limit_that_is_zero_but_for_rounding_sets_no_size():
    places = np.linspace(0, np.pi, 9)
    powers, data = f64(np.vander(places, 3)), np.sin(places)
    balance = nb.Constraint(lambda v: powers @ v["c"] + v["e"], equals=data)
    result = nb.Problem(lambda v: squares(v["e"]), {"c": np.zeros(3), "e": np.zeros(9)}, constraints=balance).solve()
    assert result.fun == pytest.approx(np.linalg.lstsq(powers, data)[1][0]) and len(result.attempts) == 1


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_neither_an_offset_nor_a_far_start_excuses_a_violation(solver):
    gap = nb.Constraint(lambda x: x[1] - x[0], lower=60)
    late = nb.Problem(lambda x: x[1] - x[0], [NOW, NOW + 30], lower=NOW, upper=NOW + 30, constraints=gap)
    both = [nb.Constraint(torch.sum, equals=1), nb.Constraint(torch.sum, equals=2)]
    for problem in (late, nb.Problem(squares, [1e8, 1e8], constraints=both)):
        assert not problem.solve(solver).success


@pytest.mark.parametrize("solver", ["SLSQP", "L-BFGS-B", "BFGS"])
@pytest.mark.parametrize("size", [2, 300])
@pytest.mark.parametrize("hessian", ["auto", "limited-memory"])
def test_a_first_order_method_does_not_end_on_a_saddle(solver, size, hessian):
    problem = nb.Problem(lambda x: (x[0] ** 2 - 1) ** 2 + squares(x[1:] - 1), np.zeros(size))
    result = problem.solve(solver, hessian=hessian)
    assert result.success and result.fun < 1e-10 and "saddle" in result.attempts[1].note


@pytest.mark.ipopt
@pytest.mark.parametrize("rate", [1.0, 3e2, 2e3])
@pytest.mark.parametrize("has_errors_as_variables", [False, True])
def test_a_rate_does_not_rest_where_its_exponential_has_vanished(rate, has_errors_as_variables):
    times = torch.linspace(0, 10, 30, dtype=torch.float64)

    def errors(v):
        return v["amount"] * (-v["rate"] * times).exp() - 2e-6 * (-0.3 * times).exp()

    start, lower = {"amount": 1e-6, "rate": rate}, {"amount": 0, "rate": 0}
    if has_errors_as_variables:
        tied = nb.Constraint(lambda v: errors(v) - v["e"], equals=0)
        problem = nb.Problem(lambda v: squares(v["e"]), start | {"e": np.zeros(30)}, lower=lower, constraints=tied)
    else:
        problem = nb.Problem(lambda v: squares(errors(v)), start, lower=lower)
    result = problem.solve()
    assert result.x["rate"] == pytest.approx(0.3) if result.success else rate > 1


def test_minimize_does_not_return_a_maximum():
    whole = {"type": "eq", "fun": lambda x: x.sum() - 1}
    result = nb.minimize(lambda x: -squares(x), np.full(4, 0.25), bounds=[(0, 1)] * 4, constraints=whole)
    assert result.success and result.fun == pytest.approx(-1)


@pytest.mark.parametrize("power", [2, 4])
def test_a_large_problem_may_end_at_zero_without_a_hessian(power):
    weights = torch.linspace(1, 3, 1000, dtype=torch.float64)
    result = nb.Problem(lambda x: weights @ x**power, np.ones(1000)).solve("L-BFGS-B")
    assert result.success and result.fun < 1e-12 and not result.timings["hessian"].calls


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_maximum_of_the_violation_is_left(solver):
    unit = nb.Constraint(lambda q: q @ q, equals=1)
    result = nb.Problem(lambda q: f64([1, 2, 3]) @ q.square(), np.zeros(3), constraints=unit).solve(solver)
    assert result.success and result.fun == pytest.approx(1)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
def test_the_rounding_of_vast_values_hides_no_slope(solver):
    result = nb.Problem(lambda x: (x[0] - x[1]).cos() + x.sum(), [0.3, 0.1]).solve(solver)
    assert not result.success


def test_a_fit_that_runs_off_along_a_valley_is_no_success():
    times = f64([0.04, 0.1, 0.25, 0.5, 0.8, 1.2, 2.0])
    data = 340 * (-times / 0.8).exp() + 45
    result = nb.LeastSquares(lambda p: p[0] * (-times / p[1]).exp() + p[2] - data, [1.0, 1, 1]).solve()
    assert not result.success or result.fun < 1e-9


@pytest.mark.ipopt
def test_a_huge_limit_is_still_a_limit():
    count = nb.Constraint(lambda moles: 6e23 * moles, upper=1.2e24)
    assert nb.Problem(lambda x: squares(x - 5), [1.0], constraints=count).solve().x == pytest.approx(2)


@pytest.mark.ipopt
def test_a_stall_on_a_kink_ends_early_and_is_no_divergence():
    data = f64(np.random.default_rng(0).normal(size=(12, 7)))
    lasso = nb.Problem(lambda x: squares(data[:, :6] @ x - data[:, 6]) + 3 * (x * x.sign()).sum(), np.ones(6))
    result = lasso.solve("ipopt")  # in this spelling, the kinks are not lifted
    assert result.status is not nb.Status.DIVERGED and result.attempts[0].nit < 1000


def test_the_time_limit_covers_the_verdict():
    def slow(x):
        time.sleep(0.3 * bool(seen and seen[-1] < 1e-12))
        return (x - 1).pow(4).sum()

    seen = []
    problem = nb.Problem(slow, [3.0], engine="eager")
    result = problem.solve("trust-exact", tol=1e-12, max_time=1.0, callback=lambda state: seen.append(state.fun))
    assert result.status is nb.Status.TIME_LIMIT


@pytest.mark.ipopt
def test_our_iteration_goes_first_in_repeated_solves_and_hands_over():
    problem = hs071()
    cold = problem.solve()
    assert (cold.solver, problem.solve(warm_start=cold).solver) == ("ipopt", "nlpbridge")
    assert problem.solve(warm_start=cold, options={"tol": 1e-9}).solver == "ipopt"
    result = problem.solve(warm_start=cold, limits={"sphere": (1, 1)})
    assert result.status is nb.Status.INFEASIBLE
    assert [attempt.solver for attempt in result.attempts[:2]] == ["nlpbridge", "ipopt"]
    with pytest.raises(nb.SolverError, match="autograd"):
        nb.Problem(squares, [1.0], engine="eager").solve("nlpbridge")


def test_a_list_of_like_tensors_is_shifted_by_one_item():
    steps = nb.Constraint(lambda x: [x[k] - k for k in range(3)], equals=0)
    result = nb.Problem(
        lambda x: (f64([1, 2]) * x.square()).sum(), np.zeros((3, 2)), constraints={"steps": steps}
    ).solve("SLSQP")
    assert_allclose(result.shifted("steps")["multipliers"]["steps"].reshape(3, 2), [[-2, -4], [-4, -8], [-4, -8]])
