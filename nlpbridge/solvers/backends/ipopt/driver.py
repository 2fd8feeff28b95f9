"""One solve by IPOPT."""

from __future__ import annotations

import ctypes
import logging
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from nlpbridge.errors import SolverError, warn
from nlpbridge.nlp import Bounds, Vector
from nlpbridge.solvers.backends.ipopt import c_route
from nlpbridge.solvers.backends.ipopt import library as ipopt_library
from nlpbridge.solvers.backends.ipopt.defaults import default_options
from nlpbridge.solvers.backends.ipopt.factorisations import LargeFronts
from nlpbridge.solvers.backends.ipopt.linear_solver import FOR_OURS, OURS, wants_ours
from nlpbridge.solvers.backends.ipopt.options import checked_options, default_linear_solver, has_option
from nlpbridge.solvers.backends.ipopt.request import Request, Value
from nlpbridge.solvers.monitor.callbacks import Callbacks
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.task.settings import has_exact_hessian
from nlpbridge.solvers.task.types import Claim, Status, Task, Tolerances

logger = logging.getLogger(__name__)

INVALID_OPTION, INVALID_NUMBER = -12, -13
RELAXATION = 1e-10  # IPOPT's own 1e-8 leaves violations that a point without a certificate cannot always be rid of
TOLERANCE_OPTIONS = (
    "tol",
    "acceptable_tol",
    "mu_target",
    "dual_inf_tol",
    "compl_inf_tol",
    "constr_viol_tol",
    "acceptable_constr_viol_tol",
    "bound_relax_factor",
)
ENDINGS = {
    0: (Status.SOLVED, "A locally optimal point was found."),
    1: (Status.ACCEPTABLE, "A point was found that meets IPOPT's looser, acceptable tolerances."),
    2: (Status.INFEASIBLE, "IPOPT converged to a locally infeasible point; the constraints may conflict."),
    3: (Status.FAILED, "The steps became too small to make progress."),
    4: (Status.DIVERGED, "The iterates grew without limit; the problem may be unbounded."),
    5: (Status.STOPPED, "The solve was stopped."),
    6: (Status.SOLVED, "A point was found that satisfies the square system of equations."),
    -1: (Status.ITERATION_LIMIT, "The iteration limit was reached."),
    -2: (Status.FAILED, "IPOPT's restoration phase could not reduce the constraint violation."),
    -3: (Status.FAILED, "IPOPT could not compute a step."),
    -4: (Status.TIME_LIMIT, "The limit on processor time was reached."),
    -5: (Status.TIME_LIMIT, "The time limit was reached."),
    -10: (Status.FAILED, "There are more equality constraints than free variables; remove the redundant ones."),
    -11: (Status.FAILED, "IPOPT found the problem's bounds or limits inconsistent."),
    -13: (Status.EVALUATION_ERROR, "IPOPT met a number that is not finite."),
    -102: (Status.FAILED, "IPOPT ran out of memory."),
}


def solve_with_ipopt(monitor: Monitor) -> Claim:
    """Run IPOPT on the monitor's task. An exception from any callback is raised once IPOPT has ended."""
    task = monitor.task
    chosen = checked_options(task.settings.options or {})
    if float(chosen.get("obj_scaling_factor", 1.0)) <= 0:
        raise SolverError("obj_scaling_factor must be positive. To maximise, make the Problem with maximize=True.")
    if str(chosen.get("nlp_scaling_method")).lower() == "user-scaling":
        chosen["nlp_scaling_method"] = "none"  # the task is already in the scales that the user gave
    exact_hessian = _uses_exact_hessian(task, chosen)
    options = default_options(task, exact_hessian) | chosen
    tolerances = _tolerances(*map(options.get, TOLERANCE_OPTIONS))
    keep_inside = options["bound_relax_factor"] == 0
    library = ipopt_library.load()
    if library is None:
        warn("IPOPT's C interface cannot be reached here, so derivatives go through cyipopt.Problem, which is slower.")
    bounds = task.bounds if "bound_relax_factor" in chosen else _with_relaxed_inequalities(task, options)
    callbacks = Callbacks(monitor, exact_hessian, keep_inside)
    monitor.begin("solver")

    code, linear_solver = None, OURS
    if wants_ours(chosen, library):
        ours = FOR_OURS | options | {"linear_solver": FOR_OURS["linear_solver"]}
        request = Request(bounds, ours, *_start(task), ours=True, is_forced="linear_solver" in chosen)
        code = _run(library, request, callbacks)
        if isinstance(monitor.error, LargeFronts):
            logger.debug("IPOPT uses its own linear solver: the matrix has large dense fronts")
            code = monitor.error = None
    if code is None:
        request = Request(bounds, _avoiding_spral(chosen) | options, *_start(task))
        code = _run(library, request, callbacks)
        linear_solver = str(request.options.get("linear_solver") or default_linear_solver())

    x = task.bounds.clip(request.x) if keep_inside else request.x
    status, message = ENDINGS.get(code, (Status.FAILED, f"IPOPT failed with its status {code}."))
    if halt := monitor.take_halt():
        x, (status, message) = monitor.x, halt
    elif code == INVALID_OPTION:
        raise SolverError(
            f"IPOPT cannot run with the options {chosen}; a linear solver that they name may not be installed. "
            "Add print_level=5 to see IPOPT's own explanation."
        )
    elif code == INVALID_NUMBER and callbacks.not_finite:
        x, message = callbacks.x, monitor.not_finite(callbacks.not_finite)
    raw = {
        "status": code,
        "x": request.x,
        "mult_g": request.multipliers,
        "mult_x_L": request.lower_multipliers,
        "mult_x_U": request.upper_multipliers,
        "options": dict(options),
        "linear_solver": linear_solver,
    }
    bound_multipliers = request.upper_multipliers - request.lower_multipliers
    return Claim(x, status, message, raw, tolerances, request.multipliers.copy(), bound_multipliers, exact_hessian)


