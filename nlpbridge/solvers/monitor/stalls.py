"""Whether a solver has stopped making progress. It then jitters or creeps, and would go on to its iteration limit."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

STALL = 20  # iterations between looks
# So many iterations are compared with as many before them. The wider a band is, as a part of all that the figure has
# covered, the longer the solver may stay in it: many wander for a while and then converge.
WINDOWS = ((STALL, 1e-9), (6 * STALL, 1e-3))
CREEPING = 1e-8  # of the figure's value


def has_stalled(course: Sequence[tuple[float, float]]) -> bool:
    """`course` has each iterate's objective and violation. Neither may show a trend.

    Each must also keep to a narrow band, or else cycle, coming back to much the same lowest value.
    """
    return any(len(course) >= 2 * length and _is_level(course, length, narrow) for length, narrow in WINDOWS)


def _is_level(course: Sequence[tuple[float, float]], length: int, narrow: float) -> bool:
    recent = np.array(course[-2 * length :])
    with np.errstate(all="ignore"):
        halves = np.sort(recent.reshape(2, length, 2), axis=1)
        earlier, later = halves[:, length // 2]
        low, high = np.sort(recent, axis=0)[[length // 2, 3 * length // 2]]
        band, trend, covered = high - low, np.abs(later - earlier), np.ptp([*course[:STALL], low, high], axis=0)
        has_no_trend = (trend <= band / 3) | (trend <= CREEPING * np.minimum(np.abs(low), covered))
        width = np.minimum(band, 100 * np.ptp(halves[:, 0], axis=0))
        return bool(np.all(has_no_trend & (width <= np.maximum(narrow * covered, 1e-13 * np.abs(low)))))
