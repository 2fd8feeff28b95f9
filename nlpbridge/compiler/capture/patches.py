"""Interception of what PyTorch's modes cannot see: custom Functions, `torch.cond` and NumPy operands.

A patch exists only while some thread runs a user's function, and acts only on such threads.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture import faults, torch_internals

logger = logging.getLogger(__name__)

_ABSENT = object()
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul", "mod", "floordiv", "and", "or")
_BINARY_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
_BINARY_METHODS += ["__lt__", "__le__", "__gt__", "__ge__"]


class _Running(threading.local):
    mode: Any = None  # the FunctionMode of the function that this thread is running


_running = _Running()


class Patch:
    """Attributes that are replaced for as long as anyone holds the patch."""

    def __init__(self, replacements: Callable[[], list[tuple[Any, str, Any]]]) -> None:
        self._replacements = replacements
        self._originals: list[tuple[Any, str, Any]] = []
        self._holders = 0
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                for owner, name, replacement in self._replacements():
                    self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
                    setattr(owner, name, replacement)
            self._holders += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holders -= 1
            while self._originals and not self._holders:
                owner, name, original = self._originals.pop()
                if original is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


def _apply(function: type, *args: Any, **kwargs: Any) -> Any:
    if _running.mode is None or torch_internals.under_func_transform():
        return torch_internals.apply_function(function, args, kwargs)
    return _running.mode.apply_custom(function, args, kwargs)


def _function_attribute(function: type, name: str) -> Any:
    """Attribute look-up on a custom Function's class, which wraps `forward`.

    After `sine = Sine.apply` at import time, `sine(x)` bypasses the patched `apply`. It still looks up `forward`.
    """
    found = type.__getattribute__(function, name)
    if name != "forward" or _running.mode is None or torch_internals.under_func_transform():
        return found

    @wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _running.mode is None or torch.is_grad_enabled():  # `apply` is not the caller
            return found(*args, **kwargs)
        context = args[: torch_internals.forward_takes_context(function)]
        return _running.mode.forward_custom(function, partial(found, *context), args[len(context) :], kwargs)

    return forward


def _cond_as_branch(original: Callable[..., Any]) -> Callable[..., Any]:
    def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
        if _running.mode is None:
            return original(pred, true_fn, false_fn, operands)
        return true_fn(*operands) if pred else false_fn(*operands)

    return cond


def _accepting_arrays(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray) and other.dtype.kind in "biufc" and _running.mode is not None:
            if not _running.mode.needs.numpy_operands:
                _running.mode.needs.numpy_operands = True
                name = faults.function_label(_running.mode.name)
                logger.debug("%s needs the function mode in every plain run, as it has NumPy operands", name)
            other = torch.as_tensor(np.array(other), device=self.device)
            if other.dtype != torch.bool and self.is_floating_point() and not other.is_complex():
                other = other.double()
        return original(self, other)

    return method


CONTROL_FLOW = Patch(
    lambda: [
        (torch.autograd.Function, "apply", classmethod(_apply)),
        (type(torch.autograd.Function), "__getattribute__", _function_attribute),
        (torch, "cond", _cond_as_branch(torch.cond)),
    ]
)
NUMPY_OPERANDS = Patch(
    lambda: [
        (Tensor, name, _accepting_arrays(getattr(Tensor, name))) for name in _BINARY_METHODS if hasattr(Tensor, name)
    ]
)


@contextmanager
def intercepted_by(mode: Any) -> Iterator[None]:
    """Send this thread's intercepted calls to `mode`."""
    outer, _running.mode = _running.mode, mode
    try:
        with CONTROL_FLOW:
            yield
    finally:
        _running.mode = outer
