"""collocation, against closed forms, its order of convergence, and autograd."""

import math

import numpy as np
import pytest
import torch

import nlpbridge as nb
from tests.loops.ode.models import close, robertson, t


def test_the_times_are_radaus_points():
    close(
        nb.collocation_times([0, 1, 3]), t([[0], [1]]) + t([[1], [2]]) * t([0.4 - 0.06**0.5, 0.4 + 0.06**0.5, 1]), 1e-15
    )
    times = t([0.1, 0.7, 1.7e9])
    assert torch.equal(nb.collocation_times(times, 1), times[1:, None])
    assert torch.equal(nb.collocation_times(times, np.int64(9))[:, -1], times[1:])


@pytest.mark.parametrize("degree", [1, 2, 5, 12])
def test_a_polynomial_of_its_degree_has_no_defect(degree):
    times = t([0.5, 1, 1.25])
    states = nb.collocation_times(times, degree) ** degree
    assert nb.collocation(lambda time, y: degree * y / time, 0.5**degree, states, times).abs().max() < 1e-11


def test_degree_one_is_the_implicit_euler_step():
    found = nb.collocation(lambda time, y, u, k: u * time - k * y, [1], [[[2]], [[5]]], [0, 1, 3], 10, inputs=[7, 8])
    assert found.tolist() == [[[1 - (7 - 20)]], [[3 - 2 * (24 - 50)]]]


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_the_order_of_convergence(degree):
    def error(intervals):  # the defects are linear in the states
        def defects(states):
            return nb.collocation(lambda time, y: y * time.cos(), 1, states.view(-1, degree), times).flatten()

        times, zeros = np.linspace(0, 2, intervals + 1), t(np.zeros(intervals * degree))
        states = torch.linalg.solve(torch.func.jacrev(defects)(zeros), -defects(zeros))
        return abs(states[-1].item() - math.exp(math.sin(2)))

    assert math.log2(error(8) / error(16)) == pytest.approx(2 * degree - 1, abs=0.4)


def written_in_place(time, y, u, k):
    rates = torch.zeros(2, dtype=torch.float64)
    rates[0] = k * y[1] * time
    rates[1] = y[1] ** 3 - u * y[0]
    return rates


@pytest.mark.parametrize("rate", [lambda time, y, u, k: [k * y[1] * time, y[1] ** 3 - u * y[0]], written_in_place])
def test_compiled_derivatives_and_their_pattern(rate):
    def rows(x):
        times, options = x[0] * t([0, 1, 2, 4]), {"inputs": x[1:4], "algebraic": [False, True]}
        return nb.collocation(rate, x[4:6], x[7:].view(3, 2, 2), times, x[6], **options).flatten()

    x, weights = np.random.default_rng(0).uniform(1, 2, 19), np.random.default_rng(1).normal(size=12)
    problem = nb.Problem(lambda x: x.sum(), x, constraints=nb.Constraint(rows, equals=0), engine="compiled")
    expected = torch.autograd.functional.jacobian(rows, t(x)).numpy()
    np.testing.assert_array_equal(problem.jacobianstructure(), expected.nonzero())
    close(problem.jacobian(x), expected[expected.nonzero()], 1e-13)
    expected = torch.autograd.functional.hessian(lambda x: rows(x) @ t(weights), t(x)).numpy()
    np.testing.assert_array_equal(problem.hessianstructure(), np.tril(expected).nonzero())
    close(problem.hessian(x, weights, 1.0), expected[problem.hessianstructure()], 1e-13)


def test_a_rate_that_solves_a_system_compiles():
    def rows(x):
        return nb.collocation(lambda time, y: torch.linalg.solve(t(np.eye(2)) + y.outer(y), y), x[0, 0], x, [0, 1])

    x = t([[[1, 2], [3, 4]]])
    problem = nb.Problem(lambda x: rows(x).sum(), x, engine="compiled")
    close(problem.gradient(problem.x0), torch.func.grad(lambda x: rows(x).sum())(x).flatten(), 1e-12)


@pytest.mark.ipopt
def test_the_shortest_time_for_a_bounded_force():
    def motion(v):
        return nb.collocation(
            lambda time, y, u: [y[1], u], [0, 0], v["y"], v["end"] * torch.linspace(0, 1, 11), inputs=v["u"]
        )

    problem = nb.Problem(
        lambda v: v["end"],
        {"end": 1.0, "u": torch.zeros(10), "y": torch.zeros(10, 2, 2)},
        lower={"end": 0.1, "u": -1},
        upper={"u": 1},
        constraints=[nb.Constraint(motion, equals=0), nb.Constraint(lambda v: v["y"][-1, -1], equals=[1, 0])],
    )
    assert problem.solve().fun == pytest.approx(2, 1e-6)


@pytest.mark.parametrize("shape", [(2, 3), (3, 3, 2), (2, 0, 2), (2,)])
def test_states_of_the_wrong_shape(shape):
    with pytest.raises(nb.ModelError, match=r"states must be shaped .* \(2, degree, 2\), not"):
        nb.collocation(lambda time, y: -y, [1, 2], torch.ones(shape), [0, 1, 2])


@pytest.mark.parametrize("degree", [0, 2.5, True])
def test_a_bad_degree(degree):
    with pytest.raises(ValueError, match="degree must be a positive integer"):
        nb.collocation_times([0, 1], degree)


def test_a_stiff_fit_takes_few_iterations_and_always_the_same():
    grid, start = t([0, *np.logspace(-3, 4, 29)]), t([1, 0, 0])
    true, guess = t([0.04, 3e7, 1e4]).log(), t([0.1, 1e7, 3e3]).log()
    points = torch.cat([grid[:1], nb.collocation_times(grid).flatten()])
    path = nb.odeint(robertson, start, points, guess.exp(), rtol=1e-4)[1:].view(29, 3, 3)
    data, sigma = nb.odeint(robertson, start, grid, true.exp())[1:], t([1e-2, 3e-7, 1e-2])
    motion = nb.Constraint(lambda v: nb.collocation(robertson, start, v["y"], grid, v["logs"].exp()), equals=0)
    fit = nb.LeastSquares(lambda v: (v["y"][:, -1] - data) / sigma, {"logs": guess, "y": path}, constraints=motion)
    first, *later = (fit.solve("nlpbridge") for _ in range(3))
    assert first.success and first.nit < 15 and first.x["logs"].tolist() == pytest.approx(true.tolist(), abs=0.02)
    assert all(result.history["fun"].tolist() == first.history["fun"].tolist() for result in later)
