"""One thread's memory for a batch, and the native routines that every loop over the items needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.routines import Table, c_address
from nlpbridge.jit.subset import Floats, Longs, call_address, floats_at, record_at
from nlpbridge.nlp import NativeFunctions
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import nanoseconds
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.backends.interior.workspace import InteriorWorkspace
from nlpbridge.solvers.optimality import newton_loops
from nlpbridge.solvers.optimality.equations import FUN, Equations
from nlpbridge.solvers.optimality.kkt_system import native
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.strategy.batch import dense_qp
from nlpbridge.solvers.strategy.batch.items import Items, fetch

# Positions in `LaneRecord.words`. The lane has the items from NEXT up to END, and returns to Python at DEADLINE.
NEXT, END, DEADLINE, PARAMS_JOB = range(4)
IS_UNDER_WAY = 4  # whether the iteration has paused within the next item
LOG_USED = 5  # the numbers in `log`; whoever reads them clears this
SHORTAGE = 6  # the status of a factorisation of the KKT system that needs more room
HAS_MATRICES = 7  # whether the equations have the Jacobian and the Hessian of a quadratic problem, for these params
DENSE_QP = 8  # the address of a DenseQp, if the items are to be started by one
BEGAN_AT, WORDS = 9, 10  # when the next item was begun
LOG_SIZE = 8 * at.LOG_ROWS * at.LOG_COLUMNS

# What a loop returns. After a lack of memory, it begins the next item again.
GOING_ON, ITERATION_NEEDS_MEMORY, SYSTEM_NEEDS_MEMORY = range(3)


class LaneRecord(NamedTuple):
    state: int  # the address of the iteration's SolveState
    steps: int  # and that of the certificate's Steps
    advance_steps: int  # and that of `newton_loops.advance`
    factorisations: int  # that the certificate may take
    is_quadratic: int
    words: Longs
    params: Floats
    log: Floats  # the rows of the iteration's log, for one item after another


class Lane:
    """`address` is where native code finds the record."""

    def __init__(self, interior: InteriorWorkspace, newton: Newton, param_count: int, is_quadratic: bool) -> None:
        self.interior, self.newton = interior, newton
        self.words, self.log = np.zeros(WORDS, np.int64), np.empty(LOG_SIZE)
        arrays = self.words, np.zeros(param_count), self.log
        advance = c_address(native(newton_loops.advance))
        facts = interior.address, newton.table.address, advance, newton.factorisations, is_quadratic
        self._table, self._is_quadratic = Table(LaneRecord(*facts, *arrays)), is_quadratic
        self.address = self._table.address

    @property
    def is_idle(self) -> bool:
        return self.words.item(NEXT) == self.words.item(END)

    def bind(self, functions: NativeFunctions) -> None:
        """The caller keeps the functions alive."""
        self.interior.bind(functions)
        self.words[PARAMS_JOB] = functions.params_job

    def allow_dense_starts(self) -> None:
        """If the problem is of the kind that `dense_qp.py` serves."""
        system = self.newton.system
        if self._is_quadratic and dense_qp.is_worthwhile(system):
            self._dense_qp = Table(dense_qp.allocate(system.n, system.size - system.n))
            self.words[DENSE_QP] = self._dense_qp.address

    def grow(self, answer: int) -> None:
        """Give a loop the memory that it has asked for."""
        if answer == ITERATION_NEEDS_MEMORY:
            self.interior.grow()
        elif answer == SYSTEM_NEEDS_MEMORY:
            self.newton.system.grow(self.words.item(SHORTAGE))


def now(lane: LaneRecord) -> int:
    """As `time.time_ns`."""
    return nanoseconds(record_at(SolveState, lane.state))


def take_params(lane: LaneRecord, items: Items, item: int) -> int:
    """Returns whether the functions hold for this item's params. Without any, they keep those that they have."""
    fetch(items.params, item, lane.params)
    lane.words[HAS_MATRICES] = 0
    run = record_at(SolveState, lane.state).words[at.RUN]
    return not (items.params.size and call_address(run, lane.words[PARAMS_JOB], lane.params, 0))


def evaluate(lane: LaneRecord, e: Equations) -> int:
    """At the equations' point and multipliers. Returns whether every guard holds there."""
    s = record_at(SolveState, lane.state)
    run, weights = s.words[at.RUN], floats_at(s.words[at.WEIGHTS])
    failed = call_address(run, s.words[at.JOBS + at.OBJECTIVE], e.values, s.at.objective)
    failed |= call_address(run, s.words[at.JOBS + at.GRADIENT], e.values, e.gradient)
    if s.m:
        failed |= call_address(run, s.words[at.JOBS + at.CONSTRAINTS], e.values, s.at.constraints)
    if s.m and not lane.words[HAS_MATRICES]:
        failed |= call_address(run, s.words[at.JOBS + at.JACOBIAN], e.values, e.jacobian.values)
    e.figures[FUN], weights[0] = s.at.objective[0], 1.0
    for row in range(s.m):
        e.values[s.n + row], weights[1 + row] = s.at.constraints[row], e.forces[s.n + row]
    if e.hessian.entries and not lane.words[HAS_MATRICES]:
        failed |= call_address(run, s.words[at.JOBS + at.HESSIAN], e.values, e.hessian.values)
    lane.words[HAS_MATRICES] = lane.is_quadratic and not failed
    return not failed
