"""Symbolic derivatives of scalar expressions, by forward and reverse mode on the expression graph.

    Calculus([x, y]).gradients([call("sin", x * y)])    # [{x: y * cos(x * y), y: x * cos(x * y)}]

A Hessian is forward over reverse. A derivative that is zero by structure is left out, which is what makes patterns
exact.

A magnitude r = |u| has the slope 0 at zero, so the chain rule would find no curvature in r² or cos r there. But a
smooth g(r) is g(0) + g''(0) u² / 2, to second order, and that term is added wherever r is zero.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from nlpbridge.compiler.ir.expr import NUMBER, SYMBOL, Expr, factors_of, toposort_exprs
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.symbolic import call

Derivatives = dict[Expr, Expr]  # by symbol


class Calculus:
    """Differentiates with respect to the given symbols.

    With `zero_factors`, a factor that does not depend on them is a strong zero: sqrt(c * x) has no slope where c is 0.
    """

    def __init__(self, symbols: Iterable[Expr], zero_factors: bool = False) -> None:
        self._symbols, self._zero_factors = list(symbols), zero_factors
        self._partials: dict[Expr, list[tuple[Expr, Expr]]] = {}
        self._is_active = dict.fromkeys(self._symbols, True)
        self._tangents: dict[Expr, Derivatives] = {symbol: {symbol: symbol.pool.one} for symbol in self._symbols}

    def gradients(self, roots: Sequence[Expr]) -> list[Derivatives]:
        roots = [self._with_slopes_at_kinks(root) for root in roots] if self._has_root_of_symbol(roots) else roots
        # Reverse mode sweeps once per root. Forward mode shares its work between roots, so it wins the close cases.
        if 2 * len(roots) <= len(self._symbols):
            return [self._backward({root: root.pool.one}) for root in roots]
        return self._forward(roots)

    def hessian(self, weights: dict[Expr, Expr]) -> dict[tuple[Expr, Expr], Expr]:
        """One triangle of the Hessian of the sum of the keys times the values."""
        weights = dict(weights)
        for square, weight in self._terms_at_kinks(weights):
            _add_derivative(weights, square, weight)
        gradient = self._backward(weights)
        rows = zip(gradient, self._forward(list(gradient.values())), strict=True)
        return {(a, b): entry for a, row in rows for b, entry in row.items() if b.order <= a.order}

    def _terms_at_kinks(self, seeds: dict[Expr, Expr]) -> list[tuple[Expr, Expr]]:
        """For each magnitude under the weighted sum g of the seeds: its square, and g'' / 2 where it is zero."""
        exprs = toposort_exprs(seeds)
        # A function that divides by a magnitude, or takes its log, is not smooth at zero anyway.
        singular = {expr.args[-1] for expr in exprs if expr.op in ("div", "log")}
        magnitudes = [e for e in exprs if e.args and OPERATORS[e.op].squared and e not in singular]
        adjoints, found = self._adjoints(seeds) if magnitudes else {}, []
        for magnitude in filter(adjoints.__contains__, magnitudes):
            shares = {magnitude: 1.0} | {e: share for e in exprs if e in adjoints and (share := _share(e, magnitude))}
            slope = sum((adjoints[e] * share for e, share in shares.items()), magnitude.pool.zero)
            parts = Calculus(shares)._forward([slope])[0]
            curvature = sum((part * shares[e] for e, part in parts.items()), magnitude.pool.zero)
            if curvature is not magnitude.pool.zero:
                is_usable = call("and", call("ne", curvature, 0.0), call("abs", curvature) < math.inf)
                applies = call("and", call("eq", magnitude, 0.0), is_usable)
                square = OPERATORS[magnitude.op].squared(*magnitude.args)  # type: ignore[misc]
                found.append((square, call("mask", applies, 0.5 * call("stop_gradient", curvature))))
        return found

    def _has_root_of_symbol(self, roots: Sequence[Expr]) -> bool:
        return any(expr.op == "safe_sqrt" and expr.args[0].op == SYMBOL for expr in toposort_exprs(roots))

    def _with_slopes_at_kinks(self, root: Expr) -> Expr:
        """Add the terms at kinks for norms whose sum of squares is a symbol, having been cut for its width.

        Such a term is linear in that symbol, so it belongs to the first derivative.
        """
        terms = self._terms_at_kinks({root: root.pool.one})
        return sum((square * weight for square, weight in terms if square.op == SYMBOL), root)

    def _prepare(self, roots: Iterable[Expr]) -> None:
        """Find each new expression's derivatives by those operands that depend on the symbols."""
        for expr in toposort_exprs(roots, self._is_active):
            pairs = []
            rule = OPERATORS[expr.op].partials if expr.args else None
            if rule is not None and any(self._is_active[arg] for arg in expr.args):
                partials = [expr.pool.wrap(partial) for partial in rule(expr, *expr.args)]
                for factor in factors_of(expr) if self._zero_factors else ():
                    if factor.op != NUMBER and not self._is_active[factor]:
                        partials = [call("mask", call("ne", factor, 0.0), partial) for partial in partials]
                pairs = [
                    (arg, partial)
                    for arg, partial in zip(expr.args, partials, strict=True)
                    if self._is_active[arg] and partial is not expr.pool.zero
                ]
            self._partials[expr], self._is_active[expr] = pairs, bool(pairs)

    def _backward(self, seeds: dict[Expr, Expr]) -> Derivatives:
        adjoints = self._adjoints(seeds)
        return {symbol: adjoints[symbol] for symbol in self._symbols if symbol in adjoints}

    def _adjoints(self, seeds: dict[Expr, Expr]) -> dict[Expr, Expr]:
        self._prepare(seeds)
        adjoints = dict(seeds)
        for expr in reversed(toposort_exprs(seeds)):
            if expr in adjoints:
                for arg, partial in self._partials.get(expr, ()):
                    _add_derivative(adjoints, arg, adjoints[expr] * partial)
        return adjoints

    def _forward(self, roots: Sequence[Expr]) -> list[Derivatives]:
        self._prepare(roots)
        for expr in toposort_exprs(roots, self._tangents):
            tangent: Derivatives = {}
            for arg, partial in self._partials[expr]:
                for symbol, derivative in self._tangents[arg].items():
                    _add_derivative(tangent, symbol, partial * derivative)
            self._tangents[expr] = tangent
        return [self._tangents[root] for root in roots]


def _share(expr: Expr, magnitude: Expr) -> float:
    """How much of |u| is in a clamp of u at zero, which is (u ± |u|) / 2. In `Binomial` their kinks cancel."""
    u, zero = magnitude.args[0], magnitude.pool.zero
    if magnitude.op != "abs" or expr.op != "where" or expr.args[1:] != (zero, u) or expr.args[0].op != "lt":
        return 0.0
    return {(u, zero): 0.5, (zero, u): -0.5}.get(expr.args[0].args, 0.0)  # type: ignore[arg-type]


def _add_derivative(sums: Derivatives, key: Expr, term: Expr) -> None:
    total = sums.pop(key) + term if key in sums else term
    if total is not term.pool.zero:
        sums[key] = total
