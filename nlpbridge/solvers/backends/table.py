"""The table of solvers. A solver is one folder, and one entry here."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from nlpbridge.nlp import NO_LIMIT, Bounds
from nlpbridge.solvers.backends.interior import entry as interior
from nlpbridge.solvers.backends.interior.driver import solve_with_interior
from nlpbridge.solvers.backends.ipopt import retries
from nlpbridge.solvers.backends.ipopt.driver import solve_with_ipopt
from nlpbridge.solvers.backends.ipopt.library import why_ipopt_is_missing
from nlpbridge.solvers.backends.ipopt.options import checked_options
from nlpbridge.solvers.backends.least_squares import methods as least_squares
from nlpbridge.solvers.backends.scipy.methods import METHODS, Method
from nlpbridge.solvers.backends.scipy.options import options_for
from nlpbridge.solvers.backends.scipy.units import OPTIONS_WITH_UNITS, restore_report
from nlpbridge.solvers.backends.uno import entry as uno
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.task.types import Claim, Task, Units

LARGEST_DENSE_ARRAY = 10**8


@dataclass(frozen=True, kw_only=True)
class Solver:
    """A solver's name, what it can take, and how to run it."""

    name: str
    run: Callable[[Monitor], Claim]
    why_missing: Callable[[], str | None] = lambda: None  # and how to get it
    check: Callable[[Task], object] = lambda task: None  # refuses wrong options, before anything is evaluated
    restore_report: Callable[[Any, Units, Bounds], Any]  # from the units of a scaled problem with these bounds
    empty_report: Callable[..., Any] = dict  # for a solve that ends before the solver begins
    # After a failure: a note and options for another attempt.
    remedy: Callable[[Task, Claim], tuple[str, dict[str, Any]] | None] = lambda task, claim: None
    options_with_units: frozenset[str] = frozenset()  # in lower case
    limit_options: frozenset[str] = frozenset()  # those that end a long run
    derivatives: bool = True
    # Whether it copes by itself with fixed variables, and with a start that has no value.
    checks_its_start: bool = False
    bounds: bool = True
    constraints: bool = True
    dense: bool = False  # whether it keeps an n × n array
    other_objection: Callable[[Task], str | None] = lambda task: None  # in the form of `why_unfit`

    def why_unfit(self, task: Task) -> str | None:
        """Why this solver cannot take the task, as the rest of a sentence that begins with its name."""
        bounds, n = task.bounds, task.evaluator.n
        if objection := self.other_objection(task):
            return objection
        if self.bounds and self.constraints and not self.dense:
            return None
        m = np.count_nonzero((bounds.cl > -NO_LIMIT) | (bounds.cu < NO_LIMIT))
        if m and not self.constraints:
            return "would ignore the problem's constraints"
        if not self.bounds and np.any((bounds.lb > -NO_LIMIT) | (bounds.ub < NO_LIMIT)):
            return "would ignore the problem's bounds"
        if self.dense and n * (n + m) > LARGEST_DENSE_ARRAY:
            return f"keeps dense matrices, which would take over {8e-9 * n * (n + m):.1f} GB each"
        return None


def _scipys_report(**fields: Any) -> Any:
    from scipy.optimize import OptimizeResult

    return OptimizeResult(**fields)


def _solve_with_scipy(method: Method, monitor: Monitor) -> Claim:
    from nlpbridge.solvers.backends.scipy.driver import solve_with_scipy  # scipy.optimize is slow to load

    return solve_with_scipy(method, monitor)


def _from_scipy(method: Method) -> Solver:
    return Solver(
        name=method.name,
        run=partial(_solve_with_scipy, method),
        check=partial(options_for, method),
        restore_report=restore_report,
        options_with_units=OPTIONS_WITH_UNITS,
        limit_options=frozenset(method.limits),
        derivatives=method.gradient,
        empty_report=_scipys_report,
        bounds=method.bounds,
        constraints=method.constraints,
        dense=method.dense,
    )


def _solve_least_squares(method: str, monitor: Monitor) -> Claim:
    from nlpbridge.solvers.backends.least_squares.driver import solve_least_squares

    return solve_least_squares(method, monitor)


def _for_least_squares(method: str) -> Solver:
    return Solver(
        name=method,
        run=partial(_solve_least_squares, method),
        check=partial(least_squares.options_for, method),
        restore_report=least_squares.restore_report,
        options_with_units=least_squares.OPTIONS_WITH_UNITS,
        limit_options=frozenset({"max_nfev"}),
        empty_report=_scipys_report,
        bounds=method != "lm",
        constraints=False,
        other_objection=partial(least_squares.why_unfit, method),
    )


def _from_uno(name: str, preset: str, dense: bool) -> Solver:
    return Solver(
        name=name,
        run=partial(uno.solve, preset),
        why_missing=uno.why_missing,
        check=uno.check,
        restore_report=uno.restore_report,
        options_with_units=uno.OPTIONS_WITH_UNITS,
        limit_options=frozenset({"max_iterations"}),
        dense=dense,
    )


SOLVERS = {
    solver.name: solver
    for solver in (
        Solver(
            name="ipopt",
            run=solve_with_ipopt,
            why_missing=why_ipopt_is_missing,
            check=lambda task: checked_options(task.settings.options or {}),
            restore_report=retries.restore_report,
            remedy=retries.remedy,
            checks_its_start=True,
            options_with_units=retries.OPTIONS_WITH_UNITS,
            limit_options=frozenset({"max_iter", "option_file_name"}),
        ),
        Solver(
            name=interior.NAME,
            run=solve_with_interior,
            why_missing=interior.why_missing,
            check=lambda task: interior.checked_options(task.settings.options),
            restore_report=interior.restore_report,
            checks_its_start=True,
            limit_options=frozenset({"max_iter"}),
            other_objection=interior.why_unfit,
        ),
        _from_uno("uno", preset="ipopt", dense=False),
        _from_uno("uno-sqp", preset="filtersqp", dense=True),
        *map(_from_scipy, METHODS),
        *map(_for_least_squares, least_squares.METHODS),
    )
}
