"""A short repeated solve runs as a batch of one, and must give just what the attempts give."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import nlpbridge as nb
from nlpbridge.solvers.strategy.batch import single


@pytest.fixture
def answered(monkeypatch):
    """For each run of the loop, whether it gave the outcome. A busy machine must not cut one short."""
    seen, run = [], single.Single._run
    monkeypatch.setattr(single, "LONGEST_WAIT", 60.0)
    monkeypatch.setattr(single.Single, "_run", lambda *given: seen.append(run(*given)) or seen[-1])
    return seen


def controller(maximize):
    def motion(v, p):
        x = torch.cat([p["now"][None], v["x"]])
        return x[1:] - x[:-1] - 0.2 * (v["u"] - x[:-1].sin())

    return nb.Problem(
        lambda v, p: (-1 if maximize else 1) * ((v["x"] - 1).square().sum() + 0.1 * v["u"].square().sum()),
        {"x": torch.zeros(8), "u": torch.zeros(8)},
        upper={"u": 1.5},
        constraints={
            "motion": nb.Constraint(motion, equals=0),
            "cap": nb.Constraint(lambda v, p: v["x"] ** 2, upper=0.6),
        },
        params={"now": 0.0},
        maximize=maximize,
    )


@pytest.mark.parametrize("maximize", [False, True])
def test_each_step_of_a_controller_is_the_same_with_a_callback(maximize, answered):
    problem, rng = controller(maximize), np.random.default_rng(0)
    result = problem.solve("nlpbridge")
    for step in range(12):
        given = {"params": {"now": rng.normal(0, 0.2)}, "warm_start": result.shifted("x", "u", "motion", "cap")}
        given |= [{}, {"tol": 1e-6}, {"upper": {"u": 1.2}}, {"lower": {"x": -2}}][step % 4]
        result, watched = problem.solve(**given), problem.solve(**given, callback=lambda state: None)
        torch.testing.assert_close(result.state_dict(), watched.state_dict(), rtol=0, atol=0)
        for name in ("fun", "nit", "message", "violation", "optimality", "attempts", "solver"):
            assert getattr(result, name) == getattr(watched, name)
        for name in watched.history.keys() - {"seconds"}:
            assert_array_equal(result.history[name], watched.history[name])
    assert sum(map(bool, answered)) >= 10


def test_limits_hold_and_failures_soon_stop_costing_twice(answered):
    problem = controller(False)
    first = problem.solve("nlpbridge")
    assert problem.solve(warm_start=first, params={"now": -1.0}, max_time=0).status is nb.Status.TIME_LIMIT
    for _ in range(20):
        assert problem.solve("nlpbridge", max_iter=2).status is nb.Status.ITERATION_LIMIT
    assert len(answered) <= 5 and not any(answered)
