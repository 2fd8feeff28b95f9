"""Points beside the solver's that may pass where it does not. These are only proposals, so they may guess."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.nlp import Bounds, Vector
from nlpbridge.solvers.optimality.conditions import Conditions, lagrangian_hessian
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, unknowns_of
from nlpbridge.solvers.optimality.point import Point, probe, reflected
from nlpbridge.solvers.verdict.two_sided import TwoSided
from nlpbridge.solvers.verdict.workspace import Borrowed

NEAR = 1e-3  # of a magnitude
FAR = 0.1  # of each variable: how far the gradient is probed for its curvature, without a Hessian
MOST_CORRECTIONS = 12


def near_sides(here: Conditions) -> Vector:
    """Without Newton's method: a limit is held if it is near, and nearer than its force is weak."""
    n, strengths, magnitudes, gaps = here.n, np.abs(here.forces), here.magnitudes, here.gaps
    is_held = (gaps <= NEAR * magnitudes) & (strengths * magnitudes**2 >= gaps * here.largest_effect)
    is_held[:n] |= ((strengths > NEAR * here.terms) & (gaps <= magnitudes))[:n]  # as at a bound of zero
    return np.where(here.bounds.lower == here.bounds.upper, 1.0, np.sign(here.forces) * is_held)


class Nearby:
    def __init__(self, bounds: Bounds, workspace: Borrowed, check_clock: Callable[[], None]) -> None:
        self._bounds, self._workspace, self._check_clock = bounds, workspace, check_clock

    def conditions(self, point: Point, multipliers: Vector, trust: float = 1.0) -> Conditions:
        """Without a Hessian, the change of the gradient over a part of each variable stands in for |H||x|."""
        bounds, x = self._bounds, point.x
        self._check_clock()
        if self._workspace.no_hessian is None:
            return Conditions(
                point, bounds, multipliers, lagrangian_hessian(point.evaluator, x, multipliers), None, trust
            )
        gradient, curvature = point.lagrangian_gradient(multipliers), np.zeros(point.values.size)
        for variant in (0, 1):  # along a single direction, an entry's change may cancel by chance
            move, change = FAR * x * irregular(x.size, variant), np.full(x.size, np.nan)
            for side in (move, -move):  # the lesser change counts, since an exponential is far steeper on one side
                if beside := probe(point.evaluator, reflected(bounds, x, side)):
                    change = np.fmin(change, np.abs(beside.lagrangian_gradient(multipliers) - gradient))
            curvature[: x.size] = np.fmax(curvature[: x.size], change / FAR)
        return Conditions(point, bounds, multipliers, None, np.nan_to_num(curvature, posinf=0.0), trust)

    def with_zeros(self, here: Conditions, test: TwoSided) -> Iterator[Conditions]:
        """The point, and then with zeros for variables that only tend to zero: no relative test could pass them."""
        yield here
        n, x, bounds = here.n, here.point.x, here.bounds
        limits = np.where(here.forces[:n] > 0, bounds.ub, bounds.lb)
        target = bounds.clip(np.where((here.gaps[:n] <= 2 * np.abs(x)) & (here.forces[:n] != 0), limits, 0.0))
        for is_moved in (test.unexplained(here)[:n], np.abs(x) <= NEAR * np.abs(x).max()):
            point = (
                probe(here.point.evaluator, np.where(is_moved, target, x)) if np.any(is_moved & (x != target)) else None
            )
            if point is not None and point.fun <= here.point.fun:
                yield self.conditions(point, here.multipliers, here.trust)

    def mended(self, here: Conditions, sides: Vector, test: TwoSided) -> Conditions | None:
        """A feasible point beside this one. Solvers meet the rows only to an absolute tolerance.

        It takes the least move that mends the violated rows. If that leaves one violated whose terms are all tiny, they
        were meant to be zero.
        """
        n, bounds, there, sides, units = here.n, here.bounds, here, sides.copy(), test.units
        if np.any(here.violations[n:] > NEAR * np.maximum(here.terms[n:], units.rows)):
            return None
        with suppress(FloatingPointError):
            for _ in range(MOST_CORRECTIONS):
                self._check_clock()
                point, x = there.point, there.point.x.copy()
                is_violated = there.violations[n:] > test.allowed_violations(there)
                is_tiny = is_violated & (there.own_terms[n:] <= NEAR * units.rows) & (there is not here)
                zeros = point.columns[is_tiny[point.rows] & (np.abs(x) <= NEAR * units.variables)[point.columns]]
                x[zeros], sides[zeros] = 0.0, 1.0
                if np.array_equal(bounds.clip(x), point.x):
                    sides[n:][is_violated] = 1.0
                    self._workspace.system.factorise(here, unknowns_of(sides, n), PROJECTING)
                    x = (
                        point.x
                        + self._workspace.system.solve(
                            np.clip(point.values, bounds.lower, bounds.upper) - point.values
                        )[:n]
                    )
                    sides[:n][x != bounds.clip(x)] = 1.0
                if (moved := probe(point.evaluator, bounds.clip(x))) is None:
                    return None
                there = Conditions(moved, bounds, here.multipliers)
                if test.is_feasible(there):
                    return self.conditions(moved, here.multipliers, here.trust)
        return None
