"""One case: its arguments, and a Result for it whatever happens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nlpbridge.api.arguments import SolveArguments
from nlpbridge.api.instance import Instance
from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.modeling.solution import Solution
from nlpbridge.solvers import Status
from nlpbridge.solvers.monitor.monitor import Monitor

Case = Mapping[str, Any]


def merged(shared: Case, case: Case) -> Case:
    """The case's arguments over the shared ones; where both give a dict, entry by entry."""
    both = [name for name in case if isinstance(case[name], Mapping) and isinstance(shared.get(name), Mapping)]
    return {**shared, **case} | {name: merged(shared[name], case[name]) for name in both}


def solve_case(instance: Instance, case: Case) -> Result:
    """Solve one case. An exception gives a failed result, at the last iterate if there was one."""
    kept: list[Result | None] = [None]
    try:
        return instance.solve(replace(SolveArguments.from_keywords(case, "A case"), is_repeated=True), kept.append)
    except Exception as error:
        return failed(instance, case, error, kept[-1])


def failed(instance: Instance, case: Case, error: BaseException, last: Result | None = None) -> Result:
    """The result of a case that raised `error`."""
    solution = _nowhere(instance, case, error) if last is None else last._solution
    message = f"The case raised {type(error).__name__}: {error}"
    return Result(
        replace(solution, outcome=replace(solution.outcome, status=Status.FAILED, message=message, raw=error))
    )


def _nowhere(instance: Instance, case: Case, error: BaseException) -> Solution:
    """A solution that is NaN throughout."""
    task, definition, capture = instance.task(), instance.definition, instance.model.capture
    monitor = Monitor(replace(task, x0=np.full(task.x0.size, math.nan)), str(case.get("solver") or "ipopt"))
    layouts = definition.variables.layout, definition.rows(capture).layout
    return Solution(monitor.interrupted(error), task.bounds, instance.read_params(), *layouts, definition, capture)


def require_cases(cases: Any) -> list[Case]:
    """The cases as a list, or an error that says what they should be."""
    hint = "cases must be an iterable of dicts of solve's arguments, such as [{'x0': 1.0}, {'x0': 2.0}]"
    if isinstance(cases, Mapping) or not hasattr(cases, "__iter__"):
        raise ModelError(f"{hint}; got a {type(cases).__name__}.")
    listed = list(cases)
    for position, case in enumerate(listed):
        if not isinstance(case, Mapping):
            raise ModelError(f"{hint}; case {position} is a {type(case).__name__}.")
    return listed
