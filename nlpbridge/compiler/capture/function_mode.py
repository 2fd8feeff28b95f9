"""The conventions under which every user function runs: float64, no randomness, no endless loop.

A `TorchFunctionMode` sees each call of PyTorch's Python interface before it runs, and can change it:

    x @ w               a float32 `w` is replaced by a float64 copy
    x.float()           becomes x.double()
    torch.rand(3)       is an error that names the line

The mode adds Python overhead to every call. So `Needs` remembers whether it changed anything, and a function that
follows the conventions by itself is later run without it.
"""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nlpbridge.compiler.capture import faults, patches, torch_internals
from nlpbridge.compiler.capture.rewrites import REWRITES
from nlpbridge.compiler.capture.torch_internals import names

logger = logging.getLogger(__name__)

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]

# Turns a loop that never ends into an error. A run this long already takes seconds, and a solver needs many runs.
MAX_OPERATIONS = 2_000_000

WIDER = {
    torch.float32: torch.float64,
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.complex64: torch.complex128,
}
# Calls that concern the tensor itself, not its values, so they must get the user's own object.
_ABOUT_THE_OBJECT = names(
    "__set__ __hash__ __len__ requires_grad_ register_hook retain_grad size dim numel data_ptr untyped_storage "
    "shape ndim device grad grad_fn is_leaf requires_grad is_cuda layout is_sparse __deepcopy__"
)
_NARROWING_CASTS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble", "chalf": "cdouble"}
_ALWAYS_RANDOM = names(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli bernoulli_ normal normal_ uniform_ "
    "multinomial poisson exponential_ random_ cauchy_ log_normal_ geometric_ gumbel_softmax binomial "
    "_standard_gamma _sample_dirichlet"
)
_DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
# Singular vectors and eigenvectors are unique only up to sign or phase. PyTorch's derivatives are right only if the
# function does not depend on that choice, so one that calls these is checked against finite differences.
_AMBIGUOUS = names("svd linalg_svd linalg_eig")
# The rewrites that change what a plain run does. The others only help differentiation.
_REWRITES_SEEN_IN_VALUES = names("linspace cdist tensor instance_norm")
# Calls that hand a tensor's values to code outside PyTorch.
EXPORTS = names("tolist numpy __array__ __dlpack__ __cuda_array_interface__ apply_ map_")


@dataclass
class Needs:
    """What a function has been seen to need, beyond plain PyTorch without gradients."""

    function_mode: bool = False  # its values differ, or may differ, without the mode
    autograd: bool = False  # it calls autograd.grad itself
    numpy_operands: bool = False  # it combines tensors with NumPy arrays
    gradcheck: bool = False  # a gradcheck of the whole function, even if it is compiled
    many_operations: bool = False  # it is long, but has been seen to end

    def require_function_mode(self, name: str, reason: str) -> None:
        if not self.function_mode:
            self.function_mode = True
            logger.debug("%s needs the function mode in every plain run, as it %s", faults.function_label(name), reason)


