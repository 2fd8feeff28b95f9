"""A system's factorisation, which all its stages share: SuperLU's for one large sparse matrix, and else LAPACK's."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.linalg import lapack
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from nlpbridge.compiler.ir.matrices.systems import MatrixSystem
from nlpbridge.compiler.stages.factors import LU, Cholesky
from nlpbridge.nlp import Indices, Mask, Vector

# With fewer rows, or a larger share of entries, dense elimination is the faster.
FEWEST_SPARSE_ROWS, SPARSE_SHARE = 150, 0.1


class SparseFactors:
    """Raises RuntimeError unless the factorisation succeeds."""

    is_regular = True

    def __init__(self, system: MatrixSystem, entries: Vector) -> None:
        matrix = sp.csc_array((entries, (system.rows, system.cols)), (system.size, system.size))
        if system.is_definite:  # with every pivot on the diagonal, this is LDLᵀ
            self._lu = lu = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
            if (lu.perm_r != lu.perm_c).any() or not (lu.U.diagonal() > 0).all():
                raise RuntimeError("not positive definite")
        else:
            self._lu = splu(matrix)
        self.info = np.zeros(1)

    def solve(self, right: Vector, transposed: bool) -> Vector:
        return self._lu.solve(right[0], "T" if transposed else "N")[None]

    def slogdet(self) -> Vector:
        diagonal = self._lu.U.diagonal()
        cycles, _ = _components(self._lu.perm_r, self._lu.perm_c, len(diagonal))
        swaps = len(diagonal) - cycles  # a cycle of k rows takes k - 1
        return np.array([np.sign(diagonal).prod() * (-1) ** swaps, np.log(np.abs(diagonal)).sum()])


class DenseFactors:
    """LAPACK's factors of a batch. `is_regular` says that every matrix is finite and could be factorised."""

    def __init__(self, system: MatrixSystem, entries: Vector) -> None:
        matrices = system.dense(torch.from_numpy(entries).view(system.batch, -1))
        self._factors = Cholesky(matrices) if system.is_definite else LU(matrices)
        self.info = self._factors.info.double().numpy()
        self.is_regular = not self.info.any() and bool(np.isfinite(entries).all())

    def solve(self, right: Vector, transposed: bool) -> Vector:
        """For right sides of the shape (batch or 1, n, k)."""
        if len(self.info) == right.shape[2] == 1:
            return self._solve_one(right[0], transposed)[None]
        return self._factors.solve(torch.from_numpy(right).expand(len(self.info), -1, -1), transposed).numpy()

    @cached_property
    def _solve_one(self) -> Callable[[Vector, bool], Vector]:
        """LAPACK itself, as PyTorch's call of it takes ten times as long as a small solve."""
        if isinstance(self._factors, Cholesky):
            upper = self._factors.lower[0].numpy().T
            return lambda right, _: lapack.dpotrs(upper, right)[0]
        packed, pivots = self._factors.packed[0].numpy(), self._factors.pivots[0].numpy() - 1
        return lambda right, transposed: lapack.dgetrs(packed, pivots, right, transposed)[0]

    def slogdet(self) -> Vector:
        assert isinstance(self._factors, LU)
        return torch.stack([self._factors.sign, self._factors.log_determinant()], 1).reshape(-1).numpy()


AnyFactors = DenseFactors | SparseFactors


def _components(rows: Indices, cols: Indices, size: int) -> Any:
    return connected_components(sp.coo_array((np.ones(len(rows)), (rows, cols)), (size, size)), directed=False)


class Factorisation:
    """Keeps the factors of the latest entries."""

    def __init__(self, system: MatrixSystem) -> None:
        self._system, size = system, system.size
        self._is_sparse = system.batch == 1 and size >= FEWEST_SPARSE_ROWS and len(system.rows) < SPARSE_SHARE * size**2
        self._latest: tuple[bytes, AnyFactors] | None = None

    def at(self, entries: Vector, is_constant: bool) -> AnyFactors:
        if self._latest is None or not (is_constant or self._latest[0] == entries.tobytes()):
            self._latest = entries.tobytes(), self._factorise(entries)
        return self._latest[1]

    def _factorise(self, entries: Vector) -> AnyFactors:
        if self._is_sparse and np.isfinite(entries).all():
            try:
                return SparseFactors(self._system, entries)
            except RuntimeError:  # LAPACK says where it fails, as in the user's own call
                pass
        return DenseFactors(self._system, entries)

    def inverse_pattern(self, cols: Indices, transposed: bool) -> Mask:
        """These columns of the inverse's pattern, which has the matrix's blocks, and is triangular if that is."""
        system, rows = self._system, np.arange(self._system.size)[:, None]
        pattern = self._blocks[rows] == self._blocks[cols]
        offsets = (system.rows - system.cols) * (-1 if transposed else 1)
        if (offsets >= 0).all():
            pattern &= rows >= cols
        if (offsets <= 0).all():
            pattern &= rows <= cols
        return pattern

    @cached_property
    def _blocks(self) -> Indices:
        return _components(self._system.rows, self._system.cols, self._system.size)[1]
