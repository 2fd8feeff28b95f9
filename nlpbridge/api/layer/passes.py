"""The forward and the backward pass of one call of a Layer.

Each runs as a native loop over the batch, and then deals one by one with the items that the loop has left. Only that
second route ever raises or warns.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.batch import Batch, BatchResult, SolvedBatch, Start, suits_batch
from nlpbridge.api.layer.closures import Closures
from nlpbridge.api.layer.gradients import Adjoint, Gradients
from nlpbridge.api.layer.inputs import PARAMS, Slot
from nlpbridge.api.layer.items import ParamValues, Starts
from nlpbridge.api.many.cases import failed
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.model.liftings import with_params
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Evaluator, Mask, Vector, all_finite
from nlpbridge.pytorch import faults
from nlpbridge.sensitivity.jumps import jumps_at
from nlpbridge.sensitivity.optimum import Optimum, require_success
from nlpbridge.sensitivity.param_gradients import lagrangian_of
from nlpbridge.solvers import Task
from nlpbridge.solvers.strategy.batch.adjoints import solve_adjoints


class Results:
    """Those of one call, as far as it has got. They keep neither a graph nor the solvers' memory alive."""

    def __init__(self) -> None:
        self.batch: SolvedBatch | None = None
        self.alone: dict[int, Result] = {}
        self.count = 0  # the items before this one have a result

    def __getitem__(self, item: int) -> Result:
        if item in self.alone:
            return self.alone[item]
        assert self.batch is not None
        return BatchResult(self.batch, item)


class _RefinedAlone(NamedTuple):
    solution: Solution  # as `Solution.lifted` gives it
    optimum: Optimum
    values: Vector  # of the user's objective and constraints there, in the forward pass

    @staticmethod
    def of(solution: Solution) -> _RefinedAlone:
        optimum, evaluator = Optimum(lifted := solution.lifted()), solution.evaluator()
        return _RefinedAlone(lifted, optimum, _values(evaluator, optimum.own_x))


