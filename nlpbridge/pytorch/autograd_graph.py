"""Walks over the graph that autograd keeps behind a tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_behind(value: Tensor) -> Iterator[Any]:
    """The nodes of autograd's graph that led to `value`, each once."""
    seen, stack = set(), [value.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(earlier for earlier, _ in node.next_functions)
            yield node


def leaves_behind(value: Tensor) -> list[Tensor]:
    """The leaves that `value` was computed from, or itself if there are none."""
    return [node.variable for node in nodes_behind(value) if hasattr(node, "variable")] or [value]
