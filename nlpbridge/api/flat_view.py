"""The evaluator behind a problem's flat callbacks, kept true to Python state and to the params.

A *round* of callbacks ends when one of them is called again. The whole note is compared once in each round, since that
can take longer than a callback. The other calls compare its usual entries.
"""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from nlpbridge.api.instance import Instance
from nlpbridge.functions.notes.note import Facts, Note, Unproven
from nlpbridge.functions.notes.reach import take_note
from nlpbridge.model.model import Capture, Model
from nlpbridge.nlp import Evaluator

OBJECTIVE, GRADIENT, CONSTRAINTS, JACOBIAN, HESSIAN = (1 << k for k in range(5))
ANY = -1  # for what is no part of a round


class _Bound(NamedTuple):
    model: Model
    latest: Capture  # the model's
    own: Capture  # the one for these params
    evaluator: Evaluator
    every_entry: list[Facts]  # of the notes of the functions and the params
    usual_entries: list[Facts]


class FlatView:
    def __init__(self, instance: Instance) -> None:
        self._instance = instance
        self._bound: _Bound | None = None
        self._called = ANY  # a bit for each callback of this round

    def forget(self) -> None:
        """Read the params again, which matters where they cannot be noted."""
        self._bound = None

    def evaluator(self, callback: int = ANY) -> Evaluator:
        bound = self._bound
        if bound is None or bound.latest is not bound.model.capture:
            return self._bind().evaluator
        if self._called & callback:
            self._called, compared = callback, bound.every_entry
        else:
            self._called, compared = self._called | callback, bound.usual_entries
        for entries in compared:
            if not entries.hold():
                return self._bind().evaluator
        return bound.evaluator

    def capture(self) -> Capture:
        self.evaluator()
        return (self._bound or self._bind()).own

    def _bind(self) -> _Bound:
        instance, model = self._instance, self._instance.model
        notes: list[Note | None] = []
        with suppress(Unproven):
            notes += [take_note(instance.sources.values())] if instance.sources else []
        params = instance.read_params()
        own = model.variant(params)
        if own.watch.note is not None and not own.watch.is_quiet():
            own = model.refresh(params)
        found = [note for note in (*notes, own.watch.note) if note is not None]
        usual = [note.usual for note in found if note.usual]
        bound = _Bound(model, model.capture, own, own.evaluator(params), [note.rest for note in found] + usual, usual)
        self._bound, self._called = bound, ANY
        return bound
