"""Notes the PyTorch call that a rule expanded, for stages that would rather make the call.

A rule writes a convolution as a padding, a view of its windows and a matrix product. Those nodes give exact patterns
and tangents, but PyTorch's own kernel gives the value and the vjp in less time and memory. A *shortcut* is that call.
It has the value of its node, so using it is optional, and a node that loses it is merely slower.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.site import RULES, CallTemplate, Rule, Site
from nlpbridge.compiler.ir.graph import Kind, Shortcut
from nlpbridge.pytorch.precision import tensors_in
from nlpbridge.pytorch.torch_internals import names


def add_shortcuts(operations: str, fewest_entries: int = 0) -> None:
    for name in names(operations):
        RULES[name] = with_shortcut(RULES[name], fewest_entries)


def with_shortcut(expand: Rule, fewest_entries: int = 0) -> Rule:
    """The rule, made to note its call as a shortcut to its first result, if that has at least `fewest_entries`."""

    def noting(site: Site, *args: Any, **kwargs: Any) -> Any:
        nodes = expand(site, *args, **kwargs)
        result, *others = nodes if isinstance(nodes, tuple) else (nodes,)
        if result is NotImplemented or not result.active or result.size < fewest_entries:
            return nodes
        tensors = list(tensors_in([args, list(kwargs.values())]))
        if any(tensor.dtype is not torch.float64 for tensor in tensors):
            return nodes
        func, arguments = site.func, CallTemplate(args, kwargs)

        def function(*operands: Tensor) -> Tensor:
            positional, named = arguments.filled([operand.contiguous() for operand in operands])
            found = func(*positional, **named)
            return found[0] if isinstance(found, tuple) else found

        operands = tuple(map(site.read, tensors))
        if result.kind is Kind.VIEW:  # a later view would read its base directly, and pass the shortcut by
            result = result + 0.0
        if all(operand.order < result.order for operand in operands):
            result.graph.shortcuts[result] = Shortcut(function, operands)
        return (result, *others) if others else result

    return noting
