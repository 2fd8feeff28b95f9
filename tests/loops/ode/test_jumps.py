"""A jump of the rate that moves has no derivative through odeint. All that only looks like one has the true one."""

import math

import numpy as np
import pytest
import torch

import nlpbridge as nb
from nlpbridge.compiler.held import odeint
from tests.loops.ode.models import close, t

both_methods = pytest.mark.parametrize("method", ["radau", "dopri5"])
WORDS = r"rate jumps at t = .* Smooth the jump"


def friction(time, y, force):
    return torch.stack([y[1], force - 0.3 * y[1].sign()])


def thermostat(time, y, x):
    return torch.stack([torch.where(y[1] < 1, x, 0.0) - 0.5 * y[0], y[0] - 0.2 * y[1]])


# Each gives the rate, the start and the times for a variable x, which is 1.1.
MOVING = {
    "where": lambda x: (lambda time, y: torch.where(y > 1, 2 * x, x), 0.0, [0, 2]),
    "friction": lambda x: (lambda time, y: friction(time, y, -x), [0, 1], [0, 2]),
    "held by friction": lambda x: (lambda time, y: friction(time, y, x - 1.1), [0, 0], [0, 2]),
    "from above": lambda x: (lambda time, y: torch.where(y > 1, -2 * x, -x), 2.0, [0, 1]),
    "by a norm": lambda x: (lambda time, y: x + 0.5 * y / y.norm(), [-1.0], [0, 3]),
    "backwards": lambda x: (lambda time, y: x + (y < -1), 0.0, [2, 1, 0]),
    "at a late time": lambda x: (lambda time, y: x + (y > 1e6 + 1 - time), 0.0, [1e6, 1e6 + 2]),
    "floor": lambda x: (lambda time, y: x + y.floor(), 0.5, [0, 1]),
    "quotient": lambda x: (lambda time, y: x + 0.5 * (y - 1) / (y - 1).abs(), 0.0, [0, 3]),
    "thermostat": lambda x: (lambda time, y: thermostat(time, y, x), [0, 0], [0, 3]),
    "by the start": lambda x: (lambda time, y: 1.0 + (y > 2), x, [0, 2]),
    "switching time": lambda x: (lambda time, y: (time > x) * 1.0 - y, 0.0, [0, 2]),
    "with another use": lambda x: (lambda time, y: (time > x) * 1.0 - x * y, 0.0, [0, 2]),
    "on one of the times": lambda x: (lambda time, y: (time > x) * 1.0 - x * y, 0.0, [0, 1.1, 2]),
    "a delay of zero": lambda x: (lambda time, y, delay=x - 1.1: (time > 1 + delay) * 1.0 - y, 0.0, [0, 2]),
    "a varying end": lambda x: (lambda time, y: (time > 0.7) * 1.0 - y, 0.0, [0, x]),
    "after a fixed jump": lambda x: (lambda time, y: x + 9.0 * (time > 0.5) + 1e-3 * (y > 0.56), 0.0, [0, 1]),
    "one of a batch": lambda x: (lambda time, y: x + y.sin() + 1e-3 * (y > 60), t(range(50)) * 1.2, [0, 1]),
}


def end(case, x, **options):
    return nb.odeint(*case(x), **options)[-1].sum()


@both_methods
@pytest.mark.parametrize("name", MOVING)
def test_a_moving_jump_has_values_but_no_derivative(name, method):
    x = t(1.1).requires_grad_()
    value = end(MOVING[name], x, method=method)
    with torch.no_grad():
        close(value, end(MOVING[name], x, method=method), 1e-5)
    with pytest.raises(nb.ModelError, match=WORDS):
        (value + x).backward()
    problem = nb.Problem(lambda x: end(MOVING[name], x, method=method), 1.1, engine="compiled")
    assert problem.objective([1.1]) == pytest.approx(value.item(), 1e-5)
    with pytest.raises(nb.ModelError, match=WORDS):
        problem.gradient([1.1])


def huber(y):
    return torch.where(y.abs() < 1, y * y / 2, y.abs() - 0.5)


