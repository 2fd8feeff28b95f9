"""Solves with lifted kinks: they are exact, and the user sees only the problem as written."""

import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linprog
from torch.testing import assert_close

import nlpbridge as nb

Y = torch.tensor([1.5, -0.2, 0.0, -0.9, 0.4, 2.0], dtype=torch.float64)
ZERO = np.zeros(6)
RANDOM = np.random.default_rng(0)
A, B = torch.tensor(RANDOM.normal(size=(20, 6))), torch.tensor(RANDOM.normal(size=20))


def distance(x):
    return 0.5 * (x - Y).square().sum()


def lasso(x):
    return distance(x) + 0.5 * x.abs().sum()


def least_deviations(matrix, data):
    m, n = matrix.shape
    rows = np.block([[matrix, -np.eye(m)], [-matrix, -np.eye(m)]])
    return linprog(np.r_[np.zeros(n), np.ones(m)], rows, np.r_[data, -data], bounds=(None, None)).fun


def assert_shrunk(result, threshold=0.5):
    true = F.softshrink(Y, threshold)
    assert result.success and torch.equal(result.x == 0, true == 0)
    assert_close(result.x, true, rtol=1e-12, atol=0)


WITH_SPARSE_CONSTRAINTS = [None, "nlpbridge", "trust-constr"] + [
    pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("ipopt", "uno")
]


@pytest.mark.parametrize("solver", WITH_SPARSE_CONSTRAINTS)
def test_a_lasso_has_exact_zeros_and_shows_only_its_own_variables(solver, capsys):
    states = []
    problem = nb.Problem(lasso, ZERO, constraints={"sum": nb.Constraint(torch.sum, upper=9)})
    result = problem.solve(solver, callback=states.append, verbose=True)
    assert_shrunk(result)
    assert "6 variables, 1 constraints" in capsys.readouterr().out
    assert [state.fun for state in states] == pytest.approx([lasso(state.x).item() for state in states])
    assert result.history["fun"].tolist() == [state.fun for state in states]
    assert not result.history["violation"].any()
    assert (problem.n, problem.m, list(result.multipliers), result.bound_multipliers.shape) == (6, 1, ["sum"], (6,))
    assert all(len(value) <= 6 for value in result.raw.values() if isinstance(value, np.ndarray))
    explained = " ".join(result.explain().split())
    assert "It is certified" in explained and f"lifted, and so solved exactly: abs at {__file__}" in explained


def test_a_named_solver_without_sparse_constraints_gets_the_problem_as_written():
    result = nb.Problem(lasso, ZERO + 1).solve("BFGS", max_iter=1)
    assert result.raw.x.shape == (6,) and "as written, since it takes no sparse constraints" in result.explain()


def test_minimize_turns_to_the_lifted_problem_when_its_first_method_fails():
    seen = []
    found = nb.minimize(lambda x: (A @ x - B).abs().sum(), ZERO, callback=seen.append)
    assert found.success and found.fun == pytest.approx(least_deviations(A.numpy(), B.numpy()), rel=1e-12)
    assert found.jac.shape == (6,) and np.shape(seen) == (found.nit, 6)


def test_a_loss_of_a_network_is_first_tried_as_written_without_the_hessian():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 1))
    result = nb.Problem(lambda net: F.l1_loss(net(A)[:, 0], B), net).solve(hessian="limited-memory", max_iter=3)
    assert "got these kinks as written" in result.explain()


def test_an_interrupted_solve_keeps_its_own_variables():
    def stop(state):
        if state.iteration == 2:
            raise KeyboardInterrupt

    problem = nb.Problem(lasso, ZERO)
    with pytest.raises(KeyboardInterrupt):
        problem.solve(callback=stop)
    assert problem.last_result.fun == pytest.approx(lasso(problem.last_result.x).item())


def test_a_stored_state_is_a_warm_start():
    problem = nb.Problem(lambda x: (A @ x - B).abs().sum(), ZERO)
    cold = problem.solve()
    warm = problem.solve(warm_start=pickle.loads(pickle.dumps(cold)).state_dict())
    assert warm.nit <= 2 < cold.nit and warm.fun == pytest.approx(cold.fun, rel=1e-13)


