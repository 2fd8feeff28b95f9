"""What native routines of any layer do to plain arrays."""

from __future__ import annotations

from nlpbridge.jit.subset import Floats


def copy(source: Floats, at: int, target: Floats, to: int, count: int) -> None:
    for k in range(count):
        target[to + k] = source[at + k]
