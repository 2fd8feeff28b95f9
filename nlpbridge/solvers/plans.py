"""What an attempt is to do, and what came of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from nlpbridge.nlp import Indices
from nlpbridge.solvers.table import Solver
from nlpbridge.solvers.types import Claim, Task, Units
from nlpbridge.solvers.verdict import Verdict

NEARLY_FEASIBLE = 1e-3


@dataclass(frozen=True, slots=True)
class Plan:
    solver: Solver
    note: str
    task: Task
    units: Units | None
    options: Mapping[str, Any] = field(default_factory=dict)  # besides the user's
    dropped: Indices | None = None  # the rows that the solver does not see
    only_feasibility: bool = False  # whether the violation is minimised in the solver's place


@dataclass(frozen=True, slots=True)
class Tried:
    plan: Plan
    claim: Claim
    verdict: Verdict
    nit: int

    @property
    def is_nearly_feasible(self) -> bool:
        return self.verdict.conditions.measures.is_feasible(NEARLY_FEASIBLE)
