"""The options that a SciPy method gets, and the tolerances that follow from them."""

from __future__ import annotations

import math
from typing import Any

from nlpbridge.solvers.backends.scipy.methods import Method
from nlpbridge.solvers.task.settings import NEVER_REACHED, scipy_options
from nlpbridge.solvers.task.types import Task, Tolerances

COUNTS = ("maxiter", "maxfev", "maxfun", "maxcor", "maxls", "maxCGit", "subproblem_maxiter")


def options_for(method: Method, task: Task) -> dict[str, Any]:
    """Our defaults under the user's options. Raises SolverError, naming the option, for a wrong one."""
    options: dict[str, Any] = dict(method.defaults)
    for name, _, default in method.tolerances:
        options[name] = default if task.settings.tol is None else float(task.settings.tol)
    if task.settings.max_iter is not None:
        # We count iterations ourselves, as some methods count only evaluations.
        options |= dict.fromkeys(method.limits, NEVER_REACHED)
    reals = [method.feasibility_option, *(name for name, _, _ in method.tolerances)]
    given = scipy_options(method.name, task.settings.options, method.options.split(), reals, COUNTS)
    return options | {
        name: value for name, value in given.items() if value is not None or name not in (*reals, *COUNTS)
    }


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
