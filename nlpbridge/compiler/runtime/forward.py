"""The forward pass: computes a program's terms, stages and defined variables by level scheduling.

For `d = sum(x**2); f = log(d)`, level 1 runs the kernel of the squares and then sums d, and level 2 runs the kernel of
the logarithm. An element set that spans many levels, as in a recurrence, has one call for each.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.codegen.kernels import Kernel, Tables, column_address, compile_kernels, width_for
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.compiler.runtime.held import HeldLink
from nlpbridge.compiler.runtime.placement import StageLink
from nlpbridge.jit.plans import CallPlan, Calls, PlanStep, bind, chained, check_indices, read_only
from nlpbridge.jit.subset import Floats, Ints, Longs
from nlpbridge.nlp import Indices, Vector

logger = logging.getLogger(__name__)


def forward_plan(
    program: Program, values: Vector, tables: Sequence[Tables], links: Sequence[StageLink | HeldLink]
) -> CallPlan:
    links = sorted(links, key=lambda link: link.results.start)
    kernels, runs = [], [_runs(table.element_set.levels) for table in tables]
    for table, (levels, _, _) in zip(tables, runs, strict=True):
        element_set = table.element_set
        terms = [
            (term, column_address(values, element_set.term_slot(k), element_set))
            for k, term in enumerate(element_set.terms)
        ]
        kernels.append(Kernel(table, width_for(element_set.count / len(levels)), [*terms, *table.kept.items()], {}))
        if kernels[-1].width == 1 and len(levels) > 1:
            logger.debug(
                "slower route: %d elements run one at a time, not as vectors: they are spread over %d levels",
                element_set.count,
                len(levels),
            )
    code, addresses = compile_kernels(kernels)
    parts = [kernel.calls(code, at, *run[1:]) for at, kernel, run in zip(addresses, kernels, runs, strict=True)]
    form_levels, form_calls = _form_calls(program, values)

    calls = chained([*parts, form_calls])
    # Within a level: stages, then kernels, then linear forms.
    turns = np.concatenate([*(2 * levels for levels, _, _ in runs), 2 * form_levels + 1])
    order = np.argsort(turns, kind="stable")
    pieces = np.split(calls.table[order], np.searchsorted(turns[order], [2 * link.placed.level for link in links]))
    steps: list[PlanStep] = []
    for k, piece in enumerate(pieces):
        steps += [Calls(piece, calls.owners), *(link.forward for link in links[k : k + 1])]
    return CallPlan(steps)


def _runs(levels: Ints) -> tuple[Indices, Indices, Indices]:
    """Each level, with where it begins and ends."""
    edges = np.flatnonzero(np.diff(levels, prepend=-1, append=-1))
    return levels[edges[:-1]], edges[:-1], edges[1:]


def _form_calls(program: Program, values: Vector) -> tuple[Indices, Calls]:
    levels, begins, ends = _runs(program.levels)
    begins = begins.copy()
    for stage in program.stages:  # their results come first in a level, and have no linear form
        begins[np.searchsorted(levels, stage.level)] = stage.results.stop - program.first_defined
    forms, filled = program.forms[: len(program.levels)], begins < ends
    check_indices(forms.indices, len(values))
    matrix = forms.indptr.astype(np.int64), forms.indices.astype(np.int32), read_only(forms.data)
    return levels[filled], bind(_sum_forms, begins[filled], ends[filled], *matrix, program.first_defined, values)


def _sum_forms(begin: int, end: int, starts: Longs, slots: Ints, factors: Floats, first: int, values: Floats) -> None:
    """A native routine. A linear form may read the ones before it."""
    for form in range(begin, end):
        total = 0.0
        for at in range(starts[form], starts[form + 1]):
            total += factors[at] * values[slots[at]]
        values[first + form] = total
