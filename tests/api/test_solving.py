"""What solve returns, and how it ends."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import HS071_FUN, HS071_X, IPOPT, f64, hs071, rosenbrock, squares

CONSTRAINED = [IPOPT, "SLSQP", "trust-constr"]


@pytest.mark.parametrize("solver", CONSTRAINED)
def test_hs071_reaches_the_published_optimum_in_silence(solver, capfd):
    problem = hs071()
    result = problem.solve(solver.swapcase())
    assert result.success and result is problem.last_result
    assert result.solver.lower() == solver.lower()
    assert result.fun == pytest.approx(HS071_FUN, abs=1e-3)
    assert_allclose(result.x, HS071_X, atol=1e-3)
    assert result.constraints["sphere"].item() == pytest.approx(40)
    x = result.x
    gradient = torch.func.grad(lambda x: x[0] * x[3] * x[:3].sum() + x[2])(x)
    pull = result.multipliers["product"] * x.prod() / x + result.multipliers["sphere"] * 2 * x
    assert_allclose(gradient + pull + result.bound_multipliers, 0, atol=1e-3)
    assert len(result.history["fun"]) == len(result.history["violation"]) > 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("solver", CONSTRAINED)
def test_maximize_reports_the_users_sign_except_in_the_multipliers(solver):
    states = []
    problem = nb.Problem(
        lambda x: 10 - squares(x - 3), 0, constraints={"cap": nb.Constraint(lambda x: x, upper=1)}, maximize=True
    )
    result = problem.solve(solver, callback=states.append)
    assert result.x.shape == ()
    assert_allclose([result.fun, result.history["fun"][-1], states[-1].fun], 6, atol=1e-2)
    assert result.multipliers["cap"].item() == pytest.approx(4, abs=1e-2)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_feasibility_problem_has_no_objective(solver):
    rows = nb.Constraint(lambda x: [squares(x), x[0] - x[1]], equals=[8, 0])
    result = nb.Problem(None, [1, 3], constraints=rows).solve(solver)
    assert result.success and result.fun == 0
    assert_allclose(result.x, [2, 2], atol=1e-6)


def test_the_callback_sees_the_users_structure():
    states = []
    nb.Problem(lambda v: squares(v["a"] - 1) + v["b"] ** 2, {"a": torch.zeros(2, 3), "b": 4}).solve(
        "BFGS", callback=states.append
    )
    assert [state.iteration for state in states] == list(range(len(states)))
    assert states[0].x["b"] == 4 and states[0].fun == 22
    assert_allclose(states[-1].x["a"], np.ones((2, 3)), atol=1e-6)


def test_functions_are_first_called_strictly_inside_the_bounds():
    def entropy(x):
        if (x[:3] * (1 - x[:3]) <= 0).any():
            raise AssertionError("called on or outside a bound")
        return (x * x.log()).sum()

    result = nb.Problem(entropy, [0, 1, -5, 0], lower=[0, 0, 0, 2], upper=[1, 1, 1, 2]).solve("SLSQP", x0=[0.5] * 4)
    assert_allclose(result.x, [1 / np.e] * 3 + [2], atol=1e-3)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
@pytest.mark.parametrize("error", [KeyboardInterrupt(), ZeroDivisionError("mine")], ids=["ctrl-c", "error"])
def test_an_exception_arrives_unchanged_and_the_last_iterate_is_kept(solver, error):
    problem, states = nb.Problem(rosenbrock, [-1.2, 1]), []

    def interrupt(state):
        states.append(state)
        if state.iteration == 4:
            raise error

    with pytest.raises(type(error)) as raised:
        problem.solve(solver, callback=interrupt)
    assert raised.value is error and states[-1].iteration == 4
    assert not problem.last_result.success
    assert_allclose(problem.last_result.x, states[-1].x)
    assert_allclose(problem.solve(solver, warm_start=problem.last_result).x, [1, 1], atol=1e-4)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
def test_limits_on_iterations_and_time_return_the_iterate_reached(solver):
    problem = nb.Problem(rosenbrock, [-1.2, 1])
    result = problem.solve(solver, max_iter=3)
    assert (result.status, result.nit, result.success) == (nb.Status.ITERATION_LIMIT, 3, False)
    assert result.fun == pytest.approx(rosenbrock(result.x).item()) and result.fun < 24.2
    result = problem.solve(solver, max_time=0.05, callback=lambda state: time.sleep(0.03))
    assert result.status is nb.Status.TIME_LIMIT
    assert result.fun == pytest.approx(rosenbrock(result.x).item())


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_grad_mode_makes_no_difference(mode, engine):
    with mode():
        start, target = torch.zeros(2), f64([1, 2])
        problem = nb.Problem(lambda x, p: squares(x * target - p["b"]), start, params={"b": target}, engine=engine)
        gradient = problem.gradient(problem.x0)
        result = problem.solve("trust-exact")
        assert not torch.is_grad_enabled()
    assert_allclose(gradient, [-2, -8])
    assert_allclose(result.x, [1, 1], atol=1e-6)
    assert not result.x.is_inference()


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_the_users_tensors_and_torchs_settings_never_change(engine):
    start, weight, target = (torch.tensor([1.0, 2.0], requires_grad=True) for _ in range(3))
    problem = nb.Problem(lambda x, p: squares(weight * x - p["t"]), start, params={"t": target}, engine=engine)
    result = problem.solve("trust-exact")
    for tensor in (start, weight, target):
        assert tensor.tolist() == [1, 2] and tensor.grad is None and tensor.dtype == torch.float32
    assert result.x.grad_fn is None and not result.x.requires_grad
    assert torch.get_default_dtype() == torch.float32 and torch.is_grad_enabled()
    assert not torch.cuda.is_initialized() or torch.cuda.is_available()


def test_changed_python_state_is_used_by_the_next_solve_even_when_the_rows_change():
    state = {"target": 1.0, "capped": 1}
    problem = nb.Problem(
        lambda x: squares(x - state["target"]),
        [0, 0],
        constraints=nb.Constraint(lambda x: x[: state["capped"]], upper=0.5),
    )
    assert_allclose(problem.solve("SLSQP").x, [0.5, 1], atol=1e-6)
    state["target"] = 3.0
    assert_allclose(problem.solve("SLSQP").x, [0.5, 3], atol=1e-6)
    state["capped"] = 2
    assert_allclose(problem.solve("SLSQP").x, [0.5, 0.5], atol=1e-6)
    assert problem.m == len(problem.cu) == len(problem.constraints(problem.x0)) == 2


def test_state_that_changes_during_a_solve_is_answered_with_a_second_solve():
    state = {"target": 1.0}
    problem = nb.Problem(lambda x: squares(x - state["target"]), [0.0])
    result = problem.solve("BFGS", callback=lambda _: state.update(target=2.0))
    assert result.success
    assert_allclose(result.x, [2], atol=1e-6)


def test_state_that_keeps_changing_is_never_a_success():
    state = {"target": 1.0}
    problem = nb.Problem(lambda x: squares(x - state["target"]), [0.0])
    result = problem.solve("BFGS", callback=lambda _: state.update(target=state["target"] + 1))
    assert result.status is nb.Status.FAILED
    assert "objective" in result.message


def test_set_up_is_reported_once():
    problem = hs071()
    first, second = problem.solve("trust-constr"), problem.solve("trust-constr")
    assert {"setup", "solver", "objective", "gradient", "constraints", "jacobian"} <= first.timings.keys()
    assert first.timings["setup"].seconds > second.timings["setup"].seconds
    assert first.timings["objective"].calls >= first.nit / 2


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_one_problem_solved_from_two_threads_gives_right_answers(solver, engine):
    layer = torch.nn.Linear(1, 2, bias=False)
    problem = nb.Problem(
        lambda net, p: squares(net(torch.ones(1)) - p["target"]),
        layer,
        constraints=nb.Constraint(lambda net, p: net.weight.sum(), equals=0),
        params={"target": [0, 0]},
        engine=engine,
    )
    together = threading.Barrier(2, timeout=30)

    def work(first):
        together.wait()
        return [problem.solve(solver, params={"target": [2 * k, 0]}).x["weight"][0, 0] for k in range(first, first + 5)]

    with ThreadPoolExecutor(2) as pool:
        assert_allclose(np.concatenate(list(pool.map(work, [0, 5]))), np.arange(10), atol=1e-5)


@pytest.mark.cuda
def test_results_come_back_on_the_device_of_x0(device):
    target = torch.tensor([1.0, 2.0], device=device)
    problem = nb.Problem(
        lambda x: squares(x - target), torch.zeros(2, device=device), constraints=nb.Constraint(torch.sum, upper=1)
    )
    result = problem.solve("SLSQP")
    assert {part.device.type for part in (result.x, result.multipliers["0"], result.bound_multipliers)} == {device}
    assert_allclose(result.x.cpu(), [0, 1], atol=1e-6)
