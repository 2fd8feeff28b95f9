"""The pivots that a solve tries first. A warm start takes too few steps to repay a search of its own.

They are those of a made-up matrix, which depends only on the pattern and on which variables have a bound. So they are
kept from solve to solve, and yet a result does not depend on what was solved before.
"""

from __future__ import annotations

import math

from nlpbridge.jit.subset import call_address
from nlpbridge.linalg import multifrontal, sequence
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.start import lower_limit, upper_limit
from nlpbridge.solvers.backends.interior.state import SolveState

UNKNOWN, UNBOUNDED, BOUNDED = range(3)
# Stands for a zero on the diagonal. It is passed over as a pivot, but can be taken if too many columns wait.
NEARLY_ZERO, THRESHOLD = 1e-6, 1e-8
COUPLING = 0.01  # the Hessian's entries off its diagonal


def use_typical_pivots(s: SolveState) -> int:
    newton, is_known = s.newton, 1
    for k in range(s.n):
        kind = UNBOUNDED if lower_limit(s, k) == -math.inf and upper_limit(s, k) == math.inf else BOUNDED
        is_known, newton.boundedness[k] = is_known and newton.boundedness[k] == kind, kind
    if not is_known:
        _make_up_values(s)
        status = call_address(newton.set_standard, s.words[at.SYSTEM], newton.values, THRESHOLD)
        if status != multifrontal.DONE and status != multifrontal.NOT_FINITE:
            s.words[at.CULPRIT], newton.boundedness[0] = status, UNKNOWN
            return at.NEEDS_MEMORY
    newton.counts[sequence.IN_USE] = sequence.STANDARD
    return at.RUNNING


def _make_up_values(s: SolveState) -> None:
    """Each variable with a bound is held there, so that no pivot relies on it. No inequality is active."""
    newton, diagonal, seed = s.newton, s.newton.hessian_count + s.newton.jacobian_count, 1
    for k in range(diagonal):
        row, column, seed = newton.rows[k], newton.columns[k], seed * 48271 % 2147483647
        value = 0.5 + float(seed) / 2147483647.0  # at random, so that nothing cancels
        is_held = newton.boundedness[column] == BOUNDED or (row < s.n and newton.boundedness[row] == BOUNDED)
        newton.values[k] = 0.0 if is_held else value if row >= s.n or row == column else COUPLING * value
    for k in range(s.n):
        newton.values[diagonal + k] = 1.0 if newton.boundedness[k] == BOUNDED else NEARLY_ZERO
    for k in range(s.n, s.n + s.m):
        newton.values[diagonal + k] = -NEARLY_ZERO if newton.is_equality[k - s.n] else -1.0
