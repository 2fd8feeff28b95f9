"""Workspaces, as a native caller uses them. Autograd is the reference."""

import ctypes
import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import scipy.sparse
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from nlpbridge.model.guards import GuardedEvaluator
from nlpbridge.nlp import FUNCTIONS
from tests.api.problems import f64, squares

N = 40
RUN = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)  # releases the GIL


def run(functions, name, x, size):
    """The output, or None if Python is to be asked."""
    x, out = np.array(x, dtype=np.float64), np.empty(size)
    return None if RUN(functions.run)(functions.jobs[FUNCTIONS.index(name)], x.ctypes.data, out.ctypes.data) else out


def takes(functions, params):
    params = np.array(params, dtype=np.float64)
    assert len(params) == functions.param_count
    return not RUN(functions.run)(functions.params_job, params.ctypes.data, None)


def cost(x, p):
    return (p["gain"] * x.sin()).square().sum().log() + (x[:-1] * x[1:]).exp().sum() * p["shift"]


def rows(x, p):
    state, found = x[0], []
    for k in range(1, N):
        state = torch.tanh(state * x[k] + p["gain"][k])
        found.append(state * x[(7 * k) % N] + x.square().sum().sqrt())
    return torch.stack(found)


@pytest.fixture(scope="module")
def problem():
    params = {"shift": 1.0, "gain": np.ones(N)}
    return nb.Problem(cost, np.ones(N), constraints=nb.Constraint(rows, upper=1), params=params)


def native_round(problem, functions, x, weights):
    ctypes.memmove(functions.weights, weights.ctypes.data, weights.nbytes)
    evaluator = problem._evaluator
    sizes = 1, N, N - 1, len(evaluator.jacobianstructure()[0]), len(evaluator.hessianstructure()[0])
    return [run(functions, name, x, size) for name, size in zip(FUNCTIONS, sizes, strict=True)]


def case(seed):
    generator = np.random.default_rng(seed)
    return generator.random(N), generator.random(N), generator.random(N + 1)


def test_a_workspace_with_other_params_agrees_with_autograd(problem):
    x, weights, params = case(0)
    with problem._evaluator.native(True) as functions:
        native_round(problem, functions, x, weights)
        assert takes(functions, params)
        f, gradient, g, jacobian, hessian = native_round(problem, functions, x, weights)

    def outputs(x):
        p = {"shift": params[0], "gain": f64(params[1:])}
        return torch.cat([cost(x, p)[None], rows(x, p)])

    assert_allclose(np.append(f, g), outputs(f64(x)))
    jacobian = scipy.sparse.coo_array((jacobian, problem.jacobianstructure())).toarray()
    assert_allclose(np.vstack([gradient, jacobian]), torch.autograd.functional.jacobian(outputs, f64(x)), atol=1e-12)
    true = torch.autograd.functional.hessian(lambda x: outputs(x) @ f64(weights), f64(x)).tril()
    assert_allclose(scipy.sparse.coo_array((hessian, problem.hessianstructure())).toarray(), true, atol=1e-12)
    # Neither the evaluator nor the next borrower gets those params.
    expected = cost(f64(x), {"shift": 1.0, "gain": 1.0})
    with problem._evaluator.native(True) as functions:
        assert_allclose([problem.objective(x), *run(functions, "objective", x, 1)], expected)


def test_threads_hold_workspaces_at_once_and_do_not_disturb_each_other(problem):
    all_have_one = threading.Barrier(4, timeout=60)

    def work(seed, wait=all_have_one.wait):
        x, weights, params = case(seed)
        with problem._evaluator.native(True) as functions:
            wait()
            assert takes(functions, params)
            return np.concatenate(
                [np.concatenate(native_round(problem, functions, x + k, weights)) for k in (0, 1) * 50]
            )

    alone = [work(seed, lambda: None) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(work, range(4))), alone)


def test_a_workspace_writes_to_no_array_that_another_can_reach(problem):
    """Unlike a race between threads, this shows a shared buffer on any machine."""
    engine = problem._model.engine
    with ExitStack() as stack:
        stack.enter_context(problem._evaluator.native(True))
        stack.enter_context(problem._evaluator.native(True))
    *_, other, own = engine._idle_workspaces[True]

    def arrays(root):
        found, seen, waiting = [], set(), [root]
        while waiting:
            value = waiting.pop()
            if isinstance(value, np.ndarray):
                found.append(value)
            elif id(value) not in seen and (
                isinstance(value, list | tuple | dict) or type(value).__module__.startswith("nlpbridge")
            ):
                seen.add(id(value))
                waiting += gc.get_referents(value)
        return found

    watched = arrays(other)
    before = [array.tobytes() for array in watched]
    x, weights, params = case(9)
    assert takes(own.functions, params)
    native_round(problem, own.functions, x, weights)
    assert len(watched) > 20 and [array.tobytes() for array in watched] == before


