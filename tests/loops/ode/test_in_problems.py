"""odeint inside a Problem, against autograd on fixed steps and against closed forms."""

import math

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import nlpbridge as nb
from nlpbridge.compiler.held import odeint as driver
from tests.loops.ode.models import ROBERTSON, close, hires, oregonator, robertson, runge_kutta, t, van_der_pol

both_methods = pytest.mark.parametrize("method", ["radau", "dopri5"])


def random(*shape, seed=0):
    return t(np.random.default_rng(seed).uniform(0.5, 1.5, shape))


def by(method, **settings):
    return lambda *args, **options: nb.odeint(*args, **options, method=method, **settings)


def rows_problem(rows, x, engine="compiled"):
    return nb.Problem(lambda x: 0 * x.sum(), x, constraints=nb.Constraint(rows, upper=1e9), engine=engine)


def agree(problem, reference, x, tolerance=1e-5, has_exact_patterns=True):
    """The Hessian is compared along one direction."""
    leaf, direction = x.clone().requires_grad_(), random(len(x), seed=1)
    values = reference(leaf).flatten()
    weights = random(len(values), seed=2) - 1
    slopes = torch.autograd.grad(values, leaf, torch.eye(len(values), dtype=x.dtype), True, is_grads_batched=True)[0]
    (gradient,) = torch.autograd.grad(values @ weights, leaf, create_graph=True)
    close(problem.constraints(x.numpy()), values, tolerance)
    close(problem.jacobian_matrix(x.numpy()).toarray(), slopes, tolerance)
    found = problem.hessian_matrix(x.numpy(), weights.numpy(), 0.0) @ direction.numpy()
    close(found, torch.autograd.grad(gradient @ direction, leaf)[0], tolerance)
    if has_exact_patterns:
        np.testing.assert_array_equal(problem.jacobianstructure(), slopes.nonzero().T)


def random_model(seed):
    """A batch of sparse systems, in which a random choice of operands varies."""
    rng = np.random.default_rng(seed)
    batch, n, intervals = rng.integers(1, 3), rng.integers(1, 5), rng.integers(1, 4)
    sources, varies = rng.integers(0, n, n).tolist(), rng.random(5) < 0.55
    shapes = [(batch, n), (intervals + 1,), (intervals, batch, 1), (batch, n), ()]
    varies[seed % 5] = True
    fixed = [t(rng.uniform(0.5, 1.5, shape)) for shape in shapes]
    point = torch.cat([part.flatten() for part, chosen in zip(fixed, varies, strict=True) if chosen])

    def rows(integrate, x):
        parts = iter(x.split([part.numel() for part, chosen in zip(fixed, varies, strict=True) if chosen]))
        start, times, inputs, gains, shared = (
            next(parts).view(part.shape) if chosen else part for part, chosen in zip(fixed, varies, strict=True)
        )

        def rate(time, y, u, gains):
            return (gains * y[:, sources] + time).sin() * shared - u**2 * y / (1 + shared)

        return integrate(rate, start, 0.3 * times.cumsum(0), gains, inputs=inputs)

    return rows, point


@pytest.mark.parametrize("seed", range(6))
def test_derivatives_and_patterns_of_random_models(seed):
    rows, x = random_model(seed)
    problem = rows_problem(lambda x: rows(by(["radau", "dopri5"][seed % 2]), x), x)
    agree(problem, lambda x: rows(runge_kutta, x), x)


@pytest.mark.parametrize("intervals", [1, 2, 4])
def test_algebraic_equations_in_each_others_places(intervals):
    times = torch.linspace(0, 1, intervals + 1, dtype=torch.float64)

    def rate(time, y, u, k):  # y[2] is asinh(u y[0]), and y[3] is k
        return torch.stack([-y[2] * y[1], y[3] * y[0], y[3] ** 3 - k**3, y[2].sinh() - u * y[0]])

    def reference(x):
        path = runge_kutta(
            lambda _, y, u: torch.stack([-(u * y[0]).asinh() * y[1], x[2] * y[0]]),
            x[:2],
            times,
            inputs=x[3:],
            steps=20 // intervals,
        )
        return torch.cat(
            [path, (torch.cat([x[3:4], x[3:]]) * path[:, 0]).asinh()[:, None], x[2].expand(len(times), 1)], 1
        )

    def rows(x):
        return nb.odeint(
            rate, torch.cat([x[:2], x[:2]]), times, x[2], inputs=x[3:], algebraic=[False, False, True, True]
        )

    x = random(3 + intervals)
    problem = rows_problem(rows, x)
    agree(problem, reference, x, has_exact_patterns=False)
    assert problem.jacobian_matrix(x.numpy())[3::4].nonzero()[1].tolist() == [2] * len(times)


