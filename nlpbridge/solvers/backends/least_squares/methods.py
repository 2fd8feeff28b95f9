"""SciPy's least-squares methods: the problems that they can take, their options, and their reports."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy import sparse

from nlpbridge.nlp import Bounds
from nlpbridge.solvers.task.residuals import Residuals
from nlpbridge.solvers.task.settings import NEVER_REACHED, scipy_options
from nlpbridge.solvers.task.types import Task, Tolerances, Units

METHODS = ("trf", "dogbox", "lm")
TOLERANCES = ("ftol", "xtol", "gtol")
OPTIONS = (*TOLERANCES, "x_scale", "max_nfev", "tr_solver", "tr_options", "verbose")
OPTIONS_WITH_UNITS = frozenset({"gtol", "x_scale"})

# The cost's change goes as the square of the estimates' error, so SciPy's 1e-8 would leave four digits.
TOLERANCE = 1e-15
MOST_EVALUATIONS = 5000
LARGEST_DENSE_JACOBIAN = 10**8
QUICK_SVD = 10**9  # multiplications
FEW_VARIABLES, SPARSE = 30, 0.1
LSMR_TOLERANCE = 1e-12  # with SciPy's 1e-6, a bundle adjustment that takes four steps is not done in two thousand
TRIAL_TOLERANCE, TRIAL_ITERATIONS = 1e-8, 1000


def why_unfit(method: str, task: Task) -> str | None:
    """Why the method cannot take the task, as the rest of a sentence that begins with its name."""
    residuals, n = task.residuals, task.evaluator.n
    if residuals is None:
        return "needs residuals, which only a LeastSquares problem has"
    if method != "lm":
        return None
    if residuals.loss.name != "linear":
        return "takes only the linear loss"
    if residuals.count < n:
        return "needs as many residuals as variables"
    if residuals.count * n > LARGEST_DENSE_JACOBIAN:
        return f"keeps a dense Jacobian, which would take {8e-9 * residuals.count * n:.1f} GB"
    return None


def defeats_lsmr(task: Task) -> bool:
    """Whether the steps would be LSMR's, on a Jacobian too ill-conditioned for it, as that of a fine mesh is."""
    residuals, x = _residuals(task), task.bounds.clip(task.x0)
    if _suits_an_svd(task):
        return False
    from scipy.sparse.linalg import lsmr, norm

    jacobian, values = residuals.matrix(residuals.jacobian(x)), residuals.values(x)
    if not (np.isfinite(jacobian.data).all() and np.isfinite(values).all()):
        return False
    lengths = np.where(task.bounds.lb < task.bounds.ub, norm(jacobian, axis=0), 0.0)
    jacobian = jacobian @ sparse.diags_array(1 / np.where(lengths > 0, lengths, np.inf))
    iterations = lsmr(jacobian, values, atol=TRIAL_TOLERANCE, btol=TRIAL_TOLERANCE, maxiter=TRIAL_ITERATIONS)[2]
    return bool(iterations == TRIAL_ITERATIONS)


def wastes_an_svd(task: Task) -> bool:
    """Whether each step would decompose a Jacobian that is mostly zeros, as that of a trajectory's states is."""
    residuals, n = _residuals(task), task.evaluator.n
    return n > FEW_VARIABLES and residuals.structure()[0].size <= SPARSE * residuals.count * n and _suits_an_svd(task)


def options_for(method: str, task: Task) -> dict[str, Any]:
    """Our defaults under the user's options. Raises SolverError, naming the option, for a wrong one."""
    settings = task.settings
    tolerance = TOLERANCE if settings.tol is None else max(float(settings.tol), TOLERANCE)
    options: dict[str, Any] = {
        "ftol": tolerance,
        "xtol": tolerance,
        "gtol": tolerance if method == "lm" else None,  # only that of "lm" is free of units
        "x_scale": "jac",
        "max_nfev": MOST_EVALUATIONS if settings.max_iter is None else NEVER_REACHED,  # we count iterations ourselves
        "tr_solver": "exact" if method == "lm" or _suits_an_svd(task) else "lsmr",
    }
    given = scipy_options(method, settings.options, OPTIONS, TOLERANCES, ["max_nfev"])
    options |= {name: value for name, value in given.items() if value is not None or name in TOLERANCES}
    if np.shape(options["x_scale"]) == task.x0.shape:  # SciPy sees only the free variables
        options["x_scale"] = np.asarray(options["x_scale"])[task.bounds.lb < task.bounds.ub]
    if options["tr_solver"] == "lsmr":
        options.setdefault("tr_options", {"atol": LSMR_TOLERANCE, "btol": LSMR_TOLERANCE})
    return options


def _residuals(task: Task) -> Residuals:
    assert task.residuals is not None
    return task.residuals


def _suits_an_svd(task: Task) -> bool:
    """Whether to take exact steps on a dense Jacobian. They need far fewer iterations than LSMR's."""
    residuals, n = _residuals(task), int(np.count_nonzero(task.bounds.lb < task.bounds.ub))
    m, entries = residuals.count, residuals.structure()[0].size
    is_narrow = n <= FEW_VARIABLES and m * n <= max(LARGEST_DENSE_JACOBIAN, 2 * entries)
    return is_narrow or (m + n) * n * n <= QUICK_SVD


def tolerances_for(options: dict[str, Any]) -> Tolerances:
    """The verdict's tolerances, widened to what the method was asked to reach."""
    ftol, xtol, gtol = (max(float(options[name] or 0.0), 0.0) for name in TOLERANCES)
    return Tolerances().at_least(optimality=10 * max(float(np.sqrt(ftol)), gtol), step=10 * xtol)


def restore_report(report: Any, units: Units, bounds: Bounds) -> Any:
    """The report of a scaled problem with these bounds, in the user's units. It covers the free variables."""
    if "cost" in report:
        x, root = units.variables[bounds.lb < bounds.ub], math.sqrt(units.objective)
        per_variable = sparse.diags_array(root / x)
        report.update(x=report.x * x, cost=report.cost * units.objective, fun=report.fun * root)
        report.update(jac=report.jac @ per_variable, grad=report.grad * units.objective / x)
        report.optimality = float(np.abs(report.grad[report.active_mask == 0]).max(initial=0.0))
    return report
