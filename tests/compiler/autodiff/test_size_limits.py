"""A derivative that would not fit is refused before it is built."""

import psutil
import pytest
import torch

import nlpbridge as nb
from nlpbridge.compiler.autodiff import sparse_chain, triplets


def test_the_limit_is_the_cost_of_building_against_the_memory_at_hand(monkeypatch):
    problem = nb.Problem(lambda x: x.logsumexp(0), torch.zeros(1500))
    monkeypatch.setattr(triplets, "memory_at_hand", lambda: 150_000_000)
    with pytest.raises(nb.ModelError, match=r"0\.2 GB to build.*only 0\.1 GB.*limited-memory"):
        problem.hessianstructure()
    monkeypatch.setattr(triplets, "memory_at_hand", lambda: 300_000_000)
    assert len(problem.hessianstructure()[0]) == 1500 * 1501 // 2


def test_a_limit_on_the_address_space_counts(monkeypatch):
    if not hasattr(psutil, "RLIMIT_AS"):
        pytest.skip("this system has no such limit")
    cap = psutil.Process().memory_info().vms + 50_000_000
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: (cap, cap))
    assert 0 < triplets.memory_at_hand() < 100_000_000


def test_a_containers_limit_counts(monkeypatch, tmp_path):
    monkeypatch.setattr(triplets, "CONTAINER_LIMITS", [tmp_path / "missing", tmp_path / "limit"])
    (tmp_path / "limit").write_text("max\n")
    assert triplets.memory_at_hand() > 100_000_000
    (tmp_path / "limit").write_text(f"{psutil.Process().memory_info().rss + 50_000_000}\n")
    assert 0 < triplets.memory_at_hand() < 100_000_000


@pytest.mark.parametrize("is_dense", [True, False])
def test_a_dense_matrix_is_refused_from_a_forecast_and_a_sparse_one_is_not(is_dense, monkeypatch):
    monkeypatch.setattr(sparse_chain, "FORECAST_AFTER", 0)
    monkeypatch.setattr(triplets, "SURELY_AT_HAND", 0)
    monkeypatch.setattr(triplets, "memory_at_hand", lambda: 20_000_000)
    forecasts, forecast = [], sparse_chain._forecast
    monkeypatch.setattr(sparse_chain, "_forecast", lambda *args: forecasts.append(forecast(*args)) or forecasts[-1])
    problem = nb.Problem(lambda x: x.view(-1, 600 if is_dense else 200).cumprod(1).sum(), torch.ones(600))
    if is_dense:
        with pytest.raises(nb.ModelError, match="about 157,... entries"):
            problem.hessianstructure()
    else:
        assert 0.8 < len(problem.hessianstructure()[0]) / (forecasts[0] / 2) < 1.2
