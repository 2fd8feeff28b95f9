"""Convolutions with a cheaper second backward pass.

torch's own computes every mixed derivative, wanted or not, and by a slow route: half the time of a curvature product.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

logger = logging.getLogger(__name__)


class Geometry(NamedTuple):
    """What a convolution takes after its tensors."""

    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    def convolve(self, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(x, kernel, bias, *self)

    def vjp(self, weight: Tensor, x: Tensor, kernel: Tensor, wanted: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
        """The wanted gradients, of those for the input, the kernel and the bias."""
        return torch.ops.aten.convolution_backward(weight, x, kernel, [len(kernel)], *self, wanted)


class LeanConvolutions(TorchFunctionMode):
    """While active, batched convolutions become `Convolution`.

    Without `mixed`, a later backward pass can be differentiated only in its incoming gradient, which is all that a jvp
    needs. A Hessian also needs the mixed derivatives, in the input and the kernel.
    """

    def __init__(self, mixed: bool) -> None:
        super().__init__()
        self.mixed = mixed
        self.is_active = True

    def __exit__(self, *details: Any) -> None:
        self.is_active = False
        super().__exit__(*details)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Seven positional arguments are how nn.Conv1d, Conv2d and Conv3d call it.
        if func in (torch.conv1d, torch.conv2d, torch.conv3d) and len(args) == 7:
            x, kernel, bias, *sizes, groups = args
            is_plain = x.ndim == kernel.ndim and all(isinstance(size, tuple) for size in sizes)
            if is_plain and not torch.is_autocast_enabled(x.device.type):
                stride, padding, dilation = map(list, sizes)
                geometry = Geometry(stride, padding, dilation, False, [0] * len(stride), groups)
                try:
                    return Convolution.apply(x, kernel, bias, geometry, self)
                except RuntimeError as error:  # inside a torch.func transform, or a mistake that torch reports below
                    logger.debug("a convolution keeps torch's slower second backward pass: %s", str(error))
        return func(*args, **(kwargs or {}))


class Convolution(torch.autograd.Function):
    """A convolution whose backward pass is `ConvolutionGradient`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, geometry: Geometry, mode: LeanConvolutions
    ) -> Tensor:
        ctx.save_for_backward(x, kernel)
        ctx.geometry, ctx.mode = geometry, mode
        return geometry.convolve(x, kernel, bias)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        x, kernel = ctx.saved_tensors
        # A backward pass inside the model's forward pass is part of the model, and needs all its derivatives.
        if not ctx.mode.mixed and not ctx.mode.is_active:
            x, kernel = x.detach(), kernel.detach()
        return *ConvolutionGradient.apply(weight, x, kernel, ctx.geometry, ctx.needs_input_grad[:3]), None, None


class ConvolutionGradient(torch.autograd.Function):
    """A convolution's gradients. They are bilinear, so their derivatives are convolutions and gradients again."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, x: Tensor, kernel: Tensor, geometry: Geometry, wanted: tuple[bool, ...]
    ) -> tuple[Tensor | None, ...]:
        ctx.save_for_backward(weight, x, kernel)
        ctx.geometry = geometry
        gradients = geometry.vjp(weight, x, kernel, wanted)
        return tuple(part if is_wanted else None for part, is_wanted in zip(gradients, wanted, strict=True))

    @staticmethod
    def backward(
        ctx: Any, along_x: Tensor | None, along_kernel: Tensor | None, along_bias: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        weight, x, kernel = ctx.saved_tensors
        wanted = (ctx.needs_input_grad[1] and along_kernel is not None, ctx.needs_input_grad[2] and along_x is not None)
        if along_kernel is None:
            along_kernel = torch.zeros_like(kernel)
        for_weight = ctx.geometry.convolve(x, along_kernel, along_bias)
        if along_x is not None:
            for_weight = for_weight + ctx.geometry.convolve(along_x, kernel, None)
        for_x = for_kernel = None
        if any(wanted):
            for_x, for_kernel, _ = ctx.geometry.vjp(
                weight, x if along_x is None else along_x, along_kernel, (*wanted, False)
            )
        return for_weight, for_x if wanted[0] else None, for_kernel if wanted[1] else None, None, None
