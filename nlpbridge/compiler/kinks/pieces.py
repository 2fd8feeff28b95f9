"""Recognises the nodes that are the largest, or the least, of a few pieces.

abs(u)                       the largest of u and -u
where(u < 1, 1, u)           the largest of u and 1; `clamp` is recorded like this
where(0 < u, u, 0.1 * u)     the largest of u and 0.1 u, as in `leaky_relu`
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from nlpbridge.compiler.ir.graph import Kind, Node

MOST_FACTORS = 4  # around the operand, in one branch of a `where`


class Piece(NamedTuple):
    """`slope * node + offset`, which broadcasts to the kink's shape."""

    node: Node
    slope: float = 1.0
    offset: float = 0.0


class Kink(NamedTuple):
    """The largest of the pieces where `bend` is positive, and the least where it is negative."""

    bend: Node | float  # it does not vary, but may depend on the params
    pieces: tuple[Piece, ...]
    hinge: Node | None = None  # if there is one, the kink lies where this is zero, and is itself zero there


def as_kink(node: Node, varying: Container[Node]) -> Kink | None:
    """`varying` has the nodes that depend on the variables."""
    if node.kind is not Kind.ELEMENTWISE:
        return None
    first = node.args[0]
    if node.data == "abs":
        return _magnitude(first)
    if node.data == "relu":
        return _extreme(1.0, first, node.graph.number(0.0))
    if node.data in ("maximum", "minimum"):
        return _extreme(1.0 if node.data == "maximum" else -1.0, *node.args)
    if node.data in ("sqrt", "safe_sqrt") and first.is_operator("square"):
        return _magnitude(first.args[0])
    if node.data == "where" and (first.is_operator("lt") or first.is_operator("le")):
        return _choice(first.args[0], first.args[1], node.args[1], node.args[2], varying)
    return None


def _magnitude(operand: Node) -> Kink:
    return Kink(1.0, (Piece(operand), Piece(operand, -1.0)), operand)


def _extreme(bend: float, a: Node, b: Node) -> Kink:
    for own, other in ((a, b), (b, a)):
        if other.is_constant and not other.shape and other.data == -bend * math.inf:  # as in `clamp(0, inf)`
            return Kink(bend, (Piece(own),))
    return Kink(bend, (Piece(a), Piece(b)), a if _is_zero(b) else b if _is_zero(a) else None)


def _is_zero(node: Node) -> bool:
    return node.is_constant and not (node.data.any() if node.shape else node.data)


def _choice(low: Node, high: Node, chosen: Node, other: Node, varying: Container[Node]) -> Kink | None:
    """`chosen` where `low < high`, and `other` elsewhere. That is a kink if the two meet where `low == high`."""
    if (chosen, other) in ((high, low), (low, high)):
        return _extreme(1.0 if chosen is high else -1.0, chosen, other)

    def slope_of(branch: Node, depth: int = MOST_FACTORS) -> Node | float | None:
        """The factor by which the branch is a multiple of `high - low`."""
        if _is_zero(branch):
            return 0.0
        for sign, a, b in ((1.0, high, low), (-1.0, low, high)):
            if (branch is a and _is_zero(b)) or (branch.is_operator("sub") and branch.args == (a, b)):
                return sign
        if depth and (branch.is_operator("mul") or branch.is_operator("div")):
            inner, factor = branch.args[::-1] if branch.data == "mul" and branch.args[1] in varying else branch.args
            if factor not in varying and (slope := slope_of(inner, depth - 1)) is not None:
                return slope * factor if branch.data == "mul" else slope / factor
        return None

    above = slope_of(chosen)
    below = None if above is None else slope_of(other)
    if above is None or below is None:
        return None
    return Kink(
        above - below, (Piece(chosen), Piece(other)), low if _is_zero(high) else high if _is_zero(low) else None
    )
