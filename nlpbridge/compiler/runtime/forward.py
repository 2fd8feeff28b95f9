"""The forward pass: computes a program's terms, rows and stages, level by level."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.codegen.kernels import Kernel, Tables, column_address, compile_kernels, width_for
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.compiler.runtime.placement import StageLink
from nlpbridge.jit.plans import Calls, Plan, Step, bind, calls_of, chained, check_indices
from nlpbridge.jit.translate import Floats, Ints, Longs
from nlpbridge.nlp import Indices, Vector


def forward_plan(program: Program, values: Vector, tables: Sequence[Tables], links: Sequence[StageLink]) -> Plan:
    kernels, runs = [], [_runs(table.group.levels) for table in tables]
    for table, (levels, _, _) in zip(tables, runs, strict=True):
        group = table.group
        terms = [(term, column_address(values, group.term_slot(k), group)) for k, term in enumerate(group.terms)]
        kernels.append(Kernel(table, width_for(group.count / len(levels)), [*terms, *table.kept.items()], {}))
    code, addresses = compile_kernels(kernels)
    parts = [calls_of(at, (code, table), *run[1:]) for at, table, run in zip(addresses, tables, runs, strict=True)]
    row_levels, row_calls = _row_calls(program, values)

    calls = chained([*parts, row_calls])
    turns = np.concatenate([*(2 * levels for levels, _, _ in runs), 2 * row_levels + 1])
    order = np.argsort(turns, kind="stable")
    pieces = np.split(calls.table[order], np.searchsorted(turns[order], [2 * link.placed.level for link in links]))
    steps: list[Step] = []
    for k, piece in enumerate(pieces):
        steps += [Calls(piece, calls.owners), *(link.forward for link in links[k : k + 1])]
    return Plan(steps)


def _runs(levels: Ints) -> tuple[Indices, Indices, Indices]:
    """Each level, with where it begins and ends."""
    edges = np.flatnonzero(np.diff(levels, prepend=-1, append=-1))
    return levels[edges[:-1]], edges[:-1], edges[1:]


def _row_calls(program: Program, values: Vector) -> tuple[Indices, Calls]:
    levels, begins, ends = _runs(program.levels)
    begins = begins.copy()
    for stage in program.stages:  # their results come first in a level, and are not rows
        begins[np.searchsorted(levels, stage.level)] = stage.results.stop - program.first_row
    rows, filled = program.rows[: len(program.levels)], begins < ends
    check_indices(rows.indices, len(values))
    arguments = rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data, program.first_row, values
    return levels[filled], bind(_sum_rows, begins[filled], ends[filled], *arguments)


def _sum_rows(begin: int, end: int, starts: Longs, slots: Ints, factors: Floats, first: int, values: Floats) -> None:
    """A native routine. A row may read the ones before it."""
    for row in range(begin, end):
        total = 0.0
        for at in range(starts[row], starts[row + 1]):
            total += factors[at] * values[slots[at]]
        values[first + row] = total
