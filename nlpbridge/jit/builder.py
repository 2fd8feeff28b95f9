"""Writes the body of one LLVM function, an operation at a time, and refuses operands of the wrong types."""

from __future__ import annotations

import ast
import math
import struct
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

from nlpbridge.jit import subset
from nlpbridge.jit.subset import (
    ARRAY_TYPES,
    Bytes,
    CInt,
    Flags,
    Floats,
    Ints,
    Longs,
    Quad,
    Routine,
    Shorts,
    is_record,
    parameters,
    words_in,
)

_QUAD = "<4 x double>"
_MACHINE_TYPES = {int: "i64", CInt: "i32", float: "double", Quad: _QUAD, type(None): "i64"}
_ELEMENTS = {Flags: "i8", Bytes: "i8", Shorts: "i16", Ints: "i32", Longs: "i64", Floats: "double"}
_ON_INTS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_ON_INTS |= {ast.LShift: "shl", ast.RShift: "ashr"}
_ON_FLOATS = {ast.Add: "fadd contract", ast.Sub: "fsub contract", ast.Mult: "fmul contract", ast.Div: "fdiv"}
_ARITHMETIC: dict[Any, dict[Any, str]] = {int: _ON_INTS, float: _ON_FLOATS, Quad: _ON_FLOATS}
_COMPARISONS: dict[Any, tuple[str, str]] = {ast.Eq: ("eq", "oeq"), ast.NotEq: ("ne", "une"), ast.Lt: ("slt", "olt")}
_COMPARISONS |= {ast.LtE: ("sle", "ole"), ast.Gt: ("sgt", "ogt"), ast.GtE: ("sge", "oge")}
DECLARATIONS = f"""
@static_words = internal global [8 x i64] zeroinitializer
declare double @llvm.fabs.f64(double)
declare double @llvm.sqrt.f64(double)
declare double @llvm.log.f64(double)
declare double @llvm.pow.f64(double, double)
declare {_QUAD} @llvm.fabs.v4f64({_QUAD})
"""


def double(value: float) -> str:
    """A float as an exact literal."""
    return "0x" + struct.pack(">d", value).hex()


def machine_type(kind: Any) -> str:
    return _MACHINE_TYPES.get(kind, "ptr")


class Value(NamedTuple):
    text: str
    kind: Any

    def __str__(self) -> str:
        return f"{machine_type(self.kind)} {self.text}"


