"""Elementary functions on vectors, by argument reduction and a polynomial: exp(x) = 2^k exp(x - k log 2).

The C library takes one number at a time, which would be most of a kernel's time. The commonest
functions are therefore reduced to a small interval and summed as Taylor series, to within a few
units in the last place. A vector with any entry out of their range goes to the C library.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from nlpbridge.compiler.codegen.emitter import Emitter, Operand

# Adding this rounds to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2.0**52
# Cody and Waite's reduction: each period is a sum of parts, all but the last short enough for exact multiples.
_LOG_TWO = (float.fromhex("0x1.62e42fee00000p-1"), float.fromhex("0x1.a39ef35793c76p-33"))
_HALF_PI = tuple(map(float.fromhex, ("0x1.921fb544p+0", "0x1.0b4611a6p-34", "0x1.3198a2e037073p-69")))


def _polynomial(code: Emitter, x: str, coefficients: Sequence[float]) -> str:
    total: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = code.intrinsic("fmuladd", total, x, coefficient)
    return code.number(total)


def _on_bits(code: Emitter, instruction: str, bits: str, number: int) -> str:
    return code.emit(f"{instruction} {code.integers} {bits}, splat (i64 {number})")


def _bits(code: Emitter, x: str) -> str:
    return code.emit(f"bitcast {code.vector} {x} to {code.integers}")


def _from_bits(code: Emitter, bits: str) -> str:
    return code.emit(f"bitcast {code.integers} {bits} to {code.vector}")


def _reduce(code: Emitter, x: str, period: Sequence[float]) -> tuple[str, str]:
    """Bits that end in the nearest whole number of periods, and what is left of x."""
    rounded = code.intrinsic("fmuladd", x, 1 / sum(period), _ROUNDER)
    whole = code.sub(rounded, _ROUNDER)
    for part in period:
        x = code.intrinsic("fmuladd", whole, -part, x)
    return _bits(code, rounded), x


def _exponential_parts(code: Emitter, x: str) -> tuple[str, str]:
    """A power of two, s, and a small q, with exp(x) = s + s q."""
    bits, rest = _reduce(code, x, _LOG_TWO)
    series = _polynomial(code, rest, [1 / math.factorial(k) for k in range(2, 14)])
    scale = _from_bits(code, _on_bits(code, "shl", _on_bits(code, "add", bits, 1023), 52))
    return scale, code.intrinsic("fmuladd", code.mul(rest, rest), series, rest)


def _exp(code: Emitter, x: str) -> str:
    scale, small = _exponential_parts(code, x)
    return code.intrinsic("fmuladd", scale, small, scale)


def _expm1(code: Emitter, x: str) -> str:
    scale, small = _exponential_parts(code, x)
    return code.intrinsic("fmuladd", scale, small, code.sub(scale, 1.0))


def _tanh(code: Emitter, x: str) -> str:
    less = _expm1(code, code.mul(-2.0, code.intrinsic("fabs", x)))
    return code.intrinsic("copysign", code.div(less, code.add(less, 2.0)), x)


def _sine(code: Emitter, x: str, quarter_turns: int) -> str:
    bits, rest = _reduce(code, x, _HALF_PI)
    bits, square = _on_bits(code, "add", bits, quarter_turns), code.mul(rest, rest)
    odd = _polynomial(code, square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, 9)])
    sine = code.intrinsic("fmuladd", code.mul(square, rest), odd, rest)
    cosine = _polynomial(code, square, [(-1) ** k / math.factorial(2 * k) for k in range(9)])
    size = code.select(_on_bits(code, "icmp eq", _on_bits(code, "and", bits, 1), 0), sine, cosine)
    return code.select(_on_bits(code, "icmp eq", _on_bits(code, "and", bits, 2), 0), size, code.mul(-1.0, size))


def _log(code: Emitter, x: str) -> str:
    """With x = 2^e m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    bits = _bits(code, x)
    exponent = _on_bits(code, "ashr", _on_bits(code, "sub", bits, 0x3FE6A09E667F3BCD), 52)  # the bits of sqrt(1/2)
    near_one = _from_bits(code, code.emit(f"sub {code.integers} {bits}, {_on_bits(code, 'shl', exponent, 52)}"))
    excess = code.sub(near_one, 1.0)
    ratio = code.div(excess, code.add(near_one, 1.0))
    square = code.mul(ratio, ratio)
    tail = code.mul(square, _polynomial(code, square, [2 / (2 * k + 1) for k in range(1, 11)]))
    small = code.intrinsic("fmuladd", ratio, code.sub(tail, excess), excess)
    whole = code.emit(f"sitofp {code.integers} {exponent} to {code.vector}")
    return code.intrinsic("fmuladd", whole, _LOG_TWO[0], code.intrinsic("fmuladd", whole, _LOG_TWO[1], small))


# Each formula, with the range in which it holds.
SERIES: dict[str, tuple[Callable[[Emitter, str], str], float, float]] = {
    "exp": (_exp, -708.0, 709.0),
    "expm1": (_expm1, -708.0, 709.0),
    "tanh": (_tanh, -350.0, 350.0),
    "sin": (lambda code, x: _sine(code, x, 0), -1e5, 1e5),
    "cos": (lambda code, x: _sine(code, x, 1), -1e5, 1e5),
    "log": (_log, 1e-307, 1e308),
}


def _lane_by_lane(code: Emitter, name: str, operands: Sequence[str]) -> str:
    code.support[f"@{name}"] = f"declare double @{name}({', '.join(['double'] * len(operands))})"
    result = "poison"
    for lane in range(code.width):
        numbers = [code.emit(f"extractelement {code.vector} {operand}, i32 {lane}") for operand in operands]
        value = code.emit(f"call double @{name}({', '.join(f'double {number}' for number in numbers)})")
        result = code.emit(f"insertelement {code.vector} {result}, double {value}, i32 {lane}")
    return result


def _define(function: str, name: str, arity: int, width: int, support: dict[str, str]) -> str:
    code, operands = Emitter(width, support), [f"%x{k}" for k in range(arity)]
    if name in SERIES:
        formula, least, most = SERIES[name]
        outside = code.emit(f"or {code.mask} {code.compare('ult', '%x0', least)}, {code.compare('ugt', '%x0', most)}")
        none = code.emit(f"icmp eq i{width} {code.emit(f'bitcast {code.mask} {outside} to i{width}')}, 0")
        code.lines.append(f"br i1 {none}, label %series, label %library\nseries:")
        code.lines.append(f"ret {code.vector} {formula(code, '%x0')}\nlibrary:")
    code.lines.append(f"ret {code.vector} {_lane_by_lane(code, name, operands)}")
    parameters = ", ".join(f"{code.vector} {operand}" for operand in operands)
    header = f'define internal {code.vector} {function}({parameters}) nounwind "min-legal-vector-width"="512" {{'
    return "\n".join([header, *code.lines, "}"])


def library_call(code: Emitter, name: str, operands: Sequence[str]) -> str:
    """A function of the C library, applied to vectors."""
    if code.width == 1:
        return _lane_by_lane(code, name, operands)
    function = f"@{name}.v{code.width}"
    if function not in code.support:
        code.support[function] = _define(function, name, len(operands), code.width, code.support)
    return code.call(function, *operands)
