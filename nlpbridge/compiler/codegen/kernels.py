"""Writes the loop over an element set as LLVM vector instructions. For the term `sin(u0 * u1)` it is, in effect:

    for i in range(begin, end, width):
        column[i : i + width] = sin(values[u0[i : i + width]] * values[u1[i : i + width]])

Arrays that never change have their addresses in the code. The others, its *buffers*, are arguments, so that threads can
run it on their own. An input whose slots are all equal or consecutive is read without its table.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.compiler.codegen.instructions import Instructions, is_library_call
from nlpbridge.compiler.ir.expr import NUMBER, SYMBOL, Expr, toposort_exprs
from nlpbridge.compiler.ir.reporting import listing
from nlpbridge.compiler.lowering.element_sets import PADDING, Column, ElementSet
from nlpbridge.jit.llvm import Code, vector_width
from nlpbridge.jit.plans import ArgumentTable, Calls, calls_of, chained, check_indices
from nlpbridge.jit.routines import ENTRY_PARAMETERS
from nlpbridge.nlp import Vector

logger = logging.getLogger(__name__)

# LLVM's optimising code generator takes about 70 microseconds for each operation of a long kernel, six times as long as
# its simple one, and saves about half a nanosecond each time that the operation runs. Over this few vectors, that takes
# some ten thousand calls to repay. A short kernel is always optimised, since that costs only milliseconds.
# So is any but a very long one of a problem that is *reused*, for which the time of one solve counts more than set-up.
FEW_VECTORS, LONG, VERY_LONG = 32, 1000, 20_000


def column_address(array: np.ndarray, start: int, element_set: ElementSet) -> int:
    check_indices(np.array([start, start + element_set.stride - 1]), array.size)
    return array.ctypes.data + array.itemsize * start


class Tables:
    """An element set's arrays, padded for vector instructions. Library calls' results are kept for derivatives."""

    def __init__(self, element_set: ElementSet, values: Vector, is_reused: bool = False) -> None:
        check_indices(element_set.inputs, len(values) - PADDING)
        self.element_set, self.values, self.is_reused = element_set, values, is_reused
        self.inputs = (
            np.pad(element_set.inputs, ((0, 0), (0, PADDING)), "edge")
            if len(element_set.inputs)
            else element_set.inputs
        )
        self.constants = np.pad(element_set.constants, ((0, 0), (0, PADDING)), constant_values=1.0)
        costly = [expr for expr in toposort_exprs(element_set.terms) if is_library_call(expr.op)]
        self.kept_values = np.zeros(len(costly) * element_set.stride)
        self.kept = {
            expr: column_address(self.kept_values, k * element_set.stride, element_set) for k, expr in enumerate(costly)
        }


class Kernel(NamedTuple):
    tables: Tables
    width: int
    stores: list[tuple[Expr, int]]  # each expression, and the address of its column
    loads: Mapping[Expr, int]  # expressions that are in a column already
    arrays: Sequence[Vector] = ()  # those that hold the columns, other than the ones in `tables`

    @property
    def buffers(self) -> list[Vector]:
        return [self.tables.values, self.tables.kept_values, *self.arrays]

    def calls(self, code: list[Code], address: int, begin: Any, end: Any) -> Calls:
        """Calls of its machine code, one for each `begin` and `end`."""
        words = np.array([buffer.ctypes.data for buffer in self.buffers], np.int64)
        return calls_of(address, ArgumentTable(words, self.buffers), begin, end, (code, self.tables))

    def __repr__(self) -> str:
        """Its LLVM, without the functions that it calls."""
        header, *body = _definition("kernel", self, {}).splitlines()
        return listing(header, body, len(body))


def width_for(run_length: float) -> int:
    """A vector costs the same however few of its lanes are used, so one or two elements go faster as scalars."""
    return vector_width() if run_length >= 3 else 1


def compile_kernels(kernels: list[Kernel]) -> tuple[list[Code], list[int]]:
    """The machine code, and the address of each kernel. Those that get the same effort share a module."""
    modules: list[Code] = []
    addresses: dict[int, int] = {}
    hurried = [_is_compiled_in_a_hurry(kernel) for kernel in kernels]
    for in_a_hurry in set(hurried):
        numbers = [k for k in range(len(kernels)) if hurried[k] == in_a_hurry]
        support: dict[str, str] = {}
        definitions = [_definition(f"kernel{k}", kernels[k], support) for k in numbers]
        modules.append(Code("\n".join([*support.values(), *definitions]), "registers" if in_a_hurry else "none"))
        addresses |= {k: modules[-1].address(f"kernel{k}") for k in numbers}
    return modules, [addresses[k] for k in range(len(kernels))]


def _is_compiled_in_a_hurry(kernel: Kernel) -> bool:
    count = kernel.tables.element_set.count
    if count > FEW_VECTORS * kernel.width:
        return False
    length = len(toposort_exprs((expr for expr, _ in kernel.stores), kernel.loads))
    is_long = length >= (VERY_LONG if kernel.tables.is_reused else LONG)
    if is_long:
        logger.debug("slower route: a kernel of %d operations is not optimised: it has only %d elements", length, count)
    return is_long


def over_all_elements(kernels: list[Kernel]) -> Calls:
    code, addresses = compile_kernels(kernels)
    pairs = zip(addresses, kernels, strict=True)
    return chained(kernel.calls(code, address, 0, kernel.tables.element_set.count) for address, kernel in pairs)


def _definition(name: str, kernel: Kernel, support: dict[str, str]) -> str:
    """The kernel's LLVM. Its last round may run past `end`, into padding or elements that a later call recomputes."""
    code = Instructions(kernel.width, support, kernel.tables.element_set.lookup_tables.ctypes.data, kernel.buffers)
    names: dict[Expr, str] = {}
    targets: dict[Expr, list[int]] = {}
    for expr, address in kernel.stores:
        targets.setdefault(expr, []).append(address)

    def name_of(expr: Expr) -> str:
        if expr not in names:  # read as late as possible, to spare registers
            names[expr] = _read(code, kernel, expr)
        return names[expr]

    operations = _depth_first(targets, kernel.loads)
    fused = _fused_products(operations, [*targets, *toposort_exprs(kernel.tables.element_set.terms)])
    products = set(fused.values())
    for expr in operations:
        if expr in products:
            continue
        if expr in fused:
            other = expr.args[expr.args[0] is fused[expr]]
            names[expr] = code.intrinsic("fmuladd", *map(name_of, (*fused[expr].args, other)))
        else:
            names[expr] = code.operator(expr.op, [name_of(arg) for arg in expr.args])
        for address in targets.pop(expr, ()):
            code.store(names[expr], address)
    for expr, addresses in targets.items():
        for address in addresses:
            code.store(name_of(expr), address)
    return "\n".join(
        [
            f'define i64 @{name}({ENTRY_PARAMETERS}) nounwind "min-legal-vector-width"="512" {{',
            "entry:",
            *code.before_loop(),
            "br label %loop\nloop:\n%i = phi i64 [%begin, %entry], [%next, %loop]",
            *code.before_round(),
            *code.lines,
            f"%next = add i64 %i, {kernel.width}\n%more = icmp slt i64 %next, %end",
            "br i1 %more, label %loop, label %done\ndone:\nret i64 0\n}",
        ]
    )


