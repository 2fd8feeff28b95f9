"""One run of any solver, and the verdict on it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nlpbridge.errors import HessianUnavailableError
from nlpbridge.nlp import Vector, all_finite, pushed_inside
from nlpbridge.solvers.backends.table import Solver
from nlpbridge.solvers.monitor.monitor import Halt, Monitor
from nlpbridge.solvers.task.transforms import Transform
from nlpbridge.solvers.task.types import Claim, Status, Tolerances
from nlpbridge.solvers.verdict.findings import Verdict
from nlpbridge.solvers.verdict.verdict import Trial

# A Hessian costs at most about one gradient for each variable. So many are affordable, or as many as the solver took.
FEW_VARIABLES = 200
FOR_A_FIT = {"objective": "residuals", "gradient": "residuals' Jacobian"}


def drive(solver: Solver, monitor: Monitor) -> Claim:
    """Run the solver on the monitor's task, from a start that it can take. The user's exceptions are raised here."""
    task = monitor.task
    monitor.begin_run(may_stall=solver.derivatives)
    try:
        if solver.checks_its_start:
            return solver.run(monitor)
        start = task.bounds.clip(task.x0)
        if _not_finite_at(start, solver, monitor):
            start = pushed_inside(start, task.bounds.lb, task.bounds.ub)
            if name := _not_finite_at(start, solver, monitor):
                raise Halt(Status.EVALUATION_ERROR, monitor.not_finite(name))
        if np.array_equal(task.bounds.lb, task.bounds.ub):  # several solvers raise when there is nothing to vary
            rows = task.evaluator.constraints(start)
            monitor.record(start, task.evaluator.objective(start), rows, task.bounds.violation(start, rows))
            raise Halt(Status.SOLVED, "Every variable is fixed by its bounds.")
        claim = monitor.through(Transform(replace(task, x0=start)), solver.run)
    except Halt as halt:
        is_solved = halt.status is Status.SOLVED
        report = solver.empty_report(success=is_solved, status=0 if is_solved else 99, message=halt.message)
        claim = Claim(start, halt.status, halt.message, report, Tolerances())
    monitor.take_halt()
    return claim


def _not_finite_at(x: Vector, solver: Solver, monitor: Monitor) -> str:
    """The first function that the solver needs and that has no finite value at `x`."""
    evaluator = monitor.task.evaluator
    needed = ["objective", "gradient"][: 1 + solver.derivatives]
    needed += ["constraints", "jacobian"][: 1 + solver.derivatives] if evaluator.m else []
    for name in needed:
        if not all_finite(np.asarray(monitor.call(name, getattr(evaluator, name), x))):
            return FOR_A_FIT.get(name, name) if monitor.task.residuals else name
    return ""


def judge(claim: Claim, monitor: Monitor) -> Verdict:
    """The verdict on a claim about the monitor's task, within the time limit."""
    monitor.begin("verdict")
    trial = Trial(monitor.task, claim, lambda: _why_no_hessian(claim, monitor), monitor.check_clock)
    try:
        return trial.judge()
    except Halt as halt:
        return trial.as_claimed(halt.status, f"{halt.message} The point has not been checked.")


def _why_no_hessian(claim: Claim, monitor: Monitor) -> str | None:
    task = monitor.task
    if task.settings.hessian in ("limited-memory", "gauss-newton") or claim.used_hessian is False:
        return "the solve did without the exact Hessian"
    if claim.used_hessian:
        return None
    if task.settings.hessian != "exact" and task.evaluator.n > max(FEW_VARIABLES, monitor.iterations):
        return "the Hessian may cost more than the solve did; hessian='exact' builds it all the same"
    try:
        task.evaluator.hessianstructure()
    except HessianUnavailableError:
        if task.settings.hessian == "exact":
            raise
        return "there is no exact Hessian"
    return None
