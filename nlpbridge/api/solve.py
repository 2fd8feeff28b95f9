"""One solve: from the user's arguments to a Task, and from its Outcome to a checked Result."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from nlpbridge import solvers
from nlpbridge.api.result import Result, State
from nlpbridge.compiler.model import Model
from nlpbridge.diagnostics.explain import nonfinite_causes, subject_of
from nlpbridge.errors import ModelError
from nlpbridge.modeling.definition import Description
from nlpbridge.modeling.params import Sources
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.solvers import Iterate, Outcome, Status, Task

# The user asked for these endings, so they are never answered with a second solve.
_CUT_SHORT = (Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.STOPPED)


class Run:
    """The state of one solve, kept apart from the Problem so that threads can share that."""

    def __init__(self, description: Description, model: Model, sources: Sources) -> None:
        self.result: Result | None = None
        self._description = description
        self._model = model
        self._setup_seconds = 0.0
        self._params = description.params.read(sources)

    def prepare(self, x0: Any, lower: Any, upper: Any, limits: Any, warm_start: Result | None) -> None:
        """Check the arguments that describe the problem."""
        variables = self._description.variables
        self._warm = None if warm_start is None else self._checked_warm_start(warm_start)
        self._x0 = variables.start if self._warm is None else self._warm.outcome.x
        if x0 is not None:
            self._x0 = variables.pack(x0, "x0", base=self._x0)
        if self._x0 is not variables.start:
            variables.require_finite(self._x0, "warm_start" if x0 is None else "x0")
        self._lb, self._ub = variables.bounds(lower, upper, base=(self._description.lb, self._description.ub))
        self._limits = limits

    def _checked_warm_start(self, result: Result) -> Solution:
        if not isinstance(result, Result):
            raise ModelError(f"warm_start must be a Result; got a {type(result).__name__}. For a point, use x0.")
        theirs, ours = result._solution.variables, self._description.variables.layout
        if theirs is not ours and theirs.blocks != ours.blocks:
            raise ModelError(f"warm_start has the variables {theirs.summary()}, but this problem has {ours.summary()}.")
        return result._solution

    def solve(self, solver: str | None, callback: Callable[[State], object] | None, **settings: Any) -> Result:
        """Solve, and make sure that what was solved is what the user's functions compute."""
        if callback is not None and not callable(callback):
            raise ModelError(f"callback must be a function of one argument; got a {type(callback).__name__}.")
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.solve(solver, callback, **settings)
        self._model.refresh(self._params)
        started = time.perf_counter()
        outcome, difference = self._attempt(solver, callback, settings)
        if difference is not None and outcome.status not in _CUT_SHORT:
            self._finish(_unverified(outcome, difference))
            self._model.recapture(self._params)
            if settings["max_time"] is not None:
                settings["max_time"] = max(settings["max_time"] - (time.perf_counter() - started), 1e-6)
            outcome, difference = self._attempt(outcome.solver, callback, settings)
        return self._finish(outcome if difference is None else _unverified(outcome, difference))

    def _attempt(
        self, solver: str | None, callback: Callable[[State], object] | None, settings: dict[str, Any]
    ) -> tuple[Outcome, str | None]:
        self._rows = self._description.rows(self._model)
        self._cl, self._cu = self._rows.limits(self._limits)
        multipliers, bound_multipliers = self._warm_multipliers()
        task = Task(
            self._model.evaluator(self._params),
            self._x0,
            self._lb,
            self._ub,
            self._cl,
            self._cu,
            multipliers=multipliers,
            bound_multipliers=bound_multipliers,
            callback=None if callback is None else lambda iterate: callback(self._state(iterate)),
            on_interrupt=self._finish,
            maximize=self._description.maximize,
            **settings,
        )
        task.evaluator.jacobianstructure()  # builds all of first order now, so that no callback's time includes it
        self._setup_seconds += self._description.claim_setup_seconds(self._model)
        outcome = solvers.solve(solver, task)
        started = time.perf_counter()
        try:
            if outcome.status is Status.EVALUATION_ERROR:
                outcome = self._with_cause(outcome)
            difference = self._model.disagreement(outcome.x, self._params)
        except BaseException:
            self._finish(replace(outcome, status=Status.STOPPED, message="Stopped before the point could be checked."))
            raise
        outcome.timings["verdict"].seconds += time.perf_counter() - started
        return outcome, difference

    def _with_cause(self, outcome: Outcome) -> Outcome:
        """The outcome, its message naming the function, the variable and the line that are not finite."""
        solution = self._solution(outcome)
        findings = nonfinite_causes(solution, subject_of(solution))
        return replace(outcome, message=" ".join([outcome.message, *(finding.message for finding in findings[:1])]))

    def _warm_multipliers(self) -> tuple[Vector | None, Vector | None]:
        if self._warm is None:
            return None, None
        outcome, rows = self._warm.outcome, self._rows.layout
        multipliers = outcome.multipliers
        if self._warm.rows is not rows:  # from another problem: its constraints are matched by name and shape
            multipliers = np.zeros(rows.size)
            earlier = {(block.name, block.shape): block for block in self._warm.rows}
            for block in rows:
                if (block.name, block.shape) in earlier:
                    block.view(multipliers)[...] = earlier[block.name, block.shape].view(outcome.multipliers)
        return _finite(multipliers), _finite(outcome.bound_multipliers)

    def _state(self, iterate: Iterate) -> State:
        fun = -iterate.fun if self._description.maximize else iterate.fun
        return State(iterate.iteration, self._description.variables.layout.unpack(iterate.x), fun, iterate.violation)

    def _solution(self, outcome: Outcome) -> Solution:
        description = self._description
        limits = self._lb, self._ub, self._cl, self._cu
        layouts = description.variables.layout, self._rows.layout
        return Solution(outcome, *limits, self._params, *layouts, description.maximize, description)

    def _finish(self, outcome: Outcome) -> Result:
        setup, hessian = outcome.timings["setup"], outcome.timings["hessian"]
        # What the solver's own set-up did not build, the first Hessian product did.
        late = min(max(self._description.claim_setup_seconds(self._model) - setup.seconds, 0.0), hessian.seconds)
        hessian.seconds -= late
        setup.seconds += late + self._setup_seconds
        self.result = Result(self._solution(outcome))
        return self.result


def _finite(values: Vector) -> Vector:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0.0)


def _unverified(outcome: Outcome, difference: str) -> Outcome:
    message = (
        f"{outcome.message} But the point cannot be trusted: {difference.rstrip('.')}. A function must give the same "
        "value whenever it is called at the same point; pass what changes through params, or use engine='eager'."
    )
    return replace(outcome, status=outcome.status if outcome.status in _CUT_SHORT else Status.FAILED, message=message)