def call_name(func: Any) -> str:
    """The name of a function, or of the property that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


class FunctionMode(TorchFunctionMode):
    """Runs one evaluation of a function. Subclasses look at each call in `observe`."""

    def __init__(self, name: str, needs: Needs) -> None:
        super().__init__()
        self.name, self.needs = name, needs
        self.most_operations = MAX_OPERATIONS
        self._operations = 0
        self._widened: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._batch_counters: list[Tensor] = []

    @contextmanager
    def running(self, numpy_operands: bool = False) -> Iterator[None]:
        arrays = patches.NUMPY_OPERANDS if numpy_operands or self.needs.numpy_operands else nullcontext()
        try:
            with torch_internals.uncompiled(), arrays, patches.intercepted_by(self), self:
                yield
        finally:
            for counter in self._batch_counters:
                counter.sub_(1)

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make one call, whose arguments are in double precision already."""
        return func(*args, **kwargs)

    def too_long(self) -> BaseException:
        return faults.model_error(
            self.name,
            f"the function has run more than {MAX_OPERATIONS:,} tensor operations, which is the limit",
            "Look for a loop that never ends, or replace a long loop by operations on whole tensors.",
        )

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for `function.apply` of a custom autograd.Function."""
        with torch_internals.no_function_modes():
            args = self._widen(args)
        return torch_internals.apply_function(function, args, kwargs)

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward pass of a custom Function, whether or not `apply_custom` saw its call."""
        return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = call_name(func)
        if name in _ABOUT_THE_OBJECT:
            return self.observe(name, func, args, kwargs or {})
        self._operations += 1
        if self._operations > self.most_operations:
            raise self.too_long()
        args = self._widen(args)
        kwargs = {key: self._widen(value) for key, value in kwargs.items()} if kwargs else {}
        if name in _SPECIAL and not torch_internals.is_operator(func):
            func = self._special(name, func, args, kwargs)
        result = self.observe(name, func, args, kwargs)
        if type(result) is Tensor and result.dtype in WIDER and name != "lift_fresh.default":
            return self._redo_in_double(name, func, args, kwargs, result)
        return result

    def _special(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The function to call in place of `func`."""
        if name in _ALWAYS_RANDOM or (name in _DROPOUTS and kwargs.get("training") and kwargs.get("p")):
            raise faults.model_error(self.name, f"`{name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW)
        if name == "backward":
            raise faults.model_error(
                self.name,
                "`backward()` writes to .grad, from where a value cannot be differentiated",
                "Use torch.autograd.grad(..., create_graph=True).",
            )
        if name == "add_" and args[0].dtype == torch.long and _called_by_batch_norm():
            # Batch normalisation counts its calls in training mode; `running` undoes that.
            self.needs.require_function_mode(self.name, "uses batch normalisation in training mode")
            self._batch_counters.append(args[0])
        if name in _AMBIGUOUS:
            self.needs.gradcheck = True
        if name in _NARROWING_CASTS:
            self.needs.require_function_mode(self.name, "casts to a lower precision")
            return getattr(Tensor, _NARROWING_CASTS[name])
        if name in REWRITES:
            if name in _REWRITES_SEEN_IN_VALUES:
                self.needs.require_function_mode(self.name, f"calls `{name}`")
            return lambda *args, **kwargs: REWRITES[name](func, *args, **kwargs)
        return func

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._wide_copy(value) if value.dtype in WIDER or value.is_inference() else value
        if type(value) in (tuple, list):
            return type(value)([self._widen(item) for item in value])
        if type(value) is torch.dtype and value in WIDER:
            self.needs.require_function_mode(self.name, "asks for a dtype of lower precision")
            return WIDER[value]
        return value

    def _wide_copy(self, tensor: Tensor) -> Tensor:
        """A copy in double precision that autograd may save.

        There is one per evaluation, so that writes to it and gradients with respect to it add up.
        """
        self.needs.require_function_mode(self.name, "uses a tensor of lower precision, or one made in inference mode")
        known = self._widened.get(id(tensor))
        if known is None or known[1] != torch_internals.version(tensor):
            with torch.set_grad_enabled(self.needs.autograd or torch.is_grad_enabled()):
                copy = tensor.to(WIDER.get(tensor.dtype, tensor.dtype), copy=True)
            known = self._widened[id(tensor)] = (tensor, torch_internals.version(tensor), copy)
        return known[2]

    def _redo_in_double(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Any:
        """Repeat a call whose result took the default dtype, being made from Python numbers or integer tensors."""
        self.needs.require_function_mode(self.name, "makes a tensor of the default dtype")
        wide = WIDER[result.dtype]
        if any(isinstance(arg, Tensor) for arg in args):
            args = [arg.double() if isinstance(arg, Tensor) and name != "where" else arg for arg in args]
            if name == "where":
                args[1:] = [torch.as_tensor(arg, dtype=wide, device=result.device) for arg in args[1:]]
        else:
            kwargs = {**kwargs, "dtype": wide}
        try:
            return self.observe(name, func, args, kwargs).to(wide)
        except (TypeError, RuntimeError):
            return result.to(wide)


_SPECIAL = frozenset({*_ALWAYS_RANDOM, *_DROPOUTS, *_AMBIGUOUS, *_NARROWING_CASTS, *REWRITES, "backward", "add_"})


def _called_by_batch_norm() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename == __file__:
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename == torch.nn.modules.batchnorm.__file__


def run_plainly(
    name: str, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Tensor:
    """The function's value, with no graph behind it. It gets copies, which it may overwrite."""
    with torch.inference_mode(False), torch.no_grad():
        return run_on_own(name, function, needs, [leaf.clone() for leaf in variables], params)


def run_on_own(
    name: str, function: Function, needs: Needs, variables: Sequence[Tensor], params: Sequence[Tensor]
) -> Tensor:
    """`run_plainly` for a caller who has turned gradients off, and made these variables for this run alone."""
    params = [leaf.clone() for leaf in params]
    with torch.enable_grad() if needs.autograd else nullcontext():
        if needs.autograd:
            variables = [leaf.requires_grad_().clone() for leaf in variables]
        with FunctionMode(name, needs).running() if needs.function_mode or needs.numpy_operands else nullcontext():
            result = function(variables, params)
    return result.detach().double()
