"""A custom Function is judged on the arguments that it really gets."""

import pytest
import torch
from torch import nn

import nlpbridge as nb
from tests.compiler.capture.checks import ELSEWHERE, assert_true_derivatives, constrained, differences

engines = pytest.mark.parametrize("engine", ["compiled", "eager"])


class SquareOfSymmetric(torch.autograd.Function):
    """With a factor of 2, right for symmetric matrices alone."""

    @staticmethod
    def forward(ctx, matrix, factor):
        ctx.save_for_backward(matrix)
        ctx.factor = factor
        return (matrix @ matrix).trace()

    @staticmethod
    def backward(ctx, weight):
        return ctx.factor * weight * ctx.saved_tensors[0].triu().mul(2).sub(ctx.saved_tensors[0].diag().diag()), None


class Successor(torch.autograd.Function):
    """As an integrator steps just past a discontinuity."""

    @staticmethod
    def forward(ctx, time, successor):
        return successor.clone()

    @staticmethod
    def backward(ctx, weight):
        return weight, None


class Exp(torch.autograd.Function):
    """Onto the circle. As on a Lie group, the gradient of a point there is that by its angle, padded with a zero."""

    @staticmethod
    def forward(ctx, angle, factor):
        ctx.factor = factor
        return torch.stack([angle.cos(), angle.sin()])

    @staticmethod
    def backward(ctx, weight):
        return ctx.factor * weight[0], None


class Log(torch.autograd.Function):
    @staticmethod
    def forward(ctx, point):
        return torch.atan2(point[1], point[0])

    @staticmethod
    def backward(ctx, weight):
        return torch.stack([weight, 0 * weight])


def gram(x):
    return x.view(3, 2) @ x.view(3, 2).T


@engines
@pytest.mark.parametrize(
    ("rows", "plain"),
    [
        (lambda x: SquareOfSymmetric.apply(gram(x), 2), lambda x: gram(x).square().sum()),
        (lambda x: Successor.apply(x, x + 1e-15).sin(), torch.sin),
        (lambda x: x**3 + 0 * Successor.apply(x, x + 1e-15), lambda x: x**3),
        (lambda x: Log.apply(Exp.apply(x, 1)) ** 3, lambda x: x**3),
    ],
    ids=["symmetric", "successor", "unused", "Lie group"],
)
def test_right_on_what_it_gets(rows, plain, engine):
    assert_true_derivatives(constrained(rows, engine), plain)


@engines
@pytest.mark.parametrize(
    "rows",
    [
        lambda x: SquareOfSymmetric.apply(gram(x), 1.9),
        lambda x: SquareOfSymmetric.apply(gram(x) * x[:3], 2),
        lambda x: SquareOfSymmetric.apply(gram(x), 1) + 1e9 * x.exp().sum(),
        lambda x: x**2 + (x[0] - 5).relu() * SquareOfSymmetric.apply(gram(x), 1),
        lambda x: x**2 + SquareOfSymmetric.apply(gram((x - 5).relu()), 1),
        lambda x: Successor.apply(x, 2 * x),
        lambda x: Exp.apply(x, 1),
        lambda x: Log.apply(Exp.apply(x, 2)) + 1e5 * x,
    ],
    ids=["factor", "lopsided", "beside a heavy term", "unused here", "constant here", "far", "on the group", "light"],
)
def test_wrong_on_what_it_gets(rows, engine):
    with pytest.raises(nb.ModelError, match="finite differences"):
        constrained(rows, engine).jacobian(ELSEWHERE)


@engines
def test_a_second_derivative_that_is_wrong_there_is_still_refused(engine):
    class Detached(SquareOfSymmetric):
        @staticmethod
        def backward(ctx, weight):
            return weight * SquareOfSymmetric.backward(ctx, 1.0)[0].detach(), None

    problem = constrained(lambda x: Detached.apply(gram(x), 2), engine)
    expected = differences(problem.constraints, problem.x0)
    assert problem.jacobian_matrix(problem.x0).toarray() == pytest.approx(expected)
    with pytest.raises(nb.ModelError, match="second derivative"):
        problem.hessian_matrix(problem.x0, [1.0])


def test_curvature_gives_the_same_second_opinion():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(ELSEWHERE, dtype=torch.float64))

        def forward(self, x):
            return x * SquareOfSymmetric.apply(gram(self.weight), 2)

    model = Model()
    (expected,) = torch.autograd.grad(gram(model.weight).square().sum(), model.weight)
    torch.testing.assert_close(nb.curvature.jacobian(model, torch.ones(1)).T @ torch.ones(1), expected)


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_it_is_not_called_on_arguments_that_a_branch_keeps_from_it():
    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x < 0:
                raise KeyError("negative")
            ctx.save_for_backward(x)
            return x.sqrt()

        @staticmethod
        def backward(ctx, weight):
            return weight / 2 / ctx.saved_tensors[0].sqrt()

    def rows(root):
        return lambda x: x * root(x[0]) if x[0] > 0 else x**3

    assert_true_derivatives(constrained(rows(Root.apply)), rows(torch.sqrt))
