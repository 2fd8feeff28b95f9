"""The check against finite differences sees a wrong block beside a heavy one, and lets right functions through."""

import pytest
import torch

import nlpbridge as nb
from nlpbridge.functions.gradcheck import Gradcheck
from tests.compiler.checks import Cube


def cube_with_half_its_slope(x):
    return (x**3 + x.detach() ** 3) / 2


class CubeWithoutCurvature(Cube):
    @staticmethod
    def backward(ctx, weight):
        return 3 * weight * ctx.saved_tensors[0].detach() ** 2


def check(function, order, size=6):
    point = torch.linspace(0.5, 1.5, size, dtype=torch.float64)
    Gradcheck("f", lambda leaves: function(leaves[0]), [point])(order)


BESIDE = {
    "other variables": lambda heavy, wrong: lambda x: heavy * x[:4].exp().sum() + wrong(x[4:]).sum(),
    "other rows": lambda heavy, wrong: lambda x: torch.cat([heavy * x.exp(), wrong(x)]),
}


@pytest.mark.parametrize("heavy", [1e3, 1e5, 1e7])
@pytest.mark.parametrize("beside", BESIDE)
@pytest.mark.parametrize(("order", "wrong"), [(1, cube_with_half_its_slope), (2, CubeWithoutCurvature.apply)])
def test_a_wrong_block_beside_a_heavy_one(order, wrong, beside, heavy):
    check(BESIDE[beside](heavy, lambda x: x**3), order)
    with pytest.raises(nb.ModelError, match="finite differences"):
        check(BESIDE[beside](heavy, wrong), order)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (20 * x).softmax(0),
        lambda x: torch.cat([1e6 * x.sin(), (x / x.norm()).square().sum()[None] - 1]),
        lambda x: (10 * x.float()).tanh().sum().double() + 100 * x[0].exp(),
        lambda x: (x[:, None] - x).mul(300).sin().relu().square().sum(1),
        lambda x: 1e12 + (x[0] + 1e-7 * x[1:].exp().sum()) ** 2,
    ],
)
@pytest.mark.parametrize("order", [1, 2])
def test_rounding_and_kinks_are_not_taken_for_errors(function, order):
    check(function, order, size=60)


def test_an_eager_hessian_that_is_wrong_in_a_light_block_is_refused():
    class Whole(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return 1e5 * x[:2].exp().sum() + x[2] ** 3

        @staticmethod
        def backward(ctx, weight):
            (x,) = ctx.saved_tensors
            return weight * torch.cat([1e5 * x[:2].exp(), 3 * x[2:].detach() ** 2])

    problem = nb.Problem(Whole.apply, [0.3, 0.5, 0.7], engine="eager")
    assert problem.gradient(problem.x0)[2] == pytest.approx(3 * 0.7**2)
    with pytest.raises(nb.ModelError, match="second derivative"):
        problem.hessian_matrix(problem.x0)


@pytest.mark.parametrize(("order", "wrong"), [(1, cube_with_half_its_slope), (2, CubeWithoutCurvature.apply)])
def test_a_tiny_function_is_checked_on_its_own_scale(order, wrong):
    check(lambda x: 1e-15 * x**3, order)
    check(lambda x: (x / x.norm()).square().sum() - 1, order)
    with pytest.raises(nb.ModelError, match="finite differences"):
        check(lambda x: 1e-15 * wrong(x), order)