def test_borrowing_again_and_again_takes_no_memory(problem):
    evaluator = problem._evaluator

    def borrow(times):
        for _ in range(times):
            with evaluator.native(True), evaluator.native(True):
                pass
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -borrow(10) + borrow(2000) < 20_000
    finally:
        tracemalloc.stop()


def require(condition):
    """An `assert`, without the code that pytest adds to one."""
    if not condition:
        raise AssertionError


def positive_log(x):
    require((x > 0).all())
    return x.log()


def test_only_the_jobs_whose_guard_fails_ask_for_python():
    row = nb.Constraint(lambda x: positive_log(x[1:]), lower=0)
    evaluator = nb.Problem(lambda x: positive_log(x[0]), [1.0, 1.0], constraints=row)._evaluator
    expected = {(2, 2): [], (-1, 2): [0, 1, 4], (2, -1): [2, 3, 4], (3, 3): []}
    with evaluator.native(True) as functions:
        for x, failing in expected.items():
            assert [k for k, name in enumerate(FUNCTIONS) if run(functions, name, x, 2) is None] == failing
        assert_allclose(run(functions, "objective", [3, 3], 1), np.log(3))


def test_a_guard_of_linalg_solve_is_native():
    problem = nb.Problem(lambda x: torch.linalg.solve(x.diag(), f64([1, 2])).sum(), [1.0, 1.0])
    with problem._evaluator.native(False) as functions:
        assert_allclose(run(functions, "objective", [2, 8], 1), 0.75)
        assert run(functions, "objective", [0, 8], 1) is None


def test_params_that_break_an_assumption_are_reported():
    def objective(x, p):
        require(p["gain"] > 0)
        return p["gain"] * x[int(p["at"])] ** 2

    problem = nb.Problem(objective, [1.0, 1.0], params={"gain": 1.0, "at": 1.0})
    with problem._evaluator.native(False) as functions:
        assert not takes(functions, [-1, 1]) and not takes(functions, [-1, 1]) and not takes(functions, [1, 0])
        assert takes(functions, [5, 1])
        assert run(functions, "objective", [2, 3], 1) == 45


def test_params_cannot_be_switched_if_an_assumption_needs_pytorch():
    def objective(x, p):
        require(torch.linalg.eigvalsh(p["matrix"]).min() > 0)
        return x @ p["matrix"] @ x

    problem = nb.Problem(objective, np.ones(6), params={"matrix": np.eye(6)})
    with problem._evaluator.native(False) as functions:
        assert not functions.params_job and run(functions, "objective", np.ones(6), 1) == 6


@pytest.fixture
def asked(monkeypatch):
    """The points at which a guarded problem's objective was asked of Python."""
    points, objective = [], GuardedEvaluator.objective
    monkeypatch.setattr(GuardedEvaluator, "objective", lambda self, x: points.append(x[0]) or objective(self, x))
    return points


@pytest.mark.ipopt
def test_ipopt_asks_python_only_where_a_guard_fails(asked):
    problem = nb.Problem(lambda x: (x - positive_log(x)).sum(), [10.0])
    asked.clear()
    result = problem.solve("ipopt")
    assert result.success and result.x.item() == pytest.approx(1)
    assert min(asked) < 0 and not [point for point in asked if 1.001 < point < 10 or 0 < point < 0.999]


@pytest.mark.ipopt
def test_ipopt_goes_on_in_python_where_the_other_side_gives_numbers(monkeypatch):
    monkeypatch.setattr("nlpbridge.compiler.capture.function.TRIAL_OPERATIONS", 0)

    def objective(x):
        for limit in (100, 2):  # only the first pass is tried, and there the other side raises
            if x[0] > limit:
                require(limit == 2)
                return (x - 5).cosh().sum()
        return squares(x - 5) + 1

    problem = nb.Problem(objective, [0.0])
    assert problem.engines == {"objective": "compiled"}
    result = problem.solve("ipopt")
    assert result.history["fun"][-1] == pytest.approx(1)
    assert result.success and result.x.item() == pytest.approx(5) and result.fun == pytest.approx(1)
