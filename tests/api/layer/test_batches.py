"""Layer's native loops, against closed forms, finite differences and the route that takes one item at a time."""

import copy
import logging
import pickle

import pytest
import torch
from torch.testing import assert_close

import nlpbridge as nb
from nlpbridge.api.layer import gradients as layer_gradients
from nlpbridge.api.layer import passes as layer_passes
from nlpbridge.linalg import shelf
from nlpbridge.sensitivity.param_gradients import Lagrangian
from nlpbridge.solvers.optimality import kkt_system
from nlpbridge.solvers.strategy.batch import answers, crew
from tests.api.layer.test_gradients import F64, projection, tensor
from tests.api.many.test_batches import threads


def random(*shape, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


@pytest.fixture
def alone(monkeypatch):
    """Collects the solutions that are refined or differentiated one by one."""
    seen, optimum, gradients = [], layer_passes.Optimum, layer_gradients.param_gradients
    monkeypatch.setattr(layer_passes, "Optimum", lambda solution: seen.append(solution) or optimum(solution))
    monkeypatch.setattr(layer_gradients, "param_gradients", lambda *given: seen.append(given[0]) or gradients(*given))
    return seen


def curved(**keywords):
    return nb.Problem(
        lambda v, p: (p["weight"] * (v["x"] - p["target"]).cosh()).sum() + (v["y"] - v["x"][0] * p["radius"]) ** 2,
        {"x": [0.5, 0.5, 0.5, 0.5], "y": 0.0},
        lower={"x": [-5, -5, 0.2, -5]},
        constraints={
            "ball": nb.Constraint(lambda v, p: v["x"].square().sum() - p["radius"] ** 2, upper=0),
            "far": nb.Constraint(lambda v, p: v["x"][0] * p["radius"], -10, 10),
            "tie": nb.Constraint(lambda v, p: v["x"][1] + p["slope"] * v["x"][3].sin(), equals=0.5),
        },
        params={"weight": torch.ones(4), "target": torch.zeros(4), "slope": 0.3, "radius": 1.0},
        **keywords,
    )


def curved_params(count):
    params = {"weight": 1 + random(4).abs(), "target": random(count, 4, seed=1), "slope": 0.3 * random(count, seed=2)}
    return params | {"radius": torch.tensor(1.3, dtype=F64)}


def step(layer, params, wanted):
    params = {name: value.clone().requires_grad_(name in wanted) for name, value in params.items()}
    found = layer(params)
    loss = found["x"].sin().sum() + found["y"].square().sum()
    return found, torch.autograd.grad(loss, [params[name] for name in wanted])


def test_gradcheck_in_batched_and_shared_params(alone):
    layer, params = nb.Layer(curved()), curved_params(5)
    inputs = [value.requires_grad_() for value in params.values()]
    assert torch.autograd.gradcheck(
        lambda *values: tuple(layer(dict(zip(params, values, strict=True))).values()), inputs
    )
    assert not alone


@pytest.mark.parametrize(
    "wanted", [["target"], ["radius"], ["slope", "weight"], ["weight", "target", "slope", "radius"]]
)
def test_the_loop_agrees_with_the_route_of_one_item_at_a_time(wanted, alone, monkeypatch):
    problem, params = curved(), curved_params(30)
    found = step(nb.Layer(problem), params, wanted)
    assert not alone
    expected = step(nb.Layer(problem, callback=lambda state: None), params, wanted)
    assert len(alone) == 60
    assert_close(found, expected, rtol=1e-10, atol=1e-12)
    monkeypatch.setattr(Lagrangian, "native", lambda self: None)
    assert_close(step(nb.Layer(problem), params, wanted), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("kind", [shelf.REPLAYED, shelf.SEARCHED])
def test_the_backward_pass_reuses_factors_and_factorises_where_they_do_not_serve(kind, alone, monkeypatch, caplog):
    def empty_shelf(*given):
        shelves.append(shelf.empty_shelf(*given))
        return shelves[-1]

    def gradient():
        caplog.clear()
        found = torch.autograd.grad(x.sin().sum(), params["target"], retain_graph=True)[0]
        return found, "factorises" in caplog.text

    monkeypatch.setattr(answers, "empty_shelf", empty_shelf)
    monkeypatch.setattr(kkt_system, "SMALL", kkt_system.SMALL * (kind == shelf.REPLAYED))
    caplog.set_level(logging.DEBUG, "nlpbridge")
    shelves, params = [], curved_params(12)
    params["target"].requires_grad_()
    x = nb.Layer(curved())(params)["x"]
    assert kind in shelves[-1].labels[:, shelf.KIND] and shelves[-1].labels[:, shelf.KIND].all()
    reused, has_factorised = gradient()
    assert not has_factorised and torch.equal(gradient()[0], reused)
    shelves[-1].numbers[::2] = 3.0
    shelves[-1].labels[1, shelf.KIND] = shelf.EMPTY
    afresh, has_factorised = gradient()
    assert has_factorised and not alone
    assert_close(reused, afresh, rtol=1e-10, atol=1e-13)


def test_neither_neighbours_nor_threads_change_a_gradient(monkeypatch):
    layer, params, wanted = nb.Layer(curved()), curved_params(60), ["target", "radius"]
    with threads(1):
        expected = step(layer, params, wanted)
    monkeypatch.setattr(crew, "FIRST_ROUND", 0.0)
    with threads(3):
        assert_close(step(layer, params, wanted), expected, rtol=0, atol=0)
    x, (gradient, _) = step(layer, params | {"target": params["target"][7], "slope": params["slope"][7]}, wanted)
    assert torch.equal(x["x"], expected[0]["x"][7]) and torch.equal(gradient, expected[1][0][7])


@pytest.mark.parametrize("sign", [1, -1])
def test_a_quadratic_program_in_all_its_data(sign, alone):
    problem = nb.Problem(
        lambda x, p: sign * ((p["root"] @ x).square().sum() / 2 + p["cost"] @ x),
        torch.zeros(5),
        constraints=nb.Constraint(lambda x, p: p["rows"] @ x - p["sides"], equals=0),
        params={"root": torch.eye(5), "cost": torch.zeros(5), "rows": torch.ones(2, 5), "sides": torch.zeros(2)},
        maximize=sign < 0,
    )
    params = {
        "root": random(9, 5, 5),
        "cost": random(9, 5),
        "rows": random(2, 5, seed=1),
        "sides": random(9, 2, seed=2),
    }
    root, cost, rows, sides = (value.requires_grad_() for value in params.values())
    each = rows.expand(9, 2, 5)
    matrix = torch.cat([torch.cat([root.mT @ root, each.mT], 2), torch.cat([each, torch.zeros(9, 2, 2)], 2)], 1)
    found, expected = nb.Layer(problem)(params), torch.linalg.solve(matrix, torch.cat([-cost, sides], 1))[:, :5]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.sin().sum(), list(params.values())) for x in (found, expected)))
    assert not alone


