"""Closed-loop MPC against CasADi with IPOPT and with compiled Fatrop: python -m benchmarks.closed_loop [PLANT ...]

Each controller is warm-started from its shifted plan, and all but Fatrop get shifted multipliers too.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import casadi as ca
import numpy as np
import torch

import nlpbridge as nb
from benchmarks import report
from benchmarks.compiled_fatrop import compiled_fatrop
from benchmarks.measure import Scoreboard, chosen
from benchmarks.plants import CASADI, PLANTS, TORCH, Plant
from benchmarks.workloads import as_float64, warm_up

TURNS = 3  # a closed loop is so short that one burst of other work can slow all of it
LEAST_STEP_SPEEDUP = 1.5

Controller = Callable[[np.ndarray, np.ndarray], np.ndarray]  # (the state, the references ahead) -> the control


class Drive(NamedTuple):
    first: float  # seconds to the first solution, set-up included
    step: float  # the median of the later ones
    end: np.ndarray  # the final state


def ours(plant: Plant) -> Controller:
    """Multiple shooting, as a Python loop over the horizon."""
    n = plant.horizon
    problem = nb.Problem(
        lambda v, p: sum(plant.cost(TORCH, v["x"][k + 1], v["u"][k], p["goal"][k]) for k in range(n)),
        {"x": as_float64([plant.state] * (n + 1)), "u": as_float64([plant.control] * n)},
        lower={"u": plant.limits[0]},
        upper={"u": plant.limits[1]},
        constraints={
            "now": nb.Constraint(lambda v, p: v["x"][0] - p["now"], equals=0),
            "motion": nb.Constraint(
                lambda v, p: torch.stack([v["x"][k + 1] - plant.step(TORCH, v["x"][k], v["u"][k]) for k in range(n)]),
                equals=0,
            ),
        },
        params={"now": as_float64(plant.state), "goal": as_float64([plant.reference(k) for k in range(n)])},
    )
    start = None

    def control(now: np.ndarray, goal: np.ndarray) -> np.ndarray:
        nonlocal start
        result = problem.solve(params={"now": now, "goal": goal}, warm_start=start)
        assert result.success, result.message
        start = result.shifted("x", "u", "motion")
        return result.x["u"][0].numpy()

    return control


def with_ipopt(plant: Plant) -> Controller:
    n, nx, nu = plant.horizon, len(plant.state), len(plant.control)
    xs, us = [ca.SX.sym("x", nx) for _ in range(n + 1)], [ca.SX.sym("u", nu) for _ in range(n)]
    now, goal = ca.SX.sym("now", nx), ca.SX.sym("goal", len(plant.reference(0)), n)
    step = ca.Function("step", [xs[0], us[0]], [plant.step(CASADI, xs[0], us[0])])
    gaps = [xs[k + 1] - step(xs[k], us[k]) for k in range(n)]
    nlp = {
        "x": ca.vertcat(*(part for pair in zip(xs, us, strict=False) for part in pair), xs[-1]),
        "f": sum(plant.cost(CASADI, xs[k + 1], us[k], goal[:, k]) for k in range(n)),
        "g": ca.vertcat(gaps[0], xs[0] - now, *gaps[1:]),
        "p": ca.veccat(now, goal),
    }
    pushes = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
    options = {"sb": "yes", "print_level": 0, "mu_init": 1e-6, "warm_start_init_point": "yes"}
    options |= {f"warm_start_{push}": 1e-9 for push in pushes}
    solve = ca.nlpsol("peer", "ipopt", nlp, {"ipopt": options, "print_time": False})
    lower, upper = (
        ca.DM(([sign * np.inf] * nx + side) * n + [sign * np.inf] * nx)
        for sign, side in zip((-1, 1), plant.limits, strict=True)
    )
    start = {"x0": (plant.state + plant.control) * n + plant.state}

    def control(now: np.ndarray, goal: np.ndarray) -> np.ndarray:
        found = solve(p=np.r_[now, goal.ravel()], lbx=lower, ubx=upper, lbg=0, ubg=0, **start)
        x, on_x, on_g = (found[key].full().ravel() for key in ("x", "lam_x", "lam_g"))
        start["x0"], start["lam_x0"] = (np.r_[a[nx + nu :], a[-nx - nu :]] for a in (x, on_x))
        start["lam_g0"] = np.r_[on_g[2 * nx : 3 * nx], on_g[nx : 2 * nx], on_g[3 * nx :], on_g[-nx:]]
        return x[nx : nx + nu]

    return control


def drive(plant: Plant, build: Callable[[], Controller]) -> Drive:
    state, seconds, control = np.array(plant.state, dtype=float), [], None
    for k in range(plant.steps):
        goal = np.array([plant.reference(k + ahead) for ahead in range(plant.horizon)], dtype=float)
        start = time.perf_counter()
        control = control or build()
        u = control(state, goal)
        seconds.append(time.perf_counter() - start)
        state = plant.step(TORCH, as_float64(state), as_float64(u)).numpy()
    return Drive(seconds[0], float(np.median(seconds[1:])), state)


def measure(name: str, board: Scoreboard) -> report.MpcRow:
    print(f"{name}, in closed loop", flush=True)
    plant = PLANTS[name]()
    turns = [
        [drive(plant, partial(build, plant)) for build in (ours, with_ipopt, compiled_fatrop)] for _ in range(TURNS)
    ]
    own, ipopt, fatrop = (runs[0]._replace(step=min(run.step for run in runs)) for runs in zip(*turns, strict=True))
    for label, peer in (("IPOPT", ipopt), ("Fatrop", fatrop)):
        difference = np.max(np.abs(own.end - peer.end) / (1 + np.abs(peer.end)))
        board.at_most(f"{name}, difference from the final state with {label}", difference, 1e-3, "")
    board.at_least(f"{name}, speed of a step against compiled Fatrop", fatrop.step / own.step, LEAST_STEP_SPEEDUP)
    board.at_most(f"{name}, time to the first solution", own.first, fatrop.first, " s")
    variables = (plant.horizon + 1) * len(plant.state) + plant.horizon * len(plant.control)
    return report.MpcRow(name, variables, own.step, ipopt.step, fatrop.step, own.first, ipopt.first, fatrop.first)


def main() -> None:
    names, board = chosen(PLANTS, __doc__), Scoreboard()
    warm_up()
    print(f"\n{report.mpc_table([measure(name, board) for name in names])}")
    board.finish()


if __name__ == "__main__":
    main()
