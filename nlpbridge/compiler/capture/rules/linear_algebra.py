"""Rules for solves, inverses, determinants and Cholesky factors. Each takes the first of these routes that suits:

1. scalar code, for small matrices, and for the triangles of those with a narrow band;
2. a stage that keeps one factorisation, if the entries that vary are few enough to pass through native code;
3. autograd. A large, full matrix thus stays in the dense stage that computes it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.opaque import without_rule
from nlpbridge.compiler.capture.rules.site import Site, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.matrices import elimination, triangles
from nlpbridge.compiler.ir.matrices.entries import Entries, entries_of
from nlpbridge.compiler.ir.matrices.systems import SmallSystem, System
from nlpbridge.compiler.ir.symbolic import call

# Up to SMALL rows, scalar code beats a call of PyTorch even where it must pivot. Up to TINY, it can be differentiated
# as it stands; beyond, the second derivatives of its row exchanges take too long to compile.
TINY, SMALL = 4, 8
# Up to this many rows, or this share of entries, it pays to handle a matrix that varies entry by entry.
MODEST, SPARSE_SHARE = 32, 0.25
# The most multiplications of scalar code without pivots: for each row, and in all.
WORK_PER_ROW, MOST_WORK = 250, 300_000
MOST_ENTRIES = 2_000_000  # that native code hands to a stage at each point


def _has_rule(a: Tensor, *others: Tensor) -> bool:
    return (a.is_cpu or a.shape[-1] <= TINY) and all(tensor.numel() for tensor in (a, *others))


def _is_light(work: int, shape: Sequence[int]) -> bool:
    """Whether scalar code suits a batch of this shape, of which each matrix takes that many multiplications."""
    return shape[1] <= SMALL or (work <= WORK_PER_ROW * shape[1] and shape[0] * work <= MOST_WORK)


def _is_manageable(matrix: Entries) -> bool:
    batch, size, _ = matrix.addresses.shape
    count, sources = int(np.count_nonzero(matrix.pattern)), matrix.sources
    if all(source.is_constant for source in sources):
        return count > 0
    is_thin = size <= MODEST or count <= SPARSE_SHARE * size**2 or not any(source.active for source in sources)
    return is_thin and 0 < batch * count <= MOST_ENTRIES


def _batch_of(node: Node) -> Node:
    return views.reshape(node, (math.prod(node.shape[:-2]), *node.shape[-2:]))


def _transposed(node: Node) -> Node:
    return views.move_last(node, [-1, -2])


def _identity(site: Site, a: Tensor) -> Node:
    return views.expand(site.read(torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)), a.shape)


def _system(matrices: Node) -> System | None:
    """One for all calls on this batch, so that they share its factorisation."""
    facts = matrices.graph.facts
    if ("system", matrices) not in facts:
        entries = entries_of(matrices)
        kind = SmallSystem if matrices.shape[-1] <= SMALL else System
        facts["system", matrices] = kind(entries) if _is_manageable(entries) else None
    return facts["system", matrices]


def _broadcast(solve: Any, matrix: Node, right: Node, left: bool = True) -> Any:
    """`solve` on two batches of equal length. A single matrix takes a batch of right sides as further columns."""
    if not left:
        found = _broadcast(solve, _transposed(matrix), _transposed(right))
        return found if found is NotImplemented else _transposed(found)
    batch, (size, width) = np.broadcast_shapes(matrix.shape[:-2], right.shape[:-2]), right.shape[-2:]
    right = _batch_of(views.expand(right, (*batch, size, width)))
    if matrix.size == size**2:
        found = solve(_batch_of(matrix), views.reshape(views.permute(right, (1, 0, 2)), (1, size, right.size // size)))
        found = found and views.permute(views.reshape(found, (size, right.shape[0], width)), (1, 0, 2))
    else:
        found = solve(_batch_of(views.expand(matrix, (*batch, size, size))), right)
    return NotImplemented if found is None else views.reshape(found, (*batch, size, width))


def _solution(matrices: Node, right: Node) -> Node | None:
    if matrices.shape[-1] <= TINY:
        return elimination.solution(matrices, right)
    system = _system(matrices)
    return system.solve(right) if system else None


def _info(site: Site, a: Tensor, matrix: Node, check_errors: bool) -> Any:
    matrices = _batch_of(matrix)
    if a.shape[-1] <= TINY:
        return _checked(site, a, elimination.info(matrices), check_errors)
    system = _system(matrices)
    return NotImplemented if system is None else _checked(site, a, system.info(), check_errors)


def _checked(site: Site, a: Tensor, info: Node, check_errors: bool) -> Node:
    if check_errors:
        site.guards.append(call("eq", info, 0.0))
    return views.reshape(info, a.shape[:-2])


@site_rule("_linalg_solve_ex")
def _solve(site: Site, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    if not _has_rule(a, b):
        return NotImplemented
    is_vector, matrix = b.ndim == 1 or b.shape == a.shape[:-1], site.read(a)
    found = _broadcast(_solution, matrix, views.reshape(site.read(b), (*b.shape, *[1] * is_vector)), left)
    if found is NotImplemented:
        return found
    info = _info(site, a, matrix if left else _transposed(matrix), check_errors)
    return views.reshape(found, site.result[0].shape), NotImplemented, NotImplemented, info


def _as_inverse(site: Site, found: Any, system: System | None) -> Any:
    """Note whose inverse the result is, so that a product with it can be a solve, and the inverse go unused."""
    if system is None:
        return found
    found = without_rule(site, 0, site.memory.name, {}) if found is NotImplemented else found
    found.graph.facts["inverse", found] = system.solve
    return found


@site_rule("linalg_inv_ex")
def _inverse(site: Site, a: Tensor, check_errors: bool = False) -> Any:
    if not _has_rule(a):
        return NotImplemented
    matrix = site.read(a)
    found = _broadcast(_solution, matrix, _identity(site, a))
    system = None if a.shape[-1] <= TINY else _system(_batch_of(matrix))
    return _as_inverse(site, found, system), _info(site, a, matrix, check_errors)


@site_rule("_linalg_det")
def _determinant(site: Site, a: Tensor) -> Any:
    if not _has_rule(a):
        return NotImplemented
    matrices = _batch_of(site.read(a))
    if a.shape[-1] <= SMALL:
        found: Node | None = elimination.determinant(matrices)
    else:
        found = system.determinant() if (system := _system(matrices)) else None
    return NotImplemented if found is None else (views.reshape(found, a.shape[:-2]), NotImplemented, NotImplemented)


@site_rule("_linalg_slogdet")
def _log_determinant(site: Site, a: Tensor) -> Any:
    if not _has_rule(a):
        return NotImplemented
    matrices = _batch_of(site.read(a))
    if a.shape[-1] <= TINY:
        found: tuple[Node, Node] | None = elimination.slogdet(matrices)
    else:
        found = system.slogdet() if (system := _system(matrices)) else None
    if found is None:
        return NotImplemented
    return *(views.reshape(part, a.shape[:-2]) for part in found), NotImplemented, NotImplemented


@site_rule("linalg_cholesky_ex")
def _cholesky(site: Site, a: Tensor, upper: bool = False, check_errors: bool = False) -> Any:
    if not (_has_rule(a) and a.is_cpu):
        return NotImplemented
    matrices = _batch_of(_transposed(site.read(a)) if upper else site.read(a))
    symmetric = entries_of(matrices).rearranged(lambda places: np.tril(places) + np.tril(places, -1).swapaxes(1, 2))
    if not _is_manageable(symmetric):
        return NotImplemented
    is_light = _is_light(triangles.cholesky_work(symmetric.pattern), matrices.shape)
    if is_light:
        lower, info = triangles.cholesky(symmetric)
        factor = views.reshape(_transposed(lower) if upper else lower, a.shape)
    else:
        factor = without_rule(site, 0, site.memory.name, {})
    if a.shape[-1] > SMALL:  # then solves go around the factor, which may well be left unused
        system = factor.graph.facts.setdefault(("definite", matrices), System(symmetric, is_definite=True))
        # A call that reads one triangle of the factor gets it with the other cleared (capture/rewrites.py).
        cleared = views.gather(
            [factor.graph.number(0.0), factor], (np.triu if upper else np.tril)(views.addresses(1, factor.shape))
        )
        for node in (factor, cleared):
            factor.graph.facts["upper factor" if upper else "lower factor", node] = system
        info = system.info()
    return factor, _checked(site, a, info, check_errors)


def _by_substitution(matrices: Node, right: Node, upper: bool, is_unit: bool = False) -> Node | None:
    triangle = entries_of(matrices).rearranged(np.triu if upper else np.tril)
    batch, size, width = right.shape
    if is_unit:
        triangle[:, np.arange(size), np.arange(size)] = matrices.graph.number(1.0)
    if size > SMALL and not _is_manageable(triangle):
        return None
    if _is_light(int(np.count_nonzero(triangle.pattern)), (batch * width, size)):
        return triangles.substitute(triangle, right, upper)
    return System(triangle).solve(right)


@site_rule("linalg_solve_triangular")
def _triangular(site: Site, a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    def solve(matrices: Node, right: Node) -> Node | None:
        return _by_substitution(matrices, right, upper == left, unitriangular)

    return _broadcast(solve, site.read(a), site.read(b), left) if _has_rule(a, b) else NotImplemented


def _system_of_factor(factor: Node, upper: bool) -> System | None:
    return factor.graph.facts.get(("upper factor" if upper else "lower factor", factor))


def _by_factor(factor: Node, right: Node, upper: bool) -> Any:
    system = _system_of_factor(factor, upper)

    def solve(lower: Node, right: Node) -> Node | None:
        if system is not None and system.batch == right.shape[0]:
            return system.solve(right)
        halfway = _by_substitution(lower, right, upper=False)
        return halfway and _by_substitution(_transposed(lower), halfway, upper=True)

    return _broadcast(solve, _transposed(factor) if upper else factor, right)


@site_rule("cholesky_solve")
def _cholesky_solve(site: Site, b: Tensor, factor: Tensor, upper: bool = False) -> Any:
    return _by_factor(site.read(factor), site.read(b), upper) if _has_rule(factor, b) else NotImplemented


@site_rule("cholesky_inverse")
def _cholesky_inverse(site: Site, factor: Tensor, upper: bool = False) -> Any:
    if not _has_rule(factor):
        return NotImplemented
    node = site.read(factor)
    return _as_inverse(site, _by_factor(node, _identity(site, factor), upper), _system_of_factor(node, upper))
