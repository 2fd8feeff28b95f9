"""Transforms: each wraps the flat problem, and maps what a solver finds there back to the problem that it wraps."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from nlpbridge.nlp import Evaluator, Vector
from nlpbridge.solvers.types import Claim, Task


class Transform:
    """The identity. `task` is what the solver sees."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def restore_objective(self, fun: float) -> float:
        """An objective value of `task`, in terms of the wrapped problem."""
        return fun

    def restore_claim(self, claim: Claim) -> Claim:
        """What a solver claims of `task`, in terms of the wrapped problem."""
        return claim


class Maximization(Transform):
    """The user maximises, so the evaluator has the objective's negative. Multipliers keep the evaluator's sign."""

    def restore_objective(self, fun: float) -> float:
        return 0.0 - fun  # never -0.0


class Scaling(Transform):
    """The objective, divided by its size."""

    def __init__(self, task: Task, objective: float) -> None:
        self._objective = objective
        evaluator: Any = task.evaluator if objective == 1.0 else _ScaledEvaluator(task.evaluator, objective)
        duals = {name: getattr(task, name) for name in ("multipliers", "bound_multipliers")}
        scaled: dict[str, Any] = {name: dual / objective for name, dual in duals.items() if dual is not None}
        super().__init__(replace(task, evaluator=evaluator, **scaled))

    def restore_objective(self, fun: float) -> float:
        return fun * self._objective

    def restore_claim(self, claim: Claim) -> Claim:
        for name in ("fun", "jac", "multipliers"):
            if name in claim.raw:
                claim.raw[name] = claim.raw[name] * self._objective
        rows, bounds = (
            None if v is None else v * self._objective for v in (claim.multipliers, claim.bound_multipliers)
        )
        return replace(claim, multipliers=rows, bound_multipliers=bounds)


class _ScaledEvaluator:
    def __init__(self, evaluator: Evaluator, objective: float) -> None:
        self._evaluator, self._objective = evaluator, objective

    def objective(self, x: Vector) -> float:
        return self._evaluator.objective(x) / self._objective

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return np.divide(self._evaluator.gradient(x, out), self._objective, out=out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        return self._evaluator.hessian(x, lagrange, obj_factor / self._objective, out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self._evaluator.hessian_vector(x, v, lagrange, obj_factor / self._objective)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)
