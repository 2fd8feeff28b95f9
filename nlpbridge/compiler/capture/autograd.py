"""Runs a function under autograd so that its graph is complete, or says where it is cut.

A solver needs the derivative of the values that it sees. Autograd gives something else wherever the graph is cut:

    x * x.detach()      autograd says x; here the detach is ignored, which gives 2 x
    x * float(x)        autograd says x; here it is an error that names the line

The eager engine runs the user's functions this way, under a function mode that sees every call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults, torch_internals
from nlpbridge.compiler.capture.custom import Check, CustomCall, is_our_own, is_reentrant_checkpoint
from nlpbridge.compiler.capture.function_mode import (
    EXPORTS,
    Function,
    FunctionMode,
    Needs,
    describe,
    is_lasting,
    is_only_rewritten,
    run_plainly,
    writes,
)
from nlpbridge.compiler.capture.precision import ATOMS, WIDER, is_wide, tensors_in
from nlpbridge.compiler.capture.rewrites import REWRITES
from nlpbridge.compiler.capture.torch_internals import names
from nlpbridge.errors import ModelError

_ESCAPES = EXPORTS | {"item", "__float__", "__complex__"}
# These read no value of their tensor argument, or give one that has no derivative.
_NO_DERIVATIVE = names(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor new "
    "new_empty_strided grad type_as to expand_as view_as reshape_as"
)
_ABOUT_THE_FORM = names("shape size dim ndim numel __len__ device is_cuda layout is_sparse requires_grad __hash__")
_FLOAT64, _is_grad_enabled = torch.float64, torch.is_grad_enabled

# For each function met so far, what to call on arguments in double precision; None if it needs more thought.
_SHORTCUTS: dict[Any, Any] = {}
_AS_IT_IS = object()  # whatever its arguments


def _shortcut(name: str, is_ordinary: bool, func: Any) -> Any:
    if name in _ABOUT_THE_FORM:
        return _AS_IT_IS
    if name in _SPECIAL or name in ("__format__", "__repr__", "type") or writes(name):
        return None
    return func if is_ordinary else partial(REWRITES[name], func) if is_only_rewritten(name) else None


class AutogradMode(FunctionMode):
    """Differentiates through `detach` and `no_grad`, and refuses whatever else drops a derivative."""

    differentiates = True

    def __init__(self, name: str, needs: Needs, inputs: Sequence[Tensor], gradchecks: dict[type, Check]) -> None:
        super().__init__(name, needs)
        self._input_ids = {id(tensor) for tensor in inputs}
        self._gradchecks = gradchecks
        self._in_custom = False
        # The grad mode that the user's code last set. Inside a custom Function's forward pass, PyTorch's is always off.
        self._wants_gradients = True
        self._depends: dict[Any, bool] = {tensor.grad_fn: True for tensor in inputs if tensor.grad_fn is not None}
        self._run_marker = object()  # marks the storage of each constant that this run makes
        self.largest_tensor = 0  # the entries of the largest tensor that needs a gradient
        self.watched: type | None = None  # a custom Function whose results are to be kept
        self.watched_results: list[Tensor] = []
        self._shortcuts: dict[Any, Any] = {}

    def take_shortcuts(self) -> None:
        """For one of many runs. Then `observe` and `largest_tensor` miss most calls, and float32 weights the graph."""
        self._shortcuts, self.precision.lasting = _SHORTCUTS, self.needs.wide_weights

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """The eager engine pays for this once per operation, so the usual call is written out here."""
        call = self._shortcuts.get(func)
        if call is _AS_IT_IS:
            return func(*args, **kwargs) if kwargs else func(*args)
        if call is None or self.operations >= self.most_operations or not (_is_grad_enabled() or self._in_custom):
            return self._any_call(func, args, kwargs)
        for value in args:
            if not (value.dtype is _FLOAT64 if type(value) is Tensor else type(value) in ATOMS or is_wide((value,))):
                return self._any_call(func, args, kwargs)
        if kwargs and not is_wide(kwargs.values()):
            return self._any_call(func, args, kwargs)
        self.operations += 1
        try:
            result = call(*args, **kwargs) if kwargs else call(*args)
        except RuntimeError:
            if is_wide(args):
                raise
            return self._any_call(func, args, kwargs)  # autograd cannot save a tensor made in inference mode
        if not isinstance(result, Tensor) or result.requires_grad:
            return result
        name, kwargs = describe(func)[0], kwargs or {}
        if not self._in_custom:
            self._inspect(name, args, kwargs, result)
        if result.dtype in WIDER:
            return self.widened_result(name, call, args, kwargs, result)
        if self.precision.narrow and name not in ("double", "cdouble"):
            self.precision.note_narrow(result, self.precision.narrow_dtype([*args, *kwargs.values()]))
        return result

    def _any_call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, _, is_ordinary = describe(func)
        if func not in self._shortcuts and self._shortcuts is _SHORTCUTS and is_lasting(func):
            _SHORTCUTS[func] = _shortcut(name, is_ordinary, func)
        return self.handle(name, is_ordinary, func, args, kwargs)

    def depends(self, value: Any) -> bool:
        """Whether a tensor, or one in a list, was computed from the inputs."""
        if isinstance(value, list | tuple):
            return any(map(self.depends, value))
        if not isinstance(value, Tensor):
            return False
        if torch_internals.under_func_transform():
            value = torch.func.debug_unwrap(value)
        if value.grad_fn is None:
            return id(value) in self._input_ids
        seen, stack = set(), [value.grad_fn]
        while stack:
            grad_fn = stack.pop()
            if self._depends.get(grad_fn) or id(getattr(grad_fn, "variable", None)) in self._input_ids:
                self._depends[value.grad_fn] = True
                return True
            if grad_fn not in seen and grad_fn not in self._depends:
                seen.add(grad_fn)
                stack.extend(earlier for earlier, _ in grad_fn.next_functions if earlier is not None)
        self._depends.update(dict.fromkeys(seen, False))
        return False

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_custom:
            return torch_internals.apply_function(function, args, kwargs)
        with (
            self._inside_custom(function, args, kwargs) as (args, varies),
            torch.set_grad_enabled(varies or torch.is_grad_enabled()),
        ):
            return self._watching(function, torch_internals.apply_function(function, args, kwargs))

    def _watching(self, function: type, results: Any) -> Any:
        if function is self.watched:
            self.watched_results += tensors_in([results])
        return results

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_custom:
            return forward(*args, **kwargs)
        with self._inside_custom(function, args, kwargs) as (args, varies):
            if varies and not self._wants_gradients:
                name = function.__name__
                raise faults.model_error(self.name, f"`{name}` runs under no_grad", f"Call it as {name}.apply(...).")
            return self._watching(function, forward(*args, **kwargs))

    @contextmanager
    def _inside_custom(
        self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Iterator[tuple[tuple[Any, ...], bool]]:
        """Gives the widened arguments, and whether any of them varies."""
        with torch_internals.no_function_modes():
            args = self.precision.widen(args)
            if is_reentrant_checkpoint(function):
                raise faults.model_error(
                    self.name, "a reentrant checkpoint hides its graph", "Pass use_reentrant=False to checkpoint."
                )
            varying_at = [k for k, arg in enumerate(args) if isinstance(arg, Tensor) and self.depends(arg)]
            if varying_at and function not in self._gradchecks and not is_our_own(function):
                call = CustomCall(self.name, function, args, kwargs, varying_at)
                self._gradchecks[function] = call.gradcheck_at([args[k] for k in varying_at], self.needs)
        self._in_custom = True
        try:
            yield args, bool(varying_at)
        finally:
            self._in_custom = False

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self._in_custom or name in ("__format__", "__repr__"):
            return func(*args, **kwargs)
        if name in _SPECIAL or torch_internals.is_higher_order(func):
            return self._observe_special(name, func, args, kwargs)
        if not torch.is_grad_enabled() and self.depends([args, list(kwargs.values())]):
            with torch.enable_grad():
                return self.observe(name, func, args, kwargs)
        if writes(name) and self._is_foreign(args[0]) and self.depends([args[1:], list(kwargs.values())]):
            raise writes_outside(self.name)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._inspect(name, args, kwargs, result)
        return result

    def _inspect(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        if result.requires_grad:
            self.largest_tensor = max(self.largest_tensor, result.numel())
        elif (
            result.is_floating_point()
            and name not in _NO_DERIVATIVE
            and not torch_internals.under_func_transform()
            and self.depends([args, list(kwargs.values())])
        ):
            raise faults.leaves_the_graph(self.name, f"`{name}`")
        if not result.requires_grad and not _shares_storage(result, args):
            self.adopt(result)

    def adopt(self, tensor: Tensor) -> None:
        """Note that the function made this tensor, and so may write to it."""
        if tensor.layout is torch.strided and not torch_internals.under_func_transform():
            tensor.untyped_storage().nlpbridge_run = self._run_marker  # type: ignore[attr-defined]

    def _is_foreign(self, tensor: Any) -> bool:
        """Whether the tensor was there before the function ran.

        One that shares a NumPy array's memory, and so cannot be resized, is of unknown age and is let through.
        """
        if not isinstance(tensor, Tensor) or tensor.grad_fn is not None or torch_internals.under_func_transform():
            return False
        storage, widened = tensor.untyped_storage(), self.precision.copies()
        is_own = getattr(storage, "nlpbridge_run", None) is self._run_marker or _shares_storage(tensor, widened)
        return storage.resizable() and not is_own

    def _observe_special(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == torch_internals.SETS_GRAD_MODE:
            self._wants_gradients = args[0]
        if func is torch.autograd.grad:
            self.needs.autograd = True
            return func(*args, **{**kwargs, "create_graph": True, "retain_graph": True})
        if name == "grad" or not self.depends(args):
            return func(*args, **kwargs)
        if name in ("detach", "data", "detach_"):
            with torch.enable_grad():
                return args[0].view_as(args[0])
        if name == "register_hook":  # a hook could only falsify the gradient, so it goes on a dummy
            return func(torch.zeros((), requires_grad=True), *args[1:], **kwargs)
        if name == "requires_grad_":
            return func(args[0], True)
        if name == "__set__":
            if func.__self__.__name__ == "requires_grad":
                return None
            raise writes_outside(self.name)
        raise faults.leaves_the_graph(self.name, f"`{name}`")


_SPECIAL = _ESCAPES | {
    "detach",
    "data",
    "detach_",
    "grad",
    "register_hook",
    "requires_grad_",
    "__set__",
    torch_internals.SETS_GRAD_MODE,
}


def _shares_storage(tensor: Tensor, others: Sequence[Any]) -> bool:
    return any(isinstance(other, Tensor) and torch_internals.is_alias(tensor, other) for other in others)


def writes_outside(name: str) -> ModelError:
    return faults.model_error(
        name,
        "a value that depends on the variables is written into a tensor made outside the function",
        "Make that tensor inside the function. To optimise a module's weights, pass the module as x0.",
    )


def run_with_autograd(
    mode: AutogradMode,
    function: Function,
    variables: Sequence[Tensor],
    params: Sequence[Tensor],
    first_run: bool = False,
) -> Tensor:
    """The function's value with its graph. It gets copies, which it may overwrite."""
    with torch_internals.outside_inference():
        copies = [leaf.clone() for leaf in variables], [leaf.clone() for leaf in params]
        for copy in copies[1]:
            mode.adopt(copy)
        try:
            result = mode.run(function, *copies, first_run=first_run)
        except (RuntimeError, TypeError) as error:
            if mode.needs.learns_from(error):
                return run_with_autograd(mode, function, variables, params, first_run)
            if faults.is_failed_evaluation(error) or not _runs_plainly(mode, function, variables, params):
                raise
            cause = f"this works on plain tensors, but not on ones that are differentiated ({error})"
            raise faults.model_error(mode.name, cause, faults.STAY_IN_TORCH, faults.raising_line(error)) from error
    if mode.has_new_draws:  # a second run shows whether they repeat
        run_plainly(mode.name, function, mode.needs, [leaf.detach() for leaf in variables], params)
    return result


def _runs_plainly(
    mode: FunctionMode, function: Function, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    try:
        run_plainly(mode.name, function, Needs(function_mode=True), variables, [leaf.detach() for leaf in params])
    except Exception:
        return False
    return True
