"""Further models of a problem's functions, for derivatives that the problem's own model does not give."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from nlpbridge.errors import PerformanceWarning
from nlpbridge.functions.function_mode import Function
from nlpbridge.model.guards import Engines
from nlpbridge.model.model import Capture, Compilation, Model
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.nlp import Vector

Sources = tuple[str, ...]

_CAPTURES: weakref.WeakKeyDictionary[Compilation, dict[Sources, tuple[object, Capture]]] = weakref.WeakKeyDictionary()
# A companion's native code lives as long as the problem's own, and not as long as the results.
_MODELS: weakref.WeakKeyDictionary[Engines, dict[Sources, Model]] = weakref.WeakKeyDictionary()
_LOCK = threading.RLock()


class RowsModel(Model):
    """The functions, under an objective of zero if they have none. It gives no warning: the problem's own model has."""

    def __init__(self, rows: Mapping[str, Function], *arguments: Any) -> None:
        super().__init__({OBJECTIVE: _zero, **rows}, *arguments)

    def _announce(self, topic: object, message: str, category: type[Warning] = PerformanceWarning) -> None:
        pass


def companion(
    capture: Capture,
    rows: Mapping[str, Function],
    sources: Sources,
    bounds: tuple[Vector, Vector],
    params: Sequence[Tensor],
    engine: str,
) -> Capture:
    """A capture of `rows`, which are the problem's functions `sources`, or parts of them, as `capture` has those.

    It is made once, by the first call, which must find the Python state as `capture` did.
    """
    # An eager function changes without a new compilation, and its residuals may then differ in number.
    eager = [name for name in sources if name in capture.recording.not_compiled]
    state = [(capture.probe.digests[name], capture.probe.values[name].tobytes()) for name in eager]
    with _LOCK:
        known = _CAPTURES.setdefault(capture.compilation, {})
        if sources not in known or known[sources][0] != state:
            # The problem's own model may have met a branch during a solve, which a new one would not know of.
            made = RowsModel(rows, capture.plain.leaves, capture.start, bounds, params, "eager" if eager else engine)
            _MODELS.setdefault(capture.compilation.get(), {})[sources] = made
            known[sources] = state, made.capture
        found = known[sources][1]
    if (model := found.model()) is not None:
        found = model.for_params(params)
    found.compilation.get().forget()
    return found


def _zero(variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
    return variables[0].new_zeros(())
