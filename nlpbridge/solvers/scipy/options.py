"""The options that a SciPy method gets, and the tolerances that follow from them."""

from __future__ import annotations

import math
import numbers
from typing import Any

from nlpbridge.errors import SolverError, suggestion
from nlpbridge.solvers.scipy.methods import Method
from nlpbridge.solvers.settings import plain
from nlpbridge.solvers.types import Task, Tolerances

COUNTS = ("maxiter", "maxfev", "maxfun", "maxcor", "maxls", "maxCGit", "subproblem_maxiter")
NEVER_REACHED = 10**8
# How `minimize` asks for what SciPy takes elsewhere than in its options. The run reads them, and SciPy never sees them.
FOR_THE_RUN = {"trust-constr": ("keep_feasible", "on_state"), "COBYLA": ("keep_feasible",)}


def options_for(method: Method, task: Task) -> dict[str, Any]:
    """Our defaults under the user's options. Raises SolverError, naming the option, for a wrong one."""
    options: dict[str, Any] = dict(method.defaults)
    for name, _, default in method.tolerances:
        options[name] = default if task.settings.tol is None else float(task.settings.tol)
    if task.settings.max_iter is not None:
        # We count iterations ourselves, as some methods count only evaluations.
        options |= dict.fromkeys(method.limits, NEVER_REACHED)
    known, tolerances = method.options.split(), [name for name, _, _ in method.tolerances]
    for name, given in (task.settings.options or {}).items():
        value = plain(given)
        if name in FOR_THE_RUN.get(method.name, ()):
            continue
        if name not in known:
            raise SolverError(
                f"{method.name} has no option {name!r}.{suggestion(name, known)} It has: {', '.join(known)}."
            )
        if name in (*COUNTS, *tolerances, method.feasibility_option):
            if value is None:
                continue
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise SolverError(f"{method.name}'s option {name!r} must be a number, not {given!r}.")
        options[name] = int(min(value, NEVER_REACHED)) if name in COUNTS else value
    return options


def tolerances_for(method: Method, options: dict[str, Any]) -> Tolerances:
    """The verdict's tolerances, widened where the user has asked the method for less than our default."""
    tolerances = Tolerances().at_least(feasibility=10 * options.get(method.feasibility_option, 0.0))
    for name, bounded, default in method.tolerances:
        value = float(options[name])
        if value > default:
            # Near a minimum, the objective's decrease goes as the square of the gradient, and so of the step.
            error = 10 * (math.sqrt(value) if bounded == "decrease" else value)
            tolerances = tolerances.at_least(optimality=error, step=error if bounded == "step" else 0.0)
    return tolerances
