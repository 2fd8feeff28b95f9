"""Equalities that repeat each other or outnumber the variables: which can go, and how nearly all can be met."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from nlpbridge.linalg.ldl import Ldl
from nlpbridge.nlp import Indices, Vector, all_finite, pushed_inside
from nlpbridge.solvers.monitor import Halt, Monitor
from nlpbridge.solvers.point import irregular, probe, reflected
from nlpbridge.solvers.sizes import Sizes
from nlpbridge.solvers.types import Claim, Status, Task, Tolerances

LARGEST_DENSE = 1_000_000  # entries
DEPENDENT = 1e-9  # a unit row's distance from the span of the others
SHIFT, DEPENDENT_PIVOT = 1e-13, 1e-9  # the same for a sparse matrix, whose pivots are squared distances
TIGHT = {"ftol": 1e-13, "xtol": 1e-15, "gtol": None, "max_nfev": 400}


def is_overdetermined(task: Task) -> bool:
    bounds = task.bounds
    free = np.count_nonzero(bounds.lb < bounds.ub)
    return bool(0 < free < bounds.cl.size and free < np.count_nonzero(bounds.cl == bounds.cu))


def dependent_equalities(task: Task, sizes: Sizes, x: Vector) -> Indices:
    """Rows whose gradients, beside `x`, are combinations of the other equalities'."""
    bounds = task.bounds
    equalities, is_free = np.flatnonzero(bounds.cl == bounds.cu), bounds.lb < bounds.ub
    point = probe(task, reflected(bounds, x, 1e-3 * sizes.variables * irregular(x.size))) if equalities.size else None
    if point is None or not all_finite(point.jacobian):
        return equalities[:0]
    entries = point.jacobian * (sizes.variables * is_free)[point.columns]
    matrix = sparse.csr_array((entries, (point.rows, point.columns)), (bounds.cl.size, x.size))[equalities]
    lengths = np.sqrt(matrix.multiply(matrix).sum(axis=1))
    matrix = sparse.diags_array((sizes.rows[equalities] > 0) / np.where(lengths > 0, lengths, 1.0)) @ matrix
    if equalities.size * x.size <= LARGEST_DENSE:
        from scipy.linalg import qr

        triangle, order = qr(matrix.toarray().T, mode="r", pivoting=True)
        return np.sort(equalities[order[np.count_nonzero(np.abs(triangle.diagonal()) > DEPENDENT) :]])
    # With [[I, Aᵀ], [A, -shift]], a dependent row's pivot is about the shift. Weak pivots are taken last, so they show.
    n, coo, diagonal = x.size, matrix.tocoo(), np.arange(x.size + equalities.size)
    factors = Ldl(diagonal.size, np.r_[coo.row + n, diagonal], np.r_[coo.col, diagonal], diagonal >= n)
    factors.factorise(np.r_[coo.data, np.where(diagonal < n, 1.0, -SHIFT)], threshold=0.1)
    return equalities[np.abs(factors.inverse_pivots()[n:]) > 1 / DEPENDENT_PIVOT]


def has_full_rank(matrix: Vector, tolerance: float | None = None) -> bool:
    """Whether the columns are independent, in any units."""
    lengths = np.linalg.norm(matrix, axis=0)
    return bool(lengths.all() and np.linalg.matrix_rank(matrix / lengths, rtol=tolerance) == lengths.size)


def least_violation(monitor: Monitor) -> Claim:
    """Minimise the sum of the squared violations, within the bounds. The claim is that the point is infeasible."""
    from scipy.optimize import least_squares

    task, evaluator, bounds = monitor.task, monitor.task.evaluator, monitor.task.bounds
    free, start = np.flatnonzero(bounds.lb < bounds.ub), pushed_inside(task.x0, bounds.lb, bounds.ub)
    structure, is_dense = evaluator.jacobianstructure(), evaluator.m * free.size <= LARGEST_DENSE

    def whole(z: Vector) -> Vector:
        x = start.copy()
        x[free] = z
        return x

    def residuals(z: Vector) -> Vector:
        monitor.check_clock()
        rows = monitor.call("constraints", evaluator.constraints, whole(z))
        return rows - np.clip(rows, bounds.cl, bounds.cu)

    def jacobian(z: Vector) -> Vector | sparse.csr_array:
        x = whole(z)
        rows = evaluator.constraints(x)
        if not (monitor.recorded and np.array_equal(x, monitor.x)):
            monitor.check_iterations()
            monitor.record(x, evaluator.objective(x), rows, bounds.violation(x, rows))
        entries = (
            monitor.call("jacobian", evaluator.jacobian, x) * ((rows <= bounds.cl) | (rows >= bounds.cu))[structure[0]]
        )
        if not all_finite(entries):
            raise Halt(Status.EVALUATION_ERROR, monitor.not_finite("jacobian"))
        matrix = sparse.csr_array((entries, structure), (evaluator.m, evaluator.n))[:, free]
        return matrix.toarray() if is_dense else matrix

    monitor.begin("solver")
    status, message = Status.INFEASIBLE, "The constraints cannot all hold near here; this point violates them least."
    try:
        with np.errstate(all="ignore"):
            if not all_finite(residuals(start[free])):
                raise Halt(Status.EVALUATION_ERROR, monitor.not_finite("constraints"))
            # The dense method copes better with bad conditioning, but stalls short where the rank is deficient.
            is_regular = is_dense and has_full_rank(jacobian(start[free]))
            method = {} if is_regular else {"tr_solver": "lsmr", "tr_options": {"atol": 1e-12, "btol": 1e-12}}
            limits = bounds.lb[free], bounds.ub[free]
            found = least_squares(residuals, start[free], jacobian, limits, x_scale="jac", **TIGHT, **method)
            if not found.success:
                raise Halt(Status.FAILED, "Minimising the violation did not converge.")
    except Halt as halt:
        status, message = halt.status, halt.message
    return Claim(monitor.x if monitor.recorded else start, status, message, None, Tolerances())
