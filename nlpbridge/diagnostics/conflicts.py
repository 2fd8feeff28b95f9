"""Which bounds and constraints stop a violated constraint from being met."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.sparse

from nlpbridge.diagnostics.problem_at_point import ProblemAtPoint
from nlpbridge.nlp import Indices, Vector

_SECONDS = 3.0
_REACH = 10.0
_NEGLIGIBLE = 1e-6


@dataclass(frozen=True, slots=True)
class Conflict:
    """The flat positions of the constraint rows and the bounds that stand in the way."""

    rows: Indices
    lower_bounds: Indices
    upper_bounds: Indices


def find_conflict(
    problem: ProblemAtPoint, values: Vector, jacobian: scipy.sparse.csr_array, row: int
) -> Conflict | None:
    """What keeps `row` from its limits, to first order; None if nothing does, or if that cannot be told.

    A linear program mends the row as far as it can without making any other worse. If that is not far
    enough, its dual values single out the limits to blame, however long the chain between them.
    """
    from scipy.optimize import linprog

    bounds, too_high = problem.bounds, values[row] > problem.bounds.cu[row]
    lengths = np.maximum(np.abs(problem.x), problem.sizes.variables)
    jacobian = jacobian.multiply(lengths).tocsr()  # the program's variables are moves, as multiples of these lengths
    violation = values[row] - bounds.cu[row] if too_high else bounds.cl[row] - values[row]
    worsening = jacobian[[row]].toarray()[0] * (1.0 if too_high else -1.0)
    steepest = np.abs(worsening).max()
    if steepest <= _NEGLIGIBLE * violation:
        return Conflict(*(np.zeros(0, dtype=np.intp),) * 3)

    norms = abs(jacobian).sum(axis=1)
    others = (np.arange(values.size) != row) & (norms > 0)
    capped, floored = (np.flatnonzero(others & np.isfinite(limit)) for limit in (bounds.cu, bounds.cl))
    limited = np.concatenate([capped, floored])
    normals = scipy.sparse.vstack([jacobian[capped], -jacobian[floored]]).multiply(1 / norms[limited, None])
    slack = np.concatenate([(bounds.cu - values)[capped], (values - bounds.cl)[floored]]).clip(min=0) / norms[limited]
    reach = _REACH * max(1.0, violation / steepest)
    down, up = (bounds.lb - problem.x).clip(max=0) / lengths, (bounds.ub - problem.x).clip(min=0) / lengths
    moves = np.column_stack([np.maximum(down, -reach), np.minimum(up, reach)])
    program = linprog(worsening / steepest, normals, slack, bounds=moves, options={"time_limit": _SECONDS})
    if not program.success or -program.fun * steepest >= 0.99 * violation:
        return None
    return Conflict(
        np.unique(limited[np.abs(program.ineqlin.marginals) > _NEGLIGIBLE]),
        np.flatnonzero((program.lower.marginals > _NEGLIGIBLE) & (down >= -reach)),
        np.flatnonzero((program.upper.marginals < -_NEGLIGIBLE) & (up <= reach)),
    )
