"""Strong zeros for autograd: keeps the NaN of an entry that nothing uses out of the derivatives.

In `where(x > 0, x.sqrt(), 0)` at x = -1, the root's adjoint is 0 and its slope is NaN, and autograd multiplies them.
Here each operation's operands pass through a *gate*. One backward pass finds the entries of its result that no
output uses, and from then on the gates stop any NaN or infinity that flows back from those.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.autograd_products import irregular_like
from nlpbridge.pytorch.constant_entries import POWERS, PRODUCTS, QUOTIENTS, ConstantEntries
from nlpbridge.pytorch.torch_internals import names

_SELECTIONS = names(
    "where masked_fill masked_fill_ nan_to_num clamp clip clamp_min clamp_max maximum minimum fmax fmin relu "
    "__setitem__ masked_select nansum nanmean"
)
_POINTWISE = (
    PRODUCTS | QUOTIENTS | POWERS | names("__rsub__ square arcsin arccos arctan arctan2 arccosh arctanh softplus")
)


def _is_pointwise(name: str) -> bool:
    operation = getattr(torch.ops.aten, name, None) if not name.startswith("_") else None
    overloads = [getattr(operation, overload) for overload in operation.overloads()] if operation else []
    return name in _POINTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads)


class _Gate:
    """The hooks around one operation. It must hold no tensor of the graph: the graph holds it, so both would leak."""

    def __init__(self, gating: Gating, is_pointwise: bool, selects: bool) -> None:
        self._gating, self._is_pointwise, self._selects = gating, is_pointwise, selects
        self._unused: Tensor | None = None

    def watch(self, adjoint: Tensor | None) -> None:
        if self._gating.is_settling and self._unused is None and adjoint is not None:
            self._unused = adjoint == 0 if self._is_pointwise else (adjoint == 0).all()

    def filter(self, adjoint: Tensor | None) -> Tensor | None:
        if self._unused is None or adjoint is None:
            return None
        if self._gating.is_settling and self._is_pointwise and not self._selects:
            # An operand is used wherever the result is, even if the slope happens to be zero at this point.
            return (2 + irregular_like(adjoint)).masked_fill(self._unused, 0.0)
        return torch.where(self._unused & ~adjoint.isfinite(), 0.0, adjoint)


class Gating(TorchFunctionMode):
    """Run the forward pass under this mode, and then call `settle`."""

    def __init__(self) -> None:
        super().__init__()
        self.ignores_entries = False  # whether it met a selection, or entries that are constant
        self.is_settling = False
        self._constants = ConstantEntries()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        result = func(*args, **kwargs)
        by_mask = name == "__getitem__" and isinstance(args[1], Tensor) and args[1].dtype is torch.bool
        self.ignores_entries |= by_mask or name in _SELECTIONS
        if args and isinstance(args[0], Tensor) and (result is args[0] or name == "__setitem__"):
            self._constants.forget(args[0])
        if not isinstance(result, Tensor) or result.grad_fn is None or torch_internals.under_func_transform():
            return result
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if kwargs.get("inplace") or any(torch_internals.is_alias(result, x) for x in tensors):
            return result
        is_pointwise = _is_pointwise(name) and all(_broadcasts(x, result) for x in tensors)
        gate, operands = _Gate(self, is_pointwise, name in _SELECTIONS), list(args)
        for k, arg in enumerate(args):
            if isinstance(arg, Tensor) and arg.requires_grad and arg.layout is torch.strided:
                operands[k] = (arg.expand(result.shape) if is_pointwise else arg).clone()
                operands[k].register_hook(gate.filter)
        result = func(*operands, **kwargs)
        result.register_hook(gate.watch)
        is_plain = all(x.layout is torch.strided and not x.is_complex() for x in (result, *tensors))
        if not (is_pointwise and is_plain) or any(isinstance(value, Tensor) for value in kwargs.values()):
            return result
        held = self._constants.held(name, args, result)
        self.ignores_entries |= held is not result
        return held

    def settle(self, output: Tensor, inputs: Sequence[Tensor]) -> None:
        """Find the unused entries."""
        if output.requires_grad:
            self.is_settling = True
            torch.autograd.grad(output, inputs, 2 + irregular_like(output), retain_graph=True, allow_unused=True)
            self.is_settling = False


def _broadcasts(operand: Tensor, result: Tensor) -> bool:
    lengths = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.ndim <= result.ndim and all(own in (1, length) for own, length in lengths)
