"""The time around IPOPT, whole solves against CasADi, warm re-solves, and many cases on two workers.

python -m benchmarks.solving [overhead] [totals] [resolves] [workers]
"""

from __future__ import annotations

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import casadi as ca
import cyipopt
import numpy as np
import torch

import nlpbridge as nb
from benchmarks.by_hand import DenseAutograd
from benchmarks.measure import Scoreboard, timed
from benchmarks.peer import Casadi, flat_limits
from benchmarks.workloads import WORKLOADS, Workload, as_float64, as_problem, casadi_mlp, mlp
from nlpbridge.solvers.ipopt import c_route
from nlpbridge.solvers.ipopt.callbacks import Callbacks
from nlpbridge.solvers.ipopt.defaults import WARM_START

QUIET = {"print_level": 0, "sb": "yes"}
TURNS = 3
HORIZON, RESOLVES, CASES = 20, 50, 200


@contextmanager
def ipopts_own_clock() -> Iterator[list[float]]:
    """Counts the seconds in IPOPT's C call, less all that it spends in Python."""
    seconds = [0.0]

    def counted(function: Callable[..., Any], sign: int) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            seconds[0] += sign * (time.perf_counter() - start)
            return result

        return call

    library = c_route.load()
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(library, "IpoptSolve", counted(library.IpoptSolve, 1)))
        for name in ("move_to", "fill", "intermediate"):
            patches.enter_context(mock.patch.object(Callbacks, name, counted(getattr(Callbacks, name), -1)))
        yield seconds


def our_solve(problem: nb.Problem) -> tuple[float, float, nb.Result]:
    """The seconds of one solve, those of them outside IPOPT, and the result."""
    with ipopts_own_clock() as inside:
        seconds, result = timed(problem.solve, "ipopt")
    assert result.success, result.message
    return seconds, seconds - inside[0], result


def plain_cyipopt(callbacks: Any, limits: tuple[np.ndarray, ...], options: dict[str, Any]) -> cyipopt.Problem:
    plain = cyipopt.Problem(len(limits[0]), len(limits[2]), callbacks, *limits)
    for name, value in options.items():
        plain.add_option(name, value)
    return plain


def overhead(board: Scoreboard) -> None:
    print("A solve of a compiled problem, against cyipopt.Problem on the same callbacks", flush=True)
    for name in ("acopf", "rocket", "electrons"):
        p = as_problem(WORKLOADS[name]())
        p.solve("ipopt", max_iter=1)
        ours, theirs = [], []
        for _ in range(TURNS):
            ours.append(our_solve(p)[:2])
            theirs.append(timed(lambda p=p: plain_cyipopt(p, (p.lb, p.ub, p.cl, p.cu), QUIET).solve(p.x0))[0])
        seconds, outside = min(ours)
        board.at_most(f"{name}, share of {seconds:.3g} s outside IPOPT", 100 * outside / seconds, 5, "%")
        board.at_most(f"{name}, against cyipopt's {min(theirs):.3g} s", seconds / min(theirs), 0.9)


def totals(board: Scoreboard) -> None:
    print("Set-up and solve, against CasADi's best mode", flush=True)
    for name, least in {"electrons": 1, "neural_mpc": 5, "network_fit": 1, "acopf": None, "rocket": None}.items():
        workload = WORKLOADS[name]()
        capture, problem = timed(as_problem, workload)
        seconds, outside, result = our_solve(problem)  # compiles
        their_totals, their_outsides = [], []
        for mode in workload.casadi_modes:
            peer = Casadi(workload, mode)
            _, peer_seconds, stats = peer.solve()
            their_totals.append((peer.setup_seconds + peer_seconds, stats["iter_count"]))
            their_outsides.append(peer.setup_seconds + sum(v for k, v in stats.items() if k.startswith("t_wall_nlp")))
        total, (their_total, their_iterations) = capture + seconds, min(their_totals)
        label = f"{name}, {total:.3g} s ({result.nit} iterations) against {their_total:.3g} s ({their_iterations})"
        if least is not None:
            board.at_least(f"{label}, speed-up", their_total / total, least)
        else:
            label += f"; outside IPOPT {capture + outside:.3g} s against {min(their_outsides):.3g} s"
            board.at_least(f"{label}, speed-up", min(their_outsides) / (capture + outside), 1)


