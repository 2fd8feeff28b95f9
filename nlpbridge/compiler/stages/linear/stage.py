"""A stage for one node that a system's factorisation gives; ir/matrices/systems.py says how they combine.

A solve is linear in its right side, and has no derivative by the matrix. So its vjp is a transposed solve, its Jacobian
holds entries of the inverse, and its Hessian is empty.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.ir.matrices.systems import InverseTimes
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.linear.factors import AnyFactors, Factorisation
from nlpbridge.compiler.stages.stage import ParamLeaves, SparseBlock, Stage
from nlpbridge.nlp import Mask, Vector

_EMPTY = SparseBlock(np.zeros(0, np.int64), np.zeros(0, np.int64), lambda *_: np.zeros(0))


class LinearStage(Stage):
    """It works on NumPy's arrays: a loop of time steps has many such stages, each with microseconds of work."""

    def __init__(self, region: Region, factorisation: Factorisation) -> None:
        super().__init__(region)
        (self._node,) = region.outputs
        self._data, self._factorisation = self._node.data, factorisation
        self._batch, self._size = self._data.system.batch, self._data.system.size
        self.is_affine = self._node.args[-1].is_constant
        self._inputs = {node: _as_array(node.tensor()) for node in self._node.args if node.is_constant}
        self._factors_here: AnyFactors | None = None

    def set_params(self, params: ParamLeaves) -> None:
        self._inputs |= {node: _as_array(tensor) for node, tensor in self.own_params(params).items()}

    def forget(self) -> None:
        self._factors_here = None

    def move(self, arrays: Sequence[Vector]) -> None:
        self._inputs.update(zip(self.moving, arrays, strict=True))

    def values(self) -> Vector:
        factors = self._factors()
        if not isinstance(self._data, InverseTimes):
            return factors.info if self._data.name == "info" else factors.slogdet()
        right = self._inputs[self._node.args[0]]
        if self._node.active and not self.is_affine and factors.is_regular and not np.count_nonzero(right):
            return np.zeros(self.height)  # a term of the expansion, which is there for its derivatives
        return self._solve(right)

    def vjp(self, seed: Vector) -> list[Vector]:
        factors, seed = self._factors(), seed.reshape(self._batch, self._size, -1)
        found = factors.solve(seed, not self._data.transposed)
        if not factors.is_regular:  # a system that is not used may be singular
            found = np.where(seed.any(1, keepdims=True), found, 0.0)
        return [found.reshape(self._batch, -1).take(self._data.places, 1).reshape(-1)]

    def jvp(self, direction: Sequence[Vector]) -> Vector:
        return self._solve(direction[0])

    def hvp(self, seed: Vector, direction: Sequence[Vector]) -> list[Vector]:
        return [np.zeros(self.width)]

    def hessian_block(self) -> SparseBlock:
        return _EMPTY

    def jacobian_block(self, wanted: Mask) -> SparseBlock:
        data, batch, size = self._data, self._batch, self._size
        if data.is_stationary:
            return _EMPTY
        sides, columns = np.divmod(data.places, data.width)  # of each input, in the right side
        is_wanted = wanted.reshape(batch, size, -1).any(0)
        is_entry = self._factorisation.inverse_pattern(sides, data.transposed) & is_wanted[:, columns]
        check_size(batch * np.count_nonzero(is_entry), order=1)
        rows, inputs = np.nonzero(is_entry)
        # One solve gives a column of the inverse, and one transposed solve a row. The fewer are taken.
        by_rows = int(is_entry.any(1).sum()) < len(np.unique(sides))
        solved, read = (rows, sides[inputs]) if by_rows else (sides[inputs], rows)
        solved, which = np.unique(solved, return_inverse=True)
        picks = which * size + read

        def compute() -> Vector:
            units = np.zeros((len(solved), size))
            units[np.arange(len(solved)), solved] = 1.0
            found = self._factors().solve(units.T[None], data.transposed != by_rows)
            return found.mT.reshape(batch, -1).take(picks, 1).reshape(-1)

        matrices = np.arange(batch)[:, None]
        outputs = matrices * size * data.width + rows * data.width + columns[inputs]
        return SparseBlock(outputs.reshape(-1), (matrices * len(sides) + inputs).reshape(-1), compute)

    def _factors(self) -> AnyFactors:
        if self._factors_here is None:
            self._factors_here = self._factorisation.at(self._inputs[self._node.args[-1]], self.is_affine)
        return self._factors_here

    def _solve(self, values: Vector) -> Vector:
        right = np.zeros((self._batch, self._size * self._data.width))
        right[:, self._data.places] = values.reshape(self._batch, -1)
        return self._factors().solve(right.reshape(self._batch, self._size, -1), self._data.transposed).reshape(-1)


def _as_array(tensor: Tensor) -> Vector:
    return tensor.double().numpy(force=True).reshape(-1)
