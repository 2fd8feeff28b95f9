"""Compares a problem's callbacks with autograd, on each route that the engine can take."""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse as sp
import torch

import nlpbridge as nb
from nlpbridge.compiler.codegen import kernels
from nlpbridge.compiler.ir.matrices import routes
from nlpbridge.compiler.lowering import batching, partition, splitting
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.dense import forward_mode, matrix_rules, stage

# Small problems take the routes meant for large ones when the thresholds are lowered.
WHOLE_MATRICES = [
    (routes, "MODEST", 0),
    (routes, "SPARSE_SHARE", 0),
    (matrix_rules, "LARGEST_UNSPLIT", 3),
]
ROUTES = {
    "native": [],
    "unoptimised": [(kernels, "LONG", 0), (kernels, "VERY_LONG", 0)],
    "split": [(splitting, "COST_IN_ALL", 0)],
    "staged": [
        (partition, "LARGEST_INLINED_PRODUCT", 0),
        (partition, "WIDE", 4),
        (batching, "SMALLEST_PRODUCT", 0),
        *WHOLE_MATRICES,
    ],
    "device": [(transfer, "is_remote", lambda device: True)],
    "swept": [
        (transfer, "is_remote", lambda device: True),
        (forward_mode, "MAX_TANGENTS", 0),
        (forward_mode, "FEW_TANGENTS", 0),
        (stage, "LARGE", 0),
        *WHOLE_MATRICES,
    ],
}


@contextmanager
def taking(route):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        if route == "swept":
            warnings.simplefilter("ignore", nb.PerformanceWarning)
        for module, name, value in ROUTES[route]:
            patch.setattr(module, name, value)
        yield


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def problem_of(rows, x0, **keywords):
    """`rows` as the constraints, and a nonlinear function of them as the objective."""
    return nb.Problem(lambda x: rows(x).sin().sum(), x0, constraints=nb.Constraint(rows, upper=np.inf), **keywords)


def assert_close(ours, theirs, tolerance=1e-9, noise=None):
    """Each entry is held to its own size. `noise`, a share of the largest entry or of 1, is for those that cancel."""
    theirs = np.asarray(theirs)
    noise = min(tolerance, max(tolerance / 1000, 1e-14)) if noise is None else noise
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=noise * max(1.0, np.abs(theirs).max(initial=0)))


def assert_matches_autograd(problem, rows, x, tolerance=1e-9):
    """Every callback of `problem_of(rows, ...)` at `x`. An entry missing from a pattern shows as a wrong zero."""
    flat, n = x.reshape(-1).numpy().copy(), x.numel()
    weights, direction = random(problem.m, seed=1), random(n, seed=2)

    def values(z):
        return rows(z.view(x.shape).clone()).reshape(-1)

    def lagrangian(z):
        found = values(z)
        return 0.7 * found.sin().sum() + found @ weights

    point = x.reshape(-1)
    expected = values(point.clone().requires_grad_()).detach()
    jacobian = torch.autograd.functional.jacobian(values, point)
    hessian = torch.autograd.functional.hessian(lagrangian, point)
    assert_close(problem.constraints(flat), expected, tolerance)
    assert_close(problem.objective(flat), expected.sin().sum(), tolerance)
    assert_close(problem.gradient(flat), expected.cos() @ jacobian, tolerance)
    ours = sp.coo_array((problem.jacobian(flat), problem.jacobianstructure()), (problem.m, n))
    assert_close(ours.toarray(), jacobian, tolerance)
    ours = sp.coo_array((problem.hessian(flat, weights.numpy(), 0.7), problem.hessianstructure()), (n, n))
    assert_close(ours.toarray(), hessian.tril(), tolerance)
    assert len(set(zip(ours.row, ours.col, strict=True))) == ours.nnz
    assert_close(problem.hessian_vector(flat, direction.numpy(), weights.numpy(), 0.7), hessian @ direction, tolerance)


def check(rows, x0, *others, route="native", tolerance=1e-9):
    """Capture at `x0`, and compare there and at the other points."""
    with taking(route):
        problem = problem_of(rows, x0, engine="compiled")
        for x in (x0, *others):
            assert_matches_autograd(problem, rows, x, tolerance)
    return problem


class Cube(torch.autograd.Function):
    """Its forward pass leaves PyTorch, so only its own backward pass can differentiate it."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad
