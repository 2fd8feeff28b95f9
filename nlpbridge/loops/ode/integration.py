"""`odeint`: its arguments, and the operation that it makes of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from nlpbridge.errors import ModelError, suggestion
from nlpbridge.loops.held import InnerFunction, Operation, hold, unrecorded
from nlpbridge.loops.ode.equation import Equation, Operands, checked, for_each_entry
from nlpbridge.loops.ode.integrator.tableaux import METHODS
from nlpbridge.loops.ode.integrator.workspace import OdeSettings
from nlpbridge.loops.ode.nudging import WithoutDerivative
from nlpbridge.loops.ode.path import follow
from nlpbridge.loops.ode.replay import replay
from nlpbridge.pytorch.torch_internals import outside_inference, under_func_transform

_ZERO = torch.zeros((), device="cpu")


def odeint(
    rate: Callable[..., Any],
    start: Any,
    times: Any,
    *args: Any,
    inputs: Any = None,
    algebraic: Any = None,
    method: str = "radau",
    rtol: float = 1e-8,
    atol: Any = None,
) -> Tensor:
    """The solution of `dy/dt = rate(t, y, *args)` at each of `times`, from `start` at the first.

    With `inputs`, which has an entry `u` for each interval of `times`, the call is `rate(t, y, u, *args)`. Where the
    mask `algebraic` is true, `rate` returns what must be zero, and `start` is only a guess.

    Steps adapt so that each errs by less than `atol + rtol * abs(y)`; with no `atol`, each entry is judged on its own
    scale. "radau" is implicit, for stiff and algebraic equations, and "dopri5" is explicit. The result is twice
    differentiable, exactly for the steps taken, in `start`, `times`, `inputs`, `args` and whatever `rate` closes over.
    A solution that cannot be followed raises `ModelError`, or makes a solver back off.
    """
    equation, operands = checked("odeint", rate, start, times, inputs, algebraic, args)
    count = len(operands.times)
    if count == 1:  # an interval of no length still solves the algebraic equations
        if inputs is not None:
            raise ModelError("With inputs, times needs at least two entries")
        operands = Operands(operands.start, operands.times.expand(2), operands.start.new_zeros(1, 0))
    settings = _settings(equation, operands, method, rtol, atol)
    start, times, inputs = operands
    if not settings.n:
        return start.expand(count, 0).reshape(count, *equation.shape)
    if under_func_transform():
        raise ModelError("odeint cannot run under torch.func or vmap. For a batch, give start another dimension.")
    if start.dtype is not torch.float64 or _is_forward_mode_on():
        slope = equation(times[0].to(start), start, inputs[0].to(start), args)
        if any(forward_ad.unpack_dual(part).tangent is not None for part in (*operands, slope)):
            raise ModelError("odeint has no forward-mode derivative. Use backward passes.")
        start = start.to(torch.result_type(start, slope))
    if torch.is_inference_mode_enabled():  # the rate's Jacobian comes from autograd, which cannot save such tensors
        with outside_inference(), torch.no_grad():
            args = tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)
    states = hold(Integration(settings), equation.over_interval, [start, times, inputs], args)
    return states.reshape(-1, *equation.shape)[:count]


def _is_forward_mode_on() -> bool:
    try:
        forward_ad.make_dual(_ZERO, _ZERO)
    except RuntimeError:
        return False
    return True


def _settings(equation: Equation, operands: Operands, method: str, rtol: float, atol: Any) -> OdeSettings:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f'method must be "radau" or "dopri5", not {method!r}.{suggestion(method, METHODS)}')
    if not isinstance(rtol, Real) or not 0 <= float(rtol) < 1:
        raise ValueError(f"rtol must be a number from 0 to below 1, not {rtol!r}")
    absolute = None if atol is None else for_each_entry(atol, "atol", equation.shape)
    if absolute is not None and (np.iscomplexobj(absolute) or not ((absolute >= 0) & (absolute < math.inf)).all()):
        raise ValueError(f"atol must be finite and not negative, not {atol!r:.60}")
    if equation.algebraic.any() and not METHODS[method]().is_implicit:
        raise ModelError(f'method="{method}" is explicit, and cannot solve algebraic equations; use "radau"')
    atol_bytes = None if absolute is None else absolute.astype(np.float64).tobytes()
    return OdeSettings(method, equation.algebraic.tobytes(), float(rtol), atol_bytes, *operands.inputs.shape)


@dataclass(frozen=True)
class Integration(Operation):
    """The operands are those of `Operands`, and the function is `Equation.over_interval`."""

    settings: OdeSettings
    name = "odeint"

    @property
    def size(self) -> int:
        return (self.settings.intervals + 1) * self.settings.n

    def arguments(self, operands: Sequence[Tensor], result: Tensor | None = None) -> list[Tensor]:
        start, times, inputs = operands
        if result is None:
            return [start, times.new_zeros(()), times[0], times[1], inputs[0]]
        return [result[-self.settings.n :], times.new_ones(()), times[-2], times[-1], inputs[-1]]

    def run(self, function: InnerFunction, operands: Sequence[Tensor], found: Tensor | None = None) -> Tensor:
        given, is_recording = Operands(*operands), torch.is_grad_enabled()
        if found is not None and not is_recording:
            return found

        def rate(t: Tensor, y: Tensor, u: Tensor) -> Tensor:
            return function(y, t, None, None, u)

        path = unrecorded(lambda: follow(rate, self.settings, given, is_recording))
        if path.jump_time is not None and (sources := [*filter(lambda part: part.requires_grad, given), *path.closed]):
            states = given.start.new_tensor(path.states).reshape(-1)
            return WithoutDerivative.apply(states, path.jump_time, *sources)
        if path.needs_graph:
            return replay(rate, self.settings, given, path).reshape(-1)
        return given.start.new_tensor(path.states).reshape(-1)
