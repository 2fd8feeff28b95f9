"""The function mode of a capture. It handles the calls that PyTorch never dispatches to the recorder.

x.tolist()          ends the capture, or is an error
x[x.argmax()]       keeps the index a tensor, where PyTorch would make it a Python int
Sine.apply(x)       a custom Function becomes an opaque node, so that its own backward pass serves
"""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.fixed_points import BlockedLoop, LoopCall, Record
from nlpbridge.compiler.capture.recorder import Recorder
from nlpbridge.compiler.ir import algebra
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.functions import long_runs
from nlpbridge.functions.autograd import writes_outside
from nlpbridge.functions.custom import CustomCall, is_our_own, is_reentrant_checkpoint
from nlpbridge.functions.function_mode import EXPORTS, FunctionMode
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.implicit import Remainder, Update
from nlpbridge.loops.iteration import FixedPoint
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.arguments import plain_copy
from nlpbridge.pytorch.faults import NotCapturable
from nlpbridge.pytorch.precision import tensors_in

logger = logging.getLogger(__name__)

# After this many operations, or far fewer in a `while` loop, a capture stops to see whether the function ends at all.
MANY_OPERATIONS = 200_000

_READ_ONLY_EXPORTS = {"tolist", "numpy", "__array__"}
_UNSEEN_CHANGES = EXPORTS - {"tolist"} | {"__set__", "requires_grad_"}  # changes that the recorder would miss
_ABOUT_GRADIENTS = {"requires_grad", "register_hook", "retain_grad"}
_OBSERVED = EXPORTS | _UNSEEN_CHANGES | _ABOUT_GRADIENTS | {"__format__", "__repr__", "__bool__", "__getitem__", "grad"}


class UsesAutograd(BaseException):
    """The function differentiates something itself, so it must be run with gradients on."""


class RunsLong(BaseException):
    """The function may never end. A plain run tells that much sooner than a recorded one."""


