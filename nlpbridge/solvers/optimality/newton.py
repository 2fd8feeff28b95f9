"""Runs the Newton steps of `newton_loops.py` on an evaluator, and fits multipliers for a point that has none."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from nlpbridge.jit.routines import Table
from nlpbridge.nlp import Bounds, Evaluator, Vector, patterns_of
from nlpbridge.solvers.optimality import newton_loops as loops
from nlpbridge.solvers.optimality.conditions import Conditions, lagrangian_hessian
from nlpbridge.solvers.optimality.equations import FUN
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, KktSystem, native, unknowns_of
from nlpbridge.solvers.optimality.newton_loops import Snapshot, Steps
from nlpbridge.solvers.optimality.point import Point

BUDGET, LEAST_FACTORISATIONS = 3e7, 3  # the first is in multiplications, for all the steps of one run
MOST_FITS = 8


class Newton:
    """The memory and the analysis for one problem's steps. `record` holds what came of the latest run."""

    def __init__(self, evaluator: Evaluator, bounds: Bounds) -> None:
        self._patterns, self._equalities = patterns_of(evaluator), (bounds.cl == bounds.cu).tobytes()
        self.system = KktSystem(evaluator, True, bounds.cl == bounds.cu)
        vectors, words = np.zeros((12, self.system.size)), np.zeros(loops.WORDS, np.int64)
        snapshots = Snapshot(*vectors[:4]), Snapshot(*vectors[4:8])
        self.record = Steps(
            self.system.record,
            vectors[8],
            *snapshots,
            vectors[9],
            vectors[10],
            vectors[11],
            words,
            np.zeros(loops.NUMBERS),
        )
        self.table = Table(self.record)
        self.factorisations = max(min(int(BUDGET / self.system.work), loops.MOST_STEPS), LEAST_FACTORISATIONS)

    @staticmethod
    def take(workspaces: dict[type, Any], evaluator: Evaluator, bounds: Bounds) -> Newton:
        """The one that the problem has kept, if it has these very patterns and equalities, or else a new one."""
        kept = workspaces.pop(Newton, None)
        equalities = (bounds.cl == bounds.cu).tobytes()
        has_shape = kept is not None and kept.system.n == evaluator.n and kept._equalities == equalities
        is_alike = has_shape and all(map(operator.is_, kept._patterns, patterns_of(evaluator)))
        return kept if is_alike else Newton(evaluator, bounds)

    def run(
        self,
        evaluator: Evaluator,
        bounds: Bounds,
        x: Vector,
        multipliers: Vector,
        is_thorough: bool = False,
        check_clock: Callable[[], None] = lambda: None,
    ) -> None:
        """Step until the error is rounding or stops falling, or the factorisations are used up."""
        e, words, advance = self.record.kkt.e, self.record.words, native(loops.advance)
        may_not_guess = is_thorough
        while True:
            e.values[: e.n], e.forces[e.n :], e.lower[:], e.upper[:] = x, multipliers, bounds.lower, bounds.upper
            words[:], words[:2] = 0, (loops.MOST_STEPS if is_thorough else self.factorisations, is_thorough)
            words[loops.MAY_NOT_GUESS] = may_not_guess
            self._evaluate(evaluator)
            while (status := advance(self.table.address)) == loops.EVALUATE:
                check_clock()
                try:
                    self._evaluate(evaluator)
                except Exception:  # no solver asked for this point, so a function may refuse it as it likes
                    e.figures[FUN] = math.nan
            if status != loops.FINISHED:
                self.system.grow(status)
            elif words[loops.HAS_GUESSED] and not (
                words[loops.HAS_BEST] and self.record.numbers[loops.BEST_ERROR] <= 1
            ):
                may_not_guess = True  # the guess depends on the units, and the outcome must not
            else:
                return

    def _evaluate(self, evaluator: Evaluator) -> None:
        e = self.record.kkt.e
        x = e.values[: e.n].copy()
        e.figures[FUN] = evaluator.objective(x)
        evaluator.gradient(x, e.gradient)
        if e.size > e.n:
            evaluator.constraints(x, e.values[e.n :])
            evaluator.jacobian(x, e.jacobian.values)
        if e.hessian.entries:
            evaluator.hessian(x, e.forces[e.n :].copy(), 1.0, e.hessian.values)

    def best(self, evaluator: Evaluator) -> Conditions | None:
        """At the best point, with any singular bounds moved; None if every step made the point worse."""
        s, n = self.record, self.system.n
        if not s.words[loops.HAS_BEST]:
            return None
        x, multipliers = s.best.values[:n].copy(), s.best.forces[n:].copy()
        bounds = Bounds.split(s.kkt.e.lower.copy(), s.kkt.e.upper.copy(), n)
        hessian = lagrangian_hessian(evaluator, x, multipliers)
        return Conditions(
            Point(evaluator, x), bounds, multipliers, hessian, s.best.terms.copy(), s.numbers.item(loops.BEST_TRUST)
        )


def fit_multipliers(start: Conditions, system: KktSystem, reach: float, check_clock: Callable[[], None]) -> Vector:
    """The least multipliers that best cancel the gradient, for the rows within `reach` of a limit, with right signs."""
    bounds, values, n = start.bounds, start.point.values, start.n
    margin, is_equality = reach * start.magnitudes, bounds.lower == bounds.upper
    above, below = values - bounds.lower, bounds.upper - values
    sides = np.where(np.minimum(above, below) <= margin, np.where(above < below, -1.0, 1.0), is_equality * 1.0)
    multipliers = np.zeros(values.size - n)
    here = unforced = Conditions(start.point, bounds, multipliers, start.hessian, start.least_terms)
    with suppress(FloatingPointError):
        for count in range(MOST_FITS if sides[n:].any() else 0):
            check_clock()
            system.factorise(here, unknowns_of(sides, n), PROJECTING)
            multipliers = system.solve(np.concatenate([unforced.forces[:n], unforced.multipliers]))[n:]
            here = Conditions(start.point, bounds, multipliers, start.hessian, start.least_terms)
            pulls = (sides * here.forces < 0) & ~is_equality
            if count and not pulls.any():  # the second fit weighs each equation by better terms
                break
            sides[pulls] = 0.0
    return multipliers * (sides[n:] != 0)
