"""Nested dicts and modules as a list of named tensors, and back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from nlpbridge.errors import ModelError
from nlpbridge.modeling.module_substitution import Substitution, named_tensors, require_substitutable
from nlpbridge.pytorch.arguments import Copies, new_positions

# A leaf's position in the list, or a dict of trees. A module is the dict of its leaves, by their dotted names.
Tree = int | dict[Any, "Tree"]
_ARRAYS = (Tensor, np.ndarray)


def join(prefix: str, key: object) -> str:
    """The dotted name of `key` inside `prefix`."""
    return f"{prefix}.{key}" if prefix else str(key)


def label(argument: str, name: str) -> str:
    """How a message refers to the part `name` of an argument."""
    return f"{argument}[{name!r}]" if name else argument


def unflatten(tree: Tree, leaves: Sequence[Any]) -> Any:
    """`leaves` arranged as `tree`."""
    if isinstance(tree, int):
        return leaves[tree]
    return {key: leaves[branch] if type(branch) is int else unflatten(branch, leaves) for key, branch in tree.items()}


def entries(value: Any, name: str = "") -> list[tuple[str, Any]]:
    """Everything inside nested dicts, by dotted name."""
    if type(value) is not dict and not isinstance(value, Mapping):
        return [(name, value)]
    found = []
    for key, item in value.items():
        if type(item) in _ARRAYS:  # asking whether something is a Mapping is slow
            found.append((f"{name}.{key}" if name else str(key), item))
        else:
            found += entries(item, join(name, key))
    return found


class _Template:
    """Nested dicts to copy, which is far faster than building them. It notes each leaf's dict and key in `places`."""

    def __init__(
        self, tree: dict[Any, Tree], name: str, modules: Mapping[str, nn.Module], places: dict[Any, Any]
    ) -> None:
        self._items: dict[Any, Any] = dict.fromkeys(tree)
        self._inner: dict[Any, _Template] = {}
        self._module_keys: list[Any] = []
        for key, branch in tree.items():
            if isinstance(branch, int):
                places[branch] = self._items, key
            elif join(name, key) in modules:
                self._items[key] = modules[join(name, key)]
                self._module_keys.append(key)
            else:
                self._inner[key] = _Template(branch, join(name, key), modules, places)

    def copy(self, substitution: Substitution) -> dict[Any, Any]:
        items = self._items.copy()
        for key, inner in self._inner.items():
            items[key] = inner.copy(substitution)
        return substitution.among(items, self._module_keys) if self._module_keys else items


class _Arrangement:
    """Puts leaves into the user's structure. Functions that share their leaves also share one of these."""

    def __init__(self, structure: PyTree, leaves: Sequence[Tensor]) -> None:
        self._places: dict[int, tuple[dict[Any, Any], Any]] = {}
        self._weights: dict[int, int] = {}  # positions, by the `id` of the module's own tensor
        for name, weight, position in structure.weights():
            if weight is None or weight.shape != leaves[position].shape:
                raise ModelError(
                    f"{name!r} was removed or changed its shape after the Problem was made. Make a new Problem."
                )
            self._weights[id(weight)] = position
        self._template = _Template({"": structure.tree}, "", structure.modules, self._places)

    def of(self, leaves: Sequence[Tensor]) -> Any:
        for position in new_positions(leaves, "structure"):
            if position in self._places:
                items, key = self._places[position]
                items[key] = leaves[position]
        substitution = Substitution(self._weights, list(leaves), is_lazy=isinstance(leaves, Copies))
        return self._template.copy(substitution)[""]


class PyTree:
    """The way the user arranged `x0` or `params`.

    `tree` numbers the leaves, `positions` finds them by dotted name (a tied weight has several),
    and `modules` holds the user's own modules, which are read at each call and never written.
    """

    def __init__(self) -> None:
        self.tree: Tree = {}
        self.positions: dict[str, int] = {}
        self.modules: dict[str, nn.Module] = {}
        self.weight_positions: set[int] = set()
        self._slots: dict[str, dict[str, int]] = {}

    @classmethod
    def of(cls, value: Any, argument: str, is_leaf: Callable[[Tensor], bool]) -> tuple[PyTree, dict[str, Any]]:
        """The structure of `value`, and its leaves by name. `is_leaf` picks among a module's tensors."""
        structure = cls()
        leaves: dict[str, Any] = {}
        structure.tree = structure._add(value, "", argument, is_leaf, leaves, {})
        return structure, leaves

    def _add(
        self,
        value: Any,
        name: str,
        argument: str,
        is_leaf: Callable[[Tensor], bool],
        leaves: dict[str, Any],
        weights_seen: dict[int, int],
    ) -> Tree:
        if isinstance(value, Mapping):
            return {
                key: self._add(item, join(name, key), argument, is_leaf, leaves, weights_seen)
                for key, item in value.items()
            }
        if not isinstance(value, nn.Module):
            self._register(name, len(leaves), argument)
            leaves[name] = value
            return self.positions[name]
        require_substitutable(value, label(argument, name))
        self.modules[name] = value
        first_names: dict[int, str] = {}
        for key, tensor in named_tensors(value).items():
            if is_leaf(tensor):
                position = weights_seen.setdefault(id(tensor), len(leaves))
                self._register(join(name, key), position, argument)
                if position == len(leaves):
                    leaves[join(name, key)] = tensor
                first_names.setdefault(position, key)
        self.weight_positions.update(first_names)
        self._slots[name] = {key: position for position, key in first_names.items()}
        return dict(self._slots[name])

    def _register(self, name: str, position: int, argument: str) -> None:
        if name in self.positions:
            raise ModelError(f"{argument} has two entries that are both called {name!r}. Rename one.")
        self.positions[name] = position

    def weights(self) -> Iterator[tuple[str, Tensor | None, int]]:
        """The name, the present tensor and the position of each leaf that lies in a module."""
        for name, module in self.modules.items():
            tensors = named_tensors(module)
            for key, position in self._slots[name].items():
                yield join(name, key), tensors.get(key), position

    def build(self, leaves: Sequence[Tensor]) -> Any:
        """What the user's functions receive: this structure around `leaves`, its modules callable."""
        if isinstance(leaves, Copies):
            leaves.arranged = leaves.arranged or _Arrangement(self, leaves)
            return leaves.arranged.of(leaves)
        return _Arrangement(self, leaves).of(leaves) if self.modules else unflatten(self.tree, leaves)
