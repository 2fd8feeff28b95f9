"""What the table of solvers needs to know of the iteration: its options, its report, and what it cannot take."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

from nlpbridge.errors import HessianUnavailableError, SolverError, suggestion
from nlpbridge.jit.interpreted import has_source
from nlpbridge.nlp import Bounds
from nlpbridge.solvers.task.settings import NEVER_REACHED, plain
from nlpbridge.solvers.task.types import Task, Units

NAME = "nlpbridge"
OPTIONS = ("max_iter", "tol", "mu_init")


def why_missing() -> str | None:
    return None if has_source() else "it is compiled from nlpbridge's .py files, which are not installed."


def why_unfit(task: Task) -> str | None:
    """Only what is known without building the Hessian."""
    if task.settings.hessian == "limited-memory":
        return "needs the exact Hessian, and has no limited-memory approximation"
    return "cannot take a function that may need autograd" if task.needs_autograd else None


def suits_own_solver(task: Task) -> bool:
    """Whether it can take a task that names no solver. Options without a solver's name were written for another."""
    if task.settings.options or why_missing() or why_unfit(task):
        return False
    try:
        task.evaluator.hessianstructure()
    except HessianUnavailableError:
        return False
    return True


def checked_options(given: Mapping[str, Any] | None) -> dict[str, float]:
    """Raises SolverError, naming the option, for a wrong one."""
    options: dict[str, float] = {}
    for name, value in (given or {}).items():
        if name not in OPTIONS:
            raise SolverError(
                f"{NAME} has no option {name!r}.{suggestion(name, OPTIONS)} It has: {', '.join(OPTIONS)}."
            )
        is_real = isinstance(plain(value), numbers.Real) and not isinstance(plain(value), bool)
        number = float(value) if is_real else math.nan
        if name == "max_iter" and not (number >= 0 and number.is_integer()):
            raise SolverError(f"{NAME}'s option {name!r} must be a whole number, zero or more, not {value!r}.")
        if name != "max_iter" and not 0 < number < math.inf:
            raise SolverError(f"{NAME}'s option {name!r} must be a positive number, not {value!r}.")
        options[name] = min(number, NEVER_REACHED)
    return options


def restore_report(report: dict[str, Any], units: Units, bounds: Bounds) -> dict[str, Any]:
    return report | {"x": report["x"] * units.variables}
