"""The program that the engine runs: element sets, linear forms and stages, over one array of values.

Each defined variable and each output is one linear form in that array, whose slots are, in order:

    variables | params | defined variables | the number 1 | the terms of each element set

The first three are the stored values. Defined variables are in an order that they can be computed in, and include the
results of stages. docs/internals.md gives the model as a formula, and prints a small program.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.compiler.ir.expr import has_strong_zeros, is_steep
from nlpbridge.compiler.ir.reporting import MAX_LINES, listing
from nlpbridge.compiler.lowering.cuts import Cuts
from nlpbridge.compiler.lowering.element_sets import ElementSet
from nlpbridge.compiler.lowering.linear_part import expand_forms
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.lowering.scalar_graph import ACTIVE, OUTPUT, ScalarGraph
from nlpbridge.compiler.lowering.scalarize import StageNodes
from nlpbridge.compiler.lowering.slots import Allocation
from nlpbridge.errors import counted
from nlpbridge.jit.subset import Ints
from nlpbridge.nlp import Mask


@dataclass(frozen=True, eq=False)
class PlacedStage:
    region: Region
    inputs: list[Ints]  # the slots of each of the region's inputs
    results: slice
    level: int

    def __repr__(self) -> str:
        return f"stage at level {self.level} fills v[{self.results.start}:{self.results.stop}]: {self.region}"


@dataclass(frozen=True, eq=False)
class Program:
    n: int
    first_defined: int  # the slot of the first defined variable
    n_stored: int  # the number of stored values, which is also the slot of the number 1
    n_slots: int
    active: Mask  # per stored value, whether it may have a derivative
    forms: Any  # CSR, with a row for each defined variable, then the objective, then each constraint
    levels: Ints  # per defined variable
    element_sets: list[ElementSet]
    stages: list[PlacedStage]

    @property
    def m(self) -> int:
        return self.forms.shape[0] - (self.n_stored - self.first_defined) - 1

    @property
    def params(self) -> range:
        return range(self.n, self.first_defined)

    def has_strong_zeros(self) -> bool:
        """Whether a `where` or the like may ignore a defined variable, whose NaN must then stay out of derivatives."""
        if (len(self.levels) and self.with_zero_factors) or any(stage.region.is_held for stage in self.stages):
            return True
        return any(
            has_strong_zeros(each.terms) and (each.inputs >= self.first_defined).any() for each in self.element_sets
        )

    @cached_property
    def with_zero_factors(self) -> set[ElementSet]:
        """The sets in which a param that is zero must cancel an infinite slope, as a constant zero would."""
        steep = [each for each in self.element_sets if is_steep(each.terms)] if self.params else []
        reached = self.element_sets if steep and len(self.levels) else steep  # defined variables may join any two
        return {each for each in reached if each.has_param_factor()}

    def summary(self) -> str:
        return f"{counted(self.forms.shape[0], 'linear form')} with {counted(self.forms.nnz, 'coefficient')}"

    def __repr__(self) -> str:
        sizes = (self.n, "variable"), (len(self.params), "param"), (len(self.levels), "defined variable")
        parts = [f"program of {', '.join(counted(*size) for size in sizes)}, {counted(self.m, 'constraint')}"]
        if self.element_sets:
            lines = (line for each in self.element_sets for line in each.lines())
            parts.append(listing("element sets", lines, sum(each.line_count for each in self.element_sets)))
        if self.stages:
            parts.append(listing("stages", map(repr, self.stages), len(self.stages)))
        count = self.forms.shape[0] - sum(stage.results.stop - stage.results.start for stage in self.stages)
        return "\n".join([*parts, listing("linear forms", self._form_lines(), count)])

    def _form_lines(self) -> Iterator[str]:
        is_form = np.ones(self.forms.shape[0], bool)
        for stage in self.stages:
            is_form[stage.results.start - self.first_defined : stage.results.stop - self.first_defined] = False
        for form in np.flatnonzero(is_form):
            output = form - len(self.levels)
            name = f"v[{self.first_defined + form}]" if output < 0 else f"g[{output - 1}]" if output else "f"
            span = slice(*self.forms.indptr[form : form + 2])
            summands = map(self._summand, self.forms.data[span][:MAX_LINES], self.forms.indices[span])
            yield f"{name} = {' + '.join(summands).replace('+ -', '- ') or 0}"

    def _summand(self, factor: float, slot: int) -> str:
        if slot == self.n_stored:
            return f"{factor:g}"
        return {1.0: "", -1.0: "-"}.get(factor, f"{factor:g} ") + f"v[{slot}]"


def make_program(
    graph: ScalarGraph, cuts: Cuts, allocation: Allocation, stage_nodes: Sequence[StageNodes], n: int
) -> Program:
    """Expand the linear forms, and connect each stage to its slots."""
    slots, n_slots, first_defined, stored, element_sets = allocation
    stages = []
    for region, inputs, marker in stage_nodes:
        first = int(slots.of_stored[marker + 1])
        results = slice(first, first + sum(node.size for node in region.outputs))
        stages.append(PlacedStage(region, [slots.of_stored[ids] for ids in inputs], results, int(cuts.levels[marker])))
    stages.sort(key=lambda stage: stage.results.start)
    defined = stored[first_defined:]
    roots = np.concatenate([defined, np.flatnonzero(graph.codes == OUTPUT)]).astype(np.int32)
    forms = expand_forms(graph, cuts, slots, roots, n_slots)
    active = graph.flags[stored] & ACTIVE > 0
    return Program(n, first_defined, len(stored), n_slots, active, forms, cuts.levels[defined], element_sets, stages)
