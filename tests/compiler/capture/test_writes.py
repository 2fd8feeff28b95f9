"""Writes in place that autograd, or a capture, could stumble over."""

import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb

pytestmark = pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")


def test_a_mask_without_dimensions():
    def cost(x):
        total = x.sum()
        total[total > 0] *= 2
        return total**2 + x[x[0] > 0].sum()

    problem = nb.Problem(cost, [1.0])
    assert_allclose([problem.gradient([1.0]), problem.gradient([-1.0])], [[9], [-2]])


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_overwriting_what_autograd_has_saved(engine):
    def cost(x):
        products = x.clone()
        for k in (1, 2):
            products[k] = products[k] * products[k - 1]
        return products.square().sum() if x[0] < 1.5 else products.sin().sum()

    def without_writes(x):
        return x.cumprod(0).sin().sum()

    problem, x = nb.Problem(cost, [1.0, 1.0, 1.0], engine=engine), torch.tensor([2.0, 0.3, 0.7], dtype=torch.float64)
    assert_allclose(problem.gradient(x.numpy()), torch.autograd.functional.jacobian(without_writes, x))
    assert_allclose(problem.hessian_matrix(x.numpy()).toarray(), torch.autograd.functional.hessian(without_writes, x))
