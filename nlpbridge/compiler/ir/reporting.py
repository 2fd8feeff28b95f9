"""What the intermediate forms and the passes share to show themselves: bounded text, and a timed log."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

# A form may have millions of parts, and a debugger or a failing test prints it unasked.
MAX_LINES, MAX_CHARACTERS = 40, 200


def shortened(text: str) -> str:
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "..."


def listing(title: str, lines: Iterable[str], count: int) -> str:
    """The first of `count` lines, under a title. Lines that are not shown are never formatted."""
    shown = [shortened(line) for line in islice(lines, MAX_LINES)]
    rest = [f"... and {count - len(shown):,} more"] if count > len(shown) else []
    return "\n  ".join([title, *shown, *rest])


class PassLog:
    """Reports a sequence of passes at DEBUG, each with the time since the one before."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger, self._is_on = logger, logger.isEnabledFor(logging.DEBUG)
        self._start = time.perf_counter()

    def done(self, name: str, summary: Callable[..., str], *arguments: Any) -> None:
        """`summary(*arguments)` gives the sizes of what the pass made. It is called only if the log is on."""
        if self._is_on:
            elapsed = time.perf_counter() - self._start
            self._logger.debug("%s: %s (%.1f ms)", name, summary(*arguments), 1000 * elapsed, stacklevel=2)
            self._start = time.perf_counter()
