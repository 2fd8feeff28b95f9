"""Interception of what PyTorch's modes cannot see: custom Functions, `torch.cond` and NumPy operands.

A patch exists only while some thread runs a user's function, and acts only on such threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nlpbridge.compiler.capture import torch_internals

_ABSENT = object()
_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow", "matmul", "mod", "floordiv", "and", "or")
_BINARY_METHODS = [f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r", "i")]
_BINARY_METHODS += ["__lt__", "__le__", "__gt__", "__ge__"]


class _Running(threading.local):
    watch: Any = None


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
    if _running.watch is None or torch_internals.under_func_transform():
        return torch_internals.apply_function(function, args, kwargs)
    return _running.watch.apply_custom(function, args, kwargs)


def _function_attribute(function: type, name: str) -> Any:
    """An `apply` that was bound before the patch, as in `sine = Sine.apply`, shows only when it looks up `forward`."""
    found = type.__getattribute__(function, name)
    if name != "forward" or _running.watch is None or torch_internals.under_func_transform():
        return found

    @wraps(found)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if _running.watch is None or torch.is_grad_enabled():  # `apply` is not the caller
            return found(*args, **kwargs)
        context = args[: torch_internals.forward_takes_context(function)]
        return _running.watch.forward_custom(function, partial(found, *context), args[len(context) :], kwargs)

    return forward


def _cond_as_branch(original: Callable[..., Any]) -> Callable[..., Any]:
    def cond(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
        if _running.watch is None:
            return original(pred, true_fn, false_fn, operands)
        return true_fn(*operands) if pred else false_fn(*operands)

    return cond


def _accepting_arrays(original: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray) and other.dtype.kind in "biufc" and _running.watch is not None:
            _running.watch.needs.numpy_operands = True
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
def watched_by(watch: Any) -> Iterator[None]:
    """Send this thread's intercepted calls to `watch`."""
    outer, _running.watch = _running.watch, watch
    try:
        with CONTROL_FLOW:
            yield
    finally:
        _running.watch = outer
