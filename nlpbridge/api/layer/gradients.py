"""The gradients of one backward pass of a Layer, as they add up over its items."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.api.layer.inputs import LIMITS, PARAMS, Slot
from nlpbridge.api.layer.items import Starts
from nlpbridge.errors import ModelError
from nlpbridge.jit.subset import Longs
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.sensitivity.param_gradients import closure_gradients, limit_slopes, param_gradients
from nlpbridge.solvers.strategy.batch.items import joined


class Adjoint(NamedTuple):
    """An item's solution, and [v, w] from K [v, w] = [upstream, 0]. Each vector has the variables and then the rows."""

    solution: Solution
    values: Vector
    forces: Vector
    is_held: Mask
    upstream: Vector
    vector: Vector


class Gradients:
    """For the `wanted` inputs, by position. Those beyond the slots are `by_autograd`.

    `sums` has the wanted params' gradients end to end: each item's own for a batched param, and their sum for all.
    """

    def __init__(
        self,
        slots: Sequence[Slot],
        is_batched: Sequence[bool],
        by_autograd: Sequence[Tensor],
        starts: Starts,
        wanted: Mapping[int, torch.Size],
        total: int,
    ) -> None:
        self._slots, self._is_batched, self._starts, self._wanted = slots, is_batched, starts, wanted
        self._sizes = [torch.Size(slot.shape).numel() for slot in slots]
        self.params = [k for k in wanted if k < len(slots) and slots[k].role == PARAMS]
        self.sums = joined(
            [np.zeros((total, self._sizes[k]) if is_batched[k] else self._sizes[k]) for k in self.params]
        )
        self._rows = self.sums.values.reshape(total, self.sums.varying)
        self._limits = {k: np.zeros(self._sizes[k]) for k in wanted if k < len(slots) and slots[k].role == LIMITS}
        self._closures = {k: by_autograd[k - len(slots)] for k in wanted if k >= len(slots)}
        self._closure_sums = {k: torch.zeros_like(tensor) for k, tensor in self._closures.items()}

    @property
    def has_only_params(self) -> bool:
        return not (self._limits or self._closures)

    def places(self) -> Longs:
        """Where the wanted params' entries lie among those of all the params."""
        return np.flatnonzero(np.repeat([k in self.params for k in range(len(self._sizes))], self._sizes))

    def add(self, item: int, adjoint: Adjoint, has_params: bool) -> None:
        """All of an item's gradients, or none if this raises. `has_params` says that those are in `sums` already."""
        solution, n = adjoint.solution, adjoint.upstream.size
        point = adjoint.values[:n].copy(), adjoint.forces[n:].copy()
        product = (*point, -adjoint.vector[:n], -adjoint.vector[n:])
        params = param_gradients(solution, self.params, *product) if self.params and not has_params else []
        for k, part in zip(self.params, params, strict=False):
            if not part.isfinite().all() and all_finite(adjoint.upstream):
                raise ModelError(f"The solution's derivative in params[{self._slots[k].name!r}] is not finite.")
        closures = closure_gradients(solution, list(self._closures.values()), *product) if self._closures else []
        for k, part in zip(self._closures, closures, strict=True):
            self._closure_sums[k] += part
        with np.errstate(all="ignore"):
            for total in self._limits.values():
                total += self._of_limits(adjoint, point)
            if params:
                flat = np.concatenate([part.numpy(force=True).ravel() for part in params])
                self._rows[item] = flat[self.sums.places]
                self.sums.common[:] += flat

    def _of_limits(self, adjoint: Adjoint, point: tuple[Vector, Vector]) -> Vector:
        solution, values = adjoint.solution, adjoint.values
        slopes = np.where(adjoint.is_held, limit_slopes(solution, *point, adjoint.upstream, adjoint.vector), 0.0)
        lower, upper = solution.bounds.lower, solution.bounds.upper
        is_upper = np.where(lower == upper, adjoint.forces > 0, upper - values < values - lower)
        own: Any = slice(None)
        if solution.lifting is not None:
            own = np.append(np.arange(solution.lifting.layout.n), point[0].size + np.arange(solution.lifting.layout.m))
        return self._starts.limits(solution.require_capture()).gradient(slopes[own], is_upper[own])

    def of(self, items: Longs) -> dict[int, Tensor]:
        """The result, once these items have been added. Under `vmap`, an input that seemed shared may be batched."""
        parts, in_all, in_row = dict(self._limits), 0, 0
        for k in self.params:
            size = self._sizes[k]
            if self._is_batched[k]:
                own = self._rows[items, in_row : in_row + size]
                parts[k] = own if len(self._wanted[k]) > len(self._slots[k].shape) else own.sum(0)
                in_row += size
            else:
                parts[k] = self.sums.common[in_all : in_all + size]
            in_all += size
        return {k: torch.from_numpy(part.reshape(self._wanted[k])) for k, part in parts.items()} | self._closure_sums
