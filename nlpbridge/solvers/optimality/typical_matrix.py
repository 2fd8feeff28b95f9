"""The pivots that are tried first on a KKT matrix. A warm start, or a certificate, is too short to repay a search.

They are those of a made-up matrix, which depends only on the pattern and on which variables have a bound. So they are
kept from solve to solve, and yet a result does not depend on what was solved before.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Bytes, Flags, Floats, call_address, record_at
from nlpbridge.linalg import multifrontal
from nlpbridge.linalg.sequence import Sequence
from nlpbridge.nlp import NO_LIMIT

UNKNOWN, UNBOUNDED, BOUNDED = range(3)
# Stands for a zero on the diagonal. It is passed over as a pivot, but can be taken if too many columns wait.
NEARLY_ZERO, THRESHOLD = 1e-6, 1e-8
COUPLING = 0.01  # the Hessian's entries off its diagonal


class TypicalMatrix(NamedTuple):
    """For a pattern that has H, then J, and then the whole diagonal."""

    n: int
    is_equality: Flags
    boundedness: Bytes  # of each variable, when the pivots were taken
    set_standard: int  # the address of that routine of `sequence.py`


def take_typical_pivots(typical: TypicalMatrix, sequence: int, lower: Floats, upper: Floats, scratch: Floats) -> int:
    """Make them the standard of the Sequence at this address. Returns DONE, or the status of a lack of memory."""
    is_known = 1
    for k in range(typical.n):
        kind = BOUNDED if lower[k] > -NO_LIMIT or upper[k] < NO_LIMIT or lower[k] == upper[k] else UNBOUNDED
        is_known, typical.boundedness[k] = is_known and typical.boundedness[k] == kind, kind
    if is_known:
        return multifrontal.DONE
    _make_up_values(typical, record_at(Sequence, sequence).system, scratch)
    status = call_address(typical.set_standard, sequence, scratch, THRESHOLD)
    if status == multifrontal.DONE or status == multifrontal.NOT_FINITE:
        return multifrontal.DONE
    typical.boundedness[0] = UNKNOWN
    return status


def _make_up_values(typical: TypicalMatrix, system: multifrontal.System, values: Floats) -> None:
    """Each variable with a bound is held there, so that no pivot relies on it. No inequality is active."""
    n, kinds, diagonal, seed = typical.n, typical.boundedness, system.entries - system.tree.size, 1
    for k in range(diagonal):
        row, column, seed = system.rows[k], system.columns[k], seed * 48271 % 2147483647
        value = 0.5 + float(seed) / 2147483647.0  # at random, so that nothing cancels
        is_held = kinds[column] == BOUNDED or (row < n and kinds[row] == BOUNDED)
        values[k] = 0.0 if is_held else value if row >= n or row == column else COUPLING * value
    for k in range(n):
        values[diagonal + k] = 1.0 if kinds[k] == BOUNDED else NEARLY_ZERO
    for k in range(n, system.tree.size):
        values[diagonal + k] = -NEARLY_ZERO if typical.is_equality[k - n] else -1.0
