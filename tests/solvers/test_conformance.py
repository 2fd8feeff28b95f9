"""What every solver must do alike."""

import gc
import signal
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nlpbridge import solvers
from nlpbridge.errors import HessianUnavailableError, PerformanceWarning, SolverError
from nlpbridge.solvers import Status
from nlpbridge.solvers.monitor.callbacks import Callbacks
from tests.solvers import problems
from tests.solvers.conftest import (
    BOUNDED,
    CONSTRAINED,
    DERIVATIVE_FREE,
    EVERY,
    FOR_LEAST_SQUARES,
    IPOPT_ROUTES,
    OF_NEWTON_TYPE,
    SECOND_ORDER,
    UNO,
    over,
)
from tests.solvers.problems import INF, Dense, bowl, hs071, nearest, rosenbrock, separable, warm

OF_SECOND_ORDER = {"hessian", "hessian_vector", "hessianstructure", "is_quadratic"}


def test_the_suite_covers_every_solver():
    assert {name.split()[0] for name in EVERY} == set(solvers.SOLVERS) - set(FOR_LEAST_SQUARES)


@over(EVERY)
def test_finds_a_minimum_in_silence_and_accounts_for_it(solve, capfd):
    seen = []
    task = bowl(callback=seen.append)
    started = time.perf_counter()
    outcome = solve(task)
    elapsed = time.perf_counter() - started

    assert (outcome.status, outcome.success, outcome.solver) == (Status.SOLVED, True, solve.name)
    assert_allclose(outcome.x, [1, -2, 0.5], rtol=1e-12)  # the certificate stops within 300 ε of the terms
    assert outcome.fun == pytest.approx(3) and outcome.doubt is None
    assert outcome.optimality == pytest.approx(np.abs(task.evaluator.df(outcome.x)).max())
    assert capfd.readouterr() == ("", "")

    assert [state.iteration for state in seen] == list(range(outcome.nit + 1))
    assert_array_equal(seen[0].x, task.x0)
    assert_allclose(seen[-1].x, outcome.x, atol=1e-5)  # the final Newton steps are no iterations
    assert_allclose(outcome.history["fun"], [task.evaluator.f(state.x) for state in seen])
    assert_array_equal(outcome.history["fun"], [state.fun for state in seen])
    assert {len(column) for column in outcome.history.values()} == {len(seen)}

    timings = outcome.timings
    assert 1 <= task.evaluator.calls["objective"] - timings["objective"].calls <= 5  # the verdict's are booked apart
    assert timings["callback"].calls == len(seen)
    assert timings["solver"].seconds > 0 and timings["setup"].seconds > 0
    assert sum(timing.seconds for timing in timings.values()) <= elapsed

    used = {name for name, calls in task.evaluator.calls.items() if calls}
    assert "jacobianstructure" not in used
    assert (timings["hessian"].calls > 0) == (solve.name in SECOND_ORDER)
    assert (timings["gradient"].calls == 0) == (solve.name in DERIVATIVE_FREE)


@over(EVERY, without=["COBYLA"])
@pytest.mark.parametrize("scale", [1, 1e9])
def test_rosenbrock_at_any_scale(solve, scale):
    outcome = solve(rosenbrock(scale))
    assert outcome.success
    assert_allclose(outcome.x, [1, 1], atol=1e-4)


@over(BOUNDED)
def test_active_bounds_and_fixed_variables_get_multipliers(solve):
    outcome = solve(nearest([1, 2, 3, 4], lb=[2, -1e20, 5, -INF], ub=[INF, 1, 5, 1e19], x0=[4, 0, 0, 1]))
    assert outcome.status is Status.SOLVED
    assert_allclose(outcome.x, [2, 1, 5, 4], atol=1e-5)
    assert_allclose(outcome.bound_multipliers, [-2, 2, -4, 0], atol=1e-4)
    assert outcome.x[0] >= 2 and outcome.x[1] <= 1 and outcome.x[2] == 5


