"""A point's values and first derivatives."""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import NO_ENTRIES, Bounds, Evaluator, Vector, require_lengths


class Point:
    """Everything of first order at `x`, freshly evaluated. `values` has the variables, and then the rows."""

    def __init__(self, evaluator: Evaluator, x: Vector) -> None:
        self.evaluator, self.x = evaluator, x
        self.fun, self.gradient = float(evaluator.objective(x)), evaluator.gradient(x)
        self.constraints = self.jacobian = np.zeros(0)
        self.rows, self.columns = NO_ENTRIES
        if evaluator.m:
            self.constraints, self.jacobian = evaluator.constraints(x), evaluator.jacobian(x)
            self.rows, self.columns = evaluator.jacobianstructure()
        self.values = np.concatenate([x, self.constraints])
        require_lengths(evaluator.n, x, self.gradient)
        require_lengths(evaluator.m, self.constraints)
        require_lengths(self.rows.size, self.jacobian, self.columns)

    def lagrangian_gradient(self, multipliers: Vector) -> Vector:
        """`∇f + Jᵀ multipliers`."""
        return self.gradient + np.bincount(self.columns, self.jacobian * multipliers[self.rows], self.x.size)


def probe(evaluator: Evaluator, x: Vector) -> Point | None:
    """A point that no solver asked for, and that a function may therefore refuse as it likes."""
    try:
        return Point(evaluator, x)
    except Exception:
        return None


def probe_values(evaluator: Evaluator, x: Vector) -> tuple[float, Vector]:
    """The objective and the rows at such a point; NaN where a function refuses it."""
    try:
        return float(evaluator.objective(x)), evaluator.constraints(x) if evaluator.m else np.zeros(0)
    except Exception:
        return np.nan, np.full(evaluator.m, np.nan)


def reflected(bounds: Bounds, x: Vector, move: Vector) -> Vector:
    """`x + move`, each entry going the other way if it has more room there, and at most half way to a bound."""
    down, up = (bounds.lb - x) / 2, (bounds.ub - x) / 2
    ahead, back = np.clip(move, down, up), np.clip(-move, down, up)
    return x + np.where(np.abs(back) > np.abs(ahead), back, ahead)
