"""Rules for matrix products, and for PyTorch's checks of a factorisation."""

from __future__ import annotations

from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.elementwise import scaled
from nlpbridge.compiler.capture.rules.reductions import sum_along
from nlpbridge.compiler.capture.rules.site import Site, rule, site_rule
from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call


def _to_scipy(matrix: Tensor) -> Any:
    entries = matrix.detach().cpu().to_sparse_coo().coalesce()
    return sp.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), shape=tuple(matrix.shape))


@site_rule("mm", "mv", "bmm")
def _matmul(site: Site, a: Tensor, b: Tensor) -> Node:
    shape = (*a.shape[:-1], *b.shape[a.ndim - 1 :])
    if b.layout is not torch.strided and b.ndim == 2:
        return views.permute(algebra.sparse_product(_to_scipy(b).T, views.permute(site.read(a), (1, 0))), (1, 0))
    right = site.read(b) if b.ndim > 1 else views.reshape(site.read(b), (len(b), 1))
    if a.layout is not torch.strided and a.ndim == 2:
        return views.reshape(algebra.sparse_product(_to_scipy(a), right), shape)
    return views.reshape(algebra.matrix_product(site.read(a), right), shape)


@site_rule("addmm", "addmv", "baddbmm", "_sparse_addmm")
def _added_product(site: Site, x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Node:
    result = scaled(_matmul(site, a, b), alpha)
    return result if beta == 0 else result + scaled(site.read(x), beta)


rule("dot", "vdot")(lambda a, b: sum_along(a * b))


@rule("linalg_cross")
def _cross(a: Node, b: Node, dim: int = -1) -> Node:
    (a0, a1, a2), (b0, b1, b2) = ([views.narrow(x, dim, k, 1) for k in range(3)] for x in (a, b))
    return views.concatenate([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], dim)


@site_rule("_linalg_check_errors")
def _check_factorisation(site: Site, info: Tensor, *_: Any, **__: Any) -> tuple[()]:
    site.guards.append(call("eq", site.read(info), 0.0))
    return ()


@site_rule("_assert_async")
def _assert(site: Site, condition: Tensor, *_: Any) -> tuple[()]:
    site.guards.append(call("ne", site.read(condition), 0.0))
    return ()
