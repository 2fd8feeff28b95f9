"""Choosing a solver, running it, and judging what it returns."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from nlpbridge.errors import SolverError, suggestion, warn
from nlpbridge.solvers.backends.interior.entry import suits_own_solver
from nlpbridge.solvers.backends.ipopt import library as ipopt_library
from nlpbridge.solvers.backends.least_squares.methods import defeats_lsmr, wastes_an_svd
from nlpbridge.solvers.backends.scipy.methods import BY_NAME
from nlpbridge.solvers.backends.table import SOLVERS, Solver
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.strategy.attempts import LARGEST_FOR_SLSQP, Attempts
from nlpbridge.solvers.strategy.batch.driver import allows_loop
from nlpbridge.solvers.strategy.batch.single import Single
from nlpbridge.solvers.strategy.forms import solve_with_kinks
from nlpbridge.solvers.task.types import Outcome, Task


def solve(name: str | None, task: Task) -> Outcome:
    """Solve with the solver of that name, in any letter case. docs/defaults-and-limits.md says what None chooses."""
    if task.lift is not None:
        return solve_with_kinks(name, task, solve)
    if task.settings.hessian == "gauss-newton" and task.residuals is None:
        raise SolverError("hessian='gauss-newton' needs residuals, which only a LeastSquares problem has.")

    def usual() -> Solver:
        solver = _fit_for(task, choose_solver(name, task))
        solver.check(task)
        return solver

    is_ours_first = name is None and (task.is_repeated or _is_quickest_alone(task))
    is_plain = allows_loop(name, task.settings) and task.callback is None and not task.scales.are_given
    # The loop logs no points, which a lifted solve needs for its history.
    if is_plain and task.written is None and (is_ours_first or name) and (outcome := Single.solve(task)):
        return outcome
    monitor = Monitor(task, name or "")
    lead = SOLVERS["nlpbridge"] if is_ours_first and suits_own_solver(task) else None
    try:
        return Attempts(monitor, lead, usual, name is None or task.settings.may_switch_solver).run()
    except BaseException as error:
        if task.on_interrupt is not None and monitor.iterates:
            task.on_interrupt(monitor.interrupted(error))
        raise


def _is_quickest_alone(task: Task) -> bool:
    """Whether ours should go first even in a single cold solve."""
    if task.residuals is not None and wastes_an_svd(task):
        return True
    if SOLVERS["ipopt"].why_missing() is None or _suits_trf(task):
        return False
    if (faults := ipopt_library.search().faults) and suits_own_solver(task):
        warn(f"IPOPT cannot run, so our own iteration goes first. {' '.join(faults)}")
    return True


def scipy_arguments(method: str, task: Task) -> dict[str, Any]:
    """Keyword arguments for `scipy.optimize.minimize`, with exactly the derivatives that the method can use."""
    from nlpbridge.solvers.backends.scipy.arguments import Arguments

    solver = _fit_for(task, _named(method, BY_NAME))
    return Arguments(BY_NAME[solver.name], task, task.evaluator).keywords


def choose_solver(name: str | None, task: Task) -> Solver:
    """The named solver, or the default. Raises SolverError for one that is unknown or not installed."""
    if name is None and _suits_trf(task):
        return SOLVERS["trf"]
    solver = _named("ipopt" if name is None else name, SOLVERS)
    reason = solver.why_missing()
    if reason is None:
        return solver
    if name is not None:
        raise SolverError(f"{solver.name} cannot run: {reason}")
    faults, why_no_uno = ipopt_library.search().faults, SOLVERS["uno"].why_missing()
    # Options without a solver's name were written for IPOPT or for SciPy.
    if why_no_uno is None and not task.settings.options:
        if faults:
            warn(f"IPOPT cannot run, so Uno solves this problem. {' '.join(faults)}")
        return SOLVERS["uno"]
    stand_in = _stand_in(task)
    cause = "IPOPT cannot run" if faults else "IPOPT is not installed"
    advice = filter(None, [*faults, ipopt_library.HOW_TO_INSTALL, why_no_uno])
    warn(f"{cause}, so SciPy's {stand_in} solves this problem. {' '.join(advice)}")
    return SOLVERS[stand_in]


def _suits_trf(task: Task) -> bool:
    """Any fit without constraints does, unless it needs a sparse factorisation and IPOPT or Uno can make one."""
    if task.residuals is None or SOLVERS["trf"].why_unfit(task):
        return False
    if task.settings.options or not defeats_lsmr(task):
        return True
    return all(SOLVERS[name].why_missing() for name in ("ipopt", "uno"))


def _stand_in(task: Task) -> str:
    if not (np.isfinite(task.bounds.cl).any() or np.isfinite(task.bounds.cu).any()):
        return "L-BFGS-B"
    return "SLSQP" if task.evaluator.n + task.evaluator.m <= LARGEST_FOR_SLSQP else "trust-constr"


def _named(name: object, known: Collection[str]) -> Solver:
    for spelling in known:
        if isinstance(name, str) and name.lower() == spelling.lower():
            return SOLVERS[spelling]
    raise SolverError(f"Unknown solver {name!r}.{suggestion(name, known)} The choices are: {', '.join(known)}.")


def _fit_for(task: Task, solver: Solver) -> Solver:
    reason = solver.why_unfit(task)
    if reason is None:
        return solver
    fit = [other.name for other in SOLVERS.values() if other.why_unfit(task) is None]
    raise SolverError(f"{solver.name} {reason}. Use one of: {', '.join(fit)}.")
