"""A stage for one node that a system's factorisation gives; ir/matrices/systems.py says how they combine.

A solve is linear in its right side, and has no derivative by the matrix. So its vjp is a transposed solve, its Jacobian
holds entries of the inverse, and its Hessian is empty.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nlpbridge.autograd_products import Linearization
from nlpbridge.compiler.autodiff.triplets import check_size
from nlpbridge.compiler.ir.graph import Node
from nlpbridge.compiler.ir.matrices.systems import Solve
from nlpbridge.compiler.lowering.partition import Region
from nlpbridge.compiler.stages.factors import Cholesky
from nlpbridge.compiler.stages.linear.factors import Factorisation, Factors
from nlpbridge.compiler.stages.stage import SparseBlock, Stage
from nlpbridge.nlp import Mask, Vector

_EMPTY = SparseBlock(np.zeros(0, np.int64), np.zeros(0, np.int64), lambda *_: np.zeros(0))


class LinearStage(Stage):
    def __init__(self, region: Region, factorisation: Factorisation) -> None:
        super().__init__(region, torch.device("cpu"))
        (self._node,) = region.outputs
        self._data, self._factorisation = self._node.data, factorisation
        self._batch, self._size = self._data.system.batch, self._data.system.size
        self.is_affine = self._node.args[-1].is_constant

    def outputs(self) -> list[Tensor]:
        if isinstance(self._data, Solve):
            right = self._value(self._node.args[0])
            if self._node.active and not self.is_affine and not right.any() and not self._factors().info.any():
                return [right.new_zeros(self.height)]  # a term of the expansion, which is there for its derivatives
            return [self._solve(right)]
        factors = self._factors()
        if self._data.name == "info":
            return [factors.info.double()]
        assert not isinstance(factors, Cholesky)
        return [torch.stack([factors.sign, factors.log_determinant()], 1)]

    def backward(self, seed: Tensor) -> list[Tensor]:
        seed = seed.view(self._batch, self._size, -1)
        found = self._factors().solve(seed, not self._data.transposed)
        found = torch.where((seed != 0).any(1, keepdim=True), found, 0.0)  # a system that is not used may be singular
        return [found.flatten(1)[:, self._data.places]]

    def jvp(self, direction: Sequence[Vector]) -> Vector:
        return self._solve(torch.from_numpy(direction[0]).view(self._batch, -1)).reshape(-1).numpy()

    def hvp(self, seed: Vector, direction: Sequence[Vector]) -> list[Vector]:
        return [np.zeros(self.width)]

    def linearize(self) -> Linearization:
        right, entries = map(self._value, self._node.args)
        with torch.enable_grad():
            leaf = right.detach().requires_grad_()
            return Linearization(self._data.function(leaf, entries).reshape(-1), [leaf])

    def gradcheck(self, order: int) -> None:
        """All its derivatives are nlpbridge's own."""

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
        picks = torch.from_numpy(which * size + read)

        def compute() -> Vector:
            units = torch.zeros(len(solved), size, dtype=torch.float64, device=self.device)
            units[np.arange(len(solved)), solved] = 1.0
            found = self._factors().solve(units.T.expand(batch, -1, -1), data.transposed != by_rows)
            return found.mT.flatten(1).index_select(1, picks).reshape(-1).numpy()

        matrices = np.arange(batch)[:, None]
        outputs = matrices * size * data.width + rows * data.width + columns[inputs]
        return SparseBlock(outputs.reshape(-1), (matrices * len(sides) + inputs).reshape(-1), compute)

    def _value(self, node: Node) -> Tensor:
        return node.tensor() if node.is_constant else self.inputs[node].to(self.device, torch.float64)

    def _factors(self) -> Factors:
        return self._factorisation.at(self._value(self._node.args[-1]), self.is_affine)

    def _solve(self, values: Tensor) -> Tensor:
        right = values.new_zeros(self._batch, self._size * self._data.width)
        right[:, self._data.places] = values
        return self._factors().solve(right.view(self._batch, self._size, -1), self._data.transposed)
