"""`Problem.check` finds each kind of fault, by name, and stays quiet about sound problems."""

import inspect

import numpy as np
import pytest
import torch

import nlpbridge as nb
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from tests.api.problems import hs071, rosenbrock, squares


def only_finding(problem, kind, x=None):
    report = problem.check(x)
    assert not report.ok
    (finding,) = report.findings
    assert finding.kind == kind and finding.advice
    assert " ".join(finding.message.split()) in " ".join(str(report).split())
    return finding


def line_of(function):
    return f"test_check.py:{inspect.getsourcelines(function)[1] + 1}"


def network_fit():
    torch.manual_seed(0)
    net, inputs = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1)), torch.randn(9, 2)
    return nb.Problem(lambda net: squares(net(inputs.double()) - 1), net)


SOUND = {
    "hs071": hs071,
    "eager": lambda: hs071(engine="eager"),
    "at a minimum": lambda: nb.Problem(rosenbrock, [1, 1, 1]),
    "flat start": lambda: nb.Problem(lambda x: (x**4).sum() + x.prod(), [0, 0, 0]),
    "start on a bound": lambda: nb.Problem(lambda x: (x * x.log()).sum(), [0, 1e-9], lower=0),
    "large offset": lambda: nb.Problem(lambda x: 1e15 + x.sin().sum(), [1, 2]),
    "fixed and unused": lambda: nb.Problem(lambda x: x[0] ** 2, [1, 2], lower=[None, 2], upper=[None, 2]),
    "range in two rows": lambda: nb.Problem(
        None, [1, 2], constraints=[nb.Constraint(torch.sum, lower=0), nb.Constraint(torch.sum, upper=4)]
    ),
    "network": network_fit,
}


@pytest.mark.parametrize("make", SOUND.values(), ids=SOUND)
def test_a_sound_problem_passes(make):
    report = make().check()
    assert report.ok and report.findings == []
    assert "passed" in str(report)


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_nan_is_traced_to_its_function_entry_and_line(engine):
    def growth(v):
        logs = (v["rate"] - 1).log()
        return 2 * logs + 1

    rows = {"fine": nb.Constraint(lambda v: v["rate"], 0), "growth": nb.Constraint(growth, 0)}
    problem = nb.Problem(None, {"rate": [2, 3, 0.5]}, constraints=rows, engine=engine)
    finding = only_finding(problem, "non-finite")
    assert "growth[2] is NaN" in finding.message and "log" in finding.message and line_of(growth) in finding.message


@pytest.mark.parametrize("x", [{"depth": [1, 0]}, np.array([1.0, 0.0])], ids=["structured", "flat"])
def test_an_infinite_derivative_names_the_variable(x):
    def flow(v):
        return v["depth"].sqrt().sum()

    finding = only_finding(nb.Problem(flow, {"depth": [1, 1]}), "non-finite", x)
    assert "the objective with respect to depth[1] is infinite" in finding.message and line_of(flow) in finding.message


def test_an_infinite_second_derivative_is_found():
    finding = only_finding(nb.Problem(lambda x: (x**1.5).sum(), [0.0], lower=0), "non-finite", [0.0])
    assert "second derivative with respect to x[0]" in finding.message


