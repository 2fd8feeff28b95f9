"""Writes the loop over a group's elements as LLVM vector instructions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.codegen.instructions import Instructions, is_library_call
from nlpbridge.compiler.ir.expr import NUMBER, SYMBOL, Expr, toposort_exprs
from nlpbridge.compiler.lowering.groups import PADDING, Column, Group
from nlpbridge.jit.llvm import Code, vector_width
from nlpbridge.jit.plans import Calls, calls_of, chained, check_indices
from nlpbridge.jit.routines import ENTRY_PARAMETERS
from nlpbridge.nlp import Vector


def column_address(array: np.ndarray, start: int, group: Group) -> int:
    check_indices(np.array([start, start + group.stride - 1]), array.size)
    return array.ctypes.data + array.itemsize * start


class Tables:
    """A group's arrays, padded for vector instructions. Results of library calls are kept for the derivatives."""

    def __init__(self, group: Group, values: Vector) -> None:
        check_indices(group.states, len(values) - PADDING)
        self.group, self.values = group, values
        self.states = np.pad(group.states, ((0, 0), (0, PADDING)), "edge") if len(group.states) else group.states
        self.constants = np.pad(group.constants, ((0, 0), (0, PADDING)), constant_values=1.0)
        costly = [expr for expr in toposort_exprs(group.terms) if is_library_call(expr.op)]
        self._kept = np.zeros(len(costly) * group.stride)
        self.kept = {expr: column_address(self._kept, k * group.stride, group) for k, expr in enumerate(costly)}


class Kernel(NamedTuple):
    tables: Tables
    width: int
    stores: list[tuple[Expr, int]]  # each expression, and the address of its column
    loads: Mapping[Expr, int]  # expressions that are in a column already


def width_for(run_length: float) -> int:
    return vector_width() if run_length >= 3 else 1


def compile_kernels(kernels: list[Kernel]) -> tuple[Code | None, list[int]]:
    """One module for all, and the address of each kernel."""
    if not kernels:
        return None, []
    support: dict[str, str] = {}
    definitions = [_definition(f"kernel{k}", kernel, support) for k, kernel in enumerate(kernels)]
    code = Code("\n".join([*support.values(), *definitions]))
    return code, [code.address(f"kernel{k}") for k in range(len(kernels))]


def over_all_elements(kernels: list[Kernel]) -> Calls:
    code, addresses = compile_kernels(kernels)
    pairs = zip(addresses, kernels, strict=True)
    return chained(calls_of(address, (code, kernel.tables), 0, kernel.tables.group.count) for address, kernel in pairs)


def _definition(name: str, kernel: Kernel, support: dict[str, str]) -> str:
    """The last round may run past `end`, into padding or into elements that a later call computes afresh."""
    code = Instructions(kernel.width, support)
    names: dict[Expr, str] = {}
    targets: dict[Expr, list[int]] = {}
    for expr, address in kernel.stores:
        targets.setdefault(expr, []).append(address)

    def name_of(expr: Expr) -> str:
        if expr not in names:  # read as late as possible, to spare registers
            names[expr] = _read(code, kernel, expr)
        return names[expr]

    for expr in toposort_exprs(targets, kernel.loads):
        if expr.args:
            names[expr] = code.operator(expr.op, [name_of(arg) for arg in expr.args])
            for address in targets.pop(expr, ()):
                code.store(names[expr], address)
    for expr, addresses in targets.items():
        for address in addresses:
            code.store(name_of(expr), address)
    return "\n".join(
        [
            f'define i64 @{name}({ENTRY_PARAMETERS}) nounwind "min-legal-vector-width"="512" {{',
            "entry:\nbr label %loop\nloop:\n%i = phi i64 [%begin, %entry], [%next, %loop]",
            *code.lines,
            f"%next = add i64 %i, {kernel.width}\n%more = icmp slt i64 %next, %end",
            "br i1 %more, label %loop, label %done\ndone:\nret i64 0\n}",
        ]
    )


def _read(code: Instructions, kernel: Kernel, expr: Expr) -> str:
    if expr in kernel.loads:
        return code.load(kernel.loads[expr])
    if expr.op == NUMBER:
        return code.number(expr.value)
    assert expr.op == SYMBOL
    tables, (table, number) = kernel.tables, Column(*expr.value)
    group = tables.group
    if table == "constants":
        return code.load(column_address(tables.constants, number * group.stride, group))
    slots = group.states[number]
    steps, first = np.diff(slots), tables.values.ctypes.data + 8 * int(slots[0])
    if not steps.any():
        return code.broadcast(first)
    if (steps == 1).all():
        return code.load(first)
    return code.gather(tables.values.ctypes.data, column_address(tables.states, number * group.stride, group))
