"""Elementwise operations of a dense stage, fused so that a whole activation has one derivative."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from nlpbridge.compiler.autodiff.symbolic import Calculus
from nlpbridge.compiler.ir.expr import NUMBER, SYMBOL, Expr, Pool, toposort_exprs
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.dense.point import Point

LONGEST_FORMULA = 40


def fused_nodes(region: Region) -> set[Node]:
    """The nodes that need no step of their own: those within a function of one active tensor."""
    users: dict[Node, list[Node]] = {node: [] for node in region.nodes}
    source: dict[Node, Node] = {}
    length: dict[Node, int] = {}
    for node in region.nodes:
        for arg in node.args:
            users.get(arg, []).append(node)
        active = [arg for arg in node.args if arg.active]
        if node.kind is not Kind.ELEMENTWISE or not node.active or any(arg.shape != node.shape for arg in active):
            continue
        sources, total = {source.get(arg, arg) for arg in active}, 1 + sum(length.get(arg, 0) for arg in set(active))
        if len(sources) == 1 and total <= LONGEST_FORMULA:
            source[node], length[node] = sources.pop(), total
    fused = {node for node in source if all(source.get(user) is source[node] for user in users[node])}
    return fused.difference(region.outputs)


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
        self._calculus = Calculus(exprs[operand] for operand in self.operands if operand.active)
        self.strong_zeros = any(
            expr.args and OPERATORS[expr.op].has_strong_zeros for expr in toposort_exprs([self.value])
        )
        self._numbers: dict[Expr, Tensor] = {}

    @cached_property
    def slopes(self) -> dict[Node, Expr]:
        return {symbol.value: slope for symbol, slope in self._calculus.gradients([self.value])[0].items()}

    @cached_property
    def curvatures(self) -> dict[tuple[Node, Node], Expr]:
        """One triangle of the second derivatives."""
        found = self._calculus.hessian({self.value: self.value.pool.one})
        return {(a.value, b.value): curvature for (a, b), curvature in found.items()}

    def is_linear(self) -> bool:
        """Whether the slopes read only constants."""
        return all(expr.value.is_constant for expr in toposort_exprs(self.slopes.values()) if expr.op == SYMBOL)

    def evaluate(self, expr: Expr, point: Point) -> Tensor:
        if expr.op == SYMBOL:
            return point.values[expr.value]
        if expr.op == NUMBER:
            if expr not in self._numbers:
                self._numbers[expr] = torch.tensor(expr.value, dtype=torch.float64, device=self._device)
            return self._numbers[expr]
        if expr not in point.scratch:
            operator, operands = OPERATORS[expr.op].evaluate, [self.evaluate(arg, point) for arg in expr.args]
            value = operator(*operands)
            if point.strong_zeros and value.requires_grad:  # autograd would multiply an unused NaN by zero
                value = operator(*[torch.where(value.isfinite(), operand, operand.detach()) for operand in operands])
            point.scratch[expr] = value
        return point.scratch[expr]

    def scale(self, tensor: Tensor, operand: Node, point: Point) -> Tensor:
        """`tensor` times the slope by that operand."""
        slope = self.slopes[operand]
        if slope is slope.pool.one:
            return tensor
        factor = self.evaluate(slope, point)
        return point.masked(factor, tensor * factor) if self.strong_zeros else tensor * factor
