"""The time around IPOPT, and many cases on two workers: python -m benchmarks.solving [overhead] [workers]"""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

import cyipopt
import numpy as np
import torch

import nlpbridge as nb
from benchmarks.measure import Scoreboard, chosen, timed
from benchmarks.networks import mlp
from benchmarks.workloads import WORKLOADS, as_float64, as_problem

TURNS = 3
HORIZON, CASES = 20, 200


def our_solve(problem: nb.Problem) -> tuple[float, float]:
    """The seconds of one solve, and those of them outside IPOPT."""
    seconds, result = timed(problem.solve, "ipopt")
    assert result.success, result.message
    return seconds, seconds - result.timings["solver"].seconds


def plain_cyipopt(problem: nb.Problem) -> None:
    plain = cyipopt.Problem(problem.n, problem.m, problem, problem.lb, problem.ub, problem.cl, problem.cu)
    plain.add_option("print_level", 0)
    plain.add_option("sb", "yes")
    plain.solve(problem.x0)


def overhead(board: Scoreboard) -> None:
    print("A solve of a compiled problem, against cyipopt.Problem on the same callbacks", flush=True)
    for name in ("acopf", "rocket", "electrons"):
        problem = as_problem(WORKLOADS[name]())
        problem.solve("ipopt", max_iter=1)
        ours, theirs = [], []
        for _ in range(TURNS):
            ours.append(our_solve(problem))
            theirs.append(timed(plain_cyipopt, problem)[0])
        seconds, outside = min(ours)
        if name != "electrons":  # whose dense callbacks are a share of their own
            board.at_most(f"{name}, share of {seconds:.3g} s outside IPOPT", 100 * outside / seconds, 5, "%")
        board.at_most(f"{name}, against cyipopt's {min(theirs):.3g} s", seconds / min(theirs), 0.9)


class Mpc:
    """Two states and one control over 20 steps, through a 3-16-2 network; the present state is the param."""

    def __init__(self) -> None:
        self.net = mlp(3, 16, 2).requires_grad_(False)
        self.x0 = {"s": as_float64(np.zeros((HORIZON, 2))), "u": as_float64(np.zeros((HORIZON, 1)))}
        self.state = as_float64([1.0, -1.0])

    def step(self, states: torch.Tensor, controls: torch.Tensor) -> torch.Tensor:
        return states + 0.2 * self.net(torch.cat([states, controls], dim=-1))

    def cost(self, v: dict[str, torch.Tensor]) -> torch.Tensor:
        return v["s"].square().sum() + 0.1 * v["u"].square().sum()

    def defects(self, v: dict[str, torch.Tensor], state: torch.Tensor) -> torch.Tensor:
        return v["s"] - self.step(torch.cat([state[None], v["s"][:-1]]), v["u"])

    def problem(self) -> nb.Problem:
        return nb.Problem(
            lambda v, p: self.cost(v),
            self.x0,
            lower={"u": -1},
            upper={"u": 1},
            constraints={"dynamics": nb.Constraint(lambda v, p: self.defects(v, p["state"]), equals=0)},
            params={"state": self.state},
        )


@contextmanager
def dask_executor() -> Iterator[Executor]:
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client.get_executor()


def workers(_: Scoreboard) -> None:
    """There is no target: the speed-up depends on the cores that the machine has free."""
    print(f"{CASES} cold solves of a small MPC on two workers, already started, against serially", flush=True)
    problem = Mpc().problem()
    cases = [{"params": {"state": as_float64(state)}} for state in np.random.default_rng(0).uniform(-2, 2, (CASES, 2))]
    pools = {
        "process pool": lambda: ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")),
        "Dask": dask_executor,
    }
    for name, pool in pools.items():
        with pool() as executor:
            problem.solve_many(cases, executor=executor, solver="ipopt")  # each worker imports and compiles
            serial, parallel = [], []
            for _ in range(TURNS):
                for seconds, where in ((serial, None), (parallel, executor)):
                    took, results = timed(problem.solve_many, cases, executor=where, solver="ipopt")
                    assert all(result.success for result in results)
                    seconds.append(took)
        times = f"{min(parallel):.3g} s against {min(serial):.3g} s"
        print(f"         {name}, {times}, speed-up: {min(serial) / min(parallel):.3g}x", flush=True)


def main() -> None:
    board, parts = Scoreboard(), {"overhead": overhead, "workers": workers}
    for name in chosen(parts, __doc__):
        parts[name](board)
    board.finish()


if __name__ == "__main__":
    main()
