"""Costs that must not grow with use. These tests count graphs and passes; the benchmarks time them."""

import gc
import weakref

import numpy as np
import pytest
import torch
from llvmlite.binding.ffi import ObjectRef
from torch import nn

import nlpbridge as nb
from tests.counting import count_backward_passes, saved_tensors

both_engines = pytest.mark.parametrize("engine", ["compiled", "eager"])
MULTIPLIERS = np.array([0.5, -1.0])


def hs071(engine, seen=lambda name: None):
    return nb.Problem(
        lambda x: seen("objective") or x[0] * x[3] * x[:3].sum() + x[2],
        x0=[1, 5, 5, 1],
        lower=1,
        upper=5,
        constraints={
            "product": nb.Constraint(lambda x: seen("product") or x.prod(), lower=25),
            "sphere": nb.Constraint(lambda x: seen("sphere") or x.square().sum(), equals=40),
        },
        engine=engine,
    )


def classifier(engine):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).double()
    inputs, labels = torch.randn(150, 4, dtype=torch.float64), torch.randint(3, (150,))
    return nb.Problem(lambda net: nn.functional.cross_entropy(net(inputs), labels), net, engine=engine), net


def one_round(problem, x):
    return [
        problem.constraints(x),
        problem.objective(x),
        problem.gradient(x),
        problem.jacobian(x),
        problem.hessian(x, MULTIPLIERS[: problem.m], 1.0),
    ]


def alive(kind):
    while gc.collect():  # a finalizer may let go of more
        pass
    return sum(issubclass(type(thing), kind) for thing in gc.get_objects())


@both_engines
def test_repeated_hessians_keep_no_more_than_the_first(engine, monkeypatch):
    problem, net = classifier(engine)
    one_round(problem, problem.x0)
    passes, costs = count_backward_passes(monkeypatch), set()
    with saved_tensors() as saved:
        for step in range(1, 21):
            passes.clear()
            saved.total = 0
            one_round(problem, problem.x0 + 0.01 * step)
            costs.add((saved.alive(), saved.bytes_alive(), saved.total, len(passes)))
    assert len(costs) == 1
    assert len(passes) < problem.n / 4, "the Hessian should not be built row by row"
    assert all(weight.grad is None for weight in net.parameters())


@both_engines
def test_evaluations_leave_no_tensors_behind(engine):
    problem, counts = hs071(engine), []
    for batch in range(2):
        for step in range(30):
            one_round(problem, problem.x0 + batch + 0.01 * step)
        counts.append(alive(torch.Tensor))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("solver", [pytest.param("ipopt", marks=pytest.mark.ipopt), "SLSQP"])
def test_a_compiled_solve_runs_no_backward_pass(solver, monkeypatch):
    passes = count_backward_passes(monkeypatch)
    assert hs071("compiled").solve(solver).success
    assert len(passes) == 0
    assert hs071("eager").solve(solver).success
    assert len(passes) > 0


def test_timings_keep_set_up_apart_from_the_callbacks():
    timings = hs071("compiled").solve("SLSQP").timings
    assert {"setup", "solver", "objective", "gradient", "constraints", "jacobian"} <= set(timings)
    assert timings["setup"].seconds > 0 and timings["gradient"].calls > 1


@pytest.mark.parametrize(("engine", "per_point"), [("compiled", 0), ("eager", 1)])
def test_forward_passes_per_point(engine, per_point):
    calls = []
    problem = hs071(engine, calls.append)
    one_round(problem, problem.x0)
    calls.clear()
    for step in range(1, 6):
        one_round(problem, problem.x0 + 0.01 * step)
    assert [calls.count(name) for name in ("objective", "product", "sphere")] == [5 * per_point] * 3


@both_engines
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_values_alone_keep_no_graph(engine, mode):
    problem = classifier(engine)[0]
    with saved_tensors() as saved, mode():
        for step in range(1, 11):
            assert isinstance(problem.objective(problem.x0 + 0.01 * step), float)
            assert saved.alive() == 0


@both_engines
def test_nothing_that_is_returned_holds_a_graph(engine):
    with saved_tensors() as saved:
        problem = hs071(engine)
        returned = one_round(problem, problem.x0)
        result = problem.solve("SLSQP")
        assert all(isinstance(value, float | np.ndarray) for value in returned)
        tensors = [result.x, result.bound_multipliers, *result.constraints.values(), *result.multipliers.values()]
        assert not any(tensor.requires_grad for tensor in tensors)
        del problem
        gc.collect()
        assert saved.alive() == 0


@both_engines
def test_a_deleted_problem_frees_its_closures_and_native_code(engine):
    def build():
        data = torch.rand(4, dtype=torch.float64)
        problem = nb.Problem(lambda x: (x * data).sin().sum() * data[0].item(), data, engine=engine)
        one_round(problem, problem.x0)
        return problem, weakref.ref(data)

    build()
    before = alive(ObjectRef)
    problem, data = build()
    assert (alive(ObjectRef) > before) == (engine == "compiled")
    del problem
    assert alive(ObjectRef) == before
    assert data() is None
