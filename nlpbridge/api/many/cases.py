"""One case: its arguments, and a Result for it whatever happens."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from nlpbridge.api.result import Result
from nlpbridge.errors import ModelError
from nlpbridge.modeling.coercion import unknown_name
from nlpbridge.modeling.solution import Solution
from nlpbridge.solvers import Status, Task
from nlpbridge.solvers.monitor import Monitor

if TYPE_CHECKING:
    from nlpbridge.api.problem import Problem

Case = Mapping[str, Any]


def check_argument_names(problem: Problem, arguments: Case, owner: str) -> None:
    """Refuse a name that `solve` does not take."""
    known = list(inspect.signature(problem.solve).parameters)
    for name in arguments:
        if name not in known:
            raise unknown_name(owner, name, known, "solve argument")


def merged(shared: Case, case: Case) -> Case:
    """The case's arguments over the shared ones; where both give a dict, entry by entry."""
    both = [name for name in case if isinstance(case[name], Mapping) and isinstance(shared.get(name), Mapping)]
    return {**shared, **case} | {name: merged(shared[name], case[name]) for name in both}


def solve_case(problem: Problem, case: Case) -> Result:
    """Solve one case. An exception gives a failed result, at the last iterate if there was one."""
    own = object.__new__(type(problem))  # with its own `last_result`, as threads share the problem
    vars(own).update(vars(problem), last_result=None)
    try:
        return own.solve(**case)
    except Exception as error:
        return failed(problem, case, error, own.last_result)


def failed(problem: Problem, case: Case, error: BaseException, last: Result | None = None) -> Result:
    """The result of a case that raised `error`."""
    solution = _nowhere(problem, case, error) if last is None else last._solution
    message = f"The case raised {type(error).__name__}: {error}"
    return Result(
        replace(solution, outcome=replace(solution.outcome, status=Status.FAILED, message=message, raw=error))
    )


def _nowhere(problem: Problem, case: Case, error: BaseException) -> Solution:
    """A solution that is NaN throughout."""
    description, rows, params = problem._description, problem._rows, problem._read_params()
    limits = description.lb, description.ub, rows.cl, rows.cu
    task = Task(problem._evaluator, np.full(problem.n, math.nan), *limits)
    outcome = Monitor(task, str(case.get("solver") or "ipopt")).interrupted(error)
    layouts = description.variables.layout, rows.layout
    return Solution(outcome, *limits, params, *layouts, description.maximize, description)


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
