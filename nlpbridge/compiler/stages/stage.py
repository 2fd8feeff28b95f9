"""A stage: a part of a problem that PyTorch evaluates, and that the chain rule sees only from outside.

In `(net(x) - y).square().sum()`, a large `net` is a stage, and the rest is compiled around its results. At each new
point the engine calls `forget` and `move`, and then asks for values, products or sparse matrices, as NumPy arrays.

A stage's rows are its outputs, and its columns its active inputs (those that depend on the variables), each flattened
and in order. A *seed* holds one weight per output, and starts a backward pass.
"""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.autograd_products import Linearization, flat
from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.capture.faults import is_failed_evaluation
from nlpbridge.compiler.ir.graph import Kind, Node, Shape
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.colouring import Colouring
from nlpbridge.nlp import Indices, Mask, Structure, Vector

logger = logging.getLogger(__name__)

Params = Mapping[tuple[int, Shape], Tensor]  # by their nodes' offsets and shapes


class SparseBlock(NamedTuple):
    """A pattern, and the function that computes its entries.

    A Hessian's is the lower triangle, and its `compute` takes a seed.
    """

    rows: Indices
    cols: Indices
    compute: Callable[..., Vector]


class Stage(ABC):
    """What is common to stages, and the derivatives that any stage can have from autograd."""

    is_affine = False

    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.device = region, device
        self.active = [node for node in region.inputs if node.active]
        self.height, self.width = sum(node.size for node in region.outputs), sum(node.size for node in self.active)
        self.inputs: dict[Node, Tensor] = {}
        self._params: dict[Node, Tensor] = {}
        self._linearization: Linearization | None = None
        self._gradient_linearization: tuple[Tensor, Linearization] | None = None
        self._seeds: dict[int, tuple[Vector, Tensor]] = {}

    def set_params(self, params: Params) -> None:
        own = [node for node in self.region.inputs if node.kind is Kind.PARAM]
        self._params = {node: params[node.data, node.shape] for node in own}

    def forget(self) -> None:
        """Drop all that belongs to the last point."""
        self.inputs, self._linearization, self._gradient_linearization = {}, None, None

    def move(self, arrays: Sequence[Vector]) -> None:
        """Take the inputs that are not params. The arrays stay unchanged until `forget`."""
        nodes = [node for node in self.region.inputs if node.kind is not Kind.PARAM]
        tensors = transfer.upload(arrays, self.device)
        self.inputs = {
            node: tensor.view(node.shape) for node, tensor in zip(nodes, tensors, strict=True)
        } | self._params

    def values(self) -> Vector:
        return self.fetch(lambda: [flat(self.outputs())], [self.height])[0]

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
    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        """The Jacobian, with at least the wanted rows."""

    @abstractmethod
    def hessian_block(self) -> SparseBlock:
        """The Hessian of seed · outputs."""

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


def full_rectangle(rows: Indices, cols: Indices) -> Structure:
    check_size(len(rows) * len(cols), order=1)
    return np.repeat(rows, len(cols)), np.tile(cols, len(rows))


def full_triangle(cols: Indices) -> Structure:
    check_size(len(cols) * (len(cols) + 1) // 2, order=2)
    below, above = np.tril_indices(len(cols))
    return cols[below], cols[above]
