"""No step passes over a brief pulse in time, however it is written. Each here has the area `WIDTH`, at about t = 5."""

import math

import numpy as np
import pytest
import torch

import nlpbridge as nb
from tests.loops.ode.models import t

WIDTH = 1e-3
EDGES = t([5, 5 + WIDTH])
KNOTS = [0, 5 - WIDTH, 5, 5 + WIDTH, 24]
SPIKE = nb.Interpolant([t(KNOTS)], t([0, 0, 1, 0, 0]), method="linear")

COMPARED = {
    "two comparisons": lambda time: ((time > 5) & (time < 5 + WIDTH)).double(),
    "where": lambda time: torch.where(time < 5, 0.0, torch.where(time < 5 + WIDTH, 1.0, 0.0)),
    "two steps": lambda time: ((time - 5).sign() - (time - 5 - WIDTH).sign()) / 2,
    "edges": lambda time: ((time > EDGES) * t([1, -1])).sum(),
}
PULSES = COMPARED | {
    "distance": lambda time: ((time - 5).abs() < WIDTH / 2).double(),
    "periodic": lambda time: ((time + 25) % 30 < WIDTH).double(),
    "schedule": lambda time: t([0, 1, 0]).take(torch.searchsorted(EDGES, time)),
    "triangle": lambda time: (1 - (time - 5).abs() / WIDTH).relu(),
    "bell": lambda time: (-math.pi * ((time - 5) / WIDTH) ** 2).exp(),
    "soft edges": lambda time: (1e5 * (time - 5)).sigmoid() - (1e5 * (time - 5 - WIDTH)).sigmoid(),
    "interpolated": lambda time: SPIKE(time[None]).reshape(()),
}


def amount(pulse, dose, start, **options):
    """What the pulse has added by t = 24, over what it should have for each unit of the dose."""
    found = nb.odeint(lambda time, y: dose * pulse(time) / WIDTH - y / 10, start, [0, 24], **options)[-1]
    return (found - start * math.exp(-2.4)) / math.exp(-1.9)


@pytest.mark.parametrize("method", ["radau", "dopri5"])
@pytest.mark.parametrize("name", PULSES)
def test_a_pulse_is_met_in_plain_pytorch_and_in_a_problem(name, method):
    assert amount(PULSES[name], 2.0, 0.0, method=method, rtol=1e-6).item() == pytest.approx(2, 1e-3)
    problem = nb.Problem(lambda x: amount(PULSES[name], x[0], x[1], method=method), [2.0, 1.0], engine="compiled")
    for dose, start in ((2.0, 0.0), (0.01, 1.0)):
        assert problem.objective([dose, start]) == pytest.approx(dose, 1e-3)
        assert problem.gradient([dose, start])[0] == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("method", ["radau", "dopri5"])
@pytest.mark.parametrize("name", COMPARED)
def test_a_dose_of_zero_has_its_derivative(name, method):
    dose = t(0.0).requires_grad_()
    assert torch.autograd.grad(amount(PULSES[name], dose, 1.0, method=method), dose)[0] == pytest.approx(1, 1e-3)
    result = nb.Problem(lambda dose: (amount(PULSES[name], dose, 1.0, method=method) - 3) ** 2, 0.0).solve()
    assert result.success and result.x.item() == pytest.approx(3, 1e-3)


def test_a_python_branch_backwards_and_in_the_states_dtype():
    def rate(time, y):
        return torch.ones_like(y) if 5 < time.to(y) < 5.01 else torch.zeros_like(y)

    assert nb.odeint(rate, 0.0, [24, 0])[-1].item() == pytest.approx(-0.01, 1e-5)


@pytest.mark.parametrize("method", ["radau", "dopri5"])
def test_every_dose_of_a_long_course_is_given(method):
    def total(dose):
        return nb.odeint(lambda time, y: dose * (time % 12 < 0.05) + 0 * y, 0.0, [1, 721], method=method)[-1]

    assert nb.Problem(total, 20.0, engine="compiled").objective([20.0]) == pytest.approx(60, 1e-5)


def test_a_smooth_forcing_takes_the_steps_that_it_would_without_landmarks():
    def end(shifted):
        return nb.odeint(lambda time, y: shifted(time).sin() - y, 1.0, [0, 10])[-1]

    assert end(lambda time: time - 4) == end(lambda time: torch.stack([time, t(-4.0)]).sum())


@pytest.mark.parametrize("method", ["radau", "dopri5"])
def test_no_bell_is_lost_at_a_loose_tolerance_in_any_unit_of_time(method):
    def area(x):
        centre, width, hour = x

        def rate(time, y):
            return (-math.pi * ((time / hour - centre) / width) ** 2).exp() / (width * hour)

        return nb.odeint(rate, 1.0, hour * t([0, 10]), method=method, rtol=1e-3)[-1] - 1

    problem, rng = nb.Problem(area, [3, 0.1, 1], engine="compiled"), np.random.default_rng(0)
    for _ in range(300):
        x = [rng.uniform(1, 9), 10 ** rng.uniform(-6, -1), 10 ** rng.uniform(-5, 5)]
        assert problem.objective(x) == pytest.approx(1, 0.05 if method == "radau" else 0.3)
