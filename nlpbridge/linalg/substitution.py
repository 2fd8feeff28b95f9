"""Solving with the factors: forward through the fronts, and then back."""

from __future__ import annotations

from nlpbridge.jit.subset import Floats, load_quad, quad_sum, splat, store_quad
from nlpbridge.linalg.front import Factors
from nlpbridge.linalg.multifrontal import System


def substitute(system: System, x: Floats) -> None:
    """Overwrite the right-hand side `x` with the solution. A zero pivot's unknown becomes zero."""
    f, panel, pivot = system.factors, 0, 1
    for front in range(system.tree.front_count):
        done, rows, indices = f.eliminated[front], f.rows[front], f.indices_at[front]
        if done:
            height = _gather(f, x, indices, rows)
            _forward(f, panel, height, done, pivot)
            _scatter(f, x, indices, rows)
            panel, pivot = panel + done * height, pivot + done
    for front in range(system.tree.front_count - 1, -1, -1):
        done, rows, indices = f.eliminated[front], f.rows[front], f.indices_at[front]
        if done:
            height = _gather(f, x, indices, rows)
            panel, pivot = panel - done * height, pivot - done
            _backward(f, panel, height, done, pivot)
            _scatter(f, x, indices, done)


def _gather(f: Factors, x: Floats, indices: int, rows: int) -> int:
    store_quad(f.work, (rows - 1) & ~3, splat(0.0))
    for row in range(rows):
        f.work[row] = x[f.indices[indices + row]]
    return (rows + 3) & ~3


def _scatter(f: Factors, x: Floats, indices: int, rows: int) -> None:
    for row in range(rows):
        x[f.indices[indices + row]] = f.work[row]


def _forward(f: Factors, panel: int, height: int, done: int, pivot: int) -> None:
    a, work, before = f.panels, f.work, 0.0
    for k in range(done):
        here, source = work[k], panel + k * height
        factor = f.coupling[pivot + k - 1] * before + f.coupling[pivot + k] * work[k + 1] + f.inverse[pivot + k] * here
        for row in range((k + 1) & ~3, height, 4):
            store_quad(work, row, load_quad(work, row) - splat(factor) * load_quad(a, source + row))
        before = here


def _dot(f: Factors, source: int, first: int, height: int) -> float:
    total = splat(0.0)
    for row in range(first & ~3, height, 4):
        total = total + load_quad(f.panels, source + row) * load_quad(f.work, row)
    return quad_sum(total)


def _backward(f: Factors, panel: int, height: int, done: int, pivot: int) -> None:
    work, k = f.work, done - 1
    while k >= 0:
        here, coupling = work[k] - _dot(f, panel + k * height, k + 1, height), f.coupling[pivot + k - 1]
        if coupling == 0.0:
            work[k] = f.inverse[pivot + k] * here
            k -= 1
        else:
            before = work[k - 1] - _dot(f, panel + (k - 1) * height, k + 1, height)
            work[k] = f.inverse[pivot + k] * here + coupling * before
            work[k - 1] = f.inverse[pivot + k - 1] * before + coupling * here
            k -= 2
