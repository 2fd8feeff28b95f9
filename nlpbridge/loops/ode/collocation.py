"""`collocation`: a differential equation as constraints on its states at Radau's points."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.loops.ode.equation import as_real, as_times, at_instants, between, checked, except_algebraic
from nlpbridge.loops.ode.integrator.tableaux import radau
from nlpbridge.nlp import Mask


def collocation_times(times: Any, degree: int = 3) -> Tensor:
    """The times of `collocation`'s states, shaped `(intervals, degree)`. The last column is `times[1:]`."""
    if not isinstance(degree, Integral) or isinstance(degree, bool) or int(degree) < 1:
        raise ValueError(f"degree must be a positive integer, not {degree!r}")
    times = as_times(times, "collocation_times", None)
    return between(times[:-1, None], times[1:, None], times.new_tensor(radau(int(degree)).nodes.tolist()))


def collocation(
    rate: Callable[..., Any], start: Any, states: Any, times: Any, *args: Any, inputs: Any = None, algebraic: Any = None
) -> Tensor:
    """The defects of Radau collocation, which are zero if `states` follows the equation from `start`.

    `states` and the result are shaped `(intervals, degree, *start.shape)`, at `collocation_times(times, degree)`.
    `rate`, `inputs` and `algebraic` are as for `odeint`. A defect is the slope of the polynomial through an interval's
    states less the rate, times the interval's length, so it has the state's unit. An algebraic entry's is its equation.
    """
    equation, operands = checked("collocation", rate, start, times, inputs, algebraic, [states, *args])
    states, times = as_real(states, "states", "collocation", operands.start.device), operands.times
    if states.ndim < 2 or (len(states), *states.shape[2:]) != (len(times) - 1, *equation.shape) or not states.shape[1]:
        wanted = ", ".join(map(str, [len(times) - 1, "degree", *equation.shape]))
        raise ModelError(
            f"states must be shaped (intervals, degree, *start.shape), ({wanted}), not {tuple(states.shape)}"
        )
    if not states.numel():
        return states.clone()
    stages, instants = states.reshape(*states.shape[:2], -1), collocation_times(times, states.shape[1])
    rates = stage_rates(lambda t, y, u: equation(t, y, u, args), instants, stages, operands.inputs)
    return defects(equation.algebraic, operands.start, stages, times[1:] - times[:-1], rates).reshape(states.shape)


def stage_rates(rate: Callable[..., Tensor], instants: Tensor, stages: Tensor, inputs: Tensor) -> Tensor:
    """For `stages` shaped (steps, degree, n), and a row of `inputs` for each step."""
    steps, degree, n = stages.shape
    held = inputs.to(stages.dtype)[:, None].expand(-1, degree, -1).reshape(steps * degree, inputs.shape[1])
    rates = at_instants(rate, instants.to(stages.dtype).reshape(-1), stages.reshape(-1, n), held)
    return rates.reshape(stages.shape)


def defects(algebraic: Mask, start: Tensor, stages: Tensor, lengths: Tensor, rates: Tensor) -> Tensor:
    degree = stages.shape[1]
    before = torch.cat([start.to(stages.dtype)[None], stages[:-1, -1]])
    slopes = stages.new_tensor(radau(degree).matrix.tolist()).view(degree, degree, 1)
    found = (slopes * (stages - before[:, None])[:, None]).sum(2) - lengths.to(stages.dtype)[:, None, None] * rates
    return except_algebraic(found, rates, algebraic)
