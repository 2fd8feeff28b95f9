"""`odeint`: its arguments, and its two routes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError, suggestion
from nlpbridge.loops.ode.equation import Equation, Operands, checked, for_each_entry
from nlpbridge.loops.ode.path import follow
from nlpbridge.loops.ode.replay import replay
from nlpbridge.loops.ode.tableaux import METHODS
from nlpbridge.loops.ode.workspace import Settings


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
    if not settings.n:
        return operands.start.expand(count, 0).reshape(count, *equation.shape)
    return _plainly(equation, settings, operands, args)[:count].reshape(count, *equation.shape)


def _settings(equation: Equation, operands: Operands, method: str, rtol: float, atol: Any) -> Settings:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f'method must be "radau" or "dopri5", not {method!r}.{suggestion(method, METHODS)}')
    if not isinstance(rtol, Real) or not 0 <= float(rtol) < 1:
        raise ValueError(f"rtol must be a number from 0 to below 1, not {rtol!r}")
    absolute = None if atol is None else for_each_entry(atol, "atol", equation.shape)
    if absolute is not None and (np.iscomplexobj(absolute) or not ((absolute >= 0) & (absolute < math.inf)).all()):
        raise ValueError(f"atol must be finite and not negative, not {atol!r:.60}")
    tableau = METHODS[method]()
    if equation.algebraic.any() and not tableau.is_implicit:
        raise ModelError(f'method="{method}" is explicit, and cannot solve algebraic equations; use "radau"')
    return Settings(tableau, equation.algebraic, float(rtol), absolute, *operands.inputs.shape)


def _plainly(equation: Equation, settings: Settings, operands: Operands, args: Sequence[Any]) -> Tensor:
    start, times, inputs = operands.start, operands.times, operands.inputs
    if start.dtype is not torch.float64:
        found = equation(times[0].to(start, copy=True), start.clone(), inputs[0].to(start, copy=True), args)
        operands = replace(operands, start=start.to(torch.promote_types(start.dtype, found.dtype)))
    is_recording = torch.is_grad_enabled()
    path = follow(equation, settings, operands, args, is_recording)
    if is_recording and (path.has_graph or any(part.requires_grad for part in (start, times, inputs))):
        return replay(equation, settings, operands, args, path)
    return torch.from_numpy(path.states).to(operands.start)
