"""Plans for the Lagrangian's Hessian, and for its product with a vector."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.autodiff.partials import second_derivatives
from nlpbridge.compiler.autodiff.sparse_chain import hessian_chain
from nlpbridge.compiler.autodiff.triplets import check_size, joined, pattern_of
from nlpbridge.compiler.codegen.kernels import Tables, column_address
from nlpbridge.compiler.lowering.groups import Column
from nlpbridge.compiler.runtime import sweeps
from nlpbridge.compiler.runtime.first_order import FirstOrder, derivative_kernels
from nlpbridge.compiler.runtime.spmv import Sources, assemble, clear, multiply
from nlpbridge.jit.plans import Job, Plan, Step, bind
from nlpbridge.nlp import Structure


class SecondOrder:
    """Callers set `multipliers`, the objective's factor first, and for a product also `direction`."""

    def __init__(self, first: FirstOrder, tables: Sequence[Tables]) -> None:
        self._first, self._program = first, first.program
        program = first.program
        self._local = second_derivatives(program)
        self._curvatures = np.zeros(self._local.stored.size)
        self._adjoints = np.zeros(program.states + 1 + program.m)
        self._tangents = np.zeros(program.states)
        self.multipliers, self.direction = self._adjoints[program.states :], self._tangents[: program.n]
        self.take_lagrange = Job(self.multipliers[1:], np.zeros(1, np.int64))
        self._curved_links = [link for link in first.links if not link.stage.is_affine]
        self._local_steps = [*self._adjoint_steps(), *self._curvature_steps(tables)]

    def _adjoint_steps(self) -> list[Step]:
        """The derivative of the Lagrangian by each computed state."""
        first, program = self._first, self._program
        stages = [(link.results.start, link.pull_back(self._adjoints)) for link in first.links if link.reads_states]
        inner = first.entries.take(first.entries.cols >= program.n)
        sweep = sweeps.sweep(inner, first.partials, self._adjoints, stages, first.strong_zeros, backward=True)
        return [bind(clear, 0 if stages else program.n, program.states, self._adjoints), *sweep]

    def _curvature_steps(self, tables: Sequence[Tables]) -> list[Step]:
        """Each term's weight in the Lagrangian, and then its weighted second derivatives."""
        program, first_term = self._program, self._program.states + 1
        weights = np.zeros(program.width - first_term)
        addresses = {
            group: {
                term.pool.symbol(Column("weights", k)): column_address(weights, group.term_slot(k) - first_term, group)
                for k, term in enumerate(group.terms)
            }
            for group in program.groups
        }
        weigh = multiply(weights, program.rows[:, first_term:].T.tocsr(), self._adjoints[program.first_row :])
        return [weigh, derivative_kernels(self._local.stored, tables, self._curvatures, addresses)]

    def hessian(self) -> tuple[Structure, Plan]:
        first, n = self._first, self._program.n
        sources = Sources(first.partials)
        local = self._local.entries
        parts = [local._replace(sources=local.sources + sources.add(self._curvatures))]
        steps = list(self._local_steps)
        for link in self._curved_links:
            found, step = link.hessian(self._adjoints, sources)
            parts.append(found)
            steps.append(step)
        local = joined(parts).folded()
        is_direct = local.rows < n
        found = local
        if not is_direct.all():
            second = local.take(~is_direct).mirrored()
            needed = first.dependencies.needed_by(second.rows)
            links, stage_steps = first.with_stages(needed[first.entries.rows], needed, sources)
            chain = hessian_chain(n, self._program.states, links, second)
            calls, through_states = sweeps.run_chain(chain, sources, first.strong_zeros)
            steps += [*stage_steps, calls]
            found = joined([local.take(is_direct), through_states])
        structure, targets = pattern_of(found.rows, found.cols)
        check_size(len(structure[0]), order=2)
        return structure, Plan(
            [*steps, assemble(None, len(structure[0]), targets, found.factors, found.sources, sources)]
        )

    def product(self) -> Plan:
        """Tangents forward, local curvature, and adjoints backward: the chain of the Hessian with one column."""
        first, program, tangents = self._first, self._program, self._tangents
        second, result = self._local.entries.mirrored(), np.zeros(program.states)
        curved_inputs = [slots for link in self._curved_links for slots in link.placed.inputs]
        needed = first.dependencies.needed_by(np.concatenate([second.rows, *curved_inputs]))
        entries, links = first.entries.take(needed[first.entries.rows]), first.needed_links(needed)
        pushes = [(link.results.start, link.push_forward(tangents)) for link in links]
        pulls = [(link.results.start, link.pull_back(result)) for link in links]
        copy = np.arange(program.n)
        return Plan(
            [
                *self._local_steps,
                bind(clear, program.n, program.states, tangents),
                *sweeps.sweep(entries, first.partials, tangents, pushes, first.strong_zeros, backward=False),
                bind(clear, 0, program.states, result),
                sweeps.product(second, self._curvatures, tangents, result, len(result), first.strong_zeros),
                *(link.curve(self._adjoints, tangents, result) for link in self._curved_links),
                *sweeps.sweep(entries, first.partials, result, pulls, first.strong_zeros, backward=True),
                assemble(None, program.n, copy, np.ones(program.n), copy, Sources(result)),
            ]
        )

    def is_constant(self) -> bool:
        """Whether the Hessian is proven to depend on the multipliers alone."""
        program = self._program
        if self._curved_links or self._first.nonlinear()[: program.states].any():
            return False
        return all(group.is_fixed(columns, program.params) for group, columns in self._local.stored.columns.items())
