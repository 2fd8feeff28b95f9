"""IPOPT's C interface, in the library that cyipopt has loaded."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import c_bool, c_char_p, c_double, c_int, c_void_p
from typing import Any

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


@functools.cache
def load() -> ctypes.PyDLL | None:
    """IPOPT's functions, found through cyipopt's extension module; None where the platform hides them."""
    import cyipopt

    try:
        # PyDLL keeps the GIL, as cyipopt does: MUMPS is not thread-safe, and older IPOPTs do not lock it.
        library = ctypes.PyDLL(sys.modules[cyipopt.Problem.__module__].__file__)
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError, KeyError):
        return None
    return library


@functools.cache
def ma27_hook(library: ctypes.PyDLL) -> int:
    """The address of the function that replaces MA27; zero if this IPOPT has none."""
    return address_of(getattr(library, _SET_MA27_FUNCTIONS, None))


def address_of(function: Any) -> int:
    return ctypes.cast(function, c_void_p).value or 0
