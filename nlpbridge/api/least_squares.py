"""LeastSquares: a Problem whose objective is the cost of its residuals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nlpbridge.api.problem import Problem
from nlpbridge.modeling.constraints import Constraint
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.fit import read_loss
from nlpbridge.pytorch.torch_internals import never_compiled


class LeastSquares(Problem):
    """A fit of a model to data: it minimises half the sum of the squared residuals, or a robust cost of them.

    Args:
        residuals: A function that returns a tensor of any shape, or a list or tuple of tensors, which is flattened.
        x0: The start, as for Problem.
        loss: "linear", "huber", "soft_l1", "cauchy" or "arctan", as `scipy.optimize.least_squares` defines them.
        loss_scale: The size of residual at which a robust loss sets in; SciPy's `f_scale`.

    The other arguments are Problem's. `solve` uses SciPy's "trf" where there are only bounds, and IPOPT where there
    are constraints. Its result has `residuals`, and `standard_errors()` for the estimates.
    """

    @never_compiled
    def __init__(
        self,
        residuals: Callable[..., Any],
        x0: Any,
        *,
        loss: str = "linear",
        loss_scale: float = 1.0,
        lower: Any = None,
        upper: Any = None,
        constraints: Constraint | Sequence[Constraint] | Mapping[str, Constraint] | None = None,
        params: Mapping[str, Any] | None = None,
        engine: str = "auto",
        scale: Any = None,
        objective_scale: float | None = None,
    ) -> None:
        cost = read_loss(loss, loss_scale)
        definition = Definition(
            residuals, x0, lower, upper, constraints, params, engine, scale, objective_scale, loss=cost
        )
        self._define(definition, params)
