"""Translates routines, written in the subset of Python that `subset.py` describes, to LLVM assembly.

Walks over millions of graph nodes cannot be vectorised, and Numba takes seconds to compile them. Each local variable
becomes a stack slot, which LLVM then puts in a register. A named tuple is a pointer to its fields, one word each.
"""

from __future__ import annotations

import ast
import builtins
import inspect
import textwrap
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from nlpbridge.jit import subset
from nlpbridge.jit.builder import DECLARATIONS, Builder, Value, machine_type
from nlpbridge.jit.subset import CInt, Floats, Ints, Longs, Quad, Routine, annotations_of, parameters


class TranslationError(TypeError):
    """A routine is outside the subset."""


def symbol(routine: Routine) -> str:
    return f"{routine.__module__}.{routine.__name__}"


def translate(*routines: Routine, exported: bool = False) -> str:
    """The definitions of the routines and of all that they call. Exported ones are C functions, named by `symbol`."""
    pending, done = list(routines), {}
    while pending:
        function = pending.pop()
        if function not in done:
            translator = _Translator(function)
            done[function] = translator.definition(exported and function in routines)
            pending += translator.callees
    return "\n".join([DECLARATIONS, *done.values()])


class _LoopLabels(NamedTuple):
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
        self._code = Builder(self._refuse)
        self._loops: list[_LoopLabels] = []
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
            self._assign_name(name, self._code.op(f"sext {given} to i64", int) if given.kind == CInt else given)
        self._block(tree.body)
        if self._assigned is not None and self._result is not type(None):
            self._refuse("a path ends without returning a value")
        result, linkage = machine_type(self._result), "" if exported else "internal "
        header = f"define {linkage}{result} @{symbol(self._function)}({', '.join(map(str, arguments))}) nounwind {{"
        slots = [f"%{name} = alloca {machine_type(kind)}" for name, kind in self._kinds.items()]
        return "\n".join([header, *slots, *self._code.lines, f"ret {result} zeroinitializer", "}"])

    def _refuse(self, reason: str) -> NoReturn:
        source = ast.unparse(self._here).splitlines()[0]
        raise TranslationError(f"{self._function.__name__} cannot be translated: {reason}, in `{source}`")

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
                self._code.store(place, self._code.arithmetic(operator, self._code.load(place), self._value(value)))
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
                self._code.jump(self._loops[-1].bottom, self._code.fresh())
                self._assigned = None
            case ast.Break():
                self._code.jump(self._loops[-1].after, self._code.fresh())
                self._loops[-1].assigned_at_breaks.append(self._assigned)
                self._assigned = None
            case ast.Return(value):
                result = Value("0", type(None)) if value is None else self._value(value)
                self._code.lines += [f"ret {self._code.expect(result, self._result)}", f"{self._code.fresh()}:"]
                self._assigned = None
            case _:
                self._refuse("this statement is not in the subset")

    def _if(self, test: ast.expr, body: list[ast.stmt], otherwise: list[ast.stmt]) -> None:
        yes, no, after = self._code.fresh(), self._code.fresh(), self._code.fresh()
        self._branch(test, yes, no, then_start=yes)
        before = self._assigned_now()
        self._block(body)
        self._code.jump(after, no)
        in_body, self._assigned = self._assigned, before
        self._block(otherwise)
        self._code.jump(after, after)
        self._assigned = _on_every_path(in_body, self._assigned)

    def _for(self, target: ast.Name, function: ast.expr, limits: list[ast.expr], body: list[ast.stmt]) -> None:
        if self._global(function) is not range or not 1 <= len(limits) <= 3:
            self._refuse("a for loop must be over a range")
        start, stop, step = [*([] if len(limits) > 1 else [ast.Constant(0)]), *limits, ast.Constant(1)][:3]
        # The body may assign the loop's variable, so another one counts.
        counter, last = (self._temporary(self._code.expect(self._value(limit), int)) for limit in (start, stop))
        stride = self._code.expect(self._value(step), int).text
        if stride.startswith("%") or stride == "0":
            self._refuse("a range's step must be a constant other than zero")
        test = ast.Compare(counter, [ast.Gt() if int(stride) < 0 else ast.Lt()], [last])
        self._loop(test, [ast.Assign([target], counter, lineno=0), *body], [ast.AugAssign(counter, ast.Add(), step)])

    def _loop(self, test: ast.expr, body: list[ast.stmt], advance: list[ast.stmt]) -> None:
        top = self._code.fresh()
        inside = self._code.fresh()
        loop = _LoopLabels(self._code.fresh(), self._code.fresh(), [])
        self._code.jump(top, top)
        self._branch(test, inside, loop.after, then_start=inside)
        before = self._assigned_now()
        self._loops.append(loop)
        self._block(body)
        self._loops.pop()
        self._code.jump(loop.bottom, loop.bottom)
        self._assigned = before
        self._block(advance)
        self._code.jump(top, loop.after)
        if isinstance(test, ast.Constant) and test.value:
            self._assigned = _on_every_path(*loop.assigned_at_breaks)

    def _branch(self, test: ast.expr, yes: str, no: str, then_start: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes, then_start)
                return
            case ast.BoolOp(operator, [*earlier, last]):
                for operand in earlier:
                    onward = self._code.fresh()
                    ways = (onward, no) if isinstance(operator, ast.And) else (yes, onward)
                    self._branch(operand, *ways, then_start=onward)
                self._branch(last, yes, no, then_start)
                return
            case ast.Compare(left, [ast.In()], [ast.Tuple(options)]):
                value, truth = self._value(left), "false"
                for option in options:
                    truth = self._code.emit(f"or i1 {truth}, {self._code.compare(ast.Eq, value, self._value(option))}")
            case ast.Compare(left, operators, rights):
                a, truth = self._value(left), ""
                for comparison, right in zip(operators, rights, strict=True):
                    if truth:
                        onward = self._code.fresh()
                        self._code.lines += [f"br i1 {truth}, label %{onward}, label %{no}", f"{onward}:"]
                    b = self._value(right)
                    a, truth = b, self._code.compare(type(comparison), a, b)
            case _:
                value = self._value(test)
                truth = self._code.compare(ast.NotEq, value, Value("zeroinitializer", value.kind))
        self._code.lines += [f"br i1 {truth}, label %{yes}, label %{no}", f"{then_start}:"]

    # Variables and arrays.

    def _temporary(self, value: Value) -> ast.Name:
        name = self._code.fresh()
        self._assign_name(name, value)
        return ast.Name(name)

    def _assign_name(self, name: str, value: Value) -> None:
        if self._kinds.setdefault(name, value.kind) != value.kind:
            self._refuse(f"{name} changes its type")
        self._locals.add(name)
        if self._assigned is not None:
            self._assigned.add(name)
        self._code.lines.append(f"store {value}, ptr %{name}")

    def _assign(self, target: ast.expr, value: Value) -> None:
        if isinstance(target, ast.Name):
            self._assign_name(target.id, value)
        elif isinstance(target, ast.Subscript):
            self._code.store(self._element(target), value)
        else:
            self._refuse("only a name or an array's entry can be assigned")

    def _element(self, subscript: ast.Subscript) -> tuple[str, str]:
        return self._code.address(self._value(subscript.value), self._value(subscript.slice))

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
                return self._code.constant(number)
            case ast.Name() | ast.Attribute() if (found := self._global(expression)) is not None:
                return self._code.constant(found)
            case ast.Name(name):
                if name not in self._kinds or (self._assigned is not None and name not in self._assigned):
                    self._refuse(f"{name} may have no value")
                return self._code.op(f"load {machine_type(self._kinds[name])}, ptr %{name}", self._kinds[name])
            case ast.Attribute(owner, field):
                return self._code.field(self._value(owner), field)
            case ast.Subscript():
                return self._code.load(self._element(expression))
            case ast.UnaryOp(ast.USub(), operand):
                value = self._code.expect(self._value(operand), int, float, Quad)
                if value.kind is not int:
                    return self._code.op(f"fneg {value}", value.kind)
                is_constant = not value.text.startswith("%")
                return (
                    self._code.constant(-int(value.text))
                    if is_constant
                    else self._code.op(f"sub i64 0, {value.text}", int)
                )
            case ast.UnaryOp(ast.Invert(), operand):
                return self._code.op(f"xor {self._code.expect(self._value(operand), int)}, -1", int)
            case ast.BinOp(left, operator, right):
                return self._code.arithmetic(operator, self._value(left), self._value(right))
            case ast.Call():
                return self._code.expect(
                    self._call(expression), int, float, Quad, Ints, Longs, Floats, *self._records_made(expression)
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
                slot = ast.Name(self._code.fresh())
                self._if(test, [ast.Assign([slot], yes, lineno=0)], [ast.Assign([slot], no, lineno=0)])
                return self._value(slot)
        return self._refuse("this expression is not in the subset")

    # Calls.

    def _records_made(self, call: ast.Call) -> list[Any]:
        return [self._global(call.args[0])] if self._global(call.func) is subset.record_at else []

    def _call(self, call: ast.Call) -> Value:
        function = self._global(call.func)
        if call.keywords or function is None:
            self._refuse("only global functions can be called, and only by position")
        if function is subset.record_at:
            address = self._code.expect(self._value(call.args[1]), int)
            return self._code.op(f"inttoptr {address} to ptr", self._global(call.args[0]))
        arguments = [self._value(argument) for argument in call.args]
        if function is subset.static_words:
            return Value("@static_words", Longs)
        if function in (subset.floats_at, subset.ints_at):
            kind = annotations_of(function)["return"]
            return self._code.op(f"inttoptr {self._code.expect(arguments[0], int)} to ptr", kind)
        if function is subset.call_address:
            target = self._code.emit(f"inttoptr {self._code.expect(arguments[0], int)} to ptr")
            return self._code.op(f"call i64 {target}({', '.join(map(str, arguments[1:]))})", int)
        if not inspect.isfunction(function):
            return self._code.builtin(function, arguments)
        kinds = list(parameters(function).values())
        if [argument.kind for argument in arguments] != kinds:
            self._refuse(f"the arguments are not of the types that {function.__name__} takes")
        if function.__module__ == subset.__name__:
            return self._code.on_quads(function, *arguments)
        self.callees.append(function)
        result = annotations_of(function).get("return")
        return self._code.op(
            f"call {machine_type(result)} @{symbol(function)}({', '.join(map(str, arguments))})", result
        )
