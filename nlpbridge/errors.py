"""What nlpbridge raises and warns."""

from __future__ import annotations

import os
import warnings
from inspect import currentframe

PACKAGE_FOLDER = os.path.dirname(__file__) + os.sep


class ModelError(ValueError):
    """The problem as written cannot be solved correctly; the message gives the cause and the fix."""


class SolverError(RuntimeError):
    """A solver is missing, or unfit for the problem or an option."""


class PerformanceWarning(UserWarning):
    """A slower route was taken; the message says why, and how to avoid it."""


class HessianUnavailableError(ModelError):
    """The exact Hessian does not exist or would not fit, though first derivatives do."""


def warn(message: str, category: type[Warning] = PerformanceWarning) -> None:
    """Warn, blaming the nearest caller outside this package."""
    frame, level = currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
