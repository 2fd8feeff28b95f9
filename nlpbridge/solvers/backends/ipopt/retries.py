"""What further attempts need to know of IPOPT: other settings to try, and what in its options and report has units."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from nlpbridge.nlp import Bounds
from nlpbridge.solvers.backends.ipopt.linear_solver import OURS
from nlpbridge.solvers.task.types import Claim, Units

OPTIONS_WITH_UNITS = frozenset(
    [
        "constr_viol_tol",
        "dual_inf_tol",
        "compl_inf_tol",
        "acceptable_constr_viol_tol",
        "acceptable_dual_inf_tol",
        "acceptable_compl_inf_tol",
        "mu_target",
        "obj_scaling_factor",
        "diverging_iterates_tol",
        "option_file_name",
    ]
)
NUMERICAL_FAILURES = (3, -2, -3)  # tiny steps, a failed restoration, no step at all


def remedies(claim: Claim) -> Iterator[tuple[str, dict[str, Any]]]:
    """A note and options for a further attempt. Plain IPOPT has MUMPS, so a default solve must do no worse than that."""
    report = claim.raw or {}
    if report.get("linear_solver") == OURS and report["status"] in NUMERICAL_FAILURES:
        yield "with MUMPS, since the steps broke down on our factorisation", {"linear_solver": "mumps"}


def restore_report(report: dict[str, Any], units: Units, bounds: Bounds) -> dict[str, Any]:
    per_variable = units.objective / units.variables
    factors = {
        "x": units.variables,
        "mult_g": units.objective / units.rows,
        "mult_x_L": per_variable,
        "mult_x_U": per_variable,
    }
    return report | {name: report[name] * factor for name, factor in factors.items()}
