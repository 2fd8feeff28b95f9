"""Sample a small network's weights with manifold Langevin steps, which need a fresh Hessian at every point.

This is simplified manifold MALA (Girolami and Calderhead, 2011) with the SoftAbs metric (Betancourt, 2013).
`Problem` is used only for its flat derivatives, which keep no graph, so the last step costs what the first did.
"""

from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import nlpbridge as nb


class Proposal:
    """A Gaussian around a damped Newton step from `x`, shaped by the curvature there."""

    def __init__(self, problem, x, step):
        self.x, self.energy = x, problem.objective(x)
        curvatures, self.axes = np.linalg.eigh(problem.hessian_matrix(x).toarray())
        # A smooth |curvature| that never drops below one, which is the prior's.
        curvatures = np.maximum(np.abs(curvatures), 1e-6)
        self.widths = step / np.sqrt(curvatures / np.tanh(curvatures))
        self.mean = x - self.axes @ (self.widths**2 / 2 * (problem.gradient(x) @ self.axes))

    def draw(self, rng):
        return self.mean + self.axes @ (self.widths * rng.normal(size=len(self.x)))

    def log_density(self, x):
        return -0.5 * np.sum(((x - self.mean) @ self.axes / self.widths) ** 2) - np.log(self.widths).sum()


def sample(problem, start, count, step, rng):
    """Draws from exp(-objective), one per row, and the share of proposals that were accepted."""
    here, draws, accepted = Proposal(problem, start, step), [], 0
    for _ in range(count):
        there = Proposal(problem, here.draw(rng), step)
        log_ratio = here.energy - there.energy + there.log_density(here.x) - here.log_density(there.x)
        if np.log(rng.random()) < log_ratio:
            here, accepted = there, accepted + 1
        draws.append(here.x)
    return np.array(draws), accepted / count


def posterior(net, inputs, targets, noise):
    """Gaussian noise on the targets, and a standard normal prior on every weight."""

    def energy(net):
        prior = sum(weight.square().sum() for weight in net.parameters())
        return 0.5 * (((net(inputs) - targets) / noise).square().sum() + prior)

    return nb.Problem(energy, net)


def draw(inputs, targets, grid, curves):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(grid, curves, color="C0", alpha=0.15)
    axes.plot(inputs, targets, "k.")
    axes.set(xlabel="input", ylabel="output", title="Networks drawn from the posterior")
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/langevin.png")


def main():
    torch.manual_seed(0)
    inputs = torch.linspace(-1.5, 1.5, 15)[:, None]
    targets = torch.sin(2 * inputs) + 0.2 * torch.randn(15, 1)
    net = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1))

    problem = posterior(net, inputs, targets, noise=0.2)
    mode = problem.pack(problem.solve("trust-exact").x)
    draws, accepted = sample(problem, mode, count=3000, step=0.3, rng=np.random.default_rng(0))

    grid = torch.linspace(-4, 4, 101, dtype=torch.float64)[:, None]
    curves = torch.cat([torch.func.functional_call(net, problem.unpack(x), grid) for x in draws[500::40]], 1)
    draw(inputs, targets, grid, curves)
    print(f"{len(draws)} steps over {problem.n} weights, {accepted:.0%} accepted. See build/langevin.png.")
    return curves, accepted


if __name__ == "__main__":
    main()
