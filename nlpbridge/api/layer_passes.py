"""The forward and the backward pass of one call of a Layer.

Each runs as a native loop over the batch, and then deals one by one with the items that the loop has left. Only that
second route ever raises or warns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.batch import Batch, BatchResult, SolvedBatch, Start, suits_batch
from nlpbridge.api.instance import Instance
from nlpbridge.api.param_batch import ParamBatch
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.jit.subset import Floats, Longs
from nlpbridge.modeling.constraints import OBJECTIVE
from nlpbridge.modeling.params import Params
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Mask, Vector, all_finite
from nlpbridge.sensitivity.optimum import Optimum, require_success
from nlpbridge.sensitivity.param_gradients import lagrangian_of, param_gradients
from nlpbridge.solvers import Task
from nlpbridge.solvers.strategy.batch.adjoints import solve_adjoints
from nlpbridge.solvers.strategy.batch.items import joined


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
    solution: Solution
    optimum: Optimum
    values: Vector  # of the objective and the constraints there, in the forward pass

    @staticmethod
    def of(solution: Solution) -> _RefinedAlone:
        optimum, evaluator = Optimum(solution), solution.evaluator()
        return _RefinedAlone(
            solution, optimum, np.append(evaluator.objective(optimum.x), evaluator.constraints(optimum.x))
        )


class Passes:
    """`forward` comes first, and `backward` may follow any number of times."""

    def __init__(self, instance: Instance, arguments: SolveArguments, params: ParamBatch) -> None:
        self._instance, self._arguments, self.params = instance, replace(arguments, is_repeated=True), params
        self.results = Results()
        self.refined: dict[int, _RefinedAlone] = {}  # for the items that the native loop has not solved exactly
        self._task: Task | None = None

    def forward(self, keep: Callable[[Result], object]) -> Floats:
        """A row of variables for each item. `keep` gets the last result, even one that an exception ends."""
        params, results = self.params, self.results
        x, is_solved = np.empty((params.total, self._instance.definition.variables.layout.size)), self._solve_natively()
        is_exact = is_solved
        if results.batch is not None:
            refined = results.batch.answers.found.refined
            x[:], is_exact = refined.points.values[:, : x.shape[1]], is_solved & refined.is_found
        for item in np.flatnonzero(~is_exact).tolist():
            results.count = item
            if not is_solved[item]:
                results.alone[item] = self._instance.solve(replace(self._arguments, params=params.given(item)), keep)
            results.count, solution = item + 1, results[item]._solution
            require_success(solution, f"The solve for item {item} of the batch" if params.shape else "The solve")
            self.refined[item] = _RefinedAlone.of(solution)
            x[item] = self.refined[item].optimum.x
        results.count = params.total
        if params.total:
            keep(results[params.total - 1])
        return x

    def _solve_natively(self) -> Mask:
        instance, arguments, total = self._instance, self._arguments, self.params.total
        is_solved = np.zeros(total, bool)
        if not (total and suits_batch(instance, arguments)):
            return is_solved
        values = self.params.read()
        batch = Batch(instance, arguments, values.of(0), refines=True)
        start = Start(instance, batch.capture, arguments)
        if batch.is_native(start):
            for solved in batch.solve(total, [start], values.flat(), values.of, torch.get_num_threads()):
                is_solved[solved] = True
            self.results.batch, self._task = batch.solved, batch.task(start)
        return is_solved

    def backward(self, upstream: Floats, wanted: Sequence[int]) -> list[Floats]:
        """For each wanted param, its gradient in the shape that it was given in.

        With K [v, w] = [upstream, 0], an item's gradient is that of -(v · ∇ₓL + w · g) in the params.
        """
        gradients = _Gradients(self._instance.definition.params, self.params, wanted)
        is_done = self._differentiate_natively(upstream, gradients)
        for item in np.flatnonzero(~is_done).tolist():
            solution, optimum, values = self.refined.get(item) or _RefinedAlone.of(self.results[item]._solution)
            optimum.require_derivative()
            optimum.warn_of_borderline_limits()
            optimum.warn_of_dependent_rows()
            adjoint = np.concatenate(optimum.solve(upstream[item]))
            if self._arguments.recheck:
                _require_unchanged(solution, values, optimum.x)
            gradients.add(item, solution, np.append(optimum.x, optimum.multipliers), adjoint, upstream[item])
        return gradients.parts()

    def _differentiate_natively(self, upstream: Floats, gradients: _Gradients) -> Mask:
        """Returns the items that have been added to `gradients`."""
        batch, is_done = self.results.batch, np.ones(self.params.total, bool)
        is_done[list(self.refined)] = False
        if batch is None or self._task is None or not is_done.any():
            return np.zeros_like(is_done)
        answers, first = batch.answers, int(is_done.argmax())
        solution, refined, n = batch.solution(first), answers.found.refined.points, answers.n
        points = np.hstack([refined.values[:, :n], refined.forces[:, n:]])
        x, multipliers = points[first, :n].copy(), points[first, n:].copy()
        if self._arguments.recheck and not batch.capture.watch.is_quiet():  # wholly compiled, so a note is proof
            _require_unchanged(solution, np.append(refined.fun[first], refined.values[first, n:]), x)
        adjoints, is_regular = solve_adjoints(self._task, answers, upstream, torch.get_num_threads())
        is_done &= is_regular
        if not is_done.any():
            return is_done
        if products := lagrangian_of(solution, gradients.wanted, x, multipliers).native():
            products.multiply(answers.items.params, gradients.places(), points, -adjoints, is_done, gradients.sums)
            return is_done
        for item in np.flatnonzero(is_done).tolist():
            own = replace(solution, params=batch.params_of(item))
            gradients.add(item, own, points[item], adjoints[item], upstream[item])
        return is_done


class _Gradients:
    """Those of the wanted params, end to end. `sums` has each item's own for a batched param, and their sum for all."""

    def __init__(self, params: Params, given: ParamBatch, wanted: Sequence[int]) -> None:
        self._params, self._given, self.wanted = params, given, wanted
        self._sizes = [shape.numel() for shape in params.shapes]
        shapes = ((given.total, self._sizes[k]) if given.is_batched[k] else (self._sizes[k],) for k in wanted)
        self.sums = joined([np.zeros(shape) for shape in shapes])
        self._rows = self.sums.values.reshape(given.total, self.sums.varying)

    def places(self) -> Longs:
        """Where the wanted params' entries lie among those of all the params."""
        return np.flatnonzero(np.repeat([k in self.wanted for k in range(len(self._sizes))], self._sizes))

    def add(self, item: int, solution: Solution, point: Vector, adjoint: Vector, upstream: Vector) -> None:
        """`point` has x and then λ, and `adjoint` has v and then w."""
        n = upstream.size
        parts = param_gradients(solution, self.wanted, point[:n], point[n:], -adjoint[:n], -adjoint[n:])
        for k, part in zip(self.wanted, parts, strict=True):
            if not part.isfinite().all() and all_finite(upstream):
                raise ModelError(f"The solution's derivative in params[{self._params.names[k]!r}] is not finite.")
        flat = np.concatenate([part.numpy(force=True).ravel() for part in parts])
        self._rows[item] = flat[self.sums.places]
        with np.errstate(all="ignore"):
            self.sums.common[:] += flat

    def parts(self) -> list[Floats]:
        parts, in_all, in_row = [], 0, 0
        for k in self.wanted:
            size, shape = self._sizes[k], self._params.shapes[k]
            if self._given.is_batched[k]:
                parts.append(self._rows[:, in_row : in_row + size].reshape(self._given.total, *shape))
                in_row += size
            else:
                parts.append(self.sums.common[in_all : in_all + size].reshape(shape))
            in_all += size
        return parts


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
