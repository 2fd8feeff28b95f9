"""Spares a rerun of the functions while nothing that they can reach has changed."""

from __future__ import annotations

from nlpbridge.functions.notes.note import Note, Unproven
from nlpbridge.functions.notes.reach import take_note
from nlpbridge.functions.plain_run import PlainFunctions


class Watch:
    """Keeps the note of a state in which the functions gave one capture's digests.

    A note is taken before a run, and counts only if it still holds afterwards:

        note = watch.before_run()
        if the run gives the capture's digests:
            watch.confirm(note)
    """

    def __init__(self, plain: PlainFunctions) -> None:
        self._plain = plain
        self.note: Note | None = None
        self.obstacle = ""  # in words, why there is no note
        self._runs_without_note = 0

    def is_quiet(self) -> bool:
        """Whether the functions are proven to be what was captured."""
        note = self.note
        return note is not None and note.holds()

    def before_run(self) -> Note | None:
        # An obstacle seldom goes away, so it is looked for again only after 1, 2, 4, ... runs.
        runs = self._runs_without_note
        if runs & (runs - 1):
            return None
        try:
            return take_note(user.function for user in self._plain.users)
        except Unproven as unproven:
            self.obstacle = f"they reach {unproven}"
            return None

    def confirm(self, note: Note | None) -> None:
        if any(user.needs.draws for user in self._plain.users):
            note, self.obstacle = None, "they draw random numbers"
        elif note is not None and not note.holds():
            note, self.obstacle = None, "they change something that they reach, such as a counter or a list"
        self.note = note
        if note is None:
            self._runs_without_note += 1
        else:
            self._runs_without_note, self.obstacle = 0, ""
