"""Every use of PyTorch's private interface, so that a new release has one place to break.

Each name is looked up when nlpbridge is imported. If a missing one were first met inside a run, the error could be
mistaken for a failure of the user's function at a trial point, and a check would be skipped.

The rules also name private ATen operations. Most need no look-up: under another name an operation has no rule, and is
decomposed or left to autograd like any other.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys
import weakref
from collections.abc import Callable
from functools import cache, lru_cache, partial, wraps
from operator import attrgetter, methodcaller
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nlpbridge import process

NEWEST_TESTED = "2.14"

Callee = TypeVar("Callee", bound=Callable[..., Any])


def _lacking(name: str) -> ImportError:
    return ImportError(
        f"nlpbridge needs {name}, which PyTorch {torch.__version__} does not have. "
        f"Upgrade nlpbridge, or install PyTorch {NEWEST_TESTED}, the newest that this release was tested with."
    )


def _private(name: str) -> Any:
    """The object with this name, written as "module:attribute"."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise _lacking(name.replace(":", ".")) from error


def _require_attributes(instance: object, *attributes: str) -> None:
    for attribute in attributes:
        if not hasattr(instance, attribute):
            raise _lacking(f"{type(instance).__name__}.{attribute}")


tree_flatten = _private("torch.utils._pytree:tree_flatten")
no_function_modes = _private("torch._C:DisableTorchFunction")
is_alias = _private("torch._C:_is_alias_of")
under_func_transform = _private("torch._C:_are_functorch_transforms_active")
no_func_transforms = _private("torch._C:_DisableFuncTorch")
outside_func_transforms = _private("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
is_wrapper = _private("torch._C._functorch:is_functorch_wrapped_tensor")  # whether it belongs to a transform
_mapped_dimension = _private("torch._C._functorch:maybe_get_bdim")
next_node_number = _private("torch._C._autograd:_get_sequence_nr")  # each thread numbers the nodes that it makes
node_number = methodcaller("_sequence_nr")
function_modes = _private("torch._C:_len_torch_function_stack")
_function_modes_are_on = _private("torch._C:_is_torch_function_mode_enabled")
# `torch.inference_mode(False)`, which also turns gradients on. Being C, its `with` block cannot be left half done by
# Ctrl-C, and it ends by putting back the grad mode, whatever the block did to that.
outside_inference = partial(_private("torch._C:_InferenceMode"), False)
SETS_GRAD_MODE: str = _private("torch._C:_set_grad_enabled").__name__
GRID_SAMPLE_HAS_HESSIAN = all(
    hasattr(_private("torch._C:_functions"), f"GridSampler{n}DBackwardBackward0") for n in (2, 3)
)

MODULE_TABLES = ("_parameters", "_buffers", "_modules")

# The hooks that run in every module's forward pass.
GLOBAL_HOOKS = tuple(
    _private(f"torch.nn.modules.module:_global_{kind}_hooks")
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
)
# Where PyTorch's operations on tensors are defined. Under other names they would only cost a rerun.
OPERATIONS_OWNER = "_VariableFunctionsClass."
INERT_MODULES = (
    *(f"torch._C._{name}" for name in ("nn", "linalg", "fft", "special")),
    *(f"torch._functorch.{name}" for name in ("apis", "vmap", "eager_transforms", "functional_call")),
    *("torch._tensor", "torch._jit_internal", "torch.utils._contextlib"),
)

_APPLY = vars(torch.autograd.Function)["apply"]
_APPLY_BOUND = vars(_private("torch._C:_FunctionBase"))["apply"]
_unwrap_dead_wrappers = _private("torch._functorch.utils:unwrap_dead_wrappers")
_TorchDispatchMode: Any = _private("torch.utils._python_dispatch:TorchDispatchMode")
_push_function_mode = _private("torch._C:_push_on_torch_function_stack")
_pop_function_mode = _private("torch._C:_pop_torch_function_stack")
_dispatch_modes = _private("torch._C:_len_torch_dispatch_stack")
_push_dispatch_mode = _private("torch._C:_push_on_torch_dispatch_stack")
_pop_dispatch_mode = _private("torch._C:_pop_torch_dispatch_stack")
_optimises_scripts = _private("torch._C:_get_graph_executor_optimize")
_optimise_scripts = _private("torch._C:_set_graph_executor_optimize")
_has_any_kernel = _private("torch._C:_dispatch_has_kernel")
_has_kernel = _private("torch._C:_dispatch_has_kernel_for_dispatch_key")
_IMPLICIT_KERNEL = _private("torch._C:DispatchKey.CompositeImplicitAutograd")
_EXPLICIT_KERNEL = _private("torch._C:DispatchKey.CompositeExplicitAutograd")
_CPU_KERNEL = _private("torch._C:DispatchKey.CPU")
_HigherOrderOperator = _private("torch._ops:HigherOrderOperator")
_OpOverload = _private("torch._ops:OpOverload")
_DECOMPOSITIONS = _private("torch._decomp:decomposition_table")
_is_setup_context_defined = _private("torch.autograd.function:_is_setup_context_defined")
_is_autocasting = _private("torch._C:_is_any_autocast_enabled")
_disable_dynamo = _private("torch:_disable_dynamo")
_frame_callback = _private("torch._C._dynamo.eval_frame:get_eval_frame_callback")

# These are only matched by name. If PyTorch renamed one, a correction, a guard or a check would silently be lost.
_private("torch:_weight_norm")
_private("torch:ops.aten._linalg_check_errors")
_private("torch:ops.aten._assert_async")
_private("torch:ops.aten._embedding_bag_forward_only")
_private("torch._C:_functions.LinalgSvdBackward0")
_private("torch._C:_functions.LinalgEigBackward0")
_require_attributes(torch.empty(0, device="cpu"), "_version", "_is_zerotensor")
_require_attributes(torch.ops.aten.add.Tensor, "_schema")
_require_attributes(nn.Module(), *MODULE_TABLES, "_compiled_call_impl", "_apply")


def names(text: str) -> frozenset[str]:
    """A set of PyTorch's names for operations, many of them private, from a list with spaces between."""
    return frozenset(text.split())


class DispatchMode(_TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which takes a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    # Unlike PyTorch's own `__enter__` and `__exit__`, these touch no flags that threads share.
    def __enter__(self) -> None:
        _push_dispatch_mode(self)

    def __exit__(self, *_: object) -> None:
        _pop_dispatch_mode(None)


def apply_function(function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`function.apply`, past any patch."""
    if not kwargs and not under_func_transform() and len(args) == _arity(function):
        # PyTorch would inspect the signature at every call, for defaults. That takes as long as ten operations.
        return _APPLY_BOUND.__get__(None, function)(*_unwrap_dead_wrappers(args))
    return _APPLY.__get__(None, function)(*args, **kwargs)


@lru_cache(maxsize=256)
def _arity(function: Any) -> int | None:
    """The number of `forward`'s parameters, if it takes no context and they are all positional."""
    if forward_takes_context(function):
        return None
    kinds = [parameter.kind for parameter in inspect.signature(function.forward).parameters.values()]
    return len(kinds) if all(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) else None


def forward_takes_context(function: Any) -> bool:
    return not _is_setup_context_defined(function.setup_context)


def function_of(node: Any) -> type:
    """The custom Function that made this node of autograd's graph."""
    _require_attributes(node, "_forward_cls")
    return node._forward_cls


def bypasses_function_mode(outer_modes: int) -> bool:
    """Whether the operation that is being dispatched has bypassed our function mode, as TorchScript's do.

    A mode is off the stack while it makes a call. So if there are still more than `outer_modes`, it did not make this.
    """
    return function_modes() > outer_modes and _function_modes_are_on()


def has_modes() -> bool:
    """Whether something on this thread changes what PyTorch's calls do: a mode, a transform or autocast."""
    return bool(function_modes() or _dispatch_modes() or under_func_transform() or _is_autocasting())


def is_backward_class(value: Any) -> bool:
    """Whether it is the class of graph nodes that PyTorch makes for each custom Function."""
    return isinstance(value, type) and issubclass(value, torch.autograd.function.BackwardCFunction)


read_version = attrgetter("_version")  # of a tensor that was not made in inference mode


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def plain_value(tensor: Tensor) -> Tensor:
    """Its value outside any transform, without a graph. Under `vmap`, that of the first item."""
    if not is_wrapper(tensor):
        return tensor.detach()
    value, dimension = plain_value(torch.func.debug_unwrap(tensor, recurse=False)), _mapped_dimension(tensor)
    return value if dimension < 0 else value.select(dimension, 0)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Forward-mode differentiation makes zeros that have no storage."""
    return tensor._is_zerotensor()


def is_higher_order(func: Any) -> bool:
    return isinstance(func, _HigherOrderOperator)


def is_operator(func: Any) -> bool:
    return isinstance(func, _OpOverload)


def is_composite(func: Any) -> bool:
    name = func.name()
    if not _has_any_kernel(name) or not _has_kernel(name, _IMPLICIT_KERNEL):
        return False
    return not _has_kernel(name, _CPU_KERNEL) and not _has_kernel(name, _EXPLICIT_KERNEL)


def is_mutating(func: Any) -> bool:
    return func._schema.is_mutable


def out_arguments(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments if argument.is_out]


def decomposition(func: Any) -> Callable[..., Any] | None:
    """PyTorch's own formula for an operation in terms of simpler ones."""
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    formula = _DECOMPOSITIONS.get(func)
    if formula is not None and "torch._dynamo" not in sys.modules and torch.__version__ < "2.11":
        # The formula would import it with function modes off. In 2.8 that fails, and breaks torch.func for good.
        with _private("torch._C:_EnableTorchFunction")():
            importlib.import_module("torch._dynamo")
    return formula


def draws_numbers(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether an operation tagged as random really draws with these arguments. Attention without dropout does not."""
    arguments = func._schema.arguments
    given = {argument.name: argument.default_value for argument in arguments if argument.has_default_value()}
    given |= {argument.name: value for argument, value in zip(arguments, args, strict=False)} | kwargs
    return not any(given.get(name) in (0, False) for name in ("dropout_p", "dropout", "training", "train"))


def under_modes(function_mode: Any, dispatch_mode: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` under these modes, with scripted modules run operation by operation where modes can see them."""
    depths = function_modes(), _dispatch_modes()
    optimises = _optimises_scripts()

    def work() -> Any:
        _optimise_scripts(False)
        _push_function_mode(function_mode)
        if dispatch_mode is not None:
            _push_dispatch_mode(dispatch_mode)
        return function(*arguments)

    def leave() -> None:
        while _dispatch_modes() > depths[1]:
            _pop_dispatch_mode(None)
        while function_modes() > depths[0]:
            _pop_function_mode()
        _optimise_scripts(optimises)

    return process.followed_by(leave, keeping_modes_on, work)


def keeping_modes_on(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, which may use `no_function_modes`.

    In Python 3.14 Ctrl-C can land between that block's entry and its body, which would leave modes off for good.
    """
    state = no_function_modes()  # each call of its `__exit__` puts back what `__enter__` found
    try:
        state.__enter__()
    finally:
        state.__exit__(None, None, None)
    return process.followed_by(partial(state.__exit__, None, None, None), function, *arguments)


def _set_stance(stance: Any) -> None:
    _dynamo()._stance = stance


@cache
def _dynamo() -> Any:
    """torch.compile's front end. Importing it takes a second, so its names are looked up only once it is loaded."""
    _private("torch._dynamo.eval_frame:_stance")
    _private("torch._dynamo.eval_frame:DynamoStance")
    _private("torch._dynamo.eval_frame:OptimizedModule")
    return sys.modules["torch._dynamo.eval_frame"]


_FORCE_EAGER = process.Setting(
    lambda: _dynamo()._stance, lambda _: _set_stance(_dynamo().DynamoStance("force_eager")), _set_stance
)


def uncompiled() -> list[process.Setting]:
    """What makes `torch.compile`'s functions run as they were written."""
    return [_FORCE_EAGER] if "torch._dynamo" in sys.modules else []


def never_compiled(function: Callee) -> Callee:
    """`torch.compiler.disable`, without the second that importing torch._dynamo takes."""
    disabled = _disable_dynamo(function)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_inside = torch.compiler.is_compiling() or _frame_callback()
        return (disabled if is_inside else function)(*args, **kwargs)

    return call  # type: ignore[return-value]


def without_compile_wrapper(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped, or else this one."""
    while "torch._dynamo" in sys.modules and isinstance(module, _dynamo().OptimizedModule):
        if (inner := module._modules.get("_orig_mod")) is None:
            raise _lacking("OptimizedModule._orig_mod")
        module = inner
    return module


def own_tensors(module: nn.Module) -> dict[str, Any]:
    """Its own parameters and buffers, with those that are None."""
    return module._parameters | module._buffers


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict of a module's buffers. A module that is still being built has none yet."""
    return vars(module).get("_buffers", {})


def settle_shallow_copy(copy: nn.Module) -> None:
    """Make a shallow copy of a module use its own weights, and never change those that it shares with the original."""
    state, itself = vars(copy), weakref.ref(copy)
    state.pop("_compiled_call_impl", None)
    # `.to()` and `.double()` would rewrite the shared tensors, and all runs in float64 on their device anyway.
    state["_apply"] = lambda fn, recurse=True: itself()
    if isinstance(copy, nn.RNNBase):
        _require_attributes(copy, "_flat_weights_names", "_flat_weights", "_flat_weight_refs")
        # With no references to compare, it will not repack the weights in place for cuDNN.
        state["_flat_weights"] = [getattr(copy, name, None) for name in copy._flat_weights_names]
        state["_flat_weight_refs"] = [None] * len(copy._flat_weights_names)
