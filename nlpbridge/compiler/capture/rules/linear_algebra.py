"""Rules for solves, inverses, determinants and Cholesky factors. Each takes the first of these routes that suits:

1. scalar code, for small matrices, and for the triangles of those with a narrow band;
2. a linear stage that keeps one factorisation, if the entries that vary are few enough to pass through native code;
3. operations on whole tensors. A large, full matrix thus stays in the dense stage that computes it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.opaque import without_rule
from nlpbridge.compiler.capture.rules.site import Rule, Site, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.matrices import elimination, triangles, whole
from nlpbridge.compiler.ir.matrices.entries import Entries, entries_of
from nlpbridge.compiler.ir.matrices.systems import SmallSystem, System
from nlpbridge.compiler.ir.symbolic import call

# Up to SMALL rows, scalar code beats a call of PyTorch even where it must pivot. Up to TINY, it can be differentiated
# as it stands; beyond, the second derivatives of its row exchanges take too long to compile.
TINY, SMALL = 4, 8
# With more entries in a batch, LAPACK is as fast as scalar code that pivots, which takes seconds to compile.
MOST_PIVOTED = 4000
# Up to this many rows, or this share of entries, it pays to handle a matrix that varies entry by entry.
MODEST, SPARSE_SHARE = 32, 0.25
# The most multiplications of scalar code without pivots: for each row, and in all.
WORK_PER_ROW, MOST_WORK = 250, 300_000
MOST_ENTRIES = 2_000_000  # that native code hands to a stage at each point

Solver = Callable[[Node, Node], Node]  # of (batch, n, n) matrices and (batch, n, k) right sides


def _unless_empty(function: Rule) -> Rule:
    def checked(site: Site, *args: Any, **kwargs: Any) -> Any:
        is_empty = any(isinstance(arg, Tensor) and not arg.numel() for arg in args)
        return NotImplemented if is_empty else function(site, *args, **kwargs)

    return checked


def _is_light(work: int, shape: Sequence[int]) -> bool:
    """Whether scalar code suits a batch of this shape, of which each matrix takes that many multiplications."""
    return shape[1] <= SMALL or (work <= WORK_PER_ROW * shape[1] and shape[0] * work <= MOST_WORK)


def _suits_pivoting_in_scalars(matrices: Node) -> bool:
    return matrices.shape[-1] <= SMALL and matrices.size <= MOST_PIVOTED


def _is_manageable(matrix: Entries) -> bool:
    """Whether native code can hand its entries over, one by one."""
    batch, size, _ = matrix.addresses.shape
    count, sources = int(np.count_nonzero(matrix.pattern)), matrix.sources
    if all(source.is_constant for source in sources):
        return count > 0
    is_thin = size <= MODEST or count <= SPARSE_SHARE * size**2 or not any(source.active for source in sources)
    return is_thin and 0 < batch * count <= MOST_ENTRIES


def _batch_of(node: Node) -> Node:
    """As (batch, m, n). It is one view of the base if the node is, so that a transpose stays one."""
    shape = (math.prod(node.shape[:-2]), *node.shape[-2:])
    if node.kind is Kind.VIEW and node.data.steps[-2] < node.data.steps[-1]:
        return _transposed(views.reshape(_transposed(node), (shape[0], shape[2], shape[1])))
    return views.reshape(node, shape)


def _transposed(node: Node) -> Node:
    return views.move_last(node, [-1, -2])


def _identity(site: Site, a: Tensor) -> Node:
    return views.expand(site.read(torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)), a.shape)


def _broadcast(solve: Solver, matrix: Node, right: Node, left: bool = True) -> Node:
    """`solve` on two batches of equal length. Right sides that share a matrix become further columns."""
    if not left:
        return _transposed(_broadcast(solve, _transposed(matrix), _transposed(right)))
    batch, (size, width) = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), right.shape[-2:]
    own = (1,) * (len(batch) + 2 - matrix.ndim) + matrix.shape[:-2]
    moved = [*(axis for axis, length in enumerate(own) if length == 1), -1]
    right, count = views.move_last(views.expand(right, (*batch, size, width)), moved), math.prod(own)
    found = solve(_batch_of(matrix), views.reshape(right, (count, size, right.size // (count * size))))
    return views.move_back(views.reshape(found, right.shape), moved)


def _system(matrices: Node, is_cpu: bool, width: int = 1) -> System | None:
    """Route 2, if it suits that many right sides. All calls on this batch get the same, and share its factorisation."""
    facts = matrices.graph.facts
    if is_cpu and ("system", matrices) not in facts:
        entries = entries_of(matrices)
        kind = SmallSystem if _suits_pivoting_in_scalars(matrices) else System
        facts["system", matrices] = kind(entries) if _is_manageable(entries) else None
    system = facts.get(("system", matrices))
    return system if is_cpu and system and system.can_solve(width) else None


def _solution(is_cpu: bool, matrices: Node, right: Node, transposed: bool = False) -> Node:
    if matrices.shape[-1] > TINY and (system := _system(matrices, is_cpu, right.shape[-1])):
        return system.solve(right, transposed)
    route = elimination if matrices.shape[-1] <= TINY else whole
    return route.solution(_transposed(matrices) if transposed else matrices, right)


def _info(site: Site, a: Tensor, matrices: Node, check_errors: bool, width: int = 1) -> Node:
    if a.shape[-1] <= TINY:
        return _checked(site, a, elimination.info(matrices), check_errors)
    system = _system(matrices, a.is_cpu, width)
    return _checked(site, a, system.info() if system else whole.info(matrices), check_errors)


def _checked(site: Site, a: Tensor, info: Node, check_errors: bool) -> Node:
    if check_errors:
        site.guards.append(call("eq", info, 0.0))
    return views.reshape(info, a.shape[:-2])


@site_rule("_linalg_solve_ex")
@_unless_empty
def _solve(site: Site, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    is_vector, matrix = b.ndim == 1 or b.shape == a.shape[:-1], site.read(a)
    right = views.reshape(site.read(b), (*b.shape, *[1] * is_vector))
    found = _broadcast(partial(_solution, a.is_cpu), matrix, right, left)
    width = found.size * a.shape[-1] // matrix.size
    info = _info(site, a, _batch_of(matrix if left else _transposed(matrix)), check_errors, width)
    return views.reshape(found, site.result[0].shape), NotImplemented, NotImplemented, info


@site_rule("linalg_lu_factor_ex")
@_unless_empty
def _lu_factor(site: Site, a: Tensor, pivot: bool = True, check_errors: bool = False) -> Any:
    """The factors have no rule, but solves go around them."""
    if not pivot or a.shape[-1] != a.shape[-2]:
        return NotImplemented
    factors, pivots = (without_rule(site, k, site.memory.name, {}) for k in range(2))
    factors.graph.facts["lu", factors] = site.read(a), pivots
    return factors, pivots, _info(site, a, _batch_of(site.read(a)), check_errors)


@site_rule("linalg_lu_solve")
@_unless_empty
def _lu_solve(site: Site, factors: Tensor, pivots: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Any:
    if site.varies(factors) or site.varies(pivots):
        matrix, own_pivots = site.memory.graph.facts.get(("lu", site.read(factors)), (None, None))
        if own_pivots is not site.read(pivots):
            return NotImplemented
    else:
        matrix = site.read(reduce(torch.matmul, torch.lu_unpack(factors, pivots)))
    if left:
        return _broadcast(partial(_solution, b.is_cpu, transposed=adjoint), matrix, site.read(b))
    return _transposed(
        _broadcast(partial(_solution, b.is_cpu, transposed=not adjoint), matrix, _transposed(site.read(b)))
    )


@site_rule("linalg_inv_ex")
@_unless_empty
def _inverse(site: Site, a: Tensor, check_errors: bool = False) -> Any:
    matrices = _batch_of(site.read(a))
    found = _broadcast(partial(_solution, a.is_cpu), site.read(a), _identity(site, a))
    if a.shape[-1] > TINY:  # a product with it becomes a solve, so that it may go unused
        found.graph.facts["inverse", found] = partial(_solution, a.is_cpu, matrices)
    return found, _info(site, a, matrices, check_errors)


@site_rule("_linalg_det")
@_unless_empty
def _determinant(site: Site, a: Tensor) -> Any:
    matrices = _batch_of(site.read(a))
    route = elimination if a.shape[-1] <= TINY or (a.is_cpu and _suits_pivoting_in_scalars(matrices)) else whole
    return views.reshape(route.determinant(matrices), a.shape[:-2]), NotImplemented, NotImplemented


@site_rule("_linalg_slogdet")
@_unless_empty
def _log_determinant(site: Site, a: Tensor) -> Any:
    matrices = _batch_of(site.read(a))
    if a.shape[-1] <= TINY:
        found = elimination.slogdet(matrices)
    else:
        system = _system(matrices, a.is_cpu)
        found = (system and system.slogdet()) or whole.slogdet(matrices)
    return *(views.reshape(part, a.shape[:-2]) for part in found), NotImplemented, NotImplemented


@site_rule("linalg_cholesky_ex")
@_unless_empty
def _cholesky(site: Site, a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    matrices, size = _batch_of(_transposed(site.read(a)) if upper else site.read(a)), a.shape[-1]
    symmetric = entries_of(matrices).rearranged(lambda places: np.tril(places) + np.tril(places, -1).swapaxes(1, 2))
    by_entries = a.is_cpu and _is_manageable(symmetric)
    is_light = by_entries and _is_light(triangles.cholesky_work(symmetric.pattern), matrices.shape)
    # The call was rewritten to mirror one triangle (capture/rewrites.py), which `source_of` undoes.
    read = None if is_light else symmetric.source_of(np.tri(size, dtype=bool)) or symmetric[...]
    lower, info = triangles.cholesky(symmetric) if read is None else whole.cholesky(read)
    factor, facts = views.reshape(_transposed(lower) if upper else lower, a.shape), matrices.graph.facts
    system = None
    if by_entries and size > SMALL:
        system = facts.setdefault(("definite", matrices), System(symmetric, is_definite=True))
        info = system.info()

    def solve(right: Node, transposed: bool = False) -> Node:
        """Around the factor, whose derivatives cost far more than the solution's. It may well be left unused."""
        if system is not None and system.can_solve(right.shape[-1]):
            return system.solve(right)
        if read is not None:
            return whole.definite_solution(read, symmetric[...], right)
        return _by_two_triangles(a.is_cpu, lower, right)

    # A call that reads one triangle of the factor gets it with the other cleared (capture/rewrites.py).
    places = (np.triu if upper else np.tril)(views.addresses(1, factor.shape))
    for node in (factor, views.gather([factor.graph.number(0.0), factor], places)):
        facts["upper factor" if upper else "lower factor", node] = solve
    return factor, _checked(site, a, info, check_errors)