@over(CONSTRAINED)
@pytest.mark.parametrize("upper", [5, [1, 5, 5, 5]], ids=["free", "one fixed"])
def test_hs071(solve, upper):
    task = hs071(ub=upper)
    outcome = solve(task)
    assert outcome.status is Status.SOLVED
    assert outcome.fun == pytest.approx(problems.HS071_FUN)
    assert_allclose(outcome.x, problems.HS071_X, atol=2e-4)
    assert_allclose(outcome.multipliers, problems.HS071_MULTIPLIERS, atol=1e-3)
    assert_allclose(outcome.bound_multipliers, problems.HS071_BOUND_MULTIPLIERS, atol=1e-3)
    assert_allclose(outcome.constraints, task.evaluator.g(outcome.x))
    assert outcome.violation < 1e-6 < outcome.history["violation"][0]


@over(OF_NEWTON_TYPE)
def test_a_warm_start_takes_fewer_iterations_to_the_same_point(solve):
    cold = solve(hs071())
    moved = hs071(cl=[25.25, 40.4], cu=[INF, 40.4])
    for task, expected in ((hs071(), cold), (moved, solve(moved))):
        again = solve(warm(task, cold))
        assert again.status is Status.SOLVED and again.nit < expected.nit
        assert_allclose([*again.x, *again.multipliers], [*expected.x, *expected.multipliers], atol=1e-6)


@over(CONSTRAINED)
def test_multipliers_have_one_sign_for_every_kind_of_row(solve):
    limits = {"cl": [2, -INF, 1, -1, 6, -INF], "cu": [INF, 1, 1, 3, 9, INF]}
    outcome = solve(nearest([1, 2, 3, 4, 5, 6], np.eye(6), **limits))
    assert outcome.status is Status.SOLVED
    assert_allclose(outcome.x, [2, 1, 1, 3, 6, 6], atol=1e-5)
    assert_allclose(outcome.multipliers, [-2, 2, 4, 2, -2, 0], atol=1e-4)


@over(EVERY)
def test_limits_that_limit_nothing_suit_every_solver(solve):
    outcome = solve(nearest([1, 2], [[1, 1]], lb=-1e19, ub=1e20, cu=1e19))
    assert outcome.success
    assert_allclose(outcome.x, [1, 2], atol=1e-5)
    assert_allclose(outcome.multipliers, [0], atol=1e-8)


@over(CONSTRAINED)
def test_a_constraint_with_an_empty_jacobian(solve):
    task = nearest([1, 2], [[0, 0]], cl=-1, cu=1)
    task.evaluator.jacobianstructure = lambda: (np.zeros(0, int), np.zeros(0, int))
    task.evaluator.dg = lambda x: []
    outcome = solve(task)
    assert outcome.success
    assert_allclose(outcome.x, [1, 2], atol=1e-5)


@over(CONSTRAINED)
def test_every_variable_fixed(solve):
    outcome = solve(nearest([1, 1], [[1, 1]], lb=2, ub=2, cu=5))
    assert outcome.success
    assert_array_equal(outcome.x, [2, 2])
    assert_allclose(outcome.bound_multipliers, [-2, -2])
    assert solve(nearest([1, 1], [[1, 1]], lb=2, ub=2, cu=3)).status is Status.INFEASIBLE


@over(CONSTRAINED)
def test_conflicting_constraints(solve):
    options = {"xtol": 1e-3, "barrier_tol": 1.0} if solve.name == "trust-constr" else {}
    outcome = solve(nearest([1, 2], [[1, 1], [1, 1]], cl=[2, -INF], cu=[INF, 1], options=options))
    assert outcome.status is Status.INFEASIBLE and not outcome.success
    assert outcome.violation >= 0.49


@over(EVERY, without=["COBYLA"])
def test_an_unbounded_problem_is_no_success_and_raises_nothing(solve):
    outcome = solve(separable(lambda x: x, np.ones_like, np.zeros_like, [0.7, 0.5], max_iter=40))
    assert not outcome.success
    if solve.name in ("ipopt", "nlpbridge", "TNC"):
        assert outcome.status is Status.DIVERGED


@over(EVERY)
def test_backs_off_from_outside_the_domain(solve):
    task = separable(lambda x: 10 * x - np.log(x), lambda x: 10 - 1 / x, lambda x: x**-2.0, [0.7, 0.5])
    outcome = solve(task)
    assert outcome.success
    assert_allclose(outcome.x, [0.1, 0.1], atol=1e-5)


