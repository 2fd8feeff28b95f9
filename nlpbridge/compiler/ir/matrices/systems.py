"""Solves with a matrix A, whose derivatives all come from one factorisation.

G is the inverse at this point, taken as a constant. The derivatives by A come from E = A - stop_gradient(A), which is
zero here but has all of A's derivatives. With e made likewise from b, to second order:

    A⁻¹ b = u + v + w,    u = G b,  v = G (e - E u),  w = -G E v
    log |det A| = its value + tr(Y) - tr(Y Y) / 2,    Y = G E

Products with E are native code on A's entries that are not zero, so no direction's dA is ever formed. Those with G
are stages, or for a small matrix scalar code too. Either way, pivoting is never differentiated.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Kind, Node, Opaque, Shape
from nlpbridge.compiler.ir.matrices import elimination
from nlpbridge.compiler.ir.matrices.entries import Entries
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.nlp import Indices

# With several right sides, the most entries in the Jacobian of G's products, and the most scalars in those with E.
MOST_FOR_MANY_SIDES = 2_000_000


@dataclass(frozen=True, eq=False, kw_only=True)
class Factorised(Opaque):
    """What a system's factorisation gives: an `InverseTimes`, or by its name "info" or "slogdet".

    The node's last argument is the system's entries. `function` serves inside a dense stage, and to trace a NaN.
    """

    system: MatrixSystem


@dataclass(frozen=True, eq=False, kw_only=True)
class InverseTimes(Factorised):
    """G or its transpose, times a matrix of that `width` which has the first argument at the flat `places`."""

    places: Indices = field(repr=False)
    width: int
    transposed: bool


def _without_slope(node: Node) -> Node:
    return call("stop_gradient", node) if node.active else node


def _placed(values: Node, places: Indices, shape: Shape) -> Node:
    """A batch of matrices, each zero but for its values at the flat `places`."""
    picked = np.zeros((shape[0], shape[1] * shape[2]), np.int64)
    picked[:, places] = views.addresses(1, (shape[0], len(places)))
    return views.gather([values.graph.number(0.0), values], picked.reshape(shape))


def _product(a: Node, b: Node) -> Node:
    """Of two batches, entry by entry, so that it stays native."""
    terms = views.reshape(a, (*a.shape, 1)) * views.reshape(b, (b.shape[0], 1, *b.shape[1:]))
    return views.reshape(algebra.sum_over(terms, [2]), (*a.shape[:2], b.shape[2]))


class MatrixSystem:
    """A batch of (n, n) matrices. If `is_definite`, they are symmetric, and fail unless positive definite."""

    def __init__(self, matrix: Entries, is_definite: bool = False) -> None:
        self.batch, self.size, _ = matrix.addresses.shape
        self.rows, self.cols = rows, cols = np.nonzero(matrix.pattern)
        self.is_definite = is_definite
        self._entries = _without_slope(matrix[:, rows, cols])
        active = matrix.are_active((slice(None), rows, cols)).any(0)
        self._active = rows[active], cols[active]
        varying = matrix[:, *self._active]
        self._change = varying - _without_slope(varying)  # E

    def info(self) -> Node:
        """Per matrix, as in PyTorch, 0 unless the factorisation fails."""
        return self._fact("info", 1)

    def can_solve(self, width: int) -> bool:
        """Whether a right side with that many columns is narrow enough."""
        return width == 1 or self.batch * self.size**2 * width <= MOST_FOR_MANY_SIDES

    def solve(self, right: Node, transposed: bool = False) -> Node:
        """For a (batch, n, k) right side."""
        (rows, cols), width = self._active[:: -1 if transposed else 1], right.shape[-1]

        def times_inverse(values: Node, rows: Indices, is_stationary: bool = False) -> Node:
            places = (rows[:, None] * width + np.arange(width)).reshape(-1)
            return self._times_inverse(values, places, width, transposed, is_stationary)

        def change_times(operand: Node, targets: Indices) -> Node:
            """The rows `targets` of E times the operand."""
            terms = views.reshape(self._change, (self.batch, len(rows), 1))
            terms = terms * views.gather([operand], views.addresses(0, operand.shape)[:, cols])
            sums = sp.coo_array(
                (np.ones(len(rows)), (np.searchsorted(targets, rows), np.arange(len(rows)))), (len(targets), len(rows))
            )
            return algebra.sparse_product(
                sp.kron(sp.eye_array(self.batch), sums), views.reshape(terms, (self.batch * len(rows), width))
            )

        everywhere, changed = np.arange(self.size), np.unique(rows)
        if not len(changed):
            return times_inverse(right, everywhere)
        fixed = _without_slope(right)
        value = times_inverse(fixed, everywhere)
        if right.active:
            first = times_inverse(
                right - fixed - views.reshape(change_times(value, everywhere), right.shape), everywhere
            )
        else:
            first = times_inverse(-change_times(value, changed), changed)
        return value + first - times_inverse(change_times(first, changed), changed, is_stationary=True)

    def has_slogdet(self) -> bool:
        """Whether the expansion of `slogdet` is small enough for this route."""
        return self.batch * self.size * len(self._active[0]) <= MOST_FOR_MANY_SIDES

    def slogdet(self) -> tuple[Node, Node]:
        """The determinant's sign, and log |det|."""
        rows, cols = self._active
        sign, value = (views.select(self._fact("slogdet", 2), 1, k) for k in range(2))
        if not len(rows):
            return sign, value
        changed, places = np.unique(cols, return_inverse=True)  # Y has no other columns, so needs no other rows
        product = self._times_inverse(self._change, rows * len(changed) + places, len(changed), False, False)
        square = views.addresses(0, product.shape)[:, changed]
        below, above = np.tril_indices(len(changed), -1)
        diagonal = views.gather([product], square.diagonal(0, 1, 2).copy())
        pairs = views.gather([product], square[:, below, above]) * views.gather([product], square[:, above, below])
        total = algebra.sum_over(diagonal - 0.5 * (diagonal * diagonal), [1]) - algebra.sum_over(pairs, [1])
        return sign, value + call("mask", sign, views.reshape(total, (self.batch,)))

    def dense(self, entries: Tensor) -> Tensor:
        matrices = entries.new_zeros(self.batch, self.size, self.size)
        matrices[:, self.rows, self.cols] = entries
        return matrices

    def _fact(self, name: str, count: int) -> Node:
        def function(entries: Tensor) -> Tensor:
            matrices = self.dense(entries)
            if name == "slogdet":
                return torch.stack(torch.linalg.slogdet(matrices), 1)
            factorise = torch.linalg.cholesky_ex if self.is_definite else torch.linalg.lu_factor_ex
            return factorise(matrices).info.to(entries.dtype)

        data = Factorised(name, function, False, system=self)
        return self._entries.graph.node(Kind.OPAQUE, (self._entries,), (self.batch, count), data, (self, name))

    def _times_inverse(self, values: Node, places: Indices, width: int, transposed: bool, is_stationary: bool) -> Node:
        function = partial(self._solve_densely, places, width, transposed)
        traits: dict[str, Any] = {"system": self, "places": places, "width": width, "transposed": transposed}
        data = InverseTimes("solve", function, values.active, curved=False, is_stationary=is_stationary, **traits)
        args = views.reshape(values, (self.batch, len(places))), self._entries
        key = self, places.tobytes(), transposed, is_stationary
        node = values.graph.node(Kind.OPAQUE, args, (self.batch, self.size * width), data, key)
        return views.reshape(node, (self.batch, self.size, width))

    def _solve_densely(self, places: Indices, width: int, transposed: bool, values: Tensor, entries: Tensor) -> Tensor:
        right, matrices = values.new_zeros(self.batch, self.size * width), self.dense(entries)
        right[:, places] = values
        return torch.linalg.solve_ex(matrices.mT if transposed else matrices, right.view(self.batch, -1, width)).result


class SmallSystem(MatrixSystem):
    """A system that is factorised by scalar code."""

    def __init__(self, matrix: Entries) -> None:
        super().__init__(matrix)
        self._matrices = _without_slope(matrix[...])

    def _fact(self, name: str, count: int) -> Node:
        return views.stack(
            elimination.slogdet(self._matrices) if name == "slogdet" else [elimination.info(self._matrices)], 1
        )

    def _times_inverse(self, values: Node, places: Indices, width: int, transposed: bool, is_stationary: bool) -> Node:
        right = _placed(values, places, (self.batch, self.size, width))
        matrices = views.transpose(self._matrices) if transposed else self._matrices
        if not (right.active and self._change.size):
            return elimination.solution(matrices, right)
        identity = views.expand(values.graph.constant(torch.eye(self.size, device="cpu")), matrices.shape)
        return _product(elimination.solution(matrices, identity), right)
