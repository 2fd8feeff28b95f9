"""What the native integrator reads and writes, and how it calls the rate.

Each interval of `times` is crossed in a time s of its own, from 0 to 1. So the integrator sees the rate as a function
of one *point*, `[y, s, t0, t1, u, closed]`, which gives `(t1 - t0) rate(t, y, u)`, or the algebraic equations as they
are. All that follows s is *held* over the interval, and is copied from the *operands*,
`[start, times, inputs, closed]`. A derivative by a time is then like any other.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nlpbridge.irregular import irregular
from nlpbridge.jit.arrays import copy
from nlpbridge.jit.plans import Calls, bind, scratch
from nlpbridge.jit.procedures import call
from nlpbridge.jit.routines import C_LIBRARY, c_address, entry_address
from nlpbridge.jit.subset import Flags, Floats, Longs, Routine, call_address, floats_at
from nlpbridge.loops.band import Band, new_band
from nlpbridge.loops.ode.integrator.tableaux import METHODS, Tableau
from nlpbridge.nlp import Indices, Mask, Structure

# How an integration ends.
DONE, NOT_FINITE, STEP_VANISHED, TOO_MANY_STEPS, INCONSISTENT, OUT_OF_MEMORY = range(6)
# The entries of `OdeWorkspace.words`. A step's row on the tape has its interval, its s and its length, and then KEPT
# numbers, which begin with its stages. The tape lies in `store`, or on the heap at TAPE if it MAY_GROW.
STATUS, STEPS, KEPT, MAY_GROW, TAPE, CAPACITY, PROBE, INTERVAL, HAS_JUMP = range(9)
LANDMARK = 9  # the mark that flips at the next one, if that has been found
HEADER = 3
LONGEST_TAPE = 2**29  # numbers, or 4 GB
# The entries of `OdeWorkspace.numbers`. A position counts intervals; a pace and a last step are in the user's time.
POSITION, FAILED_AT, PACE, LAST_STEP, CONTRACTION, WATCHED_STEP, JUMP_AT, LAST_MARK = range(8)
# The entries of `RateMarks.values`; and, as bits, what a value in the rate may depend on.
MOVING, CROSSED, ROUNDED, COMPARED, MARKS = range(5)
ON_TIME, ON_STATE, VARIES, ON_TABLE = 1, 2, 4, 8

NONE = -1
ROUNDING = 16.0  # units in the last place
SAMPLES = 8  # of the rate in a step, which predict it at a landmark
DEEPEST = 52  # halvings of a step, in the search for a jump


@dataclass(frozen=True)
class OdeSettings:
    """One call's method and sizes. Arrays are kept as bytes, which can be hashed."""

    method: str
    algebraic_bytes: bytes
    rtol: float
    atol_bytes: bytes | None
    intervals: int
    input_size: int  # for one interval

    @property
    def n(self) -> int:
        return len(self.algebraic_bytes)

    @property
    def algebraic(self) -> Mask:
        return np.frombuffer(self.algebraic_bytes, bool)

    @property
    def tableau(self) -> Tableau:
        return METHODS[self.method]()


class Rate(NamedTuple):
    """Two procedures, which read `point`. The first fills `out`; the second, just after it, `entries`."""

    values: int
    jacobian: int
    point: Floats
    out: Floats
    entries: Floats


class RatePattern(NamedTuple):
    """The rate's Jacobian by the point. `places` gives each state's position in the band matrices."""

    size: int
    rows: Longs
    cols: Longs
    places: Longs


class Accuracy(NamedTuple):
    """See tolerances.py."""

    rtol: float
    has_atol: int
    rounding: float  # relative, of one evaluation of the rate
    atol: Floats
    irregular: Floats  # two directions
    guesses: Floats
    peaks: Floats
    needed: Floats
    terms: Floats  # the size of those that are added up in each rate
    hidden_terms: Floats
    noise: Floats
    allowed: Floats
    errors: Floats
    probe_peaks: Floats


class StepTangents(NamedTuple):
    """Derivatives in `width` directions, which are the columns of these matrices."""

    width: int
    seeds: Longs  # for each state, the direction that is its start, or NONE
    turns: int
    forcing: Longs  # likewise for the column of each of the Jacobian's entries; the intervals take its rows in turn
    state: Floats
    stages: Floats
    rates: Floats


class JumpWatch(NamedTuple):
    """See jumps.py. `values` is the rate's procedure, which also moves by `nudge` what the point does not hold."""

    is_on: int
    rounding: float  # relative, of the narrowest dtype that the state passes through
    values: int
    varies: Flags  # for each operand, whether it is differentiated
    nudge: Floats  # a relative size, the scale of an absolute one, and a factor for both
    irregular: Floats  # these three are like the point
    centre: Floats
    moves: Floats
    expected: Floats  # these five have an entry for each state
    smallest: Floats
    smallest_marked: Floats
    limits: Floats
    strays: Floats
    nearest: Floats  # these two for each side, too
    slopes: Floats
    windows: Floats
    window_marks: Floats
    starts: Floats
    depths: Longs
    was_rough: Longs