def _avoiding_spral(chosen: dict[str, Value]) -> dict[str, Value]:
    """A build with both prefers SPRAL, as CasADi's did up to 3.7, but MUMPS is seven times as fast on a power grid."""
    is_asked_for = any(name.startswith("spral_") for name in chosen)
    avoids = default_linear_solver() == "spral" and not is_asked_for and has_option("linear_solver", "mumps")
    return {"linear_solver": "mumps"} if avoids else {}


def _run(library: ctypes.PyDLL | None, request: Request, callbacks: Callbacks) -> int:
    # A Hessian with k entries in each of n columns has fronts of about k × k, on which MUMPS can use threads.
    front = 0.0 if request.ours else 2 * callbacks.hessian_structure[0].size / request.x.size
    if library is None:
        from nlpbridge.solvers.backends.ipopt import cyipopt_route

        run = partial(cyipopt_route.run, request, callbacks)
    else:
        run = partial(c_route.run, library, request, callbacks)
    return callbacks.monitor.threads.limiting("ipopt", front**2, partial(callbacks.monitor.catching_signals, run))


def _uses_exact_hessian(task: Task, chosen: dict[str, Value]) -> bool:
    hessian = str(chosen.get("hessian_approximation", task.settings.hessian)).lower()
    return has_exact_hessian(task.evaluator, hessian, "IPOPT's limited-memory approximation")


@lru_cache(maxsize=16)
def _tolerances(*values: Value | None) -> Tolerances:
    given = {name: float(value or 0.0) for name, value in zip(TOLERANCE_OPTIONS, values, strict=True)}
    tol = max(given["tol"], given["acceptable_tol"], given["mu_target"])
    violation = max(given["constr_viol_tol"], given["acceptable_constr_viol_tol"])
    return Tolerances().at_least(
        feasibility=max(violation, min(tol, 1e-4), 10 * given["bound_relax_factor"]),
        optimality=max(10 * tol, given["dual_inf_tol"], given["compl_inf_tol"]),
    )


def _start(task: Task) -> tuple[Vector, Vector, Vector, Vector]:
    """Fresh vectors: x, the rows' multipliers, and those of the lower and of the upper bounds."""
    x = task.bounds.clip(task.x0)  # IPOPT scales by the derivatives at the start as given, even outside the bounds
    multipliers = np.zeros(task.bounds.cl.size) if task.multipliers is None else np.array(task.multipliers, np.float64)
    if task.bound_multipliers is None:
        return x, multipliers, np.zeros(x.size), np.zeros(x.size)
    return x, multipliers, np.maximum(-task.bound_multipliers, 0.0), np.maximum(task.bound_multipliers, 0.0)


def _with_relaxed_inequalities(task: Task, options: dict[str, Value]) -> Bounds:
    """What IPOPT's `bound_relax_factor` would do. It is off for the bounds' sake, but rows with no interior need it."""
    bounds, most = task.bounds, float(options.get("constr_viol_tol", 1e-4))
    is_inequality = bounds.cl < bounds.cu
    if not is_inequality.any():
        return bounds
    below, above = np.clip(RELAXATION * np.abs([bounds.cl, bounds.cu]), min(RELAXATION, most), most) * is_inequality
    return replace(bounds, cl=bounds.cl - below, cu=bounds.cu + above)