def test_a_warm_start_is_not_slowed_by_kinks_that_nothing_presses_on():
    box = nb.Constraint(lambda x, p: x.abs(), upper=0.25)
    problem = nb.Problem(lambda x, p: (A @ x - p["b"]).square().sum(), ZERO, params={"b": B}, constraints=box)
    warm = problem.solve(params={"b": B + 0.01}, warm_start=problem.solve())
    assert warm.nit <= 2 and warm.fun == pytest.approx(problem.solve(params={"b": B + 0.01}).fun, rel=1e-12)


def test_the_proof_follows_the_params_and_the_limits():
    ball = {"ball": nb.Constraint(lambda x, p: (x - 5).abs().max(), upper=9)}
    problem = nb.Problem(
        lambda x, p: distance(x) + p["weight"] * x.abs().sum(), Y + 0.01, params={"weight": 0.5}, constraints=ball
    )
    for weight in (0.5, -0.1, 0.0, 0.3):
        result = problem.solve(params={"weight": weight})
        if weight > 0:
            assert_shrunk(result, weight)
        else:
            assert_close(result.x, Y - weight * (Y + 0.01).sign())
        assert result.constraints["ball"].item() == pytest.approx((result.x - 5).abs().max().item())
    outside = problem.solve(limits={"ball": (7, None)})
    assert outside.success and outside.x.min().item() == pytest.approx(-2)


def test_bounds_that_keep_a_kink_on_one_piece_need_no_variable():
    problem = nb.Problem(lasso, ZERO, lower=0)
    result = problem.solve()
    assert_close(result.x, (Y - 0.5).relu())
    assert_close(result.bound_multipliers, (Y - 0.5).clamp(max=0))
    assert_shrunk(problem.solve(lower=-9))


@pytest.mark.parametrize("sign", [1, -1])
def test_likewise_for_a_clamp(sign):
    def objective(x):
        return distance(sign * x) + 0.5 * (x.clamp(min=0) if sign > 0 else -x.clamp(max=0)).sum()

    result = nb.Problem(objective, ZERO, **{"lower" if sign > 0 else "upper": 0}).solve()
    assert_close(sign * result.bound_multipliers, (Y - 0.5).clamp(max=0))


@pytest.mark.cuda
def test_on_a_device(device):
    y = Y.to(device).requires_grad_()
    problem = nb.Problem(
        lambda x, p: 0.5 * x.square().sum() + 0.5 * (x - p["y"]).abs().sum(), torch.zeros(6).to(device), params={"y": y}
    )
    found = nb.Layer(problem)(y)
    assert_close(found.cpu(), Y.clamp(-0.5, 0.5))
    assert_close(torch.autograd.grad(found.sum(), y)[0].cpu(), (Y.abs() < 0.5).double())


def test_a_ball_that_is_not_reached_leaves_a_certificate_and_a_covariance():
    result = nb.Problem(distance, ZERO, constraints=nb.Constraint(lambda x: x.norm(p=1), upper=9)).solve()
    assert "It is certified" in result.explain() and result.constraints["0"].item() == pytest.approx(5)
    assert result.covariance() == pytest.approx(np.eye(6))


def test_a_variable_on_its_kink_has_no_variance():
    errors = nb.Problem(lasso, ZERO).solve().standard_errors()
    assert_close(errors, (Y.abs() > 0.5).double())


@pytest.mark.parametrize("hessian", ["auto", "gauss-newton"])
def test_a_fit_inside_a_ball(hessian):
    ball = nb.Constraint(lambda x: x.abs().sum(), upper=2.9)
    result = nb.LeastSquares(lambda x: x - Y, ZERO, constraints=ball).solve(hessian=hessian)
    assert_close(result.x, F.softshrink(Y, 0.5), rtol=0, atol=1e-6)
    assert_close(result.residuals, result.x - Y)
    assert result.multipliers["0"].item() == pytest.approx(0.5)
    signs = F.softshrink(Y, 0.5).sign().numpy()
    assert result.covariance(absolute_sigma=True) == pytest.approx(np.diag(signs**2) - np.outer(signs, signs) / 3)


def test_a_product_that_is_a_stage():
    matrix, data = RANDOM.normal(size=(450, 40)), RANDOM.normal(size=450)
    problem = nb.Problem(lambda x: (torch.tensor(matrix) @ x - torch.tensor(data)).abs().sum(), np.zeros(40))
    assert problem._instance.model.engine.stages
    assert problem.solve().fun == pytest.approx(least_deviations(matrix, data), rel=1e-9)