class RateMarks(NamedTuple):
    """Numbers that change exactly where some discrete decision in the rate does. `compute` reads the point.

    MOVING follows the comparisons and roundings whose place moves with what is differentiated, for jumps.py. The
    others are for landmarks.py, and of the time alone: the signs of its sums, unless they read a table; its roundings
    and searches in tables; and its comparisons.
    """

    has_moving: int
    has_landmarks: int
    compute: int
    values: Floats
    search: Floats
    cleared: Floats  # these two are like `values`
    credit: Floats
    samples: Floats


class OdeWorkspace(NamedTuple):
    n: int
    intervals: int
    held: int  # how many entries of the point follow s
    has_algebraic: int
    has_inputs: int
    sources: Longs  # where each held entry lies among the operands, in the first interval
    strides: Longs  # and how far it moves on in each
    algebraic: Flags
    tableau: Tableau
    rate: Rate
    pattern: RatePattern
    accuracy: Accuracy
    probe: StepTangents
    watch: JumpWatch
    marks: RateMarks
    stage_matrix: Band  # of the equations of all stages
    state_matrix: Band  # of one implicit Euler step
    euler: Floats  # that step's `Tableau.matrix`
    y: Floats
    slope: Floats  # the rate at y
    jacobian: Floats  # at y
    stage_jacobians: Floats
    stages: Floats
    rates: Floats
    increments: Floats  # the stages less y
    last_increments: Floats
    side: Floats
    store_size: int
    store: Floats
    words: Longs
    numbers: Floats
    realloc: int = c_address(C_LIBRARY.realloc)
    free: int = c_address(C_LIBRARY.free)


def band_order(n: int, rows: Indices, cols: Indices) -> tuple[Longs, int]:
    """A place for each state, such that those which act on each other lie close together; and how close."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee  # slow to load

    graph = sp.csr_array((np.ones(2 * len(rows), bool), (np.append(rows, cols), np.append(cols, rows))), (n, n))
    places = np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True)).astype(np.int64)
    return places, int(np.abs(places[rows] - places[cols]).max(initial=0))


def new_tangents(stages: int, width: int, seeds: Indices, forcing: Indices) -> StepTangents:
    size, tables = len(seeds) * width, (seeds.astype(np.int64), len(forcing), forcing.astype(np.int64).ravel())
    return StepTangents(int(width), *tables, np.zeros(size), np.zeros(stages * size), np.zeros(stages * size))


def new_watch(n: int, rate: Rate, varies: Mask | None, values: Any, epsilon: float) -> JumpWatch:
    """It is off if `varies` is None."""
    is_on, flags = varies is not None, np.array([] if varies is None else varies, bool)
    n, size = n * is_on, len(rate.point) * is_on
    by_state = [np.zeros(count * n) for count in (1, 1, 1, 1, 1, 2, 2, 5 * (DEEPEST + 2) + 9)]
    by_point = [irregular(size), np.zeros(size), np.zeros(size)]
    stack = [np.zeros(5 * (DEEPEST + 2) + 9), np.zeros(DEEPEST + 2), scratch(DEEPEST + 2), scratch(DEEPEST + 2)]
    return JumpWatch._make([int(is_on), ROUNDING * epsilon, values, flags, np.zeros(3), *by_point, *by_state, *stack])


def new_marks(
    n: int = 0, compute: Any = 0, values: Floats | None = None, has_moving: bool = False, has_landmarks: bool = False
) -> RateMarks:
    values = np.zeros(MARKS) if values is None else values
    scratches = (np.zeros(size) for size in (3, MARKS, MARKS, SAMPLES * n))
    return RateMarks._make([int(has_moving), int(has_landmarks), compute, values, *scratches])


def is_moving(dependence: int) -> bool:
    """Whether the place of a decision that depends on these moves with what is differentiated."""
    return bool(dependence & ON_STATE or (dependence & ON_TIME and dependence & VARIES))


def new_workspace(
    settings: OdeSettings,
    rate: Rate,
    structure: Structure,
    epsilon: float,
    store_size: int,
    watch: JumpWatch,
    marks: RateMarks,
) -> OdeWorkspace:
    """`structure` is that of the rate's Jacobian, and `epsilon` that of its dtype."""
    n, tableau, intervals, input_size = settings.n, settings.tableau, settings.intervals, settings.input_size
    rows, cols = (np.array(part, np.int64) for part in structure)
    places, reach = band_order(n, rows[cols < n], cols[cols < n])
    first_input, closed = n + intervals + 1, len(rate.point) - (n + 3 + input_size)
    inputs = first_input + np.arange(input_size)
    sources = np.r_[n, n + 1, inputs, first_input + intervals * input_size + np.arange(closed)]
    rounding, size, implicit = ROUNDING * epsilon, tableau.stages * n, tableau.is_implicit
    atol = np.zeros(n) if settings.atol_bytes is None else np.frombuffer(settings.atol_bytes)
    rtol, has_atol = max(settings.rtol, rounding), int(settings.atol_bytes is not None)
    stages, rates, increments, last_increments, side = np.zeros((5, size))
    return OdeWorkspace(
        n,
        intervals,
        len(sources),
        int(settings.algebraic.any()),
        int(input_size > 0),
        sources.astype(np.int64),
        np.repeat([1, input_size, 0], [2, input_size, closed]).astype(np.int64),
        settings.algebraic,
        tableau,
        rate,
        RatePattern(len(rows), rows, cols, places),
        Accuracy(rtol, has_atol, rounding, atol, irregular(2 * n), *np.zeros((9, n))),
        new_tangents(tableau.stages, 1, np.full(n, NONE), np.full((1, len(rows)), NONE)),
        watch,
        marks,
        new_band(size * implicit, max(reach * tableau.stages, tableau.stages - 1)),
        new_band(n * implicit, reach),
        # Any length would do for the Euler step that filters an error estimate. This one is about the customary one.
        np.abs(np.linalg.eigvals(tableau.matrix.reshape(tableau.stages, -1))).min(keepdims=True),
        np.zeros(n),
        np.zeros(n),
        np.zeros(len(rows)),
        np.zeros(tableau.stages * len(rows)),
        stages,
        rates,
        increments,
        last_increments,
        side,
        store_size,
        np.zeros(store_size),
        scratch(10),
        np.zeros(8),
    )


