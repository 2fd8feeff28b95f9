"""Points at which a naive derivative is NaN or wrong, and the accuracy of the kernels' own mathematics."""

import numpy as np
import pytest
import torch

import nlpbridge as nb
from tests.compiler.checks import assert_close, random, taking, tensor

routes = pytest.mark.parametrize("route", ["native", "split", "device"])


def derivatives(objective, x, route="native"):
    with taking(route):
        problem = nb.Problem(objective, tensor(x) + 0.5)
        return problem.gradient(x), problem.hessian_matrix(x).toarray()


@routes
def test_a_nan_on_the_unused_side_of_a_where_stays_out(route):
    gradient, hessian = derivatives(lambda x: torch.where(x > 0, x.sqrt(), x**2).sum() ** 2, [4.0, -3.0], route)
    assert_close(gradient, [22 / 4, 22 * -6])
    assert_close(hessian, [[2 / 16 - 22 / 32, -3], [-3, 72 + 44]])


@pytest.mark.parametrize("route", ["native", "device", "swept"])
def test_it_stays_out_of_hessian_products(route):
    with taking(route):
        problem = nb.Problem(lambda x: torch.where(x > 0, x * x.sqrt(), x**2).sum(), [1.0, 1.0])
        assert_close(problem.hessian_vector([4.0, -3.0], [1.0, 1.0]), [0.375, 2])


@routes
def test_a_nan_behind_a_wide_sum_stays_out_too(route):
    def objective(x):
        return torch.where(x[0] > 0, x.sqrt().sum().exp(), x[0] ** 2)

    gradient, hessian = derivatives(objective, [-1.0] * 30, route)
    assert_close(gradient, [-2.0] + [0.0] * 29)
    assert_close(hessian, np.diag([2.0] + [0.0] * 29))


@routes
@pytest.mark.parametrize(
    "objective",
    [lambda x: x.norm() ** 2, lambda x: (x.norm() / 2).square() * 4, lambda x: 2 * (0.5 * x.norm() * x.norm())],
)
def test_a_squared_norm_is_smooth_at_zero(objective, route):
    gradient, hessian = derivatives(objective, [0.0, 0.0], route)
    assert_close(gradient, [0, 0])
    assert_close(hessian, 2 * np.eye(2))


@routes
def test_the_distances_of_points_to_themselves_do_no_harm(route):
    x = random(6).tolist()
    whole = derivatives(lambda x: torch.cdist(x.view(3, 2), x.view(3, 2)).sum(), x, route)
    half = derivatives(lambda x: torch.pdist(x.view(3, 2)).sum(), x, route)
    assert_close(whole[1], 2 * half[1])


def test_a_determinant_at_a_singular_matrix():
    gradient, hessian = derivatives(lambda x: torch.linalg.det(x.view(2, 2)), [1.0, 1.0, 1.0, 1.0])
    assert_close(gradient, [1, -1, -1, 1])
    assert_close(hessian, np.fliplr(np.diag([1, -1, -1, 1])))


@routes
def test_products_and_powers_at_zero(route):
    exponents = tensor([0.0, 1.0, 2.0])
    gradient, hessian = derivatives(lambda x: x.prod() + (x**exponents).sum(), [0.0, 0.0, 0.0], route)
    assert_close(gradient, [0, 1, 0])
    assert_close(hessian, np.diag([0, 0, 2]))


@pytest.mark.parametrize("objective", [lambda x: (x * x).sqrt().sum(), lambda x: (x.sqrt() ** 2).sum()])
def test_a_derivative_that_the_formula_does_not_define_is_not_made_up(objective):
    assert np.isnan(derivatives(objective, [0.0])[0]).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "sigmoid"])
def test_elementary_functions_are_accurate_everywhere(name):
    rng = np.random.default_rng(0)
    sizes = np.concatenate([np.sort(10 ** rng.uniform(-320, 308, 4000)), np.sort(10 ** rng.uniform(-3, 5, 12000))])
    special = [
        0.0,
        np.inf,
        np.nan,
        708.0,
        709.7,
        745.0,
        *(np.pi / 2 * np.arange(1, 400)),
        *(1 + rng.normal(size=400) / 1e6),
    ]
    x = np.concatenate([sizes, -sizes, special, np.negative(special)])
    problem = nb.Problem(None, np.ones(len(x)), constraints=nb.Constraint(getattr(torch, name), upper=1))
    expected = getattr(torch, name)(torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(problem.constraints(x), expected, rtol=1e-15, atol=1e-300)
