"""A point's values and first derivatives."""

from __future__ import annotations

import functools

import numpy as np

from nlpbridge.nlp import Vector, lagrangian_gradient, require_lengths
from nlpbridge.solvers.types import Task


class Point:
    """Everything of first order at `x`, freshly evaluated. Values are evaluated when they are first read."""

    def __init__(self, task: Task, x: Vector) -> None:
        evaluator = task.evaluator
        self.task, self.x = task, x
        self.gradient = evaluator.gradient(x)
        if evaluator.m:
            self.jacobian = evaluator.jacobian(x)
            self.rows, self.columns = evaluator.jacobianstructure()
            require_lengths(self.rows.size, self.jacobian)
        else:
            self.jacobian, self.rows, self.columns = np.zeros(0), *np.zeros((2, 0), np.int32)

    @functools.cached_property
    def fun(self) -> float:
        return float(self.task.evaluator.objective(self.x))

    @functools.cached_property
    def constraints(self) -> Vector:
        return self.task.evaluator.constraints(self.x) if self.task.evaluator.m else np.zeros(0)

    def lagrangian_gradient(self, multipliers: Vector) -> Vector:
        return lagrangian_gradient(self.gradient, self.jacobian, (self.rows, self.columns), multipliers)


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
