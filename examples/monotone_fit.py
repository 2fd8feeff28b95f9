"""Fit a network to noisy data, with its slope constrained so that it does not fall.

The module itself is the variable, and the constraint differentiates it with respect to its input.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import nlpbridge as nb

GRID = torch.linspace(-2, 2, 81)[:, None]


def slopes(net):
    points = GRID.clone().requires_grad_()
    return torch.autograd.grad(net(points).sum(), points, create_graph=True)[0]


def draw(inputs, targets, curves):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(inputs, targets, ".", color="grey", label="data")
    for name, curve in curves.items():
        axes.plot(GRID, curve, label=name)
    axes.set(xlabel="input", ylabel="output", title="One network, fitted with and without a constraint on its slope")
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/monotone_fit.png")


def main():
    torch.manual_seed(0)
    inputs = torch.linspace(-2, 2, 30)[:, None]
    targets = torch.tanh(3 * inputs) + 0.25 * torch.randn(30, 1)
    net = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def loss(net):
        decay = sum(weight.square().sum() for weight in net.parameters())
        return nn.functional.mse_loss(net(inputs), targets) + 1e-5 * decay

    curves, results = {}, {}
    for name, constraints in {"free": None, "monotone": {"slope": nb.Constraint(slopes, lower=0)}}.items():
        results[name] = nb.Problem(loss, net, constraints=constraints).solve()
        results[name].apply_to(net)
        curves[name] = net(GRID).detach()
        least = slopes(net).min().item()
        print(f"{name:<9}{results[name].status.name}: loss {results[name].fun:.4f}, least slope {least:.3f}")
    draw(inputs, targets, curves)
    print("See build/monotone_fit.png.")
    return results, curves


if __name__ == "__main__":
    main()
