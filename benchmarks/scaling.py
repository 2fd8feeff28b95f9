"""Set-up time and memory grow in proportion to the problem."""

from __future__ import annotations

import numpy as np
import torch

from benchmarks.measure import MEGABYTE, Scoreboard, in_fresh_process, peak_bytes, resident_bytes, timed
from benchmarks.peer import flat_limits
from benchmarks.race import round_seconds, set_up
from benchmarks.workloads import Workload, rocket


def separable(size: int) -> Workload:
    centres = torch.linspace(-1, 1, size, dtype=torch.float64)
    return Workload(
        x0={"x": torch.zeros(size, dtype=torch.float64)},
        objective=lambda v: ((v["x"] - centres) ** 2 + v["x"].exp()).sum(),
        bounds={"x": (-0.5, 0.5)},
    )


def costs(make_workload, size: int) -> dict[str, float]:
    def prepare(size: int) -> tuple[Workload, np.ndarray, np.ndarray]:
        w = make_workload(size)
        x0, _, _, cl, _ = flat_limits(w)
        return w, x0, np.ones(len(cl))

    # A small one first, so that loading the compiler is not counted in favour of the larger.
    set_up(*prepare(10))
    w, x, lagrange = prepare(size)
    before = resident_bytes()
    setup, problem = timed(set_up, w, x, lagrange)
    peak = peak_bytes()
    seconds = round_seconds(problem, x, lagrange)
    print(
        f"  {problem.n:,} variables: set-up {setup:.3g} s, round {seconds * 1e3:.3g} ms, "
        f"peak {peak / MEGABYTE:.0f} MB of which {(peak - before) / MEGABYTE:.0f} MB added",
        flush=True,
    )
    return {"set-up time": setup, "added memory": peak - before, "peak": peak}


def main() -> None:
    board = Scoreboard()
    print("The rocket at 6,400 and at 64,000 steps", flush=True)
    small, large = (in_fresh_process(costs, rocket, steps) for steps in (6400, 64000))
    for name in ("set-up time", "added memory"):
        board.at_most(f"{name} at ten times the size", large[name] / small[name], 12)

    print("A separable problem", flush=True)
    peak = in_fresh_process(costs, separable, 1_000_000)["peak"]
    board.at_most("the whole process's peak memory", peak / 1e9, 1.5, " GB")
    board.finish()


if __name__ == "__main__":
    main()
