"""The evaluator as SciPy gets it: timed, and with the user's exceptions kept apart from SciPy's own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from nlpbridge.nlp import Bounds, Vector
from nlpbridge.solvers.monitor import Monitor
from nlpbridge.solvers.types import Claim

TIMED_AS = {
    "objective": "objective",
    "gradient": "gradient",
    "constraints": "constraints",
    "jacobian": "jacobian",
    "hessian": "hessian",
    "hessian_vector": "hessian",
}


class Escape(BaseException):
    """Carries the user's exception out through SciPy, which would swallow some kinds."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def past_scipy(solve: Callable[[], Claim], let_go: Callable[[], None]) -> Claim:
    """Solve, and raise the user's own exception in place of an Escape.

    `let_go` drops the evaluator: SciPy's objects form cycles, which would keep it alive until a garbage collection.
    """
    try:
        return solve()
    except Escape as escape:
        error = escape.error
    finally:
        let_go()
    raise error  # outside the handler, so that Escape does not become its context


class TimedEvaluator:
    """The task's evaluator, with each evaluation run by the monitor and raising nothing but Escape."""

    def __init__(self, monitor: Monitor, keep_feasible: bool = False) -> None:
        self._evaluator = monitor.task.evaluator
        for name, part in TIMED_AS.items():
            function = getattr(self._evaluator, name)
            if keep_feasible:
                function = partial(_inside, monitor.task.bounds, function)
            setattr(self, name, partial(run_users_code, monitor, part, function))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


def _inside(bounds: Bounds, function: Callable[..., Any], x: Vector, *arguments: Any) -> Any:
    return function(bounds.clip(x), *arguments)


def run_users_code(monitor: Monitor, part: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return monitor.call(part, function, *arguments)
    except Exception as error:
        raise Escape(error) from None
