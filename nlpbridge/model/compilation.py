"""A recording as native code: its engine, and a second one that stands in at points where a guard fails.

The two share their patterns: the compiled ones, filled in wherever a function that is known to branch could reach.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from torch import Tensor

from nlpbridge.compiler.pipeline import Recording, compile_assumptions, with_eager
from nlpbridge.compiler.runtime.engine import Engine, GuardTests
from nlpbridge.compiler.stages.stage import full_rectangle, full_triangle
from nlpbridge.errors import ModelError
from nlpbridge.functions.plain_run import PlainFunctions
from nlpbridge.functions.user import UserFunction
from nlpbridge.nlp import Indices, Mask, Structure, Vector
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.torch_internals import outside_inference

logger = logging.getLogger(__name__)


class Compilation:
    """`on_branch` is called for a function that turns out to branch, though its other side had seemed only to raise."""

    def __init__(
        self, recording: Recording, engine: Engine, plain: PlainFunctions, on_branch: Callable[[UserFunction], None]
    ) -> None:
        self.recording, self.engine, self.plain, self.on_branch = recording, engine, plain, on_branch
        sizes = [node.size for node in recording.results.values()]
        ends = dict(zip(recording.results, accumulate(sizes), strict=True))
        # The objective counts as row -1.
        self.guarded_rows = {
            name: slice(ends[name] - 1 - found.value.size, ends[name] - 1)
            for name, found in recording.captured.items()
            if found.has_guards and found.value.size
        }
        first_rows = [rows.start + 1 for rows in self.guarded_rows.values()]
        engine.conditions = GuardTests(first_rows, partial(compile_assumptions, recording))
        self.branching = [name for name in self.guarded_rows if recording.captured[name].branch]
        is_dense = np.repeat([name in self.branching for name in recording.results], sizes)
        self.dense_rows: Mask = is_dense[1:]
        self.kept_alive: dict[Hashable, object] = {}  # other native code, which is to be freed along with this
        self._eager = set(self.branching)
        self._fallback: Engine | None = None
        self._branching_users = [user for user in plain.users if user.name in self._eager]
        self._patterns: dict[str, Structure] = {}
        self._places: dict[tuple[str, bool], tuple[Structure, Indices, Mask]] = {}

    def forget(self) -> None:
        for engine in (self.engine, self._fallback):
            if engine is not None:
                engine.forget()

    def fallback(self, failed: Sequence[str], x: Vector, params: Sequence[Tensor]) -> Engine | None:
        """The engine for a point at which these functions' compiled values are NaN; None if their true values are."""
        with self.engine.lock, outside_inference():
            for user in self.plain.users:
                if user.name in failed and user.name not in self._eager:
                    user.needs.expect_any_branch()
                    if not np.isnan(self.plain.values(x, params, [user.name])[user.name]).all():
                        self.on_branch(user)
                        self._fallback = None
                        self._eager.add(user.name)
            if self._eager.isdisjoint(failed):
                return None
            if self._fallback is None:
                logger.debug("slower route: the eager engine serves %s where a guard fails", ", ".join(self._eager))
                self._fallback = with_eager(self.recording, self._eager)
            return self._fallback

    def pattern(self, name: str) -> Structure:
        """The pattern of the "jacobian" or the "hessian" that covers both engines."""
        if name not in self._patterns:
            rows, columns = self._filled_in(name)
            rows.flags.writeable = columns.flags.writeable = False
            self._patterns[name] = rows, columns
        for user in self._branching_users if name == "hessian" else ():
            user.gradcheck(2)
        return self._patterns[name]

    def _filled_in(self, name: str) -> Structure:
        n = self.engine.n
        if name == "hessian" and self.branching:
            return full_triangle(np.arange(n))
        compiled, dense = self.engine.structure(name), np.flatnonzero(self.dense_rows)
        if name == "hessian" or not dense.size:
            return compiled
        return np.divmod(np.union1d(self._keys(compiled), self._keys(full_rectangle(dense, np.arange(n)))), n)

    def _keys(self, structure: Structure) -> Indices:
        return structure[0].astype(np.int64) * self.engine.n + structure[1]

    def placed(self, name: str, engine: Engine, values: Vector, out: Vector | None) -> Vector:
        """Either engine's entries of the Jacobian or the Hessian, in the common `pattern`."""
        own, pattern, key = engine.structure(name), self.pattern(name), (name, engine is self.engine)
        known = self._places.get(key)
        if known is None or known[0] is not own:
            keys, wanted = self._keys(pattern), self._keys(own)
            inside = np.isin(wanted, keys)
            known = self._places[key] = own, np.searchsorted(keys, wanted[inside]), inside
        _, places, inside = known
        if len(places) < len(values):
            if (np.abs(values[~inside]) > 0).any():
                culprits = " or ".join(map(faults.function_label, sorted(self._eager.difference(self.branching))))
                raise ModelError(
                    f"At this point {culprits} takes a branch that seemed only to raise, and its derivatives there do "
                    "not fit the sparsity pattern. Solve again, or call refresh(), for a pattern that covers it."
                )
            values = values[inside]
        out = np.empty(len(pattern[0])) if out is None else out
        if out.shape != pattern[0].shape:
            raise ValueError(f"out must be a vector of length {len(pattern[0])}.")
        out.fill(0.0)
        out[places] = values
        return out
