"""root, in plain PyTorch and inside a Problem, against closed forms and Newton steps that autograd records."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.nn.functional import pad

import nlpbridge as nb
from nlpbridge.compiler.held import implicit, root
from nlpbridge.loops.jacobians import Jacobian
from nlpbridge.pytorch.autograd_products import Linearization
from tests.compiler.checks import assert_close, assert_matches_autograd, problem_of, random, tensor
from tests.loops.references import newton_steps, python_loop, random_step

ZERO = tensor(0.0)


def assert_like_newton_steps(rows, n=8, is_native=True):
    """`rows` takes a root finder, a scan and the variables."""
    problem = problem_of(partial(rows, nb.root, nb.scan), random(n), engine="compiled")
    assert_matches_autograd(problem, partial(rows, newton_steps, python_loop), random(n, seed=5), 1e-8)
    assert problem._model.engine.is_native == is_native
    return problem


@pytest.mark.parametrize("seed", range(5))
def test_random_systems(seed):
    rng = np.random.default_rng(seed)
    width = rng.integers(1, 6)
    step, order = random_step(rng, width), rng.permutation(width).tolist()

    def rows(find, _, x):
        return find(lambda z, shared: (2 * z - step(z, x[:2], shared))[order] - x[5].sin(), x[:width], x[1:4].tanh())

    assert_like_newton_steps(rows, 6)


def test_plain_derivatives():
    def rows(find, x):
        return find(lambda z: cubic(z, x[:2]) + x[2] * z.flip(0).sin(), torch.zeros(2))

    def derivatives(find):
        return jacobian(partial(rows, find), random(3)), hessian(lambda x: rows(find, x).prod(), random(3))

    assert_close(torch.cat(derivatives(nb.root)), torch.cat(derivatives(newton_steps)))


def cubic(z, a):
    return z**3 + 3 * z - a


FORMS = {
    "a batch": (lambda find, _, x: find(cubic, 0 * x[1:], x[1:] * x[0]), 14, 15),
    "rows in any order": (lambda find, _, x: find(lambda z: cubic(z, x).roll(3), torch.zeros(8)), 8, 8),
    "pairs": (lambda find, _, x: find(lambda z: cubic(z, x.view(4, 2)) + z.flip(1), torch.zeros(4, 2)), 16, 12),
    "in a root": (lambda find, _, x: find(lambda z: 2 * z + find(cubic, ZERO, z * x[0]) - x[1], ZERO), 2, 3),
    "in a scan": (lambda find, scan, x: scan(lambda s, u: find(cubic, s, s * u), x[0], x[1:3]), 5, 6),
    "in a scan that counts": (
        lambda find, scan, x: scan(lambda s, k: find(lambda z: cubic(z, s + x[k]), s), ZERO, range(2)),
        3,
        3,
    ),
    "of a scan": (
        lambda find, scan, x: find(lambda z: scan(lambda s, u: (s + u).sin() / 2, z, x[:3])[-1] - z, ZERO),
        3,
        6,
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_and_their_patterns(name):
    rows, *entries = FORMS[name]
    problem = assert_like_newton_steps(rows)
    assert [len(problem.jacobianstructure()[0]), len(problem.hessianstructure()[0])] == entries


def test_linear_equations_make_linear_rows():
    problem = problem_of(lambda x: nb.root(lambda z: 3 * z + z.roll(1) - x, 0 * x), random(4))
    assert problem._model.engine.linear_rows().all()


def test_a_large_network_in_the_residual():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 140), nn.Tanh(), nn.Linear(140, 140), nn.Tanh(), nn.Linear(140, 2)).double()
    assert_like_newton_steps(lambda find, _, x: find(lambda z: z + net(z) - x[:2] * x[2], torch.zeros(2)), 3, False)


def field(z, source):
    return 2 * z - pad(z, (1, 0))[:-1] - pad(z, (0, 1))[1:] + z**3 - source


def test_a_system_that_is_no_narrow_band(monkeypatch):
    monkeypatch.setattr(root, "WIDEST_BAND", 2)
    assert_like_newton_steps(
        lambda find, _, x: find(lambda z: field(z, x[1] / 9) + z + z[0] * x[0] / 9, torch.zeros(70))[::30], 2, False
    )


def test_what_cannot_be_compiled_runs_under_autograd(monkeypatch):
    def branching(z, a):
        return cubic(z, a) if z.sum() < 99 else z

    with pytest.warns(nb.PerformanceWarning, match="runs `root` under autograd.*branches"):
        assert_like_newton_steps(lambda find, _, x: find(branching, 0 * x, x), 2, False)
    with pytest.raises(nb.ModelError, match="outside `args`"):
        nb.Problem(lambda x: nb.root(lambda z: branching(z, x), 0.0), 1.0, engine="compiled")
    monkeypatch.setattr(implicit.ImplicitDriver, "few_entries", 0)
    with pytest.warns(nb.PerformanceWarning, match="1,600 derivatives"):
        nb.Problem(lambda x: nb.root(field, 0 * x, x).sum(), random(40))


def dissociation(z):
    return torch.stack([z[0] * z[1] - 1e-14, z[0] * z[2] - 1.8e-5 * z[3], z[2] + z[3] - 0.1, z[0] - z[1] - z[2]])


HARD = {
    "far from an arctangent's root": (lambda z: z.atan() - 1, [30.0], [math.tan(1)]),
    "on an exponential's flat side": (lambda z: z.exp() - 2, [-30.0], [math.log(2)]),
    "near the domain's edge": (lambda z: z.log() + 20, [5.0], [math.exp(-20)]),
    "hidden in rounding": (lambda z: (1 + z) ** 3 - 1 - 1e-7 + z, [0.0], [2.5e-8 - 0.75 * 2.5e-8**2]),
    "a guess that is far too small": (lambda z: z - pad(z[:-1] ** 2, (1, 0), value=1), [1e-12, 0, 0, 0], [1, 1, 1, 1]),
    "trace species": (
        dissociation,
        [1e-7, 1e-7, 0.05, 0.05],
        [1.33267098e-3, 7.5037276e-12, 1.33267097e-3, 0.09866733],
    ),
    "a batch that needs unlike damping": (lambda z: z.atan() - 1, [1e4, -300, 1.5], [math.tan(1)] * 3),
    "a kink that looks like rounding": (lambda z: z + z.abs().clamp(max=1) / 2 - 0.75, [0.0], [0.5]),
    "a kink": (lambda z: z + 100 * z.relu() - 1, [-1.0], [1 / 101]),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_equations_in_any_units(name):
    residual, guess, expected = HARD[name]
    units, row_units = tensor(10.0 ** np.random.default_rng(0).uniform(-15, 15, (2, len(guess))))

    def solution(x):
        return nb.root(lambda z: (residual(z / units) + x) * row_units, tensor(guess) * units) / units

    problem = nb.Problem(None, 0.0, constraints=nb.Constraint(solution, upper=1))
    for found in (solution(0.0), problem.constraints(np.zeros(1))):
        np.testing.assert_allclose(found, expected, rtol=3e-8)


@pytest.mark.parametrize("residual", [lambda z: z**3 + z, lambda z: z.exp() - 1, lambda z: z + 0.1 + 0.2 - 0.3])
@pytest.mark.parametrize("guess", [0.0, 1.0])
def test_a_root_at_zero(residual, guess):
    assert abs(nb.root(residual, guess)) < 1e-15


@pytest.mark.parametrize("seed", range(12))
def test_small_deviations_from_an_operating_point(seed):
    """The residuals round as their constants do, and one entry of the root is zero."""
    rng = np.random.default_rng(seed)
    expected, mixing = tensor([0, *10.0 ** rng.uniform(-16, -4, 2)]), torch.eye(3) + random(3, 3, seed=seed) / 5

    def model(z):
        return (1.7 + mixing @ z) ** 3 + seed % 2 * z

    assert (nb.root(lambda z: model(z) - model(expected), 0 * expected) - expected).abs().max() < 1e-14


@pytest.mark.parametrize(
    ("residual", "guess", "words"),
    [
        (lambda z: z * z + 1, 1e12, "all of its 50 iterations"),
        (lambda z: z * z + 1e-30, 1.0, "all of its 50 iterations"),
        (torch.exp, 0.0, "all of its 50 iterations"),
        (lambda z: z + z.sign() - 0.5, 1.0, "no step"),
        (lambda z: z.sin() + 2, math.pi / 2, "no step"),
        (lambda z: z + 2 * z.sin().abs() + 0.1, 0.0, "no step"),
        (lambda z: z.sqrt() - 1, 0.0, "singular or not finite"),
        (lambda z: z * z - 2, 0.0, "singular"),
        (torch.log, -1.0, "not finite at the guess"),
    ],
)
def test_no_root_is_made_up(residual, guess, words):
    with pytest.raises(nb.ModelError, match=words):
        nb.root(residual, guess)
    with pytest.raises(nb.ModelError, match=words):
        nb.Problem(lambda x: nb.root(lambda z: residual(z) + x, guess), 0.0)


@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_a_solver_steps_back_from_a_point_with_no_root(engine):
    problem = nb.Problem(lambda a: (nb.root(lambda z: z * z - a, 1.0) - 0.5) ** 2, 4.0, engine=engine)
    assert np.isnan(problem.objective(np.array([-2.0])))
    assert problem.solve().x.item() == pytest.approx(0.25)


def test_derivatives_in_any_units():
    a = tensor(8.0).requires_grad_()
    (slope,) = torch.autograd.grad(nb.root(lambda z: 1e-20 * ((z / 1e9) ** 3 - a), 1e9), a, create_graph=True)
    (bend,) = torch.autograd.grad(slope, a, create_graph=True)
    assert [slope.item(), bend.item()] == pytest.approx([1e9 / 12, -1e9 / 144], rel=1e-12)
    with pytest.raises(nb.ModelError, match="root has first and second derivatives"):
        bend.backward()


def test_tuples_float32_and_a_guess_without_a_gradient():
    a, guess = torch.tensor(2.0, requires_grad=True), torch.ones(2, requires_grad=True)
    one, two = nb.root(lambda z: (z[0] ** 2 - a, z[1] - z[0]), (torch.tensor(1.0), guess))
    two.sum().backward()
    assert two.dtype == torch.float32 and [one.item(), a.grad.item()] == pytest.approx([2**0.5, 2**-0.5])
    assert guess.grad is None


def test_a_large_sparse_system_takes_few_passes():
    passes, source = [], tensor(1e-3).requires_grad_()

    def residual(z):
        if z.requires_grad:
            z.register_hook(passes.append)
        return field(z, source)

    z = nb.root(residual, torch.full((20_000,), 0.2, dtype=torch.float64))
    z[10_000].backward()
    assert [z[10_000].item(), source.grad.item()] == pytest.approx([0.1, 100 / 3]) and len(passes) < 100


@pytest.mark.parametrize("seed", range(3))
def test_a_sparse_jacobian_is_found_whole(seed):
    """The second point has entries that were zero at the first."""
    rng, finder = np.random.default_rng(seed), Jacobian()
    size = rng.integers(65, 700)
    a, b, units = *torch.from_numpy(rng.integers(size, size=(2, size))), tensor(10.0 ** rng.uniform(-20, 20, size))

    def function(z):
        return units * (z + z[a] * z[b] + pad(z.square().sum()[None], (0, size - 1)))

    for z in (0 * random(size), random(size), random(size, seed=1)):
        found = finder.at(Linearization(function(z.requires_grad_()), [z]))
        np.testing.assert_allclose(found.toarray(), jacobian(function, z, vectorize=True), rtol=1e-12)


def test_all_three_stay_native_in_a_layer_and_on_threads():
    torch.manual_seed(0)
    net = nn.Linear(1, 1).double()

    def model(find, scan, settle, x0, u):
        end = scan(lambda s, u: find(cubic, s, 3 * s + net(s).tanh() + u), x0, u)[-1]
        return settle(lambda z: (z / 2 + end).sin(), end)

    def objective(u, p):
        return u.square().sum() + model(nb.root, nb.scan, partial(nb.fixed_point, tol=1e-14), p["x0"], u).square().sum()

    def stationarity(u, x0):
        loop = lambda step, z: python_loop(lambda z, _: step(z), z, range(45))[-1]  # noqa: E731
        total = u.square().sum() + model(newton_steps, python_loop, loop, x0, u).square().sum()
        return torch.autograd.grad(total, u, create_graph=True)[0]

    problem = nb.Problem(objective, torch.zeros(2), params={"x0": tensor([0.3])})
    starts = (random(6, 1) / 4).requires_grad_()
    found = nb.Layer(problem)({"x0": starts})
    ours = torch.autograd.grad(found[0].sum(), [starts, net.bias])
    u, x0 = found[0].detach().requires_grad_(), starts[0].detach().requires_grad_()
    slopes = stationarity(u, x0)
    hessian = torch.stack([torch.autograd.grad(each, u, retain_graph=True)[0] for each in slopes])
    theirs = torch.autograd.grad(slopes, [x0, net.bias], -torch.linalg.solve(hessian, torch.ones(2).double()))
    assert_close(torch.cat([ours[0][0], ours[1]]), torch.cat(theirs), 1e-7)
    assert slopes.abs().max() < 1e-9
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x0: problem.solve("nlpbridge", params={"x0": x0}), starts.detach()))
    assert_close(torch.stack([result.x for result in results]), found.detach(), 1e-7)
    with problem._model.capture.evaluator([tensor([0.3])]).native(True) as functions:
        assert functions is not None


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((None, 1.0), TypeError, "residual must be a function"),
        ((torch.sin, None), TypeError, "guess must be a tensor"),
        ((torch.sum, [1.0, 2.0]), nb.ModelError, r"residual must return tensors shaped like guess, \[\(2,\)\]"),
        ((lambda z: z.detach() - 2, 1.0), nb.ModelError, "no derivative by its first argument"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        nb.root(*arguments)
