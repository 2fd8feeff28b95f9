"""Searches for a feasible point with a clearly lower objective. One that is found refutes a solution in any units.

Nothing is refuted on a prediction: the objective is evaluated there. So these searches may guess as they like, and a
poor guess can only miss something.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.equations import GRADIENT_ROUNDING
from nlpbridge.solvers.optimality.kkt_system import PROJECTING, unknowns_of
from nlpbridge.solvers.optimality.point import Point, probe, probe_values
from nlpbridge.solvers.verdict.findings import Refutation
from nlpbridge.solvers.verdict.flat_directions import FlatDirections
from nlpbridge.solvers.verdict.runaways import farthest
from nlpbridge.solvers.verdict.two_sided import TwoSided
from nlpbridge.solvers.verdict.workspace import Borrowed

SADDLE = "a saddle point or a maximum"
STIFFENINGS = 10.0 ** np.arange(-7, 4)  # of the scaled Hessian; less than the first is taken for rounding
LENGTHS = 10.0 ** np.arange(-10, 9)  # of a move off a saddle, relative to the point
INVERSE_ITERATIONS, CORRECTIONS, MOST_PRODUCTS, STEPS_FOR_FEW = 12, 8, 20, 6
DIFFERENCE_STEP = 1e-7
REMAINDERS = np.array([0.5, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8, 1e-11, 0.0])  # of a long way back
FLAT = 1e-6  # of the largest effect: a variable with less may be on a plateau


class Searches:
    """The searches from one point, which the limits in `sides` hold.

    A point must be lower by `least_gain`. `is_upward` says that the inertia is known to be that of a minimum,
    and then any `flat_direction` is known too.
    """

    def __init__(
        self,
        here: Conditions,
        sides: Vector,
        is_upward: bool,
        flat_direction: Vector | None,
        workspace: Borrowed,
        test: TwoSided,
        check_clock: Callable[[], None],
        least_gain: float,
    ) -> None:
        self._least_gain = least_gain
        self.here = here
        self._is_upward, self._flat_direction = is_upward, flat_direction
        self._workspace = workspace
        self.test = test
        self._check_clock = check_clock
        self._x, self._n, self._bounds = here.point.x, here.n, here.bounds
        # A limit that is touched but not pressed is free: leaving it costs nothing to first order.
        is_pressed = here.forces != 0
        is_pressed[: self._n] = np.abs(here.forces[: self._n]) > GRADIENT_ROUNDING * here.terms[: self._n]
        self.unknowns = unknowns_of(sides * (is_pressed | (here.bounds.lower == here.bounds.upper)), self._n)
        self._is_free, self._is_held = self.unknowns[: self._n], self.unknowns[self._n :]
        self.curves_downward = False

    def run(self, is_certified: bool) -> Refutation | None:
        searches = [self.in_from_afar, self.off_a_saddle, self.off_a_plateau, self.along_a_flat_direction]
        searches += [self.downhill] * (not is_certified)
        for search in searches:
            with suppress(FloatingPointError):
                if found := search():
                    return found
        return None

    def lowest(self, points: Iterable[Vector], reason: str, allowed_gain: float = 0.0) -> Refutation | None:
        """The best of these points, if it is as feasible as the one judged, and clearly lower."""
        here, bounds, best = self.here, self._bounds, None
        allowed = np.maximum(self.test.allowed_violations(here) * self._is_held, here.violations[self._n :])
        bar = here.point.fun - self._least_gain - allowed_gain
        for x in map(bounds.clip, points):
            self._check_clock()
            fun, rows = probe_values(here.point.evaluator, x)
            # Whatever is gained only by using up the tolerance on a held row does not count.
            charged = fun + max(float(here.multipliers @ (rows - here.point.constraints)), 0.0)
            if charged < bar and np.all(np.maximum(bounds.cl - rows, rows - bounds.cu) <= allowed):
                best, bar = Refutation(x, fun, reason), charged
        return best

    def off_a_saddle(self) -> Refutation | None:
        """Along the direction that curves down most, among those that keep to the held limits."""
        if self.here.hessian is None:
            direction = self._conjugate_gradients(self.here.point, None)[1]
        else:
            direction = self._least_curvature()
        if direction is None:
            return None
        self.curves_downward = True
        direction = direction * ((np.abs(self._x[direction != 0]).max() or 1.0) / np.abs(direction).max())
        if self._is_held.any():
            self._workspace.system.factorise(self.here, self.unknowns, PROJECTING)
        best = None
        for length in LENGTHS:
            found = self.lowest(
                (self._onto_the_held_rows(self._x + way * direction) for way in (length, -length)), SADDLE
            )
            if best is not None and not (found is not None and found.fun < best.fun):
                break
            best = found
        return best

    def _least_curvature(self) -> Vector | None:
        """H is stiffened until the inertia is that of a minimum; inverse iteration then finds the weakest direction."""
        system, here = self._workspace.system, self.here
        if self._is_upward or not here.equations.hessian.values.any():
            return None
        for stiffening in STIFFENINGS:
            self._check_clock()
            system.factorise(here, self.unknowns, stiffening)
            if not system.curves_downward():
                break
        return None if stiffening == STIFFENINGS[0] else self._weakest_direction(INVERSE_ITERATIONS)

    def _weakest_direction(self, iterations: int) -> Vector | None:
        """That of the latest factors."""
        system = self._workspace.system
        weights, no_rows = np.where(self._is_free, 1 / system.scale[: self._n] ** 2, 0.0), np.zeros(self._is_held.size)
        direction = system.scale[: self._n] * irregular(self._n)
        for _ in range(iterations):
            direction = system.solve(np.concatenate([weights * direction, no_rows]))[: self._n]
            direction /= np.abs(direction).max()
        return direction if all_finite(direction) else None

    def along_a_flat_direction(self) -> Refutation | None:
        here, direction = self.here, self._flat_direction
        if here.hessian is None or not (system := self._workspace.system).minds_flatness:
            return None
        if not self._is_upward:
            system.factorise(here, self.unknowns)
            direction = self._weakest_direction(2) if system.is_flat() else None
        if direction is None:
            return None
        flat = FlatDirections(here, self.unknowns, system, self._least_gain, self._check_clock)
        return self.lowest(map(self._onto_the_held_rows, flat.lower_points(direction)), SADDLE)

    def _onto_the_held_rows(self, x: Vector) -> Vector:
        """Chord steps, with the Jacobian at the point that is judged."""
        point = self.here.point
        for _ in range(CORRECTIONS if self._is_held.any() else 0):
            x = self._bounds.clip(x)
            errors = np.where(self._is_held, point.constraints - probe_values(point.evaluator, x)[1], 0.0)
            if not (all_finite(errors) and errors.any()):
                break
            x = x + self._workspace.system.solve(np.concatenate([np.zeros(self._n), errors]))[: self._n]
        return x

    def downhill(self) -> Refutation | None:
        """Along Newton's step: a small gradient may still lead far, down a narrow valley."""
        here = self.here
        if here.hessian is not None and self._n > MOST_PRODUCTS and self._is_held.any():
            return None  # it would cost as much as the Newton steps, which have looked there
        in_reach = np.abs(here.forces) * here.gaps  # an interior point leaves this much to gain at each limit
        slackness = in_reach.sum(where=(in_reach > 0) & (in_reach <= 100 * self.test.negligible_gain(here)))
        return self.lowest(self._newton_points(), "not optimal, as a step downhill shows", slackness)

    def _newton_points(self) -> Iterator[Vector]:
        """A few variables get several steps: the first often climbs the side of a curved valley."""
        point: Point | None = self.here.point
        for _ in range(STEPS_FOR_FEW if self._n <= MOST_PRODUCTS else 1):
            if point is None:
                return
            step = self._conjugate_gradients(point, -point.lagrangian_gradient(self.here.multipliers))[0]
            yield from (point.x + length * step for length in (1.0, 0.25, 0.03))
            point = probe(point.evaluator, self._bounds.clip(point.x + step)) if step.any() else None

    def _conjugate_gradients(self, point: Point, forces: Vector | None) -> tuple[Vector, Vector | None]:
        """Newton's step for these forces, or for irregular ones, and any direction of negative curvature on the way.

        Differences of gradients stand in for the Hessian, so this takes a few gradients and vectors at any size.
        """
        here, x, n, gradient = self.here, point.x, self._n, point.lagrangian_gradient(self.here.multipliers)
        weights = np.where(x != 0, np.abs(x) / here.terms[:n], np.nan)
        is_known = np.isfinite(weights)
        weights = np.where(is_known, weights, np.median(weights[is_known]) if is_known.any() else 1.0)

        def precondition(residual: Vector) -> Vector:
            if not self._is_held.any():
                return np.where(self._is_free, weights * residual, 0.0)
            return self._workspace.system.solve(np.concatenate([residual, np.zeros(self._is_held.size)]))[:n]

        if self._is_held.any():
            self._workspace.system.factorise(here, self.unknowns, PROJECTING)
        residual = np.where(self._is_free, irregular(n) / np.sqrt(weights) if forces is None else forces, 0.0)
        step, direction, length_of_x = np.zeros(n), precondition(residual), np.sqrt(x**2 @ (1 / weights)) or 1.0
        size = first_size = float(residual @ direction)
        for _ in range(min(int(self._is_free.sum()) + 1, MOST_PRODUCTS)):
            self._check_clock()
            if not 1e-20 * first_size < size < np.inf:
                break
            small = DIFFERENCE_STEP * length_of_x / np.sqrt(direction**2 @ (1 / weights))
            beside = probe(here.point.evaluator, self._bounds.clip(x + small * direction))
            if beside is None:
                break
            product = np.where(self._is_free, beside.lagrangian_gradient(here.multipliers) - gradient, 0.0) / small
            curvature = float(direction @ product)
            if not curvature > 0:
                return step, direction if curvature < 0 else None
            step, residual = step + size / curvature * direction, residual - size / curvature * product
            earlier, preconditioned = size, precondition(residual)
            size = float(residual @ preconditioned)
            direction = preconditioned + size / earlier * direction
        return step, None

    def in_from_afar(self) -> Refutation | None:
        """Nearer and further, for variables that have grown vastly. Their rounding may hide a slope that is real."""
        far = self._x * (np.abs(self._x) > farthest(self.test.task))
        points = (self._x + part * far for part in (-1.0, -0.5, -1e-3, 1e-3, 1.0))
        return self.lowest(points, "far out, on a slope") if far.any() else None

    def off_a_plateau(self) -> Refutation | None:
        """Long moves of the variables that hardly affect anything: back towards the start, to zero, and either way."""
        here, x, n = self.here, self._x, self._n
        reach, reference = np.abs(x).max() or 1.0, max(here.largest_effect, abs(here.point.fun))
        is_suspect = self._is_free & ((np.abs(here.forces[:n]) + here.stiffness * reach) * reach <= FLAT * reference)
        if not is_suspect.any():
            return None
        point = here.point
        is_held, is_felt = self._is_held[point.rows], np.abs(point.jacobian) * reach > FLAT * here.terms[n + point.rows]
        is_suspect[point.columns[is_held & is_felt]] = False
        if not is_suspect.any():
            return None
        points: Iterable[Vector] = self._long_moves(is_suspect)
        if np.any(is_held & is_suspect[point.columns]):
            unknowns = self.unknowns & ~np.append(is_suspect, np.zeros(self._is_held.size, bool))
            self._workspace.system.factorise(here, unknowns, PROJECTING)
            points = map(self._onto_the_held_rows, points)
        return self.lowest(points, "on a plateau")

    def _long_moves(self, is_suspect: Mask) -> Iterator[Vector]:
        x, forces = self._x, self.here.forces[: self._n]
        lengths = np.where(x != 0, np.abs(x), np.abs(x).max() or 1.0)
        downhill = np.where(forces < 0, -lengths, lengths)
        # However small a force is, a long enough move would gain something.
        fair = np.where(forces != 0, 1e3 * self.test.negligible_gain(self.here) / forces, 0.0)
        for remainder in REMAINDERS[1:6]:  # the start may be on the plateau too
            yield np.where(is_suspect, remainder * self.test.task.x0, x)
        for move, parts in (
            (self.test.task.x0 - x, 1 - REMAINDERS),
            (x, (*(REMAINDERS - 1), 1.0, 10.0)),
            (downhill, (0.1, -0.1, 1.0, -1.0, 10.0, -10.0, 100.0, -100.0)),
            (fair, (1.0,)),
            # A saddle of a higher order, as (x - y)³ has at zero, falls in about half of all directions.
            *((lengths * irregular(x.size, variant), (0.1, -0.1)) for variant in range(4)),
        ):
            yield from (x + part * move * is_suspect for part in parts if np.any(move * is_suspect))
