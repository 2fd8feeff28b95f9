"""One BLAS and OpenMP thread for the solver's own work, and the user's setting for the user's code.

A solver's factorisations and vector updates are mostly too small to share out, and idle threads
spin on cores that the working one needs.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

from nlpbridge.process import followed_by
from nlpbridge.solvers.task.types import Timing

Result = TypeVar("Result")
USER_SETTINGS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
LARGE_MATRIX = 500_000  # entries in a dense matrix, from which on threads pay for themselves
TOO_SHORT_TO_SHARE = 100e-6  # seconds per call

# Some libraries have one setting for the whole process, so only one solve at a time may change and restore it.
# Others have one for each thread, which a `process.Setting` could not restore from whichever thread leaves last.
_in_charge: dict[str, Threads] = {}


@functools.cache
def _libraries(solver: str) -> list[Any]:
    """The thread pools that are loaded once this solver is. Finding them takes milliseconds."""
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().lib_controllers)


class Threads:
    """The thread settings of one solve."""

    def __init__(self) -> None:
        self._usual: list[tuple[Any, int]] = []

    def limiting(self, solver: str, dense_entries: float, run: Callable[[], Result]) -> Result:
        """Run on one thread, unless the user has chosen a number or the solver works on a large dense matrix."""
        if dense_entries >= LARGE_MATRIX or any(name in os.environ for name in USER_SETTINGS):
            return run()

        def limited() -> Result:
            if _in_charge.setdefault("solve", self) is self:
                counts = [(library, library.get_num_threads()) for library in _libraries(solver)]
                self._usual = [(library, count) for library, count in counts if count and count > 1]
                self._limit()
            return run()

        return followed_by(self._step_down, limited)

    def _step_down(self) -> None:
        self._restore()
        self._usual = []
        if _in_charge.get("solve") is self:
            del _in_charge["solve"]

    def call(self, timing: Timing, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run the user's code with the user's threads, unless its `timing` so far shows that it cannot use them."""
        if not self._usual or timing.seconds < TOO_SHORT_TO_SHARE * timing.calls:
            return function(*arguments)
        self._restore()
        try:
            return function(*arguments)
        finally:
            self._limit()

    def _limit(self) -> None:
        for library, _ in self._usual:
            library.set_num_threads(1)

    def _restore(self) -> None:
        for library, count in self._usual:
            library.set_num_threads(count)
