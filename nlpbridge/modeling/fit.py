"""What makes a problem one of least squares: its residuals, and the objective that their loss gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.errors import ModelError, suggestion
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.notes.reach import Wrapper
from nlpbridge.model.model import Capture
from nlpbridge.modeling.coercion import as_array
from nlpbridge.modeling.companions import companion
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.nlp import Evaluator, Vector
from nlpbridge.solvers.task.residuals import Loss, Residuals

RESIDUALS = "residuals"

# Twice each residual's cost, for the scale c. The root of a square is avoided, as it would lose the curvature at zero.
_COSTS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "linear": lambda r, c: r.square(),
    "huber": lambda r, c: torch.where(r.abs() <= c, r.square(), c * (2 * r.abs() - c)),
    "soft_l1": lambda r, c: 2 * r.square() / (1 + (1 + (r / c).square()).sqrt()),
    "cauchy": lambda r, c: c**2 * (r / c).square().log1p(),
    "arctan": lambda r, c: c**2 * (r / c).square().atan(),
}


def read_loss(name: Any, scale: Any) -> Loss:
    """The arguments `loss` and `loss_scale`, checked."""
    if not isinstance(name, str) or name not in _COSTS:
        raise ModelError(f"loss must be one of {', '.join(map(repr, _COSTS))}; got {name!r}.{suggestion(name, _COSTS)}")
    number = as_array(scale, "loss_scale")
    if isinstance(scale, bool) or number.ndim or not 0 < number < math.inf:
        raise ModelError(
            f"loss_scale must be one positive number; got {scale!r}. "
            "If the residuals differ in size, divide each by its own inside the function."
        )
    return Loss(name, 1.0 if name == "linear" else float(number))


class RealResiduals(Wrapper):
    """The user's residuals. Complex ones get a last dimension that holds their real and imaginary parts."""

    def __init__(self, function: Function) -> None:
        self.returned = function
        self.are_complex = False  # as they were last returned

    def __call__(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        residuals = self.returned(variables, params)
        self.are_complex = residuals.is_complex()
        return torch.stack([residuals.real, residuals.imag], -1) if self.are_complex else residuals

    def wrapped(self) -> list[Function]:
        return [self.returned]


@dataclass(frozen=True, eq=False)
class Fit(Wrapper):
    """The residuals' function and loss, with the bounds and the engine of the problem that they belong to."""

    function: RealResiduals
    loss: Loss
    bounds: tuple[Vector, Vector]
    engine: str

    def cost(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        """The objective."""
        residuals = self.function(variables, params)
        if not residuals.numel():
            raise ModelError("The function returned no residuals, so there is nothing to fit.")
        return 0.5 * _COSTS[self.loss.name](residuals, self.loss.scale).sum()

    def wrapped(self) -> list[Function]:
        return [self.function]

    def capture_residuals(self, capture: Capture, params: Sequence[Tensor]) -> Capture:
        """The residuals as they are in `capture`, as the rows of a capture of their own."""
        return companion(capture, {RESIDUALS: self.function}, (OBJECTIVE,), self.bounds, params, self.engine)

    def residuals(self, capture: Capture, params: Sequence[Tensor]) -> tuple[Residuals, tuple[int, ...]]:
        """The residuals as a solver takes them, and their shape."""
        rows, alone = self.capture_residuals(capture, params), partial(self._constraints_alone, capture, params)
        return Residuals(rows.evaluator(params), self.loss, alone), rows.shapes[RESIDUALS]

    def _constraints_alone(self, capture: Capture, params: Sequence[Tensor]) -> Evaluator:
        rows = {user.name: user.function for user in capture.plain.users if user.name != OBJECTIVE}
        return companion(capture, rows, tuple(rows), self.bounds, params, self.engine).evaluator(params)
