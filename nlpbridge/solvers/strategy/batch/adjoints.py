"""Solves the KKT system of each solved item of a batch, for a Layer's backward pass.

The matrix is factorised again, which takes less than one more iteration, and spares keeping every item's factors. An
item is passed over wherever `sensitivity.optimum.Optimum` might refuse it or warn, so that this alone decides.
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
from nlpbridge.solvers.optimality.equations import DUST, TRUST, Equations, measure
from nlpbridge.solvers.optimality.kkt_loops import PIVOT_THRESHOLD, Kkt, curves_downward
from nlpbridge.solvers.optimality.kkt_system import SHIFT, native
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.crew import Crew
from nlpbridge.solvers.strategy.batch.items import Items, fetch
from nlpbridge.solvers.strategy.batch.lane import LaneRecord
from nlpbridge.solvers.strategy.batch.solve_loop import Found
from nlpbridge.solvers.task.types import Task

NEARLY_BORDERLINE = 1e-9  # a gap or a force, relative to its terms: a hundred times what `Optimum` warns of


class Adjoints(NamedTuple):
    items: Items
    found: Found
    right: Floats  # for each item, the variables' part; the rows' is zero
    solutions: Floats
    is_done: Flags
    irregular: Floats
    factorise: int  # the addresses of these routines of `kkt_loops.py`
    factorise_shifted: int
    solve: int


def solve_adjoints(task: Task, answers: Answers, right: Floats, threads: int) -> tuple[Floats, Mask]:
    """For each row of `right`, `K⁻¹ [row, 0]`, and whether that has been found. `task` is the one that was solved."""
    items, size = answers.items, answers.items.lower.size
    right = np.ascontiguousarray(right, np.float64).reshape(items.total, answers.n)
    solutions, is_done = np.zeros((items.total, size)), np.zeros(items.total, bool)
    routines = (c_address(native(each)) for each in (kkt_loops.factorise, kkt_loops.factorise_shifted, kkt_loops.solve))
    work = Adjoints(items, answers.found, right, solutions, is_done, irregular(size), *routines)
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
    e = kkt.e
    if not (work.found.is_refined[item] and _restore(lane, work, kkt, item)) or _may_be_borderline(kkt):
        return DONE
    status = call_address(work.factorise, kkt, 0.0, SHIFT)
    if status != DONE:
        return status
    if curves_downward(kkt) or not _is_regular(work, kkt):
        return DONE
    status = call_address(work.factorise_shifted, kkt, 0.0, 0.0, PIVOT_THRESHOLD)
    if status != DONE:
        return status
    for k in range(e.size):
        kkt.right[k] = work.right[item * e.n + k] if k < e.n else 0.0
    work.is_done[item] = call_address(work.solve, kkt) != 0
    for k in range(e.size):
        work.solutions[item * e.size + k] = kkt.solution[k]
    return DONE


def _restore(lane: LaneRecord, work: Adjoints, kkt: Kkt, item: int) -> int:
    """The system as the certificate left it. Returns whether the functions hold there."""
    e, found, first = kkt.e, work.found.refined, item * kkt.e.size
    fetch(work.items.lower, item, e.lower)
    fetch(work.items.upper, item, e.upper)
    for k in range(e.size):
        e.values[k], e.forces[k] = found.values[first + k], found.forces[first + k]
        e.least_terms[k], kkt.diagonal[k] = found.terms[first + k], 0.0
        kkt.unknowns[k] = (found.sides[first + k] == 0.0) == (k < e.n)
    if not (ln.take_params(lane, work.items, item) and ln.evaluate(lane, e)):
        return 0
    e.figures[TRUST] = 1.0
    measure(e)
    return 1


def _may_be_borderline(kkt: Kkt) -> int:
    """Whether a limit is touched, or nearly so, without being clearly pressed."""
    e, pressures, largest = kkt.e, kkt.scratch, 0.0
    _find_pressures(e, pressures)
    for k in range(e.n):
        largest = max(largest, abs(e.values[k]))
    for k in range(e.size):
        gap, is_held = min(e.values[k] - e.lower[k], e.upper[k] - e.values[k]), kkt.unknowns[k] != (k < e.n)
        is_touched = is_held or gap <= NEARLY_BORDERLINE * (
            abs(e.values[k]) + DUST * largest if k < e.n else e.terms[k]
        )
        if is_touched and not pressures[k] > 0.0 and e.lower[k] < e.upper[k]:
            return 1
    return 0


def _find_pressures(e: Equations, out: Floats) -> None:
    """Positive where a limit's force clearly counts in the equation of some variable."""
    for k in range(e.size):
        out[k] = abs(e.forces[k]) - NEARLY_BORDERLINE * e.terms[k] if k < e.n else 0.0
    for at in range(e.jacobian.entries):
        row, terms = e.n + e.jacobian.rows[at], e.terms[e.jacobian.columns[at]]
        out[row] = max(out[row], abs(e.jacobian.values[at] * e.forces[row]) - NEARLY_BORDERLINE * terms)


def _is_regular(work: Adjoints, kkt: Kkt) -> int:
    """An irregular right-hand side has no solution if the minimum is flat, or the held rows are dependent."""
    for k in range(kkt.e.size):
        kkt.right[k] = work.irregular[k] / kkt.scale[k] if kkt.unknowns[k] else 0.0
    return call_address(work.solve, kkt)
