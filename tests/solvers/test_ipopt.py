"""IPOPT's own traps, by both routes."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from nlpbridge import solvers
from nlpbridge.errors import PerformanceWarning, SolverError
from nlpbridge.solvers import Status
from nlpbridge.solvers.backends.ipopt import c_route, library
from tests.solvers import problems
from tests.solvers.conftest import IPOPT_ROUTES, over
from tests.solvers.problems import INF, Dense, bowl, hs071, nearest, separable, warm

pytestmark = pytest.mark.ipopt
both_routes = over(IPOPT_ROUTES)


@pytest.mark.cyipopt
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not show a module's dependencies")
def test_the_c_interface_is_used_and_the_fallback_announces_itself(monkeypatch):
    direct = solvers.solve(None, hs071(options={"linear_solver": "mumps"}))  # which the fallback always has
    monkeypatch.setattr(library, "load", lambda: None)
    with pytest.warns(PerformanceWarning, match="cyipopt.Problem"):
        fallback = solvers.solve("IPOPT", hs071())
    assert_array_equal(direct.history["fun"], fallback.history["fun"])
    assert_array_equal(direct.multipliers, fallback.multipliers)


@both_routes
def test_options_of_any_fitting_type(solve):
    given = {
        "tol": 1,
        "max_iter": 40.0,
        "acceptable_iter": np.int64(3),
        "mu_init": np.float32(0.5),
        "expect_infeasible_problem": np.False_,
        "mu_strategy": np.str_("adaptive"),
    }
    outcome = solve(hs071(options=given, tol=1e-12, max_iter=1))
    assert outcome.success
    passed = [outcome.raw["options"][name] for name in given]
    assert passed == [1.0, 40, 3, 0.5, "no", "adaptive"]
    assert [type(value) for value in passed] == [float, int, int, float, str, str]


@both_routes
@pytest.mark.parametrize(
    ("name", "value"),
    [("tol", -1), ("tol", np.nan), ("max_iter", 2.5), ("max_iter", 2**40), ("mu_strategy", "fast"), ("tol", None)],
)
def test_a_bad_value_is_named_with_ipopts_description(solve, name, value, capfd):
    with pytest.raises(SolverError, match=f"option '{name}' cannot be .*\n{name} "):
        solve(hs071(options={name: value}))
    assert capfd.readouterr() == ("", "")


@both_routes
def test_a_linear_solver_that_is_not_installed(solve):
    with pytest.raises(SolverError, match="linear_solver"):
        solve(hs071(options={"linear_solver": "wsmp"}))
    try:
        assert solve(hs071(options={"linear_solver": "ma57"})).success
    except SolverError as error:
        assert "ma57" in str(error)


@both_routes
def test_an_options_file_counts_only_when_asked_for(solve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ipopt.opt").write_text("max_iter 1\n")
    assert solve(hs071()).success
    assert solve(hs071(options={"option_file_name": tmp_path / "ipopt.opt"})).nit == 1


@both_routes
def test_an_output_file_is_complete_when_the_solve_returns(solve, tmp_path):
    solve(hs071(options={"output_file": tmp_path / "log", "file_print_level": 5}))
    assert "EXIT: Optimal Solution Found" in (tmp_path / "log").read_text()


@both_routes
def test_one_solves_options_and_limits_do_not_reach_the_next(solve):
    for _ in range(2):
        assert solve(hs071(options={"max_iter": 2})).nit == 2
        assert solve(hs071()).fun == pytest.approx(problems.HS071_FUN)
        for limit in range(38, 44):
            assert solve(hs071(cl=[25, limit], cu=[INF, limit])).constraints[1] == pytest.approx(limit)


@both_routes
def test_a_warm_start_saves_iterations(solve):
    cold = solve(hs071())
    assert solve(warm(hs071(), cold)).nit <= 1
    moved = hs071(cl=[25.25, 40.4], cu=[INF, 40.4])
    again = solve(warm(moved, cold))
    assert again.nit <= 4 < cold.nit
    assert again.fun == pytest.approx(solve(moved).fun)
    assert solve(warm(bowl(), solve(bowl()))).nit == 0


@both_routes
def test_constant_derivatives_are_evaluated_once_or_twice(solve):
    outcome = solve(nearest([1, 2, 3], [[1, 1, 1], [1, -1, 0]], cl=[1, 0], cu=[1, INF], lb=0))
    assert_allclose(outcome.x, [0, 0, 1], atol=1e-3)
    assert outcome.nit > 4
    assert outcome.timings["jacobian"].calls <= 2 and outcome.timings["hessian"].calls == 1


@both_routes
@pytest.mark.parametrize(("limits", "constant"), [({"cl": [1, -INF]}, "c"), ({"cl": [-INF, 4]}, "d")])
def test_only_the_linear_kind_of_row_is_called_constant(solve, limits, constant):
    task = nearest([3, 2], [[1, -1], [0, 0]], cu=[1, 4], x0=[1, 1], **limits)
    evaluator = task.evaluator
    evaluator.g, evaluator.dg = lambda x: [x[0] - x[1], x @ x], lambda x: [[1, -1], 2 * x]
    evaluator.d2g = lambda x: [np.zeros((2, 2)), 2 * np.eye(2)]
    evaluator.linear, evaluator.quadratic = [True, False], False
    outcome = solve(task)
    assert outcome.success and outcome.x @ outcome.x == pytest.approx(4)
    assert [name for name in outcome.raw["options"] if name.endswith("constant")] == [f"jac_{constant}_constant"]


@both_routes
def test_the_hessian_option_wins_over_the_argument(solve):
    task = hs071(options={"hessian_approximation": "limited-memory"})
    assert solve(task).success and not task.evaluator.calls["hessianstructure"]
    assert solve(hs071(hessian="limited-memory", options={"hessian_approximation": "exact"})).timings["hessian"].calls


@both_routes
def test_bounds_are_relaxed_only_on_request(solve):
    assert 1 <= solve(nearest([0], lb=1)).x[0] < 1 + 1e-8
    relaxed = solve(nearest([0], lb=1, options={"bound_relax_factor": 1e-5}))
    assert relaxed.raw["x"][0] == pytest.approx(1 - 1e-5, abs=1e-7) and relaxed.x[0] == 1


@both_routes
def test_inequalities_that_leave_no_interior(solve):
    outcome = solve(nearest([1, 2], [[1, 1], [1, 1]], cl=[1, -INF], cu=[INF, 1]))
    assert outcome.status is Status.SOLVED
    assert_allclose(outcome.x, [0, 1], atol=1e-6)


@both_routes
def test_a_steep_start_does_not_loosen_the_tolerance(solve):
    # Scaled by the gradient at the start, 4e12, the problem looks solved long before it is.
    outcome = solve(separable(lambda x: 1e12 * x**4, lambda x: 4e12 * x**3, lambda x: 12e12 * x**2, [1.0]))
    assert outcome.success and outcome.optimality <= 1e-4


@both_routes
def test_more_equalities_than_variables(solve):
    task = nearest([5], [[1], [2]], cl=[1, 2], cu=[1, 2], x0=[3])
    outcome = solve(task)
    assert outcome.status is Status.SOLVED and outcome.x == pytest.approx([1])
    assert outcome.fun == task.evaluator.f(outcome.x) > 0


@both_routes
def test_a_square_system(solve):
    limits = {"cl": [3, 1], "cu": [3, 1]}
    outcome = solve(nearest([0, 0], [[1, 1], [1, -1]], **limits))
    assert outcome.success
    assert_allclose([*outcome.x, *outcome.multipliers], [2, 1, -3, -1], atol=1e-6)


@both_routes
def test_iterates_stay_true_through_the_restoration_phase(solve):
    objective = (lambda x: x.sum(), np.ones_like, lambda x: np.zeros((2, 2)))
    rows = (lambda x: [x @ x, x[0] * x[1]], lambda x: [2 * x, x[::-1]], lambda x: [2 * np.eye(2), 1 - np.eye(2)])
    evaluator, seen = Dense(2, *objective, 2, *rows), []
    outcome = solve(problems.task(evaluator, [2, -0.5], cl=[-INF, 2], cu=[1, INF], callback=seen.append))
    assert outcome.status is Status.INFEASIBLE
    assert [state.iteration for state in seen] == list(range(outcome.nit + 1))
    for state in seen:
        assert state.fun == state.x.sum()
        assert state.violation == pytest.approx(max(state.x @ state.x - 1, 2 - state.x.prod()))


@both_routes
def test_an_exception_in_a_structure_arrives_before_ipopt_starts(solve):
    task = hs071()
    task.evaluator.jacobianstructure = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        solve(task)


@both_routes
def test_more_entries_than_32_bit_indices_can_count(solve):
    task = hs071()
    task.evaluator.hessianstructure = lambda: (np.broadcast_to(0, 2**31),) * 2
    with pytest.raises(SolverError, match="32-bit"):
        solve(task)


def test_a_traceback_holds_no_view_of_freed_memory():
    def fail(name):
        kept_for_debugging = name
        if name == "hessian":
            raise ValueError(kept_for_debugging)

    task = hs071()
    task.evaluator.hook = fail
    with pytest.raises(ValueError, match="hessian") as caught:
        solvers.solve("ipopt", task)
    frames = [entry.frame.f_locals for entry in caught.traceback]
    assert not any(c_route._is_view(value) for frame in frames for value in frame.values())
    assert frames[-1]["kept_for_debugging"] == "hessian"


@pytest.mark.parametrize("scale", [None, 1e3])
def test_the_history_is_the_same_whether_or_not_iterates_wait_in_the_log(scale):
    problem = nb.Problem(
        lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(),
        [-1.2, 1.0] * 15,
        constraints=nb.Constraint(lambda x: x.square().sum(), upper=25),
        scale=scale,
    )
    logged, direct = problem.solve("ipopt"), problem.solve("ipopt", max_time=1e3)
    assert logged.success and logged.nit == direct.nit > 20
    for name in ("fun", "violation", "dual_infeasibility", "barrier"):
        np.testing.assert_array_equal(logged.history[name], direct.history[name])
    assert (np.diff(logged.history["seconds"]) >= 0).all()
