"""A task as the keyword arguments of `scipy.optimize.minimize`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize
from scipy.sparse.linalg import LinearOperator

from nlpbridge.errors import HessianUnavailableError, SolverError
from nlpbridge.nlp import Evaluator, Indices, Vector
from nlpbridge.solvers.backends.scipy.functions import Functions
from nlpbridge.solvers.backends.scipy.methods import Method
from nlpbridge.solvers.task.settings import announce_approximation, has_exact_hessian
from nlpbridge.solvers.task.types import Task

DIFFERENCES = "finite differences of gradients"


class Arguments:
    """Builds `keywords` for one method, and reads that method's multipliers back."""

    def __init__(self, method: Method, task: Task, evaluator: Evaluator) -> None:
        self._method = method
        self._task = task
        bounds = task.bounds.with_infinities()
        self._lb, self._ub, self._cl, self._cu = bounds.lb, bounds.ub, bounds.cl, bounds.cu
        # SciPy raises on a row without limits.
        self._rows = np.flatnonzero(np.isfinite(self._cl) | np.isfinite(self._cu))
        self._has_bounds = bool(np.isfinite(self._lb).any() or np.isfinite(self._ub).any())
        equal = self._cl == self._cu
        self._equalities = np.flatnonzero(equal)
        self._lower_sides = np.flatnonzero(np.isfinite(self._cl) & ~equal)
        self._upper_sides = np.flatnonzero(np.isfinite(self._cu) & ~equal)
        if method.name == "trust-constr" and self._equalities.size > task.x0.size:
            raise SolverError(
                f"trust-constr cannot take more equality constraints ({self._equalities.size}) than variables "
                f"({task.x0.size}). Use one of: ipopt, COBYLA, COBYQA, SLSQP."
            )
        self.functions = Functions(evaluator, self._cl, self._cu, method.needs_finite_values)

        start = np.clip(task.x0, self._lb, self._ub)
        self.keywords: dict[str, Any] = {"fun": self.functions.objective, "x0": start, "method": method.name}
        if method.gradient:
            self.keywords["jac"] = self.functions.gradient
        if method.hessian:
            self.keywords |= self._second_order()
        if self._has_bounds:
            self.keywords["bounds"] = optimize.Bounds(self._lb, self._ub)
        if self._rows.size:
            self.keywords["constraints"] = self._constraints()

    @property
    def used_hessian(self) -> bool | None:
        """As in `Claim`."""
        if self._method.hessian not in ("dense", "sparse"):
            return None
        return self._method.hessian == "dense" or self.keywords["hess"] == self.functions.hessian

    def whole(self, x: Vector) -> Vector:
        """A copy of `x` with the fixed variables put back: COBYLA and COBYQA leave them out of some calls."""
        if len(x) == self._lb.size:
            return np.array(x, dtype=np.float64)
        whole = self._lb.copy()
        whole[np.sort(np.argsort(self._lb - self._ub, kind="stable")[: len(x)])] = x  # the widest intervals remain
        return whole

    def multipliers(self, found: optimize.OptimizeResult) -> tuple[Vector | None, Vector | None]:
        """The method's multipliers for the rows and the bounds, in our signs; None for those it lacks."""
        multipliers = np.zeros(self._cl.size)
        if "v" in found:
            if self._rows.size:
                multipliers[self._rows] = found.v[0]
            return multipliers, np.array(found.v[-1]) if self._has_bounds else None
        if "multipliers" in found:
            sizes = [self._equalities.size, self._lower_sides.size]
            equalities, lower_sides, upper_sides = np.split(found.multipliers, np.cumsum(sizes))
            multipliers[self._equalities] -= equalities
            multipliers[self._lower_sides] -= lower_sides
            multipliers[self._upper_sides] += upper_sides
            return multipliers, None
        return None, None

    def _second_order(self) -> dict[str, Any]:
        method, task, functions = self._method, self._task, self.functions
        if method.hessian == "dense":
            if task.settings.hessian == "limited-memory":
                raise SolverError(f"{method.name} needs the exact Hessian. Use ipopt, L-BFGS-B or trust-ncg instead.")
            task.evaluator.hessianstructure()
            return {"hess": lambda x: functions.hessian(x).toarray()}
        if method.hessian == "sparse" and has_exact_hessian(task.evaluator, task.settings.hessian, DIFFERENCES):
            return {"hess": functions.hessian}
        if method.hessian == "product" and task.settings.hessian != "limited-memory" and self._has_products():
            return {"hessp": functions.hessian_vector}
        # Unlike SciPy's quasi-Newton updates, differences keep no n × n array.
        if method.hessian == "product":
            return {"hessp": lambda x, v: _differences(functions.gradient, x) @ v}
        return {"hess": lambda x: _differences(functions.gradient, x)}

    def _has_products(self) -> bool:
        evaluator = self._task.evaluator
        try:
            evaluator.hessian_vector(self.keywords["x0"], np.ones(evaluator.n), np.zeros(evaluator.m), 1.0)
        except HessianUnavailableError as error:
            if self._task.settings.hessian == "exact":
                raise
            announce_approximation(error, DIFFERENCES)
            return False
        return True

    def _constraints(self) -> list[Any]:
        functions, rows = self.functions, self._rows
        if self._method.name == "SLSQP":
            sides = [
                ("eq", self._equalities, 1.0, self._cl),
                ("ineq", self._lower_sides, 1.0, self._cl),
                ("ineq", self._upper_sides, -1.0, self._cu),
            ]
            return [self._one_side(*side) for side in sides if side[1].size]

        def values(x: Vector) -> Vector:
            return functions.constraints(self.whole(x))[rows]

        def jacobian(x: Vector) -> Any:
            return functions.jacobian(x)[rows]

        def hessian(x: Vector, weights: Vector) -> Any:
            if self.keywords["hess"] != functions.hessian:
                return _differences(lambda y: jacobian(y).T @ weights, x)
            lagrange = np.zeros(self._cl.size)
            lagrange[rows] = weights
            return functions.hessian(x, lagrange)

        derivatives = {"jac": jacobian, "hess": hessian} if self._method.gradient else {}
        # COBYLA stalls on a linear equality that it meets exactly, but not on a thin band.
        band = 1e-9 if self._method.name == "COBYLA" else 0.0
        return [optimize.NonlinearConstraint(values, self._cl[rows] - band, self._cu[rows] + band, **derivatives)]

    def _one_side(self, kind: str, rows: Indices, sign: float, limits: Vector) -> dict[str, Any]:
        return {
            "type": kind,
            "fun": lambda x: sign * (self.functions.constraints(x)[rows] - limits[rows]),
            "jac": lambda x: sign * self.functions.jacobian(x).toarray()[rows],
        }


def _differences(gradient: Callable[[Vector], Vector], x: Vector) -> LinearOperator:
    """The derivative of `gradient` at `x`, as forward differences along whichever vector it is applied to."""
    x = np.array(x, dtype=np.float64)
    here, length = gradient(x), np.sqrt(np.finfo(np.float64).eps) * max(float(np.abs(x).max()), 1.0)

    def product(v: Vector) -> Vector:
        size = float(np.abs(v).max())
        return (gradient(x + v.ravel() * (length / size)) - here) * (size / length) if size else np.zeros(x.size)

    return LinearOperator((x.size, x.size), product, dtype=np.float64)
