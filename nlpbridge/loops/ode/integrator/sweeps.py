"""Native routines for the derivatives of a compiled `odeint`, by sweeps over the tape of its steps.

The Jacobian carries tangents forward. For the Hessian of `seed · states`, a backward sweep first finds the weight of
each stage's rate. The forward sweep then adds up Sᵀ H S over the stages, where H is the Hessian of that weighted rate,
and S holds the tangents of its point.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.procedures import call
from nlpbridge.jit.subset import Flags, Floats, Longs, floats_at
from nlpbridge.loops.band import add_multiple
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.linearised import linearise, pull, push
from nlpbridge.loops.ode.integrator.workspace import (
    HEADER,
    NONE,
    OdeWorkspace,
    StepTangents,
    differentiate,
    fill,
    hold,
)


class Outputs(NamedTuple):
    """At time k, the entries from `starts[k]` on are read from `places`, and a Hessian's from `mirrors` too."""

    is_chained: int
    starts: Longs
    places: Longs
    mirrors: Longs
    values: Floats


class RateHessian(NamedTuple):
    """The entries of the rate's Hessian that matter. A side's code is its direction, or `~i` for state i."""

    listed: int
    entries: Longs
    first_codes: Longs  # by turn, as `StepTangents.forcing`; where this is a state, so is the second
    second_codes: Longs
    factors: Floats
    owners: Longs  # a state of the entry's block
    is_first: Flags  # from here on, for each state
    corners: Longs  # where its block's square begins in `sums`
    widths: Longs
    products: Floats  # H S
    size: int
    sums: Floats  # with its transpose, this makes the Hessian


class HessianSweep(NamedTuple):
    """`compute` is the procedure that fills `hessian` for `weights`, or zero in a sweep for the Jacobian."""

    compute: int
    weights: Floats
    hessian: Floats
    seed: Floats
    curvature: RateHessian


def first_order_only() -> HessianSweep:
    longs, floats = np.zeros(0, np.int64), np.zeros(0)
    curvature = RateHessian(0, longs, longs, longs, floats, longs, np.zeros(0, bool), longs, longs, floats, 0, floats)
    return HessianSweep(0, floats, floats, floats, curvature)


def sweep(w: OdeWorkspace, t: StepTangents, second: HessianSweep, operands: Floats, outputs: Outputs) -> None:
    """Fill the outputs, with NaN after a failure, or if the path meets a jump that moves."""
    tape = floats_at(w.words[at.TAPE]) if w.words[at.TAPE] else w.store
    is_possible = w.words[at.STATUS] == at.DONE and not w.words[at.HAS_JUMP]
    if is_possible and second.compute:
        is_possible = _backward(w, tape, second.seed, operands, outputs.is_chained)
    if not is_possible or not _forward(w, t, second, tape, operands, outputs):
        fill(outputs.values, outputs.starts[w.intervals + 1], math.nan)
    at.free_tape(w)


def _load(w: OdeWorkspace, tape: Floats, row: int) -> int:
    copy(tape, row + HEADER, w.stages, 0, w.tableau.stages * w.n)
    return linearise(w, tape[row + 1], tape[row + 2])


def _backward(w: OdeWorkspace, tape: Floats, seed: Floats, operands: Floats, is_chained: int) -> int:
    """Puts each step's weights on the tape, after its stages."""
    n, length, adjoint = w.n, HEADER + w.words[at.KEPT], w.y
    row = (w.words[at.STEPS] - 1) * length
    for interval in range(w.intervals - 1, -1, -1):
        hold(w, operands, interval)
        if is_chained or interval == w.intervals - 1:  # a chained seed has the later intervals' part already
            fill(adjoint, n, 0.0)
        add_multiple(adjoint, 0, 1.0, seed, (interval + 1) * n, n)
        while row >= 0 and tape[row] == float(interval):
            if not row:
                add_multiple(adjoint, 0, float(w.has_algebraic), seed, 0, n)
            if not _load(w, tape, row):
                return 0
            pull(w, adjoint, tape[row + 2], tape, row + HEADER + w.tableau.stages * n)
            row -= length
    return 1


def _forward(
    w: OdeWorkspace, t: StepTangents, second: HessianSweep, tape: Floats, operands: Floats, outputs: Outputs
) -> int:
    size, length, row = w.n * t.width, HEADER + w.words[at.KEPT], 0
    for time in range(w.intervals + 1):
        interval = max(time - 1, 0)
        hold(w, operands, interval)
        if not time or (outputs.is_chained and interval):
            _begin(w, t, second.curvature)
        # Only the step that finds the algebraic entries comes before the first time.
        stop = (w.words[at.STEPS] if time else w.has_algebraic) * length
        while row < stop and tape[row] == float(interval):
            if not _load(w, tape, row):
                return 0
            push(w, t, interval, tape[row + 2])
            if second.compute:
                _bend(w, t, second, interval, tape, row)
            copy(t.stages, (w.tableau.stages - 1) * size, t.state, 0, size)
            row += length
        sums = second.curvature.sums
        for k in range(outputs.starts[time], outputs.starts[time + 1]):
            place = outputs.places[k]
            outputs.values[k] = sums[place] + sums[outputs.mirrors[k]] if second.compute else t.state[place]
    return 1


def _begin(w: OdeWorkspace, t: StepTangents, curvature: RateHessian) -> None:
    fill(t.state, w.n * t.width, 0.0)
    fill(curvature.sums, curvature.size, 0.0)
    for i in range(w.n):
        if t.seeds[i] != NONE:
            t.state[i * t.width + t.seeds[i]] = 1.0


def _bend(w: OdeWorkspace, t: StepTangents, second: HessianSweep, interval: int, tape: Floats, row: int) -> None:
    """Add the part of one step's stages to the sums. An explicit method never uses the rate at its last."""
    n, c, width, stages = w.n, second.curvature, t.width, w.tableau.stages
    turn = interval % t.turns * c.listed
    for j in range(stages if w.tableau.is_implicit else stages - 1):
        differentiate(w, tape[row + 1] + w.tableau.nodes[j] * tape[row + 2], w.stages, j * n)
        copy(tape, row + HEADER + (stages + j) * n, second.weights, 0, n)
        call(second.compute)
        fill(c.products, n * width, 0.0)
        for k in range(c.listed):
            first, other = c.first_codes[turn + k], c.second_codes[turn + k]
            value, own = c.factors[k] * second.hessian[c.entries[k]], c.widths[c.owners[k]]
            if first < 0:
                add_multiple(c.products, ~first * width, value, t.stages, (j * n + ~other) * width, own)
            elif other < 0:
                add_multiple(
                    c.sums, c.corners[c.owners[k]] + first * own, value, t.stages, (j * n + ~other) * width, own
                )
            else:
                c.sums[c.corners[c.owners[k]] + first * own + other] += value
        for i in range(n):
            own = c.widths[i] if c.is_first[i] else 0
            for a in range(own):
                add_multiple(
                    c.sums, c.corners[i] + a * own, t.stages[(j * n + i) * width + a], c.products, i * width, own
                )
