"""Rules for look-ups by an index that varies, and for the searches that give such an index.

In a constant table, `table[k]` is one load. In a tensor that varies, it is the sum of `mask(k == j, table[j])` over the
entries that `k` can reach, which are thus its pattern. An index out of range, for which PyTorch raises, gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.site import Site, site_rule
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.operators import WithTable
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.nlp import Indices

# A sum of masks costs an operation for each entry that an index can reach. PyTorch is faster once one index reaches
# over FEW_CHOICES entries and all together over FEW_MASKS. The dense block is then large enough for a warning.
FEW_CHOICES, FEW_MASKS = 64, 9_999


def _is_affordable(table: Node, results: int, choices: int) -> bool:
    return table.is_constant or choices <= FEW_CHOICES or results * choices <= FEW_MASKS


def _pick(table: Node, starts: Indices, indices: Sequence[tuple[Node, int, int]]) -> Node:
    """Entries of the flat `table`, each some steps past its start.

    Each of `indices` has the number of steps, which broadcasts with `starts`; their stride; and the axis's length.
    """
    graph, choice, offsets = table.graph, None, np.zeros(1, np.int64)
    for index, stride, length in indices:
        index = call("where", call("and", index >= 0.0, index < length), index, math.nan)
        offsets = (offsets[:, None] + stride * np.arange(length)).reshape(-1)
        if table.is_constant:
            choice = index * stride if choice is None else choice + index * stride
        else:
            choice = index if choice is None else choice * length + index
    assert choice is not None
    if table.is_constant:
        return call(WithTable("look_up", table.tensor()), choice + graph.constant(torch.from_numpy(starts)))
    numbers = graph.constant(torch.arange(len(offsets), device="cpu"))
    is_chosen = call("eq", views.reshape(choice, (*choice.shape, 1)), numbers)
    masked = call("mask", is_chosen, views.gather([table], starts[..., None] + offsets))
    total = views.reshape(algebra.sum_over(masked, [masked.ndim - 1]), masked.shape[:-1])
    return total + call("mask", call("ne", choice, choice), math.nan)


def _index_axes(site: Site) -> dict[int, tuple[Tensor, int]]:
    """By the table's axis, each index of the call, and how many of the result's axes come after that index's."""
    table, rest = site.args[0], site.args[1:]
    if site.name in ("take", "embedding"):
        return {0: (rest[0], int(site.name == "embedding"))}
    if site.name in ("gather", "index_select"):
        axis = rest[0] % table.ndim
        return {axis: (rest[1], 0 if site.name == "gather" else table.ndim - 1 - axis)}
    items: list[Tensor | None] = []
    for item in rest[0]:
        items += item.nonzero().unbind(1) if item is not None and item.dtype in (torch.bool, torch.uint8) else [item]
    axes = [axis for axis, item in enumerate(items) if item is not None]
    # The indices' axes take the place of those that they index, if those are adjacent, and otherwise come first.
    after = table.ndim - len(axes) - (axes[0] if axes[-1] - axes[0] < len(axes) else 0)
    return {axis: (item, after) for axis, item in enumerate(items) if item is not None}


def by_varying_index(site: Site) -> Any:
    """The node of `index`, `index_select`, `gather`, `take` or `embedding`."""
    tensor = site.args[0]
    if not (tensor.ndim and site.result.numel()):
        return NotImplemented
    table, shape = site.read(tensor), (tensor.numel(),) if site.name == "take" else tuple(tensor.shape)
    indices = []
    for axis, (index, after) in _index_axes(site).items():
        if site.varies(index):  # from memory, since a complex call's site would give the index's imaginary part
            node, length = views.reshape(site.memory.read(index), (*index.shape, *[1] * after)), shape[axis]
            if site.name in ("index", "_unsafe_index", "take"):
                node = call("where", node < 0.0, node + length, node)
            indices.append((node, math.prod(shape[axis + 1 :]), length))
    if not _is_affordable(table, site.result.numel(), math.prod(length for *_, length in indices)):
        return NotImplemented

    def zeroed(value: Any) -> Any:
        """On the CPU, as the addresses are."""
        if isinstance(value, list | tuple):
            return [zeroed(item) for item in value]
        if site.varies(value):
            return torch.zeros_like(value, device="cpu")
        return value.cpu() if isinstance(value, Tensor) else value

    addresses = torch.from_numpy(views.addresses(0, tuple(tensor.shape)))
    return _pick(table, site.func(addresses, *zeroed(site.args[1:]), **site.kwargs).numpy(), indices)


@site_rule("searchsorted")
def _search(
    site: Site, edges: Tensor, values: Any, right: bool = False, side: str | None = None, sorter: Any = None, **_: Any
) -> Any:
    if sorter is not None or not (edges.numel() and site.result.numel()):
        return NotImplemented
    table, x, length, right = site.read(edges), site.node(values), edges.shape[-1], right or side == "right"
    if table.is_constant and table.ndim == 1:
        if right:  # an entry is over x exactly if the number before it is at least x; and -inf is over nothing
            before = table.data.nextafter(table.data.new_tensor(-math.inf))
            table = table.graph.constant(before.masked_fill(table.data == -math.inf, math.nan))
        return call(WithTable("searchsorted", table.data), x)
    if not _is_affordable(table, x.size * length.bit_length(), length):
        return NotImplemented
    # PyTorch's own bisection. A count of the smaller entries would differ wherever they are out of order.
    starts = views.addresses(0, table.shape)[..., :1] if table.ndim > 1 else np.zeros((), np.int64)
    below, left = x.graph.number(0.0), x.graph.number(length)
    for _step in range(length.bit_length()):
        half = call("floor", left * 0.5)
        entry = _pick(table, starts, [(below + half, 1, length)])
        is_below = call("and", left > 0.0, call("not", entry > x if right else entry >= x))
        passed = call("mask", is_below, half + 1.0)
        below, left = below + passed, call("where", is_below, left - passed, half)
    return below


site_rule("bucketize")(lambda site, values, edges, **options: _search(site, edges, values, **options))
