"""Changed Python state is noticed exactly, wherever it acts."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import nlpbridge as nb
from tests.api.problems import f64, squares

FAR = np.array([9.0, 9.0])


def through_numpy(state):
    tensor = torch.zeros(2, dtype=torch.float64)
    tensor.numpy()[:] = state["number"]
    return tensor


def negate_two(state):
    state["large"][[3, 700]] *= -1


CHANGES = {
    "number": (lambda x, s: x * s["number"], lambda s: s.update(number=-2.0)),
    "keyword": (lambda x, s: x.clamp(max=s["number"] + 3), lambda s: s.update(number=3.0)),
    "list": (lambda x, s: x * torch.tensor([s["number"], 1]), lambda s: s.update(number=3.0)),
    "slice": (lambda x, s: x[s["start"] :], lambda s: s.update(start=1)),
    "operation": (lambda x, s: s["function"](x), lambda s: s.update(function=torch.cos)),
    "order": (lambda x, s: torch.sub(*[x, x * x][:: s["step"]]), lambda s: s.update(step=-1)),
    "tensor": (lambda x, s: x * s["tensor"], lambda s: s["tensor"].data.mul_(2)),
    "array": (lambda x, s: x * s["array"], lambda s: s["array"].fill(3)),
    "written by numpy": (lambda x, s: x * through_numpy(s), lambda s: s.update(number=3.0)),
    "signs in a large tensor": (lambda x, s: x * s["large"].mean(), negate_two),
    "part of a large tensor": (lambda x, s: x * s["large"][2:4], negate_two),
    "module": (lambda x, s: s["layer"](x), lambda s: s["layer"].weight.data.add_(1)),
    "scripted": (lambda x, s: s["scripted"](x), lambda s: s["scripted"].weight.data.add_(1)),
    "under vmap": (lambda x, s: torch.func.vmap(lambda v: v * s["tensor"])(x), lambda s: s["tensor"].add_(1)),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_that_acts_only_far_from_the_start(name):
    term, change = CHANGES[name]
    state = {"number": -1.0, "start": 0, "step": 1, "function": torch.sin, "tensor": f64([1, 2]), "array": np.ones(2)}
    state |= {"large": torch.ones(5000, dtype=torch.float64), "layer": nn.Linear(2, 2).double()}
    if name == "scripted":
        state["scripted"] = torch.jit.script(state["layer"])

    def cost(x):
        return squares(x) + term((x - 5).relu(), state).sum() * (x[0] - 5).relu()

    problem = nb.Problem(cost, [0.0, 0.0])
    capture, before = problem._model.capture, problem.objective(FAR)
    problem.refresh()
    assert problem._model.capture is capture
    change(state)
    assert not capture.is_current()
    problem.refresh()
    assert problem.objective(FAR) == pytest.approx(cost(f64(FAR)).item()) != before


@pytest.mark.filterwarnings("error")
def test_functions_that_share_a_large_constant_are_not_taken_to_have_changed():
    data = torch.ones(5000, dtype=torch.float64)
    problem = nb.Problem(
        lambda x: squares(x - data[:1]), [0.0], constraints=nb.Constraint(lambda x: x * data.mean(), 2)
    )
    assert problem._model.capture.is_current()


def obstacle_course(state):
    outside = nb.Constraint(lambda x: (state["radius"] - (x - 1.05).abs()).relu() ** 3, upper=1e-9)
    return nb.Problem(lambda x: squares(x - 1), [0.0], constraints=outside)


def test_an_obstacle_that_was_removed_is_no_longer_avoided():
    state = {"radius": 0.5}
    problem = obstacle_course(state)
    assert problem.solve("SLSQP").x < 0.6
    state["radius"] = 0.0
    assert_allclose(problem.solve("SLSQP").x, 1, atol=1e-6)


def test_a_callback_removes_it_during_the_solve():
    state = {"radius": 0.5}
    problem = obstacle_course(state)
    problem.solve("SLSQP")
    assert_allclose(problem.solve("SLSQP", callback=lambda _: state.update(radius=0.0)).x, 1, atol=1e-6)


def test_the_check_after_a_solve_runs_nothing_if_no_code_of_the_users_has_run():
    calls = []
    problem = nb.Problem(lambda x: calls.append(1) or squares(x - 1), [0.0])
    problem.solve("BFGS")
    calls.clear()
    assert problem._model.capture.disagreement(np.ones(1), [], called_back=False) is None and not calls


def test_an_eager_result_is_not_differentiated_after_a_change_far_from_the_start():
    state = {"weight": 1.0}
    problem = nb.Problem(lambda x: squares(x - 9) + state["weight"] * squares((x - 5).relu()), [0.0], engine="eager")
    result = problem.solve("BFGS")
    state["weight"] = 5.0
    with pytest.raises(nb.ModelError, match="has changed since this solve"):
        result.covariance()


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("writer_first", [True, False])
def test_reading_what_another_function_stored_is_refused(writer_first, engine):
    kept = {"heights": torch.zeros(3, dtype=torch.float64)}

    def writer(u):
        kept["heights"] = u.cumsum(0)
        return squares(kept["heights"])

    functions = [writer, lambda u: kept["heights"].sum() + u.sum()][:: 1 if writer_first else -1]
    with pytest.raises(nb.ModelError, match=r"test_digest.py:\d+.*computed from the variables and stored"):
        nb.Problem(functions[0], torch.zeros(3), constraints=nb.Constraint(functions[1], upper=1), engine=engine)


def test_a_log_kept_in_tensors_is_slow_but_right():
    calls = torch.zeros(())

    def cost(x):
        calls.data = calls + 1
        return squares(x - 2)

    with pytest.warns(nb.PerformanceWarning, match="compiled again for each solve"):
        assert_allclose(nb.Problem(cost, [0.0]).solve("BFGS").x, 2, atol=1e-6)
