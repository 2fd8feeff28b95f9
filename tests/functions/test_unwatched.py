"""The eager engine drops its function mode only where no point can need it."""

import contextlib

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import f64
from tests.compiler.capture.checks import ELSEWHERE, START, constrained, differences

TABLE = f64([1.0, 2.0])


def surveyed(problem):
    """The problem after some gradients near its start."""
    for step in range(3):
        problem.jacobian(problem.x0 + 1e-3 * step)
    return problem


def is_watched(problem):
    return problem._model.capture.plain.users[1].is_watched


def assert_true_jacobian(problem, x):
    x = np.array(x)
    assert_allclose(problem.jacobian_matrix(x).toarray(), differences(problem.constraints, x), atol=1e-7)


def cut(x):
    """Right only when it is watched."""
    return (x * x.detach()).sum()


def filled(x):
    y = x.new_full((6,), 2.0)
    for k in range(len(x) - 1):
        y[k + 1] = x[k] * (1 if TABLE[k % 2] > 1 else 3)
    return y


SAME_CALLS = {
    "arithmetic": lambda x: (1 - x) ** 2 / x.exp().mean(),
    "a mask": lambda x: (x[x > 0] ** 2).abs().sum(),
    "a varying index": lambda x: x[x.argmax()] * x.norm(),
    "decisions on constants": filled,
}


@pytest.mark.parametrize("name", SAME_CALLS)
def test_a_function_that_makes_the_same_calls_everywhere(name):
    modes = []

    def rows(x):
        modes.append(torch.overrides.has_torch_function((TABLE,)))
        return SAME_CALLS[name](x)

    problem = surveyed(constrained(rows, "eager"))
    problem.jacobian(ELSEWHERE)
    assert modes[0] and not modes[-1]
    assert_true_jacobian(problem, ELSEWHERE)


def through_a_view(x):
    y = torch.zeros(2, dtype=x.dtype)
    first = y[0]
    y[:] = x[:2]
    return x.sum() if first > 0 else cut(x)


def through_numpy(x):
    array = np.zeros(6)
    torch.from_numpy(array)[:] = x > 0
    return x.sum() if array[0] else cut(x)


def caught(x):
    try:
        return x.sum() * TABLE[(3 * x[1:2]).long()].sum()
    except IndexError:
        return cut(x)


def suppressed(x):
    with contextlib.suppress(torch.linalg.LinAlgError):
        return torch.linalg.inv((x[:1] > 0).to(x.dtype).view(1, 1)).sum() * x.sum()
    return cut(x)


def repeated_write(x):
    y = x.new_zeros(2)
    y[(x[:2] * x[1] > 1).long() * torch.arange(2).flip(0) + torch.stack([x[0] > 0, x[0] > 9])] = x[2:4]
    return y


OTHER_CALLS = {
    "a condition": lambda x: x.sum() if x[0] > 0 else cut(x),
    "equality": lambda x: x.sum() if torch.equal(x[:1].sign(), TABLE[:1]) else cut(x),
    "a list": lambda x: x.sum() if (x > 0).tolist()[0] else cut(x),
    "a length": lambda x: x.sum() if len(x[:1][x[:1] > 0]) else cut(x),
    "iteration": lambda x: sum(cut(x) for _ in x[:1][x[:1] < 0]) + x.sum(),
    "a slice of a constant": lambda x: x.sum() if TABLE[: (x[0] > 0).long()].numel() else cut(x),
    "a range": lambda x: x.sum() if torch.arange((x[0] > 0).long()).shape[0] else cut(x),
    "a view": through_a_view,
    "NumPy": through_numpy,
    "an exception": caught,
    "a suppressed exception": suppressed,
    "a repeated index": repeated_write,
    "detach": cut,
    "a rewritten constant": lambda x: torch.full_like(x, 2.0) * cut(x),
    "no_grad": lambda x: x * torch.no_grad()(torch.sin)(x),
    "float32": lambda x: x[0] * torch.full((3,), 0.1) * x[1],
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_a_function_that_needs_watching_at_some_point(name):
    problem = surveyed(constrained(OTHER_CALLS[name], "eager"))
    assert is_watched(problem)
    assert_true_jacobian(problem, ELSEWHERE)


def test_corners_keep_their_corrections():
    problem = surveyed(constrained(lambda x: x.square().sum().sqrt() ** 2 + (x.abs() ** 2).sum(), "eager"))
    assert not is_watched(problem)
    assert_allclose(problem.jacobian(np.zeros(6)), 0)
    x = np.array([0.0, *START[1:]])
    assert_allclose(problem.jacobian(x), 4 * x)
    assert_allclose(problem.hessian_matrix(x, [1.0]).toarray(), 4 * np.eye(6), atol=1e-12)


def test_a_change_in_python_state_brings_another_survey():
    cuts = False
    problem = surveyed(constrained(lambda x: cut(x) if cuts else (x * x).sum(), "eager"))
    problem.refresh()
    assert not is_watched(surveyed(problem))
    cuts = True
    problem.refresh()
    assert_true_jacobian(problem, ELSEWHERE)
    assert is_watched(problem)


def test_a_condition_on_params_is_watched():
    problem = nb.Problem(lambda x, p: cut(x) if p["cuts"] else x.sum(), START, params={"cuts": False}, engine="eager")
    for step in range(3):
        problem.gradient(problem.x0 + step)
    assert_allclose(problem.with_params({"cuts": True}).gradient(ELSEWHERE), 2 * np.array(ELSEWHERE))


def test_a_write_to_a_varying_number_of_places():
    def rows(x):
        y = x.new_zeros(6)
        chosen = (x > 1.5).nonzero()[:, 0]
        y[chosen // 6] = x[chosen] ** 2
        return y

    problem = surveyed(constrained(rows, "eager"))
    assert_true_jacobian(problem, [2.0, 0, 3, 0, 0, 0])
