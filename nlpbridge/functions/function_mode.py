"""The conventions under which every user function runs: float64, no randomness, no endless loop.

A `TorchFunctionMode` sees each call of PyTorch's Python interface before it runs, and can change it:

    x @ w               a float32 `w` is replaced by a float64 copy
    x.float()           becomes x.double()
    torch.rand(3)       is an error that names the line, unless the function seeds the generator itself

The mode adds Python overhead to every call. So `Needs` remembers whether it changed anything, and a function that
follows the conventions by itself is later run without it.
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nlpbridge import process
from nlpbridge.errors import Line
from nlpbridge.functions.needs import Needs
from nlpbridge.loops.held import HeldCall
from nlpbridge.pytorch import faults, patches, scripts, torch_internals
from nlpbridge.pytorch.device_indices import IndexCheck
from nlpbridge.pytorch.precision import WIDER, Precision, holds_tensors, is_wide
from nlpbridge.pytorch.rewrites import AVOIDING_CUDNN, REWRITES, is_on_a_device
from nlpbridge.pytorch.torch_internals import names

Function = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]

# Turns a loop that never ends into an error. A run this long already takes seconds, and a solver needs many runs.
MAX_OPERATIONS = 2_000_000

# Calls that concern the tensor itself, not its values, so they must get the user's own object.
ABOUT_THE_OBJECT = names(
    "__set__ __hash__ __len__ requires_grad_ register_hook retain_grad size dim numel data_ptr untyped_storage "
    "shape ndim device grad grad_fn is_leaf requires_grad is_cuda layout is_sparse __deepcopy__"
)
_NARROWING_CASTS = {"float": "double", "half": "double", "bfloat16": "double", "cfloat": "cdouble", "chalf": "cdouble"}
_ALWAYS_RANDOM = names(
    "rand randn randint randperm rand_like randn_like randint_like bernoulli bernoulli_ normal normal_ uniform_ "
    "multinomial poisson exponential_ random_ cauchy_ log_normal_ geometric_ gumbel_softmax binomial "
    "_standard_gamma _sample_dirichlet"
)
_DROPOUTS = names("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu")
# Singular vectors and eigenvectors are unique only up to sign or phase. PyTorch's derivatives are right only if the
# function does not depend on that choice, so one that calls these is checked against finite differences.
_AMBIGUOUS = names("svd linalg_svd linalg_eig")
# The rewrites that change what a plain run does. The others only help differentiation.
_REWRITES_SEEN_IN_VALUES = names("linspace cdist tensor instance_norm")
# Calls that hand a tensor's values to code outside PyTorch.
EXPORTS = names("tolist numpy __array__ __dlpack__ __cuda_array_interface__ apply_ map_")
_ASSIGNMENTS = names("__setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__")
# The rewrites of these calls set PyTorch flags that all threads share, so each call holds its flag through process.py.
_FLAGS = {
    **dict.fromkeys(names("scaled_dot_product_attention multi_head_attention_forward"), patches.UNFUSED_ATTENTION),
    **dict.fromkeys(AVOIDING_CUDNN, patches.NO_CUDNN),
}
_FROM_DATA = names("tensor as_tensor asarray")  # rewritten only if the data holds tensors
_BATCH_NORM_FILE = torch.nn.modules.batchnorm.__file__
_WRITING = names("add_ normalize embedding embedding_bag")  # PyTorch's layers use these to change their own state
_SPECIAL = frozenset({*_DROPOUTS, *_AMBIGUOUS, *_NARROWING_CASTS, *REWRITES, *_WRITING, *_FLAGS, "backward"})
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_MORE_THAN_REWRITTEN = (_REWRITES_SEEN_IN_VALUES, _FROM_DATA, _AMBIGUOUS, _WRITING, _FLAGS, ABOUT_THE_OBJECT)


def call_name(func: Any) -> str:
    """The name of a function, or of the property that it reads."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name


@lru_cache(maxsize=4096)
def describe(func: Any) -> tuple[str, str, bool]:
    """A call's short name, its qualified name, and whether it is *ordinary*: one that the mode does not replace."""
    name = call_name(func)
    label = f"{getattr(func, '__module__', '')}.{getattr(func, '__qualname__', '')}.{name}"
    is_special = (name in _SPECIAL or name in _ALWAYS_RANDOM) and not torch_internals.is_operator(func)
    return name, label, not is_special and name not in ABOUT_THE_OBJECT


def is_permanent(func: Any) -> bool:
    """Whether it is one of PyTorch's own functions. Only those go into tables, which closures would fill up."""
    if isinstance(func, _BUILT_IN):
        return True
    return (
        type(func) is FunctionType and str(func.__module__).startswith("torch.") and "<locals>" not in func.__qualname__
    )


