"""What both routes to IPOPT are given."""

from __future__ import annotations

from dataclasses import dataclass

from nlpbridge.nlp import Bounds, Vector

Value = str | int | float


@dataclass(frozen=True, slots=True)
class Request:
    """The limits and options of a solve, and its start, which IPOPT overwrites with its answer."""

    bounds: Bounds
    options: dict[str, Value]
    x: Vector
    multipliers: Vector
    lower_multipliers: Vector
    upper_multipliers: Vector
    ours: bool = False  # whether our factorisation stands in for MA27
    is_forced: bool = False  # even on a matrix that suits MUMPS better
