"""What Uno calls. It takes any exception for a failed evaluation, so the user's are kept until it has ended."""

from __future__ import annotations

from typing import Any

import numpy as np

from nlpbridge.nlp import Vector, all_finite
from nlpbridge.solvers.backends.uno import interrupts
from nlpbridge.solvers.monitor.callbacks import Callbacks
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.types import Status


class NoValue(Exception):
    """Tells Uno that an evaluation failed."""


class UnoCallbacks(Callbacks):
    """The callbacks in unopy's protocol. Uno's own vectors go on past `n`, with its slacks."""

    def __init__(self, monitor: Monitor, exact_hessian: bool, keep_inside: bool) -> None:
        super().__init__(monitor, exact_hessian, keep_inside)
        self._n, self._m = monitor.task.evaluator.n, monitor.task.evaluator.m
        self._sizes = {
            "objective": 1,
            "gradient": self._n,
            "constraints": self._m,
            "jacobian": self.jacobian_structure[0].size,
        }
        self._known: dict[str, Vector | None] = {}  # at x; None where the function has no finite value

    def _go_to(self, x: Vector) -> None:
        if self.monitor.recorded == 1:  # Uno has just begun
            interrupts.take_back()
        x = self.monitor.task.bounds.clip(x[: self._n]) if self.keep_inside else x[: self._n].copy()
        if not np.array_equal(x, self.x):
            self.move_to(x)
            self._known = {}

    def _values(self, name: str) -> Vector | None:
        if name not in self._known:
            out = np.empty(self._sizes[name])
            self._known[name] = out if not out.size or (all_finite(self.x) and self.fill(name, out)) else None
        return self._known[name]

    def _answer(self, name: str, x: Vector) -> Vector:
        self._go_to(x)
        values = self._values(name)
        if values is None or self.monitor.error is not None:
            raise NoValue
        return values

    def objective(self, x: Vector) -> float:
        return float(self._answer("objective", x)[0])

    def gradient(self, x: Vector, out: Vector) -> None:
        out[: self._n] = self._answer("gradient", x)

    def constraints(self, x: Vector, out: Vector) -> None:
        out[: self._m] = self._answer("constraints", x)

    def jacobian(self, x: Vector, out: Vector) -> None:
        out[: self._sizes["jacobian"]] = self._answer("jacobian", x)

    def hessian(self, x: Vector, obj_factor: float, lagrange: Vector, out: Vector) -> None:
        self._go_to(x)
        values = np.empty(self.hessian_structure[0].size)  # a traceback must hold no view of Uno's memory
        if values.size and not self.fill("hessian", values, lagrange[: self._m].copy(), obj_factor):
            # Uno would go on with whatever is in `out`.
            self.monitor.error = self.monitor.error or Halt(Status.EVALUATION_ERROR, self.monitor.not_finite("hessian"))
            raise NoValue
        out[: values.size] = values

    def accept(self, x: Vector, *multipliers_and_residuals: Any) -> None:
        """Record the next iterate."""
        self._go_to(x)
        fun, constraints = self._values("objective"), self._values("constraints")
        self.not_finite = ""
        self.monitor.guarded(self._record_values, fun, constraints)

    def _record_values(self, fun: Vector | None, constraints: Vector | None) -> None:
        task = self.monitor.task
        self.monitor.check_iterations()
        if constraints is None:
            constraints = np.full(self._m, np.nan)
        value = np.nan if fun is None else float(fun[0])  # restoring feasibility does without the objective
        self.monitor.record(self.x, value, constraints, task.bounds.violation(self.x, constraints))

    def should_stop(self, *iterate: Any) -> bool:
        return self.monitor.error is not None
