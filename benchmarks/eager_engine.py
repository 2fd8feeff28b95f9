"""A value and a gradient on the eager engine, against the same in plain float64 autograd."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

import nlpbridge as nb
from benchmarks.measure import Scoreboard
from benchmarks.networks import mlp

POINTS = 200
Cost = Callable[[Tensor], Tensor]


def pendulum(forces: Tensor, saturates: bool = False) -> Tensor:
    state, cost = forces.new_zeros(2), forces.new_zeros(())
    for force in forces:
        if saturates and force > 0.9:
            force = 0.9 + 0.1 * (force - 0.9)
        state = state + 0.05 * torch.stack([state[1], force - state[0].sin() - 0.1 * state[1] * state[1].abs()])
        cost = cost + (state - 1).square().sum()
    return cost


def contacts(heights: Tensor) -> Tensor:
    cost = heights.new_zeros(())
    for level in np.linspace(0.1, 0.9, 60).tolist():
        cost = cost + ((level - heights[heights < level]) ** 3).sum()
    return cost


def rollout(net: nn.Module, steps: int) -> tuple[Cost, Cost]:
    """With float32 weights for us, and frozen float64 ones for autograd."""

    def cost_with(net: nn.Module) -> Cost:
        def cost(x: Tensor) -> Tensor:
            for _ in range(steps):
                x = x + 0.1 * net(x)
            return x.square().sum()

        return cost

    return cost_with(copy.deepcopy(net).float()), cost_with(net.requires_grad_(False))


def ratio(ours: Cost, plain: Cost, shape: tuple[int, ...]) -> tuple[float, float]:
    """Our median CPU time over autograd's, and autograd's in seconds. They take turns, at fresh points."""
    rng = np.random.default_rng(0)
    problem = nb.Problem(ours, rng.uniform(size=shape), engine="eager")

    def eagerly(x: np.ndarray) -> tuple[float, np.ndarray]:
        return problem.objective(x), problem.gradient(x)

    def by_hand(x: np.ndarray) -> tuple[float, np.ndarray]:
        leaf = torch.from_numpy(x).reshape(shape).requires_grad_()
        value = plain(leaf)
        return value.item(), torch.autograd.grad(value, leaf)[0].reshape(-1).numpy()

    np.testing.assert_allclose(eagerly(problem.x0)[1], by_hand(problem.x0)[1], rtol=1e-4, atol=1e-6)
    seconds = np.empty((POINTS, 2))
    for turn, x in enumerate(rng.uniform(size=(POINTS, problem.n))):
        for side, run in enumerate((eagerly, by_hand)):
            start = time.process_time()
            run(x)
            seconds[turn, side] = time.process_time() - start
    own, theirs = np.median(seconds, 0)
    return own / theirs, theirs


def main() -> None:
    print("A value and a gradient on the eager engine, against plain autograd")
    torch.set_num_threads(1)
    cases: dict[str, tuple[Cost, Cost, tuple[int, ...]]] = {
        "a loop of small operations": (pendulum, pendulum, (50,)),
        "a loop over masks": (contacts, contacts, (100,)),
        "a wide float32 network": (*rollout(mlp(8, 256, 256, 8), 10), (32, 8)),
        # Every call of these is watched, and is too short to hide that.
        "a loop that branches": (*2 * [lambda forces: pendulum(forces, saturates=True)], (50,)),
        "a narrow float32 network": (*rollout(mlp(4, 32, 32, 4), 50), (5, 4)),
    }
    board = Scoreboard()
    for label, (ours, plain, shape) in cases.items():
        figure, seconds = ratio(ours, plain, shape)
        board.at_most(f"{label}, which takes autograd {1e3 * seconds:.2g} ms", figure, 1.25)
    board.finish()


if __name__ == "__main__":
    main()
