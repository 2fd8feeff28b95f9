"""True curvature at zero, the usual start, for smooth functions that are written with a kink or a special case.

Autograd takes the slope of r = |u| at zero to be 0, and so finds no curvature in r² or cos r. But a smooth g(r) is
g(0) + g''(0) u² / 2 there, to second order. So that term is added wherever r is zero, which changes no value and no
gradient. autodiff/symbolic.py does the same in compiled code.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from nlpbridge.pytorch.autograd_graph import leaves_behind
from nlpbridge.pytorch.autograd_products import irregular_like, vjp
from nlpbridge.pytorch.corrections.scope import is_left_to_autograd

# Below this, sinc's series is exact to rounding, and the second derivative of sin(y) / y would lose digits.
SINC_SERIES_BELOW = 0.1

# The roots in live graphs, by the call that made each. In `x.norm() * x.norm()`, both must be one r for g to be r².
_roots: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


def _identity(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A key that is equal for repeats of one call. Tensors without a `grad_fn` always count as different."""

    def of(value: Any) -> Any:
        return (value.grad_fn or object(), value.output_nr) if isinstance(value, Tensor) else repr(value)

    return func, *map(of, args), *((key, of(value)) for key, value in kwargs.items())


def _with_curvature(root: Tensor, square: Tensor, zero: Tensor, identity: Any, is_passive: bool = False) -> Tensor:
    """The square root of `square`, with the term above where the mask `zero` is set. Elsewhere it is `root`.

    `clamp` passes `is_passive`. Its |u| then gets the term only if the function also calls `abs` on the same u.
    """
    root, half_square = _roots.setdefault(identity, torch.where(zero, 0.0, root)), torch.where(zero, square, 0.0) / 2
    if not is_passive:
        root.nlpbridge_is_curved = True  # type: ignore[attr-defined]

    def curvature(slope: Tensor | None) -> Tensor | None:
        """From g'(r), g''(r). A smooth g has no mixed derivative in r at zero, so one pass serves all entries."""
        if slope is None:
            return None
        found = None
        if torch.is_grad_enabled() and slope.requires_grad and hasattr(root, "nlpbridge_is_curved"):
            (found,) = torch.autograd.grad(slope, root, zero.to(slope.dtype), retain_graph=True, allow_unused=True)
        return torch.zeros_like(slope) if found is None else found.nan_to_num(0.0, 0.0, 0.0)

    half_square.register_hook(curvature)
    return root + half_square


def _has_zeros(result: Any) -> bool:
    return is_left_to_autograd(result) and result.count_nonzero().item() < result.numel()  # `all` takes thrice as long


def _squares(x: Tensor) -> Tensor:
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def _root(square: Tensor, identity: Any) -> Tensor:
    zero = square == 0
    return _with_curvature(square.masked_fill(zero, 1.0).sqrt(), square, zero, identity)


