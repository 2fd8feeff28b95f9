"""Uno's own traps."""

import ctypes
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from nlpbridge.errors import SolverError
from nlpbridge.solvers.task.types import Scales
from tests.solvers import problems
from tests.solvers.conftest import UNO, over
from tests.solvers.problems import INF, hs071, nearest, rosenbrock

both = over(UNO)


@both
def test_options_of_any_fitting_type(solve):
    given = {"primal_tolerance": np.float32(0.5), "TR_radius": 3, "max_iterations": 40.0, "print_solution": np.False_}
    outcome = solve(hs071(options=given, max_iter=50))
    passed = [outcome.raw["options"][name] for name in given]
    assert outcome.success and passed == [0.5, 3, 40, False]
    assert [type(value) for value in passed] == [float, float, int, bool]


@both
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_iterations", 2.5),
        ("max_iterations", -1),
        ("dual_tolerance", np.nan),
        ("print_solution", "no"),
        ("logger", 3),
        ("logger", "LOUD"),
        ("preset", "fast"),
        ("globalization_mechanism", "luck"),
        (3, 3),
    ],
)
def test_a_bad_option_is_named(solve, name, value, capfd):
    with pytest.raises(SolverError, match=str(name)):
        solve(hs071(options={name: value}))
    assert capfd.readouterr() == ("", "")


@both
def test_the_hessian_option_wins_over_the_argument(solve):
    task = hs071(options={"hessian_model": "LBFGS"})
    assert solve(task).success and not task.evaluator.calls["hessianstructure"]
    assert solve(hs071(hessian="limited-memory", options={"hessian_model": "exact"})).timings["hessian"].calls


@both
def test_limits_that_leave_no_interior(solve):
    by_rows = solve(nearest([1, 2], [[1, 1], [1, 1]], cl=[1, -INF], cu=[INF, 1]))
    task = nearest([1, 2], [[1, 0]], cl=0, cu=0, lb=0, x0=[1, 1])
    by_a_bound = solve(task)
    assert by_rows.success and by_a_bound.success and np.min(task.evaluator.points) >= 0
    assert_allclose([by_rows.x, by_a_bound.x], [[0, 1], [0, 2]], atol=1e-6)


@both
def test_its_report_is_in_the_users_units_and_can_be_pickled(solve):
    scales = Scales(variables=np.array([0.5, 2, 4, 8]), rows=np.array([16.0, 64]), objective=32.0)
    raw = pickle.loads(pickle.dumps(solve(replace(hs071(), scales=scales)).raw))
    assert (raw["optimization_status"], raw["solution_objective"]) == ("SUCCESS", pytest.approx(problems.HS071_FUN))
    assert_allclose(raw["primal_solution"], problems.HS071_X, atol=1e-5)
    assert_allclose(raw["constraint_dual_solution"], problems.HS071_MULTIPLIERS, atol=1e-5)
    assert_allclose(raw["lower_bound_dual_solution"], problems.HS071_BOUND_MULTIPLIERS, atol=1e-5)


@pytest.mark.uno
@pytest.mark.parametrize("name", UNO)
@pytest.mark.parametrize("hessian", ["exact", "gauss-newton"])
def test_a_constrained_fit(name, hessian):
    times = torch.linspace(0, 2, 9, dtype=torch.float64)
    fit = nb.LeastSquares(
        lambda x: x[0] * torch.exp(-x[1] * times) - 3 * torch.exp(-0.5 * times),
        [1.0, 1.0],
        constraints=nb.Constraint(lambda x: x[0] * x[1], equals=1.5),
    )
    result = fit.solve(name, hessian=hessian)
    assert result.success
    assert_allclose(result.x, [3, 0.5], atol=1e-6)


@both
def test_ctrl_c_is_pythons_during_and_after_solves_that_overlap(solve):
    get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    usual, seen = get_handler(signal.SIGINT), set()
    first_is_inside, second_is_inside = threading.Event(), threading.Event()

    def meet(arrived, wait):
        def callback(state):
            seen.add(get_handler(signal.SIGINT) if state.iteration else usual)
            if state.iteration == 1:
                arrived.set()
                wait(10)

        return solve(rosenbrock(callback=callback)).success

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(meet, first_is_inside, second_is_inside.wait)
        first_is_inside.wait(10)
        assert meet(second_is_inside, first.result) and first.result()
    assert seen | {get_handler(signal.SIGINT)} == {usual}


# Silencing lasts, so this needs a new process. Goddard's rocket outgrows the QP solver's workspace, which it reports.
CHATTY = """
import sys
import torch
import nlpbridge as nb
from nlpbridge.solvers.backends.uno import driver

def defects(v):
    drag = 310 * v["v"] ** 2 * torch.exp(-500 * (v["h"] - 1))
    rates = {"h": v["v"], "v": (v["thrust"] - drag) / v["m"] - v["h"] ** -2, "m": -2 * v["thrust"]}
    steps = [v[name].diff() - v["time"] / 100 * (rate[1:] + rate[:-1]) for name, rate in rates.items()]
    return [*steps, v["h"][0] - 1, v["v"][0], v["m"][0] - 1, v["m"][-1] - 0.6]

k = torch.linspace(0, 1, 51)
problem = nb.Problem(
    lambda v: -v["h"][-1],
    {"h": 1 + 0 * k, "v": k * (1 - k), "m": 1 - 0.4 * k, "thrust": 1.75 + 0 * k, "time": 1.0},
    lower={"h": 1, "v": 0, "m": 0.6, "thrust": 0, "time": 0},
    upper={"m": 1, "thrust": 3.5},
    constraints=nb.Constraint(defects, equals=0),
)
silence, driver.silence_fortran = driver.silence_fortran, lambda: None
problem.solve("uno-sqp")
print("silenced", file=sys.stderr, flush=True)
driver.silence_fortran = silence
print(problem.solve("uno-sqp").success)
"""


@pytest.mark.uno
def test_its_fortran_prints_nothing(pytestconfig):
    run = subprocess.run([sys.executable, "-c", CHATTY], capture_output=True, text=True, cwd=pytestconfig.rootpath)
    before, _, after = run.stderr.partition("silenced\n")
    assert "insufficient space" in before, "the problem no longer makes it print"
    assert (run.stdout, after) == ("True\n", "")
