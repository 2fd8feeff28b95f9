"""Layer and solve_many on default settings, beside the fastest peer of each: python -m benchmarks.batches [NAME ...]

All run on one thread. The peers are listed in batches.txt.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

import nlpbridge as nb
from benchmarks import report
from benchmarks.measure import Scoreboard, chosen, side_by_side

Function = Callable[[Tensor], Tensor]


class Timed(NamedTuple):
    """Our seconds, and the peer's."""

    ours: float
    theirs: float


def race(ours: Callable[[], object], theirs: Callable[[], object]) -> Timed:
    return Timed(*side_by_side(lambda _: ours(), lambda _: theirs(), turns=2))


def training_step(layer: Function, inputs: Tensor) -> tuple[Tensor, Tensor]:
    given = inputs.clone().requires_grad_()
    output = layer(given)
    output.sin().sum().backward()
    return output.detach(), given.grad


def race_layers(ours: Function, theirs: Function, inputs: Tensor, compares_gradients: bool = True) -> Timed:
    """Nine in ten gradients must agree. A peer's are approximate where limits change."""
    (x, gradient), (peer_x, peer_gradient) = training_step(ours, inputs), training_step(theirs, inputs)
    np.testing.assert_allclose(x, peer_x, atol=1e-3)
    assert not compares_gradients or (gradient - peer_gradient).abs().amax(1).quantile(0.9) < 1e-3
    return race(lambda: training_step(ours, inputs), lambda: training_step(theirs, inputs))


def quadratic_program() -> Timed:
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    root, below, equal = torch.randn(20, 20) / 20**0.5, torch.randn(15, 20), torch.randn(3, 20)
    hessian = root @ root.T + 0.1 * torch.eye(20)
    problem = nb.Problem(
        lambda x, p: x @ hessian @ x / 2 + p["q"] @ x,
        torch.zeros(20),
        constraints=[nb.Constraint(lambda x, p: below @ x, upper=1), nb.Constraint(lambda x, p: equal @ x, equals=0)],
        params={"q": torch.zeros(20)},
    )
    x, q = cp.Variable(20), cp.Parameter(20)
    objective = cp.Minimize(cp.quad_form(x, hessian.numpy()) / 2 + q @ x)
    peer = CvxpyLayer(cp.Problem(objective, [below.numpy() @ x <= 1, equal.numpy() @ x == 0]), [q], [x])
    layer = nb.Layer(problem)
    return race_layers(lambda q: layer({"q": q}), lambda q: peer(q)[0], torch.randn(128, 20))


def safety_filter() -> Timed:
    from qpth.qp import QPFunction

    centres, states = torch.tensor([[1.0, 1.0], [-1.0, 0.5], [0.0, -1.0]]), 4 * torch.rand(1024, 2) - 2
    states = states[torch.cdist(states, centres).amin(1) > 0.55][:256]

    def barrier(state: Tensor) -> tuple[Tensor, Tensor]:
        away = state[..., None, :] - centres
        return -2 * away, away.square().sum(-1) - 0.25

    problem = nb.Problem(
        lambda u, p: (u - p["wish"]).square().sum() / 2,
        torch.zeros(2),
        constraints=nb.Constraint(lambda u, p: barrier(p["state"])[0] @ u - barrier(p["state"])[1], upper=0),
        params={"wish": torch.zeros(2), "state": states[0]},
    )
    layer, peer = nb.Layer(problem), QPFunction(verbose=-1)

    def ours(wish: Tensor) -> Tensor:
        return layer({"wish": wish, "state": states})

    def theirs(wish: Tensor) -> Tensor:
        return peer(torch.eye(2), -wish, *barrier(states), torch.empty(0), torch.empty(0))

    return race_layers(ours, theirs, torch.randn(256, 2))


