"""LLVM instructions for each operator of the table, on vectors of doubles."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from nlpbridge.compiler.codegen import lookups, vector_math
from nlpbridge.compiler.codegen.emitter import Emitter, fixed_pointer
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.nlp import Vector

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_COMPARISONS = {"lt": "olt", "le": "ole", "eq": "oeq", "ne": "une"}
_INTRINSICS = {"safe_sqrt": "sqrt", "abs": "fabs", "round": "roundeven"}
_INTRINSICS |= {name: name for name in ("sqrt", "floor", "ceil", "trunc", "maximum", "minimum")}

_FORMULAS: dict[str, Callable[..., str]] = {
    "square": lambda code, x: code.mul(x, x),
    "stop_gradient": lambda code, x: x,
    "relu": lambda code, x: code.select(code.compare("ole", x, 0.0), 0.0, x),
    "where": lambda code, c, a, b: code.select(code.truth(c), a, b),
    "mask": lambda code, c, u: code.select(code.truth(c), u, 0.0),
    "not": lambda code, c: code.as_number(code.emit(f"xor {code.mask} {code.truth(c)}, splat (i1 true)")),
    "and": lambda code, a, b: code.as_number(code.emit(f"and {code.mask} {code.truth(a)}, {code.truth(b)}")),
    "or": lambda code, a, b: code.as_number(code.emit(f"or {code.mask} {code.truth(a)}, {code.truth(b)}")),
}


def _hypot(code: Instructions, a: str, b: str) -> str:
    """Very large or small sides are scaled by a power of two, so that their squares stay in range."""
    size = code.add(code.intrinsic("fabs", a), code.intrinsic("fabs", b))
    is_large, is_small = code.compare("ogt", size, 2.0**500), code.compare("olt", size, 2.0**-500)
    scale, undo = (code.select(is_large, 1 / f, code.select(is_small, f, 1.0)) for f in (2.0**600, 2.0**-600))
    a, b = code.mul(a, scale), code.mul(b, scale)
    return code.mul(code.intrinsic("sqrt", code.add(code.mul(a, a), code.mul(b, b))), undo)


_COSTLY_FORMULAS: dict[str, Callable[..., str]] = {
    "hypot": _hypot,
    "look_up": lambda code, x, first, count: lookups.look_up(code, code.lookup_tables, x, first, count),
    "searchsorted": lambda code, x, first, count: lookups.searchsorted(code, code.lookup_tables, x, first, count),
    "sigmoid": lambda code, x: code.div(1.0, code.add(1.0, code.operator("exp", [code.mul(-1.0, x)]))),
    "softplus": lambda code, x: code.add(
        code.operator("relu", [x]),
        code.operator("log1p", [code.operator("exp", [code.mul(-1.0, code.intrinsic("fabs", x))])]),
    ),
}


def is_library_call(operator: str) -> bool:
    tables = (_ARITHMETIC, _COMPARISONS, _INTRINSICS, _FORMULAS)
    return operator in OPERATORS and not any(operator in table for table in tables)


class Instructions(Emitter):
    """The body of a kernel, in which `%i` is the first element of this round.

    An address in one of the `buffers` becomes a position in whichever array the kernel's table has in its place.
    """

    def __init__(self, width: int, support: dict[str, str], lookup_tables: int, buffers: Sequence[Vector]) -> None:
        super().__init__(width, support)
        self.lookup_tables = lookup_tables  # their address
        self._spans = [range(array.ctypes.data, array.ctypes.data + array.nbytes) for array in buffers]
        self._used: set[int] = set()
        self._truths: dict[str, str] = {}

    def operator(self, name: str, operands: list[str]) -> str:
        if name in _ARITHMETIC:
            return self.arithmetic(_ARITHMETIC[name], *operands)
        if name in _COMPARISONS:
            return self.as_number(self.compare(_COMPARISONS[name], *operands))
        if name in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[name], *operands)
        formula = _FORMULAS.get(name) or _COSTLY_FORMULAS.get(name)
        return vector_math.library_call(self, name, operands) if formula is None else formula(self, *operands)

    def truth(self, number: str) -> str:
        return self._truths.get(number) or self.compare("une", number, 0.0)

    def as_number(self, truth: str) -> str:
        number = self.select(truth, 1.0, 0.0)
        self._truths[number] = truth
        return number

    def _buffer_at(self, address: int) -> tuple[int, int]:
        """The number of the buffer that holds this address, and the position there."""
        for number, span in enumerate(self._spans):
            if address in span:
                self._used.add(number)
                return number, (address - span.start) // 8
        raise IndexError("a kernel reaches outside its buffers")

    def _element(self, address: int) -> str:
        number, position = self._buffer_at(address)
        return self.emit(f"getelementptr double, ptr %round{number}, i64 {position}")

    def before_loop(self) -> Iterator[str]:
        for k in sorted(self._used):
            yield f"%entry{k} = getelementptr ptr, ptr %table, i64 {k}\n%buffer{k} = load ptr, ptr %entry{k}"

    def before_round(self) -> Iterator[str]:
        return (f"%round{k} = getelementptr double, ptr %buffer{k}, i64 %i" for k in sorted(self._used))

    def load(self, address: int) -> str:
        return self.emit(f"load {self.vector}, ptr {self._element(address)}, align 8")

    def load_constants(self, address: int) -> str:
        place = self.emit(f"getelementptr double, ptr {fixed_pointer(address)}, i64 %i")
        return self.emit(f"load {self.vector}, ptr {place}, align 8")

    def store(self, value: str, address: int) -> None:
        self.lines.append(f"store {self.vector} {value}, ptr {self._element(address)}, align 8")

    def broadcast(self, address: int) -> str:
        number, position = self._buffer_at(address)
        place = self.emit(f"getelementptr double, ptr %buffer{number}, i64 {position}")
        one = self.emit(f"load <1 x double>, ptr {place}, align 8")
        return self.emit(f"shufflevector <1 x double> {one}, <1 x double> poison, <{self.width} x i32> zeroinitializer")

    def gather(self, buffer: int, indices: int) -> str:
        """`buffer` is the address at which one begins."""
        place = self.emit(f"getelementptr i32, ptr {fixed_pointer(indices)}, i64 %i")
        slots = self.emit(f"load <{self.width} x i32>, ptr {place}, align 4")
        return self.gather_at(f"%buffer{self._buffer_at(buffer)[0]}", slots)
