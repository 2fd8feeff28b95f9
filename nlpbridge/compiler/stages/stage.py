"""A stage: a part of a problem that PyTorch evaluates, and that the chain rule sees only from outside.

Its rows are its outputs, and its columns its active inputs, each flattened and in order.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.capture.faults import is_failed_evaluation
from nlpbridge.compiler.ir.graph import Kind, Node, Shape
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages import transfer
from nlpbridge.compiler.stages.tape import Colouring, Tape, flat
from nlpbridge.nlp import Indices, Mask, Structure, Vector

Params = Mapping[tuple[int, Shape], Tensor]  # by their nodes' offsets and shapes


class Block(NamedTuple):
    """A sparse matrix; of a Hessian, the lower triangle, whose `compute` takes the outputs' weights."""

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
        self._tape: Tape | None = None
        self._gradient_tape: tuple[Tensor, Tape] | None = None
        self._seeds: dict[int, tuple[Vector, Tensor]] = {}

    def set_params(self, params: Params) -> None:
        own = [node for node in self.region.inputs if node.kind is Kind.PARAM]
        self._params = {node: params[node.data, node.shape] for node in own}

    def forget(self) -> None:
        """Drop all that belongs to the last point."""
        self.inputs, self._tape, self._gradient_tape = {}, None, None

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
            return self.tape(2).transposed.vjp(flat(transfer.upload(direction, self.device)))

        return self.fetch(compute, [self.height])[0]

    def hvp(self, seed: Vector, direction: Sequence[Vector]) -> list[Vector]:
        def compute() -> list[Tensor]:
            return self.gradient_tape(self.seed(seed, 2)).vjp(flat(transfer.upload(direction, self.device)))

        return self.fetch(compute, [node.size for node in self.active])

    @abstractmethod
    def jacobian_block(self, wanted: Mask) -> Block:
        """At least the wanted rows."""

    @abstractmethod
    def hessian_block(self) -> Block: ...

    @abstractmethod
    def outputs(self) -> list[Tensor]: ...

    @abstractmethod
    def record(self) -> Tape:
        """The autograd graph from the active inputs to the flat outputs."""

    @abstractmethod
    def audit(self, order: int) -> None:
        """Raise unless derivatives of this order, where they are the user's own, can be trusted."""

    def backward(self, seed: Tensor) -> list[Tensor]:
        return self.tape(1).vjp(seed)

    def tape(self, order: int) -> Tape:
        if self._tape is None:
            self._tape = self.record()
        self.audit(order)
        return self._tape

    def gradient_tape(self, seed: Tensor) -> Tape:
        if self._gradient_tape is None or self._gradient_tape[0] is not seed:
            self._gradient_tape = seed, self.tape(2).of_gradient(seed)
        return self._gradient_tape[1]

    def seed(self, weights: Vector, order: int) -> Tensor:
        """The weights on the device. The latest of each order are kept, so the gradient's are sent only once."""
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

    def swept_jacobian(self, structure: Structure, colouring: Colouring | None = None) -> Block:
        passes = colouring or Colouring(*structure, self.height, False, self.device)
        return Block(*structure, lambda: self.fetch(lambda: [passes.values(self.tape(1))], [len(structure[0])])[0])

    def swept_hessian(self, structure: Structure) -> Block:
        passes, sizes = Colouring(*structure, self.width, True, self.device), [len(structure[0])]

        def compute(seed: Vector) -> Vector:
            return self.fetch(lambda: [passes.values(self.gradient_tape(self.seed(seed, 2)))], sizes)[0]

        return Block(*structure, compute)


def full_rectangle(rows: Indices, cols: Indices) -> Structure:
    check_size(len(rows) * len(cols), order=1)
    return np.repeat(rows, len(cols)), np.tile(cols, len(rows))


def full_triangle(cols: Indices) -> Structure:
    check_size(len(cols) * (len(cols) + 1) // 2, order=2)
    below, above = np.tril_indices(len(cols))
    return cols[below], cols[above]
