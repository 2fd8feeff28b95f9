"""Keeping Ctrl-C with Python.

Uno takes over the process's SIGINT handler while it solves, and afterwards puts back the one that it found. Ctrl-C
would then raise nothing, and after solves that overlap in two threads it would stay Uno's for good.
"""

from __future__ import annotations

import ctypes
import signal

from nlpbridge.process import Setting

_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
_usual: list[int | None] = [None]

USUAL_HANDLER = Setting(
    read=lambda: _get_handler(signal.SIGINT),
    change=lambda handler: _usual.__setitem__(0, handler),
    restore=lambda handler: _set_handler(signal.SIGINT, handler),
)


def take_back() -> None:
    """Call it while holding USUAL_HANDLER."""
    _set_handler(signal.SIGINT, _usual[0])
