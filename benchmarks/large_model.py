"""A network of a million weights costs little more than PyTorch's own forward and backward pass."""

from __future__ import annotations

import warnings

import torch
from torch.nn import functional

import nlpbridge as nb
from benchmarks.measure import MEGABYTE, Scoreboard, peak_bytes, side_by_side, timed
from benchmarks.networks import mlp

BATCH = 256


def main() -> None:
    board = Scoreboard()
    net = mlp(784, 1024, 192, 10)
    inputs, labels = torch.randn(BATCH, 784, dtype=torch.float64), torch.randint(10, (BATCH,))

    def loss(net: torch.nn.Module) -> torch.Tensor:
        return functional.cross_entropy(net(inputs), labels)

    capture, problem = timed(nb.Problem, loss, net)
    x = problem.x0.copy()
    print(f"A network of {problem.n:,} weights on {BATCH} samples", flush=True)

    def ours(_: int) -> None:
        x[0] += 1e-9
        problem.objective(x)
        problem.gradient(x)

    def plain(_: int) -> None:
        net.zero_grad()
        loss(net).backward()

    first, _ = timed(ours, 0)
    our_seconds, plain_seconds = side_by_side(ours, plain)
    print(f"  set-up {capture + first:.2f} s; nlpbridge {our_seconds * 1e3:.1f} ms, plain {plain_seconds * 1e3:.1f} ms")
    board.at_most("objective and gradient against a plain pass", our_seconds / plain_seconds, 1.3)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", nb.PerformanceWarning)
        result = problem.solve("ipopt", max_iter=1)
    is_announced = any("limited-memory" in str(warning.message) for warning in caught)
    outcome = (
        f"{'announced' if is_announced else 'silent'}, {result.nit} iteration, peak {peak_bytes() / MEGABYTE:.0f} MB"
    )
    board.record('hessian="auto"', outcome, "turns to limited memory and says so", is_announced and result.nit == 1)
    board.finish()


if __name__ == "__main__":
    main()
