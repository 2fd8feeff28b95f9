"""What a loose note takes for granted of other people's code, and what it knows to read from outside Python."""

from __future__ import annotations

import inspect
import re
import sys
import types
from functools import cache
from pathlib import Path
from typing import Any

import torch

from nlpbridge.functions.notes import inert
from nlpbridge.functions.notes.reach import LIBRARIES
from nlpbridge.pytorch.torch_internals import names

FIXED = sys.stdlib_module_names | {*LIBRARIES, "scipy"}  # their code is never read
STATELESS = ("logging", "warnings", type(torch.ops).__module__)  # no number comes back from their objects
_OUTSIDE = names("time posix nt socket _socket subprocess urllib http requests httpx sqlite3 _contextvars")
TRANSPARENT = (FIXED - _OUTSIDE) | {""}  # their objects in C show their state to the garbage collector
_READERS = re.compile(
    r"(open|read|load|fetch)(_.*|txt|mat|lines?)?|seek|from_?(file|regex)|genfromtxt|memmap|exists|is_?file|stat|glob"
    r"|getmtime|getenv|now|today|input|import_module|__import__"
)
REACH_ANY_GLOBAL = names("eval exec globals")
COMPUTE_NAMES = names("getattr hasattr setattr delattr vars dir attrgetter methodcaller asdict astuple copy deepcopy")


def reads_from_outside(routine: Any) -> bool:
    """For a library's function or class."""
    name, package = routine.__name__, inert.package_of(routine)
    is_a_solve = (package, name) == ("nlpbridge", "solve")
    return package in _OUTSIDE or bool(_READERS.fullmatch(name)) or is_a_solve


def is_library(module: str) -> bool:
    package = module.partition(".")[0]
    return package in FIXED or _is_installed(getattr(sys.modules.get(package), "__file__", None) or "")


def is_library_code(value: Any) -> bool:
    if isinstance(value, property | classmethod | staticmethod):
        value = value.fget if isinstance(value, property) else value.__func__
    if isinstance(value, types.ModuleType):
        return is_library(value.__name__)
    is_code = isinstance(value, type) or (inspect.isroutine(value) and not inspect.ismethod(value))
    return is_code and is_library(inert.home_of(value))


@cache
def _is_installed(file: str) -> bool:
    """For a top-level module or package. An installer leaves its records beside it."""
    place = Path(file).parent if file.endswith("__init__.py") else Path(file)
    return bool(file) and any(place.parent.glob("*.dist-info"))
