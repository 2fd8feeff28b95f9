"""Finds the tensors that a function closes over, and runs it with others in their place.

    lambda x, p: (x - net(p["y"])).square().sum()       `net.weight` and `net.bias` require gradients

A function mode sees each tensor that a call is given, by whatever path the function has reached it. It does not see the
arguments of a custom Function, or the weights of a scripted module. Autograd's graph shows when there are such.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nlpbridge.errors import ModelError
from nlpbridge.functions.function_mode import ABOUT_THE_OBJECT, Function, call_name
from nlpbridge.functions.reach import Wrapper
from nlpbridge.functions.user import UserFunction
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.autograd_graph import leaves_behind
from nlpbridge.pytorch.precision import ATOMS


class _Replacing(TorchFunctionMode):
    def __init__(self, replacement: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._replacement = replacement

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if call_name(func) in ABOUT_THE_OBJECT and func is not torch.autograd.grad:
            return func(*args, **(kwargs or {}))
        return func(*map(self._replaced, args), **{key: self._replaced(item) for key, item in (kwargs or {}).items()})

    def _replaced(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self._replaced, value))
        return self._replacement(value) if isinstance(value, Tensor) else value


class WithClosuresAsParams(Wrapper):
    """`function`, with a param in place of each tensor whose `id` is in `positions`. That table may change."""

    def __init__(self, function: Function, positions: Mapping[int, int]) -> None:
        self._function, self._positions = function, positions

    def __call__(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        positions = self._positions
        mode = _Replacing(lambda tensor: params[positions[id(tensor)]] if id(tensor) in positions else tensor)
        return torch_internals.under_modes(mode, None, self._function, variables, params)

    def wrapped(self) -> list[Function]:
        return [self._function]


class ClosureSearch(_Replacing):
    """Runs functions under autograd, with a new leaf in place of each outside tensor that may want a derivative.

    `replaceable` holds those that the values depend on, in the order of their first use, and `hidden` the leaves that
    they depend on although the mode could not replace them. Both are by `id`.
    """

    def __init__(self) -> None:
        super().__init__(self._stand_in)
        self.replaceable: dict[int, Tensor] = {}
        self.hidden: dict[int, Tensor] = {}
        self._stand_ins: dict[int, tuple[Tensor, Tensor]] = {}
        self._own: dict[int, Tensor] = {}  # the leaves that the functions were given, or have made
        self._inner: list[weakref.ref[Tensor]] = []  # what seems to belong to a transform inside a function
        self._first_node = torch_internals.next_node_number()

    def run(self, name: str, function: Function, variables: Sequence[Tensor], params: Sequence[Tensor]) -> bool:
        """Returns whether the function has run to its end, which it may not outside its domain."""
        leaves = [leaf.detach().requires_grad_() for leaf in variables]
        self._own |= {id(leaf): leaf for leaf in leaves}
        user = UserFunction(name, lambda *arguments: torch_internals.under_modes(self, None, function, *arguments))
        try:
            value = user.with_autograd(leaves, params)
        except Exception as error:
            if not faults.is_failed_evaluation(error):
                raise
            self.replaceable |= {key: tensor for key, (tensor, _) in self._stand_ins.items()}
            return False
        behind = {id(leaf): leaf for leaf in leaves_behind(value) if leaf.requires_grad and id(leaf) not in self._own}
        for key, (tensor, stand_in) in self._stand_ins.items():
            if behind.pop(id(stand_in), None) is not None or torch_internals.is_wrapper(tensor):
                self.replaceable[key] = tensor
        self.hidden |= behind
        return True

    def leaves(self) -> dict[int, Tensor]:
        """The leaves of autograd's graph behind all that has been found."""
        return {id(leaf): leaf for tensor in self.replaceable.values() for leaf in leaves_behind(tensor)} | self.hidden

    def require_usable_under_transforms(self) -> None:
        if self.hidden or any(reference() is not None for reference in self._inner):
            raise ModelError(
                "Under torch.func, a Layer cannot follow a tensor that its functions close over and give to a custom "
                "Function, to TorchScript or to a transform of their own. Pass that tensor through params."
            )

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if call_name(func) in ("requires_grad_", "__set__") and id(args[0]) not in self._stand_ins:
            self._own[id(args[0])] = args[0]
        elif kwargs and kwargs.get("requires_grad"):
            self._own[id(result)] = result
        return result

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._stand_ins:
            with torch_internals.no_function_modes():
                if not self._is_outside(tensor):
                    return tensor
                with torch_internals.no_func_transforms():
                    value = torch_internals.plain_value(tensor)
                    leaf = nn.Parameter(value, value.is_floating_point() or value.is_complex())
            self._stand_ins[id(tensor)] = tensor, leaf
        return self._stand_ins[id(tensor)][1]

    def _is_outside(self, tensor: Tensor) -> bool:
        if torch_internals.is_wrapper(tensor):
            if torch_internals.under_func_transform():
                self._inner.append(weakref.ref(tensor))
            return not torch_internals.under_func_transform()
        # A param is real and dense. Any other kind of tensor is left to show up in the graph.
        if not tensor.requires_grad or tensor.is_complex() or tensor.layout is not torch.strided:
            return False
        if tensor.grad_fn is None:
            return id(tensor) not in self._own
        return torch_internals.node_number(tensor.grad_fn) < self._first_node
