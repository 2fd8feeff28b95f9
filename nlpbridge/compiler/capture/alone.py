"""The values of a held operation in a run of a compiled function, without a Python loop.

A capture, a probe and a recheck all run the user's function, and need numbers from each `scan` or `root` in it. So the
held function is captured *alone*, with all that it closes over as constants, and its driver runs natively. One more
call in plain PyTorch, on other arguments, holds that recording to the function.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.holding import Compiler, RecordedCall
from nlpbridge.errors import Line
from nlpbridge.functions.function_mode import FunctionMode
from nlpbridge.functions.needs import Needs
from nlpbridge.functions.notes.note import Note, Unproven
from nlpbridge.functions.notes.reach import take_note
from nlpbridge.functions.plain_run import AGREEMENT, JITTER
from nlpbridge.irregular import irregular
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, patches, torch_internals
from nlpbridge.pytorch.faults import NotCapturable

logger = logging.getLogger(__name__)

Site = tuple[str, Line]  # an operation's name, and the user's line that calls it
Found = TypeVar("Found")
MANY_STEPS, MANY_PLAIN_STEPS = 100, 1000  # a shorter loop is recorded, or run, step by step in a moment


class Unheld(BaseException):
    """Ends a run in which a held function has proved unfit to compile. Its trial calls may have changed its state."""


@dataclass
class HeldCalls:
    """Those of one of the user's functions. `capture` records a held function alone, or raises NotCapturable."""

    compiler: Compiler
    capture: Callable[[HeldCall, Needs], RecordedCall]
    unheld: dict[Site, str] = field(default_factory=dict)  # where the operation runs plainly, and why
    # Where a step may differ from call to call. Plain runs go through its whole loop, and so hold the recording to it.
    unproven: set[Site] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)  # each completes a sentence about the function
    is_off: bool = False  # whether it does so everywhere

    def are_held(self, held: HeldCall) -> bool:
        is_off = self.is_off or not all(operand.is_cpu for operand in held.operands)
        return not is_off and _site(held) not in self.unheld

    def reason_for(self, held: HeldCall) -> str:
        return self.unheld.get(_site(held), "")

    def give_up(self, held: HeldCall, reason: str) -> Unheld:
        name, line = _site(held)
        logger.debug("slower route: %s at %s is not compiled: %s", name, line, reason)
        self.unheld[name, line] = reason
        if held.operation.unrolls and len(held.operands[1]) >= MANY_STEPS:
            self.warnings.append(f"records each step of `{name}`, which is slow: {reason}.")
        elif not (held.operation.unrolls or held.operation.is_ambiguous):  # a large fixed point is meant for autograd
            self.warnings.append(f"runs `{name}` under autograd, which is slower and dense: {reason}.")
        return Unheld()

    def __call__(self, held: HeldCall, needs: Needs) -> Tensor | None:
        """For a plain run: the result, or None if the operation is to run plainly."""
        if not self.are_held(held) or _site(held) in self.unproven:
            return None
        try:
            return self.values(held, needs)
        except (NotCapturable, Unheld):  # the function has changed, which its digest will show
            return None

    def values(self, held: HeldCall, needs: Needs, is_first: bool = False) -> Tensor:
        """Raises NotCapturable if the held function cannot be compiled."""
        own = Needs(needs.name, function_mode=True, held=self)
        # A mode of the function's own, such as one that stands in for its weights, stays between it and the recorder.
        function = torch_internals.with_modes_above(patches.running_mode(), held.function)
        held = held._replace(function=function, operands=[operand.clone() for operand in held.operands])
        work = partial(torch_internals.without_modes, self._values, held, own, is_first)
        result = patches.intercepted_by(None, work)
        needs.gradcheck |= is_first and own.gradcheck
        return result

    def _values(self, held: HeldCall, needs: Needs, is_first: bool) -> Tensor:
        operation = held.operation
        recorded = _or_refused(self.capture, held, needs)
        if objection := self.compiler.objection(operation, recorded.body):
            raise NotCapturable(objection)
        result = self.compiler.values(operation, recorded.body, recorded.inputs.tensor())
        if is_first and operation.is_ambiguous:
            needs.gradcheck |= self.compiler.is_doubtful(operation, recorded.body, recorded.inputs.tensor())
        note = self._note_of(held) if is_first and operation.unrolls else None
        with torch.no_grad():
            if result.isnan().any():  # plain PyTorch raises the error that tells why
                result = FunctionMode(needs).run(held.run).detach().clone()
            else:
                _or_refused(self._confirm, held, needs, recorded, result)
        if note is not None and not note.holds():
            raise NotCapturable("has a step that changes something that it reaches, such as a counter or a list")
        return result

    def _note_of(self, held: HeldCall) -> Note | None:
        """A step that counts its calls, or reads from an iterator, is another function at each call."""
        try:
            return take_note([held.step, *held.args])
        except Unproven as unproven:
            if _site(held) not in self.unproven and len(held.operands[1]) >= MANY_PLAIN_STEPS:
                place = f"the {held.operation.name} at {faults.quote_line(faults.user_line())}"
                self.warnings.append(
                    f"is checked by running each step of {place} in Python, which is slow. "
                    f"The step may differ from call to call, as it reaches {unproven}."
                )
            self.unproven.add(_site(held))
            return None

    def _confirm(self, held: HeldCall, needs: Needs, recorded: RecordedCall, result: Tensor) -> None:
        """Hold the body to a late call of the function. Errors are judged as in functions/plain_run.py."""
        body, inputs = recorded.body, recorded.inputs.tensor()
        closed = inputs[len(inputs) - sum(body.sizes[body.argument_count :]) :]
        first, late = (held.operation.arguments(held.operands, known) for known in (None, result))
        start, x = (torch.cat([*(part.reshape(-1).double() for part in each), closed]) for each in (first, late))
        theirs = FunctionMode(needs).run(held.inner, *(part.clone() for part in late))
        moves = JITTER * x * torch.from_numpy(np.sign([irregular(len(x), variant) for variant in (0, 1)]))
        ours, at_start, *nearby = self.compiler.body_values(body, [x, start, *(x + moves), *(x - moves)])
        allowance = sum(values.sub(ours).abs().nan_to_num(0.0) for values in nearby)
        if ((ours - theirs).abs() > allowance + AGREEMENT * (ours.abs() + at_start.abs())).any():
            raise NotCapturable("has a function that gives other values than its recording does")


def _or_refused(work: Callable[..., Found], *arguments: Any) -> Found:
    try:
        return work(*arguments)
    except Exception as error:
        if faults.is_failed_evaluation(error):
            raise
        # If the fault is the function's own, the plain run will raise it again.
        raise NotCapturable(f"has a function that fails while it is recorded ({error!r:.200})") from None


def _site(held: HeldCall) -> Site:
    return held.operation.name, faults.user_line()
