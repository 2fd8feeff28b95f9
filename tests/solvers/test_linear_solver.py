"""Our factorisation inside IPOPT: when it runs, that it agrees with MUMPS, and that it never displaces the user's."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from nlpbridge.linalg.ldl import Ldl
from nlpbridge.solvers.backends.ipopt import factorisations, library
from tests.api.problems import hs071

pytestmark = pytest.mark.ipopt
OURS, MUMPS = {"linear_solver": "nlpbridge"}, {"linear_solver": "mumps"}


@pytest.fixture(autouse=True)
def needs_the_hook():
    if not library.ma27_hook(library.load()):
        pytest.skip("this IPOPT is older than 3.14")


def pendulum(steps=40, **keywords):
    def motion(v):
        angle, rate = v["state"][:-1].T
        return v["state"][1:] - v["state"][:-1] - 0.1 * torch.stack([rate, v["torque"] - angle.sin()], 1)

    rows = {
        "motion": nb.Constraint(motion, equals=0),
        "start": nb.Constraint(lambda v: v["state"][0], equals=[2, 0]),
        "speed": nb.Constraint(lambda v: v["state"][:, 1] ** 2, upper=1),
    }
    x0 = {"state": torch.zeros(steps + 1, 2), "torque": torch.zeros(steps)}
    return nb.Problem(
        lambda v: v["state"].square().sum() + v["torque"].square().sum(),
        x0,
        lower={"torque": -1},
        upper={"torque": 1},
        constraints=rows,
        **keywords,
    )


@pytest.mark.parametrize("hessian", ["exact", "limited-memory"])
@pytest.mark.parametrize("engine", ["compiled", "eager"])
def test_it_is_the_default_and_takes_the_steps_of_mumps(engine, hessian):
    problem = pendulum(12, engine=engine)
    ours, theirs = problem.solve(hessian=hessian), problem.solve(hessian=hessian, options=MUMPS)
    assert (ours.raw["linear_solver"], theirs.raw["linear_solver"]) == ("nlpbridge", "mumps")
    assert ours.success and "nlpbridge" in ours.explain() and "mumps" in theirs.explain()
    assert_allclose(ours.history["fun"][:8], theirs.history["fun"][:8], rtol=1e-7)
    assert_allclose(problem.pack(ours.x), problem.pack(theirs.x), atol=1e-5)


def test_native_callbacks_give_what_python_ones_do():
    problem = pendulum()
    native, watched = problem.solve(), problem.solve(callback=lambda state: None)
    for name in ("fun", "violation", "barrier"):
        assert_array_equal(native.history[name], watched.history[name])
    for name in ("objective", "gradient", "constraints", "jacobian", "hessian"):
        assert native.timings[name].calls == watched.timings[name].calls > 0
    assert native.timings["hessian"].seconds > 0


def test_the_restoration_phase():
    result = pendulum().solve("ipopt", limits={"start": ([2, 3], [2, 3])}, options=OURS)
    assert result.status is nb.Status.INFEASIBLE


def test_large_fronts_go_to_mumps(monkeypatch):
    monkeypatch.setattr(factorisations, "LARGEST_TYPICAL_FRONT", 1)
    problem = pendulum()
    declined, named = problem.solve(), problem.solve(options=MUMPS)
    assert declined.raw["linear_solver"] == "mumps"
    assert_array_equal(declined.history["fun"], named.history["fun"])
    assert problem.solve(options=OURS).raw["linear_solver"] == "nlpbridge"


def test_without_the_hook(monkeypatch):
    monkeypatch.setattr("nlpbridge.solvers.backends.ipopt.linear_solver.ma27_hook", lambda library: 0)
    assert pendulum().solve().raw["linear_solver"] == "mumps"
    with pytest.raises(nb.SolverError, match="IPOPT 3.14"):
        pendulum().solve(options=OURS)


def test_the_analysis_is_kept_and_changes_no_result(monkeypatch):
    analysed, analyse = [], Ldl.__init__
    monkeypatch.setattr(Ldl, "__init__", lambda *arguments: analysed.append(analyse(*arguments)))
    problem = pendulum()
    first = problem.solve()
    count = len(analysed)
    assert_array_equal(problem.solve().history["fun"], first.history["fun"])
    assert len(analysed) == count > 0
    assert pickle.loads(pickle.dumps(problem)).solve().fun == first.fun


def test_no_memory_for_the_factors_is_an_error(monkeypatch):
    def refuse(self, status):
        raise MemoryError

    monkeypatch.setattr("nlpbridge.linalg.ldl.SPARE", 0.1)
    expected = pendulum().solve(options=MUMPS).fun
    assert pendulum().solve(options=OURS).fun == pytest.approx(expected)  # they grow
    monkeypatch.setattr(Ldl, "grow", refuse)
    with pytest.raises(MemoryError):
        pendulum().solve(options=OURS)


@pytest.mark.cyipopt
def test_plain_cyipopt_never_finds_ours_in_place_of_ma27():
    import cyipopt

    def status_with_ma27(state=None):
        p = small
        plain = cyipopt.Problem(p.n, p.m, p, p.lb, p.ub, p.cl, p.cu)
        for name, value in {"linear_solver": "ma27", "print_level": 0, "sb": "yes"}.items():
            plain.add_option(name, value)
        seen.add(plain.solve(p.x0)[1]["status"])

    small, seen = hs071(), set()
    status_with_ma27()  # -12 where there is no real MA27
    assert pendulum().solve(callback=status_with_ma27).raw["linear_solver"] == "nlpbridge"
    problem = pendulum()
    with ThreadPoolExecutor(1) as pool:
        solves = pool.submit(lambda: [problem.solve(recheck=False).success for _ in range(20)])
        while not solves.done():
            status_with_ma27()
    assert all(solves.result()) and len(seen) == 1


def test_threads_share_a_problem():
    problem = nb.Problem(lambda x, p: (x - p["to"]).cosh().sum(), np.zeros(50), lower=-9, params={"to": 0.0})
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda to: problem.solve(params={"to": to}), np.linspace(-2, 2, 24)))
    assert_allclose([result.x.mean() for result in results], np.linspace(-2, 2, 24), atol=1e-6)


def test_a_linear_program_has_no_hessian_to_call():
    problem = nb.Problem(
        torch.sum, np.full(40, 3.0), lower=1, constraints=nb.Constraint(lambda x: x[0] - x[1], lower=1)
    )
    assert problem.solve().fun == pytest.approx(41)
