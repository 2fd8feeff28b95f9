"""Plants for model-predictive control. Each is written once, over operations that PyTorch or CasADi supplies."""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass

import casadi as ca
import numpy as np
import torch

from benchmarks.workloads import as_float64

TORCH = types.SimpleNamespace(
    const=as_float64, stack=torch.stack, cat=torch.cat, cross=torch.linalg.cross, dot=torch.dot, norm=torch.linalg.norm,
    exp=torch.exp, sin=torch.sin, cos=torch.cos, tan=torch.tan, sqrt=torch.sqrt, tanh=torch.tanh,
)  # fmt: skip
CASADI = types.SimpleNamespace(
    const=ca.DM, stack=ca.vcat, cat=ca.vcat, cross=ca.cross, dot=ca.dot, norm=ca.norm_2,
    exp=ca.exp, sin=ca.sin, cos=ca.cos, tan=ca.tan, sqrt=ca.sqrt, tanh=ca.tanh,
)  # fmt: skip


@dataclass
class Plant:
    rate: Callable  # (operations, state, control) -> the state's rate of change
    cost: Callable  # (operations, state, control, reference) -> one step's cost
    reference: Callable  # step number -> a vector
    state: list
    control: list
    limits: tuple[list, list]  # on the control
    dt: float
    horizon: int
    steps: int = 60

    def step(self, o, x, u):
        a = self.rate(o, x, u)
        b = self.rate(o, x + self.dt / 2 * a, u)
        c = self.rate(o, x + self.dt / 2 * b, u)
        return x + self.dt / 6 * (a + 2 * b + 2 * c + self.rate(o, x + self.dt * c, u))


def quadrotor() -> Plant:
    inertia, mixer = [0.01, 0.01, 0.02], [[0, 0.2, 0, -0.2], [-0.2, 0, 0.2, 0], [0.02, -0.02, 0.02, -0.02]]

    def rate(o, x, u):
        q, spin, up = x[6:10] / o.norm(x[6:10]), x[10:], o.const([0, 0, 1])
        turn = 2 * o.cross(q[1:], up)
        push = (up + q[0] * turn + o.cross(q[1:], turn)) * (u[0] + u[1] + u[2] + u[3]) - 9.81 * up
        tumble = (o.const(mixer) @ u - o.cross(spin, o.const(inertia) * spin)) / o.const(inertia)
        return o.cat(
            [x[3:6], push, o.stack([-o.dot(q[1:], spin) / 2]), (q[0] * spin + o.cross(q[1:], spin)) / 2, tumble]
        )

    def cost(o, x, u, goal):
        terms = (10, x[:3] - goal), (0.1, x[3:6]), (1, x[7:10]), (0.1, x[10:]), (0.1, u - 9.81 / 4)
        return sum(weight * o.dot(e, e) for weight, e in terms)

    def circle(k):
        return [2 * np.cos(0.05 * k), 2 * np.sin(0.05 * k), 1]

    return Plant(rate, cost, circle, [2, 0, 1, 0, 0, 0, 1] + [0] * 6, [9.81 / 4] * 4, ([0] * 4, [6] * 4), 0.05, 20)


def reactor() -> Plant:
    """A van de Vusse reactor, in mol/l, degrees Celsius and hours."""

    def rate(o, x, u):
        a, b, heat, jacket = x[0], x[1], x[2], x[3]
        k1, k3 = 1.287e12 * o.exp(-9758.3 / (heat + 273.15)), 9.043e9 * o.exp(-8560 / (heat + 273.15))
        released = (4.2 * k1 * a - 11 * k1 * b - 41.85 * k3 * a**2) / -2.812
        return o.stack([
            u[0] * (5.1 - a) - k1 * a - k3 * a**2, k1 * a - (u[0] + k1) * b,
            released + u[0] * (130 - heat) + 30.8 * (jacket - heat), 100 * u[1] + 86.7 * (heat - jacket),
        ])  # fmt: skip

    def cost(o, x, u, goal):
        return 100 * (x[1] - goal[0]) ** 2 + 0.01 * (x[2] - 130) ** 2 + 1e-3 * (u[0] - 18) ** 2 + 1e-2 * (u[1] + 4) ** 2

    return Plant(
        rate,
        cost,
        lambda k: [0.8 + 0.2 * np.sin(k / 8)],
        [0.8, 0.5, 134, 130],
        [18, -4],
        ([5, -8.5], [100, 0]),
        0.002,
        30,
    )


def car() -> Plant:
    def rate(o, x, u):
        return o.stack([x[3] * o.cos(x[2]), x[3] * o.sin(x[2]), x[3] / 2.7 * o.tan(u[1]), u[0]])

    def cost(o, x, u, goal):
        return (x[1] - goal[0]) ** 2 + (x[3] - goal[1]) ** 2 + u[0] ** 2 + 10 * u[1] ** 2

    return Plant(rate, cost, lambda k: [3 * np.sin(k / 12), 8], [0, 0, 0, 3], [0, 0], ([-3, -0.15], [1, 0.15]), 0.1, 40)


PLANTS = {f.__name__: f for f in (quadrotor, reactor, car)}
