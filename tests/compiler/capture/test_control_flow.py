"""A real branch sends its function alone to the eager engine; a test that only raises stays compiled."""

import numpy as np
import pytest
import torch

import nlpbridge as nb
from nlpbridge.compiler.capture import capture_mode
from nlpbridge.functions import long_runs
from tests.compiler.capture.checks import ELSEWHERE, START, assert_true_derivatives, constrained


def newton_root(x):
    square = root = x.square().sum() * x[1] ** 4 + 1
    while (root * root - square).abs() > 1e-13:
        root = (root + square / root) / 2
    return root


BRANCHING = {
    "if": lambda x: x**2 if x[0] > 0 else x**3,
    "max": lambda x: max(x[0], x[1]) ** 2,
    "while": newton_root,
    "mask": lambda x: x[x > 0.5].square().sum() / len(x[x > 0.5]),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_a_branch_is_followed_at_every_point_and_announced(name):
    with pytest.warns(nb.PerformanceWarning, match=r"eager engine.*test_control_flow.py:\d+.*torch.where"):
        problem = constrained(BRANCHING[name])
    assert problem.engines == {"objective": "compiled", "rows": "eager"}
    assert_true_derivatives(problem, BRANCHING[name])
    with pytest.raises(nb.ModelError, match="cannot be compiled"):
        constrained(BRANCHING[name], "compiled")


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_torch_cond_has_a_hessian():
    problem = constrained(lambda x: torch.cond(x[0] > 0, lambda v: v**2, lambda v: v**3, (x,)))
    assert_true_derivatives(problem, BRANCHING["if"])


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_an_eager_function_leaves_the_others_sparse():
    rows = [nb.Constraint(BRANCHING["max"], upper=1), nb.Constraint(torch.sin, upper=1)]
    assert np.bincount(nb.Problem(None, START, constraints=rows).jacobianstructure()[0]).tolist() == [6] + [1] * 6


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
def test_a_result_whose_shape_changes_is_refused():
    with pytest.raises(nb.ModelError, match="changed its shape"):
        constrained(lambda x: x[x > 0.5]).constraints(ELSEWHERE)


def asserting(x):
    assert x[0] > 0, f"{x[0]} is not positive"
    return x**2


@pytest.mark.parametrize("engine", ["compiled", "eager"])
@pytest.mark.parametrize(
    "rows",
    [
        asserting,
        lambda x: torch.distributions.Normal(0.0, x[0], validate_args=True).log_prob(x),
        lambda x: torch.linalg.cholesky(x[0] * torch.eye(2)),
    ],
    ids=["assert", "distribution", "factorisation"],
)
def test_outside_its_domain_a_function_is_nan(rows, engine):
    problem = constrained(rows, engine)
    assert np.isnan(problem.constraints(ELSEWHERE)).all()
    assert np.isfinite(problem.constraints(START)).all()


def test_a_message_may_hold_a_number():
    def rows(x):
        assert x[0] > 0, x[0].item()
        return x

    assert constrained(rows).engines["rows"] == "compiled"


def test_a_branch_that_raises_only_sometimes_is_no_guard():
    def rows(x):
        if x[0] < 0:
            assert x[1] > 0
        return x

    with pytest.warns(nb.PerformanceWarning):
        assert constrained(rows).constraints(ELSEWHERE).tolist() == ELSEWHERE


def test_the_check_of_an_eager_function_stays_inside_the_bounds():
    def objective(x):
        if x[1] != 0 or x[0] > 1:
            raise ValueError("outside the bounds")
        return (x[0] - 2) ** 3

    problem = nb.Problem(objective, [1 - 1e-9, 0], lower=0, upper=[1, 0], engine="eager")
    assert problem.hessian_matrix(np.array([0.5, 0.0]))[0, 0] == -9


def test_a_long_function_is_captured_whole_after_its_end_is_found(monkeypatch):
    monkeypatch.setattr(capture_mode, "MANY_OPERATIONS", 5)

    def rows(x):
        for _ in range(10):
            assert x.isfinite().all()
            x = x.sin()
        return x

    assert_true_derivatives(constrained(rows, "compiled"), rows)


def test_a_while_loop_is_given_up_sooner_than_a_for_loop(monkeypatch):
    monkeypatch.setattr(capture_mode, "MANY_OPERATIONS", 40)
    monkeypatch.setattr(long_runs, "OPERATIONS_BETWEEN_LOOKS", 10)
    monkeypatch.setattr(long_runs, "MAX_OPERATIONS_IN_WHILE", 50)

    def counted(x):
        for _ in range(100):
            x = x.sin()
        return x

    def endless(x):
        while x.isfinite().all():
            x = x.sin()

    assert_true_derivatives(constrained(counted, "compiled"), counted)
    with pytest.raises(nb.ModelError, match="test_control_flow.py.*the limit in a `while` loop"):
        constrained(endless)
