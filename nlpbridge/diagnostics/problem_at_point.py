"""A problem at one point, as the diagnostics see it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse
from torch import Tensor

from nlpbridge.diagnostics.formatting import by_block
from nlpbridge.model.model import Capture
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Bounds, Evaluator, Indices, Vector, jacobian_matrix
from nlpbridge.solvers import Scales, Task
from nlpbridge.solvers.optimality.sizes import Sizes, infer_sizes


@dataclass(frozen=True, eq=False, kw_only=True)
class ProblemAtPoint:
    """The capture, the point `x`, and the names and limits that go with them."""

    capture: Capture
    params: Sequence[Tensor]
    x: Vector
    variables: Layout
    rows: Layout
    bounds: Bounds
    scales: Scales = Scales()
    is_fit: bool = False

    @cached_property
    def evaluator(self) -> Evaluator:
        return self.capture.evaluator(self.params)

    @cached_property
    def sizes(self) -> Sizes:
        """Typical magnitudes, as a solve that started here would take them to be."""
        task, capture = Task(self.evaluator, self.x, self.bounds, scales=self.scales), self.capture
        lifting = None if capture.survey is None else capture.liftings.lifting(self.bounds, self.params, self.is_fit)
        if lifting is None:
            return infer_sizes(task, self.x, np.abs(self.x))
        task = lifting.task(task)  # on a kink, the curvature would seem infinite
        sizes = infer_sizes(task, task.x0, np.abs(np.append(self.x, task.x0[self.x.size :])))
        return replace(sizes, variables=sizes.variables[: self.x.size], rows=sizes.rows[: self.rows.size])

    @cached_property
    def lengths(self) -> Vector:
        """Per variable, a move that is neither tiny nor vast in its own units."""
        # A variable whose slope is only rounding, as a bias's is before a normalisation, seems to be vast.
        magnitudes, inferred = np.abs(self.x), self.sizes.variables
        return np.maximum(magnitudes, np.minimum(inferred, max(magnitudes.max(), inferred.min())))

    def random_move(self, rng: np.random.Generator) -> Vector:
        """A move of every variable by about its length."""
        return self.lengths * rng.uniform(0.5, 1.0, self.x.size) * rng.choice([-1.0, 1.0], self.x.size)

    def values(self, x: Vector) -> Vector:
        """The objective, and then the constraint rows."""
        return np.concatenate([[self.evaluator.objective(x)], self.evaluator.constraints(x)])

    def derivatives(self, x: Vector) -> scipy.sparse.csr_array:
        """The derivatives of `values`: the gradient on top of the Jacobian."""
        gradient = scipy.sparse.csr_array(self.evaluator.gradient(x)[np.newaxis])
        return scipy.sparse.vstack([gradient, self.jacobian(x)], format="csr")

    def jacobian(self, x: Vector) -> scipy.sparse.csr_array:
        return jacobian_matrix(self.evaluator, x)

    def value_name(self, position: int) -> str:
        """What to call this position of `values`."""
        return f"constraint {self.rows.entry(position - 1)}" if position else "the objective"

    def by_function(self, positions: Indices) -> list[tuple[str, Indices]]:
        """Sorted positions of `values`, split by the function that they belong to."""
        objective = [(OBJECTIVE, positions[:1])] if positions.size and positions[0] == 0 else []
        return objective + [(block.name, rows + 1) for block, rows in by_block(self.rows, positions[positions > 0] - 1)]

    def moved(self, step: Vector) -> Vector:
        """`x + step`, going at most half way to any bound."""
        inside = self.bounds.clip(self.x)
        return inside + np.clip(step, (self.bounds.lb - inside) / 2, (self.bounds.ub - inside) / 2)
