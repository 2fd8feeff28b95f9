"""Tracing a value or a derivative that is not finite back to the operation that made it so."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.function import Captured
from nlpbridge.compiler.ir.graph import Kind, Node, toposort
from nlpbridge.compiler.lowering.partition import LEAVES
from nlpbridge.compiler.pipeline import Recording, params_by_node
from nlpbridge.compiler.stages.dense.operations import replay
from nlpbridge.compiler.stages.dense.ops import DenseOp, Elementwise, OpaqueCall
from nlpbridge.errors import UNKNOWN_LINE, Line
from nlpbridge.functions.autograd import AutogradMode, run_with_autograd
from nlpbridge.functions.user import UserFunction
from nlpbridge.pytorch import faults

# How operators are called in PyTorch, where that differs.
_DISPLAY_NAMES = {"safe_sqrt": "norm", "div": "division", "lt": "comparison", "le": "comparison"}
_DISPLAY_NAMES |= {"eq": "comparison", "ne": "comparison"}


class NonFinite(NamedTuple):
    function: str
    entry: tuple[int, ...]  # of the function's result
    operation: str
    line: str
    derivative: bool  # the value is finite, but not its derivative


def operation_name(node: Node) -> str:
    if node.kind is Kind.ELEMENTWISE:
        return _DISPLAY_NAMES.get(node.data, node.data)
    return node.data.name if node.kind is Kind.OPAQUE else node.kind.name.lower()


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.isfinite().all())


def _first_true_index(bad: Tensor) -> tuple[int, ...]:
    return tuple(int(k) for k in np.unravel_index(int(bad.reshape(-1).int().argmax()), tuple(bad.shape)))


def find_origin(
    user: UserFunction, recording: Recording, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> NonFinite | None:
    """None if the function's value and derivatives are finite here."""
    origin = None
    try:
        if user.name in recording.not_compiled:
            return _eager_origin(user, variables, params)
        origin = _Replay(user.name, recording.captured[user.name], variables, params).origin()
        user.plainly(variables, params)
    except Exception as error:
        if not faults.is_failed_evaluation(error):
            raise
        return origin or NonFinite(user.name, (), type(error).__name__, str(faults.raising_line(error)), False)
    return origin


