"""Turn the many forms in which users give numbers into arrays, or say what is wrong with them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, SupportsInt

import numpy as np
import torch
from numpy.typing import NDArray

from nlpbridge.errors import ModelError, suggestion
from nlpbridge.pytorch.masked_arrays import require_unmasked

Array = NDArray[np.float64]

_MOST_NAMES_LISTED = 8


def as_array(value: Any, what: str, none: float | None = None) -> Array:
    """`value` as a float64 array, which may share its memory. `none` stands in for each None."""
    if type(value) is torch.Tensor and value.dtype == torch.float64 and value.is_cpu and value.layout == torch.strided:
        return value.numpy(force=value.requires_grad or value.is_neg())
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    require_unmasked(value, what)
    try:
        array = np.asarray(_without_tensors(value, none))
        if array.dtype.kind == "O":
            array = np.asarray(_without_tensors(array.tolist(), none))
    except ValueError as error:
        raise ModelError(
            f"{what} is ragged: its rows differ in length. Pieces of different shapes go in a dict."
        ) from error
    except TypeError as error:
        raise ModelError(f"{what} cannot be read as an array of numbers: {error}") from error
    if array.dtype.kind == "c":
        raise ModelError(f"{what} is complex. Give the real and imaginary parts as separate real numbers.")
    if array.dtype.kind in "biuf" or (array.dtype.kind == "O" and all(hasattr(v, "__float__") for v in array.flat)):
        return array.astype(np.float64, copy=False)
    raise ModelError(f"{what} must be a number, or a tensor, array or list of numbers; got {_brief(value)}.")


def as_scale(value: Any, what: str) -> Array:
    """Checked scales, as a fresh array with zero for each None."""
    array, is_given = as_array(value, what, none=1.0), as_array(value, what, none=0.0) != 0
    if not np.all((array > 0) & (array < np.inf)):
        raise ModelError(f"{what} must be positive and finite: it is a typical magnitude. Leave out what is unknown.")
    return np.where(is_given, array, 0.0)


def _without_tensors(value: Any, none: float | None) -> Any:
    if isinstance(value, torch.Tensor):
        if value.is_meta:
            raise TypeError("a tensor on the meta device holds no values")
        dense = value.detach() if value.layout == torch.strided else value.detach().to_dense()
        return dense.cpu().to(torch.complex128 if value.is_complex() else torch.float64).numpy(force=True)
    if isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        if any(isinstance(item, torch.nn.Module) for item in value):
            raise TypeError("modules go in a dict, not in a list")
        return [_without_tensors(item, none) for item in value]
    return none if value is None else value


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"a {type(value).__name__}"


def fill(target: Array, value: Array, what: str) -> None:
    """Broadcast `value` into `target`."""
    try:
        target[...] = value
    except ValueError:
        raise ModelError(f"{what} has shape {value.shape}, which does not broadcast to {target.shape}.") from None


def indexed(name: str, index: Iterable[SupportsInt]) -> str:
    """An entry as users would write it: `name[1, 2]`, or `name` alone for a scalar."""
    inside = ", ".join(str(int(i)) for i in index)
    return f"{name}[{inside}]" if inside else name


def unknown_name(argument: str, name: object, known: Iterable[str], kind: str) -> ModelError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    names = list(known)
    problem = f"{argument} names {name!r}, which is not a {kind}."
    if not names:
        return ModelError(f"{problem} This problem has no named {kind}s.")
    listed = ", ".join(map(repr, names[:_MOST_NAMES_LISTED])) + (", ..." if len(names) > _MOST_NAMES_LISTED else "")
    return ModelError(f"{problem}{suggestion(name, names)} The {kind}s are {listed}.")
