"""The function mode for a function's later runs, which pay for it at every operation and at every point.

A table says what to call in place of each of PyTorch's functions that has been met, so that the usual call takes one
look-up and a glance at its arguments' dtypes. Any other call takes the slow path, `FunctionMode.handle`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from nlpbridge.functions.function_mode import FunctionMode, describe, is_only_rewritten, is_permanent, writes
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch.precision import ATOMS, WIDER, is_wide
from nlpbridge.pytorch.rewrites import REWRITES
from nlpbridge.pytorch.torch_internals import names

_ABOUT_THE_FORM = names("shape size dim ndim numel __len__ device is_cuda layout is_sparse requires_grad __hash__")
_AS_IT_IS = object()  # in a table: make the call unchanged, whatever its arguments
_is_grad_enabled = torch.is_grad_enabled


class CallTable:
    """What to call in place of each function. None means the slow path, which all the `watched` names take."""

    def __init__(self, watched: frozenset[str] = frozenset()) -> None:
        self._watched = watched | {"type"}  # which can name a narrow dtype by a string
        self.reading: dict[Any, Any] = {}
        self.writing: dict[Any, Any] = {}  # these write to their first argument

    def add(self, func: Any, name: str, is_ordinary: bool) -> None:
        call = None
        if name in _ABOUT_THE_FORM:
            call = _AS_IT_IS
        elif name == "add_":  # which is special only on integers
            call = func
        elif name not in self._watched and (is_ordinary or is_only_rewritten(name)):
            call = func if is_ordinary else partial(REWRITES[name], func)
        if writes(name):
            self.writing[func], call = call, None
        self.reading[func] = call


EMPTY_TABLE, PLAIN_TABLE = CallTable(), CallTable()


class FastMode(FunctionMode):
    """Once it has a table, `observe` misses most calls, and `precision` no longer knows which results were narrow."""

    follows_graph = False  # whether calls under `no_grad`, and results without a graph, need a closer look

    def __init__(self, needs: Needs) -> None:
        super().__init__(needs)
        self.use(EMPTY_TABLE)

    def use(self, table: CallTable) -> None:
        self.table, self._reading = table, table.reading

    def intercept_apply(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (super().intercept_apply if self.table is EMPTY_TABLE else self.apply_custom)(function, args, kwargs)

    def inspect_constant(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        """Called for each result that needs no gradient, if the mode `follows_graph`."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        call = self._reading.get(func)
        if call is _AS_IT_IS:
            return func(*args, **kwargs) if kwargs else func(*args)
        if call is None:
            call = self.table.writing.get(func)
            if call is None or not args or not self._may_write_to(args[0]):
                return self._any_call(func, args, kwargs)
        if self.operations >= self.most_operations or (not _is_grad_enabled() and self.follows_graph):
            return self._any_call(func, args, kwargs)
        self.operations += 1
        for value in args:
            kind = type(value)
            if (
                value.dtype in WIDER
                if kind is Tensor or kind is Parameter
                else not (kind in ATOMS or is_wide((value,)))
            ):
                args = self.precision.widen_all(args)
                break
        if kwargs and (kwargs.get("requires_grad") or not is_wide(kwargs.values())):
            return self._any_call(func, args, kwargs)
        try:
            result = call(*args, **kwargs) if kwargs else call(*args)
        except RuntimeError:
            if is_wide(args):
                raise
            return self._any_call(func, args, kwargs)  # autograd cannot save a tensor made in inference mode
        if not isinstance(result, Tensor) or result.requires_grad:
            return result
        if self.follows_graph:
            self.inspect_constant(describe(func)[0], args, kwargs or {}, result)
        if result.dtype in WIDER:
            return self.widened_result(describe(func)[0], call, args, kwargs or {}, result)
        return result

    def _may_write_to(self, target: Any) -> bool:
        if type(target) is not Tensor or not target.is_floating_point() or target.is_inference():
            return False
        return not (self.follows_graph and target.is_leaf)

    def _any_call(self, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        name, _, is_ordinary = describe(func)
        if self.table is not EMPTY_TABLE and func not in self._reading and is_permanent(func):
            self.table.add(func, name, is_ordinary)
        return self.handle(name, is_ordinary, func, args, kwargs)
