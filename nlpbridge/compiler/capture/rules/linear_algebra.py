"""Rules for solves, inverses, determinants and Cholesky factors.

They bring each call to one batch of matrices and one of right sides, and ir/matrices/routes.py does the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.opaque import without_rule
from nlpbridge.compiler.capture.rules.site import Rule, Site, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.matrices import routes
from nlpbridge.compiler.ir.symbolic import call
from nlpbridge.compiler.ir.views import transpose


def _matrix_rule(name: str) -> Callable[[Rule], Rule]:
    """Like `site_rule`, but it leaves calls on empty tensors to PyTorch."""

    def register(function: Rule) -> Rule:
        def unless_empty(site: Site, *args: Any, **kwargs: Any) -> Any:
            is_empty = any(isinstance(arg, Tensor) and not arg.numel() for arg in args)
            return NotImplemented if is_empty else function(site, *args, **kwargs)

        return site_rule(name)(unless_empty)

    return register


def _batch_of(node: Node) -> Node:
    """As (batch, n, n). A transpose stays a transpose of the same base, so that the two can share their factors."""
    shape = (math.prod(node.shape[:-2]), *node.shape[-2:])
    if node.kind is Kind.VIEW and node.data.steps[-2] < node.data.steps[-1]:
        return transpose(views.reshape(transpose(node), shape))
    return views.reshape(node, shape)


def _identity(site: Site, a: Tensor) -> Node:
    return views.expand(site.read(torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)), a.shape)


def _broadcast(solve: Callable[[Node, Node], Node], matrix: Node, right: Node, left: bool = True) -> Node:
    """`solve` on two batches of equal length. Right sides that share a matrix become further columns."""
    if not left:
        return transpose(_broadcast(solve, transpose(matrix), transpose(right)))
    batch, (size, width) = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), right.shape[-2:]
    own = (1,) * (len(batch) + 2 - matrix.ndim) + matrix.shape[:-2]
    moved = [*(axis for axis, length in enumerate(own) if length == 1), -1]
    right, count = views.move_last(views.expand(right, (*batch, size, width)), moved), math.prod(own)
    found = solve(_batch_of(matrix), views.reshape(right, (count, size, right.size // (count * size))))
    return views.move_back(views.reshape(found, right.shape), moved)


def _checked(site: Site, a: Tensor, info: Node, check_errors: bool) -> Node:
    if check_errors:
        site.guards.append(call("eq", info, 0.0))
    return views.reshape(info, a.shape[:-2])


@_matrix_rule("_linalg_solve_ex")
def _solve(site: Site, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    is_vector, matrix = b.ndim == 1 or b.shape == a.shape[:-1], site.read(a)
    right = views.reshape(site.read(b), (*b.shape, *[1] * is_vector))
    found = _broadcast(partial(routes.solution, a.is_cpu), matrix, right, left)
    width = found.size * a.shape[-1] // matrix.size
    info = routes.info(a.is_cpu, _batch_of(matrix if left else transpose(matrix)), width)
    return (
        views.reshape(found, site.result[0].shape),
        *_factors_on_the_side(site, a),
        _checked(site, a, info, check_errors),
    )


@_matrix_rule("linalg_lu_factor_ex")
def _lu_factor(site: Site, a: Tensor, pivot: bool = True, check_errors: bool = False) -> Any:
    """The factors have no rule. But the matrix is noted, so that `lu_solve` can solve with it instead."""
    if not pivot or a.shape[-1] != a.shape[-2]:
        return NotImplemented
    return *_factors(site), _checked(site, a, routes.info(a.is_cpu, _batch_of(site.read(a))), check_errors)


def _factors(site: Site) -> tuple[Node, Node]:
    factors, pivots = (without_rule(site, k, site.memory.name, {}) for k in range(2))
    factors.graph.facts["lu", factors] = site.read(site.args[0]), pivots
    return factors, pivots


def _factors_on_the_side(site: Site, a: Tensor) -> tuple[Node, Node]:
    """The LU factors that a solve or a determinant also returns, as if `lu_factor` had made them.

    Autograd gives them no derivative. They need one, since a derivative inside the function is computed from them.
    """
    first = 2 if site.name == "_linalg_slogdet" else 1
    matrix = a.mT if a.is_contiguous() and _factorises_the_transpose(site.func, site.name, first) else a
    name, func, results = "linalg_lu_factor_ex", torch.ops.aten.linalg_lu_factor_ex.default, site.result[first:]
    return _factors(Site(site.memory, [], name, func, (matrix,), {}, results))


@cache
def _factorises_the_transpose(func: Any, name: str, position: int) -> bool:
    """Some releases of PyTorch do, to save copying a contiguous matrix."""
    upper = torch.ones(2, 2, dtype=torch.float64, device="cpu").triu()
    return not func(*[upper] * (2 if name == "_linalg_solve_ex" else 1))[position][0, 1].item()


@_matrix_rule("linalg_lu_solve")
def _lu_solve(site: Site, factors: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Any:
    if site.varies(factors) or site.varies(pivots):
        matrix, own_pivots = site.memory.graph.facts.get(("lu", site.read(factors)), (None, None))
        if own_pivots is not site.read(pivots):
            return NotImplemented
    else:
        matrix = site.read(reduce(torch.matmul, torch.lu_unpack(factors, pivots)))
    solve = partial(routes.solution, b.is_cpu, transposed=adjoint == left)
    if left:
        return _broadcast(solve, matrix, site.read(b))
    return transpose(_broadcast(solve, matrix, transpose(site.read(b))))


@_matrix_rule("linalg_inv_ex")
def _inverse(site: Site, a: Tensor, check_errors: bool = False) -> Any:
    matrices = _batch_of(site.read(a))
    solve = partial(routes.solution, a.is_cpu, matrices)
    found = views.reshape(solve(_batch_of(_identity(site, a))), a.shape)
    if a.shape[-1] > routes.TINY:  # a product with the inverse becomes a solve, so it may never be computed
        found.graph.facts["inverse", found] = solve
    return found, _checked(site, a, routes.info(a.is_cpu, matrices), check_errors)


@_matrix_rule("_linalg_det")
def _determinant(site: Site, a: Tensor) -> Any:
    found = routes.determinant(a.is_cpu, _batch_of(site.read(a)))
    return views.reshape(found, a.shape[:-2]), *_factors_on_the_side(site, a)


@_matrix_rule("_linalg_slogdet")
def _log_determinant(site: Site, a: Tensor) -> Any:
    found = routes.slogdet(a.is_cpu, _batch_of(site.read(a)))
    return *(views.reshape(part, a.shape[:-2]) for part in found), *_factors_on_the_side(site, a)


@_matrix_rule("linalg_solve_triangular")
def _triangular(site: Site, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    solve = partial(routes.substitution, a.is_cpu, upper=upper == left, is_unit=unitriangular)
    return _broadcast(solve, site.read(a), site.read(b), left)


@_matrix_rule("triangular_solve")
def _older_triangular(
    site: Site, b: Tensor, a: Tensor, upper: bool = True, transposed: bool = False, unitriangular: bool = False
) -> Any:
    solve = partial(routes.substitution, a.is_cpu, upper=upper != transposed, is_unit=unitriangular)
    return _broadcast(solve, transpose(site.read(a)) if transposed else site.read(a), site.read(b)), NotImplemented


@_matrix_rule("linalg_cholesky_ex")
def _cholesky(site: Site, a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    lower, info, solve = routes.cholesky(a.is_cpu, _batch_of(transpose(site.read(a)) if upper else site.read(a)))
    factor = views.reshape(transpose(lower) if upper else lower, a.shape)
    # A call that reads one triangle of the factor gets it with the other cleared (pytorch/rewrites.py).
    places = (np.triu if upper else np.tril)(views.addresses(1, factor.shape))
    for node in (factor, views.gather([factor.graph.number(0.0), factor], places)):
        factor.graph.facts["upper factor" if upper else "lower factor", node] = solve
    return factor, _checked(site, a, info, check_errors)


def _solver_of_factor(site: Site, factor: Tensor, upper: bool) -> Callable[[Node], Node]:
    """The function that solves, for a batch of right sides, with the matrix whose Cholesky factor this is."""
    node = site.read(factor)
    known = node.graph.facts.get(("upper factor" if upper else "lower factor", node))
    return known or partial(routes.by_two_triangles, factor.is_cpu, _batch_of(transpose(node) if upper else node))


@_matrix_rule("cholesky_solve")
def _cholesky_solve(site: Site, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    solve = _solver_of_factor(site, factor, upper)
    return _broadcast(lambda _, right: solve(right), site.read(factor), site.read(b))


@_matrix_rule("cholesky_inverse")
def _cholesky_inverse(site: Site, factor: Tensor, upper: bool = False) -> Any:
    solve = _solver_of_factor(site, factor, upper)
    found = views.reshape(solve(_batch_of(_identity(site, factor))), factor.shape)
    if factor.shape[-1] > routes.SMALL:
        found.graph.facts["inverse", found] = lambda right, transposed: solve(right)
    return found
