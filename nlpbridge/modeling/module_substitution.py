"""Call a user's module with other weights, without ever changing the module itself."""

from __future__ import annotations

import functools
import types
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.errors import ModelError
from nlpbridge.modeling.lazy_table import LazyTable
from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.arguments import FEW_LEAVES

_PLAIN = (bool, int, float, str, type(None))
_PLAIN_TYPES = frozenset(_PLAIN)


def require_substitutable(module: nn.Module, what: str) -> None:
    """Refuse the modules whose weights cannot be replaced."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise ModelError(
            f"{what} holds a TorchScript module, whose weights cannot be replaced. Pass the nn.Module it was made from."
        )
    if any(nn.parameter.is_lazy(weight) for weight in module.parameters()):
        raise ModelError(f"{what} holds a lazy module with no weights yet. Call it once on an input first.")


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and then the buffers, a tied one under each of its names."""
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def first_difference(module: nn.Module, other: nn.Module, replaced: set[str]) -> str | None:
    """Where `other` differs from `module` in more than the tensors named in `replaced`, if anywhere."""
    ours, theirs = dict(module.named_modules()), dict(other.named_modules())
    if ours.keys() != theirs.keys():
        return "its layers"
    for path, part in ours.items():
        prefix = f"{path}." if path else ""
        if type(part).__name__ != type(theirs[path]).__name__:
            return f"the type of {path or 'the module'}"
        settings, other_settings = _settings(part), _settings(theirs[path])
        for name in settings.keys() | other_settings.keys():
            if prefix + name not in replaced and not _same(settings.get(name), other_settings.get(name)):
                return prefix + name
    return None


def _settings(module: nn.Module) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    state = public | torch_internals.own_tensors(module)
    return {name: value for name, value in state.items() if name not in ("training", "num_batches_tracked")}


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        return torch.equal(ours, theirs.to(ours.device))
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return np.array_equal(ours, theirs)
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return _same(list(ours.items()), list(theirs.items()))
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, _PLAIN) and isinstance(theirs, _PLAIN) or isinstance(ours, types.BuiltinFunctionType):
        return ours == theirs
    if isinstance(ours, types.FunctionType) and isinstance(theirs, types.FunctionType):
        return ours.__qualname__ == theirs.__qualname__
    return type(ours) is type(theirs)


class Substitution:
    """Makes shallow copies of modules in which some tensors are replaced: `positions` maps their `id` into `leaves`.

    `torch.func.functional_call` swaps the weights of the module itself for the length of a call,
    which another thread could see. A copy shares every tensor that is not replaced.

    If it `is_lazy`, each of many modules or weights is copied or replaced only when it is first used.
    """

    def __init__(self, positions: Mapping[int, int], leaves: Sequence[Tensor], is_lazy: bool = False) -> None:
        self._positions, self._leaves, self._is_lazy = positions, leaves, is_lazy
        self._copies: dict[int, nn.Module] = {}

    def module(self, original: nn.Module) -> nn.Module:
        """The copy of `original`. A layer that is reached twice is copied once."""
        original = torch_internals.without_compile_wrapper(original)  # which calls it through a closure
        if id(original) in self._copies:
            return self._copies[id(original)]
        copy = self._copies[id(original)] = object.__new__(type(original))
        for name, value in list(vars(original).items()):
            is_lazy = self._is_lazy and name in torch_internals.MODULE_TABLES and len(value) > FEW_LEAVES
            vars(copy)[name] = LazyTable(value, self._swap) if is_lazy else self._swap(value)
        torch_internals.settle_shallow_copy(copy)
        return copy

    def among(self, items: dict[Any, Any], keys: Sequence[Any]) -> dict[Any, Any]:
        """`items`, which may be changed, with copies of the modules that are under these keys."""
        if self._is_lazy and len(keys) > FEW_LEAVES:
            return LazyTable(items, lambda item: self.module(item) if isinstance(item, nn.Module) else item)
        for key in keys:
            items[key] = self.module(items[key])
        return items

    def _swap(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if kind is dict or kind is OrderedDict:
            if not value or _PLAIN_TYPES.issuperset(map(type, value.values())):
                return value.copy()
            return kind({key: self._swap(item) for key, item in value.items()})
        if kind is list or kind is tuple or kind is set:
            return kind(map(self._swap, value))
        if isinstance(value, Tensor):
            return self._leaves[self._positions[id(value)]] if id(value) in self._positions else value
        if isinstance(value, nn.Module):
            return value if isinstance(value, torch.jit.ScriptModule) else self.module(value)
        if kind is types.MethodType and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, self._swap(value.__self__))
        if kind is functools.partial:
            return functools.partial(self._swap(value.func), *self._swap(value.args), **self._swap(value.keywords))
        if kind is types.FunctionType and value.__closure__:
            return self._function(value)
        return value

    def _function(self, function: Any) -> Any:
        """A hook or a stored lambda that closes over a layer must see that layer's copy."""
        cells = tuple(map(self._cell, function.__closure__))
        copy = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        vars(copy).update(vars(function))
        return copy

    def _cell(self, cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # a name that is not bound yet
            return cell
        if isinstance(contents, nn.Module) or id(contents) in self._positions:
            return types.CellType(self._swap(contents))
        return cell
