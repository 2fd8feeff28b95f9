"""Stages and `Linearization` against dense matrices from autograd."""

import pytest
import torch

from nlpbridge.pytorch.autograd_products import Linearization
from tests.compiler.checks import assert_close, assert_matches_autograd, problem_of, random


def test_every_product_of_a_linearization_matches_the_dense_matrix():
    def function(x):
        return x.sin()[1:] * x[0]

    x, weights, directions = random(4).requires_grad_(), random(2, 3, seed=1), random(2, 4, seed=2)
    jacobian = torch.autograd.functional.jacobian(function, x)
    hessian = torch.autograd.functional.hessian(lambda z: function(z) @ weights[0], x)
    linearization = Linearization(function(x), [x])
    assert_close(linearization.vjp(weights[0])[0], weights[0] @ jacobian)
    assert_close(linearization.jvp([directions[0]]), jacobian @ directions[0])
    assert_close(linearization.batched_vjp(weights), weights @ jacobian)
    assert_close(linearization.batched_jvp(directions), directions @ jacobian.T)
    assert_close(linearization.of_gradient(weights[0]).batched_vjp(directions), directions @ hessian)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_jvp_through_a_stage_does_not_differentiate_at_a_zero_weight(engine):
    """The backward pass of logcumsumexp has no derivative there."""

    def rows(x):
        return (x[0] * torch.arange(8.0, dtype=x.dtype) + x[1]).logcumsumexp(0)

    x = random(2)
    assert_matches_autograd(problem_of(rows, x, engine=engine), rows, x)
