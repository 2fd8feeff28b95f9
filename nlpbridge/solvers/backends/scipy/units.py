"""What in SciPy's options and reports has units."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from nlpbridge.nlp import Bounds, Vector
from nlpbridge.solvers.task.types import Units

OPTIONS_WITH_UNITS = frozenset(
    [
        "initial_simplex",
        "xatol",
        "fatol",
        "direc",
        "rhobeg",
        "catol",
        "f_target",
        "feasibility_tol",
        "initial_tr_radius",
        "final_tr_radius",
        "hess_inv0",
        "scale",
        "offset",
        "stepmx",
        "minfev",
        "initial_trust_radius",
        "max_trust_radius",
    ]
)


def restore_report(report: Any, units: Units, bounds: Bounds) -> Any:
    """An OptimizeResult of a scaled problem with these bounds, in the user's units."""
    x, f, (cl, cu) = units.variables, units.objective, (bounds.cl, bounds.cu)
    limited = units.rows[np.isfinite(cl) | np.isfinite(cu)]
    sides = [units.rows[side] for side in (cl == cu, np.isfinite(cl) & (cl < cu), np.isfinite(cu) & (cl < cu))]
    groups = [limited, x] if limited.size else [x]  # trust-constr lists the rows, and then the bounds

    def by_group(restore: Callable[[Any, Vector], Any]) -> Callable[[Any], Any]:
        return lambda parts: [restore(part, unit) for part, unit in zip(parts, groups, strict=False)]

    jacobians = by_group(lambda part, unit: sparse.diags_array(unit) @ part @ sparse.diags_array(1 / x))
    restorers: dict[str, Callable[[Any], Any]] = {
        "x": lambda value: value * x,
        "fun": lambda value: value * f,
        "jac": lambda value: jacobians(value) if isinstance(value, list) else value * f / x,
        "grad": lambda value: value * f / x,
        "lagrangian_grad": lambda value: value * f / x,
        "hess": lambda value: value * f / np.outer(x, x) if isinstance(value, np.ndarray) else value,
        "hess_inv": lambda value: _inverse_hessian(value, x, f),
        "multipliers": lambda value: value * f / np.concatenate(sides),
        "v": by_group(lambda part, unit: part * f / unit),
        "constr": by_group(lambda part, unit: part * unit),
        "direc": lambda value: value * x,
        "allvecs": lambda points: [point * x for point in points],
        "final_simplex": lambda pair: (pair[0] * x, pair[1] * f),
    }
    for name in restorers.keys() & report.keys():
        if report[name] is not None:
            report[name] = restorers[name](report[name])
    return report


def _inverse_hessian(value: Any, x: Vector, f: float) -> Any:
    from scipy.sparse.linalg import LinearOperator

    if isinstance(value, np.ndarray):
        return value * np.outer(x, x) / f
    operator = LinearOperator(value.shape, lambda v: x * value.matvec(x * np.ravel(v)) / f, dtype=np.float64)
    operator.todense = lambda: value.todense() * np.outer(x, x) / f  # as L-BFGS-B's own has
    return operator
