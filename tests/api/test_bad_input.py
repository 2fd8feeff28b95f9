"""Bad input is refused before a solver starts, by name; the forms that people really pass work."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from tests.api.problems import IPOPT, f64, hs071, squares

NAN, INF = float("nan"), float("inf")
NAMED = {"speed": [1.0, 2.0], "mass": 3.0}


def named_objective(v):
    return squares(v["speed"]) + v["mass"]


def limited(*limits, **keywords):
    return {"constraints": {"cap": nb.Constraint(lambda x: x, *limits, **keywords)}}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"x0": [1, NAN]}, r"x0 must be finite, but x\[1\] is NaN"),
        ({"x0": [INF, 1]}, r"x\[0\] is infinite"),
        ({"x0": [[1, 2], [3]]}, "x0 is ragged"),
        ({"x0": []}, "x0 holds no variables"),
        ({"x0": None}, "x0 must be a number"),
        ({"x0": "1.5"}, "x0 must be a number"),
        ({"x0": [1j, 2]}, "x0 is complex"),
        ({"x0": {"a": torch.ones(1), "b": torch.ones(1, device="meta")}}, "different devices: 'a' is on cpu"),
        ({"x0": {"a": {"b": 1}, "a.b": 2}}, "both called 'a.b'"),
        ({"lower": [0, 0, 0]}, r"lower has shape \(3,\), which does not broadcast to \(2,\)"),
        ({"upper": [0, NAN]}, r"upper is NaN for the variable x\[1\]"),
        ({"lower": INF}, r"lower is \+inf"),
        ({"lower": [0, 3], "upper": 2}, r"lower is above upper for the variable x\[1\]: 3.0 > 2.0"),
        ({"lower": {"x": 0}}, "single tensor"),
        ({"objective": named_objective, "x0": NAMED, "lower": {"sped": 0}}, "lower names 'sped'.*mean 'speed'"),
        ({"objective": named_objective, "x0": NAMED, "upper": [1, 2]}, r"upper for 'mass' has shape \(2,\)"),
        ({"objective": torch.ones(())}, "objective must be a function"),
        ({"objective": lambda x: x * 2}, "objective"),
        ({"objective": lambda x: None}, "objective.*return missing"),
        ({"objective": lambda x: (x.sum(), x)}, "objective.*tuple"),
        ({"objective": lambda x: x.sum() > 0, "maximize": True}, "objective.*boolean"),
        ({"objective": lambda a, b: a * b}, r"'objective' takes \(a, b\), but is called as fun\(x\)"),
        ({"params": {"a": 1}}, r"called as fun\(x, params\)"),
        ({"engine": "fast"}, "engine must be"),
        ({"maximize": "no"}, "maximize must be"),
        ({"params": [1, 2]}, "params must be a dict"),
        ({"constraints": lambda x: x}, r"constraints\['0'\] must be a Constraint"),
        ({"constraints": {"type": "eq", "fun": squares}}, "use nlpbridge.minimize"),
        ({"constraints": {"objective": nb.Constraint(squares, 0)}}, "reserved"),
        ({"constraints": {"cap": nb.Constraint(lambda x: x <= 1, 0)}}, "'cap' returned booleans"),
        ({"constraints": {"cap": nb.Constraint(lambda x: [x[0], x[1] <= 1], 0)}}, "'cap' returned booleans"),
        ({"constraints": {"cap": nb.Constraint(lambda x: {"a": x}, 0)}}, "'cap' must return a tensor"),
        (limited([0, 0, 0]), r"lower of constraint 'cap' has shape \(3,\)"),
        (limited(equals=[0, 0, 0]), r"equals of constraint 'cap' has shape \(3,\)"),
        (limited(equals=NAN), "equals of constraint 'cap' must be finite"),
        (limited([0, NAN]), r"lower is NaN for the constraint cap\[1\]"),
        (limited(2, 1), r"lower is above upper for the constraint cap\[0\]"),
    ],
)
def test_a_bad_problem_is_refused(keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.Problem(**{"objective": squares, "x0": [1.0, 2.0]} | keywords)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((squares,), {}, "needs a limit"),
        ((squares, 0), {"equals": 1}, "not both"),
        ((torch.ones(2), 0), {}, "must be a function"),
    ],
)
def test_a_bad_constraint_is_refused(arguments, keywords, message):
    with pytest.raises(nb.ModelError, match=message):
        nb.Constraint(*arguments, **keywords)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"x0": [1, 2, 3]}, nb.ModelError, r"x0 has shape \(3,\), but must have \(4,\)"),
        ({"x0": [1, 2, NAN, 3]}, nb.ModelError, r"x\[2\] is NaN"),
        ({"lower": 6}, nb.ModelError, "lower is above upper"),
        ({"limits": {"shpere": (0, 1)}}, nb.ModelError, "limits names 'shpere'.*mean 'sphere'"),
        ({"limits": {"sphere": 40}}, nb.ModelError, "must be a pair"),
        ({"limits": {"sphere": (2, 1)}}, nb.ModelError, "lower is above upper for the limits of sphere"),
        ({"limits": (0, 1)}, nb.ModelError, "limits must be a dict"),
        ({"params": {"a": 1}}, nb.ModelError, "made without params"),
        ({"warm_start": [1, 2, 3, 4]}, nb.ModelError, "warm_start must be a Result"),
        ({"callback": 3}, nb.ModelError, "callback must be a function"),
        ({"solver": "SLSPQ"}, nb.SolverError, "SLSQP"),
        ({"options": {"ftoll": 1e-3}}, nb.SolverError, "ftoll"),
    ],
)
def test_a_bad_solve_is_refused_before_the_solver_starts(keywords, error, message):
    problem, iterations = hs071(), []
    with pytest.raises(error, match=message):
        problem.solve(**{"solver": "SLSQP", "callback": iterations.append} | keywords)
    assert len(iterations) <= 1
    assert problem.solve("SLSQP").success


def test_a_device_without_float64_is_refused(monkeypatch):
    def as_on_apple_silicon(*shape, **keywords):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    start = torch.ones(2, device="meta")
    monkeypatch.setattr(torch, "empty", as_on_apple_silicon)
    with pytest.raises(nb.ModelError, match="no float64"):
        nb.Problem(squares, start)


def read_only(values):
    array = np.array(values, dtype=float)
    array.flags.writeable = False
    return array


def column(values, dtype=None):
    return pytest.importorskip("pandas").Series(values, index=[7, 3], dtype=dtype)


def inference_tensor(values):
    with torch.inference_mode():
        return f64(values)


FORMS = {
    "ints": list,
    "tuple": tuple,
    "list of tensors": lambda values: [torch.tensor(float(v), requires_grad=True) for v in values],
    "int array": lambda values: np.array(values, dtype=np.uint8),
    "object array": lambda values: np.array(values, dtype=object),
    "big-endian": lambda values: np.array(values, dtype=">f8"),
    "reversed": lambda values: np.array(values[::-1], dtype=float)[::-1],
    "read-only": read_only,
    "float32": lambda values: torch.tensor(values, dtype=torch.float32),
    "bfloat16": lambda values: torch.tensor(values, dtype=torch.bfloat16),
    "int tensor": torch.tensor,
    "strided": lambda values: f64(values).repeat_interleave(2)[::2],
    "requires_grad": lambda values: f64(values).requires_grad_() * 1,
    "inference": inference_tensor,
    "pandas": column,
    "nullable pandas": lambda values: column(values, "Int64"),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_argument_takes_the_forms_that_people_pass(form):
    problem = nb.Problem(
        lambda x, p: squares(x - p["target"]),
        form([3, 4]),
        lower=form([1, 2]),
        upper=form([8, 9]),
        constraints=nb.Constraint(lambda x, p: x, upper=form([5, 6])),
        params={"target": form([0, 7])},
    )
    assert_array_equal([problem.x0, problem.lb, problem.ub, problem.cu], [[3, 4], [1, 2], [8, 9], [5, 6]])
    result = problem.solve("SLSQP", x0=form([2, 3]))
    assert_allclose(result.x, [1, 6], atol=1e-6)
    assert result.x.dtype == torch.float64 and not result.x.requires_grad


def test_the_problem_keeps_its_own_copy_of_the_start_and_follows_the_limits():
    start, limit = np.array([1.0, 2.0]), f64([3.0, 4.0])
    problem = nb.Problem(squares, start, upper=limit, constraints=nb.Constraint(lambda x: x, upper=limit))
    start += 1
    limit += 1
    assert_array_equal([problem.x0, problem.ub, problem.cu], [[1, 2], [4, 5], [4, 5]])


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
@pytest.mark.parametrize(
    "constraints", [[], {}, nb.Constraint(lambda x: x[:0], 0), nb.Constraint(lambda x: [], equals=0)]
)
def test_empty_constraints_work(constraints, solver):
    result = nb.Problem(lambda x: squares(x - 1), [0, 0], constraints=constraints).solve(solver)
    assert result.success
    assert_allclose(result.x, [1, 1], atol=1e-5)
    assert all(value.numel() == 0 for value in result.multipliers.values())


@pytest.mark.parametrize(
    ("misuse", "argument"),
    [
        (lambda p: p.hessian(p.x0, np.ones(2), None), "obj_factor"),
        (lambda p: p.hessian_vector(p.x0, p.x0, None, "one"), "obj_factor"),
        (lambda p: p.objective([None] * 4), "x must be a real vector"),
        (lambda p: nb.Problem(squares, np.ma.masked_array([1.0, 2.0], [0, 1])), "x0 has masked entries"),
        (lambda p: p.solve(hessian=np.eye(4)), "hessian must be"),
    ],
)
def test_values_that_are_no_numbers_are_refused_by_name(misuse, argument):
    with pytest.raises((ValueError, nb.SolverError), match=argument):
        misuse(hs071())


def test_a_row_of_a_list_of_tensors_is_named_with_its_item():
    rows = nb.Constraint(lambda x: [x - 1, x + 1, x * f64([1, 1, 0])], equals=[0, 0, 0, 2, 2, 2, 1, 1, 5])
    result = nb.Problem(None, [0.0] * 3, constraints={"dynamics": rows}).solve("SLSQP")
    assert "dynamics[8] (item 2, entry [2])" in result.message
