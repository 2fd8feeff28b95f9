"""One thread's memory for a batch, and the native routines that every loop over the items needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.routines import Table
from nlpbridge.jit.subset import Floats, Longs, call_address, floats_at, record_at
from nlpbridge.nlp import NativeFunctions
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.evaluation import nanoseconds
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.backends.interior.workspace import InteriorWorkspace
from nlpbridge.solvers.optimality.equations import FUN, Equations
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.strategy.batch.items import Items, fetch

# Positions in `LaneRecord.words`. The lane has the items from NEXT up to END, and returns to Python at DEADLINE.
NEXT, END, DEADLINE, PARAMS_JOB = range(4)
IS_UNDER_WAY = 4  # whether the iteration has paused within the next item
LOG_USED = 5  # the numbers in `log`; whoever reads them clears this
SHORTAGE, WORDS = 6, 7  # the status of a factorisation of the KKT system that needs more room
LOG_SIZE = 8 * at.LOG_ROWS * at.LOG_COLUMNS

# What a loop returns. After a lack of memory, it begins the next item again.
GOING_ON, ITERATION_NEEDS_MEMORY, SYSTEM_NEEDS_MEMORY = range(3)


class LaneRecord(NamedTuple):
    state: int  # the address of the iteration's SolveState
    steps: int  # and that of the certificate's Steps
    factorisations: int  # that the certificate may take
    words: Longs
    params: Floats
    log: Floats  # the rows of the iteration's log, for one item after another


class Lane:
    """`address` is where native code finds the record."""

    def __init__(self, interior: InteriorWorkspace, newton: Newton, param_count: int) -> None:
        self.interior, self.newton = interior, newton
        self.words, self.log = np.zeros(WORDS, np.int64), np.empty(LOG_SIZE)
        arrays = self.words, np.zeros(param_count), self.log
        self._table = Table(LaneRecord(interior.address, newton.table.address, newton.factorisations, *arrays))
        self.address = self._table.address

    @property
    def is_idle(self) -> bool:
        return self.words.item(NEXT) == self.words.item(END)

    def bind(self, functions: NativeFunctions) -> None:
        """The caller keeps the functions alive."""
        self.interior.bind(functions)
        self.words[PARAMS_JOB] = functions.params_job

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
    """Returns whether the functions hold for this item's params."""
    fetch(items.params, item, lane.params)
    return not call_address(record_at(SolveState, lane.state).words[at.RUN], lane.words[PARAMS_JOB], lane.params, 0)


def evaluate(lane: LaneRecord, e: Equations) -> int:
    """At the equations' point and multipliers. Returns whether every guard holds there."""
    s = record_at(SolveState, lane.state)
    run, weights = s.words[at.RUN], floats_at(s.words[at.WEIGHTS])
    failed = call_address(run, s.words[at.JOBS + at.OBJECTIVE], e.values, s.at.objective)
    failed |= call_address(run, s.words[at.JOBS + at.GRADIENT], e.values, e.gradient)
    if s.m:
        failed |= call_address(run, s.words[at.JOBS + at.CONSTRAINTS], e.values, s.at.constraints)
        failed |= call_address(run, s.words[at.JOBS + at.JACOBIAN], e.values, e.jacobian.values)
    e.figures[FUN], weights[0] = s.at.objective[0], 1.0
    for row in range(s.m):
        e.values[s.n + row], weights[1 + row] = s.at.constraints[row], e.forces[s.n + row]
    if e.hessian.entries:
        failed |= call_address(run, s.words[at.JOBS + at.HESSIAN], e.values, e.hessian.values)
    return not failed
