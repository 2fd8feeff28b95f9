"""Native routines for one step of Radau's method, and for the algebraic entries at the start of an interval.

The stages Y of a step solve `D (Y - y) = h f(Y)`, where D is the tableau's matrix, and `0 = f(Y)` in algebraic rows.
Newton's method, with the Jacobian at y, takes them nearly to rounding. That costs an iteration or two more than the
tolerance needs, and makes the derivative of those equations that of the numbers which are returned.
"""

from __future__ import annotations

import math

from nlpbridge.jit.arrays import copy
from nlpbridge.jit.procedures import call
from nlpbridge.jit.subset import Floats
from nlpbridge.loops import band
from nlpbridge.loops.band import Band
from nlpbridge.loops.ode.integrator.tolerances import scaled_error, set_allowed, unit
from nlpbridge.loops.ode.integrator.workspace import CONTRACTION, LAST_STEP, OdeWorkspace, evaluate, fill, span

MOST_ITERATIONS = 16
SLOWEST = 0.5  # the contraction at which an iteration is given up
GOAL = 30.0  # times the rate's rounding
GOOD_ENOUGH = 0.1  # of the allowed error, for an iteration that gets no further
FARTHEST = 10.0  # in its own lengths, how far the last step's polynomial is extended as a first guess
MOST_DAMPED_ITERATIONS, LEAST_DAMPING = 200, 1e-12


def factorise(w: OdeWorkspace, matrix: Band, slopes: Floats, h: float, jacobians: Floats, at: int, stride: int) -> int:
    """The Jacobian of the stages' equations, for D = `slopes`. That of stage j's rate begins at `at + j * stride`."""
    pattern, stages = w.pattern, matrix.size // w.n
    band.clear(matrix)
    for i in range(w.n):
        if not w.algebraic[i]:
            first = pattern.places[i] * stages
            for j in range(stages):
                for k in range(stages):
                    band.add(matrix, first + j, first + k, slopes[j * stages + k], unit(w, i))
    for entry in range(pattern.size):
        row, col = pattern.rows[entry], pattern.cols[entry]
        if col < w.n:
            for j in range(stages):
                value = -weight(w, row, h) * jacobians[at + j * stride + entry]
                band.add(
                    matrix, pattern.places[row] * stages + j, pattern.places[col] * stages + j, value, unit(w, col)
                )
    return band.factorise(matrix)


def weight(w: OdeWorkspace, row: int, h: float) -> float:
    """The factor of the rate in this row's equations."""
    return 1.0 if w.algebraic[row] else h


def prepare(w: OdeWorkspace, s: float) -> int:
    """Find the rate at `y`, its Jacobian, and the size of the terms in it. Returns whether the rate is finite."""
    pattern, terms = w.pattern, w.accuracy.terms
    if not evaluate(w, s, w.y, 0, w.slope):
        return 0
    call(w.rate.jacobian)
    fill(terms, w.n, 0.0)
    for entry in range(pattern.size):
        # The root of an empty tank's level has an infinite slope here, but at no stage.
        w.jacobian[entry] = w.rate.entries[entry] if abs(w.rate.entries[entry]) < math.inf else 0.0
        if pattern.cols[entry] < w.n:
            terms[pattern.rows[entry]] += abs(w.jacobian[entry] * w.y[pattern.cols[entry]])
    return 1


def attempt(w: OdeWorkspace, s: float, h: float) -> int:
    """Fill the stages, the errors and their noise. Returns whether Newton's method converged."""
    if not factorise_euler(w, h) or not factorise(w, w.stage_matrix, w.tableau.matrix, h, w.jacobian, 0, 0):
        return 0
    _predict(w, h)
    if not _converge(w, s, h):
        w.numbers[LAST_STEP] = 0.0
        return 0
    estimate(w, h, w.slope, w.increments, w.accuracy.errors)
    return 1


def estimate(w: OdeWorkspace, h: float, slope: Floats, increments: Floats, errors: Floats) -> None:
    """The polynomial through the stages should have this slope at its start.

    An Euler step turns the difference into an error of the state, and damps that of stiff entries.
    """
    for i in range(w.n):
        defect = weight(w, i, h) * slope[i]
        if not w.algebraic[i]:
            for j in range(w.tableau.stages):
                defect -= w.tableau.error[j] * increments[j * w.n + i]
        errors[i] = defect
    _solve_euler(w, errors)


def factorise_euler(w: OdeWorkspace, h: float) -> int:
    """Also finds how far the rounding of the rate's terms moves the state. Two patterns of signs seldom both cancel."""
    n, a = w.n, w.accuracy
    if not factorise(w, w.state_matrix, w.euler, h, w.jacobian, 0, 0):
        return 0
    fill(a.noise, n, 0.0)
    for pattern in range(2):
        for i in range(n):
            a.errors[i] = a.rounding * weight(w, i, h) * (a.terms[i] + a.hidden_terms[i]) * a.irregular[pattern * n + i]
        _solve_euler(w, a.errors)
        for i in range(n):
            a.noise[i] = max(a.noise[i], abs(a.errors[i]))
    return 1


def _solve_euler(w: OdeWorkspace, vector: Floats) -> None:
    for i in range(w.n):
        w.side[w.pattern.places[i]] = vector[i]
    band.solve(w.state_matrix, w.side, 1)
    for i in range(w.n):
        vector[i] = w.side[w.pattern.places[i]]


