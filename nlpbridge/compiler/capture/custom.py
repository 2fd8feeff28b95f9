"""A call of the user's own `autograd.Function`, in a form that can be repeated on other tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture import torch_internals
from nlpbridge.compiler.capture.function_mode import FunctionMode, Needs
from nlpbridge.compiler.capture.gradcheck import Audit, call_subject


def is_our_own(function: type) -> bool:
    """`fixed_point` may leave part of its result free, so only the function around it can be audited."""
    return function.__module__.startswith("nlpbridge.")


class CustomCall:
    """The call, with the tensors at positions `open_at` among its arguments left open."""

    def __init__(
        self, name: str, function: type, args: Sequence[Any], kwargs: dict[str, Any], open_at: Sequence[int]
    ) -> None:
        self._name, self._function, self._kwargs, self._open_at = name, function, kwargs, open_at
        self._dtypes = [args[k].dtype for k in open_at]
        self._args = [None if k in open_at else arg for k, arg in enumerate(args)]

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        args = list(self._args)
        for k, tensor, dtype in zip(self._open_at, tensors, self._dtypes, strict=True):
            args[k] = tensor.to(dtype, copy=True)
        with FunctionMode(self._name, Needs()).running():
            results = torch_internals.apply_function(self._function, tuple(args), self._kwargs)
        return results if isinstance(results, tuple) else (results,)

    def audit(self, tensors: Sequence[Tensor]) -> Audit:
        """An audit at these arguments."""
        fixed = {k: tensor.detach().clone() for k, tensor in enumerate(tensors) if not tensor.is_floating_point()}

        def values(leaves: Sequence[Tensor]) -> Tensor:
            arguments = list(leaves)
            for k, tensor in fixed.items():
                arguments.insert(k, tensor)
            results = [result for result in self(arguments) if isinstance(result, Tensor) and result.requires_grad]
            return torch.cat([result.reshape(-1) for result in results])

        point = [tensor for tensor in tensors if tensor.is_floating_point()]
        return Audit(call_subject(self._name, self._function.__name__), values, point)