class Passes:
    """`forward` comes first, and fills `x` and `is_solved`. `backward` may follow any number of times."""

    def __init__(
        self,
        closures: Closures,
        shared: SolveArguments,
        inputs: Sequence[tuple[Slot, Tensor]],
        learnt: Sequence[Tensor],
        total: int,
        strict: bool,
    ) -> None:
        self._closures, self._instance, self._by_autograd = closures, closures.instance, closures.by_autograd
        definition, self._shared, self._strict = self._instance.definition, replace(shared, is_repeated=True), strict
        self._slots, self._is_batched = [slot for slot, _ in inputs], [slot.is_batched(each) for slot, each in inputs]
        self._starts = Starts(definition, self._shared, inputs, learnt)
        if total:
            self._params = ParamValues(definition.params, [each for slot, each in inputs if slot.role == PARAMS])
        self.results, self._total = Results(), total
        self.x, self.is_solved = np.empty((total, definition.variables.layout.size)), np.zeros(total, bool)
        self._refined: dict[int, _RefinedAlone] = {}  # for the items that the native loop has not solved exactly
        self._task: Task | None = None
        self._passed_over = () if strict else (ModelError,)

    def forward(self, keep: Callable[[Result], object], is_recorded: bool) -> None:
        """`keep` gets the last result, even one that an exception ends. `is_recorded` says that gradients are on."""
        if not self._total:
            return
        results, is_exact = self.results, self.is_solved.copy()
        if suits_batch(self._instance, self._shared):
            self._solve_natively(is_recorded)
        if results.batch is not None:
            refined = results.batch.answers.found.refined
            self.x[:], is_exact = refined.points.values[:, : self.x.shape[1]], self.is_solved & refined.is_found
            for item in np.flatnonzero(is_exact).tolist() if results.batch.lifted else ():
                self.x[item] = results.batch.own_variables(refined.points, item)
        for item in np.flatnonzero(~is_exact).tolist():
            results.count = item
            if not self.is_solved[item]:
                results.alone[item] = self._solve_alone(item, keep)
            results.count = item + 1
            self._refine(item, results[item]._solution)
        results.count = self._total
        keep(results[self._total - 1])
        if self._shared.recheck:
            self._closures.confirm(self._instance.model.capture)

    def _solve_natively(self, is_recorded: bool) -> None:
        instance, total, params = self._instance, self._total, self._params
        try:
            batch = Batch(instance, self._shared, params.of(0), refines=True, keeps_factors=is_recorded)
        except Exception as error:
            if self._strict or not faults.is_failed_evaluation(error):
                raise
            return
        starts = [
            Start(instance, batch.capture, self._starts.arguments(item, batch.capture))
            for item in range(total if self._starts.are_batched else 1)
        ]
        if batch.is_native(starts[0]) and len({start.kind for start in starts}) == 1:
            for solved in batch.solve(total, starts, params.flat(), params.of, torch.get_num_threads()):
                self.is_solved[solved] = True
            self.results.batch, self._task = batch.solved, batch.task(starts[0])

    def _solve_alone(self, item: int, keep: Callable[[Result], object]) -> Result:
        instance = self._instance
        params = dict(zip(instance.definition.params.names, self._params.of(item), strict=True))
        try:
            return instance.solve(replace(self._starts.arguments(item, instance.model.capture), params=params), keep)
        except Exception as error:
            if self._strict or not faults.is_failed_evaluation(error):
                raise
            return failed(instance, {"solver": self._shared.solver}, error)

    def _refine(self, item: int, solution: Solution) -> None:
        if self._strict:
            require_success(
                solution, f"The solve for item {item} of the batch" if any(self._is_batched) else "The solve"
            )
        self.is_solved[item] = solution.outcome.success
        if solution.outcome.success:
            self._refined[item] = _RefinedAlone.of(solution)
            self.x[item] = self._refined[item].optimum.own_x
        elif all_finite(solution.outcome.x):
            self.x[item] = solution.outcome.x
        else:
            capture = solution.require_capture()
            self.x[item] = Start(self._instance, capture, self._starts.arguments(item, capture)).x0

    def solutions_on_each_path(self) -> Iterator[Solution]:
        """Between them, they take every branch of the functions that any solution takes. The loop takes only one."""
        yield from (self.results[item]._solution for item in self._refined)
        native = (item for item in np.flatnonzero(self.is_solved).tolist() if item not in self._refined)
        if (item := next(native, None)) is not None and self._closures.may_miss(self._instance.model.capture):
            yield self.results[item]._solution

    def backward(self, upstream: Floats, items: Longs, wanted: Mapping[int, torch.Size]) -> dict[int, Tensor]:
        """The wanted inputs' gradients, by position and in these shapes. `upstream` has a row for each of `items`.

        With K [v, w] = [upstream, 0], an item's gradient is that of -(v · ∇ₓL + w · g).
        """
        if not items.size:
            return {k: torch.zeros(shape) for k, shape in wanted.items()}
        gradients = Gradients(self._slots, self._is_batched, self._by_autograd, self._starts, wanted, self._total)
        rows, is_left = np.zeros_like(self.x), np.zeros(self._total, bool)
        rows[items], is_left[items] = upstream, self.is_solved[items]
        if self._instance is self._closures.instance and self._closures.as_params:  # others may be in their places now
            self._closures.update(lambda: self._params.of(0)[: -len(self._closures.as_params)], self._shared.recheck)
        is_left &= ~self._differentiate_natively(rows, is_left, gradients)
        for item in np.flatnonzero(is_left).tolist():
            solution, optimum, values = self._refined.get(item) or _RefinedAlone.of(self.results[item]._solution)
            if self._shared.recheck:
                _require_unchanged(solution, values, optimum.own_x)
            with suppress(*self._passed_over):
                optimum.require_derivative()
                optimum.warn_of_borderline_limits()
                optimum.warn_of_dependent_rows()
                right = _padded(rows[item], optimum.x.size)
                point = optimum.values, optimum.forces, optimum.is_held
                gradients.add(item, Adjoint(solution, *point, right, optimum.adjoint(right)), False)
        return gradients.of(items)

    def _differentiate_natively(self, upstream: Floats, is_wanted: Mask, gradients: Gradients) -> Mask:
        """Returns the items that have been dealt with."""
        batch, is_done = self.results.batch, is_wanted.copy()
        is_done[list(self._refined)] = False
        if batch is None or self._task is None or not is_done.any():
            return np.zeros_like(is_done)
        answers, first = batch.answers, int(is_done.argmax())
        written, refined, n = batch.solution(first), answers.found.refined.points, answers.n
        points = np.hstack([refined.values[:, :n], refined.forces[:, n:]])
        x, multipliers = points[first, :n].copy(), points[first, n:].copy()
        if self._shared.recheck and not batch.capture.watch.is_quiet():  # wholly compiled, so a note is proof
            own_x = batch.own_variables(refined, first)
            _require_unchanged(written, _values(written.evaluator(), own_x), own_x)
        solution, upstream = written.lifted(), _padded(upstream, n)

        def solution_of(item: int) -> Solution:
            params, lifting = batch.params_of(item), solution.lifting
            return replace(
                solution, params=params, bounds=answers.bounds(item), lifting=lifting and with_params(lifting, params)
            )

        for item in np.flatnonzero(is_done).tolist() if solution.may_have_kinks() else ():
            own = solution_of(item)
            is_done[item] = not jumps_at(own.evaluator(), own.bounds, points[item, :n]).any()
        if (lifting := solution.lifting) and lifting.reads_params and lifting.has_param_factors:
            for item in np.flatnonzero(is_done).tolist():  # an idle kink needs `Optimum.adjoint`
                is_done[item] = lifting.layout.held_pieces(points[item, :n], points[item, n:]).all()
        adjoints, is_done = solve_adjoints(self._task, answers, upstream, is_done, torch.get_num_threads())
        products = (
            is_done.any() and gradients.params and lagrangian_of(solution, gradients.params, x, multipliers).native()
        )
        if products:
            products.multiply(answers.items.params, gradients.places(), points, -adjoints, is_done, gradients.sums)
        for item in np.flatnonzero(is_done).tolist() if not (products and gradients.has_only_params) else ():
            own = solution_of(item)
            is_held = (answers.found.refined.scales[item] > 0) ^ (np.arange(points.shape[1]) < n)
            adjoint = Adjoint(own, refined.values[item], refined.forces[item], is_held, upstream[item], adjoints[item])
            with suppress(*self._passed_over):
                gradients.add(item, adjoint, bool(products))
        return is_done


def _padded(upstream: Floats, n: int) -> Floats:
    """With zeros for the variables of lifted kinks."""
    missing = n - upstream.shape[-1]
    return np.concatenate([upstream, np.zeros((*upstream.shape[:-1], missing))], -1) if missing else upstream


def _values(evaluator: Evaluator, x: Vector) -> Vector:
    return np.append(evaluator.objective(x), evaluator.constraints(x))


def _require_unchanged(solution: Solution, then: Vector, x: Vector) -> None:
    """`then` holds the objective and the constraints at `x`, as they were in the forward pass."""
    capture, params = solution.require_capture(), solution.params
    before = {OBJECTIVE: then[:1]} | {block.name: then[1 + block.start : 1 + block.stop] for block in solution.rows}
    if not capture.is_current() or any(
        capture.difference(name, before[name], now, x, params) for name, now in capture.plain.values(x, params).items()
    ):
        raise ModelError(
            "The problem's functions changed between a Layer's forward and backward passes. "
            "Pass whatever changes through params."
        )
