"""What the native integrator reads and writes, and how it calls the rate.

Each interval of `times` is crossed in a time s of its own, from 0 to 1. So the integrator sees the rate as a function of
one *point*, `[y, s, t0, t1, u, shared]`, which gives `(t1 - t0) rate(t, y, u, ...)`, or the algebraic equations as they
are. All that follows s is held over the interval, and is copied from the *operands*, `[start, times, inputs, shared]`.
A derivative by a time is then like any other.
"""

from __future__ import annotations

import ctypes
import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import reverse_cuthill_mckee

from nlpbridge.irregular import irregular
from nlpbridge.jit.routines import c_address
from nlpbridge.jit.subset import Flags, Floats, Longs, call_address, floats_at
from nlpbridge.loops.ode.band import Band, new_band
from nlpbridge.loops.ode.tableaux import Tableau
from nlpbridge.nlp import Indices, Mask, Structure, Vector

_C_LIBRARY = ctypes.CDLL("msvcrt" if os.name == "nt" else None)

# How an integration ends.
DONE, NOT_FINITE, STEP_VANISHED, TOO_MANY_STEPS, INCONSISTENT, OUT_OF_MEMORY, INTERRUPTED = range(7)
# The entries of `Workspace.words`.
STATUS, STEPS, TAPE, CAPACITY, KEPT, IS_INTERRUPTED = range(6)
# The entries of `Workspace.numbers`. A position counts intervals; a pace and a last step are in the user's time.
POSITION, FAILED_AT, PACE, LAST_STEP, CONTRACTION = range(5)
# A step's row on the tape has its interval, its s and its length, and then as many of its stages' entries as are KEPT.
HEADER = 3
NO_TAPE = -1  # for KEPT
LONGEST_TAPE = 2**29  # numbers, or 4 GB

ROUNDING = 16.0  # units in the last place


@dataclass(frozen=True)
class Settings:
    """One call's method and sizes. The mask and `atol` are flat."""

    tableau: Tableau
    algebraic: Mask
    rtol: float
    atol: Vector | None
    intervals: int
    input_size: int  # for one interval

    @property
    def n(self) -> int:
        return len(self.algebraic)


class Rate(NamedTuple):
    """`run(job, point, out)` fills `out`, or returns something other than zero."""

    run: int
    values: int
    jacobian: int


class Pattern(NamedTuple):
    """The rate's Jacobian by the point. `places` gives each state's position in the band matrices."""

    count: int
    rows: Longs
    cols: Longs
    places: Longs


class Accuracy(NamedTuple):
    """See tolerances.py."""

    rtol: float
    has_atol: int
    rounding: float  # relative, of one evaluation of the rate
    atol: Floats
    guesses: Floats
    peaks: Floats
    needed: Floats
    terms: Floats
    noise: Floats
    allowed: Floats
    errors: Floats
    irregular: Floats  # two directions


class Workspace(NamedTuple):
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
    pattern: Pattern
    accuracy: Accuracy
    stage_matrix: Band  # of the equations of all stages
    state_matrix: Band  # of one implicit Euler step
    euler: Floats  # that step's `Tableau.matrix`
    point: Floats
    y: Floats
    slope: Floats  # the rate at y
    jacobian: Floats
    stages: Floats
    rates: Floats
    increments: Floats  # the stages less y
    last_increments: Floats
    side: Floats
    scratch: Floats
    words: Longs
    numbers: Floats
    realloc: int = c_address(_C_LIBRARY.realloc)
    free: int = c_address(_C_LIBRARY.free)


def band_order(n: int, rows: Indices, cols: Indices) -> Longs:
    """A place for each state, such that those which act on each other lie close together."""
    graph = sp.csr_array((np.ones(2 * len(rows), bool), (np.append(rows, cols), np.append(cols, rows))), (n, n))
    return np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True)).astype(np.int64)


