"""The covariance of a least-squares fit.

With H the reduced Gauss-Newton matrix, it is H⁻¹ times the residuals' variance. Under a robust loss it is the
*sandwich* H⁻¹ Jᵀ V J H⁻¹, where V holds the variance of each residual's *pull*, which is the slope of its cost.
"""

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
MOST_TERMS, NEGLIGIBLE_TERM = 1000, 1e-9  # of the series in `_with_negative_weights`

Product = Callable[[Vector], Vector]


class FitOptimum(Optimum):
    """A fit's solution and its active limits, found without any second derivative.

    Gauss-Newton steps need not converge where the residuals are large. The solve's own point then stands.
    """

    def __init__(self, solution: Solution, residuals: Residuals) -> None:
        self._residuals = residuals
        super().__init__(solution, GaussNewton(solution.evaluator(), residuals, None))

    def covariance(self, absolute_sigma: bool) -> Product:
        """The covariance, as its product with a matrix. With `absolute_sigma`, each residual's variance is 1."""
        residuals, loss = self._residuals, self._residuals.loss
        values, jacobian = residuals.values(self.x), residuals.matrix(residuals.jacobian(self.x))
        # A residual with a weight of zero, or the imaginary part of a real one, is no datum.
        count = int(np.count_nonzero((values != 0) | (abs(jacobian).sum(axis=1) != 0)))
        outliers = 0 if loss.name == "linear" else int(np.count_nonzero(np.abs(values) > loss.scale))
        if 2 * outliers > count:
            raise ModelError(
                f"The fit has no standard errors: {outliers:,} of its {count:,} residuals lie beyond loss_scale, which "
                f"is {loss.scale:g}. Set it to the size of residual that you would still call noise, and fit again."
            )
        inverse, fitted = self._inverse()
        if count <= fitted and not absolute_sigma:
            raise ModelError(
                f"The fit has {counted(count, 'residual')} and {counted(fitted, 'free variable')}, so nothing is left "
                "from which to estimate the residuals' variance. Standard errors need more data, or residuals that "
                "are divided by their known deviations and absolute_sigma=True."
            )
        if loss.name == "linear":
            variance = 1.0 if absolute_sigma else 2 * self._here.point.fun / (count - fitted)
            return lambda right: variance * inverse(right)
        pulls, weights = loss.derivatives(values)
        variances = weights**2 if absolute_sigma else pulls**2 * count / (count - fitted)
        negative = np.flatnonzero(weights < 0)
        whole = _with_negative_weights(inverse, jacobian[negative], np.sqrt(-weights[negative]))
        return lambda right: whole(jacobian.T @ (variances[:, None] * (jacobian @ whole(right))))

    def _inverse(self) -> tuple[Product, int]:
        """The reduced matrix's inverse, and the number of directions that the active limits leave free."""
        unknowns, count = self._factorised.unknowns, self._residuals.count
        n = int(np.count_nonzero(unknowns[: self.x.size]))
        entries = n * (count + int(np.count_nonzero(unknowns)) - n)
        is_small = 0 < entries <= MOST_DENSE_ENTRIES and max(entries, n * n) * n <= MOST_DENSE_MULTIPLICATIONS
        return self._by_svd() if is_small else self._by_factorising()

    def _by_factorising(self) -> tuple[Product, int]:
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


def _with_negative_weights(inverse: Product, rows: sparse.csr_array, roots: Vector) -> Product:
    """(H - NᵀN)⁻¹ from H⁻¹, as a geometric series. N is `rows`, each times its entry of `roots`.

    H leaves out the residuals at which the loss curves downward, which would make the errors too small.
    """

    def product(right: Vector) -> Vector:
        total = inverse(right)
        term = roots[:, None] * (rows @ total)
        first = np.linalg.norm(term, axis=0)
        for _ in range(MOST_TERMS):
            sizes = np.linalg.norm(term, axis=0)
            if (sizes <= NEGLIGIBLE_TERM * first).all():
                return total
            if sizes.max() > 2 * first.max():  # the terms grow only if H - NᵀN is not positive definite
                break
            step = inverse(rows.T @ (roots[:, None] * term))
            total, term = total + step, roots[:, None] * (rows @ step)
        raise _undetermined("some of the variables")

    return product


def _lengths(matrix: Vector, axis: int) -> Vector:
    lengths = np.linalg.norm(matrix, axis=axis)
    return np.where(lengths > 0, lengths, 1.0)


def _undetermined(names: str) -> ModelError:
    return ModelError(
        f"The fit has no standard errors, because it is not unique: the data do not determine {names}. Fix what is "
        "redundant by equal bounds or a constraint. With a robust loss, a residual beyond loss_scale may count as none."
    )
