"""The subset of Python that native routines are written in: its types, and the functions that it adds.

A routine means what it means in Python, or `translate` refuses it. It may use ints, floats, quads, one-dimensional
arrays and named tuples of all those, as annotated; `if`, `while`, and `for` over a `range` with a constant step;
`min`, `max`, `abs`, `float`, and `math`'s `sqrt`, `log` and `pow`; global numbers; and other routines. Ints and floats
do not mix.

What Python checks at run time, native code trusts: indices are in range and not negative, divisors are not zero, ints
fit 64 bits, shifts are from 0 to 63, and a stored int fits its array. A product and a sum may be fused.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_type_hints

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]  # takes only 0 and 1
Bytes = NDArray[np.uint8]
Shorts = NDArray[np.uint16]
Ints = NDArray[np.int32]
Longs = NDArray[np.int64]
Floats = NDArray[np.float64]
Quad = Annotated[Any, "four floats in one register"]  # takes +, -, * and abs
CInt = Annotated[int, "C's int"]  # for a parameter of a routine that C calls
Routine = Callable[..., Any]
Record = TypeVar("Record")

ARRAY_TYPES: dict[Any, Any] = {Flags: np.bool_, Bytes: np.uint8, Shorts: np.uint16, Ints: np.int32, Longs: np.int64}
ARRAY_TYPES[Floats] = np.float64
_STATIC_WORDS = np.zeros(8, np.int64)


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


# For routines that C calls, or that call C.


def call_address(address: int, *arguments: Any) -> int:
    """Call the C function at this address. Its result is that of the whole register, so mask a narrower one."""
    types = [ctypes.c_double if isinstance(argument, float) else ctypes.c_void_p for argument in arguments]
    words = [getattr(argument, "address_in_memory", argument) for argument in arguments]
    return ctypes.PYFUNCTYPE(ctypes.c_int64, *types)(address)(*words)


def static_words() -> Longs:
    """Eight ints that the routines which were compiled together share, for C callbacks that are given no context."""
    return _STATIC_WORDS


def floats_at(address: int) -> Floats:
    return from_word(Floats, address)


def ints_at(address: int) -> Ints:
    return from_word(Ints, address)


def record_at(kind: type[Record], address: int) -> Record:
    """The named tuple whose `routines.Table` lies at this address."""
    fields = []
    at = address
    for field in parameters(kind).values():
        fields.append(read_word(field, at))
        at += 8 * words_in(field)
    record = _with_attributes(kind)(*fields)  # type: ignore[arg-type]
    record.address_in_memory = address
    return record


# How values lie in memory. Routines do not call these.


@cache
def annotations_of(owner: Any) -> dict[str, Any]:
    return get_type_hints(owner, include_extras=True)


def parameters(owner: Any) -> dict[str, Any]:
    """The annotated parameters of a routine, or fields of a named tuple."""
    return {name: kind for name, kind in annotations_of(owner).items() if name != "return"}


def is_record(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, tuple)


def words_in(kind: Any) -> int:
    """The size of a value in a table. A named tuple inside another lies there whole."""
    return sum(map(words_in, parameters(kind).values())) if is_record(kind) else 1


def from_word(kind: Any, word: Any) -> Any:
    """The value that C passes as this word; an array becomes a ctypes pointer."""
    if kind in ARRAY_TYPES:
        return ctypes.cast(word, ctypes.POINTER(np.ctypeslib.as_ctypes_type(ARRAY_TYPES[kind])))
    return record_at(kind, word) if is_record(kind) else word


def read_word(kind: Any, address: int) -> Any:
    """The value that lies in a table at this address."""
    if is_record(kind):
        return record_at(kind, address)
    return from_word(kind, (ctypes.c_double if kind is float else ctypes.c_int64).from_address(address).value)


@cache
def _with_attributes(kind: Any) -> Any:
    return type(kind.__name__, (kind,), {})
