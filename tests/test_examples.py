"""Every script in examples/ runs, and does what it says."""

import importlib
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import nlpbridge as nb
from nlpbridge.solvers.backends.ipopt import library

FOLDER = Path(__file__).parent.parent / "examples"


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


def check_demo(_, printed):
    costs = [float(value) for value in re.findall(r"iterations: ([\d.]+)", printed)]
    assert costs == pytest.approx([17.014] * (5 - printed.count("uno          not installed")), 1e-3)
    assert "cost 5.6522e+05 $/h, published 5.6522e+05 $/h" in printed


def check_power_flow(result, _):
    assert result.success and result.fun == pytest.approx(9.7214e4, abs=0.5)


def check_neural_mpc(returned, _):
    states, torques = returned
    assert states[-1].tolist() == pytest.approx([torch.pi, 0], abs=0.15)
    assert torques.abs().max() <= 0.6


def check_monotone_fit(returned, _):
    results, curves = returned
    assert results["monotone"].success
    assert curves["free"].diff(dim=0).min() < -0.01
    assert curves["monotone"].diff(dim=0).min() > -1e-3


def check_adversarial(returned, _):
    result, before, after = returned
    assert result.success and before != after
    assert result.constraints["lead"].min().item() == pytest.approx(0.1, abs=1e-5)


def check_langevin(returned, _):
    curves, accepted = returned
    assert 0.2 < accepted < 0.95
    assert curves[0].std() > 2 * curves[50].std(), "the networks should disagree more away from the data"


def check_optimal_transport(returned, _):
    result, plan = returned
    assert result.success and result.x.norm(dim=1).min().item() == pytest.approx(0.9, abs=1e-5)
    assert plan.sum(1).tolist() == pytest.approx([40 / 5] * 5)


def check_natural_gradient(histories, _):
    assert histories["natural gradient"][-1] < histories["gradient"][-1] / 2


def check_engine_map(returned, _):
    result, alone = returned
    assert result.success and result.fun < 0.995 * alone
    assert result.constraints["ends charged"].item() == pytest.approx(0, abs=1e-3)


def check_portfolio(returned, _):
    result, worst, untraded = returned
    assert result.success and untraded and worst == pytest.approx(0.02, abs=1e-9)


def check_multi_start(best, _):
    assert best.success and best.violation < 1e-6


def check_learn_mpc_cost(weights, _):
    assert weights.tolist() == pytest.approx([4.0, 0.5], rel=1e-2)


def check_maximum_likelihood(returned, _):
    estimates, errors = returned
    assert ((estimates["mean"] - torch.tensor([-2.0, 1.5])).abs() < 3 * errors["mean"]).all()


def check_ode_parameters(returned, _):
    estimates, errors = returned
    for name, truth in {"birth": 1.1, "predation": 0.4, "growth": 0.1, "death": 0.4}.items():
        assert abs(estimates[name] - truth) < 3 * errors[name] < 0.25 * truth


def check_batch_reactor(returned, _):
    shooting, collocation, error = returned
    assert shooting.success and collocation.success
    assert shooting.fun == pytest.approx(collocation.fun, 1e-4) and error < 1e-3
    assert shooting.constraints["temperature"].max().item() == pytest.approx(365, abs=1e-4)


def scripts():
    for path in sorted(FOLDER.glob("*.py")):
        yield pytest.param(path.stem, marks=[] if path.stem in ("langevin", "natural_gradient") else pytest.mark.ipopt)


@pytest.mark.parametrize("name", list(scripts()))
def test_example(name, load, capsys, monkeypatch):
    monkeypatch.setattr(load("demo"), "GRID", "case300_ieee")  # quicker than the demo's own
    returned = load(name).main()
    printed = capsys.readouterr().out
    assert printed.strip()
    assert all(Path(picture).stat().st_size > 1000 for picture in re.findall(r"build/\w+\.png", printed))
    if check := globals().get(f"check_{name}"):
        check(returned, printed)


def test_the_demo_solves_the_grid_with_our_own_iteration_where_there_is_no_ipopt(load, capsys, monkeypatch):
    monkeypatch.setattr(library, "search", library.Search)
    monkeypatch.setattr(load("demo"), "GRID", "case118_ieee")
    load("demo").main()
    printed = capsys.readouterr().out
    assert "SOLVED by nlpbridge" in printed and "cost 9.7214e+04 $/h, published 9.7214e+04 $/h" in printed


def test_the_demo_says_how_to_get_ipopt(load, capsys, monkeypatch):
    demo = load("demo")
    monkeypatch.setattr(library, "search", library.Search)
    monkeypatch.setitem(sys.modules, "unopy", None)
    monkeypatch.setattr(demo, "GRID", "case14_ieee")
    demo.main()
    printed = capsys.readouterr().out
    assert printed.count("17.01") == 4 and "conda-forge cyipopt" in printed


def test_the_sampler_finds_a_linear_models_gaussian_posterior(load):
    langevin = load("langevin")
    torch.manual_seed(0)
    inputs = torch.randn(20, 2) @ torch.tensor([[3.0, 1.0], [0.0, 0.2]]) + 1
    targets = inputs[:, :1] + 0.5 * torch.randn(20, 1)
    design = np.column_stack([inputs.double(), np.ones(20)]) / 0.5
    precision = design.T @ design + np.eye(3)
    mean = np.linalg.solve(precision, design.T @ targets.double().numpy().ravel() / 0.5)

    problem = langevin.posterior(nn.Linear(2, 1), inputs, targets, noise=0.5)
    draws, _ = langevin.sample(problem, mean, 3000, step=1.3, rng=np.random.default_rng(0))
    whitened = (draws - mean) @ np.linalg.cholesky(precision)
    np.testing.assert_allclose(whitened.mean(0), 0, atol=0.12)
    np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.15)


def test_the_sampler_is_right_where_the_curvature_varies(load):
    # The logarithm of a Gamma(5, 1) variable.
    problem = nb.Problem(lambda x: (x.exp() - 5 * x).sum(), [1.5])
    draws, _ = load("langevin").sample(problem, problem.x0, 3000, step=1.2, rng=np.random.default_rng(0))
    assert (np.exp(draws).mean(), np.exp(draws).var()) == pytest.approx((5, 5), rel=0.15)
