"""The flat protocol between the engines, which evaluate, and the solvers."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Indices = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Structure = tuple[Indices, Indices]
Patterns = tuple[Indices, Indices, Indices, Indices]  # the Hessian's rows and columns, then the Jacobian's

NO_ENTRIES: Structure = (np.zeros(0, np.int32), np.zeros(0, np.int32))
NO_LIMIT = 1e19  # IPOPT passes over a limit of this magnitude, so every solver does; the verdict does not
PUSH = 0.01  # how far inside a bound a start is moved, relative to the bound or the gap; IPOPT does the same


@dataclass(frozen=True, kw_only=True, eq=False)
class Bounds:
    """`lb <= x <= ub` and `cl <= g(x) <= cu`. The vectors are float64, free of NaN and never written to."""

    lb: Vector
    ub: Vector
    cl: Vector
    cu: Vector

    @staticmethod
    def split(lower: Vector, upper: Vector, n: int) -> Bounds:
        """From vectors that have the `n` variables' limits, and then the rows'."""
        return Bounds(lb=lower[:n], ub=upper[:n], cl=lower[n:], cu=upper[n:])

    def clip(self, x: Vector) -> Vector:
        """The point nearest to `x` inside the variables' bounds."""
        return np.minimum(np.maximum(x, self.lb), self.ub)

    def violation(self, x: Vector, constraints: Vector) -> float:
        """How far the worst variable or row lies outside its limits."""
        return float(np.maximum(excess(constraints, self.cl, self.cu), excess(x, self.lb, self.ub)))

    def with_infinities(self) -> Bounds:
        """What a solver sees: an infinity for each limit of an inequality that is beyond NO_LIMIT."""
        is_equality = self.lower == self.upper
        lower = np.where(is_equality | (self.lower > -NO_LIMIT), self.lower, -np.inf)
        upper = np.where(is_equality | (self.upper < NO_LIMIT), self.upper, np.inf)
        return Bounds.split(lower, upper, self.lb.size)

    @cached_property
    def lower(self) -> Vector:
        """The variables' lower bounds, then the rows' lower limits."""
        return np.concatenate([self.lb, self.cl])

    @cached_property
    def upper(self) -> Vector:
        """The variables' upper bounds, then the rows' upper limits."""
        return np.concatenate([self.ub, self.cu])


FUNCTIONS = ("objective", "gradient", "constraints", "jacobian", "hessian")


class NativeFunctions(NamedTuple):
    """An evaluator's functions as machine code, on one workspace: the C call `int64 run(job, x, out)` fills `out`.

    It needs no GIL, and returns zero. If it returns anything else, a guard may have failed at x, `out` means nothing,
    and the evaluator's own method must be asked for this evaluation.

    `run(params_job, params, NULL)` gives the workspace other params: `param_count` doubles, the leaves in their order,
    each flattened. If that returns nonzero, the jobs do not hold for these params, which need their own evaluator.
    The evaluator's methods keep its own params all along.
    """

    run: int
    jobs: list[int]  # for each of FUNCTIONS
    weights: int  # where the Hessian's job reads obj_factor, and then the multipliers
    # For a scaled problem: factors for x, for the weights, and for the result of each of FUNCTIONS.
    factors: tuple[Vector, ...] = ()
    params_job: int = 0  # zero if only Python can tell whether other params break an assumption
    param_count: int = 0


class Evaluator(Protocol):
    """Values and derivatives of `min f(x)` with constraint rows `g(x)`, at flat points.

    Inputs of any real dtype or stride are accepted, and a wrong length raises ValueError. Results
    are fresh, unless `out`, a contiguous float64 vector, is given to be filled and returned. A
    failed evaluation gives NaN; other exceptions from the user's code pass through.
    """

    @property
    def n(self) -> int: ...

    @property
    def m(self) -> int: ...

    def objective(self, x: Vector) -> float: ...

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector: ...

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector: ...

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        """The Lagrangian Hessian times `v`, without forming the matrix."""

    def jacobianstructure(self) -> Structure:
        """Read-only rows and columns, sorted by row and then column, without duplicates."""

    def hessianstructure(self) -> Structure:
        """Likewise for the lower triangle. Raises HessianUnavailableError where there is none."""

    def linear_rows(self) -> Mask:
        """Per constraint row, whether its derivative is proven to be the same at every point."""

    def is_quadratic(self) -> bool:
        """Whether every row is linear and the objective's Hessian is proven constant."""

    def native(self, with_hessian: bool) -> AbstractContextManager[NativeFunctions | None]:
        """The functions on a workspace that nobody else uses until the block ends; None if they need Python."""


def patterns_of(evaluator: Evaluator) -> Patterns:
    return *evaluator.hessianstructure(), *(evaluator.jacobianstructure() if evaluator.m else NO_ENTRIES)


def lifted_count(evaluator: Evaluator) -> int:
    """How many of the variables stand for kinks. They are the last, and need not be unique at a solution."""
    return getattr(evaluator, "lifted", 0)


def all_finite(values: Vector) -> bool:
    """`np.isfinite(values).all()`, at a third of its cost on short vectors."""
    return 0 not in np.isfinite(values).tobytes()


def excess(values: Vector, lower: Vector, upper: Vector) -> float:
    """How far the worst value lies outside its limits; NaN if a value is not finite."""
    if not values.size:
        return 0.0
    if not all_finite(values):
        return math.nan
    gaps = np.maximum(lower - values, values - upper)
    return max(gaps.item(gaps.argmax()), 0.0)


def require_lengths(length: int, *vectors: NDArray[Any]) -> None:
    """For vectors on their way into native code, which trusts their lengths."""
    for vector in vectors:
        if len(vector) != length:
            raise ValueError(f"A vector has {len(vector)} entries, where {length} are needed.")


def jacobian_matrix(evaluator: Evaluator, x: Vector) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((evaluator.jacobian(x), evaluator.jacobianstructure()), (evaluator.m, evaluator.n))


def both_triangles(triangle: Structure) -> tuple[Structure, Indices]:
    """A symmetric matrix's full pattern, and for each of its entries the position of its value in `triangle`."""
    rows, columns = triangle
    mirrored = np.flatnonzero(rows != columns)
    full = np.concatenate([rows, columns[mirrored]]), np.concatenate([columns, rows[mirrored]])
    return full, np.concatenate([np.arange(rows.size), mirrored])


def hessian_matrix(evaluator: Evaluator, x: Vector, lagrange: Vector, obj_factor: float) -> scipy.sparse.csr_array:
    """The Lagrangian Hessian, with both triangles."""
    full, sources = both_triangles(evaluator.hessianstructure())
    return scipy.sparse.csr_array((evaluator.hessian(x, lagrange, obj_factor)[sources], full), (evaluator.n,) * 2)


def pushed_inside(x: Vector, lb: Vector, ub: Vector) -> Vector:
    """`x`, moved off its bounds as IPOPT would move it. A fixed variable takes its value."""
    x = np.clip(x, lb, ub)
    margin = PUSH * np.minimum(np.maximum(np.abs(x), 1.0), ub - lb)
    return np.clip(x, lb + margin, ub - margin)
