"""Many solves of one problem as one native loop, for `solve_many` and `Layer`. They solve what it leaves one by one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.instance import Instance
from nlpbridge.api.result import Result
from nlpbridge.api.solve import Solve
from nlpbridge.model.liftings import kind_of, with_params
from nlpbridge.model.model import Capture
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Bounds, Vector
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers import Status, Task
from nlpbridge.solvers.strategy.batch.answers import Answers
from nlpbridge.solvers.strategy.batch.driver import allows_loop, can_loop, solve_batch
from nlpbridge.solvers.strategy.batch.found import Points
from nlpbridge.solvers.strategy.batch.items import Items, PerItem, stacked
from nlpbridge.solvers.task.lifted import LiftedLayout, Lifting

ParamsOf = Callable[[int], Sequence[Tensor]]  # an item's params, as `Params.read` gives them


def suits_batch(instance: Instance, arguments: SolveArguments) -> bool:
    """What can be told from the arguments alone. A fit's result needs its residuals, which the loop does not give."""
    is_plain = arguments.callback is None and instance.definition.fit is None
    return is_plain and allows_loop(arguments.solver, arguments.settings)


class Start(Solve):
    """Where a solve with these arguments begins, and its limits. Raises as that solve would."""

    def __init__(self, instance: Instance, capture: Capture, arguments: SolveArguments) -> None:
        definition = instance.definition
        super().__init__(definition, instance.model, instance.history, (), arguments, lambda result: None)
        self._rows = definition.rows(capture)
        self.bounds: Bounds = definition.bounds(capture, arguments.lower, arguments.upper, arguments.limits)
        self.x0: Vector = self._x0
        multipliers, bound_multipliers = self._warm_multipliers()
        self.is_warm = multipliers is not None
        self.multipliers = np.zeros(0) if multipliers is None else multipliers
        self.bound_multipliers = np.zeros(0) if bound_multipliers is None else bound_multipliers
        # The items of a batch share this.
        self.kind = self.is_warm, (self.bounds.cl == self.bounds.cu).tobytes(), capture.survey and kind_of(self.bounds)

    def lifted(self, lifting: Lifting) -> Start:
        other = copy.copy(self)
        other.bounds, other.x0 = lifting.layout.bounds(self.bounds), lifting.point(self.bounds.clip(self.x0))
        if self.is_warm:
            warm = lifting.multipliers(other.x0, self.multipliers, self.bound_multipliers)
            other.multipliers, other.bound_multipliers = warm
        return other


class Batch:
    """Items that share their settings and equalities, and are all warm or all cold. Making one rechecks the functions.

    `params` are any one item's. `refines` asks for points that can be differentiated, and `keeps_factors`
    for what a backward pass can reuse.
    """

    def __init__(
        self,
        instance: Instance,
        arguments: SolveArguments,
        params: Sequence[Tensor],
        refines: bool = False,
        keeps_factors: bool = False,
    ) -> None:
        self._instance, self._settings, self._params, self._refines = instance, arguments.settings, params, refines
        self._keeps_factors = keeps_factors
        self._is_checked = arguments.recheck or not instance.history.has_solved
        with outside_inference():
            self.capture = instance.model.refresh(params) if self._is_checked else instance.model.for_params(params)
        self.solved: SolvedBatch

    def task(self, start: Start) -> Task:
        """The flat problem that the loop runs on. Each item replaces its params, start and limits."""
        capture, definition = self.capture, self._instance.definition
        task = Task(
            capture.evaluator(self._params),
            start.x0,
            start.bounds,
            self._settings,
            maximize=definition.maximize,
            scales=definition.scales(capture),
            workspaces=self._instance.history.workspaces,
            needs_autograd=capture.needs_autograd,
        )
        return task if (lifting := self._lifting(start)) is None else lifting.task(task)

    def _lifting(self, start: Start) -> Lifting | None:
        return self._instance.definition.lift(self.capture, start.bounds, self._params)

    def is_native(self, start: Start) -> bool:
        lifting = self._lifting(start)
        may_drift = lifting is not None and lifting.may_level_off  # only a solve of its own would notice
        return not may_drift and can_loop(self.task(start), sum(leaf.numel() for leaf in self._params))

    def solve(
        self, total: int, starts: Sequence[Start], params: PerItem, params_of: ParamsOf, threads: int
    ) -> Iterator[list[int]]:
        """Set `solved`, and yield its items as they are certified. `starts` has one for each item, or one for all."""
        definition, task, lifting = self._instance.definition, self.task(starts[0]), self._lifting(starts[0])
        if lifting is not None:
            if not self.is_native(starts[0]):
                return
            starts = _lifted_starts(lifting, total, starts, params_of)
        items = Items(
            total,
            params,
            lower=stacked([start.bounds.lower for start in starts]),
            upper=stacked([start.bounds.upper for start in starts]),
            x0=stacked([start.x0 for start in starts]),
            is_warm=starts[0].is_warm,
            multipliers=stacked([start.multipliers for start in starts]),
            bound_multipliers=stacked([start.bound_multipliers for start in starts]),
        )
        answers = Answers(items, definition.maximize, self._refines)
        layout = None if lifting is None else lifting.layout
        self.solved, is_first = SolvedBatch(answers, definition, self.capture, params_of, layout), True
        # With assumptions, the first item decides which others the loop takes, and so must not decide their starts.
        for dealt_with in solve_batch(task, answers, threads, not self.capture.assumptions.listed, self._keeps_factors):
            solved = [item for run in dealt_with for item in run if answers.found.is_solved[item]]
            if solved and is_first:
                if not self._agrees_at(solved[0]):
                    return
                self.solved.setup_seconds[solved[0]], is_first = self._instance.model.claim_setup_seconds(), False
            yield solved

    def _agrees_at(self, item: int) -> bool:
        """Whether the capture gives the values of the functions themselves. If not, an ordinary solve deals with it."""
        if not self._is_checked:
            return True
        with suppress(Exception), outside_inference():
            if self.capture.disagreement(self.solved.x(item), self.solved.params_of(item), False) is None:
                self._instance.history.has_solved = True
                return True
        return False


