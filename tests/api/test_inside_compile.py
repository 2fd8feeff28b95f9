"""A solve is opaque to torch.compile, and works inside it."""

import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from tests.api.problems import f64, squares


def nearest():
    return nb.Problem(lambda x, p: squares(x - 2 * p["to"]), [0.0, 0.0], params={"to": [0.0, 0.0]})


def test_a_problem_is_made_and_solved():
    @torch.compile(backend="eager")
    def step(to):
        problem = nearest()
        return problem.solve("BFGS", params={"to": to + 1}).x + problem.objective(problem.x0)

    assert_allclose(step(f64([1, 2])), [4, 6], atol=1e-6)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile reads it after any graph break
def test_a_layer_is_differentiated():
    layer, to = nb.Layer(nearest(), solver="BFGS"), f64([1, 2]).requires_grad_()
    torch.compile(lambda to: layer({"to": 3 * to}).sum(), backend="eager")(to).backward()
    assert_allclose(to.grad, 6)
