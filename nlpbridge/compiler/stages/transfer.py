"""The only place where a stage's numbers cross between the host and its device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nlpbridge.nlp import Vector

LONG = 50_000  # entries; joining this many to others on the host takes longer than a transfer of their own


def is_remote(device: torch.device) -> bool:
    """Whether the device has memory of its own, so that a function that touches it runs wholly there."""
    return device.type != "cpu"


def to_device(array: Vector, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device)


def to_host(tensor: Tensor) -> Vector:
    return tensor.cpu().numpy()


def upload(arrays: Sequence[Vector], device: torch.device) -> list[Tensor]:
    """The arrays as tensors, the short ones in one transfer; on the CPU, in none, sharing their memory."""
    if not arrays or not is_remote(device):
        return [torch.from_numpy(array) for array in arrays]
    short = [array for array in arrays if len(array) < LONG]
    joined = iter(to_device(np.concatenate(short), device).split([len(array) for array in short]) if short else ())
    return [next(joined) if len(array) < LONG else to_device(array, device) for array in arrays]


def download(tensors: Sequence[Tensor], device: torch.device) -> list[Vector]:
    """The tensors as flat arrays, in one transfer; on the CPU, in none."""
    flat = [tensor.detach().reshape(-1) for tensor in tensors]
    if not flat or not is_remote(device):
        return [tensor.numpy() for tensor in flat]
    return np.split(to_host(torch.cat(flat)), np.cumsum([len(tensor) for tensor in flat[:-1]], dtype=int))
