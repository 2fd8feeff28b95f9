"""Captures one function by tracing: runs it once under the recorder, and returns the node of its result.

A trace sees only one side of each Python `if` on the variables, so the recording holds only while each of those
conditions, its *guards*, does. The function is run again with an answer reversed, to see what the other side does:

    assert x.min() > 0      it only raises, so the recording's sparsity is the function's
    if x.min() > 0: ...     it computes: a *branch*, and the sparsity is unknown
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any, cast

import torch
from torch import Tensor

from nlpbridge.compiler.capture.aliasing import SHARED, Memory
from nlpbridge.compiler.capture.alone import HeldCalls, Unheld
from nlpbridge.compiler.capture.bodies import depth_of
from nlpbridge.compiler.capture.capture_mode import CaptureMode, RunsLong, UsesAutograd
from nlpbridge.compiler.capture.decisions import Assumption, Decisions, TookOtherBranch
from nlpbridge.compiler.capture.holding import Compiler, Holder, RecordedCall
from nlpbridge.compiler.capture.recorder import Recorder
from nlpbridge.compiler.ir.graph import Graph, Kind, Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.errors import ModelError
from nlpbridge.functions import long_runs
from nlpbridge.functions.function_mode import Function
from nlpbridge.functions.needs import Needs
from nlpbridge.functions.user import UserFunction
from nlpbridge.functions.values import run_plainly
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, patches, torch_internals
from nlpbridge.pytorch.arguments import Copies, Leaves, device_of
from nlpbridge.pytorch.faults import NotCapturable

logger = logging.getLogger(__name__)

# The first decision at each place always gets a trial. Repeats do until their trials have cost this many operations.
TRIAL_OPERATIONS = 1_000


@dataclass(frozen=True)
class Captured:
    value: Node
    guarded: Node  # the value, or NaN throughout where a guard fails
    device: torch.device
    has_guards: bool = False
    branch: str = ""  # in words, where it branches
    assumptions: Sequence[Assumption] = ()


class _FilledACache(BaseException):
    """The function cached wide tensors, which have now been narrowed. Later runs see those numbers, so record again."""


def capture(
    user: UserFunction, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor], compiler: Compiler
) -> Captured:
    """Raises NotCapturable if only the eager engine can serve the function."""
    user.needs.held = user.needs.held or HeldCalls(compiler, _capture_alone)
    try:
        return _capture(user.function, user.needs, graph, variables, params)
    except NotCapturable as reason:
        user.needs.changed_arguments = None
        logger.debug("%s cannot be captured: %s", faults.function_label(user.name), str(reason))
        raise


def _capture(
    function: Function, needs: Needs, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Captured:
    name, label, is_first = needs.name, faults.function_label(needs.name), True
    while True:
        recorder = Recorder(name, graph)
        try:
            value = _run(recorder, function, needs, variables, params, hand_back=is_first)
            break
        except UsesAutograd:
            logger.debug("%s is captured again with gradients on, as it calls autograd.grad", label)
            needs.autograd = True
        except _FilledACache:
            logger.debug("%s is captured again, as it has kept tensors of lower precision", label)
            is_first = False
        except Unheld:
            logger.debug("%s is captured again, with that operation in plain PyTorch", label)
        except RunsLong:
            logger.debug("%s is run to its end and then captured again, as it has many operations", label)
            needs.many_operations = True
            _require_an_end(function, needs, variables, params)
    needs.hidden_operations |= recorder.has_hidden_operations
    decisions = recorder.decisions
    if not decisions.taken:
        return Captured(value, value, recorder.device, assumptions=decisions.assumptions)

    def only_raises(number: int) -> bool:
        return _only_raises(Recorder(name, graph, reverse=number), function, needs, variables, params)

    branch = _first_branch(decisions, only_raises)
    if not decisions.guards:  # they were all inside held functions
        if branch:
            raise NotCapturable(f"holds a function in which {branch}")
        return Captured(value, value, recorder.device, assumptions=decisions.assumptions)
    guarded = value + call("where", decisions.all_hold(), 0.0, math.nan)
    if branch:
        needs.changed_arguments = None
        logger.debug("%s cannot be captured: %s. Only the path that it takes at the start is", label, branch)
    return Captured(value, guarded, recorder.device, True, branch, decisions.assumptions)


def _capture_alone(held: HeldCall, needs: Needs) -> RecordedCall:
    """A held function in a graph of its own, in which nothing else varies."""
    found: list[RecordedCall] = []

    def record(variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        if needs.autograd:
            raise NotCapturable("holds a function that calls autograd.grad")
        found.append(patches.running_mode().holder.record(held))
        return torch.zeros(())

    if _capture(record, needs, Graph(), [], []).device.type != "cpu":
        raise NotCapturable("holds a function that runs on a device")
    return found[-1]


def _first_branch(decisions: Decisions, only_raises: Callable[[int], bool]) -> str:
    """In words, the first decision whose other side does more than raise. Untried ones are left to model/guards.py."""
    budget = TRIAL_OPERATIONS
    for number, decision in enumerate(decisions.taken):
        budget -= 0 if decision.is_first_here else decision.operations_before
        if (decision.is_first_here or budget >= 0) and not only_raises(number):
            return f"{faults.quote_line(decision.line)} branches on a value that varies; use torch.where"
    return ""


def _require_an_end(function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]) -> None:
    try:
        run_plainly(function, needs, variables, params, long_runs.CountingMode(needs))
    except ModelError:
        raise
    except Exception:  # only the limit matters here: the capture will report any other fault that it meets
        pass


def _only_raises(
    trial: Recorder, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> bool:
    try:
        _run(trial, function, replace(needs, draws=dict(needs.draws)), variables, params)
    except (TookOtherBranch, NotCapturable, UsesAutograd, RunsLong, Unheld, ModelError):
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
        mode = CaptureMode(needs, recorder, Holder(recorder, needs.held.compiler, lifts_all=not variables))
        result: Any = None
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
        faults.check_result(recorder.name, result)
        node = recorder.memory.read(result)
        if mode.holder.has_recorded and depth_of(node):
            raise NotCapturable("uses a tensor that was stored from inside a function such as the residual of a root")
        return node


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