def test_a_hessian_that_is_constant_only_piece_by_piece():
    problem = nb.Problem(lambda x, p: (x - p["a"]) ** 2 + x.relu() ** 2 + x * x.abs() / 2, 1.0, params={"a": 1.0})
    a = tensor(2.0, -2.0)
    nb.Layer(problem)({"a": a}).sum().backward()
    assert_close(a.grad, torch.tensor([0.4, 2.0], dtype=F64))


def test_only_the_degenerate_item_goes_alone_and_warns(alone):
    target, weight = torch.tensor([[1, 2, -1], [1, 0, -1], [-1, 3, 2]], dtype=F64, requires_grad=True), tensor(2.0)
    problem = nb.Problem(
        lambda x, p: (x - p["weight"] * p["target"]).square().sum(),
        torch.ones(3),
        lower=0,
        params={"target": torch.ones(3), "weight": [1.0]},
    )
    x = nb.Layer(problem)({"target": target, "weight": weight})
    with pytest.warns(RuntimeWarning, match=r"degenerate: the bound on x\[1\]"):
        x.sum().backward()
    assert {solution.params[0][1].item() for solution in alone} == {0.0}
    assert_close(target.grad[[0, 2]], 2.0 * (target[[0, 2]] > 0).to(F64))
    assert weight.grad.item() == pytest.approx(9)


