"""Small problems with known answers, and independent derivatives to compare with."""

import numpy as np
import pytest
import torch

import nlpbridge as nb

# Hock and Schittkowski's published solution of their problem 71.
HS071_X = [1.0, 4.7429994, 3.8211503, 1.3794082]
HS071_FUN = 17.0140173

IPOPT = pytest.param("ipopt", marks=pytest.mark.ipopt)


def hs071(**keywords):
    return nb.Problem(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        x0=[1, 5, 5, 1],
        lower=1,
        upper=5,
        constraints={
            "product": nb.Constraint(lambda x: x.prod(), lower=25),
            "sphere": nb.Constraint(lambda x: x.square().sum(), equals=40),
        },
        **keywords,
    )


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def squares(x):
    return x.square().sum()


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def differences(fun, x, step=1e-6):
    """Central differences of `fun`, one column for each entry of `x`."""
    return np.stack([(fun(x + step * e) - fun(x - step * e)) / (2 * step) for e in np.eye(len(x))], axis=-1)


def assert_derivatives_match_differences(problem, x, tolerance=1e-6):
    lagrange = np.random.default_rng(0).normal(size=problem.m)

    def lagrangian_gradient(z):
        return 0.7 * problem.gradient(z) + problem.jacobian_matrix(z).T @ lagrange

    close = {"rtol": tolerance, "atol": tolerance}
    np.testing.assert_allclose(problem.gradient(x), differences(problem.objective, x), **close)
    np.testing.assert_allclose(problem.jacobian_matrix(x).toarray(), differences(problem.constraints, x), **close)
    hessian = problem.hessian_matrix(x, lagrange, 0.7).toarray()
    np.testing.assert_allclose(hessian, differences(lagrangian_gradient, x), **close)
