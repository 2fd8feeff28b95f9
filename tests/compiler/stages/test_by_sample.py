"""The Jacobian of a batch's results by shared weights, against autograd."""

import logging

import pytest
import torch
from torch.nn import functional

from nlpbridge.compiler.stages.dense import forward_mode
from tests.compiler.checks import assert_matches_autograd, problem_of, random, taking

POINTS = random(60, 2, seed=3)


def network(w, x):
    hidden = functional.linear(x, w[:12].view(6, 2), w[12:18]).tanh()
    return functional.linear(hidden, w[18:54].view(6, 6)).sin() @ w[54:66].view(6, 2) + w[66:]


def laplacian(w):
    x = POINTS.clone().requires_grad_()
    (slope,) = torch.autograd.grad(network(w, x)[:, 0].sum(), x, create_graph=True)
    return sum(torch.autograd.grad(slope[:, k].sum(), x, create_graph=True)[0][:, k] for k in range(2))


SEPARATE = {
    "two results of each sample": lambda w: network(w, POINTS),
    "weights on the left": lambda w: w[60:66] @ (w[18:54].view(6, 6) @ (w[:12].view(6, 2) @ POINTS.T).tanh()).sin(),
    "weights made of weights": lambda w: network(w.exp() / w.square().sum() + w.flip(0), POINTS)[:, 1] * w[0],
    "a product of weights": lambda w: network(w, POINTS @ (w[:12].view(2, 6) @ w[12:24].view(6, 2))),
    "tokens": lambda w: network(w, torch.stack([POINTS, POINTS.cos(), -POINTS], 1)).square().sum((1, 2)),
    "picked samples": lambda w: network(w, POINTS)[torch.arange(59, 4, -1), 0],
    "two batches": lambda w: torch.cat([laplacian(w), network(w, POINTS[:9] * 2)[:, 1]]),
    "a Laplacian": laplacian,
    "hessian": lambda w: torch.vmap(torch.func.hessian(lambda x: network(w, x)[0]))(POINTS).diagonal(0, 1, 2).sum(1),
}
MIXED = {
    "a mean over the batch": lambda w: (y := network(w, POINTS)[:, 0]) * y.mean(),
    "neighbours": lambda w: network(w, POINTS)[:, 0].diff(),
    "a running sum": lambda w: network(w, POINTS)[:, 0].cumsum(0),
}


@pytest.mark.parametrize("name", [*SEPARATE, *MIXED])
def test_samples_take_one_pass_unless_they_mix(name, monkeypatch, caplog):
    monkeypatch.setattr(forward_mode, "FEW_TANGENTS", 0)
    rows, weights = (SEPARATE | MIXED)[name], random(68) / 2
    with taking("device"), caplog.at_level(logging.DEBUG, "nlpbridge"):
        assert_matches_autograd(problem_of(rows, weights + 0.1, engine="compiled"), rows, weights)
    assert ("by sample" in caplog.text) == (name in SEPARATE)
