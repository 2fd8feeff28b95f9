"""A *note* of some Python objects as they are now, which tells in microseconds whether they still are.

Objects are compared by identity, and the contents of tensors and arrays byte by byte, since a write through NumPy or
`.data` raises no version. Each kind of entry is compared in one pass that stays in C, and runs no code of the user's.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
from torch import Tensor

from nlpbridge.pytorch.torch_internals import read_version

# Beyond these, a note would take much memory, and more time than most functions take to run.
MOST_BYTES, MOST_ENTRIES = 64 * 2**20, 200_000
SMALL_BYTES = 4096  # comparing this many takes about as long as a call does

_TOO_MUCH = "too much data to keep a copy of"
_ARRAY_FORM = attrgetter("shape", "strides", "dtype")
_TENSOR_FORM = attrgetter("shape", "dtype", "requires_grad", "is_cpu")
_TENSOR_MEASURES: list[Callable[[Any], Any]] = [_TENSOR_FORM, Tensor.stride, Tensor.is_neg]


class Unproven(Exception):
    """The functions reach something whose changes a note would miss. The argument says what."""


class Facts:
    """Each method notes one fact about an object."""

    def __init__(self) -> None:
        self._readers: list[Callable[[Any], Any]] = []
        self._owners: list[Any] = []
        self._objects: list[Any] = []
        self._measures: list[Callable[[Any], Any]] = []
        self._measured: list[Any] = []
        self._values: list[Any] = []
        self._collections: list[Collection[Any]] = []
        self._items: list[Any] = []
        self._buffers: list[Any] = []
        self._copies: list[bytes] = []

    def __len__(self) -> int:
        return len(self._objects) + len(self._values) + len(self._items)

    def hold(self) -> bool:
        """Lengths and addresses come first, since the later passes rely on them."""
        try:
            return (
                (not self._values or list(map(call, self._measures, self._measured)) == self._values)
                and (not self._objects or all(map(is_, map(call, self._readers, self._owners), self._objects)))
                and (not self._items or all(map(is_, chain.from_iterable(self._collections), self._items)))
                and (not self._copies or all(map(bytes.startswith, self._copies, self._buffers)))
            )
        except Exception:  # something has been deleted
            return False

    def same(self, read: Callable[[Any], Any], owner: Any) -> Any:
        """Note, and return, the object `read(owner)`."""
        self._require_room(1)
        self._objects.append(read(owner))
        self._readers.append(read)
        self._owners.append(owner)
        return self._objects[-1]

    def equal(self, measure: Callable[[Any], Any], owner: Any) -> None:
        """Note the value `measure(owner)`."""
        self.expect(measure, owner, measure(owner))

    def expect(self, measure: Callable[[Any], Any], owner: Any, value: Any) -> None:
        self._values.append(value)
        self._measures.append(measure)
        self._measured.append(owner)

    def items(self, collection: Collection[Any]) -> list[Any]:
        """Note, and return, the items of a collection in their order."""
        self._require_room(len(collection))
        found = list(collection)
        self.expect(len, collection, len(found))
        if found:
            self._collections.append(collection)
            self._items += found
        return found

    def contents(self, buffer: Any) -> None:
        self._copies.append(memoryview(buffer).tobytes())
        self._buffers.append(buffer)

    def _require_room(self, count: int) -> None:
        if len(self) + count > MOST_ENTRIES:
            raise Unproven(_TOO_MUCH)


class Note:
    """The `usual` entries are those that programs commonly change, and that are quick to compare. The `rest` are such
    as a function's code, an object's class and the contents of large arrays.
    """

    def __init__(self) -> None:
        self.usual, self.rest = Facts(), Facts()
        self._storages: list[Any] = []  # keeps the tensors' memory alive
        self._bytes = 0

    def holds(self) -> bool:
        return self.rest.hold() and self.usual.hold()

    def array(self, array: np.ndarray) -> None:
        entries = self._entries_for(array.nbytes)
        entries.equal(_ARRAY_FORM, array)
        if array.flags.forc:
            entries.contents(array if array.flags.c_contiguous else array.T)
        else:
            entries.equal(np.ndarray.tobytes, array)

    def tensor(self, tensor: Tensor) -> None:
        """For a dense tensor on the CPU. Its memory is read directly: `numpy()` would forbid it ever to be resized."""
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        entries, storage = self._entries_for(size), tensor.untyped_storage()
        for measure in _TENSOR_MEASURES:
            self.rest.equal(measure, tensor)
        if tensor.is_complex():
            self.rest.equal(Tensor.is_conj, tensor)
        entries.equal(Tensor.data_ptr, tensor)
        if entries is self.rest and not tensor.is_inference():
            self.usual.equal(read_version, tensor)
        if size:
            if not tensor.data_ptr() or tensor.data_ptr() + size > storage.data_ptr() + storage.nbytes():
                raise Unproven("a tensor without memory")
            self._storages.append(storage)
            entries.contents((ctypes.c_char * size).from_address(tensor.data_ptr()))

    def _entries_for(self, size: int) -> Facts:
        self._bytes += size
        if self._bytes > MOST_BYTES:
            raise Unproven(_TOO_MUCH)
        return self.usual if size <= SMALL_BYTES else self.rest
