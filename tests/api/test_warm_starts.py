"""State dicts, shifting, and solving again without running the Python."""

import io
import time

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from nlpbridge.api import solve
from tests.api.problems import IPOPT, f64, hs071, squares


def plan(runs=None):
    """Its solution is u = min(target, 2.5), and x equal to it."""

    def cost(v, p):
        if runs is not None:
            runs.append(None)
        return squares(v["plan"]["x"] - p["target"]) + (v["rest"] - 1) ** 2

    return nb.Problem(
        cost,
        {"plan": {"x": [0, 0, 0, 0], "u": [0, 0, 0, 0]}, "rest": 0},
        upper={"plan.u": 2.5},
        constraints={"tie": nb.Constraint(lambda v, p: v["plan"]["x"] - v["plan"]["u"], equals=0)},
        params={"target": [1, 2, 3, 4]},
    )


def layout(state):
    return {key: layout(item) for key, item in state.items()} if type(state) is dict else (state.dtype, *state.shape)


def test_the_stored_layout_is_fixed():
    """Users keep these in files: a later release must read this very layout."""
    file = io.BytesIO()
    torch.save(plan().solve("SLSQP").state_dict(), file)
    stored = torch.load(io.BytesIO(file.getvalue()))
    variables = {"plan": {"x": (torch.float64, 4), "u": (torch.float64, 4)}, "rest": (torch.float64,)}
    assert layout(stored) == {
        "x": variables,
        "multipliers": {"tie": (torch.float64, 4)},
        "bound_multipliers": variables,
    }
    assert_allclose(stored["multipliers"]["tie"], [0, 0, 1, 3], atol=1e-5)
    assert_allclose(stored["bound_multipliers"]["plan"]["u"], [0, 0, 1, 3], atol=1e-5)


@pytest.mark.ipopt
def test_a_stored_state_starts_a_solve_at_its_solution():
    held, x = f64([0, 0, 1, 3]), f64([1, 2, 2.5, 2.5])
    stored = {
        "x": {"plan": {"x": x, "u": x}, "rest": f64(1)},
        "multipliers": {"tie": held},
        "bound_multipliers": {"plan": {"x": 0 * x, "u": held}, "rest": f64(0)},
    }
    problem = plan()
    assert problem.solve(warm_start=stored).nit <= 2 < problem.solve(warm_start={"x": stored["x"]}).nit


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
@pytest.mark.parametrize(
    "state", [{}, {"x": {"rest": 3}}, {"multipliers": {}}, {"bound_multipliers": {"plan": {"u": [0, 0, 1, 3]}}}]
)
def test_anything_may_be_left_out(state, solver):
    seen = []
    assert plan().solve(solver, warm_start=state, callback=seen.append).fun == pytest.approx(2.5)
    assert seen[0].x["rest"] == state.get("x", {"rest": 0})["rest"]


def test_a_result_is_read_with_its_edits_and_its_state_is_a_copy():
    problem, seen = plan(), []
    result = problem.solve("SLSQP")
    state = result.state_dict()
    result.x["plan"]["x"][0] = 7
    result.x["rest"] = 5.0
    problem.solve("SLSQP", warm_start=result, callback=seen.append)
    assert (seen[0].x["plan"]["x"][0], seen[0].x["rest"]) == (7, 5)
    assert state["x"]["plan"]["x"][0] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("steps", "order"), [(0, [0, 1, 2, 3]), (1, [1, 2, 3, 3]), (2, [2, 3, 3, 3]), (9, [3] * 4)])
def test_shifted_moves_only_what_is_named(steps, order):
    result = plan().solve("SLSQP")
    state = result.shifted("plan.u", "tie", steps=steps)
    assert_array_equal(state["x"]["plan"]["u"], result.x["plan"]["u"][order])
    assert_array_equal(state["bound_multipliers"]["plan"]["u"], result.bound_multipliers["plan"]["u"][order])
    assert_array_equal(state["multipliers"]["tie"], result.multipliers["tie"][order])
    assert_array_equal(state["x"]["plan"]["x"], result.x["plan"]["x"])
    single = hs071().solve("SLSQP")
    assert_array_equal(single.shifted("x", steps=steps)["x"], single.x[order])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda p, r: r.shifted("tei"), "Did you mean 'tie'"),
        (lambda p, r: r.shifted("rest"), "single number"),
        (lambda p, r: r.shifted("tie", steps=-1), "steps must be"),
        (lambda p, r: p.solve(warm_start=r.x), "warm_start names 'plan'"),
        (lambda p, r: p.solve(warm_start={"x": {"rest": [1, 2]}}), "has shape"),
        (lambda p, r: p.solve(warm_start={"multipliers": {"tei": 0}}), "Did you mean 'tie'"),
        (lambda p, r: p.solve(warm_start={"multipliers": {"tie": [0]}}), "has shape"),
        (lambda p, r: p.solve(warm_start={"multipliers": [0] * 4}), "dict by constraint"),
        (lambda p, r: p.solve(recheck="no"), "recheck must be"),
    ],
)
def test_misuse_is_named(misuse, message):
    problem = plan()
    with pytest.raises(nb.ModelError, match=message):
        misuse(problem, problem.solve("SLSQP"))


def test_only_the_first_solve_runs_the_python_without_recheck():
    runs = []
    problem = plan(runs)
    runs.clear()
    problem.solve("SLSQP", recheck=False)
    assert runs
    runs.clear()
    assert problem.solve("SLSQP", recheck=False, params={"target": [0, 0, 0, 3.5]}).fun == pytest.approx(1)
    assert problem.with_params({"target": [0] * 4}).solve_many([{}], solver="SLSQP", recheck=False)[0].success
    assert not runs


def test_one_warning_when_rechecking_is_most_of_each_solve(monkeypatch):
    monkeypatch.setattr(solve, "_SECONDS_BEFORE_WARNING", 0.0)
    history = solve.History()
    for changed in [False] * 4 + [True] + [False] * 4:
        history.note_check(0.9, 1.0, changed)
    with pytest.warns(nb.PerformanceWarning, match="90% of each solve.*recheck=False"):
        history.note_check(0.9, 1.0, False)
    for _ in range(10):
        history.note_check(0.9, 1.0, False)


def test_waiting_is_not_counted_as_rechecking(monkeypatch):
    """Threads that share a problem wait for each other, and so does everything on a busy machine."""
    monkeypatch.setattr(solve, "_SECONDS_BEFORE_WARNING", 0.05)
    problem = nb.Problem(lambda x: time.sleep(0.02) or squares(x - 1), [0.0, 0.0])
    assert all(problem.solve("BFGS").success for _ in range(7))  # a warning would be an error
