"""Log-domain Sinkhorn on 1,000 points: `fixed_point` needs a fraction of the unrolled loop's memory."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

import nlpbridge as nb
from benchmarks.measure import MEGABYTE, Scoreboard, in_fresh_process, peak_bytes, resident_bytes, timed

SIZE, ITERATIONS, BLUR = 1000, 200, 0.02


def sinkhorn(f: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
    g = -(f[:, None] - cost).logsumexp(0)
    return -(g - cost).logsumexp(1)


def unrolled(step, f: torch.Tensor, cost: torch.Tensor) -> torch.Tensor:
    for _ in range(ITERATIONS):
        f = step(f, cost)
    return f


LOOPS = {
    "unrolled": unrolled,
    "fixed_point": nb.fixed_point,
    "fixed_point, loose": partial(nb.fixed_point, tol=1e-2),
}


def transport(loop, points: torch.Tensor) -> torch.Tensor:
    cost = (points[:, None] - torch.linspace(0, 1, len(points), dtype=torch.float64)) ** 2 / BLUR
    f = loop(sinkhorn, torch.zeros_like(points), cost)
    return ((f[:, None] - cost).softmax(0) * cost).mean(1).sum()


def gradient(name: str, in_problem: bool, size: int) -> np.ndarray:
    points = torch.linspace(0, 1, size, dtype=torch.float64) ** 2
    if in_problem:
        problem = nb.Problem(partial(transport, LOOPS[name]), points)
        return problem.gradient(problem.x0)
    return torch.autograd.grad(transport(LOOPS[name], points.requires_grad_()), points)[0].numpy()


def measure(name: str, in_problem: bool = False) -> tuple[int, np.ndarray]:
    """The peak memory that one gradient adds, and the gradient."""
    gradient(name, in_problem, size=64)
    before = resident_bytes()
    seconds, found = timed(gradient, name, in_problem, SIZE)
    added = peak_bytes() - before
    print(f"  {name}{' in a Problem' if in_problem else ''}: {added / MEGABYTE:.0f} MB, {seconds:.1f} s", flush=True)
    return added, found


def main() -> None:
    board = Scoreboard()
    print(f"The peak memory added by a gradient through Sinkhorn's loop, n = {SIZE:,}", flush=True)
    unrolled_bytes, expected = in_fresh_process(measure, "unrolled")
    in_fresh_process(measure, "fixed_point, loose")
    for label, in_problem in (("in plain PyTorch", False), ("in a Problem", True)):
        added, found = in_fresh_process(measure, "fixed_point", in_problem)
        board.at_most(f"{label}, memory against {ITERATIONS} unrolled iterations", added / unrolled_bytes, 0.1)
        board.at_most(
            f"{label}, difference in the gradient", abs(found - expected).max() / abs(expected).max(), 1e-6, ""
        )
    board.finish()


if __name__ == "__main__":
    main()
