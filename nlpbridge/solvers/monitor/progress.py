"""Live progress: a table on Python's own standard output, which terminals and notebooks both show."""

from __future__ import annotations

from nlpbridge.solvers.task.types import Outcome, Task

ROWS_ALWAYS_SHOWN = 50
SECONDS_BETWEEN_LATER_ROWS = 0.25


class Progress:
    """Prints a row per iteration, thinning them out in a long run of quick iterations."""

    def __init__(self, task: Task, solver: str) -> None:
        self._shown_at = 0.0
        self._held_back = ""
        print(f"{solver}: {task.evaluator.n} variables, {task.evaluator.m} constraints")
        print(f"{'iteration':>9}  {'objective':>15}  {'violation':>9}  {'seconds':>8}", flush=True)

    def show(self, iteration: int, fun: float, violation: float, seconds: float) -> None:
        """Report one iteration."""
        row = f"{iteration:>9}  {fun:>15.8e}  {violation:>9.2e}  {seconds:>8.2f}"
        if iteration < ROWS_ALWAYS_SHOWN or seconds - self._shown_at >= SECONDS_BETWEEN_LATER_ROWS:
            print(row, flush=True)
            self._shown_at, self._held_back = seconds, ""
        else:
            self._held_back = row

    def announce(self, solver: str, note: str) -> None:
        """Report that another attempt begins."""
        print(*filter(None, [self._held_back]), f"{solver} again, {note}", sep="\n", flush=True)
        self._held_back = ""

    def finish(self, outcome: Outcome) -> None:
        """Report the last iteration, if it was held back, and the verdict."""
        if self._held_back:
            print(self._held_back)
        print(f"{outcome.status.name} after {outcome.nit} iterations. {outcome.message}", flush=True)
