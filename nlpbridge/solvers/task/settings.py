"""The settings that every solver shares."""

from __future__ import annotations

import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nlpbridge.errors import HessianUnavailableError, SolverError, suggestion, warn
from nlpbridge.nlp import Evaluator

NEVER_REACHED = 10**8  # a limit on iterations or evaluations
HESSIAN_CHOICES = ("auto", "exact", "limited-memory", "gauss-newton")


def plain(value: Any) -> Any:
    """A NumPy scalar or zero-dimensional array as the Python value it holds."""
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """How to solve. Raises SolverError, naming the argument, for a setting that no solver could use."""

    hessian: str = "auto"
    tol: float | None = None
    max_iter: int | None = None
    max_time: float | None = None
    verbose: bool = False
    options: Mapping[str, Any] | None = None  # the solver's own
    may_switch_solver: bool = False  # later attempts may use another, as they do when none is named

    def __post_init__(self) -> None:
        if not isinstance(self.hessian, str) or self.hessian not in HESSIAN_CHOICES:
            hint = suggestion(self.hessian, HESSIAN_CHOICES)
            raise SolverError(
                f"hessian must be 'auto', 'exact', 'limited-memory' or 'gauss-newton', not {self.hessian!r}.{hint}"
            )
        if self.tol is not None and not 0 < _number(self.tol) < math.inf:
            raise SolverError(f"tol must be a positive number, not {self.tol!r}.")
        if self.max_iter is not None and not (_number(self.max_iter) >= 0 and _number(self.max_iter).is_integer()):
            raise SolverError(f"max_iter must be a whole number, zero or more, not {self.max_iter!r}.")
        if self.max_time is not None and not _number(self.max_time) >= 0:
            raise SolverError(f"max_time must be a number of seconds, zero or more, not {self.max_time!r}.")
        if self.options is not None and not isinstance(self.options, Mapping):
            raise SolverError(f"options must be a dict from option names to values, not {self.options!r}.")


def _number(value: object) -> float:
    """The value as a float; NaN, which fails every comparison, if it is not a real number."""
    value = plain(value)
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan


def scipy_options(
    solver: str,
    given: Mapping[str, Any] | None,
    known: Collection[str],
    reals: Collection[str],
    counts: Collection[str],
) -> dict[str, Any]:
    """The user's options, as plain values. Raises SolverError, naming the option, for a wrong one."""
    options = {name: plain(value) for name, value in (given or {}).items()}
    for name, value in options.items():
        if name not in known:
            raise SolverError(f"{solver} has no option {name!r}.{suggestion(name, known)} It has: {', '.join(known)}.")
        if value is not None and (name in reals or name in counts):
            if not isinstance(value, numbers.Real) or math.isnan(value):
                raise SolverError(f"{solver}'s option {name!r} must be a number, not {value!r}.")
            options[name] = int(min(float(value), NEVER_REACHED)) if name in counts else value
    return options


def has_exact_hessian(evaluator: Evaluator, hessian: str, instead: str) -> bool:
    """Whether to use the exact Hessian. Under "auto", doing without it is announced."""
    if hessian == "limited-memory":
        return False
    try:
        evaluator.hessianstructure()
    except HessianUnavailableError as error:
        if hessian == "exact":
            raise
        announce_approximation(error, instead)
        return False
    return True


def announce_approximation(reason: HessianUnavailableError, instead: str) -> None:
    """Warn that "auto" does without the exact Hessian."""
    warn(f"Using {instead} instead of the exact Hessian; hessian='limited-memory' does so without a warning. {reason}")
