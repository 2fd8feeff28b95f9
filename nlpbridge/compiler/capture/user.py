"""One of the user's functions, and the ways in which it can be run."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from torch import Tensor

from nlpbridge.compiler.capture import faults
from nlpbridge.compiler.capture.autograd import AutogradMode, run_with_autograd
from nlpbridge.compiler.capture.function import Captured, capture, check_result
from nlpbridge.compiler.capture.function_mode import Function, Needs, run_plainly
from nlpbridge.compiler.capture.gradcheck import Gradcheck
from nlpbridge.compiler.ir.graph import Graph

logger = logging.getLogger(__name__)


class UserFunction:
    def __init__(self, name: str, function: Function) -> None:
        self.name, self.function, self.needs = name, function, Needs()
        self.largest_tensor = 0  # the size of the largest tensor in its latest run under autograd
        self._custom_gradchecks: dict[type, Gradcheck] = {}
        self._own_gradcheck: Gradcheck | None = None
        self._has_run_with_autograd = False

    def capture(self, graph: Graph, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Captured:
        try:
            return capture(self.name, self.function, self.needs, graph, variables, params)
        except faults.NotCapturable as reason:
            logger.debug("%s cannot be captured: %s", faults.function_label(self.name), str(reason))
            raise

    def plainly(self, variables: Sequence[Tensor], params: Sequence[Tensor], under_mode: bool = False) -> Tensor:
        """Its value, without a graph. Pass `under_mode` if it may take a branch that has not been seen."""
        if under_mode:
            self.needs.require_function_mode(self.name, "may take a branch that has not been seen")
        return run_plainly(self.name, self.function, self.needs, variables, params)

    def with_autograd(self, variables: Sequence[Tensor], params: Sequence[Tensor]) -> Tensor:
        mode = AutogradMode(self.name, self.needs, [*variables, *params], self._custom_gradchecks)
        result = run_with_autograd(mode, self.function, variables, params, not self._has_run_with_autograd)
        self._has_run_with_autograd, self.largest_tensor = True, mode.largest_tensor
        check_result(self.name, result)
        return result.double()

    def gradcheck_near(self, variables: Sequence[Tensor], params: Sequence[Tensor], room: Sequence[Tensor]) -> None:
        """Check autograd's gradient now, and its second derivative when `gradcheck` is asked for that."""
        name, function, needs = self.name, self.function, self.needs

        def values(leaves: Sequence[Tensor]) -> Tensor:
            return run_with_autograd(AutogradMode(name, needs, leaves, {}), function, leaves, params).double()

        self._own_gradcheck = Gradcheck(faults.subject(name), values, variables, room)
        self.gradcheck(1)

    def gradcheck(self, order: int) -> None:
        """Raise if a derivative of this order disagrees with finite differences. Each check runs only once."""
        for check in (*self._custom_gradchecks.values(), self._own_gradcheck):
            if check is not None:
                check(order)