def magnitude(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`abs` and `hypot`."""
    result = func(*args, **kwargs)
    if not _has_zeros(result):
        return result
    zero, sides = result == 0, [*args, *kwargs.values()]
    square = torch.stack([_squares(torch.where(zero, side, 0.0)) for side in sides]).sum(0)
    root = func(*(torch.where(zero, 1.0, side) for side in sides))
    return _with_curvature(root, square, zero, _identity(None, tuple(sides), {}))


def norm(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    result = func(*args, **kwargs)
    if not _has_zeros(result):
        return result
    given = dict(zip(("input", "ord", "dim"), args, strict=False)) | kwargs
    x = next(value for value in given.values() if isinstance(value, Tensor))
    order = given.get("p", given.get("ord"))
    dim = given.get("dim", given.get("axis", (-2, -1) if func is torch.linalg.matrix_norm else None))
    axes = x.ndim if dim is None else 1 if isinstance(dim, int) else len(dim)
    is_spectral = axes == 2 and func in (torch.linalg.norm, torch.linalg.matrix_norm)
    if order in (None, "fro") or (order == 2 and not is_spectral):
        return _root(_squares(x).sum(dim).reshape(result.shape), _identity(func, args, kwargs))
    return result


def euclidean(x: Tensor, p: float, dim: int | None, keepdim: bool = False) -> Tensor:
    return norm(torch.linalg.vector_norm, x, p, dim, keepdim)


def distance(func: Any, input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    return euclidean(input - other, p, None)


def pairwise_distance(
    func: Any, x1: Tensor, x2: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    return euclidean(x1 - x2 + eps, p, -1, keepdim)


def deviation(func: Any, *args: Any, **kwargs: Any) -> Any:
    result = func(*args, **kwargs)
    if not _has_zeros(result[0] if func is torch.std_mean else result):
        return result
    root = _root(torch.var(*args, **kwargs), _identity(func, args, kwargs))
    return (root, result[1]) if func is torch.std_mean else root


def square_root(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Treats the root of a sum of squares as a norm. A gradient that is not zero still becomes infinite at zero."""
    result = func(*args, **kwargs)
    if not args or not _has_zeros(result) or result.is_complex() or not _is_stationary(args[0], result == 0):
        return result
    root = _root(args[0], _identity(func, args, kwargs))
    undefined = torch.where(result == 0, args[0], 0.0)
    undefined.register_hook(lambda slope: None if slope is None else slope.detach().masked_fill(slope != 0, math.inf))
    return root + undefined


def _is_stationary(tensor: Tensor, chosen: Tensor) -> bool:
    """Whether the chosen entries have a zero gradient with respect to every leaf of their graph."""
    slopes = vjp([tensor], leaves_behind(tensor), [(2 + irregular_like(tensor)) * chosen])
    return not any(slope.any() for slope in slopes)


def clamp(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A clamp at zero is (u ± |u|) / 2, and its kink may cancel that of |u|, as in `Binomial.log_prob`."""
    result = func(*args, **kwargs)
    if len(args) != 1 or len(kwargs) != 1 or not _has_zeros(result):
        return result
    ((side, limit),), (u,) = kwargs.items(), args
    if isinstance(limit, Tensor) or limit != 0 or u.all():
        return result
    zero = u == 0
    size = _with_curvature(u.abs(), u.square(), zero, _identity(None, args, {}), is_passive=True)
    return result + torch.where(zero, size, 0.0) / (2 if side == "min" else -2)


def power(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Autograd takes xᵖ to be constant in x wherever p is zero, which loses the mixed second derivative."""
    if len(args) != 2 or kwargs:
        return func(*args, **kwargs)
    base, exponent = args
    if isinstance(exponent, float) and exponent == 0.5:
        return square_root(func, *args)
    result = func(*args)
    if type(exponent) in (int, float) or not all(isinstance(arg, Tensor) and arg.requires_grad for arg in args):
        return result
    if not is_left_to_autograd(result) or result.is_complex() or exponent.all():
        return result
    special = (exponent == 0) & (base > 0) & base.isfinite()
    return torch.where(special, (exponent * torch.where(special, base, 1.0).log()).exp(), result)


def sinc(func: Any, input: Tensor, **kwargs: Any) -> Tensor:
    """PyTorch's formula makes zero a special case, with no curvature."""
    result = func(input, **kwargs)
    if not is_left_to_autograd(result) or input.is_complex():
        return result
    near = input.abs() < SINC_SERIES_BELOW
    return torch.where(near, sinc_series(torch.where(near, input, 0.0)), func(torch.where(near, 1.0, input)))


def sinc_series(x: Any) -> Any:
    total, square = 1.0, x * x
    for k in range(7, 0, -1):
        total = 1.0 - square * (math.pi**2 / (2 * k * (2 * k + 1))) * total
    return total


def logarithm_times(func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """`xlogy` and `xlog1py`, whose special case for a zero factor is needed only where the logarithm is not finite."""
    result = func(*args, **kwargs)
    if len(args) != 2 or not all(isinstance(arg, Tensor) for arg in args) or not _has_zeros(result):
        return result
    factor, argument = args
    is_special = (factor == 0) & ~func(torch.ones_like(result), argument.detach()).isfinite()
    safe = torch.where(is_special, 1.0, argument)
    return torch.where(is_special, result.detach(), factor * (safe.log1p() if "1p" in func.__name__ else safe.log()))
