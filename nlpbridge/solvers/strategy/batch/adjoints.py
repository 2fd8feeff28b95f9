"""Solves the KKT system of each solved item of a batch, for a Layer's backward pass.

The certificate's factors are from before its last step, and may have a shift. So they are refined against the matrix at
the final point. Only if that fails is this matrix factorised. An item is passed over wherever
`sensitivity.optimum.Optimum` might refuse it or warn.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import Flags, Floats, call_address, record_at
from nlpbridge.linalg import shelf
from nlpbridge.linalg.multifrontal import DONE, NOT_FINITE, System
from nlpbridge.linalg.sequence import Sequence
from nlpbridge.nlp import Mask
from nlpbridge.solvers.optimality import kkt_loops
from nlpbridge.solvers.optimality.kkt_loops import (
    CONVERGED,
    FIRST_LIFTED,
    LDL,
    PIVOT_THRESHOLD,
    REPLAYED,
    SEQUENCE,
    SOLVABLE,
    Kkt,
    curves_downward,
)
from nlpbridge.solvers.optimality.kkt_system import native
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.optimality.typical_matrix import take_typical_pivots
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.crew import Crew
from nlpbridge.solvers.strategy.batch.found import Refined
from nlpbridge.solvers.strategy.batch.items import Items, fetch
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.task.types import Task

logger = logging.getLogger(__name__)

MOST_GROWTH = 1e8  # of a solution of the scaled system over its right-hand side, if the matrix is clearly regular


class Adjoints(NamedTuple):
    items: Items
    refined: Refined
    right: Floats  # for each item, the variables' part; the rows' is zero
    solutions: Floats
    is_done: Flags  # at first, whether it is wanted
    is_factorised: Flags  # whether the certificate's factors did not serve
    irregular: Floats
    factorise_shifted: int  # the addresses of these routines of `kkt_loops.py`
    solve_to: int


def solve_adjoints(task: Task, answers: Answers, right: Floats, is_wanted: Mask, threads: int) -> tuple[Floats, Mask]:
    """For each wanted row of `right`, `K⁻¹ [row, 0]`, and whether that has been found. `task` is what was solved."""
    items, size = answers.items, answers.items.lower.size
    right = np.ascontiguousarray(right, np.float64).reshape(items.total, answers.n)
    solutions, is_done = np.zeros((items.total, size)), is_wanted.copy()
    routines = (c_address(native(each)) for each in (kkt_loops.factorise_shifted, kkt_loops.solve_to))
    is_factorised = np.zeros(items.total, bool)
    work = Adjoints(items, answers.found.refined, right, solutions, is_done, is_factorised, irregular(size), *routines)
    for _ in Crew(task, _solve_items, work, items.total, items.params.size, threads).rounds():
        pass
    if is_factorised.any():
        logger.debug(
            "slower route: the backward pass factorises %d of %d items again", is_factorised.sum(), items.total
        )
    return solutions, is_done


# The native side.


def _solve_items(lane: LaneRecord, work: Adjoints) -> int:
    words = lane.words
    while words[ln.NEXT] < words[ln.END]:
        status = _solve(lane, work, record_at(Steps, lane.steps).kkt, words[ln.NEXT])
        if _lacks_room(status):
            words[ln.SHORTAGE] = status
            return ln.SYSTEM_NEEDS_MEMORY
        words[ln.NEXT] += 1
        if ln.now(lane) >= words[ln.DEADLINE]:
            break
    return ln.GOING_ON


def _solve(lane: LaneRecord, work: Adjoints, kkt: Kkt, item: int) -> int:
    """Returns the status of a factorisation that has failed, or else DONE."""
    refined = work.refined
    if not work.is_done[item]:
        return DONE
    work.is_done[item] = 0
    if not refined.is_found[item] or refined.is_borderline[item] or not _restore(lane, work, kkt, item):
        return DONE
    status = _take_factors(work, kkt, item)
    if status == DONE and _solve_if_regular(work, kkt, item, CONVERGED):
        return DONE
    if not _lacks_room(status):
        status = call_address(work.factorise_shifted, kkt, 0.0, 0.0, PIVOT_THRESHOLD)
        work.is_factorised[item] = 1
    if status == DONE and not curves_downward(kkt):
        _solve_if_regular(work, kkt, item, SOLVABLE)
    elif _lacks_room(status):
        work.is_done[item] = 1  # it is tried again with more memory
    return status


def _lacks_room(status: int) -> int:
    return status != DONE and status != NOT_FINITE


def _take_factors(work: Adjoints, kkt: Kkt, item: int) -> int:
    """Returns as a factorisation does, with NOT_FINITE if none were kept."""
    e, kept, sequence = kkt.e, work.refined.factors, kkt.words[SEQUENCE]
    if shelf.kind_in(kept, item) == shelf.SEARCHED:
        kkt.words[REPLAYED] = 0
        return shelf.take_searched(kept, item, record_at(System, kkt.words[LDL]))
    if shelf.kind_in(kept, item) == shelf.EMPTY or not sequence:
        return NOT_FINITE
    fetch(work.items.lower, item, e.lower)
    fetch(work.items.upper, item, e.upper)
    status = take_typical_pivots(kkt.typical, sequence, e.lower, e.upper, kkt.matrix.values)
    if status != DONE:
        return status
    kkt.words[REPLAYED] = sequence
    return DONE if shelf.take_replayed(kept, item, record_at(Sequence, sequence)) else NOT_FINITE


def _solve_if_regular(work: Adjoints, kkt: Kkt, item: int, most_residual: float) -> int:
    """At a flat minimum, or with dependent rows, an irregular right-hand side has a vast solution or none."""
    e = kkt.e
    for k in range(e.size):
        kkt.right[k] = work.irregular[k] / kkt.scale[k] if kkt.unknowns[k] else 0.0
    is_regular = call_address(work.solve_to, kkt, SOLVABLE, SOLVABLE) != 0
    for k in range(e.size):
        is_regular &= abs(kkt.solution[k]) <= MOST_GROWTH * kkt.scale[k]
        kkt.right[k] = work.right[item * e.n + k] if k < e.n else 0.0
    work.is_done[item] = is_regular and call_address(work.solve_to, kkt, CONVERGED, most_residual) != 0
    for k in range(e.size * work.is_done[item]):
        work.solutions[item * e.size + k] = kkt.solution[k]
    return work.is_done[item]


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
