"""Derivatives that a function takes itself. Autograd's own of these can be wrong, so differences are the reference."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import func, linalg

import nlpbridge as nb
from tests.compiler.checks import random, tensor

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # forward mode loads such code

POINT = tensor([0.3, 0.7])
TRANSFORMS = {
    "jacfwd": func.jacfwd,
    "jacrev": func.jacrev,
    "jvp": lambda inner: lambda x: func.jvp(inner, (x,), (tensor([1.0, 2.0]),))[1],
    "hessian": func.hessian,
    "jacfwd on a batch": lambda inner: lambda x: func.vmap(func.jacfwd(inner))(torch.stack([x, x / 2])),
}


def assert_matches_differences(objective):
    problem, steps = nb.Problem(objective, POINT + 0.1, engine="compiled"), 1e-5 * torch.eye(2, dtype=torch.float64)
    for derivative, function in (
        (problem.gradient(POINT.numpy()), lambda x: objective(x).item()),
        (problem.hessian_matrix(POINT.numpy()).toarray(), lambda x: problem.gradient(x.numpy())),
    ):
        expected = [(function(POINT + step) - function(POINT - step)) / 2e-5 for step in steps]
        assert_allclose(derivative, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_constant_factors(transform):
    mixing = random(2, 2)
    outer = TRANSFORMS[transform](lambda a: (2 * a * a).sin() @ mixing / 3 + 1 / (1 + a.exp()))
    assert_matches_differences(lambda x: outer(x).square().sum())


@pytest.mark.parametrize("transform", ["jacfwd", "jacrev"])
@pytest.mark.parametrize("size", [3, 12])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(
    "operation", [lambda a: linalg.solve(a, a[0] + 1), linalg.det, lambda a: linalg.slogdet(a).logabsdet]
)
def test_through_a_factorisation(operation, is_transposed, size, transform):
    first, second = random(2, size, size) / size

    def inner(a):
        matrix = torch.eye(size) + first * a[0] + second * a[1] ** 2
        return operation(matrix.T if is_transposed else matrix)

    assert_matches_differences(lambda x: TRANSFORMS[transform](inner)(x).square().sum())
