"""A capture's lifted forms. Which kinks may be lifted depends on the limits, and on the signs of bounds and params."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from nlpbridge import process
from nlpbridge.compiler.capture.decisions import Assumption
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.kinks.proof import BOTH, UP, Proof, Trends, trends_of_rows
from nlpbridge.compiler.kinks.rewrite import lifted_graph
from nlpbridge.compiler.kinks.roughness import rough_nodes
from nlpbridge.compiler.kinks.signs import Signs, signs_within
from nlpbridge.compiler.kinks.survey import KinkSurvey
from nlpbridge.compiler.lowering.costs import is_curved
from nlpbridge.compiler.pipeline import CPU, Recording, compile_assumptions, params_by_node, run_passes, with_lifted
from nlpbridge.compiler.runtime.engine import Engine, GuardTests
from nlpbridge.errors import warn
from nlpbridge.model.assumptions import Assumptions
from nlpbridge.model.evaluator import BoundEvaluator
from nlpbridge.nlp import Bounds
from nlpbridge.pytorch.arguments import device_of
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers.task.lifted import LiftedLayout, Lifting

logger = logging.getLogger(__name__)

MOST_KEPT = 8  # proofs, and compiled forms
FEW = 32  # variables in a piece, or pieces with more than that


def survey_of(recording: Recording) -> KinkSurvey | None:
    """None if there is no kink, or if a function branches: its recording then shows only one path."""
    if any(found.branch for found in recording.captured.values()):
        return None
    return KinkSurvey.of(recording.results, sum(leaf.size for leaf in recording.leaves if leaf.kind is Kind.VARIABLE))


def trends_of(bounds: Bounds, is_fit: bool) -> Trends:
    """Of the objective and the rows. A fit's objective stays as it is, since solvers also take it as residuals."""
    return np.append(np.uint8(BOTH if is_fit else UP), trends_of_rows(bounds.cl, bounds.cu))


def kind_of(bounds: Bounds) -> bytes:
    """Equal for limits that allow the same proofs."""
    return trends_of_rows(bounds.cl, bounds.cu).tobytes() + signs_within(bounds.lb, bounds.ub).tobytes()


def value_of(node: Node, params: Sequence[Tensor], variables: Sequence[Tensor] = ()) -> Any:
    """A node's value as an array. Only the leaves that it reads are needed."""
    from nlpbridge.compiler.stages.dense.operations import replay  # slow to load

    leaves = {Kind.PARAM: params_by_node(params), Kind.VARIABLE: params_by_node(variables)}
    return replay(toposort([node]), leaves, device_of(params) or CPU)[1].values[node].numpy(force=True)


class Proven:
    """A proof, with what it rests on."""

    def __init__(self, survey: KinkSurvey, trends: Trends, of_variables: Any, params: Sequence[Tensor]) -> None:
        signs = Signs(survey, of_variables, partial(value_of, params=params))
        self.proof, self._trends = Proof.of(survey, trends, signs), trends.tobytes()
        self.assumed = [
            Assumption(node, node.graph.constant(torch.tensor(value)), node.line)
            for node, value in signs.assumed.items()
        ]
        self._assumptions = Assumptions(self.assumed, params)
        self._read = np.concatenate([np.zeros(0, np.int64), *signs.read_variables])
        self._starts = np.cumsum([0, *(group.size for group in signs.read_variables)])[:-1]
        self._signs_read = self._grouped(of_variables)

    def _grouped(self, of_variables: Any) -> bytes:
        return np.bitwise_or.reduceat(of_variables[self._read], self._starts).tobytes()

    def holds_for(self, trends: Trends, of_variables: Any, params: Sequence[Tensor]) -> bool:
        is_alike = trends.tobytes() == self._trends and self._grouped(of_variables) == self._signs_read
        return is_alike and self._assumptions.hold_for(params)

    @cached_property
    def key(self) -> Hashable:
        """Equal for proofs that give the same lifted problem, and differ only in what they assume of the params."""
        proof = self.proof
        lifted = ((node, own.sense, own.entries.tobytes()) for node, own in proof.lifted.items())
        pieces = ((rows.node, rows.slope, rows.entries.size) for rows in proof.rows)
        return self._trends, self._signs_read, *lifted, *proof.one_sided.items(), *pieces


