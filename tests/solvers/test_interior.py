"""Our own iteration by itself, before any verdict or further attempt."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import nlpbridge as nb
from nlpbridge import solvers
from nlpbridge.errors import SolverError
from nlpbridge.jit.routines import c_address
from nlpbridge.linalg import ldl
from nlpbridge.nlp import FUNCTIONS, NativeFunctions
from nlpbridge.solvers import Status
from nlpbridge.solvers.backends.interior import iteration, state
from nlpbridge.solvers.backends.interior.workspace import InteriorWorkspace, without_gil
from nlpbridge.solvers.monitor.monitor import Monitor
from tests.solvers import problems
from tests.solvers.problems import INF, Dense, bowl, hs071, nearest, rosenbrock, separable, warm


def run(task, name="nlpbridge"):
    """The claim, and the number of iterations."""
    monitor = Monitor(task, name)
    return solvers.SOLVERS[name].run(monitor), monitor.iterations


class AsMachineCode:
    """A `Dense` evaluator behind C functions."""

    def __init__(self, dense):
        self._dense, self._weights = dense, np.zeros(dense.m + 1)
        self._run = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(self._job)

    def _job(self, job, x, out):
        x = np.array((ctypes.c_double * self.n).from_address(x))
        weights = (self._weights[1:], self._weights[0]) if FUNCTIONS[job] == "hessian" else ()
        values = np.atleast_1d(getattr(self._dense, FUNCTIONS[job])(x, *weights))
        ctypes.memmove(out, values.ctypes.data, values.nbytes)
        return 0

    def native(self, with_hessian):
        return nullcontext(NativeFunctions(c_address(self._run), list(range(5)), self._weights.ctypes.data))

    def __getattr__(self, name):
        return getattr(self._dense, name)


def natively(task):
    return replace(task, evaluator=AsMachineCode(task.evaluator))


def on_a_circle(**settings):
    """Full steps raise both the objective and the violation, however near the solution: the Maratos effect."""
    objective = lambda x: 2 * (x @ x - 1) - x[0], lambda x: 4 * x - [1, 0], lambda x: 4 * np.eye(2)
    circle = lambda x: [x @ x], lambda x: 2 * x, lambda x: 2 * np.eye(2)
    return problems.task(Dense(2, *objective, 1, *circle), [np.cos(0.3), np.sin(0.3)], cl=1, cu=1, **settings)


def bounded_fit(seed, change=0.0):
    """Least squares within bounds, and SciPy's solution of it."""
    rng = np.random.default_rng(seed)
    matrix, data = rng.normal(size=(30, 12)), 3 * rng.normal(size=30) + change * rng.normal(size=30)
    slopes = lambda x: matrix.T @ (matrix @ x - data), lambda x: matrix.T @ matrix
    evaluator = Dense(12, lambda x: np.square(matrix @ x - data).sum() / 2, *slopes)
    expected = optimize.lsq_linear(matrix, data, (-0.4, 0.4), method="bvls", tol=1e-14).x
    return problems.task(evaluator, np.zeros(12), lb=-0.4, ub=0.4), expected


@pytest.mark.ipopt
@pytest.mark.parametrize("make", [hs071, rosenbrock, lambda: rosenbrock(1e9), bowl, on_a_circle])
def test_it_takes_the_steps_that_ipopt_takes(make):
    (ours, iterations), (theirs, expected) = run(make()), run(make(), "ipopt")
    assert ours.status is Status.SOLVED and abs(iterations - expected) <= 1
    assert_allclose(ours.x, theirs.x, atol=1e-7)
    assert_allclose(ours.multipliers, theirs.multipliers, atol=1e-6)


def test_corrections_keep_the_convergence_quadratic_on_a_curved_constraint():
    claim, iterations = run(on_a_circle())
    assert iterations <= 4
    assert_allclose([*claim.x, *claim.multipliers], [1, 0, -1.5], atol=1e-7)


def test_it_goes_downhill_from_near_a_maximum():
    claim, _ = run(separable(np.cos, lambda x: -np.sin(x), lambda x: -np.cos(x), [0.1, -0.2], lb=-4, ub=4))
    assert_allclose(claim.x, [np.pi, -np.pi], atol=1e-7)


def test_dependent_equalities():
    claim, _ = run(nearest([1, 2, 3], [[1, 1, 0], [2, 2, 0], [1, 1, 0]], cl=[1, 2, 1], cu=[1, 2, 1]))
    assert claim.status is Status.SOLVED
    assert_allclose(claim.x, [0, 1, 3], atol=1e-7)


