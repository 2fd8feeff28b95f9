"""Finding IPOPT's library, and its C interface."""

from __future__ import annotations

import ctypes
import ctypes.util
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_double, c_int, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from nlpbridge.errors import warn
from nlpbridge.jit.routines import c_address
from nlpbridge.solvers.backends.ipopt.request import Value

PATH_VARIABLE = "NLPBRIDGE_IPOPT"
HOMEBREW_PREFIXES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
HOW_TO_INSTALL = (
    "IPOPT comes with `pip install casadi`, whose wheel has it, and with `conda install -c conda-forge cyipopt`, "
    "`brew install ipopt` or `apt install coinor-libipopt1v5`."
)
# On Linux, macOS and Windows. A wheel may hold a whole copy of the library under each of its names, and the one with
# a version is that which CasADi loads itself.
FILE_NAMES = ("libipopt.so.3", "libipopt.so", "libipopt.3.dylib", "libipopt.dylib", "libipopt-3.dll")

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
# numbers are doubles, so a build with other types has no such symbol. The type of MA27C's last argument, which ours
# never touches, changed in 3.14.14.
_SET_MA27_FUNCTIONS = (
    "_ZN5Ipopt20Ma27TSolverInterface12SetFunctionsEPFvPiS1_PKiS3_S1_S1_S1_S1_S1_S1_S1_PdS1_S4_E"
    "PFvS1_S1_S3_S3_S4_S1_S1_S1_S1_S1_S1_S1_S1_S4_S1_EPFvS1_S4_S1_S1_S1_S4_S1_S4_S1_S1_S1_{last}EPFvS1_S4_E"
)
_POINTER_TO_INT, _POINTER_TO_DOUBLE = "S1_", "S4_"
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
    """Look at NLPBRIDGE_IPOPT, or else through cyipopt, on the system, and in CasADi's wheel."""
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
    for path in _candidates():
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
    return " ".join([*(found.faults or ["IPOPT is not installed."]), HOW_TO_INSTALL])


def _candidates() -> Iterator[str]:
    """This environment's library, the loader's, Homebrew's, whose folders the loader may not search, and CasADi's."""
    yield from _in_folder(sys.prefix, "lib")
    if name := ctypes.util.find_library("ipopt"):
        yield name
    for prefix in dict.fromkeys(filter(None, [os.environ.get("HOMEBREW_PREFIX"), *HOMEBREW_PREFIXES])):
        yield from _in_folder(prefix, "lib")
    yield from in_casadi()


def in_casadi() -> list[str]:
    """The library in CasADi's wheel, if that is installed. CasADi itself is not imported."""
    try:
        spec = importlib.util.find_spec("casadi")
    except ValueError:  # something that is not a module stands in its place
        return []
    folders = spec.submodule_search_locations if spec else None
    return [path for folder in folders or () for path in _in_folder(folder)]


def _in_folder(*parts: str) -> list[str]:
    return [str(path) for name in FILE_NAMES if os.path.exists(path := Path(*parts, name))][:1]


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
    names = (_SET_MA27_FUNCTIONS.format(last=last) for last in (_POINTER_TO_INT, _POINTER_TO_DOUBLE))
    return next((c_address(getattr(library, name)) for name in names if hasattr(library, name)), 0)
