"""The flat facts behind a Result, for warm starts, diagnosis and sensitivities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nlpbridge.compiler.kinks.roughness import rough_nodes
from nlpbridge.errors import ModelError
from nlpbridge.model.model import Capture
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Bounds, Evaluator
from nlpbridge.solvers import Outcome
from nlpbridge.solvers.task.lifted import Lifting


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
    residuals: NDArray[Any] | None = None  # those of a fit, as the solver saw them or as they were returned
    lifting: Lifting | None = None  # only in what `lifted` returns

    def require_capture(self) -> Capture:
        if self.capture is None:
            raise ModelError(
                "This result came out of a pickle, without its problem. "
                "Get one that has it with problem.solve(warm_start=result)."
            )
        return self.capture

    def evaluator(self) -> Evaluator:
        """The functions that were solved, whatever the problem has captured since."""
        return self.require_capture().evaluator(self.params) if self.lifting is None else self.lifting.evaluator

    def lifted(self) -> Solution:
        """In terms of the problem that the solver had. If kinks were lifted, each layout has one more block."""
        outcome, capture = self.outcome, self.require_capture()
        if outcome.lifted is None or self.lifting is not None:
            return self
        lifting = capture.liftings.lifting(self.bounds, self.params, self.residuals is not None)
        assert lifting is not None
        layout = lifting.layout
        return replace(
            self,
            outcome=replace(outcome, x=outcome.lifted.x, multipliers=outcome.lifted.multipliers),
            bounds=layout.bounds(self.bounds),
            variables=self.variables.extended(layout.floors.size),
            rows=self.rows.extended(layout.owners.size),
            lifting=lifting,
        )

    def may_have_kinks(self) -> bool:
        """Whether the functions that `evaluator` gives may."""
        capture, lifting = self.require_capture(), self.lifting
        if capture.recording.not_compiled:
            return True
        if lifting is not None:
            return lifting.is_rough
        return capture.derived((), "is rough", lambda: bool(rough_nodes(capture.recording.captured.values(), None)))

    def returned_residuals(self) -> NDArray[Any] | None:
        """A fit's residuals as its function returned them. The solver saw a complex one as a pair of real ones."""
        residuals, fit = self.residuals, None if self.definition is None else self.definition.fit
        if residuals is None or fit is None or not fit.function.are_complex or np.iscomplexobj(residuals):
            return residuals
        return np.ascontiguousarray(residuals).view(np.complex128)[..., 0]

    def __reduce__(self) -> tuple[type[Solution], tuple[object, ...]]:
        changed = {"definition": None, "capture": None, "residuals": self.returned_residuals()}
        return Solution, tuple(changed.get(field.name, getattr(self, field.name)) for field in fields(self))