# With the closed form of the end.
HARMLESS = {
    "abs": (lambda x: (lambda time, y: 1 + y.abs(), -x, [0, 2]), lambda x: math.exp(2) / (1 + x) - 1),
    "clamp": (lambda x: (lambda time, y: y.clamp(min=2), x, [0, 1]), lambda x: 2 * (x / 2).exp()),
    "huber": (lambda x: (lambda time, y: huber(x * time), 0.0, [0, 2]), lambda x: 1 / (6 * x) + 2 * x - 1),
    "drag": (
        lambda x: (lambda time, y: (x - time).sign() * (x - time) ** 2, 0.0, [0, 2]),
        lambda x: (x**3 - (2 - x) ** 3) / 3,
    ),
    "never reached": (
        lambda x: (lambda time, y: torch.where(y > 1.0001, 5.0, x * (1 - y)), 0.0, [0, 9]),
        lambda x: 1 - (-9 * x).exp(),
    ),
    "fixed time": (lambda x: (lambda time, y: -x * y * (time > 0.7), x, [0, 2]), lambda x: x * (-1.3 * x).exp()),
    "fixed stairs": (lambda x: (lambda time, y: x * x * time.floor(), 0.0, [0, 1, 2.5]), lambda x: 2 * x * x),
    "leaving rest": (lambda x: (lambda time, y: friction(time, y, x * x), [0, 0], [0, 2]), lambda x: 4 * (x * x - 0.3)),
    "steep": (lambda x: (lambda time, y: (1e4 * (time - x)).tanh(), x * x, [0, 2]), lambda x: x * x + 2 - 2 * x),
}


@both_methods
@pytest.mark.parametrize("name", HARMLESS)
def test_what_only_looks_like_one_has_its_derivative(name, method):
    (case, exact), x = HARMLESS[name], t(1.1).requires_grad_()
    (expected,) = torch.autograd.grad(exact(x), x)
    assert torch.autograd.grad(end(case, x, method=method), x)[0].item() == pytest.approx(expected.item(), 2e-3)
    problem = nb.Problem(lambda x: end(case, x, method=method), 1.1, engine="compiled")
    assert problem.gradient([1.1])[0] == pytest.approx(expected.item(), 2e-3)


@both_methods
@pytest.mark.parametrize(
    ("size", "rtol", "count"), [(2e-6, 1e-8, 2), (1e-6, 1e-8, 200), (1e-5, 1e-6, 2), (5e-3, 1e-3, 2), (0, 1e-8, 2)]
)
def test_small_jumps_in_any_units(method, size, rtol, count):
    def grown(x):
        gain, level, step, unit, hour = x

        def rate(time, y):
            return gain * y * (1 + step * (y > level * unit)) / hour

        return nb.odeint(rate, unit, hour * t(np.linspace(0, 2, count)), method=method, rtol=rtol)[-1] / unit

    problem, rng = nb.Problem(grown, [1, 2, 0, 1, 1], engine="compiled"), np.random.default_rng(0)
    for _ in range(30):
        x = [rng.uniform(0.8, 2), rng.uniform(1.1, 4), size, 10 ** rng.uniform(-12, 12), 10 ** rng.uniform(-9, 9)]
        if size:
            with pytest.raises(nb.ModelError, match=WORDS):
                problem.gradient(x)
        else:
            assert problem.gradient(x)[0] == pytest.approx(2 * math.exp(2 * x[0]), 1e-6)


# Each rises by one at about y = 1.5.
STEPS = {
    "comparison": lambda y: y > 1.5,
    "sign": lambda y: (y - 1.5).sign() / 2,
    "floor": lambda y: (y / 1.5).floor(),
    "cast": lambda y: (y / 1.5).long(),
    "remainder": lambda y: (y - y % 1.5) / 1.5,
    "quotient": lambda y: (y - 1.5) / (y - 1.5).abs() / 2,
    "angle": lambda y: torch.atan2(y - 1.5, t(-1.0)) / (2 * math.pi),
    "argmax": lambda y: torch.stack([t(1.5), y]).argmax(),
    "table": lambda y: t([0, 1]).take(torch.bucketize(y, t([1.5]))),
    "detached": lambda y: y.detach() > 1.5,
}


@both_methods
@pytest.mark.parametrize(("size", "rtol"), [(3e-6, 1e-8), (5e-3, 1e-3)])
@pytest.mark.parametrize("name", STEPS)
def test_a_jump_that_no_error_estimate_shows_is_found_by_its_operation(name, size, rtol, method):
    def case(x):
        return lambda time, y: x * y + size * STEPS[name](y).double(), 1.0, [0, 0.8]

    x = t(1.1).requires_grad_()
    with pytest.raises(nb.ModelError, match=WORDS):
        end(case, x, method=method, rtol=rtol).backward()
    problem = nb.Problem(lambda x: end(case, x, method=method, rtol=rtol), 1.1, engine="compiled")
    if name == "table":  # such a rate stays native, which cannot raise
        assert np.isnan(problem.gradient([1.1]))
    else:
        with pytest.raises(nb.ModelError, match=WORDS):
            problem.gradient([1.1])


@both_methods
def test_sides_that_meet_but_for_float32_constants_have_a_derivative(method):
    knee = torch.tensor(1.3).double()

    def case(x):
        return lambda time, y: torch.where(y < 1.3, x * y, x * knee), 1.0, [0, 2]

    x = t(1.1).requires_grad_()
    assert torch.autograd.grad(end(case, x, method=method), x)[0].item() == pytest.approx(2.6, 2e-3)


