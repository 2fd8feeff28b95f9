"""The problem of violating the constraints least: minimise ½ |s|², with `g(x) - s` within the limits."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.nlp import Evaluator, Indices, Mask, Structure, Vector
from nlpbridge.solvers.task.transforms import Transform, Values
from nlpbridge.solvers.task.types import Claim, Scales, Task


class Elastic(Transform):
    """Its Jacobian always has full rank, and it always has a feasible point."""

    keeps_violation = False

    def __init__(self, task: Task, x0: Vector, rows_at_start: Vector) -> None:
        self._evaluator, bounds, free = task.evaluator, task.bounds, np.full(task.evaluator.m, np.inf)
        evaluator: Any = _ElasticEvaluator(task.evaluator)
        start = np.concatenate([x0, np.nan_to_num(rows_at_start - np.clip(rows_at_start, bounds.cl, bounds.cu))])
        bounds = replace(bounds, lb=np.concatenate([bounds.lb, -free]), ub=np.concatenate([bounds.ub, free]))
        fresh: dict[str, Any] = dict.fromkeys(["multipliers", "bound_multipliers", "residuals", "on_state"])
        super().__init__(
            replace(task, evaluator=evaluator, x0=start, bounds=bounds, scales=Scales(), workspaces={}, **fresh)
        )

    def restore_values(self, x: Vector, fun: float, constraints: Vector) -> Values:
        own, slacks = np.split(x, [self._evaluator.n])
        return own, self._evaluator.objective(own), constraints + slacks

    def restore_claim(self, claim: Claim) -> Claim:
        return replace(claim, x=claim.x[: self._evaluator.n], multipliers=None, bound_multipliers=None)


class _ElasticEvaluator:
    """The part of `nlp.Evaluator` that a solver of constrained problems uses."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._inner, self._own, self.n, self.m = evaluator, evaluator.n, evaluator.n + evaluator.m, evaluator.m
        rows, columns = evaluator.jacobianstructure()
        self._slacks = np.arange(self._own, self.n, dtype=np.int32)
        self._ends: Indices = np.searchsorted(rows, np.arange(self.m), side="right")
        self._pattern = np.insert(rows, self._ends, np.arange(self.m)), np.insert(columns, self._ends, self._slacks)

    def objective(self, x: Vector) -> float:
        return float(x[self._own :] @ x[self._own :]) / 2

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return np.concatenate([np.zeros(self._own), x[self._own :]], out=out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return np.subtract(self._inner.constraints(x[: self._own]), x[self._own :], out=out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return np.positive(np.insert(self._inner.jacobian(x[: self._own]), self._ends, -1.0), out=out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        of_rows = self._inner.hessian(x[: self._own], lagrange, 0.0) if self._curved[0].size > self.m else np.zeros(0)
        return np.concatenate([of_rows, np.full(self.m, obj_factor)], out=out)

    def jacobianstructure(self) -> Structure:
        return self._pattern

    def hessianstructure(self) -> Structure:
        return self._curved

    @cached_property
    def _curved(self) -> Structure:
        rows, columns = self._inner.hessianstructure()
        return np.concatenate([rows, self._slacks]), np.concatenate([columns, self._slacks])

    def linear_rows(self) -> Mask:
        return self._inner.linear_rows()

    def is_quadratic(self) -> bool:
        return bool(self.linear_rows().all())

    def native(self, with_hessian: bool) -> AbstractContextManager[None]:
        return nullcontext()
