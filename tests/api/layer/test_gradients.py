"""Layer against finite differences and closed forms."""

import tracemalloc

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nlpbridge as nb
from nlpbridge.pytorch.autograd_graph import nodes_behind
from nlpbridge.solvers.optimality.newton import Newton
from tests.solvers.conftest import IPOPT

F64 = torch.float64


def tensor(*values):
    return torch.tensor(values, dtype=F64, requires_grad=True)


def projection(size=3, **keywords):
    return nb.Problem(
        lambda x, p: (x - p["target"]).square().sum(),
        torch.zeros(size),
        params={"target": torch.zeros(size)},
        **keywords,
    )


def jacobian(layer, target):
    return torch.autograd.functional.jacobian(lambda value: layer({"target": value}), target)


@pytest.mark.parametrize(
    ("solver", "engine"),
    [pytest.param(*IPOPT.values, "auto", marks=IPOPT.marks), ("SLSQP", "auto"), ("SLSQP", "eager")],
)
def test_gradcheck_with_every_kind_of_limit(solver, engine):
    problem = nb.Problem(
        lambda v, p: (v["x"] - p["target"]).cosh().sum() + (v["y"] - v["x"][0] * p["radius"]) ** 2,
        {"x": [0.5, 0.5, 0.5, 0.5], "y": 0.0},
        lower={"x": [-5, -5, 0.2, -5]},
        constraints={
            "active": nb.Constraint(lambda v, p: v["x"].square().sum() - p["radius"] ** 2, upper=0),
            "inactive": nb.Constraint(lambda v, p: v["x"][0] * p["radius"], -10, 10),
            "equality": nb.Constraint(lambda v, p: v["x"][1] + p["target"][0] * v["x"][3].sin(), equals=1),
        },
        params={"target": torch.zeros(4), "radius": 1.0},
        engine=engine,
    )
    layer = nb.Layer(problem, solver=solver)
    inputs = tensor(1.5, 2, -1, 1), torch.tensor(1.2, dtype=F64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda t, r: tuple(layer({"target": t, "radius": r}).values()), inputs)
    [result] = layer.results
    assert result.multipliers["active"] > 0.1 and result.bound_multipliers["x"][2] < -0.1


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP", "trust-constr"])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_projection_onto_the_simplex(solver, scale):
    problem = nb.Problem(
        lambda x, p: scale * (x - p["target"]).square().sum(),
        torch.full((4,), 0.25),
        lower=0,
        constraints=nb.Constraint(lambda x, p: x.sum(), equals=1),
        params={"target": torch.zeros(4)},
    )
    layer = nb.Layer(problem, solver=solver)
    # The last entry is only just inside its bound, and the third only just held by it.
    target = tensor(0.6, 0.3999, -1e-4, 1e-4)
    support = torch.tensor([1.0, 1, 0, 1], dtype=F64)
    assert_close(layer({"target": target}), target * support, atol=1e-12, rtol=0)
    assert_close(jacobian(layer, target), support.diag() - support.outer(support) / 3)


def test_a_vertex_of_a_linear_program_under_maximize():
    problem = nb.Problem(
        lambda x, p: p["price"] @ x,
        [0.0, 0.0],
        lower=0,
        constraints=nb.Constraint(lambda x, p: p["use"] @ x - p["stock"], upper=0),
        params={"price": [3.0, 2.0], "use": [[1.0, 1.0], [2.0, 1.0], [1.0, 0.0]], "stock": [4.0, 6.0, 9.0]},
        maximize=True,
    )
    price, stock = tensor(3, 2), tensor(4, 6, 9)
    (nb.Layer(problem, solver="SLSQP")({"price": price, "stock": stock}) @ price.detach()).backward()
    assert_close(stock.grad, torch.tensor([1.0, 1, 0], dtype=F64))  # the shadow prices
    assert_close(price.grad, torch.zeros(2, dtype=F64))


