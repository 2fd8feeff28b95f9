"""Interception of what PyTorch's modes cannot see: custom Functions, `torch.cond`, NumPy and SciPy operands, and
what PyTorch's own hooks store in a module.

A patch exists only while some thread runs a user's function, and acts only on such threads.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

from nlpbridge import process
from nlpbridge.pytorch import faults, torch_internals
from nlpbridge.pytorch.masked_arrays import require_unmasked_operand

logger = logging.getLogger(__name__)

_ABSENT = object()
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul", "mod", "floordiv", "and", "or")
_BINARY_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
_BINARY_METHODS += ["__lt__", "__le__", "__gt__", "__ge__"]


class _Running(threading.local):
    mode: Any = None  # the FunctionMode of the function that this thread is running


_running = _Running()


def running_mode() -> Any:
    """The FunctionMode of the function that this thread is running, or None."""
    return _running.mode


def _patch(
    *wrappers: tuple[Any, str, Callable[[Any], Any]], afterwards: Callable[[], None] | None = None
) -> process.Setting:
    """Each wrapper is an owner, an attribute's name, and what makes the replacement from the original."""

    def change(_: list[Any]) -> None:
        for owner, name, wrap in wrappers:
            setattr(owner, name, wrap(getattr(owner, name)))

    def restore(originals: list[Any]) -> None:
        for (owner, name, _), original in zip(wrappers, originals, strict=True):
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)
        if afterwards is not None:
            afterwards()

    return process.Setting(lambda: [vars(owner).get(name, _ABSENT) for owner, name, _ in wrappers], change, restore)


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    if _running.mode is None or torch_internals.under_func_transform():
        return torch_internals.apply_function(function, args, kwargs)
    return _running.mode.intercept_apply(function, args, kwargs)


def _function_attribute(function: type, name: str) -> Any:
    """Attribute look-up on a custom Function's class, which wraps `forward`.

    After `sine = Sine.apply` at import time, `sine(x)` bypasses the patched `apply`. It still looks up `forward`.
    """
    found = type.__getattribute__(function, name)
    if name != "forward" or _running.mode is None or not _running.mode.watches_forward:
        return found
    if torch_internals.under_func_transform():
        return found

    @wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _running.mode is None or torch.is_grad_enabled():  # called directly, since `apply` turns gradients off
            return found(*args, **kwargs)
        context = args[: torch_internals.forward_takes_context(function)]
        return _running.mode.forward_custom(function, partial(found, *context), args[len(context) :], kwargs)

    return forward


def _cond_as_branch(original: Callable[..., Any]) -> Callable[..., Any]:
    def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
        if _running.mode is None:
            return original(pred, true_fn, false_fn, operands)
        _running.mode.changes_values("calls `torch.cond`")
        return true_fn(*operands) if pred else false_fn(*operands)

    return cond


def _note_foreign_operand() -> None:
    if not _running.mode.needs.numpy_operands:
        _running.mode.needs.numpy_operands = True
        name = faults.function_label(_running.mode.name)
        logger.debug("%s needs the function mode in every plain run, as it has NumPy operands", name)


def _operand(array: Any, beside: Tensor) -> Tensor:
    _note_foreign_operand()
    require_unmasked_operand(array, _running.mode.name)
    tensor = torch.as_tensor(np.array(array), device=beside.device)
    is_real = tensor.dtype != torch.bool and beside.is_floating_point() and not tensor.is_complex()
    return tensor.double() if is_real else tensor


def _accepting_arrays(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray) and other.dtype.kind in "biufc" and _running.mode is not None:
            other = _operand(other, self)
        return original(self, other)

    return method


