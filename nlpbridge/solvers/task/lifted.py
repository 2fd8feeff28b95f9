"""The task with a variable for each lifted kink. `compiler/kinks/` proves that it has the same solutions.

The new variables follow the user's, and so do the new rows. Each row is a piece of a kink less the kink's variable,
and must not be positive.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nlpbridge.nlp import Bounds, Evaluator, Indices, Mask, Vector
from nlpbridge.solvers.task.residuals import Residuals
from nlpbridge.solvers.task.types import LiftedPoint, Outcome, Scales, Task, Units

TIED = 1e-9  # pieces this close, relative to the largest kink, share a warm start's multiplier
# What in the reports of IPOPT, Uno and trust-constr has an entry for each variable, or for each row.
_BY_VARIABLE = frozenset(
    ["x", "mult_x_L", "mult_x_U", "primal_solution", "lower_bound_dual_solution", "upper_bound_dual_solution"]
)
_BY_ROW = frozenset(["mult_g", "solution_constraints", "constraint_dual_solution"])
_OF_THE_LIFTED_ALONE = frozenset(["grad", "lagrangian_grad", "jac", "v", "constr"])


@dataclass(frozen=True, eq=False)
class LiftedLayout:
    """What is added to the user's `n` variables and `m` rows. Plain data, which keeps no native code alive."""

    n: int
    m: int
    owners: Indices  # for each new row, the number of its variable among the new ones
    floors: Vector  # the new variables' lower bounds
    hinges: Indices  # for each new variable, the user's own whose zero is its kink; -1 if there is none

    def bounds(self, own: Bounds) -> Bounds:
        return Bounds(
            lb=np.concatenate([own.lb, self.floors]),
            ub=np.concatenate([own.ub, np.full(self.floors.size, np.inf)]),
            cl=np.concatenate([own.cl, np.full(self.owners.size, -np.inf)]),
            cu=np.concatenate([own.cu, np.zeros(self.owners.size)]),
        )

    def held_pieces(self, point: Vector, multipliers: Vector) -> Vector:
        """How many hold each new variable, its floor among them. The multipliers of all other rows must be zero."""
        return np.bincount(self.owners, multipliers[self.m :] > 0, self.floors.size) + (point[self.n :] == self.floors)

    def trimmed(self, report: Any) -> Any:
        if report is None:
            return None
        lengths = dict.fromkeys(_BY_VARIABLE, self.n) | dict.fromkeys(_BY_ROW, self.m)
        kept = ((name, value) for name, value in report.items() if name not in _OF_THE_LIFTED_ALONE)
        return type(report)({name: value[: lengths[name]] if name in lengths else value for name, value in kept})

    def restore(self, found: Outcome, written: Task) -> Outcome:
        """The outcome in the user's own variables and rows, with the values of the functions as they were written."""
        n, m, units, magnitudes = self.n, self.m, found.units, found.magnitudes
        is_exact = found.success and found.doubt is None
        x = written.bounds.clip(self.own_variables(found.x, found.multipliers)) if is_exact else found.x[:n].copy()
        fun, constraints = written.evaluator.objective(x), written.evaluator.constraints(x)
        return replace(
            found,
            x=x,
            fun=(-fun if written.maximize else fun) + 0.0,
            constraints=constraints,
            multipliers=found.multipliers[:m],
            bound_multipliers=found.bound_multipliers[:n],
            violation=written.bounds.violation(x, constraints),
            raw=self.trimmed(found.raw),
            magnitudes=None if magnitudes is None else np.append(magnitudes[:n], magnitudes[found.x.size :][:m]),
            units=units and Units(units.variables[:n], units.rows[:m], units.objective),
            ended_at=None if found.ended_at is None else found.ended_at[:n],
            lifted=LiftedPoint(found.x, found.multipliers),
        )

    def own_variables(self, point: Vector, multipliers: Vector) -> Vector:
        """The user's, at a certified point. Two pieces that both hold make a hinge zero, where rounding leaves dust."""
        x = point[: self.n].copy()
        x[self.hinges[(self.held_pieces(point, multipliers) > 1) & (self.hinges >= 0)]] = 0.0
        return x