def _depth_first(roots: Iterable[Expr], known: Iterable[Expr]) -> list[Expr]:
    """The operations that the roots need, each just before its first use, so that few values are alive at once."""
    seen, found = set(known), []
    stack = [(root, False) for root in roots][::-1]
    while stack:
        expr, is_ready = stack.pop()
        if is_ready:
            found.append(expr)
        elif expr.args and expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            stack += [(arg, False) for arg in expr.args]
    return found


def _fused_products(operations: list[Expr], exact: list[Expr]) -> dict[Expr, Expr]:
    """Per sum, a product that nothing else uses, so that one instruction can do both.

    That rounds once and not twice, so the `exact` products are left alone: the user's own must round as in PyTorch.
    """
    uses = Counter([arg for expr in operations for arg in expr.args])
    products = {expr for expr in operations if expr.op == "mul" and uses[expr] == 1}.difference(exact)
    return {expr: arg for expr in operations if expr.op == "add" for arg in expr.args if arg in products}


def _read(code: Instructions, kernel: Kernel, expr: Expr) -> str:
    if expr in kernel.loads:
        return code.load(kernel.loads[expr])
    if expr.op == NUMBER:
        return code.number(expr.value)
    assert expr.op == SYMBOL
    tables, (table, number) = kernel.tables, Column(*expr.value)
    element_set = tables.element_set
    if table == "constants":
        return code.load_constants(column_address(tables.constants, number * element_set.stride, element_set))
    slots = element_set.inputs[number]
    steps, first = np.diff(slots), tables.values.ctypes.data + 8 * int(slots[0])
    if not steps.any():
        return code.broadcast(first)
    if (steps == 1).all():
        return code.load(first)
    return code.gather(
        tables.values.ctypes.data, column_address(tables.inputs, number * element_set.stride, element_set)
    )
