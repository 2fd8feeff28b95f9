"""Gradients in what a Layer's functions close over, against the closed forms of their solutions."""

import types
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import nlpbridge as nb

F64 = torch.float64


def following(goal, **keywords):
    """The solution is `goal(y)`."""
    return nb.Layer(
        nb.Problem(lambda x, p: (x - goal(p["y"])).cosh().sum(), [0.0, 0.0], params={"y": [1.0, 1.0]}, **keywords)
    )


def assert_follows(layer, goal, weights):
    y = torch.tensor([[0.5, -1.0], [-0.3, 0.2]], dtype=F64, requires_grad=True)
    found, expected = layer({"y": y}), torch.stack([goal(row) for row in y])
    assert_close(found, expected)
    inputs = [y, *weights]
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs, retain_graph=True) for x in (found, expected)))


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_training_a_closed_over_network_compiles_nothing(engine):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 2)).double()
    layer, captures = following(net, engine=engine), []
    for _ in range(3):
        assert_follows(layer, net, net.parameters())
        captures.append(layer.results[0]._solution.capture.recording)
        with torch.no_grad():
            net[0].weight += 0.1
    assert captures[0] is captures[2]
    net[0].requires_grad_(False)
    assert_follows(layer, net, net[1:].parameters())


def test_a_tensor_that_is_computed_anew_for_each_call():
    weight, state, total = torch.tensor([1.0, 2.0], dtype=F64, requires_grad=True), types.SimpleNamespace(), 0
    state.gain = weight * 1
    layer = following(lambda y: state.gain * y)
    for power in (1, 2, 3):
        state.gain = weight**power
        total = total + layer().sum()
    total.backward()
    assert_close(weight.grad, 1 + 2 * weight + 3 * weight**2)


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[1], upstream * ctx.saved_tensors[0]


@pytest.mark.parametrize("route", ["custom Function", "TorchScript", "vmap", "complex"])
def test_autograd_serves_where_a_tensor_cannot_be_replaced(route):
    torch.manual_seed(0)
    net, phase = nn.Linear(2, 2).double(), torch.tensor(1 + 2j, dtype=torch.complex128, requires_grad=True)
    with warnings.catch_warnings(action="ignore"):
        script = torch.jit.trace(net, torch.ones(2, dtype=F64))
    goal = {
        "custom Function": lambda y: Scaled.apply(net.bias, y) + net(y),
        "TorchScript": script,
        "vmap": lambda y: torch.vmap(torch.dot, (0, None))(net.weight, y) + net.bias,
        "complex": lambda y: net(y) * phase.abs(),
    }[route]
    layer, weights = following(goal), [*net.parameters(), *[phase][: route == "complex"]]
    with pytest.warns(nb.PerformanceWarning, match="Pass them through params, or freeze them"):
        assert_follows(layer, goal, weights)
    with torch.no_grad():
        net.weight += 1
    assert_follows(layer, goal, weights)


def test_a_weight_on_a_branch_that_only_some_items_take():
    up, down = (torch.tensor([2.0, 3.0], dtype=F64, requires_grad=True) for _ in range(2))

    def goal(y):
        return up * y if y[0] > 0 else down.square() * y

    assert_follows(following(goal), goal, [up, down])


def test_a_detached_weight_stays_a_constant():
    weight = torch.tensor(2.0, dtype=F64, requires_grad=True)
    assert not following(lambda y: weight.detach() * y)().requires_grad


def test_a_weight_in_a_constraint_and_in_a_fit():
    slope = torch.tensor(2.0, requires_grad=True)
    line = nb.Constraint(lambda x, p: x[1] - slope * x[0], equals=0)
    fit = nb.LeastSquares(
        lambda x, p: x - slope.sqrt() * p["y"], [0.0, 0.0], constraints=line, params={"y": [1.0, 3.0]}
    )
    found, expected = nb.Layer(fit)()[0], slope.double().sqrt() * (1 + 3 * slope) / (1 + slope**2)
    assert_close(*(torch.autograd.grad(x, slope) for x in (found, expected)))


def test_points_that_the_function_differentiates_in():
    points, gain = torch.linspace(0, 1, 3, dtype=F64).requires_grad_(), torch.tensor(2.0, requires_grad=True)

    def cost(x, p):
        [slopes] = torch.autograd.grad((x * points**2).sum(), points, create_graph=True)
        return (slopes - 2 * points * gain * p["a"]).square().sum()

    with pytest.warns(nb.PerformanceWarning):
        nb.Layer(nb.Problem(cost, 0.0, params={"a": 3.0}))().backward()
    assert_close(gain.grad, torch.tensor(3.0))
