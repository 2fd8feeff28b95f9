"""An answer depends on the problem alone: not on its units or origin, earlier solves, a callback or a thread."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from tests.api.problems import IPOPT

N, M = 5, 4
SOLVERS = [IPOPT, "nlpbridge", "SLSQP"]


def make():
    def natural(x, p):
        return (x - p["origin"]) / p["unit"]

    def cost(x, p):
        return p["cost_unit"] * ((p["Q"] @ natural(x, p)).cosh().sum() + p["c"] @ natural(x, p))

    rows = nb.Constraint(lambda x, p: p["row_unit"] * (p["A"] @ natural(x, p)), upper=0)
    return nb.Problem(cost, np.zeros(N), constraints={"rows": rows}, params=draw(0)[1]["params"])


shared = cache(make)


def draw(seed, digits=0, origin=0.0, start=0.0):
    """A convex problem that is built around its solution, with an equality, an active row and an active bound."""
    random = np.random.default_rng(seed)
    Q, A, best = 0.4 * random.normal(size=(N, N)) + np.eye(N), random.normal(size=(M, N)), random.normal(size=N)
    on_rows, on_bounds = random.uniform(0.5, 2, M) * (np.arange(M) < 2), np.eye(N)[0]
    unit, row_unit, cost_unit = (10 ** random.uniform(-digits, digits, size) for size in (N, M, ()))
    c = on_bounds - Q.T @ np.sinh(Q @ best) - A.T @ on_rows
    upper = row_unit * (A @ best + (on_rows == 0))
    return best, {
        "params": {
            "Q": Q,
            "A": A,
            "c": c,
            "origin": np.full(N, origin),
            "unit": unit,
            "row_unit": row_unit,
            "cost_unit": cost_unit,
        },
        "x0": origin + unit * start,
        "lower": origin + unit * (best - 3 * (on_bounds == 0)),
        "upper": origin + unit * (best + 4),
        "limits": {"rows": (np.where(np.arange(M) == 0, upper, -np.inf), upper)},
    }


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(
    "disguise", [{}, {"digits": 4}, {"digits": 9}, {"origin": 1e7}, {"start": 1e-12}, {"digits": 1, "origin": 1e5}]
)
def test_units_and_origins_change_no_answer(solver, disguise):
    for seed in range(6):
        best, arguments = draw(seed, **disguise)
        result, params = shared().solve(solver, **arguments), arguments["params"]
        assert result.success or solver != "ipopt", (seed, result.message)
        if result.success:
            assert_allclose((result.x.numpy() - params["origin"]) / params["unit"], best, atol=1e-5, err_msg=str(seed))


@pytest.mark.parametrize("solver", [*SOLVERS, None])
@pytest.mark.parametrize("digits", [0, 7])
def test_a_solve_depends_on_its_arguments_alone(solver, digits):
    def facts(result):
        return [*result.x.tolist(), *result.multipliers["rows"].tolist(), result.nit, len(result.attempts)]

    for seed in range(2):
        arguments = draw(seed, digits)[1]
        state = shared().solve("SLSQP", **draw(seed, digits)[1]).state_dict()
        state["x"] = 1.01 * state["x"]
        for given in (arguments, {**arguments, "x0": None, "warm_start": state}):
            alone = facts(make().solve(solver, **given)) if not seed else facts(shared().solve(solver, **given))
            shared().solve(solver, **draw(seed + 10, 9, origin=1e3)[1], max_iter=20)
            assert_array_equal(facts(shared().solve(solver, **given)), alone)
            assert_array_equal(facts(shared().solve(solver, **given, callback=lambda state: None)), alone)
            with ThreadPoolExecutor(2) as pool:
                others = [pool.submit(shared().solve, solver, **each) for each in (given, draw(5, 3)[1], given)]
            assert_array_equal([facts(others[0].result()), facts(others[2].result())], [alone, alone])
