"""IPOPT through `cyipopt.Problem`, for where its C interface cannot be reached."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import cyipopt
import numpy as np

from nlpbridge.nlp import Structure, Vector
from nlpbridge.solvers.backends.ipopt.request import Request, Value
from nlpbridge.solvers.monitor.callbacks import Callbacks


class Adapter:
    """The callbacks in cyipopt's protocol."""

    def __init__(self, callbacks: Callbacks) -> None:
        self._callbacks = callbacks
        self._x = np.zeros(0)

    def _evaluate(self, name: str, x: Vector, size: int, *weights: Any) -> Vector:
        if not np.array_equal(x, self._x):
            self._x = x
            # IPOPT shifts a bound by about 1e-12 when an iterate gets too close to it.
            bounds = self._callbacks.monitor.task.bounds
            self._callbacks.move_to(bounds.clip(x) if self._callbacks.keep_inside else x.copy())
        out = np.empty(size)
        if size and not self._callbacks.fill(name, out, *weights):
            raise cyipopt.CyIpoptEvaluationError
        return out

    def objective(self, x: Vector) -> float:
        return float(self._evaluate("objective", x, 1)[0])

    def gradient(self, x: Vector) -> Vector:
        return self._evaluate("gradient", x, x.size)

    def constraints(self, x: Vector) -> Vector:
        return self._evaluate("constraints", x, self._callbacks.monitor.task.bounds.cl.size)

    def jacobian(self, x: Vector) -> Vector:
        return self._evaluate("jacobian", x, self.jacobianstructure()[0].size)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self._evaluate("hessian", x, self.hessianstructure()[0].size, lagrange, obj_factor)

    def jacobianstructure(self) -> Structure:
        return self._callbacks.jacobian_structure

    def hessianstructure(self) -> Structure:
        return self._callbacks.hessian_structure

    def intermediate(
        self, mode: int, iteration: int, fun: float, primal: float, dual: float, barrier: float, *rest: float
    ) -> bool:
        return self._callbacks.intermediate(iteration, dual, barrier)


def run(request: Request, callbacks: Callbacks) -> int:
    """Solve, leaving the answer in the request, and return IPOPT's status."""
    limits = request.bounds.lb, request.bounds.ub, request.bounds.cl, request.bounds.cu
    problem = cyipopt.Problem(request.bounds.lb.size, request.bounds.cl.size, Adapter(callbacks), *limits)
    try:
        for name, value in request.options.items():
            problem.add_option(name, value)
        _, found = problem.solve(request.x, request.multipliers, request.lower_multipliers, request.upper_multipliers)
    finally:
        problem.close()
    request.x[:] = found["x"]
    request.multipliers[:] = found["mult_g"]
    request.lower_multipliers[:] = found["mult_x_L"]
    request.upper_multipliers[:] = found["mult_x_U"]
    return int(found["status"])


class TrivialCyipoptProblem:
    """A trivial problem to try options on, once it has been solved with these."""

    def __init__(self, options: dict[str, Value]) -> None:
        self._problem = cyipopt.Problem(1, 0, SimpleNamespace(objective=lambda x: 0.0, gradient=lambda x: [0.0]))
        for name, value in options.items():
            self.takes(name, value)
        self._problem.solve([0.0])

    def takes(self, name: str, value: Value) -> bool:
        try:
            self._problem.add_option(name, value)
        except TypeError:
            return False
        return True

    def close(self) -> None:
        self._problem.close()
