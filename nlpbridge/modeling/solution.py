"""The flat facts behind a Result, for warm starts, diagnosis and sensitivities."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.modeling.definition import Description
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Vector
from nlpbridge.solvers import Outcome

if TYPE_CHECKING:
    from nlpbridge.compiler.model import Model


@dataclass(frozen=True, slots=True, eq=False)
class Solution:
    """A solve's outcome, with the bounds, limits and params that were in force.

    The description does not travel in a pickle: a result coming back from a worker stays small.
    """

    outcome: Outcome
    lb: Vector
    ub: Vector
    cl: Vector
    cu: Vector
    params: Sequence[Tensor]
    variables: Layout
    rows: Layout
    maximize: bool
    description: Description | None = None

    def model(self) -> Model:
        """The problem's Model, built again if the problem is gone."""
        if self.description is None:
            raise ModelError(
                "This result came out of a pickle, without its problem. "
                "Get one that has it with problem.solve(warm_start=result)."
            )
        return self.description.model(self.params)

    def __reduce__(self) -> tuple[Any, ...]:
        return Solution, tuple(getattr(self, field.name) for field in fields(self) if field.name != "description")
