"""Silencing the Fortran inside Uno, which prints whatever Uno's own logger is told.

Redirecting the process's own streams would also swallow what other threads print. But unopy's wheels carry a
Fortran runtime of their own, so it is enough to run `OPEN(unit, FILE='/dev/null')` in that.
"""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char, c_char_p, c_int32, c_int64, c_size_t
from pathlib import Path

import unopy

UNITS = (6, 0)  # standard output and standard error
HAS_IOSTAT, HAS_FILE = 1 << 5, 1 << 8
# Where each platform's wheel keeps it. Version 5, of GCC 8 and later, is the one whose layout follows.
RUNTIMES = ("../unopy.libs/libgfortran*.so.5*", "../unopy.libs/libgfortran-5*.dll", ".dylibs/libgfortran.5.dylib")


class _OpenStatement(ctypes.Structure):
    """libgfortran's `st_parameter_open`. It reads only the fields that `flags` names."""

    _fields_ = [
        ("flags", c_int32),
        ("unit", c_int32),
        ("source_file", c_char_p),
        ("source_line", c_int32),
        ("iomsg_length", c_size_t),
        ("iomsg", c_char_p),
        ("iostat", POINTER(c_int32)),
        ("recl", c_int64),
        ("file_length", c_size_t),
        ("file", c_char_p),
        ("other_specifiers", c_char * 512),
    ]


@functools.cache
def silence_fortran() -> None:
    """An unopy built from source shares the system's runtime with other code, and is left alone."""
    file, folder = os.fsencode(os.devnull), Path(unopy.__file__).parent
    for path in (path for pattern in RUNTIMES for path in folder.glob(pattern)):
        for unit in UNITS:
            statement = _OpenStatement(HAS_IOSTAT | HAS_FILE, unit, file=file, file_length=len(file))
            statement.iostat = ctypes.pointer(c_int32())  # without it, a failure would end the process
            ctypes.PyDLL(str(path))["_gfortran_st_open"](ctypes.byref(statement))
