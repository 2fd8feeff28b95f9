"""The params: tensors and modules that change between solves without a new capture."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array, unknown_name
from nlpbridge.modeling.module_substitution import first_difference, named_tensors
from nlpbridge.modeling.pytree import PyTree, entries, join, label
from nlpbridge.modeling.snapshot import contents
from nlpbridge.pytorch.torch_internals import outside_inference

# The user's own objects, by dotted name, in the order in which they were given. They are read afresh
# at each solve, so a tensor changed in place or a module trained in between is noticed.
Sources = Mapping[str, Any]
_CPU = torch.device("cpu")
_USUAL = np.dtype(np.float64), torch.float64, _CPU
SHARED_ENTRIES = 1024  # a leaf this large is shared between results, for as long as it does not change


def _is_leaf(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.is_floating_point()


class Params:
    """The structure of `params`, and the shape, dtype and device that each leaf keeps for good."""

    def __init__(self, params: Mapping[str, Any] | None, device: torch.device) -> None:
        self.given = params is not None
        self.structure, leaves = PyTree.of(_require_dict(params) if self.given else {}, "params", _is_leaf)
        self.keys = list(params or {})
        self.names = list(leaves)
        first = [as_leaf(value, label("params", name), device) for name, value in leaves.items()]
        self.shapes = [tensor.shape for tensor in first]
        self._forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in first]
        self._latest: dict[int, tuple[object, Tensor]] = {}  # what each large leaf last held, and its copy

    def extended(self, leaves: Mapping[str, Tensor]) -> Params:
        """These params and then further leaves, which the functions do not find in their dict."""
        more, first = copy.copy(self), [as_leaf(leaf, name, leaf.device) for name, leaf in leaves.items()]
        more.structure, more.names = copy.copy(self.structure), [*self.names, *leaves]
        more.structure.positions = self.structure.positions | {
            name: k for k, name in enumerate(leaves, len(self.names))
        }
        more.shapes = [*self.shapes, *(leaf.shape for leaf in first)]
        more._forms = [*self._forms, *((leaf.shape, leaf.dtype, leaf.device) for leaf in first)]
        return more

    def updated(self, sources: Sources, params: Mapping[str, Any] | None) -> Sources:
        """`sources` with the entries that `params` names replaced."""
        if params is None:
            return sources
        changes = dict(entries(_require_dict(params)))
        for name, value in changes.items():
            if name not in self.structure.positions:
                self._require_known(name, value)
        return {name: value for name, value in sources.items() if name not in changes} | changes

    def _require_known(self, name: str, value: Any) -> None:
        structure = self.structure
        if name in structure.modules:
            if not isinstance(value, nn.Module):
                raise ModelError(f"params[{name!r}] must be a module, or a dict of its weights by name.")
            if value is not structure.modules[name]:
                replaced = {known.removeprefix(f"{name}.") for known in structure.positions}
                difference = first_difference(structure.modules[name], value, replaced)
                if difference is not None:
                    raise ModelError(
                        f"params[{name!r}] differs from the problem's module in {difference}. Only weights and "
                        "floating-point buffers can change between solves; make a new Problem for the rest."
                    )
        elif not self.given:
            raise ModelError(
                f"params names {name!r}, but this Problem was made without params. Give it params={{...}}."
            )
        else:
            raise unknown_name("params", name, [*structure.modules, *structure.positions], "param")

    def select(self, sources: Sources) -> list[Any]:
        """The user's own object behind each leaf, unconverted and with any graph that it has."""
        if not self.structure.modules:
            return [sources[name] for name in self.names]
        chosen: list[Any] = [None] * len(self.names)
        for name, value in self._named(sources):
            chosen[self.structure.positions[name]] = value
        return chosen

    def _named(self, sources: Sources) -> Iterator[tuple[str, Any]]:
        for name, source in sources.items():
            if name not in self.structure.modules:
                yield name, source
                continue
            for key, tensor in named_tensors(source).items():
                if join(name, key) in self.structure.positions:
                    yield join(name, key), tensor

    def read(self, sources: Sources) -> Sequence[Tensor]:
        """A checked copy of each leaf's present value, which nobody may change."""
        if torch.is_inference_mode_enabled():
            with outside_inference():
                return self.read(sources)
        return [self._read(position, value) for position, value in enumerate(self.select(sources))]

    def _read(self, position: int, value: Any) -> Tensor:
        shape, dtype, device = self._forms[position]
        if shape.numel() < SHARED_ENTRIES:
            is_ready = type(value) is np.ndarray and (value.shape, value.dtype, dtype, device) == (shape, *_USUAL)
            return torch.from_numpy(value.copy()) if is_ready else self._copy(position, value)
        is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_meta
        if not (is_dense or (type(value) is np.ndarray and value.dtype != object)):
            return self._copy(position, value)
        key = type(value), value.dtype, value.shape, contents(value)
        latest = self._latest.get(position)
        if latest is None or latest[0] != key:
            latest = self._latest[position] = key, self._copy(position, value)
        return latest[1]

    def _copy(self, position: int, value: Any) -> Tensor:
        what, (shape, dtype, device) = label("params", self.names[position]), self._forms[position]
        tensor = as_leaf(value, what, device)
        if tensor.shape != shape:
            raise ModelError(
                f"{what} has shape {tuple(tensor.shape)}, but the problem was made with {tuple(shape)}. "
                "A param keeps its shape; make a new Problem for another."
            )
        leaf = tensor if tensor.dtype == dtype and tensor.device == device else tensor.to(device, dtype)
        if not dtype.is_floating_point and not torch.equal(leaf.to(tensor), tensor):
            raise ModelError(
                f"{what} was {dtype} when the problem was made, and its new values do not fit that. "
                "Make the Problem with a floating-point value for it."
            )
        return leaf

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": {}}


def _require_dict(params: Any) -> Mapping[str, Any]:
    if not isinstance(params, (dict, Mapping)):
        raise ModelError(f"params must be a dict of tensors or modules by name; got a {type(params).__name__}.")
    return params


def as_leaf(value: Any, what: str, device: torch.device) -> Tensor:
    """A fresh tensor. Integer tensors and arrays stay so, as indices; a Python `1` may later be `1.5`, so is float."""
    if isinstance(value, Tensor) and not (value.is_complex() or value.is_meta):
        if value.layout != torch.strided:
            raise ModelError(f"{what} is sparse. Pass its values as the param, or use it as a constant.")
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        return value.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    array: Any = as_array(value, what)
    if array is not value and hasattr(value, "dtype") and np.asarray(value).dtype.kind in "iu" and array.ndim:
        array = np.asarray(value, dtype=np.int64)
    elif array is not value and _is_boolean(value):
        array = array.astype(bool)
    tensor = torch.from_numpy(array.copy())
    return tensor if device == _CPU else tensor.to(device)


def _is_boolean(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_boolean, value))
    return isinstance(value, bool) or getattr(getattr(value, "dtype", None), "kind", None) == "b"
