"""The signs that a node can take, from the graph, the variables' bounds and the params' values.

A set of signs is a sum of NEGATIVE, ZERO and POSITIVE. It holds even if every kink beneath the node has been replaced
by a variable, which may lie anywhere beyond the kink's pieces. Whatever is read of the bounds and params is noted.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nlpbridge.compiler.capture.decisions import all_of
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.kinks.survey import KinkSurvey, origins
from nlpbridge.nlp import Indices, Vector

NEGATIVE, ZERO, POSITIVE, ANY = 1, 2, 4, 7

_KEEPING = frozenset({"expm1", "log1p", "sinh", "asinh", "tanh", "atan", "erf"})
_POSITIVE = frozenset({"exp", "softplus", "sigmoid", "cosh"})
_EVEN = frozenset({"square", "sqrt", "safe_sqrt", "abs"})


def signs_within(lower: Vector, upper: Vector) -> NDArray[np.uint8]:
    """For each variable. A fixed one counts as unknown, since its value tends to change with each solve."""
    signs = NEGATIVE * (lower < 0) + ZERO * ((lower <= 0) & (upper >= 0)) + POSITIVE * (upper > 0)
    return np.where(lower == upper, ANY, signs).astype(np.uint8)


def negated(signs: int) -> int:
    return (signs & ZERO) | POSITIVE * bool(signs & NEGATIVE) | NEGATIVE * bool(signs & POSITIVE)


def _product(a: int, b: int) -> int:
    return (b if a & POSITIVE else 0) | (negated(b) if a & NEGATIVE else 0) | (a & ZERO)


def _sum(a: int, b: int) -> int:
    either = (a | b) & ~ZERO
    return ANY if either == NEGATIVE | POSITIVE else either | (a & b & ZERO)


class Signs:
    """`evaluate` gives the value of a node that does not depend on the variables."""

    def __init__(self, survey: KinkSurvey, of_variables: NDArray[np.uint8], evaluate: Callable[[Node], Any]) -> None:
        self._survey, self._of_variables, self._evaluate = survey, of_variables, evaluate
        self._known: dict[Node, int] = {}
        self.assumed: dict[Node, Any] = {}  # truths about the params, with their values
        self.read_variables: list[Indices] = []  # the groups of variables whose signs, taken together, were read

    def _holds(self, truth: Node) -> Any:
        if truth.is_constant:
            return truth.tensor().numpy(force=True) != 0
        if truth not in self.assumed:
            self.assumed[truth] = self._evaluate(truth)
        return self.assumed[truth] != 0

    def of_factor(self, factor: Node) -> tuple[Any, Any] | None:
        """Where a product with it rises with its other factor, and where it falls. None if that is not known.

        A param that is zero counts as positive, so that switching a term off needs no other proof.
        """
        if factor in self._survey.varying:
            signs = self.of(factor)
            return (signs == POSITIVE, signs == NEGATIVE) if signs in (POSITIVE, NEGATIVE) else None
        if factor.is_constant:
            values = factor.tensor().numpy(force=True) if factor.shape else np.float64(factor.data)
            return values > 0, values < 0
        rises = self._holds(factor >= 0.0)
        return rises, ~rises

    def of_given(self, node: Node | float) -> int:
        """For all the entries of what does not depend on the variables."""
        if not isinstance(node, Node) or node.is_constant:
            values = np.asarray(node.tensor().numpy(force=True) if isinstance(node, Node) else node)
            return int(NEGATIVE * (values < 0).any() + ZERO * (values == 0).any() + POSITIVE * (values > 0).any())
        if self._holds(all_of([node >= 0.0])):
            return ZERO | POSITIVE
        return NEGATIVE | ZERO if self._holds(all_of([node <= 0.0])) else ANY

    def of(self, node: Node) -> int:
        """For all its entries together."""
        known, active = self._known, self._survey.active
        if node not in known:
            for each in toposort([node], lambda each: each in active and each not in known and not _is_slice(each)):
                if each not in known:
                    known[each] = self._derived(each) if each in active else self._passive(each)
        return known[node]

    def _passive(self, node: Node) -> int:
        return self.of_given(node) if node.is_constant else ANY

    def _derived(self, node: Node) -> int:
        if node.kind is Kind.VARIABLE or _is_slice(node):
            leaf, _, entries = (
                next(origins(node, np.arange(node.size))) if node.args else (node, 0, np.arange(node.size))
            )
            self.read_variables.append(leaf.data + entries)
            return int(np.bitwise_or.reduce(self._of_variables[leaf.data + entries]))
        signs = [self._known[arg] for arg in node.args]
        if node.kind in (Kind.VIEW, Kind.GATHER):
            return reduce(or_, signs)
        if node.kind in (Kind.SUM, Kind.CUMSUM):
            return _sum(signs[0], signs[0])
        if node.kind is Kind.SPARSE:
            return _sum(*[signs[0] | ZERO] * 2) if (node.data.data > 0).all() else ANY
        if node.kind is Kind.MATMUL or node.is_operator("mul") or node.is_operator("div"):
            return self._of_product(node, signs)
        return self._elementwise(node, signs) if node.kind is Kind.ELEMENTWISE else ANY

    def _of_product(self, node: Node, signs: list[int]) -> int:
        varying = self._survey.varying
        if any(own == ANY and arg in varying for arg, own in zip(node.args, signs, strict=True)):
            return ANY
        if node.data == "div" and node.args[1] in varying and signs[1] not in (POSITIVE, NEGATIVE):
            return ANY
        a, b = (own if arg in varying else self.of_given(arg) for arg, own in zip(node.args, signs, strict=True))
        return _sum(_product(a, b), _product(a, b))

    def _elementwise(self, node: Node, signs: list[int]) -> int:
        name, first, kink = node.data, signs[0], self._survey.kinks.get(node)
        if name in _EVEN:
            return POSITIVE | (ZERO if first not in (POSITIVE, NEGATIVE) else 0)
        if kink is not None:
            if kink.bend not in (1.0, -1.0) or any(piece[1:] != (1.0, 0.0) for piece in kink.pieces):
                return ANY
            turned = (lambda own: own) if kink.bend == 1.0 else negated
            pieces = [turned(self.of(piece.node)) for piece in kink.pieces]
            return turned(
                POSITIVE if POSITIVE in pieces else ANY if all(own & NEGATIVE for own in pieces) else ZERO | POSITIVE
            )
        if name in ("add", "sub"):
            return _sum(first, signs[1] if name == "add" else negated(signs[1]))
        if name == "where":
            return signs[1] | signs[2]
        if name == "pow" and not first & NEGATIVE:
            return first | POSITIVE
        return first if name in _KEEPING else POSITIVE if name in _POSITIVE else ANY


def _is_slice(node: Node) -> bool:
    return node.kind is Kind.VIEW and node.args[0].kind is Kind.VARIABLE
