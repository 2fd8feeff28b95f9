"""Shares the items of a batch out among threads, in rounds that are short, so that Ctrl-C is prompt."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from nlpbridge.jit.routines import Table, c_functions
from nlpbridge.jit.subset import Routine
from nlpbridge.process import followed_by
from nlpbridge.solvers.backends.interior.workspace import InteriorWorkspace
from nlpbridge.solvers.optimality.newton import Newton
from nlpbridge.solvers.strategy.batch.lane import DEADLINE, END, NEXT, Lane
from nlpbridge.solvers.task.types import Task

FIRST_ROUND, ROUND = 0.001, 0.05  # seconds. The first is on the caller's thread alone: a small batch needs no other
SHARES_PER_THREAD = 8  # so that the threads end together


@functools.cache
def without_gil(loop: Routine) -> Callable[[int, int], int]:
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)(c_functions(loop)[loop])


class Crew:
    """Runs `loop(lane, work)` until `total` items are done. The task's functions must be native.

    `prepare` gets each lane before its first item, and `collect` gets it, on its own thread, with each run of items.
    """

    def __init__(
        self,
        task: Task,
        loop: Routine,
        work: tuple[Any, ...],
        total: int,
        param_count: int,
        threads: int,
        prepare: Callable[[Lane], object] = lambda lane: None,
        collect: Callable[[Lane, range], object] = lambda lane, done: None,
    ) -> None:
        self._task, self._loop, self._work, self._param_count = task, without_gil(loop), Table(work), param_count
        self._threads, self._prepare, self._collect = threads, prepare, collect
        share = total if threads == 1 else math.ceil(total / (SHARES_PER_THREAD * threads))
        self._waiting = deque((first, min(first + share, total)) for first in range(0, total, share))
        self._lanes: list[Lane] = []
        self._spares: list[tuple[InteriorWorkspace, Newton]] = task.workspaces.pop(Crew, [])

    def rounds(self) -> Iterator[list[range]]:
        """The items that each round has dealt with."""
        task = self._task
        self._add_lane(InteriorWorkspace.take(task), Newton.take(task.workspaces, task.evaluator, task.bounds))
        yield self._run(self._lanes[0], _after(FIRST_ROUND))
        while busy := self._lanes_with_work():
            yield self._round(busy)
        # Not after an exception, which may have cut `grow` short.
        first, *others = self._lanes
        spares = self._spares + [(lane.interior, lane.newton) for lane in others]
        task.workspaces.update({InteriorWorkspace: first.interior, Newton: first.newton, Crew: spares})

    def _add_lane(self, interior: InteriorWorkspace, newton: Newton) -> Lane:
        lane = Lane(interior, newton, self._param_count, self._task.evaluator.is_quadratic())
        self._prepare(lane)
        self._lanes.append(lane)
        return lane

    def _lanes_with_work(self) -> list[Lane]:
        wanted = min(self._threads, len(self._waiting) + sum(not lane.is_idle for lane in self._lanes))
        first = self._lanes[0].interior
        while len(self._lanes) < wanted:
            interior, newton = self._spares.pop() if self._spares else (None, None)
            if interior is None or interior.ldl.tree is not first.ldl.tree:
                interior = first.clone()
            self._add_lane(interior, Newton.take({Newton: newton}, self._task.evaluator, self._task.bounds))
        return sorted(self._lanes, key=lambda lane: lane.is_idle)[:wanted]

    def _round(self, lanes: list[Lane]) -> list[range]:
        deadline = _after(ROUND)
        if len(lanes) == 1:
            return self._run(lanes[0], deadline)
        pool = ThreadPoolExecutor(len(lanes) - 1, "nlpbridge")

        def together() -> list[range]:
            others = [pool.submit(self._run, lane, deadline) for lane in lanes[1:]]
            return self._run(lanes[0], deadline) + [done for other in others for done in other.result()]

        return followed_by(pool.shutdown, together)

    def _run(self, lane: Lane, deadline: int) -> list[range]:
        words, dealt_with = lane.words, []
        with self._task.evaluator.native(True) as functions:
            assert functions is not None
            lane.bind(functions)
            words[DEADLINE] = deadline
            while self._has_items(lane):
                first = words.item(NEXT)
                lane.grow(self._loop(lane.address, self._work.address))
                dealt_with.append(range(first, words.item(NEXT)))
                self._collect(lane, dealt_with[-1])
                if time.time_ns() >= deadline:
                    break
        return dealt_with

    def _has_items(self, lane: Lane) -> bool:
        if lane.is_idle:
            try:
                lane.words[NEXT], lane.words[END] = self._waiting.popleft()
            except IndexError:
                return False
        return True


def _after(seconds: float) -> int:
    return time.time_ns() + int(1e9 * seconds)
