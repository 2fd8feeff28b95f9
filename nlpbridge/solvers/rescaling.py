"""Whether a solver is given the problem in other units, and in which."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from nlpbridge.nlp import Mask, Vector
from nlpbridge.solvers.sizes import Sizes
from nlpbridge.solvers.types import Task, Units

# Sizes within these ranges suit the solvers' own absolute tolerances, and are left alone. IPOPT scales steep
# functions down by itself, so those may be far larger than one.
VARIABLES, ROWS, OBJECTIVE = (1e-4, 1e4), (1e-4, 1e8), (1e-3, 1e14)
SHARE = 0.1  # of a tensor's entries: fewer outside the range are odd ones, not a sign of other units
# A flat objective is scaled up to this gradient, the steepest that IPOPT leaves unscaled. A steep one is scaled down
# only as far as the solver needs, since that loosens the solver's absolute tolerances.
GRADIENT = 100.0


def units_near(variables: Vector, rows: Vector, objective: float) -> Units:
    """The nearest powers of two. Zero stands for no scaling."""
    sizes = variables, rows, np.float64(objective)
    powers = [np.exp2(np.clip(np.round(np.log2(np.where(size > 0, size, 1.0))), -400, 400)) for size in sizes]
    return Units(powers[0], powers[1], float(powers[2]))


def own_units(task: Task, sizes: Sizes, steepest: float) -> Units:
    """Every quantity in its own size."""
    return units_near(sizes.variables, sizes.rows, task.scales.objective or _objective_unit(sizes, steepest))


def first_units(task: Task, sizes: Sizes, steepest: float, may_infer: bool) -> Units | None:
    """Given scales, and inferred ones where they are needed. None leaves the problem, and its iterates, as they are."""
    given = task.scales
    is_odd = may_infer and (0 < sizes.objective_in_all < OBJECTIVE[0] or sizes.objective > OBJECTIVE[1])
    if not (given.are_given or is_odd) and _are_within(sizes.variables, VARIABLES) and _are_within(sizes.rows, ROWS):
        return None
    is_free = task.bounds.lb < task.bounds.ub
    nearest_to_one = np.clip(1.0, sizes.variables, np.maximum(sizes.most, sizes.variables)) * is_free
    if may_infer and in_other_units(nearest_to_one, VARIABLES, given.variable_blocks).any():
        return own_units(task, sizes, steepest)
    odd_rows = (
        in_other_units(np.clip(1.0, sizes.rows, np.maximum(sizes.rows_at_most, sizes.rows)), ROWS, given.row_blocks)
        & may_infer
    )
    if given.variables is None and given.rows is None and not (given.objective or is_odd or odd_rows.any()):
        return None
    if given.rows is not None:
        odd_rows |= given.rows > 0
    variables = np.zeros(is_free.size) if given.variables is None else given.variables
    return units_near(variables, sizes.rows * odd_rows, given.objective or is_odd * _objective_unit(sizes, steepest))


def _are_within(sizes: Vector, usual: tuple[float, float]) -> bool:
    return not sizes.size or usual[0] <= sizes.item(sizes.argmin()) <= sizes.item(sizes.argmax()) <= usual[1]


def _objective_unit(sizes: Sizes, steepest: float) -> float:
    return min(max(1.0, sizes.objective / steepest), sizes.objective / GRADIENT)


def in_other_units(sizes: Vector, usual: tuple[float, float], blocks: tuple[int, ...]) -> Mask:
    """The entries outside the usual range, in the tensors that have more than a few such."""
    is_outside = ((sizes > 0) & (sizes < usual[0])) | (sizes > usual[1])
    for first, last in pairwise(blocks) if is_outside.any() else ():
        is_outside[first:last] &= np.count_nonzero(is_outside[first:last]) >= SHARE * (last - first)
    return is_outside
