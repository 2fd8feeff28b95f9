"""What PyTorch's users expect of any module, against plain modules with the same closed form."""

import copy
import io
import pickle

import cloudpickle
import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, jacrev, stack_module_state, vmap
from torch.testing import assert_close

import nlpbridge as nb

F64 = torch.float64


def t(*values):
    return torch.tensor(values, dtype=F64)


class Model(nn.Module):
    """The solution is `closed_form`. Each of its three weights reaches the problem in another way."""

    def __init__(self):
        super().__init__()
        net, gain, cap = nn.Linear(2, 2), nn.Parameter(1 + torch.rand(2)), nn.Parameter(torch.tensor(0.3))

        def cost(x, p):
            return (x - p["gain"] * p["net"](p["y"]) - self.closed(p["y"]).tanh()).square().sum()

        self.closed = nn.Linear(2, 2)
        params = {"y": torch.ones(2), "net": net, "gain": gain}
        self.layer = nb.Layer(nb.Problem(cost, torch.zeros(2), upper=cap, params=params))

    def forward(self, y, solves=True):
        return self.layer(y) if solves else self.closed_form(y)

    def closed_form(self, y):
        [net], [gain], [cap] = self.layer.param_modules, self.layer.param_tensors, self.layer.limit_tensors
        return torch.minimum(gain * net(y) + self.closed(y).tanh(), cap)


@pytest.fixture(scope="module")
def original():
    torch.manual_seed(0)
    return Model()


@pytest.fixture
def y():
    return torch.randn(5, 2, generator=torch.Generator().manual_seed(1))


def assert_trains_like_its_closed_form(model, y):
    weights, found, expected = list(model.parameters()), model(y), model.closed_form(y)
    assert len(weights) == 6 and 0 < (expected == expected.max()).sum() < expected.numel()
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), weights) for x in (found, expected)))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, saved_and_loaded, lambda m: pickle.loads(cloudpickle.dumps(m))])
def test_a_copy_follows_its_own_weights(original, y, copied):
    before = original(y)
    twin = copied(original)
    with torch.no_grad():
        for weight in twin.parameters():
            weight *= 1.2
    assert_trains_like_its_closed_form(twin, y)
    assert torch.equal(original(y), before) and not torch.allclose(twin(y), before)


@pytest.mark.parametrize("assign", [False, True])
def test_a_checkpoint_is_loaded_and_types_are_changed(original, y, assign):
    model = copy.deepcopy(original)
    model(y)
    model.load_state_dict({name: 1.3 * value for name, value in original.state_dict().items()}, assign=assign)
    assert_trains_like_its_closed_form(model, y)
    assert_trains_like_its_closed_form(model.double(), y.double())


def test_a_state_dict_has_only_the_weights(original):
    assert original.state_dict().keys() == dict(original.named_parameters()).keys()
    assert {"layer.param_modules.0.weight", "layer.param_tensors.0"} < original.state_dict().keys()


def test_functional_calls_and_transforms(original, y):
    weights = {name: 1.1 * weight.detach() for name, weight in original.named_parameters()}

    def both(transform):
        def loss(solves):
            return lambda weights, y: functional_call(original, weights, (y, solves)).sin().sum(-1)

        assert_close(*(transform(loss(solves)) for solves in (True, False)))

    both(lambda f: f(weights, y))
    both(lambda f: grad(f, (0, 1))(weights, y[0]))
    both(lambda f: jacrev(f, (0, 1))(weights, y))
    both(lambda f: vmap(f, (None, 1))(weights, y.T))
    both(lambda f: vmap(grad(f, (0, 1)), (None, 0))(weights, y))
    both(lambda f: vmap(jacrev(f), (None, 0))(weights, y[:4].view(2, 2, 2)))
    both(lambda f: jacrev(vmap(vmap(f, (None, 0)), (None, 0)))(weights, y[:4].view(2, 2, 2)))
    assert copy.deepcopy(original).layer.solved.all()  # nothing of a transform is left in it
    leaves = {name: weight.clone().requires_grad_() for name, weight in weights.items()}
    both(lambda f: torch.autograd.grad(f(leaves, y).sum(), list(leaves.values())))


def test_an_ensemble(original, y):
    models = [copy.deepcopy(original) for _ in range(3)]
    for k, model in enumerate(models):
        model.load_state_dict({name: (1 + k / 5) * value for name, value in original.state_dict().items()})
    base, state = copy.deepcopy(original).to("meta"), stack_module_state(models)
    found = vmap(lambda weights, buffers: functional_call(base, (weights, buffers), y))(*state)
    assert_close(found, torch.stack([model.closed_form(y) for model in models]))
    assert base.layer.solved.shape == (3, 5)


