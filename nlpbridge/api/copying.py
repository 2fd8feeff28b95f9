"""Copies a problem, closures and all, while its modules and tensors are copied by someone else.

A model may hold a network, and a Layer whose functions use that network. In a copy of the model they must use the
network's copy. `copy.deepcopy` and `pickle` keep such ties but cannot copy a closure, and cloudpickle is the other way
round. So cloudpickle packs everything but the shared objects, which are listed for the outer copier.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Sequence
from typing import Any

import cloudpickle
from torch import Tensor


class _Packer(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, kinds: tuple[type, ...]) -> None:
        super().__init__(stream)
        self._kinds = kinds
        self.shared: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, self._kinds) or (isinstance(value, Tensor) and not value.is_leaf):
            return None
        self.shared[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "state_in_a_copy"):  # its own pickle is meant for a worker, and cuts those ties
            return object.__new__, (type(value),), value.state_in_a_copy(), None, None, _set_state
        return super().reducer_override(value)


def _set_state(value: Any, state: dict[str, Any]) -> None:
    vars(value).update(state)


def packed(value: Any, kinds: tuple[type, ...]) -> tuple[bytes, list[int], list[Any]]:
    """The arguments for `unpacked`. The last lists the objects of these kinds, which are not in the bytes."""
    stream = io.BytesIO()
    packer = _Packer(stream, kinds)
    packer.dump(value)
    return stream.getvalue(), list(packer.shared), list(packer.shared.values())


def unpacked(pickled: bytes, keys: Sequence[int], shared: Sequence[Any]) -> Any:
    table = dict(zip(keys, shared, strict=True))

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, key: int) -> Any:
            return table[key]

    return Unpacker(io.BytesIO(pickled)).load()
