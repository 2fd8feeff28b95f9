"""The intermediate forms print at a bounded length, and the log tells passes and slower routes."""

import logging
import re

import pytest
import torch

from nlpbridge.compiler.ir import reporting
from nlpbridge.compiler.ir.expr import Pool
from nlpbridge.compiler.ir.graph import Graph, Kind, format_graph
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.lowering import partition, splitting
from nlpbridge.compiler.lowering.scalarize import scalarize
from nlpbridge.compiler.pipeline import build
from nlpbridge.functions.user import UserFunction
from tests.compiler.checks import random


def compiled(objective, n, constraints=lambda x: x[0], **eager):
    functions = [
        UserFunction("objective", lambda variables, params: objective(variables[0]).sum()),
        UserFunction("constraints", lambda variables, params: constraints(variables[0])),
    ]
    return build(functions, [random(n)], [], eager)


def recurrence(x):
    value = x[0]
    for _ in range(400):
        value = value + (x[1] * value).sin()
    return value


def test_an_expression_prints_with_the_brackets_that_it_needs():
    pool = Pool()
    x, y, z = map(pool.symbol, "xyz")
    assert repr(pool.exact("sub", x, pool.exact("sub", y, z))) == "x - (y - z)"
    assert repr(pool.exact("sub", pool.exact("sub", x, y), z)) == "x - y - z"
    assert repr(call("atan2", (x + y) * z, 0.5)) == "atan2(z * (x + y), 0.5)"


def test_a_deep_expression_with_shared_parts_prints_briefly():
    expr = Pool().symbol("x")
    for _ in range(2000):
        expr = call("atan2", expr, expr)
    assert repr(expr).startswith("atan2(atan2(") and len(repr(expr)) <= reporting.MAX_CHARACTERS + 3


def test_a_graph_prints_its_nodes():
    graph = Graph()
    graph.node(Kind.VARIABLE, (), (6,), 0) * graph.constant(torch.arange(6))
    assert str(graph).splitlines() == [
        "graph of 3 nodes",
        "  %0: [6] = variable(offset=0)",
        "  %1: [6] = constant(0, 1, 2, 3, ...)",
        "  %2: [6] = mul(%0, %1)",
    ]


def test_large_forms_print_briefly_and_say_what_is_left_out():
    recording, engine = compiled(recurrence, 500, torch.exp)
    results = list(recording.results.values())
    scalars, _ = scalarize(partition.partition(results, []), results, 500, 0)
    for text in (format_graph(recording.results), repr(scalars), repr(engine.program)):
        assert re.search(r"\.\.\. and [\d,]+ more$", text)
        assert len(text.splitlines()) < 3 * reporting.MAX_LINES


def test_a_program_prints_a_stage_in_place_of_its_results():
    lines = str(compiled(torch.lgamma, 2)[1].program).splitlines()
    assert re.fullmatch(r"  stage at level 1 fills v\[2:4\]: 1 node \(opaque .*lgamma.*\)", lines[2])
    assert lines[3:] == ["linear forms", "  f = v[2] + v[3]", "  g[0] = v[0]"]


def test_a_derivative_is_logged_once_when_it_is_built(caplog):
    _, engine = compiled(torch.sin, 20, lambda x: x.square().sum().log())
    with caplog.at_level(logging.DEBUG, "nlpbridge"):
        engine.structure("jacobian")
        engine.structure("jacobian")
    assert [message.split(":")[0] for message in caplog.messages] == [
        "first derivatives",
        "compile first derivatives",
        "chain rule for the Jacobian",
        "jacobian callback",
    ]
    assert re.fullmatch(r"jacobian callback: 20 values \([\d.]+ ms\)", caplog.messages[-1])


MATRIX = random(200, 200)


@pytest.mark.parametrize(
    ("objective", "n", "limit", "reason"),
    [
        (lambda x: x if x[0] > 0 else -x, 2, None, r"objective runs on the eager engine: .*test_reporting.py:\d+"),
        (torch.lgamma, 2, None, r"dense stage .*lgamma.* at .*test_reporting.py:\d+: the operation has no rule"),
        (lambda x: MATRIX @ x, 200, None, "dense stage .* the matrix product is too large"),
        (torch.sin, 5000, (partition, "SCALAR_BUDGET"), "dense stage .* over the budget"),
        (torch.sin, 2, (splitting, "COST_IN_ALL"), "1 element type split at every operator, to bound compile time"),
        (recurrence, 2, None, "elements run one at a time"),
        (lambda x: x.sum().relu(), 20, None, "the chain rule tests each factor for zero"),
    ],
)
def test_a_slower_route_is_logged_with_its_reason(objective, n, limit, reason, caplog, monkeypatch):
    if limit:
        monkeypatch.setattr(*limit, 0)
    with caplog.at_level(logging.DEBUG, "nlpbridge"):
        compiled(objective, n)[1].callback("gradient")
    assert any(re.match(f"slower route: .*{reason}", message) for message in caplog.messages), caplog.text


def test_a_log_that_is_off_computes_no_summary(caplog):
    with caplog.at_level(logging.INFO, "nlpbridge"):
        reporting.PassLog(logging.getLogger("nlpbridge.compiler")).done("a pass", pytest.fail)
        compiled(torch.lgamma, 2)[1].structure("jacobian")
    assert not caplog.records
