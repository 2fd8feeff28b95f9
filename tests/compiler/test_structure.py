"""Patterns are as sparse as the structure, and like terms share a kernel."""

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from nlpbridge.compiler.stages.dense import ops
from tests.compiler.checks import assert_close, check, random, taking

IMAGE = random(1, 1, 5, 5)


def constrained(rows, x0):
    return nb.Problem(None, x0, constraints=nb.Constraint(rows, upper=1))


def entries(problem):
    return len(problem.jacobianstructure()[0]), len(problem.hessianstructure()[0])


def program_of(problem):
    return problem._model.engine.program


def network(*sizes):
    torch.manual_seed(0)
    layers = [layer for a, b in zip(sizes, sizes[1:], strict=False) for layer in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def pendulum(controls, angle=1.0):
    rate, path = 0.0, []
    angle = angle + 0 * controls[0]
    for control in controls:
        rate = rate + 0.05 * (control - angle.sin() - 0.1 * rate * rate * rate)
        angle = angle + 0.05 * rate
        path.append(angle)
    return torch.stack(path)


def test_a_python_loop_and_a_tensor_expression_give_the_same_single_kernel():
    looped = constrained(lambda x: torch.stack([(x[k] * x[k + 1]).sin() for k in range(999)]), random(1000))
    whole = constrained(lambda x: (x[:-1] * x[1:]).sin(), random(1000))
    for problem in (looped, whole):
        assert [element_set.count for element_set in program_of(problem).element_sets] == [999]
        assert entries(problem) == (2 * 999, 1000 + 999)


def test_a_long_recurrence_has_a_few_kernels_and_needs_no_recursion():
    def final_state(x):
        state = x[0]
        for _ in range(3000):
            state = state + 1e-3 * (x[1] * state).sin()
        return state

    problem = nb.Problem(final_state, [0.5, 1.5])
    assert len(program_of(problem).element_sets) <= 3
    x = torch.tensor([0.4, 1.2], dtype=torch.float64, requires_grad=True)
    assert_close(problem.gradient([0.4, 1.2]), torch.autograd.grad(final_state(x), x)[0])


def test_single_shooting_is_triangular():
    problem = check(pendulum, random(40), random(40, seed=1))
    assert len(program_of(problem).element_sets) <= 6
    assert entries(problem) == (40 * 41 // 2, 40 * 41 // 2)


def test_unlike_terms_do_not_get_a_kernel_each():
    functions, rng = [torch.sin, torch.cos, torch.tanh, torch.atan, torch.square], np.random.default_rng(0)
    recipes = rng.integers(len(functions), size=(250, 5))

    def rows(x):
        results = []
        for k, recipe in enumerate(recipes):
            value = x[k % 5] * x[(k + 1) % 5]
            for step in recipe:
                value = functions[step](value)
            results.append(value)
        return torch.stack(results)

    problem, x = constrained(rows, random(5)), random(5, seed=1)
    assert len(program_of(problem).element_sets) < 200
    assert_close(problem.jacobian_matrix(x).toarray(), torch.func.jacfwd(rows)(x))


def test_a_function_of_a_wide_sum_couples_only_its_summands():
    def rows(x):
        return torch.cat([x[:30].square().sum().log()[None], x[30:].exp()])

    check(rows, random(50))
    assert entries(constrained(rows, random(50))) == (50, 30 * 31 // 2 + 20)


def test_patterns_cover_both_sides_of_a_where():
    assert entries(constrained(lambda x: torch.where(x[0] > 0, x[1] ** 2, x[2] ** 3), [1.0, 0.0, 0.0])) == (2, 2)


def test_a_dense_matrix_with_zeros_keeps_them():
    differences = torch.eye(200).diff(dim=0).double()
    assert entries(constrained(lambda x: (differences @ x).square(), random(200))) == (2 * 199, 200 + 199)


def test_cancelled_and_zeroed_terms_leave_the_pattern():
    mask = torch.tensor([1.0, 0.0, 1.0])
    assert entries(constrained(lambda x: mask * x**2 + x.flip(0) - x.flip(0), random(3))) == (2, 2)


@pytest.mark.parametrize("width", [4, 80])
def test_a_network_on_a_batch_gives_blocks(width):
    net = network(3, width, width, 2)
    check(net, random(5, 3))
    assert entries(constrained(net, random(100, 3))) == (100 * 2 * 3, 100 * 6)


def test_the_products_of_a_network_do_not_grow_with_its_batch(monkeypatch):
    counts, product, net = [], ops.batched_matmul, network(3, 80, 80, 2)
    monkeypatch.setattr(ops, "batched_matmul", lambda a, b: (counts.__setitem__(-1, counts[-1] + 1), product(a, b))[1])
    for batch in (100, 400):
        counts.append(0)
        problem = constrained(net, random(batch, 3))
        problem.hessian(problem.x0 + 1, np.ones(problem.m), 1.0)
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("route", ["native", "staged", "swept"])
def test_weights_as_variables(route):
    inputs = random(7, 2)

    def rows(w):
        hidden = (inputs @ w[:6].view(3, 2).T + w[6:9]).tanh()
        return (hidden @ w[9:18].view(3, 3).T).sigmoid() @ w[18:]

    check(rows, random(21), random(21, seed=1), route=route)


def test_a_network_rolled_out_step_by_step():
    net = network(3, 160, 160, 2)

    def rows(controls):
        state = controls.new_ones(2)
        for control in controls:
            state = state + 0.5 * net(torch.cat([state, control[None]]))
        return state

    assert len(program_of(check(rows, random(4))).stages) == 4


def residual_block(net, x):
    hidden = net[0](x).tanh()
    hidden = torch.nn.functional.layer_norm(hidden + torch.nn.functional.silu(net[2](hidden)), [80])
    return net[4](hidden) * x[0]


@pytest.mark.parametrize("route", ["native", "device"])
@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: net(x),
        lambda net, x: net[4].weight @ (net[2].weight @ (net[0].weight @ x).sin()).cos(),
        lambda net, x: net(torch.cat([net(x), x[:1]])),
        residual_block,
    ],
    ids=["plain", "from the left", "twice", "residual"],
)
def test_a_network_called_in_a_loop_is_called_on_a_batch(call, route):
    net = network(3, 80, 80, 2)
    problem = check(lambda x: torch.stack([call(net, row) for row in x]), random(9, 3), route=route)
    nodes = [node for stage in program_of(problem).stages for node in stage.region.nodes]
    assert 0 < sum(node.kind.name == "MATMUL" for node in nodes) <= 6
    assert entries(problem) == (9 * 2 * 3, 9 * 6)


def test_calls_in_a_loop_may_use_each_others_results():
    net = network(3, 80, 80, 2)

    def rows(x):
        hidden = [net[0](row).tanh() for row in x]
        mixed = [net[2](own * hidden[0] + hidden[k - 1]) for k, own in enumerate(hidden)]
        return torch.cat([net[4](own * mixed[2].sum() - hidden[k].relu()) for k, own in enumerate(mixed[:3])])

    check(rows, random(4, 3), random(4, 3, seed=1))


def test_a_network_that_two_functions_call_runs_once():
    net = network(3, 80, 80, 2)
    problem = nb.Problem(lambda x: net(x).sum(), random(20, 3), constraints=nb.Constraint(net, upper=1))
    (stage,) = program_of(problem).stages
    assert sum(node.kind.name == "MATMUL" for node in stage.region.nodes) == 3


def test_an_operation_without_a_rule_leaves_the_rest_sparse_and_native():
    def rows(x):
        solved = torch.linalg.matrix_exp(x[:4].view(2, 2)) @ x[4:6]
        return torch.cat([solved, x[6:].exp()])

    problem = constrained(rows, random(1006))
    assert entries(problem) == (2 * 6 + 1000, 10 + 8 + 1000)
    assert max(node.size for stage in program_of(problem).stages for node in stage.region.nodes) <= 6


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (lambda x: torch.linalg.matrix_exp(x.view(-1, 2, 2)), (30 * 16, 30 * 10)),
        (
            lambda x: torch.nn.functional.grid_sample(IMAGE, x.view(1, 1, -1, 2), align_corners=True),
            (120, 60),
        ),
        (lambda x: torch.fft.fft(x.view(-1, 4)).real, (30 * 16, 0)),
        (lambda x: x.view(4, -1).sort(0).values, (30 * 16, 0)),
        (lambda x: x.abs().lgamma(), (120, 120)),
    ],
    ids=["matrix_exp", "grid_sample", "fft", "sort", "lgamma"],
)
def test_an_operation_without_a_rule_gives_blocks_over_its_batch(rows, expected):
    assert entries(constrained(rows, random(120))) == expected