@over(CONSTRAINED)
def test_backs_off_from_outside_a_constraints_domain(solve):
    objective = (lambda x: 10 * x.sum(), lambda x: [10, 10], lambda x: np.zeros((2, 2)))
    row = (lambda x: [np.log(x).sum()], lambda x: 1 / x, lambda x: np.diag(-(x**-2.0)))
    outcome = solve(problems.task(Dense(2, *objective, 1, *row), [3, 2], cl=-4))
    assert outcome.success
    assert_allclose(outcome.x, np.exp([-2, -2]), atol=1e-4)


@over(CONSTRAINED)
def test_an_objective_that_exists_only_where_the_constraint_holds(solve):
    objective = (
        lambda x: -np.log(1 - x.sum()) - np.log(x).sum(),
        lambda x: 1 / (1 - x.sum()) - 1 / x,
        lambda x: (1 - x.sum()) ** -2 + np.diag(x**-2.0),
    )
    outcome = solve(problems.task(Dense(2, *objective, 1, lambda x: [x.sum()], np.ones_like), [0.1, 0.8], cu=1))
    assert outcome.success
    assert_allclose(outcome.x, [1 / 3, 1 / 3], atol=1e-5)


@over(BOUNDED)
@pytest.mark.parametrize("start", [0.0, -1.0])
def test_a_start_on_or_outside_a_bound_where_the_gradient_is_infinite(solve, start):
    outcome = solve(separable(lambda x: x * np.log(x), lambda x: np.log(x) + 1, np.reciprocal, [start], lb=0))
    assert outcome.success
    assert_allclose(outcome.x, [1 / np.e], atol=1e-5)


@over(BOUNDED)
@pytest.mark.parametrize("power", [0.5, 1.5])
def test_a_minimum_on_the_edge_of_the_domain(solve, power):
    derivatives = (lambda x: power * x ** (power - 1) + 1, lambda x: power * (power - 1) * x ** (power - 2))
    task = separable(lambda x: x**power + x, *derivatives, [1.0], lb=0)
    outcome = solve(task)
    assert outcome.success
    assert 0 <= outcome.x[0] < 1e-6
    if solve.name in ("ipopt", "nlpbridge", *UNO):
        assert min(task.evaluator.points) >= 0


@over(EVERY)
def test_no_value_at_the_start(solve):
    outcome = solve(separable(np.log, np.reciprocal, lambda x: -(x**-2.0), [-1.0]))
    assert outcome.status is Status.EVALUATION_ERROR
    assert "objective at the start" in outcome.message
    assert np.isnan(outcome.fun) and outcome.x == [-1.0]


@over(EVERY, without=DERIVATIVE_FREE)
def test_no_gradient_at_the_start(solve):
    evaluator = Dense(2, lambda x: abs(x[0]) + x[1] ** 2, lambda x: [x[0] / abs(x[0]), 2 * x[1]], lambda x: np.eye(2))
    outcome = solve(problems.task(evaluator, [0, 1]))
    assert outcome.status is Status.EVALUATION_ERROR
    assert "gradient at the start" in outcome.message
    assert outcome.fun == 1
    assert outcome.history["fun"].tolist() == [1] * (outcome.nit + 1)


@over(CONSTRAINED, without=DERIVATIVE_FREE)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_jacobian_that_stops_being_finite(solve, value):
    task = hs071()
    true = task.evaluator.dg
    task.evaluator.dg = lambda x: np.where(task.evaluator.calls["jacobian"] > 3, value, true(x))
    outcome = solve(task)
    assert outcome.status is Status.EVALUATION_ERROR and "jacobian" in outcome.message
    assert outcome.fun == task.evaluator.f(outcome.x)


@over(SECOND_ORDER)
def test_a_hessian_that_is_not_finite(solve):
    task = bowl()
    task.evaluator.d2f = lambda x: np.full((3, 3), np.nan)
    outcome = solve(task)
    assert outcome.status is Status.EVALUATION_ERROR and "hessian" in outcome.message


@over(EVERY, without=DERIVATIVE_FREE)
def test_a_gradient_that_misleads_gives_no_success(solve):
    task = bowl(max_iter=60)
    task.evaluator.df = lambda x: np.ones(3)
    assert not solve(task).success


