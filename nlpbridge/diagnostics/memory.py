"""`Problem.memory_report`: which lines of the user's code the memory for derivatives goes to."""

from __future__ import annotations

import linecache
from collections.abc import Mapping

from nlpbridge.diagnostics.formatting import wrapped
from nlpbridge.errors import counted

_SHOWN = 10
_WORTH_ADVICE = 50_000_000
_ADVICE = (
    "A line inside a loop is counted once for each pass. If the loop iterates to convergence, "
    "nlpbridge.fixed_point differentiates it without keeping the passes. Otherwise, nlpbridge.scan keeps only the "
    "states."
)


class MemoryReport:
    """The bytes held for derivatives.

    Attributes:
        lines: `{"file:line": bytes}`, largest first.
        total: Their sum.
    """

    def __init__(self, bytes_by_line: Mapping[str, int]) -> None:
        self.lines = {
            line: int(size) for line, size in sorted(bytes_by_line.items(), key=lambda item: -item[1]) if size
        }
        self.total = sum(self.lines.values())

    def __repr__(self) -> str:
        text = [f"{_size(self.total)} held for derivatives" + (", by source line:" if self.lines else ".")]
        for line, size in list(self.lines.items())[:_SHOWN]:
            text.append(f"{_size(size):>10}{size / self.total:>6.0%}  {line}")
            if source := _source(line):
                text.append(f"{'':20}{source}")
        rest = list(self.lines.values())[_SHOWN:]
        if rest:
            text.append(f"{_size(sum(rest)):>10}{sum(rest) / self.total:>6.0%}  {counted(len(rest), 'other line')}")
        if self.total >= _WORTH_ADVICE:
            text.append(wrapped(_ADVICE))
        return "\n".join(text)


def _source(line: str) -> str:
    path, _, number = line.rpartition(":")
    return linecache.getline(path, int(number)).strip() if number.isdigit() else ""


def _size(count: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor:
            return f"{count / factor:.1f} {unit}"
    return f"{count} B"