class Mpc:
    """Two states and one control over 20 steps, through a 3-16-2 network; the present state is the param."""

    def __init__(self) -> None:
        self.net = mlp(3, 16, 2).requires_grad_(False)
        self.x0 = {"s": as_float64(np.zeros((HORIZON, 2))), "u": as_float64(np.zeros((HORIZON, 1)))}
        self.state = as_float64([1.0, -1.0])
        self.workload = Workload(
            self.x0,
            self.cost,
            constraints={"dynamics": (lambda v: self.defects(v, self.state), 0.0, 0.0)},
            bounds={"u": (-1.0, 1.0)},
        )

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

    def in_casadi(self, mode: str, options: dict[str, Any]) -> ca.Function:
        symbol = getattr(ca, mode).sym
        s, u, state = symbol("s", 2, HORIZON), symbol("u", 1, HORIZON), symbol("state", 2)
        weights = [(ca.DM(layer.weight.numpy()), ca.DM(layer.bias.numpy())) for layer in self.net[::2]]
        before = ca.horzcat(state, s[:, :-1])
        defects = s - before - 0.2 * casadi_mlp(weights, ca.vertcat(before, u))
        nlp = {"x": ca.veccat(s, u), "p": state, "f": ca.sumsqr(s) + 0.1 * ca.sumsqr(u), "g": ca.vec(defects)}
        return ca.nlpsol("mpc", "ipopt", nlp, {"print_time": False, "ipopt": options})


def resolves(board: Scoreboard) -> None:
    print(f"{RESOLVES} warm re-solves of an MPC in closed loop; all start alike and use the same warm-start options")
    mpc = Mpc()
    problem, (_, lb, ub, cl, cu) = mpc.problem(), flat_limits(mpc.workload)
    peers = {mode: mpc.in_casadi(mode, QUIET | WARM_START) for mode in ("SX", "MX")}
    by_hand = plain_cyipopt(DenseAutograd(mpc.workload), (lb, ub, cl, cu), QUIET | WARM_START)
    limits = {name: ca.DM(value) for name, value in {"lbx": lb, "ubx": ub, "lbg": cl, "ubg": cu}.items()}
    results, states = [problem.solve("ipopt")], []
    for _ in range(RESOLVES):
        mpc.state = mpc.step(mpc.state, results[-1].x["u"][0])
        states.append(mpc.state)
        results.append(problem.solve("ipopt", params={"state": mpc.state}, warm_start=results[-1]))
    starts = [
        (problem.pack(r.x), r.multipliers["dynamics"].numpy().ravel(), problem.pack(r.bound_multipliers))
        for r in results
    ]

    def ours(k: int) -> float:
        return problem.solve("ipopt", params={"state": states[k]}, warm_start=results[k]).fun

    def casadi(mode: str) -> Callable[[int], float]:
        arguments = [
            {"x0": ca.DM(x), "lam_g0": ca.DM(rows), "lam_x0": ca.DM(bounds), "p": ca.DM(state.numpy()), **limits}
            for (x, rows, bounds), state in zip(starts, states, strict=False)
        ]
        return lambda k: float(peers[mode].call(arguments[k])["f"])

    def torch_func(k: int) -> float:
        x, rows, bounds = starts[k]
        mpc.state = states[k]
        return by_hand.solve(x, rows, np.maximum(-bounds, 0), np.maximum(bounds, 0))[1]["obj_val"]

    medians: dict[str, float] = {}
    for _ in range(TURNS):
        for name, solve in {"ours": ours, "SX": casadi("SX"), "MX": casadi("MX"), "torch.func": torch_func}.items():
            seconds, optima = zip(*(timed(solve, k) for k in range(RESOLVES)), strict=True)
            np.testing.assert_allclose(optima, [result.fun for result in results[1:]], rtol=1e-5)
            medians[name] = min(medians.get(name, np.inf), 1e3 * statistics.median(seconds))
    best = min(medians["SX"], medians["MX"])
    board.at_most(f"median {medians['ours']:.3g} ms against CasADi's {best:.3g} ms", medians["ours"] / best, 1.2)
    print(f"         hand-written torch.func callbacks: {medians['torch.func'] / best:.3g}x CasADi's", flush=True)


@contextmanager
def dask_executor() -> Iterator[Executor]:
    from distributed import Client, LocalCluster

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**settings) as cluster, Client(cluster) as client:
        yield client.get_executor()


def workers(board: Scoreboard) -> None:
    print(f"{CASES} cold solves of that MPC on two workers, already started, against serially", flush=True)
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
        label = f"{name}, {min(parallel):.3g} s against {min(serial):.3g} s, speed-up"
        board.at_least(label, min(serial) / min(parallel), 1.6)


def main() -> None:
    board = Scoreboard()
    parts = {part.__name__: part for part in (overhead, totals, resolves, workers)}
    for name in sys.argv[1:] or parts:
        parts[name](board)
    board.finish()


if __name__ == "__main__":
    main()
