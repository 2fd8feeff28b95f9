"""A classifier's sharpest directions, and natural-gradient steps, without ever forming a matrix."""

import copy
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.sparse import eye_array
from scipy.sparse.linalg import aslinearoperator, cg, eigsh
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import nlpbridge as nb

LOSS = nn.CrossEntropyLoss()


def spirals(count):
    labels, radius = torch.arange(count) % 3, torch.rand(count)
    angle = 2 * torch.pi / 3 * labels + 4 * radius + 0.15 * torch.randn(count)
    return 2 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels


def natural(net, data, gradient):
    fisher = nb.curvature.fisher(net, LOSS, data)
    damped = fisher + 0.01 * aslinearoperator(eye_array(len(gradient)))
    direction, _ = cg(damped, gradient.numpy(), maxiter=20)
    return torch.from_numpy(direction).to(gradient)


def descend(net, data, direction_of, rate, steps=20):
    """The loss before each step."""
    losses = []
    for _ in range(steps):
        loss = LOSS(net(data[0]), data[1])
        gradient = parameters_to_vector(torch.autograd.grad(loss, list(net.parameters())))
        weights = parameters_to_vector(net.parameters()).detach()
        vector_to_parameters(weights - rate * direction_of(net, data, gradient), net.parameters())
        losses.append(loss.item())
    return losses


def draw(histories):
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in histories.items():
        axes.plot(losses, ".-", label=name)
    axes.set(xlabel="step", ylabel="cross-entropy", title="Fitting three spirals", xticks=range(0, 21, 5))
    axes.legend()
    Path("build").mkdir(exist_ok=True)
    figure.savefig("build/natural_gradient.png")


def main():
    torch.manual_seed(0)
    data = spirals(300)
    net = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3))

    hessian = nb.curvature.hessian(net, LOSS, data)
    sharpest = eigsh(hessian, k=5, which="LA", return_eigenvectors=False)[::-1]
    print(f"Top eigenvalues of the {hessian.shape[0]} x {hessian.shape[1]} Hessian: {sharpest.round(3)}")

    histories = {
        "gradient": descend(copy.deepcopy(net), data, lambda net, data, gradient: gradient, rate=1 / sharpest[0]),
        "natural gradient": descend(copy.deepcopy(net), data, natural, rate=0.5),
    }
    for name, losses in histories.items():
        print(f"{name}: loss {losses[0]:.3f} to {losses[-1]:.3f}")
    draw(histories)
    print("See build/natural_gradient.png.")
    return histories


if __name__ == "__main__":
    main()