class _Form:
    """A lifted problem as native code. Its workspaces test the params' signs, along with the other assumptions."""

    def __init__(self, recording: Recording, proven: Proven) -> None:
        proof = proven.proof
        graph = lifted_graph(proof, proof.survey.n)
        self.engine = run_passes(with_lifted(recording, graph))
        self.engine.conditions = GuardTests((), partial(compile_assumptions, recording, proven.assumed))
        layout = LiftedLayout(proof.survey.n, self.engine.m - graph.owners.size, *graph[2:])
        nodes, widths = toposort([graph.rows]), proof.survey.fan_in
        wide_pieces = sum(rows.entries.size for rows in proof.rows if widths.get(rows.node, 0) > FEW)
        reads_params = any(node.kind is Kind.PARAM for node in nodes)
        is_costly = wide_pieces > FEW and any(map(is_curved, nodes))
        is_rough = bool(rough_nodes(recording.captured.values(), proof))
        self.facts = layout, proof.depth, reads_params, bool(proven.assumed), is_costly, is_rough, proof.may_level_off
        logger.debug("lift kinks: %d variables, %d rows", graph.floors.size, graph.owners.size)


class _LiftedEvaluator(BoundEvaluator):
    def __init__(self, engine: Engine, params: Sequence[Tensor], lifted: int) -> None:
        super().__init__(engine, params_by_node(params))
        self.lifted = lifted  # see `nlp.lifted_count`


def with_params(lifting: Lifting, params: Sequence[Tensor]) -> Lifting:
    """The same functions with other params, whether or not its proof holds for those."""
    own = cast(_LiftedEvaluator, lifting.evaluator)
    return replace(lifting, evaluator=_LiftedEvaluator(own.engine, params, own.lifted))


class Liftings:
    """Each is proven and compiled when it is first needed. It depends on the arguments alone, not on earlier ones."""

    def __init__(self, recording: Recording, survey: KinkSurvey) -> None:
        self._recording, self._survey = recording, survey
        self._proofs: list[Proven] = []
        self._forms: dict[Hashable, _Form] = {}
        self._lock, self._has_warned = process.new_lock(), False

    def proven(self, bounds: Bounds, params: Sequence[Tensor], is_fit: bool) -> Proven:
        given = trends_of(bounds, is_fit), signs_within(bounds.lb, bounds.ub), params
        with self._lock:
            found = next((each for each in self._proofs if each.holds_for(*given)), None)
            if found is None:
                with outside_inference():
                    found = Proven(self._survey, *given)
                self._survey.nodes[0].graph.forget()  # or it would keep every proof's nodes
                self._proofs = [found, *self._proofs][:MOST_KEPT]
            return found

    def lifting(self, bounds: Bounds, params: Sequence[Tensor], is_fit: bool) -> Lifting | None:
        """None if no kink may be lifted."""
        with self._lock:
            proven = self.proven(bounds, params, is_fit)
            if not (proven.proof.lifted or proven.proof.one_sided):
                return None
            form = self._forms.pop(proven.key, None)
            if form is None:
                if len(self._forms) == MOST_KEPT and not self._has_warned:
                    self._has_warned = True
                    warn(
                        "Which kinks can be lifted keeps changing with the signs of params, bounds or limits, and each "
                        "choice is compiled anew. Keep the factor of each abs, relu or max to one sign if you can."
                    )
                with outside_inference():
                    form = process.holding([process.NO_COLLECTIONS], _Form, self._recording, proven)
            self._forms = dict([*self._forms.items(), (proven.key, form)][-MOST_KEPT:])
        form.engine.forget()  # an eager function may have changed
        return Lifting(_LiftedEvaluator(form.engine, params, proven.proof.count), *form.facts)
