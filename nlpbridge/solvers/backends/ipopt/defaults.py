"""The options that IPOPT gets unless the user says otherwise; docs/defaults-and-limits.md gives the reasons."""

from __future__ import annotations

import functools
import math

import numpy as np

from nlpbridge.nlp import excess
from nlpbridge.solvers.backends.ipopt.options import LARGEST_INTEGER, QUIET, has_option
from nlpbridge.solvers.backends.ipopt.request import Value
from nlpbridge.solvers.optimality.point import probe
from nlpbridge.solvers.task.types import Task

ALWAYS: dict[str, Value] = QUIET | {
    "bound_relax_factor": 0.0,
    "honor_original_bounds": "no",
}
FOR_MUMPS: dict[str, Value] = {"mumps_mem_percent": 20}
PUSHES = ("bound_push", "bound_frac", "slack_bound_push", "slack_bound_frac", "mult_bound_push")
# Up to each error of a warm start: the first barrier, and how far the start is pushed off its limits. With too little
# room, a start that has far to go takes hundreds of short steps along them.
WARM_STARTS = ((1e-2, 1e-6, 1e-9), (10.0, 1e-6, 1e-3), (math.inf, 1e-1, 1e-2))
LIMITED_MEMORY: dict[str, Value] = {
    "hessian_approximation": "limited-memory",
    "limited_memory_initialization": "scalar2",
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


def _for_a_warm_start(task: Task) -> dict[str, Value]:
    """The start's error is its violation, or else its Lagrangian's gradient beside the objective's."""
    assert task.multipliers is not None and task.bound_multipliers is not None
    error = math.inf
    if point := probe(task.evaluator, task.bounds.clip(task.x0)):
        with np.errstate(all="ignore"):
            residual = np.abs(point.lagrangian_gradient(task.multipliers) + task.bound_multipliers).max()
            error = np.fmax(
                excess(point.constraints, task.bounds.cl, task.bounds.cu), residual / np.abs(point.gradient).max()
            )
    _, barrier, push = next((row for row in WARM_STARTS if error <= row[0]), WARM_STARTS[0])
    pushes: dict[str, Value] = {f"warm_start_{name}": push for name in PUSHES}
    return pushes | {"warm_start_init_point": "yes", "mu_init": barrier, "barrier_tol_factor": 1e4}


def default_options(task: Task, exact_hessian: bool) -> dict[str, Value]:
    """The options that follow from the task."""
    options, evaluator = ALWAYS | _for_linear_solver(), task.evaluator
    if task.settings.tol is not None:
        options["tol"] = float(task.settings.tol)
    if task.settings.max_iter is not None:
        options["max_iter"] = min(int(task.settings.max_iter), LARGEST_INTEGER)
    if task.is_warm:
        options |= _for_a_warm_start(task)
    if task.is_warm or _entries(task, exact_hessian) >= LARGE:
        options["min_refinement_steps"] = 0
    if not exact_hessian:
        options |= LIMITED_MEMORY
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
