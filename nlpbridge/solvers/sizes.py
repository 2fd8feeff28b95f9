"""Typical sizes of the variables, the rows and the objective. They change with the units, as the quantities do.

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

from nlpbridge.nlp import NO_LIMIT, Indices, Mask, Vector
from nlpbridge.solvers.monitor import all_finite
from nlpbridge.solvers.point import Point, irregular, probe
from nlpbridge.solvers.scalars import ROUNDING
from nlpbridge.solvers.types import Task

NEARBY = 0.03  # of each variable's size: how far beside the start the derivatives are taken again
NEARLY_ZERO = 1e-4  # a start this far below the move that would matter says nothing of the variable's size
UNSURE = 0.01  # an inferred size may be this much too large, so the verdict takes only this part of it
MOST_ROUNDS = 16
FASTEST_SHRINKING = 1e-3  # per round: an exponential makes a size that is a little too large look vastly so
SETTLED = 4.0
LARGE_BLOCK = 30  # from so many entries on, a few small starts in a tensor are chance, not other units


@dataclass(frozen=True, slots=True)
class Sizes:
    """All are positive, except that a function which no variable changes has the size zero."""

    variables: Vector
    least: Vector  # a size that each surely has: errors far below this are small, even where it ends at zero
    most: Vector  # and one that it may have: the move that changes the objective by its size, if that is larger
    rows: Vector
    rows_at_most: Vector  # if the variables have those sizes
    objective: float
    objective_in_all: float  # its change if every variable moves at once


def infer_sizes(task: Task, start: Vector, magnitudes: Vector) -> Sizes:
    """At `start`, for variables that are known to be about as large as `magnitudes`, where those are not zero."""
    given, bounds = task.scales, task.bounds
    with np.errstate(all="ignore"):
        known = _without_small_outliers(magnitudes, given.variable_blocks)
        is_given = np.zeros(known.size, bool) if given.variables is None else given.variables > 0
        if given.variables is not None:
            known = np.where(is_given, given.variables, known)
        reach = np.maximum(-bounds.lb, bounds.ub)
        reach[reach >= NO_LIMIT] = np.inf
        inference = _Inference(task, bounds.clip(start), known, is_given | (bounds.lb == bounds.ub), reach)
        sizes = inference.settle()
        changes = inference.changes(sizes)
        functions = inference.largest_by_function(changes)
        rows = np.where(functions[1:] > ROUNDING * inference.values, functions[1:], 0.0)
        # A row that is flat and far from its limit, as a distant obstacle's is, must not be magnified.
        rows = np.maximum(rows, 1e-3 * inference.distances * (rows > 0))
        least, most, rows_at_most = known, sizes, rows
        if not known.all():
            least = np.where(
                known > 0, known, np.clip(inference.newton_lengths(), 1e-3 * UNSURE * sizes, UNSURE * sizes)
            )
            # The rows of a fine discretisation change little in one step, and so make a zero start look tiny.
            by_objective = functions[0] * sizes / changes[: sizes.size]
            is_larger = (known == 0) & (by_objective < np.inf)
            most = np.where(is_larger, np.minimum(np.maximum(by_objective, sizes), reach), sizes)
            rows_at_most = inference.largest_by_function(inference.changes(most))[1:] * (rows > 0)
    if given.rows is not None:
        rows = np.where(given.rows > 0, given.rows, rows)
    objective, in_all = given.objective or functions[0], given.objective or changes[: sizes.size].sum()
    return Sizes(sizes, least, most, rows, rows_at_most, objective, in_all)


def _without_small_outliers(magnitudes: Vector, blocks: tuple[int, ...]) -> Vector:
    """Random weights, or a smooth path through zero, have a few entries that are tiny by chance."""
    magnitudes = magnitudes.copy()
    for first, last in pairwise(blocks):
        block = magnitudes[first:last]
        if last - first >= LARGE_BLOCK and (nonzero := np.sort(block[block > 0])).size >= LARGE_BLOCK:
            low, high = nonzero[nonzero.size // 4], nonzero[3 * nonzero.size // 4]
            if high < 100 * low:
                block[(block > 0) & (block < low)] = low
    return magnitudes


class _Inference:
    """The objective is function 0, and the rows follow. Derivatives are listed as the gradient, then the Jacobian."""

    def __init__(self, task: Task, start: Vector, known: Vector, is_fixed: Mask, reach: Vector) -> None:
        self._task, self._start, self._known, self._is_fixed, self._reach = task, start, known, is_fixed, reach
        n, evaluator, bounds = start.size, task.evaluator, task.bounds
        rows, columns = evaluator.jacobianstructure() if evaluator.m else (np.zeros(0, int),) * 2
        self._functions: Indices = np.concatenate([np.zeros(n, int), rows + 1])
        self._columns: Indices = np.concatenate([np.arange(n), columns])
        here = probe(task, start, with_constraints=True)
        self._derivatives = self._listed(here)
        values = np.zeros(evaluator.m) if here is None else _finite(here.constraints)
        self.values = np.abs(values)
        self.distances = np.minimum(np.abs(values - bounds.cl), np.abs(values - bounds.cu))
        self.distances[self.distances >= NO_LIMIT / 2] = 0.0
        slopes, self._is_free = self._derivatives[:n], bounds.lb < bounds.ub
        self._direction = NEARBY * np.copysign(irregular(n), np.where(slopes, -slopes, irregular(n)))

    def _listed(self, point: Point | None) -> Vector:
        return (
            np.full(self._columns.size, np.nan) if point is None else np.concatenate([point.gradient, point.jacobian])
        )

    def settle(self) -> Vector:
        """The variables' sizes."""
        known, reach = self._known, self._reach
        sizes = np.where(known > 0, known, np.where((reach > 0) & (reach < np.inf), reach, 1.0))
        is_open = (known == 0) & ~self._is_fixed
        of_known = None
        for _ in range(MOST_ROUNDS):
            if of_known is None:
                # Only the known variables move for this, or through a product an open one would measure itself.
                only_known = np.where(is_open, 0.0, sizes)
                self._look_beside(only_known)
                of_known = self.largest_by_function(self.changes(only_known))
            if is_open.any() and not self._look_beside(sizes):  # a guess was far too large
                sizes = np.where(is_open, sizes * FASTEST_SHRINKING, sizes)
                continue
            moves = np.minimum(self._least_moves(sizes, is_open, of_known), np.where(reach > 0, reach, np.inf))
            is_negligible = (NEARLY_ZERO * moves > sizes) & (moves < np.inf) & ~(self._is_fixed | is_open)
            if is_negligible.any():
                is_open, of_known = is_open | is_negligible, None
            elif not is_open.any():
                break
            # Second-order changes grow as the square of a size, so the truth lies between the two.
            between = np.maximum(np.sqrt(sizes * moves), FASTEST_SHRINKING * sizes)
            new = np.where(is_open & (moves < np.inf), np.maximum(between, known), sizes)
            is_settled = (
                of_known is not None
                and np.count_nonzero((new > SETTLED * sizes) | (SETTLED * new < sizes)) <= sizes.size // 50
            )
            sizes = new
            if is_settled:
                break
        return sizes

    def _look_beside(self, sizes: Vector) -> bool:
        """Estimate each derivative's magnitude over moves of these sizes. Returns whether all were finite."""
        n, x = sizes.size, self._task.bounds.reflect(self._start, self._direction * sizes)
        beside = self._listed(probe(self._task, x))
        change, here = beside - self._derivatives, np.abs(self._derivatives)
        self._steepness = here + np.abs(change) / NEARBY
        is_finite = all_finite(self._steepness)
        if not is_finite:
            self._steepness = _finite(np.where(np.isfinite(change), self._steepness, np.fmin(here, np.abs(beside))))
        self._move, self._change = x - self._start, change[:n]
        self._is_curved = np.abs(self._change) > ROUNDING * here[:n]
        move = self._move[self._is_curved]
        slope, curvature = self._derivatives[:n][self._is_curved] @ move, abs(self._change[self._is_curved] @ move)
        self._decrease = float(slope * slope / curvature) if 0 < curvature < np.inf else 0.0  # by a Newton step
        return is_finite or all_finite(beside) or not all_finite(self._derivatives)

    def newton_lengths(self) -> Vector:
        """Per variable, how long a Newton step on the objective would be."""
        slopes = self._derivatives[: self._move.size]
        return np.where(self._is_curved & (slopes != 0), np.abs(self._move * slopes / self._change), np.inf)

    def changes(self, sizes: Vector) -> Vector:
        """Per derivative, how much its variable changes its function."""
        return self._steepness * (sizes * self._is_free)[self._columns]

    def largest_by_function(self, changes: Vector) -> Vector:
        largest = np.zeros(1 + self.values.size)
        np.maximum.at(largest, self._functions, changes)
        return largest

    def _least_moves(self, sizes: Vector, is_open: Mask, of_known: Vector) -> Vector:
        """Per variable; infinite where it affects no function whose size is known."""
        own = np.concatenate([[self._decrease], self.distances])
        functions = np.maximum(own, of_known)
        moves = self._moves_to_change(functions)
        is_unreached = is_open & (moves == np.inf)
        if is_unreached.any():  # the variables just reached give sizes to more functions, and those to more variables
            reached = self.largest_by_function(self.changes(np.where(is_unreached, 0.0, sizes)))
            moves = np.where(is_unreached, self._moves_to_change(reached), moves)
        return moves

    def _moves_to_change(self, functions: Vector) -> Vector:
        steepest = np.zeros(self._start.size)
        np.maximum.at(
            steepest, self._columns, self._steepness * np.where(functions > 0, 1 / functions, 0.0)[self._functions]
        )
        return np.maximum(1 / steepest, 1e-150)


def _finite(values: Vector) -> Vector:
    return values if all_finite(values) else np.where(np.isfinite(values), values, 0.0)
