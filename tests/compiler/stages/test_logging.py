"""The DEBUG log names each slower route that a capture or a stage takes, with its reason."""

import logging
import re

import numpy as np
import pytest
import torch

import nlpbridge as nb
from tests.compiler.capture.checks import START
from tests.compiler.checks import taking

SINGLE = torch.linspace(1, 2, 6, dtype=torch.float32)
ARRAY = np.linspace(1, 2, 6)


def log_of(caplog, rows, route="native"):
    with caplog.at_level(logging.DEBUG, "nlpbridge"), taking(route):
        problem = nb.Problem(lambda x: x[0], START, constraints={"rows": nb.Constraint(rows, upper=np.inf)})
        problem.jacobian(np.array(START))
        problem.hessian(np.array(START), np.ones(problem.m), 1.0)
    ours = ("nlpbridge.compiler.capture", "nlpbridge.functions", "nlpbridge.pytorch", "nlpbridge.compiler.stages")
    return [record.getMessage() for record in caplog.records if record.name.startswith(ours)]


def count(pattern, messages):
    return sum(bool(re.search(pattern, message)) for message in messages)


def test_a_function_that_compiles_whole_reports_no_slower_route(caplog):
    assert log_of(caplog, lambda x: x.sin() * x) == []


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize(
    ("rows", "pattern"),
    [
        (lambda x: x.sin() if x[0] > 0 else x.cos(), r"'rows' cannot be captured: .*test_logging.py.* branches on"),
        (lambda x: x.sin() * SINGLE, "'rows' needs the function mode .* lower precision"),
        (lambda x: x.sin() * ARRAY, "'rows' needs the function mode .* NumPy operands"),
        (lambda x: x.logcumsumexp(0), r"test_logging.py.*autograd will run `_?logcumsumexp`"),
    ],
    ids=["branch", "float32", "numpy", "no rule"],
)
def test_a_slower_route_is_reported_once_with_its_reason(caplog, rows, pattern):
    assert count(pattern, log_of(caplog, rows)) == 1


def test_a_dense_stage_reports_the_sizes_and_time_of_its_plans(caplog):
    messages = log_of(caplog, lambda x: x.sin(), "device")  # the objective is one more output
    for matrix in ("Jacobian", "Hessian"):
        assert (
            count(rf"7 outputs by 6 inputs, planned in [\d.]+ ms: {matrix} of 6 entries from tangents", messages) == 1
        )


def test_a_dense_stage_says_why_it_falls_back_to_backward_passes(caplog):
    messages = log_of(caplog, lambda x: x.sin(), "swept")
    for matrix in ("Jacobian", "Hessian"):
        assert count(rf"{matrix} by backward passes, as tangents take \d+ numbers, over 0", messages) == 1
        assert count(f"{matrix} of 6 entries takes 1 ", messages) == 1
