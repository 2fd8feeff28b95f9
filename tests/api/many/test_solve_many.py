"""solve_many, here and on real threads, processes and a Dask cluster."""

import multiprocessing
import os
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import nlpbridge as nb
from nlpbridge.api.many.transport import Shipment

SPAWN = multiprocessing.get_context("spawn")


def scaled_projection():
    """Lambdas, a closure and a module: all that plain pickle refuses or that could go stale."""
    weights = torch.tensor([1.0, 2.0])
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(net.weight)
    problem = nb.Problem(
        lambda x, p: (weights * (x - p["net"].weight[0] * p["target"]).square()).sum(),
        [0.0, 0.0],
        constraints={"cap": nb.Constraint(lambda x, p: x[0], upper=3)},
        params={"target": [0.0, 0.0], "net": net},
    )
    return problem, net


def targets(count):
    return ({"params": {"target": torch.tensor([k + 0.5, -k])}} for k in range(count))


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, mp_context=SPAWN) as pool:
        yield pool


@pytest.fixture(scope="module")
def dask():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**settings) as cluster, distributed.Client(cluster) as client:
        yield client.get_executor()


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(2) as pool:
        yield pool


@pytest.fixture
def executor(request):
    return None if request.param == "serial" else request.getfixturevalue(request.param)


everywhere = pytest.mark.parametrize("executor", ["serial", "threads", "processes", "dask"], indirect=True)
on_workers = pytest.mark.parametrize("executor", ["processes", "dask"], indirect=True)


@everywhere
def test_results_come_in_order_and_are_whole(executor, capsys):
    problem, net = scaled_projection()
    for gain in (1.0, 2.0):
        torch.nn.init.constant_(net.weight, gain)
        results = problem.solve_many(targets(20), executor=executor, solver="SLSQP")
        expected = [[min(gain * (k + 0.5), 3), -gain * k] for k in range(20)]
        assert_allclose([result.x for result in results], expected, atol=1e-5)
    assert all(result.success for result in results)
    assert_allclose(results[-1].covariance(), [[0, 0], [0, 0.25]], atol=1e-12)
    [again] = problem.solve_many([{"warm_start": results[0], "x0": [9.0, 9.0]}], executor=executor, solver="SLSQP")
    assert again.success
    assert problem.solve_many([], executor=executor) == []
    assert capsys.readouterr().out == ""


@everywhere
def test_a_case_that_fails_or_raises_loses_no_other(executor):
    class Picky(Exception):
        def __init__(self, needs, two):
            super().__init__(f"{needs} {two}")

    def explode(state):
        if state.iteration == 1:
            raise Picky("no", "thanks")

    problem, _ = scaled_projection()
    cases = [{}, {"params": {"target": [1.0]}}, {"callback": explode}, {"max_iter": 0}, {"x00": 1}, {}]
    shared = {"solver": "SLSQP", "params": {"target": [1.0, 1.0]}}
    results = problem.solve_many(cases, executor=executor, **shared)
    assert [result.success for result in results] == [True, False, False, False, False, True]
    assert isinstance(results[1].raw, nb.ModelError) and "shape" in results[1].message
    assert results[1].x.isnan().all() and "shape" in results[1].explain() and "FAILED" in repr(results[1])
    assert "Picky: no thanks" in results[2].message and results[2].nit == 1 and results[2].x.isfinite().all()
    assert results[3].status is nb.Status.ITERATION_LIMIT
    assert "x00" in results[4].message


@on_workers
def test_each_worker_compiles_once(executor, tmp_path):
    def note_models(state):
        from nlpbridge.api.many.transport import _compiled

        model = next(reversed(_compiled.values())).model
        mark = vars(model).setdefault("mark", os.urandom(8).hex())
        (tmp_path / f"{os.getpid()} {mark}").touch()

    problem = nb.Problem(lambda x, p: (x - p["target"]).square().sum(), [0.0, 0.0], params={"target": [0.0, 0.0]})
    for value in (1.0, 2.0):
        changed = problem.with_params({"target": [value, value]})
        results = changed.solve_many([{}] * 12, executor=executor, solver="BFGS", callback=note_models)
        assert_allclose([result.x for result in results], value)
    workers = [path.name.split()[0] for path in tmp_path.iterdir()]
    assert 1 <= len(workers) == len(set(workers)) and str(os.getpid()) not in workers


class Counting(Executor):
    """Passes tasks on, and counts those that carry the problem."""

    def __init__(self, pool):
        self._pool, self._max_workers, self.carried = pool, 2, []

    def submit(self, function, *arguments):
        self.carried.append(any(isinstance(argument, Shipment) for argument in arguments))
        return self._pool.submit(function, *arguments)


