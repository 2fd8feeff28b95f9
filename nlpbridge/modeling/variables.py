"""The variables: their start and bounds, from the user's structure to flat vectors."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import as_array, as_scale, fill, unknown_name
from nlpbridge.modeling.layout import Layout
from nlpbridge.modeling.module_substitution import named_tensors
from nlpbridge.modeling.pytree import PyTree, entries, join, label
from nlpbridge.nlp import Vector
from nlpbridge.pytorch.arguments import new_positions


def _is_trainable(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


class Variables:
    """The structure of `x0`, and its place in the flat vector."""

    def __init__(self, x0: Any) -> None:
        if inspect.isgenerator(x0):
            raise ModelError("x0 is a generator. To optimise a module's parameters, pass the module itself.")
        self.structure, leaves = PyTree.of(x0, "x0", _is_trainable)
        device = _common_device(leaves)
        arrays = {name: as_array(value, label("x0", name)) for name, value in leaves.items()}
        self.layout = Layout({name or "x": array.shape for name, array in arrays.items()}, self.structure.tree, device)
        if self.layout.size == 0:
            frozen = " Only parameters with requires_grad=True are variables." if self.structure.modules else ""
            raise ModelError(f"x0 holds no variables.{frozen}")
        self.start: Vector = np.concatenate([array.reshape(-1) for array in arrays.values()])
        self.require_finite(self.start, "x0")

    def build(self, leaves: Sequence[Tensor]) -> Any:
        """What the user's functions receive."""
        # Code picks out a module's trainable weights by this flag, so it must hold in runs without gradients too.
        weights = self.structure.weight_positions
        for position in new_positions(leaves, "flags") if weights else ():
            if position in weights and not leaves[position].requires_grad:
                leaves[position].requires_grad_()
        return self.structure.build(leaves)

    def require_finite(self, flat: Vector, argument: str) -> None:
        """Refuse a point with a NaN or an infinity in it."""
        finite = np.isfinite(flat)
        if not finite.all():
            position = int(finite.argmin())
            value = "NaN" if np.isnan(flat[position]) else "infinite"
            raise ModelError(f"{argument} must be finite, but {self.layout.entry(position)} is {value}.")

    def pack(self, value: Any, argument: str, base: Vector | None = None) -> Vector:
        """`value` as a fresh flat vector. Variables that it leaves out come from `base`."""
        if (whole := self.layout.packed(value)) is not None:
            return whole
        flat = np.empty(self.layout.size) if base is None else base.copy()
        missing = set(range(len(self.layout.blocks)))
        for name, item in self.named(value):
            position = self.position(name, argument)
            block, array = self.layout.blocks[position], as_array(item, label(argument, name))
            if array.shape != block.shape:
                raise ModelError(f"{label(argument, name)} has shape {array.shape}, but must have {block.shape}.")
            block.view(flat)[...] = array
            missing.discard(position)
        if missing and base is None:
            raise ModelError(f"{argument} lacks the variable {self.layout.blocks[min(missing)].name!r}.")
        return flat

    def named(self, value: Any) -> Iterator[tuple[str, Any]]:
        """What lies in nested dicts and modules, by dotted name."""
        for name, item in entries(value):
            if not isinstance(item, nn.Module):
                yield name, item
                continue
            for key, tensor in named_tensors(item).items():
                if join(name, key) in self.structure.positions or name not in self.structure.modules:
                    yield join(name, key), tensor

    def position(self, name: str, argument: str) -> int:
        if name in self.structure.positions:
            return self.structure.positions[name]
        if isinstance(self.layout.tree, int):
            raise ModelError(f"{argument} names {name!r}, but the variable is a single tensor. Give its value alone.")
        if self._inside(name):
            example = next(known for known in self.structure.positions if not name or known.startswith(f"{name}."))
            raise ModelError(
                f"{label(argument, name)} must be a dict by name, as for {example!r}. "
                "problem.unpack turns a flat vector into one."
            )
        for path, module in self.structure.modules.items():
            if any(join(path, key) == name for key in named_tensors(module)):
                raise ModelError(f"{argument} names {name!r}, which is frozen or a buffer, and so not a variable.")
        raise unknown_name(argument, name, self.structure.positions, "variable")

    def _inside(self, prefix: str) -> set[int]:
        """The leaves under a dict, a module or one of its layers."""
        named = self.structure.positions.items()
        return {position for name, position in named if not prefix or name.startswith(f"{prefix}.")}

    def bounds(self, lower: Any, upper: Any, base: tuple[Vector, Vector] | None = None) -> tuple[Vector, Vector]:
        """Checked flat bounds. What `lower` and `upper` leave out comes from `base`, or is unbounded."""
        lb, ub = base or (np.full(self.layout.size, -np.inf), np.full(self.layout.size, np.inf))
        if lower is None and upper is None:
            return lb, ub
        lb, ub = self.spread(lower, "lower", -np.inf, lb), self.spread(upper, "upper", np.inf, ub)
        self.layout.require_ordered(lb, ub, "the variable")
        return lb, ub

    def scales(self, scale: Any) -> Vector | None:
        """Checked flat scales, zero where `scale` leaves a variable out."""
        if scale is None:
            return None
        for name, item in self.named(scale):
            as_scale(item, label("scale", name))
        return self.spread(scale, "scale", 0.0, np.zeros(self.layout.size))

    def spread(self, value: Any, argument: str, unbounded: float, base: Vector) -> Vector:
        """`value`, in any of the forms of a bound, broadcast over `base`."""
        if value is None:
            return base
        flat = base.copy()
        positions = self.structure.positions
        # The more specific name is applied later, so that it wins.
        for name, item in sorted(self.named(value), key=lambda pair: (pair[0] in positions, pair[0].count("."))):
            covered = {positions[name]} if name in positions else self._inside(name) or {self.position(name, argument)}
            array = as_array(item, label(argument, name), none=unbounded)
            for position in covered:
                block = self.layout.blocks[position]
                what = label(argument, name) if name in positions else f"{label(argument, name)} for {block.name!r}"
                fill(block.view(flat), array, what)
        return flat


def _common_device(leaves: Mapping[str, Any]) -> torch.device:
    places: dict[torch.device, str] = {}
    for name, value in leaves.items():
        for item in value[:1] if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Tensor):
                places.setdefault(item.device, name)
    if len(places) > 1:
        found = " and ".join(f"{name!r} is on {device}" for device, name in places.items())
        raise ModelError(f"x0 has variables on different devices: {found}. Move them to one with .to(device).")
    device = next(iter(places), torch.device("cpu"))
    if device.type != "cpu":
        try:
            torch.empty(1, dtype=torch.float64, device=device)
        except (TypeError, RuntimeError) as error:
            raise ModelError(
                f"x0 is on {device}, which has no float64, and the solvers need it. Move the problem with .cpu()."
            ) from error
    return device
