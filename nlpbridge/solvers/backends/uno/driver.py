"""One solve by Uno."""

from __future__ import annotations

import signal
from functools import partial
from typing import Any

import numpy as np
import unopy

from nlpbridge.errors import SolverError
from nlpbridge.nlp import Vector
from nlpbridge.process import holding
from nlpbridge.solvers.backends.uno.callbacks import NoValue, UnoCallbacks
from nlpbridge.solvers.backends.uno.interrupts import USUAL_HANDLER
from nlpbridge.solvers.backends.uno.options import Value, checked_options, default_options
from nlpbridge.solvers.backends.uno.silence import silence_fortran
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.settings import has_exact_hessian
from nlpbridge.solvers.task.types import Claim, Status, Task, Tolerances

DERIVATIVES = ("gradient", "jacobian")
# By the name of Uno's optimization status or, where that is SUCCESS, of its solution status.
ENDINGS = {
    "FEASIBLE_KKT_POINT": (Status.SOLVED, "A locally optimal point was found."),
    "FEASIBLE_FJ_POINT": (Status.FAILED, "Uno converged to a feasible point where the constraints are degenerate."),
    "FEASIBLE_SMALL_STEP": (Status.FAILED, "The steps became too small to make progress."),
    "INFEASIBLE_SMALL_STEP": (Status.FAILED, "The steps became too small to reduce the constraint violation."),
    "INFEASIBLE_STATIONARY_POINT": (
        Status.INFEASIBLE,
        "Uno converged to a locally infeasible point; the constraints may conflict.",
    ),
    "DIVERGING_ITERATE": (Status.DIVERGED, "The iterates grew without limit; the problem may be unbounded."),
    "UNBOUNDED_OBJECTIVE": (Status.DIVERGED, "The objective fell without limit; the problem may be unbounded."),
    "ITERATION_LIMIT": (Status.ITERATION_LIMIT, "The iteration limit was reached."),
    "TIME_LIMIT": (Status.TIME_LIMIT, "The time limit was reached."),
    "USER_INTERRUPTION": (Status.STOPPED, "The solve was interrupted."),
    "EVALUATION_ERROR": (Status.FAILED, "Uno could not start."),
    "ALGORITHMIC_ERROR": (Status.FAILED, "Uno could not compute a step."),
}


def solve_with_uno(preset: str, monitor: Monitor) -> Claim:
    """Run one of Uno's presets on the monitor's task. An exception from any callback is raised once Uno has ended."""
    task = monitor.task
    chosen = checked_options(task.settings.options or {})
    hessian = task.settings.hessian
    if "hessian_model" in chosen:
        hessian = "exact" if chosen["hessian_model"] == "exact" else "limited-memory"
    exact_hessian = has_exact_hessian(task.evaluator, hessian, "Uno's limited-memory approximation")
    options = default_options(task, preset, exact_hessian) | chosen
    callbacks = UnoCallbacks(monitor, exact_hessian, keep_inside=not chosen.get("bound_relaxation_factor"))
    monitor.begin("solver")

    front = 2 * callbacks.hessian_structure[0].size / task.x0.size  # as for IPOPT: MUMPS can share out a large one
    run = partial(holding, [USUAL_HANDLER], _run, task, options, callbacks, exact_hessian)
    found = monitor.threads.limiting("uno", front**2, partial(monitor.catching_signals, run))

    raw: dict[str, Any] = _report(found) | {"options": options}
    x, status, message = _ending(raw, callbacks)
    multipliers = bound_multipliers = None
    if found is not None and status not in (Status.EVALUATION_ERROR, Status.FAILED):
        multipliers = raw["constraint_dual_solution"].copy()
        bound_multipliers = raw["lower_bound_dual_solution"] + raw["upper_bound_dual_solution"]
    return Claim(x, status, message, raw, _tolerances(options), multipliers, bound_multipliers, exact_hessian)


