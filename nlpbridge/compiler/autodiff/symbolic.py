"""Symbolic derivatives of scalar expressions, by forward and reverse mode on the expression graph.

    Calculus([x, y]).gradients([call("sin", x * y)])    # [{x: y * cos(x * y), y: x * cos(x * y)}]

A Hessian is forward over reverse. A derivative that is zero by structure is left out, which is what makes patterns
exact.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from nlpbridge.compiler.ir.expr import Expr, toposort_exprs
from nlpbridge.compiler.ir.operators import OPERATORS

Derivatives = dict[Expr, Expr]  # by symbol


class Calculus:
    """Differentiates with respect to the given symbols."""

    def __init__(self, symbols: Iterable[Expr]) -> None:
        self._symbols = list(symbols)
        self._partials: dict[Expr, list[tuple[Expr, Expr]]] = {}
        self._is_active = dict.fromkeys(self._symbols, True)
        self._tangents: dict[Expr, Derivatives] = {symbol: {symbol: symbol.pool.one} for symbol in self._symbols}

    def gradients(self, roots: Sequence[Expr]) -> list[Derivatives]:
        # Reverse mode sweeps once per root. Forward mode shares its work between roots, so it wins the close cases.
        if 2 * len(roots) <= len(self._symbols):
            return [self._backward({root: root.pool.one}) for root in roots]
        return self._forward(roots)

    def hessian(self, weights: dict[Expr, Expr]) -> dict[tuple[Expr, Expr], Expr]:
        """One triangle of the Hessian of the sum of the keys times the values."""
        gradient = self._backward(weights)
        rows = zip(gradient, self._forward(list(gradient.values())), strict=True)
        return {(a, b): entry for a, row in rows for b, entry in row.items() if b.order <= a.order}

    def _prepare(self, roots: Iterable[Expr]) -> None:
        """Find each new expression's derivatives by those operands that depend on the symbols."""
        for expr in toposort_exprs(roots, self._is_active):
            pairs = []
            rule = OPERATORS[expr.op].partials if expr.args else None
            if rule is not None and any(self._is_active[arg] for arg in expr.args):
                partials = map(expr.pool.wrap, rule(expr, *expr.args))
                pairs = [
                    (arg, partial)
                    for arg, partial in zip(expr.args, partials, strict=True)
                    if self._is_active[arg] and partial is not expr.pool.zero
                ]
            self._partials[expr], self._is_active[expr] = pairs, bool(pairs)

    def _backward(self, seeds: dict[Expr, Expr]) -> Derivatives:
        self._prepare(seeds)
        adjoints = dict(seeds)
        for expr in reversed(toposort_exprs(seeds)):
            if expr in adjoints:
                for arg, partial in self._partials.get(expr, ()):
                    _add_derivative(adjoints, arg, adjoints[expr] * partial)
        return {symbol: adjoints[symbol] for symbol in self._symbols if symbol in adjoints}

    def _forward(self, roots: Sequence[Expr]) -> list[Derivatives]:
        self._prepare(roots)
        for expr in toposort_exprs(roots, self._tangents):
            tangent: Derivatives = {}
            for arg, partial in self._partials[expr]:
                for symbol, derivative in self._tangents[arg].items():
                    _add_derivative(tangent, symbol, partial * derivative)
            self._tangents[expr] = tangent
        return [self._tangents[root] for root in roots]


def _add_derivative(sums: Derivatives, key: Expr, term: Expr) -> None:
    total = sums.pop(key) + term if key in sums else term
    if total is not term.pool.zero:
        sums[key] = total
