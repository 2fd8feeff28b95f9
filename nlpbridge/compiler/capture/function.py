"""Captures one function by tracing: runs it once under the recorder, and returns the node of its result.

A trace sees only one side of each Python `if` on the variables, so the recording holds only while each of those
conditions, its *guards*, does. The function is run again with an answer reversed, to see what the other side does:

    assert x.min() > 0      it only raises, so the recording's sparsity is the function's
    if x.min() > 0: ...     it computes: a *branch*, and the sparsity is unknown
"""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, cast

import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults, long_runs, torch_internals
from nlpbridge.compiler.capture.aliasing import SHARED, Memory
from nlpbridge.compiler.capture.arguments import Copies, Leaves, device_of, plain_copy
from nlpbridge.compiler.capture.autograd import writes_outside
from nlpbridge.compiler.capture.custom import CustomCall, is_our_own, is_reentrant_checkpoint
from nlpbridge.compiler.capture.decisions import Assumption, Decisions, TookOtherBranch
from nlpbridge.compiler.capture.faults import NotCapturable
from nlpbridge.compiler.capture.fixed_points import BlockedLoop, LoopCall
from nlpbridge.compiler.capture.function_mode import EXPORTS, Function, FunctionMode, Needs, run_plainly
from nlpbridge.compiler.capture.precision import tensors_in
from nlpbridge.compiler.capture.recorder import Recorder
from nlpbridge.compiler.ir import algebra
from nlpbridge.compiler.ir.graph import Graph, Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.errors import ModelError
from nlpbridge.loops.implicit import Remainder, Update
from nlpbridge.loops.iteration import FixedPoint

logger = logging.getLogger(__name__)

# After this many operations, or far fewer in a `while` loop, a capture stops to see whether the function ends at all.
MANY_OPERATIONS = 200_000
# The first decision at each place is always tried. Later ones are while their trials repeat fewer operations than this.
TRIAL_OPERATIONS = 1_000


@dataclass(frozen=True)
class Captured:
    value: Node
    guarded: Node  # the value, or NaN throughout where a guard fails
    device: torch.device
    has_guards: bool = False
    branch: str = ""  # in words, where it branches
    assumptions: Sequence[Assumption] = ()


class _UsesAutograd(BaseException):
    """The function differentiates something itself, so it must be run with gradients on."""


class _FilledACache(BaseException):
    """The function kept tensors in a precision that has been taken from them, so later runs will see other numbers."""


class _RunsLong(BaseException):
    """The function may never end. A plain run tells that much sooner than a recorded one."""


class _CaptureMode(FunctionMode):
    """Handles the calls that PyTorch never dispatches to the recorder, such as `tolist` and custom Functions."""

    differentiates = watches_forward = True

    def __init__(self, name: str, needs: Needs, recorder: Recorder) -> None:
        super().__init__(name, needs)
        self._recorder = self.dispatch_mode = recorder
        if not needs.many_operations:
            self.most_operations = min(MANY_OPERATIONS, long_runs.OPERATIONS_BETWEEN_LOOKS)

    def reached_limit(self) -> None:
        if self.needs.many_operations:
            super().reached_limit()
        if self.most_operations >= MANY_OPERATIONS or long_runs.is_in_a_while_loop():
            raise _RunsLong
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
            raise _UsesAutograd
        if name == "__getitem__" and isinstance(args[1], Tensor | tuple):
            return self._index(args[0], args[1])
        return func(*args, **kwargs)

    def _index(self, tensor: Tensor, index: Any) -> Tensor:
        """`tensor[index]`. PyTorch would turn a 0-d index such as `x.argmax()` into a Python int; this keeps it."""
        items = index if isinstance(index, tuple) else (index,)
        if not any(isinstance(item, Tensor) and not item.ndim and self._varies(item) for item in items):
            return tensor[index]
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
            # It must not be called on arguments that an earlier condition keeps from it.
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
        """A fixed point with the sparsity of its step, if that has any."""
        with self._recorder.unrecorded():
            with torch_internals.no_function_modes():
                copies = list(map(plain_copy, tensors))
            found = BlockedLoop.of(self.name, repeat, copies, point.detach(), _record_step)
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


_READ_ONLY_EXPORTS = {"tolist", "numpy", "__array__"}
_UNSEEN_CHANGES = EXPORTS - {"tolist"} | {"__set__", "requires_grad_"}  # ways to change a tensor past the recorder
_ABOUT_GRADIENTS = {"requires_grad", "register_hook", "retain_grad"}
_OBSERVED = EXPORTS | _UNSEEN_CHANGES | _ABOUT_GRADIENTS | {"__format__", "__repr__", "__bool__", "__getitem__", "grad"}


