"""The tensors among a Layer's bounds and limits, and which flat limits they give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.layer.inputs import tensors_in
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.modeling.coercion import as_array, fill
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.layout import Layout
from nlpbridge.nlp import Bounds, Mask, Vector

CONSTANT = -1.0


def limit_tensors(definition: Definition, arguments: SolveArguments) -> list[Tensor]:
    """Each floating tensor among the problem's bounds and limits, and among those that replace them, once."""
    found = tensors_in([_given(definition), arguments.lower, arguments.upper, arguments.limits])
    return list({id(tensor): tensor for tensor in found if tensor.is_floating_point()}.values())


def _given(definition: Definition) -> tuple[Any, Any, dict[str, tuple[Any, Any]]]:
    given = definition.given_bounds
    if given is None:
        return None, None, {}
    limits = {
        name: (each.lower, each.upper) if each.equals is None else (each.equals, each.equals)
        for name, each in given.constraints.items()
    }
    return given.lower, given.upper, limits


class LearntLimits:
    """Some of those tensors, whose entries lie end to end in one vector.

    `_sources` has a row for the lower limits and one for the upper. Each entry is a place in that vector, or negative.
    They are found by spreading the places over the limits, just as the values are.
    """

    def __init__(
        self, tensors: Sequence[Tensor], definition: Definition, rows: Layout, arguments: SolveArguments
    ) -> None:
        self._variables, self._rows, self._places, self.size = definition.variables, rows, {}, 0
        for tensor in tensors:
            self._places[id(tensor)] = np.arange(self.size, self.size + tensor.numel(), 1.0).reshape(tensor.shape)
            self.size += tensor.numel()
        *bounds, limits = _given(definition)
        limits |= arguments.limits or {}
        sides = [
            np.append(self._of_bounds(bounds[side], replaced), self._of_rows(limits, side))
            for side, replaced in enumerate([arguments.lower, arguments.upper])
        ]
        self._sources: Longs = np.array(sides).astype(np.int64)

    def _of_bounds(self, *layers: Any) -> Vector:
        sources = np.full(self._variables.layout.size, CONSTANT)
        for bounds in (bounds for bounds in layers if bounds is not None):
            named = {name: self._as_places(value) for name, value in self._variables.named(bounds)}
            sources = self._variables.spread(named, "a bound", CONSTANT, sources)
        return sources

    def _of_rows(self, limits: Mapping[str, tuple[Any, Any]], side: int) -> Vector:
        sources = np.full(self._rows.size, CONSTANT)
        for name, pair in limits.items():
            fill(self._rows.by_name[name].view(sources), self._as_places(pair[side]), "a limit")
        return sources

    def _as_places(self, value: Any) -> Floats:
        if id(value) in self._places:
            return self._places[id(value)]
        if isinstance(value, list | tuple) and next(tensors_in(value), None) is not None:
            return np.array([self._as_places(item) for item in value])
        return np.full(as_array(value, "a limit", CONSTANT).shape, CONSTANT)

    def arguments(self, others: Bounds, values: Vector) -> dict[str, Any]:
        """`solve`'s arguments for the limits that have these values, and are otherwise as in `others`."""
        lower, upper = np.where(self._sources < 0, [others.lower, others.upper], values[self._sources])
        layout, n = self._variables.layout, self._variables.layout.size
        limits = {block.name: (block.view(lower[n:]), block.view(upper[n:])) for block in self._rows}
        return {"lower": layout.unpack(lower[:n]), "upper": layout.unpack(upper[:n]), "limits": limits}

    def gradient(self, slopes: Vector, is_upper: Mask) -> Vector:
        """In the vector, from those in the limit that holds each variable and row. Others have a slope of zero."""
        sources = np.where(is_upper, self._sources[1], self._sources[0])
        return np.bincount(sources[sources >= 0], slopes[sources >= 0], self.size)
