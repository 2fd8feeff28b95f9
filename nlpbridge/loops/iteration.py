"""`fixed_point`: running a loop until it settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.loops.held import InnerFunction, Iteration, hold, unrecorded
from nlpbridge.loops.implicit import SharedContext, attach
from nlpbridge.loops.inverse import DENSE_LIMIT, ConvergenceError, Inverse, max_abs
from nlpbridge.loops.settling import Settling
from nlpbridge.loops.states import StateForm, pack, read_limits, require_function

# A fixed point this small is inverted as a matrix at once; iterating would take about as many passes.
TYPICAL_PASSES = 32


def fixed_point(step: Callable[..., Any], start: Any, *args: Any, tol: float = 1e-10, max_iter: int = 1000) -> Any:
    """The `z` with `z = step(z, *args)`, found by repeating `step` from `start`: a tensor, or a tuple of tensors.

    The result is twice differentiable in `args` and in any tensor or module that `step` closes over, and
    its memory does not depend on the number of iterations.

    The loop ends when no entry moves by more than `tol` times its own size, or than its own rounding allows.
    If that takes more than `max_iter` steps it raises `ModelError`, or makes a solver back off.
    """
    require_function(step, "step")
    limits = read_limits(tol, max_iter)
    state, parts = StateForm.read(start, "fixed_point", "step", "start")
    point = pack(parts)
    return state.unpack(hold(FixedPoint(len(point), *limits), state.on_vectors(step), [point], args))


class FixedPoint(Iteration):
    name = "fixed_point"
    is_ambiguous = True

    def run(self, function: InnerFunction, operands: Sequence[Tensor], found: Tensor | None = None) -> Tensor:
        point = unrecorded(lambda: self._settle(function, operands[0])) if found is None else found
        if not torch.is_grad_enabled():
            return point
        # Only a compiled problem passes `found`. It asks for so many rows of the Jacobian that it pays to invert at
        # once. And one row may depend on which fixed point was found, although the whole function does not.
        inverse = Inverse(self.tol, self.max_iter, TYPICAL_PASSES if found is None else DENSE_LIMIT)
        return attach(function, point, SharedContext("fixed_point", "step", inverse, True, found is None))

    def _settle(self, step: InnerFunction, point: Tensor) -> Tensor:
        settling = Settling(step, point, self.tol)
        for count in range(1, self.max_iter + 1):
            point, previous = step(point), point
            if not math.isfinite(max_abs(point)):
                raise ConvergenceError(f"fixed_point did not converge: step {count} gave a NaN or an infinity")
            if settling.has_settled(previous, point, is_last=count == self.max_iter):
                return point
        raise ConvergenceError(
            f"fixed_point did not converge in {self.max_iter} iterations: the last step moved by "
            f"{max_abs(point - previous):.2g}, and tol is {self.tol:g}. Raise max_iter or tol, or damp the step."
        )