@over(EVERY)
@pytest.mark.parametrize("limit", [0, np.int64(2)])
def test_max_iter_returns_the_iterate_reached(solve, limit):
    seen = []
    outcome = solve(rosenbrock(max_iter=limit, callback=seen.append))
    assert (outcome.status, outcome.nit, len(seen)) == (Status.ITERATION_LIMIT, limit, limit + 1)
    assert_array_equal(outcome.x, seen[-1].x)
    assert outcome.fun == seen[-1].fun


@over(EVERY, without=DERIVATIVE_FREE)
def test_converging_on_the_last_allowed_iteration_is_a_success(solve):
    assert solve(bowl(max_iter=solve(bowl()).nit)).success


@over(EVERY)
def test_max_time_returns_the_iterate_reached(solve, monkeypatch):
    seen = []
    monkeypatch.setattr("nlpbridge.solvers.monitor.monitor.perf_counter", lambda: float(len(seen)))
    outcome = solve(rosenbrock(max_time=2.5, callback=seen.append))
    assert (outcome.status, outcome.nit) == (Status.TIME_LIMIT, 2)
    assert_array_equal(outcome.x, seen[-1].x)


@over(EVERY)
def test_stop_iteration_stops_and_the_callback_owns_its_point(solve):
    seen = []

    def callback(state):
        seen.append(state.x.copy())
        state.x[:] = np.nan
        if state.iteration == 2:
            raise StopIteration
        return state.iteration == 1  # what SciPy's trust-constr and cyipopt would each take as a wish to stop

    outcome = solve(rosenbrock(callback=callback))
    assert (outcome.status, outcome.nit, outcome.success) == (Status.STOPPED, 2, False)
    assert_array_equal(outcome.x, seen[2])


@over(EVERY)
@pytest.mark.parametrize("kind", [np.linalg.LinAlgError, KeyboardInterrupt, StopIteration])
def test_exceptions_stop_at_once_arrive_unchanged_and_keep_the_last_iterate(solve, kind):
    make = hs071 if solve.name in CONSTRAINED else rosenbrock
    trial = make(max_iter=3)
    solve(trial)
    evaluations = ("objective", "gradient", "constraints", "jacobian", "hessian", "hessian_vector")
    culprits = [name for name in evaluations if trial.evaluator.calls[name] > 2]
    for culprit in culprits + ["callback"] * (kind is not StopIteration):
        error, seen, kept, calls_at_failure = kind("mine"), [], [], []

        def hook(name, culprit=culprit, error=error, seen=seen, calls_at_failure=calls_at_failure):
            calls_at_failure += [name] * bool(calls_at_failure)
            if name == culprit and len(seen) > 1:
                calls_at_failure.append(name)
                raise error

        task = make(
            callback=lambda s, seen=seen, hook=hook: (seen.append(s), hook("callback")), on_interrupt=kept.append
        )
        task.evaluator.hook = hook
        with pytest.raises(kind) as caught:
            solve(task)
        assert caught.value is error and error.__context__ is None
        assert calls_at_failure == [culprit]
        [outcome] = kept
        assert (outcome.status, outcome.nit, outcome.fun) == (Status.STOPPED, seen[-1].iteration, seen[-1].fun)
        assert_array_equal(outcome.x, seen[-1].x)
    assert solve(make(max_iter=3)).status is Status.ITERATION_LIMIT


@over(SECOND_ORDER, without=["nlpbridge", "dogleg", "trust-exact"])
def test_limited_memory_touches_nothing_of_second_order(solve):
    task = (hs071 if solve.name in CONSTRAINED else rosenbrock)(hessian="limited-memory")
    outcome = solve(task)
    assert outcome.success
    assert outcome.fun == pytest.approx(problems.HS071_FUN if solve.name in CONSTRAINED else 0, abs=1e-6)
    assert not OF_SECOND_ORDER & set(task.evaluator.calls)


@over(SECOND_ORDER, without=["nlpbridge", "dogleg", "trust-exact"])
def test_auto_does_without_an_unavailable_hessian_and_says_so(solve):
    automatic, exact = bowl(), bowl(hessian="exact")
    automatic.evaluator.has_hessian = exact.evaluator.has_hessian = False
    with pytest.warns(PerformanceWarning, match="instead of the exact Hessian.*It would not fit"):
        warnings.filterwarnings("ignore", "IPOPT's C interface")
        assert solve(automatic).success
    with pytest.raises(HessianUnavailableError):
        solve(exact)


