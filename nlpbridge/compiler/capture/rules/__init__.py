"""Rules from PyTorch's operations to nodes, one module per family."""

from __future__ import annotations

from typing import Any

from nlpbridge.compiler.capture.rules import (
    complex_numbers,
    elementwise,
    indexing,
    layers,
    linear_algebra,
    lookups,
    products,
    reductions,
    windows,
)
from nlpbridge.compiler.capture.rules.opaque import may_decompose, without_rule
from nlpbridge.compiler.capture.rules.site import RULES, Site

__all__ = [
    "elementwise",
    "indexing",
    "layers",
    "linear_algebra",
    "lookups",
    "may_decompose",
    "products",
    "reductions",
    "windows",
    "apply_rule",
    "without_rule",
]


def apply_rule(site: Site) -> Any:
    """The nodes of the call's results, or NotImplemented."""
    if site.func.namespace != "aten":
        return NotImplemented
    if complex_numbers.involves_complex(site):
        return complex_numbers.apply_complex_rule(site)
    found = RULES.get(site.name)
    return NotImplemented if found is None else found(site, *site.args, **site.kwargs)
