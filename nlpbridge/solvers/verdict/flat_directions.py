"""Points that may be lower than one at which the Hessian is flat, so that a higher order decides.

    (x - y)² + (x + y)³            falls along its one flat direction
    (y - x²)(y - 2x²)              falls along a way that bends, so each point is taken down to the valley's floor
    x⁴ + y⁴ + z⁴ - w⁴              falls along few of its flat directions, so a direction is turned downhill

Heights are those of the Lagrangian, which spares keeping exactly to the held rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from nlpbridge.nlp import Mask, Vector
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.kkt_system import KktSystem
from nlpbridge.solvers.optimality.point import Point, probe, probe_values

LENGTHS = (0.01, 0.1, 0.5)  # of a move, relative to the point
STIFFENING = 1e-3  # of the scaled Hessian: a direction that curves less counts as flat
MOST_TURNS = 16
LEVEL = 1e-4  # what is left, on a level floor, of the height of a straight move


class FlatDirections:
    """A point must be lower by `least_gain`. Making one changes nothing; `lower_points` factorises the system."""

    def __init__(
        self, here: Conditions, unknowns: Mask, system: KktSystem, least_gain: float, check_clock: Callable[[], None]
    ) -> None:
        self._here, self._unknowns, self._system, self._check_clock = here, unknowns, system, check_clock
        self._x, self._n, self._least_gain = here.point.x, here.n, least_gain

    def lower_points(self, direction: Vector) -> Iterator[Vector]:
        """`direction` is an irregular one among the flat ones."""
        direction = direction * ((np.abs(self._x[direction != 0]).max() or 1.0) / np.abs(direction).max())
        ends = (self._x + way * length * direction for length in LENGTHS[1:] for way in (1, -1))
        if all(abs(self._height(x)) <= self._least_gain for x in ends):
            return  # the minimum is merely not unique
        self._system.factorise(self._here, self._unknowns, STIFFENING)
        self._weights = np.where(self._unknowns[: self._n], 1 / self._system.scale[: self._n] ** 2, 0.0)
        straight, _, floor = (self._height(x) for x in self._down_to_the_floor(direction, LENGTHS[0]))
        if abs(floor) < LEVEL * straight:
            return  # it is not unique either, as on the orbit of a symmetry, which bends
        for first, distance in zip((direction, -direction), LENGTHS, strict=False):
            turned = self._turned_downhill(first, distance)
            for each in (first,) if turned is first else (first, turned):
                points = (x for length in LENGTHS for x in self._down_to_the_floor(each, length))
                yield from (x for x in points if self._height(x) < -self._least_gain)

    def _height(self, x: Vector) -> float:
        self._check_clock()
        return self._height_of(*probe_values(self._here.point.evaluator, self._here.bounds.clip(x)))

    def _height_of(self, fun: float, rows: Vector) -> float:
        here = self._here
        return fun - here.point.fun + float(here.multipliers @ (rows - here.point.constraints))

    def _probe(self, x: Vector) -> Point | None:
        self._check_clock()
        return probe(self._here.point.evaluator, self._here.bounds.clip(x))

    def _chord_step(self, point: Point) -> Vector:
        here = self._here
        errors = -point.lagrangian_gradient(here.multipliers), here.point.constraints - point.constraints
        return self._system.solve(np.concatenate(errors))[: self._n]

    def _flat_part(self, step: Vector) -> Vector:
        right = np.concatenate([STIFFENING * self._weights * step, np.zeros(self._here.multipliers.size)])
        return self._system.solve(right)[: self._n]

    def _length(self, step: Vector) -> float:
        return float(np.sqrt(step**2 @ self._weights))

    def _across(self, step: Vector, direction: Vector) -> Vector:
        dual = self._weights * direction
        return step - direction * (dual @ step) / (dual @ direction)

    def _down_to_the_floor(self, direction: Vector, length: float) -> Iterator[Vector]:
        """The end of a straight move, and two chord steps from there across the direction."""
        yield (x := self._x + length * direction)
        for _ in range(2):
            if (point := self._probe(x)) is not None:
                x = point.x + self._across(self._chord_step(point), direction)
            yield x

    def _turned_downhill(self, direction: Vector, distance: float) -> Vector:
        """By steepest descent on a sphere of the flat directions, with chord steps in all the others."""
        radius, angle, lowest = self._length(direction), 1.0, np.inf
        x, trial = self._x + distance * direction, direction
        for _ in range(MOST_TURNS):
            point = self._probe(x)
            height = np.inf if point is None else self._height_of(point.fun, point.constraints)
            if point is not None and height < lowest:
                direction, lowest, step = trial, height, self._chord_step(point)
                flat = self._flat_part(step)
                floor, turn = point.x + step - flat, self._flat_part(across := self._across(flat, direction))
                if height < -self._least_gain or not self._length(turn) > 0.5 * self._length(across) > 0:
                    break  # it falls already, or no other direction is flat
            elif lowest == np.inf:
                break
            else:
                angle *= 0.4
            trial = direction + angle * radius / self._length(turn) * turn
            trial *= radius / self._length(trial)
            x = floor + distance * (trial - direction)
        return direction
