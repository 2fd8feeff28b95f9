"""The driver of `odeint`. The integrator itself is in loops/ode/, since plain PyTorch runs the same routines."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from nlpbridge.compiler.held.driver import Block, Driver
from nlpbridge.jit.plans import Calls, chained
from nlpbridge.loops.ode.directions import Derivative, Directions
from nlpbridge.loops.ode.integration import Integration
from nlpbridge.loops.ode.stepping import integrate
from nlpbridge.loops.ode.sweeps import SecondOrder, first_order_only, sweep
from nlpbridge.loops.ode.workspace import HEADER, Rate, Workspace, new_workspace, one_call
from nlpbridge.nlp import Vector

# The steps are kept for the derivatives if there are no more than about this many, and otherwise taken again.
STORED_STEPS, STORED_PER_INTERVAL, LARGEST_STORE = 1000, 4, 2**21


class OdeintDriver(Driver):
    operation: Integration

    def values(self) -> Calls:
        return chained([self.closing(), self._integrating(may_grow=False)])

    def jacobian(self) -> Block:
        return self._block(self._directions.jacobian(), first_order_only())

    def hessian(self, seed: Vector) -> Block:
        inner = self.inner.hessian
        derivative, curvature = self._directions.hessian((inner.rows, inner.cols))
        parts: list[Any] = [inner.compute, self.inner.weights, inner.entries, seed, curvature]
        return self._block(derivative, SecondOrder._make(parts))

    @cached_property
    def _kept(self) -> int:
        """Each step's stages, and their weights for the Hessian."""
        return 2 * self.operation.settings.tableau.stages * self.operation.settings.n

    @cached_property
    def _workspace(self) -> Workspace:
        settings, inner, jacobian = self.operation.settings, self.inner, self.inner.jacobian
        rate = Rate._make([inner.values, jacobian.compute, inner.x, inner.out, jacobian.entries])
        store = min((STORED_STEPS + STORED_PER_INTERVAL * settings.intervals) * (HEADER + self._kept), LARGEST_STORE)
        return new_workspace(settings, rate, (jacobian.rows, jacobian.cols), float(np.finfo(float).eps), store)

    @cached_property
    def _directions(self) -> Directions:
        return Directions(self._workspace, self.active)

    def _integrating(self, may_grow: bool) -> Calls:
        return one_call(integrate, self._workspace, self.inputs, self.results, self._kept, may_grow)

    def _block(self, derivative: Derivative, second: SecondOrder) -> Block:
        rows, cols, outputs = derivative
        sweeping = one_call(sweep, self._workspace, self._directions.tangents, second, self.inputs, outputs)
        calls = [self.closing(), self._integrating(may_grow=True), sweeping] if len(rows) else []
        return Block(rows, cols, outputs.values, chained(calls))
