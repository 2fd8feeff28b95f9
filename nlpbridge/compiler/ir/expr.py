"""Scalar expressions, hash-consed and simplified as they are built.

    pool = Pool()
    x, y = pool.symbol("x"), pool.symbol("y")
    (2 * x) * (3 * y)       # 6 * (x * y)
    x * y - y * x           # 0

Python's operators simplify, and are for derivatives. `Pool.exact` does not, and is for the user's own arithmetic.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch

from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.reporting import shortened
from nlpbridge.compiler.ir.symbolic import Symbolic

NUMBER, SYMBOL = "number", "symbol"
_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}  # each with its precedence


class Expr(Symbolic):
    """A number, a symbol, or an operator on earlier expressions. Equal expressions are one object.

    `order` counts the pool's expressions as they are made, so sorting by it puts operands first.
    """

    __slots__ = ("args", "op", "order", "pool", "value")

    def __init__(self, pool: Pool, op: str, args: tuple[Expr, ...], value: Any, order: int) -> None:
        self.pool, self.op, self.args, self.value, self.order = pool, op, args, value, order

    def build(self, operator: str, operands: tuple[Any, ...]) -> Expr:
        return self.pool.simplified(operator, [self.pool.wrap(operand) for operand in operands])

    # Differentiation is nearly all sums and products, so these two go straight to the pool.
    def __add__(self, other: Expr | float) -> Expr:
        return self.pool.sum(self, self.pool.wrap(other))

    def __mul__(self, other: Expr | float) -> Expr:
        return self.pool.product(self, self.pool.wrap(other))

    def factored(self) -> tuple[float, Expr]:
        """A finite number and an expression whose product this is."""
        if self.op == NUMBER and math.isfinite(self.value):
            return self.value, self.pool.one
        if self.op == "mul" and self.args[0].op == NUMBER and math.isfinite(self.args[0].value):
            return self.args[0].value, self.args[1]
        return 1.0, self

    def __repr__(self) -> str:
        """As a formula. Each part is cut short, since shared parts could make it exponentially long."""
        texts: dict[Expr, str] = {}
        for expr in toposort_exprs([self]):
            texts[expr] = shortened(_formula(expr, [texts[arg] for arg in expr.args]))
        return texts[self]


def _formula(expr: Expr, operands: list[str]) -> str:
    if not expr.args:
        return f"{expr.value:g}" if expr.op == NUMBER else str(expr.value)
    if expr.op not in _INFIX:
        return f"{expr.op}({', '.join(operands)})"
    sign, precedence = _INFIX[expr.op]
    for side, arg in enumerate(expr.args):
        if arg.op in _INFIX and _INFIX[arg.op][1] < precedence + side:  # operators associate to the left
            operands[side] = f"({operands[side]})"
    return f" {sign} ".join(operands)


class Pool:
    """Builds expressions, in the normal form `factor * mask(condition, body)`.

    With the number outermost, derivatives that differ by a factor share one body, which a kernel computes once.
    With the mask next, a masked zero is never multiplied by anything, so a NaN in the body cannot get past it.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], Expr] = {}
        self.zero, self.one = self.wrap(0.0), self.wrap(1.0)

    def wrap(self, operand: Expr | float) -> Expr:
        if isinstance(operand, Expr):
            return operand
        return self._intern((NUMBER, float(operand).hex()), NUMBER, (), float(operand))

    def symbol(self, name: Any) -> Expr:
        return self._intern((SYMBOL, name), SYMBOL, (), name)

    def exact(self, operator: str, *args: Expr) -> Expr:
        """The operation as written, so that it rounds as it does in PyTorch."""
        if operator in ("add", "mul", "and", "or") and _rank(args[1]) < _rank(args[0]):
            args = args[::-1]
        return self._intern((operator, *args), operator, args, None)

    def simplified(self, operator: str, args: list[Expr]) -> Expr:
        if operator == "add":
            return self.sum(args[0], args[1])
        if operator == "sub":
            return self.sum(args[0], self.product(self.wrap(-1.0), args[1]))
        if operator == "mul":
            return self.product(args[0], args[1])
        if all(arg.op == NUMBER for arg in args):
            operands = (torch.tensor(arg.value, dtype=torch.float64, device="cpu") for arg in args)
            return self.wrap(OPERATORS[operator].evaluate(*operands).item())
        if operator == "div":
            return self.product(args[0], self._reciprocal(args[1]))
        if operator == "mask":
            factor, mask, body = self._split(args[1])
            return self._join(factor, self._both(args[0], mask), body)
        if operator == "pow" and args[1] in (self.zero, self.one):
            return args[0] if args[1] is self.one else self.one
        return self.exact(operator, *args)

    def _intern(self, key: tuple[Any, ...], op: str, args: tuple[Expr, ...], value: Any) -> Expr:
        found = self._known.get(key)
        if found is None:
            found = self._known[key] = Expr(self, op, args, value, len(self._known))
        return found

    def _split(self, expr: Expr) -> tuple[float, Expr, Expr]:
        """The factor, condition and body of the normal form. The condition is 1 where there is no mask."""
        factor, body = expr.factored()
        return (factor, *body.args) if body.op == "mask" else (factor, self.one, body)  # type: ignore[return-value]

    def _join(self, factor: float, mask: Expr, body: Expr) -> Expr:
        if factor == 0 or mask is self.zero:
            return self.zero
        if mask is not self.one:
            body = self.exact("mask", mask, body)
        if body is self.one:
            return self.wrap(factor)
        return body if factor == 1 else self.exact("mul", self.wrap(factor), body)

    def _both(self, a: Expr, b: Expr) -> Expr:
        """The conjunction of two conditions."""
        if a is self.one or a is b or (b.op == "and" and a in b.args):
            return b
        if b is self.one or (a.op == "and" and b in a.args):
            return a
        return self.zero if self.zero in (a, b) or _opposite(a, b) else self.exact("and", a, b)

    def _reciprocal(self, expr: Expr) -> Expr:
        factor, body = expr.factored()
        if factor == 0:
            return self.wrap(math.inf)
        return self._join(1 / factor, self.one, body if body is self.one else self.exact("div", self.one, body))

    def product(self, a: Expr, b: Expr) -> Expr:
        (factor_a, mask_a, a), (factor_b, mask_b, b) = self._split(a), self._split(b)
        body = b if a is self.one else a if b is self.one else self.exact("mul", a, b)
        return self._join(factor_a * factor_b, self._both(mask_a, mask_b), body)

    def sum(self, first: Expr, second: Expr) -> Expr:
        terms = self._split(first), self._split(second)
        if terms[1][2].order < terms[0][2].order:
            terms = terms[::-1]
        (factor_a, mask_a, a), (factor_b, mask_b, b) = terms
        if factor_a == 0 or factor_b == 0:
            return self._join(*terms[factor_a == 0])
        if a is b and mask_a is mask_b:
            return self._join(factor_a + factor_b, mask_a, a)
        common = factor_a if abs(factor_a) == abs(factor_b) else math.copysign(1.0, factor_a)
        if mask_a is mask_b:
            mask, mask_a, mask_b = mask_a, self.one, self.one
        elif self.one in (mask_a, mask_b) or _opposite(mask_a, mask_b):
            mask = self.one
        else:
            mask = self.exact("or", mask_a, mask_b)
        body = self.exact("add", self._join(factor_a / common, mask_a, a), self._join(factor_b / common, mask_b, b))
        return self._join(common, mask, body)


