"""What differs between the items of a batch, as native code reads it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.nlp import Vector


class PerItem(NamedTuple):
    """A vector for each item: `common`, with the item's row of `values` at `places`."""

    size: int
    common: Floats
    varying: int
    places: Longs
    values: Floats


class Items(NamedTuple):
    """`params` is as `NativeFunctions.params_job` takes them. The limits are the variables' and then the rows'."""

    total: int
    params: PerItem
    lower: PerItem
    upper: PerItem
    x0: PerItem
    is_warm: int
    multipliers: PerItem
    bound_multipliers: PerItem


def joined(pieces: Sequence[Floats]) -> PerItem:
    """Pieces end to end. A vector serves every item, and a matrix has a row for each."""
    common = np.concatenate([np.zeros(0), *(piece if piece.ndim == 1 else piece[0] for piece in pieces)])
    varies = np.repeat(np.array([piece.ndim == 2 for piece in pieces], bool), [piece.shape[-1] for piece in pieces])
    values = np.concatenate([piece for piece in pieces if piece.ndim == 2] or [np.zeros((0, 0))], 1, dtype=np.float64)
    return PerItem(common.size, common, values.shape[1], np.flatnonzero(varies).astype(np.int64), values.ravel())


def stacked(vectors: Sequence[Vector]) -> PerItem:
    """From each item's vector."""
    is_shared = all(vector is vectors[0] for vector in vectors)
    return joined([vectors[0] if is_shared else np.array(vectors)])


def vector_of(source: PerItem, item: int) -> Vector:
    vector = source.common.copy()
    vector[source.places] = source.values[item * source.varying : (item + 1) * source.varying]
    return vector


def fetch(source: PerItem, item: int, out: Floats) -> None:
    """`vector_of`, as a native routine."""
    for k in range(source.size):
        out[k] = source.common[k]
    for k in range(source.varying):
        out[source.places[k]] = source.values[item * source.varying + k]
