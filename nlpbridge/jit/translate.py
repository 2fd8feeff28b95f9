"""Translates a small subset of Python to LLVM assembly.

Walks over millions of graph nodes cannot be vectorised, and Numba takes seconds to compile them.
The subset has ints, floats, one-dimensional arrays and named tuples of arrays, as annotated; `if`,
`while`, `for` over a `range`; `min`, `max` and `abs`; and calls of other such functions, which
return an int or nothing. Indices are not checked, and `//` needs operands that are not negative.
"""

from __future__ import annotations

import ast
import inspect
import struct
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Shorts = NDArray[np.uint16]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float64]
Routine = Callable[..., Any]

ARRAY_TYPES = {Bytes: np.uint8, Shorts: np.uint16, Ints: np.int32, Longs: np.int64, Floats: np.float64}
_ELEMENTS = {Bytes: "i8", Shorts: "i16", Ints: "i32", Longs: "i64", Floats: "double"}
_ON_INTS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "udiv", ast.BitAnd: "and", ast.BitOr: "or"}
_ON_INTS |= {ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr"}
_ON_FLOATS = {ast.Add: "fadd contract", ast.Sub: "fsub contract", ast.Mult: "fmul contract", ast.Div: "fdiv"}
_COMPARISONS = {ast.Eq: ("eq", "oeq"), ast.NotEq: ("ne", "une"), ast.Lt: ("slt", "olt"), ast.LtE: ("sle", "ole")}
_COMPARISONS |= {ast.Gt: ("sgt", "ogt"), ast.GtE: ("sge", "oge")}


def double(value: float) -> str:
    """A float as an exact literal."""
    return "0x" + struct.pack(">d", value).hex()


@cache
def parameters(owner: Any) -> dict[str, Any]:
    """The annotated parameters of a routine, or fields of a named tuple."""
    return {name: kind for name, kind in get_type_hints(owner).items() if name != "return"}


def machine_type(kind: Any) -> str:
    return "i64" if kind is int else "double" if kind is float else "ptr"


class Value(NamedTuple):
    text: str
    kind: Any

    def __str__(self) -> str:
        return f"{machine_type(self.kind)} {self.text}"


def translate(routine: Routine) -> str:
    """The definitions of the routine and of all that it calls."""
    pending, done = [routine], {}
    while pending:
        function = pending.pop()
        if function not in done:
            translator = _Translator(function)
            done[function] = translator.definition()
            pending += translator.callees
    return "\n".join(done.values())


class _Translator:
    def __init__(self, function: Routine) -> None:
        self._function = function
        self._kinds: dict[str, Any] = {}
        self._lines: list[str] = []
        self._loops: list[tuple[str, str]] = []
        self._count = 0
        self.callees: list[Routine] = []

    def definition(self) -> str:
        tree = ast.parse(inspect.getsource(self._function)).body[0]
        assert isinstance(tree, ast.FunctionDef)
        arguments = [Value(f"%given.{name}", kind) for name, kind in parameters(self._function).items()]
        for name, argument in zip(parameters(self._function), arguments, strict=True):
            self._assign_name(name, argument)
        self._block(tree.body)
        header = f"define internal i64 @{tree.name}({', '.join(map(str, arguments))}) nounwind {{"
        slots = [f"%{name} = alloca {machine_type(kind)}" for name, kind in self._kinds.items()]
        return "\n".join([header, *slots, *self._lines, "ret i64 0", "}"])

    def _fresh(self) -> str:
        self._count += 1
        return f"t.{self._count}"

    def _emit(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self._lines.append(f"{name} = {instruction}")
        return name

    def _jump(self, target: str, then_start: str) -> None:
        self._lines += [f"br label %{target}", f"{then_start}:"]

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Constant()):
                pass
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, result in zip(targets, [self._value(value) for value in values], strict=True):
                    self._assign(target, result)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(target, operator, value):
                self._assign(target, self._value(ast.BinOp(target, operator, value)))
            case ast.If(test, body, otherwise):
                yes, no, after = self._fresh(), self._fresh(), self._fresh()
                self._branch(test, yes, no, then_start=yes)
                self._block(body)
                self._jump(after, no)
                self._block(otherwise)
                self._jump(after, after)
            case ast.While(test, body):
                self._loop(test, body, [])
            case ast.For(ast.Name(name), ast.Call(ast.Name("range"), limits), body):
                start, stop, step = [*([] if len(limits) > 1 else [ast.Constant(0)]), *limits, ast.Constant(1)][:3]
                counter, last = ast.Name(name), ast.Name(self._fresh())
                self._assign(last, self._value(stop))
                self._assign(counter, self._value(start))
                test = ast.Compare(counter, [ast.Gt() if isinstance(step, ast.UnaryOp) else ast.Lt()], [last])
                self._loop(test, body, [ast.AugAssign(counter, ast.Add(), step)])
            case ast.Continue() | ast.Break():
                self._jump(self._loops[-1][isinstance(statement, ast.Break)], self._fresh())
            case ast.Return(value):
                self._lines += [f"ret {self._value(value or ast.Constant(0))}", f"{self._fresh()}:"]
            case _:
                raise NotImplementedError(ast.unparse(statement))

    def _loop(self, test: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        top, inside, bottom, after = (self._fresh() for _ in range(4))
        self._jump(top, top)
        self._branch(test, inside, after, then_start=inside)
        self._loops.append((bottom, after))
        self._block(body)
        self._loops.pop()
        self._jump(bottom, bottom)
        self._block(advance)
        self._jump(top, after)

    def _branch(self, test: ast.expr, yes: str, no: str, then_start: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes, then_start)
            case ast.BoolOp(operator, [*earlier, last]):
                for operand in earlier:
                    onward = self._fresh()
                    ways = (onward, no) if isinstance(operator, ast.And) else (yes, onward)
                    self._branch(operand, *ways, then_start=onward)
                self._branch(last, yes, no, then_start)
            case ast.Compare(left, [ast.In()], [ast.Tuple(options)]):
                tests: list[ast.expr] = [ast.Compare(left, [ast.Eq()], [option]) for option in options]
                self._branch(ast.BoolOp(ast.Or(), tests), yes, no, then_start)
            case ast.Compare(left, [operator], [right]):
                truth = self._compare(type(operator), self._value(left), self._value(right))
                self._lines += [f"br i1 {truth}, label %{yes}, label %{no}", f"{then_start}:"]
            case _:
                self._branch(ast.Compare(test, [ast.NotEq()], [ast.Constant(0)]), yes, no, then_start)

    def _compare(self, operator: type[ast.cmpop], a: Value, b: Value) -> str:
        on_ints, on_floats = _COMPARISONS[operator]
        return self._emit(f"{'icmp ' + on_ints if a.kind is int else 'fcmp ' + on_floats} {a}, {b.text}")

    def _assign_name(self, name: str, value: Value) -> None:
        if self._kinds.setdefault(name, value.kind) != value.kind:
            raise TypeError(f"{name} changes its type in {self._function.__name__}")
        self._lines.append(f"store {value}, ptr %{name}")

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._assign_name(target.id, value)
            return
        assert isinstance(target, ast.Subscript)
        element, address = self._element(target)
        text = value.text if element in ("i64", "double") else self._emit(f"trunc {value} to {element}")
        self._lines.append(f"store {element} {text}, ptr {address}")

    def _element(self, subscript: ast.Subscript) -> tuple[str, str]:
        array = self._value(subscript.value)
        element = _ELEMENTS[array.kind]
        return element, self._emit(f"getelementptr inbounds {element}, {array}, {self._value(subscript.slice)}")

    def _value(self, expression: ast.expr) -> Value:
        match expression:
            case ast.Constant(float(number)):
                return Value(double(number), float)
            case ast.Constant(int(number)):
                return Value(str(number), int)
            case ast.Name(name) if name in self._kinds:
                return Value(self._emit(f"load {machine_type(self._kinds[name])}, ptr %{name}"), self._kinds[name])
            case ast.Name(name):
                return self._value(ast.Constant(self._function.__globals__[name]))
            case ast.Attribute(owner, field):
                record = self._value(owner)
                fields = parameters(record.kind)
                address = self._emit(f"getelementptr i64, {record}, i64 {list(fields).index(field)}")
                return Value(self._emit(f"load {machine_type(fields[field])}, ptr {address}"), fields[field])
            case ast.Subscript():
                element, address = self._element(expression)
                loaded = self._emit(f"load {element}, ptr {address}")
                if element in ("i64", "double"):
                    return Value(loaded, int if element == "i64" else float)
                return Value(self._emit(f"{'sext' if element == 'i32' else 'zext'} {element} {loaded} to i64"), int)
            case ast.UnaryOp(ast.USub(), operand):
                value = self._value(operand)
                return Value(
                    self._emit(f"sub i64 0, {value.text}" if value.kind is int else f"fneg {value}"), value.kind
                )
            case ast.UnaryOp(ast.Invert(), operand):
                return Value(self._emit(f"xor {self._value(operand)}, -1"), int)
            case ast.BinOp(left, operator, right):
                a, b = self._value(left), self._value(right)
                instruction = (_ON_INTS if a.kind is int else _ON_FLOATS)[type(operator)]
                return Value(self._emit(f"{instruction} {a}, {b.text}"), a.kind)
            case ast.Call(ast.Name("min" | "max" as name), [left, right]):
                a, b = self._value(left), self._value(right)
                first_wins = self._compare(ast.Lt if name == "min" else ast.Gt, a, b)
                return Value(self._emit(f"select i1 {first_wins}, {a}, {b}"), a.kind)
            case ast.Call(ast.Name("abs"), [operand]):
                return self._value(ast.Call(ast.Name("max"), [operand, ast.UnaryOp(ast.USub(), operand)], []))
            case ast.Call(ast.Name(name), arguments):
                self.callees.append(self._function.__globals__[name])
                return Value(self._emit(f"call i64 @{name}({', '.join(str(self._value(a)) for a in arguments)})"), int)
            case ast.BoolOp() | ast.Compare():
                return self._value(ast.IfExp(expression, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, yes, no):
                chosen = ast.Name(self._fresh())
                self._statement(ast.If(test, [ast.Assign([chosen], yes)], [ast.Assign([chosen], no)]))
                return self._value(chosen)
        raise NotImplementedError(ast.unparse(expression))
