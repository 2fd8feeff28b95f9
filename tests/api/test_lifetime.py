"""Pickles, and what a problem and a result keep alive."""

import gc
import pickle
import weakref

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from tests.api.problems import IPOPT, hs071, squares


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_deleted_problem_is_freed_at_once_even_while_its_result_lives(solver, engine):
    gc.disable()
    try:
        problem = hs071(engine=engine)
        result = problem.solve(solver, callback=lambda state: None)
        problem.objective(problem.x0)
        references = weakref.ref(problem), weakref.ref(problem._model.engine)
        del problem
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert result.success


def test_a_problem_of_lambdas_and_modules_pickles():
    layer = torch.nn.Linear(1, 1, bias=False)
    problem = nb.Problem(
        lambda v, p: -squares(v["net"](torch.ones(1)) - p["target"]),
        {"net": layer},
        upper=4,
        params={"target": 1},
        maximize=True,
    ).with_params({"target": 3})
    problem.solve("SLSQP")
    other = pickle.loads(pickle.dumps(problem))
    assert other.last_result is None and repr(other) == repr(problem)
    assert other.solve("SLSQP").x["net"]["weight"].item() == pytest.approx(3)
    assert other.solve("SLSQP", params={"target": 9}).fun == pytest.approx(-25)


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
def test_a_result_pickles_and_still_warm_starts(solver):
    problem = hs071()
    result = problem.solve(solver)
    other = pickle.loads(pickle.dumps(result))
    assert (other.fun, other.status, other.nit) == (result.fun, result.status, result.nit)
    assert_array_equal(other.multipliers["product"], result.multipliers["product"])
    assert_allclose(problem.solve(solver, warm_start=other).x, result.x, atol=1e-3)


def test_results_share_a_large_param_until_it_changes():
    table = torch.ones(2000)
    problem = nb.Problem(lambda x, p: (x - p["table"].mean()) ** 2, 0.0, params={"table": table})
    first, second = problem.solve("BFGS"), problem.solve("BFGS")
    table.numpy()[0] = 2001
    third = problem.solve("BFGS")
    assert first._solution.params[0] is second._solution.params[0]
    assert (second.x.item(), third.x.item()) == pytest.approx((1, 2))
