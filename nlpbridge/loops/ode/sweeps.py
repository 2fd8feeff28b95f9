"""Native routines that carry derivatives through Radau's steps."""

from __future__ import annotations

import math

from nlpbridge.jit.subset import Floats
from nlpbridge.loops.ode import band
from nlpbridge.loops.ode.implicit import factorise
from nlpbridge.loops.ode.workspace import Workspace, fill


def solve_defects(
    w: Workspace, steps: int, lengths: Floats, jacobians: Floats, vector: Floats, transposed: int
) -> None:
    """Overwrite `vector`, shaped (steps, stages, n), with its product with the inverse of the defects' Jacobian."""
    n, stages, places, count = w.n, w.tableau.stages, w.pattern.places, w.pattern.count
    fill(w.y, n, 0.0)  # what one step hands to the next
    for turn in range(steps):
        step = steps - 1 - turn if transposed else turn
        if not factorise(w, w.stage_matrix, w.tableau.matrix, lengths[step], jacobians, step * stages * count, count):
            fill(vector, steps * stages * n, math.nan)
            return
        for j in range(stages):
            for i in range(n):
                share = float(j == stages - 1) if transposed else start_factor(w, i, j)
                w.side[places[i] * stages + j] = vector[(step * stages + j) * n + i] + share * w.y[i]
        if transposed:
            band.solve_transposed(w.stage_matrix, w.side)
        else:
            band.solve(w.stage_matrix, w.side, 1)
        fill(w.y, n, 0.0)
        for j in range(stages):
            for i in range(n):
                vector[(step * stages + j) * n + i] = w.side[places[i] * stages + j]
                share = start_factor(w, i, j) if transposed else float(j == stages - 1)
                w.y[i] += share * w.side[places[i] * stages + j]


def start_factor(w: Workspace, i: int, stage: int) -> float:
    """How much of the state at a step's start the stage's equation for entry i takes."""
    total = 0.0
    for k in range(0 if w.algebraic[i] else w.tableau.stages):
        total += w.tableau.matrix[stage * w.tableau.stages + k]
    return total
