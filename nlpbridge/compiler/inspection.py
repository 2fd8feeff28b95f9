"""Facts about the user's functions for diagnostics: where a NaN is made, what has kinks, what takes memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from nlpbridge.compiler import cliffs
from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.torch_internals import outside_inference
from nlpbridge.compiler.capture.user import UserFunction
from nlpbridge.compiler.ir.graph import Kind, toposort
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.lowering.costs import scalar_cost
from nlpbridge.compiler.lowering.partition import LEAVES
from nlpbridge.compiler.nan_origin import NonFinite, find_origin, operation_name, run_reporting
from nlpbridge.compiler.pipeline import Build
from nlpbridge.compiler.stages.dense.stage import DenseStage
from nlpbridge.nlp import Vector


class Kink(NamedTuple):
    function: str
    operation: str
    line: str


@dataclass(frozen=True)
class Inspection:
    built: Build
    users: Sequence[UserFunction]
    leaves: Callable[[Vector], list[Tensor]]
    start: Vector
    params: Sequence[Tensor]

    def kinks(self) -> list[Kink]:
        found: dict[Kink, None] = {}
        for name, captured in self.built.recording.captured.items():
            for node in toposort([captured.value], lambda node: not node.is_operator("stop_gradient")):
                rule = OPERATORS[node.data] if node.kind is Kind.ELEMENTWISE else node.data
                if not getattr(rule, "smooth", True) and any(arg.active for arg in node.args):
                    found[Kink(name, operation_name(node), str(node.line))] = None
        return list(found)

    def cliffs(self, with_hessian: bool) -> list[str]:
        """A sentence or two on each thing that makes a function slow or dense, with its line and a way out."""
        recording = self.built.recording
        found = [
            f"{faults.subject(name)} runs on the eager engine, which is slower and dense: {reason}."
            for name, reason in recording.not_compiled.items()
            if reason
        ]
        for name, captured in recording.captured.items():
            own = [*cliffs.slow_calls([captured.value]), *cliffs.large_blocks([captured.value], order=1)]
            lines = {cliff.line for cliff in own}
            own += [c for c in cliffs.large_blocks([captured.value], order=2) if with_hessian and c.line not in lines]
            found += [f"{faults.subject(name)} {cliff}" for cliff in own]
        return found

    def first_nonfinite(self, x: Vector, params: Sequence[Tensor]) -> list[NonFinite]:
        """For each function whose value or derivative is not finite at `x`, the operation that first made it so."""
        with outside_inference():
            origins = [find_origin(user, self.built, self.leaves(x), params) for user in self.users]
        return [origin for origin in origins if origin]

    def bytes_by_line(self) -> dict[str, int]:
        """The memory held for derivatives: each intermediate result, and in a dense stage its planned tangents."""
        held: Counter[str] = Counter()
        dense = {node for stage in self.built.stages for node in stage.region.nodes}
        for node in toposort(captured.guarded for captured in self.built.recording.captured.values()):
            if node.kind not in LEAVES and node.kind is not Kind.VIEW:
                held[str(node.line)] += 8 * (node.size if node in dense else scalar_cost(node))
        for stage in self.built.stages:
            for node, size in stage.tangent_bytes().items() if isinstance(stage, DenseStage) else ():
                held[str(node.line)] += size

        def report(_: str, result: Tensor) -> None:
            held[str(faults.user_line())] += result.nbytes

        with outside_inference():
            for user in self.users:
                if user.name in self.built.recording.not_compiled:
                    run_reporting(user, self.leaves(self.start), self.params, report)
        return {line: size for line, size in held.most_common() if size}
