"""The evaluator behind a problem's flat callbacks, kept true to Python state and to the params.

A *round* of callbacks ends when one of them is called again. In a long series of calls with no change, the whole note
is compared once in each round, since that can take longer than a callback. The other calls compare its usual entries.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.api.instance import Instance
from nlpbridge.errors import warn
from nlpbridge.functions.notes.loose import take_loose_note
from nlpbridge.functions.notes.note import MOST_BYTES, Facts, Unproven
from nlpbridge.model.model import Capture, Model
from nlpbridge.nlp import Evaluator
from nlpbridge.pytorch.torch_internals import never_compiled

OBJECTIVE, GRADIENT, CONSTRAINTS, JACOBIAN, HESSIAN = (1 << k for k in range(5))
ANY = -1  # for what is no part of a round
# After a change, each call compares everything until this many calls or bytes have gone by, and for the FEW at least.
MOST_WHOLE_COMPARISONS, MOST_WHOLE_BYTES, FEW_COMPARISONS = 50, 2**23, 4
BULKY_SHARE = 0.03  # of the time, for a note that is paced
SECONDS_BEFORE_WARNING, CALLS_BEFORE_WARNING = 0.1, 50  # spent on looking without a note


class _Paced:
    """Facts with so much data that, in a long series of calls, its bytes are compared only now and then."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._due = facts, 0.0

    def hold(self) -> bool:
        started = time.perf_counter()
        if started < self._due:
            return self._facts.hold(with_contents=False)
        holds = self._facts.hold()
        pause = (time.perf_counter() - started) / BULKY_SHARE
        self._due = max(self._due, started - FEW_COMPARISONS * pause) + pause
        return holds


class _Bound(NamedTuple):
    model: Model
    latest: Capture  # the model's
    own: Capture  # the one for these params
    evaluator: Evaluator
    every_entry: Sequence[Facts | _Paced]  # of the notes of the functions and the params
    usual_entries: Sequence[Facts | _Paced]
    obstacle: str | None  # in words, why notes are lacking
    misses_live_inputs: bool  # so a call that is repeated is computed anew


class FlatView:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._bound: _Bound | None = None
        self._called = ANY  # a bit for each callback of this round
        self._whole_comparisons = 0  # that are still to be made
        self._latest_vectors: dict[int, Any] = {}  # by callback
        self._slow_calls, self._slow_seconds, self._has_warned = 0, 0.0, False

    def forget(self) -> None:
        """Let go of the notes."""
        self._bound = None

    def evaluator(self, callback: int = ANY, vector: Any = None) -> Evaluator:
        """`vector` is the callback's point, or what it multiplies."""
        bound = self._bound
        if bound is None or bound.obstacle is not None or bound.latest is not bound.model.capture:
            bound = self._bind()
            if not bound.misses_live_inputs:
                return bound.evaluator
        if bound.misses_live_inputs and vector is not None:
            if np.array_equal(vector, self._latest_vectors.get(callback, ())):
                bound.own.compilation.forget()
            self._latest_vectors[callback] = copy.copy(vector)
        self._whole_comparisons -= 1
        if self._called & callback:
            self._called, compared = callback, bound.every_entry
        else:
            self._called |= callback
            compared = bound.every_entry if self._whole_comparisons >= 0 else bound.usual_entries
        for entries in compared:
            if not entries.hold():
                return self._bind().evaluator
        return bound.evaluator

    def capture(self) -> Capture:
        self.evaluator()
        return (self._bound or self._bind()).own

    @never_compiled
    def _bind(self) -> _Bound:
        instance, model, started = self._instance, self._instance.model, time.perf_counter()
        try:
            notes, obstacle = [take_loose_note(instance.sources.values())] if instance.sources else [], None
        except Unproven as unproven:
            notes, obstacle = [], f"their params hold {unproven}"
        params = instance.read_params()
        own = model.follow(params)
        notes += own.watch.notes
        if not own.watch.notes:
            obstacle = own.watch.loose_obstacle or own.watch.obstacle
        usual = [note.usual for note in notes if note.usual]
        every = [*(_Paced(note.rest) if note.bytes > MOST_BYTES else note.rest for note in notes), *usual]
        misses_live_inputs = any(note.misses_live_inputs for note in notes)
        bound = _Bound(model, model.capture, own, own.evaluator(params), every, usual, obstacle, misses_live_inputs)
        if obstacle is not None and self._bound is not None and self._bound.own is own:
            self._announce_when_slow(obstacle, time.perf_counter() - started)
        affordable = MOST_WHOLE_BYTES // (1 + sum(note.bytes for note in notes))
        self._whole_comparisons = min(max(affordable, FEW_COMPARISONS), MOST_WHOLE_COMPARISONS)
        self._bound, self._called = bound, ANY
        return bound

    def _announce_when_slow(self, obstacle: str, seconds: float) -> None:
        self._slow_calls, self._slow_seconds = self._slow_calls + 1, self._slow_seconds + seconds
        is_slow = self._slow_calls >= CALLS_BEFORE_WARNING and self._slow_seconds > SECONDS_BEFORE_WARNING
        if is_slow and not self._has_warned:
            self._has_warned = True
            warn(
                f"Each flat callback spends {1e3 * self._slow_seconds / self._slow_calls:.2g} ms on seeing whether the "
                f"functions have changed, as {obstacle}. Move that out of them, or use solve(), which looks once."
            )
