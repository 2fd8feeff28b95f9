"""Native routines that keep the steps short enough for derivatives, while the state is at rest.

Any step follows an equilibrium exactly, but a long one gets the response to a disturbance wrong, and that is what a
derivative is. So from the start, and from each change of the inputs, a *probe* follows one infinitely small
disturbance, and its error limits the steps too. It ends once the state moves.
"""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.loops.band import add_multiple
from nlpbridge.loops.ode.integrator import implicit
from nlpbridge.loops.ode.integrator import workspace as at
from nlpbridge.loops.ode.integrator.linearised import linearise, push
from nlpbridge.loops.ode.integrator.tolerances import TINY, unit
from nlpbridge.loops.ode.integrator.workspace import OdeWorkspace, fill

REST = 1e-4  # the most that any entry moves in a step, beside its peak
SLACK, TIGHTEST = 100.0, 1e-9  # the probe's tolerance, beside rtol and at the least
OFF, NEW, ON = range(3)


def error_of(w: OdeWorkspace, s: float, h: float) -> float:
    """For a step that the state allows, the probe's error as a share of what it may be."""
    n, a, probe = w.n, w.accuracy, w.probe
    if w.words[at.PROBE] == OFF or not _is_at_rest(w) or not linearise(w, s, h):
        return math.nan
    if w.words[at.PROBE] == NEW:
        _disturb(w, h)
    push(w, probe, 0, h)
    errors, last = w.side, (w.tableau.stages - 1) * n
    if w.tableau.is_implicit:
        _slope(w)
        for k in range(last + n):
            probe.rates[k] = probe.stages[k] - probe.state[k % n]
        errors = w.rates
        implicit.estimate(w, h, errors, probe.rates, errors)
    else:
        fill(errors, n, 0.0)
        for j in range(w.tableau.stages):
            add_multiple(errors, 0, h * w.tableau.error[j], probe.rates, j * n, n)
    total, largest, tolerance = 0.0, 0.0, max(SLACK * a.rtol, TIGHTEST)
    for i in range(n):
        share = abs(errors[i]) / (tolerance * max(a.probe_peaks[i], abs(probe.stages[last + i])) + TINY)
        total, largest = total + share, max(largest, share)
    return largest if total < math.inf else math.nan


def advance(w: OdeWorkspace, error: float) -> None:
    """The step has been accepted. `error` is NaN if the probe did not take it."""
    if error != error:
        w.words[at.PROBE] = OFF
        return
    copy(w.probe.stages, (w.tableau.stages - 1) * w.n, w.probe.state, 0, w.n)
    for i in range(w.n):
        w.accuracy.probe_peaks[i] = max(w.accuracy.probe_peaks[i], abs(w.probe.state[i]))


def _is_at_rest(w: OdeWorkspace) -> int:
    for j in range(w.tableau.stages):
        for i in range(w.n):
            if abs(w.stages[j * w.n + i] - w.y[i]) > REST * w.accuracy.peaks[i] + w.accuracy.allowed[i]:
                return 0
    return 1


def _disturb(w: OdeWorkspace, h: float) -> None:
    state = w.probe.state
    for i in range(w.n):
        state[i] = unit(w, i) * w.accuracy.irregular[i]
    if w.has_algebraic:
        _slope(w)
        implicit.factorise_euler(w, 0.0)
        implicit.correction(w, w.rates, w.rates)
        add_multiple(state, 0, 1.0, w.rates, 0, w.n)
        implicit.factorise_euler(w, h)
    for i in range(w.n):
        w.accuracy.probe_peaks[i] = abs(state[i])
    w.words[at.PROBE] = ON


def _slope(w: OdeWorkspace) -> None:
    """Put the probe's rate at the step's start into `rates`, which an implicit method needs no longer."""
    fill(w.rates, w.n, 0.0)
    for entry in range(w.pattern.size):
        if w.pattern.cols[entry] < w.n:
            w.rates[w.pattern.rows[entry]] += w.jacobian[entry] * w.probe.state[w.pattern.cols[entry]]
