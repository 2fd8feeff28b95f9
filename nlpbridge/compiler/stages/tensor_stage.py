"""A stage that runs on tensors: its transfers to a device, and the derivatives that it can have from autograd."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.compiler.stages.stage import ParamLeaves, SparseBlock, Stage
from nlpbridge.nlp import Structure, Vector
from nlpbridge.pytorch.autograd_products import Linearization, flat
from nlpbridge.pytorch.faults import is_failed_evaluation

logger = logging.getLogger(__name__)


class TensorStage(Stage):
    def __init__(self, region: Region, device: torch.device) -> None:
        super().__init__(region)
        self.device = device
        self.inputs: dict[Node, Tensor] = {}
        self._params: dict[Node, Tensor] = {}
        self._linearization: Linearization | None = None
        self._gradient_linearization: tuple[Tensor, Linearization] | None = None
        self._seeds: dict[int, tuple[Vector, Tensor]] = {}

    def set_params(self, params: ParamLeaves) -> None:
        self._params = self.own_params(params)

    def forget(self) -> None:
        self.inputs, self._linearization, self._gradient_linearization = {}, None, None

    def move(self, arrays: Sequence[Vector]) -> None:
        pairs = zip(self.moving, transfer.upload(arrays, self.device), strict=True)
        self.inputs = {node: tensor.view(node.shape) for node, tensor in pairs} | self._params

    def values(self) -> Vector:
        return self._on_host(lambda: [flat(self.outputs())], [self.height])[0]

    def vjp(self, seed: Vector) -> list[Vector]:
        return self.fetch(lambda: self.backward(self.seed(seed, 1)), [node.size for node in self.active])

    def jvp(self, direction: Sequence[Vector]) -> Vector:
        def compute() -> list[Tensor]:
            linearization, parts = self.linearization(2), transfer.upload(direction, self.device)
            return [
                linearization.jvp([part.view(x.shape) for part, x in zip(parts, linearization.inputs, strict=True)])
            ]

        return self.fetch(compute, [self.height])[0]

    def hvp(self, seed: Vector, direction: Sequence[Vector]) -> list[Vector]:
        def compute() -> list[Tensor]:
            return self.gradient_linearization(self.seed(seed, 2)).vjp(flat(transfer.upload(direction, self.device)))

        return self.fetch(compute, [node.size for node in self.active])

    @abstractmethod
    def outputs(self) -> list[Tensor]:
        """The values at the current point, on the device."""

    @abstractmethod
    def linearize(self) -> Linearization:
        """The autograd graph from the active inputs to the flat outputs."""

    @abstractmethod
    def gradcheck(self, order: int) -> None:
        """Raise if a derivative of this order that nlpbridge did not derive disagrees with finite differences."""

    def backward(self, seed: Tensor) -> list[Tensor]:
        return self.linearization(1).vjp(seed)

    def linearization(self, order: int) -> Linearization:
        """The autograd graph at the current point, checked for derivatives of this order."""
        if self._linearization is None:
            self._linearization = self.linearize()
        self.gradcheck(order)
        return self._linearization

    def gradient_linearization(self, seed: Tensor) -> Linearization:
        """The autograd graph of `vjp(seed)`, which all Hessian products with that seed share."""
        if self._gradient_linearization is None or self._gradient_linearization[0] is not seed:
            self._gradient_linearization = seed, self.linearization(2).of_gradient(seed)
        return self._gradient_linearization[1]

    def seed(self, weights: Vector, order: int) -> Tensor:
        """The weights on the device. The latest for each order of derivative are kept, to save their transfer."""
        if order not in self._seeds or not np.array_equal(self._seeds[order][0], weights):
            weights = weights.copy()
            self._seeds[order] = weights, transfer.upload([weights], self.device)[0]
        return self._seeds[order][1]

    def fetch(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """Derivatives on the host. A subclass may compute them again where they hold a NaN."""
        return self._on_host(compute, sizes)

    def _on_host(self, compute: Callable[[], list[Tensor]], sizes: Sequence[int]) -> list[Vector]:
        """The results on the host; NaN if the point is outside the stage's domain."""
        try:
            return transfer.download(compute(), self.device)
        except Exception as error:
            if not is_failed_evaluation(error):
                raise
            return [np.full(size, np.nan) for size in sizes]

    def jacobian_by_colouring(self, structure: Structure, colouring: Colouring | None = None) -> SparseBlock:
        colouring = colouring or Colouring(*structure, self.height, False, self.device)
        logger.debug("a stage's Jacobian of %d entries takes %d backward passes", len(structure[0]), colouring.passes)

        def compute() -> list[Tensor]:
            if colouring.passes == 1:
                return [colouring.values_of_one_pass(lambda seed: flat(self.backward(seed)))]
            return [colouring.values(self.linearization(1))]

        return SparseBlock(*structure, lambda: self.fetch(compute, [len(structure[0])])[0])

    def hessian_by_colouring(self, structure: Structure, colouring: Colouring | None = None) -> SparseBlock:
        colouring, sizes = colouring or Colouring(*structure, self.width, True, self.device), [len(structure[0])]
        logger.debug(
            "a stage's Hessian of %d entries takes %d second-order backward passes", sizes[0], colouring.passes
        )

        def compute(seed: Vector) -> Vector:
            return self.fetch(lambda: [colouring.values(self.gradient_linearization(self.seed(seed, 2)))], sizes)[0]

        return SparseBlock(*structure, compute)