def _refusing_masks(original: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """For `torch.from_numpy`, which no mode sees."""

    def from_numpy(array: Any) -> Tensor:
        if _running.mode is not None and isinstance(array, np.ma.MaskedArray):
            _note_foreign_operand()  # so that later runs look at the mask too
            require_unmasked_operand(array, _running.mode.name)
        return original(array)

    return from_numpy


def _sparse_times(matrix: Any, x: Tensor) -> Tensor:
    """`matrix @ x`, in operations that keep the matrix's pattern and have derivatives of every order."""
    if not x.ndim:
        return _entry_by_entry(matrix, x)
    if matrix.ndim != 2 or x.ndim not in (1, 2) or matrix.shape[1] != len(x):
        raise ValueError(f"A sparse matrix of shape {matrix.shape} cannot multiply a tensor of shape {tuple(x.shape)}.")
    entries = matrix.tocoo()
    rows, columns = (torch.as_tensor(index.astype(np.int64), device=x.device) for index in (entries.row, entries.col))
    terms = _operand(entries.data, x).reshape(-1, *[1] * (x.ndim - 1)) * x[columns]
    return terms.new_zeros(matrix.shape[0], *x.shape[1:]).index_add(0, rows, terms)


def _times_sparse(matrix: Any, x: Tensor) -> Tensor:
    return _sparse_times(matrix.T, x.t()).t() if x.ndim else _entry_by_entry(matrix, x)


def _entry_by_entry(matrix: Any, x: Tensor) -> Tensor:
    return _operand(matrix.toarray(), x) * x


def _accepting_tensors(product: Callable[[Any, Tensor], Tensor], original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if isinstance(other, Tensor) and _running.mode is not None:
            return product(self, other)
        return original(self, other)

    return method


# By module and name: the table that held a tensor before one of PyTorch's hooks replaced it, and that tensor.
_replaced: dict[tuple[int, str], tuple[dict[str, Any], Tensor]] = {}


def _noting_replacements(original: Callable[..., None]) -> Callable[..., None]:
    """Pruning, `weight_norm` and `spectral_norm` store a new tensor in the module at each call."""

    def set_attribute(module: nn.Module, name: str, value: Any) -> None:
        caller = sys._getframe(1)
        while caller.f_code.co_name == "__setattr__" and caller.f_back is not None:  # a subclass's, such as an RNN's
            caller = caller.f_back
        if _running.mode is not None and caller.f_code.co_filename.startswith(faults.TORCH_HOOKS_FOLDER):
            for table in (vars(module), torch_internals.buffer_table(module)):
                if type(value) is Tensor and isinstance(table.get(name), Tensor):
                    _replaced.setdefault((id(table), name), (table, table[name]))
                    _running.mode.needs.module_hooks = True
        original(module, name, value)

    return set_attribute


def _put_back_replaced() -> None:
    for (_, name), (table, tensor) in _replaced.items():
        table[name] = tensor
    _replaced.clear()


def _sparse_wrappers() -> Iterator[tuple[Any, str, Callable[[Any], Any]]]:
    """For each of SciPy's classes that defines a product."""
    formats = [getattr(scipy.sparse, f"{name}_array") for name in ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")]
    products = {"__matmul__": _sparse_times, "dot": _sparse_times, "__rmatmul__": _times_sparse}
    products |= dict.fromkeys(("__mul__", "__rmul__"), _entry_by_entry)
    for owner in {base for kind in formats for base in kind.__mro__ if base.__module__.startswith("scipy.")}:
        yield from (
            (owner, name, partial(_accepting_tensors, products[name])) for name in products.keys() & vars(owner)
        )
    yield scipy.sparse.spmatrix, "__mul__", partial(_accepting_tensors, _sparse_times)
    yield scipy.sparse.spmatrix, "__rmul__", partial(_accepting_tensors, _times_sparse)


CONTROL_FLOW = _patch(
    (torch.autograd.Function, "apply", lambda _: classmethod(_apply)),
    (type(torch.autograd.Function), "__getattribute__", lambda _: _function_attribute),
    (torch, "cond", _cond_as_branch),
)
NUMPY_OPERANDS = _patch(
    *[(Tensor, name, _accepting_arrays) for name in _BINARY_METHODS if hasattr(Tensor, name)],
    *_sparse_wrappers(),
    (torch, "from_numpy", _refusing_masks),
)
MODULE_HOOKS = _patch((nn.Module, "__setattr__", _noting_replacements), afterwards=_put_back_replaced)


def _flags(*switches: tuple[Callable[[], bool], Callable[[bool], object], bool]) -> process.Setting:
    """Each switch is how to read a flag, how to set it, and the value that it is to have."""

    def put(values: list[bool]) -> None:
        for (_, write, _), value in zip(switches, values, strict=True):
            write(value)

    return process.Setting(
        lambda: [read() for read, _, _ in switches], lambda _: put([wanted for _, _, wanted in switches]), put
    )


# Fused attention and some of cuDNN's kernels have no second derivatives.
UNFUSED_ATTENTION = _flags(
    *[
        (
            getattr(torch.backends.cuda, f"{kind}_sdp_enabled"),
            getattr(torch.backends.cuda, f"enable_{kind}_sdp"),
            kind == "math",
        )
        for kind in ("math", "flash", "mem_efficient", "cudnn")
    ]
)
NO_CUDNN = _flags((lambda: torch.backends.cudnn.enabled, partial(setattr, torch.backends.cudnn, "enabled"), False))


def intercepted_by(mode: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`, sending this thread's intercepted calls to `mode`."""

    def work() -> Any:
        _running.mode = mode
        return function(*arguments)

    return process.followed_by(partial(setattr, _running, "mode", _running.mode), work)
