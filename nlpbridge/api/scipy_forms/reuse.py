"""Keeping the latest problem compiled, for global optimisers, which minimise one function from start after start.

Nothing here is trusted. Each call brings its own functions, start and limits, and each solve checks that the functions
still run the programs that were compiled.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from nlpbridge.api.problem import Problem
from nlpbridge.api.scipy_forms.inputs import Function, Inputs
from nlpbridge.api.solve import History


@dataclass(eq=False)
class _Kept:
    """A problem whose functions are whichever are in `functions`. Between calls none are, so `owner` can die."""

    owner: Callable[[], object]
    form: object
    functions: list[Function] = field(default_factory=list)
    problem: Problem | None = None


_latest: list[_Kept] = []  # at most one. A call takes it out, so threads and nested calls never share it


@contextmanager
def problem_for(fun: Any, inputs: Inputs) -> Iterator[tuple[Problem, dict[str, Any]]]:
    """A problem with the inputs' functions, and the arguments of `solve` that give it their start and limits."""
    owner = fun.__self__ if inspect.ismethod(fun) else fun
    form = inputs.start.shape, inputs.start.device, len(inputs.constraints)
    try:
        kept = _latest.pop()
    except IndexError:
        kept = None
    is_repeated = kept is not None and kept.owner() is owner and kept.form == form
    if kept is None or not is_repeated:
        kept = _Kept(_reference(owner), form)
    kept.functions[:] = [inputs.objective, *(constraint.fun for constraint in inputs.constraints)]
    try:
        if kept.problem is not None and _can_serve(kept.problem, inputs):
            kept.problem._instance.history = History()  # its advice on rechecking is not for `minimize`
            yield kept.problem, _changes(inputs)
        else:
            kept.problem = _new_problem(kept.functions, inputs)
            yield kept.problem, {}
    finally:
        kept.functions.clear()
        if kept.problem is not None:
            kept.problem._drop_notes()  # they hold the functions too
    if not (is_repeated and _is_plain(inputs)):  # a single call leaves no compiled code behind
        kept.problem = None
    _latest[:] = [kept]


def _reference(owner: object) -> Callable[[], object]:
    try:
        return weakref.ref(owner, lambda _: _latest.clear())
    except TypeError:
        return lambda: None


def _is_plain(inputs: Inputs) -> bool:
    """A problem is checked at points inside its first bounds, and keeps its first scales."""
    return not inputs.keep_feasible and all(getattr(row, "scale", None) is None for row in inputs.constraints)


def _can_serve(problem: Problem, inputs: Inputs) -> bool:
    if not _is_plain(inputs):
        return False
    shapes = problem._model.capture.shapes
    try:
        problem.refresh()
    except Exception:  # at the first call's start, which this call need not allow; a new problem tells
        return False
    return problem._model.capture.shapes == shapes


def _new_problem(functions: list[Function], inputs: Inputs) -> Problem:
    def call(position: int) -> Function:
        return lambda x: functions[position](x)

    constraints = [replace(row, fun=call(k)) for k, row in enumerate(inputs.constraints, start=1)]
    problem = Problem(call(0), inputs.start, lower=inputs.lower, upper=inputs.upper, constraints=constraints)
    problem._definition.freeze_bounds()  # a later call brings its own, and must not depend on this call's arrays
    return problem


def _changes(inputs: Inputs) -> dict[str, Any]:
    limits = [(row.lower, row.upper) if row.equals is None else (row.equals,) * 2 for row in inputs.constraints]
    named = {str(position): pair for position, pair in enumerate(limits)}
    return {"x0": inputs.start, "lower": inputs.lower, "upper": inputs.upper, "limits": named}
