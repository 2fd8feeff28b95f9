"""A library that raises over a NaN or a failed factorisation makes the solver step back. Other exceptions arrive."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import IPOPT

pytestmark = pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")

SOURCE = """
def checked(x):
    if (count := x.isnan().sum().item()) > 0:
        raise RuntimeError(f"{count} of {x.numel()} are NaN")
    return x

def factorised(x):
    factor, info = torch.linalg.cholesky_ex(x.view(1, 1))
    if not torch.any(info):
        return factor
    raise RuntimeError("not positive definite")

def positive(x):
    if x.sum() < 0:
        raise RuntimeError("negative")
    return x

class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return factorised(x).view(1).clone()

    @staticmethod
    def backward(ctx, adjoint):
        return adjoint / (2 * ctx.saved_tensors[0].sqrt())
"""
LIBRARY = {"__name__": "a_library", "torch": torch}
exec(SOURCE, LIBRARY)

LOGARITHMS = {
    "a NaN": lambda x: LIBRARY["checked"](x.log()),
    "a factorisation": lambda x: 2 * LIBRARY["factorised"](x).log(),
    "in a custom Function": lambda x: 2 * LIBRARY["Root"].apply(x).log(),
}


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("solver", [IPOPT, "trust-constr"])
@pytest.mark.parametrize("name", LOGARITHMS)
def test_a_breakdown_is_a_failed_evaluation(name, solver, engine):
    problem = nb.Problem(lambda x: (x - LOGARITHMS[name](x)).sum(), [9.0], engine=engine)
    assert np.isnan(problem.objective([-1.0])) and np.isnan(problem.gradient([-2.0])).all()
    assert_allclose(problem.solve(solver).x, 1, atol=1e-5)


def own_check(x):
    if x.log().isnan().any():
        raise RuntimeError("mine")
    return x


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("check", [own_check, lambda x: LIBRARY["positive"](torch.where(x > 0, x.sqrt(), x))])
def test_the_users_own_exception_and_one_for_another_reason_arrive(check, engine):
    problem = nb.Problem(lambda x: check(x).sum(), [9.0], engine=engine)
    with pytest.raises(RuntimeError, match="mine|negative"):
        problem.objective([-1.0])
