"""A start for a small, dense, strictly convex quadratic program: its solution, by a dual active-set method.

Such a problem has one minimum, so a start cannot change the answer, and our iteration and the certificate still judge
it. The method is Goldfarb and Idnani's. With H = UᵀU and u = U (x - x0), the objective is a squared distance. From its
minimum, each step takes in the most violated limit, and lets go of any held one whose multiplier falls to zero.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from nlpbridge.jit.subset import Flags, Floats, Longs, load_quad, quad_sum, splat, store_quad
from nlpbridge.solvers.backends.interior.start import lower_limit, upper_limit
from nlpbridge.solvers.backends.interior.state import SolveState
from nlpbridge.solvers.optimality.equations import Equations
from nlpbridge.solvers.optimality.kkt_system import KktSystem

MOST_WORK = 4.0  # for the dense matrices, as a multiple of a sparse Newton step's
LEAST_PIVOT, DEPENDENT, VIOLATED = 1e-10, 1e-16, 1e-12  # each is relative; the first two are of squares
COLUMNS, HELD, WORDS = range(3)  # positions in `DenseQp.words`: how many of `table` are in use; the held limits


class DenseQp(NamedTuple):
    n: int
    length: int  # n, rounded up to whole quads: the stride of `basis` and `triangle`
    stride: int  # of `table`
    words: Longs
    table: Floats  # n rows. Its columns are those of U, then the gradient in u, then each limited entry's normal in u
    entry: Longs  # per column
    is_held: Flags
    moves: Floats  # per column: its product with u
    held: Longs  # the columns of the held limits
    signs: Floats  # for each of those: 1 for an upper limit and -1 for a lower one
    weights: Floats  # and the magnitude of its multiplier
    basis: Floats  # their signed normals, made orthonormal, one after another
    triangle: Floats  # each normal's coordinates in that basis
    u: Floats
    rates: Floats  # at which the weights fall while a new one rises


def is_worthwhile(system: KktSystem) -> bool:
    return system.n**2 * system.size <= MOST_WORK * system.work


def allocate(n: int, m: int) -> DenseQp:
    length, stride = (n + 3) & ~3, (2 * n + m + 8) & ~7
    per_column = np.zeros(stride, np.int64), np.zeros(stride, bool), np.zeros(stride)
    per_limit = np.zeros(n + 1, np.int64), np.zeros(n + 1), np.zeros(n + 1)
    matrices = np.zeros((n + 1) * length), np.zeros((n + 1) * length)
    words, table = np.zeros(WORDS, np.int64), np.zeros(n * stride)
    return DenseQp(n, length, stride, words, table, *per_column, *per_limit, *matrices, np.zeros(length), np.zeros(n))


# The native side.


def find_start(q: DenseQp, s: SolveState, e: Equations) -> int:
    """Set `s.start` from the functions in `e`, at any point. If that fails, it is left alone and zero is returned."""
    _fill(q, s, e)
    if not _factorise(q):
        return 0
    for k in range(q.n):
        q.u[k] = -q.table[k * q.stride + q.n]
    q.words[HELD] = 0
    for _ in range(3 * q.words[COLUMNS]):
        _find_moves(q)
        worst, excess = 0, 0.0
        for column in range(q.n + 1, q.words[COLUMNS]):
            own = 0.0 if q.is_held[column] else _excess(s, q.entry[column], e.values[q.entry[column]] + q.moves[column])
            if abs(own) > abs(excess):
                worst, excess = column, own
        if not worst:
            return _export(q, s, e)
        if not _take_in(q, s, worst, excess):
            return 0
    return 0


def _fill(q: DenseQp, s: SolveState, e: Equations) -> None:
    """The rows have the columns after the gradient's, and the variables with a bound come last."""
    n, stride, columns = q.n, q.stride, e.size + 1
    for at in range(0, n * stride, 4):
        store_quad(q.table, at, splat(0.0))
    for at in range(e.hessian.entries):
        q.table[e.hessian.columns[at] * stride + e.hessian.rows[at]] = e.hessian.values[at]
    for at in range(e.jacobian.entries):
        q.table[e.jacobian.columns[at] * stride + n + 1 + e.jacobian.rows[at]] = e.jacobian.values[at]
    for k in range(n, e.size):
        q.entry[k + 1], q.is_held[k + 1] = k, 0
    for k in range(n):
        q.table[k * stride + n] = e.gradient[k]
        if lower_limit(s, k) > -math.inf or upper_limit(s, k) < math.inf:
            q.table[k * stride + columns], q.entry[columns], q.is_held[columns] = 1.0, k, 0
            columns += 1
    q.words[COLUMNS] = columns


def _factorise(q: DenseQp) -> int:
    """Cholesky's method, carried on through the later columns. Returns whether H is clearly positive definite."""
    table, stride = q.table, q.stride
    for row in range(q.n):
        here = row * stride
        diagonal = table[here + row]
        for at in range(row & ~7, q.words[COLUMNS], 8):
            left, right = load_quad(table, here + at), load_quad(table, here + at + 4)
            for earlier in range(row):
                factor = splat(table[earlier * stride + row])
                left = left - factor * load_quad(table, earlier * stride + at)
                right = right - factor * load_quad(table, earlier * stride + at + 4)
            store_quad(table, here + at, left)
            store_quad(table, here + at + 4, right)
        if not table[here + row] > LEAST_PIVOT * abs(diagonal):
            return 0
        factor = splat(1.0 / math.sqrt(table[here + row]))
        for at in range(row & ~3, q.words[COLUMNS], 4):
            store_quad(table, here + at, factor * load_quad(table, here + at))
        for at in range(row & ~7, row):
            table[here + at] = 0.0
    return 1


