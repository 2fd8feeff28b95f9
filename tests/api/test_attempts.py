"""Points that only look like solutions, and what a solve tries before it gives up."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from nlpbridge.solvers.backends.ipopt import driver
from nlpbridge.solvers.optimality import newton
from nlpbridge.solvers.strategy import attempts
from tests.api.problems import IPOPT, f64, hs071, squares


@pytest.mark.parametrize("solver", [IPOPT, "L-BFGS-B", "SLSQP"])
@pytest.mark.parametrize("objective", [lambda x: -x.log(), lambda x: -1e-9 * x, lambda x: 1e6 - x.sqrt()])
def test_an_unbounded_problem_is_no_success(objective, solver):
    assert not nb.Problem(objective, 2.0, lower=1).solve(solver).success


@pytest.mark.parametrize("solver", [IPOPT, "nlpbridge", "SLSQP"])
@pytest.mark.parametrize("lower", [0, None])
def test_a_slope_that_rounding_hides_far_out_is_no_success(lower, solver):
    valley = nb.Problem(lambda x: (x[0] - x[1]) ** 2 - 1e-3 * x[0], [1.0, 2.0], lower=lower)
    assert not valley.solve(solver).success


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_a_tiny_infeasibility_is_not_overruled(solver):
    need = nb.Constraint(torch.sum, lower=5e-9)
    result = nb.Problem(torch.sum, [1e-9, 1e-9], lower=0, upper=2e-9, constraints={"need": need}).solve(
        solver, max_iter=300
    )
    assert not result.success


@pytest.mark.parametrize("solver", [IPOPT, "BFGS", "L-BFGS-B"])
@pytest.mark.parametrize("start", [9.0, 60.0])
def test_a_plateau_is_left(start, solver):
    result = nb.Problem(lambda x: -(-((x - 3) ** 2)).exp(), start).solve(solver)
    assert result.success and result.x == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize("solver", [None, "SLSQP"])
@pytest.mark.parametrize(
    ("objective", "least"),
    [(torch.prod, -1), (lambda x: (x[0] - x[1]) ** 3, -8), (lambda x: x[0] * x[1] * (x[0] - x[1]), -2)],
    ids=["product", "cube", "monkey saddle"],
)
def test_a_saddle_without_curvature_is_left(objective, least, solver):
    result = nb.Problem(objective, torch.zeros(4), lower=-1, upper=1).solve(solver)
    assert result.success and result.fun < 0.1 * least


@pytest.mark.parametrize("solver", [None, "nlpbridge", "SLSQP"])
@pytest.mark.parametrize("origin", [0.0, 0.3])
@pytest.mark.parametrize(
    "surface",
    [
        lambda a, b: (a - b) ** 2 + (a + b) ** 3,
        lambda a, b: (a - b) ** 2 - (a + b) ** 4,
        lambda a, b: (b - a**2) * (b - 2 * a**2),
        lambda a, b: (a - b - (a + b) ** 2) * (a - b - 2 * (a + b) ** 2),
    ],
    ids=["cubic", "quartic", "Peano", "Peano, turned"],
)
def test_a_saddle_whose_flat_direction_mixes_variables_is_left(surface, origin, solver):
    start = torch.full((2,), origin, dtype=torch.float64)
    result = nb.Problem(lambda x: surface(*(x - origin)), start, lower=-1, upper=1).solve(solver)
    assert result.success and result.fun < -1e-3


@pytest.mark.parametrize("solver", [None, "nlpbridge"])
@pytest.mark.parametrize(("size", "flat"), [(12, 8), (30, 20), (20, 20)])
@pytest.mark.parametrize(
    ("surface", "least"),
    [
        (lambda z: z[0] ** 3 + 10 * z.square().sum() ** 2, -27 / 256e3),
        (lambda z: 5 * z[1:].pow(4).sum() - z[0] ** 4 + 10 * z.square().sum() ** 3, -4 / 2700),
    ],
    ids=["cubic", "quartic"],
)
def test_a_saddle_that_falls_along_few_of_its_flat_directions_is_left(surface, least, size, flat, solver):
    turn = torch.tensor(np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0])
    problem = nb.Problem(lambda x: surface((turn @ x)[:flat]) + squares((turn @ x)[flat:]), np.zeros(size))
    result = problem.solve(solver)
    assert result.success and result.fun == pytest.approx(least, 1e-3)


@pytest.mark.parametrize("solver", [None, "nlpbridge"])
def test_a_flat_saddle_of_a_large_problem_with_constraints_is_left(solver):
    def objective(x):
        return (x[0] - x[1]) ** 2 - (x[0] + x[1]) ** 4 + (x[0] + x[1]) ** 6 + squares(x[2:] - 1)

    problem = nb.Problem(objective, np.zeros(400), constraints=nb.Constraint(lambda x: x[2:].sum(), equals=398))
    result = problem.solve(solver)
    assert result.success and result.fun == pytest.approx(-4 / 27)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_valley_that_leads_away_from_the_bounds_for_ever_is_no_success(sign):
    limit = {"lower" if sign > 0 else "upper": sign * 1e-3}
    assert not nb.Problem(lambda x: (x[0] - x[1]) ** 2 + sign / x[0], [sign, 2.0 * sign], **limit).solve().success


@pytest.mark.parametrize("solver", ["L-BFGS-B", "Powell", "BFGS"])
def test_a_kink_is_a_success_only_at_its_lowest(solver):
    result = nb.Problem(lambda x: 10 * (x[0] - x[1]).abs() + (x.sum() - 10) ** 2 / 100, [1, 0]).solve(solver)
    assert not result.success or result.fun < 1e-4
    assert nb.Problem(lambda x: (x - f64([1, 2])).abs().sum(), [0.3, 0.4]).solve("Nelder-Mead").success


@pytest.mark.parametrize("solver", [IPOPT, "trust-constr", "Newton-CG", "trust-ncg", "trust-krylov"])
def test_a_saddle_is_left(solver):
    result = nb.Problem(lambda x: (x.sum() - 2) ** 2 + ((x[0] - x[1]) ** 2 - 1) ** 2, [3.0, 3.0]).solve(solver)
    assert result.success and result.fun < 1e-9
    if solver != "ipopt":  # which may slip off by rounding
        assert "saddle" in result.attempts[1].note and "saddle" in result.explain()


@pytest.mark.parametrize("solver", [IPOPT, "trust-constr"])
def test_a_maximum_along_a_constraint_is_left(solver):
    ellipse = nb.Constraint(lambda x: (x[0] / 3) ** 2 + x[1] ** 2, equals=1)
    seen = []
    result = nb.Problem(squares, [2.0, 0.0], constraints=ellipse).solve(solver, callback=seen.append)
    assert result.success and result.fun == pytest.approx(1)
    assert [state.iteration for state in seen] == list(range(result.nit + 1))
    assert result.nit == sum(attempt.nit for attempt in result.attempts) == len(result.history["fun"]) - 1
    assert {attempt.solver for attempt in result.attempts} == {solver}


@pytest.mark.ipopt
def test_limits_cover_all_attempts_together():
    problem = nb.Problem(
        squares, [2.0, 0.0], constraints=nb.Constraint(lambda x: (x[0] / 3) ** 2 + x[1] ** 2, equals=1)
    )
    limit = problem.solve().attempts[0].nit + 1
    for arguments in ({"max_iter": limit}, {"options": {"max_iter": limit}}):
        result = problem.solve(**arguments)
        assert (result.status, result.nit) == (nb.Status.ITERATION_LIMIT, limit)


@pytest.mark.ipopt
def test_an_infeasible_problem_costs_about_three_solves():
    result = hs071().solve(limits={"sphere": (1, 1)})
    assert result.status is nb.Status.INFEASIBLE and "sphere" in result.message
    assert result.nit <= 3 * max(result.attempts[0].nit, 20)


def breaking_ipopt(monkeypatch, works=lambda request: False):
    """IPOPT runs, but says that it could not compute a step, at its start."""
    run = driver._run
    monkeypatch.setattr(newton, "BUDGET", 0)  # or the verdict's own steps would solve the problem
    monkeypatch.setattr(newton, "LEAST_FACTORISATIONS", 0)

    def broken(library, request, callbacks):
        start, code = request.x.copy(), run(library, request, callbacks)
        if works(request):
            return code
        request.x[:], request.multipliers[:] = start, 0.0
        return -3

    monkeypatch.setattr(driver, "_run", broken)


@pytest.mark.ipopt
def test_another_method_is_tried_only_if_none_is_named(monkeypatch):
    breaking_ipopt(monkeypatch)
    free = hs071().solve()
    assert free.success and free.solver == free.attempts[-1].solver == "SLSQP"
    for arguments in ({"solver": "ipopt"}, {"options": {"tol": 1e-9}}):
        result = hs071().solve(**arguments)
        assert not result.success and {attempt.solver for attempt in result.attempts} == {"ipopt"}
        assert result.violation < 1e-6 and result.fun == pytest.approx(free.fun) and "best feasible" in result.message


@pytest.mark.ipopt
def test_mumps_gets_a_second_try_after_a_breakdown_on_ours(monkeypatch):
    breaking_ipopt(monkeypatch, works=lambda request: not request.ours)
    result = nb.Problem(lambda x: (x - 1).cosh().sum(), np.full(50, 2.0)).solve()
    assert result.success and result.raw["linear_solver"] == "mumps" and len(result.attempts) <= 2


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_consistent_equalities_may_outnumber_the_variables(solver):
    rows = nb.Constraint(lambda x: f64([1, 2, -3, 0.5]) * (x.sum() - 3), equals=0)
    result = nb.Problem(lambda x: squares(x - f64([1, 2, 3])), [0.0] * 3, constraints=rows).solve(solver)
    assert result.success
    assert_allclose(result.x, [0, 1, 2], atol=1e-6)
    assert result.multipliers["0"] @ f64([1, 2, -3, 0.5]) == pytest.approx(2, abs=1e-5)


def test_redundant_margins_solve_in_minimize():
    rows, columns = f64([0.2, 0.3, 0.5]), f64([0.1, 0.4, 0.25, 0.25])
    margins = [
        {"type": "eq", "fun": lambda p, k=k, to=to: p.reshape(3, 4).sum(k) - to} for k, to in ((1, rows), (0, columns))
    ]
    result = nb.minimize(lambda p: (p * p.log()).sum(), [1 / 12] * 12, bounds=[(1e-9, 1)] * 12, constraints=margins)
    assert result.success
    assert_allclose(result.x, rows.outer(columns).ravel(), atol=1e-5)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
@pytest.mark.parametrize("size", [2, 4])
def test_inconsistent_equalities_end_at_the_least_violation(size, solver):
    limits = {"one": 1, "two": 2, "six": 6}
    rows = {name: nb.Constraint(torch.sum, equals=limit) for name, limit in limits.items()}
    result = nb.Problem(squares, [0.5] * size, constraints=rows).solve(solver)
    assert result.status is nb.Status.INFEASIBLE and "Violated: six, one, two." in result.message
    assert result.x.sum() == pytest.approx(3)


@pytest.mark.parametrize("solver", [IPOPT, "L-BFGS-B"])
def test_a_huge_term_at_the_start_hides_no_other(solver):
    problem = nb.Problem(lambda x: 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2 + x[2] ** 2, [-1.2, 1, 1e10])
    result = problem.solve(solver)
    assert result.success
    assert_allclose(result.x[:2], 1, atol=1e-3)


@pytest.mark.ipopt
def test_a_steep_start_does_not_end_a_solve_early():
    result = nb.Problem(lambda x: (x**4 - 20 * x**2).sum(), [1e8, 3e7]).solve()
    assert result.success and result.fun == pytest.approx(-200)


@pytest.mark.parametrize("solver", ["BFGS", "L-BFGS-B"])
def test_the_floor_of_a_narrow_valley_is_no_minimum(solver):
    time = torch.linspace(0, 1.15, 24, dtype=torch.float64)[:, None]
    truth = f64([0.1, 0.9, 1.6, 1, 3, 5])

    def model(b):
        return (b[:3] * (-b[3:] * time).exp()).sum(1)

    result = nb.Problem(lambda b: squares(model(b) - model(truth)), [0.5, 3.6, 4, 0.7, 4.2, 6.3]).solve(solver)
    assert not result.success or result.fun < 1e-11


@pytest.mark.ipopt
def test_ipopt_does_not_jitter_where_only_rounding_is_left():
    def residuals(u):
        padded = torch.nn.functional.pad(u, (1, 1))
        return (padded[2:] - 2 * u + padded[:-2]) * 3001**2 + u.exp()

    result = nb.Problem(lambda u: squares(residuals(u)), torch.zeros(3000)).solve()
    assert result.success and result.nit < 100 and result.x.max() == pytest.approx(0.14054, abs=1e-4)


def test_slsqps_failed_line_search_is_no_proof_of_infeasibility():
    rows = [nb.Constraint(torch.sum, lower=2), nb.Constraint(torch.sum, upper=1)]
    result = nb.Problem(lambda x: squares(x - f64([1, 2])), [0, 0], constraints=rows).solve("SLSQP")
    assert result.attempts[0].status is nb.Status.FAILED
    assert result.status is nb.Status.INFEASIBLE and result.x.sum() == pytest.approx(1.5)


def test_a_stall_after_a_steep_start_is_no_success():
    def cyclic(x):
        return squares(x[:-2] ** 3 - x[1:-1] * x[2:]) + squares(x[-2:] - x[:2])

    result = nb.Problem(cyclic, [1000.0] * 12).solve()
    assert not result.success or result.fun < 1e-6


def test_an_infinite_limit_in_the_options_allows_further_attempts():
    result = nb.Problem(lambda x: -(-((x - 3) ** 2)).exp(), 60.0).solve("BFGS", options={"maxiter": np.inf})
    assert len(result.attempts) > 1 and result.success and result.x == pytest.approx(3, abs=1e-4)


@pytest.mark.parametrize(
    ("solver", "name"),
    [
        pytest.param("ipopt", "max_iter", marks=pytest.mark.ipopt),
        pytest.param("uno", "max_iterations", marks=pytest.mark.uno),
    ],
)
def test_a_limit_in_the_options_covers_all_attempts(solver, name):
    def run(**arguments):
        return nb.Problem(lambda x: (x[0] ** 2 - 4) ** 2 + 20 * x[1].cosh(), [0.0, 3.0]).solve(solver, **arguments)

    free = run()
    assert len(free.attempts) > 1 and free.attempts[0].nit > 0
    assert run(options={name: free.nit - 1}).nit == free.nit - 1


@pytest.mark.ipopt
def test_a_costly_hessian_is_done_without_at_first(monkeypatch):
    monkeypatch.setattr(attempts, "COSTLY_ENTRIES", 400)
    problem = nb.Problem(lambda x: x.logsumexp(0) + (x - 1).square().sum(), torch.linspace(0, 1, 30))
    with pytest.warns(nb.PerformanceWarning, match="dense and large"):
        result = problem.solve()
    assert result.success and not result.timings["hessian"].calls and "limited-memory" in result.attempts[0].note
    assert result.x.numpy() == pytest.approx(1 - 1 / 60)
    assert problem.solve(max_iter=20).timings["hessian"].calls


@pytest.mark.parametrize("sign", [1, -1])
def test_a_solve_that_is_cut_short_names_its_best_feasible_iterate(sign):
    circle = nb.Constraint(lambda x: x @ x, equals=1)
    problem = nb.Problem(lambda x: sign * (x[0] + 2), [0.0, 1.0], constraints=circle, maximize=sign < 0)
    result = problem.solve("SLSQP", max_iter=2)
    assert result.status is nb.Status.ITERATION_LIMIT and result.violation > 1e-3
    assert f"that of iteration 0, with an objective of {2 * sign}." in " ".join(result.explain().split())


@pytest.mark.ipopt
def test_a_barrier_does_not_push_a_lower_point_back_onto_its_plateau():
    """Hock-Schittkowski 57: the barrier drives a decay's rate to where it has no effect."""
    counts = [2, 4, 4, 3, 3, 2, 3, 3, 3, 3, 2, 3, 2, 1, 2, 2, 1, 1]
    times = torch.arange(0.0, 36.0, 2).repeat_interleave(torch.tensor(counts))
    percents = "49 49 48 47 48 47 46 46 45 43 45 43 43 44 43 43 46 45 42 42 43 41 41 40 42 40 40 41 40 41 41 40 "
    data = torch.tensor(list(map(int, (percents + "40 40 38 41 40 40 41 38 40 40 39 39").split()))).double() / 100
    problem = nb.Problem(
        lambda x: (data - x[0] - (0.49 - x[0]) * (-x[1] * times).exp()).square().sum(),
        [0.42, 5.0],
        lower=[0.4, -4],
        constraints=nb.Constraint(lambda x: (0.49 - x[0]) * x[1], lower=0.09),
    )
    result = problem.solve("ipopt")
    assert result.success and result.fun == pytest.approx(0.02845966972)
