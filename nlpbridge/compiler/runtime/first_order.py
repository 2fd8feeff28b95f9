"""Plans for the gradient, by reverse mode, and for the Jacobian, by sparse forward mode.

Both start from the local derivatives. Those of an output by a variable go straight into the result. For `f = log(d)`
with `d = sum(x**2)`, the rest is a sweep: the adjoint of d is 1 / d, and it adds 2 x / d to the gradient.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from nlpbridge.compiler.autodiff.partials import ONE, ColumnLayout, Dependencies, first_derivatives
from nlpbridge.compiler.autodiff.sparse_chain import jacobian_chain
from nlpbridge.compiler.autodiff.triplets import BYTES_TO_FINISH, Triplets, check_size, joined, pattern_of
from nlpbridge.compiler.codegen.kernels import Kernel, Tables, column_address, over_all_elements, width_for
from nlpbridge.compiler.held.driver import LocalBlock
from nlpbridge.compiler.ir.reporting import PassLog
from nlpbridge.compiler.lowering.program import Program
from nlpbridge.compiler.runtime import sweeps
from nlpbridge.compiler.runtime.held import HeldLink
from nlpbridge.compiler.runtime.placement import StageLink
from nlpbridge.compiler.runtime.spmv import Sources, assemble, clear
from nlpbridge.errors import counted
from nlpbridge.jit.plans import CallPlan, Calls, PlanStep, bind
from nlpbridge.nlp import Mask, Structure, Vector

logger = logging.getLogger(__name__)


def derivative_kernels(
    layout: ColumnLayout, tables: Sequence[Tables], arrays: Sequence[Vector], weights: dict | None = None
) -> Calls:
    """Calls that fill the first array with the layout's expressions; `weights` has those symbols' addresses."""
    kernels = []
    for table in tables:
        element_set = table.element_set
        stores = [
            (expr, column_address(arrays[0], start, element_set))
            for expr, start in layout.columns.get(element_set, {}).items()
        ]
        if stores:
            loads = table.kept | (weights or {}).get(element_set, {})
            kernels.append(Kernel(table, width_for(element_set.count), stores, loads, arrays))
    return over_all_elements(kernels)


def room_for(layout: ColumnLayout, blocks: Sequence[LocalBlock]) -> tuple[Vector, list[int]]:
    """One array for the kernels' columns and the drivers' blocks, and where each block begins in it."""
    *firsts, size = accumulate((len(block.rows) for block in blocks), initial=layout.size)
    return np.zeros(size), firsts


def matrix_plan(steps: list[PlanStep], triplets: Triplets, sources: Sources, order: int) -> tuple[Structure, CallPlan]:
    """The pattern of a Jacobian (order 1) or Hessian (order 2), and a plan that runs `steps` and sums the triplets."""
    structure, targets = pattern_of(triplets.rows, triplets.cols)
    size = len(structure[0])
    check_size(size, order, bytes_each=BYTES_TO_FINISH)
    return structure, CallPlan([*steps, assemble(None, size, targets, triplets.factors, triplets.sources, sources)])


class FirstOrder:
    def __init__(
        self, program: Program, tables: Sequence[Tables], links: Sequence[StageLink], held: Sequence[HeldLink]
    ) -> None:
        self.program, self.strong_zeros = program, program.has_strong_zeros()
        self.links = [link for link in links if program.active[link.results].any()]
        if self.strong_zeros:
            logger.debug(
                "slower route: the chain rule tests each factor for zero: a selection reads a defined variable"
            )
        log = PassLog(logger)
        self._local = first_derivatives(program)
        log.done("first derivatives", self._local.summary)
        self.held = [link for link in held if link.is_active]
        blocks = [link.driver.jacobian() for link in self.held]
        self.partials, firsts = room_for(self._local.layout, blocks)
        self.partials[ONE] = 1.0
        placed = zip(self.held, blocks, firsts, strict=True)
        found = [link.first_derivatives(block, at, self.partials) for link, block, at in placed]
        self.triplets = joined([self._local.triplets, *(triplets for triplets, _, _ in found)])
        self._varying_held = [triplets.rows[varies] for triplets, varies, _ in found]
        self.dependencies = Dependencies(program, self.triplets)
        kernels = derivative_kernels(self._local.layout, tables, [self.partials])
        self.compute = CallPlan([kernels, *(calls for _, _, calls in found)])
        log.done("compile first derivatives", counted, len(self._local.layout.columns), "kernel")
        self._constraints = program.n_stored + 1 + np.arange(program.m)

    def needed_links(self, needed: Mask) -> list[StageLink]:
        return [link for link in self.links if needed[link.results].any()]

    def with_stages(self, among: Mask, needed: Mask, sources: Sources) -> tuple[Triplets, list[PlanStep]]:
        """The chosen triplets and those of the needed stages, with the steps that compute the latter."""
        blocks = [link.jacobian(needed, sources) for link in self.needed_links(needed)]
        return joined([self.triplets.take(among), *(found for found, _ in blocks)]), [step for _, step in blocks]

    def gradient(self) -> CallPlan:
        """One backward sweep, so that no Jacobian of an intermediate result is ever formed."""
        program, (rows, cols, _, _) = self.program, self.triplets
        objective, n = program.n_stored, program.n
        direct = self.triplets.take((rows == objective) & (cols < n))
        steps: list[PlanStep] = [assemble(None, n, direct.cols, direct.factors, direct.sources, Sources(self.partials))]
        needed = self.dependencies.needed_by([objective])
        if needed[:objective].any():
            adjoints = np.zeros(objective + 1)
            adjoints[objective] = 1.0
            stages = [(link.results.start, link.vjp_step_to_output(adjoints)) for link in self.needed_links(needed)]
            inner = self.triplets.take(needed[rows] & (cols >= n))
            last = self.triplets.take(needed[rows] & (rows != objective) & (cols < n)).transposed()
            steps.append(bind(clear, n, objective, adjoints))
            steps += sweeps.sweep(inner, self.partials, adjoints, stages, self.strong_zeros, backward=True)
            steps.append(sweeps.triplet_product(last, self.partials, adjoints, None, n, self.strong_zeros))
        return CallPlan(steps)

    def jacobian(self) -> tuple[Structure, CallPlan]:
        program, (rows, cols, _, _) = self.program, self.triplets
        sources = Sources(self.partials)
        steps: list[PlanStep] = []
        is_direct = (rows > program.n_stored) & (cols < program.n)
        found = self.triplets.take(is_direct)
        found = found._replace(rows=found.rows - (program.n_stored + 1))
        needed = self.dependencies.needed_by(self._constraints)
        if needed[: program.n_stored].any():
            links, steps = self.with_stages(needed[rows] & ~is_direct, needed, sources)
            log = PassLog(logger)
            chain = jacobian_chain(program.n, program.n_stored, program.m, links)
            log.done("chain rule for the Jacobian", chain.summary)
            calls, through_defined = sweeps.run_chain(chain, sources, self.strong_zeros)
            steps.append(calls)
            found = joined([found, through_defined])
        return matrix_plan(steps, found, sources, order=1)

    def nonlinear(self) -> Mask:
        """Per stored value and output, whether its derivative may change with the variables."""
        own = [self._local.triplets.rows[self._local.varying(self.program)], *self._varying_held]
        own += [np.arange(link.results.start, link.results.stop) for link in self.links if not link.stage.is_affine]
        return self.dependencies.needing(np.concatenate(own))
