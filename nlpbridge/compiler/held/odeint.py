"""The driver of `odeint`. The integrator itself is in loops/ode/, since plain PyTorch runs the same routines."""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.held.driver import Driver, Inner, LocalBlock, calling, copying
from nlpbridge.compiler.held.ode_marks import decisions_in, marks_of, may_jump
from nlpbridge.compiler.ir.held import Body
from nlpbridge.errors import HessianUnavailableError, ModelError
from nlpbridge.jit.plans import Calls, chained
from nlpbridge.jit.procedures import Procedure, in_python
from nlpbridge.loops.ode.directions import Directions, ListedDerivative
from nlpbridge.loops.ode.failures import failure, jump_time, moving_jump
from nlpbridge.loops.ode.integration import Integration
from nlpbridge.loops.ode.integrator.stepping import integrate
from nlpbridge.loops.ode.integrator.sweeps import HessianSweep, first_order_only, sweep
from nlpbridge.loops.ode.integrator.workspace import (
    CROSSED,
    HEADER,
    MOVING,
    OdeWorkspace,
    Rate,
    RateMarks,
    new_marks,
    new_watch,
    new_workspace,
    one_call,
)
from nlpbridge.nlp import Mask, Vector

logger = logging.getLogger(__name__)

# The steps are kept for the derivatives if there are no more than about this many, and otherwise taken again.
STORED_STEPS, STORED_PER_INTERVAL, LARGEST_STORE = 1000, 4, 2**21
# Tangents cost as much as there are directions, and the Hessian their square, at every stage of every step. Past these
# limits, as for a network's weights, a backward pass and a quasi-Newton method are far quicker.
MANY_DIRECTIONS, MANY_TANGENTS, MOST_HESSIAN_ROWS = 200, 20_000, 1000


class OdeintDriver(Driver):
    """It needs no `closing`, since the integrator fills the whole point for each interval."""

    operation: Integration

    def __init__(self, operation: Any, inner: Inner, inputs: Vector, active: Mask, results: Vector) -> None:
        super().__init__(operation, inner, inputs, active, results)
        self._marks = self._compile_marks()
        # At a jump that moves, native code can only give NaN. To say why takes Python.
        if self.is_native and active.any() and may_jump(inner.body):
            logger.debug("slower route: odeint's rate may jump, so its derivatives pass through Python")
            self.is_native = False

    @classmethod
    def objection(cls, operation: Any, body: Body, compiled: Callable[[], Inner]) -> str:
        closed = sum(leaf.size for leaf in body.leaves[body.argument_count :] if leaf.active)
        if closed <= MANY_DIRECTIONS or closed * operation.settings.n <= MANY_TANGENTS:
            return ""
        try:
            rows = compiled().jacobian.rows
        except ModelError:
            return "has too many derivatives to list"
        is_wide = len(rows) > MANY_TANGENTS and np.bincount(rows).max() > MANY_DIRECTIONS
        return f"has {len(rows):,} derivatives at each instant, which are too many to list" if is_wide else ""

    def failure(self) -> Exception | None:
        return failure(self._workspace, self.inputs)

    def values(self) -> Calls:
        return self._integrating(may_grow=False)

    def jacobian(self) -> LocalBlock:
        check_size(self._directions.jacobian_size(), order=1)
        return self._block(self._directions.jacobian(), first_order_only())

    def hessian(self, seed: Vector) -> LocalBlock:
        width = self._directions.tangents.width
        if width > MOST_HESSIAN_ROWS:
            raise HessianUnavailableError(
                f"The exact Hessian of odeint would take a full matrix of {width:,} rows at every step. "
                'Pass hessian="limited-memory", or use collocation.'
            )
        check_size(self._directions.most_hessian_size(), order=2)
        inner = self.inner.hessian
        derivative, curvature = self._directions.hessian((inner.rows, inner.cols))
        parts: list[Any] = [inner.compute, self.inner.weights, inner.entries, seed, curvature]
        return self._block(derivative, HessianSweep._make(parts))

    @cached_property
    def _kept(self) -> int:
        """Each step's stages, and their weights for the Hessian."""
        return 2 * self.operation.settings.tableau.stages * self.operation.settings.n

    @cached_property
    def _workspace(self) -> OdeWorkspace:
        settings, inner, jacobian = self.operation.settings, self.inner, self.inner.jacobian
        rate = Rate._make([inner.values, jacobian.compute, inner.x, inner.out, jacobian.entries])
        store = min((STORED_STEPS + STORED_PER_INTERVAL * settings.intervals) * (HEADER + self._kept), LARGEST_STORE)
        epsilon = float(np.finfo(float).eps)
        watch = new_watch(settings.n, rate, self.active if self.active.any() else None, inner.values, epsilon)
        return new_workspace(settings, rate, (jacobian.rows, jacobian.cols), epsilon, store, watch, self._marks)

    def _compile_marks(self) -> RateMarks:
        inner, decisions = self.inner, decisions_in(self.inner.body, bool(self.active.any()))
        has_moving, has_landmarks = bool(decisions[MOVING]), any(decisions[CROSSED:])
        if not (has_moving or has_landmarks):
            return new_marks()
        marker = inner.beside(has_moving, lambda: marks_of(inner.body, decisions))
        self.is_native &= marker.is_native
        compute = Procedure(chained([copying(inner.x, marker.x), calling(marker.values)]))
        return new_marks(self.operation.settings.n, compute, marker.out, has_moving, has_landmarks)

    @cached_property
    def _directions(self) -> Directions:
        return Directions(self._workspace, self.active)

    def _integrating(self, may_grow: bool) -> Calls:
        return one_call(integrate, self._workspace, self.inputs, self.results, self._kept, may_grow)

    def _block(self, derivative: ListedDerivative, second: HessianSweep) -> LocalBlock:
        rows, cols, outputs = derivative
        sweeping = one_call(sweep, self._workspace, self._directions.tangents, second, self.inputs, outputs)
        calls = [self._integrating(may_grow=True), sweeping] if len(rows) else []
        refusing = [] if self.is_native else [in_python(self._refuse_moving_jump, outputs.values)]
        return LocalBlock(rows, cols, outputs.values, chained([*refusing, *calls]))

    def _refuse_moving_jump(self) -> None:
        if (time := jump_time(self._workspace, self.inputs)) is not None:
            raise moving_jump(time)
