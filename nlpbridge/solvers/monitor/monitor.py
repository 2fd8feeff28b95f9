"""The bookkeeping of one solve: its history, clocks and limits, and the user's callback and exceptions."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from nlpbridge.nlp import Vector
from nlpbridge.process import diverting_signals
from nlpbridge.solvers.monitor.progress import Progress
from nlpbridge.solvers.monitor.stalls import STALL, has_stalled
from nlpbridge.solvers.monitor.threads import Threads
from nlpbridge.solvers.task.transforms import Transform, Values
from nlpbridge.solvers.task.types import Attempt, Claim, Iterate, Outcome, Status, Task, Timing

PARTS = ("setup", "solver", "objective", "gradient", "constraints", "jacobian", "hessian", "callback", "verdict")
_NONE_YET = (math.inf,)


class Halt(BaseException):
    """Unwinds a solver that has to stop. Not an Exception, so that no solver swallows it."""

    def __init__(self, status: Status, message: str) -> None:
        self.status = status
        self.message = message


class Monitor:
    """Follows one solve, through all its attempts. A solver sees `task`, and `x` and `fun` are its latest iterate's.

    The history, the callback and the progress table get each iterate in the user's terms. They count on through the
    attempts, and leave out the start of each but the first.

    Solvers swallow exceptions, or cannot carry them. So the first is kept in `error`, and the solver is halted.
    """

    def __init__(self, task: Task, solver: str) -> None:
        self._sign, self._bounds = -1.0 if task.maximize else 1.0, task.bounds
        self._transforms: list[Transform] = []
        self.task, self.solver = task, solver
        self.timings = {part: Timing() for part in PARTS}
        self.threads = Threads()
        self.attempts: list[Attempt] = []
        self.recorded = 0  # the iterates of this attempt, its start included
        self.x, self.fun = task.x0, math.nan
        self.error: BaseException | None = None
        self.is_guarding = False
        self._course: list[tuple[float, float]] | None = None
        self._latest: Values = task.x0, math.nan, np.full(task.bounds.cl.size, math.nan)
        self._lowest: dict[float, tuple[float, Vector]] = {}
        self._rows: list[dict[str, float]] = []
        self._note = ""
        self._progress: Progress | None = None
        self._started = self._phase_started = perf_counter()
        self._phase = "setup"
        self._booked = 0.0
        self._deadline = math.inf if task.settings.max_time is None else self._started + float(task.settings.max_time)

    @property
    def iterates(self) -> int:
        """Of all attempts, with the first start."""
        return len(self._rows)

    @property
    def iterations(self) -> int:
        return max(len(self._rows) - 1, 0)

    def begin_attempt(self, solver: str, note: str) -> None:
        self.solver, self._note = solver, note
        if self._progress is not None:
            self._progress.announce(solver, note)

    def begin_run(self, may_stall: bool) -> None:
        """A method without derivatives may keep one point for long, while it learns about the others."""
        self.recorded, self.x, self._course = 0, self.task.x0, [] if may_stall else None

    def through(self, transform: Transform, run: Callable[[Monitor], Claim]) -> Claim:
        """Run a solver on a transform of the task, and map its claim back."""
        task, self.task = self.task, transform.task
        self._transforms.append(transform)
        try:
            return transform.restore_claim(run(self))
        finally:
            self.task = task
            self._transforms.pop()

    def lowest_iterates(self) -> list[tuple[float, Vector]]:
        """The lowest objective and its point, for each order of magnitude of the violation."""
        return list(self._lowest.values())

    def begin(self, phase: str) -> None:
        """Book the time since the last call, less what callbacks took of it, and start the next phase."""
        now = perf_counter()
        booked = sum([timing.seconds for timing in self.timings.values()])
        own = max(now - self._phase_started - (booked - self._booked), 0.0)
        self.timings[self._phase].seconds += own
        self.timings[self._phase].calls = 1
        self._phase, self._phase_started, self._booked = phase, now, booked + own
        if phase == "solver" and self.task.settings.verbose and self._progress is None:
            self._progress = Progress(self.task.written or self.task, self.solver)

    def call(self, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the user's code, and book its time. Raises Halt in place of an exception, which is kept."""
        timing, started = self.timings[part], perf_counter()
        try:
            return self.threads.call(timing, function, *arguments)
        except Exception as error:
            if not (part == "callback" and isinstance(error, StopIteration)):
                self.error = self.error or error
            raise Halt(Status.STOPPED, "The callback stopped the solve.") from None
        finally:
            timing.seconds += perf_counter() - started
            timing.calls += 1

    def guarded(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """For a caller in C: the function's result, or None if it or anything before it raised."""
        if self.error is not None:
            return None
        try:
            self.is_guarding = True
            result = function(*arguments)
            self.is_guarding = False
        except BaseException as error:
            self.is_guarding, self.error = False, self.error or error
            return None
        return result

    def catching_signals(self, run: Callable[[], Any]) -> Any:
        """Run a solver in C. Python handles a signal on the first line of the next callback, before `guarded`."""

        def keep_or_raise(error: BaseException) -> None:
            if self.is_guarding:
                raise error
            self.error = self.error or error

        return diverting_signals(keep_or_raise, run)

    def take_halt(self) -> tuple[Status, str] | None:
        """Once the solver has ended: the status and the message if it was halted. Any other exception is raised."""
        error, self.error = self.error, None  # its traceback would keep the evaluator alive
        if isinstance(error, Halt):
            return error.status, error.message
        if error is None:
            return None
        raise error

    def record(
        self, x: Vector, fun: float, constraints: Vector, violation: float, age: float = 0.0, **columns: float
    ) -> None:
        """Note the next iterate, `age` seconds old, and keep its arrays. This is where a solver is halted."""
        self.x, self.fun, self.recorded = x, fun, self.recorded + 1
        if self._course is not None:
            self._course.append((fun, violation))
        if self.recorded == 1 and self._rows:
            self.check_clock()
            return
        is_changed = False
        for transform in reversed(self._transforms):
            x, fun, constraints = transform.restore_values(x, fun, constraints)
            is_changed |= not transform.keeps_violation
        if is_changed:
            violation = self._bounds.violation(x, constraints)
        iteration, self._latest = len(self._rows), (x, fun, constraints)
        seconds = max(perf_counter() - age - self._started, self._rows[-1]["seconds"] if iteration else 0.0)
        magnitude = math.frexp(violation)[1] // 4 if violation else -math.inf  # in powers of 16
        if fun < self._lowest.get(magnitude, _NONE_YET)[0] and violation < math.inf:
            self._lowest[magnitude] = fun, x
        if (written := self.task.written) is not None:
            x = x[: written.x0.size]
            _, fun, constraints = self._latest = x, written.evaluator.objective(x), written.evaluator.constraints(x)
            violation = written.bounds.violation(x, constraints)
        fun = self._sign * fun + 0.0
        self._rows.append({"fun": fun, "violation": violation, "seconds": seconds, **columns})
        if self._progress is not None:
            self._progress.show(iteration, fun, violation, seconds)
        if self.task.callback is not None:
            self.call("callback", self.task.callback, Iterate(iteration, x.copy(), fun, violation))
        self.check_clock()
        if self._course and self.recorded % STALL == 0 and has_stalled(self._course):
            raise Halt(Status.FAILED, "The iterates stopped making progress.")

    def record_log(self, iterates: Vector, figures: list[list[float]]) -> None:
        """`record` several iterates, of which the last is new. The clock is checked only after that one.

        A row of `iterates` has x and the constraints. One of `figures` has the objective, the violation, the dual
        infeasibility, the barrier and a time in seconds.
        """
        n, now = self.task.x0.size, figures[-1][-1]
        deadline, self._deadline = self._deadline, math.inf
        try:
            for k, (fun, violation, dual, barrier, time) in enumerate(figures):
                x, constraints = iterates[k, :n], iterates[k, n:]
                self.record(x, fun, constraints, violation, now - time, dual_infeasibility=dual, barrier=barrier)
        finally:
            self._deadline = deadline
        self.check_clock()

    def seconds_left(self) -> float:
        """Until `max_time` has passed."""
        return self._deadline - perf_counter()

    def not_finite(self, name: str) -> str:
        """The message for a solve that ends because the function `name` is not finite."""
        place = f"after iteration {self.iterations}" if self._rows else "at the start"
        return f"There is a NaN or an infinity in the {name} {place}."

    def check_iterations(self) -> None:
        """Raise Halt if one more iterate would pass `max_iter`. A method may still converge on its last one."""
        most = self.task.settings.max_iter
        if most is not None and self.recorded > most:
            raise Halt(Status.ITERATION_LIMIT, "The iteration limit was reached.")

    def check_clock(self) -> None:
        """Raise Halt once `max_time` has passed."""
        if perf_counter() >= self._deadline:
            raise Halt(
                Status.TIME_LIMIT, f"The time limit of {float(self.task.settings.max_time or 0):g} s was reached."
            )

    def outcome(self, x: Vector, fun: float, constraints: Vector, **findings: Any) -> Outcome:
        """Close the books, and join them to what was found at the final point."""
        self.begin("verdict")
        fun = self._sign * fun + 0.0
        # A solve may end before its first iterate.
        rows = self._rows or [{"fun": fun, "violation": findings["violation"], "seconds": 0.0}]
        names = {**rows[0], **rows[-1]}  # solvers have different columns
        outcome = Outcome(
            x=x,
            fun=fun,
            constraints=constraints,
            nit=self.iterations,
            history={name: np.array([row.get(name, math.nan) for row in rows]) for name in names},
            timings=self.timings,
            attempts=self.attempts,
            **findings,
        )
        if self._progress is not None:
            self._progress.finish(outcome)
        return outcome

    def interrupted(self, error: BaseException) -> Outcome:
        """The outcome at the latest iterate, made without running the user's functions again."""
        x, fun, constraints = self._latest
        nit = self.iterations - sum(attempt.nit for attempt in self.attempts)
        self.attempts.append(Attempt(self.solver, self._note, Status.STOPPED, nit))
        return self.outcome(
            x.copy(),
            fun,
            constraints,
            multipliers=np.zeros(constraints.size),
            bound_multipliers=np.zeros(x.size),
            status=Status.STOPPED,
            message=f"Interrupted by {type(error).__name__}; this is the last iterate, without multipliers.",
            solver=self.solver,
            violation=self._rows[-1]["violation"] if self._rows else math.nan,
            optimality=math.nan,
            raw=None,
        )
