"""Plans for the Lagrangian's Hessian, and for its product with a vector, by forward over reverse mode.

A reverse sweep from the multipliers gives each term's weight w in the Lagrangian, and kernels compute w times the
term's second derivatives. For `g = 3 sin(x)` with multiplier y, w = 3 y and the Hessian is -w sin(x). Second
derivatives by defined variables are carried to the variables by autodiff/sparse_chain.py.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.autodiff.partials import second_derivatives
from nlpbridge.compiler.autodiff.sparse_chain import hessian_chain
from nlpbridge.compiler.autodiff.triplets import joined
from nlpbridge.compiler.codegen.kernels import Tables, column_address
from nlpbridge.compiler.ir.reporting import PassLog
from nlpbridge.compiler.lowering.element_sets import Column
from nlpbridge.compiler.runtime import sweeps
from nlpbridge.compiler.runtime.first_order import FirstOrder, derivative_kernels, matrix_plan, room_for
from nlpbridge.compiler.runtime.spmv import Sources, assemble, clear, csr_product
from nlpbridge.errors import counted
from nlpbridge.jit.plans import CallPlan, Job, PlanStep, bind
from nlpbridge.nlp import Structure

logger = logging.getLogger(__name__)


class SecondOrder:
    """Callers set `multipliers`, the objective's factor first, and for a product also `direction`."""

    def __init__(self, first: FirstOrder, tables: Sequence[Tables]) -> None:
        self._first, self._program = first, first.program
        program = first.program
        log = PassLog(logger)
        self._local = second_derivatives(program)
        log.done("second derivatives", self._local.summary)
        self._adjoints = np.zeros(program.n_stored + 1 + program.m)
        blocks = [link.driver.hessian(self._adjoints[link.results]) for link in first.held]
        self._second_partials, firsts = room_for(self._local.layout, blocks)
        parts = zip(first.held, blocks, firsts, strict=True)
        held = [link.second_derivatives(block, at, self._second_partials) for link, block, at in parts]
        self._triplets = joined([self._local.triplets, *(triplets for triplets, _ in held)])
        self._tangents = np.zeros(program.n_stored)
        self.multipliers, self.direction = self._adjoints[program.n_stored :], self._tangents[: program.n]
        self.take_lagrange = Job(self.multipliers[1:], np.zeros(1, np.int64))
        self._curved_links = [link for link in first.links if not link.stage.is_affine]
        self._local_steps = [*self._adjoint_steps(), *self._second_partial_steps(tables), *(calls for _, calls in held)]
        log.done("compile second derivatives", counted, len(self._local.layout.columns), "kernel")

    def _adjoint_steps(self) -> list[PlanStep]:
        """The derivative of the Lagrangian by each defined variable."""
        first, program = self._first, self._program
        stages = [(link.results.start, link.vjp_step(self._adjoints)) for link in first.links if link.reads_defined]
        inner = first.triplets.take(first.triplets.cols >= program.n)
        sweep = sweeps.sweep(inner, first.partials, self._adjoints, stages, first.strong_zeros, backward=True)
        return [bind(clear, 0 if stages else program.n, program.n_stored, self._adjoints), *sweep]

    def _second_partial_steps(self, tables: Sequence[Tables]) -> list[PlanStep]:
        """Each term's weight in the Lagrangian, and then its weighted second derivatives."""
        program, first_term = self._program, self._program.n_stored + 1
        weights = np.zeros(program.n_slots - first_term)
        addresses = {
            element_set: {
                term.pool.symbol(Column("weights", k)): column_address(
                    weights, element_set.term_slot(k) - first_term, element_set
                )
                for k, term in enumerate(element_set.terms)
            }
            for element_set in program.element_sets
        }
        weigh = csr_product(weights, program.forms[:, first_term:].T.tocsr(), self._adjoints[program.first_defined :])
        return [weigh, derivative_kernels(self._local.layout, tables, [self._second_partials, weights], addresses)]

    def hessian(self) -> tuple[Structure, CallPlan]:
        first, n = self._first, self._program.n
        sources = Sources(first.partials)
        local = self._triplets
        parts = [local._replace(sources=local.sources + sources.add(self._second_partials))]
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
            links, stage_steps = first.with_stages(needed[first.triplets.rows], needed, sources)
            log = PassLog(logger)
            chain = hessian_chain(n, self._program.n_stored, links, second)
            log.done("chain rule for the Hessian", chain.summary)
            calls, through_defined = sweeps.run_chain(chain, sources, first.strong_zeros)
            steps += [*stage_steps, calls]
            found = joined([local.take(is_direct), through_defined])
        return matrix_plan(steps, found, sources, order=2)

    def product(self) -> CallPlan:
        """The Hessian times `direction`: tangents forward, local second derivatives, and adjoints backward."""
        first, program, tangents = self._first, self._program, self._tangents
        second, result = self._triplets.mirrored(), np.zeros(program.n_stored)
        curved_inputs = [slots for link in self._curved_links for slots in link.placed.inputs]
        needed = first.dependencies.needed_by(np.concatenate([second.rows, *curved_inputs]))
        triplets, links = first.triplets.take(needed[first.triplets.rows]), first.needed_links(needed)
        jvps = [(link.results.start, link.jvp_step(tangents)) for link in links]
        vjps = [(link.results.start, link.vjp_step(result)) for link in links]
        copy = np.arange(program.n)
        return CallPlan(
            [
                *self._local_steps,
                bind(clear, program.n, program.n_stored, tangents),
                *sweeps.sweep(triplets, first.partials, tangents, jvps, first.strong_zeros, backward=False),
                bind(clear, 0, program.n_stored, result),
                sweeps.triplet_product(
                    second, self._second_partials, tangents, result, len(result), first.strong_zeros
                ),
                *(link.hvp_step(self._adjoints, tangents, result) for link in self._curved_links),
                *sweeps.sweep(triplets, first.partials, result, vjps, first.strong_zeros, backward=True),
                assemble(None, program.n, copy, np.ones(program.n), copy, Sources(result)),
            ]
        )

    def is_constant(self) -> bool:
        """Whether the Hessian is proven to depend on the multipliers alone."""
        program = self._program
        if self._curved_links or self._first.nonlinear()[: program.n_stored].any():
            return False
        return all(
            element_set.is_fixed(columns, program.params) for element_set, columns in self._local.layout.columns.items()
        )