@pytest.mark.parametrize("bound", [0.0, 1e6])
def test_a_bound_with_no_room_inside_it_is_never_passed(bound):
    task = nearest([bound - 1, 2], [[1, 0]], lb=[bound, -INF], cl=bound, cu=bound)
    claim, _ = run(task)
    assert claim.status is Status.SOLVED
    assert_allclose(claim.x, [bound, 2], atol=1e-7, rtol=0)
    assert min(x[0] for x in task.evaluator.points) >= bound


def test_it_gives_up_where_a_restoration_phase_is_needed():
    """No step along the linearised constraints can reach the feasible set from this start."""
    objective = lambda x: x[0], lambda x: [1, 0, 0], lambda x: np.zeros((3, 3))
    rows = lambda x: [x[0] ** 2 - x[1], x[0] - x[2]], lambda x: [[2 * x[0], -1, 0], [1, 0, -1]]
    evaluator = Dense(3, *objective, 2, *rows, lambda x: [np.diag([2.0, 0, 0]), np.zeros((3, 3))])
    claim, iterations = run(problems.task(evaluator, [-2, 3, 1], lb=[-INF, 0, 0], cl=[1, 0.5], cu=[1, 0.5]))
    assert claim.status is Status.FAILED and iterations < 50


def test_the_budget_ends_a_long_solve_unless_its_own_option_lifts_it():
    def crawling(**settings):
        return separable(np.square, lambda x: 2 * x, lambda x: np.full(1, 100.0), [1.0], **settings)

    claim, iterations = run(crawling(max_iter=5000))
    assert (claim.status, iterations) == (Status.FAILED, state.BUDGET) and "budget" in claim.message
    outcome = solvers.solve("nlpbridge", natively(crawling(options={"max_iter": 5000})))
    assert outcome.success and outcome.nit > state.LOG_ROWS
    assert_allclose(outcome.history["fun"], 0.98 ** (2 * np.arange(outcome.nit + 1)))


def test_it_needs_the_exact_hessian():
    without = bowl()
    without.evaluator.has_hessian = False
    for task in (without, bowl(hessian="limited-memory")):
        with pytest.raises(SolverError, match="nlpbridge needs the exact Hessian"):
            solvers.solve("nlpbridge", task)


@pytest.mark.parametrize("options", [{"tol": 0}, {"mu_init": np.nan}, {"max_iter": 1.5}, {"max_iter": True}])
def test_wrong_values_of_options_are_refused(options):
    with pytest.raises(SolverError, match=next(iter(options))):
        solvers.solve("nlpbridge", bowl(options=options))


def test_a_warm_start_finds_which_bounds_have_changed_in_a_few_steps():
    changed = 0
    for seed in range(20):
        (before, old), (task, expected) = bounded_fit(seed), bounded_fit(seed, change=0.5)
        claim, iterations = run(warm(task, run(before)[0]))
        assert claim.status is Status.SOLVED and iterations <= 4
        assert_allclose(claim.x, expected, atol=1e-9)
        assert_allclose(claim.bound_multipliers, -task.evaluator.df(expected), atol=1e-8)
        assert np.abs(task.evaluator.points).max() <= 0.4
        changed += np.any(np.isclose(np.abs(old), 0.4) != np.isclose(np.abs(expected), 0.4))
    assert changed >= 10


def test_a_warm_start_lets_go_of_one_row_and_holds_another():
    limits = {"cl": [0, -1], "cu": [INF, 1]}
    claim, iterations = run(warm(nearest([1, 3], np.eye(2), **limits), run(nearest([-1, 0], np.eye(2), **limits))[0]))
    assert claim.status is Status.SOLVED and iterations <= 2
    assert_allclose([*claim.x, *claim.multipliers], [1, 1, 0, 4], atol=1e-12)


@pytest.mark.parametrize("options", [None, {"mu_init": 0.01}])
def test_a_warm_start_that_is_nonsense_still_leads_to_the_optimum(options):
    for seed in range(20):
        rng, (task, expected) = np.random.default_rng(seed), bounded_fit(seed)
        task = replace(task, settings=replace(task.settings, options=options), x0=rng.normal(size=12))
        claim, iterations = run(replace(task, multipliers=np.zeros(0), bound_multipliers=100 * rng.normal(size=12)))
        assert claim.status is Status.SOLVED
        assert options or iterations <= run(task)[1]
        assert_allclose(claim.x, expected, atol=1e-5)


def test_the_barrier_takes_over_where_full_steps_diverge():
    task = separable(lambda x: np.hypot(1, x), lambda x: x / np.hypot(1, x), lambda x: np.hypot(1, x) ** -3, [3.0])
    claim, _ = run(replace(task, multipliers=np.zeros(0), bound_multipliers=np.zeros(1)))
    assert claim.status is Status.SOLVED and abs(claim.x[0]) < 1e-7


