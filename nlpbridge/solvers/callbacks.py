"""What a solver in C calls: IPOPT, by either route, or Uno. No exception and no non-finite number gets past here."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it in enums, at the cost of ten small callbacks
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from nlpbridge.errors import SolverError
from nlpbridge.nlp import NO_ENTRIES, Structure, Vector, all_finite, excess
from nlpbridge.process import followed_by
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.types import Status

LARGEST_INDEX = 2**31 - 1
ONE_ENTRY: Structure = (np.zeros(1, dtype=np.int32), np.zeros(1, dtype=np.int32))
# Where rounding keeps the gradient above IPOPT's tolerance, it would jitter on the spot up to its iteration limit.
STALL, NO_MOVE = 20, 1e-9  # iterations, and the relative move over them
NO_CONSTRAINTS = np.zeros(0)
SIGNALS = [getattr(_signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(_signal, name)]


class Callbacks:
    """Evaluates at the solver's current point. Each callback returns whether the solver may use what it got.

    The first exception is kept in `error`; from then on every callback fails at once, so the solver ends.
    """

    def __init__(self, monitor: Monitor, exact_hessian: bool, keep_inside: bool) -> None:
        task, evaluator = monitor.task, monitor.task.evaluator
        self.monitor = monitor
        self.error: BaseException | None = None
        self.not_finite = ""
        self.curves_upward = False
        self._earlier = task.x0, 0.0
        self.x = task.x0
        self._evaluator = evaluator
        self.keep_inside = keep_inside
        self._fun: float | None = None
        self._constraints: Vector | None = None
        self._violation: float | None = None
        self._catching = False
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

    def guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The function's result; None, with `error` set, if it or anything before it raised."""
        if self.error is not None:
            return None
        try:
            self._catching = True
            result = function(*arguments)
            self._catching = False
        except BaseException as error:
            self._catching = False
            self.error = error
            return None
        return result

    def take_halt(self) -> tuple[Status, str] | None:
        """Once the solver has ended: the status and the message if it was halted. Any other exception is raised."""
        if isinstance(self.error, Halt):
            ending = self.error.status, self.error.message
            self.error = None  # its traceback would keep the evaluator alive until the next garbage collection
            return ending
        if self.error is not None:
            raise self.error
        return None

    def fill(self, name: str, out: Vector, *weights: Any) -> bool:
        """Write one function's values into `out`; the Hessian's `weights` are the multipliers and obj_factor."""
        self.guarded(self._evaluate, name, out, weights)
        if self.error is not None:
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

    def intermediate(
        self, iteration: int, dual_infeasibility: float, barrier: float, shift: float, age: float = 0.0
    ) -> bool:
        """Record the iterate, which is the last point evaluated: older IPOPTs have no way to ask for it."""
        self.curves_upward = iteration > 0 and shift == 0  # IPOPT shifts a Hessian that curves down
        # Numbers repeat on the way into and out of the restoration phase.
        if iteration >= self.monitor.recorded:
            self.guarded(self._record, dual_infeasibility, barrier, age)
        return self.error is None

    def _record(self, dual_infeasibility: float, barrier: float, age: float) -> None:
        # IPOPT's own figures are scaled, and during restoration they belong to another problem.
        task, x, fun, constraints = self.monitor.task, self.x, self._fun, self._constraints
        if fun is None:
            fun = float(self._evaluator.objective(x))
        if constraints is None:
            constraints = self._evaluator.constraints(x) if self._evaluator.m else NO_CONSTRAINTS
        violation = excess(constraints, task.bounds.cl, task.bounds.cu) if self._violation is None else self._violation
        self.monitor.record(x, fun, constraints, violation, age, dual_infeasibility=dual_infeasibility, barrier=barrier)
        if self.monitor.recorded % STALL == 0:
            (earlier, earlier_barrier), self._earlier = self._earlier, (x, barrier)
            if barrier == earlier_barrier and np.all(np.abs(x - earlier) <= NO_MOVE * np.abs(x)):
                raise Halt(Status.FAILED, "The steps became too small to make progress.")

    def catching_signals(self, run: Callable[[], Any]) -> Any:
        """Keep Ctrl-C from being lost.

        A signal that comes while IPOPT works is handled on the first line of the next callback,
        before any `try`, and what its handler raises there would be dropped.
        """
        in_main_thread = threading.current_thread() is threading.main_thread()
        handlers = {number: _signal.getsignal(number) for number in SIGNALS if in_main_thread}
        replaced = {number: handler for number, handler in handlers.items() if callable(handler)}

        def caught() -> Any:
            for number, handler in replaced.items():
                _signal.signal(number, partial(self._handle, handler))
            return run()

        def restore() -> None:
            for number, handler in replaced.items():
                _signal.signal(number, handler)

        return followed_by(restore, caught)

    def _handle(self, handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as error:
            if self._catching:
                raise
            if self.error is None:
                self.error = error
