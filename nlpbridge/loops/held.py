"""An operation that holds a function, and calls it as often as it needs: a loop, a root finder, an integrator.

Outside a problem, such an operation is plain PyTorch. Inside one, the function is recorded and compiled once, and a
native *driver* calls it (compiler/held/). docs/internals.md describes the protocol.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from nlpbridge.pytorch import patches

InnerFunction = Callable[..., Tensor]  # gives one flat tensor
Found = TypeVar("Found")


class Operation(ABC):
    """What is done with the function. A subclass is a frozen dataclass of settings, with no tensor among them."""

    name: ClassVar[str]
    iterated: ClassVar[int] = 1  # so many of the function's first arguments are differentiated, whatever they are
    # It is only a shorthand for a Python loop, whose calls may differ, and which is recorded if it cannot be held.
    # Each operand but the first has an entry for each call, which is the argument with the same number.
    unrolls: ClassVar[bool] = False
    is_ambiguous: ClassVar[bool] = False  # its result need not be unique, so its driver is asked whether it has doubts

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of entries in the result."""

    @abstractmethod
    def arguments(self, operands: Sequence[Tensor], result: Tensor | None = None) -> list[Tensor]:
        """Those of the function's first call; or, given the result, of a late one."""

    @abstractmethod
    def run(self, function: InnerFunction, operands: Sequence[Tensor], found: Tensor | None = None) -> Tensor:
        """The flat result in plain PyTorch, twice differentiable. `found` is its value, if that is known already."""


@dataclass(frozen=True)
class Iteration(Operation):
    """It improves a flat point until that settles. The one operand is the first point."""

    width: int
    tol: float
    max_iter: int

    @property
    def size(self) -> int:
        return self.width

    def arguments(self, operands: Sequence[Tensor], result: Tensor | None = None) -> list[Tensor]:
        return [operands[0] if result is None else result]


class HeldCall(NamedTuple):
    """`function` takes the operation's own arguments, and then the user's `args`."""

    operation: Operation
    function: InnerFunction
    operands: Sequence[Tensor]
    args: Sequence[Any]
    step: Any = None  # for an operation that `unrolls`, the user's own function, which `function` calls

    def inner(self, *arguments: Tensor) -> Tensor:
        return self.function(*arguments, *self.args)

    def run(self, found: Tensor | None = None) -> Tensor:
        return self.operation.run(self.inner, self.operands, found)


def hold(operation: Operation, function: InnerFunction, operands: Sequence[Tensor], args: Sequence[Any]) -> Tensor:
    """The operation's flat result."""
    call = HeldCall(operation, function, operands, args)
    result = offer(call)
    return call.run() if result is None else result


def offer(call: HeldCall) -> Tensor | None:
    """The result from the mode under which a problem's function is running; None if it is to be computed plainly."""
    mode = patches.running_mode()
    return None if mode is None else mode.hold(call)


def unrecorded(work: Callable[[], Found]) -> Found:
    """Call `work` with gradients off. Even on the eager engine it may read numbers, as a loop's test does."""
    found: list[Found] = []
    Unrecorded.apply(lambda: found.append(work()))
    return found[0]


class Unrecorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, work: Callable[[], None]) -> None:
        work()
