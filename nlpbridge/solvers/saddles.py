"""The way off a saddle point or a maximum: a direction of negative curvature that keeps to the limits that are held.

With H the Lagrangian's Hessian in the free variables and A the held rows' Jacobian, `[[H, Aᵀ], [A, 0]]` has as many
positive eigenvalues as H has rows only if H curves upward wherever A allows. If it has fewer, H is shifted until it has
that many, and inverse iteration then finds the direction that curves down most.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nlpbridge.linalg.ldl import Ldl
from nlpbridge.nlp import Vector
from nlpbridge.solvers.kkt_check import Conditions
from nlpbridge.solvers.point import irregular, probe_values
from nlpbridge.solvers.refutation import Refutation, along, lowest

SHIFTS = 10.0 ** np.arange(-7, 2)  # of each variable's own curvature; less than the first is taken for rounding
ROW_SHIFT = 1e-11  # lets dependent rows be factorised
INVERSE_ITERATIONS = 12
KRYLOV_SIZE = 40
LENGTHS = (1.0, -1.0, 0.3, -0.3, 0.1, -0.1, 0.02, -0.02, 0.003, -0.003)
CORRECTIONS = 8
LEAST_GAIN = 1e-8  # of the largest effect
REASON = "a saddle point or a maximum"


def off_a_saddle(conditions: Conditions) -> Refutation | None:
    """From the Hessian as a matrix."""
    system = _Kkt(conditions)
    direction = system.negative_curvature()
    if direction is None:
        return None
    points = map(system.back_to_the_held_rows, _either_way(conditions, direction))
    return _lowest(conditions, points)


def off_a_saddle_by_products(conditions: Conditions) -> Refutation | None:
    """For a problem without limits: the least curvature in a Krylov space of the Hessian."""
    point, fine = conditions.point, conditions.measures.fine
    basis, products, vector = np.zeros((0, fine.size)), [], irregular(fine.size)
    for _ in range(min(fine.size, KRYLOV_SIZE)):
        length = np.linalg.norm(vector)
        for _ in range(2):  # once is not enough after cancellation
            vector = vector - (basis @ vector) @ basis
        if not np.linalg.norm(vector) > 1e-10 * length:
            break
        basis = np.vstack([basis, vector / np.linalg.norm(vector)])
        vector = fine * point.task.evaluator.hessian_vector(point.x, fine * basis[-1], conditions.multipliers, 1.0)
        products.append(vector)
    if not np.isfinite(products).all():
        return None
    curvatures, directions = np.linalg.eigh(basis @ np.transpose(products))
    if curvatures[0] >= -SHIFTS[0] * abs(curvatures[-1]):
        return None
    return _lowest(conditions, _either_way(conditions, fine * (directions[:, 0] @ basis)))


def _either_way(conditions: Conditions, direction: Vector) -> Iterator[Vector]:
    step = direction / np.abs(direction / np.maximum(conditions.measures.coarse, conditions.measures.fine)).max()
    return along(conditions.point.x, step, LENGTHS)


def _lowest(conditions: Conditions, points: Iterator[Vector]) -> Refutation | None:
    found = lowest(conditions, points, LEAST_GAIN * conditions.effect_with(conditions.curvature), REASON)
    return found and replace(found, is_saddle=True)


class _Kkt:
    """The system above, scaled so that each variable's curvature and each row's largest entry are about one."""

    def __init__(self, conditions: Conditions) -> None:
        point, measures, n = conditions.point, conditions.measures, conditions.residual.size
        self._point, effect = point, conditions.effect_with(conditions.curvature)
        # A limit that is touched but hardly pressed is free: leaving it costs nothing to first order.
        is_held = conditions.is_held & (conditions.strengths * measures.of_moves > 1e-4 * effect) | measures.is_equality
        self._free, self._held = np.flatnonzero(~is_held[:n]), np.flatnonzero(is_held[n:])
        own = np.maximum(conditions.curvature * measures.fine, 1e-12 * effect or 1.0)
        self._units = np.where(is_held[:n], 0.0, measures.fine / np.sqrt(own))
        jacobian = np.nan_to_num(point.jacobian, posinf=0.0, neginf=0.0) * self._units[point.columns]
        largest = np.zeros(point.constraints.size)
        np.maximum.at(largest, point.rows, np.abs(jacobian))
        self._row_units = np.where(is_held[n:] & (largest > 0), 1 / largest, 0.0)
        below, beside = point.task.evaluator.hessianstructure()
        hessian = np.nan_to_num(conditions.hessian, posinf=0.0, neginf=0.0) * self._units[below] * self._units[beside]
        values = np.concatenate([hessian, jacobian * self._row_units[point.rows]])
        self._has_curvature, kept = bool(hessian.any()), values != 0
        place, self._size = (
            np.cumsum(np.concatenate([~is_held[:n], is_held[n:]])) - 1,
            self._free.size + self._held.size,
        )
        diagonal = np.arange(self._size)
        self._rows = np.concatenate([place[np.concatenate([below, point.rows + n])[kept]], diagonal])
        self._columns = np.concatenate([place[np.concatenate([beside, point.columns])[kept]], diagonal])
        self._values, self._is_row = values[kept], diagonal >= self._free.size

    def negative_curvature(self) -> Vector | None:
        if not self._has_curvature:
            return None
        self._factors = Ldl(self._size, self._rows, self._columns, self._is_row)
        shift = next((shift for shift in SHIFTS if self._curves_upward_with(shift)), SHIFTS[0])
        if shift == SHIFTS[0]:
            return None
        vector = irregular(self._size)
        for _ in range(INVERSE_ITERATIONS):
            vector = self._factors.solve(vector * ~self._is_row)
            vector /= np.abs(vector[: self._free.size]).max()
        self._curves_upward_with(1e4)  # now it projects onto the held rows
        return self._in_users_units(vector)

    def _curves_upward_with(self, shift: float) -> bool:
        diagonal = np.where(self._is_row, -ROW_SHIFT / max(shift, 1.0), shift)
        return self._factors.factorise(np.concatenate([self._values, diagonal])).positive >= self._free.size

    def _in_users_units(self, vector: Vector) -> Vector:
        step = np.zeros(self._units.size)
        step[self._free] = vector[: self._free.size]
        return step * self._units

    def back_to_the_held_rows(self, x: Vector) -> Vector:
        """Chord steps, with the Jacobian at the saddle."""
        point, right = self._point, np.zeros(self._size)
        for _ in range(CORRECTIONS if self._held.size else 0):
            x = point.task.bounds.clip(x)
            right[self._is_row] = ((point.constraints - probe_values(point.task, x)[1]) * self._row_units)[self._held]
            if not (np.isfinite(right).all() and right.any()):
                break
            x = x + self._in_users_units(self._factors.solve(right))
        return x
