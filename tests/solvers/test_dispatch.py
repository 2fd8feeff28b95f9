"""Choosing a solver, the settings that all share, and threads."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController

from nlpbridge import solvers
from nlpbridge.errors import PerformanceWarning, SolverError
from nlpbridge.solvers.backends.ipopt import library
from nlpbridge.solvers.monitor import threads
from nlpbridge.solvers.strategy import dispatch
from tests.solvers import problems
from tests.solvers.conftest import IPOPT_ROUTES, over
from tests.solvers.problems import bowl, hs071, rosenbrock


@pytest.mark.parametrize(
    ("wrong", "right"), [("ipop", "ipopt"), ("lbfgsb", "L-BFGS-B"), ("trust_constr", "trust-constr")]
)
def test_an_unknown_solver_gets_the_nearest_name(wrong, right):
    with pytest.raises(SolverError, match=f"Unknown solver '{wrong}'. Did you mean '{right}'"):
        solvers.solve(wrong, bowl())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hessian", "lbfgs"),
        ("tol", 0),
        ("tol", np.nan),
        ("tol", "1e-6"),
        ("max_iter", -1),
        ("max_iter", 2.5),
        ("max_iter", True),
        ("max_time", -1),
        ("callback", 3),
        ("options", ["tol"]),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(SolverError, match=f"^{name} must be"):
        solvers.solve("BFGS", bowl(**{name: value}))


NOT_FOR_OURS = {"hessian": "limited-memory"}


def test_without_ipopt_and_uno_a_suitable_method_stands_in(monkeypatch):
    monkeypatch.setattr(library, "search", library.Search)
    monkeypatch.setitem(sys.modules, "unopy", None)
    with pytest.raises(SolverError, match="pip install unopy"):
        solvers.solve("uno", bowl())
    with pytest.raises(SolverError, match="conda-forge cyipopt"):
        solvers.solve("ipopt", bowl())
    for task, largest, method in [
        (bowl(lb=-5, **NOT_FOR_OURS), 500, "L-BFGS-B"),
        (hs071(**NOT_FOR_OURS), 500, "SLSQP"),
        (hs071(**NOT_FOR_OURS), 5, "trust-constr"),
    ]:
        monkeypatch.setattr(dispatch, "LARGEST_FOR_SLSQP", largest)
        with pytest.warns(PerformanceWarning, match=f"{method}.*conda-forge cyipopt") as caught:
            outcome = solvers.solve(None, task)
        assert caught[0].filename == __file__
        assert len(caught) == 1 and outcome.solver == method and outcome.success
    assert_allclose(outcome.x, problems.HS071_X, atol=1e-5)


@pytest.mark.uno
def test_without_ipopt_ours_and_then_uno_stand_in_unless_there_are_options(monkeypatch):
    monkeypatch.setattr(library, "search", library.Search)
    for task, name in [(hs071(), "nlpbridge"), (hs071(**NOT_FOR_OURS), "uno")]:
        outcome = solvers.solve(None, task)
        assert outcome.solver == name and outcome.fun == pytest.approx(problems.HS071_FUN)
    with pytest.warns(PerformanceWarning, match="SLSQP"):
        assert solvers.solve(None, hs071(options={"maxiter": 50})).solver == "SLSQP"
    monkeypatch.setattr(library, "search", lambda: library.Search(faults=("It is broken.",)))
    with pytest.warns(PerformanceWarning, match="so Uno solves.*It is broken"):
        assert solvers.solve(None, hs071(**NOT_FOR_OURS)).success


def test_verbose_thins_out_a_long_run_but_shows_its_end(capsys):
    outcome = solvers.solve("nelder-mead", rosenbrock(verbose=True))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < outcome.nit and int(lines[-2].split()[0]) == outcome.nit


@over([*IPOPT_ROUTES, "L-BFGS-B"])
def test_the_solver_has_one_thread_and_the_users_code_keeps_its_own(solve, monkeypatch):
    solve(bowl())  # loads the solver's libraries
    pools = ThreadpoolController()
    pools.lib_controllers = threads._libraries("ipopt" if solve.name == "ipopt" else "scipy")
    in_solver, in_function = set(), set()

    def count():
        return max(pool.get_num_threads() for pool in pools.lib_controllers)

    def call(self, timing, *arguments, call=threads.Threads.call):
        if timing.calls > 2:  # past the checks of the start, which come before the solver
            in_solver.add(count())
        return call(self, timing, *arguments)

    for name in threads.USER_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "TOO_SHORT_TO_SHARE", 0.0)
    monkeypatch.setattr(threads.Threads, "call", call)
    task = rosenbrock(max_iter=5)
    task.evaluator.hook = lambda name: in_function.add(count())
    with pools.limit(limits=2):
        before = pools.info()
        solve(task)
        assert (in_solver, in_function) == ({1}, {2})
        with pytest.raises(ZeroDivisionError):
            solve(rosenbrock(callback=lambda state: 1 / (2 - state.iteration)))
        assert pools.info() == before

        in_solver.clear()
        monkeypatch.setenv("OMP_NUM_THREADS", "2")
        solve(task)
        assert in_solver == {2}
