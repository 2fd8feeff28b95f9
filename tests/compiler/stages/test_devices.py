"""Functions on a device. Tests that are not marked `cuda` treat the CPU as a remote device."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from nlpbridge.compiler.stages import transfer
from tests.compiler.checks import assert_close, random, taking


def tracking_problem(device="cpu", start_device="cpu", engine="auto"):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
    return nb.Problem(
        lambda v, p: (
            (net(v["u"].to(device)) - p["target"].to(device)).square().sum() + v["u"].square().sum().to(device)
        ),
        {"u": random(5, 3).to(start_device), "slack": torch.zeros(5, device=start_device)},
        constraints={
            "first": nb.Constraint(lambda v, p: net(v["u"].to(device))[:, 0] - v["slack"].to(device), equals=0),
            "size": nb.Constraint(
                lambda v, p: torch.linalg.svdvals(v["u"] + torch.eye(5, 3, device=start_device)), upper=9
            ),
        },
        params={"target": random(5, 2).to(device)},
        engine=engine,
    )


def callbacks(problem):
    lagrange = np.linspace(-1, 1, problem.m)
    return {
        "objective": problem.objective,
        "gradient": problem.gradient,
        "constraints": problem.constraints,
        "jacobian": lambda x: problem.jacobian_matrix(x).toarray(),
        "hessian": lambda x: problem.hessian_matrix(x, lagrange + x[0]).toarray(),
    }


@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_a_point_costs_one_upload_and_a_callback_at_most_one_download(monkeypatch, engine):
    counts = Counter()
    for name in ("to_device", "to_host"):
        original = getattr(transfer, name)
        monkeypatch.setattr(
            transfer, name, lambda *a, name=name, original=original: (counts.update([name]), original(*a))[1]
        )
    with taking("device"):
        problem = tracking_problem(engine=engine)
        calls = callbacks(problem)
        for call in calls.values():
            call(problem.x0)
        for step, order in enumerate([list(calls), list(calls)[::-1]], 1):
            counts.clear()
            for name in order:
                downloads = counts["to_host"]
                calls[name](problem.x0 + 0.1 * step)
                assert counts["to_host"] - downloads <= 1, name
            assert counts["to_device"] == 2  # the point, and the Hessian's multipliers
            assert counts["to_host"] == 4


def test_the_device_route_gives_what_the_cpu_route_gives():
    expected = tracking_problem()
    with taking("device"):
        problem = tracking_problem()
        assert not problem._model.engine.program.element_sets
        for ours, theirs in zip(callbacks(problem).values(), callbacks(expected).values(), strict=True):
            assert_close(ours(problem.x0 + 0.1), theirs(problem.x0 + 0.1))


def test_a_cpu_problem_never_initialises_cuda():
    script = """
import torch, nlpbridge as nb
def refuse(): raise SystemExit("CUDA was initialised")
torch.cuda._lazy_init = refuse
for engine in ("auto", "eager"):
    problem = nb.Problem(lambda x: torch.linalg.eigvalsh(x.diag()).square().sum(), [1, 2], engine=engine)
    assert problem.solve("Newton-CG").success
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["auto", "eager"])
@pytest.mark.parametrize("starts_there", [False, True])
def test_a_model_on_a_gpu_gives_what_it_gives_on_the_cpu(device, starts_there, engine):
    start_device = device if starts_there else "cpu"
    expected, problem = tracking_problem(), tracking_problem(device, start_device, engine)
    for ours, theirs in zip(callbacks(problem).values(), callbacks(expected).values(), strict=True):
        assert_close(ours(problem.x0 + 0.1), theirs(problem.x0 + 0.1))
    result = problem.solve("SLSQP")
    assert result.success
    assert result.x["u"].device.type == start_device


@pytest.mark.cuda
@pytest.mark.parametrize("engine", ["auto", "eager"])
def test_the_device_itself_sees_no_other_transfers(device, engine):
    if device == "cuda":
        pytest.skip("only the fake GPU counts")
    from tests.fake_gpu.device import take_counts

    problem = tracking_problem(device, device, engine)
    for step in range(3):
        take_counts()
        for call in callbacks(problem).values():
            call(problem.x0 + 0.1 * step)
    counts = take_counts()
    assert (counts.uploads, counts.downloads, counts.scalar_reads) == (2, 4, 0)
