"""Chooses how to compute a solve, a determinant or a Cholesky factor. Each takes the first of these that suits:

1. scalar code, for small matrices, and for the triangles of those with a narrow band (elimination.py, triangles.py);
2. a linear stage that keeps one factorisation, if native code can hand it the entries one by one (systems.py);
3. operations on whole tensors, so that a large, full matrix stays in the dense stage that computes it (whole.py).

Matrices are (batch, n, n), and right sides (batch, n, k). Unless `is_cpu`, they are on a device, where all but the
tiniest take the last route.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Kind, Node
from nlpbridge.compiler.ir.matrices import elimination, triangles, whole
from nlpbridge.compiler.ir.matrices.entries import Entries, entries_of
from nlpbridge.compiler.ir.matrices.systems import MatrixSystem, SmallSystem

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


def solution(is_cpu: bool, matrices: Node, right: Node, transposed: bool = False) -> Node:
    if system := _system(is_cpu, matrices, right.shape[-1]):
        return system.solve(right, transposed)
    route = elimination if matrices.shape[-1] <= TINY else whole
    return route.solution(views.transpose(matrices) if transposed else matrices, right)


def info(is_cpu: bool, matrices: Node, width: int = 1) -> Node:
    """0 for each matrix that is not singular, from the factors of a `solution` with that many right sides."""
    if system := _system(is_cpu, matrices, width):
        return system.info()
    return (elimination if matrices.shape[-1] <= TINY else whole).info(matrices)


def slogdet(is_cpu: bool, matrices: Node) -> tuple[Node, Node]:
    if (system := _system(is_cpu, matrices)) and system.has_slogdet():
        return system.slogdet()
    return (elimination if matrices.shape[-1] <= TINY else whole).slogdet(matrices)


def determinant(is_cpu: bool, matrices: Node) -> Node:
    is_small = matrices.shape[-1] <= TINY or (is_cpu and _suits_pivoting_in_scalars(matrices))
    return (elimination if is_small else whole).determinant(matrices)


class Definite(NamedTuple):
    lower: Node  # Cholesky's factor
    info: Node
    solve: Callable[[Node], Node]  # with the matrices themselves


def cholesky(is_cpu: bool, matrices: Node) -> Definite:
    """Factorise from the lower triangles. Solves use the matrix itself, as a large factor's derivatives cost more."""
    symmetric = entries_of(matrices).rearranged(lambda places: np.tril(places) + np.tril(places, -1).swapaxes(1, 2))
    by_entries = is_cpu and _is_manageable(symmetric)
    is_light = by_entries and _is_light(triangles.cholesky_work(symmetric.pattern), matrices.shape)
    # The call was rewritten to mirror one triangle (pytorch/rewrites.py). Where it can, `lower_source` undoes that.
    read = None if is_light else symmetric.lower_source() or symmetric[...]
    lower, failures = triangles.cholesky(symmetric) if read is None else whole.cholesky(read)
    system = None
    if by_entries and matrices.shape[-1] > SMALL:
        system = matrices.graph.facts.setdefault(("definite", matrices), MatrixSystem(symmetric, is_definite=True))

    def solve(right: Node) -> Node:
        if system is not None and system.can_solve(right.shape[-1]):
            return system.solve(right)
        if read is not None:
            return whole.definite_solution(read, symmetric[...], right)
        return by_two_triangles(is_cpu, lower, right)

    return Definite(lower, system.info() if system else failures, solve)


def by_two_triangles(is_cpu: bool, lower: Node, right: Node) -> Node:
    """The solution with L Lᵀ."""
    halfway = substitution(is_cpu, lower, right, upper=False)
    return substitution(is_cpu, views.transpose(lower), halfway, upper=True)


def substitution(is_cpu: bool, matrices: Node, right: Node, upper: bool, is_unit: bool = False) -> Node:
    """The solution with one triangle of the matrices; if `is_unit`, with ones on its diagonal."""
    triangle = entries_of(matrices).rearranged(np.triu if upper else np.tril)
    batch, size, width = right.shape
    if is_unit:
        triangle[:, np.arange(size), np.arange(size)] = matrices.graph.number(1.0)
    lower = (triangle.rearranged(lambda places: places.swapaxes(1, 2)) if upper else triangle).lower_source()
    if lower is not None and lower.kind is Kind.CHOLESKY:  # which has its zeros already
        return whole.substitution(views.transpose(lower) if upper else lower, right, upper)
    if size <= TINY or (is_cpu and (size <= SMALL or _is_manageable(triangle))):
        if _is_light(int(np.count_nonzero(triangle.pattern)), (batch * width, size)):
            return triangles.substitute(triangle, right, upper)
        if (system := MatrixSystem(triangle)).can_solve(width):
            return system.solve(right)
    return whole.substitution(triangle[...], right, upper)


def _system(is_cpu: bool, matrices: Node, width: int = 1) -> MatrixSystem | None:
    """The batch's system, if one suits that many right sides. All calls get the same, and share its factorisation."""
    if not is_cpu or matrices.shape[-1] <= TINY:
        return None
    facts = matrices.graph.facts
    if ("system", matrices) not in facts:
        entries = entries_of(matrices)
        kind = SmallSystem if _suits_pivoting_in_scalars(matrices) else MatrixSystem
        facts["system", matrices] = kind(entries) if _is_manageable(entries) else None
    system = facts["system", matrices]
    return system if system and system.can_solve(width) else None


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
