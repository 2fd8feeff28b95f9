"""A system's factorisation, which all its stages share: SuperLU's for one large sparse matrix, and else LAPACK's."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu
from torch import Tensor

from nlpbridge.compiler.ir.matrices.systems import System
from nlpbridge.compiler.stages.factors import LU, Cholesky
from nlpbridge.nlp import Indices, Mask

# With fewer rows, or a larger share of entries, dense elimination is the faster.
FEWEST_SPARSE_ROWS, SPARSE_SHARE = 150, 0.1


class SparseFactors:
    """Raises RuntimeError unless the factorisation succeeds."""

    def __init__(self, system: System, entries: Tensor) -> None:
        matrix = sp.csc_array((entries[0].numpy(), (system.rows, system.cols)), (system.size, system.size))
        if system.is_definite:  # with every pivot on the diagonal, this is LDLᵀ
            self._lu = lu = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
            if (lu.perm_r != lu.perm_c).any() or not (lu.U.diagonal() > 0).all():
                raise RuntimeError("not positive definite")
        else:
            self._lu = splu(matrix)
        self.info = entries.new_zeros(1)

    def solve(self, right: Tensor, transposed: bool) -> Tensor:
        return torch.from_numpy(self._lu.solve(right[0].numpy(), "T" if transposed else "N"))[None]

    @property
    def sign(self) -> Tensor:
        size = self._lu.shape[0]
        swaps = size - _components(self._lu.perm_r, self._lu.perm_c, size)[0]  # a cycle of k rows takes k - 1
        return self._diagonal().sign().prod(1) * (-1) ** swaps

    def log_determinant(self) -> Tensor:
        return self._diagonal().abs().log().sum(1)

    def _diagonal(self) -> Tensor:
        return torch.from_numpy(self._lu.U.diagonal())[None]


Factors = LU | Cholesky | SparseFactors


def _components(rows: Indices, cols: Indices, size: int) -> Any:
    return connected_components(sp.coo_array((np.ones(len(rows)), (rows, cols)), (size, size)), directed=False)


class Factorisation:
    """Keeps the factors of the latest entries."""

    def __init__(self, system: System) -> None:
        self._system, size = system, system.size
        self._is_sparse = system.batch == 1 and size >= FEWEST_SPARSE_ROWS and len(system.rows) < SPARSE_SHARE * size**2
        self._latest: tuple[Tensor, Factors] | None = None

    def at(self, entries: Tensor, is_constant: bool) -> Factors:
        bits = entries.view(torch.int64)  # so that a NaN equals itself
        if self._latest is None or not (is_constant or torch.equal(self._latest[0], bits)):
            self._latest = bits.clone(), self._factorise(entries)
        return self._latest[1]

    def _factorise(self, entries: Tensor) -> Factors:
        if self._is_sparse and entries.isfinite().all():
            try:
                return SparseFactors(self._system, entries)
            except RuntimeError:  # LAPACK says where it fails, as in the user's own call
                pass
        return (Cholesky if self._system.is_definite else LU)(self._system.dense(entries))

    def inverse_pattern(self, cols: Indices, transposed: bool) -> Mask:
        """These columns of it. It has the matrix's independent blocks, and is triangular if that is."""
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
