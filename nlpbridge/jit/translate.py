"""Translates routines, written in the subset of Python that `subset.py` describes, to LLVM assembly.

Walks over millions of graph nodes cannot be vectorised, and Numba takes seconds to compile them. Each local variable
becomes a stack slot, which LLVM then puts in a register. A named tuple is a pointer to its fields, one word each.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import struct
import textwrap
from numbers import Integral
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from nlpbridge.jit import subset
from nlpbridge.jit.subset import (
    ARRAY_TYPES,
    Bytes,
    CInt,
    Floats,
    Ints,
    Longs,
    Quad,
    Routine,
    Shorts,
    annotations_of,
    is_record,
    parameters,
    words_in,
)

_QUAD = "<4 x double>"
_MACHINE_TYPES = {int: "i64", CInt: "i32", float: "double", Quad: _QUAD, type(None): "i64"}
_ELEMENTS = {Bytes: "i8", Shorts: "i16", Ints: "i32", Longs: "i64", Floats: "double"}
_ON_INTS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"}
_ON_INTS |= {ast.LShift: "shl", ast.RShift: "ashr"}
_ON_FLOATS = {ast.Add: "fadd contract", ast.Sub: "fsub contract", ast.Mult: "fmul contract", ast.Div: "fdiv"}
_ARITHMETIC: dict[Any, dict[Any, str]] = {int: _ON_INTS, float: _ON_FLOATS, Quad: _ON_FLOATS}
_COMPARISONS: dict[Any, tuple[str, str]] = {ast.Eq: ("eq", "oeq"), ast.NotEq: ("ne", "une"), ast.Lt: ("slt", "olt")}
_COMPARISONS |= {ast.LtE: ("sle", "ole"), ast.Gt: ("sgt", "ogt"), ast.GtE: ("sge", "oge")}
_DECLARATIONS = f"""
@static_words = internal global [8 x i64] zeroinitializer
declare double @llvm.fabs.f64(double)
declare double @llvm.sqrt.f64(double)
declare {_QUAD} @llvm.fabs.v4f64({_QUAD})
"""


class TranslationError(TypeError):
    """A routine is outside the subset."""


def double(value: float) -> str:
    """A float as an exact literal."""
    return "0x" + struct.pack(">d", value).hex()


def machine_type(kind: Any) -> str:
    return _MACHINE_TYPES.get(kind, "ptr")


def symbol(routine: Routine) -> str:
    return f"{routine.__module__}.{routine.__name__}"


class Value(NamedTuple):
    text: str
    kind: Any

    def __str__(self) -> str:
        return f"{machine_type(self.kind)} {self.text}"


def translate(*routines: Routine, exported: bool = False) -> str:
    """The definitions of the routines and of all that they call. Exported ones are C functions, named by `symbol`."""
    pending, done = list(routines), {}
    while pending:
        function = pending.pop()
        if function not in done:
            translator = _Translator(function)
            done[function] = translator.definition(exported and function in routines)
            pending += translator.callees
    return "\n".join([_DECLARATIONS, *done.values()])


class _Loop(NamedTuple):
    bottom: str
    after: str
    assigned_at_breaks: list[set[str] | None]


def _on_every_path(*paths: set[str] | None) -> set[str] | None:
    """The names that all of these paths assign. None stands for a path that cannot be reached."""
    reached = [names for names in paths if names is not None]
    return set.intersection(*reached) if reached else None


class _Translator:
    def __init__(self, function: Routine) -> None:
        self._function = function
        self._locals = set(function.__code__.co_varnames + function.__code__.co_freevars)
        self._kinds: dict[str, Any] = {}
        self._assigned: set[str] | None = set()
        self._lines: list[str] = []
        self._loops: list[_Loop] = []
        self._count = 0
        self.callees: list[Routine] = []

    def definition(self, exported: bool) -> str:
        tree = self._here = ast.parse(textwrap.dedent(inspect.getsource(self._function))).body[0]
        assert isinstance(tree, ast.FunctionDef)
        kinds = parameters(self._function)
        if list(kinds) != [argument.arg for argument in tree.args.args] or tree.args.defaults or tree.decorator_list:
            self._refuse("parameters must be plain and annotated")
        self._result = annotations_of(self._function).get("return")
        if self._result not in (int, float, Quad, type(None)):
            self._refuse("the result must be annotated as int, float, Quad or None")
        arguments = [Value(f"%given.{name}", kind) for name, kind in kinds.items()]
        for name, given in zip(kinds, arguments, strict=True):
            self._assign_name(name, self._op(f"sext {given} to i64", int) if given.kind == CInt else given)
        self._block(tree.body)
        if self._assigned is not None and self._result is not type(None):
            self._refuse("a path ends without returning a value")
        result, linkage = machine_type(self._result), "" if exported else "internal "
        header = f"define {linkage}{result} @{symbol(self._function)}({', '.join(map(str, arguments))}) nounwind {{"
        slots = [f"%{name} = alloca {machine_type(kind)}" for name, kind in self._kinds.items()]
        return "\n".join([header, *slots, *self._lines, f"ret {result} zeroinitializer", "}"])

    def _refuse(self, reason: str) -> NoReturn:
        source = ast.unparse(self._here).splitlines()[0]
        raise TranslationError(f"{self._function.__name__} cannot be translated: {reason}, in `{source}`")

    def _fresh(self) -> str:
        self._count += 1
        return f"t.{self._count}"

    def _emit(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self._lines.append(f"{name} = {instruction}")
        return name

    def _op(self, instruction: str, kind: Any) -> Value:
        return Value(self._emit(instruction), kind)

    def _jump(self, target: str, then_start: str) -> None:
        self._lines += [f"br label %{target}", f"{then_start}:"]

    def _assigned_now(self) -> set[str] | None:
        return _on_every_path(self._assigned)

    # Statements.

    def _block(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self._here = statement
            self._statement(statement)

    def _statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Constant()) | ast.Pass():
                pass
            case ast.Expr(ast.Call() as call):
                self._call(call)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                for target, result in zip(targets, [self._value(value) for value in values], strict=True):
                    self._assign(target, result)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(ast.Subscript() as target, operator, value):
                place = self._element(target)
                self._store(place, self._arithmetic(operator, self._load(place), self._value(value)))
            case ast.AugAssign(target, operator, value):
                if self._value(target).kind == Quad:
                    self._refuse("Python would change the quad in place, for every name that it has")
                self._assign(target, self._value(ast.BinOp(target, operator, value)))
            case ast.If(test, body, otherwise):
                self._if(test, body, otherwise)
            case ast.While(test, body, []):
                self._loop(test, body, [])
            case ast.For(ast.Name() as target, ast.Call(function, limits, []), body, []):
                self._for(target, function, limits, body)
            case ast.Continue():
                self._jump(self._loops[-1].bottom, self._fresh())
                self._assigned = None
            case ast.Break():
                self._jump(self._loops[-1].after, self._fresh())
                self._loops[-1].assigned_at_breaks.append(self._assigned)
                self._assigned = None
            case ast.Return(value):
                result = Value("0", type(None)) if value is None else self._value(value)
                self._lines += [f"ret {self._expect(result, self._result)}", f"{self._fresh()}:"]
                self._assigned = None
            case _:
                self._refuse("this statement is not in the subset")

    def _if(self, test: ast.expr, body: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        yes, no, after = self._fresh(), self._fresh(), self._fresh()
        self._branch(test, yes, no, then_start=yes)
        before = self._assigned_now()
        self._block(body)
        self._jump(after, no)
        in_body, self._assigned = self._assigned, before
        self._block(otherwise)
        self._jump(after, after)
        self._assigned = _on_every_path(in_body, self._assigned)

    def _for(self, target: ast.Name, function: ast.expr, limits: list[ast.expr], body: list[ast.stmt]) -> None:
        if self._global(function) is not range or not 1 <= len(limits) <= 3:
            self._refuse("a for loop must be over a range")
        start, stop, step = [*([] if len(limits) > 1 else [ast.Constant(0)]), *limits, ast.Constant(1)][:3]
        # The body may assign the loop's variable, so another one counts.
        counter, last = (self._temporary(self._expect(self._value(limit), int)) for limit in (start, stop))
        stride = self._expect(self._value(step), int).text
        if stride.startswith("%") or stride == "0":
            self._refuse("a range's step must be a constant other than zero")
        test = ast.Compare(counter, [ast.Gt() if int(stride) < 0 else ast.Lt()], [last])
        self._loop(test, [ast.Assign([target], counter, lineno=0), *body], [ast.AugAssign(counter, ast.Add(), step)])

    def _loop(self, test: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        top, inside, loop = self._fresh(), self._fresh(), _Loop(self._fresh(), self._fresh(), [])
        self._jump(top, top)
        self._branch(test, inside, loop.after, then_start=inside)
        before = self._assigned_now()
        self._loops.append(loop)
        self._block(body)
        self._loops.pop()
        self._jump(loop.bottom, loop.bottom)
        self._assigned = before
        self._block(advance)
        self._jump(top, loop.after)
        if isinstance(test, ast.Constant) and test.value:
            self._assigned = _on_every_path(*loop.assigned_at_breaks)

    def _branch(self, test: ast.expr, yes: str, no: str, then_start: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes, then_start)
                return
            case ast.BoolOp(operator, [*earlier, last]):
                for operand in earlier:
                    onward = self._fresh()
                    ways = (onward, no) if isinstance(operator, ast.And) else (yes, onward)
                    self._branch(operand, *ways, then_start=onward)
                self._branch(last, yes, no, then_start)
                return
            case ast.Compare(left, [ast.In()], [ast.Tuple(options)]):
                value, truth = self._value(left), "false"
                for option in options:
                    truth = self._emit(f"or i1 {truth}, {self._compare(ast.Eq, value, self._value(option))}")
            case ast.Compare(left, operators, rights):
                a, truth = self._value(left), ""
                for comparison, right in zip(operators, rights, strict=True):
                    if truth:
                        onward = self._fresh()
                        self._lines += [f"br i1 {truth}, label %{onward}, label %{no}", f"{onward}:"]
                    b = self._value(right)
                    a, truth = b, self._compare(type(comparison), a, b)
            case _:
                value = self._value(test)
                truth = self._compare(ast.NotEq, value, Value("zeroinitializer", value.kind))
        self._lines += [f"br i1 {truth}, label %{yes}, label %{no}", f"{then_start}:"]

    # Variables and arrays.

    def _expect(self, value: Value, *kinds: Any) -> Value:
        if value.kind not in kinds:
            self._refuse(f"{value.kind} stands where {' or '.join(map(str, kinds))} is needed")
        return value

    def _temporary(self, value: Value) -> ast.Name:
        name = self._fresh()
        self._assign_name(name, value)
        return ast.Name(name)

    def _assign_name(self, name: str, value: Value) -> None:
        if self._kinds.setdefault(name, value.kind) != value.kind:
            self._refuse(f"{name} changes its type")
        self._locals.add(name)
        if self._assigned is not None:
            self._assigned.add(name)
        self._lines.append(f"store {value}, ptr %{name}")

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._assign_name(target.id, value)
        elif isinstance(target, ast.Subscript):
            self._store(self._element(target), value)
        else:
            self._refuse("only a name or an array's entry can be assigned")

    def _element(self, subscript: ast.Subscript) -> tuple[str, str]:
        return self._address(self._value(subscript.value), self._value(subscript.slice))

    def _address(self, array: Value, index: Value) -> tuple[str, str]:
        element = _ELEMENTS[self._expect(array, *ARRAY_TYPES).kind]
        if self._expect(index, int).text.startswith("-"):
            self._refuse("an index must not be negative")
        return element, self._emit(f"getelementptr inbounds {element}, {array}, {index}")

    def _load(self, place: tuple[str, str]) -> Value:
        element, address = place
        loaded = self._emit(f"load {element}, ptr {address}")
        if element in ("i64", "double"):
            return Value(loaded, int if element == "i64" else float)
        return self._op(f"{'sext' if element == 'i32' else 'zext'} {element} {loaded} to i64", int)

    def _store(self, place: tuple[str, str], value: Value) -> None:
        element, address = place
        self._expect(value, float if element == "double" else int)
        text = value.text if element in ("i64", "double") else self._emit(f"trunc {value} to {element}")
        self._lines.append(f"store {element} {text}, ptr {address}")

    def _field(self, record: Value, name: str) -> Value:
        fields = parameters(record.kind) if is_record(record.kind) else {}
        if name not in fields:
            self._refuse(f"there is no field {name}")
        kinds = list(fields.values())
        offset = sum(map(words_in, kinds[: list(fields).index(name)]))
        address = self._op(f"getelementptr i64, {record}, i64 {offset}", fields[name])
        if is_record(address.kind):
            return address
        # A tuple never changes, so its fields need not be loaded again after each store.
        return self._op(f"load {machine_type(address.kind)}, ptr {address.text}, !invariant.load !{{}}", address.kind)

    def _global(self, expression: ast.expr) -> Any:
        """What a global name, or a module's attribute, stands for; None for anything else."""
        match expression:
            case ast.Name(name) if name not in self._locals:
                return self._function.__globals__.get(name, getattr(builtins, name, None))
            case ast.Attribute(owner, name) if isinstance(module := self._global(owner), ModuleType):
                return getattr(module, name, None)
        return None

    # Expressions.

    def _value(self, expression: ast.expr) -> Value:
        match expression:
            case ast.Constant(number):
                return self._constant(number)
            case ast.Name() | ast.Attribute() if (found := self._global(expression)) is not None:
                return self._constant(found)
            case ast.Name(name):
                if name not in self._kinds or (self._assigned is not None and name not in self._assigned):
                    self._refuse(f"{name} may have no value")
                return self._op(f"load {machine_type(self._kinds[name])}, ptr %{name}", self._kinds[name])
            case ast.Attribute(owner, field):
                return self._field(self._value(owner), field)
            case ast.Subscript():
                return self._load(self._element(expression))
            case ast.UnaryOp(ast.USub(), operand):
                value = self._expect(self._value(operand), int, float, Quad)
                if value.kind is not int:
                    return self._op(f"fneg {value}", value.kind)
                is_constant = not value.text.startswith("%")
                return self._constant(-int(value.text)) if is_constant else self._op(f"sub i64 0, {value.text}", int)
            case ast.UnaryOp(ast.Invert(), operand):
                return self._op(f"xor {self._expect(self._value(operand), int)}, -1", int)
            case ast.BinOp(left, operator, right):
                return self._arithmetic(operator, self._value(left), self._value(right))
            case ast.Call():
                return self._expect(
                    self._call(expression), int, float, Quad, Longs, Floats, *self._records_made(expression)
                )
            case ast.BoolOp(operator, [first, *rest]):  # its value is the operand that decided
                slot = self._temporary(self._value(first))
                undecided = slot if isinstance(operator, ast.And) else ast.UnaryOp(ast.Not(), slot)
                for operand in rest:
                    self._if(undecided, [ast.Assign([slot], operand, lineno=0)], [])
                return self._value(slot)
            case ast.Compare() | ast.UnaryOp(ast.Not()):
                return self._value(ast.IfExp(expression, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, yes, no):
                slot = ast.Name(self._fresh())
                self._if(test, [ast.Assign([slot], yes, lineno=0)], [ast.Assign([slot], no, lineno=0)])
                return self._value(slot)
        return self._refuse("this expression is not in the subset")

    def _constant(self, number: object) -> Value:
        if isinstance(number, float):
            return Value(double(number), float)
        if not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**63:
            self._refuse(f"{number!r} is neither a float nor a 64-bit int")
        return Value(str(int(number)), int)

    def _compare(self, operator: type[ast.cmpop], a: Value, b: Value) -> str:
        if operator not in _COMPARISONS:
            self._refuse("this comparison is not in the subset")
        on_ints, on_floats = _COMPARISONS[operator]
        self._expect(b, self._expect(a, int, float).kind)
        return self._emit(f"{'icmp ' + on_ints if a.kind is int else 'fcmp ' + on_floats} {a}, {b.text}")

    def _arithmetic(self, operator: ast.operator, a: Value, b: Value) -> Value:
        self._expect(b, self._expect(a, int, float, Quad).kind)
        if a.kind is int and isinstance(operator, ast.FloorDiv | ast.Mod):
            # The processor rounds towards zero, and Python down.
            rest = self._emit(f"srem {a}, {b.text}")
            signs_differ = self._emit(f"icmp slt i64 {self._emit(f'xor i64 {rest}, {b.text}')}, 0")
            too_high = self._emit(f"and i1 {signs_differ}, {self._emit(f'icmp ne i64 {rest}, 0')}")
            whole, mend = (rest, b.text) if isinstance(operator, ast.Mod) else (self._emit(f"sdiv {a}, {b.text}"), "-1")
            return self._op(f"add i64 {whole}, {self._emit(f'select i1 {too_high}, i64 {mend}, i64 0')}", int)
        if type(operator) not in _ARITHMETIC[a.kind]:
            self._refuse(f"this operator is not in the subset for {a.kind}")
        return self._op(f"{_ARITHMETIC[a.kind][type(operator)]} {a}, {b.text}", a.kind)

    # Calls.

    def _records_made(self, call: ast.Call) -> list[Any]:
        return [self._global(call.args[0])] if self._global(call.func) is subset.record_at else []

    def _call(self, call: ast.Call) -> Value:
        function = self._global(call.func)
        if call.keywords or function is None:
            self._refuse("only global functions can be called, and only by position")
        if function is subset.record_at:
            address = self._expect(self._value(call.args[1]), int)
            return self._op(f"inttoptr {address} to ptr", self._global(call.args[0]))
        arguments = [self._value(argument) for argument in call.args]
        if function is subset.static_words:
            return Value("@static_words", Longs)
        if function is subset.floats_at:
            return self._op(f"inttoptr {self._expect(arguments[0], int)} to ptr", Floats)
        if function is subset.call_address:
            target = self._emit(f"inttoptr {self._expect(arguments[0], int)} to ptr")
            return self._op(f"call i64 {target}({', '.join(map(str, arguments[1:]))})", int)
        if not inspect.isfunction(function):
            return self._builtin(function, arguments)
        kinds = list(parameters(function).values())
        if [argument.kind for argument in arguments] != kinds:
            self._refuse(f"the arguments are not of the types that {function.__name__} takes")
        if function.__module__ == subset.__name__:
            return self._on_quads(function, *arguments)
        self.callees.append(function)
        result = annotations_of(function).get("return")
        return self._op(f"call {machine_type(result)} @{symbol(function)}({', '.join(map(str, arguments))})", result)

    def _builtin(self, function: Any, arguments: list[Value]) -> Value:
        match arguments:
            case [a, b] if function in (min, max):
                second_wins = self._compare(ast.Lt if function is min else ast.Gt, b, a)
                return self._op(f"select i1 {second_wins}, {b}, {a}", a.kind)
            case [a] if function is abs and a.kind is int:
                return self._builtin(max, [a, self._op(f"sub i64 0, {a.text}", int)])
            case [a] if function is abs and a.kind in (float, Quad):
                name = "f64" if a.kind is float else "v4f64"
                return self._op(f"call {machine_type(a.kind)} @llvm.fabs.{name}({a})", a.kind)
            case [a] if function is float:
                return self._op(f"sitofp {self._expect(a, int)} to double", float)
            case [a] if function is math.sqrt:
                return self._op(f"call double @llvm.sqrt.f64({self._expect(a, float)})", float)
        return self._refuse("this call is not in the subset")

    def _on_quads(self, function: Routine, a: Value, *rest: Value) -> Value:
        if function is subset.load_quad:
            return self._op(f"load {_QUAD}, ptr {self._address(a, rest[0])[1]}, align 8", Quad)
        if function is subset.store_quad:
            self._lines.append(f"store {rest[1]}, ptr {self._address(a, rest[0])[1]}, align 8")
            return Value("0", type(None))
        if function is subset.splat:
            return self._shuffle(self._op(f"insertelement {_QUAD} poison, {a}, i32 0", Quad), (0, 0, 0, 0))
        if function is subset.larger:
            return self._op(f"select <4 x i1> {self._emit(f'fcmp ogt {rest[0]}, {a.text}')}, {rest[0]}, {a}", Quad)
        for order in ((2, 3, 0, 1), (1, 0, 3, 2)):
            other = self._shuffle(a, order)
            is_sum = function is subset.quad_sum
            a = self._op(f"fadd {a}, {other.text}", Quad) if is_sum else self._on_quads(subset.larger, a, other)
        return self._op(f"extractelement {a}, i32 0", float)

    def _shuffle(self, quad: Value, order: tuple[int, ...]) -> Value:
        return self._op(f"shufflevector {quad}, {quad}, <4 x i32> <{', '.join(f'i32 {k}' for k in order)}>", Quad)