def variants_of_hs071():
    solved, _ = run(hs071())
    cold = [hs071(), hs071(ub=[1, 5, 5, 5]), hs071(ub=INF, lb=[1, -INF, 1, 1]), hs071(cl=[900, 40]), hs071(max_iter=2)]
    return [*cold, *(warm(task, solved) for task in cold), hs071(x0=np.nan)]


def test_a_result_does_not_depend_on_what_the_workspace_solved_before():
    tasks, kept = [*variants_of_hs071(), hs071(cl=[25, 39])], {}
    expected = [run(task) for task in tasks]
    for k in np.random.default_rng(0).integers(len(tasks), size=80):
        (claim, iterations), (alone, count) = run(replace(tasks[k], workspaces=kept)), expected[k]
        assert (claim.status, iterations) == (alone.status, count)
        for name in ("x", "multipliers", "bound_multipliers"):
            assert_array_equal(getattr(claim, name), getattr(alone, name))


def test_clones_solve_alone_on_threads_as_python_would():
    first = InteriorWorkspace.take(hs071())

    def solve_alone(task):
        workspace, evaluator = first.clone(), AsMachineCode(task.evaluator)
        workspace.load(task)
        workspace.state.words[state.MAX_ITER] = task.settings.max_iter or state.BUDGET
        with evaluator.native(True) as functions:
            workspace.bind(functions)
            status = without_gil(iteration.begin)(workspace.address)
            while status == state.PAUSED:
                workspace.state.words[state.WAITING] = 0
                status = without_gil(iteration.advance)(workspace.address)
            return status, workspace

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(solve_alone, variants_of_hs071()))
    for task, (status, workspace) in zip(variants_of_hs071(), found, strict=True):
        claim, iterations = run(task)
        assert (status == state.CONVERGED) == (claim.status is Status.SOLVED)
        assert workspace.state.words[state.ITERATIONS] == iterations
        assert_array_equal(workspace.state.found.x, claim.x)
    assert found[0][1].log[found[0][1].state.words[state.ITERATIONS], state.LOG_FUN] == pytest.approx(17.0140173)
    assert solve_alone(hs071(cl=[25, 39]))[0] == state.NEEDS_ANALYSIS


def test_a_factorisation_that_outgrows_its_memory_changes_nothing(monkeypatch):
    def make():
        rows = np.random.default_rng(0).normal(size=(8, 20))
        return nearest(np.arange(20.0), rows, lb=-3, ub=3, cl=[0] * 4 + [-1] * 4, cu=0)

    (expected, count), task = run(make()), make()
    monkeypatch.setattr(ldl, "SPARE", 0.0)
    claim, iterations = run(task)
    assert task.workspaces[InteriorWorkspace].ldl.system.factors.panels_capacity > 64
    assert (claim.status, iterations) == (Status.SOLVED, count)
    assert_array_equal(claim.x, expected.x)


def test_ctrl_c_is_heard_between_the_iterations_of_a_native_solve(monkeypatch):
    kept, record_log = [], Monitor.record_log

    def interrupted(monitor, *log):
        record_log(monitor, *log)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Monitor, "record_log", interrupted)
    monkeypatch.setattr("nlpbridge.solvers.backends.interior.driver.LONGEST_WAIT", 0.0)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solvers.solve("nlpbridge", natively(rosenbrock(on_interrupt=kept.append)))
    finally:
        signal.signal(signal.SIGINT, before)
    assert (kept[0].status, kept[0].nit) == (Status.STOPPED, 0)


@pytest.mark.parametrize("scales", [{}, {"scale": [1.0, 8.0, 0.25, 2.0]}])
def test_a_compiled_problem_takes_the_same_steps_with_a_callback(scales):
    rows = nb.Constraint(lambda x: torch.stack([x.prod(), x @ x]), [25, 40], [INF, 40])
    problem = nb.Problem(
        lambda x: x[0] * x[3] * x[:3].sum() + x[2], [1.0, 5, 5, 1], lower=1, upper=5, constraints=rows, **scales
    )
    plain, watched = problem.solve("nlpbridge"), problem.solve("nlpbridge", callback=lambda state: None)
    assert len(plain.attempts) == 1
    assert_allclose(plain.raw["x"], problems.HS071_X, atol=1e-6)
    assert_array_equal(plain.history["fun"], watched.history["fun"])


def test_a_problem_with_a_stage():
    rng = np.random.default_rng(0)
    matrix = torch.tensor(rng.normal(size=(600, 300)) / 20)
    data = torch.tanh(matrix @ (true := torch.tensor(rng.uniform(-1, 1, 300))))
    result = nb.Problem(lambda x: (torch.tanh(matrix @ x) - data).square().sum(), np.zeros(300)).solve("nlpbridge")
    assert result.success and len(result.attempts) == 1
    assert_allclose(result.x, true, atol=1e-7)
