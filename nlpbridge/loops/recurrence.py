"""`scan`: a loop of a fixed length, which keeps every state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.loops.held import HeldCall, InnerFunction, Operation, offer
from nlpbridge.loops.states import StateForm, as_tensor, is_a_tuple_of_tensors, pack, require_function, tuple_maker


def scan(step: Callable[..., Any], start: Any, inputs: Any, *args: Any) -> Any:
    """The states after each `state = step(state, inputs[k], *args)`, stacked along a new first dimension.

    A state, and `inputs`, is a tensor or a tuple of tensors; `inputs` may be a `range`. The result is that of the
    Python loop, derivatives included. Inside a `Problem`, `step` is recorded and compiled once, whatever the length.
    """
    require_function(step, "step")
    state, parts = StateForm.read(start, "scan", "step", "start")
    columns, form = _read_inputs(inputs, parts[0].device), tuple_maker(inputs)
    length, count = len(columns[0]), len(columns)
    if not length:
        return state.form([part.new_zeros(0, *part.shape) for part in parts])

    def advance(point: Tensor, *rest: Any) -> Tensor:
        return state.on_vectors(step)(point, form(rest[:count]), *rest[count:])

    if not any(column.is_complex() for column in columns):
        point = pack(parts)
        found = offer(HeldCall(Scan(length, len(point)), advance, [point, *columns], args, step))
        if found is not None:
            return state.unpack(found.view(length, len(point)))
    entries = inputs if isinstance(inputs, range) else map(form, zip(*map(_entries, columns), strict=True))
    states: list[Sequence[Tensor]] = []
    now: Sequence[Tensor] = parts
    for entry in entries:
        # Copies, since a step may write to its state, or return a tensor that it later overwrites.
        now = state.parts_of(step(state.form([part.clone() for part in now]), entry, *args))
        states.append([part.clone() for part in now])
    return state.form([torch.stack(series) for series in zip(*states, strict=True)])


def _entries(column: Tensor) -> Sequence[Tensor]:
    return [entry.clone() for entry in column.unbind()]


def _read_inputs(inputs: Any, device: torch.device) -> list[Tensor]:
    if isinstance(inputs, range):
        return [inputs.start + inputs.step * torch.arange(len(inputs), device=device)]
    given = inputs if is_a_tuple_of_tensors(inputs) else [inputs]
    columns = [part if isinstance(part, Tensor) else as_tensor(part, "inputs").to(device) for part in given]
    lengths = [len(column) if column.ndim else None for column in columns]
    if None in lengths:
        raise ModelError("scan's inputs must have an entry for each step. For n steps with no input, pass range(n)")
    if len(set(lengths)) > 1:
        raise ModelError(f"scan's inputs must all have the same length, but have {lengths}")
    return columns


@dataclass(frozen=True)
class Scan(Operation):
    """The operands are the flat start and the inputs. The function takes the state and an entry of each input."""

    length: int
    width: int
    name = "scan"
    unrolls = True

    @property
    def size(self) -> int:
        return self.length * self.width

    def arguments(self, operands: Sequence[Tensor], result: Tensor | None = None) -> list[Tensor]:
        start, *columns = operands
        k = 0 if result is None else self.length - 1
        state = start if result is None or not k else result.view(self.length, self.width)[k - 1]
        return [state, *(column[k] for column in columns)]

    def run(self, function: InnerFunction, operands: Sequence[Tensor], found: Tensor | None = None) -> Tensor:
        states = [operands[0]]
        for entries in zip(*map(_entries, operands[1:]), strict=True):
            states.append(function(states[-1], *entries))
        return torch.cat(states[1:])
