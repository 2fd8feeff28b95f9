"""The products of `param_gradients.py` for all the items of a batch, in one native loop."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nlpbridge import process
from nlpbridge.compiler.runtime.engine import Engine
from nlpbridge.compiler.runtime.workspace import NativeWorkspace
from nlpbridge.jit.routines import Table, c_functions
from nlpbridge.jit.subset import Flags, Floats, Longs, call_address
from nlpbridge.model.compilation import Compilation
from nlpbridge.nlp import Mask
from nlpbridge.solvers.strategy.batch.items import PerItem, fetch

NUMBERS_PER_CALL = 2**14  # of the points, between two returns to Python, which keep Ctrl-C prompt


class NativeProducts:
    """A workspace whose one job is the Hessian's product, with every weight at one. Threads take turns on it."""

    def __init__(self, engine: Engine) -> None:
        with engine.lock:
            recipe, second = engine._recipe(engine.callback("product")), engine.second_order
            workspace = NativeWorkspace([recipe], engine._param_values, engine._taking_params, second.multipliers)
            workspace._relocation.buffer(second.multipliers)[:] = 1.0
            self._direction = workspace._relocation.buffer(second.direction)
        self._workspace, self._lock = workspace, process.new_lock()

    @staticmethod
    def of(compilation: Compilation) -> NativeProducts | None:
        """None if the model needs Python, for a stage, a branch or an assumption."""
        engine = compilation.engine
        is_native = not (engine.stages or compilation.branching or compilation.recording.not_compiled)
        return NativeProducts(engine) if is_native and engine._taking_params is not None else None

    def multiply(
        self, params: PerItem, wanted: Longs, points: Floats, directions: Floats, is_done: Mask, sums: PerItem
    ) -> None:
        """For the items that `is_done` marks; it is cleared for one whose product is not to be trusted.

        `points` and `directions` have a row of x and λ for each item, and `wanted` has the places in the params of the
        rest of its point. That part of a product goes to the item's own row of `sums`, or is added to what is common.
        """
        functions, size = self._workspace.functions, points.shape[1]
        fits = functions.param_count == params.size and self._direction.size == size + wanted.size == size + sums.size
        if not fits:
            is_done[:] = False
            return
        code = functions.run, functions.params_job, functions.jobs[0], self._direction
        scratch = np.zeros(params.size), np.zeros(self._direction.size), np.zeros(self._direction.size)
        inputs = params, wanted, size, np.ascontiguousarray(points), np.ascontiguousarray(directions)
        table = Table(_Products._make((*code, *inputs, is_done, sums, *scratch)))
        step = max(NUMBERS_PER_CALL // self._direction.size, 1)
        with self._lock:
            self._direction[:] = 0.0
            for first in range(0, is_done.size, step):
                _without_gil()(table.address, first, min(first + step, is_done.size))


@functools.cache
def _without_gil() -> Callable[[int, int, int], None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(c_functions(_multiply_items)[_multiply_items])


# The native side.


class _Products(NamedTuple):
    run: int
    params_job: int
    product_job: int
    direction: Floats  # where that job reads it
    params: PerItem
    wanted: Longs
    size: int
    points: Floats
    directions: Floats
    is_done: Flags
    sums: PerItem
    own_params: Floats  # from here on, of one item
    point: Floats
    product: Floats


def _multiply_items(s: _Products, start: int, stop: int) -> None:
    for item in range(start, stop):
        s.is_done[item] = s.is_done[item] and _multiply(s, item)
        if s.is_done[item]:
            for k in range(s.sums.varying):
                s.sums.values[item * s.sums.varying + k] = s.product[s.size + s.sums.places[k]]
            for k in range(s.sums.size):
                s.sums.common[k] += s.product[s.size + k]


def _multiply(s: _Products, item: int) -> int:
    """Returns whether the assumptions and the guards hold, and the params' part is finite."""
    fetch(s.params, item, s.own_params)
    for k in range(s.size):
        s.point[k], s.direction[k] = s.points[item * s.size + k], s.directions[item * s.size + k]
    for k in range(s.sums.size):
        s.point[s.size + k] = s.own_params[s.wanted[k]]
    if call_address(s.run, s.params_job, s.own_params, 0) or call_address(s.run, s.product_job, s.point, s.product):
        return 0
    for k in range(s.sums.size):
        if 0.0 * s.product[s.size + k] != 0.0:
            return 0
    return 1
