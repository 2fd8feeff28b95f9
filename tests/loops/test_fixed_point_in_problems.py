"""fixed_point inside a Problem, against autograd on the unrolled loop."""

import copy
import inspect
import logging
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian

import nlpbridge as nb
from tests.loops.test_fixed_point import heron, layer, random, sinkhorn, transport, unrolled

both_engines = pytest.mark.parametrize("engine", ["compiled", "eager"])


def assert_derivatives(problem, reference):
    for seed in (1, 2):
        x = random(problem.n, seed=seed)
        np.testing.assert_allclose(problem.objective(x.numpy()), reference(x), atol=1e-9)
        np.testing.assert_allclose(problem.gradient(x.numpy()), jacobian(reference, x), atol=1e-8)
        np.testing.assert_allclose(problem.hessian_matrix(x.numpy()).toarray(), hessian(reference, x), atol=1e-7)


@both_engines
@pytest.mark.parametrize("in_logs", [True, False])
def test_sinkhorn(engine, in_logs):
    problem = nb.Problem(partial(transport, nb.fixed_point, in_logs=in_logs), random(10), engine=engine)
    assert_derivatives(problem, partial(transport, partial(unrolled, count=25)))


@both_engines
def test_in_a_constraint_with_a_start_that_varies(engine):
    def equilibrium(loop, x):
        return loop(layer, x[:2], x[:4].reshape(2, 2), x[4:])

    constraint = nb.Constraint(partial(equilibrium, nb.fixed_point), equals=0.25)
    problem = nb.Problem(lambda x: x.square().sum(), random(6), constraints=constraint, engine=engine)
    x, weights, reference = random(6, seed=1), random(2), partial(equilibrium, partial(unrolled, count=40))
    np.testing.assert_allclose(problem.jacobian_matrix(x.numpy()).toarray(), jacobian(reference, x), atol=1e-9)
    found = problem.hessian_matrix(x.numpy(), weights.numpy(), 0.0).toarray()
    np.testing.assert_allclose(found, hessian(lambda at: reference(at) @ weights, x), atol=1e-8)
    assert problem.solve("SLSQP").success


def test_a_step_that_closes_over_the_variables_is_native():
    def objective(loop, x):
        return loop(lambda z: layer(z, x[:4].reshape(2, 2), x[4:]), torch.zeros(2, dtype=torch.float64)).prod()

    problem = nb.Problem(partial(objective, nb.fixed_point), random(6))
    assert problem._model.engine.is_native
    assert_derivatives(problem, partial(objective, partial(unrolled, count=40)))


def test_a_module_as_the_variables_and_as_the_step():
    def objective(net):
        return nb.fixed_point(lambda z: 0.4 * net(z).tanh(), torch.zeros(2)).prod()

    def reference(x):
        return unrolled(layer, torch.zeros(2, dtype=torch.float64), x[:4].reshape(2, 2), x[4:], count=40).prod()

    assert_derivatives(nb.Problem(objective, nn.Linear(2, 2)), reference)


def test_a_fixed_float32_network_in_the_step_stays_compiled():
    torch.manual_seed(0)
    net = nn.Linear(2, 2)

    def objective(loop, net, x):
        return loop(lambda z, x: 0.4 * torch.tanh(net(z) + x), torch.zeros_like(x), x).prod()

    problem = nb.Problem(partial(objective, nb.fixed_point, net), random(2), engine="compiled")
    wide = copy.deepcopy(net).double().requires_grad_(False)
    assert_derivatives(problem, partial(objective, partial(unrolled, count=40), wide))


@both_engines
def test_a_point_where_the_loop_fails_is_a_failed_evaluation(engine):
    problem = nb.Problem(lambda a: (nb.fixed_point(heron, 1.0, a, max_iter=30) - 0.5) ** 2, 4.0, engine=engine)
    assert np.isnan(problem.objective(np.array([-2.0])))
    assert problem.solve("SLSQP", tol=1e-12).x.item() == pytest.approx(0.25, abs=1e-4)


