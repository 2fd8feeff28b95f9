"""What the native loop has found for a batch. An item's Outcome is made only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from nlpbridge.linalg.analysis import Tree
from nlpbridge.linalg.shelf import empty_shelf
from nlpbridge.nlp import Bounds, Vector
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.driver import ENDINGS
from nlpbridge.solvers.backends.interior.entry import NAME
from nlpbridge.solvers.monitor.monitor import PARTS
from nlpbridge.solvers.strategy.batch import found as stored
from nlpbridge.solvers.strategy.batch.items import Items, vector_of
from nlpbridge.solvers.strategy.batch.lane import LOG_USED, Lane
from nlpbridge.solvers.task.types import Attempt, Outcome, Timing

DENSE_START = "as given, from the point that a dual active-set method found"


class Answers:
    """Plain arrays, with a row for each item. They keep no native code alive."""

    def __init__(self, items: Items, maximize: bool, refines: bool) -> None:
        self.items, self.n, self._sign = items, items.x0.size, -1.0 if maximize else 1.0
        total, size = items.total, items.lower.size
        reports = (np.zeros((total, width)) for width in (stored.FIGURES, self.n, size))
        flags, rows = np.zeros((3, total), bool), total * refines
        refined = stored.Refined(
            refines, flags[0], flags[1], _points(rows, size), np.zeros((rows, size)), empty_shelf(None, rows)
        )
        self.found = stored.Found(flags[2], *reports, _points(total, size), refined)  # type: ignore[call-arg, arg-type]
        self._logs: list[Vector] = [np.zeros(0)] * items.total

    def make_room_for_factors(self, tree: Tree) -> None:
        refined = self.found.refined._replace(factors=empty_shelf(tree, self.items.total))
        self.found = self.found._replace(refined=refined)

    def take_log(self, lane: Lane, done: range) -> None:
        """Empty the lane's log, which has these items' iterations."""
        self._logs[done.start : done.stop] = [lane.log[: lane.words[LOG_USED]].copy()] * len(done)
        lane.words[LOG_USED] = 0

    def bounds(self, item: int) -> Bounds:
        return Bounds.split(vector_of(self.items.lower, item), vector_of(self.items.upper, item), self.n)

    def fun(self, item: int) -> float:
        """With the user's sign."""
        return self._sign * self.found.certified.fun.item(item) + 0.0

    def outcome(self, item: int) -> Outcome:
        """Of a solved item, as a solve of it alone would give."""
        found, n, (status, message) = self.found, self.n, ENDINGS[at.CONVERGED]
        values, forces = found.certified.values[item].copy(), found.certified.forces[item].copy()
        figures = found.figures[item].tolist()
        nit = int(figures[stored.LOGGED]) - 1
        return Outcome(
            x=values[:n],
            fun=self.fun(item),
            constraints=values[n:],
            multipliers=forces[n:],
            bound_multipliers=forces[:n],
            status=status,
            message=message,
            nit=nit,
            solver=NAME,
            violation=figures[stored.VIOLATION],
            optimality=figures[stored.OPTIMALITY],
            history=_LoggedHistory(self._logs[item], int(figures[stored.LOG_START]), nit + 1, self._sign),
            timings=_timings(figures),
            raw={
                "x": found.claimed_x[item].copy(),
                "error": figures[stored.ERROR],
                "factorisations": int(figures[stored.FACTORISATIONS]),
                "searches": int(figures[stored.SEARCHES]),
            },
            attempts=[Attempt(NAME, DENSE_START if figures[stored.HAD_DENSE_START] else "as given", status, nit)],
            magnitudes=found.magnitudes[item].copy(),
        )


class _LoggedHistory(Mapping[str, Vector]):
    """A column of the log is copied out only when it is read."""

    _COLUMNS = {
        "fun": at.LOG_FUN,
        "violation": at.LOG_VIOLATION,
        "seconds": at.LOG_SECONDS,
        "dual_infeasibility": at.LOG_DUAL_INFEASIBILITY,
        "barrier": at.LOG_BARRIER,
    }

    def __init__(self, log: Vector, first: int, iterates: int, sign: float) -> None:
        self._log, self._sign = log[first : first + iterates * at.LOG_COLUMNS], sign

    def __getitem__(self, name: str) -> Vector:
        return (self._sign if name == "fun" else 1.0) * self._log[self._COLUMNS[name] :: at.LOG_COLUMNS] + 0.0

    def __iter__(self) -> Iterator[str]:
        return iter(self._COLUMNS)

    def __len__(self) -> int:
        return len(self._COLUMNS)


def _points(total: int, size: int) -> stored.Points:
    return stored.Points(np.zeros(total), np.zeros((total, size)), np.zeros((total, size)))


def _timings(figures: list[float]) -> dict[str, Timing]:
    seconds, calls = figures[stored.SECONDS :], map(int, figures[stored.CALLS : stored.SECONDS])
    solver = max(figures[stored.ITERATION_SECONDS] - sum(seconds), 0.0)
    timings = map(Timing, (0.0, solver, *seconds, 0.0, figures[stored.VERDICT_SECONDS]), (1, 1, *calls, 0, 1))
    return dict(zip(PARTS, timings, strict=True))
