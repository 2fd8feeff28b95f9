"""Compares a constraint's derivatives with finite differences of its values, which no rule of autograd can bias."""

import numpy as np
import torch

import nlpbridge as nb
from tests.compiler.checks import assert_close, tensor

START = [0.7, -0.4, 1.3, 0.2, -1.1, 0.9]
# Every sign, mask and ordering that the tests use differs here from the start.
ELSEWHERE = [-0.6, 1.7, -0.3, 1.2, 0.45, 0.35]


def constrained(rows, engine="auto"):
    return nb.Problem(None, START, constraints={"rows": nb.Constraint(rows, upper=np.inf)}, engine=engine)


def differences(function, x, step=1e-5):
    return np.stack([(function(x + move) - function(x - move)) / (2 * step) for move in step * np.eye(len(x))], 1)


def plain_values(rows, x):
    return rows(tensor(x).requires_grad_().clone()).detach().reshape(-1)


def assert_true_derivatives(problem, expected):
    """`expected` computes the values in plain PyTorch."""
    weights = np.random.default_rng(0).normal(size=problem.m)
    for x in map(np.array, (START, ELSEWHERE)):
        hessian = problem.hessian_matrix(x, weights).toarray()
        assert_close(problem.constraints(x), plain_values(expected, x.tolist()), 1e-12)
        assert_close(problem.jacobian_matrix(x).toarray(), differences(problem.constraints, x), 1e-6)
        assert_close(hessian, differences(lambda z: problem.jacobian_matrix(z).T @ weights, x), 1e-6)


def seeded(make):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return make()
