"""The diagnostics say the same of a problem whatever the units of its variables and functions."""

import pytest
import torch

import nlpbridge as nb
from tests.api.problems import squares
from tests.diagnostics.test_check import CubeWithWrongCurvature, WrongCube

pytestmark = [
    pytest.mark.parametrize(
        ("length", "size"), [(1e-10, 1), (1e10, 1), (1e16, 1), (1, 1e-18), (1, 1e12), (1e-9, 1e-15), (1e9, 1e-9)]
    ),
    pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning"),
]


def in_units(length, size, objective, x0, rows, upper=None):
    """`rows` maps each name to a function and its limits."""

    def converted(function):
        return lambda x: size * function(x / length)

    constraints = {
        name: nb.Constraint(converted(function), **{side: size * limit for side, limit in limits.items()})
        for name, (function, limits) in rows.items()
    }
    x0, upper = (None if x is None else length * torch.tensor(x, dtype=torch.float64) for x in (x0, upper))
    return nb.Problem(converted(objective), x0, upper=upper, constraints=constraints)


def findings(problem, x=None):
    return [(found.kind, found.message) for found in problem.check(x).findings if found.kind != "scaling"]


def test_a_sound_problem_has_no_finding(length, size):
    rows = {
        "wave": (lambda x: (3 * x).sin().sum(), {"upper": 2}),
        "logs": (lambda x: x.log(), {"lower": -1}),
        "plane": (lambda x: x[0] + x[1], {"upper": 9}),
        "tilted": (lambda x: x[0] + 2 * x[1], {"upper": 11}),
    }
    assert findings(in_units(length, size, lambda x: x.exp().sum(), [1, 2, 3], rows)) == []


@pytest.mark.parametrize("function", [WrongCube, CubeWithWrongCurvature])
def test_a_wrong_derivative_is_found(length, size, function):
    problem = in_units(length, size, squares, [1, 2], {"volume": (lambda x: function.apply(x[1]), {"upper": 99})})
    ((kind, message),) = findings(problem, [length, 8 * length])
    assert kind == "derivative" and "volume with respect to x[1]" in message


def test_duplicates_are_found(length, size):
    rows = {"circle": (squares, {"equals": 1}), "again": (lambda x: 1 - 2 * x @ x, {"equals": 0})}
    ((kind, message),) = findings(in_units(length, size, torch.sum, [1, 2, 3], rows))
    assert kind == "duplicate" and "contradict" in message


def test_a_conflict_is_named(length, size):
    rows = {"far": (lambda x: x[0] + x[1], {"lower": 9}), "near": (lambda x: x[1] - x[2], {"upper": 1})}
    problem = in_units(length, size, squares, [0.5, 0.5, 0.5, 0.5], rows, upper=[1, 20, 2, 3])
    text = " ".join(problem.solve("SLSQP").explain().split())
    conflict = text[text.index("Near this point") : text.index("Relax")]
    assert all(part in conflict for part in ("far", "near", "x[0]", "x[2]")) and "x[3]" not in conflict
