"""Which lines have kinks: those that are lifted, and those that stay, with the reason."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.kinks.proof import Obstacle, Proof
from nlpbridge.compiler.kinks.roughness import rough_nodes
from nlpbridge.diagnostics.findings import Finding
from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.pytorch import faults

_SHOWN = 4
_ADVICE = (
    "This is harmless unless the solution lies on a kink, where solvers stall. A kink is solved exactly where less of "
    "it is always better, in the objective or an inequality. Elsewhere use a smooth form (softplus for relu, logsumexp "
    "for max)."
)


class Kinks:
    """Those of a problem, with its present limits and params."""

    def __init__(self, problem: ProblemAtPoint) -> None:
        self._problem, self._capture = problem, problem.capture

    @cached_property
    def _proof(self) -> Proof | None:
        problem, capture = self._problem, self._capture
        if capture.survey is None:
            return None
        return capture.liftings.proven(problem.bounds, problem.params, problem.is_fit).proof

    def lifted(self) -> list[str]:
        """Each operation, with its line."""
        nodes = [] if self._proof is None else [*self._proof.lifted, *self._proof.merged, *self._proof.one_sided]
        return list(dict.fromkeys(map(self._place, sorted(nodes, key=lambda node: node.order))))

    def findings(self) -> Iterator[Finding]:
        """One for each function that is not smooth even after lifting."""
        for name, captured in self._capture.recording.captured.items():
            nodes = rough_nodes([captured], self._proof)
            reasons = {self._place(node): "" for node in nodes}
            reasons |= {self._place(node): reason for node in nodes if (reason := self._reason(node))}
            shown = [place + (f", which is not lifted since {why}" if why else "") for place, why in reasons.items()]
            if shown:
                subject = "The objective" if name == OBJECTIVE else f"Constraint {name}"
                listed = "; ".join(shown[:_SHOWN]) + ("; ..." if len(shown) > _SHOWN else "")
                yield Finding("non-smooth", "warning", f"{subject} is non-smooth: it uses {listed}.", _ADVICE)

    def _place(self, node: Node) -> str:
        from nlpbridge.diagnostics.nan_origin import operation_name  # slow to load

        name = operation_name(node)
        if self._proof is not None and node in self._proof.survey.kinks:
            name = {"where": "clamp or where", "sqrt": "abs", "norm": "abs"}.get(name, name)
            name = "a linear table" if name in ("add", "sub", "mul", "division") else name
        return f"{name} at {node.line}"

    def _reason(self, node: Node) -> str:
        if branches := [name for name, found in self._capture.recording.captured.items() if found.branch]:
            return f"{faults.function_label(branches[0])} branches in Python"
        if self._proof is None or node not in self._proof.survey.kinks:
            return "it is not the largest or the least of a few smooth pieces"
        reason = self._proof.staying.get(node, "")
        if not isinstance(reason, Obstacle):
            return reason
        if reason.node is not None:
            return f"the problem is not proven to rise or fall with it through {self._place(reason.node)}"
        if reason.function == OBJECTIVE:
            return "it is inside a fit's residuals"
        return f"{faults.function_label(reason.function)} limits it from both sides"
