"""Elementwise operations of a dense stage, fused so that a whole activation has one derivative.

`h * sigmoid(h)` is two nodes, but a function of the one tensor `h`. As a single expression it is differentiated
symbolically, and the tangents of `h`, which are many times its size, are scaled once and not once per node.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from nlpbridge.compiler.autodiff.symbolic import Calculus
from nlpbridge.compiler.ir.expr import (
    NUMBER,
    SYMBOL,
    Expr,
    Pool,
    has_fixed_factor,
    has_strong_zeros,
    is_steep,
    toposort_exprs,
)
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.dense.point import PointCache

# Room for the usual activations, while a long chain is cut before its derivatives swell or `evaluate` recurses deeply.
LONGEST_FORMULA = 40


def fused_nodes(region: Region) -> set[Node]:
    """The inner nodes of elementwise functions of one active tensor. Each is part of its user's formula."""
    users: dict[Node, list[Node]] = {node: [] for node in region.nodes}
    source: dict[Node, Node] = {}  # the one tensor that a node is an elementwise function of
    length: dict[Node, int] = {}
    for node in region.nodes:
        for arg in node.args:
            users.get(arg, []).append(node)
        active = [arg for arg in node.args if arg.active]
        if node.kind is not Kind.ELEMENTWISE or not node.active or any(arg.shape != node.shape for arg in active):
            continue
        sources, size = {source.get(arg, arg) for arg in active}, 1 + sum(length.get(arg, 0) for arg in set(active))
        if len(sources) == 1 and size <= LONGEST_FORMULA:
            source[node], length[node] = sources.pop(), size
    fused = {node for node in source if all(source.get(user) is source[node] for user in users[node])}
    return fused.difference(region.outputs)


def magnitudes(region: Region) -> set[Node]:
    """Nodes with a kink at zero. Each user's formula repeats them, since the curvature there needs both together."""
    return {node for node in region.nodes if node.kind is Kind.ELEMENTWISE and OPERATORS[node.data].squared}


class Formula:
    """A node's value as one expression of its `operands`."""

    def __init__(self, node: Node, fused: set[Node], device: torch.device) -> None:
        self.node, self._device, pool = node, device, Pool()
        self.operands: list[Node] = []
        exprs: dict[Node, Expr] = {}
        for part in toposort([node], lambda part: part is node or part in fused):
            if part is node or part in fused:
                exprs[part] = pool.exact(part.data, *(exprs[arg] for arg in part.args))
            elif part.is_constant and not part.shape:
                exprs[part] = pool.wrap(part.data)
            else:
                exprs[part] = pool.symbol(part)
                self.operands.append(part)
        self.value = exprs[node]
        active, fixed = ([exprs[x] for x in self.operands if x.active is side] for side in (True, False))
        self.is_steep, self.has_fixed_factor = is_steep([self.value]), has_fixed_factor([self.value], active, fixed)
        self._calculus = Calculus(active, zero_factors=self.is_steep)
        self.strong_zeros = has_strong_zeros([self.value])
        self._numbers: dict[Expr, Tensor] = {}

    @cached_property
    def partials(self) -> dict[Node, Expr]:
        """The derivative by each active operand."""
        return {symbol.value: partial for symbol, partial in self._calculus.gradients([self.value])[0].items()}

    @cached_property
    def second_partials(self) -> dict[tuple[Node, Node], Expr]:
        """One triangle of the second derivatives."""
        found = self._calculus.hessian({self.value: self.value.pool.one})
        return {(a.value, b.value): second_partial for (a, b), second_partial in found.items()}

    def is_linear(self) -> bool:
        """Whether the partial derivatives read only constants."""
        return all(expr.value.is_constant for expr in toposort_exprs(self.partials.values()) if expr.op == SYMBOL)

    def evaluate(self, expr: Expr, point: PointCache) -> Tensor:
        if expr.op == SYMBOL:
            return point.values[expr.value]
        if expr.op == NUMBER:
            if expr not in self._numbers:
                self._numbers[expr] = torch.tensor(expr.value, dtype=torch.float64, device=self._device)
            return self._numbers[expr]
        if expr not in point.scratch:
            operator, operands = OPERATORS[expr.op].evaluate, [self.evaluate(arg, point) for arg in expr.args]
            value = operator(*operands)
            if point.strong_zeros and value.requires_grad:
                # Autograd has no strong zeros, so cut the entries that are not finite out of its graph.
                value = operator(*[torch.where(value.isfinite(), operand, operand.detach()) for operand in operands])
            point.scratch[expr] = value
        return point.scratch[expr]

    def scale(self, tensor: Tensor, operand: Node, point: PointCache) -> Tensor:
        """`tensor` times the partial derivative by that operand."""
        partial = self.partials[operand]
        if partial is partial.pool.one:
            return tensor
        factor = self.evaluate(partial, point)
        product = point.masked(tensor, tensor * factor)
        return point.masked(factor, product) if self.strong_zeros or self.has_fixed_factor else product

    def adjoint(self, adjoint: Tensor, operand: Node, point: PointCache) -> Tensor:
        """The operand's adjoint, given the result's."""
        if operand.shape == self.node.shape:
            return self.scale(adjoint, operand, point)
        if not operand.shape and not point.strong_zeros:  # a dot product needs no temporary
            factor = self.evaluate(self.partials[operand], point)
            if factor.shape == adjoint.shape and factor.is_contiguous() and adjoint.is_contiguous():
                return adjoint.view(-1).dot(factor.view(-1))
        return self.scale(adjoint, operand, point).sum_to_size(operand.shape)