def test_an_interpolants_cells_are_not_searched_for_jumps(monkeypatch):
    curve, found, decisions_in = nb.Interpolant([t([0, 1, 2, 3])], t([0, 1, 3, 4])), [], odeint.decisions_in
    monkeypatch.setattr(odeint, "decisions_in", lambda *given: found.append(decisions_in(*given)) or found[-1])
    problem = nb.Problem(lambda x: nb.odeint(lambda time, y: x + curve(y), 0.0, [0, 1])[-1], 1.1)
    assert problem.gradient([1.1]) > 0 and found and not any(map(any, found))


@pytest.mark.parametrize("state", [torch.float32, torch.float64])
@pytest.mark.parametrize("delay", [0.0, 1e-3, 0.3])
def test_a_float32_delay(state, delay):
    delay, start = torch.tensor(delay, dtype=torch.float32, requires_grad=True), torch.ones(2, dtype=state)
    found = nb.odeint(lambda time, y: 0.01 * (time > 1 + delay) - delay * y, start, [0, 2], method="dopri5")
    with pytest.raises(nb.ModelError, match=WORDS):
        found.sum().backward()


def test_a_jump_in_an_algebraic_equation_or_a_python_branch():
    x = t(1.1).requires_grad_()
    for found in (
        nb.odeint(lambda time, y: [y[1], y[1] - x - (y[0] > 1) * 1.0], [0, 0], [0, 2], algebraic=[False, True]),
        nb.odeint(lambda time, y: 2 * x if y > 1 else x, 0.0, [0, 2]),
    ):
        with pytest.raises(nb.ModelError, match=WORDS):
            found.sum().backward()


@both_methods
def test_the_second_derivative_across_a_fixed_jump_against_differences(method):
    def rows(x):
        return nb.odeint(lambda time, y: torch.where(time > 0.7, -x[0] * y * y, x[1]), x[1], [0, 2], method=method)[1]

    problem, x, moves = nb.Problem(rows, [1.1, 0.6]), np.array([1.1, 0.6]), 1e-3 * np.eye(2)
    slopes = [(problem.objective(x + move) - problem.objective(x - move)) / 2e-3 for move in moves]
    bends = [(problem.gradient(x + move) - problem.gradient(x - move)) / 2e-3 for move in moves]
    close(problem.gradient(x), np.array(slopes), 1e-2)
    close(problem.hessian_matrix(x, np.zeros(0), 1.0).toarray(), np.array(bends), 1e-2)


def miss(x):
    return (end(MOVING["where"], x, method="dopri5", rtol=1e-6) - 4) ** 2


@pytest.mark.parametrize(
    ("engine", "solver"),
    [
        ("compiled", "nlpbridge"),
        ("compiled", "l-bfgs-b"),
        pytest.param("compiled", "ipopt", marks=pytest.mark.ipopt),
        ("compiled", "nelder-mead"),  # whose result is judged by derivatives
        ("eager", "slsqp"),
    ],
)
def test_a_solve_that_comes_to_such_a_path_ends_with_the_message(engine, solver):
    with pytest.raises(nb.ModelError, match=WORDS):
        nb.Problem(miss, 0.2, engine=engine).solve(solver)


@pytest.mark.parametrize("is_a_param", [True, False])
def test_a_layer_has_no_derivative_by_a_switching_time(is_a_param):
    lag = t(0.5).requires_grad_()

    def gap(x, p):
        switch = p["lag"] if is_a_param else lag
        return (nb.odeint(lambda time, y: x * (time > switch), 0.0, [0, 2], method="dopri5")[1] - p["goal"]) ** 2

    layer = nb.Layer(nb.Problem(gap, 1.0, params={"lag": 0.5, "goal": 3.0}))
    with pytest.raises(nb.ModelError, match=WORDS):
        layer({"lag": lag} if is_a_param else {}).backward()


def test_the_rounding_of_a_float32_rate_is_no_jump():
    def total(gain, dtype):
        def rate(time, y):
            return gain * (1 - (y.to(dtype) + 0.3).sin()).double() - y

        return torch.autograd.grad(nb.odeint(rate, 0.0, [0, 9], method="dopri5")[1], gain)[0]

    close(*(total(t(1.1).requires_grad_(), dtype) for dtype in (torch.float32, torch.float64)), 1e-5)


@both_methods
def test_a_smooth_rate_is_seldom_searched(method):
    def calls(is_watched):
        gain, count = t(1.5).requires_grad_(is_watched), [0]

        def rate(time, y):
            count[0] += 1
            return torch.stack([y[1], -y[0].sin() - 0.1 * y[1]]) + 0 * (gain > 0)

        nb.odeint(rate, [2, 0], [0, 10], method=method)
        return count[0]

    assert calls(False) < calls(True) < 1.1 * calls(False)
