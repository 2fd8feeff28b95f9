"""Compiled code while a function's guards hold, and the function itself at a point where one fails.

A compiled function is NaN throughout where a guard fails. It is then run in plain PyTorch, and if that gives numbers,
values and derivatives come from a second engine, on which the function is eager. Both engines' entries are placed in
one pattern (common_patterns.py).
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import numpy as np
from torch import Tensor

from nlpbridge.compiler.pipeline import Build, params_by_node, with_eager
from nlpbridge.errors import ModelError
from nlpbridge.functions.plain_run import PlainFunctions
from nlpbridge.functions.user import UserFunction
from nlpbridge.jit.trampoline import as_vector
from nlpbridge.model.common_patterns import CommonPatterns
from nlpbridge.model.evaluator import BoundEvaluator
from nlpbridge.nlp import Evaluator, Mask, Structure, Vector
from nlpbridge.pytorch import faults
from nlpbridge.pytorch.torch_internals import outside_inference

logger = logging.getLogger(__name__)

# Where guards keep failing, as an adaptive integrator's do, the compiled attempt is wasted. After k failures in a row
# it is left out for 2^(k-1) - 1 points, and at most this many.
LONGEST_PAUSE = 31


class Engines:
    """A recording's engine, and the one that stands in for it where a guard fails.

    `on_branch` is told of a function that proves to branch, though no trial had shown that.
    """

    def __init__(self, built: Build, plain: PlainFunctions, on_branch: Callable[[UserFunction], None]) -> None:
        self.built, self.plain, self._on_branch = built, plain, on_branch
        recording = built.recording
        sizes = [node.size for node in recording.results.values()]
        ends = dict(zip(recording.results, accumulate(sizes), strict=True))
        # Each guarded function's rows. The objective's is -1.
        self.rows = {
            name: slice(ends[name] - 1 - found.value.size, ends[name] - 1)
            for name, found in recording.captured.items()
            if found.has_guards and found.value.size
        }
        self.branching = [name for name in self.rows if recording.captured[name].branch]
        self._eager = set(self.branching)
        self._fallback: Build | None = None
        self._branching_users = [user for user in plain.users if user.name in self._eager]
        self.patterns = CommonPatterns(built.engine, [self.rows[name] for name in self.branching])

    def evaluator(self, params: Sequence[Tensor]) -> Evaluator:
        compiled = BoundEvaluator(self.built.engine, params_by_node(params))
        return GuardedEvaluator(self, compiled, params) if self.rows else compiled

    def forget(self) -> None:
        for built in (self.built, self._fallback):
            if built is not None:
                built.engine.forget()

    def fallback(self, failed: Sequence[str], x: Vector, params: Sequence[Tensor]) -> Build | None:
        """The engine for a point at which these functions' compiled values are NaN; None if they truly are."""
        with self.built.engine.lock, outside_inference():
            for user in self.plain.users:
                if user.name in failed and user.name not in self._eager:
                    user.needs.expect_any_branch(user.name)
                    if not np.isnan(self.plain.values(x, params, [user.name])[user.name]).all():
                        self._on_branch(user)
                        self._fallback = None
                        self._eager.add(user.name)
            if self._eager.isdisjoint(failed):
                return None
            if self._fallback is None:
                logger.debug("slower route: the eager engine serves %s where a guard fails", ", ".join(self._eager))
                self._fallback = with_eager(self.built.recording, self._eager)
            return self._fallback

    def pattern(self, name: str) -> Structure:
        found = self.patterns.of(name)
        for user in self._branching_users if name == "hessian" else ():
            user.gradcheck(2)
        return found

    def placed(self, name: str, built: Build, values: Vector, out: Vector | None) -> Vector:
        """One engine's entries of the Jacobian or the Hessian, in the common pattern."""
        placed = self.patterns.placed(name, built.engine, values, out)
        if placed is None:
            culprits = " or ".join(map(faults.function_label, sorted(self._eager.difference(self.branching))))
            raise ModelError(
                f"At this point {culprits} takes a branch that seemed only to raise, and its derivatives there do "
                "not fit the sparsity pattern. Solve again, or call refresh(), for a pattern that covers it."
            )
        return placed


