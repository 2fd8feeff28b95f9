"""An operation that holds a function (loops/held.py) as one opaque operation, for when that cannot be compiled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nlpbridge.functions.autograd import AutogradMode, run_with_autograd
from nlpbridge.functions.custom import CustomCall
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.held import HeldCall


class PlainCall(CustomCall):
    """Its arguments are the call's operands and then its `args`. It is differentiated as the eager engine would."""

    def __init__(self, name: str, held: HeldCall, arguments: Sequence[Any], varying_at: Sequence[int]) -> None:
        super().__init__(name, type(held.operation), arguments, {}, varying_at)
        self._held, self._count = held._replace(operands=(), args=()), len(held.operands)
        self._latest: tuple[list[Tensor], Tensor] | None = None  # so that one loop serves a value and its derivatives

    def on(self, tensors: Sequence[Tensor]) -> HeldCall:
        arguments = self.arguments(tensors)
        return self._held._replace(operands=arguments[: self._count], args=arguments[self._count :])

    def __call__(self, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        latest, given = self._latest, [tensor.detach().clone() for tensor in tensors]
        if latest is None or not all(map(torch.equal, latest[0], given)):
            with torch.no_grad():
                latest = self._latest = given, super().__call__(given)[0].detach()
        found = latest[1].clone()
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return (found,)
        mode = AutogradMode(Needs(self._name, function_mode=True), tensors, {})
        return (run_with_autograd(mode, lambda copies, _: self.on(copies).run(found), tensors, []),)

    def _prepared(self, tensors: Sequence[Tensor]) -> Callable[[], Any]:
        return self.on(tensors).run