class CaptureMode(FunctionMode):
    """`record_step` captures the step of a `fixed_point`."""

    differentiates = watches_forward = True

    def __init__(self, needs: Needs, recorder: Recorder, record_step: Record) -> None:
        super().__init__(needs)
        self._record_step = record_step
        self._recorder = self.dispatch_mode = recorder
        recorder.may_draw = partial(getattr, weakref.proxy(self), "is_drawing")  # a proxy, to make no cycle
        if not needs.many_operations:
            self.most_operations = min(MANY_OPERATIONS, long_runs.OPERATIONS_BETWEEN_LOOKS)

    def reached_limit(self) -> None:
        if self.needs.many_operations:
            super().reached_limit()
        if self.most_operations >= MANY_OPERATIONS or long_runs.is_in_a_while_loop():
            raise RunsLong
        self.most_operations += long_runs.OPERATIONS_BETWEEN_LOOKS

    def _varies(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        with self._recorder.unrecorded():
            return self._recorder.memory.varies(torch.func.debug_unwrap(value))

    def _is_differentiated(self, tensor: Tensor) -> bool:
        if torch_internals.under_func_transform() or not (tensor.is_floating_point() and self._varies(tensor)):
            return False
        with self._recorder.unrecorded():
            return self._recorder.memory.read(tensor).active

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in _OBSERVED or not self._recorder.is_recording:
            return func(*args, **kwargs)
        if name in ("__format__", "__repr__"):
            with self._recorder.unrecorded():
                return func(*args, **kwargs)
        if name in _ABOUT_GRADIENTS and not self.needs.autograd and self._is_differentiated(args[0]):
            # Libraries choose by this flag between code that has a derivative and code that has none.
            return True if name == "requires_grad" else func(torch.zeros((), requires_grad=True), *args[1:], **kwargs)
        if name in _UNSEEN_CHANGES and isinstance(args[0], Tensor):
            with self._recorder.unrecorded():
                self._recorder.memory.claim(torch.func.debug_unwrap(args[0]))
        if name in EXPORTS and self._varies(args[0]):
            with self._recorder.unrecorded():
                self._recorder.export(f"`{name}`", torch.func.debug_unwrap(args[0]))
                if name not in _READ_ONLY_EXPORTS:
                    raise self._recorder.fail(NotCapturable(f"calls {name} on a tensor that varies"))
        if name == "__set__" and self._varies(args[1]):
            raise self._recorder.fail(writes_outside(self.name))
        if name == "__bool__" and args[0].dtype is not torch.bool:
            return bool(args[0] != 0)
        if func is torch.autograd.grad and not self.needs.autograd and not torch_internals.under_func_transform():
            raise UsesAutograd
        if name == "__getitem__" and isinstance(args[1], Tensor | tuple):
            return self._index(args[0], args[1])
        return func(*args, **kwargs)

    def _index(self, tensor: Tensor, index: Any) -> Tensor:
        """`tensor[index]`. PyTorch would turn a 0-d index such as `x.argmax()` into a Python int; this keeps it."""
        items = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(item, Tensor) and not item.ndim and self._varies(item) for item in items):
            return tensor[index]
        if any(isinstance(item, Tensor) and item.dtype in (torch.bool, torch.uint8) for item in items):
            return tensor[index]  # a mask, which adds an axis where an index takes one away
        if (at := next((k for k, item in enumerate(items) if item is Ellipsis), None)) is not None:
            items = (*items[:at], *[slice(None)] * (tensor.ndim + 1 - len(items)), *items[at + 1 :])
        if not all(isinstance(item, int | slice) or (isinstance(item, Tensor) and not item.ndim) for item in items):
            return tensor[index]
        sliced = tensor[tuple(slice(None) if isinstance(item, Tensor) else item for item in items)]
        kept = [item if isinstance(item, Tensor) else None for item in items if not isinstance(item, int)]
        return torch.ops.aten.index(sliced, kept)

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward pass may be anything at all, so the call becomes one opaque node per result."""
        recorder, memory = self._recorder, self._recorder.memory
        if not recorder.is_recording:
            return torch_internals.apply_function(function, args, kwargs)
        if is_reentrant_checkpoint(function):
            return args[0](*args[2:])  # the wrapped function, on its own arguments
        if function in (Update, Remainder):  # they attach derivatives that a recorded fixed point has already
            return args[0] if function is Update else torch.zeros_like(args[0])
        with torch_internals.no_function_modes(), recorder.unrecorded():
            args = self.precision.widen(args)
            recorder.graph.line = faults.user_line()
            varying_at = [k for k, arg in enumerate(args) if self._varies(arg)]
            if varying_at and (self.needs.autograd or any(args[k].is_complex() for k in varying_at)):
                raise recorder.fail(
                    NotCapturable("calls an autograd.Function on complex numbers or beside autograd.grad")
                )
            operands = [memory.read(args[k]) for k in varying_at]
            copies = tuple(arg.clone() if k in varying_at else arg for k, arg in enumerate(args))
            repeat = (LoopCall if function is FixedPoint else CustomCall)(self.name, function, args, kwargs, varying_at)
            gradcheck = (
                None if is_our_own(function) else repeat.gradcheck_at([copies[k] for k in varying_at], self.needs)
            )
            self.needs.gradcheck |= gradcheck is None and bool(varying_at)
            if varying_at:
                self.needs.custom_functions = True
                logger.debug("%s: autograd will run the custom Function %s", recorder.graph.line, function.__name__)
            versions = [torch_internals.version(copies[k]) for k in varying_at]
            # Where an earlier guard fails, the user's code might never call it, so compiled code must not either.
            guards = [recorder.decisions.all_hold()] if varying_at and recorder.decisions.guards else []
        with recorder.unrecorded(sealed=True):
            result = torch_internals.apply_function(function, copies, kwargs)
        if function is FixedPoint and varying_at:
            point = self._in_blocks(repeat, [args[k] for k in varying_at], result, [*operands, *guards])
            if point is not None:
                return point
        with torch_internals.no_function_modes(), recorder.unrecorded():
            results = result if isinstance(result, tuple) else (result,)
            if versions != [torch_internals.version(copies[k]) for k in varying_at]:
                raise recorder.fail(NotCapturable("calls an autograd.Function that writes to its argument"))
            if varying_at and not all(isinstance(item, Tensor) and not item.is_complex() for item in results):
                raise recorder.fail(NotCapturable("calls an autograd.Function that returns more than real tensors"))
            # Copies, because a result may share its storage with something that the Function keeps.
            results = tuple(item.clone() if isinstance(item, Tensor) else item for item in results)
            for k, tensor in enumerate(tensors_in(results)):
                memory.adopt(tensor)
                if varying_at:
                    node = algebra.opaque(
                        function.__name__,
                        partial(repeat.result, k, tensor.shape),
                        [*operands, *guards],
                        tuple(tensor.shape),
                        batch_ndim=0,
                        differentiable=tensor.is_floating_point(),
                        gradcheck=gradcheck,
                    )
                    memory.write(tensor, node)
        return results if isinstance(result, tuple) else results[0]

    def _in_blocks(self, repeat: CustomCall, tensors: list[Tensor], point: Tensor, nodes: list[Node]) -> Tensor | None:
        """Record a fixed point so that it keeps its step's sparsity; None if that has no independent blocks."""
        with self._recorder.unrecorded():
            with torch_internals.no_function_modes():
                copies = list(map(plain_copy, tensors))
            found = BlockedLoop.of(self.name, repeat, copies, point.detach(), self._record_step)
            if found is None:
                return None
            loop, constants = found
            node = algebra.opaque("FixedPoint", loop.constants, nodes, tuple(constants.shape), 0, differentiable=False)
            self._recorder.memory.write(constants, node)
        return loop.updated(constants, tensors)

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._recorder.is_recording and any(map(self._varies, args)):
            return self.apply_custom(function, args, kwargs)
        with self._recorder.unrecorded(sealed=True) if self._recorder.is_recording else nullcontext():
            return forward(*args, **kwargs)
