"""A lasso, written with abs: its first solve takes time in proportion to its size, and its zeros are exact."""

from __future__ import annotations

import torch

import nlpbridge as nb
from benchmarks.measure import Scoreboard, timed

SIZES, WEIGHT = (10_000, 100_000), 0.5


def first_solve(size: int) -> tuple[float, int]:
    """The seconds that it takes, set-up included, and the number of entries that are zero wrongly or fail to be."""
    y = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def objective(x: torch.Tensor) -> torch.Tensor:
        return 0.5 * (x - y).square().sum() + WEIGHT * x.abs().sum()

    seconds, result = timed(lambda: nb.Problem(objective, torch.zeros(size)).solve())
    print(f"  {size:,} variables: {result.status.name} after {result.nit} iterations, {seconds:.2f} s", flush=True)
    return seconds, int(((result.x == 0) != (y.abs() <= WEIGHT)).sum())


def main() -> None:
    torch.set_num_threads(1)
    board = Scoreboard()
    first_solve(1000)  # loads what any first solve does
    (small, _), (large, wrong) = map(first_solve, SIZES)
    board.at_most("the time for ten times the variables", large / small, 12)
    board.at_most("entries that differ from the soft threshold in being zero", wrong, 0, "")
    board.finish()


if __name__ == "__main__":
    main()
