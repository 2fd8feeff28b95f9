"""Modules as variables: what the functions receive, and that the user's module is left alone."""

import copy
import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import nlpbridge as nb
from tests.api.problems import squares

INPUTS = torch.linspace(-1, 1, 12, dtype=torch.float64).reshape(6, 2).sin()


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))


def tied():
    net = mlp()
    net[2].weight = net[0].weight
    return net


def frozen():
    net = mlp()
    net[0].requires_grad_(False)
    return net


def with_buffers():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    net(torch.randn(8, 2))
    return net.eval()


def parametrized():
    return nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 1)

    def forward(self, inputs):
        return self.gru(inputs)[0]


class Indirect(nn.Module):
    """Reaches its layers through a list, a bound method, a partial, a lambda and a hook."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.d = (nn.Linear(2, 2) for _ in range(4))
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.steps = [self.a, self.b.forward, functools.partial(nn.Linear.forward, self.c), lambda z: self.d(z)]
        self.a.register_forward_hook(lambda layer, inputs, output: output * self.gain)

    def forward(self, inputs):
        for step in self.steps:
            inputs = step(inputs).tanh()
        return inputs


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("make", [mlp, tied, frozen, with_buffers, parametrized, Recurrent, Indirect])
def test_value_and_gradient_match_backward_on_a_double_twin(make, engine):
    net = make()
    problem = nb.Problem(lambda net: squares(net(INPUTS)), net, engine=engine)
    x = problem.x0 + 0.1

    torch.manual_seed(0)
    twin = make().double()
    trainable = [weight for weight in twin.parameters() if weight.requires_grad]
    nn.utils.vector_to_parameters(torch.tensor(x), trainable)
    loss = squares(twin(INPUTS))
    assert problem.n == sum(weight.numel() for weight in trainable)
    assert problem.objective(x) == pytest.approx(loss.item(), rel=1e-12)
    assert_allclose(
        problem.gradient(x), nn.utils.parameters_to_vector(torch.autograd.grad(loss, trainable)), atol=1e-12
    )


def test_the_users_module_is_untouched_even_while_a_function_runs():
    net = with_buffers()
    net[0].weight.grad = torch.ones(2, 2)
    weight, before = net[0].weight, copy.deepcopy(net.state_dict())
    intact = []

    def loss(given):
        intact.append(given is not net and net[0].weight is weight)
        return squares(given(INPUTS) - 1)

    assert nb.Problem(loss, net).solve("BFGS").fun < 1e-6
    assert intact and all(intact)
    assert net[0].weight.grad.tolist() == [[1, 1], [1, 1]] and net[0].bias.grad is None
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_the_trainable_weights_require_grad_in_every_kind_of_run(engine):
    def decay(net):
        return sum(squares(weight - 1) for weight in net.parameters() if weight.requires_grad)

    problem = nb.Problem(decay, frozen(), engine=engine)
    assert problem.objective(np.zeros(6)) == 6
    assert_allclose(problem.pack(problem.solve("BFGS").x), 1, atol=1e-6)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_moving_the_received_module_changes_nothing(engine):
    net = frozen()
    problem = nb.Problem(lambda net: squares(net.to("cpu").double()(INPUTS)), net, engine=engine)
    assert problem.solve("BFGS").fun < 1e-9
    assert {weight.dtype for weight in net.parameters()} == {torch.float32}


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_batch_norm_in_training_mode_keeps_its_statistics(dtype, engine):
    net = with_buffers().train().to(dtype)
    before = copy.deepcopy(net.state_dict())
    problem = nb.Problem(lambda net: squares(net(INPUTS) - INPUTS.flip(1)), net, engine=engine)
    assert problem.solve("BFGS").fun < 1e-6
    assert not any(finding.kind == "derivative" for finding in problem.check().findings)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_later_change_to_a_frozen_weight_is_noticed():
    layer = nn.Linear(1, 1)
    layer.bias.requires_grad_(False).fill_(1)
    problem = nb.Problem(lambda layer: squares(layer(torch.ones(1)) - 5), layer)
    assert problem.solve("BFGS").x["weight"].item() == pytest.approx(4)
    layer.bias.fill_(2)
    assert problem.solve("BFGS").x["weight"].item() == pytest.approx(3)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_calling_the_starting_module_in_place_of_the_received_one_is_refused(engine):
    net = mlp()
    with pytest.raises(nb.ModelError, match="'objective' uses '0.weight' of the module that was passed as x0"):
        nb.Problem(lambda _: squares(net(INPUTS.float())), net, engine=engine)
    staying_near = nb.Problem(lambda given: squares(given[0].bias - net[0].bias - 1), net, engine=engine)
    assert_allclose(staying_near.solve("BFGS").x["0.bias"], net[0].bias.detach() + 1, atol=1e-6)


def test_bounds_by_name_and_the_more_specific_name_wins():
    problem = nb.Problem(
        lambda v: squares(v["net"](INPUTS)) + v["t"],
        {"net": mlp(), "t": 0},
        lower={"net.2.bias": [-1, -2], "net.2": -3, "net": -4},
        upper={"net": {"0.weight": 5}},
    )
    assert_array_equal(problem.lb, [-4] * 6 + [-3] * 4 + [-1, -2, -np.inf])
    assert_array_equal(problem.ub, [5] * 4 + [np.inf] * 9)


def test_a_layer_shared_between_two_modules_counts_once():
    shared = nn.Linear(2, 2)
    x0 = {"a": nn.Sequential(shared, nn.Tanh()), "b": nn.Sequential(shared)}
    problem = nb.Problem(lambda v: v["a"](INPUTS).sum() + v["b"](INPUTS).sum(), x0, lower={"b.0.bias": -9})
    assert problem.n == 6
    assert_array_equal(problem.lb[4:], [-9, -9])
    assert problem.objective(np.array([0, 0, 0, 0, 1.0, 1.0])) == pytest.approx(12 * (np.tanh(1) + 1))


def test_apply_to_writes_the_least_squares_weights_in_the_modules_dtype():
    layer = nn.Linear(2, 1)
    targets = INPUTS @ torch.tensor([[2.0], [-3.0]], dtype=torch.float64) + 0.5
    result = nb.Problem(lambda net: squares(net(INPUTS) - targets), layer).solve("trust-exact")
    assert list(result.x) == ["weight", "bias"] and result.x["weight"].dtype == torch.float64
    for target in (layer, nn.Linear(2, 1)):
        assert result.apply_to(target) is target
        torch.testing.assert_close(target.weight.detach(), torch.tensor([[2.0, -3.0]]))
        assert target.weight.requires_grad and target.weight.grad is None
    with pytest.raises(nb.ModelError, match="does not have the parameters"):
        result.apply_to(nn.Linear(3, 1))


def test_apply_to_tells_like_modules_apart():
    a, b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    problem = nb.Problem(lambda v: squares(v["a"].weight - 1) + squares(v["b"].weight - 2), {"a": a, "b": b})
    result = problem.solve("BFGS")
    assert result.apply_to(b).weight.item() == pytest.approx(2)
    assert result.apply_to(a).weight.item() == pytest.approx(1)
    with pytest.raises(nb.ModelError, match="several entries"):
        result.apply_to(nn.Linear(1, 1, bias=False))


def test_a_module_can_be_the_start_of_one_solve():
    problem, other = nb.Problem(lambda net: squares(net(INPUTS)), frozen()), mlp()
    starts = []
    problem.solve("BFGS", x0=other, max_iter=1, callback=starts.append)
    assert_allclose(starts[0].x["2.weight"], other[2].weight.detach())


@pytest.mark.parametrize(
    ("make", "keywords", "message"),
    [
        (lambda: mlp().requires_grad_(False), {}, "requires_grad=True"),
        (lambda: mlp().parameters(), {}, "pass the module itself"),
        (lambda: [mlp(), mlp()], {}, "modules go in a dict"),
        (lambda: nn.LazyLinear(2), {}, "Call it once"),
        (frozen, {"lower": {"0.weight": 0}}, "frozen or a buffer"),
        (mlp, {"lower": {"2.wieght": 0}}, "Did you mean '2.weight'"),
    ],
)
def test_unusable_modules_and_names_are_refused(make, keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.Problem(lambda net: squares(net(INPUTS)), make(), **keywords)
