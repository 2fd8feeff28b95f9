"""The Hessian, Gauss-Newton, Fisher and Jacobian operators.

No matrix is formed. With J the Jacobian of the model's outputs in its weights, a product with v is:

    Hessian                  the gradient of (gradient of the loss · v), by double backward (Pearlmutter)
    Gauss-Newton, Fisher     Jᵀ (M (J v)): a jvp, a matrix M in the outputs that losses.py gives, and a vjp
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from scipy.sparse.linalg import LinearOperator
from torch import Tensor, nn

from nlpbridge.curvature.batches import CHANGED, Batches
from nlpbridge.curvature.closed_forms import as_loss
from nlpbridge.curvature.losses import CustomLoss, LossFunction
from nlpbridge.curvature.network import Network
from nlpbridge.curvature.operator import TorchOperator
from nlpbridge.errors import ModelError
from nlpbridge.pytorch.autograd_products import Linearization, flat, vjp
from nlpbridge.pytorch.torch_internals import outside_inference

logger = logging.getLogger(__name__)

MatrixKind = Literal["hessian", "gauss_newton", "fisher", "empirical_fisher"]
BatchProduct = Callable[[Sequence[Tensor]], list[Tensor]]


def hessian(model: nn.Module, loss: LossFunction, data: Any) -> LinearOperator:
    """The Hessian of `loss(model(inputs), targets)` in the trainable parameters, as they are now.

    `data` is one `(inputs, targets)` pair, whose forward pass is then shared by all products, or an
    iterable of them, which stands for all its batches joined into one. The operator's `@` takes a
    NumPy array, or a tensor, for which it returns a tensor on the model's device and in its dtype.
    """
    return _operator(model, loss, data, "hessian")


def gauss_newton(model: nn.Module, loss: LossFunction, data: Any) -> LinearOperator:
    """The generalised Gauss-Newton matrix Jᵀ H J: J is the model's Jacobian and H the loss's Hessian in the outputs.

    Arguments and result are as for `hessian`. With `NLLLoss`, the model's final log-softmax counts as part of the loss.
    """
    return _operator(model, loss, data, "gauss_newton")


def fisher(model: nn.Module, loss: LossFunction, data: Any, *, empirical: bool = False) -> LinearOperator:
    """The exact Fisher information of the distribution that the model predicts, summed or averaged like the loss.

    With `empirical=True` it is Σ g gᵀ over the samples' own loss gradients instead, likewise averaged.
    Arguments and result are otherwise as for `hessian`.
    """
    return _operator(model, loss, data, "empirical_fisher" if empirical else "fisher")


def jacobian(model: nn.Module, inputs: Any) -> LinearOperator:
    """The Jacobian J of the flattened `model(inputs)` in the trainable parameters: `J @ v` and `J.T @ w`.

    `inputs` is one batch, or a list or loader of batches in a fixed order, whose targets are ignored.
    """
    with outside_inference():
        matrix = OutputJacobian(Network(model, second_order=False), Batches(inputs, with_targets=False))
    network = matrix.network
    return TorchOperator((sum(matrix.sizes), network.size), matrix.jvp, matrix.vjp, network.dtype, network.device)


def _operator(model: nn.Module, loss: LossFunction, data: Any, kind: MatrixKind) -> LinearOperator:
    with outside_inference():
        network = Network(model, second_order=kind == "hessian")
        matrix = Curvature(network, loss, Batches(data, with_targets=True), kind)
    return TorchOperator((network.size, network.size), matrix.times, matrix.times, network.dtype, network.device)


class Curvature:
    """A symmetric matrix that is a sum over batches. One batch's graph is kept; of several, one is alive at a time."""

    def __init__(self, network: Network, loss: LossFunction, batches: Batches, kind: MatrixKind) -> None:
        self._network = network
        self._loss = as_loss(loss, network.adopt)
        self._batches = batches
        self._kind = kind
        self._kept: BatchProduct | None = None
        self._survey()

    def times(self, vectors: Tensor) -> Tensor:
        """The products with each row of `vectors`."""
        products = self._times(vectors)
        if not self._network.turns_to_strong_zeros(vectors, products):
            return products
        self._loss.strong_zeros = True
        if self._kept is not None:
            self._kept = self._prepare(self._network(self._only_batch[0]), self._only_batch[1])
        return self._times(vectors)

    def _times(self, vectors: Tensor) -> Tensor:
        if self._kept is not None:
            return self._scale * self._apply(self._kept, vectors)
        products, sums = torch.zeros_like(vectors), []
        for _, outputs, targets in self._run():
            sums.append(self._loss.batch_sum(outputs.detach(), targets).detach())
            products += self._apply(self._prepare(outputs, targets), vectors)
            del outputs
        # The loss is a checksum: it shows whether this pass saw the same data and model as the first.
        if not abs(sum(torch.stack(sums).tolist()) - self._loss_sum) <= self._loss_sum_tolerance:
            raise ModelError(CHANGED)
        return self._scale * products

    def _run(self) -> Iterator[tuple[Any, Tensor, Tensor]]:
        for inputs, targets in self._batches:
            yield inputs, self._network(inputs), self._network.adopt(targets)

    def _survey(self) -> None:
        """Go through the data once, to refuse what would go wrong and to find what a mean divides by."""
        loss = self._loss
        sums: list[float] = []
        counts: list[float] = []
        must_split_loss = not self._batches.is_single or self._kind == "empirical_fisher"
        for inputs, outputs, targets in self._run():
            if outputs.ndim == 0:
                raise ModelError("model's outputs need a batch dimension")
            if isinstance(loss, CustomLoss) and must_split_loss:
                loss.infer_reduction(outputs, targets)
            batch_sum = loss.batch_sum(outputs.detach().requires_grad_(), targets)
            if not batch_sum.isfinite():
                raise ModelError(f"loss is {batch_sum.item()} on batch {len(sums)}, so it has no curvature there")
            count = loss.observations if self._kind == "fisher" else loss.count
            counts.append(count(outputs, targets))
            sums.append(batch_sum.item())
            if len(sums) == 1:
                self._check(inputs, outputs, targets, batch_sum)
            del outputs, batch_sum
        if loss.is_mean and sum(counts) == 0:
            raise ModelError("loss is a mean over nothing: every target is ignored or has no weight")
        self._scale = 1 / sum(counts) if loss.is_mean else 1.0
        self._loss_sum = sum(sums)
        self._loss_sum_tolerance = torch.finfo(self._network.dtype).eps ** 0.5 * (sum(map(abs, sums)) + 1e-3)

    def _check(self, inputs: Any, outputs: Tensor, targets: Tensor, batch_sum: Tensor) -> None:
        self._network.refuse_direct_use(batch_sum)
        self._network.check(inputs, outputs)
        if isinstance(self._loss, CustomLoss):
            self._loss.check(outputs, targets, order=2 if self._kind in ("hessian", "gauss_newton") else 1)
        product = self._prepare(outputs, targets)
        if self._batches.is_single:
            self._kept, self._only_batch = product, (self._network.adopt(inputs), targets)
        else:
            logger.debug("each %s product runs the model again, as the data is not a single batch", self._kind)

    def _prepare(self, outputs: Tensor, targets: Tensor) -> BatchProduct:
        weights = self._network.weights
        if self._kind == "hessian":
            batch_sum = self._loss.batch_sum(outputs, targets)
            gradient = vjp([batch_sum], weights, [torch.ones_like(batch_sum)], create_graph=True)
            return lambda directions: vjp(gradient, weights, directions)
        loss = self._loss
        middle = {"gauss_newton": loss.hessian, "fisher": loss.fisher, "empirical_fisher": loss.empirical_fisher}
        in_outputs = middle[self._kind](outputs.detach(), targets)
        model = Linearization(outputs, weights)
        return lambda directions: model.vjp(in_outputs(model.jvp(directions)))

    def _apply(self, product: BatchProduct, vectors: Tensor) -> Tensor:
        return torch.stack([flat(product(self._network.split(vector))) for vector in vectors])


