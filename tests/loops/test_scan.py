"""scan against the Python loop that it stands for: values, derivatives and patterns."""

import math
from collections import namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from nlpbridge.compiler import cliffs
from tests.compiler.checks import Cube, assert_close, assert_matches_autograd, check, problem_of, random, taking, tensor
from tests.loops.references import python_loop, random_step

DATA = random(5, seed=9)


def assert_like_the_loop(rows, n=8, is_held=True, is_native=True):
    """`rows` takes a scan and the variables."""
    problem, unrolled = (
        problem_of(partial(rows, loop), random(n), engine="compiled") for loop in (nb.scan, python_loop)
    )
    assert_matches_autograd(problem, partial(rows, python_loop), random(n, seed=5))
    np.testing.assert_array_equal(problem.jacobianstructure(), unrolled.jacobianstructure())
    np.testing.assert_array_equal(problem.hessianstructure(), unrolled.hessianstructure())
    engine = problem._model.engine
    np.testing.assert_array_equal(engine.linear_rows(), unrolled._model.engine.linear_rows())
    assert (bool(engine._held), engine.is_native) == (is_held, is_native)


@pytest.mark.parametrize("seed", range(6))
def test_random_steps(seed):
    rng = np.random.default_rng(seed)
    width, length = rng.integers(1, 4), rng.integers(1, 5)
    step = random_step(rng, width)

    def rows(scan, x):
        inputs = x[6 : 6 + 2 * length].view(length, 2) if seed % 2 else random(4, 2)[:length]
        return scan(step, x[:width], inputs, x[3:6] * x[0].cos())

    assert_like_the_loop(rows, n=14)


def with_tuples(scan, x):
    def step(state, entry):
        return state[0].sin() * entry[0] + state[1].sum(), state[1] * entry[1].cos()

    return torch.column_stack(scan(step, (x[0], x[1:3]), (x[3:8], DATA)))


def asserting(state, entry):
    assert state.abs().max() < 50
    return state.sin() * entry


