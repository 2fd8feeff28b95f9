"""The user's IPOPT options, checked by the installed IPOPT itself and given the exact types it wants."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import re
import tempfile
from collections.abc import Mapping
from typing import Any

from nlpbridge.errors import SolverError, suggestion
from nlpbridge.process import uninterrupted
from nlpbridge.solvers.backends.ipopt import library as ipopt_library
from nlpbridge.solvers.backends.ipopt.linear_solver import OURS
from nlpbridge.solvers.backends.ipopt.request import Value
from nlpbridge.solvers.task.settings import plain

QUIET: dict[str, Value] = {"print_level": 0, "sb": "yes", "option_file_name": ""}
LARGEST_INTEGER = 2**31 - 1


def checked_options(options: Mapping[str, Any]) -> dict[str, Value]:
    """The options as IPOPT takes them. Raises SolverError, naming the option, for one that it does not."""
    checked: dict[str, Value] = {}
    for name, value in options.items():
        if (str(name).lower(), str(value).lower()) == ("linear_solver", OURS):
            checked["linear_solver"] = OURS
            continue
        accepted = [form for form in _forms(plain(value)) if isinstance(name, str) and has_option(name, form)]
        if not accepted:
            raise SolverError(_complaint(name, value))
        checked[name.lower()] = accepted[0]
    return checked


def has_option(name: str, value: Value) -> bool:
    """Whether the installed IPOPT takes this option."""
    return bool(_probe().takes(name, value))


@functools.cache
def default_linear_solver() -> str:
    """The one that the installed IPOPT uses by itself."""
    # It prefers HSL's only if it was built with them, and then it also has a name for each.
    default = re.search(r'\("(\w+)"\)', _manual().get("linear_solver", ""))
    return default[1] if default else "mumps"


def _forms(value: object) -> list[Value]:
    """What the value could stand for; only IPOPT knows each option's type."""
    if isinstance(value, bool):
        return ["yes" if value else "no"]
    if isinstance(value, str | bytes | os.PathLike):
        return [os.fsdecode(value)]
    if not isinstance(value, int | float) or math.isnan(value):
        return []
    if abs(value) <= LARGEST_INTEGER and value == int(value):
        return [float(value), int(value)]
    return [float(value)]


class _TrivialProblem:
    """A trivial problem to try options on. IPOPT prints its refusals until a solve has put `print_level` into force."""

    def __init__(self, library: ctypes.PyDLL, options: dict[str, Value]) -> None:
        # A solve reads its options first, so it may as well fail at its first evaluation.
        self._library, self._fail = library, ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
        lower, upper, x = ((ctypes.c_double * 1)(value) for value in (-1.0, 1.0, 0.0))
        self._problem = library.CreateIpoptProblem(1, lower, upper, 0, None, None, 0, 0, 0, *[self._fail] * 5)
        for name, value in options.items():
            self.takes(name, value)
        uninterrupted(library.IpoptSolve, self._problem, x, *[None] * 6)

    def takes(self, name: str, value: Value) -> bool:
        return ipopt_library.add_option(self._library, self._problem, name, value)

    def close(self) -> None:
        self._library.FreeIpoptProblem(self._problem)


def _solved_problem(**options: Value) -> Any:
    library = ipopt_library.load()
    if library is not None:
        return _TrivialProblem(library, QUIET | options)
    from nlpbridge.solvers.backends.ipopt import cyipopt_route

    return cyipopt_route.TrivialCyipoptProblem(QUIET | options)


@functools.cache
def _probe() -> Any:
    return _solved_problem()


@functools.cache
def _manual() -> dict[str, str]:
    """IPOPT's own description of each of its options."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "options.txt")
        advanced = {"print_advanced_options": "yes"} if has_option("print_advanced_options", "yes") else {}
        _solved_problem(output_file=path, file_print_level=5, print_options_documentation="yes", **advanced).close()
        with open(path, encoding="utf-8", errors="replace") as file:
            entries = re.finditer(r"^([a-z]\w+) +\S.*\n(?: +\S.*\n)+", file.read(), re.MULTILINE)
    return {entry[1]: entry[0].rstrip() for entry in entries}


def _complaint(name: object, value: object) -> str:
    manual = _manual()
    if name in manual:
        return f"IPOPT's option {name!r} cannot be {value!r}. IPOPT describes it so:\n{manual[str(name)]}"
    return f"This IPOPT has no option {name!r}.{suggestion(name, manual)}"
