"""The evaluator as SciPy gets it: timed, and with the user's exceptions kept apart from SciPy's own."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from nlpbridge.nlp import Evaluator
from nlpbridge.solvers.types import Timing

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


class Watched:
    """An evaluator whose every evaluation is booked in `timings`, and raises nothing but Escape."""

    def __init__(self, evaluator: Evaluator, timings: dict[str, Timing]) -> None:
        self._evaluator = evaluator
        for name, part in TIMED_AS.items():
            setattr(self, name, _watch(getattr(evaluator, name), timings[part]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


def _watch(function: Callable[..., Any], timing: Timing) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = perf_counter()
        try:
            result = function(*arguments)
        except Exception as error:
            raise Escape(error) from None
        timing.seconds += perf_counter() - started
        timing.calls += 1
        return result

    return call
