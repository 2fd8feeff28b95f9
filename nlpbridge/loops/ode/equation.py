"""The user's differential equation, as `odeint` and `collocation` both take it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError, counted
from nlpbridge.loops import states
from nlpbridge.nlp import Mask
from nlpbridge.pytorch import faults

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Equation:
    """The rate as a function of a time, a flat state and flat inputs. `caller` is the function that messages name."""

    caller: str
    rate: Callable[..., Any]
    shape: torch.Size
    input_shapes: Sequence[torch.Size]  # of one interval's; there are none without inputs
    are_inputs_a_tuple: bool
    algebraic: Mask  # flat

    def __call__(self, t: Tensor, y: Tensor, u: Tensor, args: Sequence[Any]) -> Tensor:
        """The rate gets copies, which it may write to."""
        held = self._held(u.clone()) if self.input_shapes else []
        found = self.rate(t.clone(), y.reshape(self.shape).clone(), *held, *args)
        if isinstance(found, list | tuple | Real):
            found = as_real(found, "rate", self.caller, y.device)
        if not isinstance(found, Tensor) or found.shape != self.shape or found.is_complex():
            given = (
                f"{found.dtype} of shape {tuple(found.shape)}" if isinstance(found, Tensor) else type(found).__name__
            )
            raise ModelError(
                f"{self.caller}'s rate must return a real tensor shaped like start, {tuple(self.shape)}, not {given}"
            )
        return found.reshape(-1)

    def over_interval(self, y: Tensor, s: Tensor, first: Any, last: Any, u: Tensor, *args: Any) -> Tensor:
        """The rate by a time `s` that runs from 0 at `first` to 1 at `last`; without those, by the user's time."""
        if first is None:
            return self(s, y, u, args)
        rates = self(between(first, last, s).to(y.dtype), y, u.to(y.dtype), args)
        return except_algebraic((last - first).to(y.dtype) * rates, rates, self.algebraic)

    def _held(self, u: Tensor) -> list[Any]:
        if not self.are_inputs_a_tuple:
            return [u.reshape(shape) for shape in self.input_shapes]
        parts = u.split([shape.numel() for shape in self.input_shapes])
        return [tuple(part.reshape(shape) for part, shape in zip(parts, self.input_shapes, strict=True))]


def between(first: Any, last: Any, fraction: Any) -> Any:
    """Exact at both ends, where a rate may jump."""
    return (1 - fraction) * first + fraction * last


def except_algebraic(values: Tensor, rates: Tensor, algebraic: Mask) -> Tensor:
    """`values`, with `rates` in the algebraic entries. It indexes, since a `where` has the pattern of both sides."""
    if not algebraic.any():
        return values
    entries = torch.tensor(algebraic.nonzero()[0].tolist(), device=values.device)
    return values.index_copy(-1, entries, rates.to(values.dtype).index_select(-1, entries))


def at_instants(rate: Callable[[Tensor, Tensor, Tensor], Tensor], t: Tensor, y: Tensor, u: Tensor) -> Tensor:
    """The rates for rows of times, states and inputs, in one call if `torch.vmap` can make it."""
    try:
        return torch.vmap(rate)(t, y, u)
    except Exception as error:  # any other real fault is raised again below
        if faults.is_failed_evaluation(error):
            raise
        logger.debug("slower route: a rate is called for each instant, as vmap cannot take it: %s", str(error))
    return torch.stack([rate(*instant) for instant in zip(t, y, u, strict=True)])


class Operands(NamedTuple):
    """`start` is flat, and `inputs` has a flat row for each interval, which is empty if there are none."""

    start: Tensor
    times: Tensor
    inputs: Tensor


def checked(
    caller: str, rate: Any, start: Any, times: Any, inputs: Any, algebraic: Any, others: Sequence[Any]
) -> tuple[Equation, Operands]:
    """Numbers go to the device of the first tensor among the arguments, of which `others` has the rest."""
    states.require_function(rate, "rate")
    device = next((value.device for value in (start, *others, inputs, times) if isinstance(value, Tensor)), None)
    start = as_real(start, "start", caller, device)
    times = as_times(times, caller, start.device)
    intervals = len(times) - 1
    is_tuple = isinstance(inputs, tuple) and any(isinstance(part, Tensor | np.ndarray) and part.ndim for part in inputs)
    given = [] if inputs is None else inputs if is_tuple else [inputs]
    parts = [as_real(part, "inputs", caller, start.device) for part in given]
    for part in parts:
        if part.shape[:1] != (intervals,):
            raise ModelError(
                f"inputs needs an entry for each interval of times, but has shape {tuple(part.shape)} for "
                f"{counted(intervals, 'interval')}"
            )
    shapes = [part.shape[1:] for part in parts]
    rows = [part.reshape(intervals, shape.numel()) for part, shape in zip(parts, shapes, strict=True)]
    equation = Equation(caller, rate, start.shape, shapes, is_tuple, _as_mask(algebraic, start.shape))
    return equation, Operands(start.reshape(-1), times, torch.cat(rows, 1) if rows else start.new_zeros(intervals, 0))


def as_times(times: Any, caller: str, device: torch.device | None) -> Tensor:
    times = as_real(times, "times", caller, device)
    if times.ndim != 1 or not len(times):
        raise ModelError(f"times must be a vector that begins with the start's, but has shape {tuple(times.shape)}")
    return times


def as_real(value: Any, name: str, caller: str, device: torch.device | None) -> Tensor:
    """A floating-point tensor. Tensors in a list keep their derivatives, as in `[0, final_time]`."""
    if isinstance(value, list | tuple) and (inside := _first_tensor(value)) is not None:
        parts = [as_real(part, name, caller, device or inside.device) for part in value]
        if len({part.shape for part in parts}) > 1:
            raise ModelError(f"{name} has parts of different shapes; join them into one tensor")
        is_number = [_first_tensor([part]) is None and inside.is_floating_point() for part in value]
        return torch.stack(
            [part.to(inside.dtype) if cast else part for part, cast in zip(parts, is_number, strict=True)]
        )
    tensor = states.as_real(value, name, caller)
    return tensor if device is None or tensor.device == device else tensor.to(device)


def _first_tensor(values: Sequence[Any]) -> Tensor | None:
    for value in values:
        found = _first_tensor(value) if isinstance(value, list | tuple) else value
        if isinstance(found, Tensor):
            return found
    return None


def for_each_entry(value: Any, name: str, shape: torch.Size) -> np.ndarray:
    """A setting that broadcasts to the state, as a flat array."""
    array = np.array(states.as_tensor(value, name).tolist())
    try:
        return np.broadcast_to(array, shape).flatten()
    except ValueError:
        raise ModelError(
            f"{name} has shape {array.shape}, which does not broadcast to start's, {tuple(shape)}"
        ) from None


def _as_mask(algebraic: Any, shape: torch.Size) -> Mask:
    flags = for_each_entry(False if algebraic is None else algebraic, "algebraic", shape)
    # Indices are refused even where they are all 0 or 1, since `[1]` would broadcast to every entry.
    is_mask = algebraic.dtype is torch.bool if isinstance(algebraic, Tensor) else np.asarray(algebraic).dtype == bool
    if algebraic is not None and not is_mask:
        raise TypeError(f"algebraic must be a mask of True and False, not {algebraic!r:.60}")
    return flags != 0