@pytest.mark.ipopt
def test_a_variable_that_curves_only_in_an_inactive_constraint():
    problem = nb.Problem(
        lambda x, p: (x[0] - p["a"]) ** 2 + x[0],
        [0.0, 0.0],
        lower=-20,
        upper=20,
        constraints=nb.Constraint(lambda x, p: [x[1] - 2 * x[0], x[1] ** 2], [0, None], [0, 100]),
        params={"a": 1.0},
    )
    a = torch.tensor(2.0, dtype=F64, requires_grad=True)
    nb.Layer(problem)({"a": a})[1].backward()
    assert a.grad == pytest.approx(2)


def test_a_batch_beside_a_shared_param():
    problem = nb.Problem(
        lambda x, p: (x - p["target"]).square().sum() + p["ridge"] * x.square().sum(),
        torch.zeros(2, 2),
        upper=1,
        params={"target": torch.zeros(2, 2), "ridge": 1.0},
    )
    layer = nb.Layer(problem, solver="L-BFGS-B")
    targets = (torch.arange(12.0).reshape(3, 2, 2) - 5).requires_grad_()  # float32
    ridge = torch.tensor(0.5, dtype=F64, requires_grad=True)
    found, expected = layer({"target": targets, "ridge": ridge}), (targets.double() / (1 + ridge)).clamp(max=1)
    assert_close(found, expected)
    assert len(layer.results) == 3
    assert_close(*(torch.autograd.grad(x.sin().sum(), (targets, ridge)) for x in (found, expected)))
    assert layer({"target": targets[:0]}).shape == (0, 2, 2)
    with pytest.raises(nb.ModelError, match="size of the batch"):
        layer({"target": targets, "ridge": [1.0, 2.0]})


def test_gradients_reach_a_modules_weights():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    net[0].bias.requires_grad_(False)
    problem = nb.Problem(
        lambda x, p: (x - p["net"](p["input"])).square().sum(), [0.0, 0.0], params={"net": net, "input": [0.0, 0.0]}
    )
    layer = nb.Layer(problem, solver="BFGS")
    assert set(layer.parameters()) == set(net.parameters())
    inputs, weights = torch.randn(4, 2), [weight for weight in net.parameters() if weight.requires_grad]
    for _ in range(2):
        found = torch.autograd.grad(layer({"input": inputs}).square().sum(), weights)
        assert_close(found, torch.autograd.grad(net(inputs).square().sum(), weights))
        with torch.no_grad():
            net[2].weight += 1
    assert all(weight.grad is None for weight in net.parameters())


def test_a_list_of_tensors_keeps_its_graph_and_no_grad_builds_none():
    layer, value = nb.Layer(projection(), solver="BFGS"), tensor(2.0)
    layer({"target": [value[0], 1.0, 3 * value[0]]}).sum().backward()
    assert_close(value.grad, torch.tensor([4.0], dtype=F64))
    with torch.inference_mode():
        assert_close(layer({"target": value.expand(3)}), torch.full((3,), 2.0, dtype=F64))


def test_every_variable_at_a_bound():
    assert not jacobian(nb.Layer(projection(lower=1), solver="L-BFGS-B"), tensor(0, 0, 0)).any()


def test_a_failed_solve_raises():
    problem = projection(constraints=nb.Constraint(lambda x, p: x.sum() - p["target"][0], lower=0), upper=1)
    with pytest.raises(nb.SolverError, match="item 1 of the batch ended as INFEASIBLE"):
        nb.Layer(problem, solver="SLSQP")({"target": [[0.5, 0, 0], [9.0, 0, 0]]})


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_a_limit_that_is_touched_but_not_pressed_warns(solver):
    x = nb.Layer(projection(lower=0), solver=solver)({"target": tensor(1, 0, -1)})
    with pytest.warns(RuntimeWarning, match=r"degenerate: the bound on x\[1\]"):
        x.sum().backward()


