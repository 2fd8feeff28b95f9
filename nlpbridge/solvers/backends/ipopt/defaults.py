"""The options that IPOPT gets unless the user says otherwise; docs/solvers.md gives the reasons."""

from __future__ import annotations

import functools

import numpy as np

from nlpbridge.solvers.backends.ipopt.options import LARGEST_INTEGER, QUIET, has_option
from nlpbridge.solvers.backends.ipopt.request import Value
from nlpbridge.solvers.task.types import Task

ALWAYS: dict[str, Value] = QUIET | {
    "bound_relax_factor": 0.0,
    "honor_original_bounds": "no",
}
FOR_MUMPS: dict[str, Value] = {"mumps_mem_percent": 20}
WARM_START: dict[str, Value] = {
    "warm_start_init_point": "yes",
    "warm_start_bound_push": 1e-9,
    "warm_start_bound_frac": 1e-9,
    "warm_start_slack_bound_push": 1e-9,
    "warm_start_slack_bound_frac": 1e-9,
    "warm_start_mult_bound_push": 1e-9,
    "mu_init": 1e-6,
    "barrier_tol_factor": 1e4,
}
LARGE = 1_000  # entries in the Jacobian and the Hessian, from which on a forced refinement of each step costs time


@functools.cache
def _for_linear_solver() -> dict[str, Value]:
    """An IPOPT built without MUMPS refuses its options."""
    return {name: value for name, value in FOR_MUMPS.items() if has_option(name, value)}


def _entries(task: Task, exact_hessian: bool) -> int:
    evaluator = task.evaluator
    in_hessian = evaluator.hessianstructure()[0].size if exact_hessian else 0
    return in_hessian + (evaluator.jacobianstructure()[0].size if evaluator.m else 0)


def default_options(task: Task, exact_hessian: bool) -> dict[str, Value]:
    """The options that follow from the task."""
    options, evaluator = ALWAYS | _for_linear_solver(), task.evaluator
    is_warm = task.multipliers is not None and task.bound_multipliers is not None
    if task.settings.tol is not None:
        options["tol"] = float(task.settings.tol)
    if task.settings.max_iter is not None:
        options["max_iter"] = min(int(task.settings.max_iter), LARGEST_INTEGER)
    if is_warm:
        options |= WARM_START
    if is_warm or _entries(task, exact_hessian) >= LARGE:
        options["min_refinement_steps"] = 0
    if not exact_hessian:
        options["hessian_approximation"] = "limited-memory"
    elif evaluator.is_quadratic():
        options["hessian_constant"] = "yes"
    if evaluator.m:
        is_curved = ~evaluator.linear_rows()
        curved_equalities = np.count_nonzero(is_curved & (task.bounds.cl == task.bounds.cu))
        if not curved_equalities:
            options["jac_c_constant"] = "yes"
        if curved_equalities == np.count_nonzero(is_curved):
            options["jac_d_constant"] = "yes"
    return options
