"""Whole solves with known answers, few enough for an emulator. `.ci/arm` and `.ci/windows` run them too."""

import threading

import pytest
import torch
from torch.nn.functional import pad
from torch.testing import assert_close

import nlpbridge as nb
from nlpbridge.solvers.strategy.batch import crew
from tests.api.many.test_batches import threads
from tests.solvers.conftest import IPOPT


def diffusion(y):
    y = pad(y, (1, 1, 1, 1))
    return 5 * y[1:-1, 1:-1] - y[2:, 1:-1] - y[:-2, 1:-1] - y[1:-1, 2:] - y[1:-1, :-2]


@pytest.mark.parametrize("solver", [IPOPT, "nlpbridge"])
def test_a_sparse_problem_that_was_made_from_its_solution(solver):
    """A heated plate, large enough that the compiler's passes and the ordering run as native code."""
    side = torch.linspace(0, 3, 30, dtype=torch.float64)
    state, multipliers = side.sin()[:, None] * side.cos(), 0.1 * (2 * side).cos()[:, None] * side.sin()
    heat = multipliers.clamp(-0.05, 0.05)
    source = diffusion(state) + state**3 - heat
    target = state + diffusion(multipliers) + 3 * state**2 * multipliers
    result = nb.Problem(
        lambda v: ((v["state"] - target).square().sum() + v["heat"].square().sum()) / 2,
        {"state": torch.zeros(30, 30), "heat": torch.zeros(30, 30)},
        lower={"heat": -0.05},
        upper={"heat": 0.05},
        constraints={
            "balance": nb.Constraint(lambda v: diffusion(v["state"]) + v["state"] ** 3 - v["heat"], equals=source)
        },
    ).solve(solver)
    assert result.success and len(result.attempts) == 1
    assert_close(result.x, {"state": state, "heat": heat}, rtol=0, atol=1e-9)
    assert_close(result.multipliers["balance"], multipliers, rtol=0, atol=1e-9)


def test_a_batch_on_threads_and_its_gradient(monkeypatch):
    workers, run = set(), crew.Crew._run
    monkeypatch.setattr(crew, "FIRST_ROUND", 0.0)
    monkeypatch.setattr(crew.Crew, "_run", lambda *given: workers.add(threading.get_ident()) or run(*given))
    problem = nb.Problem(lambda x, p: (x.exp() - p["a"] * x).sum(), [0.0] * 3, upper=1, params={"a": [1.0] * 3})
    a = torch.linspace(0.5, 4, 600, dtype=torch.float64).view(200, 3).requires_grad_()
    with threads(2):
        x = nb.Layer(problem)({"a": a})
        x.sum().backward()
    assert len(workers) > 1
    assert_close(x, a.log().clamp(max=1), rtol=0, atol=1e-11)
    assert_close(a.grad, (a.log() < 1) / a, rtol=1e-9, atol=1e-11)
