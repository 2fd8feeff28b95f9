"""Gradients in bounds and limits, against finite differences."""

import pytest
import torch
from torch.testing import assert_close

import nlpbridge as nb

F64 = torch.float64


@pytest.mark.parametrize("keywords", [{}, {"solver": "SLSQP"}])
@pytest.mark.parametrize("maximize", [False, True])
def test_every_form_of_limit(keywords, maximize):
    values = [[-0.4, -9.0], 0.6, 1.1, 0.2, 0.7, -0.1, 0.35, 3.0]
    limits = floor, cap, radius, level, replaced, entry, fixed, unused = [
        torch.tensor(value, dtype=F64, requires_grad=True) for value in values
    ]

    def cost(v, p):
        value = (v["x"] - p["target"]).cosh().sum() + (v["y"] - v["x"].prod() - 2).square().sum() + v["z"].exp().sum()
        return -value if maximize else value

    problem = nb.Problem(
        cost,
        {"x": torch.zeros(2, 2), "y": torch.zeros(3), "z": torch.zeros(2)},
        lower={"x": floor, "z": [entry, fixed]},
        upper={"y": unused, "z": [None, fixed]},
        constraints={
            "ball": nb.Constraint(lambda v, p: v["x"].square().sum(), upper=radius),
            "level": nb.Constraint(lambda v, p: v["y"][0] * v["y"][1] - v["x"][1, 1], equals=level),
            "replaced": nb.Constraint(lambda v, p: v["y"][2] + v["z"][1].sin(), upper=unused),
        },
        params={"target": torch.zeros(2, 2)},
        maximize=maximize,
    )
    layer = nb.Layer(problem, upper={"y": cap}, limits={"replaced": (None, replaced)}, **keywords)
    targets = torch.tensor([[[-2, 1], [0.3, 0.5]], [[0.2, 1], [-3, 0.1]]], dtype=F64, requires_grad=True)

    def solved(*_):
        return torch.cat([part.flatten() for part in layer({"target": targets}).values()])

    assert torch.autograd.gradcheck(solved, (targets, *limits), fast_mode=True, atol=1e-7, rtol=1e-5)
    found = torch.autograd.grad(solved().sin().sum(), limits)
    assert [bool(part.any()) for part in found] == [True] * 7 + [False]


def test_a_limit_that_is_computed_from_a_weight():
    weight = torch.tensor(0.0, requires_grad=True)
    problem = nb.Problem(lambda x, p: (x - p["a"]).square().sum(), [0.0, 0.0], upper=weight.exp(), params={"a": 3.0})
    nb.Layer(problem)().sum().backward()
    assert_close(weight.grad, torch.tensor(2.0))
