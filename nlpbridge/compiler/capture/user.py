"""One of the user's functions, and the ways in which it can be run."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.autograd import AutogradMode, run_with_autograd
from nlpbridge.compiler.capture.function import Captured, capture, check_result
from nlpbridge.compiler.capture.function_mode import Function, Needs, run_plainly
from nlpbridge.compiler.capture.gradcheck import Audit
from nlpbridge.compiler.ir.graph import Graph


class UserFunction:
    def __init__(self, name: str, function: Function) -> None:
        self.name, self.function, self.needs = name, function, Needs()
        self.widest = 0  # the size of the largest tensor in its latest run under autograd
        self._custom_audits: dict[type, Audit] = {}
        self._own_audit: Audit | None = None
        self._has_run_with_autograd = False

    def capture(self, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Captured:
        return capture(self.name, self.function, self.needs, graph, variables, params)

    def plainly(self, variables: Sequence[Tensor], params: Sequence[Tensor], watched: bool = False) -> Tensor:
        """Its value, without a graph. It is `watched` if it may take a branch that has not been seen."""
        self.needs.watch |= watched
        return run_plainly(self.name, self.function, self.needs, variables, params)

    def with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        watch = AutogradMode(self.name, self.needs, [*variables, *params], self._custom_audits)
        result = run_with_autograd(watch, self.function, variables, params, not self._has_run_with_autograd)
        self._has_run_with_autograd, self.widest = True, watch.widest
        check_result(self.name, result)
        return result.double()

    def audit_near(self, variables: Sequence[Tensor], params: Sequence[Tensor], room: Sequence[Tensor]) -> None:
        """Check autograd's gradient now, and its second derivative when `audit` is asked for that."""
        name, function, needs = self.name, self.function, self.needs

        def values(leaves: Sequence[Tensor]) -> Tensor:
            return run_with_autograd(AutogradMode(name, needs, leaves, {}), function, leaves, params).double()

        self._own_audit = Audit(faults.subject(name), values, variables, room)
        self.audit(1)

    def audit(self, order: int) -> None:
        for audit in (*self._custom_audits.values(), self._own_audit):
            if audit is not None:
                audit(order)
