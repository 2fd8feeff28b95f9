"""odeint in plain PyTorch, against closed forms, SciPy and finite differences."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian

import nlpbridge as nb
from tests.loops.ode.models import (
    close,
    conserved_robertson,
    robertson,
    runge_kutta,
    t,
    van_der_pol,
)

both_methods = pytest.mark.parametrize("method", ["radau", "dopri5"])
SPRING = t([[0, 1], [-25, -0.3]])


def decay(time, y):
    return -y


CLOSED_FORMS = {
    "logistic": (lambda time, y: y * (1 - y), 0.01, [0, 2, 9], lambda time: 1 / (1 + 99 * (-time).exp())),
    "from zero": (lambda time, y: (20 * time).cos(), 0.0, [0, 1, 2], lambda time: (20 * time).sin() / 20),
    "a high power": (lambda time, y: 12 * time**11, 0.0, [0, 0.9, 1], lambda time: time**12),
    "there and back": (decay, 1.0, [0, 1, 1, -1], lambda time: (-time).exp()),
    "a late clock": (decay, 1.0, [1.7e9, 1.7e9 + 1], lambda time: (1.7e9 - time).exp()),
    "switched on": (
        lambda time, y: 30 * ((time > 9.9).double() - y),
        0.0,
        [0, 10],
        lambda time: (1 - (30 * (9.9 - time)).exp()).clamp(min=0),
    ),
    "an empty tank": (
        lambda time, y: 2 * (1 + time) - y.sqrt() + (time**2 + 2 * time).sqrt(),
        0.0,
        [0, 1],
        lambda time: time**2 + 2 * time,
    ),
}


@both_methods
@pytest.mark.parametrize("name", CLOSED_FORMS)
def test_closed_forms(name, method):
    rate, start, times, exact = CLOSED_FORMS[name]
    close(nb.odeint(rate, start, times, method=method), exact(t(times)), 1e-7)


@both_methods
def test_a_decay_keeps_its_relative_accuracy(method):
    assert nb.odeint(decay, 1.0, [0, 13], method=method)[1].log().item() == pytest.approx(-13, abs=1e-6)


@pytest.mark.parametrize(("method", "order", "tolerances"), [("radau", 9, (1e-2, 1e-5)), ("dopri5", 5, (1e-4, 1e-7))])
def test_the_order_of_convergence(method, order, tolerances):
    @torch.no_grad()  # a search for jumps would add instants
    def run(rtol):
        instants = set()

        def rotation(time, y):
            instants.add(time.item())
            return y.flip(0) * t([1, -1])

        end = nb.odeint(rotation, [0, 1], [0, 40], method=method, rtol=0, atol=rtol)[1]
        return len(instants), math.dist(end, [math.sin(40), math.cos(40)])

    (few, rough), (many, fine) = map(run, tolerances)
    assert math.log(rough / fine) / math.log(many / few) == pytest.approx(order, abs=1)


@pytest.mark.parametrize("units", [[1e9, 1e-9, 1], [1e-9, 1e12, 1e-15]])
def test_any_units(units):
    units, times = t(units), t([0, 1e-2, 1e3])
    expected = solve_ivp(robertson, (0, 1e3), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-20).y.T
    found = nb.odeint(
        lambda time, y: 1e9 * units * robertson(time, y / units), units * t([1, 0, 0]), times / 1e9, rtol=1e-5
    )
    np.testing.assert_allclose(found / units, expected, rtol=1e-5)


@both_methods
def test_a_small_fast_entry_is_not_hidden_by_a_large_one(method):
    found = nb.odeint(lambda time, y: torch.stack([-y[0], 1e-20 * (30 * time).cos()]), [1e6, 0], [0, 1], method=method)
    assert found[1, 1].item() == pytest.approx(1e-20 * math.sin(30) / 30, rel=1e-6, abs=0)


@both_methods
def test_an_entry_that_is_only_rounding_noise_needs_no_more_steps(method):
    calls = []

    def rate(time, y):
        calls.append(time)
        return torch.stack([-y[0], (0.1 * y[0] + 0.2 * y[0]) - 0.3 * y[0]])

    assert nb.odeint(rate, [1, 0], [0, 1], method=method)[1, 1].abs() < 1e-15
    assert len(calls) < 400


@both_methods
def test_held_inputs(method):
    times, forces = t([0, 0.3, 1, 1.2]), t([[0, 1], [0, -2], [1, 0]])
    expected = [t([1, 0])]
    for length, force in zip(times.diff(), forces, strict=True):
        rest = -torch.linalg.solve(SPRING, force)
        expected.append(rest + torch.matrix_exp(length * SPRING) @ (expected[-1] - rest))
    found = nb.odeint(lambda time, y, u, a: a @ y + u, [1, 0], times, SPRING, inputs=forces, method=method)
    close(found, torch.stack(expected), 1e-7)
    parts = nb.odeint(
        lambda time, y, u: SPRING @ y + torch.stack(u), [1, 0], times, inputs=tuple(forces.T), method=method
    )
    close(parts, found, 1e-14)


def test_an_algebraic_equation():
    times = [0, 1e-3, 1, 1e4]
    expected = solve_ivp(robertson, (0, 1e4), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-20).y.T
    found = nb.odeint(conserved_robertson, [1, 0, 0.5], times, algebraic=[False, False, True], rtol=1e-6)
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-15)


@pytest.mark.parametrize("unit", [1e-10, 1, 1e10])
def test_algebraic_entries_jump_with_the_inputs_from_a_poor_guess(unit):
    def rate(time, y, u):  # an undamped Newton's method diverges on the arctangent
        return torch.stack([y[1] / unit, (y[1] / unit - u * y[0]).atan() / unit])

    found = nb.odeint(rate, [1, 30 * unit], [0, 1, 2], inputs=[-1, 2], algebraic=[False, True]) / t([1, unit])
    close(found, t([[1, -1], [1 / math.e, -1 / math.e], [math.e, 2 * math.e]]), 1e-9)


def test_a_single_time_gives_the_consistent_start():
    found = nb.odeint(conserved_robertson, [0.75, 0, 0.5], [3], algebraic=[False, False, True])
    close(found, t([[0.75, 0, 0.25]]), 1e-15)


@both_methods
def test_a_batch_and_a_long_band(method):
    rates, calls = torch.linspace(0.1, 2, 300, dtype=torch.float64).requires_grad_(), []
    found = nb.odeint(
        lambda time, y: rates * y.flip(0) * t([[1], [-1]]), t([[0], [1]]).expand(2, 300), [0, 1], method=method
    )
    close(found[1, 0], rates.sin(), 1e-7)
    close(torch.autograd.grad(found[1, 0].sum(), rates)[0], rates.cos(), 1e-7)

    def heat(time, y):
        calls.append(time)
        return torch.nn.functional.pad(y, (1, 1)).diff(n=2)

    start = (torch.arange(100) == 50).double().requires_grad_()
    expected = torch.matrix_exp(3 * jacobian(lambda y: heat(0, y), start))
    found = nb.odeint(heat, start, [0, 3], method=method, atol=1e-9)[1]
    close(found, expected[:, 50], 1e-7)
    close(torch.autograd.grad(found[47], start)[0], expected[47], 1e-6)


def test_a_coupling_that_appears_late_is_in_the_derivative():
    def rate(time, y):
        return (time - 0.5).relu() ** 3 * y.roll(5).sin() - y

    start = torch.linspace(1, 2, 12, dtype=torch.float64)
    found = jacobian(lambda y: nb.odeint(rate, y, [0, 0.5, 1])[2, 0], start)
    close(found, jacobian(lambda y: runge_kutta(rate, y, t([0, 0.5, 1]))[2, 0], start), 1e-5)


# Derivatives.


def random_model(seed, integrate, algebraic=False):
    """A scalar function of a start, times, inputs, an argument and a closure; and a point."""
    generator = torch.Generator().manual_seed(seed)
    mixing, weights, point = (
        torch.randn(size, dtype=torch.float64, generator=generator) for size in [(2, 2), (3, 2), 9]
    )

    def function(x):
        def rate(time, y, u, gain):
            return (mixing @ y + u * x[8]).tanh() - gain * y * (time + y.flip(0)).cos()

        def with_algebraic(time, y, u, gain):
            return torch.cat([y[2:].sinh(), y[2:].sinh() - rate(time, y[:2], u, gain)])

        times = t([0, 0.4, 0.7]) + x[2:5] / 20
        if algebraic:
            options = {"inputs": x[5:7], "algebraic": [False, False, True, True]}
            return (weights * integrate(with_algebraic, x[:4], times, x[7], **options)[:, :2]).sin().sum()
        return (weights * integrate(rate, x[:2], times, x[7], inputs=x[5:7])).sin().sum()

    return function, point


def gradient_and_curvature(function, point):
    leaf = point.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(function(leaf), leaf, create_graph=True)
    return gradient, torch.autograd.grad(gradient @ point.cos(), leaf)[0]


@pytest.mark.parametrize("seed", range(3))
def test_derivatives_are_those_of_the_solution(seed):
    expected = gradient_and_curvature(*random_model(seed, runge_kutta))
    for method, algebraic in [("radau", False), ("radau", True), ("dopri5", False)]:
        model = random_model(seed, lambda *args, **options: nb.odeint(*args, **options, method=method), algebraic)  # noqa: B023
        for found, reference in zip(gradient_and_curvature(*model), expected, strict=True):
            close(found, reference, 1e-5)


@both_methods
def test_derivatives_are_exact_for_the_steps_taken_even_at_a_loose_tolerance(method):
    def function(x):
        return nb.odeint(van_der_pol, x[:2], [0, x[2]], x[3], method=method, rtol=3e-2)[1].sum()

    point, step = t([2, 0.1, 5, 2]), 1e-6 * t([2, 0.1, 5, 2]).cos()
    gradient, curvature = gradient_and_curvature(function, point)
    close(gradient @ step, (function(point + step) - function(point - step)) / 2, 1e-6)
    close(1e-6 * curvature, (jacobian(function, point + step) - jacobian(function, point - step)) / 2, 1e-6)


@both_methods
def test_the_response_of_a_system_at_rest(method):
    found = jacobian(lambda y: nb.odeint(lambda time, y: SPRING @ y.sin(), y, [0, 4], method=method)[1], t([0, 0]))
    close(found, torch.matrix_exp(4 * SPRING), 1e-4)


def test_the_response_of_an_algebraic_system_at_rest_to_a_late_input():
    def rate(time, y, u):
        return torch.stack([y[1], y[2], y[2] - SPRING[1] @ y[:2] - u])

    found = jacobian(
        lambda u: nb.odeint(rate, [0, 0, 0], [0, 1, 5], inputs=u, algebraic=[False, False, True])[2], t([0, 0])
    )
    close(found[:2, 1], torch.linalg.solve(SPRING, torch.matrix_exp(4 * SPRING) - torch.eye(2))[:, 1], 1e-6)


def test_a_stiff_second_derivative():
    def function(rate):  # y = (k² cos t + k sin t - k² exp(-k t)) / (1 + k²)
        return nb.odeint(lambda time, y: rate * (time.cos() - y), 0.0, [0, 1])[1]

    def exact(k):
        return (k * k * math.cos(1) + k * math.sin(1)) / (1 + k * k)

    close(hessian(function, t(1e3)), hessian(exact, t(1e3)), 1e-5)


@both_methods
def test_a_float32_network_gets_gradients(method):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    start, times = torch.randn(6, 2), torch.linspace(0, 1, 3)
    found = nb.odeint(lambda time, y: net(y), start, times, method=method)
    expected = runge_kutta(lambda time, y: net(y), start, times)
    assert found.dtype is torch.float32
    close(found, expected, 1e-5)
    close(*(torch.autograd.grad(each.square().sum(), net[0].weight)[0] for each in (found, expected)), 1e-4)


def test_a_third_derivative_is_refused():
    x = t(0.5).requires_grad_()
    found = nb.odeint(lambda time, y: -(y**2), x, [0, 1])[1]
    with pytest.raises(nb.ModelError, match="odeint has first and second derivatives"):
        for _ in range(3):
            (found,) = torch.autograd.grad(found, x, create_graph=True)


@pytest.mark.parametrize("dual", ["start", "closure"])
def test_forward_mode_is_refused(dual):
    with forward_ad.dual_level(), pytest.raises(nb.ModelError, match="no forward-mode derivative"):
        given = {"start": t(1), "closure": t(2), dual: forward_ad.make_dual(t(1), t(1))}
        nb.odeint(lambda time, y: given["closure"] * y, given["start"], [0, 1])


def test_vmap_is_refused_but_a_batched_backward_pass_works():
    with pytest.raises(nb.ModelError, match="give start another dimension"):
        torch.vmap(lambda y: nb.odeint(decay, y, [0, 1]))(t([1, 2]))
    found = hessian(lambda x: nb.odeint(lambda time, y: -y * y, x, [0, 1]).sum(), t([1, 2]), vectorize=True)
    close(found, t([[-2 / 8, 0], [0, -2 / 27]]), 1e-9)


@both_methods
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(method, mode):
    with mode():
        found = nb.odeint(lambda time, y, k: -(k * y), t([1]), t([0, 1]), t(2).requires_grad_(), method=method)
    assert not found.requires_grad and found[1].item() == pytest.approx(math.exp(-2))


def test_an_integration_inside_a_rate():
    def function(k):  # the inner one gives y exp(-k)
        return nb.odeint(
            lambda time, y: nb.odeint(lambda _, z: -k * z, y, [0, 1], rtol=1e-3)[1],
            1.0,
            [0, 1],
            method="dopri5",
            rtol=1e-3,
        )[1]

    close(jacobian(function, t(0.5)), jacobian(lambda k: (-k).exp().exp(), t(0.5)), 1e-4)


@both_methods
@pytest.mark.cuda
def test_on_a_device(method, device):
    k = t([1, 2]).to(device).requires_grad_()
    found = nb.odeint(lambda time, y, k: -k * y, [1, 1], [0, 1], k, method=method)[1]
    assert found.device == k.device
    close(torch.autograd.grad(found.sum(), k)[0].cpu(), -(-t([1, 2])).exp(), 1e-6)


# What users pass, and what goes wrong.


def test_data_and_rates_as_users_write_them():
    def in_place(time, y, u):
        rates = torch.zeros(2, dtype=y.dtype)
        rates[0], rates[1] = y[1].clone(), u - y.mul_(2)[0] / 2 if time >= 0 else 0
        return torch.stack([rates[0], rates[1]])

    def end(rate, start, times, inputs):
        force = t(1.0).requires_grad_()
        found = nb.odeint(lambda time, y, u: rate(time, y, u * force), start, times, inputs=inputs)[-1, 0]
        return torch.stack([found, torch.autograd.grad(found, force)[0]])

    expected = t([2 - math.cos(2), 2 - 2 * math.cos(2)])
    close(end(lambda time, y, u: [y[1], u - y[0]], np.array([1, 0]), range(3), (2, 2)), expected, 1e-9)
    close(end(in_place, torch.tensor([1, 0]), np.float32([0, 2]), torch.tensor([2])), expected, 1e-9)
    assert nb.odeint(lambda time, y: -t([1]) * y, torch.ones(1), [0, 1])[1].item() == pytest.approx(1 / math.e, 1e-12)
    assert nb.odeint(decay, torch.ones(0, 2), [0, 1]).shape == (2, 0, 2)


@both_methods
@pytest.mark.parametrize(
    ("rate", "words"),
    [
        (lambda time, y: y**2, r"t = (1|0.99\d*|1.00\d*): its steps shrank to nothing. The solution blows up"),
        (lambda time, y: (1.5 - time) ** -2, r"t = 1.(5|499\d*): its steps shrank"),
        (lambda time, y: (y - 2).sqrt(), "t = 0: the state, a time or the rate is NaN"),
    ],
)
def test_a_solution_that_ends_is_an_error(rate, words, method):
    with pytest.raises(nb.ModelError, match=words):
        nb.odeint(rate, 1.0, [0, 2], method=method, rtol=1e-2 if method == "radau" else 1e-4)


def test_a_step_backs_off_where_the_rate_refuses_a_state():
    def rate(time, y):
        assert y > 0
        return -30 * y

    assert nb.odeint(rate, 1.0, [0, 0.4], method="dopri5", rtol=1e-3)[1].item() == pytest.approx(math.exp(-12), 0.02)
    with pytest.raises(nb.ModelError, match="refuses the state") as caught:
        nb.odeint(rate, -1.0, [0, 1])
    assert isinstance(caught.value.__cause__, AssertionError)


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_passes_through(error):
    def rate(time, y):
        if time > 0.5:
            raise error
        return -y

    with pytest.raises(error):
        nb.odeint(rate, 1.0, [0, 1])


@pytest.mark.parametrize("equation", [lambda y: y[1] ** 2 + 1, lambda y: y[0] - 1])
def test_algebraic_equations_without_a_solution_or_of_a_higher_index(equation):
    with pytest.raises(nb.ModelError, match=r"algebraic equations could not be solved.*index 1"):
        nb.odeint(lambda time, y: [y[1], equation(y)], [1, 2], [0, 1], algebraic=[False, True])


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"rate": 3}, TypeError, "rate must be a function"),
        (
            {"rate": lambda time, y: y.sum()},
            nb.ModelError,
            r"shaped like start, \(2,\), not torch.float64 of shape \(\)",
        ),
        ({"rate": lambda time, y: None}, nb.ModelError, "not NoneType"),
        ({"start": [1j, 2]}, nb.ModelError, "start must be real"),
        ({"start": "ab"}, TypeError, "start must be a tensor"),
        ({"start": (torch.ones(2), torch.ones(3))}, nb.ModelError, "join them into one tensor"),
        ({"start": [1, math.nan]}, nb.ModelError, "NaN or infinite"),
        ({"times": 1.0}, nb.ModelError, "times must be a vector"),
        ({"times": [0, math.inf]}, nb.ModelError, "t = 0: .* NaN or infinite"),
        (
            {"inputs": [1, 2]},
            nb.ModelError,
            r"an entry for each interval of times, but has shape \(2,\) for 1 interval",
        ),
        ({"algebraic": [1]}, TypeError, "mask of True and False"),
        ({"algebraic": [True] * 3}, nb.ModelError, "does not broadcast"),
        ({"algebraic": True, "method": "dopri5"}, nb.ModelError, "cannot solve algebraic"),
        ({"method": "Radau"}, ValueError, "Did you mean 'radau'"),
        ({"rtol": -1}, ValueError, "rtol must be"),
        ({"atol": [1, math.nan]}, ValueError, "atol must be finite"),
    ],
)
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        nb.odeint(**{"rate": decay, "start": [1, 2], "times": [0, 1]} | options)
