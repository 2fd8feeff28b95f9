"""True derivatives for writes to repeated indices, and for embeddings.

In `y[[0, 0]] = x` one entry of x is overwritten, yet autograd gives both a derivative. On a GPU the two also race.
So all writes to one place get the value of the last, and the others are cut out of the graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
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
_READS: dict[str, Callable[..., Tensor]] = {
    "scatter": torch.gather,
    "index_copy": torch.index_select,
    "index_put": torch.ops.aten.index,
    "put": torch.take,
}


def lasting(target: Tensor, values: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
    """For each write, the last value that goes to its place. `read` picks the places that are written."""
    places = read(torch.arange(target.numel(), device=target.device).view(target.shape))
    if not places.numel():
        return values
    values, turns = _spread(values, places.shape), torch.arange(places.numel(), device=target.device)
    last = (
        turns.new_zeros(target.numel()).scatter_reduce(0, places.reshape(-1), turns, "amax")[places].to(values.device)
    )
    return torch.where(last == turns.view(places.shape).to(values.device), values, values.detach().reshape(-1)[last])


def _spread(values: Tensor, shape: torch.Size) -> Tensor:
    """One value for each place written, as an assignment broadcasts them."""
    return values.reshape(values.shape[max(0, values.ndim - len(shape)) :]).expand(shape)


def _needs_gradient(values: Any) -> bool:
    return isinstance(values, Tensor) and values.requires_grad and torch.is_grad_enabled()


def with_lasting_values(name: str, target: Tensor, *args: Any) -> tuple[Any, ...]:
    """The arguments of one of the WRITES, corrected."""
    *where, values = args
    if not isinstance(values, Tensor) or values.numel() == 0:
        return target, *args
    if name == "scatter" and values.ndim == where[1].ndim:  # autograd fails on a source larger than the index
        values = values[tuple(map(slice, where[1].shape))]
    elif name == "put":
        values = values.reshape(where[0].shape)
    return target, *where, lasting(target, values, lambda numbered: _READS[name](numbered, *where))


def corrected_operation(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
    """The arguments of an ATen operation, corrected if it is one of the WRITES and has a derivative or may race."""
    name = "index_put" if name == "_index_put_impl" else name
    if name not in WRITES or kwargs:
        return args
    count = 1 + len(WRITES[name])
    accumulates, is_distinct = any(args[count : count + 1]), name == "index_put" and not may_repeat(tuple(args[1]))
    if accumulates or is_distinct or (args[0].is_cpu and not _needs_gradient(args[count - 1])):
        return args
    return *with_lasting_values(name, *args[:count]), *args[count:]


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
    return func(*with_lasting_values(name, *given) if _needs_gradient(given[-1]) else given, **kwargs)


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
    if may_repeat(index) and _needs_gradient(values):
        values = lasting(target, values, lambda numbered: numbered[index])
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
