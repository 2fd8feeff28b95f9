"""Derivatives of the values for writes to repeated indices, and for embeddings.

In `y[[0, 0]] = x` one entry of x is overwritten, yet autograd gives both a derivative. Making the same write with
labels in place of the values shows which ones last, and the others are cut out of the graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Each write's parameters after the target. The last one holds the values.
WRITES = {
    "scatter": ("dim", "index", "src"),
    "index_copy": ("dim", "index", "source"),
    "index_put": ("indices", "values"),
    "put": ("index", "source"),
}


def lasting(target: Tensor, values: Tensor, write: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`values`, with no derivative for those that `write(target, values)` overwrites."""
    labels = torch.arange(1, values.numel() + 1, device=target.device).view(values.shape)
    written = write(torch.zeros(target.shape, dtype=torch.long, device=target.device), labels).reshape(-1)
    lasts = torch.zeros(values.numel() + 1, dtype=torch.bool, device=target.device).index_fill(0, written, True)
    return torch.where(lasts[1:].view(values.shape).to(values.device), values, values.detach())


def _spread(values: Tensor, shape: torch.Size) -> Tensor:
    """One value for each place written, as an assignment broadcasts them."""
    return values.reshape(values.shape[max(0, values.ndim - len(shape)) :]).expand(shape)


def _needs_gradient(values: Any) -> bool:
    return isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled()


def with_lasting_values(name: str, target: Tensor, *args: Any) -> tuple[Any, ...]:
    """The arguments of one of the WRITES, corrected."""
    *where, values = args
    if not _needs_gradient(values) or values.numel() == 0:
        return target, *args
    if name == "index_put":
        values = _spread(values, torch.ops.aten.index(target.detach(), where[0]).shape)
    elif name == "scatter" and values.ndim and where[1].numel():  # autograd fails on a source larger than the index
        values = values[tuple(map(slice, where[1].shape))]
    write = getattr(torch.ops.aten, name)
    return target, *where, lasting(target, values, lambda scratch, labels: write(scratch, *where, labels))


def overwrite(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    name = func.__name__.removesuffix("_")
    if name == "scatter" and kwargs.get("reduce"):
        return _reducing_scatter(func, *args, **kwargs)
    parameters = WRITES[name]
    by_name = parameters[max(0, len(args) - 1) :]
    accumulates = kwargs.get("accumulate") or any(args[1 + len(parameters) :])
    if accumulates or not args or not set(by_name) <= set(kwargs):
        return func(*args, **kwargs)
    given = [*args[: 1 + len(parameters)], *(kwargs.pop(key) for key in by_name)]
    return func(*with_lasting_values(name, *given), **kwargs)


def _reducing_scatter(func: Any, *args: Any, reduce: str, **kwargs: Any) -> Tensor:
    """This older spelling of `scatter_reduce` has no derivative."""
    given = dict(zip(("input", "dim", "index", "src"), args, strict=False)) | kwargs
    target, index, source = given["input"], given["index"], given.get("src", given.get("value"))
    if not isinstance(source, Tensor) or not source.ndim:
        source = target.new_zeros(index.shape) + source
    method = target.scatter_reduce_ if func.__name__.endswith("_") else target.scatter_reduce
    source = source[tuple(map(slice, index.shape))]
    return method(given["dim"], index, source, {"add": "sum", "multiply": "prod"}.get(reduce, reduce))


def may_repeat(index: Any) -> bool:
    """Whether an index of this kind can name an entry twice."""
    if isinstance(index, tuple):
        return any(map(may_repeat, index))
    if isinstance(index, Tensor):
        return index.ndim > 0 and index.dtype not in (torch.bool, torch.uint8)
    return isinstance(index, list | np.ndarray)


def assign(func: Any, target: Tensor, index: Any, values: Any) -> None:
    """`target[index] = values`."""

    def write(scratch: Tensor, labels: Tensor) -> Tensor:
        scratch[index] = labels
        return scratch

    if may_repeat(index) and _needs_gradient(values):
        values = lasting(target, _spread(values, target.detach()[index].shape), write)
    func(target, index, values)


def embedding(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """These options leave the values alone, and zero, rescale or sparsify the gradient for training's sake."""
    if func is torch.embedding:
        return func(*args[:2], **{key: kwargs[key] for key in ("weight", "indices") if key in kwargs})
    plain: dict[str, Any] = {"scale_grad_by_freq": False, "sparse": False}
    if func is torch.nn.functional.embedding:  # a bag does leave its padding out of the values
        plain["padding_idx"] = None
    elif func is not torch.nn.functional.embedding_bag:
        return func(*args, **kwargs)
    return func(*args, **kwargs | plain)
