"""The memory of one solve, and the analysis of its matrix, which serve one solve after another."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from nlpbridge.jit.clock import clock_address
from nlpbridge.jit.routines import Table, c_functions
from nlpbridge.linalg import sequence
from nlpbridge.linalg.ldl import Ldl, sequence_routines
from nlpbridge.nlp import Mask, NativeFunctions, Patterns, Vector, patterns_of
from nlpbridge.solvers.backends.interior import iteration
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.optimality.typical_matrix import TypicalMatrix
from nlpbridge.solvers.task.types import Task

MOST_WAITING, WAITING_NUMBERS = 32, 2**17  # iterates that may wait for Python, and the numbers in all of them
DEFAULT_TOLERANCE = 1e-8


def addresses() -> dict[Callable[..., int], int]:
    """Of `iteration.begin` and `advance`, as C functions of a workspace's `address`."""
    return c_functions(iteration.begin, iteration.advance)


@functools.cache
def without_gil(routine: Callable[..., int]) -> Callable[[int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(addresses()[routine])


class InteriorWorkspace:
    """`state` is the record, and `address` is where native code finds it. One thread may use it at a time."""

    def __init__(self, n: int, m: int, patterns: Patterns, is_equality: Mask, ldl: Ldl | None = None) -> None:
        self._patterns, self._equalities = patterns, is_equality.tobytes()
        self.ldl = ldl or _analyse(n, m, patterns, is_equality)
        self.most_waiting = min(max(WAITING_NUMBERS // max(n + m, 1), 1), MOST_WAITING)
        self.state = s = _allocate(n, patterns[0].size, is_equality, self.ldl, self.most_waiting)
        self._table = Table(s)
        self.address = self._table.address
        self.log, self.iterates = s.log.reshape(-1, at.LOG_COLUMNS), s.iterates.reshape(self.most_waiting, n + m)
        self._limits = s.lower[:n], s.upper[:n], s.lower[n:], s.upper[n:]
        s.words[at.SYSTEM], s.words[at.MAX_ITER] = self.ldl.sequence_table.address, at.BUDGET
        s.words[at.PAUSE_EVERY] = self.most_waiting
        s.numbers[at.TOLERANCE], s.numbers[at.PATIENCE] = DEFAULT_TOLERANCE, np.inf

    @staticmethod
    def take(task: Task) -> InteriorWorkspace:
        """The one that the task's problem keeps, or a new one. Put it back under this class when the solve ends."""
        evaluator, kept = task.evaluator, task.workspaces.pop(InteriorWorkspace, None)
        patterns, is_equality = patterns_of(evaluator), task.bounds.cl == task.bounds.cu
        if kept is not None and kept._fits(evaluator.n, patterns, is_equality):
            return kept
        return InteriorWorkspace(evaluator.n, evaluator.m, patterns, is_equality)

    def _fits(self, n: int, patterns: Patterns, is_equality: Mask) -> bool:
        for ours, theirs in zip(self._patterns, patterns, strict=True):
            if ours is not theirs and not np.array_equal(ours, theirs):
                return False
        return self.state.n == n and self._equalities == is_equality.tobytes()

    def clone(self) -> InteriorWorkspace:
        """For another thread: the same analysis, and memory of its own."""
        s = self.state
        return InteriorWorkspace(s.n, s.m, self._patterns, s.newton.is_equality, self.ldl.clone())

    def load(self, task: Task) -> None:
        """Set the start and the limits."""
        s, bounds, (lb, ub, cl, cu) = self.state, task.bounds, self._limits
        s.start.x[:], lb[:], ub[:], cl[:], cu[:] = task.x0, bounds.lb, bounds.ub, bounds.cl, bounds.cu
        s.words[at.IS_WARM] = task.is_warm
        s.words[at.IS_FIT] = task.residuals is not None
        if task.is_warm:
            s.start.multipliers[:], s.start.bound_multipliers[:] = task.multipliers, task.bound_multipliers

    def bind(self, functions: NativeFunctions | None) -> None:
        """Set the functions, which the caller keeps alive. With None, each evaluation is asked of Python."""
        if functions is None:
            self.state.words[at.RUN] = 0
            return
        factors = [vector.ctypes.data for vector in functions.factors] or [0] * 7
        self.state.words[at.RUN : at.SYSTEM] = [functions.run, functions.weights, *functions.jobs, *factors]

    def grow(self) -> None:
        """Answer NEEDS_MEMORY."""
        self.ldl.grow(int(self.state.words[at.CULPRIT]))
        self.state.words[at.SYSTEM] = self.ldl.sequence_table.address


def _analyse(n: int, m: int, patterns: Patterns, is_equality: Mask) -> Ldl:
    """An inequality's slack gives it a diagonal, so it may be eliminated early. That can halve the work."""
    diagonal = np.arange(n + m)
    rows = np.concatenate([patterns[0], n + patterns[2].astype(np.int64), diagonal])
    columns = np.concatenate([patterns[1], patterns[3], diagonal])
    return Ldl(n + m, rows, columns, np.concatenate([np.zeros(n, bool), is_equality]))


def _allocate(n: int, hessian_count: int, is_equality: Mask, ldl: Ldl, most_waiting: int) -> at.SolveState:
    def zeros(*sizes: int) -> list[Vector]:
        return [np.zeros(size) for size in sizes]

    size, m, routines = ldl.size, is_equality.size, sequence_routines()
    jacobian_count = ldl.rows.size - hessian_count - size
    is_lasting, may_be_idle = np.append(np.ones(n, bool), is_equality)[ldl.rows[:-size]], np.ones(size, bool)
    may_be_idle[ldl.rows[:-size][is_lasting]] = may_be_idle[ldl.columns[:-size][is_lasting]] = False
    newton = at.NewtonSystem(
        hessian_count=hessian_count,
        jacobian_count=jacobian_count,
        rows=ldl.rows,
        columns=ldl.columns,
        row_start=np.searchsorted(ldl.rows[: ldl.rows.size - size], np.arange(size + 1)).astype(np.int32),
        is_equality=is_equality,
        values=np.zeros(ldl.rows.size),
        curvature=np.zeros(size),
        repulsion=np.zeros(size),
        right=np.zeros(size),
        solution=np.zeros(size),
        remainder=np.zeros(size),
        may_be_idle=may_be_idle,
        typical=TypicalMatrix(n, is_equality, np.zeros(n, np.uint8), routines[sequence.set_standard]),
        tallies=ldl.system.factors.tallies,
        counts=ldl.sequence.counts,
        factorise=routines[sequence.factorise],
        substitute=routines[sequence.substitute],
    )
    return at.SolveState(
        n=n,
        m=m,
        words=np.zeros(at.WORDS, np.int64),
        numbers=np.zeros(at.NUMBERS),
        start=at.PrimalDual(*zeros(n, m, n)),
        lower=np.zeros(size),
        upper=np.zeros(size),
        found=at.PrimalDual(*zeros(n, m, n)),
        log=np.zeros(at.LOG_ROWS * at.LOG_COLUMNS),
        iterates=np.zeros(most_waiting * size),
        entries=np.zeros(size),
        multipliers=np.zeros(m),
        sides=at.Sides(np.zeros(2 * size, np.int32), *zeros(*[2 * size] * 6)),
        role=np.zeros(size, np.uint8),
        row_scale=np.zeros(m),
        residual=np.zeros(m),
        slope=np.zeros(size),
        at=at.Evaluations(*zeros(n, m + 1, 1, n, m, jacobian_count, n)),
        newton=newton,
        step=at.Direction(*zeros(size, m)),
        corrected=at.Direction(*zeros(size, m)),
        trial=np.zeros(size),
        trial_residual=np.zeros(m),
        corrected_residual=np.zeros(m),
        filter=np.zeros(2 * at.FILTER_SIZE),
        best=at.PrimalDual(*zeros(n, m, n)),
        clock=clock_address(),
        time=np.zeros(2, np.int64),
    )
