"""Finding IPOPT's library, and its C interface."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import os
import sys
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from nlpbridge.errors import warn
from nlpbridge.solvers.backends.ipopt.request import Value

PATH_VARIABLE = "NLPBRIDGE_IPOPT"
HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
HOW_TO_INSTALL = (
    "IPOPT comes with `apt install coinor-libipopt1v5`, `brew install ipopt` or `conda install -c conda-forge cyipopt`."
)

# IPOPT's Bool is an int before 3.14 and a bool since. Reading it as a bool suits both.
_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "CreateIpoptProblem": (c_void_p, [c_int, c_void_p, c_void_p] * 2 + [c_int] * 3 + [c_void_p] * 5),
    "FreeIpoptProblem": (None, [c_void_p]),
    "AddIpoptStrOption": (c_bool, [c_void_p, c_char_p, c_char_p]),
    "AddIpoptNumOption": (c_bool, [c_void_p, c_char_p, c_double]),
    "AddIpoptIntOption": (c_bool, [c_void_p, c_char_p, c_int]),
    "SetIntermediateCallback": (c_bool, [c_void_p, c_void_p]),
    "IpoptSolve": (c_int, [c_void_p] * 8),
}
# Ipopt::Ma27TSolverInterface::SetFunctions, from IPOPT 3.14 on. The name spells out that indices are 32-bit and
# numbers are doubles, so a build with other types has no such symbol.
_SET_MA27_FUNCTIONS = (
    "_ZN5Ipopt20Ma27TSolverInterface12SetFunctionsEPFvPiS1_PKiS3_S1_S1_S1_S1_S1_S1_S1_PdS1_S4_E"
    "PFvS1_S1_S3_S3_S4_S1_S1_S1_S1_S1_S1_S1_S1_S4_S1_EPFvS1_S4_S1_S1_S1_S4_S1_S4_S1_S1_S1_S1_EPFvS1_S4_E"
)
# The C interface looks the same whatever types IPOPT was built with, but the C++ name of Ipopt::IpBlasDot tells them.
# Before 3.14 there was no choice of types.
_DOT_PRODUCT = "_ZN5Ipopt9IpBlasDotE{index}PK{number}{index}S1_{index}"
_OTHER_TYPES = {
    ("l", "d"): "64-bit indices",
    ("x", "d"): "64-bit indices",
    ("i", "f"): "single precision",
    ("l", "f"): "64-bit indices and single precision",
    ("x", "f"): "64-bit indices and single precision",
}


class Search(NamedTuple):
    """How the search for IPOPT ended."""

    library: ctypes.PyDLL | None = None
    only_by_cyipopt: bool = False  # cyipopt works, but the platform hides the library behind it, as Windows does
    faults: tuple[str, ...] = ()  # if none was found: a sentence for each that is there, but cannot be used

    @property
    def is_found(self) -> bool:
        return self.library is not None or self.only_by_cyipopt


@functools.cache
def search() -> Search:
    """Look at NLPBRIDGE_IPOPT, or else through cyipopt and then on the system."""
    if path := os.environ.get(PATH_VARIABLE):
        try:
            return Search(_open(path))
        except (OSError, AttributeError, _OtherTypes) as error:
            return Search(faults=(f"{PATH_VARIABLE} names {path!r}, which cannot be used: {error}.",))
    faults = []
    try:
        import cyipopt
    except Exception as error:  # a binary that does not match NumPy's raises ValueError
        if not (isinstance(error, ModuleNotFoundError) and error.name == "cyipopt"):
            faults.append(f"cyipopt is installed, but importing it raises {type(error).__name__}: {error}.")
    else:
        try:
            return Search(_open(str(sys.modules[cyipopt.Problem.__module__].__file__)))
        except _OtherTypes as error:
            faults.append(f"cyipopt's IPOPT cannot be used: {error}.")
        except (OSError, AttributeError, KeyError):
            return Search(only_by_cyipopt=True)
    for path in _on_the_system():
        try:
            library = _open(path)
        except (OSError, AttributeError, _OtherTypes) as error:
            faults.append(f"{path} cannot be used: {error}.")
        else:
            if faults:
                warn(f"{' '.join(faults)} IPOPT is loaded from {path} instead.")
            return Search(library)
    return Search(faults=tuple(faults))


def load() -> ctypes.PyDLL | None:
    """IPOPT's functions; None if there is no IPOPT, or only cyipopt can reach it."""
    return search().library


def why_ipopt_is_missing() -> str | None:
    found = search()
    if found.is_found:
        return None
    return " ".join([*(found.faults or ["cyipopt is missing, as is IPOPT's own library."]), HOW_TO_INSTALL])


def _on_the_system() -> Iterator[str]:
    """This environment's library, then the loader's, then Homebrew's, whose folders the loader may not search."""
    if os.name != "posix":  # the native callbacks need POSIX's C library
        return
    yield from _under(sys.prefix)
    if name := ctypes.util.find_library("ipopt"):
        yield name
    for prefix in dict.fromkeys(filter(None, [os.environ.get("HOMEBREW_PREFIX"), *HOMEBREW_PREFIXES])):
        yield from _under(prefix)


def _under(prefix: str) -> list[str]:
    paths = (Path(prefix, "lib", name) for name in ("libipopt.so", "libipopt.dylib"))
    return [str(path) for path in paths if os.path.exists(path)]


class _OtherTypes(Exception):
    """The library would misread our arrays."""


def _open(path: str) -> ctypes.PyDLL:
    # PyDLL keeps the GIL, as cyipopt does: MUMPS is not thread-safe, and older IPOPTs do not lock it.
    library = ctypes.PyDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    for (index, number), types in _OTHER_TYPES.items():
        if hasattr(library, _DOT_PRODUCT.format(index=index, number=number)):
            raise _OtherTypes(f"it was built with {types}, and nlpbridge needs 32-bit indices and double precision")
    return library


def add_option(library: ctypes.PyDLL, problem: int, name: str, value: Value) -> bool:
    """Whether IPOPT took the option, as one of the value's type."""
    if isinstance(value, str):
        return bool(library.AddIpoptStrOption(problem, name.encode(), os.fsencode(value)))
    add = library.AddIpoptIntOption if isinstance(value, int) else library.AddIpoptNumOption
    return bool(add(problem, name.encode(), value))


@functools.cache
def ma27_hook(library: ctypes.PyDLL) -> int:
    """The address of the function that replaces MA27; zero if this IPOPT has none."""
    return address_of(getattr(library, _SET_MA27_FUNCTIONS, None))


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
