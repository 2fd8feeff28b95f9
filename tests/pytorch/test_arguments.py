"""Many named variables: functions share their copies, and none sees what another does to them."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.overrides import TorchFunctionMode

import nlpbridge as nb
from nlpbridge.modeling.module_substitution import Substitution

COUNT = 20


def chain(objective, count=COUNT, **options):
    rows = [nb.Constraint(lambda v, *_, k=k: v[k]["a"] * v[k + 1]["a"], upper=9) for k in range(count)]
    return nb.Problem(objective, {k: {"a": 1.0 + k / 10} for k in range(count + 1)}, constraints=rows, **options)


def one(k):
    return torch.full((1, 1), 1.0 + k / 10, dtype=torch.float64)


def layer(k):
    found = nn.Linear(1, 1, bias=False)
    found.weight = nn.Parameter(one(k))
    return found


# The start for some keys, and the product of the variables of two of them.
NAMED = {
    "read": (lambda keys: {k: one(int(k)) for k in keys}, lambda v, a, b: v[a] * v[b]),
    "written": (lambda keys: {k: one(int(k)) for k in keys}, lambda v, a, b: v[a].mul_(v[b])),
    "beside a module": (
        lambda keys: {k: one(int(k)) for k in keys} | {"net": nn.Sequential(layer(0).requires_grad_(False))},
        lambda v, a, b: v["net"](v[a] * v[b]),
    ),
    "weights": (lambda keys: nn.ParameterDict([(k, one(int(k))) for k in keys]), lambda v, a, b: v[a] * v[b]),
    "layers": (lambda keys: nn.ModuleDict({k: layer(int(k)) for k in keys}), lambda v, a, b: v[a](v[b].weight)),
    "modules": (lambda keys: {k: layer(int(k)) for k in keys}, lambda v, a, b: v.pop(a)(v.get(b).weight)),
}


@pytest.mark.parametrize("name", NAMED)
def test_the_copies_grow_with_the_names_and_not_with_their_square(name, monkeypatch):
    class Counting(TorchFunctionMode):
        copies = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.copies += func is torch.Tensor.clone
            return func(*args, **(kwargs or {}))

    def counted_swap(substitution, value):
        mode.copies += 1
        return swap(substitution, value)

    (start, product), swap, mode, copies = NAMED[name], Substitution._swap, Counting(), []
    monkeypatch.setattr(Substitution, "_swap", counted_swap)
    for count in (COUNT, 2 * COUNT):
        keys, mode.copies = [str(k) for k in range(count + 1)], 0
        rows = [nb.Constraint(lambda v, pair=pair: product(v, *pair), upper=9) for pair in pairwise(keys)]
        x0 = start(keys)
        with mode:
            problem = nb.Problem(lambda v: product(v, "0", "1"), x0, constraints=rows, engine="compiled")
            problem.refresh()
        copies.append(mode.copies)
        x = np.arange(1.0, count + 2)
        assert_allclose(problem.constraints(x), x[1:] * x[:-1])
    assert 0 < copies[1] <= 2 * copies[0]


@pytest.mark.parametrize(
    "read",
    [dict.copy, dict, copy.copy, lambda v: {**v}, lambda v: {} | v, lambda v: v | {}, lambda v: dict(v.items())]
    + [lambda v: dict(zip(v, v.values(), strict=True)), lambda v: dict(v.popitem() for _ in range(len(v)))],
)
def test_every_way_to_read_many_modules_gives_their_copies(read):
    problem = nb.Problem(lambda v: sum(net(one(0)) for net in read(v).values()), {k: layer(k) for k in range(COUNT)})
    assert_allclose(problem.gradient(problem.x0), 1)


def test_a_result_that_is_an_argument_survives_a_later_write():
    rows = [nb.Constraint(lambda v: v[0].mul_(2), upper=9), nb.Constraint(lambda v: v[0], upper=9)]
    problem = nb.Problem(lambda v: v[0], dict.fromkeys(range(COUNT), 1.0), constraints=rows, engine="compiled")
    assert problem._model.capture.is_current()
    assert_allclose(problem.constraints(problem.x0), [2, 1])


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