def is_only_rewritten(name: str) -> bool:
    """Whether all that the mode does to this call is to correct its derivatives."""
    return name in REWRITES and not any(name in others for others in _MORE_THAN_REWRITTEN)


def writes(name: str) -> bool:
    """Whether the call of this name writes to its first argument."""
    return (name.endswith("_") and not name.endswith("__")) or name in _ASSIGNMENTS


class FunctionMode(TorchFunctionMode):
    """Runs one evaluation of a function. Subclasses look at each call in `observe`."""

    differentiates = False  # whether derivatives will be taken of this run
    watches_forward = False  # whether `forward_custom` has work to do
    dispatch_mode: Any = None  # runs beneath this mode

    def __init__(self, needs: Needs) -> None:
        super().__init__()
        self.name, self.needs = needs.name, needs
        self.precision = Precision(needs.autograd)
        self.most_operations = MAX_OPERATIONS
        self.draws, self.has_new_draws, self.is_drawing = 0, False, False
        self.operations = 0
        self.change = ""  # in words, the first thing that made the mode change the function's values
        self._turns: Counter[Line] | None = None

    def run(self, function: Callable[..., Any], *arguments: Any, first_run: bool = False) -> Any:
        """Call `function` under this mode. A first run has every patch, to learn which of them later runs need."""
        settings = [*torch_internals.uncompiled(), patches.CONTROL_FLOW]
        if first_run or self.needs.numpy_operands:
            settings.append(patches.NUMPY_OPERANDS)
        if first_run or self.needs.module_hooks:
            settings.append(patches.MODULE_HOOKS)
        if self.differentiates:  # an exported or traced module's attention does not pass through the rewrites
            settings.append(patches.UNFUSED_ATTENTION)
        widens = self.needs.narrow_script and self.dispatch_mode is None
        beneath = scripts.Widening(self.precision) if widens else self.dispatch_mode
        under_modes = partial(torch_internals.under_modes, self, beneath, function, *arguments)
        work = partial(scripts.saving_wide, under_modes) if widens else under_modes
        for leaves in arguments if first_run else ():
            self.needs.note_device(leaves)
        if self.needs.index_check:
            work = partial(IndexCheck().run, work)
        try:
            result = process.holding(settings, patches.intercepted_by, self, work)
        finally:
            if self.precision.why_widened:
                self.changes_values(self.precision.why_widened)
        if first_run and isinstance(result, Tensor):
            self.needs.note_device([result])
        return result

    def changes_values(self, reason: str) -> None:
        """Note that the function's values would differ without the mode."""
        self.change = self.change or reason
        self.needs.require_function_mode(reason)

    def observe(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Make one call, whose arguments are in double precision already."""
        return func(*args, **kwargs)

    def reached_limit(self) -> None:
        """The function has run `most_operations`. Raise, or allow it more."""
        kind = "" if self.most_operations >= MAX_OPERATIONS else " in a `while` loop"
        raise faults.model_error(
            self.name,
            f"the function has run more than {self.most_operations:,} tensor operations, which is the limit{kind}",
            "Look for a loop that never ends, or replace a long loop by nb.scan or by operations on whole tensors.",
        )

    def hold(self, held: HeldCall) -> Tensor | None:
        """The result of an operation that holds a function, such as `scan`; None if it is to run as plain PyTorch."""
        needs = self.needs
        is_plain = needs.held is None or needs.autograd or self.differentiates or torch_internals.under_func_transform()
        return None if is_plain else needs.held(held, needs)

    def intercept_apply(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Stands in for `function.apply` of a custom autograd.Function."""
        with torch_internals.no_function_modes():
            narrow = self.precision.narrow_dtype(list(args))
        results = self.apply_custom(function, args, kwargs)
        if narrow is not None:
            with torch_internals.no_function_modes():
                self.precision.note_narrow(results, narrow)
        return results

    def apply_custom(self, function: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch_internals.no_function_modes():
            args = self.precision.widen(args)
        return torch_internals.apply_function(function, args, kwargs)

    def forward_custom(self, function: type, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The forward pass of a custom Function, whether or not `apply_custom` saw its call."""
        return forward(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, _, is_ordinary = describe(func)
        return self.handle(name, is_ordinary, func, args, kwargs)

    def handle(self, name: str, is_ordinary: bool, func: Any, args: Sequence[Any], kwargs: Any) -> Any:
        """Make one call in double precision, with any rewrite, and count it."""
        kwargs = kwargs or {}
        if not is_ordinary:
            if name in ABOUT_THE_OBJECT:
                return self.observe(name, func, args, kwargs)
            if name in _ALWAYS_RANDOM:
                return self._draw(name, func, args, kwargs)
        self.operations += 1
        if self.operations > self.most_operations:
            self.reached_limit()
        precision, narrow = self.precision, None
        must_widen = not is_wide(args) or (kwargs and not is_wide(kwargs.values()))
        if name == "dtype":
            precision.dtype_read = precision.plain_dtype(args[0])
        elif (must_widen or precision.narrow or precision.dtype_read) and name not in ("double", "cdouble"):
            narrow = precision.narrow_dtype([*args, *kwargs.values()])
        if must_widen:
            args, kwargs = precision.widen(args), {key: precision.widen(value) for key, value in kwargs.items()}
        if not is_ordinary:
            func = self.corrected(name, func, args, kwargs)
        result = self.observe(name, func, args, kwargs)
        if type(result) is Tensor and result.dtype in WIDER:
            return self.widened_result(name, func, args, kwargs, result)
        if narrow is not None:
            precision.note_narrow(result, narrow)
        elif precision.narrow and not writes(name):  # such as `w.double()`, which returns the widened tensor itself
            precision.narrow.pop(id(result), None)
        return result

    def widened_result(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if type(result) is not Tensor or result.dtype not in WIDER or name == "lift_fresh.default":
            return result
        wide = self._redo_in_double(name, func, args, kwargs, result)
        self.precision.note_narrow(wide, result.dtype)
        return wide

    def _draw(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Draw the numbers that plain PyTorch would, in its dtype, provided that every run draws the same."""
        self.changes_values("draws random numbers")
        self._require_same_draw(name, kwargs.get("generator") or torch.default_generator)
        self.draws, self.is_drawing = self.draws + 1, True
        try:
            plain = [arg.to(self.precision.plain_dtype(arg)) if isinstance(arg, Tensor) else arg for arg in args]
            drawn = self.observe(name, func, plain, kwargs)
        finally:
            self.is_drawing = False
        if writes(name):
            return drawn if plain[0] is args[0] else args[0].copy_(drawn)
        if not drawn.is_cpu and kwargs.get("generator") is None:  # the state that was compared is the CPU's
            raise faults.model_error(self.name, f"`{name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW)
        return drawn

    def _require_same_draw(self, name: str, generator: torch.Generator) -> None:
        line, self._turns = faults.user_line(), self._turns or Counter()
        self._turns[line] += 1
        with torch_internals.no_func_transforms():
            state = zlib.crc32(generator.get_state().numpy().data)
        self.has_new_draws |= (line, self._turns[line]) not in self.needs.draws
        if self.needs.draws.setdefault((line, self._turns[line]), state) != state:
            raise faults.model_error(self.name, f"`{name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW)

    def corrected(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The function to call in place of `func`."""
        if name in _DROPOUTS and kwargs.get("training") and kwargs.get("p", True):
            raise faults.model_error(self.name, f"`{name}` {faults.IS_RANDOM}", faults.FIX_THE_DRAW)
        if name == "backward":
            raise faults.model_error(
                self.name,
                "`backward()` writes to .grad, from where a value cannot be differentiated",
                "Use torch.autograd.grad(..., create_graph=True).",
            )
        if name in _AMBIGUOUS:
            self.needs.gradcheck = True
        if name in _NARROWING_CASTS:
            self.changes_values("casts to a lower precision")
            return getattr(Tensor, _NARROWING_CASTS[name])
        if name in _FROM_DATA and args and not holds_tensors(args[0]):
            return func
        if name in REWRITES:
            if name in _REWRITES_SEEN_IN_VALUES:
                self.changes_values(f"calls `{name}`")
            func = partial(REWRITES[name], func)
        if name in _WRITING:
            return self._sparing_the_layer(name, func, args, kwargs)
        if name in _FLAGS and (_FLAGS[name] is not patches.NO_CUDNN or is_on_a_device(args, kwargs)):
            return lambda *args, **kwargs: process.holding([_FLAGS[name]], partial(func, *args, **kwargs))
        return func

    def _sparing_the_layer(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A replacement for a call by which a layer changes its own state. The result is the same."""
        if name == "add_" and args[0].dtype == torch.long and faults.is_called_from(_BATCH_NORM_FILE):
            self.changes_values("uses batch normalisation in training mode")
            return Tensor.add  # the layer is counting its batches
        if name == "normalize" and kwargs.get("out") is not None and faults.is_called_from(faults.TORCH_HOOKS_FOLDER):
            self.changes_values("uses spectral normalisation in training mode")
            return lambda *args, **kwargs: func(*args, **kwargs | {"out": None})
        if name.startswith("embedding") and kwargs.get("max_norm") is not None:
            self.changes_values("uses an embedding that rescales its weights")
            return lambda indices, weight, *args, **kwargs: func(indices, weight.clone(), *args, **kwargs)
        return func

    def _redo_in_double(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> Any:
        """Repeat a call whose result took the default dtype, being made from Python numbers or integer tensors."""
        self.changes_values("makes a tensor of the default dtype")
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
