"""Facts about the user's functions for diagnostics: where a NaN is made, what is slow, what takes memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from nlpbridge.compiler import cliffs
from nlpbridge.compiler.ir.graph import Kind, toposort
from nlpbridge.compiler.lowering.costs import scalar_cost
from nlpbridge.compiler.lowering.partition import LEAVES
from nlpbridge.model.model import Capture
from nlpbridge.model.notices import slower_route
from nlpbridge.nlp import Vector
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.torch_internals import outside_inference

if TYPE_CHECKING:
    from nlpbridge.diagnostics.nan_origin import NonFinite


def slow_parts(capture: Capture, with_hessian: bool) -> list[str]:
    """A sentence or two on each thing that makes a function slow or dense, with its line and a way out."""
    recording = capture.recording
    found = [slower_route(name, reason, is_recorded=False) for name, reason in recording.not_compiled.items() if reason]
    for name, captured in recording.captured.items():
        own = [*cliffs.slow_calls([captured.value]), *cliffs.large_blocks([captured.value], order=1)]
        lines = {cliff.line for cliff in own}
        own += [c for c in cliffs.large_blocks([captured.value], order=2) if with_hessian and c.line not in lines]
        own += cliffs.long_loops([captured.value], cliffs.LONG)
        found += [f"{faults.subject(name)} {cliff}" for cliff in own]
    for user in capture.plain.users:
        found += [f"{faults.subject(user.name)} {words}" for words in getattr(user.needs.held, "warnings", ())]
    if capture.watch.obstacle:
        found.append(
            f"The functions are run again before each solve, to see whether they have changed, as "
            f"{capture.watch.obstacle}. Move that out of them, or pass recheck=False."
        )
    return found


def first_nonfinite(capture: Capture, x: Vector, params: Sequence[Tensor]) -> list[NonFinite]:
    """For each function whose value or derivative is not finite at `x`, the operation that first made it so."""
    from nlpbridge.diagnostics.nan_origin import find_origin  # slow to load

    plain = capture.plain
    with outside_inference():
        origins = [find_origin(user, capture.recording, plain.leaves(x), params) for user in plain.users]
    return [origin for origin in origins if origin]


def bytes_by_line(capture: Capture) -> dict[str, int]:
    """The memory held for derivatives: each intermediate result, and in a dense stage its planned tangents."""
    from nlpbridge.compiler.stages.dense.stage import DenseStage  # slow to load
    from nlpbridge.diagnostics.nan_origin import run_reporting

    held: Counter[str] = Counter()
    stages, recording = capture.compilation.engine.stages, capture.recording
    dense = {node for stage in stages for node in stage.region.nodes}
    for node in toposort(captured.guarded for captured in recording.captured.values()):
        if node.kind not in LEAVES and node.kind is not Kind.VIEW:
            held[str(node.line)] += 8 * (node.size if node in dense else scalar_cost(node))
    for stage in stages:
        for node, size in stage.tangent_bytes().items() if isinstance(stage, DenseStage) else ():
            held[str(node.line)] += size

    def report(_: str, result: Tensor) -> None:
        held[str(faults.user_line())] += result.nbytes

    with outside_inference():
        for user in capture.plain.users:
            if user.name in recording.not_compiled:
                run_reporting(user, capture.plain.leaves(capture.start), capture.probe.params, report)
    return held
