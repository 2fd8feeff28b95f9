"""Recover the cost that a controller minimises, from demonstrations of what it does.

The controller is an MPC for a pendulum with a limited torque. As a `Layer` it is differentiable in
its cost's weights, so they can be trained like any others.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

import nlpbridge as nb

HORIZON, DT = 12, 0.15
TRUE_WEIGHTS = torch.tensor([4.0, 0.5], dtype=torch.float64)  # on the angle and the speed; the torque's is 1


def dynamics(v, p):
    states = torch.cat([p["start"][None], v["states"]])
    angle, speed = states[:-1].unbind(1)
    return states[1:] - states[:-1] - DT * torch.stack([speed, v["torques"] - angle.sin()], dim=1)


def controller():
    problem = nb.Problem(
        lambda v, p: (p["weights"] * v["states"].square()).sum() + v["torques"].square().sum(),
        {"states": torch.zeros(HORIZON, 2), "torques": torch.zeros(HORIZON)},
        lower={"torques": -1.5},
        upper={"torques": 1.5},
        constraints={"dynamics": nb.Constraint(dynamics, equals=0)},
        params={"weights": torch.ones(2), "start": torch.zeros(2)},
    )
    return nb.Layer(problem)


def draw(shown, before, after):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(shown.T, "o", color="grey", label=["demonstrations"] + ["_"] * (len(shown) - 1))
    axes.plot(before.T, ":", color="C1", label=["first guess"] + ["_"] * (len(shown) - 1))
    axes.plot(after.T, color="C0", label=["learnt cost"] + ["_"] * (len(shown) - 1))
    axes.set(xlabel="step", ylabel="torque", title="Learning an MPC's cost")
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/learn_mpc_cost.png")


def main():
    mpc = controller()
    starts = torch.tensor([[1.0, 0.0], [-0.5, 1.5], [0.3, -1.8], [-1.4, -0.6]])  # a batch

    def torques(weights):
        return mpc({"weights": weights, "start": starts})["torques"]

    shown = torques(TRUE_WEIGHTS)
    log_weights = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    before = torques(log_weights.exp()).detach()
    optimizer = torch.optim.LBFGS([log_weights], max_iter=15, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (torques(log_weights.exp()) - shown).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    weights = log_weights.detach().exp()
    print(f"Learnt weights {weights.numpy().round(4)}, true ones {TRUE_WEIGHTS.numpy()}.")
    draw(shown, before, torques(weights))
    print("See build/learn_mpc_cost.png.")
    return weights


if __name__ == "__main__":
    main()
