"""The subset of Python that native routines are written in: its types, and the functions that it adds.

A routine means what it means in Python, or `translate` refuses it. It may use ints, floats, quads, one-dimensional
arrays and named tuples of all those, as annotated; `if`, `while`, and `for` over a `range` with a constant step;
`min`, `max`, `abs`, `float` and `math.sqrt`; global numbers; and other routines. Ints and floats do not mix.

What Python checks at run time, native code trusts: indices are in range and not negative, divisors are not zero, ints
fit 64 bits, shifts are from 0 to 63, and a stored int fits its array. A product and a sum may be fused.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Shorts = NDArray[np.uint16]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float64]
Quad = Annotated[Any, "four floats in one register"]  # takes +, -, * and abs
CInt = Annotated[int, "C's int"]  # for a parameter of a routine that C calls
Routine = Callable[..., Any]
Record = TypeVar("Record")

ARRAY_TYPES = {Bytes: np.uint8, Shorts: np.uint16, Ints: np.int32, Longs: np.int64, Floats: np.float64}


def load_quad(array: Floats, at: int) -> Quad:
    return np.array([array[at + k] for k in range(4)])


def store_quad(array: Floats, at: int, quad: Quad) -> None:
    for k in range(4):
        array[at + k] = quad[k]


def splat(value: float) -> Quad:
    return np.full(4, value)


def larger(a: Quad, b: Quad) -> Quad:
    """`max(a, b)` for each of the four: a NaN in `b` is passed over."""
    return np.where(b > a, b, a)


def quad_max(quad: Quad) -> float:
    return float(max(max(quad[0], quad[2]), max(quad[1], quad[3])))


def quad_sum(quad: Quad) -> float:
    return float((quad[0] + quad[2]) + (quad[1] + quad[3]))


def call_address(address: int, *arguments: Any) -> int:
    """Call the C function at this address. Its result is that of the whole register, so mask a narrower one."""
    raise TypeError("call_address exists only in native code")


def static_words() -> Longs:
    """Eight ints that the routines which were compiled together share, for C callbacks that are given no context."""
    raise TypeError("static_words exists only in native code")


def floats_at(address: int) -> Floats:
    raise TypeError("floats_at exists only in native code")


def record_at(kind: type[Record], address: int) -> Record:
    """The named tuple whose `routines.Table` lies at this address."""
    raise TypeError("record_at exists only in native code")
