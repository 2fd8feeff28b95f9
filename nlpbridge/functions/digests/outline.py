"""A function's *outline*: its digest, but with the floating-point numbers kept apart, to be compared up to rounding.

Another processor may round a constant such as `np.exp(times)` differently in its last bit. That changes the digest,
although the function is the same.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from nlpbridge.functions.digests.digest import DigestMode
from nlpbridge.functions.needs import Needs
from nlpbridge.irregular import irregular
from nlpbridge.nlp import Vector

ROUNDING, NARROW_ROUNDING = 1e-12, 1e-6  # relative differences, in double precision and in any lower one
ENTRIES_PER_SUM = 64  # an array is kept as weighted sums, so that a large one need not travel


class Outline(NamedTuple):
    digest: bytes
    numbers: Vector
    allowances: Vector

    def matches(self, other: Outline) -> bool:
        return self.digest == other.digest and bool((np.abs(self.numbers - other.numbers) <= self.allowances).all())


class OutlineMode(DigestMode):
    def __init__(self, needs: Needs) -> None:
        super().__init__(needs, {})
        self._floats: list[float] = []
        self._sums: list[Vector] = []
        self._allowances: list[Vector] = []

    def outline(self) -> Outline:
        digest, floats = self.digest(), np.array(self._floats)
        allowances = np.concatenate([ROUNDING * np.abs(floats), *self._allowances])
        return Outline(digest, np.concatenate([floats, *self._sums]), allowances)

    def digest(self) -> bytes:
        self._calls[:] = map(self._without_floats, self._calls)
        return super().digest()

    def _without_floats(self, token: Any) -> Any:
        if isinstance(token, list | tuple):
            return [self._without_floats(part) for part in token]
        if isinstance(token, dict):
            return self._without_floats(list(token.items()))
        if isinstance(token, complex):
            return self._without_floats([token.real, token.imag])
        if not (isinstance(token, float) and np.isfinite(token)):
            return token
        self._floats.append(token)
        return "float"

    def summary(self, array: np.ndarray) -> bytes:
        if array.dtype.kind not in "fc" or not array.size:
            return super().summary(array)
        entries = array.reshape(-1).view(array.real.dtype)
        rounding, is_finite = ROUNDING if entries.itemsize >= 8 else NARROW_ROUNDING, np.isfinite(entries)
        terms = np.where(is_finite, entries, 0.0) * ((2 + irregular(entries.size)) / (4 * ENTRIES_PER_SUM))
        starts = np.arange(0, terms.size, ENTRIES_PER_SUM)
        self._sums.append(np.add.reduceat(terms, starts))
        self._allowances.append(rounding * np.add.reduceat(np.abs(terms), starts))
        return super().summary(np.where(is_finite, 0.0, entries))
