"""What a solve returns, in the user's own names and shapes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from nlpbridge.diagnostics import plots, summary
from nlpbridge.diagnostics.explain import explain
from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array, unknown_name
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.pytree import entries, join
from nlpbridge.modeling.selection import Selection
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.solvers import Attempt, Status, Timing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ModuleT = TypeVar("ModuleT", bound=nn.Module)


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """One iteration, for `solve`'s callback: `x` is structured like `Result.x`, and `fun` has the user's sign."""

    iteration: int
    x: Any
    fun: float
    violation: float


class Result:
    """The end of a solve, whether or not it converged.

    With `f` the objective that is minimised, `∇f + Jᵀ multipliers + bound_multipliers = 0` at a
    solution from every solver: a multiplier is positive at an upper limit and negative at a lower one.

    Attributes:
        x: float64 tensors on `x0`'s device, structured like `x0`. A module is the dict of its trainable parameters.
        fun: The objective at `x`, with the user's sign.
        success: Whether the solver converged and the point passed an independent check.
        status: How the solve ended.
        message: The same in words.
        nit: The number of iterations.
        solver: The solver's name.
        residuals: Those of a LeastSquares problem at `x`, shaped as its function returned them; otherwise None.
        constraints: Each constraint's value at `x`, by name.
        multipliers: Each constraint's multipliers, by name and in its shape.
        bound_multipliers: The multipliers of the bounds, structured like `x`.
        violation: How far `x` is outside the worst bound or limit.
        optimality: The error in the first-order conditions.
        history: NumPy arrays with one entry per iteration, at least "fun" and "violation".
        timings: `.seconds` and `.calls` for "setup" (one-time work), "solver" and each callback.
        raw: The solver's own report.
        attempts: What was tried, in order, each with `solver`, `note`, `status` and `nit`.
    """

    def __init__(self, solution: Solution) -> None:
        outcome = solution.outcome
        self._solution = solution
        self.fun: float = outcome.fun
        self.success: bool = outcome.success
        self.status: Status = outcome.status
        self.message: str = outcome.message
        self.nit: int = outcome.nit
        self.solver: str = outcome.solver
        self.violation: float = outcome.violation
        self.optimality: float = outcome.optimality
        self.timings: dict[str, Timing] = outcome.timings
        self.raw: Any = outcome.raw
        self.attempts: list[Attempt] = list(outcome.attempts)

    # Making tensors takes as long as a small solve, so each of these is made when it is first read.

    @cached_property
    def x(self) -> Any:
        return self._solution.variables.unpack(self._solution.outcome.x)

    @cached_property
    def residuals(self) -> Tensor | None:
        residuals = self._solution.returned_residuals()
        return None if residuals is None else torch.tensor(residuals, device=self._solution.variables.device)

    @cached_property
    def constraints(self) -> dict[str, Tensor]:
        return self._solution.rows.unpack(self._solution.outcome.constraints)

    @cached_property
    def multipliers(self) -> dict[str, Tensor]:
        return self._solution.rows.unpack(self._solution.outcome.multipliers)

    @cached_property
    def bound_multipliers(self) -> Any:
        return self._solution.variables.unpack(self._solution.outcome.bound_multipliers)

    @cached_property
    def history(self) -> dict[str, NDArray[Any]]:
        return dict(self._solution.outcome.history)

    def __reduce__(self) -> tuple[Any, ...]:
        return Result, (self._solution,)

    def __repr__(self) -> str:
        return summary.as_text(self._solution)

    def _repr_html_(self) -> str:
        return summary.as_html(self._solution)

    def state_dict(self) -> dict[str, Any]:
        """Copies of `x`, `multipliers` and `bound_multipliers`, for `warm_start` and for `torch.save`."""
        return self.shifted()

    def shifted(self, *names: str, steps: int = 1) -> dict[str, Any]:
        """A state dict in which the named variables and constraints have moved `steps` along their first dimension.

        The last entry is repeated. A constraint that returned a list of like tensors moves by items of that list.
        A variable's bound multipliers move with it. This is the warm start for the next
        step of a model predictive controller.
        """
        if isinstance(steps, bool) or not isinstance(steps, (int, Integral)) or steps < 0:
            raise ModelError(f"steps must be a whole number, zero or more; got {steps!r}.")
        variables, rows = self._solution.variables, self._solution.rows
        for name in names:
            if not isinstance(name, str) or not (name in variables.by_name or name in rows.by_name):
                raise unknown_name("shifted", name, [*variables.by_name, *rows.by_name], "variable or constraint")
        outcome = self._solution.outcome
        state = {}
        for key, layout in (("x", variables), ("multipliers", rows), ("bound_multipliers", variables)):
            flat = getattr(outcome, key)
            if key in vars(self):  # the user has read it, and may have changed it
                flat = _with_edits(flat, vars(self)[key], layout)
            state[key] = layout.unpack(flat.take(layout.shifted(names, int(steps))) if names else flat)
        return state

    def explain(self) -> str:
        """Why the solve ended as it did: the worst violations, what they conflict with, and where the time went."""
        return explain(self._solution)

    def plot(self) -> Figure:
        """A matplotlib figure of the objective and the errors at each iteration."""
        return plots.plot(self._solution)

    def covariance(self, *names: str, absolute_sigma: bool = False) -> NDArray[Any]:
        """The covariance of the named variables, or of all, as a NumPy array over their flat entries in that order.

        It is the inverse reduced Hessian, which suits an objective that is a negative log-likelihood. For LeastSquares
        it is the inverse reduced Gauss-Newton matrix, times the residuals' variance, or the sandwich estimate under a
        robust loss. That variance is estimated, unless `absolute_sigma` says that it is 1, as in SciPy's `curve_fit`.
        The covariance is zero along whatever the active constraints and bounds hold. A failed or non-unique solution
        raises.
        """
        from nlpbridge.sensitivity.covariance import covariance  # loads SciPy's sparse solvers

        selection = Selection(self._solution.variables, names, "covariance")
        return covariance(self._solution, selection.positions, absolute_sigma)

    def standard_errors(self, *names: str, absolute_sigma: bool = False) -> Any:
        """The root of the diagonal of `covariance(*names)`, structured like `x` with only the named variables."""
        from nlpbridge.sensitivity.covariance import standard_errors

        selection = Selection(self._solution.variables, names, "standard_errors")
        return selection.unpack(standard_errors(self._solution, selection.positions, absolute_sigma))

    def apply_to(self, module: ModuleT) -> ModuleT:
        """Write the solved weights into `module`, in its own dtype and on its own device, and return it.

        `module` is the one that was in `x0`, or another with the same parameters.
        """
        if not isinstance(module, nn.Module):
            raise ModelError(f"apply_to takes an nn.Module; got a {type(module).__name__}.")
        parameters = dict(module.named_parameters(remove_duplicate=False))
        with torch.no_grad():
            for name, value in self._weights_for(module, parameters).items():
                parameters[name].copy_(value)
        return module

    def _weights_for(self, module: nn.Module, parameters: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        fitting = {
            path: weights
            for path, weights in _dicts_of_tensors(self.x, "")
            if all(name in parameters and parameters[name].shape == value.shape for name, value in weights.items())
        }
        definition = self._solution.definition
        for path, original in definition.variables.structure.modules.items() if definition else ():
            if original is module and path in fitting:
                return fitting[path]
        if not fitting:
            raise ModelError(
                f"This {type(module).__name__} does not have the parameters, by name and shape, of any module in x0."
            )
        if len(fitting) > 1:
            raise ModelError(
                f"This module fits several entries of x0: {', '.join(map(repr, fitting))}. Pass the very module "
                f"that was in x0, or use module.load_state_dict(result.x[{next(iter(fitting))!r}], strict=False)."
            )
        return next(iter(fitting.values()))


def _with_edits(flat: Vector, value: Any, layout: Layout) -> Vector:
    """A copy of `flat` that has the entries of `value`, which was unpacked from it."""
    flat = flat.copy()
    for name, item in entries(value):
        if block := layout.by_name.get(name) if name else layout.blocks[0]:
            block.view(flat)[...] = as_array(item, name)
    return flat


def _dicts_of_tensors(value: Any, path: str) -> Iterator[tuple[str, Mapping[str, Tensor]]]:
    if not isinstance(value, dict):
        return
    if value and all(isinstance(item, Tensor) for item in value.values()):
        yield path, value
    for key, item in value.items():
        yield from _dicts_of_tensors(item, join(path, key))
