"""Variables that have grown vastly since the start. That only ever makes a point suspect; it excuses nothing."""

from __future__ import annotations

import math

import numpy as np

from nlpbridge.nlp import Mask
from nlpbridge.solvers.optimality.conditions import Conditions
from nlpbridge.solvers.optimality.point import Point, probe_values
from nlpbridge.solvers.task.types import Task
from nlpbridge.solvers.verdict.workspace import Borrowed

GROWN, RUNAWAY = 1e4, 1e12  # times the largest variable at the start
SLID_AWAY = "The variables ran off along a valley that has no lowest point. Try another start."


def farthest(task: Task, factor: float = GROWN) -> float:
    return factor * max(float(np.abs(task.x0).max()), 1.0)


def has_slid_away(task: Task, here: Conditions, unknowns: Mask, workspace: Borrowed) -> bool:
    """Whether variables with no limit ahead have grown along a flat direction, in which their large terms cancel.

    A fit does so when it approaches a simpler model: an exponential with a vast time constant is a straight line.
    """
    is_far, (_, rows, columns, entries) = np.abs(here.point.x) > farthest(task), here.equations.hessian
    is_far[here.point.columns] = False
    if not np.any(is_far & np.isinf(np.where(here.point.x > 0, here.bounds.ub, here.bounds.lb))) or not entries.size:
        return False
    far = here.point.x * is_far
    terms = entries * far[rows] * far[columns] * np.where(rows == columns, 1, 2)
    if not abs(terms.sum()) < 1e-6 * np.abs(terms).sum() or task.evaluator.is_quadratic():
        return False
    try:
        workspace.system.factorise(here, unknowns)
    except FloatingPointError:  # nothing shows that it is not flat
        return True
    return workspace.system.is_flat()


def falls_without_limit(task: Task, point: Point) -> bool:
    """Whether some variables have run away, the objective has fallen, and it is no higher yet further out."""
    is_far = np.abs(point.x) > farthest(task, RUNAWAY)
    if not is_far.any():
        return point.fun == -math.inf
    if probe_values(task.evaluator, task.bounds.clip(task.x0))[0] <= point.fun:
        return False
    further = (task.bounds.clip(point.x * np.where(is_far, factor, 1.0)) for factor in (1e3, 1e10, 1e30))
    return not any(probe_values(task.evaluator, x)[0] > point.fun or np.array_equal(x, point.x) for x in further)
