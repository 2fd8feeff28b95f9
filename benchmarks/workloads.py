"""The workloads: each NLP as a PyTorch user would write it, beside its CasADi twin.

Variables are a dict of tensors. The flat vector is the dict's values in insertion order, each
row-major; constraints are stacked the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import casadi as ca
import numpy as np
import torch

import nlpbridge as nb
from benchmarks.networks import mlp
from examples.power_flow import read_grid

INF = math.inf
F64 = torch.float64


@dataclass
class Workload:
    x0: dict[str, torch.Tensor]
    objective: Callable[..., torch.Tensor]
    twin: Callable[[dict[str, Any]], tuple[Any, Any]] | None = None  # flat CasADi columns -> (f, g)
    constraints: dict[str, tuple[Callable[..., torch.Tensor], Any, Any]] = field(default_factory=dict)
    bounds: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    casadi_modes: tuple[str, ...] = ("SX", "MX")  # the modes that suit the problem


def as_problem(w: Workload, **keywords: Any) -> nb.Problem:
    return nb.Problem(
        w.objective,
        w.x0,
        lower={name: low for name, (low, _) in w.bounds.items()},
        upper={name: high for name, (_, high) in w.bounds.items()},
        constraints={name: nb.Constraint(fun, low, high) for name, (fun, low, high) in w.constraints.items()},
        **keywords,
    )


def warm_up() -> None:
    """Pay for what happens once in a process, so that no workload's set-up is charged with it."""
    nb.Problem(lambda x: (x**4).sum(), [1.0, 2.0]).solve("ipopt")
    x = ca.SX.sym("x")
    ca.nlpsol("peer", "ipopt", {"x": x, "f": x**4})


def as_float64(a: Any) -> torch.Tensor:
    return torch.as_tensor(np.asarray(a, dtype=float))


def rows(column: Any, n_rows: int, n_cols: int) -> Any:
    """A row-major flat CasADi column as an n_rows x n_cols matrix."""
    return ca.reshape(column, n_cols, n_rows).T


def hs071() -> Workload:
    """Hock-Schittkowski 71: four variables, so call overhead is all that counts."""

    def twin(v):
        x = v["x"]
        return x[0] * x[3] * (x[0] + x[1] + x[2]) + x[2], ca.vertcat(x[0] * x[1] * x[2] * x[3], ca.sumsqr(x))

    return Workload(
        x0={"x": as_float64([1, 5, 5, 1])},
        objective=lambda v: v["x"][0] * v["x"][3] * v["x"][:3].sum() + v["x"][2],
        constraints={
            "product": (lambda v: v["x"].prod(), 25.0, INF),
            "sphere": (lambda v: v["x"].square().sum(), 40.0, 40.0),
        },
        bounds={"x": (1.0, 5.0)},
        twin=twin,
    )


def acopf(case: str = "case2000_goc") -> Workload:
    """Polar AC optimal power flow on a PGLib-OPF grid (CC BY 4.0): gathers and scatters."""
    grid = read_grid(case)
    buses = len(grid.angle_range)

    def cost(v, const):
        return const(grid.cost[0]) * v["pg"] ** 2 + const(grid.cost[1]) * v["pg"] + const(grid.cost[2])

    def flow_errors(v, const, index, cos, sin):
        g, b = ([const(row) for row in table] for table in (grid.conductance, grid.susceptance))
        near, far = v["vm"][index(grid.source)], v["vm"][index(grid.target)]
        angle = v["va"][index(grid.source)] - v["va"][index(grid.target)]
        c, s = near * far * cos(angle), near * far * sin(angle)
        return [
            g[0] * near**2 + g[1] * c + b[1] * s - v["pf"],
            -b[0] * near**2 - b[1] * c + g[1] * s - v["qf"],
            g[2] * far**2 + g[3] * c - b[3] * s - v["pt"],
            -b[2] * far**2 - b[3] * c - g[3] * s - v["qt"],
        ]

    def flow(v):
        return torch.cat(flow_errors(v, torch.as_tensor, torch.as_tensor, torch.cos, torch.sin))

    def balance(v):
        def net(made, out_from, out_to):
            total = torch.zeros(buses, dtype=F64).index_add(0, grid.site, made)
            return total.index_add(0, grid.source, -out_from).index_add(0, grid.target, -out_to)

        p = net(v["pg"], v["pf"], v["pt"]) - grid.load[0] - grid.shunt[0] * v["vm"] ** 2
        q = net(v["qg"], v["qf"], v["qt"]) - grid.load[1] + grid.shunt[1] * v["vm"] ** 2
        return torch.cat([p, q])

    def twin(v):
        def const(tensor):
            return ca.DM(tensor.numpy())

        def incidence(index):
            return ca.DM.triplet(index.tolist(), list(range(len(index))), ca.DM.ones(len(index)), buses, len(index))

        G, F, T = incidence(grid.site), incidence(grid.source), incidence(grid.target)
        return ca.sum1(cost(v, const)), ca.vertcat(
            *flow_errors(v, const, torch.Tensor.tolist, ca.cos, ca.sin),
            G @ v["pg"] - F @ v["pf"] - T @ v["pt"] - const(grid.load[0]) - const(grid.shunt[0]) * v["vm"] ** 2,
            G @ v["qg"] - F @ v["qf"] - T @ v["qt"] - const(grid.load[1]) + const(grid.shunt[1]) * v["vm"] ** 2,
            v["pf"] ** 2 + v["qf"] ** 2,
            v["pt"] ** 2 + v["qt"] ** 2,
            v["va"][grid.source.tolist()] - v["va"][grid.target.tolist()],
        )

    bounds = {
        "va": (-grid.angle_range, grid.angle_range),
        "vm": tuple(grid.voltage_limits),
        "pg": tuple(grid.active_limits),
        "qg": tuple(grid.reactive_limits),
    } | dict.fromkeys(["pf", "qf", "pt", "qt"], (-grid.rating, grid.rating))
    return Workload(
        x0={name: torch.zeros_like(low) for name, (low, _) in bounds.items()} | {"vm": as_float64(np.ones(buses))},
        objective=lambda v: cost(v, torch.as_tensor).sum(),
        constraints={
            "flow": (flow, 0.0, 0.0),
            "balance": (balance, 0.0, 0.0),
            "thermal_from": (lambda v: v["pf"] ** 2 + v["qf"] ** 2, -INF, grid.rating**2),
            "thermal_to": (lambda v: v["pt"] ** 2 + v["qt"] ** 2, -INF, grid.rating**2),
            "angle": (lambda v: v["va"][grid.source] - v["va"][grid.target], *grid.angle_limits),
        },
        bounds=bounds,
        twin=twin,
    )


