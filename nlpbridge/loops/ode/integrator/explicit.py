"""Native routines for one step of an explicit method whose last stage is the next step's first."""

from __future__ import annotations

from nlpbridge.jit.arrays import copy
from nlpbridge.loops.band import add_multiple
from nlpbridge.loops.ode.integrator.workspace import OdeWorkspace, evaluate, fill

NUDGE = 1e-7  # relative


def prepare(w: OdeWorkspace, s: float) -> int:
    """Find the rate at `y`, and the size of the terms in it. Returns whether it is finite."""
    n, a = w.n, w.accuracy
    if s > 0.0:
        copy(w.rates, (w.tableau.stages - 1) * n, w.slope, 0, n)
    elif not evaluate(w, s, w.y, 0, w.slope):
        return 0
    # There is no Jacobian to tell how much the state's rounding moves the rate, so a larger move is tried.
    for i in range(n):
        w.stages[i] = w.y[i] * (1.0 - NUDGE * (1.0 + a.irregular[i] * a.irregular[n + i]))
    is_inside = evaluate(w, s, w.stages, 0, w.rates)
    for i in range(n):
        a.terms[i] = abs(w.rates[i] - w.slope[i]) / NUDGE if is_inside else 0.0
    return 1


def attempt(w: OdeWorkspace, s: float, h: float) -> int:
    """Fill the stages, the errors and their noise. Returns whether all rates were finite."""
    n, a, tableau = w.n, w.accuracy, w.tableau
    copy(w.y, 0, w.stages, 0, n)
    copy(w.slope, 0, w.rates, 0, n)
    for stage in range(1, tableau.stages):
        fill(w.side, n, 0.0)
        for earlier in range(stage):
            add_multiple(w.side, 0, h * tableau.matrix[stage * tableau.stages + earlier], w.rates, earlier * n, n)
        for i in range(n):
            w.stages[stage * n + i] = w.y[i] + w.side[i]
        if not evaluate(w, s + tableau.nodes[stage] * h, w.stages, stage * n, w.rates):
            return 0
    for i in range(n):
        a.errors[i], a.noise[i] = 0.0, a.rounding * h * (a.terms[i] + a.hidden_terms[i])
    for stage in range(tableau.stages):
        add_multiple(a.errors, 0, h * tableau.error[stage], w.rates, stage * n, n)
    return 1
