"""Records an operation that holds a function (loops/held.py) as one node, whose body is one call of that function."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from nlpbridge.compiler.capture.bodies import Placeholder, depth_of, extract, placeholder
from nlpbridge.compiler.capture.decisions import all_of
from nlpbridge.compiler.capture.recorder import Recorder
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.ir.held import Body, Held
from nlpbridge.compiler.ir.operators import OPERATORS
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.loops.held import HeldCall, Operation
from nlpbridge.pytorch import torch_internals


class Compiler(Protocol):
    """What a capture needs of the later passes."""

    def values(self, operation: Operation, body: Body, inputs: Tensor) -> Tensor:
        """The operation's flat result, by its native driver. Where that fails, it raises or gives NaN."""

    def is_doubtful(self, operation: Operation, body: Body, inputs: Tensor) -> bool:
        """Whether the whole function's derivatives must be checked against finite differences."""

    def body_values(self, body: Body, points: Sequence[Tensor]) -> list[Tensor]:
        """The body's result for each of these flat values of its leaves."""

    def objection(self, operation: Operation, body: Body) -> str:
        """In words, why the driver is a poor way to this operation's derivatives, if it is."""


class RecordedCall(NamedTuple):
    body: Body
    inputs: Node  # the operands, and then what the body closes over, as one vector
    is_steady: bool


class _Level(NamedTuple):
    """A held function that is being recorded. Both lists may grow."""

    operation: Operation
    operands: list[Node]
    arguments: list[Node]


class Holder:
    """The held functions of one run. With `lifts_all`, their code is to serve whatever constants they close over."""

    def __init__(self, recorder: Recorder, compiler: Compiler, lifts_all: bool) -> None:
        self._recorder, self.compiler, self._lifts_all = recorder, compiler, lifts_all
        self._levels: list[_Level] = []
        self.has_recorded = False

    def record(self, held: HeldCall) -> RecordedCall:
        recorder, operation, depth = self._recorder, held.operation, len(self._levels) + 1
        operands = [operand.clone() for operand in held.operands]  # each is then one node, whatever it was made of
        tensors, self.has_recorded = list(operation.arguments(operands)), True
        with torch_internals.no_function_modes(), recorder.unrecorded():
            level = _Level(operation, list(map(recorder.memory.read, operands)), [])
            for number, tensor in enumerate(tensors):
                is_active = number < operation.iterated or recorder.memory.read(tensor).active
                tensors[number] = self._stand_in(level, depth, tensor, is_active)
        first_guard = len(recorder.decisions.guards)
        self._levels.append(level)
        try:
            value = held.inner(*tensors).double()
        finally:
            self._levels.pop()
            guards = recorder.decisions.withdraw(first_guard, lambda guard: depth_of(guard) >= depth)
        with torch_internals.no_function_modes(), recorder.unrecorded():
            result = recorder.memory.read(value)
            if guards:
                result = result + call("where", all_of(guards), 0.0, math.nan)
            body, closed = extract(result, level.arguments, depth, self._lifts_all)
            inputs = [*level.operands, *closed]
            is_steady = not any(recorder.decisions.depends_on_variables(node) for node in inputs if not node.active)
            return RecordedCall(body, views.concatenate(list(map(views.flatten, inputs)), 0), is_steady)

    def _stand_in(self, level: _Level, depth: int, tensor: Tensor, is_active: bool) -> Tensor:
        """A copy of the tensor that holds a new placeholder."""
        own = tensor.detach().clone(memory_format=torch.contiguous_format)
        node = placeholder(self._recorder.graph, own.shape, Placeholder(depth, len(level.arguments), is_active))
        self._recorder.memory.write(own, node)
        level.arguments.append(node)
        return own

    def write(self, result: Tensor, operation: Operation, recorded: RecordedCall) -> None:
        """Say that `result` holds the operation's node."""
        body, inputs, is_steady = recorded
        self._recorder.memory.adopt(result)
        if not inputs.is_constant:
            function = partial(self.compiler.values, operation, body)
            data = Held(operation.name, function, inputs.active, operation=operation, body=body, is_steady=is_steady)
            node = inputs.graph.node(Kind.OPAQUE, (inputs,), (1, operation.size), data, key=(operation, body))
            self._recorder.memory.write(result, views.flatten(node))

    def entry_for_each_call(self, table: Tensor, axis: int, index: Tensor) -> Tensor | None:
        """`table.select(axis, index)` as a further input of a scan, if the index is known for every step.

        As a look-up, `controls[k]` would make each step depend on all the controls.
        """
        if not self._levels:
            return None
        with torch_internals.no_function_modes(), self._recorder.unrecorded():
            node, chosen = map(self._recorder.memory.read, (table, index))
            depth, length = depth_of(chosen), table.shape[axis]
            if not depth_of(node) < depth <= len(self._levels) or node.is_constant:
                return None
            level = self._levels[depth - 1]
            places = _for_each_call(chosen, level) if level.operation.unrolls else None
            if places is None or not ((-length <= places) & (places < length)).all():
                return None
            rows = views.addresses(0, node.shape).take(places.long().numpy(), axis)
            order = [axis, *(other for other in range(table.ndim) if other != axis)]
            level.operands.append(views.gather([node], rows.transpose(order).copy()))
            return self._stand_in(level, depth, table.select(axis, int(index)), node.active)


def _for_each_call(index: Node, level: _Level) -> Tensor | None:
    """The values of a number that is computed from constant inputs alone."""
    pairs = zip(level.arguments[1:], level.operands[1:], strict=True)
    known: dict[Node, Any] = {own: operand.data for own, operand in pairs if operand.is_constant}
    for node in toposort([index], lambda node: node not in known):
        if node in known:
            continue
        if node.is_constant and not node.shape:
            known[node] = node.tensor()
        elif node.kind is Kind.ELEMENTWISE and not node.shape:
            known[node] = OPERATORS[node.data].evaluate(*(known[arg] for arg in node.args)).double()
        elif node.kind is Kind.VIEW and not node.shape:
            known[node] = known[node.args[0]].flatten(1)[:, node.data.offset]
        else:
            return None
    return known[index]


def holds_a_function(nodes: Sequence[Node]) -> bool:
    return any(isinstance(node.data, Held) for node in toposort(nodes))
