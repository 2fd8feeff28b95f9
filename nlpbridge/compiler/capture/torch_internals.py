"""Every use of PyTorch's private interface, so that a new release has one place to break."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from nlpbridge import process

__all__ = ["tree_flatten", "tree_unflatten"]

_APPLY = vars(torch.autograd.Function)["apply"]
SETS_GRAD_MODE = "_set_grad_enabled"
no_function_modes = torch._C.DisableTorchFunction
is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
under_func_transform = torch._C._are_functorch_transforms_active
no_func_transforms = torch._C._DisableFuncTorch
# How many function modes there are. One is off the stack while it handles a call.
function_modes = torch._C._len_torch_function_stack
function_modes_are_on = torch._C._is_torch_function_mode_enabled
# `torch.inference_mode(False)`, which also turns gradients on. Being C, its `with` block cannot be left half done by
# Ctrl-C, and it ends by putting back the grad mode, whatever the block did to that.
outside_inference = partial(torch._C._InferenceMode, False)  # type: ignore[attr-defined]

Callee = TypeVar("Callee", bound=Callable[..., Any])


def names(text: str) -> frozenset[str]:
    """A set of PyTorch's names for operations, many of them private, from a list with spaces between."""
    return frozenset(text.split())


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # PyTorch's own also save and restore flags that all threads share.
    def __enter__(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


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


def draws_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation that is tagged as random is so with these arguments. Attention without dropout is not."""
    arguments = func._schema.arguments
    given = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    given |= {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    return not any(given.get(name) in (0, False) for name in ("dropout_p", "dropout", "training", "train"))


def under_modes(function_mode: Any, dispatch_mode: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` under these modes, with scripted modules run operation by operation where modes can see them."""
    depths = function_modes(), torch._C._len_torch_dispatch_stack()
    optimises = torch._C._get_graph_executor_optimize()

    def work() -> Any:
        torch._C._set_graph_executor_optimize(False)
        torch._C._push_on_torch_function_stack(function_mode)
        if dispatch_mode is not None:
            torch._C._push_on_torch_dispatch_stack(dispatch_mode)
        return function(*arguments)

    def leave() -> None:
        while torch._C._len_torch_dispatch_stack() > depths[1]:
            torch._C._pop_torch_dispatch_stack(None)
        while function_modes() > depths[0]:
            torch._C._pop_torch_function_stack()
        torch._C._set_graph_executor_optimize(optimises)

    return process.followed_by(leave, work)


def _set_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._stance = stance


_FORCE_EAGER = process.Setting(
    lambda: torch._dynamo.eval_frame._stance,
    lambda _: _set_stance(torch._dynamo.eval_frame.DynamoStance("force_eager")),
    _set_stance,
)


def uncompiled() -> list[process.Setting]:
    """What makes `torch.compile`'s functions run as they were written."""
    return [_FORCE_EAGER] if "torch._dynamo" in sys.modules else []


def never_compiled(function: Callee) -> Callee:
    """`torch.compiler.disable`, without the second that importing torch._dynamo takes."""
    disabled = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_inside = torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback()
        return (disabled if is_inside else function)(*args, **kwargs)

    return call  # type: ignore[return-value]
