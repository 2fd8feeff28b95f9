"""The options that Uno gets; docs/defaults-and-limits.md gives the reasons. Uno itself checks the user's."""

from __future__ import annotations

import ctypes
import math
import os
from collections.abc import Mapping
from typing import Any

import unopy

from nlpbridge.errors import SolverError, suggestion
from nlpbridge.solvers.task.settings import plain
from nlpbridge.solvers.task.types import Task

Value = bool | int | float | str

LARGEST_INTEGER = 2**31 - 1
ALWAYS: dict[str, Value] = {
    "logger": "SILENT",
    "bound_relaxation_factor": 1e-10,
    "max_iterations": 3000,
    "primal_tolerance": 1e-8,
    "dual_tolerance": 1e-8,
}
WARM_START: dict[str, Value] = {
    "barrier_initial_parameter": 1e-6,
    "barrier_push_variable_to_interior_k1": 1e-9,
    "barrier_push_variable_to_interior_k2": 1e-9,
}


def default_options(task: Task, preset: str, exact_hessian: bool) -> dict[str, Value]:
    """The options that follow from the task."""
    options, settings = {"preset": preset} | ALWAYS, task.settings
    if settings.tol is not None:
        options["primal_tolerance"] = options["dual_tolerance"] = float(settings.tol)
    if settings.max_iter is not None:
        options["max_iterations"] = min(int(settings.max_iter), LARGEST_INTEGER)
    if task.is_warm:
        options |= WARM_START
    if not exact_hessian:
        options["hessian_model"] = "LBFGS"
    return options


def checked_options(options: Mapping[str, Any]) -> dict[str, Value]:
    """The options as Uno takes them. Raises SolverError, naming the option, for one that it does not."""
    return {name: _checked(name, value) for name, value in options.items()}


def _checked(name: str, given: Any) -> Value:
    value, probe = plain(given), unopy.UnoSolver()
    takes = [sample for sample in (False, 0, 0.0, "") if _takes(probe, name, sample)]
    if not takes:
        raise SolverError(f"Uno has no option {name!r}.{suggestion(name, _names())}")
    kind = type(takes[0])
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value)
    if kind is bool and isinstance(value, bool):
        return value
    if kind is int and is_number and 0 <= value <= LARGEST_INTEGER and value == int(value):
        return int(value)
    if kind is float and is_number:
        return float(value)
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    wanted = {bool: "True or False", int: "a whole number, zero or more", float: "a number", str: "a string"}[kind]
    raise SolverError(f"Uno's option {name!r} must be {wanted}, not {given!r}.")


def _takes(probe: Any, name: str, value: Value) -> bool:
    try:
        probe.set_option(name, value)
    except (KeyError, TypeError):
        return False
    return True


def _names() -> list[str]:
    """Every option's name. Only Uno's C interface lists them, and not every platform shows that."""
    library = ctypes.PyDLL(unopy.unopy.__file__)
    if not hasattr(library, "uno_options_begin_iterator"):
        return []
    library.uno_options_begin_iterator.restype = ctypes.c_void_p
    library.uno_options_iterator_name.restype = ctypes.c_char_p
    names, position = [], ctypes.c_void_p(library.uno_options_begin_iterator())
    while position.value:
        names.append(library.uno_options_iterator_name(position).decode())
        library.uno_options_next_iterator(ctypes.byref(position))
    return names
