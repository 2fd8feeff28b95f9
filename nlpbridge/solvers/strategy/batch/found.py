"""Where the native loop stores each item's answer. The routines here are native."""

from __future__ import annotations

from typing import NamedTuple

from nlpbridge.jit.subset import Flags, Floats
from nlpbridge.linalg import sequence
from nlpbridge.linalg.shelf import Shelf
from nlpbridge.solvers.backends.interior import state as at
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.equations import FUN
from nlpbridge.solvers.optimality.newton_loops import Steps
from nlpbridge.solvers.strategy.batch import lane as ln
from nlpbridge.solvers.strategy.batch.lane import LaneRecord

# Positions in an item's figures.
VIOLATION, OPTIMALITY, ERROR, FACTORISATIONS, SEARCHES, LOG_START, LOGGED, HAD_DENSE_START = range(8)
ITERATION_SECONDS, VERDICT_SECONDS = 8, 9
CALLS, SECONDS, FIGURES = 10, 15, 20  # five of each, for `nlp.FUNCTIONS`


class Points(NamedTuple):
    """As in `Equations`."""

    fun: Floats
    values: Floats
    forces: Floats


class Refined(NamedTuple):
    """For a Layer: each point after the further steps that `sensitivity.optimum.Optimum` would take."""

    is_wanted: int
    is_found: Flags
    is_borderline: Flags  # whether a limit may be touched without being pressed
    points: Points
    scales: Floats  # of the certificate's latest matrix; zero outside its unknowns
    factors: Shelf  # of that matrix


class Found(NamedTuple):
    """Each array has a row for each item, which means nothing unless that is solved."""

    is_solved: Flags
    figures: Floats
    claimed_x: Floats  # the iteration's own point
    magnitudes: Floats
    certified: Points
    refined: Refined


def store_point(points: Points, item: int, steps: Steps) -> None:
    e, first = steps.kkt.e, item * steps.kkt.e.size
    points.fun[item] = e.figures[FUN]
    for k in range(e.size):
        points.values[first + k], points.forces[first + k] = e.values[k], steps.best.forces[k]


def store_answer(lane: LaneRecord, found: Found, item: int, s: SolveState, steps: Steps) -> None:
    """At a clean point."""
    size = s.n + s.m
    store_point(found.certified, item, steps)
    for k in range(size):
        found.magnitudes[item * size + k] = abs(steps.kkt.e.values[k]) if k < s.n else steps.kkt.e.terms[k]
    for k in range(s.n):
        found.claimed_x[item * s.n + k] = s.found.x[k]
    _store_figures(lane, found.figures, item * FIGURES, s, steps)
    found.is_solved[item] = 1


def _store_figures(lane: LaneRecord, figures: Floats, first: int, s: SolveState, steps: Steps) -> None:
    figures[first + ERROR] = s.numbers[at.ERROR]
    figures[first + HAD_DENSE_START] = float(lane.words[ln.DENSE_QP] and s.words[at.IS_WARM])
    figures[first + VIOLATION] = steps.numbers[loops.VIOLATION]
    figures[first + OPTIMALITY] = steps.numbers[loops.OPTIMALITY]
    figures[first + FACTORISATIONS] = float(s.words[at.FACTORISATIONS])
    figures[first + SEARCHES] = float(s.newton.counts[sequence.SEARCHES])
    for k in range(SECONDS - CALLS):
        figures[first + CALLS + k] = float(s.words[at.CALLS + k])
        figures[first + SECONDS + k] = s.numbers[at.SECONDS + k]
    used, logged = lane.words[ln.LOG_USED], s.words[at.LOGGED]
    figures[first + LOG_START], figures[first + LOGGED] = float(used), float(logged)
    for k in range(logged * at.LOG_COLUMNS):
        lane.log[used + k] = s.log[k]
    lane.words[ln.LOG_USED] += logged * at.LOG_COLUMNS
