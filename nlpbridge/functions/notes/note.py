"""A *note* of some Python objects as they are now, which tells in microseconds whether they still are.

Objects are compared by identity, and the contents of tensors and arrays byte by byte, since a write through NumPy or
`.data` raises no version. Each kind of entry is compared in one pass that stays in C, and runs no code of the user's.
"""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Callable, Collection, Iterator, MappingView
from itertools import chain, compress, islice
from operator import attrgetter, call, is_
from typing import Any

import numpy as np
from torch import Tensor

from nlpbridge.pytorch.torch_internals import read_version

# Beyond these, a note would take much memory, and more time than most functions take to run.
MOST_BYTES, MOST_ENTRIES = 64 * 2**20, 200_000
MOST_NEEDED_BYTES = 2**30  # for a note that the flat view *needs*, since it would run the functions at every call
SMALL_BYTES = 4096  # comparing this many takes about as long as a call does

_GONE = object()
_ARRAY_FORM = attrgetter("shape", "strides", "dtype")
_TENSOR_FORM = attrgetter("shape", "dtype", "requires_grad", "is_cpu")
_TENSOR_MEASURES: list[Callable[[Any], Any]] = [_TENSOR_FORM, Tensor.stride, Tensor.is_neg]


class Unproven(Exception):
    """The functions reach something whose changes a note would miss. The argument says what."""


class TooMuch(Unproven):
    def __str__(self) -> str:
        return "too much data to keep a copy of"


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
        self._holders: list[Any] = []  # of the buffers

    def __len__(self) -> int:
        return len(self._objects) + len(self._values) + len(self._items)

    def hold(self, with_contents: bool = True) -> bool:
        """Lengths and addresses come first, since the later passes rely on them."""
        try:
            return (
                (not self._values or list(map(call, self._measures, self._measured)) == self._values)
                and (not self._objects or all(map(is_, map(call, self._readers, self._owners), self._objects)))
                and (not self._items or all(map(is_, chain.from_iterable(self._collections), self._items)))
                and (not (self._copies and with_contents) or all(map(bytes.startswith, self._copies, self._buffers)))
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

    def contents(self, buffer: Any, holder: Any) -> None:
        self._copies.append(memoryview(buffer).tobytes())
        self._buffers.append(buffer)
        self._holders.append(holder)

    def settle(self, drops_all: bool) -> list[Any]:
        """Make the facts hold again, after a run that has changed some. Returns the objects that need a new note.

        A *tally* is a count that has risen, a collection whose length has changed, or data that was overwritten. The
        result did not depend on it, so its fact is dropped. Any other change is noted, unless `drops_all`.
        """

        def stays(old: Any, new: Any) -> bool:
            is_tally = type(old) is type(new) is int and new > old
            if new is not old and not (drops_all or is_tally or new is _GONE):
                replacements.append(new)
                return True
            return new is old

        before, replacements, lengths, moved = copy.copy(self), list[Any](), {}, set()
        Facts.__init__(self)
        for measure, owner, value in zip(before._measures, before._measured, before._values, strict=True):
            if measure is len:
                lengths[id(owner)] = value
            if _now(measure, owner) == value:
                self.expect(measure, owner, value)
            elif measure is not len and measure is not read_version:
                moved.add(id(owner))
                replacements += [] if drops_all else [owner]
        for read, owner, old in zip(before._readers, before._owners, before._objects, strict=True):
            if stays(old, _now(read, owner)):
                self.same(read, owner)
        items = iter(before._items)
        for collection in before._collections:
            found = list(islice(items, lengths[id(collection)]))
            if len(collection) == len(found) or isinstance(collection, MappingView):
                mask = list(map(stays, found, collection))
                self.items(collection if sum(mask) == len(collection) == len(found) else _Part(collection, mask))
        for data, buffer, holder in zip(before._copies, before._buffers, before._holders, strict=True):
            if id(holder) not in moved and data.startswith(buffer):  # a tensor that has moved may have freed it
                self._copies.append(data)
                self._buffers.append(buffer)
                self._holders.append(holder)
        return replacements

    def _require_room(self, count: int) -> None:
        if len(self) + count > MOST_ENTRIES:
            raise TooMuch


class _Part(Collection[Any]):
    """The items of a collection at some of its first positions."""

    def __init__(self, whole: Collection[Any], mask: list[bool]) -> None:
        self._whole, self._mask, self._count = whole, mask, sum(mask)

    def __len__(self) -> int:
        return self._count if len(self._whole) >= len(self._mask) else 0

    def __iter__(self) -> Iterator[Any]:
        return compress(self._whole, self._mask)

    def __contains__(self, item: object) -> bool:
        return any(item is found for found in self)


def _now(read: Callable[[Any], Any], owner: Any) -> Any:
    try:
        return read(owner)
    except Exception:
        return _GONE


class Note:
    """The `usual` entries are those that programs commonly change, and that are quick to compare. The `rest` are such
    as a function's code, an object's class and the contents of large arrays. A *loose* note is no proof.
    """

    def __init__(self, is_loose: bool = False, is_needed: bool = False) -> None:
        self.usual, self.rest, self.is_loose = Facts(), Facts(), is_loose
        self.misses_live_inputs = False  # whether code that callbacks run reads something that is not noted
        self.kept_alive: list[Any] = []  # such as the tensors' memory
        self.bytes, self._most_bytes = 0, MOST_NEEDED_BYTES if is_needed else MOST_BYTES

    def holds(self) -> bool:
        return self.rest.hold() and self.usual.hold()

    def settle(self, drops_all: bool) -> list[Any]:
        """See `Facts.settle`."""
        self.is_loose = True
        return self.rest.settle(drops_all) + self.usual.settle(drops_all)

    def array(self, array: np.ndarray) -> None:
        entries = self.entries_for(array.nbytes)
        entries.equal(_ARRAY_FORM, array)
        if array.flags.forc:
            entries.contents(array if array.flags.c_contiguous else array.T, array)
        else:
            entries.equal(np.ndarray.tobytes, array)

    def tensor(self, tensor: Tensor) -> None:
        """For a dense tensor on the CPU. Its memory is read directly: `numpy()` would forbid it ever to be resized."""
        last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        entries, storage = self.entries_for(size), tensor.untyped_storage()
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
            self.kept_alive.append(storage)
            entries.contents((ctypes.c_char * size).from_address(tensor.data_ptr()), tensor)

    def entries_for(self, size: int) -> Facts:
        self.bytes += size
        if self.bytes > self._most_bytes:
            raise TooMuch
        return self.usual if size <= SMALL_BYTES else self.rest
