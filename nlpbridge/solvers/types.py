"""What goes into a solver and what comes out, the same for every solver."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from nlpbridge.nlp import Evaluator, Vector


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
class Task:
    """Minimise the evaluator's objective with `lb <= x <= ub` and `cl <= g(x) <= cu`.

    The vectors are float64, free of NaN and never written to; `solve` checks the settings itself.
    Giving `multipliers` and `bound_multipliers` makes the start a warm one. When an exception or
    Ctrl-C ends the solve, `on_interrupt` gets the outcome at the last iterate before the exception
    travels on. `maximize` only changes the sign of the objective that `verbose` shows.
    """

    evaluator: Evaluator
    x0: Vector
    lb: Vector
    ub: Vector
    cl: Vector
    cu: Vector
    multipliers: Vector | None = None
    bound_multipliers: Vector | None = None
    hessian: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    max_time: float | None = None
    callback: Callable[[Iterate], object] | None = None
    verbose: bool = False
    options: Mapping[str, Any] | None = None
    on_interrupt: Callable[[Outcome], object] | None = None
    maximize: bool = False


@dataclass(frozen=True, slots=True)
class Outcome:
    """A solve's end, with `∇f + Jᵀ multipliers + bound_multipliers = 0` at a solution.

    `fun`, `constraints`, `violation` and `optimality` are recomputed at `x`. `history` has one
    entry per iteration, the start included. `timings` has "setup", "solver" and each callback's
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
    history: dict[str, NDArray[Any]]
    timings: dict[str, Timing]
    raw: Any

    @property
    def success(self) -> bool:
        """Whether the solver converged, and the point passed our own check."""
        return self.status in (Status.SOLVED, Status.ACCEPTABLE)