@dataclass(frozen=True, eq=False)
class Lifting:
    """The lifted functions, for one set of params."""

    evaluator: Evaluator
    layout: LiftedLayout
    depth: int  # how deeply the kinks nest
    reads_params: bool  # whether any piece does
    has_param_factors: bool  # whether a param's sign was needed for the proof; if it is zero, a kink is idle
    is_costly: bool  # whether many pieces each read many variables, and are curved, as a network's losses are
    is_rough: bool  # whether it may still have kinks
    may_level_off: bool  # whether a variable could drift to where nothing pushes it back

    def point(self, x: Vector) -> Vector:
        """`x`, and each kink's value there. Every pass gets one more level of nested kinks right."""
        n, m, owners, floors = self.layout.n, self.layout.m, self.layout.owners, self.layout.floors
        point = np.concatenate([x, np.zeros(floors.size)])
        for _ in range(self.depth):
            values = floors.copy()
            with np.errstate(invalid="ignore"):
                np.fmax.at(values, owners, self.evaluator.constraints(point)[m:] + point[n:][owners])
            point[n:] = np.where(np.isfinite(values), values, 0.0)
        return point

    def multipliers(self, point: Vector, of_rows: Vector, of_bounds: Vector) -> tuple[Vector, Vector]:
        """The user's, and a guess at the new ones: the pieces that attain a kink share the force on it equally."""
        evaluator, n, m, owners = self.evaluator, self.layout.n, self.layout.m, self.layout.owners
        values = point[n:]
        margin = TIED * np.abs(values).max(initial=0.0)
        is_tied, is_on_floor = evaluator.constraints(point)[m:] >= -margin, values - self.layout.floors <= margin
        shares = 1 / np.maximum(np.bincount(owners, is_tied, values.size) + is_on_floor, 1)
        (rows, columns), gradient = evaluator.jacobianstructure(), evaluator.gradient(point)
        jacobian, forces = evaluator.jacobian(point), np.zeros(values.size)
        multipliers = np.concatenate([of_rows, np.zeros(owners.size)])
        for _ in range(self.depth):
            with np.errstate(invalid="ignore"):
                left = (gradient + np.bincount(columns, jacobian * multipliers[rows], point.size))[n:]
            left -= forces * shares * is_on_floor
            forces = np.maximum(forces + np.where(np.isfinite(left), left, 0.0), 0.0)
            multipliers[m:] = (forces * shares)[owners] * is_tied
        return multipliers, np.concatenate([of_bounds, -forces * shares * is_on_floor])

    def following(self, point: Vector, move: Vector, chosen: Mask) -> Vector:
        """`move`, in which each chosen kink moves as its largest piece does at `point`."""
        n, m, owners, floors = self.layout.n, self.layout.m, self.layout.owners, self.layout.floors
        (rows, columns), jacobian = self.evaluator.jacobianstructure(), self.evaluator.jacobian(point)
        pieces, largest, move = self.evaluator.constraints(point)[m:], floors - point[n:], move.copy()
        np.maximum.at(largest, owners, pieces)
        is_largest = pieces == largest[owners]
        ties = np.maximum(np.bincount(owners, is_largest, floors.size), 1)
        for _ in range(self.depth):
            changes = np.bincount(rows, jacobian * move[columns], self.evaluator.m)[m:] + move[n + owners]
            move[n:][chosen] = (np.bincount(owners, np.where(is_largest, changes, 0.0), floors.size) / ties)[chosen]
        return move

    def task(self, written: Task) -> Task:
        x0 = self.point(written.bounds.clip(written.x0))
        multipliers = bound_multipliers = None
        if written.multipliers is not None and written.bound_multipliers is not None:
            multipliers, bound_multipliers = self.multipliers(x0, written.multipliers, written.bound_multipliers)
        return replace(
            written,
            evaluator=self.evaluator,
            x0=x0,
            bounds=self.layout.bounds(written.bounds),
            multipliers=multipliers,
            bound_multipliers=bound_multipliers,
            residuals=written.residuals and self.residuals(written.residuals),
            scales=self._scales(written.scales, x0),
            on_state=written.on_state and partial(self._show_state, written.on_state),
            workspaces=written.workspaces.setdefault(Lifting, {}),
            lift=None,
            written=written,
        )

    def residuals(self, own: Residuals) -> Residuals:
        """A fit's objective is never lifted, so its residuals only gain columns of zeros."""
        rows: Any = _Widened(own.rows, self.evaluator.n)
        return replace(own, rows=rows, constraints_alone=lambda: self.evaluator)

    def _scales(self, own: Scales, x0: Vector) -> Scales:
        """A kink and its pieces get the scale that the user's variables give those."""
        m, variables, rows = self.layout.m, own.variables, own.rows
        of_kinks = np.zeros(self.layout.floors.size)
        if variables is not None:
            (at, columns), scales = self.evaluator.jacobianstructure(), np.concatenate([variables, of_kinks])
            changes = np.nan_to_num(np.abs(self.evaluator.jacobian(x0)), posinf=0.0) * scales[columns]
            np.maximum.at(of_kinks, self.layout.owners[at[at >= m] - m], changes[at >= m])
            variables, rows = np.concatenate([variables, of_kinks]), np.zeros(m) if rows is None else rows
        return Scales(
            variables=variables,
            rows=None if rows is None else np.concatenate([rows, of_kinks[self.layout.owners]]),
            objective=own.objective,
            variable_blocks=own.variable_blocks and (*own.variable_blocks, self.evaluator.n),
        )

    def _show_state(self, show: Any, state: Any, multipliers: Vector, bound_multipliers: Vector) -> None:
        show(self.layout.trimmed(state), multipliers[: self.layout.m], bound_multipliers[: self.layout.n])


class _Widened:
    """Rows that take `n` variables, and ignore all but their own."""

    def __init__(self, rows: Evaluator, n: int) -> None:
        self._own, self.n, self.m = rows.n, n, rows.m
        self._rows, self.jacobianstructure, self.linear_rows = rows, rows.jacobianstructure, rows.linear_rows

    def constraints(self, x: Vector) -> Vector:
        return self._rows.constraints(x[: self._own])

    def jacobian(self, x: Vector) -> Vector:
        return self._rows.jacobian(x[: self._own])
