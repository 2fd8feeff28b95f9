"""Typical sizes of the variables, the rows and the objective. They change with the units, as the quantities do.

They are guesses. They give later attempts their units and the diagnostics their steps, but no verdict reads them.

A variable's size is the one given, or else its start. Where that is zero, or too small to affect any function, it is
the least move that changes some function by that function's own size:

    maximise x  with  1e-4 x² <= 1e-8,  from 0:   the row's size is its distance from its limit, 1e-8, so x's is 1e-2

A function's size is the most that a move of one variable by its size changes it. Derivatives at the start and at one
point beside it give first- and second-order changes, and a few rounds settle the sizes that depend on each other.
The objective's value is never used, so a constant added to it changes nothing.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.jit.direct import direct
from nlpbridge.nlp import NO_ENTRIES, Mask, Vector, require_lengths
from nlpbridge.solvers.optimality import size_loops
from nlpbridge.solvers.optimality.point import Point, probe, reflected
from nlpbridge.solvers.optimality.size_loops import (
    FASTEST_SHRINKING,
    MORE_ARE_OPEN,
    SETTLED,
    UNSETTLED,
    Inference,
    PerFunction,
    PerVariable,
)
from nlpbridge.solvers.task.types import Task

MOST_ROUNDS = 16
SHARE = 0.1  # of a tensor's entries: fewer outside a range are odd ones, not a sign of other units
LARGE_BLOCK = 30  # from so many entries on, a few small starts in a tensor are chance, not other units

_begin, _compare, _refine = direct(size_loops.begin), direct(size_loops.compare), direct(size_loops.refine)
_largest_changes, _finish = direct(size_loops.largest_changes), direct(size_loops.finish)


@dataclass(frozen=True, slots=True)
class Sizes:
    """All are positive, except that a function which no variable changes has the size zero."""

    variables: Vector
    rows: Vector
    objective: float
    objective_in_all: float  # its change if every variable moves at once


def infer_sizes(task: Task, start: Vector, magnitudes: Vector) -> Sizes:
    """At `start`, for variables that are known to be about as large as `magnitudes`, where those are not zero."""
    given, bounds, n, m = task.scales, task.bounds, task.evaluator.n, task.evaluator.m
    start, known = bounds.clip(start), _without_small_outliers(magnitudes, given.variable_blocks)
    here = probe(task.evaluator, start)
    values = np.zeros(m) if here is None else here.constraints
    given_sizes = np.zeros(n) if given.variables is None else given.variables
    require_lengths(n, start, known, given_sizes, bounds.lb, bounds.ub)
    require_lengths(m, values, bounds.cl, bounds.cu)
    inference = _allocate(task, here, known)
    is_any_open = _begin(inference, given_sizes, irregular(n), values, bounds.cl, bounds.cu) > 0
    _settle(task, start, inference, is_any_open)
    rows, figures = np.empty(m), np.empty(2)
    _finish(inference, values, rows, figures)
    if given.rows is not None:
        rows = np.where(given.rows > 0, given.rows, rows)
    objective, in_all = (given.objective,) * 2 if given.objective else figures.tolist()
    return Sizes(inference.variables.sizes, rows, objective, in_all)


def in_other_units(sizes: Vector, usual: tuple[float, float], blocks: tuple[int, ...]) -> Mask:
    """The entries outside the usual range, in the tensors that have more than a few such."""
    is_outside = ((sizes > 0) & (sizes < usual[0])) | (sizes > usual[1])
    for first, last in pairwise(blocks) if is_outside.any() else ():
        is_outside[first:last] &= np.count_nonzero(is_outside[first:last]) >= SHARE * (last - first)
    return is_outside


def _without_small_outliers(magnitudes: Vector, blocks: tuple[int, ...]) -> Vector:
    """Random weights, or a smooth path through zero, have a few entries that are tiny by chance."""
    magnitudes = np.array(magnitudes, np.float64)
    for first, last in pairwise(blocks):
        block = magnitudes[first:last]
        if block.size >= LARGE_BLOCK and (nonzero := np.sort(block[block > 0])).size >= LARGE_BLOCK:
            low, high = nonzero[nonzero.size // 4], nonzero[3 * nonzero.size // 4]
            if high < 100 * low:
                block[(block > 0) & (block < low)] = low
    return magnitudes


def _allocate(task: Task, here: Point | None, known: Vector) -> Inference:
    evaluator, n, m = task.evaluator, known.size, task.evaluator.m
    rows, columns = evaluator.jacobianstructure() if m else NO_ENTRIES
    sizes, reach, direction, moves, scratch = (np.empty(n) for _ in range(5))
    estimates = known, sizes, reach, direction, moves, scratch
    variables = PerVariable(task.bounds.lb, task.bounds.ub, *estimates, np.empty(n, bool), np.empty(n, bool))
    functions = PerFunction(np.empty(1 + m), np.empty(1 + m), np.empty(1 + m))
    pattern, count = (np.asarray(rows, np.int32), np.asarray(columns, np.int32)), n + rows.size
    return Inference(n, m, rows.size, *pattern, _derivatives(here, count), np.empty(count), variables, functions)


def _derivatives(point: Point | None, count: int) -> Vector:
    derivatives = np.full(count, np.nan) if point is None else np.concatenate([point.gradient, point.jacobian])
    require_lengths(count, derivatives)
    return derivatives


def _settle(task: Task, start: Vector, inference: Inference, is_any_open: bool) -> None:
    """Improve the variables' sizes, in rounds."""
    variables, progress = inference.variables, MORE_ARE_OPEN

    def look_beside(sizes: Vector) -> bool:
        x = reflected(task.bounds, start, variables.direction * sizes)
        return _compare(inference, start, x, _derivatives(probe(task.evaluator, x), inference.steepness.size)) > 0

    for _ in range(MOST_ROUNDS):
        if progress == MORE_ARE_OPEN:
            # Only the known variables move for this, or through a product an open one would measure itself.
            only_known = np.where(variables.is_open, 0.0, variables.sizes) if is_any_open else variables.sizes
            look_beside(only_known)
            _largest_changes(inference, only_known, inference.functions.of_known)
        if is_any_open and not look_beside(variables.sizes):  # a guess was far too large
            variables.sizes[variables.is_open] *= FASTEST_SHRINKING
            progress = UNSETTLED
        elif (progress := _refine(inference)) == SETTLED:
            return
        is_any_open = True