@both_methods
def test_multiple_shooting_keeps_its_band(method):
    def rows(integrate, x):
        def pendulum(time, y, u):
            return torch.stack([y[:, 1], u - y[:, 0].sin()], 1)

        states = x[5:].view(5, 2)
        return integrate(pendulum, states[:-1], torch.stack([0 * x[0], x[0] / 4]), x[1:5])[-1] - states[1:]

    x = random(15)
    problem = rows_problem(lambda x: rows(by(method), x), x)
    agree(problem, lambda x: rows(runge_kutta, x), x)
    assert len(problem.hessianstructure()[0]) == 1 + 4 * (3 + 6)


@both_methods
def test_steps_that_do_not_fit_the_store_are_taken_again(method, monkeypatch):
    rows, x = random_model(2)
    monkeypatch.setattr(driver, "LARGEST_STORE", 10)
    agree(rows_problem(lambda x: rows(by(method), x), x), lambda x: rows(runge_kutta, x), x)


@both_methods
def test_compiled_derivatives_are_exact_for_the_steps_taken(method):
    def rows(x):
        return nb.odeint(lambda time, y: x[1] * y.cos() + time, x[0], [0, 4 * x[2]], method=method, rtol=3e-2)

    agree(rows_problem(rows, random(3)), rows, random(3), tolerance=1e-9)


def test_the_eager_engine():
    def rows(integrate, x):
        return integrate(lambda time, y: -x[1] * y * y, x[0], t([0, 0.2]))[1]

    x = random(2)
    agree(rows_problem(lambda x: rows(by("radau", rtol=1e-3), x), x, "eager"), lambda x: rows(runge_kutta, x), x)


@pytest.mark.parametrize(("width", "method"), [(4, "radau"), (300, "dopri5")])
def test_a_float32_network_in_the_rate(width, method):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(2, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.Tanh()]
    net, x = torch.nn.Sequential(*layers, torch.nn.Linear(width, 2)), random(3)

    def rows(integrate, x):
        return integrate(lambda time, y: x[2] * net(y), x[:2], t([0, 0.5]))

    problem = rows_problem(lambda x: rows(by(method), x), x)
    problem.jacobian(x.numpy())
    net.double()
    agree(problem, lambda x: rows(runge_kutta, x), x)


def test_a_networks_weights_as_the_variables():
    times = t([0, 0.3, 0.6, 1])
    data = torch.stack([times.sin(), times.cos()], 1)
    torch.manual_seed(0)
    net = torch.nn.Linear(2, 2, bias=False)
    fit = nb.LeastSquares(lambda net: nb.odeint(lambda time, y: net(y), data[0], times) - data, net, engine="compiled")
    close(fit.solve().x["weight"], t([[0, 1], [-1, 0]]), 1e-7)


def test_derivatives_by_many_shared_variables_take_cheaper_routes(monkeypatch):
    def total(x):
        ends = nb.odeint(lambda time, y, x: -(x * y[:, None]).sum(1), [1, 1, 1], [0, 1], x, method="dopri5")[1]
        return ends.sum()

    x = np.full(4, 0.25)
    monkeypatch.setattr(driver, "MOST_HESSIAN_ROWS", 3)
    with pytest.raises(nb.ModelError, match="a full matrix of 4 rows at every step"):
        nb.Problem(total, x).hessianstructure()
    monkeypatch.setattr(driver, "MANY_DIRECTIONS", 3)
    monkeypatch.setattr(driver, "MANY_TANGENTS", 10)
    with pytest.warns(nb.PerformanceWarning, match="15 derivatives at each instant"):
        problem = nb.Problem(total, x)
    close(problem.gradient(x), np.full(4, -3 / math.e), 1e-7)


def test_a_root_inside_the_rate():
    def rows(integrate, cube_root, x):
        return integrate(lambda time, y: -cube_root(x[1] * y), x[0], t([0, 0.3]))

    def root(a):
        return nb.root(lambda z: z**3 - a, t(1.0))

    x = random(2)
    agree(
        rows_problem(lambda x: rows(nb.odeint, root, x), x), lambda x: rows(runge_kutta, lambda a: a ** (1 / 3), x), x
    )


def test_an_integration_inside_a_scan():
    def rows(integrate, x):
        return nb.scan(lambda y, dose: integrate(lambda time, y: -x[0] * y * y, y + dose, t([0, 0.3]))[-1], x[1], x[2:])

    agree(rows_problem(lambda x: rows(nb.odeint, x), random(5)), lambda x: rows(runge_kutta, x), random(5))


@pytest.mark.parametrize(
    ("rate", "start", "times", "args"),
    [
        (robertson, [1, 0, 0], [0, 0.1, 40, 1e5, 1e11], ()),
        (van_der_pol, [2, 0], [0, 500, 2000], (1000,)),
        (hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], [0, 5, 321.8122], ()),
        (oregonator, [1, 2, 3], [0, 30, 360], ()),
    ],
)
def test_stiff_problems_against_scipy(rate, start, times, args):
    expected = solve_ivp(rate, (0, times[-1]), start, "LSODA", times, args=args, rtol=1e-11, atol=1e-21).y.T
    problem = rows_problem(lambda x: nb.odeint(rate, x, times, *args), start)
    np.testing.assert_allclose(problem.constraints(problem.x0), expected.ravel(), rtol=1e-7)


