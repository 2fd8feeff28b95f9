"""What `Problem.check` returns."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nlpbridge.diagnostics.formatting import wrapped
from nlpbridge.errors import counted

MOST_PLACES = 8


@dataclass(frozen=True, slots=True)
class Finding:
    """One thing that is wrong with a problem, or likely to trouble a solver.

    Attributes:
        kind: "non-finite", "derivative", "unused", "constant", "duplicate", "overdetermined", "scaling"
            or "non-smooth".
        severity: "error" where a solve is bound to fail or mislead, otherwise "warning".
        message: What was found, in the problem's own names.
        advice: What to do about it.
    """

    kind: str
    severity: Literal["error", "warning"]
    message: str
    advice: str

    def __str__(self) -> str:
        return f"{self.message} {self.advice}"


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """The findings of a check, errors first. `lifted` names the kinks that are solved exactly, with their lines."""

    findings: list[Finding]
    lifted: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing at all was found."""
        return not self.findings

    def __repr__(self) -> str:
        lines = [f"Check found {counted(len(self.findings), 'thing')} to look at."]
        if self.ok:
            lines = [
                "Check passed: values are finite, derivatives match finite differences, and the structure is sound."
            ]
        for finding in self.findings:
            lines += ["", wrapped(finding.message, f"{finding.severity} ({finding.kind}): ", "    ")]
            lines.append(wrapped(finding.advice, "    Fix: ", "    "))
        return "\n".join(lines + ["", *lifted_lines(self.lifted)] if self.lifted else lines)


def lifted_lines(places: list[str]) -> list[str]:
    more = [f"  and {len(places) - MOST_PLACES:,} more"] * (len(places) > MOST_PLACES)
    return ["These kinks are lifted, and so solved exactly:", *(f"  {place}" for place in places[:MOST_PLACES]), *more]
