"""A point's values and first derivatives."""

from __future__ import annotations

import functools

import numpy as np

from nlpbridge.jit.direct import direct
from nlpbridge.jit.subset import Floats, Ints
from nlpbridge.nlp import NO_ENTRIES, Bounds, Structure, Vector, require_lengths
from nlpbridge.solvers.types import Task


class Point:
    """Everything of first order at `x`, freshly evaluated. Values are evaluated when they are first read."""

    def __init__(self, task: Task, x: Vector) -> None:
        evaluator = task.evaluator
        self.task, self.x = task, x
        self.gradient = evaluator.gradient(x)
        if evaluator.m:
            self.jacobian, (rows, columns) = evaluator.jacobian(x), evaluator.jacobianstructure()
        else:
            self.jacobian, (rows, columns) = np.zeros(0), NO_ENTRIES
        self.rows, self.columns = np.asarray(rows, np.int32), np.asarray(columns, np.int32)
        require_lengths(evaluator.n, x, self.gradient)
        require_lengths(rows.size, self.jacobian, columns)

    @functools.cached_property
    def fun(self) -> float:
        return float(self.task.evaluator.objective(self.x))

    @functools.cached_property
    def constraints(self) -> Vector:
        return self.task.evaluator.constraints(self.x) if self.task.evaluator.m else np.zeros(0)

    def lagrangian_gradient(self, multipliers: Vector) -> Vector:
        return lagrangian_gradient(self.gradient, self.jacobian, (self.rows, self.columns), multipliers)


def lagrangian_gradient(gradient: Vector, jacobian: Vector, structure: Structure, multipliers: Vector) -> Vector:
    """`∇f + Jᵀ multipliers`, from an evaluator's gradient, and its Jacobian's entries and pattern."""
    (rows, columns), out = structure, np.array(gradient, np.float64)
    require_lengths(len(jacobian), rows, columns)
    if len(rows) and rows[-1] >= len(multipliers):
        raise ValueError(f"There are only {len(multipliers)} multipliers.")
    direct(_add_rows)(len(rows), jacobian, rows, columns, multipliers, out)  # type: ignore[arg-type]
    return out


def _add_rows(entries: int, jacobian: Floats, rows: Ints, columns: Ints, multipliers: Floats, out: Floats) -> None:
    for at in range(entries):
        out[columns[at]] += jacobian[at] * multipliers[rows[at]]


def reflected(bounds: Bounds, x: Vector, move: Vector) -> Vector:
    """`x + move`, each entry going the other way if it has more room there, and at most half way to a bound."""
    require_lengths(x.size, move, bounds.lb, bounds.ub)
    out = np.empty(x.size)
    direct(_reflect)(x.size, x, move, bounds.lb, bounds.ub, out)
    return out


def _reflect(n: int, x: Floats, move: Floats, lb: Floats, ub: Floats, out: Floats) -> None:
    for k in range(n):
        down, up = (lb[k] - x[k]) / 2.0, (ub[k] - x[k]) / 2.0
        ahead, back = min(max(move[k], down), up), min(max(-move[k], down), up)
        out[k] = x[k] + (back if abs(back) > abs(ahead) else ahead)


def probe(task: Task, x: Vector, with_constraints: bool = False) -> Point | None:
    """A point that no solver asked for, and that a function may therefore refuse as it likes."""
    try:
        point = Point(task, x)
        if with_constraints:
            point.constraints  # noqa: B018 - evaluates them
    except Exception:
        return None
    return point


def probe_values(task: Task, x: Vector) -> tuple[float, Vector]:
    """The objective and the rows at such a point; NaN where a function refuses it."""
    evaluator = task.evaluator
    try:
        return float(evaluator.objective(x)), evaluator.constraints(x) if evaluator.m else np.zeros(0)
    except Exception:
        return np.nan, np.full(evaluator.m, np.nan)


@functools.lru_cache(maxsize=8)
def irregular(size: int, variant: int = 0) -> Vector:
    """A fixed direction without symmetries, whose entries have magnitudes from ½ to 1. It must not be changed."""
    uniform = np.random.default_rng(variant).uniform(-0.5, 0.5, size)
    return uniform + np.copysign(0.5, uniform)
