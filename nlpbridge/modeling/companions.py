"""Further models of a problem's functions, for derivatives that the problem's own model does not give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nlpbridge.errors import PerformanceWarning
from nlpbridge.functions.function_mode import Function
from nlpbridge.model.model import Capture, Model
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.nlp import Vector


class RowsModel(Model):
    """A model of these functions, with a zero objective if they have none. It leaves warnings to the problem's own."""

    def __init__(self, rows: Mapping[str, Function], *arguments: Any) -> None:
        super().__init__({OBJECTIVE: _zero, **rows}, *arguments)

    def _announce(self, topic: object, message: str, category: type[Warning] = PerformanceWarning) -> None:
        pass


def companion(
    capture: Capture,
    rows: Mapping[str, Function],
    sources: tuple[str, ...],
    bounds: tuple[Vector, Vector],
    params: Sequence[Tensor],
    engine: str,
) -> Capture:
    """A capture of `rows`, which are the functions of `capture` that `sources` names, or parts of those."""

    def make() -> Capture:
        # The problem's own model may have met a branch during a solve, which a new one would not know of.
        route = engine if capture.recording.not_compiled.keys().isdisjoint(sources) else "eager"
        made = RowsModel(rows, capture.plain.leaves, capture.start, bounds, params, route)
        capture.compilation.kept_alive[sources] = made  # so that a result does not keep its native code
        return made.capture

    found = capture.derived(sources, "rows", make)
    if (model := found.model()) is not None:
        found = model.for_params(params)
    found.compilation.forget()
    return found


def _zero(variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
    return variables[0].new_zeros(())
