"""solve_many's native loop, against solves one by one and closed forms."""

import gc
import pickle
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nlpbridge as nb
from nlpbridge.api.batch import BatchResult
from nlpbridge.linalg import ldl
from nlpbridge.model.model import Capture
from nlpbridge.solvers.strategy.batch import crew, driver


def ring(**keywords):
    def rows(x, p):
        return [x[0] - x[1], x.square().sum() - p["a"][1] ** 2 / 4, p["a"][1] ** 2 - x.square().sum()]

    sign = -1 if keywords.get("maximize") else 1
    return nb.Problem(
        lambda x, p: sign * ((1 - x[0]) ** 2 + p["a"][0] * (x[1] - x[0] ** 2) ** 2),
        [0.7, 0.3],
        constraints={"ring": nb.Constraint(rows, lower=0)},
        params={"a": [1.0, 1.0]},
        **keywords,
    )


def ring_cases(count):
    return [{"params": {"a": a}} for a in [0.2, 0.5] + np.random.default_rng(0).random((count, 2)) * [1.0, 1.2]]


def were_looped(results):
    return [isinstance(result, BatchResult) for result in results]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_same(found, expected):
    for name in ("fun", "status", "success", "message", "nit", "solver", "violation", "optimality", "attempts"):
        assert getattr(found, name) == getattr(expected, name), name
    for name in ("x", "constraints", "multipliers", "bound_multipliers"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), rtol=0, atol=0)
    assert found.history.keys() == expected.history.keys() and found.raw.keys() == expected.raw.keys()
    for name in found.history.keys() - {"seconds"}:
        assert_array_equal(found.history[name], expected.history[name])
    for name in found.raw:
        assert_array_equal(found.raw[name], expected.raw[name])
    assert {name: each.calls for name, each in found.timings.items()} == {
        name: each.calls for name, each in expected.timings.items()
    }


@pytest.mark.parametrize("maximize", [False, True])
def test_each_result_is_that_of_a_solve_alone(maximize):
    problem = ring(maximize=maximize)
    first = problem.solve("nlpbridge")
    own = [
        {},
        {"x0": [0.9, 0.1]},
        {"upper": [0.45, 9]},
        {"lower": [None, 0.3], "upper": [None, 0.3]},
        {"limits": {"ring": ([0.3, 0, 0], [0.3, None, None])}},
        {"warm_start": first},
        {"tol": 1e-5},
        {"max_iter": 60, "max_time": 1000, "solver": "NLPbridge"},
    ]
    cases = [{"params": {"a": [0.5 + k / 30, 1 + k / 100]}, **own[k % len(own)]} for k in range(24)]
    results = problem.solve_many(cases)
    assert all(were_looped(results))
    for result, case in zip(results, cases, strict=True):
        assert_same(result, problem.solve(**{"solver": "nlpbridge", **case}))
    assert_same(pickle.loads(pickle.dumps(results[2])), results[2])
    assert "SOLVED" in repr(results[0]) and results[0].explain() and results[0].covariance().shape == (2, 2)


def test_neither_neighbours_nor_threads_nor_pauses_change_an_answer(monkeypatch):
    problem, cases = ring(), ring_cases(200)
    with threads(1):
        expected = problem.solve_many(cases)
    monkeypatch.setattr(crew, "FIRST_ROUND", 0.0)
    monkeypatch.setattr(crew, "ROUND", 1e-4)
    monkeypatch.setattr(driver, "LONGEST_WAIT", 0.0)
    with threads(3):
        backwards = problem.solve_many(cases[::-1])[::-1]
    with ThreadPoolExecutor(2) as pool:
        chunked = problem.solve_many(cases, executor=pool)
    assert all(were_looped(backwards + chunked))
    for results in (backwards, chunked):
        for pair in zip(results, expected, strict=True):
            assert_same(*pair)


def test_factors_that_need_more_memory_get_it(monkeypatch):
    def chain():
        return nb.Problem(
            lambda x, p: (x - p["a"]).cosh().sum() + x.sum().square(),
            torch.zeros(30),
            constraints=nb.Constraint(lambda x, p: x[1:10] * x[:9] + x[1:10], equals=0.1),
            params={"a": 0.0},
        )

    cases, grown, grow = [{"params": {"a": a}} for a in (0.1, 0.2, 0.3)], [], ldl.Ldl.grow
    expected = chain().solve_many(cases)
    monkeypatch.setattr(ldl, "SPARE", 0.0)
    monkeypatch.setattr(ldl.Ldl, "grow", lambda self, status: grown.append(status) or grow(self, status))
    results = chain().solve_many(cases)
    assert grown and all(were_looped(results))
    assert_array_equal([result.x for result in results], [result.x for result in expected])


def test_every_doubt_is_left_to_an_ordinary_solve():
    problem = nb.Problem(
        lambda x, p: p["bend"] * x[0] ** 2 + x[0] ** 4 + (x[1] - 1) ** 2,
        [0.0, 0.0],
        upper=[None, 3],
        constraints=nb.Constraint(lambda x, p: x[1] - p["least"], lower=0),
        params={"bend": 1.0, "least": -1.0},
    )
    saddle, infeasible, not_finite = ({"params": each} for each in ({"bend": -2.0}, {"least": 4.0}, {"bend": np.nan}))
    cases = [{}, saddle, infeasible, not_finite, {"max_iter": 1}, {"max_time": 0}, {"x0": [1.0]}, {"params": 3}, {}]
    results = problem.solve_many(cases)
    assert were_looped(results) == [True, *[False] * 7, True]
    assert results[1].fun == pytest.approx(-1) and results[1].attempts[0].solver == "nlpbridge"
    assert [result.status.name for result in results[2:8]] == [
        *("INFEASIBLE", "EVALUATION_ERROR", "ITERATION_LIMIT", "TIME_LIMIT", "FAILED", "FAILED")
    ]


