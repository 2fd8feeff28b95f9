"""What a solver in C calls: IPOPT, by either route, or Uno. No exception and no non-finite number gets past here."""

from __future__ import annotations

from typing import Any

import numpy as np

from nlpbridge.errors import SolverError
from nlpbridge.nlp import NO_ENTRIES, Structure, Vector, all_finite, excess
from nlpbridge.solvers.monitor.monitor import Monitor

LARGEST_INDEX = 2**31 - 1
ONE_ENTRY: Structure = (np.zeros(1, dtype=np.int32), np.zeros(1, dtype=np.int32))
NO_CONSTRAINTS = np.zeros(0)


class Callbacks:
    """Evaluates at the solver's current point. Each callback returns whether the solver may use what it got.

    Once the monitor holds an exception, every callback fails at once, so the solver ends.
    """

    def __init__(self, monitor: Monitor, exact_hessian: bool, keep_inside: bool) -> None:
        task, evaluator = monitor.task, monitor.task.evaluator
        self.monitor = monitor
        self.not_finite = ""
        self.x = task.x0
        self._evaluator = evaluator
        self.keep_inside = keep_inside
        self._fun: float | None = None
        self._constraints: Vector | None = None
        self._violation: float | None = None
        self.hessian_structure = evaluator.hessianstructure() if exact_hessian else NO_ENTRIES
        self.jacobian_structure = evaluator.jacobianstructure() if evaluator.m else NO_ENTRIES
        self.has_jacobian = self.jacobian_structure[0].size > 0
        if evaluator.m and not self.has_jacobian:
            self.jacobian_structure = ONE_ENTRY  # IPOPT refuses constraints with an empty Jacobian
        size = evaluator.n + evaluator.m + self.jacobian_structure[0].size + self.hessian_structure[0].size
        if size > LARGEST_INDEX:
            raise SolverError(f"The problem's {size:,} entries are more than IPOPT's 32-bit indices can count.")

    def move_to(
        self, x: Vector, fun: float | None = None, constraints: Vector | None = None, violation: float | None = None
    ) -> None:
        """Take over the solver's new point, with whatever is known there."""
        self.x, self._fun, self._constraints, self._violation = x, fun, constraints, violation

    def fill(self, name: str, out: Vector, *weights: Any) -> bool:
        """Write one function's values into `out`; the Hessian's `weights` are the multipliers and obj_factor."""
        self.monitor.guarded(self._evaluate, name, out, weights)
        if self.monitor.error is not None:
            return False
        if all_finite(out):
            return True
        self.not_finite = name
        return False

    def _evaluate(self, name: str, out: Vector, weights: tuple[Any, ...]) -> None:
        if name == "objective":
            out[0] = self._fun = float(self.monitor.call(name, self._evaluator.objective, self.x))
        elif name == "jacobian" and not self.has_jacobian:
            out.fill(0.0)
        else:
            self.monitor.call(name, getattr(self._evaluator, name), self.x, *weights, out)
            if name == "constraints":
                self._constraints = out.copy()

    def intermediate(self, iteration: int, dual_infeasibility: float, barrier: float, age: float = 0.0) -> bool:
        """Record the iterate, which is the last point evaluated: older IPOPTs have no way to ask for it."""
        # Numbers repeat on the way into and out of the restoration phase.
        if iteration >= self.monitor.recorded:
            self.monitor.guarded(self._record, dual_infeasibility, barrier, age)
        return self.monitor.error is None

    def _record(self, dual_infeasibility: float, barrier: float, age: float) -> None:
        # IPOPT's own figures are scaled, and during restoration they belong to another problem.
        task, x, fun, constraints = self.monitor.task, self.x, self._fun, self._constraints
        if fun is None:
            fun = float(self._evaluator.objective(x))
        if constraints is None:
            constraints = self._evaluator.constraints(x) if self._evaluator.m else NO_CONSTRAINTS
        violation = excess(constraints, task.bounds.cl, task.bounds.cu) if self._violation is None else self._violation
        self.monitor.record(x, fun, constraints, violation, age, dual_infeasibility=dual_infeasibility, barrier=barrier)