@both_engines
def test_an_objective_that_depends_on_the_free_constant_is_not_passed_in_silence(engine):
    a = torch.full((3,), 1 / 3, dtype=torch.float64)
    with pytest.raises((nb.ModelError, RuntimeWarning)):
        problem = nb.Problem(lambda x: nb.fixed_point(sinkhorn, 0 * a, x, a, a)[0], random(3, 3), engine=engine)
        problem.gradient(problem.x0)


def test_the_memory_report_points_at_an_unrolled_loop():
    a = torch.full((40,), 1 / 40, dtype=torch.float64)

    def report(loop):
        def objective(x):
            f = loop(sinkhorn, torch.zeros_like(a), (x[:, None] - a.cumsum(0)) ** 2, a, a)
            return f[0] - f[1]

        return nb.Problem(objective, random(40)).memory_report()

    lines, first = inspect.getsourcelines(sinkhorn)
    long_loop = report(partial(unrolled, count=30))
    file, _, number = next(iter(long_loop.lines)).rpartition(":")
    assert file.endswith("test_fixed_point.py") and first < int(number) < first + len(lines)
    assert report(nb.fixed_point).total < long_loop.total / 5


def pairs(z, x):
    return 0.4 * torch.tanh(z.flip(1) + x)


BATCHES = {
    "entries": (lambda loop, x: loop(heron, torch.ones_like(x), x + 1), 12),
    "a shared argument": (lambda loop, x: loop(lambda z, a, b: heron(z, a + b), 1 + 0 * x[1:], x[1:], x[0]), 22),
    "rows": (lambda loop, x: loop(pairs, x.view(6, 2), x.view(6, 2)), 24),
    "columns": (lambda loop, x: loop(lambda z, x: layer(z, random(3, 3), x), x.view(3, 4), x.view(3, 4)), 36),
    "sums": (lambda loop, x: loop(lambda z, x: (z.sum(1, True) / 9 + x).sin(), x.view(4, 3), x.view(4, 3)), 36),
    "unlike sizes": (lambda loop, x: loop(lambda z, x: (z[[*range(1, 10), 0, 10, 11]] / 3 + x).cos(), x, x), 102),
    "all coupled": (lambda loop, x: loop(lambda z, x: (z.roll(1) / 3 + x).cos(), x, x), 144),
    "a branch": (lambda loop, x: loop(lambda z, x: (z / 3 + x).cos() if z.sum() < 99 else z.flip(0), x, x), 144),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_keeps_its_sparsity(name):
    rows, entries = BATCHES[name]
    constraint = nb.Constraint(lambda x: rows(nb.fixed_point, x), upper=9)
    problem = nb.Problem(None, random(12), constraints=constraint, engine="compiled")

    def reference(x):
        return rows(partial(unrolled, count=35), x).reshape(-1)

    x, weights = random(12, seed=1), random(problem.m)
    assert len(problem.jacobianstructure()[0]) == entries and not problem._model.engine.linear_rows().any()
    np.testing.assert_allclose(problem.constraints(x.numpy()), reference(x), atol=1e-9)
    expected = jacobian(reference, x, vectorize=True)
    np.testing.assert_allclose(problem.jacobian_matrix(x.numpy()).toarray(), expected, atol=1e-8)
    found = problem.hessian_matrix(x.numpy(), weights.numpy()).toarray()
    np.testing.assert_allclose(found, hessian(lambda at: reference(at) @ weights, x, vectorize=True), atol=1e-7)


def test_a_batch_of_fixed_points_that_are_not_unique():
    def plans(loop, x):
        def step(f, cost):
            return -(-(f[:, :, None] - cost).logsumexp(1, True) - cost).logsumexp(2)

        return loop(step, x.new_zeros(2, 2), x.view(2, 2, 2)).softmax(1).square().sum()

    problem = nb.Problem(partial(plans, nb.fixed_point), random(8), engine="compiled")
    assert len(problem.hessianstructure()[0]) == 2 * 10
    assert_derivatives(problem, partial(plans, partial(unrolled, count=12)))


@pytest.mark.parametrize(
    ("coupling", "entries", "runs"),
    [(lambda z: z, 3, 0), (lambda z: z.mean(), 6, 0), (lambda z: z if z.sum() < 99 else -z, 6, 1)],
    ids=["in blocks", "as one block", "not compiled"],
)
def test_python_runs_the_loop_at_most_once_per_point(coupling, entries, runs):
    starts, switch = [], logging.Logger("switch")  # a note leaves loggers out, so setting it is no change

    def step(z, x):
        starts.append(not z.any() if switch.disabled else False)
        return (coupling(z) / 2 + x).cos()

    x = random(3, seed=1).numpy()
    problem = nb.Problem(lambda x: nb.fixed_point(step, torch.zeros_like(x), x).square().sum(), random(3))
    assert len(problem.hessianstructure()[0]) == entries
    switch.disabled = True
    problem.objective(x), problem.gradient(x), problem.hessian_matrix(x)
    assert sum(starts) == runs


def test_a_batch_whose_loop_fails_is_a_failed_evaluation():
    problem = nb.Problem(lambda a: (nb.fixed_point(heron, 1 + 0 * a, a, max_iter=30) - 0.5).square().sum(), [4.0, 3.0])
    assert np.isnan(problem.objective(np.array([-2.0, 1.0])))
    assert problem.solve("SLSQP", tol=1e-12).x.tolist() == pytest.approx([0.25, 0.25], abs=1e-4)


def test_a_large_block_is_left_to_autograd_though_it_vanishes_at_the_start():
    mixing = random(130, 130) / 130

    def objective(loop, a):
        return loop(lambda z, matrix: (matrix @ z).cos(), torch.zeros(130, dtype=torch.float64), a * mixing).mean()

    problem = nb.Problem(partial(objective, nb.fixed_point), [0.0], engine="compiled")
    assert not problem._model.engine._held
    assert_derivatives(problem, partial(objective, partial(unrolled, count=30)))


@pytest.mark.parametrize("seed", range(4))
def test_the_native_loop_settles_as_the_plain_one_does(seed):
    """Entries of unlike sizes, one that tends to zero, and one that is the rounding of a difference."""
    units = 10 ** (20 * random(3, seed=seed) - 10)

    def settled(x):
        def step(z):
            own = units * (z[:3] / units * x).cos()
            return torch.cat([own, z[3:4] / 2, (z[:1] / units[0] + 0.1) - own[:1] / units[0] - 0.1])

        return nb.fixed_point(step, torch.cat([units, torch.ones(2)]))

    x = random(3, seed=9)
    found = nb.Problem(None, random(3), constraints=nb.Constraint(settled, upper=1)).constraints(x.numpy())
    np.testing.assert_allclose(found[:3], settled(x)[:3], rtol=1e-9)
    assert abs(found[3]) < 1e-19 and abs(found[4]) < 1e-14


@pytest.mark.parametrize("size", [1, 3])
def test_a_detached_argument_and_gradients_that_are_switched_on(size):
    def objective(x):
        with torch.enable_grad():
            return nb.fixed_point(lambda z, x: z / 2 + x * x.detach(), torch.zeros_like(x), x).sum()

    assert_derivatives(nb.Problem(objective, random(size), engine="compiled"), lambda x: 2 * x.square().sum())


def slope_by_autograd(gap, z, d):
    with torch.enable_grad():
        z = z if z.requires_grad else z.detach().requires_grad_()
        return torch.autograd.grad(gap(z, d).sum(), z, create_graph=True)[0]


@pytest.mark.filterwarnings("ignore::nlpbridge.PerformanceWarning")
@pytest.mark.parametrize("slope", [lambda gap, z, d: torch.func.jacrev(gap)(z, d).diagonal(), slope_by_autograd])
def test_a_step_that_takes_a_derivative(slope):
    def gap(z, d):
        return z**3 + z - d

    def newton(z, d):
        return z - gap(z, d) / slope(gap, z, d)

    result = nb.Problem(lambda d: (nb.fixed_point(newton, [1.0, 1.0], d) - 2).square().sum(), [1.0, 2.0]).solve()
    assert result.success and result.x.tolist() == pytest.approx([10, 10])
