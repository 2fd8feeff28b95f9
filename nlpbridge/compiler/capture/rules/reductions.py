"""Rules for operations that combine entries along axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import finite_shift, power, square, truth
from nlpbridge.compiler.capture.rules.site import Site, axes_of, rule, site_rule
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call

Dims = int | Sequence[int] | None


def reduced(node: Node, axes: Sequence[int], keepdim: bool) -> Node:
    return node if keepdim else views.reshape(node, [n for axis, n in enumerate(node.shape) if axis not in axes])


def _reduced_size(x: Node, axes: Sequence[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _cast(x: Node, dtype: torch.dtype | None) -> Node:
    """A reduction converts each entry to its `dtype` first."""
    if dtype is None or dtype.is_floating_point:
        return x
    return truth(x) if dtype is torch.bool else call("trunc", x)


@rule("sum")
def sum_along(x: Node, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Node:
    axes = axes_of(x, dim)
    return reduced(algebra.sum_over(_cast(x, dtype), axes), axes, keepdim)


@rule("mean")
def mean(x: Node, dim: Dims = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Node:
    return sum_along(x, dim, keepdim) / _reduced_size(x, axes_of(x, dim))


def _fold(operator: str, x: Node, dim: Dims, keepdim: bool) -> Node:
    axes = axes_of(x, dim)
    if not x.size:
        identity = x.graph.number({"mul": 1.0, "maximum": -math.inf, "minimum": math.inf}[operator])
        return reduced(views.expand(identity, algebra.kept_shape(x.shape, axes)), axes, keepdim)
    return reduced(algebra.fold(operator, x, axes), axes, keepdim)


rule("prod")(lambda x, dim=None, keepdim=False, dtype=None: _fold("mul", _cast(x, dtype), dim, keepdim))
rule("amax")(lambda x, dim=None, keepdim=False: _fold("maximum", x, dim, keepdim))
rule("amin")(lambda x, dim=None, keepdim=False: _fold("minimum", x, dim, keepdim))
rule("any", "_is_any_true")(lambda x, dim=None, keepdim=False: truth(sum_along(truth(x), dim, keepdim)))
rule("all", "_is_all_true")(
    lambda x, dim=None, keepdim=False: call("eq", sum_along(call("eq", x, 0.0), dim, keepdim), 0.0)
)


@site_rule("max", "min")
def _extreme(site: Site, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    operator = "maximum" if site.name == "max" else "minimum"
    if isinstance(dim, Tensor):
        return call(operator, site.read(x), site.read(dim))
    values = _fold(operator, site.read(x), dim, keepdim)
    return values if dim is None else (values, _place_of_extreme(operator, site.read(x), dim, keepdim))


def _place_of_extreme(operator: str, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    """The first place, as in PyTorch, for which a NaN is the extreme."""
    axes = axes_of(x, dim)
    shape = [length if axis in axes else 1 for axis, length in enumerate(x.shape)]
    places = x.graph.constant(torch.arange(math.prod(shape), device="cpu").view(shape))
    extreme = _fold(operator, call("stop_gradient", x), dim, keepdim=True)
    return _fold(
        "minimum", call("where", call("or", call("eq", x, extreme), call("ne", x, x)), places, math.inf), dim, keepdim
    )


rule("argmax")(partial(_place_of_extreme, "maximum"))
rule("argmin")(partial(_place_of_extreme, "minimum"))


@rule("var")
def variance(x: Node, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Node:
    deviation = x - mean(x, dim, keepdim=True)
    freedom = _reduced_size(x, axes_of(x, dim)) - (1 if correction is None else correction)
    return sum_along(deviation * deviation, dim, keepdim) / max(freedom, 0)


rule("std")(lambda *args, **kwargs: call("safe_sqrt", variance(*args, **kwargs)))


@rule("var_mean")
def _variance_and_mean(x: Node, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return variance(x, dim, correction=correction, keepdim=keepdim), mean(x, dim, keepdim)


@rule("linalg_vector_norm", "norm")
def vector_norm(x: Node, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Node:
    if ord in (2, None):
        return call("safe_sqrt", sum_along(square(x), dim, keepdim))
    assert ord is not None
    if ord == 0:
        return sum_along(truth(x), dim, keepdim)
    if math.isinf(ord):
        return _fold("maximum" if ord > 0 else "minimum", call("abs", x), dim, keepdim)
    total = sum_along(power(x if ord % 2 == 0 else call("abs", x), ord), dim, keepdim)
    if ord <= 1:
        return power(total, 1 / ord)
    return call("where", call("eq", total, 0.0), 0.0, power(total, 1 / ord))  # the subgradient 0, as for the 2-norm


def _shifted(x: Node, dim: Dims) -> tuple[Node, Node]:
    shift = finite_shift(_fold("maximum", call("stop_gradient", x), dim, keepdim=True))
    return x - shift, shift


@rule("logsumexp")
def _log_sum_exp(x: Node, dim: Dims, keepdim: bool = False) -> Node:
    shifted, shift = _shifted(x, dim)
    return reduced(call("log", sum_along(call("exp", shifted), dim, keepdim=True)) + shift, axes_of(x, dim), keepdim)


@site_rule("_softmax", "_safe_softmax")
def _softmax(site: Site, x: Tensor, dim: int, *_: Any) -> Node:
    weights = call("exp", _shifted(site.read(x), dim)[0])
    whole = sum_along(weights, dim, keepdim=True)
    if site.name == "_safe_softmax":  # a row that is masked entirely gives zeros
        whole = whole + call("eq", whole, 0.0)
    return weights / whole


@rule("_log_softmax")
def _log_softmax(x: Node, dim: int, half_to_float: bool = False) -> Node:
    shifted, _ = _shifted(x, dim)
    return shifted - call("log", sum_along(call("exp", shifted), dim, keepdim=True))


@rule("cumsum")
def _cumsum(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    return views.move_back(algebra.cumulative_sum(views.move_last(_cast(x, dtype), [dim])), [dim])


@rule("cumprod")
def _cumulative_product(x: Node, dim: int, dtype: torch.dtype | None = None) -> Node:
    """By doubling, which never divides, so that zeros do no harm."""
    x, length, reach = _cast(x, dtype), x.shape[dim] if x.ndim else 1, 1
    while reach < length:
        later = views.narrow(x, dim, reach, length - reach) * views.narrow(x, dim, 0, length - reach)
        x, reach = views.concatenate([views.narrow(x, dim, 0, reach), later], dim), 2 * reach
    return x


@rule("trace")
def _trace(x: Node) -> Node:
    return sum_along(views.view(x, (min(x.shape),), (x.shape[1] + 1,), 0))
