"""Memory stays flat over many evaluations, over many solves, and over many problems built and dropped."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

import nlpbridge as nb
from benchmarks.measure import MEGABYTE, Scoreboard, in_fresh_process, resident_bytes
from benchmarks.workloads import as_problem, rocket

EVALUATIONS, SOLVES, PROBLEMS = 100_000, 2000, 1000
START = np.linspace(0, 1, 100)


def rosenbrock(x: torch.Tensor, steepness: float = 100) -> torch.Tensor:
    return (steepness * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def growth(action: Callable[[int], object], count: int) -> tuple[int, int]:
    """Resident bytes after the first tenth of `count` calls, and after them all."""
    for index in range(count // 10):
        action(index)
    early = resident_bytes()
    for index in range(count // 10, count):
        action(index)
    return early, resident_bytes()


def evaluations(engine: str) -> tuple[int, int]:
    problem = nb.Problem(rosenbrock, START, engine=engine)
    return growth(lambda index: problem.objective(START + 1e-6 * index), EVALUATIONS)


def evaluations_by_hand() -> tuple[int, int]:
    log = []
    return growth(lambda _: log.append(rosenbrock(torch.tensor(START, requires_grad=True))), EVALUATIONS // 10)


def solves(recheck: bool) -> tuple[int, int]:
    problem = as_problem(rocket(100))

    def solve(index: int) -> None:
        assert problem.solve("ipopt", upper={"thrust": 3.5 + 1e-4 * index}, recheck=recheck).success

    return growth(solve, SOLVES)


def problems() -> tuple[int, int]:
    def build(index: int) -> None:
        # Every problem differs, so that no cache could serve it.
        problem = nb.Problem(lambda x: rosenbrock(x, 100 + index), START[: 10 + index % 90], engine="compiled")
        problem.gradient(problem.x0)
        problem.hessian_matrix(problem.x0)

    return growth(build, PROBLEMS)


def main() -> None:
    board = Scoreboard()
    print("Memory growth after the first tenth of a long run")
    early, late = in_fresh_process(evaluations_by_hand)
    print(f"  by hand, logging {EVALUATIONS // 10:,} losses with their graphs: {(late - early) / MEGABYTE:.0f} MB")
    for label, arguments in {
        f"{EVALUATIONS:,} compiled evaluations": (evaluations, "compiled"),
        f"{EVALUATIONS:,} eager evaluations": (evaluations, "eager"),
        f"{SOLVES:,} solves": (solves, True),
        f"{SOLVES:,} solves with recheck=False": (solves, False),
        f"{PROBLEMS:,} problems built and dropped": (problems,),
    }.items():
        early, late = in_fresh_process(*arguments)
        board.at_most(f"{label} ({(late - early) / MEGABYTE:.1f} MB)", 100 * (late / early - 1), 1, "%")
    board.finish()


if __name__ == "__main__":
    main()
