"""Checks on the settings that every solver shares."""

from __future__ import annotations

import difflib
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from nlpbridge.errors import HessianUnavailableError, SolverError, warn
from nlpbridge.solvers.types import Task

HESSIAN_CHOICES = ("auto", "exact", "limited-memory")


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a wrong one, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def plain(value: Any) -> Any:
    """A NumPy scalar or zero-dimensional array as the Python value it holds."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def check_settings(task: Task) -> None:
    """Raise SolverError, naming the argument, for a setting that no solver could use."""
    if task.hessian not in HESSIAN_CHOICES:
        hint = suggestion(task.hessian, HESSIAN_CHOICES)
        raise SolverError(f"hessian must be 'auto', 'exact' or 'limited-memory', not {task.hessian!r}.{hint}")
    if task.tol is not None and not 0 < _number(task.tol) < math.inf:
        raise SolverError(f"tol must be a positive number, not {task.tol!r}.")
    if task.max_iter is not None and not (_number(task.max_iter) >= 0 and _number(task.max_iter).is_integer()):
        raise SolverError(f"max_iter must be a whole number, zero or more, not {task.max_iter!r}.")
    if task.max_time is not None and not _number(task.max_time) >= 0:
        raise SolverError(f"max_time must be a number of seconds, zero or more, not {task.max_time!r}.")
    if task.callback is not None and not callable(task.callback):
        raise SolverError(f"callback must be a function of one argument, not {task.callback!r}.")
    if task.options is not None and not isinstance(task.options, Mapping):
        raise SolverError(f"options must be a dict from option names to values, not {task.options!r}.")


def _number(value: object) -> float:
    """The value as a float; NaN, which fails every comparison, if it is not a real number."""
    value = plain(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def has_exact_hessian(task: Task, instead: str) -> bool:
    """Whether to use the exact Hessian. Under "auto", doing without it is announced."""
    if task.hessian == "limited-memory":
        return False
    try:
        task.evaluator.hessianstructure()
    except HessianUnavailableError as error:
        if task.hessian == "exact":
            raise
        announce_approximation(error, instead)
        return False
    return True


def announce_approximation(reason: HessianUnavailableError, instead: str) -> None:
    """Warn that "auto" does without the exact Hessian."""
    warn(f"Using {instead} instead of the exact Hessian; hessian='limited-memory' does so without a warning. {reason}")
