"""Sums of an element's terms, moved into its kernel."""

import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb


def steps(x, h):
    """Runge-Kutta steps of a pendulum, from each row of x."""

    def rate(y):
        return torch.stack([y[:, 1].tanh(), -y[:, 0].sin() * y[:, 1].cos() - (y[:, 1] * y[:, 0]).exp()], 1)

    a = rate(x)
    b = rate(x + 0.05 * a)
    c = rate(x + 0.05 * b)
    return x + h / 6 * (a + 2 * b + 2 * c + rate(x + 0.1 * c))


@pytest.mark.parametrize("is_uniform", [True, False])
def test_a_step_is_one_term_for_each_row_if_its_factors_are_the_same_throughout(is_uniform):
    torch.manual_seed(0)
    x, weights = torch.rand(2, 9, 2, dtype=torch.float64)
    h = 0.1 if is_uniform else torch.linspace(0.1, 0.2, 9, dtype=torch.float64)[:, None]
    problem = nb.Problem(None, x, constraints=nb.Constraint(lambda x: steps(x, h), equals=0))
    terms = sum(len(each.terms) for each in problem._model.engine.program.element_sets)
    assert (terms <= 4) if is_uniform else (terms == 12)

    flat = x.flatten().numpy()
    hessian = torch.func.hessian(lambda x: (weights * steps(x, h)).sum())(x).reshape(18, 18)
    assert_allclose(problem.constraints(flat), steps(x, h).flatten(), rtol=1e-13)
    assert_allclose(problem.jacobian_matrix(flat).toarray(), torch.func.jacrev(steps)(x, h).reshape(18, 18), rtol=1e-12)
    assert_allclose(problem.hessian_matrix(flat, weights.flatten().numpy()).toarray(), hessian, rtol=1e-11)
