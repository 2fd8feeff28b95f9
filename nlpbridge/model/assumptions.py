"""Whether a recording holds for other params, when a function has taken Python values from them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nlpbridge.compiler.capture.decisions import Assumption
from nlpbridge.compiler.ir.graph import Kind, toposort
from nlpbridge.compiler.pipeline import CPU, params_by_node
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.arguments import device_of


class Assumptions:
    """Values that a recording or a proof took from `params`."""

    def __init__(self, listed: Sequence[Assumption], params: Sequence[Tensor]) -> None:
        self.listed = listed
        self._nodes = toposort(assumption.node for assumption in self.listed)
        self._leaves = [node for node in self._nodes if node.kind is Kind.PARAM]
        self._known_to_hold = params

    @property
    def first_place(self) -> str:
        return faults.quote_line(self.listed[0].line)

    def hold_for(self, params: Sequence[Tensor]) -> bool:
        if not self.listed or params is self._known_to_hold:
            return True
        now, then = params_by_node(params), params_by_node(self._known_to_hold)
        if not all(torch.equal(now[leaf.data, leaf.shape], then[leaf.data, leaf.shape]) for leaf in self._leaves):
            try:
                if not self._evaluate(params):
                    return False
            except Exception as error:
                if not (faults.is_failed_evaluation(error) or isinstance(error, IndexError)):
                    raise
                return False
        self._known_to_hold = params
        return True

    def _evaluate(self, params: Sequence[Tensor]) -> bool:
        from nlpbridge.compiler.stages.dense.operations import replay  # slow to load

        device = device_of(params) or CPU
        _, point = replay(self._nodes, {Kind.PARAM: params_by_node(params)}, device)
        pairs = ((point.values[node], value.tensor().to(device)) for node, value, _ in self.listed)
        return all(((now == then) | (now.isnan() & then.isnan())).all() for now, then in pairs)
