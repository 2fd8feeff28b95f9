"""Gaussian elimination of a batch of small matrices, written out entry by entry so that it compiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from operator import add, mul
from typing import NamedTuple

from nlpbridge.compiler.ir import algebra, views
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.symbolic import call

LARGEST_BY_COFACTORS = 4  # a determinant by cofactors has n! terms


class _Eliminated(NamedTuple):
    rows: list[Node]  # of the upper triangle, each starting at its pivot
    swaps: list[Node]  # 1 where two rows were exchanged, for each comparison made

    @property
    def pivots(self) -> list[Node]:
        return [views.select(row, -1, 0) for row in self.rows]

    @property
    def first_zero(self) -> Node:
        """The number of the first pivot that is zero, from 1; or 0."""
        found = self.rows[0].graph.number(0.0)
        for number, pivot in reversed(list(enumerate(self.pivots, 1))):
            found = call("where", call("eq", pivot, 0.0), number, found)
        return call("stop_gradient", found)


def _largest_first(lines: list[Node], size: Callable[[Node], Node], swaps: list[Node]) -> list[Node]:
    """The rows or columns, exchanged so that the first has the largest `size`."""
    top, *rest = lines
    for k, line in enumerate(rest):
        # stop_gradient keeps this from counting as a kink: the result is the same whichever is the pivot.
        swap = call("stop_gradient", size(top) < size(line))
        top, rest[k] = call("where", swap, line, top), call("where", swap, top, line)
        swaps.append(views.select(swap, -1, 0))
    return [top, *rest]


def _lines(matrix: Node, axis: int) -> list[Node]:
    return [views.select(matrix, axis, k) for k in range(matrix.shape[axis])]


def _eliminate(matrix: Node) -> _Eliminated:
    """With partial pivoting. Any columns past the square are right-hand sides."""
    rest, done = _lines(matrix, -2), _Eliminated([], [])
    while rest:
        top, *rest = _largest_first(rest, _size_of_head, done.swaps)
        done.rows.append(top)
        rest = [_tail(row) - _head(row) / _head(top) * _tail(top) for row in rest]
    return done


def _size_of_head(row: Node) -> Node:
    return call("abs", _head(row))


def _largest_size(line: Node) -> Node:
    return algebra.fold("maximum", call("abs", line), [line.ndim - 1])


def _head(row: Node) -> Node:
    return views.narrow(row, -1, 0, 1)


def _tail(row: Node) -> Node:
    return views.narrow(row, -1, 1, row.shape[-1] - 1)


def solution(matrix: Node, right: Node) -> Node:
    """The solution of each system. Both operands have the same batch."""
    eliminated, count = _eliminate(views.concatenate([matrix, right], -1)), right.shape[-1]
    solved: list[Node] = []
    for row in reversed(eliminated.rows):
        value = views.narrow(row, -1, 1 + len(solved), count)
        for k, known in enumerate(solved, 1):
            value = value - views.narrow(row, -1, k, 1) * known
        solved.insert(0, value / _head(row))
    return views.stack(solved, -2)


def info(matrix: Node) -> Node:
    """0 unless the matrix is singular. It repeats the elimination of `solution`, which `simplify` then shares."""
    return _eliminate(matrix).first_zero


def slogdet(matrix: Node) -> tuple[Node, Node]:
    eliminated = _eliminate(matrix)
    signs = [call("stop_gradient", (pivot > 0.0) - (pivot < 0.0)) for pivot in eliminated.pivots]
    sizes = [call("log", pivot * sign) for pivot, sign in zip(eliminated.pivots, signs, strict=True)]
    sign = reduce(mul, [*signs, *(1.0 - 2.0 * swap for swap in eliminated.swaps)])
    is_singular = eliminated.first_zero
    return call("where", is_singular, 0.0, sign), call("where", is_singular, -math.inf, reduce(add, sizes))


def determinant(matrix: Node) -> Node:
    """The determinant, with derivatives that are right at singular matrices too, as those of cofactors are.

    A larger matrix is first reduced to 2 x 2 with complete pivoting. Then a pivot is zero only if a block of 3 x 3 or
    more is, and there the first and second derivatives are zero as well.
    """
    if matrix.shape[-1] <= LARGEST_BY_COFACTORS:
        return _by_cofactors(matrix, list(range(matrix.shape[-1])))
    pivots, swaps = [], list[Node]()
    while matrix.shape[-1] > 2:
        matrix = views.stack(_largest_first(_lines(matrix, -1), _largest_size, swaps), -1)
        top, *rest = _largest_first(_lines(matrix, -2), _size_of_head, swaps)
        divisor = _head(top) + call("stop_gradient", call("eq", _head(top), 0.0))
        matrix = views.stack([_tail(row) - _head(row) / divisor * _tail(top) for row in rest], -2)
        pivots.append(views.select(top, -1, 0))
    return reduce(mul, [*(1.0 - 2.0 * swap for swap in swaps), *pivots, determinant(matrix)])


def _by_cofactors(matrix: Node, columns: list[int]) -> Node:
    """The minor of these columns and as many of the last rows."""
    row = views.select(matrix, -2, matrix.shape[-1] - len(columns))
    if len(columns) == 1:
        return views.select(row, -1, columns[0])
    result, *terms = (views.select(row, -1, j) * _by_cofactors(matrix, [k for k in columns if k != j]) for j in columns)
    for k, term in enumerate(terms):
        result = result + term if k % 2 else result - term
    return result
