"""A stage: a part of a problem that PyTorch or LAPACK evaluates, and that the chain rule sees only from outside.

In `(net(x) - y).square().sum()`, a large `net` is a stage, and the rest is compiled around its results. At each new
point the engine calls `forget` and `move`, and then asks for values, products or sparse matrices, as NumPy arrays.

A stage's rows are its outputs, and its columns its active inputs (those that depend on the variables), each flattened
and in order. A *seed* holds one weight per output, and starts a backward pass.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.ir.graph import Kind, Node, Shape
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.nlp import Indices, Mask, Structure, Vector

ParamLeaves = Mapping[tuple[int, Shape], Tensor]  # by their nodes' offsets and shapes


class SparseBlock(NamedTuple):
    """A pattern, and the function that computes its entries.

    A Hessian's is the lower triangle, and its `compute` takes a seed.
    """

    rows: Indices
    cols: Indices
    compute: Callable[..., Vector]


class Stage(ABC):
    is_affine = False

    def __init__(self, region: Region) -> None:
        self.region = region
        self.moving = [node for node in region.inputs if node.kind is not Kind.PARAM]
        self.active = [node for node in region.inputs if node.active]
        self.height, self.width = sum(node.size for node in region.outputs), sum(node.size for node in self.active)

    def own_params(self, params: ParamLeaves) -> dict[Node, Tensor]:
        return {node: params[node.data, node.shape] for node in self.region.inputs if node.kind is Kind.PARAM}

    @abstractmethod
    def set_params(self, params: ParamLeaves) -> None: ...

    @abstractmethod
    def forget(self) -> None:
        """Drop all that belongs to the last point."""

    @abstractmethod
    def move(self, arrays: Sequence[Vector]) -> None:
        """Take the `moving` inputs. The arrays stay unchanged until `forget`."""

    @abstractmethod
    def values(self) -> Vector: ...

    @abstractmethod
    def vjp(self, seed: Vector) -> list[Vector]:
        """The gradient of seed · outputs, for each active input."""

    @abstractmethod
    def jvp(self, direction: Sequence[Vector]) -> Vector: ...

    @abstractmethod
    def hvp(self, seed: Vector, direction: Sequence[Vector]) -> list[Vector]:
        """The Hessian of seed · outputs times the direction, for each active input."""

    @abstractmethod
    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        """The Jacobian, with at least the wanted rows."""

    @abstractmethod
    def hessian_block(self) -> SparseBlock:
        """The Hessian of seed · outputs."""


def full_rectangle(rows: Indices, cols: Indices) -> Structure:
    check_size(len(rows) * len(cols), order=1)
    return np.repeat(rows, len(cols)), np.tile(cols, len(rows))


def full_triangle(cols: Indices) -> Structure:
    check_size(len(cols) * (len(cols) + 1) // 2, order=2)
    below, above = np.tril_indices(len(cols))
    return cols[below], cols[above]
