"""Native routines that carry derivatives through one step, whose stages are in `OdeWorkspace.stages`."""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.subset import Floats
from nlpbridge.loops import band
from nlpbridge.loops.band import add_multiple
from nlpbridge.loops.ode.integrator.implicit import factorise, weight
from nlpbridge.loops.ode.integrator.workspace import NONE, OdeWorkspace, StepTangents, differentiate, fill


def linearise(w: OdeWorkspace, s: float, h: float) -> int:
    """Find the rate's Jacobian at each stage, and factorise what an implicit method needs. Returns whether it could."""
    tableau, count = w.tableau, w.pattern.size
    for j in range(tableau.stages):
        differentiate(w, s + tableau.nodes[j] * h, w.stages, j * w.n)
        copy(w.rate.entries, 0, w.stage_jacobians, j * count, count)
    return not tableau.is_implicit or factorise(w, w.stage_matrix, tableau.matrix, h, w.stage_jacobians, 0, count)


def push(w: OdeWorkspace, t: StepTangents, interval: int, h: float) -> None:
    """The stages' tangents, from those of the state at the step's start."""
    n, stages, width, places = w.n, w.tableau.stages, t.width, w.pattern.places
    rows, cols, count, size = w.pattern.rows, w.pattern.cols, w.pattern.size, w.n * t.width
    fill(t.rates, stages * size, 0.0)
    for j in range(stages):
        copy(t.state, 0, t.stages, j * size, size)
        if not w.tableau.is_implicit:
            for earlier in range(j):
                add_multiple(
                    t.stages, j * size, h * w.tableau.matrix[j * stages + earlier], t.rates, earlier * size, size
                )
        for entry in range(count):
            row, value = rows[entry], w.stage_jacobians[j * count + entry]
            to, direction = j * n + row, t.forcing[interval % t.turns * count + entry]
            if w.tableau.is_implicit:  # the right side of the equations for the stages' increments
                to, value = places[row] * stages + j, value * weight(w, row, h)
            if cols[entry] < n:
                add_multiple(t.rates, to * width, value, t.stages, (j * n + cols[entry]) * width, width)
            elif direction != NONE:
                t.rates[to * width + direction] += value
    if w.tableau.is_implicit:
        band.solve(w.stage_matrix, t.rates, width)
        for j in range(stages):
            for i in range(n):
                add_multiple(t.stages, (j * n + i) * width, 1.0, t.rates, (places[i] * stages + j) * width, width)


def pull(w: OdeWorkspace, adjoint: Floats, h: float, weights: Floats, at: int) -> None:
    """Take the state's adjoint back to the step's start. Those of the stages' rates go to `weights[at:]`."""
    n, stages, places, count = w.n, w.tableau.stages, w.pattern.places, w.pattern.size
    fill(w.side, stages * n, 0.0)
    if w.tableau.is_implicit:
        for i in range(n):
            w.side[places[i] * stages + stages - 1], adjoint[i] = adjoint[i], 0.0
        band.solve_transposed(w.stage_matrix, w.side)
        for i in range(n):
            for j in range(stages):
                weights[at + j * n + i] = weight(w, i, h) * w.side[places[i] * stages + j]
                adjoint[i] += start_factor(w, i, j) * w.side[places[i] * stages + j]
        return
    copy(adjoint, 0, w.side, (stages - 1) * n, n)
    for j in range(stages - 2, -1, -1):
        for i in range(n):
            weights[at + j * n + i] = 0.0
        for later in range(j + 1, stages):
            add_multiple(weights, at + j * n, h * w.tableau.matrix[later * stages + j], w.side, later * n, n)
        for entry in range(count):
            row, col = w.pattern.rows[entry], w.pattern.cols[entry]
            if col < n:
                w.side[j * n + col] += w.stage_jacobians[j * count + entry] * weights[at + j * n + row]
        add_multiple(adjoint, 0, 1.0, w.side, j * n, n)


def start_factor(w: OdeWorkspace, i: int, stage: int) -> float:
    """How much of the state at a step's start is in an implicit stage's equation for entry i."""
    total = 0.0
    for k in range(0 if w.algebraic[i] else w.tableau.stages):
        total += w.tableau.matrix[stage * w.tableau.stages + k]
    return total


def solve_defects(
    w: OdeWorkspace, steps: int, lengths: Floats, jacobians: Floats, vector: Floats, transposed: int
) -> None:
    """Overwrite `vector`, shaped (steps, stages, n), with its product with the inverse of the defects' Jacobian."""
    n, stages, places, count = w.n, w.tableau.stages, w.pattern.places, w.pattern.size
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