def test_the_problem_does_not_travel_with_every_chunk(processes):
    problem, counting = scaled_projection()[0], Counting(processes)
    problem.solve_many([{}] * 8, executor=processes, solver="SLSQP")  # both workers are up
    assert all(result.success for result in problem.solve_many(targets(160), executor=counting, solver="SLSQP"))
    assert 2 <= sum(counting.carried) <= len(counting.carried) / 2


@on_workers
def test_equal_cases_are_each_solved(executor, tmp_path):
    def leave_a_mark(state):
        if state.iteration == 0:
            (tmp_path / os.urandom(8).hex()).touch()

    scaled_projection()[0].solve_many([{}] * 40, executor=executor, solver="SLSQP", callback=leave_a_mark)
    assert len(list(tmp_path.iterdir())) == 40


SETTINGS = {"radius": 0.5}


def avoiding(x):
    """It travels by name, and its radius matters only far from the start."""
    return (x - 5).square().sum() + 100 * (SETTINGS["radius"] - (x - 5.1).norm()).relu() ** 2


@on_workers
def test_a_worker_whose_globals_differ_solves_nothing(executor, monkeypatch):
    problem = nb.Problem(avoiding, [0.0])
    assert problem.solve_many([{}], executor=executor, solver="BFGS")[0].success
    monkeypatch.setitem(SETTINGS, "radius", 0.0)
    for result in problem.solve_many([{}] * 20, executor=executor, solver="BFGS"):
        assert not result.success and "On the worker, the objective is not" in result.message


def with_constants(x):
    times = np.linspace(1, 2, 5000) * SETTINGS["radius"]
    return (x - torch.from_numpy(times)).square().sum() + x.sum() * float(times[0]) + (x * times[1]).sum()


def test_a_worker_may_round_constants_differently(monkeypatch):
    problem = nb.Problem(with_constants, [0.0])
    shipment = Shipment.of(problem._instance, problem._model.capture)
    monkeypatch.setitem(SETTINGS, "radius", np.nextafter(0.5, 1))
    shipment.open()
    monkeypatch.setitem(SETTINGS, "radius", 0.5 + 1e-10)
    with pytest.raises(nb.ModelError, match="On the worker"):
        shipment.open()


def test_what_cannot_travel(processes):
    lock = threading.Lock()
    problem, _ = scaled_projection()
    results = problem.solve_many([{"callback": lambda state: lock}, {}], executor=processes, solver="SLSQP")
    assert [result.success for result in results] == [False, True] and "pickle" in results[0].message
    with pytest.raises(nb.ModelError, match="cannot be sent to a worker"):
        nb.Problem(lambda x: (x - lock.locked() * 1.0) ** 2, 1.0).solve_many([{}], executor=processes)


def test_a_worker_that_dies_loses_no_finished_case():
    problem, _ = scaled_projection()
    with ProcessPoolExecutor(1, mp_context=SPAWN) as pool:
        results = problem.solve_many([{}, {"callback": lambda state: os._exit(1)}], executor=pool, solver="SLSQP")
    assert results[0].success and "BrokenProcessPool" in results[1].message


def test_dicts_in_a_case_add_to_the_shared_ones():
    problem, _ = scaled_projection()
    [result] = problem.solve_many([{"params": {"net.weight": [[2.0]]}}], solver="SLSQP", params={"target": [1.0, 1.0]})
    assert_allclose(result.x, [2, 2], atol=1e-6)


def test_progress_when_asked(capsys):
    problem, _ = scaled_projection()
    problem.solve_many([*targets(2), {"max_iter": 0, "x0": 9}], solver="SLSQP", verbose=True)
    lines = capsys.readouterr().out.strip().split("\r")
    assert lines[0].startswith("1/3 cases, 0 failed") and lines[-1].startswith("3/3 cases, 1 failed")


def test_ctrl_c_keeps_the_finished_cases():
    def interrupt(state):
        raise KeyboardInterrupt

    problem, _ = scaled_projection()
    with pytest.raises(KeyboardInterrupt) as caught:
        problem.solve_many([{}, {"callback": interrupt}, {}], solver="SLSQP")
    first, *rest = caught.value.results
    assert first.success and rest == [None, None]


@pytest.mark.parametrize(
    ("cases", "arguments", "message"),
    [
        ({"x0": 1}, {}, "iterable of dicts"),
        ([{}, 3], {}, "case 1"),
        ([{}], {"executor": 4}, "Executor"),
        ([{}], {"max_itr": 4}, "Did you mean 'max_iter'"),
        ([{}], {"solver": "slsq"}, "Did you mean 'SLSQP'"),
        ([{}], {"tol": -1}, "tol must be"),
    ],
)
def test_a_mistake_that_would_fail_every_case_raises(cases, arguments, message):
    with pytest.raises((nb.ModelError, nb.SolverError), match=message):
        scaled_projection()[0].solve_many(cases, **arguments)
