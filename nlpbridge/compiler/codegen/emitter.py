"""Collects LLVM instructions on vectors of doubles. A value is its name, or a Python number."""

from __future__ import annotations

from nlpbridge.jit.builder import double

Operand = str | float


def fixed_pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


class Emitter:
    """`support` gathers, by name, the declarations and helper functions that the module needs."""

    def __init__(self, width: int, support: dict[str, str]) -> None:
        self.width, self.support = width, support
        self.vector, self.mask, self.integers = (f"<{width} x {kind}>" for kind in ("double", "i1", "i64"))
        self.lines: list[str] = []

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def number(self, operand: Operand) -> str:
        return operand if isinstance(operand, str) else f"splat (double {double(operand)})"

    def arithmetic(self, instruction: str, a: Operand, b: Operand) -> str:
        return self.emit(f"{instruction} {self.vector} {self.number(a)}, {self.number(b)}")

    def add(self, a: Operand, b: Operand) -> str:
        return self.arithmetic("fadd", a, b)

    def sub(self, a: Operand, b: Operand) -> str:
        return self.arithmetic("fsub", a, b)

    def mul(self, a: Operand, b: Operand) -> str:
        return self.arithmetic("fmul", a, b)

    def div(self, a: Operand, b: Operand) -> str:
        return self.arithmetic("fdiv", a, b)

    def compare(self, relation: str, a: Operand, b: Operand) -> str:
        return self.arithmetic(f"fcmp {relation}", a, b)

    def select(self, mask: str, a: Operand, b: Operand) -> str:
        return self.emit(f"select {self.mask} {mask}, {self.vector} {self.number(a)}, {self.vector} {self.number(b)}")

    def call(self, function: str, *operands: Operand) -> str:
        arguments = ", ".join(f"{self.vector} {self.number(operand)}" for operand in operands)
        return self.emit(f"call {self.vector} {function}({arguments})")

    def gather_at(self, base: str, positions: str, lanes: str = "splat (i1 true)", others: str = "poison") -> str:
        """The doubles at these 32-bit positions past a pointer. Only the given lanes load; the rest get `others`."""
        pointers, name = f"<{self.width} x ptr>", f"@llvm.masked.gather.v{self.width}f64.v{self.width}p0"
        places = self.emit(f"getelementptr double, ptr {base}, <{self.width} x i32> {positions}")
        self.support[name] = f"declare {self.vector} {name}({pointers}, i32, {self.mask}, {self.vector})"
        arguments = f"{pointers} {places}, i32 8, {self.mask} {lanes}, {self.vector} {others}"
        return self.emit(f"call {self.vector} {name}({arguments})")

    def intrinsic(self, name: str, *operands: Operand) -> str:
        function = f"@llvm.{name}.v{self.width}f64"
        self.support[function] = f"declare {self.vector} {function}({', '.join([self.vector] * len(operands))})"
        return self.call(function, *operands)
