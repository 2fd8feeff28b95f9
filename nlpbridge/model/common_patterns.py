"""The patterns that a compiled engine shares with the one that stands in for it where a guard fails.

They are the compiled ones, filled in wherever a function that is known to branch could reach.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.compiler.stages.stage import full_rectangle, full_triangle
from nlpbridge.nlp import Indices, Mask, Structure, Vector


class CommonPatterns:
    """`branching` has the rows of each function that branches. The objective counts as row -1."""

    def __init__(self, compiled: Engine, branching: Sequence[slice]) -> None:
        self._compiled, self._has_branches = compiled, bool(branching)
        is_dense = np.zeros(1 + compiled.m, bool)
        for rows in branching:
            is_dense[rows.start + 1 : rows.stop + 1] = True
        self.dense_rows: Mask = is_dense[1:]
        self._patterns: dict[str, Structure] = {}
        self._places: dict[tuple[str, bool], tuple[Structure, Indices, Mask]] = {}

    def of(self, name: str) -> Structure:
        """The pattern of the "jacobian" or the "hessian"."""
        if name not in self._patterns:
            rows, columns = self._filled_in(name)
            rows.flags.writeable = columns.flags.writeable = False
            self._patterns[name] = rows, columns
        return self._patterns[name]

    def _filled_in(self, name: str) -> Structure:
        n = self._compiled.n
        if name == "hessian" and self._has_branches:
            return full_triangle(np.arange(n))
        compiled, dense = self._compiled.structure(name), np.flatnonzero(self.dense_rows)
        if name == "hessian" or not dense.size:
            return compiled
        return np.divmod(np.union1d(self._keys(compiled), self._keys(full_rectangle(dense, np.arange(n)))), n)

    def _keys(self, structure: Structure) -> Indices:
        return structure[0].astype(np.int64) * self._compiled.n + structure[1]

    def placed(self, name: str, engine: Engine, values: Vector, out: Vector | None) -> Vector | None:
        """Either engine's entries in the common pattern; None if one that is not zero lies outside it."""
        own, pattern, key = engine.structure(name), self.of(name), (name, engine is self._compiled)
        known = self._places.get(key)
        if known is None or known[0] is not own:
            keys, wanted = self._keys(pattern), self._keys(own)
            inside = np.isin(wanted, keys)
            known = self._places[key] = own, np.searchsorted(keys, wanted[inside]), inside
        _, places, inside = known
        if len(places) < len(values):
            if (np.abs(values[~inside]) > 0).any():
                return None
            values = values[inside]
        out = np.empty(len(pattern[0])) if out is None else out
        if out.shape != pattern[0].shape:
            raise ValueError(f"out must be a vector of length {len(pattern[0])}.")
        out.fill(0.0)
        out[places] = values
        return out
