"""Whether the native loop can take a batch, and running it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from nlpbridge.errors import HessianUnavailableError
from nlpbridge.solvers.backends.interior import iteration
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.driver import LONGEST_WAIT, tolerance_of, tolerances_for
from nlpbridge.solvers.backends.interior.entry import NAME, suits_own_solver
from nlpbridge.solvers.backends.interior.workspace import addresses
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.crew import Crew
from nlpbridge.solvers.strategy.batch.lane import Lane
from nlpbridge.solvers.strategy.batch.solve_loop import Solving, solve_items
from nlpbridge.solvers.task.settings import Settings
from nlpbridge.solvers.task.types import Task
from nlpbridge.solvers.verdict.two_sided import tightest_violation

SHARE_OF_MAX_TIME = 0.05  # that the loop may spend on an item, since one that it leaves is solved from the start again


def allows_loop(solver: object, settings: Settings) -> bool:
    """Whether these arguments ask for no more than a silent run of our own iteration."""
    is_ours = solver is None or (isinstance(solver, str) and solver.lower() == NAME)
    return is_ours and settings.hessian in ("auto", "exact") and not (settings.options or settings.verbose)


def can_loop(task: Task, param_count: int) -> bool:
    """Whether the task's functions are native, and can be given other params natively."""
    if task.scales.are_given or not suits_own_solver(task):
        return False
    try:
        with task.evaluator.native(True) as functions:
            return functions is not None and bool(functions.params_job) and functions.param_count == param_count
    except HessianUnavailableError:
        return False


def solve_batch(
    task: Task, answers: Answers, threads: int, may_start_densely: bool, keeps_factors: bool
) -> Iterator[list[range]]:
    """Fill `answers`, and yield the items that have been dealt with, solved or not. `task` is any one item's."""
    settings, items = task.settings, answers.items
    most_seconds = math.inf if settings.max_time is None else SHARE_OF_MAX_TIME * float(settings.max_time)

    def begin(lane: Lane) -> None:
        prepare(lane, task, most_seconds)
        if may_start_densely and settings.max_iter is None and not items.is_warm:  # `max_iter` would miss its steps
            lane.allow_dense_starts()

    if keeps_factors:
        newton = task.workspaces[Newton] = Newton.take(task.workspaces, task.evaluator, task.bounds)
        answers.make_room_for_factors(newton.system.tree)
    work = solving(task, answers, most_seconds)
    return Crew(task, solve_items, work, items.total, items.params.size, threads, begin, answers.take_log).rounds()


def prepare(lane: Lane, task: Task, most_seconds: float) -> None:
    settings, words, numbers = task.settings, lane.interior.state.words, lane.interior.state.numbers
    words[at.IS_FIT] = task.residuals is not None
    words[at.MAX_ITER] = at.BUDGET if settings.max_iter is None else min(settings.max_iter, at.BUDGET)
    words[at.PAUSE_EVERY] = lane.interior.most_waiting
    numbers[at.TOLERANCE], numbers[at.FIRST_BARRIER] = tolerance_of(settings), 0.0
    numbers[at.PATIENCE] = min(LONGEST_WAIT, most_seconds)


def solving(task: Task, answers: Answers, most_seconds: float) -> Solving:
    most_violation = tightest_violation(task, tolerances_for(tolerance_of(task.settings)))
    routines = addresses()[iteration.begin], addresses()[iteration.advance]
    return Solving(answers.items, answers.found, most_seconds, most_violation, *routines)