def _by_substitution(is_cpu: bool, matrices: Node, right: Node, upper: bool, is_unit: bool = False) -> Node:
    triangle = entries_of(matrices).rearranged(np.triu if upper else np.tril)
    batch, size, width = right.shape
    if is_unit:
        triangle[:, np.arange(size), np.arange(size)] = matrices.graph.number(1.0)
    lower = (triangle.rearranged(lambda places: places.swapaxes(1, 2)) if upper else triangle).source_of(
        np.tri(size, dtype=bool)
    )
    if lower is not None and lower.kind is Kind.CHOLESKY:  # which has its zeros already
        return whole.substitution(_transposed(lower) if upper else lower, right, upper)
    if size <= TINY or (is_cpu and (size <= SMALL or _is_manageable(triangle))):
        if _is_light(int(np.count_nonzero(triangle.pattern)), (batch * width, size)):
            return triangles.substitute(triangle, right, upper)
        if (system := System(triangle)).can_solve(width):
            return system.solve(right)
    return whole.substitution(triangle[...], right, upper)


@site_rule("linalg_solve_triangular")
@_unless_empty
def _triangular(site: Site, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    solve = partial(_by_substitution, a.is_cpu, upper=upper == left, is_unit=unitriangular)
    return _broadcast(solve, site.read(a), site.read(b), left)


@site_rule("triangular_solve")
@_unless_empty
def _older_triangular(
    site: Site, b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Any:
    solve, matrix = partial(_by_substitution, a.is_cpu, upper=upper != transpose, is_unit=unitriangular), site.read(a)
    return _broadcast(solve, _transposed(matrix) if transpose else matrix, site.read(b)), NotImplemented


def _by_two_triangles(is_cpu: bool, lower: Node, right: Node, transposed: bool = False) -> Node:
    halfway = _by_substitution(is_cpu, lower, right, upper=False)
    return _by_substitution(is_cpu, _transposed(lower), halfway, upper=True)


def _by_factor(is_cpu: bool, factor: Node, upper: bool) -> Callable[..., Node]:
    """The function that solves, for a batch of right sides, with the matrix whose Cholesky factor this is."""
    known = factor.graph.facts.get(("upper factor" if upper else "lower factor", factor))
    return known or partial(_by_two_triangles, is_cpu, _batch_of(_transposed(factor) if upper else factor))


@site_rule("cholesky_solve")
@_unless_empty
def _cholesky_solve(site: Site, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    solve = _by_factor(b.is_cpu, site.read(factor), upper)
    return _broadcast(lambda _, right: solve(right), site.read(factor), site.read(b))


@site_rule("cholesky_inverse")
@_unless_empty
def _cholesky_inverse(site: Site, factor: Tensor, upper: bool = False) -> Any:
    solve = _by_factor(factor.is_cpu, site.read(factor), upper)
    found = views.reshape(solve(_batch_of(_identity(site, factor))), factor.shape)
    if factor.shape[-1] > SMALL:
        found.graph.facts["inverse", found] = solve
    return found
