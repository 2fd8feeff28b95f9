"""Rules for the linear algebra of small matrices, written out entry by entry so that it compiles."""

from __future__ import annotations

from functools import reduce
from operator import add, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nlpbridge.compiler.capture.rules.site import Site, rule, site_rule
from nlpbridge.compiler.ir import views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call

# Written out, a small matrix avoids PyTorch's overhead per call. But the cofactors of n x n take n! terms.
LARGEST_EXPANDED = 4


def _is_small(matrix: Node | Tensor) -> bool:
    return 0 < matrix.shape[-1] <= LARGEST_EXPANDED


@rule("_linalg_det")
def _determinant(matrix: Node) -> Any:
    """By cofactors, whose derivatives, unlike those of a factorisation, are right at singular matrices."""
    if not _is_small(matrix):
        return NotImplemented
    size = matrix.shape[-1]

    def minor(columns: list[int]) -> Node:
        row = views.select(matrix, -2, size - len(columns))
        if len(columns) == 1:
            return views.select(row, -1, columns[0])
        terms = [views.select(row, -1, j) * minor([k for k in columns if k != j]) for j in columns]
        result = terms[0]
        for k, term in enumerate(terms[1:]):
            result = result + term if k % 2 else result - term
        return result

    return minor(list(range(size))), NotImplemented, NotImplemented


class _Eliminated(NamedTuple):
    rows: list[Node]  # of the upper triangle, each starting at its pivot
    swaps: list[Node]  # 1 where two rows were exchanged, for each comparison made

    @property
    def pivots(self) -> list[Node]:
        return [views.select(row, -1, 0) for row in self.rows]

    @property
    def is_singular(self) -> Node:
        return call("stop_gradient", reduce(add, [call("eq", pivot, 0.0) for pivot in self.pivots]))


def _eliminate(matrix: Node) -> _Eliminated:
    """Gaussian elimination with partial pivoting. Any columns past the square are right-hand sides."""
    rest, done = [views.select(matrix, -2, k) for k in range(matrix.shape[-2])], _Eliminated([], [])
    while rest:
        top = rest.pop(0)
        for k, row in enumerate(rest):
            # stop_gradient keeps this from counting as a kink: the result is the same whichever row is the pivot.
            swap = call("stop_gradient", call("abs", _head(top)) < call("abs", _head(row)))
            top, rest[k] = call("where", swap, row, top), call("where", swap, top, row)
            done.swaps.append(views.select(swap, -1, 0))
        done.rows.append(top)
        rest = [_tail(row) - _head(row) / _head(top) * _tail(top) for row in rest]
    return done


def _head(row: Node) -> Node:
    return views.narrow(row, -1, 0, 1)


def _tail(row: Node) -> Node:
    return views.narrow(row, -1, 1, row.shape[-1] - 1)


def _solution(matrix: Node, right: Node) -> tuple[Node, Node]:
    """For operands with the same batch: the solution, and where there is none."""
    eliminated, count = _eliminate(views.concatenate([matrix, right], -1)), right.shape[-1]
    solved: list[Node] = []
    for row in reversed(eliminated.rows):
        value = views.narrow(row, -1, 1 + len(solved), count)
        for k, known in enumerate(solved, 1):
            value = value - views.narrow(row, -1, k, 1) * known
        solved.insert(0, value / _head(row))
    return views.stack(solved, -2), eliminated.is_singular


@site_rule("_linalg_solve_ex")
def _solve(site: Site, a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    is_vector = b.ndim == a.ndim - 1
    if not (_is_small(a) and left and b.numel()) or b.shape[: a.ndim - 1] != a.shape[:-1]:
        return NotImplemented
    if check_errors or not (is_vector or b.ndim == a.ndim):
        return NotImplemented
    solution, is_singular = _solution(site.read(a), views.reshape(site.read(b), (*b.shape, *[1] * is_vector)))
    return views.reshape(solution, b.shape), NotImplemented, NotImplemented, is_singular


@site_rule("linalg_inv_ex")
def _inverse(site: Site, a: Tensor, check_errors: bool = False) -> Any:
    if check_errors or not (_is_small(a) and a.numel()):
        return NotImplemented
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).expand(a.shape)
    return _solution(site.read(a), site.read(identity))


@rule("_linalg_slogdet")
def _log_determinant(matrix: Node) -> Any:
    if not (_is_small(matrix) and matrix.size):
        return NotImplemented
    eliminated = _eliminate(matrix)
    signs = [call("stop_gradient", (pivot > 0.0) - (pivot < 0.0)) for pivot in eliminated.pivots]
    sizes = [call("log", pivot * sign) for pivot, sign in zip(eliminated.pivots, signs, strict=True)]
    sign = reduce(mul, [*signs, *(1.0 - 2.0 * swap for swap in eliminated.swaps)])
    sign = call("where", eliminated.is_singular, 0.0, sign)
    return sign, call("where", eliminated.is_singular, -torch.inf, reduce(add, sizes)), NotImplemented, NotImplemented
