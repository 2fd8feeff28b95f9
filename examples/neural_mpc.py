"""Model-predictive control through a trained network: swing a pendulum up with a motor too weak to lift it."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import nlpbridge as nb

DT, HORIZON, MOST_TORQUE = 0.2, 40, 0.6


def pendulum(state, torque):
    """The true plant, which the controller never sees. A state is (angle from hanging, speed)."""
    speed = state[..., 1:] + DT * (torque - state[..., :1].sin() - 0.05 * state[..., 1:])
    return torch.cat([state[..., :1] + DT * speed, speed], -1)


def learn_dynamics():
    """An ordinary float32 network, trained in the ordinary way, from (state, torque) to the state's rate of change."""
    samples = (2 * torch.rand(600, 3) - 1) * torch.tensor([4.0, 2.5, MOST_TORQUE])
    rates = (pendulum(samples[:, :2], samples[:, 2:]) - samples[:, :2]) / DT
    net = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 2))
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=400, history_size=20, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net(samples), rates)
        loss.backward()
        return loss

    optimizer.step(closure)
    return net


def controller(net):
    upright = torch.tensor([torch.pi, 0.0])

    def dynamics(x, params):
        before = torch.cat([params["now"][None], x["states"][:-1]])
        return x["states"] - before - DT * net(torch.cat([before, x["torques"]], 1))

    def cost(x, params):
        errors = (x["states"] - upright).square().sum(1)
        return 0.1 * errors.sum() + 10 * errors[-1] + 0.1 * x["torques"].square().sum()

    return nb.Problem(
        cost,
        x0={"states": torch.zeros(HORIZON, 2), "torques": torch.zeros(HORIZON, 1)},
        lower={"torques": -MOST_TORQUE},
        upper={"torques": MOST_TORQUE},
        constraints={"dynamics": nb.Constraint(dynamics, equals=0)},
        params={"now": torch.zeros(2)},
    )


def draw(states, torques):
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    times = DT * torch.arange(len(states))
    top.plot(times, states[:, 0])
    top.axhline(torch.pi, color="grey", linestyle=":")
    top.set(ylabel="angle (π is upright)", title="Swing-up, planned through a learned model")
    bottom.stairs(torques[:, 0], times, baseline=None, linewidth=1.5)
    bottom.set(xlabel="time", ylabel="torque")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/neural_mpc.png")


def main():
    torch.manual_seed(0)
    problem = controller(learn_dynamics())
    states, torques, start = [torch.zeros(2, dtype=torch.float64)], [], None
    for _ in range(55):
        # Only the params change, so the Python functions need not even run again.
        plan = problem.solve(params={"now": states[-1]}, warm_start=start)
        if not plan.success:
            raise RuntimeError(plan.explain())
        start = plan.shifted("states", "torques", "dynamics")
        torques.append(plan.x["torques"][0])
        states.append(pendulum(states[-1], torques[-1]))
    states, torques = torch.stack(states), torch.stack(torques)
    draw(states, torques)
    print(f"Final angle {states[-1, 0]:.3f} (upright is 3.142), speed {states[-1, 1]:.3f}. See build/neural_mpc.png.")
    return states, torques


if __name__ == "__main__":
    main()