class OutputJacobian:
    """The model's Jacobian, with one block of rows per batch."""

    def __init__(self, network: Network, batches: Batches) -> None:
        self.network = network
        self.sizes: list[int] = []
        self._batches = batches
        self._kept: Linearization | None = None
        self._outputs: list[Tensor] = []
        if not batches.is_single:
            logger.debug("each Jacobian product runs the model again, as the inputs are not a single batch")
        for inputs, _ in batches:
            outputs = network(inputs)
            if not self.sizes:
                network.check(inputs, outputs)
            if batches.is_single:
                self._kept, self._only_inputs = Linearization(outputs, network.weights), network.adopt(inputs)
            self.sizes.append(outputs.numel())
            self._outputs.append(outputs.detach())
            del outputs

    def jvp(self, vectors: Tensor) -> Tensor:
        """J times each row of `vectors`."""
        products = vectors.new_empty(len(vectors), sum(self.sizes))
        blocks = products.split(self.sizes, dim=1)

        def fill(index: int, model: Linearization) -> None:
            for row, vector in enumerate(vectors):
                blocks[index][row] = model.jvp(self.network.split(vector)).reshape(-1)

        self._visit(fill)
        return self.jvp(vectors) if self._turns_to_strong_zeros(vectors, products) else products

    def vjp(self, vectors: Tensor) -> Tensor:
        """Jᵀ times each row of `vectors`."""
        products = vectors.new_zeros(len(vectors), self.network.size)
        blocks = vectors.split(self.sizes, dim=1)

        def add(index: int, model: Linearization) -> None:
            for row, weight in enumerate(blocks[index]):
                products[row] += flat(model.vjp(weight.reshape(model.output.shape)))

        self._visit(add)
        return self.vjp(vectors) if self._turns_to_strong_zeros(vectors, products) else products

    def _turns_to_strong_zeros(self, vectors: Tensor, products: Tensor) -> bool:
        turns = self.network.turns_to_strong_zeros(vectors, products)
        if turns and self._kept is not None:
            self._kept = Linearization(self.network(self._only_inputs), self.network.weights)
        return turns

    def _visit(self, action: Callable[[int, Linearization], None]) -> None:
        if self._kept is not None:
            action(0, self._kept)
            return
        visited = 0
        for inputs, _ in self._batches:
            outputs = self.network(inputs)
            self._require_same(visited, outputs.detach())
            action(visited, Linearization(outputs, self.network.weights))
            visited += 1
            del outputs
        if visited != len(self.sizes):
            raise ModelError(CHANGED)

    def _require_same(self, index: int, outputs: Tensor) -> None:
        if index < len(self._outputs) and outputs.shape == self._outputs[index].shape:
            tolerance, size = torch.finfo(outputs.dtype).eps ** 0.5, outputs.nan_to_num(0.0, 0.0, 0.0).abs().mean()
            if torch.allclose(outputs, self._outputs[index], tolerance, tolerance * float(size), equal_nan=True):
                return
        raise ModelError("the batches changed between products; a Jacobian's rows need a fixed order: do not shuffle")
