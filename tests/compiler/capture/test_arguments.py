"""Many named variables: functions share their copies, and none sees what another does to them."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode

import nlpbridge as nb

COUNT = 20


def chain(objective, count=COUNT, **options):
    rows = [nb.Constraint(lambda v, *_, k=k: v[k]["a"] * v[k + 1]["a"], upper=9) for k in range(count)]
    return nb.Problem(objective, {k: {"a": 1.0 + k / 10} for k in range(count + 1)}, constraints=rows, **options)


def test_the_copies_grow_with_the_names_and_not_with_their_square():
    class Counting(TorchFunctionMode):
        clones = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.clones += func is torch.Tensor.clone
            return func(*args, **(kwargs or {}))

    def clones(count):
        with Counting() as mode:
            chain(lambda v: v[0]["a"] ** 2, count).refresh()
        return mode.clones

    assert 0 < clones(2 * COUNT) <= 2 * clones(COUNT)


CHANGES = {
    "in place": lambda v: v[0]["a"].mul_(2),
    "through data": lambda v: v[0]["a"].data.mul_(2),
    "through a view": lambda v: v[0]["a"][None].__setitem__(0, 2 * v[0]["a"]),
    "as out": lambda v: torch.mul(v[0]["a"], 2, out=v[0]["a"]),
    "its shape": lambda v: v[0].update(a=2 * v[0]["a"].unsqueeze_(0).unsqueeze_(0)),
    "the inner dict": lambda v: v[0].update(a=2 * v[0]["a"]),
    "the outer dict": lambda v: v.update({0: {"a": 2 * v[0]["a"]}}),
}


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.parametrize("name", CHANGES)
def test_a_function_that_changes_its_argument_harms_no_other(name, from_the_start):
    changes = from_the_start

    def objective(v):
        if changes:
            CHANGES[name](v)
        return v[0]["a"] ** 2

    problem, changes = chain(objective, engine="compiled"), True
    problem.refresh()
    x, capture = np.arange(1.0, COUNT + 2), problem._model.capture
    assert problem.objective(x) == 4 and capture.shapes["0"] == ()
    assert_allclose(problem.constraints(x), x[1:] * x[:-1])
    assert capture.is_current()


def test_many_params_and_a_changed_closure():
    weight = 1.0
    problem = chain(lambda v, p: weight * p["3"] * v[0]["a"], params={str(k): float(k) for k in range(COUNT)})
    weight = 2.0
    problem.refresh()
    assert problem.with_params({"3": 5.0}).objective(problem.x0) == 10