def rocket(steps: int = 6400) -> Workload:
    """Goddard rocket (COPS 3.0): banded, with a free final time that touches every row."""

    def defects(v, exp):
        h, speed, m, thrust, dt = v["h"], v["v"], v["m"], v["thrust"], v["tf"] / steps
        drag = 310.0 * speed**2 * exp(-500.0 * (h - 1))
        rates = (speed, (thrust - drag) / m - 1 / h**2, -2.0 * thrust)
        return [s[1:] - s[:-1] - 0.5 * dt * (r[1:] + r[:-1]) for s, r in zip((h, speed, m), rates, strict=True)]

    def ends(v):
        return [v["h"][0] - 1, v["v"][0], v["m"][0] - 1, v["m"][-1] - 0.6]

    k = torch.linspace(0, 1, steps + 1, dtype=F64)
    return Workload(
        x0={"h": 1 + 0 * k, "v": k * (1 - k), "m": 1 - 0.4 * k, "thrust": 1.75 + 0 * k, "tf": as_float64(1.0)},
        objective=lambda v: -v["h"][-1],
        constraints={
            "dynamics": (lambda v: torch.cat(defects(v, torch.exp)), 0.0, 0.0),
            "ends": (lambda v: torch.stack(ends(v)), 0.0, 0.0),
        },
        bounds={"h": (1.0, INF), "v": (0.0, INF), "m": (0.6, 1.0), "thrust": (0.0, 3.5), "tf": (0.0, INF)},
        twin=lambda v: (-v["h"][-1], ca.vertcat(*defects(v, ca.exp), *ends(v))),
    )


def electrons(count: int = 100) -> Workload:
    """Charges on a sphere (COPS 3.0): every pair interacts, so the Hessian is dense."""
    i, j = torch.triu_indices(count, count, 1)
    start = np.random.default_rng(0).normal(size=(count, 3))

    def twin(v):
        p = rows(v["p"], count, 3)
        return ca.sum1(1 / ca.sqrt(ca.sum2((p[i.tolist(), :] - p[j.tolist(), :]) ** 2))), ca.sum2(p**2)

    return Workload(
        x0={"p": as_float64(start / np.linalg.norm(start, axis=1, keepdims=True))},
        objective=lambda v: (1 / (v["p"][i] - v["p"][j]).norm(dim=1)).sum(),
        constraints={"sphere": (lambda v: v["p"].square().sum(1), 1.0, 1.0)},
        twin=twin,
        casadi_modes=("SX",),
    )


def loops(steps: int = 200) -> Workload:
    """Van der Pol control with RK4, written scalar by scalar in Python loops."""
    dt = 10 / steps

    def defects(v):
        def rate(a, b, u):
            return (1 - b * b) * a - b + u, a

        for k in range(steps):
            a, b, u = v["a"][k], v["b"][k], v["u"][k]
            a1, b1 = rate(a, b, u)
            a2, b2 = rate(a + dt / 2 * a1, b + dt / 2 * b1, u)
            a3, b3 = rate(a + dt / 2 * a2, b + dt / 2 * b2, u)
            a4, b4 = rate(a + dt * a3, b + dt * b3, u)
            yield a + dt / 6 * (a1 + 2 * a2 + 2 * a3 + a4) - v["a"][k + 1]
            yield b + dt / 6 * (b1 + 2 * b2 + 2 * b3 + b4) - v["b"][k + 1]
        yield from (v["a"][0], v["b"][0] - 1)

    def cost(v):
        return dt * sum(v["a"][k] ** 2 + v["b"][k] ** 2 + v["u"][k] ** 2 for k in range(steps))

    return Workload(
        x0={
            "a": as_float64(np.zeros(steps + 1)),
            "b": as_float64(np.zeros(steps + 1)),
            "u": as_float64(np.zeros(steps)),
        },
        objective=cost,
        constraints={"dynamics": (lambda v: torch.stack(list(defects(v))), 0.0, 0.0)},
        bounds={"a": (-0.25, INF), "u": (-1.0, 1.0)},
        twin=lambda v: (cost(v), ca.vertcat(*defects(v))),
        casadi_modes=("SX",),
    )