@over(EVERY)
def test_a_loose_tol_is_respected_by_the_verdict(solve):
    loose, default = solve(bowl(tol=np.float64(1e-2))), solve(bowl())
    assert loose.success and loose.timings["objective"].calls <= default.timings["objective"].calls
    assert_allclose(loose.x, default.x, atol=0.2)


@over(EVERY)
def test_a_misspelt_option_is_refused_before_anything_runs(solve, capfd):
    names = {"ipopt": "max_iter", "nlpbridge": "max_iter", "TNC": "maxfun", **dict.fromkeys(UNO, "max_iterations")}
    right = names.get(solve.name, "maxiter")
    wrong = right[:-2] + right[-1]
    task = bowl(options={wrong: 5})
    with pytest.raises(SolverError, match=f"no option '{wrong}'. Did you mean '{right}'"):
        solve(task)
    with pytest.raises(SolverError, match=f"'{right}'.*'many'"):
        solve(bowl(options={right: "many"}))
    assert not task.evaluator.calls
    assert capfd.readouterr() == ("", "")
    assert solve(rosenbrock(options={right: np.float32(5)})).status is Status.ITERATION_LIMIT


@over([*OF_NEWTON_TYPE, "SLSQP"])
def test_verbose_shows_each_iteration_as_it_happens(solve, capsys):
    shown = []
    outcome = solve(hs071(verbose=True, maximize=True, callback=lambda state: shown.append(capsys.readouterr().out)))
    rows = [text.splitlines()[-1].split() for text in shown]
    assert [int(row[0]) for row in rows] == list(range(outcome.nit + 1))
    assert_allclose([float(row[1]) for row in rows], outcome.history["fun"])
    assert outcome.history["fun"][-1] == pytest.approx(-problems.HS071_FUN) == outcome.fun
    assert capsys.readouterr().out.startswith("SOLVED")


@over([*OF_NEWTON_TYPE, "SLSQP", "L-BFGS-B"])
def test_solves_in_threads_and_inside_each_other(solve):
    filters = list(warnings.filters)

    def solve_with_another_inside(shift):
        inner = []
        task = nearest([shift, 1], lb=0, callback=lambda state: inner.append(solve(nearest([5, shift], lb=0)).x))
        return solve(task).x, inner[-1]

    with ThreadPoolExecutor(4) as pool:
        for shift, (outer, inner) in enumerate(pool.map(solve_with_another_inside, range(1, 5)), start=1):
            assert_allclose([*outer, *inner], [shift, 1, 5, shift], atol=1e-6)
    assert warnings.filters == filters


@over(EVERY)
@pytest.mark.parametrize("settings", [{"max_time": 0}, {"tol": 1e-2}])
def test_nothing_keeps_the_evaluator_alive(solve, settings):
    gc.disable()
    try:
        task = (hs071 if solve.name in CONSTRAINED else bowl)(**settings)
        outcome, evaluator = solve(task), weakref.ref(task.evaluator)
        del task
        assert outcome.x.size and evaluator() is None
    finally:
        gc.enable()


@over(OF_NEWTON_TYPE)
def test_a_linear_program_has_an_empty_hessian(solve):
    task = separable(lambda x: x, np.ones_like, np.zeros_like, [3.0, 4.0], lb=1)
    task.evaluator.hessianstructure = lambda: (np.zeros(0, int), np.zeros(0, int))
    assert_allclose(solve(task).x, [1, 1], atol=1e-7)


@over([*IPOPT_ROUTES, *UNO])
def test_ctrl_c_while_the_solver_itself_is_working(solve, monkeypatch):
    """The handler then runs in the next callback, but outside any call to the user's code."""
    fill, kept = Callbacks.fill, []

    def interrupted_fill(self, name, *arguments):
        if name == "hessian" and self.monitor.recorded == 3:
            signal.raise_signal(signal.SIGINT)
        return fill(self, name, *arguments)

    monkeypatch.setattr(Callbacks, "fill", interrupted_fill)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solve(rosenbrock(on_interrupt=kept.append))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert (kept[0].status, kept[0].nit) == (Status.STOPPED, 2)
