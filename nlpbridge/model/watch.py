"""Spares a rerun of the functions while nothing that they can reach has changed."""

from __future__ import annotations

from collections.abc import Container

from nlpbridge.functions.notes.loose import take_loose_note, take_note_beside_live_code
from nlpbridge.functions.notes.note import Note, Unproven
from nlpbridge.functions.notes.reach import take_note
from nlpbridge.functions.plain_run import PlainFunctions


class Watch:
    """Keeps the note of a state in which the functions gave one capture's digests.

    A note is taken before a run, and is a proof only if it still holds afterwards:

        note = watch.before_run()
        if the run gives the capture's digests:
            watch.confirm(note, ...)
    """

    def __init__(self, plain: PlainFunctions, eager: Container[str]) -> None:
        self._eager = eager
        self._functions, self._users = [user.function for user in plain.users], plain.users
        self.note: Note | None = None  # the proof
        self.notes: list[Note] = []  # for the flat view: that, or else loose ones
        self.obstacle = self.loose_obstacle = ""  # in words, why there is no proof, and why no loose note either
        self._runs_without_note = 0

    def is_quiet(self) -> bool:
        """Whether the functions are proven to be what was captured."""
        note = self.note
        return note is not None and note.holds()

    def drop_notes(self) -> None:
        self.note, self.notes = None, []

    def before_run(self, is_needed: bool = False) -> Note | None:
        """Failing a proof, it is a loose note: for the first run, and whenever the flat view needs one."""
        # An obstacle seldom goes away, so it is looked for again only after 1, 2, 4, ... runs.
        runs = self._runs_without_note
        if not runs & (runs - 1):
            try:
                return take_note(self._functions)
            except Unproven as unproven:
                self.obstacle, self.loose_obstacle = f"they reach {unproven}", ""
        if (is_needed or not runs) and not self.loose_obstacle:
            try:
                return self._loose_note(is_needed)
            except Unproven as unproven:
                self.loose_obstacle = f"they reach {unproven}" if is_needed else ""
        return None

    def _loose_note(self, is_needed: bool) -> Note:
        try:
            return take_loose_note(self._functions, is_needed=is_needed)
        except Unproven:
            if not any(user.name in self._eager or user.needs.custom_functions for user in self._users):
                raise
        compiled, eager = (
            [user.function for user in self._users if (user.name in self._eager) == is_eager] for is_eager in (0, 1)
        )
        return take_note_beside_live_code(compiled, eager, is_needed)

    def confirm(self, note: Note | None, is_steady: bool, is_live: bool) -> None:
        """`is_live` says that callbacks run the functions too, and so will go on changing what this run has changed."""
        if note is not None and note.holds():
            self.notes = [note]
        elif note is not None:
            if not note.is_loose:
                self.obstacle = "they change something that they reach, such as a counter or a list"
            self.notes = self._settled(note, is_live)
        if any(user.needs.draws for user in self._users):
            note, self.obstacle = None, "they draw random numbers"
        self.note = note if note is not None and is_steady and not note.is_loose else None
        if self.note is None:
            self._runs_without_note += 1
        else:
            self._runs_without_note, self.obstacle = 0, ""

    def _settled(self, note: Note, is_live: bool) -> list[Note]:
        try:
            replacements = note.settle(drops_all=is_live)
            return [note, take_loose_note([], replacements)] if replacements else [note]
        except Unproven as unproven:
            self.loose_obstacle = f"they reach {unproven}"
            return []
