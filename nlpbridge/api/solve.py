"""One solve: from the user's arguments to a Task, and from its Outcome to a checked Result."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nlpbridge import solvers
from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.result import Result, State
from nlpbridge.compiler.model import Capture, Model
from nlpbridge.diagnostics.explain import at_solution, nonfinite_causes
from nlpbridge.errors import ModelError
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.solvers import Iterate, Outcome, Settings, Status, Task

# The user asked for these endings, so they are never answered with a second solve.
_CUT_SHORT = (Status.ITERATION_LIMIT, Status.TIME_LIMIT, Status.STOPPED)


class Solve:
    """The state of one solve, kept apart from the problem so that threads can share that."""

    def __init__(
        self,
        definition: Definition,
        model: Model,
        params: Sequence[Tensor],
        arguments: SolveArguments,
        keep: Callable[[Result], object],
    ) -> None:
        self._definition, self._model, self._params = definition, model, params
        self._arguments, self._keep = arguments, keep
        self._setup_seconds = 0.0
        variables, x0, warm_start = definition.variables, arguments.x0, arguments.warm_start
        self._warm = None if warm_start is None else self._checked_warm_start(warm_start)
        self._x0 = variables.start if self._warm is None else self._warm.outcome.x
        if x0 is not None:
            self._x0 = variables.pack(x0, "x0", base=self._x0)
        if self._x0 is not variables.start:
            variables.require_finite(self._x0, "warm_start" if x0 is None else "x0")

    def _checked_warm_start(self, result: Result) -> Solution:
        if not isinstance(result, Result):
            raise ModelError(f"warm_start must be a Result; got a {type(result).__name__}. For a point, use x0.")
        theirs, ours = result._solution.variables, self._definition.variables.layout
        if theirs is not ours and theirs.blocks != ours.blocks:
            raise ModelError(f"warm_start has the variables {theirs.summary()}, but this problem has {ours.summary()}.")
        return result._solution

    def run(self) -> Result:
        """Solve, and make sure that what was solved is what the user's functions compute."""
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return self.run()
        settings, capture = self._arguments.settings, self._model.refresh(self._params)
        started = time.perf_counter()
        outcome, difference = self._solve(capture, self._arguments.solver, settings)
        if difference is not None and outcome.status not in _CUT_SHORT:
            self._finish(_unverified(outcome, difference))
            capture = self._model.recapture(self._params)
            if settings.max_time is not None:
                settings = replace(settings, max_time=max(settings.max_time - (time.perf_counter() - started), 1e-6))
            outcome, difference = self._solve(capture, outcome.solver, settings)
        return self._finish(outcome if difference is None else _unverified(outcome, difference))

    def _solve(self, capture: Capture, solver: str | None, settings: Settings) -> tuple[Outcome, str | None]:
        """The outcome, and in words any difference between the capture and the functions at its point."""
        arguments, callback = self._arguments, self._arguments.callback
        self._capture, self._rows = capture, self._definition.rows(capture)
        self._bounds = self._definition.bounds(capture, arguments.lower, arguments.upper, arguments.limits)
        multipliers, bound_multipliers = self._warm_multipliers()
        task = Task(
            capture.evaluator(self._params),
            self._x0,
            self._bounds,
            settings,
            multipliers=multipliers,
            bound_multipliers=bound_multipliers,
            callback=None if callback is None else lambda iterate: callback(self._state(iterate)),
            on_interrupt=self._finish,
            maximize=self._definition.maximize,
        )
        task.evaluator.jacobianstructure()  # builds all of first order now, so that no callback's time includes it
        self._setup_seconds += self._model.claim_setup_seconds()
        outcome = solvers.solve(solver, task)
        started = time.perf_counter()
        try:
            if outcome.status is Status.EVALUATION_ERROR:
                outcome = self._with_cause(outcome)
            difference = capture.disagreement(outcome.x, self._params)
        except BaseException:
            self._finish(replace(outcome, status=Status.STOPPED, message="Stopped before the point could be checked."))
            raise
        outcome.timings["verdict"].seconds += time.perf_counter() - started
        return outcome, difference

    def _with_cause(self, outcome: Outcome) -> Outcome:
        """The outcome, its message naming the function, the variable and the line that are not finite."""
        solution = self._solution(outcome)
        findings = nonfinite_causes(solution, at_solution(solution))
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
        x = self._definition.variables.layout.unpack(iterate.x)
        return State(iterate.iteration, x, iterate.fun, iterate.violation)

    def _solution(self, outcome: Outcome) -> Solution:
        layouts = self._definition.variables.layout, self._rows.layout
        return Solution(outcome, self._bounds, self._params, *layouts, self._definition, self._capture)

    def _finish(self, outcome: Outcome) -> Result:
        setup, hessian = outcome.timings["setup"], outcome.timings["hessian"]
        # What the solver's own set-up did not build, the first Hessian product did.
        late = min(max(self._model.claim_setup_seconds() - setup.seconds, 0.0), hessian.seconds)
        hessian.seconds -= late
        setup.seconds += late + self._setup_seconds
        result = Result(self._solution(outcome))
        self._keep(result)
        return result


def _finite(values: Vector) -> Vector:
    finite = np.isfinite(values)
    return values if finite.all() else np.where(finite, values, 0.0)


def _unverified(outcome: Outcome, difference: str) -> Outcome:
    message = (
        f"{outcome.message} But the point cannot be trusted: {difference.rstrip('.')}. A function must give the same "
        "value whenever it is called at the same point; pass what changes through params, or use engine='eager'."
    )
    return replace(outcome, status=outcome.status if outcome.status in _CUT_SHORT else Status.FAILED, message=message)
