"""A `fixed_point` whose step falls into independent blocks, as on a batch, recorded so that it keeps their sparsity.

The loop becomes an operation without derivatives, which gives the fixed point and G = (I - J)⁻¹ for each block. The two
Newton updates of loops/implicit.py are then recorded like any other code. They leave the value as it is, and the
compiler finds exact first and second derivatives, and their patterns, in them.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.blocks import independent_blocks
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.functions.autograd import AutogradMode, run_with_autograd
from nlpbridge.functions.custom import CustomCall
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.implicit import attach
from nlpbridge.loops.inverse import ConvergenceError, group_inverse
from nlpbridge.pytorch.autograd_products import Linearization

logger = logging.getLogger(__name__)

# Inverting larger blocks at every point would cost far more than the loop does.
LARGEST_BLOCK = 128
# Up to this size, a block's product is written entry by entry, which keeps it native for any number of blocks.
SMALL_BLOCK = 8

# Records a function in a graph of its own. It gives None unless the recording holds for all arguments.
Record = Callable[[Function, Sequence[Tensor], Sequence[Tensor]], Node | None]


class LoopCall(CustomCall):
    """A call of FixedPoint as one opaque operation. Its steps are differentiated as the eager engine would."""

    _latest: tuple[list[Tensor], Tensor] | None = None  # so that one loop serves a value and its derivatives

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        latest, given = self._latest, [tensor.detach().clone() for tensor in tensors]
        if latest is None or not all(map(torch.equal, latest[0], given)):
            latest = self._latest = given, super().__call__(given)[0].detach()
        point = latest[1].clone()
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return (point,)

        def attached(copies: Sequence[Tensor], _: Sequence[Tensor]) -> Tensor:
            return attach(lambda z: _step(self, [z], copies), point, self._args[0].for_many_rows())

        mode = AutogradMode(Needs(self._name, function_mode=True), tensors, {})
        return (run_with_autograd(mode, attached, tensors, []),)


class BlockedLoop:
    """A call of FixedPoint. Each of `groups` lists the entries of the blocks of one size, as (blocks, size)."""

    def __init__(self, name: str, call: CustomCall, groups: list[Tensor]) -> None:
        self._name, self._call, self._groups = name, call, groups
        self._order = torch.cat([group.reshape(-1) for group in groups]).argsort()

    @classmethod
    def of(cls, name: str, call: CustomCall, operands: list[Tensor], point: Tensor, record: Record) -> Any:
        """The loop that ended at `point`, and its `constants` there; None if it is to be one opaque operation."""
        stepped = record(partial(_step, call), [point], operands) if len(point) > 1 else None
        if stepped is None:
            return None
        blocks = independent_blocks(stepped)
        sizes = np.bincount(blocks)
        logger.debug("fixed_point's step has %d independent blocks, of up to %d entries", len(sizes), sizes.max())
        if len(sizes) == 1 or sizes.max() > LARGEST_BLOCK:
            return None
        order = np.argsort(blocks, kind="stable")
        groups = [order[sizes[blocks[order]] == size].reshape(-1, size) for size in np.unique(sizes)]
        loop = cls(name, call, [torch.from_numpy(group).to(point.device) for group in groups])
        try:
            return loop, loop._constants_at(point, operands)
        except ConvergenceError:
            return None

    def constants(self, *operands: Tensor) -> Tensor:
        """The fixed point, its step and each group's G, as one vector, from the operands of `CustomCall.result`."""
        point = self._call.result(0, self._order.shape, *operands)
        if point.isnan().any():
            raise ConvergenceError("A condition that comes before fixed_point does not hold.")
        return self._constants_at(point, operands)

    def _constants_at(self, point: Tensor, operands: Sequence[Tensor]) -> Tensor:
        leaf = point.detach().requires_grad_()
        mode = AutogradMode(Needs(self._name, function_mode=True), [leaf], {})
        mode.take_fast_path()
        stepped = run_with_autograd(mode, partial(_step, self._call), [leaf], operands)
        # One backward pass gives the same row of every block.
        seeds = point.new_zeros(self._groups[-1].shape[1], len(point))
        for group in self._groups:
            seeds[torch.arange(group.shape[1], device=point.device), group] = 1.0
        rows = Linearization(stepped, [leaf]).batched_vjp(seeds)
        inverses = [group_inverse(rows[: group.shape[1], group].transpose(0, 1))[0] for group in self._groups]
        return torch.cat([part.detach().reshape(-1) for part in (point, stepped, *inverses)])

    def updated(self, constants: Tensor, operands: Sequence[Tensor]) -> Tensor:
        """The fixed point, in operations that have its derivatives."""
        size = len(self._order)
        point, stepped, *inverses = constants.split([size, size, *(g.numel() * g.shape[1] for g in self._groups)])

        def solved(residual: Tensor) -> Tensor:
            pairs = zip(inverses, self._groups, strict=True)
            parts = [_product(inverse.view(*group.shape, -1), residual[group]) for inverse, group in pairs]
            return torch.cat(parts)[self._order]

        first = point + solved(_step(self._call, [point], operands) - stepped)
        return first + solved((_step(self._call, [first], operands) - stepped) - (first - point))


def _step(call: CustomCall, point: Sequence[Tensor], operands: Sequence[Tensor]) -> Tensor:
    loop, _, _, *args = call.arguments(operands)
    return loop.advance(point[0], args)


def _product(matrices: Tensor, vectors: Tensor) -> Tensor:
    if vectors.shape[1] <= SMALL_BLOCK:
        return (matrices * vectors[:, None]).sum(2).reshape(-1)
    return (matrices @ vectors[:, :, None]).reshape(-1)
