"""Runs a function under autograd so that its graph is complete, or says where it is cut.

A solver needs the derivative of the values that it sees. Autograd gives something else wherever the graph is cut:

    x * x.detach()      autograd says x; here the detach is ignored, which gives 2 x
    x * float(x)        autograd says x; here it is an error that names the line

The eager engine runs the user's functions this way, under a function mode that sees every call.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.functions.custom import Check, CustomCall, is_our_own, is_reentrant_checkpoint
from nlpbridge.functions.fast_path import EMPTY_TABLE, PLAIN_TABLE, CallTable, FastMode
from nlpbridge.functions.function_mode import EXPORTS, Function, FunctionMode, writes
from nlpbridge.functions.needs import Needs
from nlpbridge.functions.values import run_plainly
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.arguments import Copies, lent
from nlpbridge.pytorch.overwrites import saving_copies
from nlpbridge.pytorch.precision import ATOMS, is_wide, tensors_in
from nlpbridge.pytorch.torch_internals import names

# Calls that cut autograd's graph, or change how it is recorded.
ABOUT_THE_GRAPH = EXPORTS | names("item __float__ __complex__ detach detach_ data grad register_hook requires_grad_")
ABOUT_THE_GRAPH |= {"__set__", torch_internals.SETS_GRAD_MODE}
# Calls whose result rightly has no graph: they use only a tensor's shape or dtype, or read its `.grad`.
_NO_DERIVATIVE = names(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full new_tensor new "
    "new_empty_strided grad type_as to expand_as view_as reshape_as"
)
_TABLE = CallTable(watched=ABOUT_THE_GRAPH)


class AutogradMode(FastMode):
    """Differentiates through `detach` and `no_grad`, and refuses whatever else drops a derivative."""

    differentiates = watches_forward = follows_graph = True

    def __init__(self, needs: Needs, inputs: Sequence[Tensor], gradchecks: dict[type, Check]) -> None:
        super().__init__(needs)
        self._inputs, self._gradchecks = inputs, gradchecks
        # The grad mode that the user's code last set. Inside a custom Function's forward pass, PyTorch's is always off.
        self._wants_gradients = True
        self._run_marker = object()  # marks the storage of each constant that this run makes
        self.largest_tensor = 0  # the entries of the largest tensor that needs a gradient
        self.watched: type | None = None  # a custom Function whose results are collected, for in_context.py
        self.watched_results: list[Tensor] = []

    @cached_property
    def _input_ids(self) -> set[int]:
        return set(map(id, self._inputs))

    @cached_property
    def _depends(self) -> dict[Any, bool]:
        """For each node of autograd's graph that has been visited, whether it was computed from an input."""
        return {tensor.grad_fn: True for tensor in self._inputs if tensor.grad_fn is not None}

    def take_fast_path(self) -> None:
        """Make a repeated run cheaper. `largest_tensor` then misses most calls, and float32 weights get no gradient."""
        self.precision.lasting = self.needs.wide_weights
        if not self.needs.draws:  # random draws need plain PyTorch's dtypes, which the fast path does not track
            self.use(_TABLE)

    def depends(self, value: Any) -> bool:
        """Whether a tensor, or one in a list, was computed from the inputs."""
        if type(value) in ATOMS:
            return False
        if not isinstance(value, Tensor):
            return isinstance(value, list | tuple) and any(map(self.depends, value))
        if torch_internals.under_func_transform():
            value = torch.func.debug_unwrap(value)
        last = value.grad_fn
        if last is None:
            return id(value) in self._input_ids
        seen, stack = set(), [last]
        while stack:
            grad_fn = stack.pop()
            if self._depends.get(grad_fn) or id(getattr(grad_fn, "variable", None)) in self._input_ids:
                self._depends[last] = True
                return True
            if grad_fn not in seen and grad_fn not in self._depends:
                seen.add(grad_fn)
                stack.extend(earlier for earlier, _ in grad_fn.next_functions if earlier is not None)
        self._depends.update(dict.fromkeys(seen, False))
        return False

    def hold(self, held: HeldCall) -> Tensor | None:
        is_cut = self.follows_graph and not torch.is_grad_enabled() and not held.operation.unrolls
        return _with_gradients(held.run) if is_cut else None

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.follows_graph:
            return torch_internals.apply_function(function, args, kwargs)
        with torch_internals.no_function_modes():
            args = self._custom_arguments(function, args, kwargs)
            needs_gradients = not torch.is_grad_enabled() and self.depends(args)
        apply = partial(torch_internals.apply_function, function, args, kwargs)
        return self._run_custom(function, partial(_with_gradients, apply) if needs_gradients else apply)

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.follows_graph:
            return forward(*args, **kwargs)
        with torch_internals.no_function_modes():
            args = self._custom_arguments(function, args, kwargs)
            if not self._wants_gradients and self.depends(args):
                name = function.__name__
                raise faults.model_error(self.name, f"`{name}` runs under no_grad", f"Call it as {name}.apply(...).")
        return self._run_custom(function, partial(forward, *args, **kwargs))

    def _custom_arguments(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """The arguments in double precision. A Function's first call on varying ones also sets up its gradcheck."""
        args = args if is_wide(args) else self.precision.widen(args)
        if function in self._gradchecks:
            return args
        if is_reentrant_checkpoint(function):
            raise faults.model_error(
                self.name, "a reentrant checkpoint hides its graph", "Pass use_reentrant=False to checkpoint."
            )
        varying_at = [k for k, arg in enumerate(args) if isinstance(arg, Tensor) and self.depends(arg)]
        if varying_at and not is_our_own(function):
            call = CustomCall(self.name, function, args, kwargs, varying_at)
            self._gradchecks[function] = call.gradcheck_at([args[k] for k in varying_at], self.needs)
        return args

    def _run_custom(self, function: type, call: Callable[[], Any]) -> Any:
        """Run a custom Function without following the graph: its own backward pass supplies the derivative."""
        table = self.table
        try:
            self.follows_graph = self.watches_forward = False
            self.use(table if table is EMPTY_TABLE else PLAIN_TABLE)
            results = call()
        finally:
            self.follows_graph = self.watches_forward = True
            self.use(table)
        if function is self.watched:
            self.watched_results += tensors_in([results])
        return results

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self.follows_graph or name in ("__format__", "__repr__"):
            return func(*args, **kwargs)
        if name in ABOUT_THE_GRAPH or torch_internals.is_higher_order(func):
            return self._observe_special(name, func, args, kwargs)
        if not torch.is_grad_enabled() and self.depends((*args, *kwargs.values())):
            with torch.enable_grad():
                return self.observe(name, func, args, kwargs)
        if writes(name) and self._is_foreign(args[0]) and self.depends((*args[1:], *kwargs.values())):
            raise writes_outside(self.name)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            if result.requires_grad:
                self.largest_tensor = max(self.largest_tensor, result.numel())
            else:
                self.inspect_constant(name, args, kwargs, result)
        return result

    def inspect_constant(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        """Refuse a result that was computed from the inputs but has no graph. A true constant is adopted, if new."""
        if result.dtype is torch.bool or torch_internals.under_func_transform():
            return
        may_depend, is_new = bool(kwargs), True
        for value in args:
            if isinstance(value, Tensor):
                may_depend = may_depend or value.requires_grad
                is_new = is_new and not torch_internals.is_alias(result, value)
            elif type(value) not in ATOMS:
                may_depend = True
        has_derivative = may_depend and result.is_floating_point() and name not in _NO_DERIVATIVE
        if has_derivative and self.depends((*args, *kwargs.values())):
            raise faults.leaves_the_graph(self.name, f"`{name}`")
        if is_new:
            self.adopt(result)

    def adopt(self, tensor: Tensor) -> None:
        """Note that the function made this tensor, and so may write to it."""
        if tensor.layout is torch.strided and not torch_internals.under_func_transform():
            tensor.untyped_storage().nlpbridge_run = self._run_marker  # type: ignore[attr-defined]

    def _is_foreign(self, tensor: Any) -> bool:
        """Whether the tensor was there before the function ran.

        That is unknown for a tensor that shares a NumPy array's memory (and so cannot be resized). It counts as new.
        """
        if not isinstance(tensor, Tensor) or tensor.grad_fn is not None or torch_internals.under_func_transform():
            return False
        if tensor.dtype is torch.bool:  # it can hold no derivative
            return False
        storage, widened = tensor.untyped_storage(), self.precision.copies()
        is_own = getattr(storage, "nlpbridge_run", None) is self._run_marker or _shares_storage(tensor, widened)
        return storage.resizable() and not is_own

    def _observe_special(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == torch_internals.SETS_GRAD_MODE:
            self._wants_gradients = args[0]
        if func is torch.autograd.grad:
            # torch.func turns gradients on for itself, and so must a `fixed_point`'s step, which only derivatives show
            # once the first runs are over. Plain runs have done without them, and must keep their digest.
            is_in_a_step = self.needs.custom_functions and self.needs.context is not None
            self.needs.autograd |= not (is_in_a_step or torch_internals.under_func_transform())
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


def _with_gradients(call: Callable[[], Any]) -> Any:
    with torch.enable_grad():
        return call()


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
    changed = mode.needs.changed_arguments

    def call(own_variables: list[Tensor], own_params: list[Tensor]) -> Tensor:
        for position in changed[1] if changed and isinstance(own_params, Copies) else range(len(own_params)):
            mode.adopt(own_params[position])
        with saving_copies() if mode.needs.saved_copies else nullcontext():
            return mode.run(function, own_variables, own_params, first_run=first_run)

    with torch_internals.outside_inference():
        try:
            result = lent((variables, params), changed, Tensor.clone, call)
        except (RuntimeError, TypeError) as error:
            if mode.needs.learns_from(error):
                return run_with_autograd(mode, function, variables, params, first_run)
            if faults.is_failed_evaluation(error) or not _runs_plainly(mode, function, variables, params):
                raise
            cause = f"this works on plain tensors, but not on ones that are differentiated ({error})"
            raise faults.model_error(mode.name, cause, faults.STAY_IN_TORCH, faults.raising_line(error)) from error
    if mode.has_new_draws:  # a second run shows whether they repeat
        run_plainly(function, mode.needs, [leaf.detach() for leaf in variables], params)
    return result


def _runs_plainly(
    mode: FunctionMode, function: Function, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    try:
        run_plainly(function, Needs(mode.name, function_mode=True), variables, [leaf.detach() for leaf in params])
    except Exception:
        return False
    return True
