"""What goes into a solver and what comes out, the same for every solver."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nlpbridge.errors import SolverError
from nlpbridge.nlp import Bounds, Evaluator, Indices, Vector
from nlpbridge.solvers.task.residuals import Residuals
from nlpbridge.solvers.task.settings import Settings


class Status(enum.Enum):
    """How a solve ended. `SOLVED` and `ACCEPTABLE` are the two successes."""

    SOLVED = "solved"
    ACCEPTABLE = "acceptable"
    INFEASIBLE = "infeasible"
    DIVERGED = "diverged"
    ITERATION_LIMIT = "iteration limit"
    TIME_LIMIT = "time limit"
    STOPPED = "stopped"
    EVALUATION_ERROR = "evaluation error"
    FAILED = "failed"


SUCCESSES = (Status.SOLVED, Status.ACCEPTABLE)
CUT_SHORT = (Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.STOPPED)


@dataclass(slots=True)
class Timing:
    """The time spent in one part of a solve, and how often that part ran."""

    seconds: float = 0.0
    calls: int = 0


@dataclass(frozen=True, slots=True)
class Iterate:
    """One iteration, as a callback sees it. `x` is the callback's own copy."""

    iteration: int
    x: Vector
    fun: float
    violation: float


@dataclass(frozen=True, slots=True)
class Attempt:
    """One run of a solver within a solve. `note` says what differed from the first, and why."""

    solver: str
    note: str
    status: Status
    nit: int


@dataclass(frozen=True, slots=True, eq=False)
class Scales:
    """The scales that the user gave, with zero where one is not given, and where each named tensor begins."""

    variables: Vector | None = None
    rows: Vector | None = None
    objective: float | None = None
    variable_blocks: tuple[int, ...] = ()
    row_blocks: tuple[int, ...] = ()

    @property
    def are_given(self) -> bool:
        return not (self.variables is None and self.rows is None and self.objective is None)


@dataclass(frozen=True, slots=True, eq=False)
class Units:
    """What one unit of each quantity is worth. A solver's are powers of two, so that scaling rounds nothing."""

    variables: Vector
    rows: Vector
    objective: float

    @staticmethod
    def given(task: Task) -> Units:
        """The user's scales, and one where there is none."""
        scales, n, m = task.scales, task.evaluator.n, task.evaluator.m
        variables = np.ones(n) if scales.variables is None else np.where(scales.variables > 0, scales.variables, 1.0)
        rows = np.ones(m) if scales.rows is None else np.where(scales.rows > 0, scales.rows, 1.0)
        return Units(variables, rows, scales.objective or 1.0)


@dataclass(slots=True)
class Task:
    """Minimise the evaluator's objective within the bounds, from `x0`.

    Giving `multipliers` and `bound_multipliers` makes the start a warm one. When an exception or Ctrl-C ends the
    solve, `on_interrupt` gets the outcome at the last iterate before the exception travels on. `maximize` says that
    the evaluator's objective is the negative of the user's. `workspaces` holds memory and analyses of patterns for the
    problem's next solve, and nothing that could change its answer. Threads share it, so an item is taken out for use.
    """

    evaluator: Evaluator
    x0: Vector
    bounds: Bounds
    settings: Settings = Settings()
    _: KW_ONLY
    multipliers: Vector | None = None
    bound_multipliers: Vector | None = None
    callback: Callable[[Iterate], object] | None = None
    on_interrupt: Callable[[Outcome], object] | None = None
    maximize: bool = False
    residuals: Residuals | None = None  # if the objective is their cost
    scales: Scales = Scales()
    is_repeated: bool = False  # whether it is one of many like it, which makes our own iteration the default
    needs_autograd: bool = False  # whether a function may have to run on the eager engine
    keep_inside: bool = False  # whether even COBYLA and trust-constr may evaluate only within the bounds
    on_state: Callable[[Any, Vector, Vector], object] | None = None  # gets trust-constr's state and multipliers
    workspaces: dict[type, Any] = field(default_factory=dict)
    lift: Callable[[], Any] | None = None  # if there are kinks: gives a `Lifting`, or None if they have to stay
    written: Task | None = None  # of a lifted task: the one in whose terms the user sees its iterates

    def __post_init__(self) -> None:
        if self.callback is not None and not callable(self.callback):
            raise SolverError(f"callback must be a function of one argument, not {self.callback!r}.")

    @property
    def is_warm(self) -> bool:
        return self.multipliers is not None and self.bound_multipliers is not None


@dataclass(frozen=True, slots=True)
class Tolerances:
    """What a point without a certificate has to meet; `verdict/two_sided.py` says how."""

    feasibility: float = 1e-7
    optimality: float = 1e-5
    step: float = 1e-6

    def at_least(self, feasibility: float = 0.0, optimality: float = 0.0, step: float = 0.0) -> Tolerances:
        """These tolerances, widened to those that the user gave a solver. One near 1 would pass any point."""
        own = self.feasibility, self.optimality, self.step
        return Tolerances(*(min(max(*pair), 1e-2) for pair in zip(own, (feasibility, optimality, step), strict=True)))

    def looser(self) -> Tolerances:
        """For ACCEPTABLE."""
        return self.at_least(10 * self.feasibility, 10 * self.optimality, self.step)


@dataclass(slots=True)
class Claim:
    """Where a solver stopped and what it says of that point, with the multipliers that it has."""

    x: Vector
    status: Status
    message: str
    raw: Any
    tolerances: Tolerances
    multipliers: Vector | None = None
    bound_multipliers: Vector | None = None
    used_hessian: bool | None = None  # the exact one, as a matrix; None from a method that has no use for it


class LiftedPoint(NamedTuple):
    """All the variables and the rows' multipliers of a lifted problem."""

    x: Vector
    multipliers: Vector


@dataclass(slots=True)
class Outcome:
    """A claim once it has been judged, with `∇f + Jᵀ multipliers + bound_multipliers = 0` at a solution.

    `fun`, `constraints`, `violation` and `optimality` are recomputed at `x`, and `fun` has the user's sign. `history`
    has one entry per iteration, the start included. `timings` has "setup", "solver" and each callback's
    name; the parts do not overlap. `raw` is the solver's own report.
    """

    x: Vector
    fun: float
    constraints: Vector
    multipliers: Vector
    bound_multipliers: Vector
    status: Status
    message: str
    nit: int
    solver: str
    violation: float
    optimality: float
    history: Mapping[str, NDArray[Any]]
    timings: dict[str, Timing]
    raw: Any
    attempts: list[Attempt]
    doubt: str | None = None  # why a success has no certificate
    magnitudes: Vector | None = None  # what the variables, and then the rows, were measured against at `x`
    units: Units | None = None  # those that the solver worked in
    dropped: Indices | None = None  # the rows that it did not see
    ended_at: Vector | None = None  # where a failure happened; `x` may be a better point
    lifted: LiftedPoint | None = None  # if the point was found with kinks lifted

    @property
    def success(self) -> bool:
        """Whether the solver converged, and the point passed our own check."""
        return self.status in SUCCESSES
