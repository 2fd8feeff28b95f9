"""Finds the functions that may run without a function mode, which even if empty adds a fifth to autograd's time.

The eager engine watches every call because the next point may take a branch that has not been seen. But a function that
takes no Python value from its arguments makes the same calls at every point. If the mode changed none of them in one
run, a *survey*, then plain PyTorch gives the same values and first derivatives everywhere, until Python state changes.

    (x[x > 0] ** 2).abs().sum()      runs unwatched, although the size of x[x > 0] varies
    x[x > 0].sum() / len(x[x > 0])   is watched, as that size reaches Python
"""

from __future__ import annotations

import dis
from collections.abc import Sequence
from functools import lru_cache, partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from nlpbridge import process
from nlpbridge.functions.autograd import ABOUT_THE_GRAPH, AutogradMode
from nlpbridge.functions.custom import Check
from nlpbridge.functions.function_mode import Function, writes
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.corrections.indices import may_repeat
from nlpbridge.pytorch.precision import holds_tensors, tensors_in
from nlpbridge.pytorch.torch_internals import names

# The rewrites of these calls change only second derivatives, and first ones that would be NaN.
_SAME_GRADIENT = names("abs absolute clamp sqrt pow sum mean norm linalg_norm linalg_vector_norm")
_SAME_WITHOUT_TENSOR_DATA = names("full full_like new_tensor")
_ABOUT_THE_KIND = names("dtype device is_cuda is_cpu layout is_sparse requires_grad is_complex is_floating_point")
_ABOUT_THE_SHAPE = names("shape size dim ndim ndimension numel nelement __len__ stride is_contiguous")


class Survey(AutogradMode):
    """One run under autograd. Afterwards `objection` says why the function must be watched, if it must."""

    def __init__(self, needs: Needs, inputs: Sequence[Tensor], gradchecks: dict[type, Check]) -> None:
        super().__init__(needs, inputs, gradchecks)
        self.objection, self._shapes = "", _ShapeWatch()
        if needs.numpy_operands or needs.module_hooks or needs.index_check or needs.hidden_operations:
            self._object("it has NumPy operands, module hooks or TorchScript, or runs on a device")
        else:
            self.dispatch_mode = self._shapes
        self._shapes_vary = False
        self._varying_marker = object()  # marks each storage that depends on the variables or params

    def run(self, function: Any, *arguments: Any, first_run: bool = False) -> Any:
        for leaf in tensors_in(arguments):
            self._mark(leaf)
        result = super().run(function, *arguments, first_run=first_run)
        if self.change:
            self._object(f"it {self.change}")
        if self._shapes.has_hidden_operations:
            self._object("it runs TorchScript")
        return result

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._object("it calls an autograd.Function")
        return super().apply_custom(function, args, kwargs)

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._object("it calls an autograd.Function")
        return super().forward_custom(function, forward, args, kwargs)

    def corrected(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        found = super().corrected(name, func, args, kwargs)
        if found is not func and not self.objection:
            if _has_the_same_gradient(name, args, kwargs):
                return func
            self._object(f"it calls `{name}`, which is rewritten")
        return found

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.objection or name == torch_internals.SETS_GRAD_MODE:
            return super().observe(name, func, args, kwargs)
        given = list(tensors_in([args, list(kwargs.values())]))
        if torch_internals.under_func_transform() or not all(map(_is_plain, given)):
            self._object("it uses torch.func, or tensors that are sparse, complex or of a class of their own")
            return super().observe(name, func, args, kwargs)
        varies = self._shapes_vary or any(map(self._is_marked, given))
        if varies and (name in ABOUT_THE_GRAPH or not torch.is_grad_enabled()):
            self._object(f"it calls `{name}` where that may cut the graph")
        if varies and _may_catch_exceptions():
            self._object("it may catch an exception that only some points raise")
        self._shapes.has_read_values = False
        result = super().observe(name, func, args, kwargs)
        made = list(tensors_in([args[:1] if writes(name) else (), result]))
        self._shapes_vary |= self._shapes.has_read_values and bool(made)
        if varies and not self._tells_python_nothing(name, result):
            self._object(f"it takes a Python value from `{name}`")
        for tensor in made if varies else ():
            if _is_plain(tensor) and not tensor.untyped_storage().resizable():
                self._object("it writes to memory that NumPy shares")
            self._mark(tensor)
        return result

    def _tells_python_nothing(self, name: str, result: Any) -> bool:
        if result is None or isinstance(result, Tensor) or name in _ABOUT_THE_KIND:
            return True
        is_tensors = isinstance(result, tuple | list) and all(isinstance(item, Tensor) for item in result)
        return not self._shapes_vary and (is_tensors or name in _ABOUT_THE_SHAPE)

    def _object(self, reason: str) -> None:
        self.objection = self.objection or reason

    def _mark(self, tensor: Tensor) -> None:
        if _is_plain(tensor):
            tensor.untyped_storage().nlpbridge_varying = self._varying_marker  # type: ignore[attr-defined]

    def _is_marked(self, tensor: Tensor) -> bool:
        return getattr(tensor.untyped_storage(), "nlpbridge_varying", None) is self._varying_marker


class _ShapeWatch(torch_internals.DispatchMode):
    """Notes when a call reads values, as `x[mask]` and `x[:count]` do. Its result's shape may then depend on them."""

    def __init__(self) -> None:
        super().__init__()
        self.has_read_values = self.has_hidden_operations = False
        self._outer_function_modes = torch_internals.function_modes()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.has_hidden_operations |= torch_internals.bypasses_function_mode(self._outer_function_modes)
        with torch_internals.no_function_modes():
            if func is torch.ops.aten.index.Tensor:
                self.has_read_values |= any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(args[1]))
            elif torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags:
                self.has_read_values = True
            return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_complex()


def _has_the_same_gradient(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call can do without its rewrite."""
    if name == "__setitem__":
        return not may_repeat(args[1])
    if name in _SAME_WITHOUT_TENSOR_DATA:
        return not holds_tensors([args[1:], list(kwargs.values())])
    return name in _SAME_GRADIENT and kwargs.get("dtype") is None


def _may_catch_exceptions() -> bool:
    """Whether the user's code that is running now has a `try` or a `with` in it."""
    return any(_has_a_handler(frame.f_code) for frame in faults.user_frames())


@lru_cache(maxsize=1024)
def _has_a_handler(code: CodeType) -> bool:
    return dis.opmap["PUSH_EXC_INFO"] in code.co_code[::2]


def run_unwatched(function: Function, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
    """The function's value, with its graph. It gets copies, which it may overwrite."""
    with torch_internals.outside_inference():
        call = partial(function, [leaf.clone() for leaf in variables], [leaf.clone() for leaf in params])
        settings = torch_internals.uncompiled()
        return process.holding(settings, call) if settings else call()
