"""When no feasible point is found, or equalities repeat each other: how nearly all can be met, and which can go."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from nlpbridge.irregular import irregular
from nlpbridge.nlp import Indices, Vector
from nlpbridge.solvers.backends.table import SOLVERS, Solver
from nlpbridge.solvers.monitor.monitor import Monitor
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.kkt_system import KktSystem
from nlpbridge.solvers.optimality.point import probe, probe_values, reflected
from nlpbridge.solvers.strategy.driver import drive, judge
from nlpbridge.solvers.task.elastic import Elastic
from nlpbridge.solvers.task.transforms import Transform
from nlpbridge.solvers.task.types import SUCCESSES, Claim, Status, Task, Tolerances

LEAST_VIOLATION = "The constraints cannot all hold near here; this point violates them least."
MOST_RUNS = 3
CLEAR = 1e-4  # of the largest effect: what is left of the violation must be far more than the verdict lets pass


def is_overdetermined(task: Task) -> bool:
    bounds = task.bounds
    free = np.count_nonzero(bounds.lb < bounds.ub)
    return bool(0 < free < bounds.cl.size and free < np.count_nonzero(bounds.cl == bounds.cu))


def dependent_equalities(task: Task, x: Vector, sizes: Vector) -> Indices:
    """Rows whose gradients, beside `x`, are combinations of the other equalities'."""
    bounds, is_equality = task.bounds, task.bounds.cl == task.bounds.cu
    point = probe(task.evaluator, reflected(bounds, x, 1e-3 * sizes * irregular(x.size))) if is_equality.any() else None
    if point is not None:
        here = Conditions(
            point, bounds, np.zeros(is_equality.size), least_terms=np.append(1 / sizes, 0 * point.constraints)
        )
        system = KktSystem(task.evaluator, with_hessian=False)
        with suppress(FloatingPointError):
            system.factorise(here, np.concatenate([bounds.lb < bounds.ub, is_equality]), stiffening=1.0)
            return np.flatnonzero(system.dependent_rows())
    return np.zeros(0, np.intp)


def least_violation(solver: Solver, monitor: Monitor) -> Claim:
    """Minimise the sum of the squared violations. The claim is INFEASIBLE if the verdict finds that it is a minimum."""
    task = monitor.task
    suited = (each for each in (SOLVERS["ipopt"], SOLVERS["uno"]) if not each.why_missing())
    chosen = next(suited, solver if solver.derivatives else SOLVERS["SLSQP"])
    if chosen is not solver:
        hessian = "auto" if task.settings.hessian == "gauss-newton" else task.settings.hessian
        task = replace(task, settings=replace(task.settings, options=None, hessian=hessian))

    def run(monitor: Monitor) -> Claim:
        elastic = monitor.task
        at_start = elastic.evaluator.objective(elastic.x0) or np.inf
        for _ in range(MOST_RUNS):  # a maximum of the violation is left like any other
            claim = monitor.through(Transform(elastic), lambda monitor: drive(chosen, monitor))
            verdict = judge(claim, monitor)
            if verdict.refutation is None:
                break
            elastic = replace(elastic, x0=verdict.refutation.x)
        status, message = verdict.status, verdict.message
        if status in SUCCESSES:
            least = (CLEAR if verdict.doubt else CLEAR**3) * verdict.largest_effect
            is_clear = least < verdict.fun <= (1 + CLEAR) * at_start
            status, message = (
                (Status.INFEASIBLE, LEAST_VIOLATION) if is_clear else (Status.FAILED, "Hardly any violation is left.")
            )
        return Claim(verdict.x, status, message, None, Tolerances(), used_hessian=claim.used_hessian)

    start = task.bounds.clip(task.x0)
    return monitor.through(Elastic(task, start, probe_values(task.evaluator, start)[1]), run)
