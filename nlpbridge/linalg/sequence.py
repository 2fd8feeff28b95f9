"""Factorises the matrices of one solve, one after another, with the same pivots for as long as they are good.

Where fronts are small, finding pivots and assembling fronts take longer than the arithmetic. So the order that a search
found is made into a schedule, and replayed on the next matrices. When a pivot is poor, there is a fresh search.

A sequence begins with `forget`, and nothing from before it can change a result.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from nlpbridge.jit.subset import Floats, Longs, call_address
from nlpbridge.linalg.front import NEGATIVE, SCALED, ZERO
from nlpbridge.linalg.multifrontal import DONE, System
from nlpbridge.linalg.replay import POOR, ReplayedFactors, replay, substitute_replayed
from nlpbridge.linalg.schedule import WIDEST_BLOCK, Schedule, Scratch, empty_schedule, empty_scratch, make_schedule

# Positions in `Sequence.counts`.
IN_USE = 0  # the schedule that made the latest factors and is tried on the next matrix; a caller may choose another
SEARCHES, REPLAYS = 1, 2  # in this sequence
UNUSED_SEARCHES, SERVED = 3, 4  # searches since the latest schedule was made, and matrices that it has factorised
SETBACKS, COUNTS = 5, 6  # successive schedules that did not repay their making
NO_SCHEDULE, LATEST, STANDARD = range(3)

SPARE, MOST_TARGETS = 2.0, 10**8  # room for the fill of delayed pivots; and the most in all
REPAID_AFTER = 3  # replays
LEAST_PIVOT = 1e-5  # times the threshold: how much of a pivot's terms must be left after they cancel


class Sequence(NamedTuple):
    system: System
    counts: Longs
    latest: Schedule
    standard: Schedule  # from `set_standard`; it outlasts a sequence, so its values must not come from one
    scratch: Scratch
    factors: ReplayedFactors
    threshold: Floats  # one number: the latest
    search: int  # the addresses of `multifrontal.factorise` and `substitution.substitute`
    substitute: int


def forget(counts: Longs, tallies: Longs) -> None:
    for k in range(COUNTS):
        counts[k] = 0
    tallies[SCALED] = 0


def allocate(system: System, is_worthwhile: bool, search: int, substitute: int) -> Sequence:
    """The room for schedules depends on the pattern alone. Memory that is never touched costs nothing."""
    size, pivots, rows = system.tree.size, system.tree.pivot_count.astype(float), np.diff(system.tree.index_start)
    places = int(SPARE * (pivots @ (rows - pivots / 2 + 0.5))) + 64
    targets = int(SPARE * (rows**3.0 - (rows - pivots) ** 3).sum() / 6) + places
    if not is_worthwhile or targets > MOST_TARGETS:
        size = places = targets = 0
    entries = system.entries if places else 0
    latest, standard = (empty_schedule(size, entries, places, targets) for _ in range(2))
    factors = ReplayedFactors(np.empty(places + 4), np.empty(size), np.empty(WIDEST_BLOCK * size), np.empty(size))
    counts, scratch = np.zeros(COUNTS, np.int64), empty_scratch(size, entries)
    return Sequence(system, counts, latest, standard, scratch, factors, np.zeros(1), search, substitute)


def set_standard(sequence: Sequence, values: Floats, threshold: float) -> int:
    """Take the pivots for these typical values. Returns as `factorise` does, but leaves no factors to solve with."""
    sequence.standard.block_count[0] = sequence.system.factors.tallies[SCALED] = 0
    if not sequence.standard.most_places:
        return DONE
    status = call_address(sequence.search, sequence.system, values, threshold)
    if status == DONE:
        make_schedule(sequence.system, sequence.standard, sequence.scratch)
    sequence.system.factors.tallies[SCALED] = 0
    return status


def replay_standard(sequence: Sequence, values: Floats, least: float) -> int:
    """Factorise by the standard pivots alone. Returns whether each has kept `least` of its terms."""
    return _replay(sequence, STANDARD, values, least)


def _replay(sequence: Sequence, schedule: int, values: Floats, least: float) -> int:
    system, plan = sequence.system, sequence.latest if schedule == LATEST else sequence.standard
    size, tallies = system.tree.size, system.factors.tallies
    negative = replay(plan, sequence.factors, size, system.entries, values, least) if plan.block_count[0] else POOR
    sequence.counts[IN_USE] = NO_SCHEDULE if negative == POOR else schedule
    if negative != POOR:
        tallies[NEGATIVE], tallies[ZERO], tallies[SCALED] = negative, 0, 0
    return negative != POOR


def factorise(sequence: Sequence, values: Floats, threshold: float) -> int:
    """As `multifrontal.factorise`, with the same tallies."""
    system, counts = sequence.system, sequence.counts
    if threshold > sequence.threshold[0] and counts[SEARCHES] + counts[REPLAYS]:  # the caller wants better pivots
        counts[IN_USE], counts[UNUSED_SEARCHES] = NO_SCHEDULE, 0
    sequence.threshold[0] = threshold
    # The first matrix is often unlike the others, and many short sequences would not repay a schedule.
    is_due = counts[SEARCHES] >= 2 and counts[UNUSED_SEARCHES] >= 1 << counts[SETBACKS]
    if counts[IN_USE] == NO_SCHEDULE and is_due and sequence.latest.most_places:
        make_schedule(system, sequence.latest, sequence.scratch)
        counts[IN_USE], counts[UNUSED_SEARCHES], counts[SERVED], counts[SETBACKS] = LATEST, 0, 0, counts[SETBACKS] + 1
    if counts[IN_USE] != NO_SCHEDULE and _replay(sequence, counts[IN_USE], values, LEAST_PIVOT * threshold):
        counts[REPLAYS], counts[SERVED] = counts[REPLAYS] + 1, counts[SERVED] + 1
        if counts[SERVED] >= REPAID_AFTER:
            counts[SETBACKS] = 0
        return DONE
    status = call_address(sequence.search, system, values, threshold)
    if status == DONE:
        counts[SEARCHES], counts[UNUSED_SEARCHES] = counts[SEARCHES] + 1, counts[UNUSED_SEARCHES] + 1
    return status


def substitute(sequence: Sequence, x: Floats) -> None:
    if sequence.counts[IN_USE] == NO_SCHEDULE:
        call_address(sequence.substitute, sequence.system, x)
    else:
        plan = sequence.latest if sequence.counts[IN_USE] == LATEST else sequence.standard
        substitute_replayed(plan, sequence.factors, sequence.system.tree.size, x)
