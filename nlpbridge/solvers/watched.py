"""An evaluator that keeps its own timings."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any

from nlpbridge.solvers.monitor import Monitor

TIMED_AS = {
    "objective": "objective",
    "gradient": "gradient",
    "constraints": "constraints",
    "jacobian": "jacobian",
    "hessian": "hessian",
    "hessian_vector": "hessian",
}


class Watched:
    """The task's evaluator, with every evaluation booked in the monitor's timings."""

    def __init__(self, monitor: Monitor) -> None:
        self._evaluator = monitor.task.evaluator
        for name, part in TIMED_AS.items():
            setattr(self, name, _timed(getattr(self._evaluator, name), monitor, part))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._evaluator, name)


def _timed(function: Callable[..., Any], monitor: Monitor, part: str) -> Callable[..., Any]:
    timing = monitor.timings[part]

    def call(*arguments: Any) -> Any:
        started = perf_counter()
        result = function(*arguments)
        timing.seconds += perf_counter() - started
        timing.calls += 1
        return result

    return call
