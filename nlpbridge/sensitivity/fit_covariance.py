"""The covariance of a least-squares fit: the inverse reduced Gauss-Newton matrix, times the residuals' variance."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse

from nlpbridge.errors import ModelError, counted
from nlpbridge.modeling.solution import Solution
from nlpbridge.nlp import Vector
from nlpbridge.sensitivity.optimum import Optimum
from nlpbridge.solvers.backends.least_squares.gauss_newton import GaussNewton
from nlpbridge.solvers.task.residuals import Residuals

# Forming JᵀJ squares the condition number, so a Jacobian within these limits is decomposed itself.
MOST_DENSE_ENTRIES, MOST_DENSE_MULTIPLICATIONS = 10**7, 10**9
SINGULAR = 1e-12  # a singular value, relative to the largest, once the columns have equal lengths

Product = Callable[[Vector], Vector]


class FitOptimum(Optimum):
    """A fit's solution and its active limits, found without any second derivative.

    Gauss-Newton steps need not converge where the residuals are large. The solve's own point then stands.
    """

    def __init__(self, solution: Solution, residuals: Residuals) -> None:
        self._residuals = residuals
        super().__init__(solution, GaussNewton(solution.evaluator(), residuals, None))

    def covariance(self) -> Product:
        """The covariance, as its product with a matrix."""
        unknowns, count = self._factorised.unknowns, self._residuals.count
        n = int(np.count_nonzero(unknowns[: self.x.size]))
        entries = n * (count + int(np.count_nonzero(unknowns)) - n)
        is_small = 0 < entries <= MOST_DENSE_ENTRIES and max(entries, n * n) * n <= MOST_DENSE_MULTIPLICATIONS
        inverse, fitted = self._by_svd() if is_small else self._by_factorising()
        if count <= fitted:
            raise ModelError(
                f"The fit has {counted(count, 'residual')} and {counted(fitted, 'free variable')}, so nothing is left "
                "from which to estimate the residuals' variance. Standard errors need more data."
            )
        variance = 2 * self._here.point.fun / (count - fitted)
        return lambda right: variance * inverse(right)

    def _by_factorising(self) -> tuple[Product, int]:
        """The reduced matrix's inverse, and the number of directions that the active limits leave free."""
        kkt = self._factorised
        if kkt.is_flat():
            raise _undetermined("some of the variables")
        n, m, fitted = self.x.size, self.multipliers.size, kkt.free_directions()
        kkt.drop_the_shift()

        def inverse(right: Vector) -> Vector:
            return kkt.solve(np.vstack([right, np.zeros((m, right.shape[1]))]))[:n]

        return inverse, fitted

    def _by_svd(self) -> tuple[Product, int]:
        point, n = self._here.point, self.x.size
        free, active = np.flatnonzero(self._factorised.unknowns[:n]), np.flatnonzero(self._factorised.unknowns[n:])
        jacobian = sparse.csr_array((point.jacobian, (point.rows, point.columns)), (self.multipliers.size, n))
        normals = jacobian[active][:, free].toarray()
        factor = self._residuals.weighted_jacobian(self.x)[:, free].toarray()
        if not (np.isfinite(factor).all() and np.isfinite(normals).all()):
            raise ModelError("The fit has no standard errors: a derivative of the problem is not finite there.")
        fitted_lengths = np.linalg.norm(factor, axis=0)
        normals /= _lengths(normals / np.where(fitted_lengths > 0, fitted_lengths, np.inf), axis=1)[:, None]
        lengths = _lengths(np.vstack([factor, normals]), axis=0)
        normals = normals / lengths
        basis = linalg.null_space(normals / _lengths(normals, axis=1)[:, None], SINGULAR)
        fitted = basis.shape[1]
        # Rows of zeros give each free direction its singular value, even with too few residuals.
        reduced = np.vstack([factor / lengths @ basis, np.zeros((max(fitted - len(factor), 0), fitted))])
        _, values, directions = linalg.svd(reduced, full_matrices=False)
        if fitted and not values[-1] > SINGULAR * values[0]:
            shares = np.abs(basis @ directions[-1])
            involved = free[shares > 0.1 * shares.max()]
            names = ", ".join(self._solution.variables.entry(int(position)) for position in involved[:4])
            raise _undetermined(names + (f" and {involved.size - 4} more" if involved.size > 4 else ""))
        root = np.zeros((n, fitted))
        root[free] = basis @ directions.T / values / lengths[:, None]
        return lambda right: root @ (root.T @ right), fitted


def _lengths(matrix: Vector, axis: int) -> Vector:
    lengths = np.linalg.norm(matrix, axis=axis)
    return np.where(lengths > 0, lengths, 1.0)


def _undetermined(names: str) -> ModelError:
    return ModelError(
        f"The fit has no standard errors, because it is not unique: the data do not determine {names}. Fix what is "
        "redundant by equal bounds or a constraint. With a robust loss, a residual beyond loss_scale may count as none."
    )