def follower(**keywords):
    problem = nb.Problem(lambda x, p: (x - p["a"] * p["y"]).square().sum(), [0.0, 0.0], params={"y": [0, 0], "a": 1.0})
    return nb.Layer(problem, **keywords)


@pytest.mark.parametrize("second", [torch.func.hessian, torch.func.jacfwd, lambda f: jacrev(jacrev(f))])
def test_a_second_or_forward_derivative_raises(second):
    layer = follower()
    with pytest.raises(nb.ModelError, match="first derivatives only"):
        second(lambda a: layer({"y": t(1, 2), "a": a}).sum())(t(2.0)[0])


def test_the_output_has_the_dtype_of_what_is_passed():
    layer, narrow = follower(), torch.ones(2)
    assert layer().dtype == layer({"y": narrow.numpy()}).dtype == layer({"y": narrow, "a": t(1)}).dtype == F64
    assert layer({"y": narrow}, x0=t(0, 0)).dtype == layer(x0=narrow).dtype == torch.float32
    assert layer({"y": narrow.bfloat16(), "a": torch.tensor(2)}).dtype == torch.bfloat16


def test_inside_a_sequential_model(original, y):
    model = nn.Sequential(nn.Linear(2, 2), original.layer, nn.ELU(inplace=True), nn.Linear(2, 1))
    assert torch.autograd.grad(model(y).sum(), model[0].weight)[0].any()
    with pytest.raises(nb.ModelError, match=r"the inputs are \['y', 'a'\]"):
        follower()(y)


def test_batch_dimensions_broadcast():
    layer, y, a = follower(), torch.rand(3, 1, 2, dtype=F64), torch.rand(4, dtype=F64)
    inputs = y.requires_grad_(), a.requires_grad_()
    found, expected = layer({"y": y, "a": a}), a[:, None] * y
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), inputs) for x in (found, expected)))
    assert layer.solved.shape == (3, 4) and layer.solved.all() and len(layer.results) == 12
    layer({"y": y[:0], "a": a}).sum().backward()
    assert not a.grad.any()
    with pytest.raises(nb.ModelError, match=r"params\['y'\] has shape \(3,\), but the problem was made with \(2,\)"):
        layer({"y": torch.ones(3)})


@pytest.mark.parametrize("solver", [None, "SLSQP"])
def test_each_item_has_its_own_start(solver):
    floor = {"floor": nb.Constraint(lambda v, p: v["x"], lower=-2.5)}
    problem = nb.Problem(lambda v, p: (v["x"] ** 2 - p["a"]) ** 2, {"x": 1.0}, constraints=floor, params={"a": 1.0})
    layer, a = nb.Layer(problem, solver=solver), t(4, 9)
    assert_close(layer({"a": a}, x0={"x": t(1, -1)[:, None]})["x"], t([2, 3], [-2, -2.5]))
    results = layer.results
    assert_close(layer({"a": a.expand(2, 2) + 0.0}, warm_start=results)["x"], t([2, 3], [-2, -2.5]))
    assert_close(layer({"a": a}, warm_start=results[2])["x"], t(-2, -2.5))
    state = {"x": {"x": [-2.0, 3.0]}, "multipliers": {"floor": 0.0}}
    assert_close(layer({"a": a}, warm_start=state)["x"], t(-2, 3))
    with pytest.raises(nb.ModelError, match="one Result for each item"):
        layer({"a": a}, warm_start=results)


def test_without_strictness_an_item_that_fails_gets_no_gradient():
    def cost(x, p):
        assert p["weight"] >= 0
        return p["weight"] * x.square().sum()

    floor = nb.Constraint(lambda x, p: x - p["floor"], lower=0)
    problem = nb.Problem(cost, [0.5], upper=5, constraints=floor, params={"floor": 1.0, "weight": 1.0})
    layer = nb.Layer(problem, strict=False)
    floors = t(1, 1, 9, torch.nan, 2, 3).requires_grad_()  # refused, solved, infeasible, NaN, flat, solved
    x = layer({"floor": floors, "weight": t(-1, 1, 1, 1, 0, 1)})
    assert layer.solved.tolist() == [False, True, False, False, True, True] and x.isfinite().all()
    x.sum().backward()
    assert_close(floors.grad, t(0, 1, 0, 0, 0, 1))
