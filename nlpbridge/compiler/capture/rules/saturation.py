"""Finite derivatives where an infinite operand gives a finite result, which then no longer changes.

    1 / (1 + exp(z))            at z = 800, where exp overflows
    exp(p * log(dose / c))      at a dose of zero

The chain rule would multiply zero by infinity. So at such entries the result goes through `stop_gradient`, and the
strong zero of a `where` keeps the NaN out. Only an operand with a cause of infinity just beneath it pays for that.
pytorch/constant_entries.py does the same under autograd.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce

from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.pytorch.constant_entries import LEVELS_OFF_BEYOND, NEAR_OVERFLOW, NEGLIGIBLE
from nlpbridge.pytorch.torch_internals import names

DEPTH = 8  # operations searched for a cause
MOST_JOINED = 8  # tensors in a `cat` or `stack` that is searched
# A divisor beyond the first is multiplied by the second, as is the dividend. Powers of two round nothing.
LARGE_DIVISOR, SHRINKING = 2.0**400, 2.0**-600

_GROWING = names("exp expm1 cosh sinh")
_KEEPING_INFINITY = _GROWING | names("add sub mul div square sqrt pow log log1p abs")

Cause = Callable[[], Node]  # builds the condition under which it makes an infinity


def quotient(a: Node | float, b: Node | float) -> Node:
    """a / b, of which at least one is a node."""
    if not isinstance(b, Node) or (is_far := _far_entries(b)) is None:
        return call("div", a, b)
    # The derivatives pass through 1 / b², which would underflow long before b overflows.
    factor = call("stop_gradient", call("where", call("abs", b) > LARGE_DIVISOR, SHRINKING, 1.0))
    return _held((a * factor) / (b * factor), is_far, call("abs", b) * NEGLIGIBLE > call("abs", b.graph.wrap(a)))


def vanishing(result: Node, *operands: Node | float) -> Node:
    """The result of `exp` or `pow`, which may reach zero as one of these operands grows."""
    for operand in operands:
        if isinstance(operand, Node) and (is_far := _far_entries(operand)) is not None:
            result = _held(result, is_far, result < NEGLIGIBLE, result > -NEGLIGIBLE)
    return result


def raised(base: Node | float, exponent: Node | float) -> Node:
    """`pow`. Its slope at a base of zero may be infinite, but does not count if a datum keeps the base there."""
    result = vanishing(call("pow", base, exponent), base, exponent)
    for datum in _zero_factors(base, DEPTH) if isinstance(base, Node) and base.active else ():
        result = _held(result, call("eq", datum, 0.0), call("eq", result, 0.0))
    return result


def levelling_off(operator: str, x: Node) -> Node:
    """One of the operators in LEVELS_OFF_BEYOND."""
    result, is_far = call(operator, x), _far_entries(x)
    if is_far is None:
        return result
    return _held(result, is_far, call("abs", x) > LEVELS_OFF_BEYOND[operator], call("abs", result) < 3.0)


def _held(result: Node, *conditions: Node) -> Node:
    is_flat = call("stop_gradient", reduce(lambda a, b: call("and", a, b), conditions))  # the two sides join smoothly
    return call("where", is_flat, call("stop_gradient", result), result)


def _far_entries(x: Node) -> Node | None:
    """Where something that `x` is made from is infinite, or nearly so. None if nothing is expected to be."""
    causes = list(_causes(x, DEPTH, set())) if x.active else []
    return reduce(lambda a, b: call("or", a, b), (cause() for cause in causes)) if causes else None


def _causes(x: Node, depth: int, seen: set[Node]) -> Iterator[Cause]:
    """A pole in the variables is no cause: 1 / (1 + 1 / v) is not flat at v = 0."""
    if x in seen or not depth:
        return
    seen.add(x)

    def is_huge() -> Node:
        return call("abs", x) > NEAR_OVERFLOW

    if x.is_constant:
        if x.data.isinf().any() if x.shape else math.isinf(x.data):
            yield is_huge
    elif x.kind in (Kind.VIEW, Kind.SUM, Kind.GATHER) and len(x.args) <= MOST_JOINED:
        if any(any(_causes(arg, depth - 1, set())) for arg in x.args):
            yield is_huge
    elif x.is_operator("where") and x.args[1].is_operator("stop_gradient"):
        yield from _causes(x.args[2], depth, seen)  # a result of `_held`
    elif x.kind is Kind.ELEMENTWISE and x.data in _KEEPING_INFINITY:
        if x.data in _GROWING:
            yield is_huge
        elif x.data == "pow" and not _is_modest(x.args[1]):
            yield lambda: call("and", is_huge(), call("ne", x.args[0], 0.0))
        if x.data in ("log", "div") or x.data == "pow" and not _is_modest(x.args[1]):
            for datum in _zero_factors(x.args[x.data == "div"], depth):
                yield lambda datum=datum: call("eq", datum, 0.0)  # type: ignore[misc]
        operands = x.args[:1] if x.data == "div" else x.args
        beneath = [cause for arg in operands for cause in _causes(arg, depth - 1, seen)]
        yield from beneath
        if beneath and x.data in ("mul", "square", "pow"):  # these overflow before their operands do
            yield is_huge


def _is_modest(exponent: Node) -> bool:
    return exponent.is_constant and not exponent.shape and 0 <= exponent.data <= 4


def _zero_factors(x: Node, depth: int) -> Iterator[Node]:
    """The data that may be zero, and that make `x` zero whatever the variables are."""
    if x.is_constant:
        if not (x.data.all() if x.shape else x.data):
            yield x
    elif not x.active:
        yield x
    elif depth and x.kind is Kind.ELEMENTWISE and x.data in ("mul", "div", "square", "sqrt"):
        for factor in x.args if x.data == "mul" else x.args[:1]:
            yield from _zero_factors(factor, depth - 1)