class _Replay:
    """A captured function, run node by node so that a NaN in its result can be traced back to where it was made.

    In `log(x - 2).sum()` at x = 1, the sum and the log are NaN and `x - 2` is not, so the log is to blame.
    """

    def __init__(self, name: str, captured: Captured, variables: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        self._name, self._result = name, captured.value
        leaves = {Kind.VARIABLE: params_by_node(variables), Kind.PARAM: params_by_node(params)}
        self._ops, self._point = replay(toposort([self._result]), leaves, captured.device)

    def origin(self) -> NonFinite | None:
        values = self._point.values
        bad = ~values[self._result].isfinite()
        if bad.any():
            node = self._first_bad_value(_first_true_index(bad))
            return NonFinite(self._name, _first_true_index(bad), operation_name(node), str(node.line), False)
        self._point.use_strong_zeros()
        op = self._first_bad_derivative(torch.ones_like(bad))
        if op is None:
            return None
        suspects = torch.ones_like(bad).reshape(-1)
        while (count := int(suspects.sum())) > 1:  # halve the entries until one is left
            half = suspects & (suspects.cumsum(0) <= count // 2)
            suspects = half if self._first_bad_derivative(half.view(bad.shape)) is op else suspects & ~half
        return NonFinite(
            self._name, _first_true_index(suspects.view(bad.shape)), operation_name(op.node), str(op.node.line), True
        )

    def _first_bad_value(self, entry: tuple[int, ...]) -> Node:
        values, ops = self._point.values, {op.node: op for op in self._ops}
        node, blamed = self._result, torch.zeros_like(values[self._result], dtype=torch.bool)
        blamed[entry] = True
        while node in ops:
            causes = ((arg, mask & ~values[arg].isfinite()) for arg, mask in self._read_by(ops[node], blamed))
            cause = next((pair for pair in causes if pair[1].any()), None)
            if cause is None or (cause[0].kind in LEAVES):
                break
            node, blamed = cause
        return node

    def _read_by(self, op: DenseOp, entries: Tensor) -> list[tuple[Node, Tensor]]:
        """The entries of each argument that these entries of the result are computed from."""
        node, values = op.node, self._point.values
        if node.is_operator("where"):
            chosen = values[node.args[0]] != 0
            masks = [(node.args[1], entries & chosen), (node.args[2], entries & ~chosen)]
            return [(arg, mask.double().sum_to_size(arg.shape) > 0) for arg, mask in masks]
        if node.kind is Kind.ELEMENTWISE:
            return [(arg, entries.double().sum_to_size(arg.shape) > 0) for arg in node.args]
        if node.kind in (Kind.MATMUL, Kind.OPAQUE) or not node.active:
            return [(arg, torch.ones_like(values[arg], dtype=torch.bool)) for arg in node.args]
        return [(arg, weights != 0) for arg, weights in op.backward(self._point, entries.double())]

    def _first_bad_derivative(self, entries: Tensor) -> DenseOp | None:
        """Going back from these entries of the result, the first operation whose derivative is not finite.

        If all first derivatives are finite, it is the first whose second derivative is not.
        """
        adjoints, curved = {self._result: entries.double()}, None
        for op in reversed(self._ops):
            if op.node not in adjoints or not op.node.active:
                continue
            adjoint = adjoints.pop(op.node)
            for operand, part in op.backward(self._point, adjoint):  # abs, below, keeps paths from cancelling
                if not _is_finite(part):
                    return op
                adjoints[operand] = adjoints[operand] + part.abs() if operand in adjoints else part.abs()
            if curved is None and not self._has_finite_curvature(op, adjoint):
                curved = op
        return curved

    def _has_finite_curvature(self, op: DenseOp, adjoint: Tensor) -> bool:
        if isinstance(op, OpaqueCall) and op.is_curved:
            gradient = op.linearization(self._point).of_gradient(adjoint)
            return _is_finite(gradient.vjp(torch.ones_like(gradient.output))[0])
        exprs = op.formula.second_partials.values() if isinstance(op, Elementwise) else ()
        return all(_is_finite(self._point.masked(adjoint, op.formula.evaluate(expr, self._point))) for expr in exprs)  # type: ignore[attr-defined]


class _ReportingMode(AutogradMode):
    """Shows each call's name and tensor result to `report`."""

    def __init__(self, user: UserFunction, inputs: Sequence[Tensor], report: Callable[[str, Tensor], None]) -> None:
        super().__init__(user.needs, inputs, {})
        self._report = report

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = super().observe(name, func, args, kwargs)
        if isinstance(result, Tensor) and result.grad_fn is not None:
            self._report(name.strip("_"), result)
        return result


def run_reporting(
    user: UserFunction, variables: Sequence[Tensor], params: Sequence[Tensor], report: Callable[[str, Tensor], None]
) -> tuple[Tensor, list[Tensor]]:
    leaves = [leaf.detach().requires_grad_() for leaf in variables]
    return run_with_autograd(_ReportingMode(user, leaves, report), user.function, leaves, params), leaves


def _eager_origin(user: UserFunction, variables: Sequence[Tensor], params: Sequence[Tensor]) -> NonFinite | None:
    bad_values: list[tuple[str, Line]] = []
    bad_gradients: list[tuple[str, Line]] = []

    def report(name: str, result: Tensor) -> None:
        place = name, faults.user_line()
        if not _is_finite(result):
            bad_values.append(place)

        def after_backward(gradients: Sequence[Tensor | None], _: Any) -> None:
            if not all(gradient is None or _is_finite(gradient) for gradient in gradients):
                bad_gradients.append(place)

        result.grad_fn.register_hook(after_backward)  # type: ignore[union-attr]

    result, leaves = run_reporting(user, variables, params, report)
    if not _is_finite(result):
        name, line = bad_values[0] if bad_values else ("constant", UNKNOWN_LINE)
        return NonFinite(user.name, _first_true_index(~result.isfinite()), name, str(line), False)
    if result.requires_grad:
        torch.autograd.grad(result, leaves, torch.ones_like(result), allow_unused=True)
    return NonFinite(user.name, (), bad_gradients[0][0], str(bad_gradients[0][1]), True) if bad_gradients else None
