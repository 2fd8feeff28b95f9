"""A sampler's step, one gradient and one Hessian of a 4-8-3 classifier, stays as quick and as small as it began."""

from __future__ import annotations

import copy
import warnings

import numpy as np
import torch
from torch.nn import functional

import nlpbridge as nb
from benchmarks.measure import Scoreboard, in_fresh_process, resident_bytes, side_by_side, timed
from benchmarks.networks import mlp

STEPS = 10_000
LEAST_SPEEDUP = {"compiled": 10, "eager": 3}
NET = mlp(4, 8, 3)
INPUTS, LABELS = torch.randn(150, 4, dtype=torch.float64), torch.randint(3, (150,))


def loss(net: torch.nn.Module) -> torch.Tensor:
    return functional.cross_entropy(net(INPUTS), LABELS)


def step_by_hand(net: torch.nn.Module) -> torch.Tensor:
    """The Hessian row by row. Zeroing .grad in place clears its values but keeps its graph, so graphs pile up."""
    weights = list(net.parameters())
    for weight in weights:
        if weight.grad is not None:
            weight.grad.zero_()
    with warnings.catch_warnings(action="ignore"):
        loss(net).backward(create_graph=True)
    gradient = torch.cat([weight.grad.reshape(-1) for weight in weights])
    rows = (torch.autograd.grad(entry, weights, retain_graph=True) for entry in gradient)
    return torch.stack([torch.cat([part.reshape(-1) for part in row]) for row in rows])


def first_step_by_hand(net: torch.nn.Module) -> torch.Tensor:
    net.zero_grad(set_to_none=True)
    return step_by_hand(net)


def run(engine: str) -> Scoreboard:
    board, problem, rng = Scoreboard(), nb.Problem(loss, NET, engine=engine), np.random.default_rng(0)
    centre, net = problem.x0, copy.deepcopy(NET)
    np.testing.assert_allclose(problem.hessian_matrix(centre).toarray(), first_step_by_hand(net), atol=1e-12)

    def step(_: int) -> None:
        x = centre + 0.1 * rng.normal(size=problem.n)
        problem.gradient(x)
        problem.hessian_matrix(x).toarray()

    ours, by_hand = side_by_side(step, lambda _: first_step_by_hand(net))
    print(f"  {engine}: {ours * 1e3:.3g} ms a step; the first step by hand {by_hand * 1e3:.3g} ms")
    board.at_least(f"{engine}, speed against the first step by hand", by_hand / ours, LEAST_SPEEDUP[engine])

    medians, memory = [], []
    for _ in range(10):
        medians.append(np.median([timed(step, count)[0] for count in range(STEPS // 10)]))
        memory.append(resident_bytes())
    board.at_most(f"{engine}, median step in the last tenth against the second", medians[-1] / medians[1], 1.1)
    board.at_most(f"{engine}, memory growth after the first tenth", 100 * (memory[-1] / memory[0] - 1), 1, "%")
    return board


def main() -> None:
    print(f"{STEPS:,} gradients and Hessians of a 4-8-3 classifier on 150 samples")
    net = copy.deepcopy(NET)
    first_step_by_hand(copy.deepcopy(NET))
    seconds = [timed(step_by_hand, net)[0] for _ in range(20)]
    print(f"  by hand: step 1 takes {seconds[0] * 1e3:.3g} ms, and step 20 {seconds[-1] * 1e3:.3g} ms", flush=True)
    board = Scoreboard()
    for engine in LEAST_SPEEDUP:
        board.missed += in_fresh_process(run, engine).missed
    board.finish()


if __name__ == "__main__":
    main()
