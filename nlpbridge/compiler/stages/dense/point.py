"""All that a dense stage has computed at one point."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Node


class Point:
    """If `careful`, a zero that comes from a `where` wins over a NaN. That costs more, so it is a second try."""

    def __init__(self, values: dict[Node, Tensor], careful: bool = False) -> None:
        self.values = values
        self.scratch: dict[Any, Any] = {}
        self.tangents: dict[Node, Tensor] = {}
        self.strong_zeros = careful

    def use_strong_zeros(self) -> None:
        self.strong_zeros, self.tangents = True, {}

    def masked(self, gate: Tensor, values: Tensor) -> Tensor:
        """`values`, which `gate` multiplies."""
        return torch.where(gate == 0, 0.0, values) if self.strong_zeros else values