def test_dependent_rows_in_one_item_warn():
    problem = projection(constraints=nb.Constraint(lambda x, p: [x.sum(), x.sum() + p["target"][0] * x[0]], equals=1))
    layer = nb.Layer(problem)
    layer({"target": tensor([1, 2, 3], [2, 2, 3])}).square().sum().backward()
    x = layer({"target": tensor([1, 2, 3], [0, 2, 3])})
    with pytest.warns(RuntimeWarning, match="linearly dependent"):
        x.square().sum().backward()


@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (lambda x, p: (x.sum() - 1) ** 2 + p["a"] * (x[0] - 3) ** 2, "not unique"),
        (lambda x, p: (x.sum() - 1).cosh() + p["a"] * (x[0] - 3) ** 2, "not unique"),
        (lambda x, p: (x - 3).pow(4).sum() + p["a"] * x.square().sum(), "does not converge"),
        (lambda x, p: (x - p["a"].sqrt()).square().sum(), "not finite"),
    ],
)
def test_one_item_without_a_derivative_is_refused(objective, reason):
    layer = nb.Layer(nb.Problem(objective, [1.0, 2.0], params={"a": 1.0}))
    layer({"a": tensor(1.0, 2.0)}).sum().backward()
    x = layer({"a": tensor(1.0, 0.0, 2.0)})
    with pytest.raises(nb.ModelError, match=reason):
        x.sum().backward()


def test_a_failed_item_raises_and_is_the_last_result():
    problem = projection(constraints=nb.Constraint(lambda x, p: x.sum() - p["target"][0], lower=0), upper=1)
    layer = nb.Layer(problem)
    with pytest.raises(nb.SolverError, match="item 1 of the batch ended as INFEASIBLE"):
        layer({"target": [[0.5, 0, 0], [9.0, 0, 0], [0.5, 0, 0]]})
    assert [result.success for result in layer.results] == [True, False] and problem.last_result is layer.results[1]


def test_items_on_either_side_of_a_python_branch_with_an_integer_param():
    def objective(x, p):
        return (x - (p["a"] ** 2 if p["a"] > 0 else 3 * p["a"]) * p["count"]).cosh()

    layer = nb.Layer(nb.Problem(objective, 0.0, params={"a": 1.0, "count": torch.tensor(1)}))
    a = tensor(1.0, -1.0, 0.5)
    layer({"a": a, "count": torch.tensor([1, 2, 3])}).sum().backward()
    assert_close(a.grad, torch.tensor([2, 6, 3], dtype=F64))
    with pytest.raises(nb.ModelError, match="do not fit"):
        layer({"count": torch.tensor([1, 2.5])})


def test_the_backward_pass_keeps_to_the_forward_one():
    gain, a = [1.0], tensor(1.0, 2.0)
    layer = nb.Layer(nb.Problem(lambda x, p: (x - gain[0] * p["a"] ** 2).cosh(), 0.0, params={"a": 1.0}))
    x = layer({"a": a})
    layer({"a": 0.5 * a})
    with torch.no_grad():
        a += 1
    assert_close(torch.autograd.grad(x.sum(), a, retain_graph=True)[0], torch.tensor([2, 4], dtype=F64))
    gain[0] = 2.0
    with pytest.raises(nb.ModelError, match="changed between"):
        x.sum().backward()


def test_results_are_made_when_read_and_survive_a_copy():
    layer, target = nb.Layer(projection()), random(4, 3).requires_grad_()
    layer({"target": target})
    assert not isinstance(layer._results, list)
    for each in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        assert_close(torch.stack([result.x for result in each.results]), target.detach())
    assert layer.results is layer.results and {result.solver for result in layer.results} == {"nlpbridge"}
