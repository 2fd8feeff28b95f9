"""A tensor or an array that is a bound or a limit is read at each solve."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb

ARGUMENTS = {
    "bound": lambda value: {"upper": value},
    "named bound": lambda value: {"upper": {"a": value}},
    "list of entries": lambda value: {"upper": {"a": [value[:1].reshape(()), value[1:].reshape(())]}},
    "limit": lambda value: {"constraints": nb.Constraint(lambda v: v["a"], upper=value)},
    "equality": lambda value: {"constraints": nb.Constraint(lambda v: v["a"], equals=value)},
}


def nearest_to_five(**arguments):
    return nb.Problem(lambda v: (v["a"] - 5).square().sum(), {"a": np.zeros(2)}, **arguments)


@pytest.mark.parametrize("form", ARGUMENTS)
@pytest.mark.parametrize("make", [np.array, torch.tensor, lambda values: torch.nn.Parameter(torch.tensor(values))])
def test_a_change_in_place_is_noticed(form, make):
    value = make([1.0, 2.0])
    problem = nearest_to_five(**ARGUMENTS[form](value))
    first = problem.solve()
    (value.data if torch.is_tensor(value) else value)[0] = 3.0
    assert_allclose(pickle.loads(pickle.dumps(problem)).solve().x["a"], [3, 2], atol=1e-6)
    assert_allclose(problem.solve(warm_start=first).x["a"], [3, 2], atol=1e-6)
    (value.data if torch.is_tensor(value) else value)[1] = 4.0
    assert_allclose(problem.cu if problem.m else problem.ub, [3, 4])
    assert_allclose(problem.solve_many([{}])[0].x["a"], [3, 4], atol=1e-6)
    assert not first.standard_errors()["a"].any()  # its own limits still hold it


def test_a_change_that_crosses_the_limits_is_refused_until_it_is_mended():
    upper = torch.ones(2)
    problem = nearest_to_five(constraints=nb.Constraint(lambda v: v["a"], 0, upper))
    upper.fill_(-1)
    for _ in range(2):
        with pytest.raises(nb.ModelError, match="the constraint"):
            problem.solve()
    upper.fill_(2)
    assert_allclose(problem.solve().x["a"], [2, 2], atol=1e-6)
