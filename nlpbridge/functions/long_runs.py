"""Telling a long function from one that never ends, without recording either for long.

Recording takes over ten times as long as running, so a suspect function is first run to its end, or to a limit.
"""

from __future__ import annotations

import ast
import linecache
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from nlpbridge.functions.function_mode import MAX_OPERATIONS, FunctionMode
from nlpbridge.functions.needs import Needs
from nlpbridge.pytorch import faults

OPERATIONS_BETWEEN_LOOKS = 10_000
# A `for` loop nearly always ends. A `while` loop may not, so it is given up sooner.
MAX_OPERATIONS_IN_WHILE = MAX_OPERATIONS // 2


def is_in_a_while_loop() -> bool:
    """Whether the user's running function is inside a `while` loop. Without its source, the answer is yes."""
    for frame in faults.user_frames():
        loops = _while_loops("".join(linecache.getlines(frame.f_code.co_filename)))
        if loops is None or any(frame.f_lineno in lines for lines in loops):
            return True
    return False


@lru_cache(maxsize=16)
def _while_loops(source: str) -> list[range] | None:
    try:
        loops = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.While)]
    except SyntaxError:
        return None
    return [range(loop.lineno, (loop.end_lineno or loop.lineno) + 1) for loop in loops] if source else None


class CountingMode(FunctionMode):
    """Runs a function only to see it end. If it has needed nothing of the mode so far, the calls are just counted."""

    def __init__(self, needs: Needs) -> None:
        super().__init__(needs)
        self.most_operations = MAX_OPERATIONS_IN_WHILE
        self._only_counts = not needs.function_mode

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if kwargs or not self._only_counts or self.operations >= self.most_operations:
            return super().__torch_function__(func, types, args, kwargs)
        self.operations += 1
        return func(*args)

    def reached_limit(self) -> None:
        if self.most_operations >= MAX_OPERATIONS or is_in_a_while_loop():
            super().reached_limit()
        self.most_operations += OPERATIONS_BETWEEN_LOOKS
