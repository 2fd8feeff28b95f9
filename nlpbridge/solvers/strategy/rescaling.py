"""The units of an attempt: the user's scales for the first, and inferred sizes for later ones."""

from __future__ import annotations

import numpy as np

from nlpbridge.nlp import Vector
from nlpbridge.solvers.optimality.sizes import Sizes
from nlpbridge.solvers.task.types import Task, Units

# A flat objective is scaled up to this gradient, the steepest that IPOPT leaves unscaled. A steep one is scaled down
# only as far as the solver needs, since that loosens the solver's absolute tolerances.
GRADIENT = 100.0
STEEPEST_FOR_IPOPT = 1e8  # it scales such a gradient down itself, and still holds it to an absolute tolerance
WORTH_RESCALING = 1000.0  # sizes that lie closer together than this are not worth another attempt


def given_units(task: Task) -> Units | None:
    """None leaves the problem, and its iterates, as they are."""
    if not task.scales.are_given:
        return None
    given = Units.given(task)
    return _powers_of_two(given.variables, given.rows, given.objective)


def inferred_units(task: Task, sizes: Sizes, solver: str) -> Units:
    """Every quantity in its own size."""
    steepest = STEEPEST_FOR_IPOPT if solver == "ipopt" else GRADIENT
    objective = min(max(1.0, sizes.objective / steepest), sizes.objective / GRADIENT)
    return _powers_of_two(sizes.variables, sizes.rows, task.scales.objective or objective)


def differ(units: Units, others: Units) -> bool:
    """Whether an attempt in the one is likely to go otherwise than in the other."""
    ratios = np.concatenate([units.variables / others.variables, units.rows / others.rows, [1.0]])
    objective = units.objective / others.objective
    return bool(ratios.max() > WORTH_RESCALING * ratios.min() or not 1e-2 < GRADIENT * objective < 1e6)


def _powers_of_two(variables: Vector, rows: Vector, objective: float) -> Units:
    """Zero stands for no scaling."""
    sizes = variables, rows, np.float64(objective)
    powers = [np.exp2(np.clip(np.round(np.log2(np.where(size > 0, size, 1.0))), -400, 400)) for size in sizes]
    return Units(powers[0], powers[1], float(powers[2]))
