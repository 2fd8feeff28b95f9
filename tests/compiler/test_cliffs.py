"""An operation without a rule is named where it makes a function dense or slow, and nowhere else."""

import re

import numpy as np
import pytest
import torch

import nlpbridge as nb
from nlpbridge.diagnostics.inspection import slow_parts
from tests.compiler.checks import Cube, random

HERE = r"\S*test_cliffs.py:\d+"


def in_a_loop(x):
    return torch.stack([part.logcumsumexp(0)[1] for part in x.view(-1, 3)])


def constrained(rows, n):
    return nb.Problem(lambda x: x.square().sum(), random(n), constraints={"rows": nb.Constraint(rows, upper=50)})


SLOW = {
    "sort": (lambda x: x.sort().values, 120, rf"dense Jacobian through `sort` at {HERE}.*14,400 entries.*short axis"),
    "custom": (lambda x: Cube.apply(x), 120, rf"dense Jacobian through `Cube` at {HERE}.*Write it in elementwise"),
    "loop": (in_a_loop, 60, rf"most of its time on calls of `logcumsumexp` at {HERE}.* 20 results.*call it once"),
}


@pytest.mark.parametrize("name", SLOW)
def test_a_warning_names_the_line_and_a_way_out(name):
    rows, n, pattern = SLOW[name]
    with pytest.warns(nb.PerformanceWarning, match=f"Constraint 'rows' .*{pattern}") as caught:
        constrained(rows, n)
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize("name", SLOW)
def test_explain_names_the_line_and_a_way_out(name):
    rows, n, pattern = SLOW[name]
    text = " ".join(constrained(rows, n).solve("SLSQP", max_iter=1).explain().split())
    assert re.search(f"What makes it slow: Constraint 'rows' .*{pattern}", text)


def test_a_dense_hessian_is_announced_only_when_it_is_built():
    problem = nb.Problem(lambda x: Cube.apply(x).sum() + (x**4).sum(), random(150))
    assert "slow" not in problem.solve("L-BFGS-B", max_iter=1).explain()
    with pytest.warns(nb.PerformanceWarning, match=rf"dense Hessian through `Cube` at {HERE}.*limited-memory"):
        problem.hessianstructure()


WEIGHT = random(150, 150)
ORDINARY = {
    "a batch of small blocks": (lambda x: x.view(-1, 6).sort().values.sin(), 3000),
    "one row, without curvature": (lambda x: x.sort().values[-20:].sum(), 500),
    "dense already": (lambda x: (WEIGHT @ x).sort().values.sin(), 150),
    "few variables": (lambda x: (x[0] * WEIGHT[0] + x[1]).logcumsumexp(0), 2),
    "dense by nature, and quick": (lambda x: torch.linalg.matrix_exp(x.view(12, 12) / 9), 144),
    "a short loop": (in_a_loop, 15),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_model_gets_no_warning(name):
    problem = constrained(*ORDINARY[name])
    assert np.isfinite(problem.jacobian(problem.x0)).all()
    assert len(problem.hessianstructure()[0])
    assert slow_parts(problem._instance.model.capture, with_hessian=True) == []