def one_call(routine: Routine, *arguments: Any) -> Calls:
    """The routines here are large, and a first solve waits for them to compile."""
    entry_address(routine, "light")
    return bind(routine, 0, 1, *arguments)


# Native routines.


def hold(w: OdeWorkspace, operands: Floats, interval: int) -> None:
    w.words[INTERVAL] = interval
    for k in range(w.held):
        w.rate.point[w.n + 1 + k] = operands[w.sources[k] + interval * w.strides[k]]


def span(w: OdeWorkspace) -> float:
    """The length of the interval that is held, in the user's time."""
    return w.rate.point[w.n + 2] - w.rate.point[w.n + 1]


def evaluate(w: OdeWorkspace, s: float, states: Floats, at: int, rates: Floats) -> int:
    """Put the rate of the state at `states[at:]` into `rates[at:]`. Returns whether both are finite."""
    if not is_finite(states, at, w.n):
        return 0
    call_at(w, w.rate.values, s, states, at)
    copy(w.rate.out, 0, rates, at, w.n)
    return is_finite(rates, at, w.n)


def differentiate(w: OdeWorkspace, s: float, states: Floats, at: int) -> None:
    """Fill the rate's `entries`."""
    call_at(w, w.rate.values, s, states, at)
    call(w.rate.jacobian)


def call_at(w: OdeWorkspace, procedure: int, s: float, states: Floats, at: int) -> None:
    """Put the state at `states[at:]` and `s` into the point, and call a procedure that reads it."""
    copy(states, at, w.rate.point, 0, w.n)
    w.rate.point[w.n] = s
    call(procedure)


def record(w: OdeWorkspace, interval: int, s: float, h: float) -> int:
    """Add the step that was just taken to the tape. Returns zero if memory ran out; a full store only stops filling."""
    words, tape, at = w.words, w.store, w.words[STEPS] * (HEADER + w.words[KEPT])
    words[STEPS] += 1
    end = at + HEADER + words[KEPT]
    if words[MAY_GROW]:
        if end > words[CAPACITY]:
            address = call_address(w.realloc, words[TAPE], 16 * end) if end <= LONGEST_TAPE else 0
            if not address:
                return 0
            words[TAPE], words[CAPACITY] = address, 2 * end
        tape = floats_at(words[TAPE])
    elif end > w.store_size:
        return 1
    tape[at], tape[at + 1], tape[at + 2] = float(interval), s, h
    copy(w.stages, 0, tape, at + HEADER, min(words[KEPT], w.tableau.stages * w.n))
    return 1


def free_tape(w: OdeWorkspace) -> None:
    call_address(w.free, w.words[TAPE])
    w.words[TAPE] = w.words[CAPACITY] = 0


def fill(target: Floats, count: int, value: float) -> None:
    for k in range(count):
        target[k] = value


def is_finite(values: Floats, at: int, count: int) -> int:
    for k in range(at, at + count):
        if not abs(values[k]) < math.inf:
            return 0
    return 1