def new_workspace(settings: Settings, rate: Rate, structure: Structure, shared: int, epsilon: float) -> Workspace:
    """`structure` is that of the rate's Jacobian, `shared` counts the last operands, and `epsilon` is the rate's."""
    n, tableau, intervals, input_size = settings.n, settings.tableau, settings.intervals, settings.input_size
    rows, cols = (np.array(part, np.int64) for part in structure)
    by_state = rows[cols < n], cols[cols < n]
    places = band_order(n, *by_state)
    reach = int(np.abs(places[by_state[0]] - places[by_state[1]]).max(initial=0))
    first_input = n + intervals + 1
    sources = np.r_[
        n, n + 1, first_input + np.arange(input_size), first_input + intervals * input_size + np.arange(shared)
    ]
    strides = np.repeat([1, input_size, 0], [2, input_size, shared])
    rounding, size, implicit = ROUNDING * epsilon, tableau.stages * n, tableau.is_implicit
    atol = np.zeros(n) if settings.atol is None else settings.atol
    accuracy = Accuracy(
        max(settings.rtol, rounding),
        int(settings.atol is not None),
        rounding,
        atol,
        *np.zeros((7, n)),
        irregular(2 * n).copy(),
    )
    # Any positive length would do for the Euler step that filters an error estimate. This one is customary.
    euler = np.abs(np.linalg.eigvals(tableau.matrix.reshape(tableau.stages, -1))).min(keepdims=True)
    return Workspace(
        n,
        intervals,
        len(sources),
        int(settings.algebraic.any()),
        int(input_size > 0),
        sources.astype(np.int64),
        strides.astype(np.int64),
        settings.algebraic,
        tableau,
        rate,
        Pattern(len(rows), rows, cols, places),
        accuracy,
        new_band(size * implicit, max(reach * tableau.stages, tableau.stages - 1)),
        new_band(n * implicit, reach),
        euler,
        np.zeros(n + 1 + len(sources)),
        *np.zeros((2, n)),
        np.zeros(len(rows)),
        *np.zeros((6, size)),
        np.zeros(6, np.int64),
        np.zeros(5),
    )


# Native routines.


def hold(w: Workspace, operands: Floats, interval: int) -> None:
    for k in range(w.held):
        w.point[w.n + 1 + k] = operands[w.sources[k] + interval * w.strides[k]]


def span(w: Workspace) -> float:
    """The length of the interval that is held, in the user's time."""
    return w.point[w.n + 2] - w.point[w.n + 1]


def call(w: Workspace, job: int, s: float, states: Floats, at: int, out: Floats) -> int:
    """Run one of the rate's jobs on the state that begins at `states[at]`. Returns whether that worked."""
    copy(states, at, w.point, 0, w.n)
    w.point[w.n] = s
    return not w.words[IS_INTERRUPTED] and not call_address(w.rate.run, job, w.point, out)


def evaluate(w: Workspace, s: float, states: Floats, at: int, rates: Floats) -> int:
    """Put the rate of `states[at:]` into `rates[at:]`. Returns whether both are finite."""
    if not is_finite(states, at, w.n) or not call(w, w.rate.values, s, states, at, w.scratch):
        return 0
    copy(w.scratch, 0, rates, at, w.n)
    return is_finite(rates, at, w.n)


def record(w: Workspace, interval: int, s: float, h: float) -> int:
    """Add the step that was just taken to the tape. Returns whether there was room."""
    words, kept = w.words, w.words[KEPT]
    words[STEPS] += 1
    if kept == NO_TAPE:
        return 1
    end = words[STEPS] * (HEADER + kept)
    if end > words[CAPACITY]:
        address = call_address(w.realloc, words[TAPE], 16 * end) if end <= LONGEST_TAPE else 0
        if not address:
            return 0
        words[TAPE], words[CAPACITY] = address, 2 * end
    tape, at = floats_at(words[TAPE]), end - HEADER - kept
    tape[at], tape[at + 1], tape[at + 2] = float(interval), s, h
    copy(w.stages, 0, tape, at + HEADER, kept)
    return 1


def free_tape(w: Workspace) -> None:
    call_address(w.free, w.words[TAPE])
    w.words[TAPE] = w.words[CAPACITY] = 0


def copy(source: Floats, at: int, target: Floats, to: int, count: int) -> None:
    for k in range(count):
        target[to + k] = source[at + k]


def fill(target: Floats, count: int, value: float) -> None:
    for k in range(count):
        target[k] = value


def is_finite(values: Floats, at: int, count: int) -> int:
    for k in range(at, at + count):  # noqa: SIM110
        if not abs(values[k]) < math.inf:
            return 0
    return 1
