"""Plans for the gradient and the Jacobian."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.autodiff.partials import ONE, Dependencies, Stored, first_derivatives
from nlpbridge.compiler.autodiff.sparse_chain import jacobian_chain
from nlpbridge.compiler.autodiff.triplets import Triplets, check_size, joined, pattern_of
from nlpbridge.compiler.codegen.kernels import Kernel, Tables, column_address, over_all_elements, width_for
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.compiler.runtime import sweeps
from nlpbridge.compiler.runtime.placement import StageLink
from nlpbridge.compiler.runtime.spmv import Sources, assemble, clear
from nlpbridge.jit.plans import Calls, Plan, Step, bind
from nlpbridge.nlp import Mask, Structure, Vector


def derivative_kernels(stored: Stored, tables: Sequence[Tables], values: Vector, weights: dict | None = None) -> Calls:
    """Calls that fill `values` with the stored expressions; `weights` has the addresses of those symbols."""
    kernels = []
    for table in tables:
        group = table.group
        stores = [(expr, column_address(values, start, group)) for expr, start in stored.columns.get(group, {}).items()]
        if stores:
            kernels.append(Kernel(table, width_for(group.count), stores, table.kept | (weights or {}).get(group, {})))
    calls = over_all_elements(kernels)
    return Calls(calls.table, (calls.owners, values))


class FirstOrder:
    def __init__(self, program: Program, tables: Sequence[Tables], links: Sequence[StageLink]) -> None:
        self.program, self.strong_zeros = program, program.has_strong_zeros()
        self.links = [link for link in links if program.active[link.results].any()]
        self._local = first_derivatives(program)
        self.entries = self._local.entries
        self.dependencies = Dependencies(program, self.entries)
        self.partials = np.zeros(self._local.stored.size)
        self.partials[ONE] = 1.0
        self.compute = Plan([derivative_kernels(self._local.stored, tables, self.partials)])
        self._constraints = program.states + 1 + np.arange(program.m)

    def needed_links(self, needed: Mask) -> list[StageLink]:
        return [link for link in self.links if needed[link.results].any()]

    def with_stages(self, among: Mask, needed: Mask, sources: Sources) -> tuple[Triplets, list[Step]]:
        """The chosen entries and those of the needed stages, with the steps that compute the latter."""
        blocks = [link.jacobian(needed, sources) for link in self.needed_links(needed)]
        return joined([self.entries.take(among), *(found for found, _ in blocks)]), [step for _, step in blocks]

    def gradient(self) -> Plan:
        """One backward sweep, so that no Jacobian of an intermediate result is ever formed."""
        program, (rows, cols, _, _) = self.program, self.entries
        objective, n = program.states, program.n
        direct = self.entries.take((rows == objective) & (cols < n))
        steps: list[Step] = [assemble(None, n, direct.cols, direct.factors, direct.sources, Sources(self.partials))]
        needed = self.dependencies.needed_by([objective])
        if needed[:objective].any():
            adjoints = np.zeros(objective + 1)
            adjoints[objective] = 1.0
            stages = [(link.results.start, link.pull_back_to_output(adjoints)) for link in self.needed_links(needed)]
            inner = self.entries.take(needed[rows] & (cols >= n))
            last = self.entries.take(needed[rows] & (rows != objective) & (cols < n)).transposed()
            steps.append(bind(clear, n, objective, adjoints))
            steps += sweeps.sweep(inner, self.partials, adjoints, stages, self.strong_zeros, backward=True)
            steps.append(sweeps.product(last, self.partials, adjoints, None, n, self.strong_zeros))
        return Plan(steps)

    def jacobian(self) -> tuple[Structure, Plan]:
        program, (rows, cols, _, _) = self.program, self.entries
        sources = Sources(self.partials)
        steps: list[Step] = []
        is_direct = (rows > program.states) & (cols < program.n)
        found = self.entries.take(is_direct)
        found = found._replace(rows=found.rows - (program.states + 1))
        needed = self.dependencies.needed_by(self._constraints)
        if needed[: program.states].any():
            links, steps = self.with_stages(needed[rows] & ~is_direct, needed, sources)
            chain = jacobian_chain(program.n, program.states, program.m, links)
            calls, through_states = sweeps.run_chain(chain, sources, self.strong_zeros)
            steps.append(calls)
            found = joined([found, through_states])
        structure, targets = pattern_of(found.rows, found.cols)
        check_size(len(structure[0]), order=1)
        return structure, Plan(
            [*steps, assemble(None, len(structure[0]), targets, found.factors, found.sources, sources)]
        )

    def nonlinear(self) -> Mask:
        """Per state and output, whether its derivative may change with the variables."""
        own = [self.entries.rows[self._local.varying(self.program)]]
        own += [np.arange(link.results.start, link.results.stop) for link in self.links if not link.stage.is_affine]
        return self.dependencies.needing(np.concatenate(own))
