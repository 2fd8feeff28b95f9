"""What further attempts need to know of IPOPT: other settings to try, and what in its options and report has units."""

from __future__ import annotations

from typing import Any

from nlpbridge.nlp import Bounds
from nlpbridge.solvers.backends.ipopt.linear_solver import OURS
from nlpbridge.solvers.task.types import Claim, Task, Units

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


def remedy(task: Task, claim: Claim) -> tuple[str, dict[str, Any]] | None:
    """A note and options for another attempt, nearer to plain IPOPT, after its steps have broken down.

    Bounds that leave no interior need relaxing, but only a quadratic problem is sure to have values beyond them.
    """
    if claim.raw["linear_solver"] != OURS or claim.raw["status"] not in NUMERICAL_FAILURES:
        return None
    relaxed = {"bound_relax_factor": 1e-10} if claim.used_hessian and task.evaluator.is_quadratic() else {}
    return "with MUMPS, since the steps broke down on our factorisation", {"linear_solver": "mumps"} | relaxed


def restore_report(report: dict[str, Any], units: Units, bounds: Bounds) -> dict[str, Any]:
    per_variable = units.objective / units.variables
    factors = {
        "x": units.variables,
        "mult_g": units.objective / units.rows,
        "mult_x_L": per_variable,
        "mult_x_U": per_variable,
    }
    return report | {name: report[name] * factor for name, factor in factors.items()}