def _rank(expr: Expr) -> int:
    return -1 if expr.op == NUMBER else expr.order


def _opposite(a: Expr, b: Expr) -> bool:
    return (a.op == "not" and a.args[0] is b) or (b.op == "not" and b.args[0] is a)


def factors_of(expr: Expr) -> tuple[Expr, ...]:
    """The operands that make the expression zero by being zero."""
    return expr.args if expr.op == "mul" else expr.args[:1] if expr.op == "div" else ()


def has_strong_zeros(roots: Iterable[Expr]) -> bool:
    """Whether a `where` or the like ignores an operand at some points."""
    return any(expr.args and OPERATORS[expr.op].has_strong_zeros for expr in toposort_exprs(roots))


def is_steep(roots: Iterable[Expr]) -> bool:
    """Whether a first or second derivative may be infinite where the value is finite, as a square root's is."""

    def is_smooth_power(expr: Expr) -> bool:
        return expr.op == "pow" and expr.args[1].op == NUMBER and expr.args[1].value >= 2

    return any(e.args and OPERATORS[e.op].is_steep and not is_smooth_power(e) for e in toposort_exprs(roots))


def has_fixed_factor(roots: Iterable[Expr], active: Iterable[Expr], fixed: Iterable[Expr]) -> bool:
    """Whether something that reads `active` symbols is multiplied by something that reads `fixed` ones alone."""
    varies, is_given = set(active), set(fixed)
    for expr in toposort_exprs(roots):
        if not varies.isdisjoint(expr.args):
            varies.add(expr)
            if not is_given.isdisjoint(factors_of(expr)):
                return True
        elif not is_given.isdisjoint(expr.args):
            is_given.add(expr)
    return False


def toposort_exprs(roots: Iterable[Expr], known: Iterable[Expr] = ()) -> list[Expr]:
    """All that the roots need beyond what is known, operands first."""
    seen, found, stack = set(known), [], list(roots)
    while stack:
        expr = stack.pop()
        if expr not in seen:
            seen.add(expr)
            found.append(expr)
            stack.extend(expr.args)
    return sorted(found, key=lambda expr: expr.order)