def _lifted_starts(lifting: Lifting, total: int, starts: Sequence[Start], params_of: ParamsOf) -> list[Start]:
    """A kink starts at its own value, which may depend on the item's params. So may a warm start's multipliers."""
    if not (lifting.reads_params or starts[0].is_warm):
        own = {id(start): start for start in starts}
        own = {key: start.lifted(lifting) for key, start in own.items()}
        return [own[id(start)] for start in starts]
    return [starts[item % len(starts)].lifted(with_params(lifting, params_of(item))) for item in range(total)]


class SolvedBatch:
    """The loop's answers, with all that their results need. With `lifted`, those are of the lifted problem."""

    def __init__(
        self,
        answers: Answers,
        definition: Definition,
        capture: Capture,
        params_of: ParamsOf,
        lifted: LiftedLayout | None,
    ) -> None:
        self.answers, self.definition, self.capture, self.params_of = answers, definition, capture, params_of
        self.rows, self.lifted = definition.rows(capture).layout, lifted
        self.setup_seconds: dict[int, float] = {}  # for the item that reports the one-time work

    def x(self, item: int) -> Vector:
        return self.own_variables(self.answers.found.certified, item)

    def own_variables(self, points: Points, item: int) -> Vector:
        x, multipliers = points.values[item, : self.answers.n], points.forces[item, self.answers.n :]
        return x.copy() if self.lifted is None else self.lifted.own_variables(x, multipliers)

    def solution(self, item: int) -> Solution:
        outcome, layouts = self.answers.outcome(item), (self.definition.variables.layout, self.rows)
        outcome.timings["setup"].seconds = self.setup_seconds.get(item, 0.0)
        bounds, params = self.answers.bounds(item), self.params_of(item)
        if (lifted := self.lifted) is not None:
            n, m = lifted.n, lifted.m
            bounds = Bounds(lb=bounds.lb[:n], ub=bounds.ub[:n], cl=bounds.cl[:m], cu=bounds.cu[:m])
            written = Task(self.capture.evaluator(params), outcome.x[:n], bounds)
            outcome = replace(lifted.restore(outcome, written), fun=outcome.fun)
        return Solution(outcome, bounds, params, *layouts, self.definition, self.capture)


def _from_outcome(name: str) -> Any:
    return cached_property(lambda result: getattr(result._solution.outcome, name))


class BatchResult(Result):
    """A solved item's result. Making all its fields would take longer than solving it, so each waits to be read."""

    success, status = True, Status.SOLVED
    message, nit, solver = map(_from_outcome, ("message", "nit", "solver"))
    violation, optimality = map(_from_outcome, ("violation", "optimality"))
    timings, raw, attempts = map(_from_outcome, ("timings", "raw", "attempts"))

    def __init__(self, batch: SolvedBatch, item: int) -> None:
        self._batch, self._item, self.fun = batch, item, batch.answers.fun(item)

    @cached_property
    def _solution(self) -> Solution:  # type: ignore[override]
        return self._batch.solution(self._item)

    @cached_property
    def x(self) -> Any:
        return self._batch.definition.variables.layout.unpack(self._batch.x(self._item))
