"""All that a dense stage has computed at one point."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Node

FactorCache = dict[tuple[Node, str], Any]  # of each matrix, by each method


class PointCache:
    """The values and tangents of a stage's nodes, and in `scratch` whatever its operations keep.

    With *strong zeros*, 0 * NaN is 0, so that the branch which a `where` does not take cannot spoil a derivative.
    That costs an extra pass over each product, so a stage turns it on only after it has met a NaN.
    """

    def __init__(
        self, values: dict[Node, Tensor], strong_zeros: bool = False, factors: FactorCache | None = None
    ) -> None:
        self.values = values
        self.factors = {} if factors is None else factors
        self.scratch: dict[Any, Any] = {}
        self.tangents: dict[Node, Tensor] = {}
        self.strong_zeros = strong_zeros

    def use_strong_zeros(self) -> None:
        self.strong_zeros, self.tangents = True, {}

    def masked(self, factor: Tensor, values: Tensor) -> Tensor:
        """`values`, which are or will be multiplied by `factor`; with strong zeros, zero wherever that is."""
        return torch.where(factor == 0, 0.0, values) if self.strong_zeros else values

    def where_used(self, adjoint: Tensor, values: Tensor) -> Tensor:
        """Like `masked`, for each item of a batch whose adjoint is all zero. The two align at their last axes."""
        if not self.strong_zeros:
            return values
        return self.masked(adjoint.abs().sum(list(range(1, adjoint.ndim)), keepdim=True), values)
