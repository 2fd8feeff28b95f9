"""Layer and covariance in awkward units, near singular bounds, and where plain autograd is wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.functional import jacobian
from torch.testing import assert_close

import nlpbridge as nb
from nlpbridge.sensitivity import param_gradients
from nlpbridge.sensitivity.covariance import covariance
from tests.api.layer.test_gradients import F64, projection, tensor
from tests.curvature.test_operators import OnceDifferentiable
from tests.solvers.conftest import IPOPT


def derivative(problem, value, **arguments):
    layer = nb.Layer(problem, **arguments)
    return jacobian(lambda a: layer({"a": a}), value)


def test_a_squared_norm_at_zero():
    problem = nb.Problem(lambda x, p: (x - p["a"]).norm() ** 2, [0.0, 0.0], lower=-1, upper=1, params={"a": [0, 0]})
    assert_close(derivative(problem, tensor(0.3, 0.4), solver="SLSQP"), torch.eye(2, dtype=F64))


def test_weight_norm_between_a_variable_and_a_param():
    def objective(x, p):
        return (torch._weight_norm(x[None], p["a"][None], 0)[0] - torch.tensor([1, 2])).square().sum() + (
            (x - 1).square().sum()
        )

    layer = nb.Layer(nb.Problem(objective, [1.0, 1.0], params={"a": [1.0]}), solver="BFGS")
    assert torch.autograd.gradcheck(lambda a: layer({"a": a}), tensor(1.3))


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (OnceDifferentiable.apply, 0.3, np.cos(0.3)),
        (lambda a: a + a**1.5, 0.0, 1.0),
        (lambda a: a * 2 if a > 0 else a, 0.3, 2.0),
    ],
)
@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_a_param_needs_only_a_first_derivative(function, at, slope):
    problem = nb.Problem(lambda x, p: (x - function(p["a"])).square().sum(), [1.0], params={"a": [at]})
    assert derivative(problem, tensor(at), solver="BFGS").item() == pytest.approx(slope)


class WrongSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        return 3 * a

    @staticmethod
    def backward(ctx, weight):
        return weight


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_wrong_backward_pass_in_a_param_is_refused(engine):
    problem = nb.Problem(lambda x, p: (x - WrongSlope.apply(p["a"])) ** 2, 0.0, params={"a": [1.0]}, engine=engine)
    with pytest.raises(nb.ModelError, match="finite differences"):
        derivative(problem, tensor(1.0), solver="BFGS")


def test_backward_passes_share_one_compilation(monkeypatch):
    made, model = [], param_gradients.RowsModel
    monkeypatch.setattr(param_gradients, "RowsModel", lambda *arguments: made.append(1) or model(*arguments))
    net, inputs = nn.Linear(1, 1), torch.tensor([[1.0], [2.0], [4.0]])
    problem = nb.Problem(lambda x, p: (x - p["net"](p["in"])).square().sum(), [0.0], params={"net": net, "in": [0.0]})
    nb.Layer(problem, solver="BFGS")({"in": inputs}).sum().backward()
    assert (net.weight.grad.item(), net.bias.grad.item(), len(made)) == pytest.approx((7, 3, 1))


@pytest.mark.ipopt
@pytest.mark.parametrize("lowest", [-8.0, -20.0, -40.0, -100.0, -500.0])
def test_entropy_gives_the_softmax(lowest):
    total = nb.Constraint(lambda x, p: x.sum(), equals=1)
    problem = nb.Problem(
        lambda x, p: (x * (x.log() - p["a"])).sum(), [1 / 3] * 3, lower=0, constraints=total, params={"a": [0, 0, 0]}
    )
    a = tensor(0.5, lowest, 0.0)
    assert_close(derivative(problem, a), jacobian(lambda a: a.softmax(0), a), rtol=1e-6, atol=1e-55)


@pytest.mark.ipopt
@pytest.mark.parametrize(("margin", "free", "held"), [(1e-12, -22, -40), (1e-30, -50, -90)])
def test_entropy_with_a_margin_around_zero(margin, free, held):
    problem = nb.Problem(
        lambda x, p: (x * (x.log() - 1 - p["a"])).sum(), [0.5] * 3, lower=margin, params={"a": [0, 0, 0]}
    )
    a = tensor(0.5, free, held)
    assert_close(derivative(problem, a), jacobian(lambda a: a.exp().clamp(min=margin), a), rtol=1e-6, atol=0)


@pytest.mark.ipopt
def test_entropy_at_both_bounds_gives_the_sigmoid():
    problem = nb.Problem(
        lambda x, p: (x * x.log() + (1 - x) * (1 - x).log() - p["a"] * x).sum(),
        [0.5] * 4,
        lower=0,
        upper=1,
        params={"a": [0] * 4},
    )
    a = tensor(-30, 0.5, 22, 60)
    assert_close(derivative(problem, a), (a.sigmoid() * (-a).sigmoid()).diag(), rtol=1e-5, atol=1e-20)


@pytest.mark.ipopt
def test_a_root_that_repels_and_one_that_attracts():
    problem = nb.Problem(
        lambda x, p: (x - 2 * p["a"] * x.sqrt()).sum(), [0.5] * 4, lower=0, upper=9, params={"a": [1] * 4}
    )
    a = tensor(1, 1e-4, 1e-8, -1)
    assert_close(derivative(problem, a), (2 * a.relu()).diag(), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
@pytest.mark.parametrize("units", [(1e-9,) * 4, (1e9,) * 4, (1e-9, 1e9, 1e-9, 1e9)])
def test_the_variables_units_make_no_difference(units, solver):
    def solved(units):
        """Solves in units of one, and hands that point on in `units`, so that no solver's own units matter."""
        problem = nb.Problem(
            lambda x, p: (x / units - p["a"]).cosh().sum(),
            units * torch.tensor([0.5, 0.5, 0, 0]),
            lower=0,
            constraints=nb.Constraint(lambda x, p: (x / units * units[0]).sum(), equals=units[0]),
            params={"a": [0.6, 0.3999, -1e-4, 1e-4]},
        )
        return problem.solve(solver, max_iter=None if units.eq(1).all() else 0)._solution

    units = torch.tensor(units, dtype=F64)
    plain, scaled, size = solved(torch.ones(4, dtype=F64)), solved(units), units.numpy()
    outcome = replace(
        plain.outcome,
        x=plain.outcome.x * size,
        multipliers=plain.outcome.multipliers / size[0],
        bound_multipliers=plain.outcome.bound_multipliers / size,
    )
    support = np.array([1.0, 1, 0, 1])
    found = covariance(replace(scaled, outcome=outcome), np.arange(len(size))) / np.outer(size, size)
    np.testing.assert_allclose(found, np.diag(support) - np.outer(support, support) / 3, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_a_layer_in_extreme_units(unit):
    problem = nb.Problem(
        lambda x, p: ((x / unit).exp() - p["a"] * x / unit).sum(), [0.0, unit], lower=-unit, params={"a": [1, 1]}
    )
    a = tensor(2, 3)
    start = (unit * a.log() * (1 + 1e-7)).detach()
    found = derivative(problem, a, solver="L-BFGS-B", x0=start)
    assert_close(found / unit, (1 / a).diag())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solver": "zz"}, "Unknown solver 'zz'"),
        ({"tol": -1}, "tol must"),
        ({"hessian": "exat"}, "hessian must"),
        ({"callback": 3}, "callback must"),
        ({"x0": [1, 2]}, "x0"),
        ({"lower": [1, 2]}, "lower"),
        ({"limits": {"none": (0, 1)}}, "limits"),
        ({"warm_start": 3}, "warm_start"),
    ],
)
def test_bad_solve_arguments_are_refused_when_the_layer_is_made(arguments, message):
    with pytest.raises((nb.ModelError, nb.SolverError), match=message):
        nb.Layer(projection(), **arguments)


