"""Transforms: each wraps the flat problem, and maps what a solver finds there back to the problem that it wraps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.nlp import Bounds, Evaluator, Indices, NativeFunctions, Vector
from nlpbridge.solvers.task.types import Claim, Scales, Task, Units

Values = tuple[Vector, float, Vector]  # a point, with the objective and the rows there


class Transform:
    """The identity. `task` is what the solver sees."""

    keeps_violation = True

    def __init__(self, task: Task) -> None:
        self.task = task

    def restore_values(self, x: Vector, fun: float, constraints: Vector) -> Values:
        """An iterate of `task`, in terms of the wrapped problem."""
        return x, fun, constraints

    def restore_claim(self, claim: Claim) -> Claim:
        """What a solver claims of `task`, in terms of the wrapped problem."""
        return claim


class WithoutRows(Transform):
    """These rows have no limits, so a solver passes over them and gives them no multiplier."""

    keeps_violation = False

    def __init__(self, task: Task, rows: Indices) -> None:
        cl, cu = task.bounds.cl.copy(), task.bounds.cu.copy()
        cl[rows], cu[rows] = -np.inf, np.inf
        super().__init__(replace(task, bounds=replace(task.bounds, cl=cl, cu=cu)))


class Scaling(Transform):
    """Every quantity, divided by its unit. `restore_report` maps the solver's own report back."""

    keeps_violation = False

    def __init__(self, task: Task, units: Units, restore_report: Callable[[Any, Units, Bounds], Any]) -> None:
        self._units, self._restore_report = units, restore_report
        bounds, variables, rows = task.bounds, units.variables, units.rows
        evaluator: Any = ScaledEvaluator(task.evaluator, units)
        scaled = replace(
            task,
            evaluator=evaluator,
            x0=task.x0 / variables,
            bounds=Bounds(lb=bounds.lb / variables, ub=bounds.ub / variables, cl=bounds.cl / rows, cu=bounds.cu / rows),
            multipliers=_times(task.multipliers, rows / units.objective),
            bound_multipliers=_times(task.bound_multipliers, variables / units.objective),
            residuals=task.residuals and task.residuals.scaled(variables, units.objective),
            scales=Scales(),
        )
        super().__init__(scaled)

    def restore_values(self, x: Vector, fun: float, constraints: Vector) -> Values:
        return x * self._units.variables, fun * self._units.objective, constraints * self._units.rows

    def restore_claim(self, claim: Claim) -> Claim:
        units = self._units
        return replace(
            claim,
            x=claim.x * units.variables,
            raw=claim.raw and self._restore_report(claim.raw, units, self.task.bounds.with_infinities()),
            multipliers=_times(claim.multipliers, units.objective / units.rows),
            bound_multipliers=_times(claim.bound_multipliers, units.objective / units.variables),
        )


def _times(vector: Vector | None, factors: Vector) -> Vector | None:
    return None if vector is None else vector * factors


class ScaledEvaluator:
    """Implements `nlp.Evaluator`. Patterns, and whatever else has no unit, are the wrapped evaluator's."""

    def __init__(self, evaluator: Evaluator, units: Units) -> None:
        self._evaluator, self._units = evaluator, units
        self._variables, self._per_row, self._per_objective = units.variables, 1 / units.rows, 1 / units.objective
        self._of_gradient = self._variables * self._per_objective

    @cached_property
    def _of_jacobian(self) -> Vector:
        if not self._per_row.size:
            return self._per_row
        rows, columns = self._evaluator.jacobianstructure()
        return self._per_row[rows] * self._variables[columns]

    @cached_property
    def _of_hessian(self) -> Vector:
        rows, columns = self._evaluator.hessianstructure()
        return self._variables[rows] * self._variables[columns]

    def objective(self, x: Vector) -> float:
        return self._evaluator.objective(x * self._variables) * self._per_objective

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return _scaled(self._evaluator.gradient(x * self._variables, out), self._of_gradient)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return _scaled(self._evaluator.constraints(x * self._variables, out), self._per_row)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        return _scaled(self._evaluator.jacobian(x * self._variables, out), self._of_jacobian)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        weights = lagrange * self._per_row, obj_factor * self._per_objective
        return _scaled(self._evaluator.hessian(x * self._variables, *weights, out), self._of_hessian)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        weights = lagrange * self._per_row, obj_factor * self._per_objective
        return _scaled(
            self._evaluator.hessian_vector(x * self._variables, v * self._variables, *weights), self._variables
        )

    @contextmanager
    def native(self, with_hessian: bool) -> Iterator[NativeFunctions | None]:
        weights = np.concatenate([[self._per_objective], self._per_row])
        results = (
            weights,
            self._of_gradient,
            self._per_row,
            self._of_jacobian,
            self._of_hessian if with_hessian else weights,
        )
        with self._evaluator.native(with_hessian) as functions:
            yield (
                None
                if functions is None or functions.factors
                else functions._replace(factors=(self._variables, weights, *results))
            )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


def _scaled(values: Vector, factors: Vector) -> Vector:
    with np.errstate(over="ignore", invalid="ignore"):
        values *= factors
    return values
