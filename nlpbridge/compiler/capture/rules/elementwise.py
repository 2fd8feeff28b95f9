"""Rules for operations that act entry by entry."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.saturation import levelling_off, quotient, raised, vanishing
from nlpbridge.compiler.capture.rules.site import Site, rule, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.pytorch.constant_entries import LEVELS_OFF_BEYOND
from nlpbridge.pytorch.corrections.zeros import SINC_SERIES_BELOW, sinc_series
from nlpbridge.pytorch.torch_internals import names

Operand = Node | float

# Integer powers up to this become a few multiplications, which vectorise and are cheaper than a call of pow.
LARGEST_UNROLLED_POWER = 16

for _name in names(
    "sqrt log log1p sin cos tan asin acos atan2 sinh cosh asinh acosh atanh "
    "abs hypot fmod maximum minimum relu floor ceil trunc lt le eq ne"
):
    rule(_name)(partial(call, _name))
for _name in LEVELS_OFF_BEYOND:
    rule(_name)(partial(levelling_off, _name))

rule("gt")(lambda a, b: call("lt", b, a))
rule("ge")(lambda a, b: call("le", b, a))
rule("neg")(lambda x: -x)
rule("exp")(lambda x: vanishing(call("exp", x), x))
rule("reciprocal")(lambda x: quotient(1.0, x))
rule("rsqrt")(lambda x: quotient(1.0, call("sqrt", x)))
rule("exp2")(lambda x: raised(2.0, x))
rule("log2")(lambda x: call("log", x) / math.log(2))
rule("log10")(lambda x: call("log", x) / math.log(10))
rule("sign", "sgn")(lambda x: (x > 0.0) - (x < 0.0))
rule("frac")(lambda x: x - call("trunc", x))
rule("round")(
    lambda x, decimals=0: call("round", x * 10.0**decimals) / 10.0**decimals if decimals else call("round", x)
)
rule("lerp")(lambda start, end, weight: start + weight * (end - start))
rule("addcmul")(lambda x, a, b, value=1: x + scaled(a * b, value))
rule("addcdiv")(lambda x, a, b, value=1: x + scaled(quotient(a, b), value))
rule("isnan")(lambda x: call("ne", x, x))
rule("isinf")(lambda x: call("eq", call("abs", x), math.inf))
rule("where")(partial(call, "where"))
rule("masked_fill")(lambda x, mask, value: call("where", mask, value, x))
rule("logical_not")(lambda x: call("eq", x, 0.0))
rule("logical_and")(lambda a, b: call("and", truth(a), truth(b)))
rule("logical_or")(lambda a, b: call("or", truth(a), truth(b)))
rule("logical_xor")(lambda a, b: call("ne", truth(a), truth(b)))
rule("clone", "conj_physical", "_conj_physical", "lift_fresh_copy")(lambda x, **_: x)
rule("zero")(lambda x: x.graph.number(0.0))
rule("add")(lambda a, b, alpha=1: a + scaled(b, alpha))
rule("sub")(lambda a, b, alpha=1: a - scaled(b, alpha))
rule("rsub")(lambda a, b, alpha=1: b - scaled(a, alpha))


def truth(x: Node) -> Node:
    return call("ne", x, 0.0)


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


@site_rule("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
def _bitwise(site: Site, *args: Any) -> Any:
    if site.result.dtype is not torch.bool:
        return NotImplemented
    return call({"bitwise_xor": "ne"}.get(site.name, site.name.removeprefix("bitwise_")), *map(site.node, args))


@site_rule("_to_copy", "copy", "fill")
def _convert(site: Site, *args: Any, **_: Any) -> Node:
    source = args[0] if site.name == "_to_copy" else args[1]
    is_real = source.is_floating_point() if isinstance(source, Tensor) else isinstance(source, float)
    to_integer = not site.result.is_floating_point() and site.result.dtype is not torch.bool
    return call("trunc", site.node(source)) if is_real and to_integer else site.node(source)


def _is_norm(x: Operand, depth: int = 4) -> bool:
    """Whether `x` is a magnitude or the root of a quadratic, perhaps scaled or reshaped."""
    if not isinstance(x, Node) or not depth:
        return False
    if x.kind is Kind.VIEW or x.is_operator("div"):
        return _is_norm(x.args[0], depth - 1)
    if x.is_operator("mul"):
        return any(_is_norm(arg, depth - 1) for arg in x.args)
    if x.is_operator("sqrt"):
        return _has_a_product(x.args[0])
    return x.kind is Kind.ELEMENTWISE and OPERATORS[x.data].squared is not None


def _has_a_product(x: Node, depth: int = 6) -> bool:
    """Whether a product of varying factors is among the last few operations that made `x`."""
    if x.is_operator("square") or (x.kind is Kind.MATMUL or x.is_operator("mul")) and all(a.active for a in x.args):
        return True
    return depth > 0 and any(_has_a_product(arg, depth - 1) for arg in x.args[:2] if arg.active)


def square(x: Node) -> Node:
    """x². A squared norm is smooth at zero although the norm is not, so it is written without the square root."""
    if not _is_norm(x):
        return x * x
    if x.kind is Kind.VIEW:
        return views.view(square(x.args[0]), x.shape, *x.data)
    if x.is_operator("sqrt"):
        return x.args[0] + call("where", call("stop_gradient", x.args[0] < 0.0), math.nan, 0.0)
    squared = OPERATORS[x.data].squared
    return call(x.data, *map(square, x.args)) if squared is None else squared(*x.args)


@rule("mul")
def _mul(a: Node, b: Operand) -> Node:
    if a is b:
        return square(a)
    if isinstance(b, Node) and _is_norm(b) and a.is_operator("mul") and b in a.args:
        return a.args[a.args[0] is b] * square(b)
    return a * b


@rule("div", "true_divide")
def divide(a: Node, b: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return quotient(a, b)
    if rounding_mode == "trunc":
        return call("trunc", a / b)
    return call("round", (a - remainder(a, b)) / b)


@rule("remainder")
def remainder(a: Operand, b: Operand) -> Node:
    rest = call("fmod", a, b)
    sign = (b > 0.0) - (b < 0.0)
    return call("where", rest * sign < 0.0, rest + b, rest)


@rule("pow")
def power(x: Any, exponent: Operand) -> Node:
    if isinstance(exponent, Node):
        if not exponent.is_constant or exponent.shape:
            return raised(x, exponent)
        exponent = float(exponent.data)
    if abs(exponent) == 0.5:
        return call("sqrt", x) if exponent > 0 else quotient(1.0, call("sqrt", x))
    if not abs(exponent) <= LARGEST_UNROLLED_POWER or exponent != int(exponent):
        return call("pow", x, exponent) if exponent >= 2 else raised(x, exponent)
    if exponent < 0:
        return power(quotient(1.0, x), -exponent)  # the slope of 1 / xⁿ passes through x⁻²ⁿ, which overflows sooner
    if exponent <= 1:
        return x if exponent else views.expand(x.graph.number(1.0), x.shape)
    return x * power(x, exponent - 1) if exponent % 2 else power(square(x), exponent // 2)


@rule("sinc")
def _sinc(x: Node) -> Node:
    near = call("stop_gradient", call("abs", x) < SINC_SERIES_BELOW)  # the two sides join smoothly
    angle = math.pi * call("where", near, 1.0, x)
    return call("where", near, sinc_series(call("where", near, x, 0.0)), call("sin", angle) / angle)


@rule("clamp")
def clamp(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if min is not None:
        x = call("where", x < min, min, x)
    return x if max is None else call("where", x > max, max, x)


rule("floor_divide")(lambda a, b: divide(a, b, rounding_mode="floor"))
rule("clamp_min")(lambda x, min: clamp(x, min=min))
rule("clamp_max")(lambda x, max: clamp(x, max=max))


@site_rule("xlogy", "special_xlog1py")
def _times_logarithm(site: Site, x: Any, y: Any) -> Node:
    factor, logarithm = site.node(x), call("log" if site.name == "xlogy" else "log1p", site.node(y))
    vanishes = call("and", call("eq", factor, 0.0), call("not", call("abs", logarithm) < math.inf))
    return call("where", vanishes, 0.0, factor * logarithm)


@rule("logaddexp")
def _log_add_exp(a: Node, b: Node) -> Node:
    shift = finite_shift(call("maximum", a, b))
    return shift + call("log", call("exp", a - shift) + call("exp", b - shift))


def finite_shift(largest: Node) -> Node:
    """What to subtract before `exp`. It cancels exactly, so it is not differentiated."""
    largest = call("stop_gradient", largest)
    return call("where", call("abs", largest) < math.inf, largest, 0.0)
