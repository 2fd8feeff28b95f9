"""In plain PyTorch, the tensors that a rate closes over: how jumps.py moves them, and how they get no derivative.

A comparison leaves no trace in autograd's graph, so only a mode can tell that a tensor decides where the rate jumps.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nlpbridge.loops.ode.failures import moving_jump
from nlpbridge.loops.ode.integrator.jumps import ABSOLUTE_NUDGE, NEAR_ZERO
from nlpbridge.loops.ode.integrator.workspace import ROUNDING
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.torch_internals import names

_READING = names("__bool__ __int__ __index__ __float__ item tolist numpy __array__ equal allclose is_nonzero")


class Nudging(TorchFunctionMode):
    """For one call, moves each tensor from outside that needs a gradient, and adds it to `found`, by its id."""

    def __init__(self, share: float, scale: float, found: dict[int, Tensor]) -> None:
        super().__init__()
        self._share, self._scale, self._found = share, scale, found
        self._stand_ins: dict[int, Tensor] = {}  # what the call itself has made stands for itself
        self.reads_numbers = False  # so another call may take another branch, and use other tensors
        self.epsilon = 0.0  # of the narrowest dtype that something with a gradient has been cast to

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reads_numbers |= getattr(func, "__name__", "") in _READING
        result = func(*self._moved(args), **{key: self._moved(value) for key, value in (kwargs or {}).items()})
        self._stand_ins.update((id(tensor), tensor) for tensor in tensors_in([result]))
        if isinstance(result, Tensor) and result.requires_grad and result.is_floating_point():
            size = result.element_size()
            if any(given.requires_grad and given.element_size() > size for given in tensors_in(args)):
                self.epsilon = max(self.epsilon, torch.finfo(result.dtype).eps)
        return result

    def _moved(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._moved, value))
        if not isinstance(value, Tensor) or not value.requires_grad:
            return value
        if id(value) not in self._stand_ins:
            self._found[id(value)] = value.view_as(value)  # of whatever another mode puts in its place
            first, size = 1009 * list(self._found).index(id(value)), value.detach().abs()
            waves = torch.arange(first + 1, first + 1 + value.numel(), device=value.device).sin().view(value.shape)
            rounding = ROUNDING * torch.finfo(value.dtype).eps
            absolute = self._scale * rounding**ABSOLUTE_NUDGE * (size < rounding**NEAR_ZERO).to(size)
            self._stand_ins[id(value)] = value + 0.5 * (waves + waves.sign()).to(size) * (self._share * size + absolute)
        return self._stand_ins[id(value)]


class WithoutDerivative(torch.autograd.Function):
    """The states of a path that meets a moving jump at `time`. A backward pass towards any of `sources` raises."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, time: float, *sources: Tensor) -> Tensor:
        ctx.time = time
        return states.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> None:
        raise moving_jump(ctx.time)
