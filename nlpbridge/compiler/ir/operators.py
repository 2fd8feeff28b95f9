"""The operator table: every scalar operation, with its value and its first derivatives.

Second derivatives come from differentiating the first. Truth values are the numbers 0 and 1.
`mask(c, u)` is `u` where `c` holds and otherwise exactly 0, even if `u` is NaN.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.ir.symbolic import call

Partials = Callable[..., tuple[Any, ...]]


@dataclass(frozen=True)
class Operator:
    """`partials(result, *operands)` gives one derivative per operand; None marks a step function.

    Unless the kernel generator has instructions for it, `name` is that of the C library's function.
    """

    name: str
    arity: int
    evaluate: Callable[..., Tensor]
    partials: Partials | None
    smooth: bool = True
    has_strong_zeros: bool = False  # ignores an operand at some points, where a NaN in it must stay out
    is_steep: bool = False  # has an infinite slope at a point where its value is finite
    # For a magnitude, which has a kink at zero: its square as a smooth function of the operands.
    squared: Callable[..., Any] | None = None


def _truth(compare: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: compare(*operands).to(torch.float64)


def _only_where(condition: Any) -> Any:
    return call("mask", condition, 1.0)


def _safe_sqrt(x: Tensor) -> Tensor:
    if not x.requires_grad:
        return x.sqrt()
    zero = x == 0
    return x.masked_fill(zero, 1.0).sqrt().masked_fill(zero, 0.0)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    if not (a.requires_grad or b.requires_grad):
        return torch.hypot(a, b)
    zero = (a == 0) & (b == 0)
    return torch.hypot(torch.where(zero, 1.0, a), b).masked_fill(zero, 0.0)


def _power_partials(y: Any, x: Any, p: Any) -> tuple[Any, Any]:
    # x⁰ has no slope even where 1 / x² overflows. Elsewhere it is not masked, since its slope changes with p.
    has_slope = call("ne", p, 0.0)
    if has_slope is not has_slope.pool.one and has_slope is not has_slope.pool.zero:
        has_slope = call("or", has_slope, x > 1e-150)
    by_base = call("mask", has_slope, p * call("pow", x, p - 1.0))
    return by_base, call("mask", call("ne", y, 0.0), y * call("log", x))


def _extreme_partials(y: Any, a: Any, b: Any) -> tuple[Any, Any]:
    share = call("where", call("eq", a, b), 0.5, 1.0)
    return call("mask", call("eq", y, a), share), call("mask", call("eq", y, b), share)


def _erf_derivative(x: Any) -> Any:
    return 2 / math.sqrt(math.pi) * call("exp", -(x * x))


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    inside = (index >= 0) & (index < table.numel())
    return table.take(torch.where(inside, index, 0).long()).masked_fill(~inside, math.nan)


def _searchsorted(table: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(table, x.detach().contiguous()).to(torch.float64)


_TABLE = [
    Operator("add", 2, torch.add, lambda y, a, b: (1.0, 1.0)),
    Operator("sub", 2, torch.sub, lambda y, a, b: (1.0, -1.0)),
    Operator("mul", 2, torch.mul, lambda y, a, b: (b, a)),
    Operator("div", 2, torch.div, lambda y, a, b: (1.0 / b, -(y * (1.0 / b)))),
    Operator("square", 1, torch.square, lambda y, x: (2.0 * x,)),
    Operator("sqrt", 1, torch.sqrt, lambda y, x: (0.5 * (1.0 / y),), is_steep=True),
    # The square root inside a norm: like PyTorch's, its derivative at zero is the subgradient 0.
    Operator(
        "safe_sqrt",
        1,
        _safe_sqrt,
        lambda y, x: (call("mask", call("ne", x, 0.0), 0.5 * (1.0 / y)),),
        smooth=False,
        squared=lambda x: x,
    ),
    Operator(
        "hypot",
        2,
        _hypot,
        lambda y, a, b: tuple(call("mask", call("ne", y, 0.0), side / y) for side in (a, b)),
        smooth=False,
        squared=lambda a, b: a * a + b * b,
    ),
    Operator("pow", 2, torch.pow, _power_partials, is_steep=True),
    Operator("exp", 1, torch.exp, lambda y, x: (y,)),
    Operator("expm1", 1, torch.expm1, lambda y, x: (call("exp", x),)),
    Operator("log", 1, torch.log, lambda y, x: (1.0 / x,)),
    Operator("log1p", 1, torch.log1p, lambda y, x: (1.0 / (1.0 + x),)),
    Operator("sigmoid", 1, torch.sigmoid, lambda y, x: (y * (1.0 - y),)),
    Operator("softplus", 1, lambda x: torch.nn.functional.softplus(x, 1, 40), lambda y, x: (call("sigmoid", x),)),
    Operator("sin", 1, torch.sin, lambda y, x: (call("cos", x),)),
    Operator("cos", 1, torch.cos, lambda y, x: (-call("sin", x),)),
    Operator("tan", 1, torch.tan, lambda y, x: (1.0 + y * y,)),
    Operator("asin", 1, torch.asin, lambda y, x: (1.0 / call("sqrt", 1.0 - x * x),), is_steep=True),
    Operator("acos", 1, torch.acos, lambda y, x: (-1.0 / call("sqrt", 1.0 - x * x),), is_steep=True),
    Operator("atan", 1, torch.atan, lambda y, x: (1.0 / (1.0 + x * x),)),
    Operator("atan2", 2, torch.atan2, lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b))),
    Operator("sinh", 1, torch.sinh, lambda y, x: (call("cosh", x),)),
    Operator("cosh", 1, torch.cosh, lambda y, x: (call("sinh", x),)),
    Operator("tanh", 1, torch.tanh, lambda y, x: (1.0 - y * y,)),
    Operator("asinh", 1, torch.asinh, lambda y, x: (1.0 / call("sqrt", x * x + 1.0),)),
    Operator("acosh", 1, torch.acosh, lambda y, x: (1.0 / call("sqrt", x * x - 1.0),), is_steep=True),
    Operator("atanh", 1, torch.atanh, lambda y, x: (1.0 / (1.0 - x * x),)),
    Operator("erf", 1, torch.erf, lambda y, x: (_erf_derivative(x),)),
    Operator("erfc", 1, torch.erfc, lambda y, x: (-_erf_derivative(x),)),
    Operator("abs", 1, torch.abs, lambda y, x: ((x > 0.0) - (x < 0.0),), smooth=False, squared=lambda x: x * x),
    Operator("fmod", 2, torch.fmod, lambda y, a, b: (1.0, -call("round", (a - y) / b)), smooth=False),
    Operator("maximum", 2, torch.maximum, _extreme_partials, smooth=False, has_strong_zeros=True),
    Operator("minimum", 2, torch.minimum, _extreme_partials, smooth=False, has_strong_zeros=True),
    Operator("relu", 1, torch.relu, lambda y, x: (_only_where(x > 0.0),), smooth=False, has_strong_zeros=True),
    Operator(
        "where",
        3,
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda y, c, a, b: (0.0, _only_where(c), _only_where(call("not", c))),
        has_strong_zeros=True,
    ),
    Operator(
        "mask",
        2,
        lambda c, u: torch.where(c != 0, u, 0.0),
        lambda y, c, u: (0.0, _only_where(c)),
        has_strong_zeros=True,
    ),
    Operator("floor", 1, torch.floor, None, smooth=False),
    Operator("ceil", 1, torch.ceil, None, smooth=False),
    Operator("trunc", 1, torch.trunc, None, smooth=False),
    Operator("round", 1, torch.round, None, smooth=False),
    Operator("lt", 2, _truth(torch.lt), None, smooth=False),
    Operator("le", 2, _truth(torch.le), None, smooth=False),
    Operator("eq", 2, _truth(torch.eq), None, smooth=False),
    Operator("ne", 2, _truth(torch.ne), None, smooth=False),
    Operator("not", 1, _truth(torch.logical_not), None),
    Operator("and", 2, _truth(torch.logical_and), None),
    Operator("or", 2, _truth(torch.logical_or), None),
    # The identity with no derivative, for a shift that cancels exactly, as in softmax.
    Operator("stop_gradient", 1, torch.detach, None),
    # These read a constant table. On tensors they are named by a WithTable. On scalars, their last two operands say
    # where the table starts among the program's, and how long it is.
    Operator("look_up", 3, _look_up, None),
    Operator("searchsorted", 3, _searchsorted, None, smooth=False),
]


class WithTable(str):
    """The name of an operator that reads this table, which leaves it one operand. It equals no plain name."""

    table: Tensor
    is_seamless = False  # for a search, that nothing which reads it jumps from one cell to the next

    def __new__(cls, name: str, table: Tensor) -> WithTable:
        self = super().__new__(cls, name)
        self.table = table
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WithTable) and other.table is self.table and str(other) == str(self)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((str(self), id(self.table)))


class _Operators(dict[str, Operator]):
    def __missing__(self, name: str) -> Operator:
        if not isinstance(name, WithTable):
            raise KeyError(name)
        plain = self[str(name)]
        return replace(plain, arity=1, evaluate=lambda x: plain.evaluate(name.table.to(x.device), x))


OPERATORS = _Operators({operator.name: operator for operator in _TABLE})
TRUTH_VALUED = frozenset({"lt", "le", "eq", "ne", "not", "and", "or"})
