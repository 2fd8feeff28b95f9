"""Native routines that read a Python object, given its address, from the fields that the C interfaces lay down.

Asking Python to check an array, and for the address of its data, takes longer than a small problem's kernels.
"""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import record_at

HEADER_BYTES = object.__basicsize__  # every object begins with these; the last word of them points to its type
CONTIGUOUS_AND_ALIGNED, WRITABLE = 0x101, 0x400  # NumPy's flags


class _Word(NamedTuple):
    value: int


class _Array(NamedTuple):
    """NumPy's array struct after the header. `axes` and `flags` fill only the lower half of their words."""

    data: int
    axes: int
    shape: int
    strides: int
    base: int
    dtype: int
    flags: int


class _Dtype(NamedTuple):
    """NumPy's dtype struct after the header."""

    scalar_type: int
    letters: int  # a byte each, from the lowest: the kind, the character code and the byte order


_DOUBLE, _SWAPPED = ord("d"), ord(">")


def type_of(value: int) -> int:
    return record_at(_Word, value + HEADER_BYTES - 8).value


def data_of(value: int) -> int:
    """The address of an array's entries, or the bits of a float: each comes first after the header."""
    return record_at(_Word, value + HEADER_BYTES).value


def dtype_of(array: int) -> int:
    return record_at(_Array, array + HEADER_BYTES).dtype


def is_vector(array: int, flags: int) -> int:
    """Whether the array has one axis, and all of these flags."""
    fields = record_at(_Array, array + HEADER_BYTES)
    return fields.axes & 0xFFFFFFFF == 1 and fields.flags & flags == flags


def holds_doubles(vector: int, length: int) -> int:
    """Whether the vector has this many float64 entries, in the processor's byte order."""
    fields = record_at(_Array, vector + HEADER_BYTES)
    letters = record_at(_Dtype, fields.dtype + HEADER_BYTES).letters
    is_double = (letters >> 8) & 0xFF == _DOUBLE and (letters >> 16) & 0xFF != _SWAPPED
    return is_double and record_at(_Word, fields.shape).value == length
