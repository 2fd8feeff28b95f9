"""One solve: from the user's arguments to a Task, and from its Outcome to a checked Result."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge import solvers
from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.result import Result, State
from nlpbridge.diagnostics.explain import at_solution, nonfinite_causes, worst_rows
from nlpbridge.errors import ModelError, warn
from nlpbridge.model.model import Capture, Model
from nlpbridge.modeling.definition import Definition
from nlpbridge.modeling.solution import Solution
from nlpbridge.modeling.warm_start import KEYS, read_multipliers, require_state
from nlpbridge.nlp import Vector, all_finite
from nlpbridge.pytorch.torch_internals import outside_inference
from nlpbridge.solvers import Iterate, Outcome, Settings, Status, Task
from nlpbridge.solvers.task.residuals import Residuals
from nlpbridge.solvers.task.types import CUT_SHORT

# The parts of a solve that may be the first to need some code. The time of compiling it is moved to the set-up.
_COMPILING = ("solver", "hessian", "verdict")
# Rechecking is worth a warning once it has been most of this many solves in a row, and has cost this many seconds.
_SOLVES_BEFORE_WARNING, _SECONDS_BEFORE_WARNING = 5, 0.1


class History:
    """What a problem and its `with_params` copies remember of their earlier solves."""

    def __init__(self) -> None:
        self.workspaces: dict[type, Any] = {}  # the solvers' own; see Task
        self.has_solved = False
        self._has_warned = False
        self._costly_checks: list[float] = []

    def note_check(self, checking_seconds: float, seconds: float, has_changed: bool) -> None:
        """A solve has been checked against the Python functions."""
        self.has_solved = True
        if self._has_warned or has_changed or checking_seconds <= seconds / 2:
            self._costly_checks = []
            return
        self._costly_checks.append(checking_seconds)
        if len(self._costly_checks) >= _SOLVES_BEFORE_WARNING and sum(self._costly_checks) > _SECONDS_BEFORE_WARNING:
            self._has_warned = True
            warn(
                f"{checking_seconds / seconds:.0%} of each solve goes to running the problem's Python functions again, "
                "to see whether they have changed. If only solve's arguments and params change, pass recheck=False."
            )


class Solve:
    """The state of one solve, kept apart from the problem so that threads can share that."""

    def __init__(
        self,
        definition: Definition,
        model: Model,
        history: History,
        params: Sequence[Tensor],
        arguments: SolveArguments,
        keep: Callable[[Result], object],
    ) -> None:
        self._definition, self._model, self._params = definition, model, params
        self._history, self._arguments, self._keep = history, arguments, keep
        self._setup_seconds = 0.0
        self._residuals: Vector | None = None
        variables, x0 = definition.variables, arguments.x0
        self._warm = self._warm_state(arguments.warm_start)
        self._x0 = variables.start
        if self._warm.get("x") is not None:
            self._x0 = variables.pack(self._warm["x"], "warm_start['x']", base=self._x0)
        if x0 is not None:
            self._x0 = variables.pack(x0, "x0", base=self._x0)
        if not all_finite(self._x0):
            variables.require_finite(self._x0, "warm_start" if x0 is None else "x0")

    def _warm_state(self, warm_start: Result | Mapping[str, Any] | None) -> Mapping[str, Any]:
        if warm_start is None:
            return {}
        if not isinstance(warm_start, Result):
            require_state(warm_start)
            return warm_start
        theirs, ours = warm_start._solution.variables, self._definition.variables.layout
        if theirs is not ours and theirs.blocks != ours.blocks:
            raise ModelError(f"warm_start has the variables {theirs.summary()}, but this problem has {ours.summary()}.")
        return {key: getattr(warm_start, key) for key in KEYS}

    def run(self) -> Result:
        """Solve, and make sure that what was solved is what the user's functions compute."""
        if torch.is_inference_mode_enabled():
            with outside_inference():
                return self.run()
        settings, before = self._arguments.settings, self._model.capture
        self._recheck = self._arguments.recheck or not self._history.has_solved
        # With a note, rechecking costs less than timing it.
        self._is_timed = self._recheck and before.watch.note is None
        checking_since = self._own_seconds()
        capture = self._model.refresh(self._params) if self._recheck else self._model.for_params(self._params)
        self._checking_seconds, started = self._own_seconds() - checking_since, time.perf_counter()
        outcome, difference = self._solve(capture, settings)
        if difference is not None and outcome.status not in CUT_SHORT:
            self._finish(_unverified(outcome, difference))
            capture = self._model.recapture(self._params)
            if settings.max_time is not None:
                settings = replace(settings, max_time=max(settings.max_time - (time.perf_counter() - started), 1e-6))
            outcome, difference = self._solve(capture, settings)
        result = self._finish(outcome if difference is None else _unverified(outcome, difference))
        if self._recheck and difference is None:
            seconds = self._own_seconds() - checking_since
            self._history.note_check(self._checking_seconds, seconds, capture is not before)
        return result

    def _own_seconds(self) -> float:
        """The clock for what rechecking costs. Time spent waiting for other threads or processes is no part of that."""
        return time.thread_time() if self._is_timed else 0.0

    def _solve(self, capture: Capture, settings: Settings) -> tuple[Outcome, str | None]:
        """The outcome, and in words any difference between the capture and the functions at its point."""
        arguments, callback = self._arguments, self._arguments.callback
        self._capture, self._rows = capture, self._definition.rows(capture)
        self._bounds = self._definition.bounds(capture, arguments.lower, arguments.upper, arguments.limits)
        multipliers, bound_multipliers = self._warm_multipliers()
        residuals = self._fit_residuals()
        is_a_refit = residuals is not None and arguments.params is not None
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
            scales=self._definition.scales(capture),
            workspaces=self._history.workspaces,
            is_repeated=arguments.is_repeated or arguments.warm_start is not None or is_a_refit,
            needs_autograd=capture.needs_autograd,
            keep_inside=arguments.keep_inside,
            on_state=arguments.on_state,
            residuals=residuals,
            lift=None
            if capture.survey is None
            else partial(self._definition.lift, capture, self._bounds, self._params),
        )
        task.evaluator.jacobianstructure()  # builds all of first order now, so that no callback's time includes it
        self._setup_seconds += self._model.claim_setup_seconds()
        outcome = solvers.solve(arguments.solver, task)
        started, checking_since = time.perf_counter(), self._own_seconds()
        try:
            if residuals is not None and self._residuals is not None:
                self._residuals = residuals.values(outcome.x).reshape(self._residuals.shape)
            if outcome.status is Status.EVALUATION_ERROR:
                outcome = self._with_cause(outcome)
            elif outcome.status is Status.INFEASIBLE:
                outcome = replace(outcome, message=f"{outcome.message} {worst_rows(self._solution(outcome))}".rstrip())
            called_back = callback is not None
            difference = capture.disagreement(outcome.x, self._params, called_back) if self._recheck else None
        except BaseException:
            self._finish(replace(outcome, status=Status.STOPPED, message="Stopped before the point could be checked."))
            raise
        outcome.timings["verdict"].seconds += time.perf_counter() - started
        self._checking_seconds += self._own_seconds() - checking_since
        return outcome, difference

    def _fit_residuals(self) -> Residuals | None:
        """Those of a fit, for the solver. The result's own are NaN until it has ended, as after Ctrl-C."""
        fit, started = self._definition.fit, time.perf_counter()
        if fit is None:
            return None
        residuals, shape = fit.residuals(self._capture, self._params)
        self._residuals = np.full(shape, np.nan)
        self._setup_seconds += time.perf_counter() - started
        return residuals

    def _with_cause(self, outcome: Outcome) -> Outcome:
        """The outcome, its message naming the function, the variable and the line that are not finite."""
        solution = self._solution(outcome)
        findings = nonfinite_causes(solution, at_solution(solution))
        return replace(outcome, message=" ".join([outcome.message, *(finding.message for finding in findings[:1])]))

    def _warm_multipliers(self) -> tuple[Vector | None, Vector | None]:
        state, rows, result = self._warm, self._rows.layout, self._arguments.warm_start
        if isinstance(result, Result) and result._solution.rows is not rows:
            # From another problem: its constraints are matched by name and shape.
            shapes = {block.name: block.shape for block in rows}
            fitting = {name: value for name, value in result.multipliers.items() if np.shape(value) == shapes.get(name)}
            state = {**state, "multipliers": fitting}
        return read_multipliers(state, self._definition.variables, rows)

    def _state(self, iterate: Iterate) -> State:
        x = self._definition.variables.layout.unpack(iterate.x)
        return State(iterate.iteration, x, iterate.fun, iterate.violation)

    def _solution(self, outcome: Outcome) -> Solution:
        layouts = self._definition.variables.layout, self._rows.layout
        return Solution(outcome, self._bounds, self._params, *layouts, self._definition, self._capture, self._residuals)

    def _finish(self, outcome: Outcome) -> Result:
        timings = outcome.timings
        late = self._model.claim_setup_seconds() - timings["setup"].seconds
        if late > 0:
            busiest = max((timings[part] for part in _COMPILING), key=lambda timing: timing.seconds)
            late = min(late, busiest.seconds)
            busiest.seconds -= late
        timings["setup"].seconds += max(late, 0.0) + self._setup_seconds
        result = Result(self._solution(outcome))
        self._keep(result)
        return result


def _unverified(outcome: Outcome, difference: str) -> Outcome:
    message = (
        f"{outcome.message} But the point cannot be trusted: {difference.rstrip('.')}. A function must give the same "
        "value whenever it is called at the same point; pass what changes through params, or use engine='eager'."
    )
    return replace(outcome, status=outcome.status if outcome.status in CUT_SHORT else Status.FAILED, message=message)
