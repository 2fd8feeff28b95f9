"""The Gauss-Newton Hessian against autograd."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.autograd.functional import hessian, jacobian

import nlpbridge as nb
from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import hessian_matrix
from nlpbridge.solvers import Task
from nlpbridge.solvers.backends.least_squares import gauss_newton


def evaluator_of(problem):
    residuals, _ = problem._definition.fit.residuals(problem._model.capture, [])
    task = problem._instance.task()
    return gauss_newton.with_gauss_newton(Task(task.evaluator, task.x0, task.bounds, residuals=residuals)).evaluator


def residuals(x):
    return 2 * x[:-1] * x[1:] - x[1:].sin() + 0.3


def rows(x):
    return torch.stack([x[0] * x[5], x[2].exp()])


@pytest.mark.parametrize("dense_from", [0.0, 2.0])
@pytest.mark.parametrize("loss", ["linear", "huber", "soft_l1", "cauchy", "arctan"])
def test_it_is_the_weighted_product_plus_the_constraints_curvature(loss, dense_from, monkeypatch):
    monkeypatch.setattr(gauss_newton, "DENSE_FROM", dense_from)
    problem = nb.LeastSquares(residuals, torch.ones(8), constraints=nb.Constraint(rows, 0), loss=loss, loss_scale=0.7)
    evaluator, lagrange = evaluator_of(problem), np.array([0.5, -2.0])
    assert evaluator.hessianstructure()[0].size == 8 + 7 + 1
    rng = np.random.default_rng(0)
    for x in (rng.normal(size=8), np.zeros(8)):  # at zero, many entries vanish
        at, values = torch.tensor(x), residuals(torch.tensor(x)).numpy()
        weights = nb.LeastSquares(lambda r: r, values, loss=loss, loss_scale=0.7).hessian_matrix(values).toarray()
        matrix = jacobian(residuals, at).numpy()
        expected = 3 * matrix.T @ weights.clip(0) @ matrix
        expected += hessian(lambda x: rows(x) @ torch.tensor(lagrange), at).numpy()
        assert_allclose(hessian_matrix(evaluator, x, lagrange, 3.0).toarray(), expected, atol=1e-12)
        v = rng.normal(size=8)
        assert_allclose(evaluator.hessian_vector(x, v, lagrange, 3.0), expected @ v, atol=1e-12)


def test_a_matrix_that_would_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(gauss_newton, "MOST_ENTRIES", 100)
    with pytest.raises(HessianUnavailableError, match="One residual depends on 20 variables"):
        evaluator_of(nb.LeastSquares(lambda x: [x, x.sum()], torch.ones(20))).hessianstructure()
