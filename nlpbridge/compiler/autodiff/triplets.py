"""Sparse matrices whose values are not known yet, as triplets (coordinate form) in which repeats add up."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.errors import HessianUnavailableError, ModelError
from nlpbridge.jit.subset import Floats, Ints
from nlpbridge.nlp import Indices, Structure

# However much memory there is, a solver would take too long over a matrix with more entries.
MAX_ENTRIES = 40_000_000
# The peak memory for each entry while a matrix is set up, and the part of that which comes after its pattern is known.
BYTES_TO_BUILD, BYTES_TO_FINISH = 200, 100
SURELY_AT_HAND = 100_000_000  # bytes; for less than this, the system is not asked
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # cgroups 2 and 1


class Triplets(NamedTuple):
    """Each adds `factor * values[source]` at (row, col)."""

    rows: Ints
    cols: Ints
    factors: Floats
    sources: Ints

    def take(self, which: Any) -> Triplets:
        return Triplets(*(array[which] for array in self))

    def transposed(self) -> Triplets:
        return self._replace(rows=self.cols, cols=self.rows)

    def folded(self) -> Triplets:
        """The same, with each moved into the lower triangle."""
        return self._replace(rows=np.maximum(self.rows, self.cols), cols=np.minimum(self.rows, self.cols))

    def mirrored(self) -> Triplets:
        """The symmetric matrix of which these are one triangle."""
        return joined([self, self.take(self.rows != self.cols).transposed()])


def as_triplets(rows: Any, cols: Any, factors: Any, sources: Any) -> Triplets:
    """Triplets from arrays, or numbers that hold for all."""
    kinds = (np.int32, np.int32, np.float64, np.int32)
    arrays = np.broadcast_arrays(rows, cols, factors, sources)
    return Triplets(*(np.ascontiguousarray(array, kind) for array, kind in zip(arrays, kinds, strict=True)))


def joined(parts: Iterable[Triplets]) -> Triplets:
    filled = [part for part in parts if len(part.rows)] or [as_triplets([], [], [], [])]
    return filled[0] if len(filled) == 1 else Triplets(*map(np.concatenate, zip(*filled, strict=True)))


def pattern_of(rows: Indices, cols: Indices) -> tuple[Structure, Ints]:
    """The different (row, col) pairs, sorted and read-only, and the place of each given pair among them."""
    width = int(cols.max(initial=0)) + 1
    keys = rows.astype(np.int64) * width + cols
    span = int(keys.max(initial=0)) + 1
    if span <= 4 * len(keys):  # dense enough that a table of all pairs is no larger than the arrays of a sort
        present = np.zeros(span, bool)
        present[keys] = True
        different, places = np.flatnonzero(present), (np.cumsum(present, dtype=np.int32) - 1)[keys]
    else:
        different, places = np.unique(keys, return_inverse=True)
    structure = (different // width).astype(np.int32), (different % width).astype(np.int32)
    for array in structure:
        array.flags.writeable = False
    return structure, places.astype(np.int32, copy=False)


def memory_at_hand() -> int:
    """The bytes that this process can still take, without swapping, or passing its own or its container's limit."""
    import psutil  # slow to load, and only large problems ask

    room, process = psutil.virtual_memory().available, psutil.Process()
    if hasattr(psutil, "RLIMIT_AS") and (cap := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
        room = min(room, cap - process.memory_info().vms)
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # without a limit the file is missing, or says "max"
            room = min(room, int(Path(path).read_text()) - process.memory_info().rss)
    return max(room, 0)


def check_size(
    count: int, order: int, at_least: bool = False, limit: int = MAX_ENTRIES, bytes_each: int = BYTES_TO_BUILD
) -> None:
    """Refuse a Jacobian (order 1) or Hessian (order 2) that is too large, before it is allocated."""
    cost = count * bytes_each
    if count > limit:
        excess = f"over the limit of {limit:,} entries"
    elif cost > SURELY_AT_HAND and cost > (room := memory_at_hand()):
        excess = f"and only {room / 1e9:.1f} GB of memory is at hand"
    else:
        return
    size = f"{'at least' if at_least else 'about'} {count:,} entries ({cost / 1e9:.1f} GB to build), {excess}"
    if order == 2:
        raise HessianUnavailableError(
            f'The exact Hessian would take {size}. Pass hessian="limited-memory", or make it sparser '
            "by giving wide sums and the states of long recurrences variables and constraints of their own."
        )
    raise ModelError(
        f"The constraints' Jacobian would take {size}. Make it sparser by giving wide sums and the states of long "
        "recurrences variables and constraints of their own, and see that no large constraint is on the eager engine."
    )
