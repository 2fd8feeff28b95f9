"""Float32 modules, scripted or not, in double precision on every route."""

import copy
import functools

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import nlpbridge as nb
from tests.api.problems import f64
from tests.compiler.capture.checks import ELSEWHERE, START, assert_true_derivatives, constrained, seeded


def network():
    return seeded(lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 2)).eval())


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::nlpbridge.PerformanceWarning"
)
@pytest.mark.parametrize("route", ["compiled", "eager", "behind a branch"])
@pytest.mark.parametrize(
    "script",
    [torch.jit.script, lambda net: torch.jit.freeze(torch.jit.trace(net, torch.ones(2, 3)))],
    ids=["scripted", "frozen"],
)
def test_torchscript(script, route):
    def rows(net):
        if route == "behind a branch":
            return lambda x: x[:4] ** 2 if x[0] > 0 else net(x.view(2, 3)).reshape(-1)
        return lambda x: net(x.view(2, 3))

    scripted = script(network())
    problem = constrained(rows(scripted), "auto" if route == "behind a branch" else route)
    assert_true_derivatives(problem, rows(network().double()))
    assert scripted(torch.ones(2, 3)).dtype == torch.float32


def test_the_eager_engine_widens_weights_once_and_follows_their_changes():
    net = network()
    problem = nb.Problem(lambda x: (net(x.view(2, 3)) @ net[3].weight.contiguous()).sum(), START, engine="eager")

    def assert_current():
        wide, x = copy.deepcopy(net).double(), f64(ELSEWHERE).requires_grad_()
        value = (wide(x.view(2, 3)) @ wide[3].weight).sum()
        for k in range(7):  # so that it also runs without a graph
            problem.objective(np.array(START) + k)
        assert_allclose(problem.objective(ELSEWHERE), value.item(), rtol=1e-13)
        assert_allclose(problem.gradient(ELSEWHERE), torch.autograd.grad(value, x)[0], rtol=1e-11)

    def copies():
        return [copy for _, _, copy in problem._model.capture.plain.users[0].needs.wide_weights.values()]

    assert_current()
    first = copies()
    assert_current()
    assert len(first) == 6 and all(a is b for a, b in zip(first, copies(), strict=True))
    with torch.no_grad():
        net[0].weight.mul_(2)
    assert_current()
    net[3].weight.data.mul_(3)
    problem.refresh()
    assert_current()
    assert {weight.dtype for weight in net.parameters()} == {torch.float32}


def test_weight_norm_has_its_curvature_on_the_eager_engine():
    net = seeded(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)))

    def hessian(engine):
        problem = nb.Problem(lambda net: net(torch.ones(2)).sin().sum(), net, engine=engine)
        return problem.hessian_matrix(problem.x0).toarray()

    assert_allclose(hessian("eager"), hessian("compiled"), atol=1e-12)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


CACHES = {
    "through a custom Function": (lambda weight: Doubled.apply(weight) + 1, torch.float32),
    "beside a tensor of its dtype": (lambda weight: weight + torch.eye(2, dtype=weight.dtype), torch.float32),
    "there and back": (lambda weight: weight.double().exp().to(weight.dtype), torch.float32),
    "wide on purpose": (lambda weight: weight.to(weight.dtype).to(torch.float64), torch.float64),
}


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize("name", CACHES)
def test_a_cache_ends_with_the_dtype_that_plain_pytorch_gives_it(name, engine):
    (fill, dtype), weight = CACHES[name], torch.ones(2, 2)
    cache = functools.cache(lambda: fill(weight))
    nb.Problem(lambda x: (x @ cache()).square().sum(), [1.0, 2.0], engine=engine)
    assert cache().dtype == dtype


def test_a_large_float32_constant_is_widened_once_unless_numpy_can_write_to_it():
    own, array = torch.ones(2000, 6), np.ones((2000, 6), np.float32)
    shared = torch.from_numpy(array)
    problem = nb.Problem(
        lambda x: (own @ x + shared @ x + torch.from_numpy(array).clone() @ x).sum(), START, engine="eager"
    )
    for step in range(1, 5):
        own += 1
        array += 1
        assert_allclose(problem.gradient(problem.x0 + step), 3 * 2000 * (1 + step))
    (kept,) = problem._model.capture.plain.users[0].needs.wide_weights.values()
    assert kept[0]() is own
