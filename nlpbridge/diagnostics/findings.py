"""What `Problem.check` returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from nlpbridge.diagnostics.formatting import wrapped
from nlpbridge.errors import counted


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
    """The findings of a check, errors first."""

    findings: list[Finding]

    @property
    def ok(self) -> bool:
        """Whether nothing at all was found."""
        return not self.findings

    def __repr__(self) -> str:
        if self.ok:
            return "Check passed: values are finite, derivatives match finite differences, and the structure is sound."
        lines = [f"Check found {counted(len(self.findings), 'thing')} to look at."]
        for finding in self.findings:
            lines += ["", wrapped(finding.message, f"{finding.severity} ({finding.kind}): ", "    ")]
            lines.append(wrapped(finding.advice, "    Fix: ", "    "))
        return "\n".join(lines)
