"""The first-order conditions at a point, as Python sees them. `equations.py` defines each vector."""

from __future__ import annotations

import numpy as np

from nlpbridge.jit.direct import direct
from nlpbridge.nlp import NO_ENTRIES, Bounds, Evaluator, Vector, require_lengths
from nlpbridge.solvers.optimality.equations import EFFECT, ERROR, FIGURES, FUN, TRUST, Equations, SparseEntries, measure
from nlpbridge.solvers.optimality.point import Point


def empty_equations(evaluator: Evaluator, with_hessian: bool) -> Equations:
    patterns = (
        evaluator.jacobianstructure() if evaluator.m else NO_ENTRIES,
        evaluator.hessianstructure() if with_hessian else NO_ENTRIES,
    )
    matrices = []
    for rows, columns in patterns:
        require_lengths(rows.size, columns)
        matrices.append(
            SparseEntries(rows.size, np.asarray(rows, np.int32), np.asarray(columns, np.int32), np.empty(rows.size))
        )
    size = evaluator.n + evaluator.m
    values, gradient, *others = np.zeros((13, size))
    return Equations(evaluator.n, size, values, gradient[: evaluator.n], *matrices, *others, np.ones(FIGURES))  # type: ignore[call-arg, arg-type]


class Conditions:
    """The conditions at `point`, with these multipliers for the rows. `hessian` is the Lagrangian's, if any."""

    def __init__(
        self,
        point: Point,
        bounds: Bounds,
        multipliers: Vector,
        hessian: Vector | None = None,
        least_terms: Vector | None = None,
        trust: float = 1.0,
    ) -> None:
        self.point, self.bounds, self.multipliers = point, bounds, multipliers
        self.hessian, self.least_terms, self.trust = hessian, least_terms, trust
        self.equations = e = empty_equations(point.evaluator, hessian is not None)
        self.n = n = e.n
        e.values[:], e.gradient[:], e.jacobian.values[:] = point.values, point.gradient, point.jacobian
        e.lower[:], e.upper[:], e.forces[n:] = bounds.lower, bounds.upper, multipliers
        e.hessian.values[:] = 0.0 if hessian is None else hessian
        e.least_terms[:] = 0.0 if least_terms is None else least_terms
        e.figures[[FUN, TRUST]] = point.fun, trust
        direct(measure)(e)
        self.forces, self.own_terms, self.terms, self.stiffness = e.forces, e.own_terms, e.terms, e.stiffness[:n]
        self.gaps, self.violations, self.residuals = e.gaps, e.violations, e.residuals
        self.error, self.largest_effect = e.figures.item(ERROR), e.figures.item(EFFECT)
        if hessian is None:  # the least terms then stand for |H||x|
            self.stiffness = e.least_terms[:n] / np.where(point.x != 0, np.abs(point.x), np.inf)

    def with_trust(self, trust: float) -> Conditions:
        if trust == self.trust:
            return self
        return Conditions(self.point, self.bounds, self.multipliers, self.hessian, self.least_terms, trust)

    @property
    def magnitudes(self) -> Vector:
        """What each value is measured against: a variable against itself, and a row against its terms."""
        return np.concatenate([np.abs(self.point.x), self.terms[self.n :]])


def lagrangian_hessian(evaluator: Evaluator, x: Vector, multipliers: Vector) -> Vector:
    return evaluator.hessian(x, multipliers, 1.0) if evaluator.hessianstructure()[0].size else np.zeros(0)
