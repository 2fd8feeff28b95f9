"""Repeated curvature products on one batch, beside curvlinops and a Hessian product written by hand."""

from __future__ import annotations

import curvlinops
import torch
from torch import nn

import nlpbridge as nb
from benchmarks.measure import Scoreboard, side_by_side

LOSS = nn.CrossEntropyLoss()


def networks() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.Linear(784, 256), nn.Tanh(), nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 10))
    convolutional = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(16 * 7 * 7, 10)),
    )
    return {"MLP": (mlp, torch.randn(256, 784)), "convolutional": (convolutional, torch.randn(64, 1, 28, 28))}


def hessian_product_by_hand(net: nn.Module, data: tuple, vector: torch.Tensor) -> torch.Tensor:
    weights = list(net.parameters())
    gradient = torch.autograd.grad(LOSS(net(data[0]), data[1]), weights, create_graph=True)
    slope = torch.cat([part.reshape(-1) for part in gradient]) @ vector
    return torch.cat([part.reshape(-1) for part in torch.autograd.grad(slope, weights)])


def compare(label: str, ours, theirs, board: Scoreboard) -> None:
    vector = torch.randn(ours.shape[1])
    expected = theirs @ vector
    torch.testing.assert_close(ours @ vector, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    our_seconds, their_seconds = side_by_side(lambda _: ours @ vector, lambda _: theirs @ vector, budget=0.1)
    times = f"{our_seconds * 1e3:.3g} ms against {their_seconds * 1e3:.3g} ms"
    board.at_least(f"{label}, {times}", their_seconds / our_seconds, 1.3)


def measure(name: str, net: nn.Module, inputs: torch.Tensor, board: Scoreboard) -> None:
    data, weights = (inputs, torch.randint(10, (len(inputs),))), list(net.parameters())
    hessian, jacobian = nb.curvature.hessian(net, LOSS, data), nb.curvature.jacobian(net, inputs)
    their_jacobian = curvlinops.JacobianLinearOperator(net, weights, [data])
    their_gauss_newton = curvlinops.GGNLinearOperator(net, LOSS, weights, [data])
    pairs = {
        "Hessian": (hessian, curvlinops.HessianLinearOperator(net, LOSS, weights, [data])),
        "Gauss-Newton": (nb.curvature.gauss_newton(net, LOSS, data), their_gauss_newton),
        # For this loss, their exact route to the Fisher information is the Gauss-Newton matrix.
        "Fisher": (nb.curvature.fisher(net, LOSS, data), their_gauss_newton),
        "empirical Fisher": (
            nb.curvature.fisher(net, LOSS, data, empirical=True),
            curvlinops.EFLinearOperator(net, LOSS, weights, [data]),
        ),
        "Jacobian": (jacobian, their_jacobian),
        "transposed Jacobian": (jacobian.T, their_jacobian.adjoint()),
    }
    for kind, (ours, theirs) in pairs.items():
        compare(f"{name}, {kind}", ours, theirs, board)

    vector = torch.randn(hessian.shape[1])
    ours, by_hand = side_by_side(lambda _: hessian @ vector, lambda _: hessian_product_by_hand(net, data, vector))
    print(f"  {name}, Hessian by hand: {by_hand * 1e3:.3g} ms, which is {by_hand / ours:.2f}x ours")


def main() -> None:
    board = Scoreboard()
    print("The speed of a repeated product in float32, against curvlinops", flush=True)
    for name, (net, inputs) in networks().items():
        measure(name, net, inputs, board)
    board.finish()


if __name__ == "__main__":
    main()
