"""A call of the user's own `autograd.Function`, in a form that can be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture import torch_internals
from nlpbridge.compiler.capture.function_mode import FunctionMode, Needs
from nlpbridge.compiler.capture.gradcheck import Gradcheck, describe_call


def is_our_own(function: type) -> bool:
    """Whether it is one of `fixed_point`'s.

    A fixed point need not be unique, so finite differences can check only the whole function that uses it.
    """
    return function.__module__.startswith("nlpbridge.")


def is_reentrant_checkpoint(function: type) -> bool:
    return function.__module__ == "torch.utils.checkpoint"


class CustomCall:
    """The call as a function of the tensors at the positions `varying_at`. Its other arguments are fixed."""

    def __init__(
        self, name: str, function: type, args: Sequence[Any], kwargs: dict[str, Any], varying_at: Sequence[int]
    ) -> None:
        self._name, self._function, self._kwargs, self._varying_at = name, function, kwargs, varying_at
        self._dtypes = [args[k].dtype for k in varying_at]
        self._args = [None if k in varying_at else arg for k, arg in enumerate(args)]

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        args = list(self._args)
        for k, tensor, dtype in zip(self._varying_at, tensors, self._dtypes, strict=True):
            args[k] = tensor.to(dtype, copy=True)
        mode = FunctionMode(self._name, Needs(function_mode=True))
        results = mode.run(torch_internals.apply_function, self._function, tuple(args), self._kwargs)
        return results if isinstance(results, tuple) else (results,)

    def gradcheck_at(self, tensors: Sequence[Tensor]) -> Gradcheck:
        """A check of its derivatives at these arguments, which runs when it is called."""
        fixed = {k: tensor.detach().clone() for k, tensor in enumerate(tensors) if not tensor.is_floating_point()}

        def values(leaves: Sequence[Tensor]) -> Tensor:
            arguments = list(leaves)
            for k, tensor in fixed.items():
                arguments.insert(k, tensor)
            results = [result for result in self(arguments) if isinstance(result, Tensor) and result.requires_grad]
            return torch.cat([result.reshape(-1) for result in results])

        point = [tensor for tensor in tensors if tensor.is_floating_point()]
        return Gradcheck(describe_call(self._name, self._function.__name__), values, point)