class Pendulum(torch.nn.Module):
    """With the derivatives that mpc.pytorch is fastest with."""

    STEP = 0.1

    def forward(self, x: Tensor, u: Tensor) -> Tensor:
        return x + self.STEP * torch.stack([x[..., 1], u[..., 0] - x[..., 0].sin()], -1)

    def grad_input(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        in_state = torch.eye(2).repeat(len(x), 1, 1)
        in_state[:, 0, 1], in_state[:, 1, 0] = self.STEP, -self.STEP * x[:, 0].cos()
        return in_state, torch.tensor([[0], [self.STEP]]).expand(len(x), 2, 1)


def pendulum_controller() -> Timed:
    from mpc import mpc

    steps, count, pendulum = 20, 128, Pendulum()
    starts = 2 * torch.rand(count, 2) - 1
    problem = nb.Problem(
        lambda v, p: (p["weights"] * torch.cat([v["x"], v["u"]], 1).square()).sum() / 2,
        {"x": torch.zeros(steps, 2), "u": torch.zeros(steps, 1)},
        lower={"u": -1},
        upper={"u": 1},
        constraints=nb.Constraint(
            lambda v, p: [v["x"][0] - p["start"], v["x"][1:] - pendulum(v["x"][:-1], v["u"][:-1])], equals=0
        ),
        params={"weights": torch.ones(3), "start": torch.zeros(2)},
    )
    layer = nb.Layer(problem)
    settings = {"lqr_iter": 30, "eps": 1e-6, "verbose": -1, "exit_unconverged": False, "detach_unconverged": False}

    def ours(weights: Tensor) -> Tensor:
        return layer({"weights": weights, "start": starts})["u"][..., 0]

    def theirs(weights: Tensor) -> Tensor:
        cost = mpc.QuadCost(weights.diag_embed().expand(steps, count, 3, 3), torch.zeros(steps, count, 3))
        _, controls, _ = mpc.MPC(2, 1, steps, -1.0, 1.0, n_batch=count, **settings)(starts, cost, pendulum)
        return controls[..., 0].T

    # mpc.pytorch's gradients are approximate everywhere, so they are not compared.
    return race_layers(ours, theirs, 0.5 + torch.rand(count, 3), compares_gradients=False)


def small_cases() -> Timed:
    import casadi as ca

    def cost(x: Tensor, a: Tensor) -> Tensor:
        return (1 - x[0]) ** 2 + a[0] * (x[1] - x[0] ** 2) ** 2

    def rows(x: Tensor, a: Tensor) -> list[Tensor]:
        return [x[0] - x[1], x[0] ** 2 + x[1] ** 2 - a[1] ** 2 / 4, a[1] ** 2 - x[0] ** 2 - x[1] ** 2]

    inputs, start = torch.tensor([0.2, 0.5]) + torch.rand(300, 2) * torch.tensor([1.0, 1.5]), [0.7, 0.3]
    x, a = ca.SX.sym("x", 2), ca.SX.sym("a", 2)
    quiet = {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": False}
    peer = ca.nlpsol("peer", "ipopt", {"x": x, "p": a, "f": cost(x, a), "g": ca.vertcat(*rows(x, a))}, quiet)
    ring = nb.Constraint(lambda x, p: rows(x, p["a"]), lower=0)
    problem = nb.Problem(lambda x, p: cost(x, p["a"]), start, constraints=ring, params={"a": inputs[0]})

    def ours() -> list[float]:
        return [result.fun for result in problem.solve_many([{"params": {"a": a}} for a in inputs])]

    def theirs() -> list[float]:
        return [float(peer(x0=start, p=a, lbg=0)["f"]) for a in inputs.numpy()]

    np.testing.assert_allclose(ours(), theirs(), atol=1e-6)
    return race(ours, theirs)


# For each: how to time it, what it is, the peer, and the least speed-up.
RACES = {
    "quadratic_program": (quadratic_program, "128 dense QPs", "cvxpylayers", 1.0),
    "safety_filter": (safety_filter, "256 safety filters", "qpth", 2.0),
    "pendulum_controller": (pendulum_controller, "128 pendulum controllers", "mpc.pytorch", 3.0),
    "small_cases": (small_cases, "300 small cases", "CasADi with IPOPT", 10.0),
}


def measure(name: str, board: Scoreboard) -> report.BatchRow:
    run, label, peer, least = RACES[name]
    print(label, flush=True)
    torch.set_default_dtype(torch.float64)  # the peers make their own tensors
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with threadpool_limits(1):
        timed = run()
    board.at_least(f"{name}, speed against {peer}", timed.theirs / timed.ours, least)
    return report.BatchRow(label, peer, *timed)


def main() -> None:
    names, board = chosen(RACES, __doc__), Scoreboard()
    print(f"\n{report.batches_table([measure(name, board) for name in names])}")
    board.finish()


if __name__ == "__main__":
    main()