def capture(
    name: str, function: Function, needs: Needs, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Captured:
    """Raises NotCapturable if only the eager engine can serve the function."""
    label, is_first = faults.function_label(name), True
    while True:
        recorder = Recorder(name, graph)
        try:
            value = _run(recorder, function, needs, variables, params, hand_back=is_first)
            break
        except _UsesAutograd:
            logger.debug("%s is captured again with gradients on, as it calls autograd.grad", label)
            needs.autograd = True
        except _FilledACache:
            logger.debug("%s is captured again, as it has kept tensors of lower precision", label)
            is_first = False
        except _RunsLong:
            logger.debug("%s is run to its end and then captured again, as it has many operations", label)
            needs.many_operations = True
            _require_an_end(name, function, needs, variables, params)
    needs.hidden_operations |= recorder.has_hidden_operations
    decisions = recorder.decisions
    if not decisions.guards:
        return Captured(value, value, recorder.device, assumptions=decisions.assumptions)

    def only_raises(number: int) -> bool:
        return _only_raises(Recorder(name, graph, reverse=number), function, needs, variables, params)

    guarded = value + call("where", decisions.all_hold(), 0.0, math.nan)
    branch = _first_branch(decisions, only_raises)
    if branch:
        needs.changed_arguments = None
        logger.debug("%s cannot be captured: %s. Only the path that it takes at the start is", label, branch)
    return Captured(value, guarded, recorder.device, True, branch, decisions.assumptions)


def _record_step(function: Function, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Node | None:
    try:
        found = capture("step", function, needs := Needs(), Graph(), variables, params)
    except (NotCapturable, ModelError) as reason:
        logger.debug("slower route: fixed_point is one dense block, as its step cannot be captured: %s", str(reason))
        return None
    return None if found.branch or found.assumptions or needs.autograd else found.value


def _first_branch(decisions: Decisions, only_raises: Callable[[int], bool]) -> str:
    """In words, a decision whose other side computes. One that is not tried is left to the function, when it fails."""
    budget = TRIAL_OPERATIONS
    for number, decision in enumerate(decisions.taken):
        budget -= 0 if decision.is_first_here else decision.operations_before
        if (decision.is_first_here or budget >= 0) and not only_raises(number):
            return f"{faults.quote_line(decision.line)} branches on a value that varies; use torch.where"
    return ""


def _require_an_end(
    name: str, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> None:
    try:
        run_plainly(name, function, needs, variables, params, long_runs.CountingMode(name, needs))
    except ModelError:
        raise
    except Exception:  # only the limit matters here: the capture will report any other fault that it meets
        pass


def _only_raises(
    trial: Recorder, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    try:
        _run(trial, function, replace(needs, draws=dict(needs.draws)), variables, params)
    except (TookOtherBranch, NotCapturable, _UsesAutograd, _RunsLong, ModelError):
        return False
    except Exception as error:
        return faults.is_failed_evaluation(error) or faults.is_deliberate(error)
    return False


def _run(
    recorder: Recorder,
    function: Function,
    needs: Needs,
    variables: Sequence[Tensor],
    params: Sequence[Tensor],
    hand_back: bool = False,
) -> Node:
    with torch_internals.outside_inference():
        torch.set_grad_enabled(needs.autograd)  # until the block ends
        own_variables = _recorded_copies(recorder, Kind.VARIABLE, variables, needs)
        own_params = _recorded_copies(recorder, Kind.PARAM, params, needs)
        mode = _CaptureMode(recorder.name, needs, recorder)
        result: Any = None
        recorder.may_draw = partial(getattr, weakref.proxy(mode), "is_drawing")
        try:
            result = mode.run(function, own_variables, own_params, first_run=True)
        except Exception:
            if recorder.fault is None:
                raise
        finally:
            needs.changed_arguments = (
                _renew_claimed(recorder.memory, Kind.VARIABLE, own_variables),
                _renew_claimed(recorder.memory, Kind.PARAM, own_params),
            )
            has_kept = hand_back and mode.precision.hand_back(result, lambda copy: not recorder.memory.varies(copy))
        if recorder.fault is not None:
            raise recorder.fault
        if has_kept:
            raise _FilledACache
        check_result(recorder.name, result)
        return recorder.memory.read(result)


def _recorded_copies(recorder: Recorder, kind: Kind, leaves: Sequence[Tensor], needs: Needs) -> list[Tensor]:
    is_shared = isinstance(leaves, Leaves) and not needs.autograd
    memory = Memory(recorder.graph, SHARED) if is_shared else recorder.memory
    needs_gradient, offsets = needs.autograd and kind is Kind.VARIABLE, [0]

    def copy(position: int, leaf: Tensor) -> Tensor:
        found = leaf.detach().clone(memory_format=torch.contiguous_format)
        if needs_gradient:
            found = found.requires_grad_().clone()
        if position == len(offsets) - 1:
            offsets.append(offsets[-1] + leaf.numel())
        node = memory.graph.node(kind, (), tuple(leaf.shape), offsets[position])
        memory.write(found, node)
        memory.arguments[node] = kind, position
        return found

    copies = cast(Leaves, leaves).shared_copies(copy) if is_shared else list(starmap(copy, enumerate(leaves)))
    recorder.device = device_of(copies) or recorder.device
    return copies


def _renew_claimed(memory: Memory, kind: Kind, copies: list[Tensor]) -> list[int]:
    """Make afresh the shared copies that the function may have changed, and give their positions."""
    positions = [position for own, position in memory.claimed if own is kind]
    if isinstance(copies, Copies):
        copies.renew(positions)
    return positions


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