FORMS = {
    "tuples": with_tuples,
    "a batch": lambda scan, x: scan(lambda s, u: (s * u).cos() + x[7], x[:3], x[1:7].view(2, 3)),
    "indices": lambda scan, x: scan(lambda s, k: s.sin() * x.view(2, 4)[:, k // 2] + x[-k] * DATA[k], x[:2], range(5)),
    "a matrix with zeros": lambda scan, x: scan(lambda s, u: (torch.diag(x[:3]) / 2) @ s + u, x[3:6], DATA),
    "linear": lambda scan, x: scan(lambda s, u: 0.5 * s.flip(0) + u, x[:2], x[2:]),
    "an assertion": lambda scan, x: scan(asserting, x[:2], x[2:]),
    "an ignored NaN": lambda scan, x: scan(lambda s, u: torch.where(s > 9, s.log(), s.cos() * u), x[0], x[1:]).tanh(),
    "nested": lambda scan, x: scan(lambda s, u: scan(lambda y, v: (y * u).sin() + v * x[0], s, DATA)[-1], x[1], x[2:4]),
    "one step, of one value": lambda scan, x: scan(lambda s, u: s * u * x[0], x[0], x[:1]),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms(name):
    assert_like_the_loop(FORMS[name])


@pytest.mark.parametrize(("width", "is_native"), [(6, True), (140, False)])
def test_a_network_in_the_step(width, is_native):
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(2, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 2)
    ).double()
    assert_like_the_loop(lambda scan, x: scan(lambda s, u: s + u * net(s), x[:2], x[2:]), n=5, is_native=is_native)


def test_a_module_as_the_variables():
    def objective(scan, net):
        return scan(lambda s, u: net(s).tanh() + u, torch.ones(2), DATA).square().sum()

    ours, theirs = (nb.Problem(partial(objective, scan), nn.Linear(2, 2)) for scan in (nb.scan, python_loop))
    x = random(6).numpy()
    assert ours._model.engine._held
    assert_close(ours.gradient(x), theirs.gradient(x))
    assert_close(ours.hessian_matrix(x).toarray(), theirs.hessian_matrix(x).toarray())


def counting(scan, x):
    """Its first calls are all alike, so no comparison of a few would tell."""
    count = [0]

    def step(state, entry):
        count[0] += 1
        return state.sin() + entry * (count[0] == 5)

    return scan(step, x[0], x[1:])


UNHELD = {
    "a counter": counting,
    "Python numbers": lambda scan, x: scan(lambda s, k: s.sin() * x[k] + [1, 2, 3][k] + math.sin(k), x[0], range(3)),
    "a branch": lambda scan, x: scan(lambda s, k: s.sin() * x[k] if k < 2 else s * s, x[0], range(4)),
}


@pytest.mark.parametrize("name", UNHELD)
def test_a_step_that_differs_from_call_to_call_is_unrolled(name):
    assert_like_the_loop(UNHELD[name], is_held=False)


@pytest.mark.filterwarnings("ignore:The objective runs on the eager engine")
def test_a_step_that_cannot_be_proven_the_same_is_held_to_the_whole_loop():
    def objective(gains, x):
        gain = (each for each in gains)
        return nb.scan(lambda s, _: s + next(gain) * x, 0.0, range(len(gains) - 3))[-1]

    assert nb.Problem(partial(objective, [1.0] * 9), 0.0).engines == {"objective": "compiled"}
    assert nb.Problem(partial(objective, [1.0] * 5 + [3.0] * 4), 0.0).gradient(np.ones(1)) == 8
    with pytest.warns(nb.PerformanceWarning, match="checked by running each step.*generator"):
        nb.Problem(partial(objective, [1.0] * 1003), 0.0)


def test_unrolling_a_long_scan_is_announced():
    with pytest.warns(nb.PerformanceWarning, match="records each step of `scan`.*test_scan.py.*Python value"):
        nb.Problem(lambda x: nb.scan(lambda s, k: s * x + math.sin(k), 0.0, range(100))[-1], 0.5)


def test_a_long_python_loop_is_pointed_to_scan(monkeypatch):
    monkeypatch.setattr(cliffs, "VERY_LONG", 100)
    with pytest.warns(nb.PerformanceWarning, match="Python loop around .*test_scan.py.*nb.scan"):
        nb.Problem(lambda x: python_loop(lambda s, k: (s * x).sin(), x, range(60))[-1], 0.5)


def test_the_step_runs_as_often_for_any_length():
    def operations(length):
        problem = nb.Problem(lambda p: nb.scan(lambda s, u: p * s.tanh() + u, 0.0, torch.ones(length)).mean(), 0.5)
        return problem._model.capture.recording.results["objective"].graph.size, problem

    (short, _), (long, problem) = operations(10), operations(100_000)
    assert short == long
    assert problem.objective(np.zeros(1)) == pytest.approx(1.0)
    assert problem.gradient(np.zeros(1)) == pytest.approx(math.tanh(1) * (1 - 1e-5))


def test_calls_in_a_python_loop_share_their_code():
    def rows(scan, x):
        return torch.cat([scan(lambda s, u: (s * u).sin() + (k + 2), x[k], x[k : k + 2]) for k in range(5)])  # noqa: B023

    assert_like_the_loop(rows)
    held = problem_of(partial(rows, nb.scan), random(8))._model.engine._held
    assert (len(held), len({link.driver.inner for link in held})) == (5, 2)


def test_changes_in_python_are_noticed():
    gain, force = [0.5], np.zeros(40)
    problem = nb.Problem(lambda x: (nb.scan(lambda s, u: gain[0] * s + u, x, force)[20] - 1) ** 2, 0.0)
    gain[0] = 1.0
    assert problem.solve().x.item() == pytest.approx(1.0)
    force[17] = 3.0
    assert problem.solve().x.item() == pytest.approx(-2.0)


def test_a_failed_assertion_is_a_failed_evaluation():
    problem = nb.Problem(lambda x: nb.scan(asserting, x[0], x[1:]).sum(), [1.0, 2.0, 3.0])
    assert np.isnan(problem.objective(np.array([1.0, 99.0, 3.0])))


def test_an_error_inside_a_step_comes_out_through_native_code():
    class Fragile(Cube):
        @staticmethod
        def forward(ctx, x):
            if x.max() > 5:
                raise KeyboardInterrupt
            return Cube.forward(ctx, x)

    problem = nb.Problem(lambda x: nb.scan(lambda s, u: Fragile.apply(s) + u, x, DATA[:2] * 0).sum(), [0.5])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            problem.objective(np.array([2.0]))
    assert problem.objective(np.array([1.0])) == 2


def test_a_function_on_a_device_unrolls_it():
    with taking("device"):
        assert not problem_of(partial(with_tuples, nb.scan), random(8))._model.engine._held
    check(partial(with_tuples, nb.scan), random(8), route="device")


def test_plainly_it_is_the_python_loop():
    x, pair = random(8).requires_grad_(), namedtuple("Pair", "total last")
    assert torch.equal(with_tuples(nb.scan, x), with_tuples(python_loop, x))
    assert torch.autograd.gradgradcheck(partial(with_tuples, nb.scan), x)
    found = nb.scan(lambda s, k: pair(s.total.add_(k), s.last * 0 + k), pair(torch.zeros(()), 0), range(2, 8, 2))
    assert (
        found.total.tolist() == [2, 6, 12] and found.total.dtype == torch.float32 and found.last.tolist() == [2, 4, 6]
    )
    assert nb.scan(torch.add, [0, 1], np.array([1, 2], np.float32)).tolist() == [[1, 2], [3, 4]]
    assert nb.scan(torch.add, tensor([0, 1]), range(0)).shape == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((3, 0.0, range(2)), TypeError, "step must be a function"),
        ((torch.add, "a", range(2)), TypeError, "start must be a tensor"),
        ((torch.add, 1j, range(2)), nb.ModelError, "must be real"),
        ((torch.add, 0.0, 5), nb.ModelError, r"pass range\(n\)"),
        ((torch.add, 0.0, (DATA, DATA[1:])), nb.ModelError, r"same length, but have \[5, 4\]"),
        ((torch.add, 0.0, random(3, 2)), nb.ModelError, r"shaped like start, \[\(\)\], but gave \[\(2,\)\]"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        nb.scan(*arguments)
    with pytest.raises(error, match=words):
        nb.Problem(lambda x: x + nb.scan(*arguments).sum(), 0.0)
