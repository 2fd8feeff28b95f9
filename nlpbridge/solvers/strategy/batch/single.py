"""One short solve as a batch of one, since Python's bookkeeping would take longer than the solve does.

The loop returns only a certified point, which is the very one that the attempts would find. So when it is used may
depend on the clock and on earlier solves, though no answer does.
"""

from __future__ import annotations

import time

import numpy as np

from nlpbridge.jit.routines import Table
from nlpbridge.solvers.backends.interior.driver import LONGEST_WAIT
from nlpbridge.solvers.backends.interior.entry import suits_own_solver
from nlpbridge.solvers.backends.interior.workspace import InteriorWorkspace
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.crew import without_gil
from nlpbridge.solvers.strategy.batch.driver import SHARE_OF_MAX_TIME, prepare, solving
from nlpbridge.solvers.strategy.batch.items import Items, joined
from nlpbridge.solvers.strategy.batch.solve_loop import solve_items
from nlpbridge.solvers.task.types import Outcome, Task

LONGEST_PAUSE = 64  # solves. After k failures in a row the loop is left out of the next 2^k, to waste little on them


class Single:
    """The memory for one problem's solves. It is kept among the task's workspaces."""

    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()
        self._pause = self._next_pause = 0

    @staticmethod
    def solve(task: Task) -> Outcome | None:
        """None if the attempts have to be made."""
        single = task.workspaces.pop(Single, None) or Single()
        outcome = None if single._pause else single._solve(task)
        if single._pause:
            single._pause -= 1
        elif outcome is None:
            single._pause, single._next_pause = single._next_pause, min(2 * single._next_pause + 1, LONGEST_PAUSE)
        else:
            single._next_pause = 0
        task.workspaces[Single] = single
        return outcome

    def _solve(self, task: Task) -> Outcome | None:
        # The first solve is left to the attempts, which analyse the matrices, and book the time of compiling.
        if not (InteriorWorkspace in task.workspaces and Newton in task.workspaces and suits_own_solver(task)):
            return None
        interior, newton = InteriorWorkspace.take(task), Newton.take(task.workspaces, task.evaluator, task.bounds)
        outcome = self._run(task, interior, newton) if newton.system.is_small else None
        task.workspaces[InteriorWorkspace], task.workspaces[Newton] = interior, newton
        return outcome

    def _run(self, task: Task, interior: InteriorWorkspace, newton: Newton) -> Outcome | None:
        settings, bounds, n = task.settings, task.bounds, task.x0.size
        key = interior, newton, task.is_warm, settings.tol, task.evaluator.is_quadratic()
        if key != self._key:
            self._allocate(task, interior, newton)
            self._key = key
        items, lane, words = self._answers.items, self._lane, self._lane.words
        lower, upper = items.lower.common, items.upper.common
        items.x0.common[:] = task.x0
        lower[:n] = bounds.lb
        upper[:n] = bounds.ub
        lower[n:] = bounds.cl
        upper[n:] = bounds.cu
        if task.is_warm:
            items.multipliers.common[:], items.bound_multipliers.common[:] = task.multipliers, task.bound_multipliers
        seconds = (
            LONGEST_WAIT
            if settings.max_time is None
            else min(LONGEST_WAIT, SHARE_OF_MAX_TIME * float(settings.max_time))
        )
        prepare(lane, task, seconds)
        with task.evaluator.native(True) as functions:
            if functions is None:
                return None
            lane.bind(functions)
            deadline = time.time_ns() + int(1e9 * seconds)
            words[: ln.PARAMS_JOB] = (0, 1, deadline)
            words[ln.IS_UNDER_WAY] = 0
            self._answers.found.is_solved[0] = False
            lane.grow(without_gil(solve_items)(lane.address, self._work.address))
        self._answers.take_log(lane, range(1))
        is_in_time = settings.max_time is None or time.time_ns() < deadline
        return self._answers.outcome(0) if self._answers.found.is_solved[0] and is_in_time else None

    def _allocate(self, task: Task, interior: InteriorWorkspace, newton: Newton) -> None:
        n, m = task.evaluator.n, task.evaluator.m
        params, lower, upper, x0, *multipliers = (joined([np.zeros(size)]) for size in (0, n + m, n + m, n, m, n))
        self._answers = Answers(Items(1, params, lower, upper, x0, task.is_warm, *multipliers), task.maximize, False)
        self._lane = ln.Lane(interior, newton, 0, task.evaluator.is_quadratic())
        self._work = Table(solving(task, self._answers, np.inf))