@pytest.mark.parametrize(
    ("made_with", "shared"),
    [
        ({}, {"solver": "SLSQP"}),
        ({}, {"callback": lambda state: None}),
        ({"scale": 2.0}, {}),
        ({"engine": "eager"}, {}),
    ],
)
def test_what_the_loop_cannot_take_is_solved_one_by_one(made_with, shared):
    results = ring(**made_with).solve_many(ring_cases(2), **shared)
    assert not any(were_looped(results))
    assert_allclose([each.x for each in results], [each.x for each in ring().solve_many(ring_cases(2))], atol=1e-6)


def test_params_that_break_an_assumption_or_a_guard():
    def objective(x, p):
        assert x < 5
        return (x - (p["a"] if p["a"] > 0 else -2 * p["a"])) ** 2

    problem = nb.Problem(objective, 0.0, params={"a": 1.0})
    results = problem.solve_many([{"params": {"a": a}} for a in (1.0, -1.0, 3.0, 7.0)], max_iter=40)
    assert_allclose([result.x for result in results[:3]], [1, 2, 3])
    assert were_looped(results) == [True, False, True, False] and not results[3].success


def test_a_batch_rechecks_once_and_notices_a_change():
    runs, target = [], [1.0]
    problem = nb.Problem(lambda x, p: runs.append(1) or (x - target[0] * p["a"]).cosh(), 0.0, params={"a": 1.0})
    cases = [{"params": {"a": k / 20}} for k in range(40)]
    problem.solve_many(cases)
    for recheck, expected in ((True, 2), (False, 0)):  # before the batch, and at its first answer
        runs.clear()
        problem.solve_many(cases, recheck=recheck)
        assert len(runs) == expected
    target[0] = 2.0
    assert_allclose([result.x for result in problem.solve_many(cases)], np.arange(40) / 10, atol=1e-12)


def test_answers_are_dropped_if_the_capture_disagrees_with_the_functions(monkeypatch):
    monkeypatch.setattr(Capture, "disagreement", lambda *arguments: "it differs")
    results = ring().solve_many(ring_cases(2), recheck=False)
    assert all(not result.success and "cannot be trusted" in result.message for result in results)


@pytest.mark.parametrize("seed", range(4))
def test_dense_quadratic_programs_get_the_answers_of_solves_alone(seed):
    rng = np.random.default_rng(seed)
    n, m = 3 + 3 * seed, 4 + 4 * seed
    problem = nb.Problem(
        lambda x, p: (p["root"] @ x).square().sum() / 2 + p["cost"] @ x,
        rng.normal(size=n),
        lower=np.where(np.arange(n) % 2, -0.5, -np.inf),
        upper=np.where(np.arange(n) % 3, 0.5, np.inf),
        constraints=nb.Constraint(lambda x, p: p["rows"] @ x, [0.1] + [-1.0] * (m - 1), [0.1] + [0.7] * (m - 1)),
        params={"root": np.eye(n), "cost": np.zeros(n), "rows": np.ones((m, n))},
    )
    cases = [
        {"params": {"root": rng.normal(size=(n, n)), "cost": 3 * rng.normal(size=n), "rows": rng.normal(size=(m, n))}}
        for _ in range(25)
    ]
    for result, case in zip(problem.solve_many(cases), cases, strict=True):
        alone = problem.solve("nlpbridge", **case)
        assert result.nit == 0 and "active-set" in result.attempts[0].note
        assert_allclose(result.x, alone.x, atol=1e-9)
        assert_allclose(result.multipliers["0"], alone.multipliers["0"], atol=1e-8)


def test_a_quadratic_program_that_is_not_convex_keeps_its_start():
    problem = nb.Problem(lambda x, p: p["a"] * x.square().sum(), [0.5, -0.5], lower=-1, upper=2, params={"a": 1.0})
    concave, convex = problem.solve_many([{"params": {"a": -1.0}}, {}])
    assert_same(concave, problem.solve("nlpbridge", params={"a": -1.0}))
    assert not convex.x.any()


def test_a_kink_is_not_taken_for_a_quadratic_program():
    problem = nb.Problem(lambda x, p: (x - p["a"]) ** 2 - x.abs(), 3.0, params={"a": -2.0})
    assert_same(problem.solve_many([{}])[0], problem.solve("nlpbridge"))


def test_ctrl_c_ends_a_batch_after_its_round_and_keeps_the_finished_cases(monkeypatch):
    problem, cases, run_round, rounds = ring(), ring_cases(3000), crew.Crew._round, []

    def interrupted(self, lanes):
        rounds.append(lanes)
        if len(rounds) == 2:
            signal.raise_signal(signal.SIGINT)
        return run_round(self, lanes)

    with monkeypatch.context() as patch, threads(2), pytest.raises(KeyboardInterrupt) as caught:
        patch.setattr(crew, "ROUND", 0.0)
        patch.setattr(crew.Crew, "_round", interrupted)
        problem.solve_many(cases)
    finished = [k for k, result in enumerate(caught.value.results) if result is not None]
    assert 0 < len(finished) < len(cases)
    assert_same(caught.value.results[finished[-1]], problem.solve_many([cases[finished[-1]]])[0])


def test_nothing_is_kept_from_one_batch_to_the_next():
    problem, cases, held = ring(), ring_cases(200), []
    problem.solve_many(cases)
    tracemalloc.start()
    for _ in range(6):
        problem.solve_many(cases)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[1] < 8000
