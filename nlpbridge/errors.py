"""What nlpbridge raises and warns, and the phrases that messages share."""

from __future__ import annotations

import difflib
import os
import warnings
from collections.abc import Iterable
from inspect import currentframe
from typing import NamedTuple

# As frames name it, which in a frozen application is not where `__file__` says.
PACKAGE_FOLDER = os.path.dirname((lambda: None).__code__.co_filename) + os.sep
_GO_BETWEENS = ("functools", "contextlib")  # through which the package calls itself


class ModelError(ValueError):
    """The problem as written cannot be solved correctly; the message gives the cause and the fix."""


class SolverError(RuntimeError):
    """A solver is missing, or unfit for the problem or an option."""


class PerformanceWarning(UserWarning):
    """A slower route was taken; the message says why, and how to avoid it."""


class HessianUnavailableError(ModelError):
    """The exact Hessian does not exist or would not fit, though first derivatives do."""


class Line(NamedTuple):
    """A place in the user's code."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


UNKNOWN_LINE = Line("<unknown>", 0)


def warn(message: str, category: type[Warning] = PerformanceWarning) -> None:
    """Warn, blaming the nearest caller outside this package."""
    frame, level = currentframe(), 1
    while frame is not None and (
        frame.f_code.co_filename.startswith(PACKAGE_FOLDER) or frame.f_globals.get("__name__") in _GO_BETWEENS
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a wrong one, or nothing if none is near."""
    wrong, by_lower_case = str(name).lower(), {choice.lower(): choice for choice in known}
    unqualified = [choice for choice in by_lower_case if choice.endswith(f".{wrong}")]
    nearest = unqualified or difflib.get_close_matches(wrong, by_lower_case, n=1, cutoff=0.5)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def counted(count: int, noun: str) -> str:
    """Such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
