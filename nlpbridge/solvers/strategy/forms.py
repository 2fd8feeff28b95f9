"""A problem with kinks has two forms: lifted, and as written. If the first one fails, the other may follow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import numpy as np

from nlpbridge.solvers.backends.table import SOLVERS
from nlpbridge.solvers.strategy.attempts import COSTLY_ENTRIES
from nlpbridge.solvers.task.lifted import Lifting
from nlpbridge.solvers.task.types import Iterate, Outcome, Status, Task

LOOSE = 1e-6  # of the Lagrangian's terms: the most that the lifted functions may exceed the written ones at a solution
ADRIFT = "A lifted kink drifted to where the function after it is flat, so the point may be no solution."
FINAL = (Status.SOLVED, Status.ACCEPTABLE, Status.DIVERGED, Status.STOPPED, Status.TIME_LIMIT)

Run = Callable[[str | None, Task], Outcome]


def takes_lifted(name: object) -> bool:
    """The default solver does, and any other that takes sparse constraints."""
    named = (each for each in SOLVERS.values() if each.name.lower() == str(name).lower())
    return name is None or any(each.constraints and each.derivatives and not each.dense for each in named)


def solve_with_kinks(name: str | None, task: Task, run: Run) -> Outcome:
    """`run` solves one form. A named solver that cannot take the lifted one gets the problem as written."""
    assert task.lift is not None
    lift, written, settings, started = task.lift, replace(task, lift=None), task.settings, perf_counter()
    may_switch = settings.may_switch_solver and not settings.options
    lifting = lift() if takes_lifted(name) or may_switch else None
    if lifting is None:
        return run(name, written)
    is_first = takes_lifted(name) and not (lifting.is_costly and _may_do_without_the_hessian(task))
    if is_first:
        lifting.evaluator.jacobianstructure()  # builds all of first order now, so that no callback's time includes it
    setup_seconds = perf_counter() - started
    if is_first:
        first = _run_lifted(name, written, lifting, run)
        is_proof = first.status is Status.INFEASIBLE and lifting.evaluator.linear_rows().all()
        rest = None if is_proof else _what_is_left(written, first, started)
        outcome = first if rest is None else _joined(first, run(name, rest), "with the kinks as written")
    else:
        first = run(name, replace(written, settings=replace(settings, may_switch_solver=False)))
        rest = _what_is_left(written, first, started)
        outcome = (
            first
            if rest is None
            else _joined(
                first, _run_lifted(name if takes_lifted(name) else None, rest, lifting, run), "with kinks lifted"
            )
        )
    outcome.timings["setup"].seconds += setup_seconds
    return outcome


def _may_do_without_the_hessian(task: Task) -> bool:
    """Then an iteration as written costs one gradient, and a lifted one a gradient for each piece."""
    chosen = {str(name).lower(): value for name, value in (task.settings.options or {}).items()}
    hessian = str(chosen.get("hessian_approximation", task.settings.hessian)).lower()
    return hessian == "limited-memory" or (hessian == "auto" and task.evaluator.n**2 >= 2 * COSTLY_ENTRIES)


def _run_lifted(name: str | None, written: Task, lifting: Lifting, run: Run) -> Outcome:
    found = run(name, lifting.task(written))
    outcome = lifting.layout.restore(found, written)
    if outcome.success and lifting.may_level_off:
        lifted = np.append(found.fun, found.constraints[: lifting.layout.m])
        true, weights = np.append(outcome.fun, outcome.constraints), np.append(1.0, np.abs(outcome.multipliers))
        if weights @ np.abs(lifted - true) > LOOSE * (weights @ (np.abs(lifted) + np.abs(true))):
            attempts = [*outcome.attempts[:-1], replace(outcome.attempts[-1], status=Status.FAILED)]
            return replace(outcome, status=Status.FAILED, message=ADRIFT, attempts=attempts)
    return outcome


def _what_is_left(task: Task, first: Outcome, started: float) -> Task | None:
    """The task for the other form, within what is left of the user's limits. None if the solve is over."""
    settings, callback = task.settings, task.callback
    max_iter = None if settings.max_iter is None else int(settings.max_iter) - first.nit
    max_time = None if settings.max_time is None else max(float(settings.max_time) - (perf_counter() - started), 0.0)
    is_limited = first.status is Status.ITERATION_LIMIT and (settings.options or max_iter is not None)
    if first.status in FINAL or is_limited or (max_iter is not None and max_iter <= 0):
        return None

    def counting_on(iterate: Iterate) -> object:
        if callback is None or (not iterate.iteration and _iterates(first)):
            return None
        return callback(replace(iterate, iteration=first.nit + iterate.iteration))

    settings = replace(settings, max_iter=max_iter, max_time=max_time)
    return replace(task, settings=settings, callback=callback and counting_on)


def _iterates(outcome: Outcome) -> int:
    """How many it has shown, the start included. One that ended before its start has only a stand-in in its history."""
    return outcome.nit + 1 if outcome.nit or not np.isnan(outcome.history["violation"]).all() else 0


def _joined(first: Outcome, second: Outcome, note: str) -> Outcome:
    """The better outcome, with the books of both."""
    is_lost = first.status is Status.EVALUATION_ERROR or (second.violation == 0 and first.violation > 0)
    chosen = second if is_lost or second.status in FINAL else first
    earlier, later, count = dict(first.history), dict(second.history), _iterates(first)
    later = later | {"seconds": later["seconds"] + sum(timing.seconds for timing in first.timings.values())}
    history = {
        name: np.append(
            earlier.get(name, np.full(count, np.nan))[:count], later.get(name, np.nan * later["fun"])[bool(count) :]
        )
        for name in earlier | later
    }
    for part, timing in second.timings.items():
        timing.seconds += first.timings[part].seconds
        timing.calls += first.timings[part].calls
    attempts = [*first.attempts, *(replace(each, note=f"{each.note}, {note}") for each in second.attempts)]
    return replace(chosen, nit=first.nit + second.nit, history=history, timings=second.timings, attempts=attempts)
