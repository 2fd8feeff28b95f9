"""Every use of PyTorch's private interface, so that a new release has one place to break."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = ["tree_flatten", "tree_unflatten"]

_APPLY = vars(torch.autograd.Function)["apply"]
SETS_GRAD_MODE = "_set_grad_enabled"
no_function_modes = torch._C.DisableTorchFunction
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
under_func_transform = torch._C._are_functorch_transforms_active


def names(text: str) -> frozenset[str]:
    """A set of PyTorch's names for operations, many of them private, from a list with spaces between."""
    return frozenset(text.split())


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def apply_function(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function.apply`, past any patch."""
    return _APPLY.__get__(None, function)(*args, **kwargs)


def forward_takes_context(function: Any) -> bool:
    return not torch.autograd.function._is_setup_context_defined(function.setup_context)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def is_lazy_zero(tensor: Tensor) -> bool:
    """Forward-mode differentiation makes zeros that have no storage."""
    return tensor._is_zerotensor()


def is_higher_order(func: Any) -> bool:
    return isinstance(func, torch._ops.HigherOrderOperator)


def is_operator(func: Any) -> bool:
    return isinstance(func, torch._ops.OpOverload)


def is_composite(func: Any) -> bool:
    keys, name = torch._C.DispatchKey, func.name()
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if not torch._C._dispatch_has_kernel(name) or not has_kernel(name, keys.CompositeImplicitAutograd):
        return False
    return not has_kernel(name, keys.CPU) and not has_kernel(name, keys.CompositeExplicitAutograd)


def is_mutating(func: Any) -> bool:
    return func._schema.is_mutable


def out_arguments(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments if argument.is_out]


def decomposition(func: Any) -> Callable[..., Any] | None:
    """PyTorch's own formula for an operation in terms of simpler ones."""
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    return torch._decomp.decomposition_table.get(func)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Run scripted and compiled modules operation by operation, where they can be observed."""
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
