"""`fixed_point`: running a loop until it settles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.errors import ModelError
from nlpbridge.loops.implicit import SharedContext, attach
from nlpbridge.loops.inverse import DENSE_LIMIT, ConvergenceError, Inverse, max_abs
from nlpbridge.loops.settling import Settling
from nlpbridge.pytorch.autograd_products import vjp
from nlpbridge.pytorch.masked_arrays import require_unmasked

# A fixed point this small is inverted as a matrix at once; iterating would take about as many passes.
TYPICAL_PASSES = 32


def fixed_point(step: Callable[..., Any], start: Any, *args: Any, tol: float = 1e-10, max_iter: int = 1000) -> Any:
    """The `z` with `z = step(z, *args)`, found by repeating `step` from `start`: a tensor, or a tuple of tensors.

    The result is twice differentiable in `args` and in any tensor or module that `step` closes over, and
    its memory does not depend on the number of iterations. Inside a `Problem`, pass what depends on the
    variables as tensors in `args`, which keeps the function on the compiled engine.

    The loop ends when no entry moves by more than `tol` times its own size, or than its own rounding allows.
    If that takes more than `max_iter` steps it raises `ModelError`, or makes a solver back off.
    """
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}")
    if not isinstance(tol, Real) or not 0 <= float(tol) < math.inf:
        raise ValueError(f"tol must be a finite number that is not negative, not {tol!r}")
    if not isinstance(max_iter, Integral) or int(max_iter) < 1:
        raise ValueError(f"max_iter must be a positive integer, not {max_iter!r}")
    is_tuple = isinstance(start, tuple | list) and any(isinstance(part, Tensor) for part in start)
    parts = [as_iterate(part) for part in (start if is_tuple else [start])]
    loop = Loop(step, [part.shape for part in parts], is_tuple, float(tol), int(max_iter))

    is_recording = torch.is_grad_enabled()
    point = FixedPoint.apply(loop, not is_recording, pack(parts), *args)
    if is_recording:
        shared = SharedContext(Inverse(loop.tol, loop.max_iter, TYPICAL_PASSES), checks_uniqueness=True)
        point = attach(partial(loop.advance, args=args), point, shared)
    return loop.unpack(point)


def as_iterate(start: Any) -> Tensor:
    tensor = start if isinstance(start, Tensor) else _from_numbers(start)
    if tensor.is_complex():
        raise ModelError("fixed_point's start must be real; use torch.view_as_real for a complex state")
    return tensor if tensor.is_floating_point() else tensor.double()


def _from_numbers(start: Any) -> Tensor:
    require_unmasked(start, "start")
    try:
        array = np.array(start)
    except ValueError:  # ragged
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"start must be a tensor, a tuple of tensors, or numbers, not {start!r:.60}")
    return torch.tensor(array if array.dtype.kind == "c" else array.astype(np.float64))


def pack(parts: Sequence[Tensor]) -> Tensor:
    """One flat vector. It is always a copy, since `step` may later overwrite a tensor that it returned."""
    return torch.cat([part.reshape(-1) for part in parts])


@dataclass(frozen=True)
class Loop:
    """The user's step, seen as a map of flat vectors."""

    step: Callable[..., Any]
    shapes: list[torch.Size]
    is_tuple: bool
    tol: float
    max_iter: int

    def unpack(self, point: Tensor) -> Any:
        """The user's form of `point`, copied so that writing to it does no harm."""
        pieces = point.split([shape.numel() for shape in self.shapes])
        parts = tuple(piece.reshape(shape).clone() for piece, shape in zip(pieces, self.shapes, strict=True))
        return parts if self.is_tuple else parts[0]

    def advance(self, point: Tensor, args: Sequence[Any]) -> Tensor:
        result = self.step(self.unpack(point), *args)
        parts = result if self.is_tuple and isinstance(result, tuple | list) else [result]
        found = [tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__ for part in parts]
        if found != self.shapes:
            wanted = [tuple(shape) for shape in self.shapes]
            raise ModelError(f"fixed_point's step must return tensors shaped like start, {wanted}, but gave {found}")
        if not all(part.is_floating_point() for part in parts):
            raise ModelError("fixed_point's step must return real floating-point tensors")
        return pack(parts)

    def for_many_rows(self) -> SharedContext:
        """The context for a Problem, which asks for so many rows of the Jacobian that it pays to invert at once.

        A single row may depend on which fixed point was found although the whole function does not, so uniqueness is
        not checked.
        """
        return SharedContext(Inverse(self.tol, self.max_iter, expected_passes=DENSE_LIMIT), checks_uniqueness=False)

    def settle(self, point: Tensor, args: Sequence[Any]) -> Tensor:
        settling = Settling(lambda at: self.advance(at, args), point, self.tol)
        for count in range(1, self.max_iter + 1):
            point, previous = self.advance(point, args), point
            if not math.isfinite(max_abs(point)):
                raise ConvergenceError(f"fixed_point did not converge: step {count} gave a NaN or an infinity")
            if settling.has_settled(previous, point, is_last=count == self.max_iter):
                return point
        raise ConvergenceError(
            f"fixed_point did not converge in {self.max_iter} iterations: the last step moved by "
            f"{max_abs(point - previous):.2g}, and tol is {self.tol:g}. Raise max_iter or tol, or damp the step."
        )


class FixedPoint(torch.autograd.Function):
    """The whole loop as one operation of its tensor arguments.

    Where autograd is recording, `fixed_point` attaches the derivatives itself, so as to reach closures too. A
    `Problem` also differentiates through `no_grad`, and then this backward pass serves.
    """

    @staticmethod
    def forward(ctx: Any, loop: Loop, is_differentiable: bool, start: Tensor, *args: Any) -> Tensor:
        point = loop.settle(start, args)
        # A node has next functions only if it is being recorded.
        if not is_differentiable or not ctx.next_functions:
            ctx.mark_non_differentiable(point)
            return point
        with torch.enable_grad():
            # Differentiate by fresh views. If one argument was computed from another, that path would count twice.
            views = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in args]
            step = partial(loop.advance, args=views)
            # `step` must run now, under the caller's torch modes. A Problem's passes all keep the graph.
            ctx.point = attach(step, point.detach(), loop.for_many_rows())
        ctx.inputs = [view for view, wanted in zip(views, ctx.needs_input_grad[3:], strict=True) if wanted]
        return point

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        gradients = iter(vjp([ctx.point], ctx.inputs, [weight], torch.is_grad_enabled()) if ctx.inputs else [])
        return None, None, None, *(next(gradients) if wanted else None for wanted in ctx.needs_input_grad[3:])
