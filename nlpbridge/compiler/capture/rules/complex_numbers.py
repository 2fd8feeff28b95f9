"""Rules for complex numbers, in terms of their real and imaginary parts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import scaled
from nlpbridge.compiler.capture.rules.indexing import MOVING_OPERATIONS
from nlpbridge.compiler.capture.rules.site import RULES, Site
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call

Parts = tuple[Node, Node]

_LINEAR = MOVING_OPERATIONS | {"clone", "neg", "sum", "mean", "cumsum", "index_add", "scatter_add", "trace"}
_BILINEAR = frozenset({"mm", "mv", "bmm", "dot"})


def involves_complex(site: Site) -> bool:
    results = site.result if isinstance(site.result, tuple | list) else (site.result,)
    return any(isinstance(value, Tensor) and value.is_complex() for value in (*results, *site.args))


def _parts(site: Site, value: Any) -> Parts:
    if not isinstance(value, Tensor):
        return site.node(complex(value).real), site.node(complex(value).imag)
    node = site.memory.read(value)
    if value.is_complex():
        return views.select(node, -1, 0), views.select(node, -1, 1)
    return node, views.expand(site.node(0.0), node.shape)


class _PartSite(Site):
    """A site that reads one part of each tensor: `choose(tensor)` says which."""

    __slots__ = ("_choose",)

    def __init__(self, site: Site, choose: Callable[[Tensor], int]) -> None:
        super().__init__(site.memory, site.guards, site.name, site.func, site.args, site.kwargs, site.result)
        self._choose = choose

    def read(self, value: Any) -> Any:
        return _parts(self, value)[self._choose(value)] if isinstance(value, Tensor) else value

    def apply_real_rule(self) -> Any:
        kwargs = {key: value for key, value in self.kwargs.items() if key != "dtype"}
        return RULES[self.name](self, *self.args, **kwargs)


def _complex_product(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _reciprocal(z: Parts) -> Parts:
    return _quotient((z[0].graph.number(1.0), z[0].graph.number(0.0)), z)


def _quotient(a: Parts, b: Parts) -> Parts:
    """Both are first divided by the size of `b`, which cancels exactly, so that its square stays in range."""
    size = call("stop_gradient", call("abs", b[0]) + call("abs", b[1]))
    real, imaginary = b[0] / size, b[1] / size
    product = _complex_product((a[0] / size, a[1] / size), (real, -imaginary))
    square = real * real + imaginary * imaginary
    return product[0] / square, product[1] / square


def _polar(size: Node, angle: Node) -> Parts:
    return size * call("cos", angle), size * call("sin", angle)


def _modulus(z: Parts) -> Node:
    return call("hypot", *z)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: (a[0] + scaled(b[0], alpha), a[1] + scaled(b[1], alpha)),
    "sub": lambda a, b, alpha=1: (a[0] - scaled(b[0], alpha), a[1] - scaled(b[1], alpha)),
    "rsub": lambda a, b: (b[0] - a[0], b[1] - a[1]),
    "mul": _complex_product,
    "div": _quotient,
    "reciprocal": _reciprocal,
    "exp": lambda z: _polar(call("exp", z[0]), z[1]),
    "abs": _modulus,
    "angle": lambda z: call("atan2", z[1], z[0]),
    "polar": lambda size, angle: _polar(size[0], angle[0]),
    "complex": lambda real, imaginary: (real[0], imaginary[0]),
    "_conj_physical": lambda z: (z[0], -z[1]),
}


def _is_sparse_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is not torch.strided


def _result_parts(site: Site) -> Any:
    name, args = site.name, site.args
    if any(isinstance(value, complex) for value in site.kwargs.values()):
        return NotImplemented
    if name in _FORMULAS and set(site.kwargs) <= {"alpha"}:
        return _FORMULAS[name](*(_parts(site, arg) for arg in args), **site.kwargs)
    if name == "pow" and not isinstance(args[1], Tensor) and args[1] == 2:
        return _complex_product(_parts(site, args[0]), _parts(site, args[0]))
    if name == "_to_copy" and site.result.dtype.is_complex:
        return _parts(site, args[0])
    if name in _LINEAR and name not in ("scatter", "index_fill"):  # those two may be given a number to write
        return _PartSite(site, lambda _: 0).apply_real_rule(), _PartSite(site, lambda _: 1).apply_real_rule()
    if name in _BILINEAR and args[0] is not args[1]:
        products = {(i, j): _part_product(site, i, j) for i in (0, 1) for j in (0, 1)}
        return products[0, 0] - products[1, 1], products[0, 1] + products[1, 0]
    return NotImplemented


def _part_product(site: Site, first: int, second: int) -> Node:
    part = _PartSite(site, lambda tensor: first if tensor is site.args[0] else second)
    part.args = [
        _sparse_part(arg, k) if _is_sparse_tensor(arg) else arg
        for arg, k in zip(site.args, (first, second), strict=True)
    ]
    return part.apply_real_rule()


def _sparse_part(matrix: Tensor, part: int) -> Tensor:
    entries = matrix.to_sparse_coo().coalesce()
    values = torch.view_as_real(entries.values().resolve_conj())[:, part]
    return torch.sparse_coo_tensor(entries.indices(), values, matrix.shape, check_invariants=False)


def apply_complex_rule(site: Site) -> Any:
    result = _result_parts(site)
    if not isinstance(result, tuple):
        return result
    if NotImplemented in result:
        return NotImplemented
    if not site.result.is_complex():  # a real dtype was asked for, which drops the imaginary part
        return result[0]
    return views.stack([views.expand(part, tuple(site.result.shape)) for part in result], -1)