@pytest.mark.parametrize("solver", [IPOPT, "SLSQP"])
def test_dependent_active_constraints_warn(solver):
    twice = nb.Constraint(lambda x, p: [x.sum(), 2 * x.sum()], upper=[1, 2])
    target = tensor(1, 2, 3)
    x = nb.Layer(projection(constraints=twice), solver=solver)({"target": target})
    with pytest.warns(RuntimeWarning, match="degenerate"):
        x[0].backward()
    assert_close(target.grad, torch.tensor([2, -1, -1], dtype=F64) / 3)


@pytest.mark.parametrize("solver", [IPOPT, "BFGS"])
@pytest.mark.parametrize(
    ("objective", "reason"),
    [
        (lambda x, p: (x.sum() - p["a"]) ** 2, "not unique"),
        (lambda x, p: (x[0] - p["a"]) ** 2, "not unique"),
        (lambda x, p: (x.prod() - 3 * p["a"]) ** 2, "not unique|does not converge"),
        (lambda x, p: (x - 3 * p["a"]).pow(4).sum(), "does not converge"),
    ],
)
def test_a_solution_without_a_derivative_raises_when_asked_for_one(objective, reason, solver):
    layer = nb.Layer(nb.Problem(objective, [1.0, 2.0], params={"a": 1.0}), solver=solver)
    x = layer({"a": tensor(1.0)})
    with pytest.raises(nb.ModelError, match=reason):
        x.sum().backward()


def test_a_saddle_that_a_first_order_solver_stops_at_raises():
    problem = nb.Problem(
        lambda x, p: (x - p["a"]).square().sum() - (x[0] - x[1]) ** 2, torch.zeros(30), params={"a": 1.0}
    )
    with pytest.raises(nb.SolverError, match="saddle"):
        nb.Layer(problem, solver="BFGS")({"a": tensor(1.0)})


def test_no_silent_gradient_for_what_a_layer_cannot_follow():
    with pytest.raises(nb.ModelError, match="Did you mean 'solver'"):
        nb.Layer(projection(), solvr="BFGS")
    with pytest.raises(nb.ModelError, match="params="):
        nb.Layer(nb.Problem(lambda x: x**2, 1.0))
    layer = nb.Layer(projection(), solver="BFGS")
    with pytest.raises(nb.ModelError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda target: layer({"target": target}).sum(), tensor(1, 2, 3))

    weight = [1.0]
    problem = nb.Problem(lambda x, p: (x - weight[0] * p["a"]) ** 2, 0.0, params={"a": 1.0})
    x = nb.Layer(problem, solver="BFGS")({"a": tensor(1.0)})
    weight[0] = 2.0
    with pytest.raises(nb.ModelError, match="changed between"):
        x.sum().backward()


class LargestTensor(TorchDispatchMode):
    size = 0

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or entering the mode imports the compiler

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.ipopt
def test_the_backward_pass_builds_nothing_dense_at_ten_thousand_variables():
    n = 10_000
    # The row couples every variable, so careless pivoting would fill the factors.
    problem = projection(n, lower=0, constraints=nb.Constraint(lambda x, p: x.sum(), equals=n / 2))
    support = (torch.arange(n) % 2).to(F64)
    target = (4 * support - 2).requires_grad_()
    upstream = torch.linspace(0, 1, n, dtype=F64)
    x = nb.Layer(problem)({"target": target})
    torch.autograd.grad(target.sum(), target, torch.ones((), dtype=F64))  # torch imports a lot on its first pass
    tracemalloc.start()
    with LargestTensor() as largest:
        x.backward(upstream)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_close(target.grad, support * (upstream - upstream @ support / support.sum()))
    [call] = (node.call for node in nodes_behind(x) if hasattr(node, "call"))
    factors = call.passes._task.workspaces[Newton].system._ldl.system.factors
    assert peak < 2000 * n and factors.eliminated @ factors.rows < 10 * n
    assert n <= largest.size < 10 * n
