"""Each way to use a problem gives on a GPU what it gives on the CPU."""

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from tests.compiler.capture.checks import seeded
from tests.compiler.checks import assert_close, random, tensor

pytestmark = pytest.mark.cuda


def projection(device):
    return nb.Problem(
        lambda x, p: (x - p["target"]).square().sum() + x.pow(4).sum(),
        torch.zeros(3, device=device),
        lower=-0.2,
        constraints={"sum": nb.Constraint(lambda x, p: x.sum(), equals=1)},
        params={"target": tensor([1.0, 0.8, -1.0]).to(device)},
    )


def layer_gradient(device):
    targets = random(2, 3).to(device).requires_grad_()
    nb.Layer(projection(device), solver="SLSQP")({"target": targets})[:, 0].sum().backward()
    return targets.grad


def warm_start(device):
    problem = projection(device)
    first = problem.solve("SLSQP", tol=1e-12)
    return problem.solve("SLSQP", tol=1e-12, warm_start=first, params={"target": np.ones(3)}).x


def standard_errors(device):
    times, noise = torch.linspace(0, 1, 9).to(device), random(9).to(device) / 20
    fit = nb.LeastSquares(
        lambda x: x[0] * (x[1] * times).exp() - (2 * times + 1 + noise), torch.ones(2, device=device), loss="soft_l1"
    )
    return fit.solve(tol=1e-12).standard_errors()


def fitted_weights(device):
    net, inputs = seeded(lambda: nn.Linear(2, 1)).to(device), random(5, 2).to(device)
    fit = nb.Problem(lambda net: (net(inputs) - inputs[:, :1].exp()).square().sum(), net)
    return fit.solve("trust-exact").apply_to(net).weight


def table(device):
    curve = nb.Interpolant([[-2.0, -1, 0, 1, 2]], tensor([4, 1.5, 0, 0.5, 4]).to(device))
    return nb.Problem(lambda x: curve(x).sum(), torch.ones(2, device=device)).solve("trust-exact").x


def loop(device):
    def objective(a):
        return (nb.fixed_point(lambda z, a: (z + a / z) / 2, torch.ones_like(a), a) - 1.5).square().sum()

    return nb.Problem(objective, torch.full((2,), 2.0, device=device)).solve("trust-exact").x


def implicit_steps(device):
    def objective(u):
        def step(x, u):
            return nb.root(lambda z, x, u: z + z**3 - x - u, x, x, u)

        return (nb.scan(step, torch.zeros(2, device=device), u) - 1).square().sum()

    return nb.Problem(objective, torch.ones(2, 2, device=device)).solve("L-BFGS-B", tol=1e-12).x


def branch(device):
    def objective(x):
        return (x - 2).square().sum() if x.sum() > 0 else (x - 3).square().sum()

    return nb.Problem(objective, -torch.ones(2, device=device)).solve("trust-exact").x


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize(
    "use", [layer_gradient, warm_start, standard_errors, fitted_weights, table, loop, implicit_steps, branch]
)
def test_a_result_is_the_cpus_and_stays_on_the_device(use, device):
    found = use(device)
    assert found.device.type == device
    assert_close(found.detach().cpu(), use("cpu").detach(), 1e-6)


def test_diagnosis(device):
    problem = projection(device)
    assert problem.check().ok
    assert "sum" in problem.solve("SLSQP", limits={"sum": (-9, -9)}).explain()
    broken = nb.Problem(lambda x: (x - 1).log().sum(), torch.zeros(2, device=device))
    assert "log" in str(broken.check())
