"""Rules for operations that move entries. Running one on addresses shows where each entry comes from.

For `x.roll(1)`, rolling the addresses [0, 1, 2] gives [2, 0, 1], and the node is a gather of `x` at those. So PyTorch
itself supplies the meaning of every form of indexing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from numpy.typing import NDArray
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import scaled
from nlpbridge.compiler.capture.rules.lookups import by_varying_index
from nlpbridge.compiler.capture.rules.shortcuts import add_shortcuts
from nlpbridge.compiler.capture.rules.site import RULES, Site, site_rule
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.pytorch.faults import NotCapturable
from nlpbridge.pytorch.torch_internals import names

LARGE_MOVE = 4096  # entries; from here on PyTorch's copies are faster than a gather
_LOOKUPS = names("index _unsafe_index index_select gather take embedding")
_COMBINING = {"amax": "maximum", "amin": "minimum", "prod": "mul"}
# The positions of the arguments that hold data; any other tensor is an index.
_DATA_ARGUMENTS = {
    **dict.fromkeys(
        _LOOKUPS
        | names(
            "masked_select roll flip repeat tril triu diag_embed "
            "select_backward slice_backward diagonal_backward pixel_shuffle pixel_unshuffle channel_shuffle rot90"
        ),
        (0,),
    ),
    **dict.fromkeys(("slice_scatter", "select_scatter", "diagonal_scatter"), (0, 1)),
    **dict.fromkeys(("index_put", "_unsafe_index_put", "masked_scatter", "put"), (0, 2)),
    **dict.fromkeys(("scatter", "index_copy", "index_fill"), (0, 3)),
}


def _on_host(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    return value.cpu() if isinstance(value, Tensor) else value


def _addresses(source: int, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(views.addresses(source, tuple(shape)))


def _index_varies(site: Site, indices: Sequence[Any]) -> bool:
    flat = [item for index in indices for item in (index if isinstance(index, list | tuple) else [index])]
    varying = [index for index in flat if site.varies(index)]
    if any(index.dtype in (torch.bool, torch.uint8) for index in varying):
        raise NotCapturable("selects by a mask that varies, so shapes vary too; use torch.where")
    return bool(varying)


@site_rule(*_DATA_ARGUMENTS)
def _move(site: Site, *args: Any, **kwargs: Any) -> Any:
    data_at = _DATA_ARGUMENTS[site.name]
    if "reduce" in kwargs or _index_varies(site, [arg for k, arg in enumerate(args) if k not in data_at]):
        return by_varying_index(site) if site.name in _LOOKUPS else NotImplemented
    sources, addressed = [site.node(0.0)], []  # address 0 is what these operations fill gaps with
    for k, arg in enumerate(args):
        if k not in data_at:
            addressed.append(_on_host(arg))
            continue
        addressed.append(
            _addresses(len(sources), arg.shape) if isinstance(arg, Tensor) else len(sources) << views.SOURCE_SHIFT
        )
        sources.append(site.node(arg))
    return views.gather(sources, site.func(*addressed, **kwargs).numpy())


@site_rule("cat")
def _concatenate(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> Node:
    nodes = [site.read(tensor) for tensor in tensors if tensor.numel()]
    return views.concatenate(nodes, dim) if nodes else site.node(0.0)


site_rule("stack")(lambda site, tensors, dim=0: views.stack([site.read(tensor) for tensor in tensors], dim))


@site_rule("constant_pad_nd")
def _pad(site: Site, x: Tensor, pad: Sequence[int], value: float = 0.0) -> Node:
    return padded(site.read(x), pad, value)


def padded(x: Node, pad: Sequence[int], value: float) -> Node:
    if not any(pad):
        return x
    return views.gather([x.graph.number(value), x], torch.constant_pad_nd(_addresses(1, x.shape), pad).numpy())


@site_rule(*(f"{kind}_pad{n}d" for kind in ("reflection", "replication") for n in (1, 2, 3)))
def _pad_with_own_entries(site: Site, x: Tensor, padding: Sequence[int]) -> Node:
    return views.gather([site.read(x)], site.func(_addresses(0, x.shape).double(), padding).long().numpy())


def _accumulate(base: Node, targets: Tensor, values: Node) -> Node:
    """`base`, with each of `values` added at the flat position that `targets` gives for it."""
    rows: NDArray[np.int64] = targets.reshape(-1).numpy()
    matrix = sp.coo_array((np.ones(len(rows)), (rows, np.arange(len(rows)))), shape=(base.size, len(rows)))
    column = views.reshape(views.expand(values, tuple(targets.shape)), (len(rows), 1))
    return base + views.reshape(algebra.sparse_product(matrix, column), base.shape)


@site_rule("index_add")
def _index_add(site: Site, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Any:
    if site.varies(index):
        return NotImplemented
    targets = _addresses(0, x.shape).index_select(dim, index.cpu())
    return _accumulate(site.read(x), targets, views.reshape(scaled(site.read(source), alpha), targets.shape))


@site_rule("scatter_add")
def _scatter_add(site: Site, x: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    if site.varies(index):
        return NotImplemented
    values = site.read(src)
    for axis, length in enumerate(index.shape if values.ndim else ()):
        values = views.narrow(values, axis, 0, length)
    return _accumulate(site.read(x), _addresses(0, x.shape).gather(dim, index.cpu()), values)


@site_rule("scatter_reduce")
def _scatter_reduce(site: Site, x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, **options: bool) -> Any:
    if site.varies(index):
        return NotImplemented
    counts = torch.zeros_like(x).scatter_add(dim, index, torch.ones_like(src))
    keeps_own = (counts == 0) | options.get("include_self", True)
    own = site.read(x)
    if reduce in _COMBINING:
        kept = _addresses(0, x.shape)[keeps_own.cpu()]
        targets = torch.cat([kept, _addresses(0, x.shape).gather(dim, index.cpu()).reshape(-1)])
        used = torch.atleast_1d(_addresses(1, src.shape))[tuple(map(slice, index.shape))]
        values = views.gather([own, site.read(src)], torch.cat([kept, used.reshape(-1)]).numpy())
        return views.reshape(algebra.fold_groups(_COMBINING[reduce], values, targets.numpy()), own.shape)
    result = _scatter_add(site, torch.zeros_like(x), dim, index, src) + call("where", site.read(keeps_own), own, 0.0)
    return result if reduce == "sum" else result / site.read(counts + keeps_own)


@site_rule("index_reduce")
def _index_reduce(site: Site, x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Any:
    if not source.ndim:
        return NotImplemented
    spread = index.view(-1, *[1] * (source.ndim - 1 - dim % source.ndim)).expand(source.shape)
    return _scatter_reduce(site, x, dim, spread, source, reduce, **options)


@site_rule("index_put", "_unsafe_index_put")
def _index_put(site: Site, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Any:
    mask = indices[0]
    if len(indices) == 1 and site.varies(mask) and mask.dtype is torch.bool and values.numel() == 1:
        own, value = site.read(x), views.reshape(site.read(values), ())
        chosen = views.reshape(site.read(mask), (*mask.shape, *[1] * (x.ndim - mask.ndim)))
        return call("where", chosen, own + value if accumulate else value, own)
    if not accumulate or _index_varies(site, indices):
        return _move(site, x, indices, values)
    targets = torch.ops.aten.index(_addresses(0, x.shape), _on_host(indices))
    return _accumulate(site.read(x), targets, site.read(values))


@site_rule("put")
def _put(site: Site, x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Any:
    return NotImplemented if accumulate else _move(site, x, index, source)


MOVING_OPERATIONS = frozenset(name for name, found in RULES.items() if found is _move) | {"cat", "stack", "index_put"}
add_shortcuts(
    "cat constant_pad_nd reflection_pad2d replication_pad2d pixel_shuffle pixel_unshuffle roll flip", LARGE_MOVE
)
