"""What the native routines for sizes and for the verdict share."""

from __future__ import annotations

import math

ROUNDING = 1e-13  # a relative difference that may be all rounding error


def maximum(a: float, b: float) -> float:
    """NaN if either is, as in NumPy. Python's `max` passes over a NaN in `b`."""
    return a if a > b or a != a else b


def minimum(a: float, b: float) -> float:
    return a if a < b or a != a else b


def finite_or_zero(value: float) -> float:
    return value if abs(value) < math.inf else 0.0