class GuardedEvaluator:
    """Implements `nlp.Evaluator`. Each call first looks at the values, which the engine computes once for a point."""

    def __init__(self, engines: Engines, compiled: BoundEvaluator, params: Sequence[Tensor]) -> None:
        self._engines, self._compiled, self._params = engines, compiled, params
        self.n, self.m = compiled.n, compiled.m
        self._objective = [name for name, rows in engines.rows.items() if rows.start < 0]
        self._constraints = [name for name, rows in engines.rows.items() if rows.start >= 0]
        self._first_rows = [engines.rows[name].start for name in self._constraints]
        # Off its path, a recording may call a PyTorch operation that refuses its arguments, such as an index.
        self._may_raise = bool(engines.branching and engines.built.stages)
        # Without stages an attempt costs next to nothing. And a function that only seems to raise needs its guards.
        self._may_pause = self._may_raise and len(engines.branching) == len(engines.rows)
        self._latest: tuple[Build, BoundEvaluator] = engines.built, compiled
        self._point, self._pause, self._next_pause = b"", 0, 0
        self._off_path: list[str] = []  # the functions whose guards failed at the latest point at which they were tried

    def _route(self, x: Vector, objective: bool, constraints: bool) -> tuple[Build, BoundEvaluator]:
        """The engine for these functions at `x`."""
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
            failed = self._engines.branching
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
        return [name for name in self._constraints if np.isnan(values[self._engines.rows[name]]).all()]

    def _serving(self, failed: list[str], x: Vector) -> tuple[Build, BoundEvaluator]:
        built = self._engines.fallback(failed, as_vector(x, self.n, "x"), self._params) if failed else None
        if built is None:
            return self._engines.built, self._compiled
        latest = self._latest
        if latest[0] is not built:
            latest = self._latest = built, BoundEvaluator(built.engine, params_by_node(self._params))
        return latest

    def objective(self, x: Vector) -> float:
        return self._route(x, True, False)[1].objective(x)

    def gradient(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._route(x, True, False)[1].gradient(x, out)

    def constraints(self, x: Vector, out: Vector | None = None) -> Vector:
        return self._route(x, False, True)[1].constraints(x, out)

    def jacobian(self, x: Vector, out: Vector | None = None) -> Vector:
        built, evaluator = self._route(x, False, True)
        if self._engines.pattern("jacobian")[0] is evaluator.jacobianstructure()[0]:
            return evaluator.jacobian(x, out)
        return self._engines.placed("jacobian", built, evaluator.jacobian(x), out)

    def hessian(self, x: Vector, lagrange: Vector, obj_factor: float, out: Vector | None = None) -> Vector:
        built, evaluator = self._route(x, True, True)
        if self._engines.pattern("hessian")[0] is evaluator.hessianstructure()[0]:
            return evaluator.hessian(x, lagrange, obj_factor, out)
        return self._engines.placed("hessian", built, evaluator.hessian(x, lagrange, obj_factor), out)

    def hessian_vector(self, x: Vector, v: Vector, lagrange: Vector, obj_factor: float) -> Vector:
        _, evaluator = self._route(x, True, True)
        return evaluator.hessian_vector(x, v, lagrange, obj_factor)

    def jacobianstructure(self) -> Structure:
        return self._engines.pattern("jacobian")

    def hessianstructure(self) -> Structure:
        return self._engines.pattern("hessian")

    def linear_rows(self) -> Mask:
        return self._compiled.linear_rows() & ~self._engines.patterns.dense_rows

    def is_quadratic(self) -> bool:
        return not self._engines.branching and self._compiled.is_quadratic()

    def native(self, with_hessian: bool) -> AbstractContextManager[None]:
        return nullcontext()
