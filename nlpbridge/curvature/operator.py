"""A SciPy linear operator whose products are computed by PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.sparse import issparse
from scipy.sparse.linalg import LinearOperator
from torch import Tensor

from nlpbridge.pytorch.masked_arrays import require_unmasked
from nlpbridge.pytorch.torch_internals import outside_inference

# Takes vectors as the rows of a matrix, and returns their products as rows.
RowProducts = Callable[[Tensor], Tensor]


class TorchOperator(LinearOperator):
    """A real matrix known by its products. NumPy in gives NumPy out; a tensor gives a tensor on the model's device."""

    def __init__(
        self,
        shape: tuple[int, int],
        product: RowProducts,
        transposed: RowProducts,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(np.float64 if dtype == torch.float64 else np.float32, shape)
        self._product = product
        self._transposed = transposed
        self._torch_dtype = dtype
        self._device = device

    def dot(self, x: Any) -> Any:
        """This matrix times a vector, a matrix or another operator."""
        return self._times_tensor(x) if isinstance(x, Tensor) else super().dot(x)

    def matvec(self, x: Any) -> Any:
        """This matrix times a vector."""
        return self._times_tensor(x) if isinstance(x, Tensor) else super().matvec(x)

    def rmatvec(self, x: Any) -> Any:
        """This matrix's transpose times a vector."""
        return self.T.matvec(x)

    def __matmul__(self, x: Any) -> Any:
        return self._times_tensor(x) if isinstance(x, Tensor) else super().__matmul__(x)

    def __rmatmul__(self, x: Any) -> Any:
        return (self.T @ x.t()).t() if isinstance(x, Tensor) else super().__rmatmul__(x)

    def _times_tensor(self, x: Tensor) -> Tensor:
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise ValueError(f"expected a vector or matrix with {self.shape[1]} rows, got shape {tuple(x.shape)}")
        if x.is_complex():
            return self._times_tensor(x.real) + 1j * self._times_tensor(x.imag)
        return LinearMap.apply(x.to(self._device, self._torch_dtype), self)

    def _multiply(self, x: Tensor) -> Tensor:
        rows = x.detach()[None] if x.ndim == 1 else x.detach().T
        if len(rows) == 0:
            return x.new_zeros(self.shape[0], 0)
        with outside_inference():  # autograd records, whatever mode the caller is in
            products = self._product(rows.contiguous())
        return products[0] if x.ndim == 1 else products.T

    def _matmat(self, x: Any) -> Any:
        require_unmasked(x, "The operand")
        dense = np.array(x.toarray() if issparse(x) else x, order="C")
        product = self._times_tensor(torch.from_numpy(dense)).cpu()
        return (product.float() if product.element_size() < 4 else product).numpy()

    def _adjoint(self) -> TorchOperator:
        return TorchOperator(self.shape[::-1], self._transposed, self._product, self._torch_dtype, self._device)

    _transpose = _adjoint


class LinearMap(torch.autograd.Function):
    """An operator's product, differentiable in the vector. The matrix is a constant."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, operator: TorchOperator) -> Tensor:
        ctx.operator = operator
        product = operator._multiply(x)
        # Autograd forbids changing a view in place if a custom Function returned it.
        return product.detach()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        return ctx.operator.T @ weight, None
