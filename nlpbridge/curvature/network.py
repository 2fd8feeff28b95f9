"""A module, held at the weights that it had when an operator was made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nlpbridge import process
from nlpbridge.curvature.convolution import LeanConvolutions
from nlpbridge.curvature.corrections import check_derivatives, run_corrected
from nlpbridge.errors import ModelError
from nlpbridge.modeling.module_substitution import Substitution, named_tensors, require_substitutable
from nlpbridge.pytorch import patches
from nlpbridge.pytorch.autograd_products import Linearization
from nlpbridge.pytorch.masked_arrays import require_unmasked


class Network:
    """Runs `model` on copies of its trainable parameters and buffers, so that neither side can disturb the other."""

    def __init__(self, model: nn.Module, second_order: bool) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        require_substitutable(model, "model")
        trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        kinds = {(weight.dtype, weight.device) for weight in trainable.values()}
        if not kinds:
            raise ModelError("model has no trainable parameters; call requires_grad_() on those that should count")
        if len(kinds) > 1:
            found = ", ".join(sorted(f"{dtype} on {device}" for dtype, device in kinds))
            raise ModelError(f"model's trainable parameters must share one dtype and device, but there are {found}")
        self.dtype, self.device = kinds.pop()
        if not self.dtype.is_floating_point:
            raise ModelError(f"model's trainable parameters must be real, not {self.dtype}")
        self.model = model
        self._second_order, self.strong_zeros = second_order, False
        self.originals = list(trainable.values())
        self.weights = [weight.detach().clone().requires_grad_() for weight in self.originals]
        self.size = sum(weight.numel() for weight in self.weights)
        self._names = list(trainable)
        self._buffers = {name: buffer.detach().clone() for name, buffer in model.named_buffers()}

    def __call__(self, inputs: Any) -> Tensor:
        """One forward pass. A tuple or list holds positional arguments, and a dict keyword arguments."""
        inputs = self.adopt(inputs)
        # Fused attention and cuDNN's recurrent layers have only first derivatives.
        settings = [patches.UNFUSED_ATTENTION]
        if self.device.type == "cuda" and self._has(nn.RNNBase):
            settings.append(patches.NO_CUDNN)
        modes = [LeanConvolutions(mixed=self._second_order)] if self._has(nn.Conv1d, nn.Conv2d, nn.Conv3d) else []
        forward, before = partial(self._forward, inputs, self.weights), self._generator_states()
        outputs = process.holding(settings, run_corrected, forward, self.weights, self.strong_zeros, *modes)
        if not all(map(torch.equal, before, self._generator_states())):
            raise ModelError("model draws random numbers, as dropout does in training mode; call model.eval() first")
        if not isinstance(outputs, Tensor) or not outputs.is_floating_point():
            kind = outputs.dtype if isinstance(outputs, Tensor) else type(outputs).__name__
            raise ModelError(f"model must return one real tensor, not {kind}; wrap it in a module that does")
        if not outputs.requires_grad:
            raise ModelError("model's outputs do not depend on its trainable parameters; look for detach or no_grad")
        return outputs

    def check(self, inputs: Any, outputs: Tensor) -> None:
        """Refuse a model whose products would be wrong. `outputs` are its results for `inputs`."""
        self.refuse_direct_use(outputs)
        Linearization(outputs, self.weights).require_second_derivative("model")
        order = 2 if self._second_order else 1
        check_derivatives("model", outputs, lambda at: self._forward(self.adopt(inputs), at), self.weights, order)

    def turns_to_strong_zeros(self, vectors: Tensor, products: Tensor) -> bool:
        """Switch strong zeros on if the products have a NaN that they might remove. Returns whether it did."""
        if self.strong_zeros or not products.isnan().any() or not vectors.isfinite().all():
            return False
        self.strong_zeros = True
        return True

    def _forward(self, inputs: Any, weights: Sequence[Tensor]) -> Any:
        args = () if isinstance(inputs, dict) else tuple(inputs) if isinstance(inputs, list) else (inputs,)
        keywords = inputs if isinstance(inputs, dict) else {}
        # Some layers write to their buffers in training mode.
        buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        named, own = dict(zip(self._names, weights, strict=True)) | buffers, named_tensors(self.model)
        positions = {id(own[name]): position for position, name in enumerate(named) if name in own}
        return Substitution(positions, list(named.values())).module(self.model)(*args, **keywords)

    def adopt(self, data: Any) -> Any:
        """A copy of `data` on the model's device, with floating-point tensors in the model's dtype."""
        if isinstance(data, np.ndarray):
            require_unmasked(data, "data")
            data = torch.from_numpy(data.copy())
        if isinstance(data, Tensor):
            return data.detach().to(self.device, self.dtype if data.is_floating_point() else data.dtype, copy=True)
        if isinstance(data, Mapping):
            return {name: self.adopt(part) for name, part in data.items()}
        if isinstance(data, tuple | list):
            return [self.adopt(part) for part in data]
        return data

    def refuse_direct_use(self, value: Tensor) -> None:
        """Refuse a value that reaches the module's own parameters: products would miss that dependence."""
        originals = [weight for weight in self.originals if weight.requires_grad]
        if not value.requires_grad or not originals:
            return
        gradients = torch.autograd.grad(value, originals, torch.ones_like(value), retain_graph=True, allow_unused=True)
        if any(gradient is not None for gradient in gradients):
            raise ModelError(
                "the model's parameters are used outside its registered attributes, as by weight decay inside the "
                "loss. Leave that term out and add its curvature (for weight decay, a multiple of the identity)."
            )

    def split(self, vector: Tensor) -> list[Tensor]:
        """A flat vector as tensors shaped like the weights."""
        parts = vector.split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    def _has(self, *kinds: type[nn.Module]) -> bool:
        return any(isinstance(part, kinds) for part in self.model.modules())

    def _generator_states(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self.device.type != "cpu":
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return states
