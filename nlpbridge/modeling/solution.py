"""The flat facts behind a Result, for warm starts, diagnosis and sensitivities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.model.model import Capture
from nlpbridge.modeling.coercion import Array
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Bounds, Evaluator
from nlpbridge.solvers import Outcome


@dataclass(frozen=True, slots=True, eq=False)
class Solution:
    """A solve's outcome, with the bounds, params and capture that were in force.

    The definition and the capture do not travel in a pickle: a result coming back from a worker stays small.
    """

    outcome: Outcome
    bounds: Bounds
    params: Sequence[Tensor]
    variables: Layout
    rows: Layout
    definition: Definition | None = None
    capture: Capture | None = None
    residuals: Array | None = None  # those of a fit, in their shape

    def require_capture(self) -> Capture:
        if self.capture is None:
            raise ModelError(
                "This result came out of a pickle, without its problem. "
                "Get one that has it with problem.solve(warm_start=result)."
            )
        return self.capture

    def evaluator(self) -> Evaluator:
        """The functions that were solved, whatever the problem has captured since."""
        return self.require_capture().evaluator(self.params)

    def __reduce__(self) -> tuple[type[Solution], tuple[object, ...]]:
        local = ("definition", "capture")
        return Solution, tuple(None if field.name in local else getattr(self, field.name) for field in fields(self))