def test_a_stiff_fit():
    times, units = np.r_[0, np.logspace(-3, 4, 8)], t([1e8, 1e-8, 1e3])
    data = t(solve_ivp(robertson, (0, 1e4), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-18).y.T)

    def residuals(logs):
        found = nb.odeint(lambda time, y: units * robertson(time, y / units, logs.exp()), units * t([1, 0, 0]), times)
        return (found / units - data) / data.amax(0)

    result = nb.LeastSquares(residuals, np.log([0.1, 1e7, 3e3]), engine="compiled").solve()
    assert result.success
    np.testing.assert_allclose(result.x.exp(), ROBERTSON, rtol=1e-6)


@pytest.mark.parametrize("solver", ["nlpbridge", pytest.param("ipopt", marks=pytest.mark.ipopt)])
def test_a_solver_backs_off_where_the_solution_blows_up(solver):
    problem = nb.Problem(lambda k: (nb.odeint(lambda time, y: k * y * y, 1.0, [0, 1])[1] - 20) ** 2, -1.0)
    result = problem.solve(solver)
    assert result.success and result.x.item() == pytest.approx(0.95, 1e-7)
    assert math.isnan(problem.objective([2.0])) and np.isnan(problem.gradient([2.0])).all()


def test_a_blow_up_at_the_start_is_an_error():
    with pytest.raises(nb.ModelError, match="blows up"):
        nb.Problem(lambda k: nb.odeint(lambda time, y: k * y * y, 1.0, [0, 1], rtol=1e-3, method="dopri5")[1], 2.0)


@both_methods
def test_a_rate_that_switches_back_and_forth_ends(method):
    problem = nb.Problem(lambda end: nb.odeint(lambda time, y: 0.3 - y.sign(), 1.0, [0, end], method=method)[1], 1.0)
    assert problem.objective([1.0]) == pytest.approx(0.3) and math.isnan(problem.objective([2.0]))


def test_a_switching_time_must_be_one_of_the_times():
    with pytest.raises(nb.ModelError, match="rate jumps at t = 1,"):
        nb.Problem(lambda lag: nb.odeint(lambda time, y: (time > lag) * 1.0 - y, 0.0, [0, 2])[1], 1.0).solve()

    def miss(lag):
        return (nb.odeint(lambda time, y, u: u - y, 0.0, [0, lag, 2], inputs=[0, 1])[2] - 0.5) ** 2

    assert nb.Problem(miss, 1.0).solve("nlpbridge").x.item() == pytest.approx(2 - math.log(2))


def test_a_fixed_switch_and_an_assert_on_a_variable_are_allowed():
    def miss(x, p):
        def rate(time, y):
            assert y < x[1]
            return torch.where(time > p["lag"], x[0], 0.0)

        return (nb.odeint(rate, 0.0, [0, 2])[1] - p["goal"]) ** 2 + (x[1] - 9) ** 2

    problem, goal = nb.Problem(miss, [1.0, 8.0], params={"lag": 0.5, "goal": 1.0}), t(3).requires_grad_()
    found = nb.Layer(problem)({"goal": goal})[0]
    close(torch.stack([found, torch.autograd.grad(found, goal)[0]]), t([2, 2 / 3]), 1e-6)


def test_a_layer_is_native_and_differentiates_through_it():
    def miss(k, p):
        return (nb.odeint(lambda time, y: -k * y, p["start"], [0, p["end"]])[1] - 1) ** 2

    problem = nb.Problem(miss, 0.5, params={"start": 2.0, "end": 1.0})
    starts, ends = (random(40, seed=seed).add(1).requires_grad_() for seed in (0, 1))
    found, expected = nb.Layer(problem)({"start": starts, "end": ends}), starts.log() / ends
    close(found, expected, 1e-7)
    for ours, exact in zip(
        *(torch.autograd.grad(each.sum(), [starts, ends]) for each in (found, expected)), strict=True
    ):
        close(ours, exact, 1e-6)
    assert problem.solve("nlpbridge").x.item() == pytest.approx(math.log(2))


def test_a_changed_closure_or_tolerance_is_noticed():
    settings = {"gain": 1.0, "rtol": 1e-8}

    def rows(x):
        return nb.odeint(lambda time, y: -settings["gain"] * y, x, [0, 5], method="dopri5", rtol=settings["rtol"])[1]

    problem = rows_problem(rows, [1.0])
    for change in ({}, {"gain": 2.0}, {"rtol": 0.1}):
        settings.update(change)
        problem.refresh()
        close(problem.constraints([1.0]), rows(t([1.0])), 1e-12)


def test_a_linear_system_at_rest_has_its_response():
    spring = t([[0, 1], [-25, -0.3]])
    problem = rows_problem(lambda x: nb.odeint(lambda time, y: spring @ y, x, [0, 4])[1], [0.0, 0.0])
    close(problem.jacobian_matrix([0.0, 0.0]).toarray(), torch.matrix_exp(4 * spring), 1e-7)
    assert not len(problem.hessianstructure()[0])
