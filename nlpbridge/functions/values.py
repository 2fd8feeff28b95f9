"""Runs a function for its value alone, under the function mode only if it has been seen to need that."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from nlpbridge.functions.function_mode import Function, FunctionMode
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch import torch_internals
from nlpbridge.pytorch.arguments import lent, plain_copy


def run_plainly(
    function: Function,
    needs: Needs,
    variables: Sequence[Tensor],
    params: Sequence[Tensor],
    mode: FunctionMode | None = None,
) -> Tensor:
    """The function's value, with no graph behind it. It gets copies, which it may overwrite."""
    try:
        return _run_plainly(function, needs, variables, params, mode)
    except RuntimeError as error:
        if not needs.learns_from(error):
            raise
    return _run_plainly(function, needs, variables, params, mode)


def _run_plainly(
    function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor], mode: FunctionMode | None
) -> Tensor:
    if mode is None and (needs.function_mode or needs.numpy_operands or needs.module_hooks):
        mode = FunctionMode(needs)
        mode.precision.lasting = needs.wide_weights

    def call(own_variables: list[Tensor], own_params: list[Tensor]) -> Tensor:
        if needs.autograd:
            own_variables = [leaf.requires_grad_().clone() for leaf in own_variables]
        if mode is None:
            return function(own_variables, own_params)
        result = None
        try:
            result = mode.run(function, own_variables, own_params)
            return result
        finally:
            mode.precision.hand_back(result)

    with torch_internals.outside_inference():
        torch.set_grad_enabled(needs.autograd)  # until the block ends
        result = lent((variables, params), None if needs.autograd else needs.changed_arguments, plain_copy, call)
    if mode is not None and mode.has_new_draws:  # a second run shows whether they repeat
        run_plainly(function, needs, variables, params)
    return result.detach().double()
