"""Networks with seeded random weights, in float64."""

from itertools import pairwise

import torch
from torch import nn


def mlp(*sizes: int) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def convolutional(*channels: int) -> nn.Sequential:
    """An image classifier with ten outputs, that halves the image at each width."""
    torch.manual_seed(0)
    layers = [
        layer
        for a, b in pairwise(channels)
        for layer in (
            nn.Conv2d(a, b, 3, padding=1),
            nn.GELU(),
            nn.Conv2d(b, b, 3, padding=1),
            nn.GELU(),
            nn.AvgPool2d(2),
        )
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels[-1], 10)).double()