def _find_moves(q: DenseQp) -> None:
    for at in range(q.n & ~7, q.words[COLUMNS], 8):
        left = right = splat(0.0)
        for k in range(q.n):
            left = left + splat(q.u[k]) * load_quad(q.table, k * q.stride + at)
            right = right + splat(q.u[k]) * load_quad(q.table, k * q.stride + at + 4)
        store_quad(q.moves, at, left)
        store_quad(q.moves, at + 4, right)


def _excess(s: SolveState, entry: int, value: float) -> float:
    """Positive above the upper limit, and negative below the lower one."""
    excess = value - min(max(value, lower_limit(s, entry)), upper_limit(s, entry))
    return excess if abs(excess) > VIOLATED * abs(value) else 0.0


def _take_in(q: DenseQp, s: SolveState, column: int, excess: float) -> int:
    """Raise this limit's multiplier until it is met. Returns zero if the held limits do not allow that."""
    last, left = q.words[HELD], abs(excess)
    q.held[last], q.signs[last], q.weights[last] = column, 1.0 if excess > 0.0 else -1.0, 0.0
    while True:
        height = _orthogonalise(q, last)
        step, leaving = left / (height * height) if height > 0.0 else math.inf, last
        for k in range(last - 1, -1, -1):
            rate = q.triangle[last * q.length + k]
            for later in range(k + 1, last):
                rate -= q.triangle[later * q.length + k] * q.rates[later]
            q.rates[k] = rate = rate / q.triangle[k * q.length + k]
            entry = q.entry[q.held[k]]
            if rate > 0.0 and q.weights[k] < step * rate and s.lower[entry] < s.upper[entry]:
                step, leaving = q.weights[k] / rate, k
        if not step < math.inf:
            return 0
        for k in range(last):
            q.weights[k] -= step * q.rates[k]
        for k in range(q.n):
            q.u[k] -= step * height * q.basis[last * q.length + k]
        q.weights[last], left = q.weights[last] + step, left - step * height * height
        if leaving == last:
            q.is_held[column], q.words[HELD] = 1, last + 1
            return 1
        q.is_held[q.held[leaving]], last = 0, last - 1
        for k in range(leaving, last + 1):
            q.held[k], q.signs[k], q.weights[k] = q.held[k + 1], q.signs[k + 1], q.weights[k + 1]
            if k < last and not _orthogonalise(q, k) > 0.0:
                return 0


def _orthogonalise(q: DenseQp, position: int) -> float:
    """Returns the length of what the earlier normals leave of this one; zero if it depends on them."""
    basis, here = q.basis, position * q.length
    for k in range(q.n):
        basis[here + k] = q.signs[position] * q.table[k * q.stride + q.held[position]]
    whole = _dot(q, here, here)
    for earlier in range(position):
        q.triangle[here + earlier] = _dot(q, here, earlier * q.length)
    for at in range(0, q.length, 4):
        rest = load_quad(basis, here + at)
        for earlier in range(position):
            rest = rest - splat(q.triangle[here + earlier]) * load_quad(basis, earlier * q.length + at)
        store_quad(basis, here + at, rest)
    square = _dot(q, here, here)
    is_new = position < q.n and DEPENDENT * whole < square < math.inf
    height = math.sqrt(square) if is_new else 0.0
    for at in range(0, q.length, 4):  # zeros otherwise, so that no NaN stays in the padding
        store_quad(basis, here + at, splat(1.0 / height) * load_quad(basis, here + at) if is_new else splat(0.0))
    if is_new:
        q.triangle[here + position] = height
    return height


def _dot(q: DenseQp, first: int, second: int) -> float:
    total = splat(0.0)
    for at in range(0, q.length, 4):
        total = total + load_quad(q.basis, first + at) * load_quad(q.basis, second + at)
    return quad_sum(total)


def _export(q: DenseQp, s: SolveState, e: Equations) -> int:
    for k in range(q.n - 1, -1, -1):
        for later in range(k + 1, q.n):
            q.u[k] -= q.table[k * q.stride + later] * q.u[later]
        q.u[k] /= q.table[k * q.stride + k]
        if not abs(q.u[k]) < math.inf:
            return 0
    for k in range(q.n):
        s.start.x[k], s.start.bound_multipliers[k] = e.values[k] + q.u[k], 0.0
    for row in range(s.m):
        s.start.multipliers[row] = 0.0
    for k in range(q.words[HELD]):
        entry = q.entry[q.held[k]]
        if entry < q.n:
            s.start.bound_multipliers[entry] = q.signs[k] * q.weights[k]
        else:
            s.start.multipliers[entry - q.n] = q.signs[k] * q.weights[k]
    return 1
