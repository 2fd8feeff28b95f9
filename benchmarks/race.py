"""The callbacks beside CasADi's and hand-written autograd's, after checking that they compute the same things.

A round is the five callbacks of one IPOPT iteration, at a new point. CasADi runs in whichever of its modes is quicker.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import coo_array, issparse

from benchmarks import report
from benchmarks.by_hand import MOST_VARIABLES, DenseAutograd
from benchmarks.measure import Scoreboard, best_seconds, timed
from benchmarks.peer import Casadi, compare
from benchmarks.workloads import WORKLOADS, Workload, as_problem

# name: (least speed-up of a round over CasADi, most set-up time as a multiple of CasADi's in its first mode)
TARGETS = {
    "hs071": (0.08, 1.0),
    "acopf": (5.0, 0.25),
    "rocket": (2.5, 0.25),
    "electrons": (5.0, 0.25),
    "loops": (5.0, 6.0),
    "shooting": (1.0, 3.0),
    "neural_mpc": (20.0, 1.0),
    "network_fit": (2.0, 0.25),
}
SETUP_ALWAYS_FINE = 0.5  # seconds: less than importing torch


def one_round(callbacks: Any, x: np.ndarray, lagrange: np.ndarray, obj_factor: float = 1.0) -> tuple:
    return (
        callbacks.objective(x),
        callbacks.gradient(x),
        callbacks.constraints(x),
        callbacks.jacobian(x),
        callbacks.hessian(x, lagrange, obj_factor),
    )


def round_seconds(callbacks: Any, x: np.ndarray, lagrange: np.ndarray) -> float:
    x = x.copy()

    def at_a_new_point(count: int) -> None:
        x[0] += 1e-12
        one_round(callbacks, x, lagrange, 1 + 1e-12 * count)

    return best_seconds(at_a_new_point)


def set_up(w: Workload, x: np.ndarray, lagrange: np.ndarray) -> Any:
    """The problem, with everything built that a solve needs."""
    problem = as_problem(w)
    problem.jacobianstructure()
    problem.hessianstructure()
    one_round(problem, x, lagrange)
    return problem


def disagreement(found: tuple, expected: tuple) -> float:
    """The largest difference in any callback, relative to that callback's largest entry."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.max(abs(ours - theirs)) / max(1.0, np.max(abs(theirs))) for ours, theirs in pairs]))


def check(problem: Any, peer: Casadi, x: np.ndarray, lagrange: np.ndarray, name: str, board: Scoreboard) -> None:
    *vectors, jacobian, hessian = one_round(problem, x, lagrange, 0.7)
    ours = (
        *vectors,
        coo_array((jacobian, problem.jacobianstructure()), (problem.m, problem.n)),
        coo_array((hessian, problem.hessianstructure()), (problem.n, problem.n)),
    )
    theirs = peer.derivatives(x, lagrange, 0.7)
    board.at_most(f"{name}, difference from CasADi's derivatives", disagreement(ours, theirs), 1e-9, "")
    fullness = max(our.nnz / (their.nnz + 1) for our, their in zip(ours, theirs, strict=True) if issparse(their))
    board.at_most(f"{name}, entries in the patterns against CasADi's", fullness, 1.05)


def measure(name: str, w: Workload, peers: Sequence[Casadi], board: Scoreboard) -> report.RoundRow:
    print(f"{name}, callbacks", flush=True)
    x0, _, _, cl, _ = peers[0].limits
    rng = np.random.default_rng(0)
    x, lagrange = x0 + 1e-3 * rng.random(len(x0)), rng.normal(size=len(cl))

    setup, problem = timed(set_up, w, x, lagrange)
    ours = round_seconds(problem, x, lagrange)
    theirs, peer = min(((each.round_seconds(x, lagrange), each) for each in peers), key=lambda pair: pair[0])
    check(problem, peer, x + 1e-3 * rng.random(len(x0)), lagrange, name, board)
    by_hand = round_seconds(DenseAutograd(w), x, lagrange) if problem.n <= MOST_VARIABLES else None

    least_speedup, most_setup = TARGETS[name]
    board.at_least(f"{name}, speed of a round against CasADi's", theirs / ours, least_speedup)
    board.at_most(f"{name}, set-up", setup, max(SETUP_ALWAYS_FINE, most_setup * peers[0].setup_seconds), " s")
    return report.RoundRow(name, problem.n, problem.m, ours, theirs, by_hand, setup, peer.setup_seconds)


if __name__ == "__main__":
    compare(WORKLOADS, measure, report.rounds_table, __doc__)
