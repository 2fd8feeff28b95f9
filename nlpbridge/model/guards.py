"""Compiled code while a function's guards hold, and the function itself at a point where one fails.

A compiled function is NaN throughout where a guard fails. It is then run in plain PyTorch, and if that gives numbers,
values and derivatives come from a second engine, on which the function is eager. Both engines' entries are placed in
one pattern (compilation.py).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from torch import Tensor

from nlpbridge.compiler.pipeline import params_by_node
from nlpbridge.jit.trampoline import as_vector
from nlpbridge.model.compilation import Compilation
from nlpbridge.model.evaluator import BoundEvaluator
from nlpbridge.nlp import Evaluator, Mask, NativeFunctions, Structure, Vector

# Where guards keep failing, as an adaptive integrator's do, running the compiled code first is a waste. So after k
# failures in a row it is skipped for the next 2^(k-1) - 1 points, and at most this many.
LONGEST_PAUSE = 31


def evaluator_of(compilation: Compilation, params: Sequence[Tensor]) -> Evaluator:
    compiled = BoundEvaluator(compilation.engine, params_by_node(params))
    return GuardedEvaluator(compilation, compiled, params) if compilation.guarded_rows else compiled


class GuardedEvaluator:
    """Implements `nlp.Evaluator`. Each call first looks at the values, which the engine computes once for a point."""

    def __init__(self, compilation: Compilation, compiled: BoundEvaluator, params: Sequence[Tensor]) -> None:
        self._compilation, self._compiled, self._params = compilation, compiled, params
        self.n, self.m, guarded = compiled.n, compiled.m, compilation.guarded_rows
        self._objective = [name for name, rows in guarded.items() if rows.start < 0]
        self._constraints = [name for name, rows in guarded.items() if rows.start >= 0]
        self._first_rows = [guarded[name].start for name in self._constraints]
        # Where a guard fails, a stage may get arguments that PyTorch refuses, such as an index out of range.
        self._may_raise = bool(compilation.branching and compilation.engine.stages)
        # Without stages there is next to no time to save. And if a function only seems to raise on its other side,
        # just the compiled code can tell when it gets there.
        self._may_pause = self._may_raise and len(compilation.branching) == len(guarded)
        self._fallback = compiled  # the evaluator of the latest engine that stood in
        self._point, self._pause, self._next_pause = b"", 0, 0
        self._off_path: list[str] = []  # the functions whose guards failed at the latest point at which they were tried

    def _route(self, x: Vector, objective: bool, constraints: bool) -> BoundEvaluator:
        """The evaluator that is right for these functions at `x`."""
        if self._off_path and (point := as_vector(x, self.n, "x").tobytes()) != self._point:
            self._point, self._pause = point, self._pause - 1
            if self._pause < 0:
                self._off_path = []
        elif not self._off_path and self._next_pause and as_vector(x, self.n, "x").tobytes() != self._point:
            self._next_pause = 0  # a whole point has gone by without a failure
        if self._off_path:
            return self._serving(self._off_path, x)
        try:
            failed = self._failed_objective(x) if objective else []
            failed = failed + self._failed_constraints(x) if constraints else failed
        except (IndexError, RuntimeError):
            if not self._may_raise:
                raise
            failed = self._compilation.branching
        if failed and self._may_pause:
            self._off_path, self._point = failed, as_vector(x, self.n, "x").tobytes()
            self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause + 1, LONGEST_PAUSE)
        return self._serving(failed, x)

    def _failed_objective(self, x: Vector) -> list[str]:
        if not (self._objective or self._may_raise):
            return []
        return self._objective if math.isnan(self._compiled.objective(x)) else []

    def _failed_constraints(self, x: Vector) -> list[str]:
        if not (self._constraints or self._may_raise):
            return []
        values = self._compiled.constraints(x)
        if not math.isnan(sum(values[self._first_rows].tolist())):
            return []
        return [name for name in self._constraints if np.isnan(values[self._compilation.guarded_rows[name]]).all()]

    def _serving(self, failed: list[str], x: Vector) -> BoundEvaluator:
        engine = self._compilation.fallback(failed, as_vector(x, self.n, "x"), self._params) if failed else None
        if engine is None:
            return self._compiled
        evaluator = self._fallback
        if evaluator.engine is not engine:
            evaluator = self._fallback = BoundEvaluator(engine, params_by_node(self._params))
        return evaluator

    def objective(self, x: Vector) -> float:
        return self._route(x, True, False).objective(x)

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._route(x, True, False).gradient(x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._route(x, False, True).constraints(x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        evaluator = self._route(x, False, True)
        if self._compilation.pattern("jacobian")[0] is evaluator.jacobianstructure()[0]:
            return evaluator.jacobian(x, out)
        return self._compilation.placed("jacobian", evaluator.engine, evaluator.jacobian(x), out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        evaluator = self._route(x, True, True)
        if self._compilation.pattern("hessian")[0] is evaluator.hessianstructure()[0]:
            return evaluator.hessian(x, lagrange, obj_factor, out)
        return self._compilation.placed("hessian", evaluator.engine, evaluator.hessian(x, lagrange, obj_factor), out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        return self._route(x, True, True).hessian_vector(x, v, lagrange, obj_factor)

    def jacobianstructure(self) -> Structure:
        return self._compilation.pattern("jacobian")

    def hessianstructure(self) -> Structure:
        return self._compilation.pattern("hessian")

    def linear_rows(self) -> Mask:
        return self._compiled.linear_rows() & ~self._compilation.dense_rows

    def is_quadratic(self) -> bool:
        return not self._compilation.branching and self._compiled.is_quadratic()

    def native(self, with_hessian: bool) -> AbstractContextManager[NativeFunctions | None]:
        # A function that branches has a wider pattern than its compiled code fills.
        return nullcontext() if self._compilation.branching else self._compiled.native(with_hessian)