def _predict(w: OdeWorkspace, h: float) -> None:
    """Extend the last step's polynomial, if there is one that reaches this far."""
    n, stages, nodes = w.n, w.tableau.stages, w.tableau.nodes
    fill(w.increments, stages * n, 0.0)
    ratio = h * span(w) / w.numbers[LAST_STEP] if w.numbers[LAST_STEP] != 0.0 else 0.0
    for j in range(stages if 0.0 < ratio <= FARTHEST else 0):
        x = 1.0 + ratio * nodes[j]
        for k in range(stages):
            factor = lagrange(w, k, x) - float(k == stages - 1)
            band.add_multiple(w.increments, j * n, factor, w.last_increments, k * n, n)
    _place_stages(w)


def lagrange(w: OdeWorkspace, stage: int, x: float) -> float:
    """At `x`, the polynomial that is one at this stage's node, and zero at the others and at the step's start."""
    nodes = w.tableau.nodes
    value = x / nodes[stage]
    for other in range(w.tableau.stages):
        if other != stage:
            value *= (x - nodes[other]) / (nodes[stage] - nodes[other])
    return value


def _place_stages(w: OdeWorkspace) -> None:
    for j in range(w.tableau.stages):
        for i in range(w.n):
            w.stages[j * w.n + i] = w.y[i] + w.increments[j * w.n + i]


def _converge(w: OdeWorkspace, s: float, h: float) -> int:
    previous, error = 0.0, 0.0
    w.numbers[CONTRACTION] = 0.0
    for iteration in range(MOST_ITERATIONS):
        if not _iterate(w, s, h):
            return 0
        if not iteration:
            set_allowed(w, 0)
        error, distance = scaled_error(w), _distance_to_goal(w)
        if distance <= 1.0 and error <= 1.0:
            return 1
        if iteration:
            contraction = distance / previous
            if not contraction < SLOWEST:
                break
            w.numbers[CONTRACTION] = contraction
            if error <= 1.0 and contraction * distance <= 1.0 - contraction:
                return 1
        previous = distance
    return error <= GOOD_ENOUGH


def _iterate(w: OdeWorkspace, s: float, h: float) -> int:
    """One update of the stages. Each entry's largest move is left in `errors`."""
    n, tableau, places = w.n, w.tableau, w.pattern.places
    stages, errors = tableau.stages, w.accuracy.errors
    for j in range(stages):
        if not evaluate(w, s + tableau.nodes[j] * h, w.stages, j * n, w.rates):
            return 0
        for i in range(n):
            defect = weight(w, i, h) * w.rates[j * n + i]
            if not w.algebraic[i]:
                for k in range(stages):
                    defect -= tableau.matrix[j * stages + k] * w.increments[k * n + i]
            w.side[places[i] * stages + j] = defect
    band.solve(w.stage_matrix, w.side, 1)
    for i in range(n):
        errors[i] = 0.0
        for j in range(stages):
            move = w.side[places[i] * stages + j]
            if not abs(move) < math.inf:
                return 0
            w.increments[j * n + i] += move
            errors[i] = max(errors[i], abs(move))
    _place_stages(w)
    return 1


def _distance_to_goal(w: OdeWorkspace) -> float:
    """Like `scaled_error`, for the far smaller error that Newton's method aims at."""
    a, largest = w.accuracy, 0.0
    share = min(GOAL * a.rounding / a.rtol, GOOD_ENOUGH)
    for i in range(w.n):
        largest = max(largest, abs(a.errors[i]) / (share * a.allowed[i] + a.noise[i]))
    return largest


def make_consistent(w: OdeWorkspace) -> int:
    """Solve for the algebraic entries of `y`, which makes a step of length zero. Returns whether that worked.

    A Newton step is halved until the next, with the same matrix, is shorter. That test is the same in any units.
    """
    n, a, moves = w.n, w.accuracy, w.increments
    for _ in range(MOST_DAMPED_ITERATIONS):
        if not prepare(w, 0.0) or not factorise_euler(w, 0.0):
            return 0
        correction(w, w.slope, a.errors)
        copy(a.errors, 0, moves, 0, n)
        _move_all_stages(w, 1.0)
        set_allowed(w, 0)
        error = scaled_error(w)
        if error <= 1.0 and _distance_to_goal(w) <= 1.0:
            copy(w.stages, 0, w.y, 0, n)
            return 1
        damping = 1.0
        while not _shortens(w, damping, error):
            damping *= 0.5
            if damping < LEAST_DAMPING:
                _move_all_stages(w, 0.0)
                return error <= GOOD_ENOUGH
        copy(w.stages, 0, w.y, 0, n)
    return 0


def correction(w: OdeWorkspace, rates: Floats, moves: Floats) -> None:
    """Newton's step on the algebraic rows of `rates`, once an Euler step of length zero is factorised."""
    for i in range(w.n):
        moves[i] = rates[i] if w.algebraic[i] else 0.0
    _solve_euler(w, moves)


def _move_all_stages(w: OdeWorkspace, damping: float) -> None:
    for j in range(w.tableau.stages):
        for i in range(w.n):
            w.stages[j * w.n + i] = w.y[i] + damping * w.increments[i] if w.algebraic[i] else w.y[i]


def _shortens(w: OdeWorkspace, damping: float, error: float) -> int:
    _move_all_stages(w, damping)
    if not evaluate(w, 0.0, w.stages, 0, w.rates):
        return 0
    correction(w, w.rates, w.accuracy.errors)
    return scaled_error(w) < (1.0 - 0.25 * damping) * error