class Builder:
    """Each operation has Python's meaning. `refuse` raises, given the reason why one cannot."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.lines: list[str] = []
        self._refuse, self._count = refuse, 0

    def fresh(self) -> str:
        self._count += 1
        return f"t.{self._count}"

    def emit(self, instruction: str) -> str:
        name = "%" + self.fresh()
        self.lines.append(f"{name} = {instruction}")
        return name

    def op(self, instruction: str, kind: Any) -> Value:
        return Value(self.emit(instruction), kind)

    def jump(self, target: str, then_start: str) -> None:
        self.lines += [f"br label %{target}", f"{then_start}:"]

    def expect(self, value: Value, *kinds: Any) -> Value:
        if value.kind not in kinds:
            self._refuse(f"{value.kind} stands where {' or '.join(map(str, kinds))} is needed")
        return value

    # Arrays and named tuples. A place in an array is its element type and its address.

    def address(self, array: Value, index: Value) -> tuple[str, str]:
        element = _ELEMENTS[self.expect(array, *ARRAY_TYPES).kind]
        if self.expect(index, int).text.startswith("-"):
            self._refuse("an index must not be negative")
        return element, self.emit(f"getelementptr inbounds {element}, {array}, {index}")

    def load(self, place: tuple[str, str]) -> Value:
        element, address = place
        loaded = self.emit(f"load {element}, ptr {address}")
        if element in ("i64", "double"):
            return Value(loaded, int if element == "i64" else float)
        return self.op(f"{'sext' if element == 'i32' else 'zext'} {element} {loaded} to i64", int)

    def store(self, place: tuple[str, str], value: Value) -> None:
        element, address = place
        self.expect(value, float if element == "double" else int)
        text = value.text if element in ("i64", "double") else self.emit(f"trunc {value} to {element}")
        self.lines.append(f"store {element} {text}, ptr {address}")

    def field(self, record: Value, name: str) -> Value:
        fields = parameters(record.kind) if is_record(record.kind) else {}
        if name not in fields:
            self._refuse(f"there is no field {name}")
        kinds = list(fields.values())
        offset = sum(map(words_in, kinds[: list(fields).index(name)]))
        address = self.op(f"getelementptr i64, {record}, i64 {offset}", fields[name])
        if is_record(address.kind):
            return address
        # A tuple never changes, so its fields need not be loaded again after each store.
        return self.op(f"load {machine_type(address.kind)}, ptr {address.text}, !invariant.load !{{}}", address.kind)

    # Numbers.

    def constant(self, number: object) -> Value:
        if isinstance(number, float):
            return Value(double(number), float)
        if not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**63:
            self._refuse(f"{number!r} is neither a float nor a 64-bit int")
        return Value(str(int(number)), int)

    def compare(self, operator: type[ast.cmpop], a: Value, b: Value) -> str:
        if operator not in _COMPARISONS:
            self._refuse("this comparison is not in the subset")
        on_ints, on_floats = _COMPARISONS[operator]
        self.expect(b, self.expect(a, int, float).kind)
        return self.emit(f"{'icmp ' + on_ints if a.kind is int else 'fcmp ' + on_floats} {a}, {b.text}")

    def arithmetic(self, operator: ast.operator, a: Value, b: Value) -> Value:
        self.expect(b, self.expect(a, int, float, Quad).kind)
        if a.kind is int and isinstance(operator, ast.FloorDiv | ast.Mod):
            # The processor rounds towards zero, and Python down.
            rest = self.emit(f"srem {a}, {b.text}")
            signs_differ = self.emit(f"icmp slt i64 {self.emit(f'xor i64 {rest}, {b.text}')}, 0")
            too_high = self.emit(f"and i1 {signs_differ}, {self.emit(f'icmp ne i64 {rest}, 0')}")
            whole, mend = (rest, b.text) if isinstance(operator, ast.Mod) else (self.emit(f"sdiv {a}, {b.text}"), "-1")
            return self.op(f"add i64 {whole}, {self.emit(f'select i1 {too_high}, i64 {mend}, i64 0')}", int)
        if type(operator) not in _ARITHMETIC[a.kind]:
            self._refuse(f"this operator is not in the subset for {a.kind}")
        return self.op(f"{_ARITHMETIC[a.kind][type(operator)]} {a}, {b.text}", a.kind)

    def builtin(self, function: Any, arguments: list[Value]) -> Value:
        match arguments:
            case [a, b] if function in (min, max):
                second_wins = self.compare(ast.Lt if function is min else ast.Gt, b, a)
                return self.op(f"select i1 {second_wins}, {b}, {a}", a.kind)
            case [a] if function is abs and a.kind is int:
                return self.builtin(max, [a, self.op(f"sub i64 0, {a.text}", int)])
            case [a] if function is abs and a.kind in (float, Quad):
                name = "f64" if a.kind is float else "v4f64"
                return self.op(f"call {machine_type(a.kind)} @llvm.fabs.{name}({a})", a.kind)
            case [a] if function is float:
                return self.op(f"sitofp {self.expect(a, int)} to double", float)
            case [a] if function in (math.sqrt, math.log):
                return self.op(f"call double @llvm.{function.__name__}.f64({self.expect(a, float)})", float)
            case [a, b] if function is math.pow:
                return self.op(f"call double @llvm.pow.f64({self.expect(a, float)}, {self.expect(b, float)})", float)
        return self._refuse("this call is not in the subset")

    def on_quads(self, function: Routine, a: Value, *rest: Value) -> Value:
        if function is subset.load_quad:
            return self.op(f"load {_QUAD}, ptr {self.address(a, rest[0])[1]}, align 8", Quad)
        if function is subset.store_quad:
            self.lines.append(f"store {rest[1]}, ptr {self.address(a, rest[0])[1]}, align 8")
            return Value("0", type(None))
        if function is subset.splat:
            return self._shuffle(self.op(f"insertelement {_QUAD} poison, {a}, i32 0", Quad), (0, 0, 0, 0))
        if function is subset.larger:
            return self.op(f"select <4 x i1> {self.emit(f'fcmp ogt {rest[0]}, {a.text}')}, {rest[0]}, {a}", Quad)
        for order in ((2, 3, 0, 1), (1, 0, 3, 2)):
            other = self._shuffle(a, order)
            is_sum = function is subset.quad_sum
            a = self.op(f"fadd {a}, {other.text}", Quad) if is_sum else self.on_quads(subset.larger, a, other)
        return self.op(f"extractelement {a}, i32 0", float)

    def _shuffle(self, quad: Value, order: tuple[int, ...]) -> Value:
        return self.op(f"shufflevector {quad}, {quad}, <4 x i32> <{', '.join(f'i32 {k}' for k in order)}>", Quad)
