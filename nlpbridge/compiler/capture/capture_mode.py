"""The function mode of a capture. It handles the calls that PyTorch never dispatches to the recorder.

x.tolist()          ends the capture, or is an error
x[x.argmax()]       keeps the index a tensor, where PyTorch would make it a Python int
Sine.apply(x)       a custom Function becomes an opaque node, so that its own backward pass serves
nb.scan(step, ...)  `step` is recorded once, and the whole loop becomes one node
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

from nlpbridge.compiler.capture.alone import HeldCalls
from nlpbridge.compiler.capture.holding import Holder
from nlpbridge.compiler.capture.recorder import Recorder
from nlpbridge.compiler.ir import algebra
from nlpbridge.compiler.ir.operators import WithTable
from nlpbridge.functions import long_runs
from nlpbridge.functions.autograd import writes_outside
from nlpbridge.functions.custom import CustomCall, is_reentrant_checkpoint
from nlpbridge.functions.function_mode import EXPORTS, FunctionMode
from nlpbridge.functions.held_calls import PlainCall
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.faults import NotCapturable
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.seamless import SEAMLESS

logger = logging.getLogger(__name__)

# After this many operations, or far fewer in a `while` loop, a capture stops to see whether the function ends at all.
MANY_OPERATIONS = 200_000

_READ_ONLY_EXPORTS = {"tolist", "numpy", "__array__"}
_UNSEEN_CHANGES = EXPORTS - {"tolist"} | {"__set__", "requires_grad_"}  # changes that the recorder would miss
_ABOUT_GRADIENTS = {"requires_grad", "register_hook", "retain_grad"}
_OBSERVED = EXPORTS | _UNSEEN_CHANGES | _ABOUT_GRADIENTS | {"__format__", "__repr__", "__bool__", "__getitem__", "grad"}
_OBSERVED |= {"searchsorted"}
_NOT_GIVEN = "uses a varying tensor in an autograd.Function that was not given it"


class UsesAutograd(BaseException):
    """The function differentiates something itself, so it must be run with gradients on."""


class RunsLong(BaseException):
    """The function may never end. A plain run tells that much sooner than a recorded one."""


class CaptureMode(FunctionMode):
    differentiates = watches_forward = True

    def __init__(self, needs: Needs, recorder: Recorder, holder: Holder) -> None:
        super().__init__(needs)
        self.holder = holder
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
        result = func(*args, **kwargs)
        if kwargs.get("side") is SEAMLESS and not torch_internals.under_func_transform() and self._varies(result):
            with self._recorder.unrecorded():
                if isinstance(search := self._recorder.memory.read(result).data, WithTable):
                    search.is_seamless = True
        return result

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
        indices = [(axis, item) for axis, item in enumerate(kept) if item is not None]
        entry = self.holder.entry_for_each_call(sliced, *indices[0]) if len(indices) == 1 else None
        return torch.ops.aten.index(sliced, kept) if entry is None else entry

    def hold(self, held: HeldCall) -> Tensor | None:
        recorder, operation = self._recorder, held.operation
        if not recorder.is_recording or torch_internals.under_func_transform():
            return None
        calls: HeldCalls = self.needs.held
        if self.needs.autograd or not calls.are_held(held):
            return None if operation.unrolls else self._hold_plainly(held, calls.reason_for(held))
        self.needs.require_function_mode(f"calls {operation.name}")
        try:
            result = calls.values(held, self.needs, is_first=True)
        except NotCapturable as reason:
            raise recorder.fail(calls.give_up(held, str(reason))) from None
        recorded = self.holder.record(held)
        objection = torch_internals.without_modes(calls.compiler.objection, operation, recorded.body)
        if objection:
            raise recorder.fail(calls.give_up(held, str(NotCapturable(objection))))
        with torch_internals.no_function_modes(), recorder.unrecorded():
            recorder.graph.line = faults.user_line()
            self.holder.write(result, operation, recorded)
        return result

    def _hold_plainly(self, held: HeldCall, reason: str) -> Tensor:
        """The operation as one opaque node of its operands and `args`, which plain PyTorch evaluates."""
        recorder, name = self._recorder, held.operation.name
        with torch_internals.no_function_modes(), recorder.unrecorded():
            arguments = self.precision.widen((*held.operands, *held.args))
            varying_at = [k for k, value in enumerate(arguments) if self._varies(value)]
            tensors = [arguments[k] for k in varying_at]
            if varying_at and (self.needs.autograd or any(tensor.is_complex() for tensor in tensors)):
                raise recorder.fail(NotCapturable(f"calls {name} on complex numbers or beside autograd.grad"))
            operands = list(map(recorder.memory.read, tensors))
            repeat = PlainCall(self.name, held, arguments, varying_at)
            guards = [recorder.decisions.all_hold()] if varying_at and recorder.decisions.guards else []
            on_copies = repeat.on(tensors)
        why = f" ({reason})" if reason else ""
        fault = f"calls {name} with a function that is not compiled{why}, and that uses a varying tensor outside `args`"
        with recorder.unrecorded(sealed=fault), torch.no_grad():
            result = on_copies.run().clone()
        with torch_internals.no_function_modes(), recorder.unrecorded():
            recorder.graph.line = faults.user_line()
            recorder.memory.adopt(result)
            if varying_at:
                self.needs.gradcheck = self.needs.custom_functions = True
                function = partial(repeat.result, 0, result.shape)
                recorder.memory.write(
                    result, algebra.opaque(name, function, [*operands, *guards], tuple(result.shape), 0)
                )
        return result

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward pass may be anything at all, so the call becomes one opaque node per result."""
        recorder, memory = self._recorder, self._recorder.memory
        if not recorder.is_recording:
            return torch_internals.apply_function(function, args, kwargs)
        if is_reentrant_checkpoint(function):
            return args[0](*args[2:])  # the wrapped function, on its own arguments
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
            repeat = CustomCall(self.name, function, args, kwargs, varying_at)
            gradcheck = repeat.gradcheck_at([copies[k] for k in varying_at], self.needs)
            if varying_at:
                self.needs.custom_functions = True
                logger.debug("%s: autograd will run the custom Function %s", recorder.graph.line, function.__name__)
            versions = [torch_internals.version(copies[k]) for k in varying_at]
            # Where an earlier guard fails, the user's code might never call it, so compiled code must not either.
            guards = [recorder.decisions.all_hold()] if varying_at and recorder.decisions.guards else []
        with recorder.unrecorded(sealed=_NOT_GIVEN):
            result = torch_internals.apply_function(function, copies, kwargs)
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

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._recorder.is_recording and any(map(self._varies, args)):
            return self.apply_custom(function, args, kwargs)
        with self._recorder.unrecorded(sealed=_NOT_GIVEN) if self._recorder.is_recording else nullcontext():
            return forward(*args, **kwargs)
