"""A Layer's passes as operations that autograd and torch.func understand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from nlpbridge.api.layer.inputs import Slot
from nlpbridge.errors import ModelError

if TYPE_CHECKING:
    from nlpbridge.api.layer.passes import Passes


@dataclass
class LayerCall:
    """`solve` gets the number of items and the inputs, as plain tensors. Any beyond the slots are not read."""

    slots: Sequence[Slot]
    solve: Callable[[int, Sequence[Tensor]], Passes] | None
    mapped: list[int] = field(default_factory=list)  # the sizes of the dimensions that `vmap` has added in front
    passes: Passes = field(init=False)


class Solutions(torch.autograd.Function):
    """A row of variables for each item, and the item's number among all that were solved together."""

    @staticmethod
    def forward(call: LayerCall, total: int, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        assert call.solve is not None
        call.passes, call.solve = call.solve(total, tensors), None  # so that the graph does not keep the Layer
        return torch.from_numpy(call.passes.x), torch.arange(total, device="cpu")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.call, _, *tensors = inputs
        ctx.forms = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        wanted = {k: ctx.forms[k] for k, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted}
        gradients = iter(_Backward.apply(_Wanted(ctx.call.passes, wanted), upstream, *ctx.saved_tensors))
        return None, None, *(next(gradients) if k in wanted else None for k in range(len(ctx.forms)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise ModelError("A Layer has first derivatives only, in reverse mode. Use grad or jacrev.")

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], call: LayerCall, total: int, *tensors: Tensor) -> tuple[Any, Any]:
        """The mapped dimension joins the batch."""
        size, joined = info.batch_size, list(tensors)
        for k, (slot, tensor, dim) in enumerate(zip(call.slots, tensors, dims[2:], strict=False)):
            if dim is not None or slot.is_batched(tensor):
                front = tensor[None] if dim is None else tensor.movedim(dim, 0)
                front = front if front.ndim == len(slot.shape) + 2 else front[:, None]
                joined[k] = front.expand(size, total, *slot.shape).reshape(size * total, *slot.shape)
        call.mapped.insert(0, size)
        outputs = Solutions.apply(call, size * total, *joined)
        return tuple(output.unflatten(0, (size, total)) for output in outputs), (0, 0)


@dataclass
class _Wanted:
    passes: Passes
    wanted: dict[int, tuple[torch.Size, torch.dtype, torch.device]]


class _Backward(torch.autograd.Function):
    """It takes the solutions, which depend on every input. So differentiating it raises, and never gives zero."""

    @staticmethod
    def forward(request: _Wanted, upstream: Tensor, x: Tensor, items: Tensor) -> tuple[Tensor, ...]:
        shapes = {k: shape for k, (shape, _, _) in request.wanted.items()}
        gradients = request.passes.backward(upstream.numpy(force=True), items.numpy(), shapes)
        return tuple(gradients[k].to(device, dtype) for k, (_, dtype, device) in request.wanted.items())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        raise ModelError("A Layer has first derivatives only; its gradient cannot be differentiated again.")

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], request: _Wanted, *tensors: Tensor) -> tuple[Any, Any]:
        """One pass for each index, since a shared input needs a gradient for each."""
        pairs = list(zip(tensors, dims[1:], strict=True))
        each = [
            _Backward.apply(request, *(tensor if dim is None else tensor.select(dim, k) for tensor, dim in pairs))
            for k in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*each, strict=True))), (0,) * len(request.wanted)