def test_without_recheck_neither_pass_runs_the_functions_again():
    runs = []
    problem = nb.Problem(lambda x, p: runs.append(1) or (x - 2 * p["a"]).square().sum(), [0.0], params={"a": [1.0]})
    layer = nb.Layer(problem, solver="BFGS", recheck=False)
    layer({"a": tensor(1.0)}).backward()
    runs.clear()
    a = tensor(3.0)
    layer({"a": a}).square().backward()
    assert (a.grad.item(), runs) == (pytest.approx(24), [])


def test_a_branch_serves_the_backward_pass_on_both_sides_without_another_warning():
    with pytest.warns(nb.PerformanceWarning, match="eager engine"):
        problem = nb.Problem(lambda x, p: (x - (p["p"] ** 2 if x > 0 else 3 * p["p"])) ** 2, 1.0, params={"p": 1.0})
    for start, value, slope in ((1.0, 2.0, 4.0), (-1.0, -2.0, 3.0)):
        p = torch.tensor(value, requires_grad=True)
        nb.Layer(problem, solver="trust-exact", x0=start)({"p": p}).backward()
        assert p.grad.item() == pytest.approx(slope)


def test_the_backward_pass_repeats_no_warning():
    with pytest.warns(RuntimeWarning, match="gradient of zero through `round`"):
        problem = nb.Problem(
            lambda x, p: (x - p["p"]) ** 2,
            0.2,
            params={"p": 0.3},
            constraints=nb.Constraint(lambda x, p: x.round(), -5),
        )
    p = torch.tensor(0.3, requires_grad=True)
    nb.Layer(problem, solver="SLSQP")({"p": p}).backward()
    assert p.grad.item() == pytest.approx(1)
