"""Solves the KKT system of each solved item of a batch, for a Layer's backward pass.

The certificate's matrix is factorised again, in its scales but at the final point and with no shift. That spares
keeping every item's factors. An item is passed over wherever `sensitivity.optimum.Optimum` might refuse it or warn.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import Flags, Floats, call_address, record_at
from nlpbridge.linalg.multifrontal import DONE, NOT_FINITE
from nlpbridge.nlp import Mask
from nlpbridge.solvers.optimality import kkt_loops
from nlpbridge.solvers.optimality.kkt_loops import FIRST_LIFTED, PIVOT_THRESHOLD, Kkt, curves_downward
from nlpbridge.solvers.optimality.kkt_system import native
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.crew import Crew
from nlpbridge.solvers.strategy.batch.found import Refined
from nlpbridge.solvers.strategy.batch.items import Items
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.task.types import Task

MOST_GROWTH = 1e8  # of a solution of the scaled system over its right-hand side, if the matrix is clearly regular


class Adjoints(NamedTuple):
    items: Items
    refined: Refined
    right: Floats  # for each item, the variables' part; the rows' is zero
    solutions: Floats
    is_done: Flags  # at first, whether it is wanted
    irregular: Floats
    factorise_shifted: int  # the addresses of these routines of `kkt_loops.py`
    solve: int


def solve_adjoints(task: Task, answers: Answers, right: Floats, is_wanted: Mask, threads: int) -> tuple[Floats, Mask]:
    """For each wanted row of `right`, `K⁻¹ [row, 0]`, and whether that has been found. `task` is what was solved."""
    items, size = answers.items, answers.items.lower.size
    right = np.ascontiguousarray(right, np.float64).reshape(items.total, answers.n)
    solutions, is_done = np.zeros((items.total, size)), is_wanted.copy()
    routines = (c_address(native(each)) for each in (kkt_loops.factorise_shifted, kkt_loops.solve))
    work = Adjoints(items, answers.found.refined, right, solutions, is_done, irregular(size), *routines)
    for _ in Crew(task, _solve_items, work, items.total, items.params.size, threads).rounds():
        pass
    return solutions, is_done


# The native side.


def _solve_items(lane: LaneRecord, work: Adjoints) -> int:
    words = lane.words
    while words[ln.NEXT] < words[ln.END]:
        status = _solve(lane, work, record_at(Steps, lane.steps).kkt, words[ln.NEXT])
        if status != DONE and status != NOT_FINITE:
            words[ln.SHORTAGE] = status
            return ln.SYSTEM_NEEDS_MEMORY
        words[ln.NEXT] += 1
        if ln.now(lane) >= words[ln.DEADLINE]:
            break
    return ln.GOING_ON


def _solve(lane: LaneRecord, work: Adjoints, kkt: Kkt, item: int) -> int:
    """Returns the status of a factorisation that has failed, or else DONE."""
    e, refined = kkt.e, work.refined
    if not work.is_done[item]:
        return DONE
    work.is_done[item] = 0
    if not refined.is_found[item] or refined.is_borderline[item] or not _restore(lane, work, kkt, item):
        return DONE
    status = call_address(work.factorise_shifted, kkt, 0.0, 0.0, PIVOT_THRESHOLD)
    if status != DONE and status != NOT_FINITE:
        work.is_done[item] = 1  # it is tried again with more memory
    if status != DONE or curves_downward(kkt) or not _is_regular(work, kkt):
        return status
    for k in range(e.size):
        kkt.right[k] = work.right[item * e.n + k] if k < e.n else 0.0
    work.is_done[item] = call_address(work.solve, kkt) != 0
    for k in range(e.size):
        work.solutions[item * e.size + k] = kkt.solution[k]
    return DONE


def _restore(lane: LaneRecord, work: Adjoints, kkt: Kkt, item: int) -> int:
    """The scaled matrix of `kkt_loops.factorise`. Returns whether the functions hold at the item's point."""
    e, points, first, scaled = kkt.e, work.refined.points, item * kkt.e.size, kkt.scaled
    for k in range(e.size):
        e.values[k], e.forces[k] = points.values[first + k], points.forces[first + k]
        kkt.scale[k] = work.refined.scales[first + k]
        kkt.unknowns[k] = kkt.scale[k] > 0.0
        scaled.values[scaled.entries - e.size + k] = 0.0 if kkt.unknowns[k] else 1.0 if k < e.n else -1.0
    if not (ln.take_params(lane, work.items, item) and ln.evaluate(lane, e)):
        return 0
    for at in range(scaled.entries - e.size):
        value = e.hessian.values[at] if at < e.hessian.entries else e.jacobian.values[at - e.hessian.entries]
        factor = kkt.scale[scaled.rows[at]] * kkt.scale[scaled.columns[at]]
        scaled.values[at] = kkt.shifted[at] = value * factor if factor > 0.0 else 0.0
    if kkt.words[FIRST_LIFTED] < e.n:
        _hold_idle_kinks(kkt)
    return 1


def _hold_idle_kinks(kkt: Kkt) -> None:
    """As `kkt_loops.factorise` does."""
    scaled, first, sums = kkt.scaled, kkt.scaled.entries - kkt.e.size, kkt.scratch
    for k in range(kkt.e.size):
        sums[k] = 0.0
    for at in range(first):
        sums[scaled.rows[at]] += abs(scaled.values[at])
        sums[scaled.columns[at]] += abs(scaled.values[at])
    for k in range(kkt.words[FIRST_LIFTED], kkt.e.n):
        scaled.values[first + k] = 1.0 if sums[k] == 0.0 else 0.0


def _is_regular(work: Adjoints, kkt: Kkt) -> int:
    """At a flat minimum, or with dependent rows, an irregular right-hand side has a vast solution or none."""
    for k in range(kkt.e.size):
        kkt.right[k] = work.irregular[k] / kkt.scale[k] if kkt.unknowns[k] else 0.0
    is_regular = call_address(work.solve, kkt) != 0
    for k in range(kkt.e.size):
        is_regular &= abs(kkt.solution[k]) <= MOST_GROWTH * kkt.scale[k]
    return is_regular
