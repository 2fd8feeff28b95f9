"""Routines do the same compiled as in Python."""

from typing import NamedTuple

import numpy as np

from nlpbridge.jit import routines
from nlpbridge.jit.translate import Floats, Ints

LIMIT = 40


class Pair(NamedTuple):
    counts: Ints
    sizes: Floats


def steps_to_one(number: int) -> int:
    steps = 0
    while number != 1:
        number = 3 * number + 1 if number & 1 else number >> 1
        steps += 1
        if steps >= LIMIT:
            break
    return steps


def tabulate(pair: Pair, count: int) -> int:
    longest = 0
    for k in range(count - 1, -1, -1):
        if k in (3, 5) or not (k > 0 and k != 8):
            continue
        pair.counts[k] = -steps_to_one(k)
        pair.sizes[k] = abs(pair.sizes[k]) / 3.0
        longest = max(longest, -pair.counts[k])
    return longest


def test_a_routine_does_the_same_compiled_as_in_python():
    plain, compiled = (Pair(np.zeros(30, np.int32), np.linspace(-1, 1, 30)) for _ in range(2))
    assert routines.run(tabulate, compiled, 30, work=10**9) == tabulate(plain, 30) == LIMIT
    for ours, theirs in zip(compiled, plain, strict=True):
        np.testing.assert_array_equal(ours, theirs)