def test_a_large_factorisation_of_a_few_variables_has_a_small_hessian():
    squared_distances, targets = torch.cdist(random(150, 2), random(150, 2)) ** 2, random(150)

    def rows(x):
        kernel = x[0].exp() * torch.exp(-squared_distances / x[1].exp()) + x[2].exp() * torch.eye(150).double()
        return torch.distributions.MultivariateNormal(0 * targets, kernel).log_prob(targets)

    assert entries(check(rows, random(3), tolerance=1e-7)) == (3, 6)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_small_linear_algebra_is_native_and_pivots(size):
    def rows(x):
        matrices, right = x[:, :size] * (1 - torch.eye(size).flip(0).roll(1, 0) * (size > 1)), x[:, size]
        parts = torch.linalg.solve(matrices, right), torch.linalg.inv(matrices), *torch.linalg.slogdet(matrices)
        return torch.cat([part.reshape(-1) for part in parts])

    problem = check(rows, *random(2, 2, size + 1, size), tolerance=1e-7)
    assert not program_of(problem).stages
    assert "non-smooth" not in [finding.kind for finding in problem.check().findings]
    assert np.isnan(problem.constraints(np.zeros(problem.n))).all()


def test_a_large_first_order_solve_builds_nothing_of_second_order():
    problem = nb.Problem(lambda x: (x.sum() - 1) ** 2 + x.square().sum(), random(500))
    assert problem.solve("L-BFGS-B").success
    assert "second_order" not in vars(problem._model.engine)


@pytest.mark.parametrize("route", ["native", "device"])
def test_only_proven_rows_are_called_linear(route):
    functions = [
        lambda x: 2 * x[0] - x[1],
        lambda x: x.cumsum(0)[-1],
        lambda x: x[0].abs(),
        lambda x: x[0].floor() * x[1],
    ]
    for function, linear in zip(functions, [True, True, False, False], strict=True):
        with taking(route):
            assert constrained(function, random(30))._evaluator.linear_rows().tolist() == [linear]


def test_only_proven_objectives_are_called_quadratic():
    matrix = random(30, 30)
    assert nb.Problem(lambda x: (matrix @ x - 1).square().sum(), random(30))._evaluator.is_quadratic()
    for objective in (lambda x: x.relu().square().sum(), lambda x: x.square().sum().square(), lambda x: x[0] ** 3):
        assert not nb.Problem(objective, random(30))._evaluator.is_quadratic()
