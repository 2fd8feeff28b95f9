"""A call of the user's own `autograd.Function`, in a form that can be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from nlpbridge.functions.breakdowns import BreakdownWatch, note_breakdown
from nlpbridge.functions.fast_path import PLAIN_TABLE, FastMode
from nlpbridge.functions.function_mode import FunctionMode
from nlpbridge.functions.gradcheck import Gradcheck, describe_call
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch import torch_internals

Check = Callable[[int], None]  # raises unless the derivative of that order is right


def is_our_own(function: type) -> bool:
    """Whether the Function is one of those behind `root` and `fixed_point`.

    A fixed point need not be unique, so finite differences can check only the whole function that uses it.
    """
    return function.__module__.startswith("nlpbridge.")


def is_reentrant_checkpoint(function: type) -> bool:
    return issubclass(function, CheckpointFunction)


class CustomCall:
    """The call as a function of the tensors at the positions `varying_at`. Its other arguments are fixed."""

    def __init__(
        self, name: str, function: type, args: Sequence[Any], kwargs: dict[str, Any], varying_at: Sequence[int]
    ) -> None:
        self._name, self._function, self._kwargs, self._varying_at = name, function, kwargs, varying_at
        self._dtypes = [args[k].dtype for k in varying_at]
        self._args: list[Any] = [None if k in varying_at else arg for k, arg in enumerate(args)]
        self._needs, self._has_run = Needs(name, function_mode=is_our_own(function)), False

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """The call's arguments, with copies of `tensors` at the varying positions. Surplus tensors are ignored."""
        args = list(self._args)
        for k, dtype, tensor in zip(self._varying_at, self._dtypes, tensors, strict=False):
            args[k] = tensor.to(dtype, copy=True)
        return tuple(args)

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        try:
            results = self._apply(tensors, self._mode())
        except Exception as error:
            note_breakdown(error, BreakdownWatch(self._needs), partial(self._apply, tensors))
            raise
        self._has_run = True
        return results if isinstance(results, tuple) else (results,)

    def _mode(self) -> FunctionMode | None:
        """The function mode for a call, or None once a first call has shown that the Function needs none."""
        if self._has_run and not self._needs.function_mode:
            return None
        mode = FastMode(self._needs)
        if self._has_run and not self._needs.draws:
            mode.use(PLAIN_TABLE)
        return mode

    def _apply(self, tensors: Sequence[Tensor], mode: FunctionMode | None) -> Any:
        call = self._prepared(tensors)
        return call() if mode is None else mode.run(call)

    def _prepared(self, tensors: Sequence[Tensor]) -> Callable[[], Any]:
        return partial(torch_internals.apply_function, self._function, self.arguments(tensors), self._kwargs)

    def result(self, number: int, shape: torch.Size, *operands: Tensor) -> Tensor:
        """The result with this number. An extra operand tells whether the guards before the call hold; if not, NaN."""
        tensors, guards = operands[: len(self._varying_at)], operands[len(self._varying_at) :]
        if all(guards):
            return self(tensors)[number].to(torch.float64)
        return tensors[0].new_full(shape, torch.nan)

    def gradcheck_at(self, tensors: Sequence[Tensor], needs: Needs) -> Check:
        """A check of its derivatives at these arguments. If that fails, `needs.context` gives a second opinion."""
        fixed = {k: tensor.detach().clone() for k, tensor in enumerate(tensors) if not tensor.is_floating_point()}

        def values(leaves: Sequence[Tensor]) -> Tensor:
            arguments = list(leaves)
            for k, tensor in fixed.items():
                arguments.insert(k, tensor)
            results = [result for result in self(arguments) if isinstance(result, Tensor) and result.requires_grad]
            return torch.cat([result.reshape(-1) for result in results])

        point = [tensor for tensor in tensors if tensor.is_floating_point()]
        alone = Gradcheck(describe_call(self._name, self._function.__name__), values, point)
        return lambda order: needs.context.require(self._function, alone, order) if needs.context else alone(order)
