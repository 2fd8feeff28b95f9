"""Choosing a solver, running it, and judging what it returns."""

from __future__ import annotations

from typing import Any

import numpy as np

from nlpbridge.errors import SolverError, warn
from nlpbridge.solvers.ipopt.driver import solve_with_ipopt
from nlpbridge.solvers.kkt_check import judge
from nlpbridge.solvers.monitor import Monitor
from nlpbridge.solvers.scipy.methods import BY_NAME, METHODS
from nlpbridge.solvers.settings import check_settings, suggestion
from nlpbridge.solvers.types import Outcome, Task

SOLVERS = ("ipopt", *(method.name for method in METHODS))
LARGEST_FOR_SLSQP = 500
HOW_TO_GET_IPOPT = (
    "To get IPOPT, run `conda install -c conda-forge cyipopt`, "
    "or `pip install cyipopt` where the system has IPOPT "
    "(on Debian: coinor-libipopt-dev, liblapack-dev and pkg-config)."
)


def solve(solver: str | None, task: Task) -> Outcome:
    """Solve with "ipopt" or a SciPy method, in any letter case. None is IPOPT, or SciPy where that is missing."""
    check_settings(task)
    monitor = Monitor(task, choose_solver(solver, task))
    try:
        if monitor.solver == "ipopt":
            ending = solve_with_ipopt(monitor)
        else:
            from nlpbridge.solvers.scipy.driver import solve_with_scipy

            ending = solve_with_scipy(BY_NAME[monitor.solver.lower()], monitor)
        return judge(monitor, ending)
    except BaseException as error:
        if task.on_interrupt is not None and monitor.recorded:
            task.on_interrupt(monitor.interrupted(error))
        raise


def scipy_arguments(method: str, task: Task) -> dict[str, Any]:
    """Keyword arguments for `scipy.optimize.minimize`, with exactly the derivatives that the method can use."""
    from nlpbridge.solvers.scipy.arguments import Arguments

    chosen = BY_NAME[_spelling(method, SOLVERS[1:]).lower()]
    return Arguments(chosen, task, task.evaluator).keywords


def choose_solver(solver: str | None, task: Task) -> str:
    """The solver's name in its usual spelling."""
    name = "ipopt" if solver is None else _spelling(solver, SOLVERS)
    if name != "ipopt":
        return name
    try:
        import cyipopt  # noqa: F401
    except ImportError as error:
        if solver is not None:
            raise SolverError(f"IPOPT needs cyipopt, which cannot be imported ({error}). {HOW_TO_GET_IPOPT}") from error
        name = _stand_in(task)
        warn(f"cyipopt is missing, so SciPy's {name} solves this problem. {HOW_TO_GET_IPOPT}")
    return name


def _stand_in(task: Task) -> str:
    if not (np.isfinite(task.cl).any() or np.isfinite(task.cu).any()):
        return "L-BFGS-B"
    return "SLSQP" if task.evaluator.n + task.evaluator.m <= LARGEST_FOR_SLSQP else "trust-constr"


def _spelling(solver: object, known: tuple[str, ...]) -> str:
    for name in known:
        if isinstance(solver, str) and solver.lower() == name.lower():
            return name
    raise SolverError(f"Unknown solver {solver!r}.{suggestion(solver, known)} The choices are: {', '.join(known)}.")