def _ending(raw: dict[str, Any], callbacks: UnoCallbacks) -> tuple[Vector, Status, str]:
    monitor = callbacks.monitor
    if halt := monitor.take_halt():
        return monitor.x, *halt
    ending = raw.get("optimization_status", "EVALUATION_ERROR")
    # Uno backs off from a derivative that is not finite, and calls a fault in its own set-up an evaluation error.
    is_stuck = ending == "ALGORITHMIC_ERROR" and callbacks.not_finite in DERIVATIVES
    if is_stuck or (ending == "EVALUATION_ERROR" and callbacks.not_finite):
        x = monitor.x if monitor.recorded else callbacks.x
        return x, Status.EVALUATION_ERROR, monitor.not_finite(callbacks.not_finite)
    if ending in ("ALGORITHMIC_ERROR", "EVALUATION_ERROR") and not raw["number_subproblems_solved"]:
        _blame_options(monitor.task, 'the option logger="INFO" shows why')
    if ending == "USER_INTERRUPTION":  # it came before the first callback
        signal.raise_signal(signal.SIGINT)
    ending = raw["solution_status"] if ending == "SUCCESS" else ending
    return monitor.x, *ENDINGS.get(ending, (Status.FAILED, f"Uno ended with its status {ending}."))


def _run(task: Task, options: dict[str, Value], callbacks: UnoCallbacks, exact_hessian: bool) -> Any:
    """Uno's result; None if it could not start."""
    start = task.x0
    callbacks.accept(start)
    if callbacks.monitor.error is not None:
        return None
    silence_fortran()
    model, solver = _model(task, start, callbacks, exact_hessian), unopy.UnoSolver()
    solver.set_notify_acceptable_iterate_callback(callbacks.accept)
    solver.set_termination_callback(callbacks.should_stop)
    try:
        solver.set_preset(str(options["preset"]))  # first, since it sets other options
        for name, value in options.items():
            solver.set_option(name, value)
        return solver.optimize(model)
    except (RuntimeError, LookupError, ValueError, NoValue) as error:  # as C++'s exceptions arrive
        if callbacks.monitor.error is None and callbacks.monitor.recorded == 1:
            _blame_options(task, str(error))
        callbacks.monitor.error = callbacks.monitor.error or Halt(Status.FAILED, f"Uno broke down: {error}")
        return None


def _blame_options(task: Task, reason: str) -> None:
    """Uno finds a wrong word in an option only as it sets up."""
    if words := {name: value for name, value in (task.settings.options or {}).items() if isinstance(value, str)}:
        raise SolverError(f"Uno cannot run with the options {words}: {reason}.")


def _model(task: Task, start: Vector, callbacks: UnoCallbacks, exact_hessian: bool) -> Any:
    bounds, m = task.bounds.with_infinities(), task.evaluator.m
    lb, ub, cl, cu = (limits.tolist() for limits in (bounds.lb, bounds.ub, bounds.cl, bounds.cu))
    model = unopy.Model(unopy.PROBLEM_NONLINEAR, start.size, lb, ub, unopy.ZERO_BASED_INDEXING)
    model.set_lagrangian_sign_convention(unopy.MULTIPLIER_POSITIVE)
    model.set_objective(unopy.MINIMIZE, callbacks.objective, callbacks.gradient)
    model.set_initial_primal_iterate(start.tolist())
    if m:
        rows, columns = (indices.tolist() for indices in callbacks.jacobian_structure)
        model.set_constraints(m, callbacks.constraints, cl, cu, len(rows), rows, columns, callbacks.jacobian)
        if task.multipliers is not None:
            model.set_initial_dual_iterate(task.multipliers.tolist())
    if exact_hessian:
        rows, columns = (indices.tolist() for indices in callbacks.hessian_structure)
        model.set_lagrangian_hessian(len(rows), unopy.LOWER_TRIANGLE, rows, columns, callbacks.hessian)
    return model


def _report(found: Any) -> dict[str, Any]:
    """Uno's result as plain values, which can be pickled and outlive it."""
    fields = {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}
    return {
        name: value.copy() if isinstance(value, np.ndarray) else getattr(value, "name", value)
        for name, value in fields.items()
    }


def _tolerances(options: dict[str, Value]) -> Tolerances:
    primal, dual = float(options["primal_tolerance"]), float(options["dual_tolerance"])
    return Tolerances().at_least(feasibility=10 * primal, optimality=10 * dual)