def shooting(steps: int = 100) -> Workload:
    """A pendulum by single shooting: each state depends on every control before it."""
    dt = 3 / steps

    def angles(v, sin):
        angle, rate, path = 1.0 + 0 * v["u"][0], 0.0, []
        for k in range(steps):
            rate = rate + dt * (v["u"][k] - sin(angle) - 0.1 * rate * rate * rate)
            angle = angle + dt * rate
            path.append(angle)
        return path

    def twin(v):
        path = ca.vertcat(*angles(v, ca.sin))
        return dt * (ca.sumsqr(path) + 0.1 * ca.sumsqr(v["u"])), path

    return Workload(
        x0={"u": as_float64(np.zeros(steps))},
        objective=lambda v: dt * (torch.stack(angles(v, torch.sin)).square().sum() + 0.1 * v["u"].square().sum()),
        constraints={"wall": (lambda v: torch.stack(angles(v, torch.sin)), 0.0, INF)},
        bounds={"u": (-1.0, 1.0)},
        twin=twin,
        casadi_modes=("SX",),
    )


def casadi_mlp(weights: list[tuple[Any, Any]], columns: Any) -> Any:
    for depth, (w, b) in enumerate(weights):
        columns = w @ (ca.tanh(columns) if depth else columns) + ca.repmat(b, 1, columns.shape[1])
    return columns


def neural_mpc(horizon: int = 50, width: int = 256) -> Workload:
    """Multiple shooting through a fixed network: 8 states, 2 controls, two hidden layers."""
    net = mlp(10, width, width, 8).requires_grad_(False)

    def dynamics(v):
        s = v["s"]
        return s[1:] - s[:-1] - 0.2 * net(torch.cat([s[:-1], v["u"]], dim=1))

    def twin(v):
        s, u = ca.reshape(v["s"], 8, horizon + 1), ca.reshape(v["u"], 2, horizon)
        weights = [(ca.DM(m.weight.numpy()), ca.DM(m.bias.numpy())) for m in net[::2]]
        step = s[:, 1:] - s[:, :-1] - 0.2 * casadi_mlp(weights, ca.vertcat(s[:, :-1], u))
        return ca.sumsqr(s) + 0.1 * ca.sumsqr(u), ca.vertcat(ca.vec(step), s[:, 0])

    return Workload(
        x0={"s": as_float64(np.ones((horizon + 1, 8))), "u": as_float64(np.zeros((horizon, 2)))},
        objective=lambda v: v["s"].square().sum() + 0.1 * v["u"].square().sum(),
        constraints={"dynamics": (dynamics, 0.0, 0.0), "start": (lambda v: v["s"][0], 1.0, 1.0)},
        bounds={"u": (-2.0, 2.0)},
        twin=twin,
        casadi_modes=("MX",),
    )


def network_fit(samples: int = 200, width: int = 16) -> Workload:
    """A network's weights as the variables, with its output capped at ten inputs."""
    net = mlp(2, width, width, 1)
    inputs = as_float64(np.random.default_rng(0).uniform(-2, 2, size=(samples, 2)))
    target = torch.sin(inputs[:, :1]) * inputs[:, 1:]

    def twin(v):
        weights = [(rows(v[f"{k}.weight"], *net[k].weight.shape), v[f"{k}.bias"]) for k in (0, 2, 4)]
        out = casadi_mlp(weights, ca.DM(inputs.numpy().T)).T
        decay = sum(ca.sumsqr(w) for w in v.values())
        return ca.sumsqr(out - ca.DM(target.numpy())) / samples + 1e-3 * decay, out[:10]

    def loss(v):
        error = torch.nn.functional.mse_loss(torch.func.functional_call(net, v, inputs), target)
        return error + 1e-3 * sum(w.square().sum() for w in v.values())

    return Workload(
        x0={name: p.detach().clone() for name, p in net.named_parameters()},
        objective=loss,
        constraints={"cap": (lambda v: torch.func.functional_call(net, v, inputs[:10]), -INF, 0.5)},
        twin=twin,
        casadi_modes=("MX",),
    )


WORKLOADS = {f.__name__: f for f in (hs071, acopf, rocket, electrons, loops, shooting, neural_mpc, network_fit)}
