"""Captures one function by tracing: runs it once under the recorder, and returns the node of its result.

A trace sees only one side of each Python `if` on a tensor. So the function is run again for each such place, with
the answer reversed, to tell a *guard* from a *branch*:

    assert x.min() > 0      the other side only raises: a guard. The result is NaN wherever it fails.
    if x.min() > 0: ...     the other side computes: a branch. The function goes to the eager engine.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults, torch_internals
from nlpbridge.compiler.capture.autograd import writes_outside
from nlpbridge.compiler.capture.custom import CustomCall, is_our_own, is_reentrant_checkpoint
from nlpbridge.compiler.capture.faults import NotCapturable
from nlpbridge.compiler.capture.function_mode import EXPORTS, Function, FunctionMode, Needs, run_plainly
from nlpbridge.compiler.capture.recorder import Recorder, TookOtherBranch, tensors_in
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Graph, Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.errors import ModelError

logger = logging.getLogger(__name__)

# After this many operations a capture stops to see whether the function ends at all. A plain run reaches the limit,
# MAX_OPERATIONS, much sooner than a recorded one; at a tenth of it, few functions pay for the restart.
MANY_OPERATIONS = 200_000


@dataclass(frozen=True)
class Captured:
    value: Node
    guarded: Node  # the value, or NaN wherever the function would have raised
    device: torch.device


class _UsesAutograd(BaseException):
    """The function differentiates something itself, so it must be run with gradients on."""


class _RunsLong(BaseException):
    """The function may never end. A plain run tells that much sooner than a recorded one."""


class _CaptureMode(FunctionMode):
    """Handles the calls that PyTorch never dispatches to the recorder, such as `tolist` and custom Functions."""

    def __init__(self, name: str, needs: Needs, recorder: Recorder) -> None:
        super().__init__(name, needs)
        self._recorder = recorder
        if not needs.many_operations:
            self.most_operations = MANY_OPERATIONS

    def too_long(self) -> BaseException:
        return super().too_long() if self.needs.many_operations else _RunsLong()

    def _varies(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        with self._recorder.unrecorded():
            return self._recorder.memory.varies(torch.func.debug_unwrap(value))

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name not in _OBSERVED or not self._recorder.is_recording:
            return func(*args, **kwargs)
        if name in ("__format__", "__repr__"):
            with self._recorder.unrecorded():
                return func(*args, **kwargs)
        if name in EXPORTS and self._varies(args[0]):
            with self._recorder.unrecorded():
                raise self._recorder.escape(f"`{name}`", torch.func.debug_unwrap(args[0]))
        if name == "__set__" and self._varies(args[1]):
            raise self._recorder.fail(writes_outside(self.name))
        if name == "__bool__" and args[0].dtype is not torch.bool:
            return bool(args[0] != 0)
        if func is torch.autograd.grad and not self.needs.autograd and not torch_internals.under_func_transform():
            raise _UsesAutograd
        if name == "__getitem__" and isinstance(args[1], Tensor | tuple):
            return self._index(args[0], args[1])
        return func(*args, **kwargs)

    def _index(self, tensor: Tensor, index: Any) -> Tensor:
        """`tensor[index]`. PyTorch would turn a 0-d index such as `x.argmax()` into a Python int; this keeps it."""
        items = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(item, Tensor) and not item.ndim and self._varies(item) for item in items):
            return tensor[index]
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
        with torch_internals.no_function_modes(), recorder.unrecorded():
            args = self._widen(args)
            recorder.graph.line = faults.user_line()
            varying_at = [k for k, arg in enumerate(args) if self._varies(arg)]
            if varying_at and (self.needs.autograd or any(args[k].is_complex() for k in varying_at)):
                raise recorder.fail(
                    NotCapturable("calls an autograd.Function on complex numbers or beside autograd.grad")
                )
            operands = [memory.read(args[k]) for k in varying_at]
            copies = tuple(arg.clone() if k in varying_at else arg for k, arg in enumerate(args))
            repeat = CustomCall(self.name, function, args, kwargs, varying_at)
            gradcheck = None if is_our_own(function) else repeat.gradcheck_at([copies[k] for k in varying_at])
            self.needs.gradcheck |= gradcheck is None and bool(varying_at)
            if varying_at:
                logger.debug("%s: autograd will run the custom Function %s", recorder.graph.line, function.__name__)
            versions = [torch_internals.version(copies[k]) for k in varying_at]
        with recorder.unrecorded(sealed=True):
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
                        lambda *tensors, k=k: repeat(tensors)[k].to(torch.float64),
                        operands,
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
        with self._recorder.unrecorded(sealed=True) if self._recorder.is_recording else nullcontext():
            return forward(*args, **kwargs)


_OBSERVED = EXPORTS | {"__format__", "__repr__", "__set__", "__bool__", "__getitem__", "grad"}


def capture(
    name: str, function: Function, needs: Needs, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Captured:
    """Raises NotCapturable if only the eager engine can serve the function."""
    recorder = Recorder(name, graph)
    try:
        value = _run(recorder, function, needs, variables, params)
    except _UsesAutograd:
        logger.debug("%s is captured again with gradients on, as it calls autograd.grad", faults.function_label(name))
        needs.autograd = True
        return capture(name, function, needs, graph, variables, params)
    except _RunsLong:
        logger.debug(
            "%s is run to its end and then captured again, as it has over %d operations",
            faults.function_label(name),
            MANY_OPERATIONS,
        )
        needs.many_operations = True
        _require_an_end(name, function, needs, variables, params)
        return capture(name, function, needs, graph, variables, params)
    for number, branch in recorder.decisions.values():
        if not _only_raises(Recorder(name, graph, reverse=number), function, needs, variables, params):
            raise branch
    if not recorder.guards:
        return Captured(value, value, recorder.device)
    guards = views.concatenate([views.flatten(guard) for guard in recorder.guards], 0)
    failures = views.reshape(algebra.sum_over(call("not", guards), [0]), ())
    return Captured(value, value + call("where", call("eq", failures, 0.0), 0.0, math.nan), recorder.device)


def _require_an_end(
    name: str, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> None:
    try:
        run_plainly(name, function, replace(needs, function_mode=True), variables, params)
    except ModelError:
        raise
    except Exception:  # only the limit matters here: the capture will report any other fault that it meets
        pass


def _only_raises(
    trial: Recorder, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    try:
        _run(trial, function, needs, variables, params)
    except (TookOtherBranch, NotCapturable, _UsesAutograd, _RunsLong):
        return False
    except Exception as error:
        return faults.is_failed_evaluation(error)
    return False


def _run(
    recorder: Recorder, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Node:
    with torch.inference_mode(False), torch.set_grad_enabled(needs.autograd):
        leaves = (
            _input_copies(recorder, Kind.VARIABLE, variables, needs),
            _input_copies(recorder, Kind.PARAM, params, needs),
        )
        try:
            with _CaptureMode(recorder.name, needs, recorder).running(numpy_operands=True), recorder:
                result = function(*leaves)
        except Exception:
            if recorder.fault is None:
                raise
        if recorder.fault is not None:
            raise recorder.fault
        check_result(recorder.name, result)
        return recorder.memory.read(result)


def _input_copies(recorder: Recorder, kind: Kind, leaves: Sequence[Tensor], needs: Needs) -> list[Tensor]:
    copies, offset = [], 0
    for leaf in leaves:
        copy = leaf.detach().clone(memory_format=torch.contiguous_format)
        if needs.autograd and kind is Kind.VARIABLE:
            copy = copy.requires_grad_().clone()
        if not copy.is_cpu:
            recorder.device = copy.device
        recorder.memory.write(copy, recorder.graph.node(kind, (), tuple(leaf.shape), offset))
        copies.append(copy)
        offset += leaf.numel()
    return copies


def check_result(name: str, result: Any) -> None:
    subject = faults.subject(name)
    if not isinstance(result, Tensor):
        raise ModelError(f"{subject} must return a tensor, not {type(result).__name__}.")
    if result.dtype is torch.bool:
        raise ModelError(
            f"{subject} returns booleans, which have no derivative. Return the quantity itself and give its "
            "limits: Constraint(lambda x: x.sum(), upper=1), not x.sum() <= 1."
        )
    if result.is_complex():
        raise ModelError(f"{subject} returns complex numbers. Return their .real and .imag parts, or .abs().")
    if name == "objective" and result.numel() != 1:
        raise ModelError(f"{subject} must return one number, not shape {tuple(result.shape)}. Use .sum() or .mean().")