class WrongCube(torch.autograd.Function):
    """Right at the start, where a Problem tests it, but wrong beyond 5."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(context, incoming):
        (x,) = context.saved_tensors
        return incoming * 3 * x * x.clamp(max=5)


class CubeWithWrongCurvature(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**4 / 4

    @staticmethod
    def backward(context, incoming):
        return incoming * WrongCube.apply(context.saved_tensors[0])


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (WrongCube, "derivative of constraint volume[1] with respect to x[3]"),
        (CubeWithWrongCurvature, "second derivative of constraint volume with respect to x[3] and x[3]"),
    ],
)
def test_a_wrong_backward_is_found_and_located(function, message):
    rows = nb.Constraint(lambda x: [x[0], function.apply(x[3]) + x[1]], upper=99)
    problem = nb.Problem(squares, [1, 1, 1, 2, 1], constraints={"volume": rows})
    assert message in only_finding(problem, "derivative", [1, 1, 1, 8, 1]).message


def test_unused_variables_are_named():
    problem = nb.Problem(lambda v: squares(v["u"][:2]), {"u": [1, 2, 3], "spare": torch.ones(9)})
    assert "10 variables" in only_finding(problem, "unused").message
    assert "u[2]; spare" in only_finding(problem, "unused").message


@pytest.mark.parametrize(("limit", "severity"), [(4, "warning"), (2, "error")])
def test_a_constant_constraint_is_an_error_if_violated(limit, severity):
    rows = {"cap": nb.Constraint(lambda x: [x[0], x.softmax(0).sum() + 2], upper=limit)}
    finding = only_finding(nb.Problem(squares, [1, 1], constraints=rows), "constant")
    assert "cap[1]" in finding.message and finding.severity == severity


@pytest.mark.parametrize(
    ("limits", "severity"), [({"equals": -1}, "warning"), ({"lower": -1}, "warning"), ({"equals": 0}, "error")]
)
def test_duplicates_are_found_up_to_a_factor_and_an_offset(limits, severity):
    rows = {
        "circle": nb.Constraint(squares, equals=1),
        "other": nb.Constraint(lambda x: x.prod(), upper=1),
        "again": nb.Constraint(lambda x: [x[0], 1 - 2 * x @ x], **limits),
    }
    finding = only_finding(nb.Problem(torch.sum, [1, 2, 3], constraints=rows), "duplicate")
    assert "circle and again[1]" in finding.message and finding.severity == severity


def test_more_equalities_than_free_variables():
    rows = nb.Constraint(lambda x: [x.sum(), x.prod()], equals=1)
    problem = nb.Problem(None, [1, 2], lower=[None, 2], upper=[None, 2], constraints=rows)
    assert "equalities (2) than free variables (1)" in problem.check().findings[0].message


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"objective": lambda x: 1e9 * x[1] + x[0]}, "the objective are as large as 1.0e+09, with respect to x[1]"),
        ({"constraints": {"gap": nb.Constraint(lambda x: 1e-9 * x.sum(), 0)}}, "constraint gap are at most 1.0e-09"),
        ({"x0": [1, 3e9]}, "x[1] is as large as 3.0e+09"),
    ],
)
def test_bad_scaling(keywords, message):
    problem = nb.Problem(**{"objective": torch.sum, "x0": [1, 1]} | keywords)
    assert message in only_finding(problem, "scaling").message


def test_a_kink_is_named_with_its_line_and_is_not_taken_for_a_wrong_derivative():
    def hinge(x):
        return -x.relu().sum()

    finding = only_finding(nb.Problem(hinge, [0, 0, 0]), "non-smooth")
    assert line_of(hinge) in finding.message


def test_the_number_of_evaluations_does_not_grow_with_the_problem(monkeypatch):
    counts = []
    values = ProblemAtPoint.values
    monkeypatch.setattr(ProblemAtPoint, "values", lambda *given: counts.append(1) or values(*given))
    rows = nb.Constraint(lambda x: x[1:] * x[:-1], upper=9)
    assert nb.Problem(rosenbrock, torch.ones(20_000), constraints=rows).check().ok
    assert len(counts) < 20


def test_the_noise_of_many_constant_rows_is_not_taken_for_a_wrong_derivative():
    rows = nb.Constraint(lambda x: x.softmax(1).sum(1) - 1, upper=1)
    start = torch.randn(3000, 7, generator=torch.Generator().manual_seed(0))
    assert "and 2,996 more" in only_finding(nb.Problem(squares, start, constraints=rows), "constant").message


@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("shift", [0.0, 0.3])
def test_a_slope_that_is_only_rounding_is_not_taken_for_a_wrong_derivative(shift, engine):
    def centred(v):
        values = v["gain"] * torch.linspace(0, 1, 7).exp() + v["shift"]
        return squares((values - values.mean()) / (values.std() + 1) - torch.arange(7))

    findings = nb.Problem(centred, {"gain": 2.0, "shift": shift}, engine=engine).check().findings
    assert not any(finding.kind == "derivative" for finding in findings)
