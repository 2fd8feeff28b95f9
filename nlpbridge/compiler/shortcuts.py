"""The PyTorch calls that nodes were expanded from, for stages that would rather make the call.

A rule writes a convolution as a padding, a view of its windows and a matrix product. Those nodes give exact patterns
and tangents, but PyTorch's own kernel gives the value and the vjp in less time and memory. A *shortcut* is that call.
It has the value of its node, so using it is optional, and a node that loses it is merely slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from nlpbridge.compiler.ir.graph import Graph, Node


class Shortcut(NamedTuple):
    function: Callable[..., Tensor]  # of the operands' values; autograd can differentiate it twice
    operands: tuple[Node, ...]


def shortcuts_of(graph: Graph) -> dict[Node, Shortcut]:
    """The graph's shortcuts, by the node that each computes. They live as long as the graph."""
    return graph.shortcuts