def test_beside_an_assert_and_an_eager_function():
    def guarded(x):
        assert lasso(x).isfinite()
        return lasso(x)

    assert_shrunk(nb.Problem(guarded, ZERO).solve())
    with pytest.warns(nb.PerformanceWarning):
        problem = nb.Problem(lasso, ZERO, constraints=nb.Constraint(lambda x: x[x > 5].sum() + x.sum(), upper=9))
    assert_shrunk(problem.solve())


@pytest.mark.parametrize(("unit", "scale"), [(1e-9, None), (1e9, None), (1e9, 1e9)])
def test_in_other_units(unit, scale):
    result = nb.Problem(lambda x: lasso(x / unit), ZERO, scale=scale).solve()
    assert_close(result.x / unit, F.softshrink(Y, 0.5), rtol=1e-10, atol=0)


def test_the_problem_as_written_follows_a_lifted_one_that_fails():
    mask, iterations = torch.tensor([0.0, -torch.inf]).double(), []
    problem = nb.Problem(lambda x: x.square().sum() + (x + mask).max(), [1.0, 1.0])
    result = problem.solve(callback=lambda state: iterations.append(state.iteration))
    assert result.success and result.x.tolist() == pytest.approx([-0.5, 0]) and "as written" in result.attempts[-1].note
    assert iterations == list(range(result.nit + 1)) and result.history["fun"].size == result.nit + 1


def test_a_kink_that_drifts_onto_a_plateau_is_no_solution():
    def objective(x):
        return 1e-4 * (0.5 * (x - 1).square() + 0.2 * (x.abs() - 1).tanh()).sum()

    result = nb.Problem(objective, [1.0]).solve()
    (slope,) = torch.autograd.grad(objective(x := result.x.requires_grad_()), x)
    assert result.success and abs(slope) < 1e-10


def test_a_wide_maximum_keeps_its_factors_sparse():
    """Its variable has all the rows as neighbours, so any pivots that waited for it would make one dense front."""
    y = torch.tensor(RANDOM.normal(size=3000))
    result = nb.Problem(lambda x: 0.5 * (x - y).square().sum() + 1e4 * x.abs().max(), np.zeros(3000)).solve()
    assert result.success and not result.x.abs().max() > 1e-12


def test_many_cases_are_as_their_own_solves():
    ball = nb.Constraint(lambda x, p: x.abs().sum(), upper=50)
    problem = nb.Problem(
        lambda x, p: (A @ x - p["b"]).abs().sum() + p["weight"] * x.abs().sum(),
        ZERO + 0.1,
        params={"b": B, "weight": 1.0},
        constraints=ball,
    )
    cases = [{"params": {"b": RANDOM.normal(size=20), "weight": weight}} for weight in (3.0, 1.0, 2.0)]
    cases += [{"lower": 0}, {"limits": {"0": (None, 0.1)}}, {"warm_start": problem.solve()}]
    results = problem.solve_many(cases)
    assert all(type(result) is not nb.Result for result in results[:5]), "the native loop should take these"
    for case, result in zip(cases, results, strict=True):
        alone = problem.solve(**case)
        assert_close(result.state_dict(), alone.state_dict())
        assert_close((result.x, result.constraints, result.fun), (alone.x, alone.constraints, alone.fun))


def test_a_case_whose_param_has_the_other_sign_is_not_lifted_with_the_rest():
    problem = nb.Problem(lambda x, p: (x - 1).square().sum() + p["w"] * x.abs().sum(), [1.0], params={"w": 3.0})
    results = problem.solve_many([{"params": {"w": w}} for w in (3.0, -1.0, 1.0)])
    assert [result.x.item() for result in results] == pytest.approx([0, 1.5, 0.5])


def test_check_lists_the_lifted_lines_and_finds_no_fault():
    report = nb.Problem(lasso, ZERO).check()
    assert report.ok and report.lifted == [f"abs at {__file__}:{lasso.__code__.co_firstlineno + 1}"]
    assert report.lifted[0] in repr(report)


def test_explain_says_why_a_kink_that_stalls_a_solve_is_not_lifted():
    sphere = {"sphere": nb.Constraint(lambda x: x.abs().sum(), equals=1)}
    explained = nb.Problem(distance, ZERO + 1, constraints=sphere).solve(max_iter=5).explain()
    assert "not lifted since constraint 'sphere' limits it from both sides" in " ".join(explained.split())
